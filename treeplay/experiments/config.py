"""Read the file of --config with its [[point]] rows, and merge options from several sources."""

import contextlib
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treeplay.errors import InputError
from treeplay.experiments.options import (
    DEPENDENCIES,
    EXCLUSIVE_PAIRS,
    EXPERIMENT_OPTIONS,
    GRID_OPTIONS,
    OPTIONS,
)
from treeplay.option import Option, ParsedOptions, options_of, read_values
from treeplay.settings import Credentials, Settings

ROWS = "point"  # the key of a grid's rows, in a config file and in the Python API
# One config file may serve every command, so it may hold the options of any of them.
_CONFIG_OPTIONS = OPTIONS | GRID_OPTIONS
for _options in EXPERIMENT_OPTIONS.values():
    _CONFIG_OPTIONS |= _options
_VARY_HINT = " (a value for the launch command goes in vary = { NAME = VALUE })"
_ROW_HEADER = re.compile(rf"\s*\[\[\s*{ROWS}\s*\]\]")


@dataclass(frozen=True)
class Row:
    """A row of a grid has a name, and options of its own."""

    name: str
    origin: str  # where it was given, for messages
    parsed: ParsedOptions


@contextlib.contextmanager
def errors_from(origin: str) -> Iterator[None]:
    """Begin the message of any InputError with its origin, if there is one."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") if origin else error from None


def read_config(path: str) -> ParsedOptions:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"--config {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f'{path}: {error}; write TOML, such as duration = "10m"') from None
    if misplaced := table.keys() & {"config", "help", "version"}:
        raise InputError(f"{path}: {min(misplaced)}: this flag belongs on the command line")
    lines = [n for n, line in enumerate(text.split("\n"), start=1) if _ROW_HEADER.match(line)]
    return read_table(_CONFIG_OPTIONS, table, path, lines)


def read_table(
    options: Mapping[str, Option],
    table: Mapping[str, Any],
    path: str = "",
    row_lines: list[int] | None = None,
) -> ParsedOptions:
    """Parse a config file's table or a call's keywords. Any rows are kept under `ROWS`."""
    flags = {key: value for key, value in table.items() if key != ROWS}
    rows = table.get(ROWS)
    with errors_from(path):
        for key, value in flags.items():
            if _is_list_of_tables(value) and key.replace("-", "_") not in options:
                raise InputError(f"{key}: no such flag; begin each row of a grid with [[{ROWS}]]")
        parsed = read_values(options, flags)
        if rows is None:
            return parsed
        if not _is_list_of_tables(rows):
            raise InputError(f"{ROWS} is a list of rows; begin each with [[{ROWS}]]")
    places = [path] * len(rows)
    if row_lines and len(row_lines) == len(rows):
        places = [f"{path}:{line}" for line in row_lines]
    read: list[Row] = []
    for row, place in zip(rows, places, strict=True):
        read.append(_read_row(row, f"{place}: " if place else "", read))
    return parsed | {ROWS: read}


def _is_list_of_tables(value: object) -> bool:
    is_list = isinstance(value, list | tuple)
    return is_list and bool(value) and all(isinstance(item, Mapping) for item in value)  # type: ignore[attr-defined]


def _read_row(table: Mapping[str, Any], place: str, earlier: list[Row]) -> Row:
    given_name = table.get("name")
    name = str(given_name).strip() if isinstance(given_name, str | int) else ""
    if not (name and name.isprintable()):
        problem = 'needs a name on one line, such as name = "tp8"'
        raise InputError(f"{place}row {len(earlier) + 1} {problem}")
    row = Row(name, f'{place}row "{name}"', {})
    with errors_from(row.origin):
        if any(other.name.lower() == name.lower() for other in earlier):
            raise InputError("an earlier row has this name; rename one of them")
        flags = {key: value for key, value in table.items() if key != "name"}
        parsed = read_values(_CONFIG_OPTIONS, flags, _VARY_HINT)
        if of_command := parsed.keys() - options_of(Settings, Credentials).keys():
            remedy = f"write it above the first [[{ROWS}]]"
            raise InputError(f"{min(of_command)} applies to all rows; {remedy}")
    return replace(row, parsed=parsed)


def merge(lower: ParsedOptions, upper: ParsedOptions) -> ParsedOptions:
    """Merge two sources of options. The upper one wins, but tables are merged key by key."""
    # An option also displaces those of the lower source that it excludes, and those that need them.
    displaced = {second for first, second in EXCLUSIVE_PAIRS if first in upper}
    displaced |= {first for first, second in EXCLUSIVE_PAIRS if second in upper}
    displaced |= {name for name, needed in DEPENDENCIES if needed in displaced}
    merged = {name: value for name, value in lower.items() if name not in displaced} | upper
    for name in lower.keys() & upper.keys():
        if name in OPTIONS and OPTIONS[name].pair_sign:
            merged[name] = list(dict(lower[name] + upper[name]).items())
        elif isinstance(upper[name], dict):
            merged[name] = lower[name] | upper[name]
    return merged
