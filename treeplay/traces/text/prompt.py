"""This module renders a request's block ids as prompt text, encoded as JSON.

The coordinator calls `describe`, and a worker renders the resulting `PromptSpec`. A block's text
depends only on the seed, the block id and, for local ids, the trace id.

Each block is a two-word stamp followed by a body that is cut from the pool. Consecutive ids take
consecutive stamps and bodies, so a range of ids costs two list slices. Bodies repeat after one pass
through the pool, but each pass pairs them with different stamps.

Each prompt opens with a marker, which keeps runs, and repeats of one trace, from sharing a prefix
cache.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from math import ceil
from random import Random

import msgspec

from treeplay.traces.blocks import IdRanges, head, length
from treeplay.traces.model import ASSISTANT, SYSTEM, USER, Request, Tree
from treeplay.traces.text.pool import MARKER_WORDS, Pool, digest

MARKER_LENGTH_WORDS = 8
USUAL_BLOCK_SIZE = 64
# A smaller block has no room for pool text, so its words only encode its id. Such blocks are slow
# to render, and two blocks of one token can be equal.
MIN_POOL_BLOCK_SIZE = 8
STAMP_WORDS = 2
UNIQUE_STAMP_WORDS = 5
MAX_STAMPS = 4096
MIN_BODIES = 256
CACHE_ENTRIES = 2048  # entries in each cache of values that the requests of a tree share

_NEXT_MESSAGE = {
    role: b'"},{"role":"%s","content":"' % name
    for role, name in [(SYSTEM, b"system"), (USER, b"user"), (ASSISTANT, b"assistant")]
}


_shared_digest = lru_cache(CACHE_ENTRIES)(digest)


class PromptSpec(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A prompt spec is the small message from which a worker renders one prompt."""

    marker: str
    text_key: int  # This key and a block's id determine the block's text.
    block_size: int
    blocks: IdRanges
    tail_key: int
    tail_tokens: int
    starts: bytes  # Layout.starts, as 32-bit integers
    roles: bytes


