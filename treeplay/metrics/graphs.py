"""The share of decode steps that replayed a CUDA graph, from the series saved at the marks."""

from collections import Counter

from treeplay.servers.counters import COUNTERS
from treeplay.servers.dialects.dialect import Rule
from treeplay.store.sample import Reading


class GraphMeter:
    def __init__(self) -> None:
        self._at_marks: dict[str, Counter[str]] = {}

    def add(self, mark: str | None, readings: dict[str, Reading]) -> None:
        if mark is None:
            return
        steps = self._at_marks[mark] = Counter()
        for reading in readings.values():
            counters = COUNTERS[reading.kind]
            if graphed := counters.graph_steps:
                every = next(rule for rule in counters.rules if rule.field == graphed.field)
                steps.update(graphed=_total(reading, graphed), every=_total(reading, every))

    def share(self) -> float | None:
        if self._at_marks.keys() != {"start", "end"}:
            return None
        steps = self._at_marks["end"] - self._at_marks["start"]
        return steps["graphed"] / steps["every"] if steps["every"] else None


def _total(reading: Reading, rule: Rule) -> int:
    return sum(
        int(value)
        for name, labels, value in reading.raw
        if name == rule.series and labels.get(rule.label, "").startswith(rule.values)
    )
