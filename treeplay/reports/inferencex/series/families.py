"""Group the lines of a Prometheus page into series, named as the harness names them."""

import re
from dataclasses import dataclass, field

_LABEL = re.compile(r'(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(r"\\(.)")
_KINDS = ("gauge", "counter", "histogram", "summary")
_SKIPPED_NAMES = re.compile(r"_created$|_uptime($|_)")  # The harness skips these, and summaries.
_ROUTER_LABEL = "worker_addr"


@dataclass
class SeriesLines:
    """This describes one series, and says which lines of the page hold its values."""

    name: str
    kind: str  # "gauge", "counter", "histogram" or "unknown"
    description: str
    labels: dict[str, str]
    # This holds the line number of "value", or of a histogram's "sum" and "count".
    parts: dict[str, int] = field(default_factory=dict)
    buckets: dict[str, int] = field(default_factory=dict)  # line numbers, by upper bound


def series_of(lines: list[str]) -> list[SeriesLines]:
    kinds = _comments(lines, "# TYPE ")
    helps = _comments(lines, "# HELP ")
    parsed = {n: _name_and_labels(line) for n, line in enumerate(lines) if line[:1] != "#"}
    for name, labels in parsed.values():
        if name.endswith("_bucket") and "le" in labels:
            kinds.setdefault(name.removesuffix("_bucket"), "histogram")
    series_by_key: dict[object, SeriesLines] = {}
    for number, (line_name, labels) in parsed.items():
        name, kind, part = _family(line_name, kinds)
        if kind == "summary" or _SKIPPED_NAMES.search(name):
            continue
        description = _unescaped(helps.get(name) or helps.get(line_name, ""))
        bound = labels.pop("le", "+Inf") if part == "bucket" else None
        if _ROUTER_LABEL in labels:  # A router's merged page spells the colon as an underscore.
            name = re.sub("^sglang_", "sglang:", name)
        key = name, frozenset(labels.items())
        series = series_by_key.setdefault(key, SeriesLines(name, kind, description, labels))
        if bound:
            series.buckets[bound] = number
        else:
            series.parts[part] = number
    return [series for series in series_by_key.values() if _is_complete(series)]


def _is_complete(series: SeriesLines) -> bool:
    needed = {"sum", "count"} if series.kind == "histogram" else {"value"}
    return series.parts.keys() >= needed


def _family(name: str, kinds: dict[str, str]) -> tuple[str, str, str]:
    """Return the family's name, its kind, and which part of a series this line is."""
    stem, _, suffix = name.rpartition("_")
    is_part = suffix in ("bucket", "sum", "count") and name not in kinds
    if is_part and kinds.get(stem) in ("histogram", "summary"):
        return stem, kinds[stem], suffix
    kind = kinds.get(name)
    if suffix == "total" and kind != "gauge":
        return stem, "counter", "value"
    return name, kind if kind in _KINDS else "unknown", "value"


def _comments(lines: list[str], prefix: str) -> dict[str, str]:
    """Return the text of each comment line with this prefix, by the metric that it names."""
    texts = {}
    for line in lines:
        if line.startswith(prefix):
            name, _, text = line.removeprefix(prefix).partition(" ")
            texts[name] = text.strip()
    return texts


def _name_and_labels(line: str) -> tuple[str, dict[str, str]]:
    name, _, rest = line.partition("{")
    return name.strip(), {label: _unescaped(text) for label, text in sorted(_LABEL.findall(rest))}


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], text)
