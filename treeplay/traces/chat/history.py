"""Convert a list of messages or Responses items to chat messages.

A valid chat message is kept byte for byte. Any other is converted, or its row is malformed:

- Reasoning becomes `reasoning_content`.
- Tool calls become `tool_calls`, with their arguments as a JSON string.
- A tool result becomes a `tool` message. One with no id answers the oldest unanswered call.
- Consecutive Responses items of one reply are joined into one assistant message.
"""

from collections import deque
from collections.abc import Iterable

from treeplay.traces.chat.output import reasoning_in
from treeplay.traces.chat.parts import TOOL_RESULT_TYPES, MessageParts, is_chat_part
from treeplay.traces.chat.tools import chat_call, is_chat_call
from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Malformed, Row

MESSAGE_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_CONTENT_FIELDS = ("content", "parts", "text", "value")
_ROLE_ALIASES = {"human": "user", "ai": "assistant", "model": "assistant", "gpt": "assistant"}


def role_of(row: Row) -> str:
    role = row.required(row.text, "role").strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in MESSAGE_ROLES:
        raise row.value_error("role", f"one of {', '.join(MESSAGE_ROLES)}")
    return role


def chat_messages(rows: Iterable[Row], is_lenient: bool = False) -> list[Row]:
    """Return the rows as chat messages. With `is_lenient`, unknown content is taken as text."""
    history = _ChatHistory(is_lenient)
    for row in rows:
        history.add(row)
    return history.messages


class _ChatHistory:
    def __init__(self, is_lenient: bool) -> None:
        self.messages: list[Row] = []
        self._is_lenient = is_lenient
        self._unanswered_call_ids: deque[str] = deque()
        self._call_count = 0
        self._open_reply: JsonObject | None = None  # the Responses API splits a reply into items

    def add(self, row: Row) -> None:
        kind = row.get("type")
        is_item = kind == "message" or (isinstance(kind, str) and row.get("role") is None)
        if is_item and row.get("role") is None and kind != "message":
            role = "user" if row.value["type"] in TOOL_RESULT_TYPES else "assistant"
            row = Row({"role": role, "content": [row.value]}, row.origin, row.path)
        role = role_of(row)
        if is_item or not self._is_valid(row.value, role):
            self._convert(row, role, is_item)
            return
        self._open_reply = None
        self.messages.append(row)
        if role == "assistant":
            self._unanswered_call_ids = deque(call["id"] for call in row.get("tool_calls") or ())
        elif role == "tool":
            self._mark_answered(row.get("tool_call_id"))

    def _is_valid(self, message: JsonObject, role: str) -> bool:
        content, calls = message.get("content"), message.get("tool_calls")
        if calls and not (isinstance(calls, list) and all(map(is_chat_call, calls))):
            return False
        if role == "tool" and not message.get("tool_call_id") and self._unanswered_call_ids:
            return False
        if content is None:
            return role == "assistant" and not any(map(message.get, _CONTENT_FIELDS))
        return isinstance(content, str) or (
            isinstance(content, list) and all(map(is_chat_part, content))
        )

    def _convert(self, row: Row, role: str, is_item: bool) -> None:
        if role != "assistant" and row.value.keys().isdisjoint(_CONTENT_FIELDS):
            raise Malformed(row.origin, f"{row.path}content is missing", "add it")
        parts = MessageParts(row, _CONTENT_FIELDS, self._is_lenient)
        for call_id, result in parts.results:
            self._add_result(row, call_id, result)
        if role == "assistant":
            self._add_reply(row, parts, is_item)
        elif parts.calls:
            raise row.value_error("role", "assistant, as the message calls a tool")
        elif role == "tool" and not parts.results:
            self._add_result(row, row.identifier("tool_call_id"), parts.text)
        elif parts.visible or not parts.results:
            role = {"developer": "system", "tool": "user"}.get(role, role)
            self._append(row, {"role": role, "content": parts.content})

    def _add_result(self, row: Row, call_id: str | None, result: str) -> None:
        call_id = self._mark_answered(call_id)
        self._append(row, {"role": "tool", "tool_call_id": call_id, "content": result})

    def _add_reply(self, row: Row, parts: MessageParts, is_item: bool) -> None:
        reply = self._open_reply if is_item else None
        if reply is None:
            reply = {"role": "assistant", "content": ""}
            self._append(row, reply)
            self._unanswered_call_ids.clear()
        self._open_reply = reply if is_item else None
        reply["content"] += parts.text
        if reasoning := "".join([reasoning_in(row.value), *parts.reasoning]):
            reply["reasoning_content"] = reply.get("reasoning_content", "") + reasoning
        tool_calls = row.embedded_objects("tool_calls") if row.get("tool_calls") else []
        for call in (*parts.calls, *tool_calls):
            self._call_count += 1
            if self._is_lenient and not (call.inner("function") or call).get("name"):
                call = Row({"id": call.get("id"), "name": "", "arguments": call.value}, call.origin)
            reply.setdefault("tool_calls", []).append(chat_call(call, f"call_{self._call_count}"))
            self._unanswered_call_ids.append(reply["tool_calls"][-1]["id"])

    def _append(self, row: Row, message: JsonObject) -> None:
        self._open_reply = None
        self.messages.append(Row(message, row.origin, row.path))

    def _mark_answered(self, call_id: str | None) -> str:
        """Mark a tool call as answered, and return its id. With no id, take the oldest call."""
        unanswered = self._unanswered_call_ids
        if not call_id:
            return unanswered.popleft() if unanswered else f"call_{self._call_count}"
        if call_id in unanswered:
            unanswered.remove(call_id)
        return call_id
