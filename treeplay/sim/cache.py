"""One rank's prefix cache: a radix tree with LRU eviction and a host tier.

A node is always less recently used than its parent, so the oldest node is always a leaf. The
device holds the tree's most recently used part. A write-through host tier holds a copy of the whole
tree. A write-back one holds only what the device has evicted, so the two sizes add up.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

# Token ids. A run of blocks is a range, so it costs the same whatever its length.
Piece: TypeAlias = "range | array[int]"


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    """Tokens beyond the pieces match nothing. Prompts share only within a namespace."""

    namespace: Hashable
    pieces: tuple[Piece, ...]
    tokens: int


def block_prompt(
    namespace: Hashable, runs: Iterable[tuple[int, int]], block_size: int, tokens: int
) -> TokenizedPrompt:
    """A prompt from (first block id, count) runs."""
    pieces = [range(first * block_size, (first + count) * block_size) for first, count in runs]
    return TokenizedPrompt((namespace, block_size), tuple(pieces), tokens)


@dataclass(slots=True, eq=False)
class _RadixNode:
    parent: "_RadixNode | None"
    label: Hashable  # its key among the parent's children
    ids: Piece
    start: int  # positions in the prompt
    end: int
    on_device: bool = True
    pins: int = 0
    children: dict[Hashable, "_RadixNode"] = field(default_factory=dict)
    # A chain of nodes is merged to keep walks short. SGLang evicts node by node, so eviction still
    # stops at the positions where they met.
    seams: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Lease:
    """A running request's hold on the cache."""

    prompt: TokenizedPrompt
    device_hit: int
    host_hit: int
    _last: _RadixNode  # the end of its pinned prefix
    _private_tokens: int  # room that it holds outside the tree


