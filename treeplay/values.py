"""Parse the values of options from their text.

Each parser raises ArgumentTypeError with a remedy, and its caller adds the name of the flag.
Durations are parsed by hand because pytimeparse2 silently reads 1h30 as 3,630 s.
"""

import functools
import math
import re
import shlex
from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Parsed = TypeVar("Parsed")

_PREFIX_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_COUNT = re.compile(r"(?P<amount>[\d_]+(?:\.\d+)?)(?P<prefix>[kmg]?)")
_BYTE_SIZE = re.compile(r"(?P<amount>[\d_.]+) *(?:(?P<prefix>[kmgt])(?P<binary>i?))?b")
_UNIT_SECONDS = {
    **dict.fromkeys(("ms", "msec", "msecs", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
_AMOUNT_OF_TIME = re.compile(rf"(\d+\.?\d*|\.\d+)({'|'.join(_UNIT_SECONDS)})(?![a-z])")
_MAX_NUMBER = 1e12  # far above any real setting, and far below what overflows a timer
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# treeplay sets these fields of a request. --extra-body may only remove those of the second kind.
_RESERVED_FIELDS = ("messages", "prompt", "stream")
_REMOVABLE_FIELDS = ("max_tokens", "max_completion_tokens", "n")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_STEPS = 1000
COLUMN_ROLES = (
    *("input", "output", "cached", "written", "time", "end", "duration", "delay"),
    *("session", "agent", "parent", "prompt", "reply", "system", "messages"),
)
COLUMN_UNITS = ("s", "ms", "us", "ns", "min", "h", "d", "dmy", "mdy")
_SLO_METRICS = {
    "ttft": "ttft",
    **dict.fromkeys(("tpot", "itl"), "tpot"),
    **dict.fromkeys(("e2e", "e2el", "end_to_end", "latency", "request_latency"), "e2e"),
    **dict.fromkeys(
        ("tok_s_user", "tok_s_per_user", "tok_s", "tps", "interactivity", "interactivity_tok_s"),
        "tok_s_user",
    ),
}
_STATISTIC = re.compile(r"(?<![a-z\d])(p\d\d?(?:\.\d+)?|p100|mean|median|max)(?![a-z\d])")
_STATISTIC_ALIASES = {"median": "p50", "max": "p100"}


def number(text: str) -> float:
    """Parse a finite number that is zero or more."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (value == 0 or 1 / _MAX_NUMBER <= value <= _MAX_NUMBER):
        raise ArgumentTypeError(f"{text!r} is not a number from 0 up, such as 1.5")
    return value


def fraction(text: str) -> float:
    """Parse a share that is written as 0.02 or 2%."""
    value = number(text[:-1]) / 100 if text.endswith("%") else number(text)
    if value > 1:
        raise ArgumentTypeError(f"{text!r} is over 1; write a share as 0.02 or 2%")
    return value


def small_share(text: str) -> float:
    """Parse a share, but refuse a bare 0.25 or more, which was probably meant as a percentage."""
    if not text.endswith("%") and (value := number(text)) >= 0.25:
        raise ArgumentTypeError(f"{text!r} would be {value:.0%}; add a % sign, as in {text}%")
    return fraction(text)


def large_share(text: str) -> float:
    """Parse a share, but refuse a bare 1, which was probably meant as 1%."""
    return small_share(text) if fraction(text) == 1 else fraction(text)


def duration(text: str) -> float:
    """Parse a duration such as 90, 500ms, 10m or 1h30m into seconds."""
    compact = _strip_unit_spaces(text)
    if re.fullmatch(r"[\d.]+(e[+-]?\d+)?", compact):
        return number(compact)
    parts = _AMOUNT_OF_TIME.findall(compact)
    if not parts or "".join(map("".join, parts)) != compact:
        raise ArgumentTypeError(f"{text!r} is not a duration such as 90, 500ms, 10m or 1h")
    return sum(number(amount) * _UNIT_SECONDS[unit] for amount, unit in parts)


def _strip_unit_spaces(text: str) -> str:
    """Remove the spaces around units. Other spaces stay, so that "1 30" is not read as 130."""
    return re.sub(r"(?<=[\d.]) +(?=[a-z])|(?<=[a-z]) +(?=[\d.])", "", text.strip())


@dataclass(frozen=True)
class ByteSize:
    """This size was given in bytes, where a plain number would have meant tokens."""

    bytes: float

    def __bool__(self) -> bool:
        return bool(self.bytes)


def _size(text: str) -> int | ByteSize | None:
    """Parse a count such as 256k or a byte size such as 40GiB, or return None if it is neither."""
    text = text.strip().lower()
    if match := _BYTE_SIZE.fullmatch(text):
        base = 1024 if match["binary"] else 1000
        return ByteSize(number(match["amount"]) * base ** _PREFIX_POWERS[match["prefix"] or ""])
    if match := _COUNT.fullmatch(text):
        value: float = number(match["amount"]) * 1000 ** _PREFIX_POWERS[match["prefix"]]
        if abs(value - round(value)) <= 1e-6:
            return round(value)
    return None


def count(text: str) -> int:
    """Parse a whole number that is zero or more, such as 128, 256k or 1.5M."""
    size = _size(text)
    if not isinstance(size, int):
        raise ArgumentTypeError(f"{text!r} is not a whole number such as 128 or 256k")
    return size


def tokens_or_bytes(text: str) -> int | ByteSize:
    """Parse a cache size. 40G is a count of tokens; only a B makes it bytes, as in 40GB."""
    try:
        size = _size(text)
    except ArgumentTypeError:
        size = None
    if size is None:
        raise ArgumentTypeError(f"{text!r} is not a size such as 256k (tokens) or 40GB")
    return size


def gigabytes(text: str) -> ByteSize:
    """Parse a byte size. A bare number is in decimal GB, as in SGLang's --hicache-size."""
    size = tokens_or_bytes(text) if text.lower().endswith("b") else None
    return size if isinstance(size, ByteSize) else ByteSize(number(text) * 10**9)


def byte_count(text: str) -> int:
    """Parse a number of bytes, with or without a B, such as 70k or 70KB."""
    size = tokens_or_bytes(text)
    return round(size.bytes) if isinstance(size, ByteSize) else size


def positive(kind: Callable[[str], Parsed]) -> Callable[[str], Parsed]:
    """Return a parser like `kind` that also refuses zero."""

    @functools.wraps(kind)  # --help looks through the wrapper to find the default's unit
    def parse(text: str) -> Parsed:
        value = kind(text)
        if not value:
            raise ArgumentTypeError("it must be more than 0")
        return value

    return parse


def listed(kind: Callable[[str], Parsed]) -> Callable[[str], list[Parsed]]:
    """Return a parser of a comma-separated list of `kind`."""
    return lambda text: [kind(part.strip()) for part in text.split(",")]


def column(text: str) -> tuple[str, str]:
    role, equals, name = text.partition("=")
    if not (equals and name.strip() and role.strip().lower() in COLUMN_ROLES):
        roles = ", ".join(COLUMN_ROLES)
        raise ArgumentTypeError(
            f"write ROLE=NAME, as in input=ContextTokens; the roles are {roles}"
        )
    return role.strip().lower(), escape_surrogates(name.strip())


def key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key.strip() or not equals:
        raise ArgumentTypeError("write it as key=value")
    return escape_surrogates(key.strip()), escape_surrogates(value)


def split_command(command: str) -> list[str]:
    """Split a command into words as a shell would, after joining continued lines."""
    return shlex.split(re.sub(r"\\\r?\n", "", command))


def command_line(text: str) -> str:
    # These messages never quote the text, because it may hold an API key.
    try:
        words = split_command(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{str(error).lower()}; check its quotes") from None
    if not words or "\0" in text:
        raise ArgumentTypeError("write a command, such as './serve.sh --port {port}'")
    return text.strip()


def varied(text: str) -> tuple[str, list[str]]:
    """Parse NAME=A,B. A comma inside brackets, or after a backslash, is part of a value."""
    name, equals, rest = text.partition("=")
    name = name.strip()
    if not (equals and re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII)):
        raise ArgumentTypeError("write it as NAME=A,B, with a name such as chunk_size")
    if not rest.strip():
        return name, [""]
    parts = _split_vary_values(rest.strip())
    if parts is None:
        raise ArgumentTypeError(f"{name} has a bracket that is not closed; put \\ before it")
    return name, [one_line(part) for part in parts]


def escape_vary_value(text: str) -> str:
    """Escape the text, if needed, so that `varied` reads it back as one value."""
    is_read_back = _split_vary_values(f"{text},.") == [text, "."]
    return text if is_read_back else re.sub(r"[][{},\\]", r"\\\g<0>", text)


def _split_vary_values(text: str) -> list[str] | None:
    """Split at commas and line breaks outside brackets. Return None if a bracket stays open."""
    parts = [""]
    depth = 0
    for token in re.findall(r"\\[][{},\\]|.", text, re.DOTALL):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth = max(depth - 1, 0)
        if depth:
            parts[-1] += token  # Inside brackets, a backslash belongs to the value, as in JSON.
        elif token in (",", "\n"):
            parts.append("")
        else:
            parts[-1] += token[-1]
    return None if depth else parts


def escape_surrogates(text: str) -> str:
    """Escape the bytes of an argument or a path that are not UTF-8, so that it can be saved."""
    return _SURROGATE.sub(_escape_surrogate, text)


def _escape_surrogate(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code - 0xDC00:x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:x}"


def utf8(text: str) -> str:
    """Refuse text that is not UTF-8. Escaping would alter text that is sent or looked up."""
    if _SURROGATE.search(text):
        raise ArgumentTypeError("it is not valid UTF-8; write it in UTF-8")
    return text


def one_line(text: str) -> str:
    # This message never quotes the text, because it may be an API key.
    text = text.strip()
    if not text.isprintable():
        raise ArgumentTypeError("it holds a line break or a control character")
    return text


def header_name(text: str) -> str:
    if not _HEADER_NAME.fullmatch(text):
        raise ArgumentTypeError("that is not the name of a header")
    return text


def header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise ArgumentTypeError("write it as 'Name: value'")
    if name.strip().lower() in ("content-length", "transfer-encoding"):
        raise ArgumentTypeError(f"{name} is set by treeplay")
    return header_name(name.strip()), one_line(value)


def two_shares(text: str) -> tuple[float, float]:
    ends = listed(fraction)(text)
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ArgumentTypeError("write two shares of a trace's time, such as 0.25,0.75")
    return ends[0], ends[1]


def body_fields(text: str) -> dict[str, Any]:
    """Parse the JSON object of --extra-body."""
    # A clone with nothing installed must be able to import this module to report what is missing.
    import orjson

    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ArgumentTypeError("""write a JSON object, such as '{"temperature": 0}'""")
    if name := reserved_field(fields):
        raise ArgumentTypeError(f"{name} is set by treeplay; see also --max-output")
    return fields


def reserved_field(fields: dict[str, Any]) -> str | None:
    """Return the name of a request field that only treeplay may set, if the fields set one."""
    for name in (*_RESERVED_FIELDS, *_REMOVABLE_FIELDS):
        is_removed = name in _REMOVABLE_FIELDS and fields.get(name) is None
        if name in fields and not is_removed:
            return name
    return None


def steps(kind: Callable[[str], float]) -> Callable[[str], list[float]]:
    """Return a parser of 1,8,64 or START:STOP:STEP. A step such as x2, the default, multiplies."""
    kind = positive(kind)

    def expand(text: str) -> list[float]:
        parts = [part.strip() for part in text.split(":", 2)]
        start = kind(parts[0])
        if len(parts) == 1:
            return [start]
        stop = kind(parts[1])
        step = parts[2] if len(parts) == 3 else "x2"
        factor, addend = 1.0, 0.0
        if "x" in step:
            factor = number(step.strip("x"))
        else:
            addend = kind(step)
        if stop < start or (factor <= 1 and not addend):
            raise ArgumentTypeError(f"{text!r} does not rise; write 8:64:8 or 1:64:x2")
        values = []
        value = start
        while round(value, 9) < stop:
            values.append(round(value, None if isinstance(start, int) else 9))
            value = value * factor + addend
            if len(values) > _MAX_STEPS:
                raise ArgumentTypeError(f"{text!r} has over {_MAX_STEPS} steps")
        return list(dict.fromkeys([*values, stop]))

    return lambda text: [value for part in text.split(",") for value in expand(part)]


def limits(text: str) -> list[tuple[str, float]]:
    """Parse an SLO. "ttft_p90=2s,tok_s_user>30" gives ttft_p90_ms 2000 and tok_s_user_p90 30."""
    return [_limit(part) for part in text.lower().split(",")]


def _limit(text: str) -> tuple[str, float]:
    match = re.fullmatch(r"(.+?)\s*([<>]=?|[=:])\s*([^<>=:]+)", text.strip())
    if not match:
        raise ArgumentTypeError("write limits as ttft_p90=2s,tok_s_user_p90=30")
    name, sign, amount = match.groups()
    amount = _strip_unit_spaces(amount)
    statistic = "p90"
    if named := _STATISTIC.search(name):
        statistic = _STATISTIC_ALIASES.get(named[1], named[1])
    words = re.findall(r"[a-z\d]+", _STATISTIC.sub("", name, count=1))
    metric = _SLO_METRICS.get("_".join(word for word in words if word != "ms"))
    if not metric:
        known = "ttft, tpot, e2e or tok_s_user, with a percentile as in ttft_p99"
        raise ArgumentTypeError(f"{name!r} is not a metric; use {known}")
    if metric == "tok_s_user":
        if sign.startswith("<"):
            raise ArgumentTypeError(f"{name} takes a lower limit; write it with =")
        return f"{metric}_{statistic}", positive(number)(amount.removesuffix("tok/s"))
    if sign.startswith(">"):
        raise ArgumentTypeError(f"{name} takes an upper limit; write it with =")
    if not amount[-1].isalpha():
        # A bare number is ambiguous: other tools read it as milliseconds, and treeplay as seconds.
        if "ms" not in words:
            raise ArgumentTypeError(f"{name} needs a unit, as in 500ms or 2s")
        amount += "ms"
    return f"{metric}_{statistic}_ms", round(positive(duration)(amount) * 1000, 6)


def count_of(number: int, noun: str) -> str:
    """Return a count with its noun, as in "1 reply" or "1,200 replies"."""
    if number == 1:
        return f"1 {noun}"
    if noun.endswith("y"):
        return f"{number:,} {noun[:-1]}ies"
    return f"{number:,} {noun}es" if noun.endswith("ch") else f"{number:,} {noun}s"
