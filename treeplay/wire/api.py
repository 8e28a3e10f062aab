"""What is special about a wire API: its route, its body, and the meaning of its events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from treeplay.traces.text.prompt import PromptSpec, Renderer
from treeplay.wire.reply import Reply


@dataclass(frozen=True)
class Api:
    route: str
    stream_fields: Mapping[str, object]  # these ask for a stream, with token counts
    limit_keys: tuple[str, ...]  # each is set to the number of output tokens
    prompt_key: str
    render: Callable[[Renderer, PromptSpec], list[bytes]]  # a generated prompt, as pieces of JSON
    wrap: Callable[[str], object]  # a plain text as a prompt
    carries_messages: bool  # whether a trace's real messages can be the prompt
    reply: type[Reply]
