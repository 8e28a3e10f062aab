"""A corpus of traces in any format, read one tree at a time."""

import os
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TypeVar

from treeplay.errors import InputError
from treeplay.traces import limits
from treeplay.traces.formats import detect
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.decode import decode_rows
from treeplay.traces.read.files import find_files
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

Sound = TypeVar("Sound")


class Corpus:
    """A file, a folder, a pipe (`-`) or a Hugging Face dataset."""

    def __init__(self, source: str, options: ReadOptions | None = None) -> None:
        self.source = source
        self.options = options or ReadOptions()
        self.format: str | None = None  # known once a tree has been read
        self.is_read_at_once = False  # so is this: its format took every row before the first tree
        self._files = find_files(source)
        self.is_on_disk = is_on_disk(source)

    def trees(self) -> Iterator[Tree | Skipped]:
        """One lazy pass. Raises InputError when the rest cannot be read."""
        rows = self.rows()
        for row in rows:
            if isinstance(row, Malformed):
                yield row.skipped
            elif found := detect.format_of(row):
                self.format = found.NAME
                yield from self._read(found, chain([row], rows))
            else:
                names = ", ".join(known.NAME for known in detect.FORMATS)
                message = (
                    f"the fields {reprlib.repr(list(row.value))} fit no known format ({names}); "
                    'the simplest trace is {"requests": [{"in": 1000, "out": 100}]}'
                )
                yield Skipped(row.origin, "malformed", message)

    def rows(self) -> Iterator[Row | Malformed]:
        row = None
        bad: list[Malformed] = []
        for file in self._files:
            for row in decode_rows(file.chunks(), file.name):
                if isinstance(row, Row):
                    bad.clear()
                elif len(bad) < limits.BAD_ROWS:
                    bad.append(row)
                else:
                    what = f"this and the next {limits.BAD_ROWS:,} rows are not JSON"
                    raise limits.exceeded(bad[0].skipped.origin, what, "name a JSON trace")
                yield row
        if row is None:
            raise InputError(f"{self.source}: is empty; add a trace, or name another file")

    def _read(
        self, found: detect.Format, rows: Iterator[Row | Malformed]
    ) -> Iterator[Tree | Skipped]:
        undecoded: list[Skipped] = []
        uses: Counter[str] = Counter()
        has_all_rows = False

        def decoded() -> Iterator[Row]:
            nonlocal has_all_rows
            for row in rows:
                if isinstance(row, Row):
                    yield row
                else:
                    undecoded.append(row.skipped)
            has_all_rows = True

        for item in found.read(decoded(), self.options):
            yield from undecoded
            undecoded.clear()
            if isinstance(item, Tree):
                if not uses:
                    self.is_read_at_once = has_all_rows
                # The id seeds a trace's text, so namesakes would share prefixes by accident.
                uses[item.trace_id] += 1
                if uses[item.trace_id] > 1:
                    item.trace_id += f"#{uses[item.trace_id]}"
            yield item
        yield from undecoded


def is_on_disk(source: str) -> bool:
    """Not a pipe or a download, so reading it takes nothing away and waits for nobody."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's fails on an unknown user)
    return source != "-" and (path.is_file() or path.is_dir())


def sound(
    items: Iterable[Sound | Skipped],
    source: str,
    skip_malformed: bool,
    note: Callable[[Skipped], None],
) -> Iterator[Sound]:
    """Note what is left out. Fail at the end if any was malformed, or if nothing is left."""
    kept = malformed = 0
    for item in items:
        if isinstance(item, Skipped):
            note(item)
            malformed += item.reason == "malformed"
        else:
            kept += 1
            yield item
    if not kept:
        raise InputError(f"{source}: holds no sound session, so nothing was written")
    if malformed and not skip_malformed:
        raise InputError(
            f"{source}: {malformed:,} malformed, so nothing was written; "
            "fix the lines above, or pass --skip-malformed"
        )
