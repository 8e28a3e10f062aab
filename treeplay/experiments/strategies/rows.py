"""A grid runs each of its rows at each of that row's loads.

If it compares two values of --vary, each point is run on the first and then on the second, so that
a drift of the machine affects both alike. Each value has a subfolder, which `compare` takes as it
takes any folder of runs.
"""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from treeplay.experiments.grid import Grid
from treeplay.experiments.options import (
    COMPARISON_OPTIONS,
    Combination,
    Load,
    Options,
    combinations_of,
)
from treeplay.experiments.strategies.listed import Listed
from treeplay.experiments.strategies.next_run import (
    NextRun,
    folder_name,
    numbered_if_repeated,
    safe_text,
)
from treeplay.experiments.strategies.timing import TimeBudget
from treeplay.metrics.run import Run
from treeplay.settings import ROW_LABEL


class GridPoint(NamedTuple):
    row: Options
    values: Combination  # the row's values of --vary, without the one that is compared
    load: Load

    @property
    def folder(self) -> str:
        varied = {name: value for name, value in self.values.items() if name in _swept(self.row)}
        name = safe_text(self.row.row).lstrip(".")
        if name != self.row.row:  # Two rows must not share a folder, whichever of them is run.
            name += f"-{zlib.crc32(self.row.row.encode()):08x}"
        return f"{name}_{folder_name(varied, self.load.name)}"


class Pair(Struct):
    """A pair is one point of a grid that compares two sides."""

    folder: str  # its name in each side's subfolder
    labels: dict[str, str]  # its value of each label in `Sides.match` that it has
    conc: int | None
    rate: float | None


class Sides(Struct):
    """This holds all that a grid's comparison needs, so that `report` can make it again."""

    names: tuple[str, str]  # the baseline and the new side, as "image=old"
    folders: tuple[str, str]
    match: list[str]  # the labels that identify a configuration
    pairs: list[Pair]
    verdict_options: dict[str, Any]


class Rows(Listed, tag="grid"):
    sides: Sides | None = None

    @classmethod
    def from_options(cls, options: Options) -> Self | None:
        if not isinstance(options, Grid):
            return None
        points = list(_points(options))
        folders = numbered_if_repeated(point.folder for point in points)
        if not options.sides:
            return cls(folders)
        sides = _sides(options, points, folders)
        return cls([f"{side}/{folder}" for folder in folders for side in sides.folders], sides)

    def including(self, earlier: object) -> Self:
        """Add the points of an earlier plan, so that a part of the grid is not taken for all."""
        if not isinstance(earlier, Rows) or _names(self.sides) != _names(earlier.sides):
            return self
        sides = self.sides
        if sides and earlier.sides:
            pairs = {pair.folder: pair for pair in (*earlier.sides.pairs, *sides.pairs)}
            match = dict.fromkeys([*earlier.sides.match, *sides.match])
            sides = replace(sides, pairs=list(pairs.values()), match=list(match))
        # `next_run` takes the first points, which are those of this command.
        return replace(self, points=list(dict.fromkeys(self.points + earlier.points)), sides=sides)

    def next_run(self, options: Options, done: list[Run], budget: TimeBudget) -> NextRun | None:
        assert isinstance(options, Grid)
        index = len(done)
        launches = list(launches_of(options))
        if index >= len(launches):
            return None
        durations_s = [row.settings(load, True).duration for row, _, load in launches[index:]]
        row, values, load = launches[index]
        is_baseline = bool(self.sides) and index % 2 == 0
        return NextRun(
            self.points[index],
            load,
            values,
            durations_s[0],
            later_runs_s=sum(map(budget.run_s, durations_s[1:])),
            row=row.row,
            run_count=len(launches),
            runs_needed=2 if is_baseline else 1,
            other_side=self.points[index + (1 if is_baseline else -1)] if self.sides else "",
        )


def _names(sides: Sides | None) -> tuple[str, str] | None:
    return sides.names if sides else None


def launches_of(grid: Grid) -> Iterator[GridPoint]:
    """Yield each run in order, with all its values of --vary."""
    for row, values, load in _points(grid):
        for side in combinations_of({name: row.varied[name] for name in grid.sides}):
            yield GridPoint(row, {name: (values | side)[name] for name in row.varied}, load)


def _points(grid: Grid) -> Iterator[GridPoint]:
    for row in grid.rows:
        own = {name: values for name, values in row.varied.items() if name not in grid.sides}
        for values, load in itertools.product(combinations_of(own), row.loads):
            yield GridPoint(row, values, load)


def _swept(row: Options) -> list[str]:
    return [name for name, values in row.varied.items() if len(values) > 1]


def _sides(grid: Grid, points: list[GridPoint], folders: list[str]) -> Sides:
    [(name, values)] = grid.sides.items()
    base_name, new_name = (f"{name}={value or 'none'}" for value in values)
    base, new = numbered_if_repeated(folder_name({name: value}, "") for value in values)
    swept = [key for row in grid.rows for key in _swept(row) if key != name]
    match = list(dict.fromkeys([ROW_LABEL, *swept]))
    pairs = []
    for (row, own_values, load), folder in zip(points, folders, strict=True):
        labels = row.first_settings.label | own_values
        pairs.append(Pair(folder, {key: labels[key] for key in match if key in labels}, *load))
    verdict_options = {key: getattr(grid.verdict, key) for key in COMPARISON_OPTIONS}
    return Sides((base_name, new_name), (base, new), match, pairs, verdict_options)
