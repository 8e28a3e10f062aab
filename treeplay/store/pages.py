"""The server's /metrics pages over the measured load, whole, for the export to InferenceX.

A page can be a megabyte, of which only some numbers change. So each line's text is saved once, and
a page is saved as the values that differ from its source's previous page.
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

_MOST_LINES = 200_000  # of a source, whose labels might never stop changing
_SPARE_BYTES = 1 << 26  # the last room on the disk is for the records and the result
_MOST_WAITING = 128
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
    """A line of metrics.jsonl.zst. The lines of a source's pages are numbered as they appear."""

    t_ns: int
    source: str
    mark: str | None = None
    new_lines: list[str] = []  # comments, and series without their values
    values: dict[int, float | None] = {}  # by number; None is absent, or not finite


class PageWriter:
    """It works on a thread, so that the pages of many servers do not hold up the scheduler.

    Whatever goes wrong there only ends the file early: the run does not depend on it.
    """

    def __init__(self, folder: Path, scrub: Callable[[str], str]) -> None:
        self._path, self._scrub = folder / PAGES, scrub
        self._sources: dict[str, _NumberedLines] = defaultdict(_NumberedLines)
        self._compressor = zstd.ZstdCompressor()
        self._waiting: Queue[MetricsPage | None] = Queue(_MOST_WAITING)
        self._thread = Thread(target=self._save_all, name="pages", daemon=True)
        self._latest_ns: int | None = None

    def add(self, page: MetricsPage) -> None:
        if self._latest_ns is None and page.mark == "start":
            self._thread.start()
        elif self._latest_ns is None or page.t_ns < self._latest_ns:
            return  # of warm-up, or of a wait for the server to fall idle
        self._latest_ns = page.t_ns
        self._waiting.put(page)

    def close(self) -> None:
        if self._thread.is_alive():
            self._waiting.put(None)
            self._thread.join()

    def _save_all(self) -> None:
        pages = iter(self._waiting.get, None)
        with contextlib.suppress(Exception), self._path.open("xb") as file:
            for page in pages:
                if self._has_room():
                    file.write(self._encoded(page))
                    file.flush()
            file.write(self._compressor.flush())
        for _ in pages:  # after a failure, so that `add` never waits
            pass

    def _has_room(self) -> bool:
        disk = os.statvfs(self._path)
        return not disk.f_blocks or disk.f_bavail * disk.f_frsize >= _SPARE_BYTES

    def _encoded(self, page: MetricsPage) -> bytes:
        new_lines, values = self._sources[page.source].changes(page.text)
        source, scrubbed = self._scrub(page.source), list(map(self._scrubbed, new_lines))
        line = msgspec.json.encode(PageChange(page.t_ns, source, page.mark, scrubbed, values))
        # A whole block each time, so that a killed run's file can be read to its last page.
        return self._compressor.compress(line + b"\n", zstd.ZstdCompressor.FLUSH_BLOCK)

    def _scrubbed(self, line: str) -> str:
        """All but the name, which a key such as "sglang" must not change."""
        rest = _NAME.sub("", line, count=1)
        clean = self._scrub(rest).encode(errors="replace").decode()
        return line.removesuffix(rest) + clean


class _NumberedLines:
    """Of one source. Most pages have the previous page's series, in the same order."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}  # by head: a line without its value
        # Of the previous page, by place: each line, its head and its number.
        self._lines: list[str] = []
        self._heads: list[str] = []
        self._line_numbers: list[int] = []

    def changes(self, text: str) -> tuple[list[str], dict[int, float | None]]:
        """The heads that are new, and the values that may have changed."""
        lines, new_heads = text.split("\n"), list[str]()
        if (values := self._changes_in_place(lines)) is None:
            values = self._read_all(lines, new_heads)
        self._lines = lines
        values.pop(_NOT_SAVED, None)
        return new_heads, values

    def _changes_in_place(self, lines: list[str]) -> dict[int, float | None] | None:
        if len(lines) != len(self._lines):
            return None
        heads, numbers = self._heads, self._line_numbers
        values: dict[int, float | None] = {}
        try:
            for place in compress(count(), map(ne, lines, self._lines)):
                # Under another head, what is left is no number.
                values[numbers[place]] = float(lines[place].removeprefix(heads[place]))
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
                head, value = _split(line)
                if head and head not in numbers and len(numbers) < _MOST_LINES:
                    numbers[head] = len(numbers)
                    new_heads.append(head)
            self._heads.append(head + " ")
            self._line_numbers.append(number := numbers.get(head, _NOT_SAVED))
            try:
                values[number] = float(value)
            except ValueError:
                values[number] = None
        return values


def _split(line: str) -> tuple[str, str]:
    """A series and its value, a comment and nothing, or two nothings."""
    line = line.strip()
    if found := _SAMPLE.match(line):
        return found[1], found[2]
    return line if _COMMENT.match(line) else "", ""


def read_pages(folder: Path) -> Iterator[PageChange]:
    """As far as the file is whole. A run folder may have none."""
    decompressor, decoder, rest = zstd.ZstdDecompressor(), msgspec.json.Decoder(PageChange), b""
    damage = OSError, EOFError, zstd.ZstdError, msgspec.DecodeError, UnicodeDecodeError
    with contextlib.suppress(*damage), (folder / PAGES).open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            *lines, rest = (rest + decompressor.decompress(chunk)).split(b"\n")
            yield from map(decoder.decode, lines)
