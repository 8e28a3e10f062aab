"""This module reads a set of traces in any format, one tree at a time.

The first row that a format recognizes sets the format of the whole set. A bad row is reported as
a `Skipped` and reading goes on. Only an `InputError`, as for a damaged archive or an exceeded
limit, ends the reading.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, dropwhile
from pathlib import Path
from typing import TypeVar

from treeplay.errors import InputError
from treeplay.traces import limits
from treeplay.traces.formats import detect
from treeplay.traces.formats.agents.folder import AgentLogs, holds_agent_logs
from treeplay.traces.formats.datasets import table
from treeplay.traces.model import NOTE, NoValidTrace, Skipped, Tree
from treeplay.traces.read.containers import rows_of, rows_within
from treeplay.traces.read.files import find_files
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

Item = TypeVar("Item")


class TraceSet:
    """A trace set is all the traces in a file, a folder, a pipe (`-`) or a Hugging Face dataset."""

    def __init__(self, source: str, options: ReadOptions | None = None) -> None:
        self.source = source
        self.options = options or ReadOptions()
        # These two are known only after the first tree has been read.
        self.format: str | None = None
        self.is_read_at_once = False  # The format needed every row before it gave a tree.
        self._is_sorted: bool | None = None
        self._files = find_files(source)
        self.is_on_disk = is_on_disk(source)

    def trees(self) -> Iterator[Tree | Skipped]:
        """Make one lazy pass from the start. Raise InputError if the rest cannot be read."""
        if self._agent_logs:
            self.format = self._agent_logs.format
            yield from _with_unique_ids(self._agent_logs.trees())
            return
        rows = self.rows()
        unrecognized_rows = 0
        for row in rows:
            if isinstance(row, Malformed):
                yield row.skipped
            elif trace_format := detect.format_of(row, self.options):
                self.format = trace_format.NAME
                yield from _with_unique_ids(self._read(trace_format, chain([row], rows)))
                return
            elif unrecognized_rows < limits.BAD_ROWS:
                unrecognized_rows += 1
                yield detect.unclaimed(row)
            else:
                return

    @cached_property
    def _agent_logs(self) -> AgentLogs | None:
        if not holds_agent_logs(self._files, self.is_on_disk):
            return None
        return AgentLogs(self.source, self._files, self.options)

    def rows(self) -> Iterator[Row | Malformed]:
        """Yield the rows of all files in order."""
        row = None
        consecutive_bad_rows: list[Malformed] = []
        for file in self._files:
            for row in _unwrapped(rows_of(file, self.options)):
                if isinstance(row, Row):
                    consecutive_bad_rows.clear()
                elif len(consecutive_bad_rows) < limits.BAD_ROWS:
                    consecutive_bad_rows.append(row)
                else:
                    what = f"this and the next {limits.BAD_ROWS:,} rows are not JSON"
                    error = limits.exceeded(
                        consecutive_bad_rows[0].skipped.origin, what, "name a JSON trace"
                    )
                    raise NoValidTrace(str(error))
                yield row
        if row is None:
            raise InputError(
                f"{self.source}: is empty, or has only a header; add a trace, or name another file"
            )

    def _read(
        self, trace_format: detect.Format, rows: Iterator[Row | Malformed]
    ) -> Iterator[Tree | Skipped]:
        """Yield the format's trees, and report the undecodable rows that lie between them."""
        undecoded: list[Skipped] = []
        has_all_rows = has_trees = False

        def decoded() -> Iterator[Row]:
            nonlocal has_all_rows
            for row in rows:
                if isinstance(row, Row):
                    yield row
                else:
                    undecoded.append(row.skipped)
            has_all_rows = True

        if trace_format is table:
            items = table.read(decoded(), self.options, self._is_table_sorted)
        else:
            items = trace_format.read(decoded(), self.options)
        for item in items:
            yield from undecoded
            undecoded.clear()
            if isinstance(item, Tree) and not has_trees:
                self.is_read_at_once = has_all_rows
                has_trees = True
            yield item
        yield from undecoded

    def _is_table_sorted(self) -> bool:
        if self._is_sorted is None:
            rows = (row for row in self.rows() if isinstance(row, Row))
            rows_of_table = dropwhile(lambda row: not detect.format_of(row, self.options), rows)
            self._is_sorted = table.is_in_order(rows_of_table, self.options)
        return self._is_sorted


def _with_unique_ids(items: Iterator[Tree | Skipped]) -> Iterator[Tree | Skipped]:
    """Rename repeated trace ids. The id seeds the text, so equal ids would share prefixes."""
    uses: Counter[str] = Counter()
    for item in items:
        if isinstance(item, Tree):
            uses[item.trace_id] += 1
            if uses[item.trace_id] > 1:
                item.trace_id += f"#{uses[item.trace_id]}"
        yield item


def _unwrapped(rows: Iterator[Row | Malformed]) -> Iterator[Row | Malformed]:
    """Replace each wrapper object by the rows inside it, unless a format reads the wrapper."""
    for row in rows:
        inner = rows_within(row) if isinstance(row, Row) else None
        if isinstance(row, Row) and inner and not detect.format_of(row, ReadOptions()):
            yield from inner
        else:
            yield row


def is_on_disk(source: str) -> bool:
    """Return whether the source is a local file or folder, which can be reread without waiting."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's fails on an unknown user)
    return source != "-" and (path.is_file() or path.is_dir())


def no_valid_trace_error(source: str, problems: list[Skipped]) -> InputError:
    """Return one error that sums up a trace set in which no trace is valid."""
    worst = [problem for problem in problems if problem.reason == "malformed"]
    if not worst:
        worst = [problem for problem in problems if problem.reason != NOTE]
    if not worst:
        return InputError(f"{source}: holds no session to replay")
    rest = " (no other row can be replayed either)" if len(worst) > 1 else ""
    return NoValidTrace(f"{worst[0].origin}: {worst[0].message}{rest}")


def valid_items(
    items: Iterable[Item | Skipped],
    source: str,
    skip_malformed: bool,
    report: Callable[[Skipped], None],
) -> Iterator[Item]:
    """Yield the valid items, and pass each skipped one to `report`.

    Raise InputError at the end if no item was valid, or if one was malformed and `skip_malformed`
    is false.
    """
    has_valid_item = False
    malformed = 0
    # Problems wait for the first valid item, because a trace set without one gets a single message.
    unreported: list[Skipped] = []
    for item in items:
        if isinstance(item, Skipped):
            unreported.append(item)
            if item.reason == "malformed":
                malformed += 1
        else:
            has_valid_item = True
        if has_valid_item:
            for problem in unreported:
                report(problem)
            unreported.clear()
        if not isinstance(item, Skipped):
            yield item
    if not has_valid_item:
        raise InputError(f"{no_valid_trace_error(source, unreported)}; nothing was written")
    if malformed and not skip_malformed:
        raise InputError(
            f"{source}: {malformed:,} malformed, so nothing was written; "
            "fix the lines above, or pass --skip-malformed"
        )
