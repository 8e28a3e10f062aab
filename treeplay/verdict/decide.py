"""The one decision rule, for every metric and command.

regressed, improved   the change is significant after Holm's correction, and past its threshold
unchanged             it is within its threshold, and the interval rules out a loss of twice that
too_noisy             anything else
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treeplay.settings import VerdictOptions
from treeplay.store.comparison import JudgedMetric, Thresholds, Verdict
from treeplay.verdict.constants import ALPHA, CONFIDENCE, RULED_OUT, TOKEN_TIME_ALPHA_SHARE
from treeplay.verdict.metrics import TOKEN, Metric
from treeplay.verdict.model import Contrast


def thresholds_of(options: VerdictOptions) -> Thresholds:
    step, prefill = options.step_threshold, options.prefill_threshold
    return Thresholds(
        throughput=options.throughput_threshold,
        latency=options.latency_threshold,
        latency_ms=options.latency_floor_ms,
        failures=options.failure_threshold,
        prefix_hit=options.hit_threshold,
        step=options.throughput_threshold / 2 if step is None else step,
        prefill=options.latency_threshold / 2 if prefill is None else prefill,
    )


@dataclass(eq=False)
class Test:
    """One metric's contrast, and its threshold."""

    metric: Metric
    contrast: Contrast
    threshold: float
    bound_alpha: float = 1 - CONFIDENCE  # of the interval that rules a loss out
    is_significant: bool = False

    @classmethod
    def of(cls, metric: Metric, contrast: Contrast, limits: Thresholds) -> "Test":
        return cls(metric, contrast, metric.threshold(limits, contrast.base))

    @property
    def is_past_threshold(self) -> bool:
        return abs(self.contrast.delta) > self._on_scale(self.threshold)

    @property
    def largest_loss(self) -> float:
        return self.contrast.harm + self.contrast.margin(self.bound_alpha)

    @property
    def verdict(self) -> Verdict:
        if self.is_past_threshold and self.is_significant:
            return "regressed" if self.contrast.harm > 0 else "improved"
        is_ruled_out = self.largest_loss <= self._on_scale(RULED_OUT * self.threshold)
        return "unchanged" if is_ruled_out and not self.is_past_threshold else "too_noisy"

    def settle_s(self, seconds: float) -> int | None:
        """Return how long runs would have to be, or None if the noise between them is too much."""
        found = self.contrast
        if self.is_past_threshold:
            wanted = abs(found.delta) / found.margin(ALPHA**2)  # about Holm's level
        else:
            wanted = (self._on_scale(RULED_OUT * self.threshold) - found.harm) / found.margin()
        room = (wanted**2 - 1) * found.error.size**2 + found.within**2
        return math.ceil(seconds * found.within**2 / room) if 0 < room < found.within**2 else None

    def _on_scale(self, size: float) -> float:
        return self.contrast.series.distance(size)


def correct(tests: Iterable[Test], alpha: float = ALPHA) -> None:
    """Mark the tests that are significant by Holm's step-down method, with weights."""
    every = list(tests)
    family = [test for test in every if not test.metric.explains_token_time]
    tokens = sum(test.metric.is_main for test in family)
    of_token, of_other = TOKEN_TIME_ALPHA_SHARE / (tokens or 1), 1 - TOKEN_TIME_ALPHA_SHARE
    weights = {
        t: of_token if t.metric.is_main else of_other / (len(family) - tokens) for t in family
    }
    left = sum(weights.values())
    for test in sorted(family, key=lambda test: test.contrast.p_value / weights[test]):
        if test.contrast.p_value * left > alpha * weights[test]:
            break
        test.is_significant, left = True, left - weights[test]
    for test in every:
        if test.metric.explains_token_time:
            test.is_significant = test.contrast.p_value <= alpha


def verdicts_of(tests: Sequence[Test]) -> list[Verdict | None]:
    """Return each test's verdict. Drafts may trade the step against the acceptance length, so those
    two have regressed or improved only if the time of a token has."""
    of_token = next((test.verdict for test in tests if test.metric.name == TOKEN.name), None)
    agreeing = (of_token, "unchanged", "too_noisy")
    return [
        None if test.metric.explains_token_time and test.verdict not in agreeing else test.verdict
        for test in tests
    ]


def rows_of(tests: Sequence[Test], seconds: float = 0.0) -> list[JudgedMetric]:
    """Return the rows of one point. `seconds` is the length of its runs."""
    rows = []
    for test, verdict in zip(tests, verdicts_of(tests), strict=True):
        metric, found = test.metric, test.contrast
        may_settle = verdict == "too_noisy" and seconds and not found.source.is_calibrated
        interval, loss = found.interval(), max(test.largest_loss, 0)
        row = JudgedMetric(
            name=metric.name,
            title=metric.title,
            unit=metric.unit,
            base=found.base,
            new=found.new,
            change=found.change,
            interval=interval,
            verdict=verdict,
            settle_s=test.settle_s(seconds) if may_settle else None,
            is_primary=metric.decides,
            threshold=test.threshold,
            ruled_out=abs(found.shown(metric.worse * min(loss, 10))) if interval else None,
            source=found.source.text,
            source_code=found.source,
            cell=metric.cell,
            worse=metric.worse,
            p_value=found.p_value,
            is_past_threshold=test.is_past_threshold,
        )
        rows.append(row)
    return rows


def point_verdict(rows: Sequence[JudgedMetric]) -> tuple[Verdict, bool]:
    """Return the verdict, and whether a deciding metric shows a loss that is not significant."""
    verdicts, deciding = {row.verdict for row in rows}, [row for row in rows if row.is_primary]
    if "regressed" in verdicts:
        return "regressed", False
    if any(row.is_loss for row in deciding):
        return "too_noisy", True
    is_settled = deciding and all(row.verdict == "unchanged" for row in deciding)
    if "improved" in {row.verdict for row in (rows if is_settled else deciding)}:
        return "improved", False
    return "unchanged" if is_settled else "too_noisy", False


def worst_of(verdicts: Iterable[Verdict | None]) -> Verdict:
    order: tuple[Verdict, ...] = ("regressed", "too_noisy", "improved")
    found = set(verdicts)
    return next((verdict for verdict in order if verdict in found), "unchanged")
