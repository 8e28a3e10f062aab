"""Read logs of requests to any chat API: bare bodies, requests with replies, or usage alone.

The constants below list the field names that are searched. `--column` names any others.

- A reply is in the request's row, or in a later row with the same id. A row that appears twice with
  one id counts once.
- A logged token count always wins over an estimate. A request whose reply has no known length runs
  to its limit.
- A request that failed, or that is not a chat request, is skipped and reported.
- A row with no time takes that of the row before. With no duration, the whole gap between two
  requests is a pause.
- A row that ends with an assistant message, and has no response or limit, is a whole conversation.

Sessions interleave in a log, so all rows are read before the first session is rebuilt.
"""

import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from treeplay.traces.chat.bodies import BODY_NAMES, chat_body, lists_messages
from treeplay.traces.chat.replies import LoggedReply, is_failure, reply_of
from treeplay.traces.chat.senders import Sender, sender_of
from treeplay.traces.chat.usage import usage_of
from treeplay.traces.infer.conversation import single_agent_tree, transcript_turns
from treeplay.traces.infer.logs.reader import RequestLogReader
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.model import JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.read.table.cells import MIN_UNIX_TIME_S, SECONDS_PER_UNIT
from treeplay.traces.read.table.columns import columns_from_flags

NAME = "openai"  # a request to any API is replayed as an OpenAI chat completion

# LiteLLM invents this id for each request, unless the client gives one.
UNRELIABLE_SESSION_FIELD = "litellm_trace_id"

_RESPONSE_FIELDS = ("response", "response_body", "responseBody", "resp", "output")
_REPLY_FIELDS = (
    "choices",
    "usage",
    "content",
    "output",
    "candidates",
    "message",
    "error",
    "chunks",
)
_ID_FIELDS = ("request_id", "requestId", "id")
_ROUTE_FIELDS = ("url", "path", "endpoint", "route")
_NON_CHAT_ROUTE = re.compile(r"embedding|count_tokens|input_tokens|tokenize|rerank|moderation")
_SESSION_FIELDS = ("session_id", "conversation_id", "thread_id", "sessionId", "conversationId")
_START_FIELDS = (
    *("time_s", "timestamp", "start_time", "startTime", "time", "ts", "created", "created_at"),
    *("@timestamp", "createdAt", "started_at"),
)
_END_FIELDS = ("end_time", "endTime", "ended_at")
# Few replies are longer, so a higher output limit is a poor substitute for the reply's length.
_MAX_PLAUSIBLE_LIMIT = 4096
# Without one of these fields, `agent_id` may name a type of agent that many sessions use.
_AGENT_TREE_FIELDS = ("parent_agent_id", "treeplay_recording")
_UNITLESS_DURATION_FIELDS = ("latency", "duration", "elapsed", "response_time")
_HEADER_FIELDS = ("headers", "request_headers")
_STATUS_FIELDS = ("status_code", "status", "response_status", "http_status", "statusCode")
_RESPONSES_API_FIELDS = ("max_output_tokens", "instructions", "previous_response_id")
_FIELD_OF_COLUMN_ROLE = {
    "messages": "messages",
    "session": "session_id",
    "reply": "response",
    "input": "prompt_tokens",
    "output": "completion_tokens",
    "cached": "cached_tokens",
    "agent": "agent_id",
    "parent": "parent_agent_id",
    "written": "cache_write_tokens",
    "time": "time_s",
    "end": "end_time",
    "duration": "latency_s",
    "delay": "delay_s",
}


def claims(row: Row) -> bool:
    if _body_of(row) is not None:
        return True
    # Agents end a run with an event that sums its requests, and that has no model and no time.
    is_bare_event = "type" in row.value and _response_of(row) is row
    is_run_total = row.get("num_turns") or (
        is_bare_event and row.get(("model", *_START_FIELDS)) is None
    )
    return not is_run_total and _reply_in(row).usage.prompt is not None


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    return read_as(rows, options, lambda row: row)


