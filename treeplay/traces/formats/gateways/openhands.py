"""Read OpenHands' completion logs, by reshaping them for `request_log.py`.

Each file is one request, and its timestamp is the end of the reply.
"""

from collections.abc import Iterator

from treeplay.traces.formats.gateways import request_log
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import ReadOptions, Row

NAME = "openhands"


def claims(row: Row) -> bool:
    keys = row.value.keys()
    return {"kwargs", "timestamp"} <= keys and not keys.isdisjoint(("messages", "input"))


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    return request_log.read_as(rows, options, _as_request_log_row)


def _as_request_log_row(row: Row) -> Row:
    settings = row.inner("kwargs")
    row_fields = {name: value for name, value in row.value.items() if value is not None}
    response = row.inner("response") or row
    end_s = row.required(row.time_s, "timestamp")
    if row.get("latency_sec") is not None:
        start_s = end_s - row.duration("latency_sec")
    else:
        start_s = min(response.time_s("created") or end_s, end_s)
    reshaped = {
        "request": {**(settings.value if settings else {}), **row_fields},
        "response": row.get("response") or {"error": row.get("error")},
        "start_time": start_s,
        "end_time": end_s,
    }
    return Row(reshaped, row.origin)
