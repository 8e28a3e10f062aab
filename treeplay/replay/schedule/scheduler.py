"""Lanes, and the sending of their plays' requests when due. It knows no socket and no format.

There is one scheduler for a run, however many workers send, so the trace order, the window and the
system-wide idle cap need no agreement between processes.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from treeplay.replay.schedule.clock import Clock, Timer, to_ns
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.replay.schedule.shapes.shape import Draw
from treeplay.settings import Settings
from treeplay.store.record import Phase


@dataclass(frozen=True, slots=True)
class Dispatch:
    play: Play
    index: int
    phase: Phase
    due_ns: int
    output_tokens: int
    lane_wait_ns: int = 0


@dataclass(slots=True)
class Stage:
    """The terms on which requests are sent for now."""

    phase: Phase
    time_scale: float = 1.0
    one_token: bool = False
    requests_left: int | None = None
    requests_per_lane: int | None = None
    until_ns: int | None = None


class Scheduler:
    def __init__(
        self,
        clock: Clock,
        settings: Settings,
        draws: Iterator[Draw],
        send: Callable[[Dispatch], None],
    ) -> None:
        """`send` must not call `note_ended` before it returns."""
        self.clock = clock
        self.settings = settings
        self.plays: dict[int, Play] = {}  # by lane
        self.plays_started = 0
        self.in_flight = 0
        self.ended = 0
        self.stage = Stage("primer", requests_left=0)
        self.shape = SHAPES[settings.arrival]
        self._send = send
        self._free_lanes: list[tuple[int, int]] = []  # each with the time when it was freed
        self._sent_by_lane: Counter[int] = Counter()
        self._primers_left = 0
        self._idle_alarm: Timer | None = None
        self._idle_since_ns = 0
        self._tree_ns = 0
        self._counted_until_ns = 0
        self.starter = self.shape.starter(self, draws)

    @property
    def is_quiet(self) -> bool:
        """Nothing is in flight, and nothing more will be sent in this stage."""
        if self.in_flight or self._primers_left:
            return False
        if self.starter.has_more and self.is_sending:
            return False
        return not any(map(self._may_send, self.plays.values()))

    @property
    def is_sending(self) -> bool:
        """The stage has time and requests left."""
        until_ns = self.stage.until_ns
        in_time = until_ns is None or self.clock.now_ns() < until_ns
        return in_time and self.stage.requests_left != 0

    @property
    def lane_free_ns(self) -> int:
        """Since when the lane that the next play takes has been free."""
        return self._free_lanes[0][1] if self._free_lanes else 0

    def tree_ns(self) -> int:
        """Live trees, summed over time."""
        now_ns = self.clock.now_ns()
        self._tree_ns += len(self.plays) * (now_ns - self._counted_until_ns)
        self._counted_until_ns = now_ns
        return self._tree_ns

    def prime(self, play: Play, index: int, due_ns: int) -> None:
        def send() -> None:
            self._primers_left -= 1
            if self.stage.phase == "primer":
                self._dispatch(Dispatch(play, index, "primer", due_ns, 1))

        self._primers_left += 1
        self.clock.call_at(due_ns, send)

    def start(self, stage: Stage, delays_s: dict[int, dict[int, float]]) -> None:
        """Begin a stage from rest. `delays_s` gives each lane's frontier its first delays."""
        self.stage = stage
        self._sent_by_lane.clear()
        now_ns = self._idle_since_ns = self.clock.now_ns()
        for lane, play in self.plays.items():
            play.arm(now_ns, stage.time_scale, delays_s[lane])
        for play in list(self.plays.values()):
            self._advance(play)
        self.starter.note_stage_began(now_ns)
        self._watch_idle()

    def stop(self) -> None:
        self.stage = Stage("measure", requests_left=0)

    def note_ended(self, dispatch: Dispatch, ended_ns: int, overflowed: bool = False) -> None:
        self.in_flight -= 1
        self.ended += 1
        self._idle_since_ns = max(self._idle_since_ns, ended_ns)
        if dispatch.phase != "primer":
            ends_agent = overflowed and self.settings.overflow_ends_agent
            dispatch.play.note_ended(dispatch.index, ended_ns, ends_agent)
            self._advance(dispatch.play)
            self._watch_idle()

    def seat(self, draw: Draw) -> Play:
        self.tree_ns()
        lane = heapq.heappop(self._free_lanes)[0] if self._free_lanes else len(self.plays)
        play = self.plays[lane] = Play(self.plays_started, draw[0], lane, draw[1])
        self.plays_started += 1
        return play

    def begin(self, draw: Draw, start_ns: int, lane_wait_ns: int = 0) -> None:
        play = self.seat(draw)
        play.lane_wait_ns = lane_wait_ns
        delays_s = {i: play.tree.requests[i].recorded_s - play.first_s for i in play.frontier()}
        play.arm(start_ns, self.stage.time_scale, delays_s)
        self._advance(play)

    def _may_send(self, play: Play) -> bool:
        return self.is_sending and self._sent_by_lane[play.lane] != self.stage.requests_per_lane

    def _retire(self, play: Play) -> None:
        self.tree_ns()
        del self.plays[play.lane]
        heapq.heappush(self._free_lanes, (play.lane, play.idle_since_ns))
        self.starter.note_lane_freed(play.idle_since_ns)

    def _advance(self, play: Play) -> None:
        """Send what is due, then set the play's alarm for the next thing that could be."""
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
                    play.shift(wake_ns - now_ns)
                    continue
                wake_ns = min(wake_ns, play.idle_since_ns + cap_ns)
            play.alarm = self.clock.call_at(wake_ns, partial(self._advance, play))
            break
        if play.is_finished:
            self._retire(play)

    def _send_request(self, play: Play, index: int, due_ns: int) -> None:
        stage = self.stage
        if stage.requests_left is not None:
            stage.requests_left -= 1
        self._sent_by_lane[play.lane] += 1
        tokens = 1 if stage.one_token else max(play.tree.requests[index].output_tokens, 1)
        tokens = min(tokens, self.settings.max_output or tokens)
        wait_ns, play.lane_wait_ns = play.lane_wait_ns, 0
        self._dispatch(Dispatch(play, index, stage.phase, due_ns - wait_ns, tokens, wait_ns))

    def _dispatch(self, dispatch: Dispatch) -> None:
        self.in_flight += 1
        self._send(dispatch)

    def _watch_idle(self) -> None:
        """The system idle cap. An open loop has none: its arrivals keep their own time."""
        cap_ns = to_ns(self.settings.system_idle_cap)
        if self.in_flight or not cap_ns or self.shape.is_open:
            return
        if self._idle_alarm:
            self._idle_alarm.cancel()
        while not self.in_flight:
            plays = [play for play in self.plays.values() if self._may_send(play)]
            timers_ns = [at for play in plays if (at := play.next_timer_ns) is not None]
            if not timers_ns:
                return
            now_ns, capped_ns = self.clock.now_ns(), self._idle_since_ns + cap_ns
            if now_ns < capped_ns:
                self._idle_alarm = self.clock.call_at(capped_ns, self._watch_idle)
                return
            earlier_ns = max(min(timers_ns) - now_ns, 0)
            for play in plays:
                play.shift(earlier_ns)
            for play in plays:
                self._advance(play)
