"""Copy one request and its response for the recording, without delaying either.

A `POST` to chat completions, completions, Messages, Responses or `/responses/compact` is recorded.
Every other request is only relayed.
"""

import re
import time

import httptools

from treeplay.record.events import RequestEvent, ResponseEvent
from treeplay.record.writer_link import WriterLink
from treeplay.traces.chat.senders import SENDER_HEADERS

_RECORDED_ROUTE = re.compile(
    rb"[^?]*?/(chat/completions|completions|messages|responses(?:/compact)?)/?(?:\?|$)"
)
# Gemini, Vertex AI, Bedrock, Ollama and SGLang's native API generate text at these routes.
_UNSUPPORTED_ROUTE = re.compile(
    rb"[^?]*(:(stream)?(generateContent|rawPredict)|/invoke(-with-response-stream)?"
    rb"|/converse(-stream)?|/api/chat|/generate)/?(\?|$)",
    re.IGNORECASE,
)
# treeplay sends probes with these ids before a run, and they are not part of the workload.
_PROBE_REQUEST_ID = re.compile(rb"(preflight|sizing)-\d+-[0-9a-f]{12}")
_MAX_BODY_BYTES = 256 * 2**20


def api_of(method: bytes, target: bytes, headers: list[tuple[bytes, bytes]]) -> str | None:
    """Return the request's API, or None if it is not recorded, like a model list or token count."""
    route = _RECORDED_ROUTE.match(target) if method == b"POST" else None
    ids = (value for name, value in headers if name.lower() == b"x-request-id")
    if route is None or any(map(_PROBE_REQUEST_ID.fullmatch, ids)):
        return None
    return route[1].decode().partition("/")[0]


def is_unsupported_model_call(method: bytes, target: bytes) -> bool:
    """Return whether this is a call to a model that cannot be recorded."""
    return method == b"POST" and bool(_UNSUPPORTED_ROUTE.match(target))


class Tap:
    """A tap collects one request and its response, and sends both to the writer."""

    def __init__(self, link: WriterLink, api: str, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_ended = False
        self._link = link
        self._api = api
        self._headers = headers
        self._number = link.next_number()
        self._unix_s = time.time()
        self._start_s = time.monotonic()
        self._request_chunks: list[bytes] | None = []  # None once the writer has the request
        self._response_chunks: list[bytes] = []
        self._body_bytes = 0
        self._status: int | None = None
        self._encoding = ""
        self._first_byte_s: float | None = None
        self._read_s = self._last_byte_s = self._start_s
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(lenient_headers=True)

    def add_to_request(self, body: bytes) -> None:
        if self._request_chunks is not None:
            self._append_within_limit(self._request_chunks, body)

    def add_to_response(self, data: bytes, read_s: float) -> None:
        self._read_s = read_s
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.end()
        if self._response_chunks and not self.has_ended:
            self._send_request()

    def end(self) -> None:
        """Send the response to the writer, which decides whether it is complete or was cut off."""
        if self.has_ended:
            return
        self.has_ended = True
        self._send_request()
        first_byte_s = None if self._first_byte_s is None else self._first_byte_s - self._start_s
        end_s = self._last_byte_s if self._response_chunks else time.monotonic()
        latency_s = end_s - self._start_s
        body = b"".join(self._response_chunks)
        self._response_chunks = []
        self._link.send(
            ResponseEvent(self._number, self._status, first_byte_s, latency_s, self._encoding, body)
        )

    def release(self) -> None:
        """End the tap, and break the reference cycle between it and its parser."""
        self.end()
        del self._parser

    def _append_within_limit(self, chunks: list[bytes], body: bytes) -> None:
        self._body_bytes += len(body)
        if self._body_bytes <= _MAX_BODY_BYTES:
            chunks.append(body)

    def _send_request(self) -> None:
        if self._request_chunks is None:
            return
        body = b"".join(self._request_chunks)
        self._request_chunks = None
        headers = {
            key.decode("latin-1").lower(): value.decode("latin-1") for key, value in self._headers
        }
        sender_headers = {name: headers[name] for name in SENDER_HEADERS & headers.keys()}
        encoding = headers.get("content-encoding", "")
        self._link.send(
            RequestEvent(self._number, self._api, self._unix_s, sender_headers, encoding, body)
        )

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-encoding":
            self._encoding = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self._status = status if status >= 200 else None  # a 1xx comes before the response

    def on_body(self, body: bytes) -> None:
        if self._first_byte_s is None:
            self._first_byte_s = self._read_s
        self._last_byte_s = self._read_s
        self._append_within_limit(self._response_chunks, body)

    def on_message_complete(self) -> None:
        if self._status:
            self.end()
