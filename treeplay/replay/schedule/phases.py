"""This module orders a run's phases: priming, warm-up, the measurement window and the grace period.

In a closed loop, each lane's first play starts partway through its session, as if the load had been
running for a long time. Priming requests then put each agent's history into the prefix cache.

Each phase is a generator that yields deadlines, or None for no deadline. The driver resumes it when
the scheduler has drained or the deadline has passed.
"""

import hashlib
from collections.abc import Iterator

import numpy as np

from treeplay.replay.schedule.clock import to_ns
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.scheduler import Scheduler
from treeplay.replay.schedule.stage import Stage
from treeplay.store.state import Window

Deadlines = Iterator[int | None]

# Priming requests keep their recorded spacing, but over no more than this time.
_MAX_PRIMER_LEAD_S = 10.0
# Runs in virtual time use this timeout, so that a slow assumed speed cannot abort their warm-up.
NO_WARMUP_TIMEOUT_S = 1e9


class WarmupTimeout(Exception):
    pass


class Phases:
    def __init__(self, scheduler: Scheduler, window: Window) -> None:
        self.name = "starting"  # shown as progress; a record's `phase` comes from the `Stage`
        self.deadline_ns: int | None = None  # set if the current phase lasts a fixed time
        self.expected: int | None = None  # set if the current phase sends a fixed count of requests
        self.primer_tokens = 0  # the prompt tokens of all priming requests
        self._ended_before = 0
        self._scheduler = scheduler
        self._settings = scheduler.settings
        self._window = window
        self._now_ns = scheduler.clock.now_ns
        self._began_ns = 0
        self._play_ns_before_window = 0

    def ended(self) -> int:
        """Return how many requests have ended in the current phase."""
        return self._scheduler.ended - self._ended_before

    def elapsed_ns(self) -> int:
        return self._now_ns() - self._began_ns

    def share_done(self) -> float | None:
        if self.deadline_ns is not None:
            return self.elapsed_ns() / max(self.deadline_ns - self._began_ns, 1)
        return self.ended() / self.expected if self.expected else None

    def warm_up(self) -> Deadlines:
        settings, scheduler = self._settings, self._scheduler
        scheduler.arrival_process.fill_lanes()
        if not (settings.once or scheduler.shape.is_open) and settings.start_range[1] > 0:
            self._enter("priming", expected=self._prime())
            yield from self._drain()
        if settings.lane_warmup:
            self._enter("warming up", expected=settings.lane_warmup * len(scheduler.plays))
            stage = Stage(
                "warmup", time_scale=0, one_token=True, requests_per_lane=settings.lane_warmup
            )
            self._start_stage(stage)
            yield from self._drain()
        if settings.warmup_requests:
            self._enter("warming up", expected=settings.warmup_requests)
            stage = Stage("warmup", settings.time_scale, requests_left=settings.warmup_requests)
            self._start_stage(stage)
            yield from self._drain()
        if settings.warmup:
            self._enter("warming up", settings.warmup)
            self._start_stage(Stage("warmup", settings.time_scale))
            yield self.deadline_ns

    def measure(self) -> Deadlines:
        settings, window = self._settings, self._window
        self._enter("measuring", settings.duration, settings.requests)
        window.start_ns, window.end_ns = self._began_ns, self.deadline_ns
        self._play_ns_before_window = self._scheduler.total_play_ns()
        stage = Stage(
            "measure", settings.time_scale, requests_left=settings.requests, until_ns=window.end_ns
        )
        if settings.warmup:
            self._scheduler.stage = stage  # A timed warm-up runs into the window with no pause.
        else:
            self._start_stage(stage)
        yield window.end_ns

    def grace(self) -> Deadlines:
        self._enter("finishing", self._settings.grace)
        yield self.deadline_ns

    def update_mean_trees(self) -> None:
        """Update the mean number of concurrent sessions in the window, while it is open."""
        window = self._window
        if window.start_ns is not None and not window.is_closed:
            elapsed_ns = max(self._now_ns() - window.start_ns, 1)
            play_ns = self._scheduler.total_play_ns() - self._play_ns_before_window
            window.mean_trees = play_ns / elapsed_ns

    def close_window(self) -> None:
        window, now_ns = self._window, self._now_ns()
        self.update_mean_trees()
        if window.start_ns is not None and not window.is_closed:
            window.is_closed = True
            end_ns = min(window.end_ns or now_ns, now_ns)
            window.never_started = self._scheduler.arrival_process.count_never_started(end_ns)
            if window.end_ns is not None and now_ns < window.end_ns:
                window.end_ns = None  # The window was cut short, so the driver sets its real end.
        self._scheduler.stop()

    def _enter(self, name: str, seconds: float | None = None, expected: int | None = None) -> None:
        self.name = name
        self.expected = expected
        self._began_ns = self._now_ns()
        self._ended_before = self._scheduler.ended
        self.deadline_ns = None if seconds is None else self._began_ns + to_ns(seconds)

    def _drain(self) -> Deadlines:
        yield self._now_ns() + to_ns(self._settings.warmup_timeout)
        if not self._scheduler.is_drained:
            raise WarmupTimeout(
                f"{self.name} did not end within {self._settings.warmup_timeout:g} s; "
                "lower --conc or raise --warmup-timeout"
            )

    def _prime(self) -> int:
        """Move each play to its start point, schedule its priming requests, and return their count.

        Each agent that is in mid-session sends its previous request, to fill the prefix cache.
        """
        primers = []
        for play in self._scheduler.plays.values():
            play.skip_to(self._start_point_s(play))
            for index in play.next_requests():
                if play.turns[index]:
                    previous = play.tree.requests[index].after[0].source
                    lead_s = play.start_point_s - play.tree.requests[previous].recorded_s
                    lead_s = min(lead_s * self._settings.time_scale, _MAX_PRIMER_LEAD_S)
                    primers.append((play, previous, lead_s))
        now_ns = self._now_ns()
        longest_s = max((lead_s for *_, lead_s in primers), default=0.0)
        for play, index, lead_s in primers:
            self.primer_tokens += play.tree.requests[index].input_tokens
            self._scheduler.prime(play, index, now_ns + to_ns(longest_s - lead_s))
        return len(primers)

    def _start_point_s(self, play: Play) -> float:
        """Draw a start point exactly as AgentX does, so that one seed gives both tools the same."""
        key = f"{self._settings.seed}:{play.tree.trace_id}:{play.lane}"
        seed = int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:8], "big")
        last_s = max(request.recorded_s for request in play.tree.requests)
        first_s = play.first_recorded_s
        low_share, high_share = self._settings.start_range
        low_s = first_s + (last_s - first_s) * low_share
        high_s = first_s + (last_s - first_s) * high_share
        return min(float(np.random.default_rng(seed).uniform(low_s, high_s)), last_s)

    def _start_stage(self, stage: Stage) -> None:
        """Start a stage, with all delays shortened equally so that the first request is due now."""
        plays = self._scheduler.plays
        delays_by_lane = {lane: self._first_delays_s(play) for lane, play in plays.items()}
        unblocked_delays_s = []
        for lane, delays_s in delays_by_lane.items():
            for index, delay_s in delays_s.items():
                if not plays[lane].is_blocked(index):
                    unblocked_delays_s.append(delay_s)
        shortest_s = min(unblocked_delays_s, default=0.0)
        for delays_s in delays_by_lane.values():
            for index, delay_s in delays_s.items():
                delays_s[index] = max(delay_s - shortest_s, 0.0)
        self._scheduler.start(stage, delays_by_lane)

    def _first_delays_s(self, play: Play) -> dict[int, float]:
        """Return how long each agent's next request waits when a stage starts, by request index."""
        requests, settings = play.tree.requests, self._settings
        done_s = [
            r.recorded_s for r, done in zip(requests, play.is_sent_or_skipped, strict=True) if done
        ]
        last_done_s = max(done_s, default=play.first_recorded_s)
        position_s = play.start_point_s
        if not settings.resume_at_start_point:
            position_s = max(position_s, last_done_s)
        delays_s = {
            index: max(requests[index].recorded_s - position_s, 0.0)
            for index in play.next_requests()
        }
        if settings.resume_at_start_point or not settings.tree_idle_cap or not delays_s:
            return delays_s
        # Shrink a long pause to the idle cap, and keep the lane's relative place in it. Most start
        # points fall in such a pause, so otherwise most lanes would send nothing in a short window.
        remaining_s = min(delays_s.values())
        pause_s = (remaining_s + position_s - last_done_s) * settings.time_scale
        if pause_s <= settings.tree_idle_cap:
            return delays_s
        skipped_s = remaining_s * (1 - settings.tree_idle_cap / pause_s)
        return {index: delay_s - skipped_s for index, delay_s in delays_s.items()}
