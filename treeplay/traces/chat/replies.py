"""A logged reply of any API: one object, a list of events, or the text of an event stream."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from treeplay.traces.chat.history import chat_messages
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

_DATA_LINE = re.compile(r"(?:^|(?<=[\r\n]))data: ?([^\r\n]*)")
_SSE_FIELDS = {"data", "event", "id", "retry"}
_STREAM = re.compile(r"\s*(data|event|id|retry|):")
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{"\]])')
_ENCODED = re.compile(r"[\w+/=-]{100,}", re.ASCII)
_DELTA_FIELDS = {"text": "text", "thinking": "thinking", "partial_json": "arguments"}


class LoggedReply(Struct):
    message: Row | None = None  # an assistant's chat message
    usage: TokenCounts = TokenCounts()
    id: str | None = None
    has_failed: bool = False  # it is an error, or a stream that never reached its end


def reply_of(logged: Any, origin: str) -> LoggedReply:
    if isinstance(logged, str):
        logged = _unserialized(logged)
    if isinstance(logged, list):
        logged = _StreamedReply(event for item in logged for event in _events_of(item)).whole()
    if not isinstance(logged, dict):
        return LoggedReply()
    if isinstance(events := logged.get("chunks") or logged.get("events"), list):
        return reply_of(events, origin)
    row = Row(logged, origin, "response.")
    has_failed = bool(row.get("error")) or row.get("object") == "error"
    has_failed |= row.get("status") in ("failed", "cancelled")
    return LoggedReply(reply_message(_items_of(row), origin), usage_of(row), _id(row), has_failed)


def is_failure(status: object) -> bool:
    """Of HTTP, or a gateway's own word."""
    return bool(re.fullmatch(r"[45]\d\d|fail(ed|ure)|error", str(status).lower()))


def reply_message(items: list[JsonObject], origin: str) -> Row | None:
    rows = (Row(item, origin, "response.") for item in items)
    replies = (row for row in chat_messages(rows, True) if row.get("role") == "assistant")
    return next(replies, None)


def _id(row: Row) -> str | None:
    return found if isinstance(found := row.get("id"), str) else None


def _items_of(row: Row) -> list[JsonObject]:
    for choice in (row.objects(("choices", "candidates")) or [])[:1]:
        if isinstance(choice.get("text"), str):
            return [{"role": "assistant", "content": choice.get("text")}]
        row = choice.inner("content") or choice
    message = (row.inner("message") or row).value
    if not message.keys().isdisjoint(("content", "parts", "tool_calls")):
        return [{**message, "role": "assistant"}]
    output = row.get("output")
    return [item for item in output if isinstance(item, dict)] if isinstance(output, list) else []


def is_stream(text: str) -> bool:
    return bool(_STREAM.match(text) and _DATA_LINE.search(text))


def _unserialized(text: str) -> Any:
    """None where it is neither JSON, nor events, nor plain words: it then tells no length."""
    if is_stream(text):
        return [text]
    if not _JSON.match(text):
        return {"choices": [{"text": text}]} if text and not _ENCODED.fullmatch(text) else None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.splitlines()


def _events_of(item: Any) -> Iterator[JsonObject]:
    """A log may keep an event as an object, under `data`, as JSON, or as the stream's lines."""
    if isinstance(item, dict):
        yield from (
            _events_of(item["data"]) if item.keys() <= _SSE_FIELDS and "data" in item else [item]
        )
    elif isinstance(item, str):
        for data in _DATA_LINE.findall(item) or [item]:
            with suppress(ValueError, RecursionError):  # it was cut off
                yield {"type": "done"} if data.strip() == "[DONE]" else _object(json.loads(data))


class _StreamedReply:
    """Folds the events into the object that the reply would have been without streaming."""

    def __init__(self, events: Iterator[JsonObject]) -> None:
        self._parts: dict[object, dict[str, list[str]]] = {}
        self._usage: JsonObject = {}
        self._reply: JsonObject = {}
        self._items: list[Any] = []
        self._has_events = self._has_ended = False
        for event in events:
            self._add(event)

    def whole(self) -> JsonObject | None:
        if not self._has_events:
            return None
        parts = [{key: "".join(bits) for key, bits in p.items()} for p in self._parts.values()]
        built = {"content": parts} if parts else {"output": self._items}
        reply = {"usage": self._usage, **built}
        reply |= {key: value for key, value in self._reply.items() if value}
        return reply if self._has_ended else reply | {"error": "the stream was cut off"}

    def _add(self, event: JsonObject) -> None:
        kind = str(event.get("type"))
        self._has_events |= "choices" in event or kind.startswith(("message_", "response."))
        if event.get("error") or kind in ("error", "response.failed"):
            self._has_events, self._reply["error"] = True, True
        for holder in (event, event.get("message")):
            if isinstance(holder, dict) and isinstance(usage := holder.get("usage"), dict):
                self._usage |= {key: count for key, count in usage.items() if count}
        if kind in ("response.completed", "response.incomplete"):
            self._reply |= _object(event.get("response"))
        elif kind == "response.output_item.done":
            self._items.append(event.get("item"))
        elif kind == "content_block_start":
            block = _object(event.get("content_block"))
            said = {key: block.get(key) for key in ("type", "id", "name", "text", "thinking")}
            self._extend(event.get("index"), said)
        elif kind == "content_block_delta":
            delta = _object(event.get("delta"))
            self._extend(event.get("index"), {to: delta.get(k) for k, to in _DELTA_FIELDS.items()})
        self._has_ended |= kind in ("done", "message_stop", "response.completed")
        self._has_ended |= kind == "response.incomplete"
        for choice in _objects(event.get("choices"))[:1]:
            self._add_choice(choice)

    def _add_choice(self, choice: JsonObject) -> None:
        self._has_ended |= bool(choice.get("finish_reason"))
        delta = _object(choice.get("delta"))
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            self._extend("reasoning", {"type": "reasoning", "text": reasoning})
        if words := delta.get("content") or choice.get("text"):
            self._extend("text", {"type": "text", "text": words})
        for call in _objects(delta.get("tool_calls")):
            called = {"type": "tool_call", "id": call.get("id"), **_object(call.get("function"))}
            self._extend(call.get("index"), called)

    def _extend(self, index: object, bits: JsonObject) -> None:
        part = self._parts.setdefault(str(index), {})
        for key, bit in bits.items():
            if isinstance(bit, str) and not (key in ("type", "id", "name") and key in part):
                part.setdefault(key, []).append(bit)


def _object(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
