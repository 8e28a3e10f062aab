"""Logs of requests to any chat API: plain bodies, pairs of request and reply, or usage alone."""

import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from treeplay.traces.chat.bodies import BODY_NAMES, chat_body, lists_messages
from treeplay.traces.chat.replies import LoggedReply, is_failure, reply_of
from treeplay.traces.chat.senders import SentBy, sent_by
from treeplay.traces.chat.usage import usage_of
from treeplay.traces.infer.conversation import chain, transcript_turns
from treeplay.traces.infer.log_reader import LogReader
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.model import JsonObject, Skipped, Tree
from treeplay.traces.read.cells import SECONDS, UNIX_TIMES_FROM
from treeplay.traces.read.columns import named
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "openai"  # for whichever API: every request is sent as OpenAI's

WEAK_SESSION = "litellm_trace_id"  # made up for each request, unless the client gives one

_RESPONSE = ("response", "response_body", "responseBody", "resp", "output")
_REPLY_KEYS = ("choices", "usage", "content", "output", "candidates", "message", "error", "chunks")
_ID = ("request_id", "requestId", "id")
_ROUTE = ("url", "path", "endpoint", "route")
_NOT_CHAT = re.compile(r"embedding|count_tokens|input_tokens|tokenize|rerank|moderation")
_SESSION = ("session_id", "conversation_id", "thread_id", "sessionId", "conversationId")
_START = (
    *("time_s", "timestamp", "start_time", "startTime", "time", "ts", "created", "created_at"),
    *("@timestamp", "createdAt", "started_at"),
)
_END = ("end_time", "endTime", "ended_at")
_UNLIKELY_LIMIT = 4096  # few replies run so long, so it is no stand-in for a length
# Elsewhere an `agent_id` may name a kind of agent, which many sessions use.
_NAMES_AGENTS = ("parent_agent_id", "treeplay_recording")
_NO_UNIT = ("latency", "duration", "elapsed", "response_time")
_HEADERS = ("headers", "request_headers")
_STATUS = ("status_code", "status", "response_status", "http_status", "statusCode")
_OF_RESPONSES = ("max_output_tokens", "instructions", "previous_response_id")


def claims(row: Row) -> bool:
    if _body_of(row) is not None:
        return True
    # Agents end a run with an event that sums its requests, and that has no model and no time.
    is_bare_event = "type" in row.value and _response_of(row) is row
    is_a_sum = row.get("num_turns") or (is_bare_event and row.get(("model", *_START)) is None)
    return not is_a_sum and _reply_in(row).usage.prompt is not None


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    return read_as(rows, options, lambda row: row)


def read_as(
    rows: Iterator[Row], options: ReadOptions, reshape: Callable[[Row], Row | Skipped]
) -> Iterator[Tree | Skipped]:
    """Sessions interleave in a log, so all rows are read before the first is rebuilt."""
    reader = LogReader(options)
    for number, row in enumerate(rows, start=1):
        try:
            shaped = reshape(row)
            item = shaped if isinstance(shaped, Skipped) else _parse(shaped, reader, options)
        except Malformed as error:
            item = error.skipped
        if isinstance(item, Skipped):
            yield item
        elif item and item.turn and _is_transcript(item):
            turns = transcript_turns(item.turn.messages, item.turn.fields)
            yield chain(f"conversation-{number}", row.origin, reader.trees.meter, turns)
        elif item:
            reader.add(item, _id_of(row))
    yield from reader.finish()


def _is_transcript(logged: LoggedRequest) -> bool:
    """A row that ends with a reply, as in a fine-tuning file, holds a whole conversation."""
    turn = logged.turn
    if not turn or turn.reply_tokens is not None or turn.limit is not None:
        return False
    return turn.messages[-1].role == "assistant" and not turn.fields.get("continue_final_message")


def _parse(row: Row, reader: LogReader, options: ReadOptions) -> LoggedRequest | Skipped | None:
    """None for a row that only holds the reply to an earlier one."""
    named_fields = _named_fields(row, options)
    row = replace(row, value=row.value | named_fields) if named_fields else row
    body, reply = _body_of(row), _reply_in(row)
    if _is_not_chat(row):
        return Skipped(row.origin, "not_chat", "the call is no chat request")
    reply.has_failed |= _has_failed(row)
    flat = {key: held for key, held in row.value.items() if key != "usage"}
    beside = usage_of(row).or_else(usage_of(Row(flat, row.origin)))
    reply.usage = usage_of(Row(named_fields, row.origin)).or_else(reply.usage).or_else(beside)
    if body is None and reader.answer(_id_of(row), reply, row.time_s(_START)):
        return None
    if reply.has_failed:
        return Skipped(row.origin, "failed", "the request failed when it was logged")
    if body is None and reply.usage.prompt is None:
        row.required(row.objects, "messages")
    logged = reader.request(row, chat_body(body) if body else None, reply)
    if logged.turn and (row.get(_RESPONSE) or (logged.turn.limit or 0) > _UNLIKELY_LIMIT):
        reader.expect_length(logged)
    logged.sender = _sender(row, body or row)
    logged.kind = str((body or row).get("model") or _response_of(row).get("model") or "")
    _set_times(logged, row, reader)
    return logged


