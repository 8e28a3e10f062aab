"""`hash_ids` to runs of block ids.

Nearly all of a Weka file is id lists, and each mostly repeats the one before. So they are lifted
out before the JSON is parsed, and only what is new in each is read.
"""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Annotated

import msgspec

from treeplay.traces import blocks
from treeplay.traces.blocks import IdList, Runs
from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

_SMALL = 2**31  # ids below this are taken for serial numbers, and kept
_HASHED = 2**61
_MOST_LIFTED_BYTES = 2**24
_MOST_LIFTED_RUNS = 512
_PAGE = 1024
_LIST_OPENS = re.compile(rb"\s*:\s*\[")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,40}")
_decode_small = msgspec.json.Decoder(list[Annotated[int, msgspec.Meta(ge=0, lt=_SMALL)]]).decode


def lift_id_lists(
    text: bytearray, end: int
) -> tuple[bytearray, Callable[[JsonObject], JsonObject] | None]:
    """A Weka row with markers for its plain id lists, and a JSON hook that puts their runs back."""
    if text.find(b'"requests"', 0, end) < 0:
        return text[:end], None
    skeleton, copied, at = bytearray(), 0, 0
    lifted: dict[str, IdList] = {}
    earlier, earlier_runs = bytearray(), Runs()
    while (key := text.find(b'"hash_ids"', at, end)) >= 0:
        at = key + len(b'"hash_ids"')
        opening = _LIST_OPENS.match(text, at, end)
        if not opening or text[key - 1] == ord("\\"):
            continue
        at = text.find(b"]", opening.end(), end)
        if at < 0:
            break
        if at - opening.end() > _MOST_LIFTED_BYTES:
            continue
        listed = text[opening.end() : at].rstrip()
        listed += b","
        runs = _read_list(listed, earlier, earlier_runs)
        if runs is None:
            continue
        earlier, earlier_runs = listed, runs
        skeleton += text[copied : opening.end() - 1] + b'"\\u0000%d"' % len(lifted)
        if text.find(b"\n", opening.end(), at) >= 0:  # errors further on keep their line numbers
            skeleton += b"\n" * text.count(b"\n", opening.end(), at)
        lifted[f"\0{len(lifted)}"] = IdList(runs)
        copied = at + 1

    def restore(value: JsonObject) -> JsonObject:
        if isinstance(marker := value.get("hash_ids"), str):
            value["hash_ids"] = lifted.get(marker, marker)
        return value

    skeleton += text[copied:end]
    return skeleton, restore


def _read_list(listed: bytearray, earlier: bytearray, earlier_runs: Runs) -> Runs | None:
    """Both texts have a comma after every id. None leaves the list to the JSON parser."""
    same = len(earlier)
    if not listed.startswith(earlier):
        view = memoryview(earlier)
        same = bisect_left(range(same), True, key=lambda i: not listed.startswith(view[: i + 1]))
        same = earlier.rfind(b",", 0, same) + 1
        kept = blocks.length(earlier_runs) - earlier.count(b",", same)
        earlier_runs = blocks.head(earlier_runs, kept)
    try:
        new = _decode_small(b"[" + listed[same:-1] + b"]")
    except (msgspec.DecodeError, UnicodeError):
        return None
    if not new and same < len(listed):  # an empty list, or a stray comma
        return None
    runs = blocks.merge(earlier_runs + blocks.to_runs(new))
    return runs if len(runs) <= _MOST_LIFTED_RUNS else None


class IdSpace(dict[int | float | str, int]):
    """The ids of one trace, or of a corpus. Any that is not a small number is given one.

    Local ids are numbered as they appear, which turns hashes into runs. Global ids are hashed, so
    that an id means the same whichever traces were read before.
    """

    def __init__(self, global_ids: bool) -> None:
        self._global_ids = global_ids

    def read(self, row: Row) -> Runs | None:
        listed = row.get("hash_ids")
        if row.is_of_table and isinstance(in_cell := row.embedded("hash_ids"), list):
            listed = in_cell
        if listed is None:
            return None
        if isinstance(listed, IdList):
            return listed.runs
        try:
            if isinstance(listed, list) and (kinds := set(map(type, listed))) <= {int, float, str}:
                if kinds == {int} and min(listed) >= 0 and max(listed) < _SMALL:
                    return blocks.to_runs(listed)
                return blocks.to_runs(list(map(self.__getitem__, listed)))
        except ValueError:
            pass
        raise row.wrong("hash_ids", "a list of whole numbers or strings")

    def __missing__(self, listed: int | float | str) -> int:
        if isinstance(listed, float):
            if not (listed.is_integer() and abs(listed) <= 2**53):  # beyond, digits are lost
                raise ValueError(listed)
            return self[int(listed)]
        if isinstance(listed, str) and _WHOLE_NUMBER.fullmatch(listed):
            return self[int(listed)]
        if isinstance(listed, int) and 0 <= listed < (_HASHED if self._global_ids else _SMALL):
            return listed
        if self._global_ids:
            digest = hashlib.blake2b(ascii(listed).encode(), digest_size=8).digest()
            return _HASHED + int.from_bytes(digest) % _HASHED
        self[listed] = _SMALL + len(self)
        return self[listed]


class SeenIds:
    """A set of ids, as a bit mask for each page. Unlike a prefix cache it ignores position."""

    def __init__(self) -> None:
        self._pages: dict[int, int] = {}

    def add(self, runs: Runs) -> int:
        """Add a list, and return how many of its leading ids were already there."""
        hits, leading = 0, True
        for first, left in runs:
            while left:
                page, offset = divmod(first, _PAGE)
                size = min(left, _PAGE - offset)
                seen = self._pages.get(page, 0)
                if new := ((1 << size) - 1 << offset) & ~seen:
                    self._pages[page] = seen | new
                    if leading:
                        hits += (new & -new).bit_length() - 1 - offset
                    leading = False
                elif leading:
                    hits += size
                first, left = first + size, left - size
        return hits
