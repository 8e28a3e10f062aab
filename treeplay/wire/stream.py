"""One streamed reply: bytes and their arrival times in, counts and a verdict out. No IO.

Every event is decoded, so nothing broken passes. However the bytes are cut, the result is the same.
"""

import json
import re
from array import array
from typing import Annotated, Any

import msgspec

MAX_EVENT_BYTES = 16 << 20
MAX_REPLY_BYTES = 1 << 30

OVERFLOW = "context overflow"
CUT_SHORT = "stream ended early"
MALFORMED = "malformed stream"
CLIENT_ERROR = "client error"

_OVERFLOW_WORDS = re.compile(
    "context length|maximum context|context_length_exceeded|prompt is too long"
    "|exceeds the maximum allowed length|available context size|maximum model length",
    re.IGNORECASE,
)
_FAILED_FINISHES = ("abort", "error")
_LF, _CR = b"\n\r"  # as numbers, which are found several times faster
_OPENING_BYTES = 8192
# A very short reply can decode to no text: half a character, or a special token.
_MOST_TOKENS_WITHOUT_TEXT = 4

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(msgspec.Struct, gc=False):
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _SpecDetails(msgspec.Struct, gc=False):
    spec_verify_ct: Count | None = None


class _Extension(msgspec.Struct, gc=False):
    cached_tokens_details: dict[str, Any] | None = None
    spec_tokens_details: _SpecDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    sglext: _Extension | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Event, strict=False).decode


