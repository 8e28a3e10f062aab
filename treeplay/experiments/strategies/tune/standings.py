"""Which entry leads, which may yet beat it, and which are out."""

import math
from collections.abc import Sequence

from treeplay.experiments.options import Load
from treeplay.experiments.serving import Combination
from treeplay.experiments.strategies.tune.entries import Entry, cache_tokens, strain_of
from treeplay.metrics.run import Run

TIE = 1.01  # finer than this, the noise between starts decides

_UNTRIED_GAIN = 1.1  # over a short run, while no full one says what to expect
_AS_GOOD = 1.1
_NEAR_THE_TOP = 0.97
_LONGEST_SHOT = 2.0  # times a limit


class Standings:
    def __init__(
        self,
        combinations: Sequence[Combination],
        loads: Sequence[Load],
        duration: float | None,
        done: Sequence[Run],
    ) -> None:
        self.combinations, self.loads = combinations, loads
        self.per_gpu = all(run.result.per_gpu.gpus for run in done if run.has_begun)
        found: dict[tuple[int, int], Entry] = {}
        for run in done:
            settings = run.result.settings
            if (
                settings.vary in combinations
                and (load := Load(settings.conc, settings.rate)) in loads
            ):
                key = combinations.index(settings.vary), loads.index(load)
                entry = found.setdefault(key, Entry(*key, self.per_gpu))
                entry.add(run, is_full=settings.duration == duration)
        self.only_lost = {key[0]: each.lost[-1] for key, each in found.items() if not each.longest}
        self.entries = [entry for entry in found.values() if entry.longest]
        self.passed = sorted((e for e in self.entries if e.has_passed), key=lambda e: -e.output)
        self.missed = {entry for entry in self.entries if self._misses(entry)}
        self.leader = next(iter(self.passed), None)
        confirmed = next((entry for entry in self.passed if entry.fulls[1:]), None)
        if self.leader and confirmed and confirmed.output * TIE >= self.leader.output:
            self.leader = confirmed
        self.contenders = list(filter(self._contends, self.entries))

    def of(self, combination: int) -> list[Entry]:
        own = (entry for entry in self.entries if entry.combination == combination)
        return sorted(own, key=lambda entry: entry.step)

    @property
    def front(self) -> Entry | None:
        """The best that has met the SLO in every run that it had, short or not."""
        met = [entry for entry in self.contenders if entry.strain <= 1] + self.passed[:1]
        return max(met, key=lambda entry: entry.output, default=None)

    def likeliest(self, contenders: Sequence[Entry]) -> Entry | None:
        """Among those near the top, the largest cache: it lasts best, and it foretells the rest."""
        likely = [entry for entry in contenders if self.likely_strain(entry) <= 1] or contenders
        top = max((entry.output for entry in likely), default=0)
        near = [entry for entry in likely if entry.output >= _NEAR_THE_TOP * top]
        is_first = not any(
            each.fulls and each.step == entry.step for entry in near for each in self.entries
        )

        def promise(entry: Entry) -> tuple[float, float]:
            size = round(math.log(cache_tokens(entry.shorts[-1].result) or 1), 2)
            return size if is_first else 0, self.hope(entry)

        return max(near, key=promise, default=None)

    def long_shot(self) -> Entry | None:
        """The nearest miss at a load that has had no run in full: short runs may be too harsh."""
        leader, lengthened = self.leader, {entry.step for entry in self.entries if entry.fulls}
        step = leader.step + 1 if leader else min((e.step for e in self.missed), default=0)
        shots = [
            entry
            for entry in self.entries
            if entry in self.missed and entry.shorts and entry.step == step not in lengthened
            if entry.strain < (_LONGEST_SHOT if leader else math.inf)
            if not leader or self.hope(entry) > TIE * leader.output
        ]
        return min(shots, key=lambda entry: entry.strain, default=None)

    def hope(self, entry: Entry) -> float:
        """The most that it is likely to give at full length."""
        rivals = [each for each in self.entries if each.foretells(entry)]
        if rivals:
            return entry.output * max(map(_gain, rivals))
        both = [e for e in self.entries if e.fulls and e.shorts and e.output_in(e.shorts[-1])]
        return entry.output * max([1, *map(_gain, both)]) * _UNTRIED_GAIN

    def likely_strain(self, entry: Entry) -> float:
        return entry.strain * min((ratio for ratio, _ in self.omens(entry)), default=1.0)

    def omens(self, entry: Entry) -> list[tuple[float, Entry]]:
        """How the strain of others moved from a short run to a full one, where that applies."""
        found = []
        for rival in self.entries:
            if not (rival.step == entry.step and rival.shorts and rival.fulls):
                continue
            short = strain_of(rival.shorts[-1])
            ratio = min(map(strain_of, rival.fulls)) / short if 0 < short < math.inf else 1.0
            if ratio < 1 or (rival.foretells(entry) and short <= _AS_GOOD * entry.strain):
                found.append((ratio, rival))
        return found

    def is_moot(self, entry: Entry) -> bool:
        """Its combination has missed in full at a lower load."""
        lower = (each for each in self.of(entry.combination) if each.step < entry.step)
        return any(each.fulls and not each.has_passed for each in lower)

    def _misses(self, entry: Entry) -> bool:
        """A short run has few requests, so it must miss by more than chance would."""
        if entry.fulls or not entry.shorts or entry.strain == math.inf:
            return not entry.has_passed
        requests = max(entry.shorts[-1].result.requests.total, 1)
        return self.likely_strain(entry) > 1 + max(2 / math.sqrt(requests), 0.05)

    def _contends(self, entry: Entry) -> bool:
        if entry.fulls or entry in self.missed or self.is_moot(entry):
            return False
        return not self.leader or self.hope(entry) > TIE * self.leader.output


def _gain(entry: Entry) -> float:
    return max(map(entry.output_in, entry.fulls)) / entry.output_in(entry.shorts[-1])
