"""This module defines each API that `--api` can name: its route, its body and its reply parser."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from treeplay.traces.text.prompt import PromptSpec, Renderer
from treeplay.wire.openai import STREAM_FIELDS, OpenAiReply
from treeplay.wire.reply import Reply


@dataclass(frozen=True)
class Api:
    route: str
    stream_fields: Mapping[str, object]  # the body fields that ask for a stream with token counts
    limit_keys: tuple[str, ...]  # the body fields that are set to the number of output tokens
    prompt_key: str
    render: Callable[[Renderer, PromptSpec], list[bytes]]  # gives a generated prompt as JSON pieces
    wrap: Callable[[str], object]  # turns plain text into the value of `prompt_key`
    carries_messages: bool  # true if a trace's recorded messages can be sent as the prompt
    reply: type[Reply]


CHAT = Api(
    route="/v1/chat/completions",
    stream_fields=STREAM_FIELDS,
    limit_keys=("max_tokens", "max_completion_tokens"),  # Older servers know only the first.
    prompt_key="messages",
    render=Renderer.messages,
    wrap=lambda text: [{"role": "user", "content": text}],
    carries_messages=True,
    reply=OpenAiReply,
)

# The server applies no chat template on this route.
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

APIS: dict[str, Api] = {"chat": CHAT, "completions": COMPLETIONS}
