"""Build a line of the recording from the bytes of a request and its response.

By default a line holds no text. Names and prompt pieces are written as keyed hashes, and only
sizes, times and counts are in the clear. With `--keep-text`, a line holds the request and the
reply, converted to chat completions. Headers are never written.

A request that failed or was interrupted is recorded as failed, and is not replayed.
"""

import hashlib
import json
import os
import zlib
from array import array
from itertools import accumulate
from typing import Any

import brotli
import msgspec
from msgspec import Struct

from treeplay.record.events import RequestEvent, ResponseEvent
from treeplay.traces.chat.bodies import ChatBody, chat_body
from treeplay.traces.chat.history import role_of
from treeplay.traces.chat.replies import LoggedReply, is_stream, reply_of
from treeplay.traces.chat.senders import sender_of
from treeplay.traces.formats.gateways.recording import VERSION, HashedPiece, RecordedLine
from treeplay.traces.infer.messages import json_to_send, pieces_of, tool_pieces
from treeplay.traces.infer.prompts import HASH_BYTES, HASHED_BLOCK_BYTES, Piece
from treeplay.traces.read.compression import zstd
from treeplay.traces.read.rows import Malformed, Row

_MAX_DECOMPRESSED_BYTES = 2**29


class Hasher:
    """A hasher has a random key that is never written, so nobody can test a guess at the text.

    Each launch of the proxy has a new key, so a session that spans a restart becomes two.
    """

    def __init__(self) -> None:
        self._key = os.urandom(32)

    def hash_name(self, text: str | None) -> str | None:
        if not text:
            return None
        return hashlib.blake2b(
            text.encode(errors="replace"), key=self._key, digest_size=8
        ).hexdigest()

    def hash_piece(self, piece: Piece) -> HashedPiece:
        """Hash each block of a piece together with all before it, so that repeats do not show."""
        state = hashlib.blake2b(key=self._key, digest_size=HASH_BYTES)
        hashes = []
        for start in range(0, piece.size, HASHED_BLOCK_BYTES):
            state.update(piece.body[start : start + HASHED_BLOCK_BYTES])
            hashes.append(state.digest())
        return HashedPiece(piece.kind, piece.size, b"".join(hashes), piece.media)


class RecentPrompts:
    """This fixed-size hash table maps a prompt prefix to the first request that had it.

    If a collision evicts a prefix, the only cost is that its pieces are written again.
    """

    def __init__(self, slots: int = 2**18) -> None:
        self._prefix_hashes = array("q", [0]) * slots
        self._request_numbers = array("q", [0]) * slots

    def find(self, pieces: list[Piece]) -> tuple[list[int], tuple[int, int] | None]:
        """Return the hash of each prefix of a prompt, and the longest prefix that is known.

        That prefix is given as a request's number and a count of pieces, or is None.
        """
        _, *hashes = accumulate(pieces, lambda prefix, piece: hash((prefix, piece)), initial=0)
        for count in range(len(hashes), 0, -1):
            slot = hashes[count - 1] % len(self._prefix_hashes)
            if self._prefix_hashes[slot] == hashes[count - 1]:
                return hashes, (self._request_numbers[slot], count)
        return hashes, None

    def add(self, prefix_hashes: list[int], request_number: int) -> None:
        for prefix_hash in prefix_hashes:
            slot = prefix_hash % len(self._prefix_hashes)
            if self._prefix_hashes[slot] != prefix_hash:
                self._prefix_hashes[slot] = prefix_hash
                self._request_numbers[slot] = request_number


class PendingLine(Struct):
    """A pending line belongs to a request whose line has not been written yet."""

    number: int
    line: RecordedLine
    body: ChatBody | None = None  # only with --keep-text
    reply: Row | None = None
    prefix_hashes: list[int] = []
    error: Exception | None = None  # from parsing the request; raised only if the request succeeds