def marker(salt: str, key: str) -> str:
    """Return a 48-bit marker of 8 tokens and 32 characters.

    Prompts with different markers share no prefix.
    """
    number, base = digest("marker", salt, key), len(MARKER_WORDS)
    return "".join(MARKER_WORDS[number // base**i % base] for i in range(MARKER_LENGTH_WORDS))


def describe(
    tree: Tree, index: int, seed: int, marker: str, fitted: Request | None = None
) -> PromptSpec:
    """Return the spec for request `index`, which must have no real text.

    `fitted` replaces that request if it has been fitted to the server's chat template.
    """
    request = fitted or tree.requests[index]
    return PromptSpec(
        marker=marker,
        text_key=_shared_digest(seed) if tree.global_ids else _shared_digest(seed, tree.trace_id),
        block_size=tree.block_size,
        blocks=request.blocks,
        tail_key=digest(seed, tree.trace_id, request.agent, index),
        tail_tokens=request.input_tokens - length(request.blocks) * tree.block_size,
        starts=array("I", request.layout.starts).tobytes(),
        roles=request.layout.roles,
    )


def _messages(parts: list[bytes], starts: Sequence[int], roles: bytes) -> list[bytes]:
    """Return the JSON array of the messages that begin at these blocks, in pieces."""
    for start, role in zip(starts, roles, strict=True):
        parts[2 * start] = _NEXT_MESSAGE[role] + parts[2 * start]
    del parts[: 2 * starts[0]]
    parts[0] = parts[0].removeprefix(b'"},')
    return [b"[", b"".join(parts), b'"}]']


class Renderer:
    """A renderer builds prompts from the text of one pool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        pairs = range(len(pool.fillers) ** STAMP_WORDS)
        chosen = Random(0).sample(pairs, min(MAX_STAMPS, len(pairs)))
        self._stamps = [pool.spell(number, STAMP_WORDS) for number in chosen]
        self._bodies: dict[int, list[bytes]] = {}
        self._opening = lru_cache(CACHE_ENTRIES)(self._unique_text)
        self.prepare(USUAL_BLOCK_SIZE)

    def prepare(self, block_size: int) -> None:
        """Cut the pool for a block size in advance, so that its first request need not wait."""
        if block_size >= MIN_POOL_BLOCK_SIZE and block_size not in self._bodies:
            body_tokens = block_size - STAMP_WORDS * self._pool.tokens_per_filler
            count = max(MIN_BODIES, int(sum(self._pool.tokens) / body_tokens))
            bodies = islice(self._pool.cut(body_tokens), count)
            self._bodies[block_size] = list(dict.fromkeys(bodies))

    def messages(self, spec: PromptSpec) -> list[bytes]:
        """Return byte strings that join into the JSON array of messages."""
        return _messages(self._parts(spec), memoryview(spec.starts).cast("I"), spec.roles)

    def first_text_and_other_messages(self, spec: PromptSpec) -> tuple[list[bytes], list[bytes]]:
        """Return the first message's text as a JSON string, and the others as a JSON array.

        Each is given in pieces, and the array has none if there is no other message.
        """
        parts, starts = self._parts(spec), memoryview(spec.starts).cast("I")[1:]
        if not starts:
            return [b'"', b"".join(parts), b'"'], []
        first = [b'"', b"".join(parts[: 2 * starts[0]]), b'"']
        return first, _messages(parts, starts, spec.roles[1:])

    def prompt(self, spec: PromptSpec) -> list[bytes]:
        """Return byte strings that join into one JSON string with the same text and no roles."""
        return [b'"', b"".join(self._parts(spec)), b'"']

    def _parts(self, spec: PromptSpec) -> list[bytes]:
        """Return the stamp and the body of each block, followed by the tail."""
        parts = self._blocks(spec.text_key, spec.block_size, spec.blocks)
        # The marker replaces text at the start of the first message, or else in the tail, so that
        # the prompt keeps its length. That needs room for twice the marker's tokens, because the
        # rest must still tell prompts apart. Without such room, the marker makes the prompt longer.
        marker_tokens = round(len(spec.marker.split()) * self._pool.marker_word_tokens)
        lead_blocks = ceil(2 * marker_tokens / spec.block_size)
        first_message_blocks = min([len(parts) // 2, *memoryview(spec.starts).cast("I")[1:2]])
        tail_tokens = spec.tail_tokens
        if 0 < lead_blocks <= first_message_blocks:
            key = _shared_digest(spec.text_key, head(spec.blocks, lead_blocks))
            parts[: 2 * lead_blocks] = [b""] * (2 * lead_blocks)
            parts[0] = self._opening(key, lead_blocks * spec.block_size - marker_tokens)
        elif 2 * marker_tokens <= tail_tokens:
            tail_tokens -= marker_tokens
        parts.append(self._unique_text(spec.tail_key, tail_tokens))
        parts[0] = msgspec.json.encode(spec.marker)[1:-1] + parts[0]
        return parts

    def _blocks(self, key: int, block_size: int, ranges: IdRanges) -> list[bytes]:
        """Return a stamp and a body for each id."""
        parts, at = [b""] * (2 * length(ranges)), 0
        if block_size < MIN_POOL_BLOCK_SIZE:
            parts[::2] = [
                text for ids in ranges for text in self._small_blocks(key, block_size, *ids)
            ]
            return parts
        self.prepare(block_size)
        bodies, stamps = self._bodies[block_size], self._stamps
        for first, count in ranges:
            while count:
                cycle, body = divmod(key + first, len(bodies))
                # Within one `pairing`, no two ids get the same pair of stamp and body.
                pairing, shift = divmod(cycle, len(stamps))
                stamp = (_shared_digest(key, pairing) + shift + body) % len(stamps)
                step = min(count, len(bodies) - body, len(stamps) - stamp)
                parts[at : at + 2 * step : 2] = stamps[stamp : stamp + step]
                parts[at + 1 : at + 2 * step : 2] = bodies[body : body + step]
                first, count, at = first + step, count - step, at + 2 * step
        return parts

    def _small_blocks(self, key: int, block_size: int, first: int, count: int) -> list[bytes]:
        """Return the texts of blocks that are too small for a body.

        Each cycle of ids goes through all possible texts, and each cycle uses a different order.
        """
        fillers, base = self._pool.fillers, len(self._pool.fillers)
        possible, end = base**block_size, first + count
        numbers: list[int] = []
        for cycle in range(first // possible, (end - 1) // possible + 1):
            # With b odd and c even, a + bx + cx^2 permutes the numbers below a power of two.
            a, b, c = digest(key, cycle), digest(key, cycle, "b") | 1, digest(key, cycle, "c") * 2
            ids = range(max(first, cycle * possible), min(end, (cycle + 1) * possible))
            numbers += [(a + (b + c * x) * x) % possible for x in ids]
        place_values = [base**digit for digit in range(block_size)]
        digits = [
            [fillers[number // place_value % base] for number in numbers]
            for place_value in place_values
        ]
        return list(map(b"".join, zip(*digits, strict=True)))

    def _unique_text(self, key: int, tokens: int) -> bytes:
        """Return `tokens` tokens of text whose first words differ from those of any other key."""
        pool = self._pool
        words = min(UNIQUE_STAMP_WORDS, round(tokens / pool.tokens_per_filler))
        rest = max(0.0, tokens - words * pool.tokens_per_filler)
        blocks, rest = divmod(rest, USUAL_BLOCK_SIZE)
        parts = [pool.spell(key, words), next(pool.cut(rest, start=key))]
        return b"".join(parts + self._blocks(key, USUAL_BLOCK_SIZE, ((0, int(blocks)),)))
