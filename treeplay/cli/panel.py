"""A few lines at the foot of a terminal, drawn again and again in the same place.

The cursor rests at their top, and all below it is erased. Counting lines back up from their end,
as rich's Live does, goes wrong once the window is narrowed or a line that stays comes between.
"""

import contextlib
import os
import termios
from typing import Any, TextIO

from rich.console import Console, RenderableType

_ERASE = "\r\x1b[J"
_UP = "\x1b[A"
_LOCAL_MODES = 3  # their place among a terminal's attributes


class LivePanel:
    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._console = Console(file=terminal)
        self._is_drawn = False
        self._modes: list[Any] | None = None  # to restore

    def draw(self, content: RenderableType) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed terminal must not cost a run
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
                if self._modes and self._is_in_foreground():
                    termios.tcsetattr(self._terminal, termios.TCSANOW, self._modes)
                self._write(_ERASE)

    def _stop_echo(self) -> None:
        """The Enter key would move the cursor, and leave the top line behind."""
        with contextlib.suppress(OSError, termios.error):
            if self._is_in_foreground():
                self._modes = termios.tcgetattr(self._terminal)
                quiet = self._modes.copy()
                quiet[_LOCAL_MODES] &= ~termios.ECHO
                termios.tcsetattr(self._terminal, termios.TCSANOW, quiet)

    def _is_in_foreground(self) -> bool:
        """A job in the background is stopped if it sets the terminal's modes."""
        return os.tcgetpgrp(self._terminal.fileno()) == os.getpgrp()

    def _write(self, text: str) -> None:
        self._terminal.write(text)
        self._terminal.flush()
