"""This module finds how many tokens each logged prompt shares with earlier prompts.

A prompt is a sequence of pieces. A piece is a tool definition, a message, or a message's reasoning,
and it holds either its text or only hashes of it. All prompts are paths in one trie of pieces. A
log gives token counts only for whole prompts, so each count is divided among the prompt's new
pieces in proportion to their size.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile

from msgspec import Struct

from treeplay.traces import blocks
from treeplay.traces.blocks import IdRanges

BYTES_PER_TOKEN = 4  # the usual figure for English and code
HASHED_BLOCK_BYTES = 256
HASH_BYTES = 6
# The kind of any other piece is the role of its message.
TOOL, REASONING = "tool definition", "reasoning"
INSTRUCTION_KINDS = (TOOL, "system", "developer")
_TEMPLATE_BYTES = 16  # roughly what a chat template adds to each piece
_OPENING_BYTES = 32  # Pieces that share fewer leading bytes are treated as sharing none.
_MAX_SIMILAR_PIECES = 16  # the most pieces at one position that a new piece is compared with
_FIRST_ID = 2**27  # This is above the ids that a `PromptMeter` gives out.


class Piece(Struct, frozen=True):
    kind: str
    body: bytes  # the text, or a hash of each block of it
    size: int  # the length of the text in bytes
    is_hashed: bool = False
    media: int = 0  # the number of images and other parts that cost tokens but have no text

    def shared_bytes(self, other: "Piece") -> int:
        """Return how many leading bytes of text the two pieces share."""
        if self.kind != other.kind:
            return 0
        view = memoryview(self.body)
        common_length = min(len(self.body), len(other.body))
        same = bisect_left(
            range(common_length), True, key=lambda i: not other.body.startswith(view[: i + 1])
        )
        return min(same // HASH_BYTES * HASHED_BLOCK_BYTES, self.size) if self.is_hashed else same


class PromptPath(Struct, eq=False):
    """A prompt path is a node of the trie. It stands for a piece and all the pieces before it."""

    before: "PromptPath | None"
    piece: Piece
    length: int  # in pieces
    history_hash: int  # a hash of all pieces except the tools
    # This hash also leaves out instructions and reasoning, which agents rewrite. It is 0 if no
    # piece remains.
    dialogue_hash: int
    # These two are set when the first prompt that contains this path is measured.
    tokens: float | None = None  # the tokens up to the end of this piece
    blocks: IdRanges = ()  # the blocks of that whole prompt

    def prefixes(self) -> Iterator["PromptPath"]:
        """Yield this path and each of its prefixes, longest first."""
        path: PromptPath | None = self
        while path:
            yield path
            path = path.before

    def pieces(self) -> list[Piece]:
        return [path.piece for path in self.prefixes()][::-1]


def extend_path(path: PromptPath | None, piece: Piece) -> PromptPath:
    """Return a new path that adds `piece` to `path`."""
    length, history_hash, dialogue_hash = (
        (path.length, path.history_hash, path.dialogue_hash) if path else (0, 0, 0)
    )
    if piece.kind != TOOL:
        history_hash = hash((history_hash, piece))
    if piece.kind not in (*INSTRUCTION_KINDS, REASONING):
        dialogue_hash = hash((dialogue_hash, piece))
    return PromptPath(path, piece, length + 1, history_hash, dialogue_hash)


class BlockIds:
    """This allocates the block ids of one trace set.

    Free ids are reserved after each prompt, so that a conversation stays a few ranges of ids
    however long it grows, and whichever other sessions come between its turns.
    """

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self._next = _FIRST_ID
        self._reserved: dict[
            int, int
        ] = {}  # the number of reserved ids, keyed by the first of them

    def prompt(self, tokens: int, earlier: IdRanges = (), shared_tokens: float = 0) -> IdRanges:
        """Return the ids of a prompt whose first `shared_tokens` are those of `earlier`."""
        whole_blocks = tokens // self.block_size
        shared_ids = blocks.head(earlier, int(min(shared_tokens, tokens)) // self.block_size)
        new_blocks = whole_blocks - blocks.length(shared_ids)
        if not new_blocks:
            return shared_ids
        first = 0
        if shared_ids:
            last_run_start, last_run_length = shared_ids[-1]
            first = last_run_start + last_run_length
        reserved = self._reserved.pop(first, 0)
        if reserved < new_blocks:
            first = self._next
            reserved = new_blocks + whole_blocks
            self._next += reserved + 1  # The gap keeps two ranges from merging.
        self._reserved[first + new_blocks] = reserved - new_blocks
        return blocks.merge([*shared_ids, (first, new_blocks)])

    def close_ranges(self) -> None:
        """Release the reserved ids, because no prompt so far will be continued."""
        self._reserved.clear()


class PromptTree:
    """A prompt tree is the trie of all prompts that have been read."""

    def __init__(self, ids: BlockIds) -> None:
        self._ids = ids
        self._paths: dict[tuple[PromptPath | None, Piece], PromptPath] = {}
        self._by_opening: dict[object, list[PromptPath]] = defaultdict(list)

    def path(self, pieces: Iterable[Piece], path: PromptPath | None = None) -> PromptPath | None:
        """Return the path for `pieces` after `path`, adding nodes where necessary."""
        for piece in pieces:
            key = path, piece
            path = self._paths.get(key) or self._paths.setdefault(key, extend_path(path, piece))
        return path

    def measure(self, prompt: PromptPath, tokens: int | None) -> tuple[int, IdRanges]:
        """Return the prompt's tokens and blocks. Prompts must be measured in order of time.

        If `tokens` is 0 or None, the count is estimated from the size of the text.
        """
        new_paths = list(takewhile(lambda path: path.tokens is None, prompt.prefixes()))[::-1]
        known = new_paths[0].before if new_paths else prompt
        shared_tokens, earlier_blocks = (known.tokens or 0.0, known.blocks) if known else (0.0, ())
        sizes: list[float] = [path.piece.size + _TEMPLATE_BYTES for path in new_paths]
        if new_paths and (nearest := self._nearest(new_paths[0])):
            same_bytes, other = nearest
            # The texts diverge somewhere in the next hashed block, so assume its middle.
            if other.piece.is_hashed:
                same_bytes = min(
                    same_bytes + HASHED_BLOCK_BYTES // 2, other.piece.size, new_paths[0].piece.size
                )
            shared_tokens += _tokens_within(other, same_bytes)
            earlier_blocks = other.blocks
            sizes[0] -= same_bytes
        tokens = tokens or max(round(shared_tokens + sum(sizes) / BYTES_PER_TOKEN), 1)
        shared_tokens = min(shared_tokens, tokens)
        ranges = self._ids.prompt(tokens, earlier_blocks, shared_tokens)
        # Images take the tokens that the text does not explain.
        if media := sum(path.piece.media for path in new_paths):
            bytes_per_image = (
                max((tokens - shared_tokens) * BYTES_PER_TOKEN - sum(sizes), 0) / media
            )
            sizes = [
                size + bytes_per_image * path.piece.media
                for size, path in zip(sizes, new_paths, strict=True)
            ]
        total_bytes = remaining_bytes = sum(sizes)
        for path, size in zip(new_paths, sizes, strict=True):
            remaining_bytes -= size
            path.tokens = round(
                tokens - (tokens - shared_tokens) * remaining_bytes / total_bytes, 3
            )
            path.blocks = ranges
            self._by_opening[_opening(path)].append(path)
        return tokens, ranges

    def _nearest(self, path: PromptPath) -> tuple[int, PromptPath] | None:
        """Return the measured sibling that shares most with this piece, after the bytes shared."""
        similar = self._by_opening.get(_opening(path), [])[-_MAX_SIMILAR_PIECES:]
        shares = [(path.piece.shared_bytes(other.piece), other) for other in reversed(similar)]
        return max(shares, key=lambda share: share[0], default=None)


def _tokens_within(path: PromptPath, text_bytes: int) -> float:
    """Return the tokens in the first `text_bytes` of a measured piece."""
    tokens = path.tokens or 0.0
    if path.before:
        tokens -= path.before.tokens or 0.0
    if path.piece.media:
        return min(text_bytes / BYTES_PER_TOKEN, tokens)
    return tokens * (text_bytes + _TEMPLATE_BYTES) / (path.piece.size + _TEMPLATE_BYTES)


def _opening(path: PromptPath) -> object:
    """Return a key that is equal for sibling pieces that begin with the same bytes."""
    piece = path.piece
    return path.before, piece.kind, piece.body[: HASH_BYTES if piece.is_hashed else _OPENING_BYTES]
