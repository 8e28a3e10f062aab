"""This module saves the server's whole metrics pages, for the export to InferenceX.

Only pages from the measured load are saved. A page can be a megabyte, in which only some numbers
change. So each line's text (its "head") is saved once and numbered, and a page is saved as the
values that differ from the same source's previous page.
"""

import contextlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import compress, count
from operator import ne
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import NamedTuple

import msgspec

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PAGES = "metrics.jsonl.zst"

_MAX_LINES = 200_000  # per source, in case its labels never stop changing
_MIN_FREE_BYTES = 1 << 26  # The last disk space is left for the records and the result.
_MAX_QUEUED_PAGES = 128
_READ_BYTES = 1 << 14
_NOT_SAVED = -1
_LABELS = r'\s*\{(?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+\}'
_SAMPLE = re.compile(rf"([a-zA-Z_:][\w:]*+(?:{_LABELS})?)\s*([-+]?(?:[\d.]|(?i:nan|inf))\S*)")
_COMMENT = re.compile(r"# (?:HELP|TYPE) \S+")
_NAME = re.compile(r"(?:# \w+ )?[\w:]*")


class MetricsPage(NamedTuple):
    t_ns: int
    mark: str | None  # "start" or "end" of the measured load
    source: str
    text: str


class PageChange(msgspec.Struct, omit_defaults=True):
    """This is one line of `metrics.jsonl.zst`. Heads are numbered in order of appearance."""

    t_ns: int
    source: str
    mark: str | None = None
    new_lines: list[str] = []  # new heads: comments, and series without their values
    values: dict[int, float | None] = {}  # by head number; None if absent or not finite


class MetricsPageWriter:
    """This class saves pages on a thread, so that many servers' pages do not delay the scheduler.

    An error on that thread only ends the file early. It never affects the run.
    """

    def __init__(self, folder: Path, scrub: Callable[[str], str]) -> None:
        self._path, self._scrub = folder / PAGES, scrub
        self._sources: dict[str, _NumberedLines] = defaultdict(_NumberedLines)
        self._compressor = zstd.ZstdCompressor()
        self._queue: Queue[MetricsPage | None] = Queue(_MAX_QUEUED_PAGES)
        self._thread = Thread(target=self._save_all, name="pages", daemon=True)
        self._latest_ns: int | None = None

    def add(self, page: MetricsPage) -> None:
        if self._latest_ns is None and page.mark == "start":
            self._thread.start()
        elif self._latest_ns is None or page.t_ns < self._latest_ns:
            return  # This page is from warm-up, or from a wait for the server to become idle.
        self._latest_ns = page.t_ns
        self._queue.put(page)

    def close(self) -> None:
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join()

    def _save_all(self) -> None:
        pages = iter(self._queue.get, None)
        with contextlib.suppress(Exception), self._path.open("xb") as file:
            for page in pages:
                if self._has_room():
                    file.write(self._encoded(page))
                    file.flush()
            file.write(self._compressor.flush())
        for _ in pages:  # Drain the queue after a failure, so that `add` never blocks.
            pass

    def _has_room(self) -> bool:
        disk = os.statvfs(self._path)
        return not disk.f_blocks or disk.f_bavail * disk.f_frsize >= _MIN_FREE_BYTES

    def _encoded(self, page: MetricsPage) -> bytes:
        new_lines, values = self._sources[page.source].changes(page.text)
        source = self._scrub(page.source)
        scrubbed = list(map(self._scrubbed, new_lines))
        line = msgspec.json.encode(PageChange(page.t_ns, source, page.mark, scrubbed, values))
        # Flush a whole block each time, so that a killed run's file can be read to its last page.
        return self._compressor.compress(line + b"\n", zstd.ZstdCompressor.FLUSH_BLOCK)

    def _scrubbed(self, line: str) -> str:
        """Redact secrets outside the metric's name, which a key like "sglang" must not alter."""
        rest = _NAME.sub("", line, count=1)
        clean = self._scrub(rest).encode(errors="replace").decode()
        return line.removesuffix(rest) + clean


class _NumberedLines:
    """This class numbers one source's lines, and finds what changed from page to page."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}  # by head, which is a line without its value
        # These three lists hold the previous page's lines, their heads and their numbers.
        self._lines: list[str] = []
        self._heads: list[str] = []
        self._line_numbers: list[int] = []

    def changes(self, text: str) -> tuple[list[str], dict[int, float | None]]:
        """Return the heads that are new, and the values that may have changed."""
        lines = text.split("\n")
        new_heads: list[str] = []
        if (values := self._changes_in_place(lines)) is None:
            values = self._read_all(lines, new_heads)
        self._lines = lines
        values.pop(_NOT_SAVED, None)
        return new_heads, values

    def _changes_in_place(self, lines: list[str]) -> dict[int, float | None] | None:
        """Return the changed values, or None if the series differ from the previous page's.

        This is the fast path. Most pages have the same series in the same order.
        """
        if len(lines) != len(self._lines):
            return None
        heads, numbers = self._heads, self._line_numbers
        values: dict[int, float | None] = {}
        try:
            for index in compress(count(), map(ne, lines, self._lines)):
                # If the head has changed, the rest is not a number and `float` raises.
                values[numbers[index]] = float(lines[index].removeprefix(heads[index]))
        except ValueError:
            return None
        return values

    def _read_all(self, lines: list[str], new_heads: list[str]) -> dict[int, float | None]:
        numbers = self._numbers
        values: dict[int, float | None] = dict.fromkeys(self._line_numbers)
        self._heads, self._line_numbers = [], []
        for line in lines:
            head, _, value = line.rpartition(" ")
            if head not in numbers:
                head, value = _split_line(line)
                if head and head not in numbers and len(numbers) < _MAX_LINES:
                    numbers[head] = len(numbers)
                    new_heads.append(head)
            self._heads.append(head + " ")
            number = numbers.get(head, _NOT_SAVED)
            self._line_numbers.append(number)
            try:
                values[number] = float(value)
            except ValueError:
                values[number] = None
        return values


def _split_line(line: str) -> tuple[str, str]:
    """Return a line's head and value. A comment has no value, and any other text has neither."""
    line = line.strip()
    if match := _SAMPLE.match(line):
        return match[1], match[2]
    if _COMMENT.match(line):
        return line, ""
    return "", ""


def read_pages(folder: Path) -> Iterator[PageChange]:
    """Yield the saved pages up to any damage in the file. Yield nothing if there is no file."""
    decompressor = zstd.ZstdDecompressor()
    decoder = msgspec.json.Decoder(PageChange)
    rest = b""
    damage_errors = OSError, EOFError, zstd.ZstdError, msgspec.DecodeError, UnicodeDecodeError
    with contextlib.suppress(*damage_errors), (folder / PAGES).open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            *lines, rest = (rest + decompressor.decompress(chunk)).split(b"\n")
            yield from map(decoder.decode, lines)
