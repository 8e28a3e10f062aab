"""What a format's reader is given: rows, options, and a way to refuse one trace."""

from dataclasses import dataclass
from typing import Any

from treeplay.errors import InputError
from treeplay.traces.model import Skipped


@dataclass(frozen=True, slots=True)
class Row:
    """One JSON object of a file, or an object inside one."""

    value: dict[str, Any]
    origin: str  # "file:line"
    path: str = ""  # of an inner object, for messages: "requests[3]."


@dataclass(frozen=True, slots=True)
class ReadOptions:
    packed_forks: bool = False  # AgentX's layout: an agent's inherited history is one message
    block_size: int | None = None  # where the trace declares none; None is the format's own


class Malformed(InputError):
    """One trace is wrong and the next may be right. Any other InputError ends the reading."""

    def __init__(self, origin: str, message: str) -> None:
        super().__init__(f"{origin}: {message}")
        self.skipped = Skipped(origin, "malformed", message)
