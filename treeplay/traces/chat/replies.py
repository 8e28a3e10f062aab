"""Parse a logged reply of any API: one object, a list of events, or the text of an event stream."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from treeplay.traces.chat.history import chat_messages
from treeplay.traces.chat.output import generated_text, other_answer_in, reasoning_in
from treeplay.traces.chat.usage import TokenCounts, updated_usage, usage_of
from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

_DATA_LINE = re.compile(r"(?:^|(?<=[\r\n]))data: ?([^\r\n]*)")
# Servers also report an error by the event's name, by the field's name, or as a bare line.
_ERROR_LINE = re.compile(r'^(event: ?error\b|error: ?\{|\{"error": ?[{"])', re.MULTILINE)
_FAILURE = re.compile(
    r"[45]\d\d|fail(ed|ure)|(status_code_|network_)?error(:.*)?|abort(ed)?|cancell?ed"
    r"|timeout|timed_out|insufficient_system_resource",
    re.IGNORECASE | re.DOTALL,
)
# `stop_reason` is not listed, because in a choice vLLM puts the stop token or string there.
_FINISH_FIELDS = ("finish_reason", "finishReason")
_SSE_FIELDS = {"data", "event", "id", "retry"}
_STREAM_START = re.compile(r"\s*(data|event|id|retry|):")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{"\]])')
_BASE64_BLOB = re.compile(r"[\w+/=-]{100,}", re.ASCII)
_DELTA_FIELDS = {"text": "text", "thinking": "thinking", "partial_json": "arguments"}


class LoggedReply(Struct):
    message: Row | None = None  # an assistant's chat message
    usage: TokenCounts = TokenCounts()
    id: str | None = None
    has_failed: bool = False  # the reply is an error, or a stream that never reached its end


def reply_of(logged: Any, origin: str) -> LoggedReply:
    if isinstance(logged, str):
        logged = _parse_text(logged)
    if isinstance(logged, list):
        logged = _StreamedReply(event for item in logged for event in _events_of(item)).assemble()
    if not isinstance(logged, dict):
        return LoggedReply()
    if isinstance(events := logged.get("chunks") or logged.get("events"), list):
        return reply_of(events, origin)
    row = Row(logged, origin, "response.")
    has_failed = bool(row.get("error")) or row.get("object") == "error"
    outcomes = [row.get(name) for name in ("status", "stop_reason", *_FINISH_FIELDS)]
    for choice in _objects(row.get(("choices", "candidates")))[:1]:
        outcomes += map(choice.get, _FINISH_FIELDS)
    has_failed |= any(map(is_failure, outcomes))
    return LoggedReply(
        reply_message(_items_of(row), origin), usage_of(row), _reply_id(row), has_failed
    )


def is_failure(status: object) -> bool:
    """Return whether an HTTP status, a gateway's status or a finish reason means failure."""
    return bool(_FAILURE.fullmatch(str(status)))


def reply_message(items: list[JsonObject], origin: str) -> Row | None:
    rows = (Row(item, origin, "response.") for item in items)
    replies = (
        row for row in chat_messages(rows, is_lenient=True) if row.get("role") == "assistant"
    )
    return next(replies, None)


def _reply_id(row: Row) -> str | None:
    reply_id = row.get("id")
    return reply_id if isinstance(reply_id, str) else None


def _items_of(row: Row) -> list[JsonObject]:
    if choices := row.objects(("choices", "candidates")):
        choice = choices[0]
        if isinstance(choice.get("text"), str):
            return [{"role": "assistant", "content": choice.get("text")}]
        row = choice.inner("content") or choice
    message = (row.inner("message") or row).value
    if not message.keys().isdisjoint(("content", "parts", "tool_calls")):
        return [{**message, "role": "assistant"}]
    output = row.get("output")
    return [item for item in output if isinstance(item, dict)] if isinstance(output, list) else []


def is_stream(text: str) -> bool:
    return bool(_STREAM_START.match(text) and _DATA_LINE.search(text))


def _parse_text(text: str) -> Any:
    """Parse a reply that was logged as text into an object or a list of events.

    Return None for an empty or encoded text, which says nothing about the reply's length.
    """
    if is_stream(text):
        return [text]
    if not _JSON_START.match(text):
        return {"choices": [{"text": text}]} if text and not _BASE64_BLOB.fullmatch(text) else None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.splitlines()


