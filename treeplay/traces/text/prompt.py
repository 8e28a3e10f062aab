"""From a request's block ids to its prompt, as JSON bytes.

The coordinator calls `describe`; a worker renders the result. A block is a two-word stamp and a
body cut from the pool. Consecutive ids take consecutive bodies and stamps, so a run of ids is two
list slices. Bodies repeat after one lap of the pool, but each lap pairs them with other stamps.
"""

from array import array
from functools import lru_cache
from itertools import islice
from math import ceil
from random import Random

import msgspec

from treeplay.traces.blocks import Runs, head, length
from treeplay.traces.model import ASSISTANT, SYSTEM, USER, Request, Tree
from treeplay.traces.text.pool import MARKER_WORDS, Pool, digest

MARKER_LENGTH_WORDS = 8
USUAL_BLOCK_SIZE = 64
SMALLEST_CUT_BLOCK = 8  # a smaller block has no room for pool text: it only spells its id
STAMP_WORDS = 2
UNIQUE_STAMP_WORDS = 5
STAMPS = 4096
FEWEST_BODIES = 256
REMEMBERED = 2048  # of things that the requests of a tree share

_NEXT_MESSAGE = {
    role: b'"},{"role":"%s","content":"' % name
    for role, name in [(SYSTEM, b"system"), (USER, b"user"), (ASSISTANT, b"assistant")]
}


_shared_digest = lru_cache(REMEMBERED)(digest)


class PromptSpec(msgspec.Struct, array_like=True, frozen=True, gc=False):
    marker: str
    text_key: int  # with a block's id, decides its text
    block_size: int
    blocks: Runs
    tail_key: int
    tail_tokens: int
    starts: bytes  # Layout.starts, as 32-bit integers
    roles: bytes


def marker(salt: str, key: str) -> str:
    """48 bits as 32 characters and 8 tokens. Prompts with different markers share no prefix."""
    number, base = digest("marker", salt, key), len(MARKER_WORDS)
    return "".join(MARKER_WORDS[number // base**i % base] for i in range(MARKER_LENGTH_WORDS))


def describe(
    tree: Tree, index: int, seed: int, marker: str, fitted: Request | None = None
) -> PromptSpec:
    """All that a worker needs to render request `index`, which has no `text` of its own."""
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


class Renderer:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        pairs = range(len(pool.units) ** STAMP_WORDS)
        chosen = Random(0).sample(pairs, min(STAMPS, len(pairs)))
        self._stamps = [pool.spell(number, STAMP_WORDS) for number in chosen]
        self._bodies: dict[int, list[bytes]] = {}
        self._opening = lru_cache(REMEMBERED)(self._unique)
        self.prepare(USUAL_BLOCK_SIZE)

    def prepare(self, block_size: int) -> None:
        """Cut the pool for a block size now; otherwise its first request waits for that."""
        if block_size >= SMALLEST_CUT_BLOCK and block_size not in self._bodies:
            body_tokens = block_size - STAMP_WORDS * self._pool.unit_tokens
            count = max(FEWEST_BODIES, int(sum(self._pool.tokens) / body_tokens))
            bodies = islice(self._pool.cut(body_tokens), count)
            self._bodies[block_size] = list(dict.fromkeys(bodies))

    def messages(self, spec: PromptSpec) -> list[bytes]:
        """Pieces of the JSON array of messages."""
        parts = self._parts(spec)
        for start, role in zip(memoryview(spec.starts).cast("I"), spec.roles, strict=True):
            parts[2 * start] = _NEXT_MESSAGE[role] + parts[2 * start]
        parts[0] = parts[0].removeprefix(b'"},')
        return [b"[", b"".join(parts), b'"}]']

    def prompt(self, spec: PromptSpec) -> list[bytes]:
        """Pieces of one JSON string: the same text, with no roles."""
        return [b'"', b"".join(self._parts(spec)), b'"']

    def _parts(self, spec: PromptSpec) -> list[bytes]:
        """Two parts for each block, then one for the tail."""
        parts = self._blocks(spec.text_key, spec.block_size, spec.blocks)
        # The marker takes the place of text at the start of the first message, or else in the
        # tail, as long as that leaves as many tokens again to tell prompts apart.
        marker_tokens = round(len(spec.marker.split()) * self._pool.marker_word_tokens)
        lead = ceil(2 * marker_tokens / spec.block_size)
        first_message_blocks = min([len(parts) // 2, *memoryview(spec.starts).cast("I")[1:2]])
        tail_tokens = spec.tail_tokens
        if 0 < lead <= first_message_blocks:
            key = _shared_digest(spec.text_key, head(spec.blocks, lead))
            parts[: 2 * lead] = [b""] * (2 * lead)
            parts[0] = self._opening(key, lead * spec.block_size - marker_tokens)
        elif 2 * marker_tokens <= tail_tokens:
            tail_tokens -= marker_tokens
        parts.append(self._unique(spec.tail_key, tail_tokens))
        parts[0] = msgspec.json.encode(spec.marker)[1:-1] + parts[0]
        return parts

    def _blocks(self, key: int, block_size: int, runs: Runs) -> list[bytes]:
        """A stamp and a body for each id."""
        parts, at = [b""] * (2 * length(runs)), 0
        if block_size < SMALLEST_CUT_BLOCK:
            parts[::2] = [text for run in runs for text in self._spelled(key, block_size, *run)]
            return parts
        self.prepare(block_size)
        bodies, stamps = self._bodies[block_size], self._stamps
        for first, count in runs:
            while count:
                lap, body = divmod(key + first, len(bodies))
                era, shift = divmod(lap, len(stamps))  # within an era, no two ids give one pair
                stamp = (_shared_digest(key, era) + shift + body) % len(stamps)
                step = min(count, len(bodies) - body, len(stamps) - stamp)
                parts[at : at + 2 * step : 2] = stamps[stamp : stamp + step]
                parts[at + 1 : at + 2 * step : 2] = bodies[body : body + step]
                first, count, at = first + step, count - step, at + 2 * step
        return parts

    def _spelled(self, key: int, block_size: int, first: int, count: int) -> list[bytes]:
        """Each lap of ids goes through all possible texts, in an order of its own."""
        units, base = self._pool.units, len(self._pool.units)
        possible, end = base**block_size, first + count
        numbers: list[int] = []
        for lap in range(first // possible, (end - 1) // possible + 1):
            # With b odd and c even, a + bx + cx^2 permutes the numbers below a power of two.
            a, b, c = digest(key, lap), digest(key, lap, "b") | 1, digest(key, lap, "c") * 2
            ids = range(max(first, lap * possible), min(end, (lap + 1) * possible))
            numbers += [(a + (b + c * x) * x) % possible for x in ids]
        places = [base**digit for digit in range(block_size)]
        digits = [[units[number // place % base] for number in numbers] for place in places]
        return list(map(b"".join, zip(*digits, strict=True)))

    def _unique(self, key: int, tokens: int) -> bytes:
        """Text of any length that differs from every other key's in its first words."""
        pool = self._pool
        words = min(UNIQUE_STAMP_WORDS, round(tokens / pool.unit_tokens))
        rest = max(0.0, tokens - words * pool.unit_tokens)
        blocks, rest = divmod(rest, USUAL_BLOCK_SIZE)
        parts = [pool.spell(key, words), next(pool.cut(rest, start=key))]
        return b"".join(parts + self._blocks(key, USUAL_BLOCK_SIZE, ((0, int(blocks)),)))
