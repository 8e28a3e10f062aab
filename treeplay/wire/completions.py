"""OpenAI's plain completions, to which a server adds no chat template."""

from treeplay.traces.text.prompt import Renderer
from treeplay.wire.api import Api
from treeplay.wire.openai import STREAM_FIELDS, OpenAiReply

COMPLETIONS = Api(
    route="/v1/completions",
    stream_fields=STREAM_FIELDS,
    limit_keys=("max_tokens",),
    prompt_key="prompt",
    render=Renderer.prompt,
    wrap=str,
    carries_messages=False,
    reply=OpenAiReply,
)
