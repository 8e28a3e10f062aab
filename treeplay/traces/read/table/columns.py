"""This module gives each column of a table its role, such as input tokens or start time.

`--column` decides first. Other roles are found by the column's name, and checked against its
values. If two different columns fit one role, the table is rejected.
"""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.values import COLUMN_UNITS

_COUNT = r"(tokens?|tokencount|len|length)"
_UNIT = r"(?:(?P<s>s|secs?|seconds)|(?P<ms>ms|millis|milliseconds)|(?P<us>us|µs)|(?P<ns>ns))?"
# Each role has patterns for normalized column names, in order of preference.
_NAMES = {
    "input": (
        rf"(n|num|total)?(input|prompt|context|prefill|in){_COUNT}|isl|requesttokens|tokens(in|prompt)"
        r"|inputsequencelength",
        r"in|input|prompt",
    ),
    "output": (
        rf"(n|num|total)?(output|completion|generated|generation|decode|out){_COUNT}|responsetokens"
        r"|osl|tokens(out|completion)|outputsequencelength",
        r"out|output|completion|response",
    ),
    "cached": (
        r"(cached|cachedinput|cachedprompt|cacheread|cachereadinput|cachehit)tokens|cacheread|cached",
    ),
    "written": (r"(cachecreation|cachewrite)((input)?tokens)?",),
    "time": (
        rf"(start|started|arrival|arrived|sent|send|received|request)(at|time|timestamp|ts)?{_UNIT}",
        rf"(timestamp|time|ts|t|datetime|created|createdat|offset|elapsedtime)(utc|unix)?{_UNIT}",
        r"date",
    ),
    "end": (rf"(end|ended|finish|finished|completed)(at|time|timestamp|ts){_UNIT}",),
    "duration": (rf"(e2e|request|total)?(latency|duration)(?:time)?{_UNIT}|apitime",),
    "delay": (rf"(delay|thinktime|pause){_UNIT}",),
    "session": (r"(session|conversation|conv|thread|chat)(id)?", r"(trace|trajectory)id"),
    "agent": (r"agentid",),
    "parent": (r"parent(agent|session)id",),
    "status": (r"(http|response)?status(code)?",),
    "model": (r"model(name)?",),
    "system": (r"system(prompt)?",),
    "instruction": (r"instruction",),
    "prompt": (
        r"prompts?|(text|user)input|(input|prompt)text",
        r"input|question|query|problem",
        "text",
    ),
    "reply": (r"(ref)?output|completion|response|reply|(output|response)text", r"answer|solution"),
    "limit": (r"max(completion|new|output)?tokens",),
}
_PATTERNS = {role: list(map(re.compile, patterns)) for role, patterns in _NAMES.items()}
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d:")
_COUNT_ROLES = ("input", "output", "cached", "written", "limit")
_TEXT_ROLES = ("system", "instruction", "prompt", "reply")
_NUMBER = re.compile(r"[-+]?\d[\d\s.,'’]*([eE][-+]?\d+)?")  # noqa: RUF001


class TableColumn(Struct, frozen=True):
    name: str  # the name in the file; `a.b` means field `b` inside field `a`
    unit: str | None = None
    day: str | None = None  # the column with the date, if this one has only the time of day

    def value_in(self, row: Row) -> Any:
        """Return the column's value in a row."""
        if self.day and row.value.get(self.day) and row.value.get(self.name):
            return f"{row.value[self.day]} {row.value[self.name]}"
        value: Any = row.value
        name = self.name
        while isinstance(value, dict) and name not in value and "." in name:
            outer, _, name = name.partition(".")
            value = value.get(outer)
        return value.get(name) if isinstance(value, dict) else None


