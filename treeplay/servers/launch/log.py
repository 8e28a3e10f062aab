"""The log of a server that we started: written without secrets, and read for its last words."""

import contextlib
import copy
import io
import re
from pathlib import Path
from typing import IO

from treeplay.servers.log_lines import warning_in
from treeplay.servers.secrets import Secrets

_LONGEST_LINE = 1 << 15
_MOST_SECRETS = 2000  # a log of requests may name a new key in every line
_TAIL_BYTES = 1 << 16
_LAST_LINES, _LONGEST_WORDS = 20, 300
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|not enough (\w+ )?memory|no available memory|\bMemoryError"
    r"|cannot allocate memory|bad_alloc|oom[ -]?kill|insufficient (\w+ )?memory",
    re.IGNORECASE,
)
_ERROR = re.compile(r"(Error|Exception|error|ERROR|FATAL)\b")


def copy_scrubbed(source: IO[bytes], log: IO[bytes], given: Secrets) -> None:
    """Until the source ends. A full disk costs the log, and never holds up the server."""
    secrets = copy.deepcopy(given)
    text = io.TextIOWrapper(source, "utf-8", "replace")
    while line := text.readline(_LONGEST_LINE):
        if len(line) == _LONGEST_LINE and not line.endswith("\n"):
            while (rest := text.readline(_LONGEST_LINE)) and not rest.endswith("\n"):
                pass
            line = f"{line.rpartition(' ')[0]} ...\n"  # half a key would not be known
        if secrets.count > given.count + _MOST_SECRETS:
            secrets = copy.deepcopy(given)
        line = _COLOURS.sub("", line.removesuffix("\n"))
        if line.startswith("+"):  # a shell's trace, whose quoting would part a name from its value
            line = line.replace("'\\''", "'")
        secrets.add_shaped(line)
        with contextlib.suppress(OSError):
            log.write(f"{secrets.redact(line)}\n".encode())


def last_lines(log: Path) -> list[str]:
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return []
    return [line.rstrip() for line in lines if line.strip()]


def out_of_memory(lines: list[str]) -> str | None:
    said = (line for line in reversed(lines) if not line[0].isspace())  # not a traceback's source
    return next(filter(_OUT_OF_MEMORY.search, said), None)


def last_words(lines: list[str]) -> list[str]:
    return list(map(_cut, lines[-_LAST_LINES:]))


def telling_line(lines: list[str]) -> str | None:
    """The error that best says why it ended. The very last line is often only the clean-up's."""
    last = lines[-5 * _LAST_LINES :]
    errors = [line for line in last if _ERROR.search(line) and not line[0].isspace()]
    line = out_of_memory(last) or next(reversed(errors), None)
    return line and _cut(warning_in(line) or line.strip())


def _cut(line: str) -> str:
    return line if len(line) <= _LONGEST_WORDS else f"{line[:_LONGEST_WORDS]}..."
