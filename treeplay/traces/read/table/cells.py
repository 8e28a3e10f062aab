"""This module reads the counts and times in a table's cells.

Number and date formats vary by locale, so each column's format is inferred from its first rows. A
cell that could be read in two ways is rejected, never guessed.
"""

import re
from argparse import ArgumentTypeError
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from treeplay import values
from treeplay.errors import InputError
from treeplay.traces import limits
from treeplay.traces.read.rows import Malformed, Row, iso_time_s, unix_s
from treeplay.traces.read.table.columns import TableColumn, flag_for

_SPACE_IN_NUMBER = re.compile(r"(?<=\d)[\s'’](?=\d{3})")  # noqa: RUF001
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?")
_GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}([{mark}]\d{{3}})+(?![{mark}\d])") for mark in ",."}
_ROUNDED = re.compile(r"\d([.,]\d{1,7})?E\+(09|1\d)")
_DAY_AND_MONTH = re.compile(r"(\d\d?)([./-])(\d\d?)\2\d{2,4}\b")
NULL_WORDS = frozenset(("null", "none", "nan", "n/a", "#n/a", "na", "<na>", "nat", "-", "\\n"))
SECONDS_PER_UNIT = {
    "s": 1.0,
    "ms": 1e-3,
    "us": 1e-6,
    "ns": 1e-9,
    "min": 60.0,
    "h": 3600.0,
    "d": 86400.0,
}
_PLAIN_DIGITS = len(str(limits.TOKENS)) - 1
MIN_UNIX_TIME_S = 1e9
_PACKED_DATE = re.compile(r"^20\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d[0-5]\d$")
_DAYS_AND_CLOCK = re.compile(r"(?:P|(?=\d))(?:(\d+)(?:D| days?,? ))?T?(\d+)[H:](\d+)[M:]([\d.]+)S?")
_DATE_OR_TIME = re.compile(
    rf"{_PACKED_DATE.pattern}|\d:\d\d|\d[./ -]+\w+[.,/ -]+\d\d|[a-z]{{3}}\.? \d+, \d{{4}}",
    re.IGNORECASE,
)
# This supplies the parts that a cell lacks. It is a leap year, so every date is valid.
_DEFAULT_DATE = datetime(2000, 1, 1)
_CLOCK_ALONE = re.compile(r"T?\d\d?:[\d:.,]+ ?[a-z. ]*([-+][\d:]+)?", re.IGNORECASE)
_SPREADSHEET_DAYS = (40_000, 60_000)  # the years 2009 to 2064


class NumberColumn:
    """This reads a column of numbers whose commas or periods may mark thousands or decimals."""

    def __init__(self, column: TableColumn, sample: Sequence[Row], are_whole: bool) -> None:
        self.column = column
        cells = [cell for cell in map(column.value_in, sample) if isinstance(cell, str)]
        cells = [_SPACE_IN_NUMBER.sub("", cell) for cell in cells]
        cells = list(filter(_NUMBER.fullmatch, cells))
        self._thousands_mark = None
        # If the sampled counts are all plain digits, a mark in a later count can only separate
        # thousands.
        self._is_plain_count = are_whole and all(map(str.isdecimal, cells))
        self._is_ambiguous = False
        for mark, grouped in _GROUPED.items():
            marked = [cell for cell in cells if mark in cell]
            if not marked or not all(map(grouped.match, marked)):
                continue
            is_certain = any(cell.count(mark) > 1 or {",", "."} <= set(cell) for cell in marked)
            all_end_in_zeros = len(marked) == len(cells) and all(c.endswith("000") for c in marked)
            if is_certain or (are_whole and not (all_end_in_zeros and mark == ".")):
                self._thousands_mark = mark
            else:
                self._is_ambiguous = are_whole or mark == ","

    def cell(self, row: Row) -> Row:
        """Return a row with only this cell, normalized, so that `Row`'s getters can read it."""
        value = _unless_absent(self.column.value_in(row))
        if isinstance(value, str) and _NUMBER.fullmatch(text := _SPACE_IN_NUMBER.sub("", value)):
            if self._is_ambiguous and not text.isdecimal():
                problem = f"{self.column.name} is {value!r}, which may be thousands or a fraction"
                raise Malformed(row.origin, problem, "save numbers with no separators")
            if _ROUNDED.fullmatch(text):
                problem = f"{self.column.name} is {value!r}, so a spreadsheet rounded a long number"
                raise Malformed(row.origin, problem, "save it again with all its digits")
            if self._is_plain_count and any(
                pattern.fullmatch(text) for pattern in _GROUPED.values()
            ):
                text = re.sub("[,.]", "", text)
            if self._thousands_mark:
                text = text.replace(self._thousands_mark, "")
            value = text.replace(",", ".")
        return Row({self.column.name: value}, row.origin)

    def count(self, row: Row) -> int | None:
        value = self.column.value_in(row)
        if isinstance(value, str) and len(value) <= _PLAIN_DIGITS and value.isdecimal():
            return int(value)  # Nearly every cell is plain digits, and this is ten times faster.
        return self.cell(row).count(self.column.name)

    def count_or_zero(self, row: Row) -> int:
        try:
            return self.count(row) or 0
        except Malformed:
            return 0


