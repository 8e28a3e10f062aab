"""This module holds the decision rule, which is the same for every metric and every command.

    regressed, improved   The change is past its threshold, and significant after Holm correction.
    unchanged             The change is within its threshold, and the confidence interval rules
                          out a loss of twice the threshold.
    too_noisy             Neither of these holds.

A threshold applies to the ratio in either direction, so a time and its rate get the same verdict.

Any metric can make its point regress. A point is unchanged only if all its primary metrics are. It
has improved if a primary metric has, or if those are unchanged and another metric has improved.
An improvement does not count while a primary metric's estimate is worse than its threshold.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treeplay.settings import VerdictOptions
from treeplay.store.comparison import JudgedMetric, Thresholds, Verdict
from treeplay.verdict.constants import (
    ALPHA,
    CONFIDENCE,
    MAIN_ALPHA_SHARE,
    RULED_OUT_THRESHOLDS,
)
from treeplay.verdict.metrics import TOKEN_TIME, Metric
from treeplay.verdict.model import Contrast


def thresholds_of(options: VerdictOptions) -> Thresholds:
    """Return the user's thresholds, with defaults for those that follow from the others."""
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
class MetricTest:
    """A metric test sets the contrast of one metric against that metric's threshold."""

    metric: Metric
    contrast: Contrast
    threshold: float
    bound_alpha: float = 1 - CONFIDENCE  # the alpha of the interval that must rule out a loss
    is_significant: bool = False  # set by `apply_holm_correction`

    @classmethod
    def of(cls, metric: Metric, contrast: Contrast, thresholds: Thresholds) -> "MetricTest":
        return cls(metric, contrast, metric.threshold(thresholds, contrast.base))

    @property
    def is_past_threshold(self) -> bool:
        return abs(self.contrast.delta) > self.contrast.series.scaled_change(self.threshold)

    @property
    def largest_loss(self) -> float:
        """Return the largest loss that the confidence interval allows, on the model's scale."""
        return self.contrast.harm + self.contrast.margin(self.bound_alpha)

    @property
    def verdict(self) -> Verdict:
        if self.is_past_threshold and self.is_significant:
            return "regressed" if self.contrast.harm > 0 else "improved"
        is_loss_ruled_out = self.largest_loss <= self._loss_to_rule_out
        return "unchanged" if is_loss_ruled_out and not self.is_past_threshold else "too_noisy"

    def needed_duration_s(self, duration_s: float) -> int | None:
        """Estimate how long the runs would have to be for a conclusive verdict.

        Return None if longer runs would not help, because the noise between launches is too large.
        """
        contrast = self.contrast
        # `shrink` is the factor by which the standard error has to be multiplied.
        if self.is_past_threshold:
            # Alpha squared is about the level that the Holm correction demands.
            shrink = abs(contrast.delta) / contrast.margin(ALPHA**2)
        else:
            shrink = (self._loss_to_rule_out - contrast.harm) / contrast.margin()
        within_variance = contrast.within_run_error**2
        between_launch_variance = contrast.error.size**2 - within_variance
        target_variance = (shrink * contrast.error.size) ** 2
        allowed_variance = target_variance - between_launch_variance
        if 0 < allowed_variance < within_variance:
            return math.ceil(duration_s * within_variance / allowed_variance)
        return None

    @property
    def _loss_to_rule_out(self) -> float:
        return self.contrast.series.scaled_change(RULED_OUT_THRESHOLDS * self.threshold)


def apply_holm_correction(tests: Iterable[MetricTest], alpha: float = ALPHA) -> None:
    """Mark the tests that are significant by the weighted form of Holm's step-down method.

    The components of decode time per token are not in the family, as they cannot raise an alarm by
    themselves. Each of them is tested at the full alpha.
    """
    family = []
    for test in tests:
        if test.metric.explains_token_time:
            test.is_significant = test.contrast.p_value <= alpha
        else:
            family.append(test)

    main_count = sum(test.metric.is_main_decode_metric for test in family)
    weights = {}
    for test in family:
        if test.metric.is_main_decode_metric:
            weights[test] = MAIN_ALPHA_SHARE / main_count
        else:
            weights[test] = (1 - MAIN_ALPHA_SHARE) / (len(family) - main_count)

    remaining_weight = sum(weights.values())
    for test in sorted(family, key=lambda test: test.contrast.p_value / weights[test]):
        if test.contrast.p_value * remaining_weight > alpha * weights[test]:
            break
        test.is_significant = True
        remaining_weight -= weights[test]


def metric_verdicts(tests: Sequence[MetricTest]) -> list[Verdict | None]:
    """Return the verdict of each test, or None for a test that is only shown.

    Speculative decoding may trade decode step time against acceptance length. Those two have
    therefore regressed or improved only if decode time per token has too.
    """
    token_time_verdict = next(
        (test.verdict for test in tests if test.metric.name == TOKEN_TIME.name), None
    )

    def is_overruled(test: MetricTest) -> bool:
        has_moved = test.verdict in ("regressed", "improved")
        return test.metric.explains_token_time and has_moved and test.verdict != token_time_verdict

    return [None if is_overruled(test) else test.verdict for test in tests]


def metric_rows(tests: Sequence[MetricTest], duration_s: float = 0.0) -> list[JudgedMetric]:
    """Return the report's row for each test of one point. `duration_s` is the length of a run."""
    rows = []
    for test, verdict in zip(tests, metric_verdicts(tests), strict=True):
        metric, contrast = test.metric, test.contrast
        needed_duration_s = None
        if verdict == "too_noisy" and duration_s and not contrast.source.is_calibrated:
            needed_duration_s = test.needed_duration_s(duration_s)
        interval = contrast.interval()
        largest_loss = min(max(test.largest_loss, 0), 10)
        row = JudgedMetric(
            name=metric.name,
            title=metric.title,
            unit=metric.unit,
            base=contrast.base,
            new=contrast.new,
            change=contrast.change,
            interval=interval,
            verdict=verdict,
            settle_s=needed_duration_s,
            is_primary=metric.is_primary,
            threshold=test.threshold,
            ruled_out=abs(contrast.as_change(metric.worse * largest_loss)) if interval else None,
            source=contrast.source.text,
            source_code=contrast.source,
            cell=metric.microbenchmark,
            worse=metric.worse,
            p_value=contrast.p_value,
            is_past_threshold=test.is_past_threshold,
        )
        rows.append(row)
    return rows


def point_verdict(rows: Sequence[JudgedMetric]) -> tuple[Verdict, bool]:
    """Return the verdict of a point, and whether the point needs another run.

    It needs one if a primary metric shows a loss that is past its threshold but not significant.
    """
    if any(row.verdict == "regressed" for row in rows):
        return "regressed", False
    primary = [row for row in rows if row.is_primary]
    if any(row.is_loss for row in primary):
        return "too_noisy", True
    if primary and all(row.verdict == "unchanged" for row in primary):
        if any(row.verdict == "improved" for row in rows):
            return "improved", False
        return "unchanged", False
    if any(row.verdict == "improved" for row in primary):
        return "improved", False
    return "too_noisy", False


def worst_verdict(verdicts: Iterable[Verdict | None]) -> Verdict:
    worst_first: tuple[Verdict, ...] = ("regressed", "too_noisy", "improved")
    present = set(verdicts)
    return next((verdict for verdict in worst_first if verdict in present), "unchanged")
