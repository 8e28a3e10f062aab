"""A plain sweep runs each combination at each listed load, in the order given."""

from typing import Self

from msgspec import Struct

from treeplay.experiments.options import Options
from treeplay.experiments.strategies.next_run import NextRun, folder_name, numbered_if_repeated
from treeplay.experiments.strategies.timing import TimeBudget
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Sweep
from treeplay.store.codes import Code, Notice


class Listed(Struct, tag_field="kind", tag="sweep"):
    points: list[str]  # the name of each point's folder

    @classmethod
    def from_options(cls, options: Options) -> Self | None:
        """Name the points' folders. A point that is listed twice is run twice."""
        names = (folder_name(combination, load.name) for combination, load in options.points)
        return cls(numbered_if_repeated(names))

    def next_run(self, options: Options, done: list[Run], budget: TimeBudget) -> NextRun | None:
        index = len(done)
        if index >= len(self.points):
            return None
        combination, load = options.points[index]
        later_runs_s = (len(self.points) - index - 1) * budget.run_s()
        return NextRun(self.points[index], load, combination, later_runs_s=later_runs_s)

    def conclude(self, sweep: Sweep) -> None:
        present = set(map(sweep.name_of, sweep.runs))
        if missing := [name for name in self.points if name not in present]:
            sweep.warn(
                Notice(Code.POINTS_NOT_RUN, f"not run: {', '.join(missing)}; --resume runs them")
            )
            sweep.valid = False
