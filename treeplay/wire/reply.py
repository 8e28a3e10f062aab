"""This module turns the timestamped bytes of a streamed reply into counts and an outcome.

Every event is decoded, so a broken stream never passes as a success. The result does not depend on
where the reads cut the bytes.

A reply with output succeeds if it has one of these:

- a finish reason and a token count;
- a finish reason and the API's last event, such as [DONE];
- all the requested tokens and that last event.

Usage that follows an error is discarded.
"""

import json
import re
from abc import ABC, abstractmethod
from typing import ClassVar, TypeVar

import msgspec

from treeplay.traces.chat.replies import is_failure
from treeplay.wire.events import MAX_EVENT_BYTES, EventSplitter
from treeplay.wire.timing import StreamObservations

MAX_REPLY_BYTES = 1 << 30

# A failed request stores one of these as its `cause`, or a status such as "HTTP 503".
ERROR_EVENT = "error event"
TIMEOUT = "timeout"
CANNOT_CONNECT = "cannot connect"
WORKER_DIED = "worker died"
OVERFLOW = "context overflow"
STREAM_BROKEN = "stream ended early"
MALFORMED = "malformed stream"
TOO_LARGE = "reply too large"
CLIENT_ERROR = "client error"
NO_OUTPUT = "no output"

_OVERFLOW_PATTERN = re.compile(
    "context length|maximum context|context_length_exceeded|prompt is too long"
    "|exceeds the maximum allowed length|available context size|maximum model length",
    re.IGNORECASE,
)
_MAX_ERROR_BODY_BYTES = 8192

Event = TypeVar("Event")


