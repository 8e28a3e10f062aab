"""UTF-8 bytes to lines of text."""

import io
from collections.abc import Iterator
from typing import Any

from treeplay.traces import limits

UNDECODED = "\ufffd"  # stands for bytes that are not UTF-8


def lines_of(chunks: Iterator[bytes], name: str) -> Iterator[str]:
    """Each ends with a line feed, however the file ends its lines."""
    text = io.TextIOWrapper(io.BufferedReader(_ChunkStream(chunks)), "utf-8-sig", "replace")
    for number, line in enumerate(iter(lambda: text.readline(limits.ROW_BYTES), ""), start=1):
        if len(line) == limits.ROW_BYTES:
            what = f"a line of {limits.ROW_BYTES >> 20} MiB"
            raise limits.exceeded(f"{name}:{number}", what, "split it")
        yield line


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
