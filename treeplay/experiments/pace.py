"""How long a run takes with its server's start, going by those so far, and the time left."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from treeplay.metrics.run import Run
from treeplay.settings import Settings

_RECENT = 8


def seconds_of(run: Run) -> float:
    result = run.result
    return result.launch.seconds if result.launch else result.warmup.seconds + result.window.seconds


@dataclass(frozen=True)
class Pace:
    window_s: float  # of a run at full length
    overhead_s: float  # all the rest: the start, the calibration, warm-up, grace and the stop
    is_known: bool  # from runs, and not only from the settings
    left_s: float = math.inf  # of the budget

    @classmethod
    def of(cls, done: Sequence[Run], settings: Settings, left_s: float = math.inf) -> "Pace":
        whole = [run for run in done if run.status == "complete"][-_RECENT:]
        window_s = 0.0 if settings.only_calibrates else settings.duration or 0.0
        if not whole:
            return cls(window_s, settings.warmup, False, left_s)
        windows = [run.result.window.seconds for run in whole]
        overheads = [seconds_of(run) - own for run, own in zip(whole, windows, strict=True)]
        # The first start also downloads and compiles.
        overhead_s = statistics.median_high(overheads[1:] or overheads)
        return cls(window_s or statistics.median_high(windows), overhead_s, True, left_s)

    def run_s(self, duration: float | None = None) -> float:
        return self.overhead_s + (duration or self.window_s)

    def fits(self, seconds: float) -> bool:
        return seconds <= self.left_s


def time_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
