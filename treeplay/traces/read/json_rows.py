"""This module decodes UTF-8 bytes into rows: JSON Lines, arrays of objects, or indented objects.

It holds little more than one row in memory. A bad row becomes a `Malformed` with its line number,
and decoding resumes at the next row.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from treeplay.traces import limits
from treeplay.traces.read.ids import extract_id_lists
from treeplay.traces.read.rows import Malformed, Row

_BETWEEN_ROWS = re.compile(rb"(?:[\s,]++|\xef\xbb\xbf)*+")
_UP_TO_BRACE = re.compile(rb'(?:[^"{}]++|"(?:[^"\\\n]++|\\.)*+")*+')
_STRING = re.compile(rb'"(?:[^"\\\n]++|\\.)*+["\n]')
_STRAY_ITEM = re.compile(rb".[^\]{\n]*")
_OPEN_LIST = re.compile(rb"(\[|\}\s*,)\s*$")


def decode_rows(chunks: Iterator[bytes], name: str, line: int = 1) -> Iterator[Row | Malformed]:
    reader = _JsonReader(chunks, name, line)
    depth = arrays = 0
    opens_list = False
    while first := reader.skip_to_value():
        if first == b"[" and depth < 2:
            depth += 1
            arrays += 1
            opens_list = True
            reader.drop(1)
        elif first == b"]" and depth:
            depth -= 1
            reader.drop(1)
        elif first == b"{":
            row = reader.take_row(in_array=depth > 0)
            if opens_list and isinstance(row, Row):
                row = replace(row, opens_list=True)
            yield row
            opens_list = False
        elif first == b'"' and depth == arrays == 1:  # The file is a list of prompts.
            yield reader.take_prompt()
        else:
            end = _match_end(_STRAY_ITEM, reader.buffer, 0) if depth else reader.line_end()
            yield Malformed(reader.origin, "this is not a JSON object", "write one object per line")
            reader.drop(end)
    if depth:
        yield Malformed(reader.origin, "the file ends inside a JSON array", "copy it again in full")


class _JsonReader:
    """This buffers the unread part of a file, and tracks the current line number."""

    def __init__(self, chunks: Iterator[bytes], name: str, line: int) -> None:
        self.buffer = bytearray()
        self._chunks = chunks
        self._name = name
        self._line = line
        self._irregular_line = 0  # the last line that was found not to hold exactly one row

    @property
    def origin(self) -> str:
        return f"{self._name}:{self._line}"

    def take_row(self, in_array: bool) -> Row | Malformed:
        if not in_array and self._line != self._irregular_line:
            # A line is nearly always one row, and trying that first saves a scan for the closing
            # brace.
            end = self.line_end()
            if self.buffer[max(0, end - 16) : end].rstrip().endswith(b"}"):
                row = self._parse(end)
                if isinstance(row, Row):
                    del self.buffer[:end]
                    return row
            self._irregular_line = self._line
        end, next_row_start = self._object_end()
        row = self._parse(end)
        if isinstance(row, Malformed) and next_row_start:
            # A line that is cut off inside a list must not swallow the next row.
            end = next_row_start
            row = self._parse(end)
        self.drop(end)
        return row

    def take_prompt(self) -> Row | Malformed:
        while not (found := _STRING.match(self.buffer)) and self._read_more(len(self.buffer)):
            pass
        end = found.end() if found else self.line_end()
        origin = self.origin
        try:
            return Row({"prompt": json.loads(self.buffer[:end])}, origin)
        except ValueError:
            return Malformed(origin, "bad JSON in a string", "repair or remove it")
        finally:
            self.drop(end)

    def skip_to_value(self) -> bytes:
        """Skip to the next value and return its first byte, or b"" at the end of the file."""
        skipped = 0
        while True:
            end = _match_end(_BETWEEN_ROWS, self.buffer, 0)
            self.drop(end)
            skipped += end
            self._check_size(skipped)
            if len(self.buffer) > 3 or not self._read_more():
                return bytes(self.buffer[:1])

    def line_end(self) -> int:
        searched = 0
        while (end := self.buffer.find(b"\n", searched)) < 0:
            searched = len(self.buffer)
            if not self._read_more():
                return searched
        return end

    def drop(self, size: int) -> None:
        self._line += self.buffer.count(b"\n", 0, size)
        del self.buffer[:size]

    def _object_end(self) -> tuple[int, int]:
        """Return where the object ends, and where a line inside it might start another row.

        The second offset is 0 if there is no such line.
        """
        buffer = self.buffer
        at = depth = 1
        next_row_start = 0
        braces = 0
        while depth:
            at = _match_end(_UP_TO_BRACE, buffer, at)
            found = buffer[at : at + 1]
            if found == b"{":
                if buffer[at - 1] == ord("\n"):
                    if not _OPEN_LIST.search(buffer, max(0, at - 64), at):
                        break
                    next_row_start = next_row_start or at
                depth += 1
                at += 1
                braces += 1
                self._check_values(braces)
            elif found == b"}":
                depth -= 1
                at += 1
            elif (newline := buffer.find(b"\n", at)) >= 0:  # A string is never closed.
                at = newline
            # Doubling the read keeps the time linear in the length of a long string.
            elif not self._read_more(len(buffer) - at):
                return len(buffer), next_row_start
        return at, next_row_start

    def _parse(self, end: int) -> Row | Malformed:
        try:
            skeleton, restore = extract_id_lists(self.buffer, end)
            value = self._load(skeleton, restore)
            if restore and "requests" not in value:  # Real text must be sent exactly as written.
                value = self._load(self.buffer[:end], None)
            return Row(value, self.origin)
        except json.JSONDecodeError as error:
            line = self._line + error.doc.count("\n", 0, min(error.pos, len(error.doc.rstrip())))
            # The offending text is not quoted, because it may be private and this message may be
            # saved.
            problem = f"bad JSON at column {error.colno} ({error.msg})"
            remedy = "repair or remove the row"
        except UnicodeDecodeError as error:
            line = self._line + error.object.count(b"\n", 0, error.start)
            problem, remedy = "not valid UTF-8", "save the file as UTF-8"
        except ValueError:
            line = self._line
            problem, remedy = "a number has thousands of digits", "shorten it"
        except RecursionError:
            what = "JSON nested hundreds of levels deep"
            raise limits.exceeded(self.origin, what, "flatten it") from None
        return Malformed(f"{self._name}:{line}", problem, remedy)

    def _load(self, text: bytearray, object_hook: Any) -> Any:
        if len(text) > limits.ROW_VALUES:
            self._check_values(sum(map(text.count, (b",", b"[", b"{"))))
        # Unlike faster parsers, this one keeps wide integers exact and accepts Python's NaN.
        return json.loads(text.decode(), object_hook=object_hook)

    def _read_more(self, at_least: int = 1) -> bool:
        before = len(self.buffer)
        for chunk in self._chunks:
            self.buffer += chunk
            self._check_size(len(self.buffer))
            if len(self.buffer) - before >= max(1, at_least):
                break
        return len(self.buffer) > before

    def _check_size(self, size: int) -> None:
        if size > limits.ROW_BYTES:
            what = f"a row or a gap of over {limits.ROW_BYTES >> 20} MiB"
            raise limits.exceeded(self.origin, what, "write one trace per line, or split the trace")

    def _check_values(self, values: int) -> None:
        if values > limits.ROW_VALUES:
            what = f"a row of over {limits.ROW_VALUES:,} values"
            raise limits.exceeded(self.origin, what, "split it, or number its hash ids in order")


def _match_end(pattern: re.Pattern[bytes], text: bytearray, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
