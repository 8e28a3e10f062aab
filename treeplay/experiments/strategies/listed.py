"""The plain sweep: each load that is listed, in its order."""

from collections import Counter
from typing import Self

from msgspec import Struct

from treeplay.experiments.options import Load, Options
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Sweep


class Listed(Struct, tag_field="kind", tag="sweep"):
    points: list[str]  # the name of each one's folder

    @classmethod
    def wanted_by(cls, options: Options) -> Self:
        """A load that is listed again is run again."""
        names, repeats = [], Counter[str]()
        for load in options.loads:
            repeats[name := load.name] += 1
            names.append(f"{name}_{repeats[name]}" if repeats[name] > 1 else name)
        return cls(names)

    def next_point(self, loads: list[Load], done: list[Run]) -> tuple[str, Load] | None:
        place = len(done)
        return (self.points[place], loads[place]) if place < len(loads) else None

    def conclude(self, sweep: Sweep) -> None:
        present = set(map(sweep.name_of, sweep.runs))
        if missing := [name for name in self.points if name not in present]:
            sweep.warnings.append(f"not run: {', '.join(missing)}; --resume runs them")
            sweep.valid = False
