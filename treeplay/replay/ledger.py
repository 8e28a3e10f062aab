"""Every request sent gets exactly one record. The ledger opens it, fills it in and closes it."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakValueDictionary

from treeplay.replay.reuse import Reuse, Rivals
from treeplay.replay.schedule.clock import Clock
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.scheduler import Dispatch
from treeplay.replay.send.arrivals import next_edge_ns, sum_up
from treeplay.replay.send.messages import Ending, Progress
from treeplay.store.record import Record
from treeplay.store.state import Window
from treeplay.traces.blocks import common_prefix


@dataclass(slots=True)
class Flight:
    id: int
    dispatch: Dispatch
    record: Record
    reuse: Reuse
    rivals: Rivals


def sharing_group(play: Play) -> str:
    """Names the prompts that may share prefixes. With global ids, a whole lap does on purpose."""
    return f"lap {play.lap}" if play.tree.global_ids else f"play {play.number}"


@lru_cache(4096)
def routing_key(seed: int, play: int, agent: int) -> str:
    """Shaped like a UUID, and the same for one seed in every run."""
    text = hashlib.sha256(f"{seed}:{play}:{agent}".encode()).hexdigest()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-8{text[17:20]}-{text[20:32]}"


class Ledger:
    def __init__(self, clock: Clock, seed: int, window: Window) -> None:
        self.flights: dict[int, Flight] = {}
        self.sent = 0
        self._clock = clock
        self._seed = seed
        self._window = window
        self._reuse_of_lanes: dict[int, tuple[Play, Reuse]] = {}
        self._reuse_of_groups: WeakValueDictionary[str, Reuse] = WeakValueDictionary()

    def open(self, dispatch: Dispatch) -> Flight:
        play, now_ns = dispatch.play, self._clock.now_ns()
        request = play.tree.requests[dispatch.index]
        agent, (tokens, blocks) = play.tree.agents[request.agent], request.as_sent
        record = Record(
            play=play.number,
            lane=play.lane,
            trace=play.tree.trace_id,
            request=dispatch.index,
            agent=request.agent,
            agent_name=agent.name,
            parent=agent.parent,
            turn=play.turns[dispatch.index],
            routing_key=routing_key(self._seed, play.number, request.agent),
            phase=dispatch.phase,
            outcome="cancelled",  # which is what it stays if the run is killed
            due_ns=dispatch.due_ns,
            lane_wait_ns=dispatch.lane_wait_ns,
            sent_ns=now_ns,
            ended_ns=now_ns,
            asked_prompt_tokens=tokens,
            asked_output_tokens=dispatch.output_tokens,
            real_text=request.text is not None,
            output_forced=request.text is None or request.text.forces_output,
            output_raised=request.output_tokens == 0,
            recorded_hit_blocks=request.recorded_hit_blocks,
            recorded_blocks=request.recorded_blocks,
        )
        reuse = self._reuse_of(play)
        rivals = reuse.note_sent(record, blocks)
        if record.turn:
            _, previous = play.tree.requests[request.after[0].source].as_sent
            own_tokens = common_prefix(blocks, previous) * play.tree.block_size
            record.own_tokens = min(own_tokens, record.ideal_tokens)
        self.sent += 1
        flight = self.flights[self.sent] = Flight(self.sent, dispatch, record, reuse, rivals)
        return flight

    def advance(self, progress: Progress) -> Record:
        record, window = self.flights[progress.id].record, self._window
        record.sent_ns = progress.sent_ns
        record.text_chars = progress.text_chars
        record.prompt_tokens = progress.prompt_tokens
        record.output_tokens = progress.output_tokens
        record.cached_tokens = progress.cached_tokens
        if progress.token_times:
            (
                record.first_output_ns,
                record.last_output_ns,
                record.timed_from_ns,
                record.timed_tokens,
                record.tokens_apart,
                record.unexplained_tokens,
                record.surplus_tokens,
            ) = progress.token_times
        if not progress.chunks:
            return record
        if record.first_token_ns is None:
            record.first_token_ns = progress.first_chunk_ns
        record.chunks += progress.chunks
        new, arrivals = progress.arrivals, record.arrivals
        if progress.unsummed and window.start_ns is not None:
            new = sum_up(window, *(memoryview(column).cast("q") for column in progress.unsummed))
        for at_ns, weight in new:
            if arrivals and at_ns <= next_edge_ns(window, arrivals[-1][0]):
                weight += arrivals.pop()[1]
            arrivals.append((at_ns, weight))
        record.last_token_ns = at_ns
        return record

    def close(self, ending: Ending) -> Flight:
        record = self.advance(ending.progress)
        record.ended_ns = ending.ended_ns
        record.outcome, record.cause, record.message = ending.outcome, ending.cause, ending.message
        record.http_status, record.finish_reason = ending.http_status, ending.finish_reason
        record.cached_by_tier, record.verify_steps = ending.cached_by_tier, ending.verify_steps
        if record.cached_tokens is None and record.cached_by_tier:
            record.cached_tokens = sum(record.cached_by_tier.values())
        flight = self.flights.pop(ending.progress.id)
        flight.reuse.note_ended(record, flight.rivals)
        return flight

    def _reuse_of(self, play: Play) -> Reuse:
        seated = self._reuse_of_lanes.get(play.lane)
        if seated is None or seated[0] is not play:
            new = Reuse(play.tree.block_size)
            seated = play, self._reuse_of_groups.setdefault(sharing_group(play), new)
            self._reuse_of_lanes[play.lane] = seated
        return seated[1]
