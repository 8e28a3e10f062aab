"""Redraw a few lines in place at the bottom of a terminal.

The cursor rests on the panel's first line, and each redraw erases everything below it. rich's Live
counts lines back up from the end instead, which goes wrong when the window is narrowed or a
permanent line is printed in between.
"""

import contextlib
import os
import termios
from typing import Any, TextIO

from rich.console import Console, RenderableType

_ERASE = "\r\x1b[J"
_UP = "\x1b[A"
_LOCAL_MODES = 3  # the index of the local modes in the list that tcgetattr returns


class LivePanel:
    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._console = Console(file=terminal)
        self._is_drawn = False
        self._saved_modes: list[Any] | None = None

    def draw(self, content: RenderableType) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed terminal must not end the run.
            with self._console.capture() as captured:
                self._console.print(content)
            lines = captured.get().splitlines()[: self._console.height]
            if not self._is_drawn:
                self._is_drawn = True
                self._stop_echo()
            self._write(_ERASE + "\n".join(lines) + _UP * (len(lines) - 1) + "\r")

    def clear(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            with contextlib.suppress(OSError, ValueError, termios.error):
                if self._saved_modes and self._is_in_foreground():
                    termios.tcsetattr(self._terminal, termios.TCSANOW, self._saved_modes)
                self._write(_ERASE)

    def _stop_echo(self) -> None:
        """Turn off echo, or the Enter key would move the cursor and leave the top line behind."""
        with contextlib.suppress(OSError, termios.error):
            if self._is_in_foreground():
                self._saved_modes = termios.tcgetattr(self._terminal)
                modes = self._saved_modes.copy()
                modes[_LOCAL_MODES] &= ~termios.ECHO
                termios.tcsetattr(self._terminal, termios.TCSANOW, modes)

    def _is_in_foreground(self) -> bool:
        # A background job is stopped if it sets the terminal's modes.
        return os.tcgetpgrp(self._terminal.fileno()) == os.getpgrp()

    def _write(self, text: str) -> None:
        self._terminal.write(text)
        self._terminal.flush()
