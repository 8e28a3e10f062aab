"""This module works out what an unlimited prefix cache would have given each request.

It fills in two fields of a record. `ideal_tokens` is the prefix shared with any earlier request.
`ready_tokens` counts only earlier requests that had their first token when this one was sent,
because the server may still have been computing the prefixes of the others.
"""

from itertools import islice

from treeplay.store.record import Record
from treeplay.traces.blocks import IdRanges, PrefixIndex, common_prefix

# These are requests in flight that share a prefix with a new one, each with the tokens shared.
PendingPrefixes = list[tuple[int, Record]]

# Only the oldest requests in flight are compared. Comparing all would be quadratic in a burst.
_MAX_COMPARED_IN_FLIGHT = 64


class IdealCache:
    """An ideal cache covers one play, or one epoch if the trace set has global block ids."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._sent: PrefixIndex[None] = PrefixIndex()
        self._computed: PrefixIndex[None] = PrefixIndex()
        self._in_flight: dict[int, tuple[IdRanges, Record]] = {}

    def on_sent(self, record: Record, blocks: IdRanges) -> PendingPrefixes:
        """Add a prompt, and return the requests in flight that match it best.

        Each of those shares a longer prefix with the prompt than any finished request does.
        """
        ideal_blocks = self._sent.match(blocks)[0]
        ready_blocks = self._computed.match(blocks)[0]
        record.ideal_tokens = ideal_blocks * self._block_size
        record.ready_tokens = ready_blocks * self._block_size
        pending: PendingPrefixes = []
        if ideal_blocks > ready_blocks:
            for other_blocks, other in islice(self._in_flight.values(), _MAX_COMPARED_IN_FLIGHT):
                shared_blocks = common_prefix(blocks, other_blocks)
                if shared_blocks > ready_blocks:
                    pending.append((shared_blocks * self._block_size, other))
        self._sent.add(blocks)
        self._in_flight[id(record)] = blocks, record
        return pending

    def on_ended(self, record: Record, pending: PendingPrefixes) -> None:
        blocks, _ = self._in_flight.pop(id(record))
        if record.outcome == "ok" or record.first_token_ns is not None:
            self._computed.add(blocks)
        # Workers report late, so only at this point is it known which of the other requests had
        # their first token when this one was sent.
        for shared_tokens, other in pending:
            if other.first_token_ns is not None and other.first_token_ns <= record.sent_ns:
                record.ready_tokens = max(record.ready_tokens, shared_tokens)