def _named_fields(row: Row, options: ReadOptions) -> JsonObject:
    """Those that `--column` names, under their usual names."""
    usual = {"messages": "messages", "session": "session_id", "reply": "response"}
    usual |= {"input": "prompt_tokens", "output": "completion_tokens", "cached": "cached_tokens"}
    usual |= {"agent": "agent_id", "parent": "parent_agent_id", "written": "cache_write_tokens"}
    usual |= {"time": "time_s", "end": "end_time", "duration": "latency_s", "delay": "delay_s"}
    fields = {}
    for role, column in named(options).items():
        if role in usual and (value := column.of(row)) is not None:
            if column.unit in SECONDS:
                amount = Row({column.name: value}, row.origin).number(column.name)
                value = (amount or 0.0) * SECONDS[column.unit]
            fields[usual[role]] = value
    return fields


def _id_of(row: Row) -> str | None:
    return str(found) if isinstance(found := row.get(_ID), str | int) else None


def _is_not_chat(row: Row) -> bool:
    holders = (row, *_within(row, BODY_NAMES))
    routes = " ".join(
        str(each.get(_ROUTE)).partition("?")[0].rpartition("/")[2] for each in holders
    )
    is_embedding = (
        "embedding" in str(holders[-1].get("model")) and "messages" not in holders[-1].value
    )
    return is_embedding or bool(_NOT_CHAT.search(routes))


def _body_of(row: Row) -> Row | None:
    for inner in (*_within(row, BODY_NAMES), row):
        if lists_messages(inner):
            return inner
        if isinstance(inner.get(("input", "prompt")), str) and _is_a_request(inner, row):
            return inner
    return None


def _is_a_request(inner: Row, row: Row) -> bool:
    """A bare `input` or `prompt` may be a column of a table."""
    is_wrapped = inner is not row or _response_of(row) is not row or row.inner("usage")
    return (
        bool(is_wrapped and inner.get(("model", "max_tokens")))
        or inner.get(_OF_RESPONSES) is not None
    )


def _within(row: Row, names: tuple[str, ...]) -> Iterator[Row]:
    """The objects under any of the names, two levels deep. Each may be JSON in a string."""
    for outer in filter(None, map(row.inner, names)):
        yield outer
        yield from filter(None, map(outer.inner, names))


def _response_of(row: Row) -> Row:
    replies = (
        each
        for each in _within(row, (*_RESPONSE, "body", "result"))
        if each.get(_REPLY_KEYS) is not None
    )
    return next(replies, row)


def _reply_in(row: Row) -> LoggedReply:
    response = _response_of(row)
    if response is not row:
        return reply_of(response.value, row.origin)
    holder = row.inner(_RESPONSE) or row  # a stream, or the reply's bare text
    streamed = holder.get(_RESPONSE if holder is row else ("body", "body_raw", "events"))
    if isinstance(streamed, str | list) and streamed not in ("{}", "null"):
        return reply_of(streamed, row.origin)
    has_reply = row.get(("choices", "usage")) is not None
    return reply_of(row.value, row.origin) if has_reply else LoggedReply()


def _has_failed(row: Row) -> bool:
    if row.get("error") and not row.get(_RESPONSE):
        return True
    return any(is_failure(each.get(_STATUS)) for each in (row, *_within(row, _RESPONSE)))


def _sender(row: Row, body: Row) -> SentBy:
    session = row.key(_SESSION) or body.key(_SESSION)
    is_open = bool(session) or "treeplay_recording" in row.value
    if agent := row.label("agent_id") if row.value.keys() & _NAMES_AGENTS else None:
        within, parent = f"{session}/" if session else "", row.label("parent_agent_id")
        return SentBy(session, within + agent, parent and within + parent, is_named_openly=is_open)
    listed = (each.inner(_HEADERS) for each in (row, *_within(row, BODY_NAMES)))
    headers = next(filter(None, listed), None)
    told = sent_by(headers.value if headers else {}, body)
    if not (session or told.session or told.agent):
        return SentBy(row.label(WEAK_SESSION), is_weak=True)
    return replace(told, session=session or told.session, is_named_openly=is_open)


def _set_times(logged: LoggedRequest, row: Row, reader: LogReader) -> None:
    if row.get(_START) is None and (request := row.inner("request")) and request.get("timestamp"):
        row = replace(row, value=row.value | {"timestamp": request.get("timestamp")})
    start_s, end_s = row.time_s(_START), row.time_s(_END)
    if start_s and start_s < UNIX_TIMES_FROM and row.get("time_s") is None:
        if row.get(("output_length", "delay", "hash_ids")) is not None:  # Mooncake's, with text
            start_s /= 1000
        elif start_s.is_integer():
            name = row.spelling(_START)
            reader.note(row, f"{name} is taken as seconds; if not, pass --column time={name}:ms")
    api_time_s = row.number(("latency_s", "duration_s", "api_time"))
    api_time_s = (
        api_time_s
        or (row.number(("latency_ms", "duration_ms", "latencyMs", "durationMs")) or 0.0) / 1000
    )
    if start_s is not None and end_s is not None:
        api_time_s = end_s - start_s
    if start_s is None:
        start_s = _response_of(row).time_s(("created", "created_at"))
    logged.timed, logged.start_s = start_s is not None, start_s or 0.0
    logged.api_time_s = max(0.0, api_time_s)
    if not api_time_s and isinstance(row.get(_NO_UNIT), int | float):
        name = row.spelling(_NO_UNIT)
        reader.note(
            row, f"{name} has no unit and is not used; pass --column duration={name}:s or ms"
        )
    delay_ms = row.duration("delay") if isinstance(row.get("delay"), int | float) else 0.0
    logged.pause_s = row.duration("delay_s") or delay_ms / 1000
