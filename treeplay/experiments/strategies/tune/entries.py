"""What the runs of one combination at one load have shown."""

import math
import statistics
from dataclasses import dataclass, field

from treeplay.metrics.run import Run
from treeplay.store.result import Result


@dataclass(eq=False)
class Entry:
    combination: int
    step: int  # of the loads, from the lowest
    per_gpu: bool
    shorts: list[Run] = field(default_factory=list)
    fulls: list[Run] = field(default_factory=list)
    lost: list[Run] = field(default_factory=list)  # perhaps by chance, and so made again
    _has_just_lost: bool = False

    def add(self, run: Run, is_full: bool) -> None:
        """A crash, or a run that the client spoilt, counts as a miss only if it comes again."""
        has_crashed = run.status in ("failed", "aborted") and not is_out_of_memory(run)
        self._has_just_lost = bool(run.inconclusive or has_crashed) and not self._has_just_lost
        (self.lost if self._has_just_lost else self.fulls if is_full else self.shorts).append(run)

    @property
    def longest(self) -> list[Run]:
        return self.fulls or self.shorts

    @property
    def output(self) -> float:
        return statistics.mean(map(self.output_in, self.longest))

    @property
    def strain(self) -> float:
        return max(map(strain_of, self.longest))

    @property
    def has_passed(self) -> bool:
        return bool(self.fulls) and self.strain <= 1

    @property
    def has_begun(self) -> bool:
        return any(run.has_begun for run in self.longest)

    @property
    def gpus(self) -> int:
        return (self.longest[0].result.per_gpu.gpus or 1) if self.per_gpu else 1

    def output_in(self, run: Run) -> float:
        """In tok/s, for each GPU where all are known."""
        result = run.result
        if not run.valid or run.inconclusive:
            return 0.0
        return (result.per_gpu.output_tok_s if self.per_gpu else result.output_tok_s) or 0.0

    def foretells(self, other: "Entry") -> bool:
        """Whether what became of its short run at full length is the best that the other can hope.

        A short run does not fill a cache, so a small one looks as good as a large one until then.
        """
        if not (self.step == other.step and self.shorts and self.fulls and self.output):
            return False
        own, others = self.shorts[-1].result, other.shorts[-1].result
        is_no_smaller = cache_tokens(own) >= 0.99 * cache_tokens(others)
        never_filled = self.fulls[0].result.server_metrics.counters.evicted_tokens == 0
        return bool(self.output_in(self.shorts[-1])) and (is_no_smaller or never_filled)


def is_out_of_memory(run: Run) -> bool:
    return bool(run.result.launch and run.result.launch.out_of_memory)


def strain_of(run: Run) -> float:
    """The worst figure over its limit: the SLO is met up to 1."""
    if not run.valid or run.inconclusive:
        return math.inf
    strains = [0.0]
    for name, each in run.result.slo.limits.items() if run.result.slo else ():
        if not each.value or each.met is None:
            return math.inf
        over = each.value / each.limit if name.endswith("_ms") else each.limit / each.value
        strains.append(min(over, 1) if each.met else max(over, math.nextafter(1, 2)))
    return max(strains)


def cache_tokens(result: Result) -> float:
    """On all ranks and tiers. It serves only to rank combinations."""
    hosts = result.server_metrics.series.known("host_total_tokens", -math.inf, math.inf)
    return (result.server.kv_pool_tokens or 0) + sum(max(each, default=0) for each in hosts)
