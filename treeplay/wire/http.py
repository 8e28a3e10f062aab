"""One HTTP response: reads and their times in; its body, or what broke it, goes to a Reply."""

import zlib
from typing import Any

import httptools

from treeplay.traces.read.compression import zstd
from treeplay.wire.reply import CUT_SHORT, MALFORMED, TOO_LARGE, Reply

CONNECTION_LOST = "connection lost"

_MOST_HEADER_BYTES = 1 << 20
_MOST_INFLATED_BYTES = 64 << 20  # from one read
_ENCODINGS = (b"gzip", b"deflate", b"zstd")


class HttpResponse:
    """The parser calls the `on_` methods."""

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
        self._parser.set_dangerous_leniencies(  # as other clients are
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def feed(self, reads: list[tuple[int, bytes]]) -> None:
        try:
            for self._arrived_ns, data in reads:
                self._bytes_outside_body += len(data)
                self._parser.feed_data(data)
            if self._bytes_outside_body > _MOST_HEADER_BYTES:
                raise httptools.HttpParserError("its headers do not end")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            why = error.__context__ or error  # the parser wraps what a callback raises
            after = f"the body broke after {self.reply.chunks} chunks"
            self._break(MALFORMED, f"{after if self.status else 'not HTTP'}: {why}")

    def release(self) -> None:
        """The parser and this object hold each other, and workers seldom collect garbage."""
        del self._parser

    def end(self, error: Exception | None) -> None:
        """The connection has closed."""
        if self.status and not self.is_chunked and b"content-length" not in self._headers:
            if error and self.reply.done_ns is None:
                self.reply.fail(CONNECTION_LOST, str(error))
            self.is_over = True  # such a body ends with its connection
        closed = f"the connection closed after {self.reply.chunks} chunks"
        self._break(CONNECTION_LOST, closed if self.status else str(error or "Server disconnected"))

    def _break(self, cause: str, message: str) -> None:
        if not self.is_over and self.reply.done_ns is None:
            self.reply.fail(CUT_SHORT if self.status else cause, message)
        self.is_over, self.leaves_connection_open = True, False

    def on_message_begin(self) -> None:
        if self.is_over:
            raise httptools.HttpParserError("a second response")
        self.reason, self._headers = b"", {}

    def on_status(self, reason: bytes) -> None:
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.strip().lower()

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200 or status == 101:  # another 1xx comes before the response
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
            inflated = self._inflater.decompress(data, _MOST_INFLATED_BYTES)
            self.reply.feed(inflated, self._arrived_ns)
            if len(inflated) == _MOST_INFLATED_BYTES:
                self.reply.fail(TOO_LARGE, f"over {len(inflated) >> 20} MB from one read")
            data = self._inflater.unused_data

    def on_message_complete(self) -> None:
        if self.status:
            self.is_over, self.leaves_connection_open = True, self._parser.should_keep_alive()


def _inflater_for(encoding: bytes, opening: bytes) -> Any:
    if encoding == b"zstd":
        return zstd.ZstdDecompressor()
    lacks_header = encoding == b"deflate" and opening[0] & 0xF != zlib.DEFLATED
    return zlib.decompressobj(-zlib.MAX_WBITS if lacks_header else 32 + zlib.MAX_WBITS)
