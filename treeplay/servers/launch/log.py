"""Write a launched server's log without secrets, and find in it why the server failed."""

import collections
import contextlib
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path

from treeplay.servers.server_log import extract_warning

_MAX_LOG_BYTES = 1 << 26  # a log that grows past this loses its middle
_KEPT_START_BYTES, _KEPT_END_BYTES = 1 << 23, 1 << 22  # the parts that such a log keeps
_MAX_WAITING_BYTES = 1 << 22
_READ_BYTES = 1 << 16
_MAX_LINE_BYTES = 1 << 15
# This line counts as a kind of warning, which is compared between runs, so it must not change.
_DROPPED_LINES_MARKER = b"[treeplay left out lines here, as the server wrote too many]\n"
_TAIL_BYTES = 1 << 16
_LAST_LINES = 20
_MAX_EXCERPT_CHARS = 300
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|not enough (\w+ )?memory|no available memory|\bMemoryError"
    r"|cannot allocate memory|bad_alloc|oom[ -]?kill|insufficient (\w+ )?memory",
    re.IGNORECASE,
)
_ERROR_CLASS = re.compile(r"\b\w+(?:Error|Exception)\b")
_EXCEPTION = re.compile(r"\w(?:Error|Exception): ")
_ERROR = re.compile(r"(Error|Exception|error|ERROR|FATAL)\b")


class LogCopier:
    """A copier moves the server's output from a pipe to the log, and never makes it wait.

    One thread only empties the pipe. Another redacts the lines and writes them. If the writer falls
    behind, as on a slow disk, the oldest waiting lines are dropped, so the end of the log always
    survives.
    """

    def __init__(
        self, pipe: int, log: int, redact: Callable[[str], str], on_loss: Callable[[], None]
    ) -> None:
        self._pipe, self._log, self._redact, self._on_loss = pipe, log, redact, on_loss
        self._changed = threading.Condition()
        self._waiting: collections.deque[bytes] = collections.deque()  # blocks of whole lines
        self._waiting_bytes = 0
        self._has_dropped = self._is_writing = False
        self._start_bytes = 0  # where the lines that are always kept end
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, daemon=True).start()

    def flush(self, limit_s: float, is_closed: bool = False) -> None:
        """Wait until all that has been read is in the log."""
        self._reader.join(limit_s if is_closed else 0)
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._is_writing), limit_s)

    def _read(self) -> None:
        unfinished = b""
        while chunk := os.read(self._pipe, _READ_BYTES):
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if end:
                self._enqueue(unfinished + chunk[:end])
                unfinished = b""
            unfinished = (unfinished + chunk[end:])[: _MAX_LINE_BYTES + 1]
        self._enqueue(unfinished)

    def _enqueue(self, block: bytes) -> None:
        with self._changed:
            self._waiting.append(block)
            self._waiting_bytes += len(block)
            while self._waiting_bytes > _MAX_WAITING_BYTES:
                self._waiting_bytes -= len(self._waiting.popleft())
                self._has_dropped = True
            self._changed.notify_all()

    def _write(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                block = self._waiting.popleft()
                self._waiting_bytes -= len(block)
                has_dropped = self._has_dropped
                self._has_dropped = False
                self._is_writing = True
            text = "".join(map(_as_line, block.splitlines()))
            redacted = self._redact(_COLOURS.sub("", text)).encode()
            if has_dropped:
                self._on_loss()
            with contextlib.suppress(OSError):  # a full disk must lose only the log
                os.write(self._log, (_DROPPED_LINES_MARKER if has_dropped else b"") + redacted)
                self._keep_within_size()

    def _keep_within_size(self) -> None:
        size = os.fstat(self._log).st_size
        if self._start_bytes < _KEPT_START_BYTES:
            self._start_bytes = size
        elif size > _MAX_LOG_BYTES:
            end = os.pread(self._log, _KEPT_END_BYTES, size - _KEPT_END_BYTES).partition(b"\n")[2]
            os.ftruncate(self._log, self._start_bytes)
            os.write(self._log, _DROPPED_LINES_MARKER + end)
            self._on_loss()


def _as_line(line: bytes) -> str:
    # The line is cut between words, since half of a key might pass for a word.
    if len(line) > _MAX_LINE_BYTES:
        line = line[:_MAX_LINE_BYTES].rpartition(b" ")[0] + b" ..."
    # In a shell's trace, the quoting would separate a secret's name from its value.
    if line.startswith(b"+"):
        line = line.replace(b"'\\''", b"'")
    return line.decode(errors="replace") + "\n"


def last_lines(log: Path) -> list[str]:
    """Return the lines at the end of the log that are not blank."""
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return []
    return [line.rstrip() for line in lines if line.strip()]


def find_out_of_memory_line(lines: list[str]) -> str | None:
    # An indented line is a traceback's source code.
    unindented = (line for line in reversed(lines) if not line[0].isspace())
    return next(filter(_OUT_OF_MEMORY.search, unindented), None)


def error_class(line: str) -> str | None:
    match = _ERROR_CLASS.search(line)
    return match[0] if match else None


def final_excerpt(lines: list[str]) -> list[str]:
    return list(map(_shorten, lines[-_LAST_LINES:]))


def find_cause_line(lines: list[str]) -> str | None:
    """Return the error line that best explains why the server ended.

    The very last line is often only from the clean-up.
    """
    recent = lines[-5 * _LAST_LINES :]
    errors = [line for line in recent if _ERROR.search(line) and not line[0].isspace()]
    # Many ranks write many lines as they shut down. Further back, only an exception counts.
    errors = errors or [line for line in lines if _EXCEPTION.search(line) and not line[0].isspace()]
    line = find_out_of_memory_line(recent) or next(reversed(errors), None)
    if not line:
        return None
    return _shorten(extract_warning(line) or line.strip())


def _shorten(line: str) -> str:
    return line if len(line) <= _MAX_EXCERPT_CHARS else f"{line[:_MAX_EXCERPT_CHARS]}..."
