"""The cause of a change, in words."""

from treeplay.reports.verdict.words import amount_text, change_text, listed, lower, size_text
from treeplay.store.comparison import Cause, Change, Factor

_SHORT_TITLES = {
    "step_time": "decode step time",
    "front_end": "HTTP front end",
    "stalls": "freezes",
}


def cause_summary(cause: Cause, has_moved: bool) -> str:
    by_name = {factor.name: factor for factor in cause.factors}
    others = [f for f in cause.factors if f.moved and f.name not in cause.blamed]
    first = listed([_movement(by_name[name]) for name in cause.blamed])
    if has_moved and not first:
        first = "the data cannot tell the cause" + _where_the_time_went(cause)
    main = [factor for factor in cause.factors if "." not in factor.name]
    lists = {
        "also changed" if has_moved else "seems to have changed": list(map(_movement, others)),
        "no change": [_name(factor) for factor in main if factor.moved is False],
        "inconclusive": [_name(f) for f in main if f.moved is None and f.change is not None],
    }
    sentences = [first, *(f"{head}: {', '.join(items)}" for head, items in lists.items() if items)]
    return " ".join(f"{each[0].upper()}{each[1:]}." for each in sentences if each)


def cause_text(cause: Cause) -> str:
    """Add how much the blamed factors explain, where the request's time has plainly changed."""
    shares = [factor.share for factor in cause.factors if factor.name in cause.blamed]
    if cause.request_time is None or not shares or None in shares:
        return cause.summary
    first, _, rest = cause.summary.partition(". ")
    share, whole = sum(filter(None, shares)), change_text(cause.request_time, "")
    if share <= 0:
        return cause.summary
    part = "all" if share > 0.995 else f"{share:.0%}"
    explains = f"which directly explains {part} of the {whole} in request time"
    return f"{first.rstrip('.')}, {explains}. {rest}".strip()


def _where_the_time_went(cause: Cause) -> str:
    moved = [
        each for each in cause.stages if each.interval and each.interval[0] * each.interval[1] > 0
    ]
    return f"; a request's {listed(list(map(_from_to, moved)))}" if moved else ""


def _from_to(stage: Change) -> str:
    before, after = (amount_text(value, "ms") for value in (stage.base, stage.new))
    return f"{lower(stage.title)} went from {before} to {after}"


def _name(factor: Factor) -> str:
    return _SHORT_TITLES.get(factor.name) or lower(factor.title)


def _movement(factor: Factor) -> str:
    way = "rose" if (factor.change or 0) > 0 else "fell"
    where = f" ({lower(factor.cell.title)})" if factor.cell else ""
    if factor.name == "queueing":  # from next to nothing, so a ratio says little
        before, after = (amount_text(value, factor.unit) for value in (factor.base, factor.new))
        return f"{lower(factor.title)} {way} from {before} to {after}"
    return f"{lower(factor.title)} {way} by {size_text(factor.change or 0, factor.unit)}{where}"