def read_as(
    rows: Iterator[Row], options: ReadOptions, reshape: Callable[[Row], Row | Skipped]
) -> Iterator[Tree | Skipped]:
    """Read a gateway's log, after `reshape` has converted or skipped each row."""
    reader = RequestLogReader(options)
    for number, row in enumerate(rows, start=1):
        try:
            reshaped = reshape(row)
            item = reshaped if isinstance(reshaped, Skipped) else _parse(reshaped, reader, options)
        except Malformed as error:
            item = error.skipped
        if isinstance(item, Skipped):
            yield item
        elif item and item.turn and _is_transcript(item):
            turns = transcript_turns(item.turn.messages, item.turn.fields)
            yield single_agent_tree(f"conversation-{number}", row.origin, reader.trees.meter, turns)
        elif item:
            reader.add(item, _id_of(row))
    yield from reader.finish()


def _is_transcript(logged: LoggedRequest) -> bool:
    """Return whether the row is a whole conversation, as in a fine-tuning file."""
    turn = logged.turn
    if not turn or turn.reply_tokens is not None or turn.limit is not None:
        return False
    return turn.messages[-1].role == "assistant" and not turn.fields.get("continue_final_message")


def _parse(
    row: Row, reader: RequestLogReader, options: ReadOptions
) -> LoggedRequest | Skipped | None:
    """Return the row's request, or None if the row only holds the reply to an earlier row."""
    named_fields = _fields_from_columns(row, options)
    if named_fields:
        row = replace(row, value=row.value | named_fields)
    body, reply = _body_of(row), _reply_in(row)
    if _is_not_chat(row):
        return Skipped(row.origin, "not_chat", "the call is not a chat request")
    reply.has_failed |= _has_failed(row)
    # Each count comes from `--column`, else the reply, else the row's `usage`, else the row itself.
    top_level = {key: value for key, value in row.value.items() if key != "usage"}
    row_usage = usage_of(row).or_else(usage_of(Row(top_level, row.origin)))
    reply.usage = usage_of(Row(named_fields, row.origin)).or_else(reply.usage).or_else(row_usage)
    if body is None and reader.answer(_id_of(row), reply, row.time_s(_START_FIELDS)):
        return None
    if reply.has_failed:
        return Skipped(row.origin, "failed", "the request failed when it was logged")
    if body is None and reply.usage.prompt is None:
        row.required(row.objects, "messages")  # raises Malformed if the field is missing or wrong
    logged = reader.request(row, chat_body(body) if body else None, reply)
    if logged.turn:
        has_high_limit = (logged.turn.limit or 0) > _MAX_PLAUSIBLE_LIMIT
        if row.get(_RESPONSE_FIELDS) or has_high_limit:
            reader.expect_length(logged)
    logged.sender = _sender(row, body or row)
    logged.kind = str((body or row).get("model") or _response_of(row).get("model") or "")
    _set_times(logged, row, reader)
    return logged


def _fields_from_columns(row: Row, options: ReadOptions) -> JsonObject:
    """Return the values that `--column` names, under their standard field names."""
    fields = {}
    for role, column in columns_from_flags(options).items():
        if role in _FIELD_OF_COLUMN_ROLE and (value := column.value_in(row)) is not None:
            if column.unit in SECONDS_PER_UNIT:
                amount = Row({column.name: value}, row.origin).number(column.name)
                value = (amount or 0.0) * SECONDS_PER_UNIT[column.unit]
            fields[_FIELD_OF_COLUMN_ROLE[role]] = value
    return fields


def _id_of(row: Row) -> str | None:
    request_id = row.get(_ID_FIELDS)
    return str(request_id) if isinstance(request_id, str | int) else None


def _is_not_chat(row: Row) -> bool:
    holders = (row, *_nested_objects(row, BODY_NAMES))
    for holder in holders:
        path = str(holder.get(_ROUTE_FIELDS)).partition("?")[0]
        if _NON_CHAT_ROUTE.search(path.rpartition("/")[2]):
            return True
    body = holders[-1]
    return "embedding" in str(body.get("model")) and "messages" not in body.value


def _body_of(row: Row) -> Row | None:
    for inner in (*_nested_objects(row, BODY_NAMES), row):
        if lists_messages(inner):
            return inner
        if isinstance(inner.get(("input", "prompt")), str) and _has_request_fields(inner, row):
            return inner
    return None


def _has_request_fields(inner: Row, row: Row) -> bool:
    """Return whether `inner` is a request, as a bare `input` or `prompt` may be a table column."""
    is_wrapped = inner is not row or _response_of(row) is not row or row.inner("usage")
    return (
        bool(is_wrapped and inner.get(("model", "max_tokens")))
        or inner.get(_RESPONSES_API_FIELDS) is not None
    )


