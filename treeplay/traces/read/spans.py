"""This module reads spans from OTLP, and from the dumps of Tempo, Jaeger, Zipkin and the SDKs."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

_NESTING = (
    *("resourceSpans", "resource_spans", "batches", "scopeSpans", "scope_spans"),
    *("instrumentationLibrarySpans", "instrumentation_library_spans", "spans", "data"),
)
_SPAN_ID = ("spanId", "spanID", "span_id", "SpanId", "context.span_id", "id")
_TRACE_ID = ("traceId", "traceID", "trace_id", "TraceId", "context.trace_id")
_PARENT_ID = ("parentSpanId", "parent_span_id", "parent_id", "parentId", "ParentSpanId")
_START = (
    "startTimeUnixNano",
    "start_time_unix_nano",
    "start_time",
    "startTime",
    "timestamp",
    "Timestamp",
    "start_timestamp",
)
_END = ("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime", "end_timestamp")
_ATTRIBUTES = ("attributes", "tags", "SpanAttributes")
_STATUS = ("status.code", "status.status_code", "status_code", "statusCode", "StatusCode", "status")


class Span(Struct, eq=False):
    trace_id: str
    id: str
    parent_id: str | None
    start_s: float
    end_s: float
    attributes: Row  # flattened, with dotted names
    has_failed: bool


def holds_spans(row: Row) -> bool:
    """Return whether a row is a span or contains spans.

    The rows of a structured log also have trace and span ids, so a bare span must have attributes
    too.
    """
    if any(inner is not row and _is_span(inner) for inner in _innermost(row)):
        return True
    has_attributes = any(name.startswith(("attributes", "SpanAttributes")) for name in row.value)
    is_zipkin = "traceId" in row.value and isinstance(row.get("tags"), dict)
    return _is_span(row) and (has_attributes or is_zipkin or "references" in row.value)


def span_rows(row: Row) -> Iterator[Row]:
    return (inner for inner in _innermost(row) if inner is row or _is_span(inner))


def _innermost(row: Row) -> Iterator[Row]:
    holder = row.inner("trace") or row.inner("result") or row
    children = holder.get(_NESTING)
    if not isinstance(children, list):
        yield row
        return
    for item in children:
        if isinstance(item, dict):
            yield from _innermost(Row(item, row.origin))


def _is_span(row: Row) -> bool:
    ids = row.inner("context") or row
    return None not in (ids.get(_SPAN_ID), ids.get(_TRACE_ID), row.get(_START))


def span_of(row: Row) -> Span:
    ids = row.inner("context") or row
    start_s, end_s = _times_s(row)
    attributes = _flatten(row.get(_ATTRIBUTES))
    for name, value in row.value.items():  # A table of spans has one column for each attribute.
        if name.startswith("attributes.") and value is not None:
            attributes |= _flatten({name.removeprefix("attributes."): value})
    return Span(
        ids.required(ids.identifier, _TRACE_ID),
        ids.required(ids.identifier, _SPAN_ID),
        _parent_id(row),
        start_s,
        max(start_s, end_s),
        Row(attributes, row.origin),
        _has_failed(row, attributes),
    )


def _has_failed(row: Row, attributes: JsonObject) -> bool:
    status = row.inner(("status", "Status"))
    code = status.get(("code", "Code", "status_code", "statusCode")) if status else row.get(_STATUS)
    codes = (str(text).lower() for text in (code, attributes.get("otel.status_code")))
    if any(text == "2" or "error" in text for text in codes):  # OTLP's code for an error is 2.
        return True
    # Jaeger's tag is true or false. Zipkin's holds the message, which may be empty.
    error = attributes.get("error")
    if error == "":
        return "tags" in row.value
    return bool(attributes.get("error.type") or (error and str(error).lower() != "false"))


def _times_s(row: Row) -> tuple[float, float]:
    start_name = row.spelling(_START)
    duration_name = row.spelling(("duration", "Duration"))
    names = (start_name, row.spelling(_END), duration_name)
    times = Row({name: _from_time_pair(row.get(name)) for name in names}, row.origin)
    start_s = times.required(times.time_s, _START)
    if (end_s := times.time_s(_END)) is not None:
        return start_s, end_s
    start = times.get(start_name)
    duration = times.required(times.number, duration_name)
    if isinstance(start, int | float) and start:  # The duration has the same unit as the start.
        return start_s, start_s + duration * start_s / start
    if duration_name == "Duration":  # ClickHouse writes nanoseconds.
        return start_s, start_s + duration / 1e9
    if isinstance(times.get(duration_name), float):
        return start_s, start_s + duration
    raise times.value_error(
        duration_name, "seconds with a fraction, or add end_time, as it has no unit"
    )


def _from_time_pair(time: Any) -> Any:
    """Convert the [seconds, nanoseconds] pair of JavaScript's SDK to seconds. Keep other values."""
    is_pair = isinstance(time, list) and list(map(type, time)) == [int, int]
    return time[0] + time[1] / 1e9 if is_pair and max(map(abs, time)) < 2**63 else time


def _parent_id(row: Row) -> str | None:
    parent = row.inner(("parent", "parentSpanContext"))
    for reference in row.objects("references") or ():
        parent = parent or reference
    return parent.identifier(_SPAN_ID) if parent else row.identifier(_PARENT_ID)


def _flatten(attributes: Any, prefix: str = "") -> JsonObject:
    if isinstance(attributes, str):
        attributes = Row({"": attributes}, "").embedded("")
    if isinstance(attributes, list):
        pairs = (item for item in attributes if isinstance(item, dict))
        attributes = {str(pair.get("key")): _unwrap(pair.get("value")) for pair in pairs}
    if not isinstance(attributes, dict):
        return {}
    flat: JsonObject = {}
    for name, value in attributes.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def _unwrap(value: Any) -> Any:
    """Unwrap an OTLP value, which sits in an object whose only key names its type."""
    if not isinstance(value, dict):
        return value
    if len(value) != 1:
        return value or None
    [(kind, content)] = value.items()
    items = content.get("values") if isinstance(content, dict) else None
    items = [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
    if kind in ("arrayValue", "array_value"):
        return list(map(_unwrap, items))
    if kind in ("kvlistValue", "kvlist_value"):
        return {str(item.get("key")): _unwrap(item.get("value")) for item in items}
    return content