class Reply:
    def __init__(self, asked_tokens: int, keep_text: bool = False) -> None:
        self.times_ns = array("q")  # of chunks with text; the owner may empty these two
        self.weights = array("q")
        self.chunks = 0
        self.text_chars = 0
        self.texts: list[str] | None = [] if keep_text else None
        self.usage = Usage()
        self.cached_by_tier: dict[str, int] | None = None
        self.verify_steps: int | None = None
        self.finish_reason: str | None = None
        self.failure: tuple[str, str] | None = None  # cause, message
        self.done_ns: int | None = None
        self._asked_tokens = asked_tokens
        self._most_chunks = 10_000 + 16 * asked_tokens
        self._usage_is_current = False  # no text has come since it
        self._weighed_tokens = 0
        self._events = 0
        self._bytes = 0
        self._opening = b""
        self._line = bytearray()
        self._data: list[bytes] = []
        self._data_bytes = 0
        self._is_error_event = False
        self._after_cr = False
        self._between_events = False

    def feed(self, data: bytes, arrived_ns: int) -> None:
        if self.failure or self.done_ns is not None or not data:
            return
        self._bytes += len(data)
        # The usual read is one whole event on one line, and needs no splitting.
        event = data[6:-2] if data[:6] == b"data: " and data[-3:] == b"}\n\n" else b"\n"
        try:
            if self._bytes > MAX_REPLY_BYTES:
                self.fail("reply too large", f"over {MAX_REPLY_BYTES >> 20} MB in one reply")
            elif self._between_events and _LF not in event and _CR not in event:
                self._on_data(event, arrived_ns)
            else:
                self._split(data, arrived_ns)
        except Exception as error:  # the caller is a socket's callback, where it would be lost
            self.fail(CLIENT_ERROR, f"{type(error).__name__}: {error}")

    def fail(self, cause: str, message: str) -> None:
        if cause in ("error event", "HTTP 400", "HTTP 413") and _OVERFLOW_WORDS.search(message):
            cause = OVERFLOW
        self.failure = self.failure or (cause, message)

    def refuse(self, status: int, reason: str) -> None:
        """The status was not 200, so the body was an explanation and not a stream."""
        self.failure = None
        self.fail(f"HTTP {status}", _words_of(self._opening) or reason)

    def close(self, ended_ns: int) -> None:
        """The body ended in good order. Decide whether it was a whole reply."""
        if self.done_ns is None and not self.failure:
            self._split(b"\n\n", ended_ns, at_end=True)
        tokens = self.usage.completion_tokens if self._usage_is_current else None
        if not self._events:
            self._fail_without_events()
        elif self.done_ns is None and (self.finish_reason is None or tokens is None):
            self.fail(CUT_SHORT, f"the body ended after {self.chunks} chunks, with no [DONE]")
        elif self.finish_reason is None and self._lacks_tokens(tokens):
            self.fail(CUT_SHORT, f"[DONE] came after {self.chunks} chunks, with no finish_reason")
        elif tokens == 0 and not self.chunks:
            hint = "a server that truncates long prompts (--allow-auto-truncate) does this"
            self.fail("no output", f"0 tokens for a prompt of {self.usage.prompt_tokens}; {hint}")
        elif not self.chunks and (tokens is None or tokens > _MOST_TOKENS_WITHOUT_TEXT):
            self.fail("no output", "the stream held no content, reasoning or tool-call text")
        elif (self.usage.cached_tokens or 0) > (self.usage.prompt_tokens or 0):
            self.fail(MALFORMED, "usage gives more cached tokens than prompt tokens")

    @property
    def output_tokens(self) -> int | None:
        tokens = self.usage.completion_tokens
        # A count that later text has overtaken, or none at all for real text, is no count.
        return tokens if self._usage_is_current and (tokens or not self.chunks) else None

    def _lacks_tokens(self, tokens: int | None) -> bool:
        return (self.chunks if tokens is None else tokens) < self._asked_tokens

    def _fail_without_events(self) -> None:
        if not self._opening.strip():
            self.fail("empty reply", "status 200 with no body")
        elif b'"error"' in self._opening:
            self.fail("error event", _words_of(self._opening))
        else:
            self.fail("not a stream", f"no events in the reply: {_words_of(self._opening)}")

    def _split(self, data: bytes, arrived_ns: int, at_end: bool = False) -> None:
        if not self._events and len(self._opening) < _OPENING_BYTES:
            self._opening += data[:_OPENING_BYTES]
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        *lines, rest = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        for line in lines:
            if not self.failure and self.done_ns is None:
                self._on_line(line.removeprefix(b"\xef\xbb\xbf"), arrived_ns)
        self._check_size(len(self._line))
        if at_end and self.failure and self.failure[0] == MALFORMED:
            self.failure = (
                CUT_SHORT,
                f"the body ended inside an event, after {self.chunks} chunks",
            )
        is_mid_event = self._line or self._data or self._is_error_event or self._after_cr
        self._between_events = self._events > 0 and not is_mid_event

    def _check_size(self, line_bytes: int) -> None:
        if self._data_bytes + line_bytes > MAX_EVENT_BYTES + len(b"data: \n"):
            self.fail("reply too large", f"over {MAX_EVENT_BYTES >> 20} MB in one event")

    def _on_line(self, line: bytes, arrived_ns: int) -> None:
        name, _, value = line.partition(b":")
        if name in (b"data", b"error"):  # older llama.cpp names the field "error"
            self._data.append(value)
            self._data_bytes += len(value) + 1
            self._is_error_event |= name == b"error"
            self._check_size(0)
        elif name == b"event":
            self._is_error_event = value.strip() == b"error"
        elif line.startswith(b"{") and self._events:
            self._fail_outside_event(line)
        elif not line:
            data = b"\n".join(self._data).strip()
            if self._is_error_event:
                self.fail("error event", _words_of(data) or "an error event with no message")
            elif data == b"[DONE]":
                self._events += 1
                self.done_ns = arrived_ns
            elif data:
                self._on_data(data, arrived_ns)
            self._data, self._data_bytes = [], 0

    def _fail_outside_event(self, line: bytes) -> None:
        cause = "error event" if b'"error"' in line else MALFORMED
        self.fail(cause, _words_of(line))

    def _on_data(self, data: bytes, arrived_ns: int) -> None:
        self._events += 1
        try:
            event = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            try:  # the standard parser also takes NaN, and half of a surrogate pair
                event = msgspec.convert(json.loads(data), _Event, strict=False)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                return self.fail(MALFORMED, f"{error}: {_words_of(data)}")
        if event.error is not None or event.object == "error":
            return self.fail("error event", _words_of(data))
        chars = self._on_choice(event.choices[0]) if event.choices else 0
        usage = event.usage
        if usage is not None and usage.completion_tokens is not None:
            usage.prompt_tokens_details = (
                usage.prompt_tokens_details or self.usage.prompt_tokens_details
            )
            self.usage, self._usage_is_current = usage, True
        elif chars:
            self._usage_is_current = False
        if chars:
            self._on_text(chars, arrived_ns)
        if event.sglext is not None:
            self._on_extension(event.sglext)

    def _on_choice(self, choice: _Choice) -> int:
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason[:40].encode(errors="replace").decode()
            if choice.finish_reason in _FAILED_FINISHES:
                self.fail("aborted by the server", f"finish_reason is {choice.finish_reason}")
        delta = choice.delta
        answer = (choice.text if delta is None else delta.content) or ""
        if self.texts is not None:
            self.texts.append(answer)
        if delta is None:
            return len(answer)
        chars = len(answer) + len(delta.reasoning_content or delta.reasoning or "")
        for call in delta.tool_calls or ():
            if call.function:
                chars += len(call.function.name or "") + len(str(call.function.arguments or ""))
        return chars

    def _on_text(self, chars: int, arrived_ns: int) -> None:
        weight = chars
        if self._usage_is_current and (self._weighed_tokens or not self.chunks):
            tokens = self.usage.completion_tokens or 0
            if tokens > 0 and tokens >= self._weighed_tokens:
                weight = tokens - self._weighed_tokens
            self._weighed_tokens = tokens
        self.times_ns.append(arrived_ns)
        self.weights.append(weight)
        self.chunks += 1
        self.text_chars += chars
        if self.chunks > self._most_chunks:
            self.fail("reply too large", f"{self.chunks} chunks for {self._asked_tokens} tokens")

    def _on_extension(self, extension: _Extension) -> None:
        if tiers := extension.cached_tokens_details:
            self.cached_by_tier = {
                tier: tokens
                for tier, tokens in tiers.items()
                if tier.isidentifier() and type(tokens) is int and 0 <= tokens <= 2**31
            }
        if extension.spec_tokens_details:
            self.verify_steps = extension.spec_tokens_details.spec_verify_ct


def _words_of(body: bytes) -> str:
    """The message in an error body, whichever of the servers' shapes it has."""
    words: Any = body[:_OPENING_BYTES].decode(errors="replace").strip()
    try:
        value = json.loads(words)
        for key in ("error", "message", "detail"):
            value = value.get(key) or value if isinstance(value, dict) else value
        words = value if isinstance(value, str) else words
    except (ValueError, RecursionError):
        pass
    return str(words.encode(errors="replace").decode())
