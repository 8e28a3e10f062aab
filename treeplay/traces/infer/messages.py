"""This module gives chat messages token counts and block ids, like those of any other trace.

Two prompts share a block when all text and roles up to the block's end are equal, even across
sessions. Without a tokenizer, a token is estimated as four bytes of UTF-8.

Blocks are numbered in the order in which they first appear in the trace set. An id therefore
reveals nothing about its text, and a conversation stays a few ranges of ids however long it grows.
"""

import json
import zlib
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from treeplay.traces.blocks import IdRanges, merge
from treeplay.traces.chat.history import role_of
from treeplay.traces.chat.output import other_answer_in, reasoning_in
from treeplay.traces.infer.prompts import BYTES_PER_TOKEN, REASONING, TOOL, Piece
from treeplay.traces.model import DEFAULT_BLOCK_SIZE, JsonObject
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

# The model never sees the values under these keys as text.
_INVISIBLE_KEYS = {
    *("type", "role", "id", "call_id", "tool_use_id", "status", "phase", "caller", "cache_control"),
    *("signature", "encrypted_content", "data", "source", "image_url"),
}


class Message(Struct, frozen=True):
    json: bytes  # the encoded message, as it is sent
    role: str
    text: bytes  # the text that a chat template would render
    tokens: int
    recorded: bool = True  # This is false for a placeholder of a reply that the trace lacks.
    pieces: tuple[Piece, ...] = ()


class MeasuredPrompt(Struct, frozen=True):
    """This holds a prompt's size and blocks. Tools come first, as in chat templates."""

    tools: Any = None
    messages: int = 0  # the number of messages
    tokens: int = 0
    blocks: IdRanges = ()
    text_hash: int = 0  # a hash of all the text so far


class PromptMeter:
    """A prompt meter measures the messages and prompts of one trace set."""

    def __init__(self, options: ReadOptions) -> None:
        self.block_size = options.block_size or DEFAULT_BLOCK_SIZE
        self.options = options
        self._count_tokens = options.count_tokens
        self._ids: dict[int, int] = {}
        self._unknown_replies = 0

    @property
    def blocks_seen(self) -> int:
        return len(self._ids)

    def message(self, row: Row) -> Message:
        role = role_of(row)
        if not isinstance(row.get("content"), str | list | None):
            raise row.type_error("content", "a string or a list of parts")
        encoded = json_to_send({**row.value, "role": role}, row)
        return self._measured(encoded, role, pieces_of(row.value, role))

    def unknown_reply(self, tokens: int) -> Message:
        """Return a placeholder for a reply that the trace lacks.

        Each placeholder has a new bytes object, because the replay tells them apart by identity.
        """
        self._unknown_replies += 1
        empty = json.dumps({"role": "assistant", "content": ""}).encode()
        return Message(empty, "assistant", b"\0%d" % self._unknown_replies, tokens, recorded=False)

    def prompt(
        self, messages: Sequence[Message], tools: Any, before: MeasuredPrompt | None
    ) -> MeasuredPrompt:
        """Measure a prompt. `before` covers its first messages, so only the rest are hashed."""
        new: list[Message] = []
        if before is None or before.tools != tools:
            before = MeasuredPrompt()
            if tools:
                tools_piece = _piece(TOOL, json.dumps(tools, ensure_ascii=False))
                new.append(self._measured(b"", "tools", (tools_piece,)))
        new += messages[before.messages :]
        tokens = before.tokens
        text_hash = before.text_hash
        ids = []
        for message in new:
            text_hash = hash((text_hash, message.role))
            start = 0
            first_end = self.block_size - tokens % self.block_size
            for end_tokens in range(first_end, message.tokens + 1, self.block_size):
                end = end_tokens * BYTES_PER_TOKEN
                text_hash = hash((text_hash, message.text[start:end]))
                start = end
                ids.append((self._ids.setdefault(text_hash, len(self._ids)), 1))
            text_hash = hash((text_hash, message.text[start:]))
            tokens += message.tokens
        blocks = before.blocks[:-1] + merge([*before.blocks[-1:], *ids])
        return MeasuredPrompt(tools, len(messages), tokens, blocks, text_hash)

    def _measured(self, encoded: bytes, role: str, pieces: tuple[Piece, ...]) -> Message:
        data = b"".join([piece.body for piece in pieces])
        tokens = (
            self._count_tokens([data.decode()])[0]
            if self._count_tokens
            else estimated_tokens(len(data))
        )
        return Message(encoded, role, data, tokens, pieces=pieces)


def estimated_tokens(text_bytes: int) -> int:
    return (text_bytes + BYTES_PER_TOKEN - 1) // BYTES_PER_TOKEN


def estimate_visible_tokens(value: Any) -> int:
    """Estimate the tokens of any JSON value from those of its strings that a model would see."""
    return estimated_tokens(_visible_bytes(value))


def _visible_bytes(value: Any) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(
            _visible_bytes(item) for key, item in value.items() if key not in _INVISIBLE_KEYS
        )
    return sum(map(_visible_bytes, value)) if isinstance(value, list) else 0


def pieces_of(message: JsonObject, role: str) -> tuple[Piece, ...]:
    """Return the pieces that a chat template would render: any reasoning, then the message."""
    content = message.get("content")
    if isinstance(content, list):
        texts = list(map(_text_of_part, content))
        media = sum(map(_is_media, content))
    else:
        texts = [content]
        media = 0
    calls = message.get("tool_calls")
    if isinstance(calls, list):
        for call in calls:
            function = call.get("function") if isinstance(call, dict) else None
            if isinstance(function, dict):
                texts += [function.get("name"), function.get("arguments")]
    texts.append(other_answer_in(message))
    piece = _piece(role, "".join(str(text) for text in texts if text), media)
    reasoning = reasoning_in(message)
    return (_piece(REASONING, reasoning), piece) if reasoning else (piece,)


def tool_pieces(tools: Any) -> list[Piece]:
    definitions = (tool.get("function", tool) for tool in tools or ())
    return [_piece(TOOL, json.dumps(tool, ensure_ascii=False)) for tool in definitions]


def _piece(kind: str, text: str, media: int = 0) -> Piece:
    body = text.encode(errors="replace")
    return Piece(kind, body, len(body), media=media)


def json_to_send(value: Any, row: Row) -> bytes:
    try:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise Malformed(row.origin, "it holds NaN or Infinity", "write a number or null") from None
    return text.encode(errors="replace")  # No tokenizer accepts an unpaired surrogate.


def has_media(message: Row) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(map(_is_media, content))


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and part.get("text") is None


def _text_of_part(part: Any) -> Any:
    """Return a part's text. An image becomes a short checksum, as its cost depends on the model."""
    if _is_media(part):
        fields = {key: item for key, item in part.items() if key != "cache_control"}
        return f"<{zlib.crc32(json.dumps(fields, sort_keys=True).encode()):08x}>"
    return part["text"] if isinstance(part, dict) else part
