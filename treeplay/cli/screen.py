"""Everything that reaches the terminal passes through here, and loses its control codes."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import TextIO, TypeVar

from treeplay.reports.text import CI_BRACKET, printable, printable_line

Shown = TypeVar("Shown")


def show(text: str) -> None:
    """A result, on stdout."""
    _write(sys.stdout, text)


def answer(as_json: bool, value: Shown, as_text: Callable[[Shown], str]) -> None:
    """JSON is escaped in its own way, so that no character needs changing on the way out."""
    if as_json:
        from treeplay.store.folder import to_json

        text = json.dumps(json.loads(to_json(value)), indent=2).replace("\x7f", "\\u007f")
        show(CI_BRACKET.sub(r"\1\\u005b", text))
    else:
        show(as_text(value))


def note(*lines: str) -> None:
    """Progress or an error, on stderr. Each argument stays one line, whatever it quotes."""
    _write(sys.stderr, "\n".join(map(printable_line, lines)))


def open_closed_streams() -> None:
    """Else the next file or socket would take a closed one's number, and get its output."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # the lowest free number
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))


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
