"""Which lines of a Prometheus page make up each series, named as the harness names it."""

import re
from dataclasses import dataclass, field

_LABEL = re.compile(r'(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(r"\\(.)")
_KINDS = ("gauge", "counter", "histogram", "summary")
_LEFT_OUT = re.compile(r"_created$|_uptime($|_)")  # as by the harness, like summaries
_ROUTER_LABEL = "worker_addr"


@dataclass
class SeriesLines:
    name: str
    kind: str  # "gauge", "counter", "histogram" or "unknown"
    description: str
    labels: dict[str, str]
    # The number of each line: "value", or a histogram's "sum" and "count".
    parts: dict[str, int] = field(default_factory=dict)
    buckets: dict[str, int] = field(default_factory=dict)  # by upper bound


def series_of(lines: list[str]) -> list[SeriesLines]:
    kinds, helps = _comments(lines, "# TYPE "), _comments(lines, "# HELP ")
    parsed = {n: _name_and_labels(line) for n, line in enumerate(lines) if line[:1] != "#"}
    for name, labels in parsed.values():
        if name.endswith("_bucket") and "le" in labels:
            kinds.setdefault(name.removesuffix("_bucket"), "histogram")
    found: dict[object, SeriesLines] = {}
    for number, (line_name, labels) in parsed.items():
        name, kind, part = _family(line_name, kinds)
        if kind == "summary" or _LEFT_OUT.search(name):
            continue
        description = _unescaped(helps.get(name) or helps.get(line_name, ""))
        bound = labels.pop("le", "+Inf") if part == "bucket" else None
        if _ROUTER_LABEL in labels:  # its merged page spells the colon as an underscore
            name = re.sub("^sglang_", "sglang:", name)
        key = name, frozenset(labels.items())
        series = found.setdefault(key, SeriesLines(name, kind, description, labels))
        if bound:
            series.buckets[bound] = number
        else:
            series.parts[part] = number
    needs = {"histogram": {"sum", "count"}}
    return [one for one in found.values() if one.parts.keys() >= needs.get(one.kind, {"value"})]


def _family(name: str, kinds: dict[str, str]) -> tuple[str, str, str]:
    """The family's name, its kind, and which part of a series this line is."""
    stem, _, suffix = name.rpartition("_")
    is_part = suffix in ("bucket", "sum", "count") and name not in kinds
    if is_part and kinds.get(stem) in ("histogram", "summary"):
        return stem, kinds[stem], suffix
    kind = kinds.get(name)
    if suffix == "total" and kind != "gauge":
        return stem, "counter", "value"
    return name, kind if kind in _KINDS else "unknown", "value"


def _comments(lines: list[str], opening: str) -> dict[str, str]:
    found = (line.removeprefix(opening) for line in lines if line.startswith(opening))
    return {name: text.strip() for name, _, text in (each.partition(" ") for each in found)}


def _name_and_labels(line: str) -> tuple[str, dict[str, str]]:
    name, _, rest = line.partition("{")
    return name.strip(), {label: _unescaped(text) for label, text in sorted(_LABEL.findall(rest))}


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], text)
