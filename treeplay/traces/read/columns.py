"""What each column of a table means: by its name, by its values, or as `--column` says."""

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
# For each role, patterns of names in lower case and without spaces or signs. The first is the best.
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
_COUNTS = ("input", "output", "cached", "written", "limit")
_TEXTS = ("system", "instruction", "prompt", "reply")
_NUMBER = re.compile(r"[-+]?\d[\d\s.,'’]*([eE][-+]?\d+)?")  # noqa: RUF001


class TableColumn(Struct, frozen=True):
    name: str  # as the file has it; `a.b` is a field inside another
    unit: str | None = None
    day: str | None = None  # the column of dates, beside one that has only the time of day

    def of(self, row: Row) -> Any:
        if self.day and row.value.get(self.day) and row.value.get(self.name):
            return f"{row.value[self.day]} {row.value[self.name]}"
        value: Any = row.value
        name = self.name
        while isinstance(value, dict) and name not in value and "." in name:
            outer, _, name = name.partition(".")
            value = value.get(outer)
        return value.get(name) if isinstance(value, dict) else None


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
                TableColumn(name, _unit(match, name))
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
    day = next((name for name in names if squeezed(name) in ("date", "day")), None)
    for role in columns.keys() & ("time", "end"):
        if _TIME_OF_DAY.match(str(columns[role].of(sample[0]))):
            columns[role] = replace(columns[role], day=day)
    return columns


def flag_for(role: str, column: TableColumn, unit: str) -> str:
    return f"--column {role}={_quoted(f'{column.name}:{unit}')}"


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w.:-]+", name) else repr(name)


def _unit(match: re.Match[str], name: str) -> str | None:
    in_seconds = "s" if re.search(r"[\W_]s\W?$", name) else None  # `t_s` is not `ts`
    return next((unit for unit, found in match.groupdict().items() if found), in_seconds)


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
    return short.repr(["some text" if len(name.split()) > 4 else name for name in names])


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
