"""This module formats the values, changes and lists that a verdict's sentences and tables use."""

from collections.abc import Sequence
from itertools import takewhile

import orjson

from treeplay.servers.redaction.secrets import REDACTED
from treeplay.store.codes import Code
from treeplay.store.comparison import (
    Change,
    ComparedPoint,
    Difference,
    Factor,
    JudgedMetric,
    Point,
    Source,
    Trait,
    Trend,
)

_MAX_VALUE_CHARS = 80
# These metrics show a blamed factor best. Any other factor is shown by the metric of its own name.
_METRICS_OF_FACTOR = {
    "step_time": ("step_time", "token_time"),
    "queueing": ("ttft_mean_ms",),
    "stalls": ("stall_share", "silent_share"),
}


def lowercase_first(title: str) -> str:
    """Lowercase a title's first letter, unless it begins with an abbreviation like TTFT or E2E."""
    is_abbreviation = title[1].isupper() or title[1].isdigit()
    return title if is_abbreviation else title[0].lower() + title[1:]


def join_list(parts: Sequence[str], conjunction: str = "and") -> str:
    """Join the parts in the form "a, b and c"."""
    if len(parts) < 2:
        return "".join(parts)
    return f"{', '.join(parts[:-1])} {conjunction} {parts[-1]}"


def amount_text(value: float | None, unit: str) -> str:
    """Format a metric's value, as in "8.23 ms" or "89.2%"."""
    if value is None:
        return "-"
    if unit == "share":
        return f"{value:.1%}"
    if unit in ("lines", "requests") or value >= 1000:
        decimals = 0
    elif value >= 100:
        decimals = 1
    elif value >= 1:
        decimals = 2
    else:
        decimals = 3
    number = f"{value:,.{decimals}f}"
    return f"{number} {unit}" if unit in ("ms", "tok/s", "MHz", "W", "J") else number


def change_text(change: float | None, unit: str) -> str:
    """Format a change with its sign, as in "+1.5%", or "+0.3 pt" for a share."""
    if change is None:
        return "-"
    if change > 100:
        return ">100x"
    suffix = " pt" if unit == "share" else "%"
    return f"{change * 100:+z.1f}{suffix}"


def magnitude_text(change: float, unit: str) -> str:
    """Format a change without its sign, as in "1.5%", or "0.3 points" for a share."""
    return f"{abs(change) * 100:.1f} points" if unit == "share" else f"{abs(change):.1%}"


def interval_text(row: Change) -> str:
    """Format a row's confidence interval, or return "" if it has none."""
    return " to ".join(change_text(end, row.unit) for end in row.interval or ())


def interval_excludes_zero(row: Change) -> bool:
    low, high = row.interval or (0, 0)
    return low * high > 0


def metric_change_text(row: Change | Trend) -> str:
    """Name a metric and its change, as in "prefill speed -5.8%"."""
    return f"{lowercase_first(row.title)} {change_text(row.change, row.unit)}"


def movement_text(row: Change) -> str:
    """Say how a metric moved, as in "prefill speed fell by 5.8%"."""
    change = row.change or 0
    verb = "rose" if change > 0 else "fell"
    return f"{lowercase_first(row.title)} {verb} by {magnitude_text(change, row.unit)}"


def verdict_text(point: Point) -> str:
    if point.problem_code == Code.POINTS_NOT_RUN:
        return "not run"
    if point.problem_code == Code.BOTH_FAILED:
        return "not compared"
    return "too noisy to tell" if point.verdict == "too_noisy" else point.verdict or "not compared"


def deciding_metrics(point: ComparedPoint) -> list[JudgedMetric]:
    """Return the metrics that regressed or improved with the point, those of its cause first."""
    if point.verdict not in ("regressed", "improved"):
        return []
    blamed = point.cause.blamed if point.cause else []
    of_cause = [name for factor in blamed for name in _METRICS_OF_FACTOR.get(factor, (factor,))]

    def order(row: JudgedMetric) -> int:
        if row.name in of_cause:
            return of_cause.index(row.name)
        return len(of_cause) if row.is_primary else len(of_cause) + 1

    rows = [row for row in (*point.metrics, *point.cells) if row.verdict == point.verdict]
    return sorted(rows, key=order)


def verdict_label(row: JudgedMetric) -> str | None:
    """Return a metric's verdict as the text and the page both show it.

    An unchanged metric that has clearly moved is labelled "within the threshold", because
    "unchanged" would contradict the numbers beside it.
    """
    if row.verdict == "unchanged" and interval_excludes_zero(row):
        return "within the threshold"
    return row.verdict


def is_token_time(row: JudgedMetric) -> bool:
    """Return whether the row is decode time per token, in any of the ways of measuring it."""
    return row.name in ("token_time", "fixed_token_time", "replay_token_time")


def source_text(source: Source) -> str:
    """Say where a figure comes from."""
    if source == Source.TRACE_BATCH:
        return "calibration, trace prompts"
    if source.is_calibrated:
        return "calibration"
    is_from_replies = source in (Source.RECORDS, Source.USAGE, Source.TOTALS)
    return "replies" if is_from_replies else "server metrics"


def factor_source_text(factor: Factor) -> str:
    if factor.cell:
        return factor.cell.title
    return source_text(factor.source_code) if factor.source_code else "no data"


def difference_text(difference: Difference) -> str:
    """Describe a changed version, flag, label or variable, as in "flag page_size: 1 -> 64"."""
    if difference.base == difference.new == REDACTED:
        values = "changed (the value is redacted; run with --show-env to save it)"
    else:
        before, after = value_text(difference, is_new=False), value_text(difference, is_new=True)
        values = f"{before} -> {after}"
    kind = "server" if difference.kind == "version" else difference.kind
    return f"{kind} {difference.key}: {values}"


def trait_text(trait: Trait) -> str:
    """Describe a setting and its value, as in "flag dp_size=8"."""
    as_added = Difference(trait.kind, trait.key, None, trait.value, "added")
    kind = "server" if trait.kind == "version" else trait.kind
    if trait.value is None:
        return f"no {kind} {trait.key}"
    return f"{kind} {trait.key}={value_text(as_added, is_new=True)}"


def value_text(difference: Difference, is_new: bool) -> str:
    """Format one side of a difference. A long value is cut to the part where the sides diverge."""
    if difference.how == ("removed" if is_new else "added"):
        return "absent"
    value = difference.new if is_new else difference.base
    text = value if value and isinstance(value, str) else orjson.dumps(value).decode()
    if len(text) <= _MAX_VALUE_CHARS:
        return text
    char_pairs = zip(str(difference.base), str(difference.new), strict=False)
    shared_chars = len(list(takewhile(lambda pair: pair[0] == pair[1], char_pairs)))
    start = max(min(shared_chars - 20, len(text) - _MAX_VALUE_CHARS), 0)
    end = start + _MAX_VALUE_CHARS
    prefix = "..." if start else ""
    suffix = "..." if end < len(text) else ""
    return prefix + text[start:end] + suffix
