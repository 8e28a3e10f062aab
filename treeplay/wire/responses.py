"""This module writes the requests of OpenAI's Responses API, and parses its streams.

Each request carries its whole history, as Codex sends it, and asks the server to store nothing.

A server sends `response.created` before the request has reached its scheduler, so only an output
item counts as the opening of the stream. A reply that reaches its limit ends in
`response.incomplete`, which is a success.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import orjson

from treeplay.traces.model import JsonObject
from treeplay.wire.recorded import portable_fields, portable_parts
from treeplay.wire.reply import ERROR_EVENT, error_message
from treeplay.wire.typed_events import TypedEventReply

STREAM_FIELDS = {"stream": True, "store": False}

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def join_messages(encoded: list[bytes]) -> bytes:
    """Return chat messages as the items of `input`."""
    messages = enumerate(map(orjson.loads, encoded))
    return orjson.dumps([item for index, message in messages for item in _items(message, index)])


def _items(message: JsonObject, index: int) -> Iterator[JsonObject]:
    role, content = message["role"], _content(message)
    if role == "tool":
        call_id = message.get("tool_call_id") or ""
        yield {"type": "function_call_output", "call_id": call_id, "output": content}
        return
    if reasoning := message.get("reasoning_content"):
        parts = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": f"rs_{index}", "summary": [], "content": parts}
    calls = message.get("tool_calls") or ()
    if content or not calls:
        yield {"role": role, "content": content}
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield {"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}


def _content(message: JsonObject) -> str | list[JsonObject]:
    parts = portable_parts(message)
    # An assistant's list of parts would have to be an output item, with an id that the server gave.
    is_one_text = len(parts) <= 1 or message["role"] == "assistant"
    if is_one_text and all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return list(map(_input_part, parts))


def _input_part(part: JsonObject) -> JsonObject:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    image = part["image_url"]
    return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}


def convert_fields(chat_fields: JsonObject) -> JsonObject:
    """Return a recorded request's other fields under the names that this API gives them."""
    fields = portable_fields(chat_fields)
    if tools := fields.pop("tools", None):
        # Tools are strict by default on this API, but not on chat.
        fields["tools"] = [
            {"type": "function", "strict": False, **tool["function"]} for tool in tools
        ]
    if isinstance(choice := fields.get("tool_choice"), dict):
        fields["tool_choice"] = {"type": "function", "name": choice["function"]["name"]}
    if effort := fields.pop("reasoning_effort", None):
        fields["reasoning"] = {"effort": effort}
    if response_format := fields.pop("response_format", None):
        schema = response_format.get("json_schema", {})
        fields["text"] = {"format": {**schema, "type": response_format["type"]}}
    if fields.pop("logprobs", None):
        fields["include"] = ["message.output_text.logprobs"]
    return fields


class _Item(msgspec.Struct, gc=False):
    name: str | None = None  # of the tool that is called


class _IncompleteDetails(msgspec.Struct, gc=False):
    reason: str | None = None


class _Response(msgspec.Struct, gc=False):
    status: str | None = None
    incomplete_details: _IncompleteDetails | None = None
    usage: JsonObject | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_Event, strict=False)


class ResponsesReply(TypedEventReply):
    LAST_EVENT = "response.completed"
    _has_items = _has_reasoning_text = _calls_tool = False

    def on_event(self, data: bytes, arrived_ns: int) -> None:
        if data == b"[DONE]" or not (event := self.decode(_DECODER, data)):
            return
        kind = event.type
        if kind == "error" or event.error is not None:
            self.fail(ERROR_EVENT, error_message(data))
        elif kind.endswith(".delta") and isinstance(event.delta, str):
            self._has_reasoning_text |= kind.startswith("response.reasoning")
            self._on_output(event.delta, arrived_ns, kind == "response.output_text.delta")
        elif kind == "response.output_item.added":
            tool_name = event.item.name if event.item else None
            self._calls_tool |= bool(tool_name)
            self._on_output(tool_name, arrived_ns, is_answer=False)
        elif kind.endswith(".done"):
            self.close_block(arrived_ns)
        elif kind in _LAST_EVENTS:
            self._on_end(kind, event.response or _Response(), arrived_ns)

    def _on_output(self, text: str | None, arrived_ns: int, is_answer: bool) -> None:
        if not self._has_items:
            self._has_items = True
            self.observed.opened_ns = arrived_ns
        self.add_text(text, arrived_ns, is_answer)

    def _on_end(self, kind: str, response: _Response, arrived_ns: int) -> None:
        if kind == "response.failed" or response.error:
            message = error_message(msgspec.json.encode(response.error)) if response.error else kind
            return self.fail(ERROR_EVENT, message)
        # vLLM ends an aborted request with `response.completed`, so the status decides.
        reason = response.status or kind.removeprefix("response.")
        if reason == "completed":
            reason = "tool_calls" if self._calls_tool else "stop"
        elif reason == "incomplete":
            why = response.incomplete_details and response.incomplete_details.reason
            reason = why if why and why != "max_output_tokens" else "length"
        self.finish(reason, arrived_ns)
        if usage := response.usage:
            self.add_usage(usage, arrived_ns)
            if not self._has_reasoning_text:
                self.observed.hidden_tokens = _detail(usage, "output", "reasoning_tokens")
            # The count of hits is a required field, so SGLang sends 0 when it does not report them.
            if not (self.cached_tokens or _detail(usage, "input", "cache_write_tokens")):
                self.cached_tokens = None
        self.done_ns = arrived_ns


def _detail(usage: JsonObject, side: str, name: str) -> int:
    details = usage.get(f"{side}_tokens_details")
    count = details.get(name) if isinstance(details, dict) else None
    return count if type(count) is int and 0 <= count <= 2**31 else 0
