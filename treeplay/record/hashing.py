"""Keyed hashes. The key is made at the start and never written, so no text can be guessed."""

import hashlib
import os
from collections import OrderedDict
from itertools import accumulate

from treeplay.traces.formats.recording import HashedPiece
from treeplay.traces.infer.prompts import HASH_BYTES, HASHED_BLOCK_BYTES, Piece

_MOST_REMEMBERED = 100_000  # beginnings of prompts; one that is forgotten is only written again


class Hasher:
    def __init__(self) -> None:
        self._key = os.urandom(32)

    def name(self, text: str | None) -> str | None:
        if not text:
            return None
        return hashlib.blake2b(
            text.encode(errors="replace"), key=self._key, digest_size=8
        ).hexdigest()

    def piece(self, piece: Piece) -> HashedPiece:
        """Each hash covers all of the piece up to it, so blocks that repeat do not show."""
        state = hashlib.blake2b(key=self._key, digest_size=HASH_BYTES)
        hashes = []
        for start in range(0, piece.size, HASHED_BLOCK_BYTES):
            state.update(piece.body[start : start + HASHED_BLOCK_BYTES])
            hashes.append(state.digest())
        return HashedPiece(piece.kind, piece.size, b"".join(hashes), piece.media)


class RecentPrompts:
    def __init__(self) -> None:
        self._lines: OrderedDict[int, str] = OrderedDict()  # by a beginning, the latest last

    def find(self, pieces: list[Piece]) -> tuple[list[int], tuple[str, int] | None]:
        """A hash of each beginning of a prompt, and the line that holds the longest of them."""
        _, *prefixes = accumulate(pieces, lambda before, piece: hash((before, piece)), initial=0)
        for count in range(len(prefixes), 0, -1):
            if line := self._lines.get(prefixes[count - 1]):
                return prefixes, (line, count)
        return prefixes, None

    def add(self, prefixes: list[int], line: str) -> None:
        for prefix in prefixes:
            self._lines.setdefault(prefix, line)
            self._lines.move_to_end(prefix)
        while len(self._lines) > _MOST_REMEMBERED:
            self._lines.popitem(last=False)
