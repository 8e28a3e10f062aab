"""Hold conversations through the official clients of OpenAI and Anthropic."""

import anthropic
import openai


def talk_on_every_route(url, salt):
    """Send two turns on each route. The first is answered whole, and the second as a stream."""
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    def opening(route):
        return [{"role": "user", "content": f"{route} {salt} " + "Why does a kettle sing? " * 300}]

    def then(said, reply):
        return [*said, {"role": "assistant", "content": reply}, {"role": "user", "content": "Why?"}]

    said, asked = opening("chat"), {"model": "tiny", "max_tokens": 6}
    reply = chat.chat.completions.create(messages=said, **asked).choices[0].message.content
    asked |= {"stream": True, "stream_options": {"include_usage": True}}
    assert list(chat.chat.completions.create(messages=then(said, reply), **asked))[-1].usage

    said, asked = opening("messages"), {"model": "tiny", "max_tokens": 7}
    reply = claude.messages.create(messages=said, **asked).content[0].text
    with claude.messages.stream(messages=then(said, reply), **asked) as stream:
        assert stream.get_final_message().usage.output_tokens

    said, asked = opening("responses"), {"model": "tiny", "max_output_tokens": 10, "store": False}
    reply = chat.responses.create(input=said, **asked).output_text
    assert list(chat.responses.create(input=then(said, reply), stream=True, **asked))[
        -1
    ].response.usage