def _events_of(item: Any) -> Iterator[JsonObject]:
    """Yield the events in an item: an object, one under `data`, JSON text, or stream lines."""
    if isinstance(item, dict):
        if item.keys() <= _SSE_FIELDS and "data" in item:
            yield from _events_of(item["data"])
        else:
            yield item
    elif isinstance(item, str):
        if _ERROR_LINE.search(item):
            yield {"type": "error"}
        for data in _DATA_LINE.findall(item) or [item]:
            with suppress(ValueError, RecursionError):  # the event was cut off
                yield {"type": "done"} if data.strip() == "[DONE]" else _object(json.loads(data))


class _StreamedReply:
    """This class folds events into the object that a non-streaming reply would have been."""

    def __init__(self, events: Iterator[JsonObject]) -> None:
        self._parts: dict[object, dict[str, list[str]]] = {}
        self._usage: JsonObject = {}
        self._reply: JsonObject = {}
        self._items: list[Any] = []
        self._has_events = self._has_ended = False
        for event in events:
            self._add(event)

    def assemble(self) -> JsonObject | None:
        if not self._has_events:
            return None
        reply: JsonObject = {"usage": self._usage}
        if self._parts:
            reply["content"] = [
                {key: "".join(fragments) for key, fragments in part.items()}
                for part in self._parts.values()
            ]
        else:
            reply["output"] = self._items
        reply |= {key: value for key, value in self._reply.items() if value}
        if not self._has_ended:
            reply["error"] = "the stream was cut off"
        return reply

    def _add(self, event: JsonObject) -> None:
        kind = str(event.get("type"))
        self._has_events |= "choices" in event or kind.startswith(("message_", "response."))
        is_error = kind in ("error", "response.failed") or event.get("object") == "error"
        if is_error or event.get("error"):
            self._has_events = True
            self._reply["error"] = True
        for holder in (event, event.get("message")):
            if isinstance(holder, dict) and isinstance(usage := holder.get("usage"), dict):
                self._usage = updated_usage(self._usage, usage)
        if kind in ("response.completed", "response.incomplete"):
            self._reply |= _object(event.get("response"))
        elif kind == "response.output_item.done":
            self._items.append(event.get("item"))
        elif kind == "message_delta":
            self._reply["stop_reason"] = _object(event.get("delta")).get("stop_reason")
        elif kind == "content_block_start":
            block = _object(event.get("content_block"))
            fields = {key: block.get(key) for key in ("type", "id", "name", "text", "thinking")}
            self._extend(event.get("index"), fields)
        elif kind == "content_block_delta":
            delta = _object(event.get("delta"))
            fields = {name: delta.get(delta_name) for delta_name, name in _DELTA_FIELDS.items()}
            self._extend(event.get("index"), fields)
        self._has_ended |= kind in ("done", "message_stop", "response.completed")
        self._has_ended |= kind == "response.incomplete"
        for choice in _objects(event.get("choices"))[:1]:
            self._add_choice(choice)

    def _add_choice(self, choice: JsonObject) -> None:
        if reason := choice.get("finish_reason"):
            self._has_ended = True
            self._reply["finish_reason"] = reason
        delta = _object(choice.get("delta"))
        if reasoning := reasoning_in(delta):
            self._extend("reasoning", {"type": "reasoning", "text": reasoning})
        content = delta.get("content") or choice.get("text") or other_answer_in(delta)
        for part in _objects(content):  # Mistral streams content as a list of parts
            self._extend(part.get("type"), {"type": part.get("type"), "text": generated_text(part)})
        if content and isinstance(content, str):
            self._extend("text", {"type": "text", "text": content})
        for call in _objects(delta.get("tool_calls")):
            function = _object(call.get("function") or call.get("custom"))
            self._extend(call.get("index"), {"type": "tool_call", "id": call.get("id"), **function})

    def _extend(self, index: object, fields: JsonObject) -> None:
        """Append fragments to the part at `index`. Its type, id and name are set only once."""
        part = self._parts.setdefault(str(index), {})
        for key, fragment in fields.items():
            if isinstance(fragment, str) and not (key in ("type", "id", "name") and key in part):
                part.setdefault(key, []).append(fragment)


def _object(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
