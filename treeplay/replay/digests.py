"""Digests of what a run reads, taken as it reads, so that no run waits for a whole corpus.

They are of trees and not of bytes, so the way in which a file was saved does not count.
"""

import contextlib
import functools
import hashlib
import json
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from treeplay.errors import InputError
from treeplay.settings import Settings
from treeplay.store.state import TraceDigests
from treeplay.traces.corpus import Corpus, is_on_disk
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.text.source import source_text

_KEPT_BITS = 5  # a digest is kept at 16 counts between one power of two and the next
_MOST_REPEATED = 512
_LOOK_AHEAD_BYTES = 4_000_000
# Roughly what each costs to read, in bytes of a file.
_REQUEST_BYTES, _BLOCK_BYTES, _TEXT_TOKEN_BYTES = 400, 8, 4


class FirstPass:
    """The items of a corpus, with the digests of those read so far."""

    def __init__(self, corpus: Corpus, also_at: Iterable[int] = ()) -> None:
        self.digests = TraceDigests([], False)  # replaced, never changed: another thread saves it
        self._corpus, self._also_at = corpus, set(also_at)
        self._unread = corpus.trees()
        self._ahead: deque[Tree | Skipped | InputError] = deque()
        self._has_ended = False
        self._hash = hashlib.sha256()
        self._kept: list[tuple[int, str]] = []
        self._bytes = 0.0

    def __iter__(self) -> Iterator[Tree | Skipped]:
        while self._ahead or self._read():
            if isinstance(item := self._ahead.popleft(), InputError):
                raise item
            yield item

    def look_ahead(self, most_traces: float) -> None:
        """A fixed amount, so that a small corpus is known whole however short the run."""
        while self._corpus.is_on_disk and self._bytes < _LOOK_AHEAD_BYTES:
            if self.digests.count >= most_traces or not self._read():
                return

    def _read(self) -> bool:
        if self._has_ended:
            return False
        try:
            item = next(self._unread)
        except StopIteration:
            self.digests, self._has_ended = TraceDigests(self.digests.first, True), True
            return False
        except InputError as error:  # it counts only if the run gets that far
            self.digests, self._has_ended = TraceDigests(self.digests.first, True), True
            self._ahead.append(error)
            return True
        self._ahead.append(item)
        self._bytes += _size_bytes(item) if isinstance(item, Tree) else _REQUEST_BYTES
        if isinstance(item, Tree):
            self._add(item)
        return True

    def _add(self, tree: Tree) -> None:
        for part in _parts_of(tree):
            self._hash.update(msgspec.msgpack.encode(part))
        count = self.digests.count + 1
        first = [*self._kept, (count, self._hash.hexdigest()[:12])]
        spacing = 1 << max(count.bit_length() - _KEPT_BITS, 0)
        if count % spacing == 0 or count in self._also_at:
            self._kept = first
        self.digests = TraceDigests(first, False)


def digests_like(earlier: Iterable[TraceDigests], corpus: Corpus) -> TraceDigests:
    """Of the corpus as it is now, read as far as the earlier runs read it."""
    ends = [(digests.count, digests.is_whole) for digests in earlier]
    wanted = max(count + is_whole for count, is_whole in ends)  # one more shows that it has grown
    reading = FirstPass(corpus, also_at=(count for count, _ in ends))
    with contextlib.suppress(InputError):
        for _ in reading:
            if reading.digests.count >= wanted:
                break
    return reading.digests


def text_digest(settings: Settings) -> str | None:
    """Of the part of `--corpus` that prompts are cut from."""
    if settings.corpus and is_on_disk(settings.corpus):
        with contextlib.suppress(InputError):  # a run that needs it says what is wrong
            text = source_text(settings.seed, Path(settings.corpus))
            return hashlib.sha256(text.encode()).hexdigest()[:16]
    return None


def _parts_of(tree: Tree) -> Iterator[object]:
    """Stored digests rest on this list, so a later field must count only when it is used."""

    @functools.cache  # each request repeats the messages before it
    def of_message(message: bytes) -> bytes:
        return _digest_of_json(json.loads(message))

    parents = [agent.parent for agent in tree.agents]
    yield tree.trace_id, tree.block_size, tree.global_ids, tree.arrival_s, parents
    lengths: dict[int, int] = {}  # of each agent's latest prompt, in messages
    for r in tree.requests:
        edges = [(edge.source, float(edge.delay_s), edge.from_send) for edge in r.after]
        tokens, _ = r.as_sent
        yield r.agent, float(r.recorded_s), tokens, r.output_tokens, edges
        if text := r.text:
            # Of a very long conversation, only what is new, or the cost would be its square.
            length, before = len(text.transcript), lengths.get(r.agent, 0)
            messages = text.transcript[before if _MOST_REPEATED < before < length else 0 :]
            lengths[r.agent] = length
            yield b"".join(map(of_message, messages)), _digest_of_json(text.fields)
            yield text.reply_at, text.needs_live_reply, text.forces_output
        else:
            yield r.blocks, list(r.layout.starts), r.layout.roles


def _digest_of_json(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:8]


def _size_bytes(tree: Tree) -> float:
    token_bytes = _TEXT_TOKEN_BYTES if tree.requests[0].text else _BLOCK_BYTES / tree.block_size
    return sum(_REQUEST_BYTES + request.input_tokens * token_bytes for request in tree.requests)
