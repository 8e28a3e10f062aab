"""Prompts as paths through one tree of pieces, and the tokens that each shares with earlier ones.

A piece is a tool, a message, or a message's reasoning. It holds its text or only hashes of it. A
log gives the tokens of whole prompts, so each count is spread over the new pieces by their size.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile

from msgspec import Struct

from treeplay.traces import blocks
from treeplay.traces.blocks import Runs

BYTES_PER_TOKEN = 4  # the usual figure for English and code
HASHED_BLOCK_BYTES = 256
HASH_BYTES = 6
TOOL, REASONING = "tool definition", "reasoning"  # any other piece has its message's role
INSTRUCTIONS = (TOOL, "system", "developer")
_TEMPLATE_BYTES = 16  # about what a chat template adds to a piece
_OPENING_BYTES = 32  # text that shares less is taken to share nothing
_MOST_ALIKE = 16  # pieces at one place that a new one is compared with
_FIRST_ID = 2**27  # above the ids of estimated blocks


class Piece(Struct, frozen=True):
    kind: str
    body: bytes  # the text, or a hash of each block of it
    size: int  # of the text, in bytes
    is_hashed: bool = False
    media: int = 0  # pictures and the like, whose tokens have no text

    def shared_bytes(self, other: "Piece") -> int:
        if self.kind != other.kind:
            return 0
        view, most = memoryview(self.body), min(len(self.body), len(other.body))
        same = bisect_left(
            range(most), True, key=lambda i: not other.body.startswith(view[: i + 1])
        )
        return min(same // HASH_BYTES * HASHED_BLOCK_BYTES, self.size) if self.is_hashed else same


class PromptPath(Struct, eq=False):
    """A piece, and all that comes before it."""

    before: "PromptPath | None"
    piece: Piece
    length: int  # in pieces
    history: int  # a hash of its messages
    talk: int  # the same without instructions and reasoning, which agents rewrite; 0 for none
    tokens: float | None = None  # up to its end, once a prompt that holds it has been measured
    blocks: Runs = ()  # of that prompt

    def back(self) -> Iterator["PromptPath"]:
        path: PromptPath | None = self
        while path:
            yield path
            path = path.before

    def pieces(self) -> list[Piece]:
        return [path.piece for path in self.back()][::-1]


def longer(path: PromptPath | None, piece: Piece) -> PromptPath:
    length, history, talk = (path.length, path.history, path.talk) if path else (0, 0, 0)
    if piece.kind != TOOL:
        history = hash((history, piece))
    if piece.kind not in (*INSTRUCTIONS, REASONING):
        talk = hash((talk, piece))
    return PromptPath(path, piece, length + 1, history, talk)


class BlockIds:
    """Numbers the blocks of one corpus.

    A prompt leaves room after its ids, so that a conversation stays a few runs of ids however long
    it grows, and whatever other sessions come between its turns.
    """

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self._next = _FIRST_ID
        self._room: dict[int, int] = {}  # by the id after a prompt's last, how many are free

    def prompt(self, tokens: int, earlier: Runs = (), shared_tokens: float = 0) -> Runs:
        """The whole blocks of a prompt that begins as an earlier one does."""
        whole = tokens // self.block_size
        kept = blocks.head(earlier, int(min(shared_tokens, tokens)) // self.block_size)
        if not (new := whole - blocks.length(kept)):
            return kept
        first = sum(kept[-1]) if kept else 0
        if (room := self._room.pop(first, 0)) < new:
            first, room = self._next, new + whole
            self._next += room + 1  # so that no two ranges join
        self._room[first + new] = room - new
        return blocks.merge([*kept, (first, new)])

    def close_ranges(self) -> None:
        """No prompt so far will be continued."""
        self._room.clear()


class PromptTree:
    def __init__(self, ids: BlockIds) -> None:
        self._ids = ids
        self._paths: dict[tuple[PromptPath | None, Piece], PromptPath] = {}
        self._alike: dict[object, list[PromptPath]] = defaultdict(list)

    def path(self, pieces: Iterable[Piece], path: PromptPath | None = None) -> PromptPath | None:
        for piece in pieces:
            key = path, piece
            path = self._paths.get(key) or self._paths.setdefault(key, longer(path, piece))
        return path

    def measure(self, prompt: PromptPath, tokens: int | None) -> tuple[int, Runs]:
        """Its tokens, estimated if they are not given, and its blocks. Call it in time order."""
        new = list(takewhile(lambda path: path.tokens is None, prompt.back()))[::-1]
        known = new[0].before if new else prompt
        shared, earlier = (known.tokens or 0.0, known.blocks) if known else (0.0, ())
        sizes: list[float] = [path.piece.size + _TEMPLATE_BYTES for path in new]
        if new and (nearest := self._nearest(new[0])):
            same_bytes, other = nearest
            if other.piece.is_hashed:  # they part somewhere in the next block
                same_bytes = min(
                    same_bytes + HASHED_BLOCK_BYTES // 2, other.piece.size, new[0].piece.size
                )
            shared, earlier = shared + _tokens_within(other, same_bytes), other.blocks
            sizes[0] -= same_bytes
        tokens = tokens or max(round(shared + sum(sizes) / BYTES_PER_TOKEN), 1)
        shared = min(shared, tokens)
        runs = self._ids.prompt(tokens, earlier, shared)
        if media := sum(path.piece.media for path in new):  # they take what the text leaves over
            each = max((tokens - shared) * BYTES_PER_TOKEN - sum(sizes), 0) / media
            sizes = [size + each * path.piece.media for size, path in zip(sizes, new, strict=True)]
        whole = left = sum(sizes)
        for path, size in zip(new, sizes, strict=True):
            left -= size
            path.tokens, path.blocks = round(tokens - (tokens - shared) * left / whole, 3), runs
            self._alike[_opening(path)].append(path)
        return tokens, runs

    def _nearest(self, path: PromptPath) -> tuple[int, PromptPath] | None:
        """The measured piece at the same place that begins most like this one."""
        alike = self._alike.get(_opening(path), [])[-_MOST_ALIKE:]
        shares = [(path.piece.shared_bytes(other.piece), other) for other in reversed(alike)]
        return max(shares, key=lambda share: share[0], default=None)


def _tokens_within(path: PromptPath, text_bytes: int) -> float:
    """Of a measured piece, those of its first so many bytes."""
    tokens = (path.tokens or 0.0) - ((path.before and path.before.tokens) or 0.0)
    if path.piece.media:
        return min(text_bytes / BYTES_PER_TOKEN, tokens)
    return tokens * (text_bytes + _TEMPLATE_BYTES) / (path.piece.size + _TEMPLATE_BYTES)


def _opening(path: PromptPath) -> object:
    piece = path.piece
    return path.before, piece.kind, piece.body[: HASH_BYTES if piece.is_hashed else _OPENING_BYTES]
