"""This module writes the requests of Anthropic's Messages API, and parses its streams.

The prompt count is the sum of `input_tokens`, the cache reads and the cache writes. A server that
names no cache reads leaves them unknown.
"""

from itertools import groupby, takewhile
from typing import Any

import msgspec
import orjson

from treeplay.traces.chat.usage import updated_usage
from treeplay.traces.model import SYSTEM, JsonObject
from treeplay.traces.text.prompt import PromptSpec, Renderer
from treeplay.wire.recorded import Unsendable, portable_fields, portable_parts
from treeplay.wire.reply import ERROR_EVENT, error_message
from treeplay.wire.typed_events import TypedEventReply

MIN_TOKENS = "min_tokens"  # With this field, vLLM holds back the end of a reply.
VERSION_HEADER = {"anthropic-version": "2023-06-01"}

# A request needs a message, so this one follows a prompt that is only a system message.
_FILLER_MESSAGE = {"role": "user", "content": "."}
_SYSTEM_ROLES = ("system", "developer")
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
}


def render(renderer: Renderer, spec: PromptSpec) -> list[bytes]:
    """Return the JSON pieces of a generated prompt, with a leading system message as `system`."""
    if spec.roles[0] != SYSTEM:
        return renderer.messages(spec)
    system, others = renderer.first_text_and_other_messages(spec)
    return [*(others or [orjson.dumps([_FILLER_MESSAGE])]), b',"system":', *system]


def join_messages(encoded: list[bytes]) -> bytes:
    """Return chat messages as the value of `messages`, with the leading system ones as `system`."""
    chat: list[JsonObject] = list(map(orjson.loads, encoded))
    system = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, chat))
    messages: list[JsonObject] = []
    for is_result, group in groupby(chat[len(system) :], lambda message: message["role"] == "tool"):
        if is_result:
            messages.append({"role": "user", "content": list(map(_tool_result, group))})
        else:
            messages += map(_message, group)
    prompt = orjson.dumps(messages or [_FILLER_MESSAGE])
    if blocks := [block for message in system for block in _blocks(message)]:
        return b'%s,"system":%s' % (prompt, orjson.dumps(blocks))
    return prompt


def _message(message: JsonObject) -> JsonObject:
    blocks = []
    if reasoning := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": ""})
    blocks += _blocks(message)
    blocks += map(_tool_use, message.get("tool_calls") or ())
    role = "system" if message["role"] in _SYSTEM_ROLES else message["role"]
    return {"role": role, "content": _plain(blocks)}


def _blocks(message: JsonObject) -> list[JsonObject]:
    return [
        _image(part["image_url"]["url"]) if part["type"] == "image_url" else part
        for part in portable_parts(message)
    ]


def _plain(blocks: list[JsonObject]) -> str | list[JsonObject]:
    """Return content that is only one text as a string, which every chat template takes."""
    if not blocks:
        return ""
    return blocks[0]["text"] if len(blocks) == 1 and blocks[0]["type"] == "text" else blocks


def _image(url: str) -> JsonObject:
    source = {"type": "url", "url": url}
    head, is_inline, data = url.partition(";base64,")
    if is_inline and head.startswith("data:"):
        source = {"type": "base64", "media_type": head.removeprefix("data:"), "data": data}
    return {"type": "image", "source": source}


def _tool_use(call: JsonObject) -> JsonObject:
    function = call["function"]
    try:
        arguments = orjson.loads(function["arguments"] or "{}")
    except orjson.JSONDecodeError:
        arguments = None
    if not isinstance(arguments, dict):  # A model may have written anything, or been cut off.
        arguments = {"input": function["arguments"]}
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}


def _tool_result(message: JsonObject) -> JsonObject:
    call_id = message.get("tool_call_id") or ""
    return {"type": "tool_result", "tool_use_id": call_id, "content": _plain(_blocks(message))}


def convert_fields(chat_fields: JsonObject) -> JsonObject:
    """Return a recorded request's other fields under the names that this API gives them."""
    fields = portable_fields(chat_fields)
    fields.pop("top_logprobs", None)
    if fields.pop("logprobs", None):
        raise Unsendable("the field logprobs")
    if stop := fields.pop("stop", None):
        fields["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    choice = _tool_choice(fields.pop("tool_choice", None))
    if fields.pop("parallel_tool_calls", None) is False and choice != {"type": "none"}:
        choice = (choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
    if tools := fields.pop("tools", None):
        fields["tools"] = [_tool(tool["function"]) for tool in tools]
        if choice:
            fields["tool_choice"] = choice
    config = {}
    if effort := fields.pop("reasoning_effort", None):
        if effort == "none":
            fields["thinking"] = {"type": "disabled"}
        else:
            config["effort"] = "low" if effort == "minimal" else effort
    response_format = fields.pop("response_format", {})
    if response_format.get("type") in ("json_schema", "json_object"):
        schema = response_format.get("json_schema", {}).get("schema") or {"type": "object"}
        config["format"] = {"type": "json_schema", "schema": schema}
    if config:
        fields["output_config"] = config
    return fields


def _tool(function: JsonObject) -> JsonObject:
    tool = {key: function[key] for key in ("name", "description") if function.get(key)}
    return tool | {"input_schema": function.get("parameters") or {"type": "object"}}


def _tool_choice(choice: Any) -> JsonObject | None:
    if isinstance(choice, dict):
        return {"type": "tool", "name": choice["function"]["name"]}
    return {"type": _TOOL_CHOICES[choice]} if choice else None


class _Output(msgspec.Struct, gc=False):
    """These are the fields of a content block, and of a delta to a block or to the message."""

    text: str | None = None
    thinking: str | None = None
    name: str | None = None  # of the tool that is called
    partial_json: str | None = None
    stop_reason: str | None = None


class _Message(msgspec.Struct, gc=False):
    usage: JsonObject | None = None


class _Event(msgspec.Struct, gc=False):
    type: str | None = None
    message: _Message | str | None = None  # An error may have its text here.
    content_block: _Output | None = None
    delta: _Output | None = None
    usage: JsonObject | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_Event, strict=False)


class MessagesReply(TypedEventReply):
    LAST_EVENT = "message_stop"
    _usage: JsonObject | None = None

    def on_event(self, data: bytes, arrived_ns: int) -> None:
        if data == b"[DONE]" or not (event := self.decode(_DECODER, data)):
            return
        if event.type == "error" or event.error is not None:
            self.fail(ERROR_EVENT, error_message(data))
        elif event.type in ("content_block_delta", "content_block_start"):
            output = event.delta or event.content_block or _Output()
            text = output.text or output.thinking or output.name or output.partial_json
            self.add_text(text, arrived_ns, is_answer=bool(output.text))
        elif event.type == "content_block_stop":
            self.close_block(arrived_ns)
        elif event.type == "message_start" and isinstance(event.message, _Message):
            # The output count in this event is a placeholder, such as 0 or 1.
            self._update_usage((event.message.usage or {}) | {"output_tokens": None}, arrived_ns)
        elif event.type == "message_delta":
            if reason := event.delta and event.delta.stop_reason:
                self.finish(_FINISH_REASONS.get(reason, reason), arrived_ns)
            self._update_usage(event.usage or {}, arrived_ns)
        elif event.type == self.LAST_EVENT:
            self.done_ns = arrived_ns

    def _update_usage(self, usage: JsonObject, arrived_ns: int) -> None:
        self._usage = updated_usage(self._usage or {}, usage)
        self.add_usage(self._usage, arrived_ns)
