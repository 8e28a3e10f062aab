"""This module converts a trace's `hash_ids` to ranges of block ids.

A Weka file consists almost entirely of id lists, and each list mostly repeats the one before it.
The lists are therefore extracted before the JSON is parsed, and only the new part of each is
decoded.
"""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Annotated

import msgspec

from treeplay.traces import blocks
from treeplay.traces.blocks import IdList, IdRanges
from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

_SERIAL_ID_LIMIT = 2**31  # Ids below this are treated as serial numbers and kept as they are.
_FIRST_HASHED_ID = 2**61  # Global ids that are made by hashing start here.
_MAX_EXTRACTED_BYTES = 2**24
_MAX_EXTRACTED_RANGES = 512
_IDS_PER_PAGE = 1024
_LIST_OPENS = re.compile(rb"\s*:\s*\[")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,40}")
_decode_small = msgspec.json.Decoder(
    list[Annotated[int, msgspec.Meta(ge=0, lt=_SERIAL_ID_LIMIT)]]
).decode


def extract_id_lists(
    text: bytearray, end: int
) -> tuple[bytearray, Callable[[JsonObject], JsonObject] | None]:
    """Replace the plain id lists in a Weka row by short placeholders.

    Return the shortened JSON, and an object hook that replaces each placeholder by its ranges. The
    hook is None if the text is not a Weka row.
    """
    if text.find(b'"requests"', 0, end) < 0:
        return text[:end], None
    skeleton = bytearray()
    copied = at = 0
    extracted: dict[str, IdList] = {}
    previous_text, previous_ranges = bytearray(), IdRanges()
    while (key := text.find(b'"hash_ids"', at, end)) >= 0:
        at = key + len(b'"hash_ids"')
        opening = _LIST_OPENS.match(text, at, end)
        if not opening or text[key - 1] == ord("\\"):
            continue
        at = text.find(b"]", opening.end(), end)
        if at < 0:
            break
        if at - opening.end() > _MAX_EXTRACTED_BYTES:
            continue
        list_text = text[opening.end() : at].rstrip()
        list_text += b","
        ranges = _read_list(list_text, previous_text, previous_ranges)
        if ranges is None:
            continue
        previous_text, previous_ranges = list_text, ranges
        skeleton += text[copied : opening.end() - 1] + b'"\\u0000%d"' % len(extracted)
        # Keep the newlines, so that later errors report the right line.
        if text.find(b"\n", opening.end(), at) >= 0:
            skeleton += b"\n" * text.count(b"\n", opening.end(), at)
        extracted[f"\0{len(extracted)}"] = IdList(ranges)
        copied = at + 1

    def restore(value: JsonObject) -> JsonObject:
        if isinstance(placeholder := value.get("hash_ids"), str):
            value["hash_ids"] = extracted.get(placeholder, placeholder)
        return value

    skeleton += text[copied:end]
    return skeleton, restore


def _common_prefix_length(text: bytearray, other: bytearray) -> int:
    """Find the first difference by bisection, so that no Python code runs for each byte."""
    view = memoryview(other)
    return bisect_left(range(len(other)), True, key=lambda i: not text.startswith(view[: i + 1]))


def _read_list(
    list_text: bytearray, previous_text: bytearray, previous_ranges: IdRanges
) -> IdRanges | None:
    """Return the ranges of an id list, decoding only the part that differs from the previous list.

    Both texts have a comma after every id. Return None to leave the list to the JSON parser.
    """
    same_bytes = len(previous_text)
    if not list_text.startswith(previous_text):
        same_bytes = _common_prefix_length(list_text, previous_text)
        same_bytes = previous_text.rfind(b",", 0, same_bytes) + 1
        shared_ids = blocks.length(previous_ranges) - previous_text.count(b",", same_bytes)
        previous_ranges = blocks.head(previous_ranges, shared_ids)
    try:
        new = _decode_small(b"[" + list_text[same_bytes:-1] + b"]")
    except (msgspec.DecodeError, UnicodeError):
        return None
    if not new and same_bytes < len(list_text):  # The list is empty or has a stray comma.
        return None
    ranges = blocks.merge(previous_ranges + blocks.to_ranges(new))
    return ranges if len(ranges) <= _MAX_EXTRACTED_RANGES else None


class IdSpace(dict[int | float | str, int]):
    """An id space maps the ids of one trace, or of a whole trace set, to integers.

    Small integers are kept. Other local ids are numbered as they appear, which turns hashes into
    ranges. Other global ids are hashed, so that an id means the same whichever traces were read
    before it.
    """

    def __init__(self, global_ids: bool) -> None:
        self._global_ids = global_ids

    def read(self, row: Row) -> IdRanges | None:
        ids = row.get("hash_ids")
        if row.is_from_table and isinstance(in_cell := row.embedded("hash_ids"), list):
            ids = in_cell
        if ids is None:
            return None
        if isinstance(ids, IdList):
            return ids.ranges
        try:
            if isinstance(ids, list) and (kinds := set(map(type, ids))) <= {int, float, str}:
                if kinds == {int} and min(ids) >= 0 and max(ids) < _SERIAL_ID_LIMIT:
                    return blocks.to_ranges(ids)
                return blocks.to_ranges(list(map(self.__getitem__, ids)))
        except ValueError:
            pass
        raise row.value_error("hash_ids", "a list of whole numbers or strings")

    def __missing__(self, raw_id: int | float | str) -> int:
        if isinstance(raw_id, float):
            # A larger float has lost digits.
            if not (raw_id.is_integer() and abs(raw_id) <= 2**53):
                raise ValueError(raw_id)
            return self[int(raw_id)]
        if isinstance(raw_id, str) and _WHOLE_NUMBER.fullmatch(raw_id):
            return self[int(raw_id)]
        if isinstance(raw_id, int) and 0 <= raw_id < (
            _FIRST_HASHED_ID if self._global_ids else _SERIAL_ID_LIMIT
        ):
            return raw_id
        if self._global_ids:
            digest = hashlib.blake2b(ascii(raw_id).encode(), digest_size=8).digest()
            return _FIRST_HASHED_ID + int.from_bytes(digest) % _FIRST_HASHED_ID
        self[raw_id] = _SERIAL_ID_LIMIT + len(self)
        return self[raw_id]


class SeenIds:
    """This is a set of ids, stored as a bit mask per page. Unlike a cache, it ignores order."""

    def __init__(self) -> None:
        self._pages: dict[int, int] = {}

    def add(self, ranges: IdRanges) -> int:
        """Add a list, and return how many of its leading ids were already there."""
        hits, is_leading = 0, True
        for first, remaining in ranges:
            while remaining:
                page, offset = divmod(first, _IDS_PER_PAGE)
                size = min(remaining, _IDS_PER_PAGE - offset)
                seen = self._pages.get(page, 0)
                mask = ((1 << size) - 1) << offset
                if new := mask & ~seen:
                    self._pages[page] = seen | new
                    if is_leading:
                        # The lowest set bit is the first id that had not been seen.
                        hits += (new & -new).bit_length() - 1 - offset
                    is_leading = False
                elif is_leading:
                    hits += size
                first += size
                remaining -= size
        return hits
