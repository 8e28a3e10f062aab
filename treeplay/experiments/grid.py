"""Turn what a command was given into its options, which are those of a grid if it has rows.

A value on the command line wins over a row's, which wins over one at the top of the config file.
Every row is checked here, so a mistake in the last one shows before the first server starts.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from treeplay.errors import InputError
from treeplay.experiments.config import ROWS, Row, errors_from, merge, read_config
from treeplay.experiments.options import (
    COMPARISON_OPTIONS,
    GRID_OPTIONS,
    Options,
    placeholder_warnings,
)
from treeplay.option import ParsedOptions, build, flag_of
from treeplay.settings import ROW_LABEL, ExperimentOptions


class Grid(Options):
    """A grid has the options of each row. What it inherits is true of the whole command."""

    def __init__(self, rows: Sequence[Row], shared: ParsedOptions, is_a_part: bool) -> None:
        """Each row holds all its options. `shared` holds those that were given for every row."""
        self.is_a_part = is_a_part  # true if the command picks rows or loads of its own
        several = {name: values for name, values in shared.get("vary", ()) if len(values) > 1}
        # These are the name and the two values of --vary that the grid compares, if it does.
        self.sides = several if list(map(len, several.values())) == [2] else {}
        self.has_too_many_sides = bool(several) and not self.sides
        self._rows = [self._row_options(row, len(rows)) for row in rows]
        super().__init__(rows[0].parsed, always_calibrates=bool(self.sides))
        self.is_sweep = True
        self.experiment_options = build(ExperimentOptions, shared)

    @property
    def rows(self) -> Sequence[Options]:
        return self._rows

    def _row_options(self, row: Row, row_count: int) -> Options:
        with errors_from(row.origin):
            # Each side gets one launch, so only a calibration can show a small change.
            options = Options(row.parsed, always_calibrates=bool(self.sides), origin=row.origin)
            settings = options.first_settings
            for name, values in self.sides.items():
                if tuple(options.varied.get(name, ())) != tuple(values):
                    raise InputError(f"all rows share the two values of {name}; remove it here")
            if row_count > 1 and _is_pipe(settings.trace):
                raise InputError("only one row can read a pipe; save the trace to a file")
            if row_count > 1 and settings.cache_salt == "" and not options.starts_cold:
                raise InputError("with an empty --cache-salt, each row needs --flush-cache")
        return options


def read_options(
    given: ParsedOptions, only_calibrates: bool = False, experiment: str = ""
) -> Options:
    """Return the options of a command. `experiment` is "ab", "bisect", "tune" or empty."""
    from_file = read_config(given["config"]) if "config" in given else {}
    shared = merge(from_file, given)
    rows = [
        Row(row.name, row.origin, _labelled(row, merge(merge(from_file, row.parsed), given)))
        for row in _chosen_rows(shared.get(ROWS, []), shared.get("row", []))
    ]
    # These commands choose their own runs, for one configuration.
    takes_one_row = only_calibrates or experiment or shared.get("search") or shared.get("ramp")
    if rows and not takes_one_row:
        grid = Grid(rows, shared, is_a_part=bool(given.keys() & {"row", "conc", "rate"}))
        if not grid.sides and (unused := given.keys() & COMPARISON_OPTIONS.keys()):
            flag = flag_of(min(unused))
            raise InputError(f"{flag} needs two sides to compare, as in --vary image=a,b")
        return grid
    if len(rows) > 1:
        names = ", ".join(row.name for row in rows)
        raise InputError(f"this command takes one row of a grid; give --row and one of {names}")
    with errors_from(rows[0].origin if rows else ""):
        options = Options(rows[0].parsed if rows else shared, only_calibrates, experiment)
    for name in () if experiment else GRID_OPTIONS.keys() & given.keys():
        if name != "markdown":
            needed = f"a grid of [[{ROWS}]] rows in --config, or a command such as ab"
            raise InputError(f"{flag_of(name)} needs {needed}")
        if not options.is_sweep:
            raise InputError("--markdown needs a sweep or a grid; give several values of --conc")
    return options


def warnings_about(options: Options) -> Iterator[str]:
    """Yield a warning for each thing in the options that may not do what the user meant."""
    for row in options.rows:
        for warning in placeholder_warnings(row.first_settings, row.varied):
            yield f"{row.origin}: {warning}" if row.origin else warning
        # A script that reads a variable which this row does not set would run with its default.
        serve = row.first_settings.serve
        alike = [other for other in options.rows if serve and other.first_settings.serve == serve]
        if unset := sorted({name for other in alike for name in other.varied} - row.varied.keys()):
            yield f"{row.origin}: vary has no {', '.join(unset)}, which another row sets"
    if isinstance(options, Grid) and options.has_too_many_sides:
        yield "nothing will be compared; for that, give all rows one --vary with two values"


def _chosen_rows(rows: list[Row], names: Sequence[str]) -> list[Row]:
    known = [row.name for row in rows]
    for name in names:
        if name not in known:
            remedy = f"the rows are {', '.join(known)}" if known else f"--config has no [[{ROWS}]]"
            raise InputError(f"--row {name}: there is no such row; {remedy}")
    return [row for row in rows if row.name in names or not names]


def _labelled(row: Row, parsed: ParsedOptions) -> ParsedOptions:
    """Add the row's name to its labels."""
    labels = parsed.get("label", [])
    if any(name == ROW_LABEL for name, _ in (*labels, *parsed.get("vary", ()))):
        problem = f"the label {ROW_LABEL} holds the row's name; give yours another name"
        raise InputError(f"{row.origin}: {problem}")
    return parsed | {"label": [(ROW_LABEL, row.name), *labels]}


def _is_pipe(trace: str | None) -> bool:
    return trace == "-" or Path(os.path.expanduser(trace or "")).is_fifo()  # noqa: PTH111
