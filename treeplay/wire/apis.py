"""This module defines each API that `--api` can name: its route, its body and its reply parser."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import orjson

from treeplay.traces.model import JsonObject, Tree
from treeplay.traces.text.prompt import PromptSpec, Renderer
from treeplay.wire import anthropic, responses
from treeplay.wire.openai import IGNORE_EOS, RUNNING_USAGE, STREAM_FIELDS, OpenAiReply
from treeplay.wire.recorded import Unsendable
from treeplay.wire.reply import Reply


@dataclass(frozen=True, kw_only=True)
class Api:
    """An API says how a request is written and how its reply is read.

    A prompt is encoded as the value of `prompt_key`. If the API keeps a part of the prompt in
    another field, as Messages does with `system`, that field follows the value.
    """

    route: str
    stream_fields: Mapping[str, object]  # the body fields that ask for a stream with token counts
    optional_stream_fields: tuple[str, ...] = ()  # those that a server may reject, as `outer.inner`
    limit_keys: tuple[str, ...]  # the body fields that are set to the number of output tokens
    forcing_key: str = IGNORE_EOS  # the body field that makes a reply run to its limit
    prompt_key: str
    system_key: str | None = None  # the body field of the system prompt, if it has its own
    render: Callable[[Renderer, PromptSpec], list[bytes]]  # gives a generated prompt as JSON pieces
    # This encodes chat messages as the prompt. It is None if the API takes only plain text.
    join_messages: Callable[[list[bytes]], bytes] | None
    convert_fields: Callable[[JsonObject], JsonObject] = dict  # takes a recorded chat request's
    reply: type[Reply]
    # If true, servers translate this API to chat, and drop most of their own extensions on the way.
    # The output's length may then be impossible to force.
    is_translated: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)
    key_header: str | None = None  # the header that takes the API key, beside `Authorization`
    key_variable: str = "OPENAI_API_KEY"  # the environment variable that holds the key

    @property
    def carries_messages(self) -> bool:
        return self.join_messages is not None

    def wrap(self, text: str) -> object:
        """Return plain text as a prompt: the text itself, or else one chat message."""
        return [{"role": "user", "content": text}] if self.carries_messages else text

    def encode_prompt(self, prompt: object) -> bytes:
        """Encode a text or a list of chat messages."""
        if self.join_messages and isinstance(prompt, list):
            return self.join_messages(list(map(orjson.dumps, prompt)))
        return orjson.dumps(prompt)

    def forcing_fields(self, output_tokens: int) -> JsonObject:
        """Return the fields that ask for exactly this many tokens, given the same limit."""
        return {self.forcing_key: True if self.forcing_key == IGNORE_EOS else output_tokens}

    def unsendable_part(self, tree: Tree) -> str | None:
        """Name a part of the tree's recorded requests that a translated API cannot carry."""
        if not (self.is_translated and self.join_messages):
            return None
        texts = [request.text for request in tree.requests if request.text]
        try:
            for text in texts:
                self.convert_fields(text.fields)
            self.join_messages(list(dict.fromkeys(m for text in texts for m in text.transcript)))
        except Unsendable as part:
            return str(part)
        return None


CHAT = Api(
    route="/v1/chat/completions",
    stream_fields=STREAM_FIELDS,
    optional_stream_fields=("stream_options", RUNNING_USAGE),
    limit_keys=("max_tokens", "max_completion_tokens"),  # Older servers know only the first.
    prompt_key="messages",
    render=Renderer.messages,
    join_messages=lambda messages: b"[" + b",".join(messages) + b"]",
    reply=OpenAiReply,
)

# The server applies no chat template on this route.
COMPLETIONS = Api(
    route="/v1/completions",
    stream_fields=STREAM_FIELDS,
    optional_stream_fields=CHAT.optional_stream_fields,
    limit_keys=("max_tokens",),
    prompt_key="prompt",
    render=Renderer.prompt,
    join_messages=None,
    reply=OpenAiReply,
)

MESSAGES = Api(
    route="/v1/messages",
    stream_fields={"stream": True},
    limit_keys=("max_tokens",),
    forcing_key=anthropic.MIN_TOKENS,
    prompt_key="messages",
    system_key="system",
    render=anthropic.render,
    join_messages=anthropic.join_messages,
    convert_fields=anthropic.convert_fields,
    reply=anthropic.MessagesReply,
    is_translated=True,
    headers=anthropic.VERSION_HEADER,
    key_header="x-api-key",  # SGLang and vLLM read only `Authorization`, on this route too.
    key_variable="ANTHROPIC_API_KEY",
)

RESPONSES = Api(
    route="/v1/responses",
    stream_fields=responses.STREAM_FIELDS,
    optional_stream_fields=("store",),
    limit_keys=("max_output_tokens",),
    prompt_key="input",
    render=Renderer.messages,
    join_messages=responses.join_messages,
    convert_fields=responses.convert_fields,
    reply=responses.ResponsesReply,
    is_translated=True,
)

APIS: dict[str, Api] = {
    "chat": CHAT,
    "completions": COMPLETIONS,
    "messages": MESSAGES,
    "responses": RESPONSES,
}
