"""This module writes the sentences that say what caused a change."""

from treeplay.reports.verdict.phrases import (
    amount_text,
    change_text,
    interval_excludes_zero,
    join_list,
    lowercase_first,
    movement_text,
)
from treeplay.store.comparison import Cause, Change, Factor

_SHORT_TITLES = {
    "step_time": "decode step time",
    "front_end": "HTTP front end",
    "stalls": "freezes",
}


def cause_summary(cause: Cause, has_changed: bool) -> str:
    """Name the blamed factors, and then list the others by whether they changed.

    `has_changed` is true if the point regressed or improved.
    """
    by_name = {factor.name: factor for factor in cause.factors}
    sentences = []
    if cause.blamed:
        sentences.append(join_list([_factor_change(by_name[name]) for name in cause.blamed]))
    elif has_changed:
        sentences.append("the data does not show the cause" + _changed_stages(cause))

    changed = [f for f in cause.factors if f.moved and f.name not in cause.blamed]
    # A part of a factor, such as `prefix_hit.device`, is mentioned only if it changed.
    top_level = [factor for factor in cause.factors if "." not in factor.name]
    unchanged = [factor for factor in top_level if factor.moved is False]
    inconclusive = [f for f in top_level if f.moved is None and f.change is not None]
    if changed:
        heading = "also changed, but not blamed" if has_changed else "seems to have changed"
        sentences.append(f"{heading}: {', '.join(map(_factor_change, changed))}")
    if unchanged:
        sentences.append(f"no change: {', '.join(map(_short_title, unchanged))}")
    if inconclusive:
        sentences.append(f"inconclusive: {', '.join(map(_short_title, inconclusive))}")
    return " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences)


def cause_text(cause: Cause) -> str:
    """Return the cause's summary, with the share of the change that the blamed factors explain.

    The share is left out unless the mean request time has clearly changed.
    """
    shares = [factor.share for factor in cause.factors if factor.name in cause.blamed]
    if cause.request_time is None or not shares or None in shares:
        return cause.summary
    share = sum(filter(None, shares))
    if share <= 0:
        return cause.summary
    part = "all" if share > 0.995 else f"{share:.0%}"
    change = change_text(cause.request_time, "")
    explains = f"which accounts for {part} of the {change} change in mean E2E latency"
    first_sentence, _, rest = cause.summary.partition(". ")
    return f"{first_sentence.rstrip('.')}, {explains}. {rest}".strip()


def _changed_stages(cause: Cause) -> str:
    """Return a clause on the stages of a request whose time changed, or "" if there are none."""
    changed = [_stage_change(stage) for stage in cause.stages if interval_excludes_zero(stage)]
    return f"; in the mean request, {join_list(changed)}" if changed else ""


def _stage_change(stage: Change) -> str:
    before, after = amount_text(stage.base, "ms"), amount_text(stage.new, "ms")
    return f"{lowercase_first(stage.title)} time went from {before} to {after}"


def _short_title(factor: Factor) -> str:
    return _SHORT_TITLES.get(factor.name) or lowercase_first(factor.title)


def _factor_change(factor: Factor) -> str:
    if factor.name == "queueing":  # A queue grows from almost nothing, so a ratio says little.
        before, after = amount_text(factor.base, factor.unit), amount_text(factor.new, factor.unit)
        verb = "rose" if (factor.change or 0) > 0 else "fell"
        return f"{lowercase_first(factor.title)} {verb} from {before} to {after}"
    where = f" for {lowercase_first(factor.cell.title)}" if factor.cell else ""
    return movement_text(factor) + where
