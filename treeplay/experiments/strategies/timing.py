"""Estimate how long a run takes, its server launch included, and whether it fits the budget."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from treeplay.metrics.run import Run
from treeplay.settings import Settings

_RECENT_RUNS = 8


def wall_time_s(run: Run) -> float:
    """Return how long the run took, with its server's launch and stop if it had them."""
    result = run.result
    return result.launch.seconds if result.launch else result.warmup.seconds + result.window.seconds


@dataclass(frozen=True)
class TimeBudget:
    """A time budget holds the time that is left and the expected cost of a run."""

    window_s: float  # the measurement window of a full-length run
    overhead_s: float  # the server's launch and stop, calibration, warm-up and grace period
    is_measured: bool  # If false, no run has finished, and the cost comes from the settings.
    left_s: float = math.inf

    @classmethod
    def of(cls, done: Sequence[Run], settings: Settings, left_s: float = math.inf) -> Self:
        recent = [run for run in done if run.status == "complete"][-_RECENT_RUNS:]
        window_s = 0.0 if settings.only_calibrates else (settings.duration or 0.0)
        if not recent:
            return cls(window_s, settings.warmup, is_measured=False, left_s=left_s)
        window_s = window_s or statistics.median_high(run.result.window.seconds for run in recent)
        overheads_s = [wall_time_s(run) - run.result.window.seconds for run in recent]
        # The first launch is left out if possible, because it also downloads and compiles.
        overhead_s = statistics.median_high(overheads_s[1:] or overheads_s)
        return cls(window_s, overhead_s, is_measured=True, left_s=left_s)

    def run_s(self, duration_s: float | None = None) -> float:
        """Return the expected wall time of a run with this window, or else of a full-length run."""
        return self.overhead_s + (duration_s or self.window_s)

    def fits(self, seconds: float) -> bool:
        return seconds <= self.left_s


def time_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
