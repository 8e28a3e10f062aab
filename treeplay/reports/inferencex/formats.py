"""The harness's tables, and its file of series, which is too large to build in memory."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import orjson

from treeplay.reports.inferencex.requests import PERCENTILES, Json
from treeplay.reports.spreadsheet import to_csv

_RANKS = [f"p{p}" for p in PERCENTILES]
_PROFILE_STATS = ["avg", "min", "max", "sum", *_RANKS, "std"]
_GAUGE_STATS = ["avg", "min", "max", "std", *_RANKS]
_SERVER_STATS = {
    "gauge": _GAUGE_STATS,
    "counter": ["total", "rate", "rate_avg", "rate_min", "rate_max", "rate_std"],
    "histogram": ["count", "count_rate", "sum", "sum_rate", "avg"]
    + [f"{rank}_estimate" for rank in _RANKS],
    "unknown": _GAUGE_STATS,
}
_SERVER_HEADING = (
    b"# AIPerf Server Metrics Export (CSV), by treeplay\r\n# schema_version: 1.0\r\n#\r\n"
)


def profile_csv(profile: Json) -> bytes:
    """A table of the figures that each request has, an empty line, and one of the run's."""
    of_requests: list[list[str]] = [["Metric", *_PROFILE_STATS]]
    of_run: list[list[str]] = [["Metric", "Value"]]
    for name, figure in sorted(profile.items()):
        if isinstance(figure, dict) and "unit" in figure:
            title = name.replace("_", " ").title().replace(" To ", " to ")
            title = title.replace("Full Response", "Full-Response")
            title += "" if figure["unit"] == "requests" else f" ({figure['unit']})"
            table, stats = (of_requests, _PROFILE_STATS) if "p50" in figure else (of_run, ["avg"])
            table.append([title, *(f"{figure[stat]:.2f}" for stat in stats)])
    return to_csv([*of_requests, [], *of_run])


def server_json(heading: Json, key: str, metrics: Json) -> Iterator[bytes]:
    """`heading` with `metrics` under `key`, a series at a time."""
    yield _opened(heading) + b',"%s":{' % key.encode()
    for number, (name, family) in enumerate(metrics.items()):
        about = {key: value for key, value in family.items() if key != "series"}
        yield b"%s%s:%s," % (b"," * bool(number), orjson.dumps(name), _opened(about))
        yield b'"series":['
        for place, series in enumerate(family["series"]):
            yield b"," * bool(place) + orjson.dumps(series, default=lambda make: make())
        yield b"]}"
    yield b"}}"


def _opened(value: Json) -> bytes:
    return orjson.dumps(value)[:-1]


def server_csv(metrics: Json) -> bytes:
    """A table for each type, and then one of the `_info` gauges, with empty lines between."""
    infos = {n: m for n, m in metrics.items() if m["type"] == "gauge" and n.endswith("_info")}
    others = {name: metrics[name] for name in sorted(metrics.keys() - infos.keys())}
    tables = [*(list(_table(others, kind)) for kind in _SERVER_STATS), list(_info_table(infos))]
    rows = [row for table in tables if table[1:] for row in ([], *table)]
    return _SERVER_HEADING + to_csv(rows[1:])


def _table(metrics: Json, kind: str) -> Iterator[list[Any]]:
    found = [
        (name, family, one)
        for name, family in metrics.items()
        for one in family["series"]
        if family["type"] == kind and one["stats"]
    ]
    labels = sorted({label for *_, one in found for label in one["labels"]})
    stats, last = _SERVER_STATS[kind], ["buckets"] if kind == "histogram" else []
    yield ["Endpoint", "Type", "Metric", "Unit", *stats, *labels, "Description", *last]
    for name, family, one in found:
        buckets = ";".join(f"{bound}={n}" for bound, n in one.get("buckets", {}).items())
        yield [
            *(_host(one), kind, name, family.get("unit")),
            *(_number(one["stats"].get(stat)) for stat in stats),
            *map(one["labels"].get, labels),
            family["description"],
            *([buckets] if last else []),
        ]


def _info_table(infos: Json) -> Iterator[list[Any]]:
    yield ["Endpoint", "Metric", "Key", "Value", "Description"]
    for name, family in infos.items():
        for one in family["series"]:
            for label, value in one["labels"].items():
                yield [_host(one), name, label, value, family["description"]]


def _host(series: Json) -> str:
    return str(series["endpoint_url"]).partition("://")[2].removesuffix("/metrics")


def _number(value: float | None) -> object:
    # Not text, whose minus sign would be escaped as the start of a formula.
    return Decimal(f"{value:.4f}") if isinstance(value, float) else value