class LineBuilder:
    def __init__(self, keeps_text: bool) -> None:
        self._keeps_text = keeps_text
        self._hasher = Hasher()
        self._recent_prompts = RecentPrompts()
        self._launch_id = os.urandom(4).hex()  # several launches may append to one file

    def begin(self, request: RequestEvent) -> PendingLine:
        line = RecordedLine(
            treeplay_recording=VERSION,
            id=self._id_of(request.number),
            timestamp=round(request.unix_s, 6),
            latency_s=0.0,
            api=request.api,
        )
        pending = PendingLine(request.number, line)
        try:
            self._read_request(request, pending)
        except (Malformed, ValueError, RecursionError) as error:
            pending.error = error
        return pending

    def finish(self, pending: PendingLine, response: ResponseEvent) -> RecordedLine:
        line = pending.line
        line.status = response.status
        line.latency_s = round(response.latency_s, 6)
        if response.first_byte_s is not None:
            line.first_byte_s = round(response.first_byte_s, 6)
        reply = _reply_in(response) if response.status == 200 else LoggedReply(has_failed=True)
        line.failed = reply.has_failed
        if pending.error and not line.failed:
            raise pending.error
        pending.reply = reply.message
        line.prompt_tokens = reply.usage.prompt
        line.completion_tokens = reply.usage.output
        line.cached_tokens = reply.usage.cached
        if line.api == "responses":
            line.response_id = self._hasher.hash_name(reply.id)
        if reply.message and not self._keeps_text:
            line.reply = list(map(self._hasher.hash_piece, _pieces([reply.message])))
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
        """Let later lines extend this one. Call this only once the line is in the file."""
        self._recent_prompts.add(pending.prefix_hashes, pending.number)

    def _id_of(self, number: int) -> str:
        return f"{self._launch_id}-{number}"

    def _read_request(self, request: RequestEvent, pending: PendingLine) -> None:
        value = json.loads(_decompress(request.body, request.encoding))
        row = Row(value if isinstance(value, dict) else {}, "request")
        line = pending.line
        sender = sender_of(request.headers, row)
        body = chat_body(row, is_lenient=True)
        line.model = self._hasher.hash_name(row.identifier("model")) or ""
        line.session_id = self._hasher.hash_name(sender.session)
        line.agent_id = self._hasher.hash_name(sender.agent)
        line.parent_agent_id = self._hasher.hash_name(sender.parent)
        line.previous_response_id = self._hasher.hash_name(body.previous_id)
        if self._keeps_text:
            pending.body = body
            return
        pieces = [*tool_pieces(body.fields.get("tools")), *_pieces([*body.system, *body.messages])]
        pending.prefix_hashes, earlier = self._recent_prompts.find(pieces)
        if earlier:
            number, shared = earlier
            line.extends = (self._id_of(number), shared)
            pieces = pieces[shared:]
        line.pieces = list(map(self._hasher.hash_piece, pieces))


def _pieces(messages: list[Row]) -> list[Piece]:
    return [piece for row in messages for piece in pieces_of(row.value, role_of(row))]


def _reply_in(response: ResponseEvent) -> LoggedReply:
    text = _decompress(response.body, response.encoding).decode("utf-8-sig", "replace")
    reply = reply_of(text if is_stream(text) or text.lstrip().startswith("{") else None, "response")
    reply.has_failed |= not (reply.message or reply.usage.prompt)
    return reply


def _decompress(body: bytes, encoding: str) -> bytes:
    """Return the decompressed body, or as much of it as arrived if the stream was cut off."""
    match encoding.strip().lower():
        case "gzip" | "x-gzip" | "deflate":
            return zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(body, _MAX_DECOMPRESSED_BYTES)
        case "zstd":
            return bytes(zstd.ZstdDecompressor().decompress(body, _MAX_DECOMPRESSED_BYTES))
        case "br":
            return bytes(brotli.Decompressor().process(body))
    return body
