"""Write the harness's CSV tables, and stream its JSON file of series.

For an hour of a 1 MB metrics page, that file is about 900 MB, so it is never built in memory.
"""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import orjson

from treeplay.reports.inferencex.requests import PERCENTILES, Json
from treeplay.reports.spreadsheet import to_csv

_PERCENTILE_NAMES = [f"p{p}" for p in PERCENTILES]
_PROFILE_STATS = ["avg", "min", "max", "sum", *_PERCENTILE_NAMES, "std"]
_GAUGE_STATS = ["avg", "min", "max", "std", *_PERCENTILE_NAMES]
_SERVER_STATS = {
    "gauge": _GAUGE_STATS,
    "counter": ["total", "rate", "rate_avg", "rate_min", "rate_max", "rate_std"],
    "histogram": ["count", "count_rate", "sum", "sum_rate", "avg"]
    + [f"{name}_estimate" for name in _PERCENTILE_NAMES],
    "unknown": _GAUGE_STATS,
}
_SERVER_HEADING = (
    b"# AIPerf Server Metrics Export (CSV), by treeplay\r\n# schema_version: 1.0\r\n#\r\n"
)


def profile_csv(profile: Json) -> bytes:
    """Return a table of the per-request figures, an empty line, and a table of the run's."""
    request_rows: list[list[str]] = [["Metric", *_PROFILE_STATS]]
    run_rows: list[list[str]] = [["Metric", "Value"]]
    for name, figure in sorted(profile.items()):
        if not (isinstance(figure, dict) and "unit" in figure):
            continue
        title = name.replace("_", " ").title().replace(" To ", " to ")
        title = title.replace("Full Response", "Full-Response")
        if figure["unit"] != "requests":
            title += f" ({figure['unit']})"
        if "p50" in figure:
            request_rows.append([title, *(f"{figure[stat]:.2f}" for stat in _PROFILE_STATS)])
        else:
            run_rows.append([title, f"{figure['avg']:.2f}"])
    return to_csv([*request_rows, [], *run_rows])


def server_json(heading: Json, key: str, metrics: Json) -> Iterator[bytes]:
    """Yield the JSON of `heading` with `metrics` under `key`, one series at a time."""
    yield _unclosed(heading) + b',"%s":{' % key.encode()
    family_separator = b""
    for name, family in metrics.items():
        attributes = {key: value for key, value in family.items() if key != "series"}
        yield b"%s%s:%s," % (family_separator, orjson.dumps(name), _unclosed(attributes))
        family_separator = b","
        yield b'"series":['
        separator = b""
        for series in family["series"]:
            # A series' `timeslices` may be a function, which is called only now.
            yield separator + orjson.dumps(series, default=lambda compute: compute())
            separator = b","
        yield b"]}"
    yield b"}}"


def _unclosed(value: Json) -> bytes:
    """Return the JSON of an object without its closing brace."""
    return orjson.dumps(value)[:-1]


def server_csv(metrics: Json) -> bytes:
    """Return a table for each type of series, then one for the `_info` gauges."""
    info_gauges = {
        name: family
        for name, family in metrics.items()
        if family["type"] == "gauge" and name.endswith("_info")
    }
    others = {name: metrics[name] for name in sorted(metrics.keys() - info_gauges.keys())}
    tables = [list(_table(others, kind)) for kind in _SERVER_STATS]
    tables.append(list(_info_table(info_gauges)))
    rows: list[list[Any]] = []
    for table in tables:
        if len(table) == 1:  # It has only its headings.
            continue
        if rows:
            rows.append([])
        rows += table
    return _SERVER_HEADING + to_csv(rows)


def _table(metrics: Json, kind: str) -> Iterator[list[Any]]:
    entries = []
    for name, family in metrics.items():
        if family["type"] == kind:
            entries += [(name, family, series) for series in family["series"] if series["stats"]]
    labels = sorted({label for _, _, series in entries for label in series["labels"]})
    stats = _SERVER_STATS[kind]
    headings = ["Endpoint", "Type", "Metric", "Unit", *stats, *labels, "Description"]
    if kind == "histogram":
        headings.append("buckets")
    yield headings
    for name, family, series in entries:
        row = [_host(series), kind, name, family.get("unit")]
        row += [_number(series["stats"].get(stat)) for stat in stats]
        row += [series["labels"].get(label) for label in labels]
        row.append(family["description"])
        if kind == "histogram":
            buckets = series.get("buckets", {})
            row.append(";".join(f"{bound}={count}" for bound, count in buckets.items()))
        yield row


def _info_table(info_gauges: Json) -> Iterator[list[Any]]:
    yield ["Endpoint", "Metric", "Key", "Value", "Description"]
    for name, family in info_gauges.items():
        for series in family["series"]:
            for label, value in series["labels"].items():
                yield [_host(series), name, label, value, family["description"]]


def _host(series: Json) -> str:
    return str(series["endpoint_url"]).partition("://")[2].removesuffix("/metrics")


def _number(value: float | None) -> object:
    # As a string, a negative number would be escaped as the start of a spreadsheet formula.
    return Decimal(f"{value:.4f}") if isinstance(value, float) else value
