"""The scheduler keeps plays in lanes, and sends each of their requests when it is due.

A play holds its lane through its pauses, until its last subagent is done. Subagents take no lane.
Recorded pauses can last hours, so two caps shorten them: the tree idle cap limits how long one play
has nothing in flight, and the system idle cap does the same for all plays together.

A run has one scheduler, however many workers send. So the order of traces, the measurement window
and the system idle cap need no agreement between processes.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from treeplay.replay.schedule.clock import Clock, Timer, to_ns
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.replay.schedule.shapes.shape import SampledTree
from treeplay.replay.schedule.stage import Stage
from treeplay.settings import Settings
from treeplay.store.record import Phase


@dataclass(frozen=True, slots=True)
class Dispatch:
    """A dispatch is the scheduler's order to send one request."""

    play: Play
    index: int  # the request's position in its tree
    phase: Phase
    due_ns: int
    output_tokens: int
    lane_wait_ns: int = 0


class Scheduler:
    def __init__(
        self,
        clock: Clock,
        settings: Settings,
        trees: Iterator[SampledTree],
        send: Callable[[Dispatch], None],
    ) -> None:
        """Create an idle scheduler. `send` must not call `on_ended` before it returns."""
        self.clock = clock
        self.settings = settings
        self.plays: dict[int, Play] = {}  # by lane
        self.plays_started = 0
        self.in_flight = 0
        self.ended = 0
        self.stage = Stage("primer", requests_left=0)
        self.shape = SHAPES[settings.arrival]
        self._send = send
        self._free_lanes: list[tuple[int, int]] = []  # a heap of (lane, time when it was freed)
        self._sent_by_lane: Counter[int] = Counter()
        self._primers_left = 0
        self._idle_alarm: Timer | None = None
        self._idle_since_ns = 0
        self._total_play_ns = 0
        self._counted_until_ns = 0
        self.arrival_process = self.shape.make_arrival_process(self, trees)

    @property
    def is_drained(self) -> bool:
        """Return whether nothing is in flight, and nothing more will be sent in this stage."""
        if self.in_flight or self._primers_left:
            return False
        if self.arrival_process.has_more and self.is_sending:
            return False
        return not any(map(self._may_send, self.plays.values()))

    @property
    def is_sending(self) -> bool:
        until_ns = self.stage.until_ns
        in_time = until_ns is None or self.clock.now_ns() < until_ns
        requests_left = self.stage.requests_left
        return in_time and (requests_left is None or requests_left > 0)

    @property
    def lane_free_since_ns(self) -> int:
        if not self._free_lanes:
            return 0
        _, freed_ns = self._free_lanes[0]
        return freed_ns

    def total_play_ns(self) -> int:
        """Return the time that all plays together have spent in lanes."""
        self._accrue_play_time()
        return self._total_play_ns

    def _accrue_play_time(self) -> None:
        """Bring the total up to date, as is needed before the number of plays changes."""
        now_ns = self.clock.now_ns()
        self._total_play_ns += len(self.plays) * (now_ns - self._counted_until_ns)
        self._counted_until_ns = now_ns

    def prime(self, play: Play, index: int, due_ns: int) -> None:
        """Schedule a priming request, which asks for one token and does not advance its play."""

        def send() -> None:
            self._primers_left -= 1
            if self.stage.phase == "primer":
                self._dispatch(Dispatch(play, index, "primer", due_ns, 1))

        self._primers_left += 1
        self.clock.call_at(due_ns, send)

    def start(self, stage: Stage, delays_s: dict[int, dict[int, float]]) -> None:
        """Begin a stage while nothing is in flight. `delays_s` is by lane, and then by request."""
        self.stage = stage
        self._sent_by_lane.clear()
        now_ns = self._idle_since_ns = self.clock.now_ns()
        for lane, play in self.plays.items():
            play.arm(now_ns, stage.time_scale, delays_s[lane])
        for play in list(self.plays.values()):
            self._advance(play)
        self.arrival_process.on_stage_began(now_ns)
        self._apply_system_idle_cap()

    def stop(self) -> None:
        """Send nothing more, as in the grace period."""
        self.stage = Stage("measure", requests_left=0)

    def on_ended(self, dispatch: Dispatch, ended_ns: int, overflowed: bool = False) -> None:
        self.in_flight -= 1
        self.ended += 1
        self._idle_since_ns = max(self._idle_since_ns, ended_ns)
        if dispatch.phase != "primer":
            ends_agent = overflowed and self.settings.overflow_ends_agent
            dispatch.play.on_ended(dispatch.index, ended_ns, ends_agent)
            self._advance(dispatch.play)
            self._apply_system_idle_cap()

    def assign_lane(self, sampled: SampledTree) -> Play:
        epoch, tree = sampled
        self._accrue_play_time()
        if self._free_lanes:
            lane, _ = heapq.heappop(self._free_lanes)
        else:
            lane = len(self.plays)
        play = self.plays[lane] = Play(self.plays_started, epoch, lane, tree)
        self.plays_started += 1
        return play

    def start_play(self, sampled: SampledTree, start_ns: int, lane_wait_ns: int = 0) -> None:
        play = self.assign_lane(sampled)
        play.lane_wait_ns = lane_wait_ns
        delays_s = {
            index: play.tree.requests[index].recorded_s - play.first_recorded_s
            for index in play.next_requests()
        }
        play.arm(start_ns, self.stage.time_scale, delays_s)
        self._advance(play)

    def _may_send(self, play: Play) -> bool:
        limit = self.stage.requests_per_lane
        return self.is_sending and (limit is None or self._sent_by_lane[play.lane] < limit)

    def _free_lane(self, play: Play) -> None:
        self._accrue_play_time()
        del self.plays[play.lane]
        heapq.heappush(self._free_lanes, (play.lane, play.idle_since_ns))
        self.arrival_process.on_lane_freed(play.idle_since_ns)

    def _advance(self, play: Play) -> None:
        """Send the play's due requests, and set its alarm for its next timer or its idle cap."""
        if play.alarm:
            play.alarm.cancel()
            play.alarm = None
        cap_ns = to_ns(self.settings.tree_idle_cap)
        while self._may_send(play):
            now_ns = self.clock.now_ns()
            if due := play.take_due(now_ns):
                self._send_request(play, *due)
                continue
            wake_ns = play.next_timer_ns
            if wake_ns is None:
                break
            if cap_ns and not play.in_flight:
                if now_ns >= play.idle_since_ns + cap_ns:
                    play.move_timers_earlier(wake_ns - now_ns)
                    continue
                wake_ns = min(wake_ns, play.idle_since_ns + cap_ns)
            play.alarm = self.clock.call_at(wake_ns, partial(self._advance, play))
            break
        if play.is_finished:
            self._free_lane(play)

    def _send_request(self, play: Play, index: int, due_ns: int) -> None:
        stage = self.stage
        if stage.requests_left is not None:
            stage.requests_left -= 1
        self._sent_by_lane[play.lane] += 1
        tokens = 1 if stage.one_token else max(play.tree.requests[index].output_tokens, 1)
        tokens = min(tokens, self.settings.max_output or tokens)
        # A play's first request was due when the play arrived, before any wait for a lane.
        wait_ns = play.lane_wait_ns
        play.lane_wait_ns = 0
        self._dispatch(Dispatch(play, index, stage.phase, due_ns - wait_ns, tokens, wait_ns))

    def _dispatch(self, dispatch: Dispatch) -> None:
        self.in_flight += 1
        self._send(dispatch)

    def _apply_system_idle_cap(self) -> None:
        """Move all timers earlier once nothing has been in flight for `--system-idle-cap`.

        An open loop has no such cap, because its arrivals must keep their own schedule.
        """
        cap_ns = to_ns(self.settings.system_idle_cap)
        if self.in_flight or not cap_ns or self.shape.is_open:
            return
        if self._idle_alarm:
            self._idle_alarm.cancel()
        while not self.in_flight:
            plays = [play for play in self.plays.values() if self._may_send(play)]
            timers_ns = [play.next_timer_ns for play in plays if play.next_timer_ns is not None]
            if not timers_ns:
                return
            now_ns = self.clock.now_ns()
            capped_ns = self._idle_since_ns + cap_ns
            if now_ns < capped_ns:
                self._idle_alarm = self.clock.call_at(capped_ns, self._apply_system_idle_cap)
                return
            earlier_ns = max(min(timers_ns) - now_ns, 0)
            for play in plays:
                play.move_timers_earlier(earlier_ns)
            for play in plays:
                self._advance(play)
