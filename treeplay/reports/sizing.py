"""This module words an SLO, the sessions per GPU that meet it, and what they cost."""

from collections.abc import Callable, Iterable, Sequence

from treeplay.reports.text import Rows, cost_text, load_text, number_text, table
from treeplay.store.frontier import Sizing
from treeplay.store.result import Cost

_METRIC_TITLES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "E2E", "tok_s_user": "tok/s per user"}


def slo_text(limits: dict[str, float]) -> str:
    """State an SLO, as in "TTFT p90 up to 2,000 ms and tok/s per user p90 of 30 or more"."""
    parts = []
    for key, limit in limits.items():
        metric, _, statistic = key.removesuffix("_ms").rpartition("_")
        bound = f"up to {limit:,g} ms" if key.endswith("_ms") else f"of {limit:,g} or more"
        parts.append(f"{_METRIC_TITLES[metric]} {statistic} {bound}")
    return " and ".join(parts)


def slo_sentence(slos: Iterable[dict[str, float]]) -> str:
    """State the SLO of some points, or return "" if they have none."""
    texts = list(dict.fromkeys(slo_text(limits) for limits in slos if limits))
    if len(texts) > 1:
        return f"The points have different SLOs: {'; '.join(texts)}."
    return f"The SLO is {texts[0]}." if texts else ""


def cost_summary(cost: Cost) -> str:
    if cost.reason:
        return f"unknown: {cost.reason}"
    text = f"{cost_text(cost.per_million_output_tokens)} per million output tokens"
    if cost.per_session_hour:
        text += f", or {cost_text(cost.per_session_hour)} per session-hour"
    return f"{text}, at {cost.gpu_price:g} per GPU-hour"


def sizing_rows(configs: Sequence[Sequence[Sizing | None]]) -> Rows:
    """Return a row for each configuration, which has one sizing, or one before and one after."""

    def cost(figure_of: Callable[[Cost], float | None]) -> Callable[[Sizing], str]:
        return lambda s: cost_text(figure_of(s.met.cost)) if s.met and s.met.cost else ""

    sizings = [sizing for sides in configs for sizing in sides if sizing]
    is_per_gpu = all(sizing.met.gpus for sizing in sizings if sizing.met)
    columns: dict[str, Callable[[Sizing], str]] = {
        "sessions per GPU" if is_per_gpu else "sessions": lambda s: _sessions_text(s, is_per_gpu),
        "met at": lambda s: load_text(s.met.conc, s.met.rate) if s.met else "",
        "missed at": lambda s: load_text(s.missed.conc, s.missed.rate) if s.missed else "",
        "cost per 1M output tokens": cost(lambda cost: cost.per_million_output_tokens),
        "per session-hour": cost(lambda cost: cost.per_session_hour),
    }
    shown = {heading: cell for heading, cell in columns.items() if any(map(cell, sizings))}

    def before_and_after(sides: Sequence[Sizing | None], cell: Callable[[Sizing], str]) -> str:
        texts = (cell(sizing) or "-" if sizing else "unknown" for sizing in sides)
        return " -> ".join(dict.fromkeys(texts))

    rows = [["Within the SLO", *shown]]
    for sides in configs:
        name = next(sizing.config for sizing in sides if sizing) or "the server"
        rows.append([name, *(before_and_after(sides, cell) for cell in shown.values())])
    return rows


def sizing_text(sizings: Sequence[Sizing]) -> str:
    rows = sizing_rows([[sizing] for sizing in sizings])
    return f"{table(rows)}\n{slo_sentence(sizing.slo for sizing in sizings)}"


def _sessions_text(sizing: Sizing, is_per_gpu: bool) -> str:
    if not sizing.met:
        return "none"
    if sizing.met.sessions is None:
        return "unknown, as replies fell short"
    sessions = number_text(sizing.sessions_per_gpu if is_per_gpu else sizing.met.sessions)
    return sessions if sizing.missed else f"{sessions} or more"


def sizing_sentence(sizing: Sizing) -> str:
    """Say how many sessions one configuration serves within its SLO, and at what cost."""
    met = sizing.met
    if not met:
        return "no load that was tried meets the SLO."
    if met.sessions is None:
        return "unknown, as the replies fell short of the requested length."
    sessions = f"{_sessions_text(sizing, bool(met.gpus))} sessions{' per GPU' if met.gpus else ''}"
    text = f"{sessions} meet the SLO, at {load_text(met.conc, met.rate)}."
    return f"{text} They cost {cost_summary(met.cost)}." if met.cost and met.gpus else text
