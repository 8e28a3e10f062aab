"""Read tables, in which each flat row is a request.

A row has token counts or a prompt, and may have a time and a session. With no session column, each
row is a session. `TableLayout` decides from the first rows what each column means and how it writes
its values. A row is skipped if its `status`, `finish_reason`, `error` or `success` says that it
failed. A row that sums other rows is malformed.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from unicodedata import normalize

from treeplay.traces.chat.replies import is_failure
from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.conversation import ChatRequest
from treeplay.traces.infer.logs.linking import order_tied_requests
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.logs.trees import LogTreeBuilder
from treeplay.traces.infer.messages import Message, estimated_tokens
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.encoding import REPLACEMENT_CHARACTER
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.read.table.cells import NULL_WORDS
from treeplay.traces.read.table.columns import find_columns, normalize_name
from treeplay.traces.read.table.layout import TableLayout, TotalsDetector

NAME = "table"

_SAMPLE_ROWS = 1000
_OUTCOME_COLUMNS = ("error", "success", "finishreason")
_FALSE_VALUES = ("false", "0", "no")
_TIME_ROUNDING_S = 60  # an end time truncated to the minute may precede its start by this much
_PROMPT_ROLES = ("instruction", "prompt")  # Alpaca has both columns, and they are joined


def claims(row: Row) -> bool:
    try:
        found = find_columns([row], {})
    except Malformed:
        return True
    return row.is_from_table or not found.keys().isdisjoint(("input", "prompt", "instruction"))


def read(
    rows: Iterator[Row], options: ReadOptions, is_sorted: Callable[[], bool] = lambda: False
) -> Iterator[Tree | Skipped]:
    """Yield the table's trees, lazily if it has no sessions and is in order of time.

    `is_sorted` checks the order. It takes a pass over the whole table, so it is called only if
    needed.
    """
    sample = list(islice(rows, _SAMPLE_ROWS))
    try:
        layout = TableLayout(sample, options)
    except Malformed as error:
        yield error.skipped
        return
    yield from layout.notes
    trees = LogTreeBuilder(options)
    has_sessions = bool(layout.columns.keys() & ("session", "agent"))
    has_times = bool(layout.times.keys() & ("time", "end"))
    is_streamed = not has_sessions and (not has_times or is_sorted())
    log = []
    for item in _TableReader(layout, trees, sample[0]).requests(chain(sample, rows)):
        if isinstance(item, Skipped):
            yield item
        elif is_streamed:
            yield from trees.build([item])
            trees.forget_prompts()
        else:
            log.append(item)
    if has_times:
        yield from order_tied_requests(log)
    yield from trees.build(log)


def is_in_order(rows: Iterator[Row], options: ReadOptions) -> bool:
    """Return whether no row starts before the one above it. Only the times are read."""
    sample = list(islice(rows, _SAMPLE_ROWS))
    layout = TableLayout(sample, options)
    roles = ["time"] if "time" in layout.times else layout.times.keys() & ("end", "duration")

    def starts_s() -> Iterator[float]:
        for row in chain(sample, rows):
            with suppress(Malformed):  # `read` reports the row
                start_s, _ = _start_and_duration_s(
                    {role: layout.times[role].seconds(row) for role in roles}
                )
                if start_s is not None:
                    yield start_s

    return all(earlier <= later for earlier, later in pairwise(starts_s()))


def _start_and_duration_s(times_s: dict[str, float | None]) -> tuple[float | None, float]:
    start_s, end_s = times_s.get("time"), times_s.get("end")
    duration_s = times_s.get("duration") or 0.0
    if end_s is None:
        return start_s, duration_s
    if start_s is None:
        start_s = end_s - duration_s
    return start_s, end_s - start_s


class _TableReader:
    def __init__(self, layout: TableLayout, trees: LogTreeBuilder, first_row: Row) -> None:
        self._layout = layout
        self._columns = layout.columns
        self._trees = trees
        self._outcome_columns = [
            name for name in first_row.value if normalize_name(name) in _OUTCOME_COLUMNS
        ]

    def requests(self, rows: Iterator[Row]) -> Iterator[LoggedRequest | Skipped]:
        sums = TotalsDetector(self._layout.counts)
        pending: list[LoggedRequest | Skipped] = []  # held back while the first row may be a total
        for row, following in pairwise(chain(rows, [None])):
            assert row
            try:
                sums.check(row, is_last=following is None)
                pending.append(self._request(row))
            except Malformed as error:
                pending.append(error.skipped)
            if not sums.first_row_may_be_totals:
                yield from pending
                pending.clear()
        total_rows = list(sums.check_first_row())
        yield from total_rows + pending[len(total_rows) :]

    def _has_failed(self, row: Row) -> bool:
        cells = ((name, row.get(name)) for name in self._outcome_columns)
        outcomes = {
            normalize_name(name): str(cell).lower() for name, cell in cells if cell is not None
        }
        has_error = outcomes.get("error", "") not in ("", *_FALSE_VALUES, *NULL_WORDS)
        statuses = self._label(row, "status"), outcomes.get("finishreason")
        return (
            has_error or outcomes.get("success") in _FALSE_VALUES or any(map(is_failure, statuses))
        )

    def _request(self, row: Row) -> LoggedRequest | Skipped:
        if self._has_failed(row):
            return Skipped(row.origin, "failed", "the request failed when it was logged")
        counts = {role: numbers.count(row) for role, numbers in self._layout.counts.items()}
        times_s = {role: times.seconds(row) for role, times in self._layout.times.items()}
        if not self._layout.has_text:
            for role in ("input", "output"):
                if counts[role] is None:
                    raise self._missing(row, role)
        if "time" in times_s and times_s["time"] is None:
            raise self._missing(row, "time")
        prompt, cached = counts.get("input"), counts.get("cached")
        if prompt is not None and self._layout.input_excludes_cache:
            prompt += (cached or 0) + (counts.get("written") or 0)
        if prompt == 0 and not self._layout.has_text:
            return Skipped(row.origin, "failed", "the request has no input tokens, so it never ran")
        if prompt and cached and cached > prompt:
            problem = f"{self._columns['cached'].name} is above {self._columns['input'].name}"
            raise Malformed(row.origin, problem, "add the cached tokens to the input")
        start_s, api_time_s = _start_and_duration_s(times_s)
        if times_s.get("end") is not None and api_time_s < -_TIME_ROUNDING_S:
            problem = "the request ends before it starts"
            raise Malformed(row.origin, problem, "give both times with their date and zone")
        logged = LoggedRequest(
            origin=row.origin,
            is_timed=start_s is not None,
            start_s=start_s or 0.0,
            api_time_s=max(api_time_s, 0.0),
            pause_s=max(times_s.get("delay") or 0.0, 0.0),
            usage=TokenCounts(prompt, counts.get("output"), cached),
            sender=self._sender(row),
            kind=normalize("NFKC", self._label(row, "model") or "").casefold(),
        )
        if self._layout.has_text:
            if not any(self._text(row, role) for role in _PROMPT_ROLES):
                return Skipped(row.origin, "empty", "the row has no prompt")
            self._add_text(logged, row, counts.get("limit"))
        return logged

    def _missing(self, row: Row, role: str) -> Malformed:
        return Malformed(row.origin, f"{self._columns[role].name} is missing", "add it")

    def _sender(self, row: Row) -> Sender:
        labels = (self._label(row, role, Row.key) for role in ("session", "agent", "parent"))
        session, agent, parent = (
            None if str(label).lower() in NULL_WORDS else label for label in labels
        )
        # A column such as `conversation` may hold private text, so only an id column is saved.
        column = self._columns.get("session")
        is_id = bool(column and normalize_name(column.name).endswith(("id", "session")) and session)
        if "agent" in self._columns:
            prefix = f"{session}/" if session else ""
            agent = prefix + (agent or "")
            if parent:
                parent = prefix + parent
        return Sender(session, agent or session, parent, is_id_public=is_id)

    def _add_text(self, logged: LoggedRequest, row: Row, limit: int | None) -> None:
        system, reply = self._text(row, "system"), self._text(row, "reply")
        prompt = "\n\n".join(filter(None, (self._text(row, role) for role in _PROMPT_ROLES)))
        turns = [("system", system)] if system else []
        history = row.get("history")
        for pair in history if isinstance(history, list) else ():
            if not (isinstance(pair, list) and list(map(type, pair)) == [str, str]):
                raise row.type_error("history", "a list of pairs of a prompt and its reply")
            turns += zip(("user", "assistant"), pair, strict=True)
        turns.append(("user", prompt))
        messages = tuple(self._message(row, role, content) for role, content in turns)
        reply_tokens = logged.usage.output
        if reply_tokens is None and reply:
            reply_tokens = estimated_tokens(len(reply.encode(errors="replace")))
        logged.turn = ChatRequest(messages, {}, reply_tokens, limit)
        logged.prompt = self._trees.prompts.path(logged.turn.pieces())

    def _message(self, row: Row, role: str, content: str) -> Message:
        return self._trees.meter.message(Row({"role": role, "content": content}, row.origin))

    def _text(self, row: Row, role: str) -> str | None:
        text = self._label(row, role)
        if text and row.is_from_table and REPLACEMENT_CHARACTER in text:
            problem = "the text is damaged, or is not in the encoding of the rows before it"
            raise Malformed(row.origin, problem, "repair it, and save the file as UTF-8")
        return text

    def _label(
        self, row: Row, role: str, getter: Callable[[Row, str], str | None] = Row.identifier
    ) -> str | None:
        if (column := self._columns.get(role)) is None:
            return None
        return getter(Row({column.name: column.value_in(row)}, row.origin), column.name)
