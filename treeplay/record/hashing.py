"""Keyed hashes. The key is made at the start and never written, so no text can be guessed."""

import hashlib
import os
from array import array
from itertools import accumulate

from treeplay.traces.formats.gateways.recording import HashedPiece
from treeplay.traces.infer.prompts import HASH_BYTES, HASHED_BLOCK_BYTES, Piece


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
    """A table of fixed size. A beginning that loses its slot is only written again."""

    def __init__(self, slots: int = 2**18) -> None:
        self._prefixes, self._numbers = array("q", [0]) * slots, array("q", [0]) * slots

    def find(self, pieces: list[Piece]) -> tuple[list[int], tuple[int, int] | None]:
        """A hash of each beginning of a prompt, and the request that holds the longest of them."""
        _, *prefixes = accumulate(pieces, lambda before, piece: hash((before, piece)), initial=0)
        for count in range(len(prefixes), 0, -1):
            slot = prefixes[count - 1] % len(self._prefixes)
            if self._prefixes[slot] == prefixes[count - 1]:
                return prefixes, (self._numbers[slot], count)
        return prefixes, None

    def add(self, prefixes: list[int], number: int) -> None:
        for prefix in prefixes:
            slot = prefix % len(self._prefixes)
            if self._prefixes[slot] != prefix:
                self._prefixes[slot], self._numbers[slot] = prefix, number
