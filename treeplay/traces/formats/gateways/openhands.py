"""OpenHands' completion logs: a file for each request, stamped when its reply had ended."""

from collections.abc import Iterator

from treeplay.traces.formats.gateways import request_log
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import ReadOptions, Row

NAME = "openhands"


def claims(row: Row) -> bool:
    keys = row.value.keys()
    return {"kwargs", "timestamp"} <= keys and not keys.isdisjoint(("messages", "input"))


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    return request_log.read_as(rows, options, _as_pair)


def _as_pair(row: Row) -> Row:
    settings = row.inner("kwargs")
    own = {name: held for name, held in row.value.items() if held is not None}
    response, end_s = row.inner("response") or row, row.required(row.time_s, "timestamp")
    if row.get("latency_sec") is not None:
        start_s = end_s - row.duration("latency_sec")
    else:
        start_s = min(response.time_s("created") or end_s, end_s)
    pair = {
        "request": {**(settings.value if settings else {}), **own},
        "response": row.get("response") or {"error": row.get("error")},
        "start_time": start_s,
        "end_time": end_s,
    }
    return Row(pair, row.origin)
