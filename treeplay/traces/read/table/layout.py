"""This module decides from a table's first rows how the whole table is read.

Nothing ambiguous is passed over in silence. If an ambiguity would change the load, the table is
rejected, and the error names the flag that resolves it. A smaller assumption gets a note.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from treeplay.traces.model import NOTE, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.read.table.cells import NumberColumn, TimeColumn
from treeplay.traces.read.table.columns import (
    columns_from_flags,
    find_columns,
    flag_for,
    format_names,
    normalize_name,
)

# Mooncake, AIPerf, BurstGPT and Vidur do not state the unit of their times, so it is inferred from
# the names of their other columns.
_TIME_UNIT_BY_COLUMN = {"inputlength": "ms", "outputlength": "ms", "textinput": "ms"}
_TIME_UNIT_BY_COLUMN |= {"requesttokens": "s", "numprefilltokens": "s"}
# An unused column whose name contains one of these words may have been meant for the role.
_ROLE_HINTS = {
    "time": ("time", "date", "when"),
    "session": ("session", "user"),
    "cached": ("cache",),
}
_DATE = re.compile(r"\d{1,4}[./-]\d\d?[./-]\d{2,4}")
_REQUEST_COUNT = re.compile(r"(n|num|total)?(model)?(requests|requestcount|calls)")
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]""")
# Text that is this much shorter than its token count is only a preview or a title.
_PREVIEW_BYTES_PER_TOKEN = 1
_MIN_MISSING_TOKENS = 200

_MIN_SUMMED_ROWS = 3  # Two rows can add up to a third by chance, as 100 and 200 do to 300.
_TOTALS_LABEL = re.compile(r"(\S+ |sub)?totals?|sum|average|mean", re.IGNORECASE)


def _totals_row_error(origin: str) -> Malformed:
    remedy = "remove it or, if it is a request, move or rename it"
    return Malformed(origin, "it holds the sums of other rows", remedy)


class TableLayout:
    """A table layout holds the columns' roles, their formats, and notes on what was assumed.

    The constructor raises Malformed if the sample leaves the load ambiguous.
    """

    def __init__(self, sample: Sequence[Row], options: ReadOptions) -> None:
        self.notes: list[Skipped] = []
        self.columns = columns = find_columns(sample, columns_from_flags(options))
        self._sample = sample
        self._origin = sample[0].origin
        self._names = list(dict.fromkeys(name for row in sample for name in row.value))
        self._normalized_names = set(map(normalize_name, self._names))
        self.counts = {
            role: NumberColumn(columns[role], sample, are_whole=True)
            for role in columns.keys() & ("input", "output", "cached", "written", "limit")
        }
        self._reject_unsupported_rows()
        self.has_text = bool(columns.keys() & ("prompt", "instruction")) and not self._is_preview()
        self._require_lengths()
        self.input_excludes_cache = self._input_excludes_cache()
        self.times: dict[str, TimeColumn] = {}
        for role in ("time", "end", "duration", "delay"):
            if role in columns:
                self._add_times(role)
        if self.has_text and "reply" in columns and not all(map(columns["reply"].value_in, sample)):
            self._note(
                f"where {columns['reply'].name!r} is empty, a request runs to its output limit"
            )
        self._note_unused()

    def _note(self, message: str) -> None:
        self.notes.append(Skipped(self._origin, NOTE, message))

    def _sampled(self, role: str) -> list[int]:
        """Return the role's count in each sampled row, with 0 where there is none."""
        numbers = self.counts.get(role)
        return [numbers.count_or_zero(row) if numbers else 0 for row in self._sample]

    def _reject_unsupported_rows(self) -> None:
        for name in self._names:
            cells = [row.value.get(name) for row in self._sample]
            if _REQUEST_COUNT.fullmatch(normalize_name(name)) and any(
                c not in (None, 1, "1") for c in cells
            ):
                problem = f"{name!r} shows that a row sums several requests"
                raise Malformed(self._origin, problem, "export a row for each request")
            holds_prompts = name == "messages" or name in (c.name for c in self.columns.values())
            if holds_prompts and any(_MESSAGE_LIST.match(str(cell)) for cell in cells):
                problem = f"{name!r} holds lists of messages, but not as JSON in every row"
                raise Malformed(self._origin, problem, "write them with json.dumps")

    def _is_preview(self) -> bool:
        if not self.counts.keys() >= {"input", "output"}:
            return False
        text_roles = self.columns.keys() & ("prompt", "instruction", "system")
        texts = [self.columns[role] for role in text_roles]
        size = sum(len(str(text.value_in(row) or "")) for text in texts for row in self._sample)
        missing = sum(self._sampled("input")) - size / _PREVIEW_BYTES_PER_TOKEN
        if is_preview := missing > _MIN_MISSING_TOKENS * len(self._sample):
            self._note("the text is far shorter than its token count, so prompts are generated")
        return is_preview

    def _require_lengths(self) -> None:
        missing = [role for role in ("input", "output") if role not in self.columns]
        if missing and not self.has_text:
            names = []
            for name in self._names:
                is_empty = all(row.value.get(name) is None for row in self._sample)
                names.append(f"{name} (empty)" if is_empty else name)
            remedy = "pass " + " ".join(f"--column {role}=NAME" for role in missing)
            if len(missing) > 1:
                remedy += ", or --column prompt=NAME for text"
            problem = (
                f"it is unclear which of {format_names(names)} counts the "
                f"{' and the '.join(missing)} tokens"
            )
            raise Malformed(self._origin, problem, remedy)

    def _input_excludes_cache(self) -> bool:
        """Return whether the input count excludes cache reads and writes, as Anthropic's does."""
        if self._normalized_names & {"cachereadinputtokens", "cachecreationinputtokens"}:
            return "inputtokens" in self._normalized_names or self._exceeds_input()
        if exceeds_input := self._exceeds_input():
            self._note("the cached token counts exceed the input count, so they are added to it")
        return exceeds_input

    def _exceeds_input(self) -> bool:
        rows = zip(*map(self._sampled, ("input", "cached", "written")), strict=True)
        return "input" in self.counts and any(
            read + written > input_tokens for input_tokens, read, written in rows
        )

    def _add_times(self, role: str) -> None:
        column = self.columns[role]
        known_units = (
            unit for name, unit in _TIME_UNIT_BY_COLUMN.items() if name in self._normalized_names
        )
        default_unit = next(known_units, None)
        if role == "end" and "time" in self.times:
            default_unit = self.times["time"].unit
        times = TimeColumn(role, column, self._sample, default_unit)
        if times.unit is None:
            unit_remedy = f"pass {flag_for(role, column, 's')} (or ms, us, ns, min, h, d)"
            if role in ("duration", "delay"):
                self._note(f"{column.name!r} has no unit and is not used; to use it, {unit_remedy}")
                return
            if times.may_count_days:
                problem = f"{column.name!r} may hold a spreadsheet's day numbers"
                remedy = f"pass {flag_for(role, column, 'd')} if so, or else give the unit s or ms"
                raise Malformed(self._origin, problem, remedy)
            if all(amount.is_integer() for amount in times.amounts) and len(set(times.amounts)) > 1:
                raise Malformed(self._origin, f"{column.name!r} has no unit", unit_remedy)
            self._note(
                f"{column.name!r} has no unit and is taken as seconds; to be sure, {unit_remedy}"
            )
            times.unit = "s"
        self.times[role] = times

    def _note_unused(self) -> None:
        used = {name for column in self.columns.values() for name in (column.name, column.day)}
        unused = [name for name in self._names if name not in used]
        for role in _ROLE_HINTS:
            if role in self.columns:
                continue
            for name in unused:
                is_date = role == "time" and _DATE.match(str(self._sample[0].value.get(name)))
                if is_date or any(word in name.lower() for word in _ROLE_HINTS[role]):
                    self._note(f"{name!r} is not used; to use it, pass --column {role}=NAME")
                    break