def _nested_objects(row: Row, names: tuple[str, ...]) -> Iterator[Row]:
    """Yield the objects under any of the names, two levels deep. Each may be JSON in a string."""
    for outer in filter(None, map(row.inner, names)):
        yield outer
        yield from filter(None, map(outer.inner, names))


def _response_of(row: Row) -> Row:
    """Return the object that holds the reply, or the row itself if there is none."""
    for inner in _nested_objects(row, (*_RESPONSE_FIELDS, "body", "result")):
        if inner.get(_REPLY_FIELDS) is not None:
            return inner
    return row


def _reply_in(row: Row) -> LoggedReply:
    response = _response_of(row)
    if response is not row:
        return reply_of(response.value, row.origin)
    # The reply is not an object, so it may be a stream or bare text.
    holder = row.inner(_RESPONSE_FIELDS) or row
    streamed = holder.get(_RESPONSE_FIELDS if holder is row else ("body", "body_raw", "events"))
    if isinstance(streamed, str | list) and streamed not in ("{}", "null"):
        return reply_of(streamed, row.origin)
    has_reply = row.get(("choices", "usage")) is not None
    return reply_of(row.value, row.origin) if has_reply else LoggedReply()


def _has_failed(row: Row) -> bool:
    if row.get("error") and not row.get(_RESPONSE_FIELDS):
        return True
    return any(
        is_failure(holder.get(_STATUS_FIELDS))
        for holder in (row, *_nested_objects(row, _RESPONSE_FIELDS))
    )


def _sender(row: Row, body: Row) -> Sender:
    session = row.key(_SESSION_FIELDS) or body.key(_SESSION_FIELDS)
    is_id_public = bool(session) or "treeplay_recording" in row.value
    agent = row.identifier("agent_id") if row.value.keys() & _AGENT_TREE_FIELDS else None
    if agent:
        prefix = f"{session}/" if session else ""
        parent = row.identifier("parent_agent_id")
        if parent:
            parent = prefix + parent
        return Sender(session, prefix + agent, parent, is_id_public=is_id_public)
    holders = (row, *_nested_objects(row, BODY_NAMES))
    headers = next(filter(None, (holder.inner(_HEADER_FIELDS) for holder in holders)), None)
    sender = sender_of(headers.value if headers else {}, body)
    if not (session or sender.session or sender.agent):
        return Sender(row.identifier(UNRELIABLE_SESSION_FIELD), is_session_unreliable=True)
    return replace(sender, session=session or sender.session, is_id_public=is_id_public)


def _set_times(logged: LoggedRequest, row: Row, reader: RequestLogReader) -> None:
    request = row.inner("request") if row.get(_START_FIELDS) is None else None
    if request and request.get("timestamp"):
        row = replace(row, value=row.value | {"timestamp": request.get("timestamp")})
    start_s, end_s = row.time_s(_START_FIELDS), row.time_s(_END_FIELDS)
    if start_s and start_s < MIN_UNIX_TIME_S and row.get("time_s") is None:
        # These fields mark a Mooncake row with text, whose times are in milliseconds.
        if row.get(("output_length", "delay", "hash_ids")) is not None:
            start_s /= 1000
        elif start_s.is_integer():
            name = row.spelling(_START_FIELDS)
            reader.note(row, f"{name} is taken as seconds; if not, pass --column time={name}:ms")
    api_time_s = row.number(("latency_s", "duration_s", "api_time"))
    if not api_time_s:
        api_time_ms = row.number(("latency_ms", "duration_ms", "latencyMs", "durationMs"))
        api_time_s = (api_time_ms or 0.0) / 1000
    if start_s is not None and end_s is not None:
        api_time_s = end_s - start_s
    if start_s is None:
        start_s = _response_of(row).time_s(("created", "created_at"))
    logged.is_timed = start_s is not None
    logged.start_s = start_s or 0.0
    logged.api_time_s = max(0.0, api_time_s)
    if not api_time_s and isinstance(row.get(_UNITLESS_DURATION_FIELDS), int | float):
        name = row.spelling(_UNITLESS_DURATION_FIELDS)
        reader.note(
            row, f"{name} has no unit and is not used; pass --column duration={name}:s or ms"
        )
    delay_ms = row.duration("delay") if isinstance(row.get("delay"), int | float) else 0.0
    logged.pause_s = row.duration("delay_s") or delay_ms / 1000
