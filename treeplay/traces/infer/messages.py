"""Chat messages as token counts and block ids, so that real text shares prefixes like any trace.

Blocks are numbered in the order that they first appear in the corpus. An id therefore says nothing
about its text, and a conversation stays a few runs of ids however long it grows.
"""

import json
import zlib
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from treeplay.traces.blocks import Runs, merge
from treeplay.traces.model import DEFAULT_BLOCK_SIZE, JsonObject
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

BYTES_PER_TOKEN = 4  # the usual figure for English and code
MESSAGE_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Message(Struct, frozen=True):
    json: bytes  # as it is sent
    role: str
    text: bytes  # what a chat template would show of it
    tokens: int
    recorded: bool = True  # False for the place of a reply that the trace does not hold


class MeasuredPrompt(Struct, frozen=True):
    """A list of messages, measured. The tool definitions come first, as in chat templates."""

    tools: Any = None
    messages: int = 0
    tokens: int = 0
    blocks: Runs = ()
    state: int = 0  # a hash of all the text so far


class Meter:
    """Measures the messages of one corpus."""

    def __init__(self, options: ReadOptions) -> None:
        self.block_size = options.block_size or DEFAULT_BLOCK_SIZE
        self._count = options.count_tokens
        self._ids: dict[int, int] = {}
        self._unknown_replies = 0

    @property
    def blocks_seen(self) -> int:
        return len(self._ids)

    def message(self, row: Row) -> Message:
        role = role_of(row)
        if not isinstance(row.get("content"), str | list | None):
            raise row.wrong("content", "a string or a list of parts")
        encoded = json_to_send({**row.value, "role": role}, row)
        return self._measured(encoded, role, _text_of(row.value))

    def unknown_reply(self, tokens: int) -> Message:
        """Each is a new bytes object, by which the replay tells the places of replies apart."""
        self._unknown_replies += 1
        empty = json.dumps({"role": "assistant", "content": ""}).encode()
        return Message(empty, "assistant", b"\0%d" % self._unknown_replies, tokens, recorded=False)

    def prompt(
        self, messages: Sequence[Message], tools: Any, before: MeasuredPrompt | None
    ) -> MeasuredPrompt:
        """`before` measured a prefix of these messages, so only the rest cost anything."""
        new: list[Message] = []
        if before is None or before.tools != tools:
            before = MeasuredPrompt()
            if tools:
                new.append(self._measured(b"", "tools", json.dumps(tools, ensure_ascii=False)))
        new += messages[before.messages :]
        tokens, state, ids = before.tokens, before.state, []
        for message in new:
            state, start = hash((state, message.role)), 0
            first_end = self.block_size - tokens % self.block_size
            for end_tokens in range(first_end, message.tokens + 1, self.block_size):
                end = end_tokens * BYTES_PER_TOKEN
                state, start = hash((state, message.text[start:end])), end
                ids.append((self._ids.setdefault(state, len(self._ids)), 1))
            state = hash((state, message.text[start:]))
            tokens += message.tokens
        blocks = before.blocks[:-1] + merge([*before.blocks[-1:], *ids])
        return MeasuredPrompt(tools, len(messages), tokens, blocks, state)

    def _measured(self, encoded: bytes, role: str, text: str) -> Message:
        data = text.encode(errors="replace")
        estimate = -(-len(data) // BYTES_PER_TOKEN)
        tokens = self._count([data.decode()])[0] if self._count else estimate
        return Message(encoded, role, data, tokens)


def role_of(row: Row) -> str:
    role = row.required(row.text, "role").strip().lower()
    if role not in MESSAGE_ROLES:
        raise row.wrong("role", f"one of {', '.join(MESSAGE_ROLES)}")
    return role


def json_to_send(value: Any, row: Row) -> bytes:
    try:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise Malformed(row.origin, "it holds NaN or Infinity; write a number or null") from None
    return text.encode(errors="replace")  # no tokenizer takes half a surrogate pair


def _text_of(message: JsonObject) -> str:
    content = message.get("content")
    calls = message.get("tool_calls")
    pieces = [message.get("reasoning_content") or message.get("reasoning")]
    pieces += map(_text_of_part, content) if isinstance(content, list) else [content]
    for call in calls if isinstance(calls, list) else []:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict):
            pieces += [function.get("name"), function.get("arguments")]
    return "".join(str(piece) for piece in pieces if piece)


def _text_of_part(part: Any) -> Any:
    """What an image costs depends on the model, so it only marks its place."""
    if isinstance(part, dict) and part.get("text") is None:
        return f"<{zlib.crc32(json.dumps(part, sort_keys=True).encode()):08x}>"
    return part["text"] if isinstance(part, dict) else part
