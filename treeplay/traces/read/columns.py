"""What each column of a table means: by its name, by its values, or as `--column` says."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.values import COLUMN_UNITS

_COUNT = r"(tokens?|tokencount|len|length|size)"
_UNIT = r"(?:(?P<s>s|secs?|seconds)|(?P<ms>ms|millis|milliseconds)|(?P<us>us|µs)|(?P<ns>ns))?"
# For each role, patterns of names in lower case and without spaces or signs. The first is the best.
_NAMES = {
    "input": (
        rf"(n|num|total)?(input|prompt|context|request|prefill|in){_COUNT}|isl|tokens(in|prompt)"
        r"|inputsequencelength",
        r"in|input|prompt",
    ),
    "output": (
        rf"(n|num|total)?(output|completion|generated|generation|response|decode|out){_COUNT}"
        r"|osl|tokens(out|completion)|outputsequencelength",
        r"out|output|completion|response",
    ),
    "cached": (r"(cached|cachedinput|cachedprompt|cacheread|cachereadinput|cachehit)tokens",),
    "written": (r"(cachecreation|cachewrite)(input)?tokens",),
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
_COUNTS = ("input", "output", "cached", "written", "limit")
_TEXTS = ("system", "instruction", "prompt", "reply")
_NUMBER = re.compile(r"[-+]?\d[\d\s.,'’]*([eE][-+]?\d+)?")  # noqa: RUF001


class TableColumn(Struct, frozen=True):
    name: str  # as the file has it; `a.b` is a field inside another
    unit: str | None = None

    def of(self, row: Row) -> Any:
        value: Any = row.value
        for key in (self.name,) if self.name in row.value else self.name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value


def squeezed(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_known_column(name: str, options: ReadOptions) -> bool:
    plain = squeezed(name)
    if plain in ("messages", "hashids") or name in (c.name for c in named(options).values()):
        return True
    return any(pattern.fullmatch(plain) for each in _PATTERNS.values() for pattern in each)


def named(options: ReadOptions) -> dict[str, TableColumn]:
    """Those that `--column` names."""
    columns = {}
    for role, text in options.columns.items():
        name, _, unit = text.rpartition(":")
        columns[role] = (
            TableColumn(name, unit) if name and unit in COLUMN_UNITS else TableColumn(text)
        )
    return columns


def find_columns(sample: Sequence[Row], given: Mapping[str, TableColumn]) -> dict[str, TableColumn]:
    """By their roles. Raises Malformed where two columns could have one role."""
    names = list(dict.fromkeys(name for row in sample for name in row.value))
    columns = {role: _as_in_file(role, c, names, sample) for role, c in given.items()}
    for role, patterns in _PATTERNS.items():
        taken = {column.name for column in columns.values()}
        for pattern in () if role in columns else patterns:
            matches = {name: pattern.fullmatch(squeezed(name)) for name in names}
            found = [
                TableColumn(name, _unit(match))
                for name, match in matches.items()
                if match
                and name not in taken
                and _suits(role, name, sample, pattern is patterns[0])
            ]
            if len({tuple(map(column.of, sample)) for column in found}) > 1:
                first, second = (column.name for column in found[:2])
                problem = f"both {first!r} and {second!r} could be the {role}"
                remedy = f"name one, as in --column {role}={_quoted(first)}"
                raise Malformed(sample[0].origin, f"{problem}; {remedy}")
            if found:
                columns[role] = found[0]
                break
    return columns


def flag_for(role: str, column: TableColumn, unit: str) -> str:
    return f"--column {role}={_quoted(f'{column.name}:{unit}')}"


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w.:-]+", name) else repr(name)


def _unit(match: re.Match[str]) -> str | None:
    return next((unit for unit, found in match.groupdict().items() if found), None)


def _as_in_file(
    role: str, column: TableColumn, names: list[str], sample: Sequence[Row]
) -> TableColumn:
    if any(column.of(row) is not None for row in sample):
        return column
    for name in names:
        if squeezed(name) == squeezed(column.name):
            return TableColumn(name, column.unit)
    problem = f"--column {role} names {column.name!r}, which is not there"
    raise Malformed(sample[0].origin, f"{problem}; take one of {listed(names)}")


def listed(names: Sequence[str]) -> str:
    short = reprlib.Repr()
    short.maxlist = 12
    return short.repr(list(names))


def _suits(role: str, name: str, sample: Sequence[Row], is_plain_name: bool) -> bool:
    """A name such as `input` stands above counts in one file, and above text in another."""
    values = [value for row in sample if (value := row.value.get(name)) not in (None, "")]
    if not values or any(isinstance(value, list | dict) for value in values):
        return False
    is_of_table = sample[0].is_of_table
    numbers = sum(
        not isinstance(value, str) or (is_of_table and bool(_NUMBER.fullmatch(value)))
        for value in values
    )
    if role in _COUNTS and not is_plain_name:
        return numbers > len(values) / 2 and not _has_prompts(sample)
    return role not in _TEXTS or numbers < len(values) or role == "reply"


def _has_prompts(sample: Sequence[Row]) -> bool:
    """Beside a prompt, a number under `output` may be the answer to a sum."""
    return any(
        _suits("prompt", name, sample, True)
        for name in sample[0].value
        if any(pattern.fullmatch(squeezed(name)) for pattern in _PATTERNS["prompt"])
    )
