"""The request tracker gives each request exactly one record, whatever becomes of the request.

It opens the record when the request is sent, fills it in from progress reports, and closes it.
"""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakValueDictionary

from treeplay.replay.schedule.clock import Clock
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.scheduler import Dispatch
from treeplay.replay.send.chunk_buckets import bucket_by_second, next_edge_ns
from treeplay.replay.send.messages import Ending, Progress
from treeplay.replay.tracking.ideal_cache import IdealCache, PendingPrefixes
from treeplay.store.record import Record
from treeplay.store.state import Window
from treeplay.traces.blocks import common_prefix


@dataclass(slots=True)
class TrackedRequest:
    """A tracked request is one that has been sent, with the record that is being filled in."""

    id: int
    dispatch: Dispatch
    record: Record
    ideal_cache: IdealCache
    pending_prefixes: PendingPrefixes


def sharing_group(play: Play) -> str:
    """Return the name of the group of prompts that may share prefixes with this play's.

    With global block ids, all traces of an epoch share prefixes on purpose. Do not reword "lap",
    which means an epoch: the name is hashed into each prompt's marker.
    """
    return f"lap {play.epoch}" if play.tree.global_ids else f"play {play.number}"


@lru_cache(4096)
def routing_key(seed: int, play: int, agent: int) -> str:
    """Return an agent's routing key, which looks like a UUID and is the same in every run."""
    text = hashlib.sha256(f"{seed}:{play}:{agent}".encode()).hexdigest()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-8{text[17:20]}-{text[20:32]}"


class RequestTracker:
    def __init__(self, clock: Clock, seed: int, window: Window) -> None:
        self.in_flight: dict[int, TrackedRequest] = {}  # the requests in flight by id, oldest first
        self._last_id = 0
        self._clock = clock
        self._seed = seed
        self._window = window
        # Only lanes and requests hold a cache strongly, so it is freed when its group is done.
        self._caches_by_lane: dict[int, tuple[Play, IdealCache]] = {}
        self._caches_by_group: WeakValueDictionary[str, IdealCache] = WeakValueDictionary()

    def open(self, dispatch: Dispatch) -> TrackedRequest:
        play, now_ns = dispatch.play, self._clock.now_ns()
        request = play.tree.requests[dispatch.index]
        agent = play.tree.agents[request.agent]
        prompt_tokens, blocks = request.sent_tokens_and_blocks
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
            outcome="cancelled",  # The record keeps this outcome if the run is killed.
            due_ns=dispatch.due_ns,
            lane_wait_ns=dispatch.lane_wait_ns,
            sent_ns=now_ns,
            ended_ns=now_ns,
            asked_prompt_tokens=prompt_tokens,
            asked_output_tokens=dispatch.output_tokens,
            real_text=request.text is not None,
            output_forced=request.text is None or request.text.forces_output,
            output_raised=request.output_tokens == 0,
            recorded_hit_blocks=request.recorded_hit_blocks,
            recorded_blocks=request.recorded_blocks,
        )
        cache = self._ideal_cache_of(play)
        pending_prefixes = cache.on_sent(record, blocks)
        if record.turn:
            _, previous_blocks = play.tree.requests[request.after[0].source].sent_tokens_and_blocks
            own_tokens = common_prefix(blocks, previous_blocks) * play.tree.block_size
            record.own_tokens = min(own_tokens, record.ideal_tokens)
        self._last_id += 1
        tracked = TrackedRequest(self._last_id, dispatch, record, cache, pending_prefixes)
        self.in_flight[tracked.id] = tracked
        return tracked

    def advance(self, progress: Progress) -> Record:
        """Add a progress report to its request's record, and return the record."""
        record, window = self.in_flight[progress.id].record, self._window
        record.sent_ns = progress.sent_ns
        record.text_chars = progress.text_chars
        record.prompt_tokens = progress.prompt_tokens
        record.output_tokens = progress.output_tokens
        record.cached_tokens = progress.cached_tokens
        if progress.token_times:
            (
                record.first_output_ns,  # the first token, with or without text
                record.last_output_ns,
                record.timed_from_ns,
                record.timed_tokens,
                record.tokens_apart,  # uncounted reasoning tokens
                record.unexplained_tokens,
                record.surplus_tokens,
            ) = progress.token_times
        if not progress.chunks:
            return record
        if record.first_token_ns is None:
            record.first_token_ns = progress.first_chunk_ns  # the first text
        record.chunks += progress.chunks
        buckets = record.arrivals
        new_buckets = progress.chunk_buckets
        if progress.raw_chunks and window.start_ns is not None:
            # The worker grouped these chunks before it knew when the window had opened.
            packed_times, packed_weights = progress.raw_chunks
            times_ns = memoryview(packed_times).cast("q")
            weights = memoryview(packed_weights).cast("q")
            new_buckets = bucket_by_second(window, times_ns, weights)
        for at_ns, weight in new_buckets:
            # Two reports may cover the same second, which must have only one entry.
            if buckets and at_ns <= next_edge_ns(window, buckets[-1][0]):
                weight += buckets.pop()[1]
            buckets.append((at_ns, weight))
        record.last_token_ns = at_ns  # the last text
        return record

    def close(self, ending: Ending) -> TrackedRequest:
        record = self.advance(ending.progress)
        record.ended_ns = ending.ended_ns
        record.outcome = ending.outcome
        record.cause = ending.cause
        record.message = ending.message
        record.http_status = ending.http_status
        record.finish_reason = ending.finish_reason
        record.cached_by_tier = ending.cached_by_tier
        record.verify_steps = ending.verify_steps
        if record.cached_tokens is None and record.cached_by_tier:
            record.cached_tokens = sum(record.cached_by_tier.values())
        tracked = self.in_flight.pop(ending.progress.id)
        tracked.ideal_cache.on_ended(record, tracked.pending_prefixes)
        return tracked

    def _ideal_cache_of(self, play: Play) -> IdealCache:
        if play.lane in self._caches_by_lane:
            lane_play, cache = self._caches_by_lane[play.lane]
            if lane_play is play:
                return cache
        empty_cache = IdealCache(play.tree.block_size)
        cache = self._caches_by_group.setdefault(sharing_group(play), empty_cache)
        self._caches_by_lane[play.lane] = play, cache
        return cache
