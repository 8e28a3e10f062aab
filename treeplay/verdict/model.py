"""This module holds the statistical model, and contrasts two groups of runs under it.

    a run's value = the level of its group + the effect of its server launch + sampling error

Values are taken on a log scale, except for shares, which are taken as they are. A contrast is the
difference between the levels of two groups, and is tested with Student's t. The prior variance of
one run is

    gpu_sd^2 + (host_sd x the host's share of the value)^2 + extra_sd^2 + standard_error^2

Repeated launches can overrule the prior, as `updated_sd` describes. With a single baseline they
cannot, so a server that varies more than the prior raises false alarms. Runs of one server process
count as one launch.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treeplay.store.comparison import Source
from treeplay.verdict.bootstrap import StandardError
from treeplay.verdict.constants import (
    ALPHA,
    CONFIDENCE,
    MIN_SAMPLES,
    OTHER_MACHINE,
    PRIOR_DEGREES,
    SAME_MACHINE,
    LaunchNoise,
)
from treeplay.verdict.distributions import chi_squared_quantile, t_p_value, t_quantile


class Measurement(NamedTuple):
    """A measurement is the value of one metric in one run."""

    value: float
    error: StandardError  # from the variation within the run
    source: Source
    host_share: float = 0.0  # the share of the value that is host (CPU) time
    extra_sd: float = 0.0  # a further standard deviation between launches, as from rare events


class LaunchId(NamedTuple):
    """A launch id identifies the server process and the GPUs that a run was made on."""

    process: Hashable  # equal only for runs that are known to share a server process
    gpus: frozenset[str]  # the ids of the GPUs, if they were recorded


Group = Sequence[int]  # the indices of some runs in a series


@dataclass(frozen=True)
class Series:
    """A series holds one metric of several runs, in the order in which the runs were made."""

    measurements: Sequence[Measurement | None]
    launches: Sequence[LaunchId]
    is_share: bool
    worse: int  # 1 if a higher value is worse, and -1 if a lower one is

    def measured_in(self, group: Group) -> dict[int, Measurement]:
        """Return the group's measurements by index, without the runs that lack the metric."""
        return {index: measurement for index in group if (measurement := self.measurements[index])}

    def scaled(self, value: float) -> float:
        """Return a value on the model's scale."""
        return value if self.is_share else math.log(value)

    def unscaled(self, level: float) -> float:
        """Return a level of the model's scale in the metric's own unit."""
        return level if self.is_share else math.exp(level)

    def scaled_change(self, change: float) -> float:
        """Return a change, such as a threshold, on the model's scale."""
        return change if self.is_share else math.log1p(change)

    def prior(self, group: Group) -> LaunchNoise:
        """Return the prior for the group, which is wider if its runs used different GPUs."""
        machines = {self.launches[index].gpus for index in group} - {frozenset()}
        return OTHER_MACHINE if len(machines) > 1 else SAME_MACHINE

    def prior_launch_sd(self, group: Group) -> StandardError:
        """Return the prior standard deviation of the effect of one launch."""
        prior = self.prior(group)
        variances = [
            (prior.host * measurement.host_share) ** 2 + measurement.extra_sd**2
            for measurement in self.measured_in(group).values()
        ]
        gpu_variance = 0 if self.is_share else prior.gpu**2
        return StandardError(math.sqrt(np.mean(variances) + gpu_variance), PRIOR_DEGREES)

    def min_sd(self, group: Group) -> float:
        """Return the part of the prior that steady runs cannot lower.

        Runs without a rare event do not prove that none will happen. A share varies only through
        rare events, so its prior is never lowered.
        """
        if self.is_share:
            return math.inf
        variances = [measurement.extra_sd**2 for measurement in self.measured_in(group).values()]
        return math.hypot(SAME_MACHINE.gpu, math.sqrt(np.mean(variances)))

    def within_run_error(self, group: Group) -> StandardError:
        """Return the standard error of a typical run of the group."""
        errors = [measurement.error for measurement in self.measured_in(group).values()]
        size = math.sqrt(np.mean([error.size**2 for error in errors]))
        return StandardError(size, sum(error.degrees for error in errors))

    def has_restart(self, group: Group) -> bool:
        """Return whether the group's runs may come from more than one server launch."""
        return len({self.launches[index].process for index in group}) > 1


@dataclass(frozen=True)
class Contrast:
    """A contrast is the difference in one metric between two groups of runs."""

    series: Series
    source: Source
    base: float
    new: float
    delta: float  # new minus base, on the model's scale
    error: StandardError  # the standard error of `delta`
    within_run_error: float  # the part of that error that longer runs would shrink
    run_sd: float  # the standard deviation of one run
    samples: int  # the number of launches, or of runs if all share one launch
    is_sd_measured: bool  # true if the launches overruled the prior

    @property
    def harm(self) -> float:
        """Return `delta` with the sign that makes a loss positive."""
        return self.series.worse * self.delta

    @property
    def change(self) -> float:
        return self.as_change(self.delta)

    @property
    def p_value(self) -> float:
        """Return the two-sided p-value for the hypothesis that the two levels are equal."""
        return t_p_value(self.delta / max(self.error.size, 1e-12), self.error.degrees)

    def margin(self, alpha: float = 1 - CONFIDENCE) -> float:
        """Return half the width of the confidence interval, on the model's scale."""
        return t_quantile(alpha, self.error.degrees) * self.error.size

    def interval(self) -> list[float] | None:
        """Return the confidence interval of the change, or None if it is too wide to be useful."""
        margin = self.margin()
        if margin > math.log(10):
            return None
        return [self.as_change(self.delta - margin), self.as_change(self.delta + margin)]

    def as_change(self, delta: float) -> float:
        """Return a delta as a relative change, or for a share as a difference within its range."""
        if self.series.is_share:
            return min(max(delta, -self.base), 1 - self.base)
        return math.expm1(delta)


