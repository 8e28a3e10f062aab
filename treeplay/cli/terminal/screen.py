"""Print to the terminal. Answers go to stdout, and progress and errors to stderr.

All output passes through this module, which escapes control codes, because it may quote a trace or
a server. A closed terminal never ends a run.
"""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import TextIO, TypeVar

from treeplay.reports.text import CI_BRACKET, printable, printable_line

Value = TypeVar("Value")


def show(text: str) -> None:
    """Print a result on stdout."""
    _write(sys.stdout, text)


def show_answer(as_json: bool, value: Value, as_text: Callable[[Value], str]) -> None:
    """Print a value on stdout, as JSON or through `as_text`."""
    if as_json:
        from treeplay.store.encoding import to_json

        # JSON's own escapes hide the control codes, so that the printed JSON keeps its values.
        text = json.dumps(json.loads(to_json(value)), indent=2).replace("\x7f", "\\u007f")
        show(CI_BRACKET.sub(r"\1\\u005b", text))
    else:
        show(as_text(value))


def note(*lines: str) -> None:
    """Print progress or an error on stderr. Each argument stays one line, whatever it quotes."""
    _write(sys.stderr, "\n".join(map(printable_line, lines)))


def streams_are_merged() -> bool:
    """Return whether stdout and stderr go to the same terminal, pipe or file."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError, AttributeError):
        return False


def open_closed_streams() -> None:
    """Open /dev/null in place of each closed standard stream.

    Otherwise the next file or socket would take that stream's descriptor, and receive its output.
    """
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(number)
        except OSError:
            # os.open takes the lowest free descriptor, which is this one.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, os.fdopen(number, "r" if name == "stdin" else "w", closefd=False))


def _write(stream: TextIO, text: str) -> None:
    try:
        encoding = stream.encoding or "utf-8"
        stream.write(printable(text).encode(encoding, "replace").decode(encoding) + "\n")
        stream.flush()
    except (OSError, ValueError, AttributeError):
        _discard(stream)


def _discard(stream: TextIO) -> None:
    """Point a dead stream at /dev/null, so that Python's last flush cannot change the exit code."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