class TimeColumn:
    """This reads a column of timestamps or durations. `unit` is None if it is unknown."""

    def __init__(
        self, role: str, column: TableColumn, sample: Sequence[Row], default_unit: str | None
    ) -> None:
        self.role = role
        self.column = column
        self._numbers = NumberColumn(column, sample, are_whole=False)
        self._dates = _Dates(role, column, sample)
        amounts = (self._amount(row, is_strict=False) for row in sample)
        self.amounts = [amount for amount in amounts if amount is not None]
        is_timestamp = role in ("time", "end")
        is_unix = is_timestamp and max(self.amounts, default=0) >= MIN_UNIX_TIME_S
        if column.unit in SECONDS_PER_UNIT:
            self.unit: str | None = column.unit
        elif is_unix or not self.amounts:
            self.unit = "unix"
        else:
            self.unit = default_unit
        self._is_timestamp = is_timestamp

    @property
    def may_count_days(self) -> bool:
        """Return whether the values could be a spreadsheet's serial day numbers."""
        return all(_SPREADSHEET_DAYS[0] < amount < _SPREADSHEET_DAYS[1] for amount in self.amounts)

    def seconds(self, row: Row) -> float | None:
        if (value := _unless_absent(self.column.value_in(row))) is None:
            return None
        # Every row of a large table passes through here before the run, so ISO dates are tried
        # first.
        if self._is_timestamp and str(value)[4:5] == "-" and (time_s := iso_time_s(str(value))):
            return time_s
        if (amount := self._amount(row, is_strict=True)) is not None:
            return (
                amount * SECONDS_PER_UNIT[self.unit]
                if self.unit in SECONDS_PER_UNIT
                else unix_s(amount)
            )
        try:
            is_date = (
                self._is_timestamp and _DATE_OR_TIME.search(str(value)) and " day" not in str(value)
            )
            return self._dates.seconds(row) if is_date else _duration_s(str(value))
        except (ArgumentTypeError, ValueError, OverflowError):
            expected = (
                "a date such as 2026-01-31T12:00:00Z" if self._is_timestamp else "one such as 2s"
            )
            raise self._numbers.cell(row).value_error(
                self.column.name, f"a number, or {expected}"
            ) from None

    def _amount(self, row: Row, is_strict: bool) -> float | None:
        """Return the cell as a number, or None if it is not one."""
        if _PACKED_DATE.match(str(self.column.value_in(row))):
            return None
        try:
            value = self._numbers.cell(row).get(self.column.name)
            amount = float(value)
        except Malformed:
            if is_strict:
                raise
            return None
        except (TypeError, ValueError, OverflowError):
            return None
        return amount if abs(amount) < 1e20 and not isinstance(value, bool) else None


