"""UTF-8 bytes to rows: JSON Lines, arrays of objects, and objects that span lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from treeplay.traces import limits
from treeplay.traces.read.ids import lift_id_lists
from treeplay.traces.read.rows import Malformed, Row

_BETWEEN_ROWS = re.compile(rb"(?:[\s,]++|\xef\xbb\xbf)*+")
_UP_TO_BRACE = re.compile(rb'(?:[^"{}]++|"(?:[^"\\\n]++|\\.)*+")*+')
_STRING = re.compile(rb'"(?:[^"\\\n]++|\\.)*+["\n]')
_STRAY_ITEM = re.compile(rb".[^\]{\n]*")
_OPEN_LIST = re.compile(rb"(\[|\}\s*,)\s*$")


def decode_rows(chunks: Iterator[bytes], name: str, line: int = 1) -> Iterator[Row | Malformed]:
    text = _Text(chunks, name, line)
    depth = arrays = 0
    opens_list = False
    while first := text.skip_to_value():
        if first == b"[" and depth < 2:
            depth, arrays, opens_list = depth + 1, arrays + 1, True
            text.drop(1)
        elif first == b"]" and depth:
            depth -= 1
            text.drop(1)
        elif first == b"{":
            row = text.take_row(depth > 0)
            yield replace(row, opens_list=True) if opens_list and isinstance(row, Row) else row
            opens_list = False
        elif first == b'"' and depth == arrays == 1:  # the file is a list of prompts
            yield text.take_prompt()
        else:
            end = _match_end(_STRAY_ITEM, text.held, 0) if depth else text.line_end()
            yield Malformed(text.origin, "this is not a JSON object; write one a line")
            text.drop(end)
    if depth:
        yield Malformed(text.origin, "the file ends inside a JSON array; copy it again in full")


class _Text:
    """The unread part of a file, of which little more than one row is held."""

    def __init__(self, chunks: Iterator[bytes], name: str, line: int) -> None:
        self.held = bytearray()
        self._chunks = chunks
        self._name = name
        self._line = line
        self._crowded_line = 0  # a line already found not to be exactly one row

    @property
    def origin(self) -> str:
        return f"{self._name}:{self._line}"

    def take_row(self, in_array: bool) -> Row | Malformed:
        if not in_array and self._line != self._crowded_line:
            # Nearly always the line is the row, which spares a scan for the closing brace.
            end = self.line_end()
            if self.held[max(0, end - 16) : end].rstrip().endswith(b"}"):
                row = self._parse(end)
                if isinstance(row, Row):
                    del self.held[:end]
                    return row
            self._crowded_line = self._line
        end, second_row = self._object_end()
        row = self._parse(end)
        if isinstance(row, Malformed) and second_row:
            end = second_row  # a line cut inside a list must not swallow the next
            row = self._parse(end)
        self.drop(end)
        return row

    def take_prompt(self) -> Row | Malformed:
        while not (found := _STRING.match(self.held)) and self._read_more(len(self.held)):
            pass
        end, origin = found.end() if found else self.line_end(), self.origin
        try:
            return Row({"prompt": json.loads(self.held[:end])}, origin)
        except ValueError:
            return Malformed(origin, "bad JSON in a string; repair or remove it")
        finally:
            self.drop(end)

    def skip_to_value(self) -> bytes:
        """Its first byte; empty at the end of the file."""
        skipped = 0
        while True:
            end = _match_end(_BETWEEN_ROWS, self.held, 0)
            self.drop(end)
            self._check_size(skipped := skipped + end)
            if len(self.held) > 3 or not self._read_more():
                return bytes(self.held[:1])

    def line_end(self) -> int:
        searched = 0
        while (end := self.held.find(b"\n", searched)) < 0:
            searched = len(self.held)
            if not self._read_more():
                return searched
        return end

    def drop(self, size: int) -> None:
        self._line += self.held.count(b"\n", 0, size)
        del self.held[:size]

    def _object_end(self) -> tuple[int, int]:
        """Where the object ends, and the first line inside it that might be a row instead."""
        held, at, depth, second_row = self.held, 1, 1, 0
        braces = 0
        while depth:
            at = _match_end(_UP_TO_BRACE, held, at)
            found = held[at : at + 1]
            if found == b"{":
                if held[at - 1] == ord("\n"):
                    if not _OPEN_LIST.search(held, max(0, at - 64), at):
                        break
                    second_row = second_row or at
                depth, at = depth + 1, at + 1
                self._check_values(braces := braces + 1)
            elif found == b"}":
                depth, at = depth - 1, at + 1
            elif (newline := held.find(b"\n", at)) >= 0:  # a string that is never closed
                at = newline
            elif not self._read_more(len(held) - at):  # doubling keeps a long string linear
                return len(held), second_row
        return at, second_row

    def _parse(self, end: int) -> Row | Malformed:
        try:
            skeleton, restore = lift_id_lists(self.held, end)
            value = self._load(skeleton, restore)
            if restore and "requests" not in value:  # real text is sent exactly as written
                value = self._load(self.held[:end], None)
            return Row(value, self.origin)
        except json.JSONDecodeError as error:
            line = self._line + error.doc.count("\n", 0, min(error.pos, len(error.doc.rstrip())))
            # The text there is not quoted: it may be private, and this message may be saved.
            problem = f"bad JSON at column {error.colno} ({error.msg}); repair or remove the row"
        except UnicodeDecodeError as error:
            line = self._line + error.object.count(b"\n", 0, error.start)
            problem = "not valid UTF-8; save the file as UTF-8"
        except ValueError:
            line, problem = self._line, "a number has thousands of digits; shorten it"
        except RecursionError:
            what = "JSON nested hundreds of levels deep"
            raise limits.exceeded(self.origin, what, "flatten it") from None
        return Malformed(f"{self._name}:{line}", problem)

    def _load(self, text: bytearray, object_hook: Any) -> Any:
        if len(text) > limits.ROW_VALUES:
            self._check_values(sum(map(text.count, (b",", b"[", b"{"))))
        # Unlike faster parsers, this one keeps wide integers exact and takes Python's NaN.
        return json.loads(text.decode(), object_hook=object_hook)

    def _read_more(self, at_least: int = 1) -> bool:
        before = len(self.held)
        for chunk in self._chunks:
            self.held += chunk
            self._check_size(len(self.held))
            if len(self.held) - before >= max(1, at_least):
                break
        return len(self.held) > before

    def _check_size(self, size: int) -> None:
        if size > limits.ROW_BYTES:
            what = f"a row or a gap of over {limits.ROW_BYTES >> 20} MiB"
            raise limits.exceeded(self.origin, what, "write one trace a line, or split the trace")

    def _check_values(self, values: int) -> None:
        if values > limits.ROW_VALUES:
            what = f"a row of over {limits.ROW_VALUES:,} values"
            raise limits.exceeded(self.origin, what, "split it, or number its hash ids in order")


def _match_end(pattern: re.Pattern[bytes], text: bytearray, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