def contrast(
    series: Series, base: Group, new: Group, others: Sequence[Group] = (), detrend: bool = False
) -> Contrast | None:
    """Return the level of `new` minus that of `base`, or None if either has no measurement.

    `others` are further groups, each with a level of its own, that help to estimate the variance.
    With `detrend`, a linear drift over the runs is fitted too, once there are enough runs.
    """
    if not (series.measured_in(base) and series.measured_in(new)):
        return None
    both = [*series.measured_in(base), *series.measured_in(new)]
    groups = [_samples(series, group, series.has_restart(both)) for group in (base, new, *others)]
    groups = [group for group in groups if group]
    indices, values = np.array([sample for group in groups for sample in group]).T

    # Least squares fits one level for each group.
    design = np.repeat(np.eye(len(groups)), [len(group) for group in groups], axis=0)
    if detrend and len(values) - len(groups) >= MIN_SAMPLES - 1:
        design = np.column_stack([design, indices - indices.mean()])
    pseudoinverse = np.linalg.pinv(design)
    fitted = pseudoinverse @ values
    degrees = len(values) - design.shape[1]
    delta = round(float(fitted[1] - fitted[0]), 12)

    # Both sides get the standard error of the better side, as they would if nothing had changed.
    # Otherwise a fault that makes its run erratic would hide in the noise that it causes.
    better_side = base if series.worse * delta >= 0 else new
    within_run = series.within_run_error(better_side)
    prior_sd = combined_error(series.prior_launch_sd(both), within_run)
    residual_sd = math.sqrt(((values - design @ fitted) ** 2).sum() / max(degrees, 1))
    run_sd = updated_sd(prior_sd, StandardError(residual_sd, degrees), series.min_sd(both))
    error_per_sd = float(np.linalg.norm(pseudoinverse[1] - pseudoinverse[0]))
    base_level = float(np.mean([value for _, value in groups[0]]))
    return Contrast(
        series=series,
        source=series.measured_in(new)[both[-1]].source,
        base=series.unscaled(base_level),
        new=series.unscaled(base_level + delta),
        delta=delta,
        error=StandardError(error_per_sd * run_sd.size, run_sd.degrees),
        within_run_error=error_per_sd * min(within_run.size, run_sd.size),
        run_sd=run_sd.size,
        samples=len(groups[0]) + len(groups[1]),
        is_sd_measured=run_sd is not prior_sd,
    )


def updated_sd(prior: StandardError, observed: StandardError, min_sd: float) -> StandardError:
    """Return the standard deviation of one run, given its prior and the observed one.

    If the runs vary more than the prior says, their own scatter is used. The excess variance gets
    at least 4 degrees of freedom, since with fewer no loss could ever be significant.

    An observed value below the prior lowers it only if it comes from at least five runs, and only
    as far as its own 99% upper limit or `min_sd`. If the prior stands, it is returned itself.
    """
    if observed.degrees < 1:
        return prior
    if observed.size > prior.size:
        excess = math.sqrt(observed.size**2 - prior.size**2)
        return combined_error(prior, StandardError(excess, max(observed.degrees, MIN_SAMPLES - 1)))
    if observed.degrees < MIN_SAMPLES - 1:
        return prior
    chi_squared = chi_squared_quantile(1 - ALPHA, observed.degrees)
    upper_limit = max(observed.size * math.sqrt(observed.degrees / chi_squared), min_sd)
    return StandardError(upper_limit, PRIOR_DEGREES) if upper_limit < prior.size else prior


def combined_error(*errors: StandardError) -> StandardError:
    """Return the error of a sum of independent terms, with Welch-Satterthwaite's degrees."""
    variance = sum(error.size**2 for error in errors)
    denominator = sum(error.size**4 / error.degrees for error in errors)
    degrees = variance**2 / denominator if denominator else PRIOR_DEGREES
    return StandardError(math.sqrt(variance), degrees)


def _samples(series: Series, group: Group, by_launch: bool) -> list[tuple[float, float]]:
    """Return the index and the scaled value of each independent sample in the group.

    With `by_launch`, the runs of one launch are averaged, as they do not show how launches differ.
    """
    samples = defaultdict(list)
    for index, measurement in series.measured_in(group).items():
        key = series.launches[index].process if by_launch else index
        samples[key].append((index, series.scaled(measurement.value)))
    return [tuple(np.mean(runs, axis=0)) for runs in samples.values()]
