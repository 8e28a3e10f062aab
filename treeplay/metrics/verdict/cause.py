"""Split a change among the server's parts, and say which one moved."""

from collections.abc import Callable, Sequence

import numpy as np

from treeplay.metrics.catalogue import METRICS
from treeplay.metrics.table import Floats, Table
from treeplay.metrics.verdict import factors
from treeplay.metrics.verdict.estimate import Estimate, plain, pool
from treeplay.metrics.verdict.judge import estimate_change
from treeplay.metrics.verdict.pair import Pair
from treeplay.store.comparison import Cause, Factor, Verdict
from treeplay.store.result import Result

# By name: the title, the unit, the least change that counts, and the sign of a slowdown.
_FACTORS = {
    "step_time": ("Decode step time at equal batch size", "ms", 0.015, 1),
    "accept_length": ("Acceptance length", "tokens", 0.015, -1),
    "prefix_hit": ("Prefix hit", "share", 0.003, -1),
    "prefill_speed": ("Prefill speed", "tok/s", 0.05, -1),
    "imbalance": ("Imbalance between ranks", "ratio", 0.1, 1),
    "queueing": ("Queueing", "ms", 0.1, 1),
}
_TIER = ("Prefix hit on the {} tier", "share", 0.01, -1)
_SYMPTOMS = ("imbalance", "queueing")  # any slowdown also moves these
_MINOR = 0.25  # of the largest effect


def explain(pairs: Sequence[Sequence[Pair]], verdict: Verdict) -> Cause:
    """`pairs[base run][new run]`."""
    evidence = [[_evidence(pair) for pair in row] for row in pairs]
    found = {}
    for name, first in evidence[0][0].items():
        estimate = pool([[_alike(each.get(name), first) for each in row] for row in evidence])
        found[name] = _factor(name, estimate, first and first[1])
    base, new = pairs[0][0].results
    _add_effects(found, base)
    _doubt(found, pairs[0][0])
    if max(base.server.ranks or 1, new.server.ranks or 1) == 1:
        found = {n: f for n, f in found.items() if n != "imbalance" or f.source}
    blamed = _blame(list(found.values()), {"regressed": 1, "improved": -1}.get(verdict, 0))
    summary = _summary(list(found.values()), blamed, verdict)
    return Cause(summary, [factor.name for factor in blamed], list(found.values()))


def _evidence(pair: Pair) -> dict[str, factors.Evidence]:
    base, new = pair.results
    accept = estimate_change(METRICS["accept_length"], pair)
    if not accept and any(run.server.speculative is False for run in pair.results):
        accept = plain(_tokens_a_step(base), _tokens_a_step(new))
    hit, prefill = estimate_change(METRICS["prefix_hit"], pair), factors.prefill_tok_s(pair)
    evidence: dict[str, factors.Evidence] = {
        "step_time": factors.step_ms(pair),
        "accept_length": factors.found(accept, base.accept_length.source or "flags"),
        "prefix_hit": factors.found(hit, base.prefix_hit.source or ""),
    }
    before, after = base.prefix_hit.by_tier or {}, new.prefix_hit.by_tier or {}
    for tier in before | after if before and after else ():
        if any(tiers.get(tier) for tiers in (before, after)):
            estimate = Estimate(before.get(tier) or 0, after.get(tier) or 0, is_share=True)
            evidence[f"prefix_hit.{tier}"] = estimate, "totals"
    if sum(name.startswith("prefix_hit.") for name in evidence) == 1:
        evidence.popitem()  # the only tier is the total again
    return evidence | {
        "prefill_speed": prefill,
        "imbalance": factors.imbalance(pair),
        "queueing": factors.queue_ms(pair, prefill and prefill[0]),
    }


def _tokens_a_step(run: Result) -> float | None:
    return 1.0 if run.server.speculative is False else run.accept_length.mean


def _alike(item: factors.Evidence, first: factors.Evidence) -> Estimate | None:
    return item[0] if item and first and item[1] == first[1] else None


def _factor(name: str, estimate: Estimate | None, source: str | None) -> Factor:
    title, unit, least, _ = _FACTORS.get(name, _TIER)
    factor = Factor(name=name, title=title.format(name.partition(".")[2]), unit=unit)
    if estimate:
        factor.base, factor.new, factor.change = estimate.base, estimate.new, estimate.change
        factor.interval, factor.source = estimate.interval(), source
        low, high = factor.interval or (estimate.change - 2 * least, estimate.change + 2 * least)
        if abs(estimate.change) > least and low * high > 0:
            factor.moved = True
        elif max(-low, high) <= 3 * least:
            factor.moved = False
    return factor


def _add_effects(found: dict[str, Factor], base: Result) -> None:
    """What each change does to the mean request directly, before it makes others wait."""
    total_ms, ttft_ms = base.e2e_ms.mean, base.ttft_ms.mean
    if not total_ms or ttft_ms is None:
        return
    decode_ms = max(total_ms - ttft_ms, 0)
    prompt = (base.tokens.prompt_counted or 0) / max(base.requests.ok, 1)
    missed = 1 - (found["prefix_hit"].base or base.prefix_hit.ideal or 0)
    speed = found["prefill_speed"].base
    prefill_ms = min(1000 * prompt * missed / speed, ttft_ms) if speed and prompt else ttft_ms
    for factor in found.values():
        if factor.base is not None and factor.new is not None and factor.change is not None:
            inverse = factor.base / (factor.new or 1) - 1
            added_ms = {
                "step_time": decode_ms * factor.change,
                "accept_length": decode_ms * inverse,
                "prefix_hit": prefill_ms * -factor.change / max(missed, 1e-3),
                "prefill_speed": prefill_ms * inverse,
                "queueing": factor.new - factor.base,
            }.get(factor.name)
            factor.effect = None if added_ms is None else added_ms / total_ms
    if (effect := found["queueing"].effect) is not None and abs(effect) < 0.01:
        found["queueing"].moved = False


