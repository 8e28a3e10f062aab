"""This module parses one HTTP response from timestamped reads, and feeds its body to a `Reply`."""

import zlib
from typing import Any

import httptools

from treeplay.traces.read.compression import zstd
from treeplay.wire.reply import MALFORMED, STREAM_BROKEN, TOO_LARGE, Reply

CONNECTION_LOST = "connection lost"

_MAX_HEADER_BYTES = 1 << 20
_MAX_INFLATED_BYTES = 64 << 20  # from one read
_ENCODINGS = (b"gzip", b"deflate", b"zstd")


class HttpResponse:
    """The httptools parser calls this class's `on_` methods as it reads the response."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.status: int | None = None
        self.reason = b""
        self.is_chunked = self.is_over = self.leaves_connection_open = False
        self._headers: dict[bytes, bytes] = {}
        self._encoding: bytes | None = None
        self._inflater: Any = None
        self._arrived_ns = self._bytes_outside_body = 0
        self._parser = httptools.HttpResponseParser(self)
        # Accept the same sloppy responses that other HTTP clients accept.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def feed(self, reads: list[tuple[int, bytes]]) -> None:
        try:
            for arrived_ns, data in reads:
                self._arrived_ns = arrived_ns  # The parser's callbacks give each chunk this time.
                self._bytes_outside_body += len(data)
                self._parser.feed_data(data)
            if self._bytes_outside_body > _MAX_HEADER_BYTES:
                raise httptools.HttpParserError("its headers do not end")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            detail = error.__context__ or error  # The parser wraps what a callback raises.
            if self.status:
                self._abort(MALFORMED, f"the body broke after {self.reply.chunks} chunks: {detail}")
            else:
                self._abort(MALFORMED, f"not HTTP: {detail}")

    def release(self) -> None:
        """Break the reference cycle with the parser, because workers seldom collect garbage."""
        del self._parser

    def end(self, error: Exception | None) -> None:
        """Finish the response after its connection has closed."""
        if self.status and not self.is_chunked and b"content-length" not in self._headers:
            if error and self.reply.done_ns is None:
                self.reply.fail(CONNECTION_LOST, str(error))
            self.is_over = True  # A body with no length or chunking ends with its connection.
        if self.status:
            self._abort(CONNECTION_LOST, f"the connection closed after {self.reply.chunks} chunks")
        else:
            self._abort(CONNECTION_LOST, str(error or "Server disconnected"))

    def _abort(self, cause: str, message: str) -> None:
        """Fail an unfinished reply. Once the headers have arrived, the cause is `STREAM_BROKEN`."""
        if not self.is_over and self.reply.done_ns is None:
            self.reply.fail(STREAM_BROKEN if self.status else cause, message)
        self.is_over = True
        self.leaves_connection_open = False

    def on_message_begin(self) -> None:
        if self.is_over:
            raise httptools.HttpParserError("a second response")
        self.reason = b""
        self._headers = {}

    def on_status(self, reason: bytes) -> None:
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.strip().lower()

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200 or status == 101:  # Any other 1xx precedes the real response.
            self.status = status
            self.is_chunked = self._headers.get(b"transfer-encoding", b"").endswith(b"chunked")
            if (encoding := self._headers.get(b"content-encoding")) in _ENCODINGS:
                self._encoding = encoding
            elif encoding == b"br":
                self.reply.fail(MALFORMED, "Content-Encoding is br, though none was asked for")

    def on_body(self, data: bytes) -> None:
        self._bytes_outside_body = 0
        if not self._encoding:
            return self.reply.feed(data, self._arrived_ns)
        while data and not self.reply.failure:
            if self._inflater is None or self._inflater.eof:
                self._inflater = _inflater_for(self._encoding, data)
            inflated = self._inflater.decompress(data, _MAX_INFLATED_BYTES)
            self.reply.feed(inflated, self._arrived_ns)
            if len(inflated) == _MAX_INFLATED_BYTES:
                self.reply.fail(TOO_LARGE, f"over {len(inflated) >> 20} MB from one read")
            data = self._inflater.unused_data

    def on_message_complete(self) -> None:
        if self.status:
            self.is_over = True
            self.leaves_connection_open = self._parser.should_keep_alive()


def _inflater_for(encoding: bytes, first_bytes: bytes) -> Any:
    if encoding == b"zstd":
        return zstd.ZstdDecompressor()
    lacks_header = encoding == b"deflate" and first_bytes[0] & 0xF != zlib.DEFLATED
    return zlib.decompressobj(-zlib.MAX_WBITS if lacks_header else 32 + zlib.MAX_WBITS)
