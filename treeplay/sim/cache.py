"""Simulate one rank's prefix cache: a radix tree with LRU eviction and a host tier.

A node is never more recently used than its parent, so the oldest node is always a leaf. The device
holds the most recently used part of the tree. A write-through host tier holds a copy of the whole
tree. A write-back host tier holds only what the device has evicted, so the two sizes add up.

A running request pins its prefix. Other requests can hit its prompt as each chunk is computed, up
to all but the last token. Generated tokens take space, but are never hit.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

# A piece holds token ids. A run of blocks is a range, so it costs the same whatever its length.
Piece: TypeAlias = "range | array[int]"


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    """A prompt is a sequence of pieces, followed by tokens that match nothing.

    Two prompts can share a prefix only within one namespace.
    """

    namespace: Hashable
    pieces: tuple[Piece, ...]
    tokens: int


def block_prompt(
    namespace: Hashable, ranges: Iterable[tuple[int, int]], block_size: int, tokens: int
) -> TokenizedPrompt:
    """Build a prompt from ranges of blocks, each given as (first block id, count)."""
    pieces = [range(first * block_size, (first + count) * block_size) for first, count in ranges]
    return TokenizedPrompt((namespace, block_size), tuple(pieces), tokens)


@dataclass(slots=True, eq=False)
class _RadixNode:
    parent: "_RadixNode | None"
    label: Hashable  # the node's key among its parent's children
    ids: Piece
    start: int  # `start` and `end` are positions in the prompt
    end: int
    on_device: bool = True
    pins: int = 0
    children: dict[Hashable, "_RadixNode"] = field(default_factory=dict)
    # A chain of nodes is merged to keep walks short. SGLang evicts node by node, so eviction still
    # stops at the positions where the nodes were merged.
    merge_points: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Lease:
    """A lease holds the cache space of one running request."""

    prompt: TokenizedPrompt
    device_hit: int
    host_hit: int
    _last: _RadixNode  # the last node of the pinned prefix
    _private_tokens: int  # the space that the request holds outside the tree


class PrefixCache:
    """Each request calls `admit`, then `store` as its prompt is computed, and then `release`."""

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
        self._off_device_tokens = 0  # the stored tokens that are only on the host
        self.inserted_tokens = 0  # this counter and the next three never fall
        self.peak_tokens = 0  # the highest demand for device space
        self.evicted_tokens = 0
        self.loaded_tokens = 0
        self._root = _RadixNode(None, None, range(0), 0, 0)
        # These hold the unpinned nodes, oldest first.
        self._device_lru: OrderedDict[_RadixNode, None] = OrderedDict()
        self._host_lru: OrderedDict[_RadixNode, None] = OrderedDict()

    @property
    def host_demand_tokens(self) -> int:
        """Return how many tokens the host tier would hold if it had no limit.

        Under write-back, the host's copy of what is back on the device is dropped first, so it does
        not count.
        """
        return self._off_device_tokens if self.writes_back else self.stored_tokens

    def admit(self, prompt: TokenizedPrompt, output_tokens: int) -> Lease | None:
        """Pin the cached prefix and reserve space for the rest, or return None if there is none."""
        # The last token is always computed, since the first output token comes from it.
        node, matched = self._match(self._root, prompt, prompt.tokens - 1)
        last = self._node_ending_at(node, self._whole_pages(matched))
        on_host = self._pin(last, self._root)
        host_hit = sum(node.end - node.start for node in on_host)
        private_tokens = -self._whole_pages(last.end - prompt.tokens - output_tokens)  # rounded up
        if self.used_tokens + host_hit + private_tokens > self.device_tokens:
            self._unpin(last)
            return None
        self._move_to_device(on_host)
        self.loaded_tokens += host_hit
        if self.writes_back and host_hit:
            # What the device evicts for this prefix moves to the host first, while the prefix still
            # takes up its space there.
            self._evict(reserved_host_tokens=host_hit)
        self.used_tokens += private_tokens
        self._evict()
        return Lease(prompt, last.end - host_hit, host_hit, last, private_tokens)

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
        """Free an ended request's space. Its output stays in the cache, but is never hit."""
        self.used_tokens -= lease._private_tokens
        generated_cache_tokens = (
            self._whole_pages(lease.prompt.tokens + generated_tokens - 1) - lease._last.end
        )
        if self.enabled and generated_tokens and generated_cache_tokens > 0:
            self._device_lru[
                _RadixNode(None, None, range(generated_cache_tokens), 0, generated_cache_tokens)
            ] = None
            self.evictable_tokens += generated_cache_tokens
            self._count_inserted(generated_cache_tokens)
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
        """Follow the prompt down from `node`, and return the last node and position that match."""
        position = node.end
        for piece, offset, stop in _slices(prompt, position, end):
            while offset < stop:
                if position == node.end:
                    label = piece[offset] if position else (prompt.namespace, piece[offset])
                    if label not in node.children:
                        return node, position
                    node = node.children[label]
                size, skip = min(stop - offset, node.end - position), position - node.start
                shared = _common_prefix_length(
                    node.ids[skip : skip + size], piece[offset : offset + size]
                )
                position += shared
                offset += shared
                if shared < size:
                    return node, position
        return node, position

    def _node_ending_at(self, node: _RadixNode, position: int) -> _RadixNode:
        """Return the node that ends at `position`, among `node` and its ancestors.

        A node is split if necessary. Its new upper part is in no LRU list.
        """
        while node.parent and node.start >= position:
            node = node.parent
        if node.end == position:
            return node
        size = position - node.start
        upper = _RadixNode(node.parent, node.label, node.ids[:size], node.start, position)
        upper.on_device, upper.pins = node.on_device, node.pins
        upper.merge_points = node.merge_points[: bisect_left(node.merge_points, position)]
        del node.merge_points[: bisect_right(node.merge_points, position)]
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
        previous = None  # the node unpinned just before this one
        while parent := node.parent:
            node.pins -= 1
            if not node.pins:
                if node.on_device:
                    self.evictable_tokens += node.end - node.start
                    self.used_tokens -= node.end - node.start
                if previous is None or not _merge_into_child(parent, node, previous):
                    lru = self._device_lru if node.on_device else self._host_lru
                    lru[node] = None
                    previous = node
            node = parent

    def _evict(self, reserved_host_tokens: int = 0) -> None:
        self.peak_tokens = max(self.peak_tokens, self.used_tokens + self.evictable_tokens)
        while (excess := self.used_tokens + self.evictable_tokens - self.device_tokens) > 0:
            node = self._pop_oldest(self._device_lru, excess)
            node.on_device = False
            self._host_lru[node] = None
            self.evictable_tokens -= node.end - node.start
            self.evicted_tokens += node.end - node.start
            self._off_device_tokens += node.end - node.start
        host_capacity = self.host_tokens - reserved_host_tokens
        while self._host_lru and (excess := self.host_demand_tokens - host_capacity) > 0:
            node = self._pop_oldest(self._host_lru, excess)
            self.stored_tokens -= node.end - node.start
            self._off_device_tokens -= node.end - node.start
            if node.parent:
                del node.parent.children[node.label]

    def _pop_oldest(self, lru: OrderedDict[_RadixNode, None], tokens: int) -> _RadixNode:
        """Remove the oldest leaf from the list, or as much of its end as frees `tokens`."""
        node, _ = lru.popitem(last=False)
        if kept_merge_points := bisect_right(node.merge_points, node.end - tokens):
            upper = self._node_ending_at(node, node.merge_points[kept_merge_points - 1])
            lru[upper] = None
            lru.move_to_end(upper, last=False)
        return node


def _slices(prompt: TokenizedPrompt, start: int, end: int) -> Iterator[tuple[Piece, int, int]]:
    """Yield each piece between two positions, with the start and end of its part in that range."""
    for piece in prompt.pieces:
        size = len(piece)
        offset = start if start > 0 else 0
        stop = end if end < size else size
        if offset < stop:
            yield piece, offset, stop
        start -= size
        end -= size


def _common_prefix_length(left: Piece, right: Piece) -> int:
    """Return the length of the common prefix of two pieces of equal length."""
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


def _merge_into_child(parent: _RadixNode, upper: _RadixNode, lower: _RadixNode) -> bool:
    """Merge `upper` into `lower` if that is its only child and continues its run of ids."""
    if len(upper.children) > 1 or upper.on_device != lower.on_device:
        return False
    if not (isinstance(upper.ids, range) and isinstance(lower.ids, range)):
        return False
    if upper.ids.stop != lower.ids.start:
        return False
    upper.merge_points += [lower.start, *lower.merge_points]
    lower.parent, lower.label, lower.start = parent, upper.label, upper.start
    lower.ids, lower.merge_points = range(upper.ids.start, lower.ids.stop), upper.merge_points
    parent.children[lower.label] = lower
    return True