def _doubt(found: dict[str, Factor], pair: Pair) -> None:
    """Take back what a weak source shows, where another factor's change would show the same."""
    step, hit, prefill = found["step_time"], found["prefix_hit"], found["prefill_speed"]
    base, new = pair.results
    ideal = plain(base.prefix_hit.ideal, new.prefix_hit.ideal, is_share=True)
    if hit.moved and not hit.interval and ideal and ideal.change / (hit.change or 1) > 0.5:
        hit.moved = hit.effect = None  # the runs reached different requests
    host = [f for name, f in found.items() if "." in name and name != "prefix_hit.device"]
    if any(tier.moved and (tier.change or 0) * (prefill.change or 0) < 0 for tier in host):
        prefill.moved = prefill.effect = None  # its time includes loading from slower tiers
    if prefill.moved and prefill.change and prefill.source == "records":
        # A slower prefill does least to the quickest requests, and a standing queue does most.
        by_queue = _quickest(pair, Table.ttft_ms) / -np.log1p(prefill.change) > 1
        by_queue |= abs(found["queueing"].effect or 0) > 5 * abs(prefill.effect or 0)
        by_queue &= abs(found["queueing"].effect or 0) >= _MINOR * abs(prefill.effect or 0)
        if (by_queue and found["queueing"].moved) or (hit.moved and hit.source != "usage"):
            prefill.moved = prefill.effect = None
    if step.moved and step.change and step.source != "timed steps":
        # These steps include the time that they stood still for prefills, which the quickest
        # requests escape. And their batch sizes are only inferred.
        observed, accept = np.log1p(step.change), np.log1p(found["accept_length"].change or 0)
        before, after = map(_share_prefilling, pair.results, (prefill.base, prefill.new))
        by_stalls = np.log((1 - before) / (1 - after)) / observed > 0.5
        by_stalls |= (_quickest(pair, Table.tpot_ms) + accept) / observed < 0.5
        may_stall = hit.moved or prefill.moved is not False
        if (may_stall and by_stalls) or abs(observed) < _MINOR * abs(accept):
            step.moved = step.effect = None


def _quickest(pair: Pair, latency: Callable[[Table], Floats]) -> float:
    """The change in the logarithm of the first decile."""
    values = pair.select(pair.values(latency))[0][0] if pair.count else np.zeros(0)
    return float(np.diff(np.log(np.quantile(values, 0.1, axis=1)))[0]) if values.size else np.nan


def _share_prefilling(run: Result, prefill_tok_s: float | None) -> float:
    """Of a rank's time."""
    missed_tok_s = (run.input_tok_s or 0) * (1 - (run.prefix_hit.rate or 0))
    ranks = run.server.ranks or 1
    return float(min(missed_tok_s / (prefill_tok_s or np.inf) / ranks, 0.95))


def _blame(found: list[Factor], slower: int) -> list[Factor]:
    suspects = [
        factor
        for factor in found
        if factor.moved and slower * _FACTORS.get(factor.name, _TIER)[3] * (factor.change or 0) > 0
    ]
    causes = [factor for factor in suspects if factor.name in _FACTORS.keys() - _SYMPTOMS]
    causes.sort(key=lambda factor: -abs(factor.effect or 0))
    causes = [f for f in causes if abs(f.effect or 0) >= _MINOR * abs(causes[0].effect or 0)]
    return causes or suspects[:1]


def _summary(found: list[Factor], blamed: list[Factor], verdict: str) -> str:
    others = [factor for factor in found if factor.moved and factor not in blamed]
    main = [factor for factor in found if factor.name in _FACTORS]
    held = [_lower(factor.title) for factor in main if factor.moved is False]
    unknown = [_lower(factor.title) for factor in main if factor.moved is None]
    first = _listed([_movement(factor) for factor in blamed])
    if not blamed and verdict in ("regressed", "improved"):
        first = "the data cannot tell the cause"
    moved_too = _listed([_movement(factor) for factor in others])
    rest = [
        f"{moved_too} as well" if blamed and others else moved_too,
        held and f"{_listed(held)} held",
        unknown and f"cannot tell about {_listed(unknown)}",
    ]
    sentences = [first, "; ".join(str(part) for part in rest if part)]
    return " ".join(f"{each[0].upper()}{each[1:]}." for each in sentences if each)


def _movement(factor: Factor) -> str:
    change = factor.change or 0
    moved = f"{_lower(factor.title)} {'rose' if change > 0 else 'fell'}"
    if factor.unit == "share":
        return f"{moved} from {factor.base:.1%} to {factor.new:.1%}"
    if factor.name == "queueing":
        return f"{moved} from {factor.base:,.0f} to {factor.new:,.0f} ms a request"
    return f"{moved} by {abs(change):.1%}"


def _lower(title: str) -> str:
    return title[0].lower() + title[1:]


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