class Reply(ABC):
    LAST_EVENT: ClassVar[str]  # the API's name for the event that ends a stream

    def __init__(
        self, asked_tokens: int, keep_text: bool = False, opens_at_first_output: bool = False
    ) -> None:
        self.observed = StreamObservations(opens_at_first_output)
        # These two lists have an entry for each chunk with text. The caller may empty them.
        self.times_ns: list[int] = []
        self.weights: list[int] = []  # tokens if the server gives a running count, else characters
        self.texts: list[str] | None = [] if keep_text else None
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.cached_by_tier: dict[str, int] | None = None
        self.verify_steps: int | None = None
        self.finish_reason: str | None = None
        self.failure: tuple[str, str] | None = None  # cause, message
        self.done_ns: int | None = None
        self._asked_tokens = asked_tokens
        self._max_chunks = 10_000 + 16 * asked_tokens
        self._tokens: int | None = None  # the server's latest count; None if text came after it
        self._tokens_in_weights = 0
        self._splitter = EventSplitter()
        self._has_events = False
        self._bytes = 0
        self._body_start = b""

    @abstractmethod
    def on_event(self, data: bytes, arrived_ns: int) -> None:
        """Decode one event. Set the fields that it gives, and call `add_output` or `fail`."""

    def feed(self, data: bytes, arrived_ns: int) -> None:
        if self.failure or self.done_ns is not None or not data:
            return
        self._bytes += len(data)
        if self._bytes > MAX_REPLY_BYTES:
            return self.fail(TOO_LARGE, f"over {MAX_REPLY_BYTES >> 20} MB in one reply")
        if not self._has_events and len(self._body_start) < _MAX_ERROR_BODY_BYTES:
            self._body_start += data[:_MAX_ERROR_BODY_BYTES]
        try:
            for kind, event in self._splitter.split(data):
                if kind == "data":
                    if not self._has_events:
                        self._has_events = True
                        self.observed.opened_ns = arrived_ns
                    self.on_event(event, arrived_ns)
                elif kind == "error":
                    self.fail(ERROR_EVENT, error_message(event) or "an error event with no message")
                elif kind == "too large":
                    self.fail(TOO_LARGE, f"over {MAX_EVENT_BYTES >> 20} MB in one event")
                elif self._has_events:  # Bare JSON before any event may be a non-streamed body.
                    cause = ERROR_EVENT if b'"error"' in event else MALFORMED
                    self.fail(cause, error_message(event))
                if self.failure or self.done_ns is not None:
                    return
        except Exception as error:  # The caller is a socket callback, which would lose the error.
            self.fail_with_bug(error)

    def decode(self, decoder: msgspec.json.Decoder[Event], data: bytes) -> Event | None:
        """Return the decoded event, or else fail the reply."""
        try:
            return decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            try:  # The standard parser also accepts NaN and half of a surrogate pair.
                event: Event = msgspec.convert(json.loads(data), decoder.type, strict=False)
                return event
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                self.fail(MALFORMED, f"{error}: {error_message(data)}")
                return None

    def set_finish_reason(self, reason: str) -> None:
        self.finish_reason = reason[:40].encode(errors="replace").decode()
        if is_failure(reason):
            self.fail("aborted by the server", f"finish_reason is {reason}")

    def add_output(self, chars: int, tokens: int | None, arrived_ns: int) -> None:
        """Record an event's characters of text, and its running token count if it has one."""
        observed = self.observed
        if tokens and tokens > observed.highest_count:
            observed.highest_count = tokens
            observed.highest_count_ns = arrived_ns
            observed.first_count = observed.first_count or (arrived_ns, tokens)
        if chars or tokens is not None:
            self._tokens = tokens
        if not chars:
            return
        weight = chars
        if tokens is not None and (self._tokens_in_weights or not observed.chunks):
            if tokens > 0 and tokens >= self._tokens_in_weights:
                weight = tokens - self._tokens_in_weights
            self._tokens_in_weights = tokens
        self.times_ns.append(arrived_ns)
        self.weights.append(weight)
        if not observed.chunks:
            observed.first_text_ns = arrived_ns
            observed.first_text_chars = chars
        elif arrived_ns - observed.last_text_ns > observed.longest_gap_ns:
            observed.on_longest_gap(arrived_ns - observed.last_text_ns)
        observed.last_text_ns = arrived_ns
        observed.count_at_last_text = observed.highest_count
        observed.chunks += 1
        observed.text_chars += chars
        if observed.chunks > self._max_chunks:
            self.fail(TOO_LARGE, f"{observed.chunks} chunks for {self._asked_tokens} tokens")

    def fail(self, cause: str, message: str) -> None:
        """Mark the reply as failed. Only the first failure is kept."""
        if cause in (ERROR_EVENT, "HTTP 400", "HTTP 413") and _OVERFLOW_PATTERN.search(message):
            cause = OVERFLOW
        self.failure = self.failure or (cause, message)

    def fail_with_bug(self, bug: Exception) -> None:
        """Fail the reply because treeplay's own code raised an exception."""
        self.fail(CLIENT_ERROR, f"{type(bug).__name__}: {bug}".encode(errors="replace").decode())

    def fail_with_status(self, status: int, reason: str) -> None:
        """Fail the reply for a status other than 200, taking the body as the error message."""
        self.failure = None
        self.fail(f"HTTP {status}", error_message(self._body_start) or reason or "no explanation")

    def close(self, ended_ns: int) -> None:
        """Decide whether the reply is complete, after its HTTP body has ended normally."""
        if not self.failure:
            self.feed(b"\n\n", ended_ns)
            if self.failure and self.failure[0] == MALFORMED:
                message = f"the body ended inside an event, after {self.chunks} chunks"
                self.failure = STREAM_BROKEN, message
        tokens = self._tokens
        chunks = self.chunks
        lacks_tokens = (chunks if tokens is None else tokens) < self._asked_tokens
        if not self._has_events:
            self._fail_without_events()
        elif self.done_ns is None and (self.finish_reason is None or tokens is None):
            self.fail(
                STREAM_BROKEN, f"the body ended after {chunks} chunks, with no {self.LAST_EVENT}"
            )
        elif self.finish_reason is None and lacks_tokens:
            self.fail(
                STREAM_BROKEN,
                f"{self.LAST_EVENT} came after {chunks} chunks, with no finish_reason",
            )
        elif tokens == 0 and not chunks:
            hint = "a server that truncates long prompts does this"
            self.fail(NO_OUTPUT, f"0 tokens for a prompt of {self.prompt_tokens}; {hint}")
        elif not chunks and (tokens is None or not self.observed.is_plausible_without_text(tokens)):
            self.fail(NO_OUTPUT, "the stream held no content, reasoning or tool-call text")
        elif (self.cached_tokens or 0) > (self.prompt_tokens or 0):
            self.fail(MALFORMED, "usage gives more cached tokens than prompt tokens")

    @property
    def chunks(self) -> int:
        return self.observed.chunks

    @property
    def text_chars(self) -> int:
        return self.observed.text_chars

    @property
    def output_tokens(self) -> int | None:
        # A count of 0 for a reply that has text means that the server did not count.
        return self._tokens if self._tokens or not self.chunks else None

    def _fail_without_events(self) -> None:
        if not self._body_start.strip():
            self.fail("empty reply", "status 200 with no body")
        elif b'"error"' in self._body_start:
            self.fail(ERROR_EVENT, error_message(self._body_start))
        else:
            self.fail("not a stream", f"no events in the reply: {error_message(self._body_start)}")


def error_message(body: bytes) -> str:
    """Return the message in an error body of any server's format, or else the body's text."""
    message = body[:_MAX_ERROR_BODY_BYTES].decode(errors="replace").strip()
    try:
        value = json.loads(message)
    except (ValueError, RecursionError):
        value = None
    for key in ("error", "message", "detail"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    if isinstance(value, str):
        message = value
    return message.encode(errors="replace").decode()
