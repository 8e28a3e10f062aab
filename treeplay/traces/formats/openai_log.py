"""Logs of OpenAI chat requests: plain bodies, request and response pairs, or batch input files."""

from collections.abc import Iterator
from datetime import UTC, datetime

from treeplay.traces.infer.conversation import (
    LIMIT_NAMES,
    ChatRequest,
    chain,
    request_fields,
    transcript_turns,
)
from treeplay.traces.infer.log_sessions import LoggedRequest, sessions_of
from treeplay.traces.infer.messages import Message, Meter, json_to_send
from treeplay.traces.model import JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "openai"

_BODY = ("request", "request_body", "body", "payload")
_RESPONSE = ("response", "response_body", "body")
_SESSION = ("session_id", "conversation_id", "thread_id")
_START = ("timestamp", "start_time", "startTime", "time", "ts", "created", "created_at")
_END = ("end_time", "endTime")
# A log keeps its own notes beside the request, so only what shapes a reply is sent.
_SENT = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logprobs", "top_logprobs"),
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
)


def claims(row: Row) -> bool:
    return isinstance(_inner(row, _BODY, "messages").value.get("messages"), list)


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    """Sessions interleave in a log, so all rows are read before the first is rebuilt."""
    reader = _LogReader(Meter(options))
    log = []
    for number, row in enumerate(rows, start=1):
        try:
            logged = reader.parse(row)
        except Malformed as error:
            yield error.skipped
            continue
        if _is_transcript(logged.turn):
            turns = transcript_turns(logged.turn.messages, logged.turn.fields)
            yield chain(f"conversation-{number}", row.origin, reader.meter, turns)
        else:
            log.append(logged)
    yield from sessions_of(log, reader.meter)


def _is_transcript(turn: ChatRequest) -> bool:
    """A row that ends with a reply, as in a fine-tuning file, holds a whole conversation."""
    was_sent = turn.reply_tokens is not None or turn.limit is not None
    continues = turn.fields.get("continue_final_message")
    return turn.messages[-1].role == "assistant" and not was_sent and not continues


class _LogReader:
    """Every request repeats its history; each message and set of fields is kept once."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self._messages: dict[tuple[int, int], Message] = {}
        self._fields: dict[bytes, JsonObject] = {}

    def parse(self, row: Row) -> LoggedRequest:
        body = _inner(row, _BODY, "messages")
        listed = body.required(body.objects, "messages")
        if listed and (system := body.get("system")):  # as Anthropic's API has it
            listed = [Row({"role": "system", "content": system}, row.origin), *listed]
        messages = self._history(listed)
        if not messages:
            raise body.wrong("messages", "a list of one message or more")
        sent_with = request_fields({name: body.get(name) for name in _SENT}, row)
        sent_with = self._fields.setdefault(json_to_send(sent_with, row), sent_with)
        response = _inner(row, _RESPONSE, "choices", "usage")
        reply = self._reply(response)
        reply_tokens = _inner(response, ("usage",)).count("completion_tokens")
        if reply_tokens is None and reply:
            reply_tokens = reply.tokens
        start_s = _time_s(row, _START)
        turn = ChatRequest(messages, sent_with, reply_tokens, _output_limit(body))
        session_id = row.label(_SESSION) or body.label(_SESSION)
        known_s = _time_s(response, ("created",)) if start_s is None else start_s
        api_time_s = max(0.0, _api_time_s(row, start_s))
        timed = known_s is not None
        return LoggedRequest(row.origin, turn, reply, session_id, timed, known_s or 0.0, api_time_s)

    def _history(self, rows: list[Row]) -> tuple[Message, ...]:
        """Equal words at another place are another object, or a live reply would replace both."""
        messages: list[Message] = []
        for row in rows:
            key = id(messages[-1]) if messages else 0, hash(json_to_send(row.value, row))
            if key not in self._messages:
                self._messages[key] = self.meter.message(row)
            messages.append(self._messages[key])
        return tuple(messages)

    def _reply(self, response: Row) -> Message | None:
        choices = response.objects("choices")
        message = _inner(choices[0], ("message",)).value if choices else {}
        if "content" not in message and "tool_calls" not in message:
            return None
        return self.meter.message(Row({**message, "role": "assistant"}, response.origin))


def _output_limit(body: Row) -> int | None:
    is_unlimited = body.get("max_tokens") == -1  # as llama.cpp writes it
    return None if is_unlimited else body.count(LIMIT_NAMES)


def _inner(row: Row, names: tuple[str, ...], *wanted: str) -> Row:
    """The object under one of `names`, which may be JSON in a string; else the row itself.

    With `wanted`, go on inwards to the object that has one of those keys.
    """
    for name in names:
        if isinstance(value := row.embedded(name), dict):
            inner = Row(value, row.origin, f"{row.path}{name}.")
            if wanted and value.keys().isdisjoint(wanted) and not row.path:
                inner = _inner(inner, names, *wanted)
            if not wanted or not inner.value.keys().isdisjoint(wanted):
                return inner
    return row


def _time_s(row: Row, names: tuple[str, ...]) -> float | None:
    if (value := row.get(names)) is None:
        return None
    try:
        time = float(value)
    except (TypeError, ValueError, OverflowError):
        time = _iso_time_s(str(value))
    if not 0 <= time < 1e20:
        raise row.wrong(names, "a Unix time, or a date such as 2026-01-31T12:00:00Z")
    while time > 1e11:  # no Unix time in seconds is that large: it counts ms, µs or ns
        time /= 1000
    return time


def _iso_time_s(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return -1.0
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _api_time_s(row: Row, start_s: float | None) -> float:
    end_s = _time_s(row, _END)
    if start_s is not None and end_s is not None:
        return end_s - start_s
    milliseconds = row.number(("latency_ms", "duration_ms")) or 0.0
    return row.number(("latency_s", "duration_s", "api_time")) or milliseconds / 1000
