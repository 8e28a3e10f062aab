"""The server's /metrics pages over the measured load, whole, for the export to InferenceX.

A page can be a megabyte, of which only some numbers change. So each line's text is saved once, and
a page is saved as the values that differ from its source's previous page.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from treeplay.settings import Settings

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PAGES = "metrics.jsonl.zst"

_MOST_LINES = 200_000  # of a source, whose labels might never stop changing
_SPARE_BYTES = 1 << 26  # the last room on the disk is for the records and the result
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
    """Whatever goes wrong here only ends the file early: the run does not depend on it."""

    def __init__(self, folder: Path, settings: Settings, scrub: Callable[[str], str]) -> None:
        self._path, self._scrub = folder / PAGES, scrub
        self._sources: dict[str, _NumberedLines] = {}
        self._compressor = zstd.ZstdCompressor()
        self._file: BinaryIO | None = None
        self._latest_ns = 0
        self._has_failed = False

    def add(self, page: MetricsPage) -> None:
        is_in_load = page.mark == "start" or (self._file and page.t_ns >= self._latest_ns)
        if self._has_failed or not is_in_load:
            return
        self._latest_ns = page.t_ns
        if page.source not in self._sources:
            self._sources[page.source] = _NumberedLines()
        new_lines, values = self._sources[page.source].changes(page.text)
        source, scrubbed = self._scrub(page.source), list(map(self._scrubbed, new_lines))
        try:
            self._write(PageChange(page.t_ns, source, page.mark, scrubbed, values))
        except OSError:
            self._has_failed = True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._file:
                with self._file:
                    self._file.write(b"" if self._has_failed else self._compressor.flush())

    def _scrubbed(self, line: str) -> str:
        """All but the name, which a key such as "sglang" must not change."""
        rest = _NAME.sub("", line, count=1)
        clean = self._scrub(rest).encode(errors="replace").decode()
        return line.removesuffix(rest) + clean

    def _write(self, change: PageChange) -> None:
        disk = os.statvfs(self._path.parent)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < _SPARE_BYTES:
            raise OSError
        self._file = self._file or self._path.open("xb")
        line = msgspec.json.encode(change) + b"\n"
        # A whole block each time, so that a killed run's file can be read to its last page.
        self._file.write(self._compressor.compress(line, zstd.ZstdCompressor.FLUSH_BLOCK))
        self._file.flush()


class _NumberedLines:
    """Of one source. Only a line that was not on the previous page is parsed."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}  # by a line without its value
        self._previous: dict[str, int] = {}  # by a whole line

    def changes(self, text: str) -> tuple[list[str], dict[int, float | None]]:
        numbers, previous, current = self._numbers, self._previous, {}
        new_lines: list[str] = []
        values: dict[int, float | None] = {}
        for line in text.split("\n"):
            if (number := previous.get(line)) is None:
                head, _, value = line.rpartition(" ")
                if head not in numbers:
                    head, value = _split(line)
                    if head and head not in numbers and len(numbers) < _MOST_LINES:
                        numbers[head] = len(numbers)
                        new_lines.append(head)
                number = numbers.get(head, _NOT_SAVED)
                try:
                    values[number] = float(value)
                except ValueError:
                    values[number] = None
            current[line] = number
        values |= dict.fromkeys(set(previous.values()).difference(current.values()))
        values.pop(_NOT_SAVED, None)
        self._previous = current
        return new_lines, values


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
