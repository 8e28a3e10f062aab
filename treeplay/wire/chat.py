"""OpenAI's chat completions."""

from treeplay.traces.text.prompt import Renderer
from treeplay.wire.api import Api
from treeplay.wire.openai import STREAM_FIELDS, OpenAiReply

CHAT = Api(
    route="/v1/chat/completions",
    stream_fields=STREAM_FIELDS,
    limit_keys=("max_tokens", "max_completion_tokens"),  # older servers know only the first
    prompt_key="messages",
    render=Renderer.messages,
    wrap=lambda text: [{"role": "user", "content": text}],
    carries_messages=True,
    reply=OpenAiReply,
)