def normalize_name(name: str) -> str:
    """Return the name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def is_known_column(name: str, options: ReadOptions) -> bool:
    normalized = normalize_name(name)
    if normalized in ("messages", "hashids"):
        return True
    if any(column.name == name for column in columns_from_flags(options).values()):
        return True
    return any(
        pattern.fullmatch(normalized) for patterns in _PATTERNS.values() for pattern in patterns
    )


def columns_from_flags(options: ReadOptions) -> dict[str, TableColumn]:
    """Return the columns that `--column` names, by role."""
    columns = {}
    for role, text in options.columns.items():
        name, _, unit = text.rpartition(":")
        columns[role] = (
            TableColumn(name, unit) if name and unit in COLUMN_UNITS else TableColumn(text)
        )
    return columns


def find_columns(sample: Sequence[Row], given: Mapping[str, TableColumn]) -> dict[str, TableColumn]:
    """Return the table's columns by role. Raise Malformed if two columns fit one role."""
    names = list(dict.fromkeys(name for row in sample for name in row.value))
    columns = {role: _as_in_file(role, column, names, sample) for role, column in given.items()}
    for role in _PATTERNS:
        if role in columns:
            continue
        taken = {column.name for column in columns.values()}
        if column := _find_column(role, [name for name in names if name not in taken], sample):
            columns[role] = column
    day = next((name for name in names if normalize_name(name) in ("date", "day")), None)
    for role in columns.keys() & ("time", "end"):
        if _TIME_OF_DAY.match(str(columns[role].value_in(sample[0]))):
            columns[role] = replace(columns[role], day=day)
    return columns


def _find_column(role: str, names: list[str], sample: Sequence[Row]) -> TableColumn | None:
    patterns = _PATTERNS[role]
    for pattern in patterns:
        candidates = []
        for name in names:
            match = pattern.fullmatch(normalize_name(name))
            if match and _values_fit(role, name, sample, pattern is patterns[0]):
                candidates.append(TableColumn(name, _unit(match, name)))
        # Several columns may fit as long as they hold the same values.
        if len({tuple(map(column.value_in, sample)) for column in candidates}) > 1:
            first, second = (column.name for column in candidates[:2])
            problem = f"both {first!r} and {second!r} could be the {role}"
            remedy = f"name one, as in --column {role}={_quoted(first)}"
            raise Malformed(sample[0].origin, problem, remedy)
        if candidates:
            return candidates[0]
    return None


def flag_for(role: str, column: TableColumn, unit: str) -> str:
    """Return the `--column` flag that gives a column this role and unit."""
    return f"--column {role}={_quoted(f'{column.name}:{unit}')}"


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w.:-]+", name) else repr(name)


def _unit(match: re.Match[str], name: str) -> str | None:
    # Normalizing drops the underscore, but `t_s` means seconds and `ts` does not.
    in_seconds = "s" if re.search(r"[\W_]s\W?$", name) else None
    return next((unit for unit, found in match.groupdict().items() if found), in_seconds)


def _as_in_file(
    role: str, column: TableColumn, names: list[str], sample: Sequence[Row]
) -> TableColumn:
    """Return a `--column` column under the name that the file uses for it."""
    if any(column.value_in(row) is not None for row in sample):
        return column
    for name in names:
        if normalize_name(name) == normalize_name(column.name):
            return TableColumn(name, column.unit)
    problem = f"--column {role} names {column.name!r}, which the table does not have"
    raise Malformed(sample[0].origin, problem, f"choose one of {format_names(names)}")


def format_names(names: Sequence[str]) -> str:
    """Format column names for a message. A long name may be private text, so it is not quoted."""
    formatter = reprlib.Repr()
    formatter.maxlist = 12
    return formatter.repr(["some text" if len(name.split()) > 4 else name for name in names])


def _values_fit(role: str, name: str, sample: Sequence[Row], is_preferred_name: bool) -> bool:
    """Return whether a column's values fit the role.

    The name is not enough, because `input` holds counts in one file and text in another.
    """
    values = [value for row in sample if (value := row.value.get(name)) not in (None, "")]
    if not values or any(isinstance(value, list | dict) for value in values):
        return False
    is_from_table = sample[0].is_from_table
    numbers = sum(
        not isinstance(value, str) or (is_from_table and bool(_NUMBER.fullmatch(value)))
        for value in values
    )
    if role in _COUNT_ROLES and not is_preferred_name:
        return numbers > len(values) / 2 and not _has_prompts(sample)
    if role in _TEXT_ROLES and role != "reply":
        return numbers < len(values)
    return True


def _has_prompts(sample: Sequence[Row]) -> bool:
    """Return whether the table has a column of prompts.

    If it does, a number under `output` may be the model's answer and not a token count.
    """
    return any(
        _values_fit("prompt", name, sample, True)
        for name in sample[0].value
        if any(pattern.fullmatch(normalize_name(name)) for pattern in _PATTERNS["prompt"])
    )
