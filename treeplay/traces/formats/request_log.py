"""Logs of requests to any chat API: plain bodies, pairs of request and reply, or usage alone."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from treeplay.traces.chat.bodies import BODY_NAMES, PROMPT_NAMES, chat_body
from treeplay.traces.chat.replies import LoggedReply, is_failure, reply_of
from treeplay.traces.chat.senders import SentBy, sent_by
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.conversation import chain, transcript_turns
from treeplay.traces.infer.log_reader import LogReader
from treeplay.traces.infer.logged import LoggedRequest, wordless
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.cells import SECONDS, UNIX_TIMES_FROM
from treeplay.traces.read.columns import named
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "openai"  # for whichever API: every request is sent as OpenAI's

WEAK_SESSION = "litellm_trace_id"  # made up for each request, unless the client gives one

_RESPONSE = ("response", "response_body")
_REPLY_KEYS = ("choices", "usage", "content", "output", "candidates", "message", "error")
_SESSION = ("session_id", "conversation_id", "thread_id")
_START = ("timestamp", "start_time", "startTime", "time", "ts", "created", "created_at")
_END = ("end_time", "endTime")
# Elsewhere an `agent_id` may name a kind of agent, which many sessions use.
_NAMES_AGENTS = ("parent_agent_id", "treeplay_recording")
_NO_UNIT = ("latency", "duration", "elapsed", "response_time")
_HEADERS = ("headers", "request_headers")
_STATUS = ("status_code", "status", "response_status", "http_status")
_OF_RESPONSES = ("max_output_tokens", "instructions", "previous_response_id")


def claims(row: Row) -> bool:
    return _body_of(row) is not None or _reply_in(row).usage.prompt is not None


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
        elif item.turn and _is_transcript(item):
            turns = transcript_turns(item.turn.messages, item.turn.fields)
            yield chain(f"conversation-{number}", row.origin, reader.trees.meter, turns)
        else:
            reader.add(item)
    yield from reader.finish()


def _is_transcript(logged: LoggedRequest) -> bool:
    """A row that ends with a reply, as in a fine-tuning file, holds a whole conversation."""
    turn = logged.turn
    if not turn or turn.reply_tokens is not None or turn.limit is not None:
        return False
    return turn.messages[-1].role == "assistant" and not turn.fields.get("continue_final_message")


def _parse(row: Row, reader: LogReader, options: ReadOptions) -> LoggedRequest | Skipped:
    row = _renamed(row, options)
    body, reply = _body_of(row), _reply_in(row)
    if reply.has_failed or _has_failed(row):
        return Skipped(row.origin, "failed", "the request failed when it was logged")
    flat = usage_of(row) if row.get("usage") is None else TokenCounts()
    reply.usage = reply.usage if reply.usage.prompt or reply.usage.output else flat
    if body is None and reply.usage.prompt is None:
        row.required(row.objects, "messages")
    logged = reader.request(row, chat_body(body) if body else None, reply)
    if logged.turn and logged.turn.reply_tokens is None and row.get(_RESPONSE):
        reader.note(row, "the reply's length is not in the log, so the request runs to its limit")
    logged.sender = _sender(row, body or row)
    logged.kind = str((body or row).get("model") or _response_of(row).get("model") or "")
    _set_times(logged, row, reader)
    return logged


def _renamed(row: Row, options: ReadOptions) -> Row:
    """With the fields that `--column` names under their usual names."""
    usual = {"messages": "messages", "session": "session_id", "reply": "response"}
    usual |= {"input": "prompt_tokens", "output": "completion_tokens", "cached": "cached_tokens"}
    usual |= {"agent": "agent_id", "parent": "parent_agent_id"}
    usual |= {"time": "time_s", "end": "end_time", "duration": "latency_s", "delay": "delay_s"}
    renamed = {}
    for role, column in named(options).items():
        if role in usual and (value := column.of(row)) is not None:
            if column.unit in SECONDS:
                amount = Row({column.name: value}, row.origin).number(column.name)
                value = (amount or 0.0) * SECONDS[column.unit]
            renamed[usual[role]] = value
    return replace(row, value=row.value | renamed) if renamed else row


def _body_of(row: Row) -> Row | None:
    for inner in (*_within(row, BODY_NAMES), row):
        prompt = inner.get(PROMPT_NAMES)
        if inner.spelling(PROMPT_NAMES) in ("messages", "contents"):
            is_body = isinstance(inner.embedded(PROMPT_NAMES), list)
        elif isinstance(prompt, list):
            is_body = bool(prompt) and isinstance(prompt[0], dict)
        else:
            is_body = isinstance(prompt, str) and _is_a_request(inner, row)
        if is_body:
            return inner
    return None


def _is_a_request(inner: Row, row: Row) -> bool:
    """A bare `input` or `prompt` may be a column of a table, or the text of an embedding."""
    if "embedding" in f"{row.get('url')}{inner.get('model')}":
        return False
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
        each for each in _within(row, (*_RESPONSE, "body")) if each.get(_REPLY_KEYS) is not None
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
    return any(is_failure(each.get(_STATUS)) for each in (row, *_within(row, _RESPONSE)))


def _sender(row: Row, body: Row) -> SentBy:
    session = row.label(_SESSION) or body.label(_SESSION)
    if agent := row.label("agent_id") if row.value.keys() & _NAMES_AGENTS else None:
        within, parent = f"{session}/" if session else "", row.label("parent_agent_id")
        return SentBy(session, within + agent, parent and within + parent)
    listed = (each.inner(_HEADERS) for each in (row, *_within(row, BODY_NAMES)))
    headers = next(filter(None, listed), None)
    told = sent_by(headers.value if headers else {}, body)
    if not (session or told.session or told.agent):
        return SentBy(row.label(WEAK_SESSION), is_weak=True)
    return replace(told, session=session or (told.session and wordless(told.session)))


def _set_times(logged: LoggedRequest, row: Row, reader: LogReader) -> None:
    start_s, end_s = row.time_s(("time_s", *_START)), row.time_s(_END)
    if start_s and start_s < UNIX_TIMES_FROM and row.get("time_s") is None:
        if row.get(("output_length", "delay", "hash_ids")) is not None:  # Mooncake's, with text
            start_s /= 1000
        elif start_s.is_integer():
            name = row.spelling(_START)
            reader.note(row, f"{name} is taken as seconds; if not, pass --column time={name}:ms")
    api_time_s = row.number(("latency_s", "duration_s", "api_time"))
    api_time_s = api_time_s or (row.number(("latency_ms", "duration_ms")) or 0.0) / 1000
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