class _Dates:
    """This parses a column of dates or clock times in a local format."""

    def __init__(self, role: str, column: TableColumn, sample: Sequence[Row]) -> None:
        self._role = role
        self._column = column
        matches = (_DAY_AND_MONTH.match(str(column.value_in(row))) for row in sample)
        matched = [match for match in matches if match]
        self._is_day_first: bool | None = {"dmy": True, "mdy": False}.get(column.unit or "")
        if self._is_day_first is None:
            for match in matched:
                first, separator, second = int(match[1]), match[2], int(match[3])
                if separator == "." or max(first, second) > 12:
                    self._is_day_first = second <= 12
        self._zones: set[str] = set()
        self._first_and_last_s: tuple[float, float] | None = None
        # Only time differences matter, so the order of day and month is irrelevant within one day.
        self._only_day = matched[0][0] if matched else None

    def seconds(self, row: Row) -> float:
        text = str(self._column.value_in(row))
        if (time_s := iso_time_s(text)) is not None:
            return time_s
        if re.fullmatch(r"\d+:\d\d[.,]\d+", text):
            problem = (
                f"{self._column.name} is {text!r}, so a spreadsheet dropped the date and the hour"
            )
            raise Malformed(row.origin, problem, "save it as yyyy-mm-dd hh:mm:ss.000")
        day = _DAY_AND_MONTH.match(text)
        if day and self._is_day_first is None and day[0] != self._only_day:
            problem = f"in {self._column.name}, {day[0]!r} may have the day or the month first"
            raise Malformed(
                row.origin, problem, f"pass {flag_for(self._role, self._column, 'dmy')} or mdy"
            )
        from dateutil import parser  # dateutil is slow both to import and to call.

        is_day_first = bool(day and self._is_day_first)
        moment = parser.parse(
            text, default=_DEFAULT_DATE, dayfirst=is_day_first, tzinfos=self._offset_s
        )
        time_s = float(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
        if moment.year == _DEFAULT_DATE.year:
            self._reject_wraparound(row, text, time_s)
        return time_s

    def _reject_wraparound(self, row: Row, text: str, time_s: float) -> None:
        """Reject a time with no date that may pass midnight, or a date that may pass New Year."""
        missing_part, period_days = ("date", 1) if _CLOCK_ALONE.fullmatch(text) else ("year", 366)
        first_s, last_s = self._first_and_last_s or (time_s, time_s)
        self._first_and_last_s = first_s, time_s
        step = (time_s - last_s) / SECONDS_PER_UNIT["d"] / period_days
        # Rows may be sorted in either direction, and slightly out of order. A long step against
        # that direction may be a new day or year.
        turns_back = step * (last_s - first_s) < 0
        if abs(step) > (1 / 24 if turns_back else 1 / 2):
            raise InputError(
                f"{row.origin}: {self._column.name} is {text!r} with no {missing_part}, so it may "
                "lie before or after the row above; write times such as 2026-01-31 12:00:00"
            )

    def _offset_s(self, zone: str | None, offset_s: int | None) -> int:
        """Return a time zone's offset, taking a zone that has only a name as UTC.

        Zone names are ambiguous. A single one is harmless because it shifts all rows equally, but a
        second one raises ValueError.
        """
        if zone and offset_s is None:
            self._zones.add(zone)
        if len(self._zones) > 1:
            raise ValueError(zone)
        return offset_s or 0


def _unless_absent(value: Any) -> Any:
    """Return None for what databases, pandas and R write in place of an empty cell."""
    return None if str(value).lower() in NULL_WORDS else value


def _duration_s(text: str) -> float:
    """Parse a duration such as `2.5s`, or one in pandas' format such as `0 days 00:00:02.5`."""
    if matched := _DAYS_AND_CLOCK.fullmatch(text):
        units = (SECONDS_PER_UNIT[unit] for unit in ("d", "h", "min", "s"))
        return sum(float(n or 0) * unit for n, unit in zip(matched.groups(), units, strict=True))
    return values.duration(text)
