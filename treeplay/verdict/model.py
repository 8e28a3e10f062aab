"""The model: a run's value is its group's level, plus an effect of its launch, plus error.

Values are taken on a log scale, and shares as they are. The variance of one run is

    GPU_sd^2 + (host_sd x the host's share of the value)^2 + stray^2 + error^2

until repeated launches contradict it. A contrast is the difference between two groups' levels.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treeplay.store.comparison import Source
from treeplay.verdict.bootstrap import Error
from treeplay.verdict.constants import (
    ALPHA,
    CONFIDENCE,
    FEWEST_CLUSTERS,
    OTHER_MACHINE,
    PRIOR_DEGREES,
    SAME_MACHINE,
    LaunchNoise,
)
from treeplay.verdict.distributions import chi_squared_quantile, t_p_value, t_quantile


class Measurement(NamedTuple):
    """One metric of one run."""

    value: float
    error: Error  # from the scatter within the run
    source: Source
    host_share: float = 0.0  # of the value, the part that is the host's work
    stray: float = 0.0  # a standard deviation between launches that is this metric's own


class Launch(NamedTuple):
    """Where a run was made."""

    process: Hashable  # equal only for runs that are known to be of one server process
    gpus: frozenset[str]  # their ids, if they were recorded


Group = Sequence[int]  # places in a series


@dataclass(frozen=True)
class Series:
    """One metric of several runs, in the order in which they were made."""

    measurements: Sequence[Measurement | None]
    launches: Sequence[Launch]
    is_share: bool
    worse: int  # 1 if a higher value is worse, and -1 if a lower one is

    def known(self, group: Group) -> dict[int, Measurement]:
        return {at: each for at in group if (each := self.measurements[at])}

    def scaled(self, value: float) -> float:
        return value if self.is_share else math.log(value)

    def unscaled(self, level: float) -> float:
        return level if self.is_share else math.exp(level)

    def distance(self, change: float) -> float:
        """Return a change, such as a threshold, on the series' scale."""
        return change if self.is_share else math.log1p(change)

    def prior(self, group: Group) -> LaunchNoise:
        machines = {self.launches[at].gpus for at in group} - {frozenset()}
        return OTHER_MACHINE if len(machines) > 1 else SAME_MACHINE

    def launch_error(self, group: Group) -> Error:
        """Return the prior of the effect of one launch."""
        prior, known = self.prior(group), self.known(group).values()
        own = np.mean([(prior.host * each.host_share) ** 2 + each.stray**2 for each in known])
        return Error(math.sqrt(own + (0 if self.is_share else prior.gpu**2)), PRIOR_DEGREES)

    def least_sd(self, group: Group) -> float:
        """Return the part of the prior that steady runs cannot lower.

        Runs that had no rare event do not show that none come, and a share is all rare events.
        """
        stray = math.sqrt(np.mean([each.stray**2 for each in self.known(group).values()]))
        return math.inf if self.is_share else math.hypot(SAME_MACHINE.gpu, stray)

    def within_error(self, group: Group) -> Error:
        """Return the error of a typical run of the group."""
        errors = [each.error for each in self.known(group).values()]
        size = math.sqrt(np.mean([each.size**2 for each in errors]))
        return Error(size, sum(each.degrees for each in errors))

    def is_restart(self, group: Group) -> bool:
        return len({self.launches[at].process for at in group}) > 1


@dataclass(frozen=True)
class Contrast:
    series: Series
    source: Source
    base: float
    new: float
    delta: float  # new less base, on the series' scale
    error: Error  # of delta
    within: float  # the part of that error which longer runs would shrink
    run_sd: float  # the standard deviation of one run
    samples: int  # launches behind it; or runs, if all are of one launch
    is_sd_measured: bool  # the launches contradicted the prior

    @property
    def harm(self) -> float:
        return self.series.worse * self.delta

    @property
    def change(self) -> float:
        return self.shown(self.delta)

    @property
    def p_value(self) -> float:
        """Return the two-sided chance of so large a difference, were the levels equal."""
        return t_p_value(self.delta / max(self.error.size, 1e-12), self.error.degrees)

    def margin(self, alpha: float = 1 - CONFIDENCE) -> float:
        return t_quantile(alpha, self.error.degrees) * self.error.size

    def interval(self) -> list[float] | None:
        """Return None if the interval reaches a tenfold change either way, and so says nothing."""
        if (margin := self.margin()) > math.log(10):
            return None
        return [self.shown(self.delta - margin), self.shown(self.delta + margin)]

    def shown(self, delta: float) -> float:
        """Return a relative change, or for a share a difference that the share has room for."""
        if self.series.is_share:
            return min(max(delta, -self.base), 1 - self.base)
        return math.expm1(delta)


