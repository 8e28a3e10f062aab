"""The order of a run: start points, primers, warm-up, the window, and the grace after it.

Each is a generator of deadlines, or of None. The driver resumes it when the scheduler is quiet or
the deadline has come.
"""

import hashlib
from collections.abc import Iterator

import numpy as np

from treeplay.replay.schedule.clock import to_ns
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.scheduler import Scheduler, Stage
from treeplay.store.state import Window

Deadlines = Iterator[int | None]

LONGEST_PRIMER_LEAD_S = 10.0
NO_WARMUP_TIMEOUT_S = 1e9  # in virtual time, an assumed speed must not end the warm-up


class WarmupTimeout(Exception):
    pass


class Phases:
    def __init__(self, scheduler: Scheduler, window: Window) -> None:
        self.name = "starting"
        self.deadline_ns: int | None = None  # of this phase, where it lasts a set time
        self.expected: int | None = None  # its requests, where it lasts a set count
        self.primer_tokens = 0  # in the prompts of all primers
        self._ended_before = 0
        self._scheduler = scheduler
        self._settings = scheduler.settings
        self._window = window
        self._now_ns = scheduler.clock.now_ns
        self._began_ns = self._tree_ns_at_start = 0

    def ended(self) -> int:
        return self._scheduler.ended - self._ended_before

    def elapsed_ns(self) -> int:
        return self._now_ns() - self._began_ns

    def share_done(self) -> float | None:
        if self.deadline_ns is not None:
            return self.elapsed_ns() / max(self.deadline_ns - self._began_ns, 1)
        return self.ended() / self.expected if self.expected else None

    def warm_up(self) -> Deadlines:
        settings, scheduler = self._settings, self._scheduler
        scheduler.starter.fill_lanes()
        if not (settings.once or scheduler.shape.is_open) and settings.start_range[1] > 0:
            self._enter("priming", expected=self._prime())
            yield from self._drain()
        if settings.lane_warmup:
            self._enter("warming up", expected=settings.lane_warmup * len(scheduler.plays))
            self._resume(Stage("warmup", 0, one_token=True, requests_per_lane=settings.lane_warmup))
            yield from self._drain()
        if settings.warmup_requests:
            self._enter("warming up", expected=settings.warmup_requests)
            self._resume(Stage("warmup", settings.time_scale, False, settings.warmup_requests))
            yield from self._drain()
        if settings.warmup:
            self._enter("warming up", settings.warmup)
            self._resume(Stage("warmup", settings.time_scale))
            yield self.deadline_ns

    def measure(self) -> Deadlines:
        settings, window = self._settings, self._window
        self._enter("measuring", settings.duration, settings.requests)
        window.start_ns, window.end_ns = self._began_ns, self.deadline_ns
        self._tree_ns_at_start = self._scheduler.tree_ns()
        stage = Stage("measure", settings.time_scale, False, settings.requests, None, window.end_ns)
        if settings.warmup:
            self._scheduler.stage = stage  # the load is already running
        else:
            self._resume(stage)
        yield window.end_ns

    def grace(self) -> Deadlines:
        self._enter("finishing", self._settings.grace)
        yield self.deadline_ns

    def count_trees(self) -> None:
        window = self._window
        if window.start_ns is not None and not window.is_closed:
            elapsed_ns = max(self._now_ns() - window.start_ns, 1)
            window.mean_trees = (self._scheduler.tree_ns() - self._tree_ns_at_start) / elapsed_ns

    def close_window(self) -> None:
        window, now_ns = self._window, self._now_ns()
        self.count_trees()
        if window.start_ns is not None and not window.is_closed:
            window.is_closed = True
            end_ns = min(window.end_ns or now_ns, now_ns)
            window.never_started = self._scheduler.starter.count_unstarted(end_ns)
            if window.end_ns is not None and now_ns < window.end_ns:
                window.end_ns = None
        self._scheduler.stop()

    def _enter(self, name: str, seconds: float | None = None, expected: int | None = None) -> None:
        self.name, self.expected = name, expected
        self._began_ns, self._ended_before = self._now_ns(), self._scheduler.ended
        self.deadline_ns = None if seconds is None else self._began_ns + to_ns(seconds)

    def _drain(self) -> Deadlines:
        yield self._now_ns() + to_ns(self._settings.warmup_timeout)
        if not self._scheduler.is_quiet:
            raise WarmupTimeout(
                f"{self.name} did not end within {self._settings.warmup_timeout:g} s; "
                "lower --conc or raise --warmup-timeout"
            )

    def _prime(self) -> int:
        """Each agent that is mid-session sends its last done request again, to fill the cache."""
        primers = []
        for play in self._scheduler.plays.values():
            play.skip_to(self._start_point_s(play))
            for index in play.frontier():
                if play.turns[index]:
                    last = play.tree.requests[index].after[0].source
                    lead_s = play.start_point_s - play.tree.requests[last].recorded_s
                    lead_s = min(lead_s * self._settings.time_scale, LONGEST_PRIMER_LEAD_S)
                    primers.append((play, last, lead_s))
        now_ns = self._now_ns()
        longest_s = max((lead_s for *_, lead_s in primers), default=0.0)
        for play, index, lead_s in primers:
            self.primer_tokens += play.tree.requests[index].input_tokens
            self._scheduler.prime(play, index, now_ns + to_ns(longest_s - lead_s))
        return len(primers)

    def _start_point_s(self, play: Play) -> float:
        """AgentX's own draw, so that one seed gives both tools the same start."""
        key = f"{self._settings.seed}:{play.tree.trace_id}:{play.lane}"
        seed = int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:8], "big")
        last_s = max(request.recorded_s for request in play.tree.requests)
        low, high = (play.first_s + (last_s - play.first_s) * r for r in self._settings.start_range)
        return min(float(np.random.default_rng(seed).uniform(low, high)), last_s)

    def _resume(self, stage: Stage) -> None:
        plays = self._scheduler.plays
        delays_s = {lane: self._delays_s(play) for lane, play in plays.items()}
        free_s = [
            delay_s
            for lane, delays in delays_s.items()
            for index, delay_s in delays.items()
            if not plays[lane].is_held(index)
        ]
        soonest_s = min(free_s, default=0.0)
        for delays in delays_s.values():
            delays.update({index: max(delay - soonest_s, 0.0) for index, delay in delays.items()})
        self._scheduler.start(stage, delays_s)

    def _delays_s(self, play: Play) -> dict[int, float]:
        requests, settings = play.tree.requests, self._settings
        done_s = [r.recorded_s for r, done in zip(requests, play.done, strict=True) if done]
        last_done_s = max(done_s, default=play.first_s)
        at_s = play.start_point_s
        if not settings.resume_at_start_point:
            at_s = max(at_s, last_done_s)
        delays_s = {i: max(requests[i].recorded_s - at_s, 0.0) for i in play.frontier()}
        if settings.resume_at_start_point or not settings.tree_idle_cap or not delays_s:
            return delays_s
        # Most start points fall in a gap of hours. Were all such lanes to wait out a whole idle
        # cap, a short window would miss them; so each starts as far through the capped gap as it
        # is through the recorded one.
        left_s = min(delays_s.values())
        gap_s = (left_s + at_s - last_done_s) * settings.time_scale
        if gap_s <= settings.tree_idle_cap:
            return delays_s
        saved_s = left_s * (1 - settings.tree_idle_cap / gap_s)
        return {index: delay_s - saved_s for index, delay_s in delays_s.items()}
