"""Everything that reaches the terminal passes through here, and loses its control codes."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import TextIO, TypeVar

from treeplay.reports.text import printable

Shown = TypeVar("Shown")


def show(text: str) -> None:
    """A result, on stdout."""
    _write(sys.stdout, text)


def answer(as_json: bool, value: Shown, as_text: Callable[[Shown], str]) -> None:
    """JSON is in ASCII, so that no character needs changing for the terminal's sake."""
    from treeplay.store.folder import to_json

    if as_json:
        show(json.dumps(json.loads(to_json(value)), indent=2).replace("\x7f", "\\u007f"))
    else:
        show(as_text(value))


def note(text: str) -> None:
    """Progress or an error, on stderr."""
    _write(sys.stderr, text)


def _write(stream: TextIO, text: str) -> None:
    try:
        encoding = stream.encoding or "utf-8"
        stream.write(printable(text).encode(encoding, "replace").decode(encoding) + "\n")
        stream.flush()
    except (OSError, ValueError, AttributeError):
        _discard(stream)  # a closed terminal must not cost a run


def _discard(stream: TextIO) -> None:
    """Point a dead stream at nothing, or Python's last flush of it would change the exit code."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