class PrefixCache:
    """For each request: `admit`, then `store` as its prompt is computed, then `release`."""

    def __init__(
        self,
        device_tokens: int,
        host_tokens: int = 0,
        page_size: int = 1,
        enabled: bool = True,
        writes_back: bool = False,
    ) -> None:
        self.device_tokens = device_tokens
        self.host_tokens = host_tokens
        self.page_size = page_size
        self.enabled = enabled
        self.writes_back = writes_back
        self.used_tokens = 0  # pinned or held by running requests
        self.evictable_tokens = 0  # on the device and not pinned
        self.stored_tokens = 0  # in the tree, on either tier
        self._off_device_tokens = 0  # of those
        self.inserted_tokens = 0  # these four only ever rise
        self.peak_tokens = 0  # the most room wanted on the device
        self.evicted_tokens = 0
        self.loaded_tokens = 0
        self._root = _RadixNode(None, None, range(0), 0, 0)
        # Unpinned nodes, oldest first.
        self._device_lru: OrderedDict[_RadixNode, None] = OrderedDict()
        self._host_lru: OrderedDict[_RadixNode, None] = OrderedDict()

    @property
    def host_wanted_tokens(self) -> int:
        """Under write-back, a copy of what is back on the device is the first to give way."""
        return self._off_device_tokens if self.writes_back else self.stored_tokens

    def admit(self, prompt: TokenizedPrompt, output_tokens: int) -> Lease | None:
        """Pin the cached prefix and make room for the rest. None if running requests leave none."""
        # The last token is always computed, since the first output token comes from it.
        node, matched = self._match(self._root, prompt, prompt.tokens - 1)
        last = self._node_ending_at(node, self._whole_pages(matched))
        on_host = self._pin(last, self._root)
        host_hit = sum(node.end - node.start for node in on_host)
        private = -self._whole_pages(last.end - prompt.tokens - output_tokens)  # rounded up
        if self.used_tokens + host_hit + private > self.device_tokens:
            self._unpin(last)
            return None
        self._move_to_device(on_host)
        self.loaded_tokens += host_hit
        if self.writes_back and host_hit:
            # What makes way for it goes to the host first, while it still has its room there.
            self._evict(leaving_host_tokens=host_hit)
        self.used_tokens += private
        self._evict()
        return Lease(prompt, last.end - host_hit, host_hit, last, private)

    def store(self, lease: Lease, computed_tokens: int) -> None:
        """Let other requests hit the prompt's first tokens."""
        pinned, end = lease._last, self._whole_pages(computed_tokens)
        if not self.enabled or end <= pinned.end:
            return
        last = self._node_ending_at(*self._match(pinned, lease.prompt, end))
        self._move_to_device(self._pin(last, pinned))
        for piece, offset, stop in _slices(lease.prompt, last.end, end):
            label = piece[offset] if last.end else (lease.prompt.namespace, piece[offset])
            child = _RadixNode(last, label, piece[offset:stop], last.end, last.end + stop - offset)
            child.pins = 1
            last.children[label] = child
            last = child
            self.used_tokens += stop - offset
            self._count_inserted(stop - offset)
        lease._last = last
        lease._private_tokens -= last.end - pinned.end
        self.used_tokens -= last.end - pinned.end
        self._evict()

    def release(self, lease: Lease, generated_tokens: int) -> None:
        """The request has ended. What it generated stays in the cache, but nothing will hit it."""
        self.used_tokens -= lease._private_tokens
        rest = self._whole_pages(lease.prompt.tokens + generated_tokens - 1) - lease._last.end
        if self.enabled and generated_tokens and rest > 0:
            self._device_lru[_RadixNode(None, None, range(rest), 0, rest)] = None
            self.evictable_tokens += rest
            self._count_inserted(rest)
        self._unpin(lease._last)
        self._evict()

    def flush(self) -> None:
        """Forget everything. No request may be running."""
        self._root.children.clear()
        self._device_lru.clear()
        self._host_lru.clear()
        self.evictable_tokens = self.stored_tokens = self._off_device_tokens = 0

    def _whole_pages(self, tokens: int) -> int:
        return tokens - tokens % self.page_size

    def _count_inserted(self, tokens: int) -> None:
        self.stored_tokens += tokens
        self.inserted_tokens += tokens

    def _match(self, node: _RadixNode, prompt: TokenizedPrompt, end: int) -> tuple[_RadixNode, int]:
        """Follow the prompt down from `node`: the node where it leaves the tree, and where."""
        at = node.end
        for piece, offset, stop in _slices(prompt, at, end):
            while offset < stop:
                if at == node.end:
                    label = piece[offset] if at else (prompt.namespace, piece[offset])
                    if label not in node.children:
                        return node, at
                    node = node.children[label]
                size, skip = min(stop - offset, node.end - at), at - node.start
                shared = _shared(node.ids[skip : skip + size], piece[offset : offset + size])
                at += shared
                offset += shared
                if shared < size:
                    return node, at
        return node, at

    def _node_ending_at(self, node: _RadixNode, position: int) -> _RadixNode:
        """Find it among `node` and its ancestors. A node that is split off is in no LRU list."""
        while node.parent and node.start >= position:
            node = node.parent
        if node.end == position:
            return node
        size = position - node.start
        upper = _RadixNode(node.parent, node.label, node.ids[:size], node.start, position)
        upper.on_device, upper.pins = node.on_device, node.pins
        upper.seams = node.seams[: bisect_left(node.seams, position)]
        del node.seams[: bisect_right(node.seams, position)]
        if node.parent:
            node.parent.children[node.label] = upper
        node.parent, node.label, node.start = upper, node.ids[size], position
        node.ids = node.ids[size:]
        upper.children[node.label] = node
        return upper

    def _pin(self, node: _RadixNode, until: _RadixNode) -> list[_RadixNode]:
        """Pin `node` and its ancestors below `until`, and return those not on the device."""
        on_host = []
        while node is not until and node.parent:
            if not node.on_device:
                self._host_lru.pop(node, None)
                on_host.append(node)
            elif not node.pins:
                self._device_lru.pop(node, None)
                self.evictable_tokens -= node.end - node.start
                self.used_tokens += node.end - node.start
            node.pins += 1
            node = node.parent
        return on_host

    def _move_to_device(self, pinned: list[_RadixNode]) -> None:
        for node in pinned:
            node.on_device = True
            self._off_device_tokens -= node.end - node.start
            self.used_tokens += node.end - node.start

    def _unpin(self, node: _RadixNode) -> None:
        below = None  # the node unpinned just before this one
        while parent := node.parent:
            node.pins -= 1
            if not node.pins:
                if node.on_device:
                    self.evictable_tokens += node.end - node.start
                    self.used_tokens -= node.end - node.start
                if below is None or not _absorb(parent, node, below):
                    (self._device_lru if node.on_device else self._host_lru)[node] = None
                    below = node
            node = parent

    def _evict(self, leaving_host_tokens: int = 0) -> None:
        self.peak_tokens = max(self.peak_tokens, self.used_tokens + self.evictable_tokens)
        while (excess := self.used_tokens + self.evictable_tokens - self.device_tokens) > 0:
            node = self._pop_oldest(self._device_lru, excess)
            node.on_device = False
            self._host_lru[node] = None
            self.evictable_tokens -= node.end - node.start
            self.evicted_tokens += node.end - node.start
            self._off_device_tokens += node.end - node.start
        host_room = self.host_tokens - leaving_host_tokens
        while self._host_lru and (excess := self.host_wanted_tokens - host_room) > 0:
            node = self._pop_oldest(self._host_lru, excess)
            self.stored_tokens -= node.end - node.start
            self._off_device_tokens -= node.end - node.start
            if node.parent:
                del node.parent.children[node.label]

    def _pop_oldest(self, lru: OrderedDict[_RadixNode, None], tokens: int) -> _RadixNode:
        """The oldest leaf, or as much of its end as frees `tokens`."""
        node, _ = lru.popitem(last=False)
        if seams_kept := bisect_right(node.seams, node.end - tokens):
            upper = self._node_ending_at(node, node.seams[seams_kept - 1])
            lru[upper] = None
            lru.move_to_end(upper, last=False)
        return node


def _slices(prompt: TokenizedPrompt, start: int, end: int) -> Iterator[tuple[Piece, int, int]]:
    """The pieces between two positions, each with the slice of it that lies there."""
    for piece in prompt.pieces:
        size = len(piece)
        offset, stop = start if start > 0 else 0, end if end < size else size
        if offset < stop:
            yield piece, offset, stop
        start -= size
        end -= size


def _shared(left: Piece, right: Piece) -> int:
    """The length of the common prefix of two pieces of equal length."""
    if left == right:
        return len(left)
    low, high = 0, len(left) - 1
    while low < high and left[low] == right[low]:
        middle = (low + high + 1) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _absorb(parent: _RadixNode, upper: _RadixNode, lower: _RadixNode) -> bool:
    """Let `lower` take in `upper`, if it is the only child and continues its run of ids."""
    if len(upper.children) > 1 or upper.on_device != lower.on_device:
        return False
    if not (isinstance(upper.ids, range) and isinstance(lower.ids, range)):
        return False
    if upper.ids.stop != lower.ids.start:
        return False
    upper.seams += [lower.start, *lower.seams]
    lower.parent, lower.label, lower.start = parent, upper.label, upper.start
    lower.ids, lower.seams = range(upper.ids.start, lower.ids.stop), upper.seams
    parent.children[lower.label] = lower
    return True
