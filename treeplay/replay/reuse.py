"""What an unlimited cache would have given the requests really sent."""

from itertools import islice

from treeplay.store.record import Record
from treeplay.traces.blocks import PrefixIndex, Runs, common_prefix

Rivals = list[tuple[int, Record]]

_MOST_RIVALS = 64  # the oldest in flight; all of them would cost the square of a burst


class Reuse:
    """For one set of prompts that can share prefixes: a play, or a lap over global ids."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._sent: PrefixIndex[None] = PrefixIndex()
        self._computed: PrefixIndex[None] = PrefixIndex()
        self._in_flight: dict[int, tuple[Runs, Record]] = {}

    def note_sent(self, record: Record, blocks: Runs) -> Rivals:
        """Returns the requests in flight that share more with it than any finished one does."""
        ideal = self._sent.match(blocks)[0]
        ready = self._computed.match(blocks)[0]
        record.ideal_tokens = ideal * self._block_size
        record.ready_tokens = ready * self._block_size
        in_flight = islice(self._in_flight.values(), _MOST_RIVALS if ideal > ready else 0)
        rivals = [
            (shared * self._block_size, other)
            for other_blocks, other in in_flight
            if (shared := common_prefix(blocks, other_blocks)) > ready
        ]
        self._sent.add(blocks)
        self._in_flight[id(record)] = blocks, record
        return rivals

    def note_ended(self, record: Record, rivals: Rivals) -> None:
        blocks, _ = self._in_flight.pop(id(record))
        if record.outcome == "ok" or record.first_token_ns is not None:
            self._computed.add(blocks)
        # Only now is it known which rivals had their first token when this request left.
        for shared_tokens, rival in rivals:
            if rival.first_token_ns is not None and rival.first_token_ns <= record.sent_ns:
                record.ready_tokens = max(record.ready_tokens, shared_tokens)