def contrast(
    series: Series, base: Group, new: Group, others: Sequence[Group] = (), detrend: bool = False
) -> Contrast | None:
    """Return the level of `new` less that of `base`, or None if either has no value.

    `others` are further groups, each of one level, which add to what is known of the scatter.
    With `detrend`, a steady drift over the runs is fitted once there are enough of them.
    """
    if not (series.known(base) and series.known(new)):
        return None
    both = [*series.known(base), *series.known(new)]
    groups = [_samples(series, each, series.is_restart(both)) for each in (base, new, *others)]
    groups = [group for group in groups if group]
    places, values = np.array([sample for group in groups for sample in group]).T
    design = np.repeat(np.eye(len(groups)), [len(group) for group in groups], axis=0)
    if detrend and len(values) - len(groups) >= FEWEST_CLUSTERS - 1:
        design = np.column_stack([design, places - places.mean()])
    solver = np.linalg.pinv(design)
    fitted, degrees = solver @ values, len(values) - design.shape[1]
    delta = round(float(fitted[1] - fitted[0]), 12)

    # If nothing has changed, both sides are as steady as the better one. A fault makes its own run
    # erratic, and that must not excuse it.
    within = series.within_error(base if series.worse * delta >= 0 else new)
    expected = combined(series.launch_error(both), within)
    scatter = math.sqrt(((values - design @ fitted) ** 2).sum() / max(degrees, 1))
    run_sd = updated(expected, Error(scatter, degrees), series.least_sd(both))
    scale = float(np.linalg.norm(solver[1] - solver[0]))
    level = float(np.mean([value for _, value in groups[0]]))
    return Contrast(
        series=series,
        source=series.known(new)[both[-1]].source,
        base=series.unscaled(level),
        new=series.unscaled(level + delta),
        delta=delta,
        error=Error(scale * run_sd.size, run_sd.degrees),
        within=scale * min(within.size, run_sd.size),
        run_sd=run_sd.size,
        samples=len(groups[0]) + len(groups[1]),
        is_sd_measured=run_sd is not expected,
    )


def updated(expected: Error, seen: Error, least_sd: float) -> Error:
    """Return the expected deviation of a run, kept between the one seen and its upper limit.

    It falls only on the evidence of five runs. An excess counts as if five runs had shown it, since
    Student's t on one or two degrees of freedom would let any loss pass.
    """
    if seen.degrees < 1:
        return expected
    if seen.size > expected.size:
        excess = math.sqrt(seen.size**2 - expected.size**2)
        return combined(expected, Error(excess, max(seen.degrees, FEWEST_CLUSTERS - 1)))
    if seen.degrees < FEWEST_CLUSTERS - 1:
        return expected
    upper = seen.size * math.sqrt(seen.degrees / chi_squared_quantile(1 - ALPHA, seen.degrees))
    upper = max(upper, least_sd)
    return Error(upper, PRIOR_DEGREES) if upper < expected.size else expected


def combined(*errors: Error) -> Error:
    """Return the sum of independent errors, with Welch and Satterthwaite's degrees of freedom."""
    variance = sum(each.size**2 for each in errors)
    doubt = sum(each.size**4 / each.degrees for each in errors)
    return Error(math.sqrt(variance), variance**2 / doubt if doubt else PRIOR_DEGREES)


def _samples(series: Series, group: Group, by_launch: bool) -> list[tuple[float, float]]:
    """Return places and values. Runs of one launch merge, as they hide how launches differ."""
    found = defaultdict(list)
    for at, each in series.known(group).items():
        key = series.launches[at].process if by_launch else at
        found[key].append((at, series.scaled(each.value)))
    return [tuple(np.mean(runs, axis=0)) for runs in found.values()]