class TotalsDetector:
    """This detects a row of totals by its numbers, so its label may be in any language."""

    def __init__(self, counts: Mapping[str, NumberColumn]) -> None:
        self._columns = [counts[role] for role in ("input", "output") if role in counts]
        self._rows = 0
        self._totals = [0] * len(self._columns)
        self._first_origin = ""
        self._first_counts = self._totals

    def check(self, row: Row, is_last: bool) -> None:
        """Take the next row, and raise Malformed if it holds the totals of the rows above it."""
        counts = [column.count_or_zero(row) for column in self._columns]
        first_cell = str(next(filter(None, row.value.values()), ""))
        if (
            row.is_from_table
            and any(counts)
            and _TOTALS_LABEL.fullmatch(first_cell.removesuffix(":"))
        ):
            raise _totals_row_error(row.origin)
        # In the middle of a table, a single column would match by chance too often.
        has_two_counts = len(counts) > 1 and all(counts)
        is_conclusive = has_two_counts or (is_last and any(counts))
        if is_conclusive and self._rows >= _MIN_SUMMED_ROWS and counts == self._totals:
            raise _totals_row_error(row.origin)
        if not self._rows:
            self._first_origin = row.origin
            self._first_counts = counts
        self._rows += 1
        self._totals = [total + count for total, count in zip(self._totals, counts, strict=True)]

    @property
    def first_row_may_be_totals(self) -> bool:
        """Return whether the first row could still turn out to hold the totals of all others."""
        pairs = zip(self._totals, self._first_counts, strict=True)
        return any(self._first_counts) and all(total <= 2 * first for total, first in pairs)

    def check_first_row(self) -> Iterator[Skipped]:
        """After the last row, report the first row if it holds the totals of all others."""
        doubled = [2 * count for count in self._first_counts]
        if self._rows > _MIN_SUMMED_ROWS and any(doubled) and doubled == self._totals:
            yield _totals_row_error(self._first_origin).skipped
