"""This module splits bytes into server-sent events, wherever the reads happen to cut them."""

import re
from typing import Literal

MAX_EVENT_BYTES = 16 << 20

_LF, _CR = b"\n\r"  # Searching bytes for an integer is several times faster.
_NAMED_EVENT = re.compile(rb"event: (?!error\n)[\w.]+\ndata: (?=\{)")

# A "bare json" event is a line of JSON with no field name. Some servers write one when they fail.
EventKind = Literal["data", "error", "bare json", "too large"]


class EventSplitter:
    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._is_error = False
        self._is_after_cr = False
        self._is_mid_event = False

    def split(self, data: bytes) -> list[tuple[EventKind, bytes]]:
        """Return the events that these bytes complete."""
        # Most reads are exactly one single-line event, so they take this fast path.
        if not self._is_mid_event and data[:7] == b"data: {" and data[-3:] == b"}\n\n":
            value = data[6:-2]
            if _LF not in value and _CR not in value and len(value) < MAX_EVENT_BYTES:
                return [("data", value)]
        # On Messages and Responses, a line with the event's name comes first.
        if not self._is_mid_event and (named := _NAMED_EVENT.match(data)) and data[-3:] == b"}\n\n":
            value = data[named.end() : -2]
            if _LF not in value and _CR not in value and len(value) < MAX_EVENT_BYTES:
                return [("data", value)]
        events = [event for line in self._lines(data) if (event := self._on_line(line))]
        if len(self._data) + len(self._line) > MAX_EVENT_BYTES + len(b"data: \n"):
            events.append(("too large", b""))
        self._is_mid_event = bool(self._line or self._data or self._is_error or self._is_after_cr)
        return events

    def _lines(self, data: bytes) -> list[bytes]:
        if self._is_after_cr:
            data = data.removeprefix(b"\n")
        self._is_after_cr = data.endswith(b"\r")
        *lines, rest = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        return lines

    def _on_line(self, line: bytes) -> tuple[EventKind, bytes] | None:
        line = line.removeprefix(b"\xef\xbb\xbf")  # a byte-order mark
        name, _, value = line.partition(b":")
        if name in (b"data", b"error"):  # Older llama.cpp names the field "error".
            self._data += value + b"\n"
            self._is_error |= name == b"error"
            if len(self._data) > MAX_EVENT_BYTES + len(b"data: \n"):
                return "too large", b""
        elif name == b"event":
            self._is_error = value.strip() == b"error"
        elif line.startswith(b"{"):
            return "bare json", line
        elif not line:
            data = bytes(self._data).strip()
            self._data = bytearray()
            if self._is_error:
                return "error", data
            if data:
                return "data", data
        return None
