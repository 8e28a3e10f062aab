"""Every request sent gets exactly one record. The ledger opens it, fills it in and closes it."""

import hashlib
from bisect import bisect_right
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np

from treeplay.replay.reuse import Reuse, Rivals
from treeplay.replay.schedule.clock import Clock
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.scheduler import Dispatch
from treeplay.replay.send.messages import Ending, Progress
from treeplay.store.histogram import Histogram
from treeplay.store.record import NS_PER_S, Record
from treeplay.store.state import Window
from treeplay.traces.blocks import common_prefix

_BETWEEN_STREAMS = bytes(8)


@dataclass(slots=True)
class _Seat:
    """What is kept for the play that holds a lane."""

    play: Play
    reuse: Reuse
    routing_keys: dict[int, str] = field(default_factory=dict)


@dataclass(slots=True)
class Flight:
    id: int
    dispatch: Dispatch
    record: Record
    reuse: Reuse
    rivals: Rivals
    last_chunk: bytes = b""  # its time, as the worker sent it
    origin_ns: int | None = None  # fixed at its first report: a clock's offset is revised


class Ledger:
    def __init__(self, clock: Clock, seed: int, window: Window) -> None:
        self.flights: dict[int, Flight] = {}
        self.sent = 0
        self._clock = clock
        self._seed = seed
        self._window = window
        self._seats: dict[int, _Seat] = {}
        self._reuse_of_laps: WeakValueDictionary[int, Reuse] = WeakValueDictionary()
        self._chunk_gaps = Histogram()
        self._chunk_times: list[bytes] = []

    def open(self, dispatch: Dispatch) -> Flight:
        play, now_ns = dispatch.play, self._clock.now_ns()
        request = play.tree.requests[dispatch.index]
        agent = play.tree.agents[request.agent]
        record = Record(
            play=play.number,
            lane=play.lane,
            trace=play.tree.trace_id,
            request=dispatch.index,
            agent=request.agent,
            agent_name=agent.name,
            parent=agent.parent,
            turn=play.turns[dispatch.index],
            routing_key=self.routing_key(play, request.agent),
            phase=dispatch.phase,
            outcome="cancelled",  # which is what it stays if the run is killed
            due_ns=dispatch.due_ns,
            lane_wait_ns=dispatch.lane_wait_ns,
            sent_ns=now_ns,
            ended_ns=now_ns,
            asked_prompt_tokens=request.input_tokens,
            asked_output_tokens=dispatch.output_tokens,
            real_text=request.text is not None,
            output_forced=request.text is None or request.text.forces_output,
            output_raised=request.output_tokens == 0,
            recorded_hit_blocks=request.recorded_hit_blocks,
            recorded_blocks=request.recorded_blocks,
        )
        reuse = self._seat(play).reuse
        rivals = reuse.note_sent(record, request.blocks)
        if record.turn:
            previous = play.tree.requests[request.after[0].source]
            own_tokens = common_prefix(request.blocks, previous.blocks) * play.tree.block_size
            record.own_tokens = min(own_tokens, record.ideal_tokens)
        self.sent += 1
        flight = self.flights[self.sent] = Flight(self.sent, dispatch, record, reuse, rivals)
        return flight

    def advance(self, progress: Progress, origin_ns: int) -> Record:
        """`origin_ns` is the start of the run on the clock that stamped `progress`."""
        flight = self.flights[progress.id]
        if flight.origin_ns is None:
            flight.origin_ns = origin_ns
        record, origin_ns = flight.record, flight.origin_ns
        record.sent_ns = progress.sent_ns - origin_ns
        record.text_chars = progress.text_chars
        record.prompt_tokens = progress.prompt_tokens
        record.output_tokens = progress.output_tokens
        record.cached_tokens = progress.cached_tokens
        if progress.times:
            times_ns = memoryview(progress.times).cast("q")
            if record.first_token_ns is None:
                record.first_token_ns = times_ns[0] - origin_ns
            record.last_token_ns = times_ns[-1] - origin_ns
            record.chunks += len(times_ns)
            self._add_arrivals(record, times_ns, memoryview(progress.weights).cast("q"), origin_ns)
            if record.phase == "measure":
                self._chunk_times += flight.last_chunk, progress.times, _BETWEEN_STREAMS
            flight.last_chunk = progress.times[-8:]
        return record

    def close(self, ending: Ending, origin_ns: int) -> Flight:
        record = self.advance(ending.progress, origin_ns)
        record.ended_ns = record.sent_ns + ending.ended_ns - ending.progress.sent_ns
        record.outcome, record.cause, record.message = ending.outcome, ending.cause, ending.message
        record.http_status, record.finish_reason = ending.http_status, ending.finish_reason
        record.cached_by_tier, record.verify_steps = ending.cached_by_tier, ending.verify_steps
        if record.cached_tokens is None and record.cached_by_tier:
            record.cached_tokens = sum(record.cached_by_tier.values())
        flight = self.flights.pop(ending.progress.id)
        flight.reuse.note_ended(record, flight.rivals)
        return flight

    def routing_key(self, play: Play, agent: int) -> str:
        """Shaped like a UUID, and the same for one seed in every run."""
        keys = self._seat(play).routing_keys
        if agent not in keys:
            text = hashlib.sha256(f"{self._seed}:{play.number}:{agent}".encode()).hexdigest()
            keys[agent] = f"{text[:8]}-{text[8:12]}-4{text[13:16]}-8{text[17:20]}-{text[20:32]}"
        return keys[agent]

    def chunk_gaps(self) -> str:
        """The encoded histogram. Call it often: it also frees the times gathered since."""
        times_ns = np.frombuffer(b"".join(self._chunk_times), np.int64)
        self._chunk_times.clear()
        self._chunk_gaps.add(np.diff(times_ns)[(times_ns[1:] != 0) & (times_ns[:-1] != 0)])
        return self._chunk_gaps.encode()

    def _seat(self, play: Play) -> _Seat:
        seat = self._seats.get(play.lane)
        if seat is None or seat.play is not play:
            seat = self._seats[play.lane] = _Seat(play, self._reuse_for(play))
        return seat

    def _reuse_for(self, play: Play) -> Reuse:
        if not play.tree.global_ids:
            return Reuse(play.tree.block_size)
        return self._reuse_of_laps.setdefault(play.lap, Reuse(play.tree.block_size))

    def _add_arrivals(
        self, record: Record, times_ns: memoryview, weights: memoryview, origin_ns: int
    ) -> None:
        arrivals, first = record.arrivals, 0
        while first < len(times_ns):
            edge_ns = self._next_edge_ns(times_ns[first] - origin_ns)
            end = bisect_right(times_ns, edge_ns + origin_ns, first)
            weight = sum(weights[first:end])
            if arrivals and self._next_edge_ns(arrivals[-1][0]) == edge_ns:
                weight += arrivals.pop()[1]
            arrivals.append((times_ns[end - 1] - origin_ns, weight))
            first = end

    def _next_edge_ns(self, at_ns: int) -> int:
        """The end of the second, counted from the window's start, that holds this moment."""
        edge_ns = at_ns + ((self._window.start_ns or 0) - at_ns) % NS_PER_S
        end_ns = self._window.end_ns
        return min(edge_ns, end_ns) if end_ns is not None and at_ns <= end_ns else edge_ns
