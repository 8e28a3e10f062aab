"""From the bytes of a request and its response to a line of the recording."""

import json
import os
import zlib
from typing import Any

import brotli
import msgspec
from msgspec import Struct

from treeplay.record.hashing import Hasher, RecentPrompts
from treeplay.record.notices import RequestSeen, ResponseSeen
from treeplay.traces.chat.bodies import ChatBody, chat_body
from treeplay.traces.chat.history import role_of
from treeplay.traces.chat.replies import LoggedReply, is_stream, reply_of
from treeplay.traces.chat.senders import sent_by
from treeplay.traces.formats.gateways.recording import VERSION, RecordedLine
from treeplay.traces.infer.messages import json_to_send, pieces_of, tool_pieces
from treeplay.traces.infer.prompts import Piece
from treeplay.traces.read.compression import zstd
from treeplay.traces.read.rows import Malformed, Row

_MOST_INFLATED_BYTES = 2**29


class PendingLine(Struct):
    number: int
    line: RecordedLine
    body: ChatBody | None = None  # held only where the text is kept
    reply: Row | None = None
    prefixes: list[int] = []  # a hash of each beginning of the prompt
    problem: Exception | None = None  # with the request, which matters only if it succeeds


class LineMaker:
    def __init__(self, keeps_text: bool) -> None:
        self._keeps_text = keeps_text
        self._hasher, self._recent = Hasher(), RecentPrompts()
        self._session = os.urandom(4).hex()  # a file may hold several

    def begin(self, asked: RequestSeen) -> PendingLine:
        line = RecordedLine(
            treeplay_recording=VERSION,
            id=self._id_of(asked.number),
            timestamp=round(asked.unix_s, 6),
            latency_s=0.0,
            api=asked.api,
        )
        pending = PendingLine(asked.number, line)
        try:
            self._read_request(asked, pending)
        except (Malformed, ValueError, RecursionError) as error:
            pending.problem = error
        return pending

    def finish(self, pending: PendingLine, answered: ResponseSeen) -> RecordedLine:
        line = pending.line
        line.status, line.latency_s = answered.status, round(answered.latency_s, 6)
        line.first_byte_s = answered.first_byte_s and round(answered.first_byte_s, 6)
        reply = _reply_in(answered) if answered.status == 200 else LoggedReply(has_failed=True)
        line.failed = reply.has_failed
        if pending.problem and not line.failed:
            raise pending.problem
        usage, pending.reply = reply.usage, reply.message
        line.prompt_tokens, line.completion_tokens = usage.prompt, usage.output
        line.cached_tokens = usage.cached
        if line.api == "responses":
            line.response_id = self._hasher.name(reply.id)
        if reply.message and not self._keeps_text:
            line.reply = list(map(self._hasher.piece, _pieces([reply.message])))
        return line

    def encode(self, pending: PendingLine) -> bytes:
        line, body = pending.line, pending.body
        if not self._keeps_text:
            return msgspec.json.encode(line) + b"\n"
        request: dict[str, Any] = {"model": line.model, "messages": []}
        if body:
            request |= {**body.fields, "max_tokens": body.limit}
            request["system"] = body.system[0].get("content") if body.system else None
            request["messages"] = [row.value for row in body.messages]
            request |= {
                "previous_response_id": line.previous_response_id,
                "store": body.may_be_stored,
            }
        choices = [{"message": pending.reply.value}] if pending.reply else []
        response = {"id": line.response_id, "choices": choices, "error": line.failed or None}
        value = msgspec.to_builtins(line) | {"request": request, "response": response}
        return json_to_send(value, Row(value, "")) + b"\n"

    def remember(self, pending: PendingLine) -> None:
        """Once its line is in the file, later lines may go on from it."""
        self._recent.add(pending.prefixes, pending.number)

    def _id_of(self, number: int) -> str:
        return f"{self._session}-{number}"

    def _read_request(self, asked: RequestSeen, pending: PendingLine) -> None:
        value = json.loads(_inflated(asked.body, asked.encoding))
        row = Row(value if isinstance(value, dict) else {}, "request")
        line, name = pending.line, self._hasher.name
        sender, body = sent_by(asked.headers, row), chat_body(row, is_lenient=True)
        line.session_id, line.model = name(sender.session), name(row.label("model")) or ""
        line.agent_id, line.parent_agent_id = name(sender.agent), name(sender.parent)
        line.previous_response_id = name(body.previous_id)
        if self._keeps_text:
            pending.body = body
            return
        pieces = [*tool_pieces(body.fields.get("tools")), *_pieces([*body.system, *body.messages])]
        pending.prefixes, earlier = self._recent.find(pieces)
        if earlier:
            number, shared = earlier
            line.extends, pieces = (self._id_of(number), shared), pieces[shared:]
        line.pieces = list(map(self._hasher.piece, pieces))


def _pieces(messages: list[Row]) -> list[Piece]:
    return [piece for row in messages for piece in pieces_of(row.value, role_of(row))]


def _reply_in(answered: ResponseSeen) -> LoggedReply:
    text = _inflated(answered.body, answered.encoding).decode("utf-8-sig", "replace")
    reply = reply_of(text if is_stream(text) or text.lstrip().startswith("{") else None, "response")
    reply.has_failed |= not (reply.message or reply.usage.prompt)
    return reply


def _inflated(body: bytes, encoding: str) -> bytes:
    """Of a stream that was cut off, as much as came."""
    match encoding.strip().lower():
        case "gzip" | "x-gzip" | "deflate":
            return zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(body, _MOST_INFLATED_BYTES)
        case "zstd":
            return bytes(zstd.ZstdDecompressor().decompress(body, _MOST_INFLATED_BYTES))
        case "br":
            return bytes(brotli.Decompressor().process(body))
    return body
