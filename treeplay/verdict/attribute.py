"""The cause of a change, by arithmetic on the mean request's time.

    request = front end + queue + prefill + decode
    prefill = missed tokens / prefill speed
    decode  = tokens / acceptance length x step + pauses for the prefills of others + freezes

A factor's effect is its relative change times the baseline's time in the terms that it scales.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from treeplay.store.codes import Cell
from treeplay.store.comparison import Cause, Change, Factor, Source, Thresholds
from treeplay.verdict.constants import ALPHA, MINOR_SHARE
from treeplay.verdict.decide import Test
from treeplay.verdict.measure import calibration, counters, records
from treeplay.verdict.measure.records import for_each
from treeplay.verdict.measure.runs import Measure, Runs, calibration_of, mean_prompt_tokens
from treeplay.verdict.metrics import (
    ACCEPT,
    HIGHER,
    METRICS,
    STEP,
    TOKEN,
    Metric,
    cell_measure,
    latency_limit,
    limit,
)
from treeplay.verdict.model import Contrast, Group, contrast

_QUEUE = Metric("queueing", "Queueing", "ms", HIGHER, latency_limit, [for_each(counters.queue_ms)])
_IMBALANCE = Metric(
    "imbalance", "Imbalance between ranks", "ratio", HIGHER, limit("latency"),
    [for_each(counters.imbalance)],
)  # fmt: skip
_DEVICE_HIT = "prefix_hit.device"
_CAP, _SLOWER_DECODING = "a cap on the batch", "slower decoding, for any reason"


class _Kind(NamedTuple):
    title: str
    unit: str
    # What else moves this factor's figure under load. If one of these may have moved, only the
    # calibration can show that this factor is a cause.
    follows: tuple[str, ...] = ()


_PREFILL = ("imbalance", "prefix_hit", _DEVICE_HIT, "prefill_speed")
_FACTORS = {
    "step_time": _Kind("Decode step time at equal load", "ms", ("imbalance", _CAP)),
    "accept_length": _Kind("Acceptance length", "tokens"),
    "prefix_hit": _Kind("Prefix hit", "share", ("imbalance",)),
    _DEVICE_HIT: _Kind("Prefix hit on the device tier", "share", ("imbalance", "prefix_hit")),
    "prefill_speed": _Kind(
        "Prefill speed", "tok/s", ("imbalance", "prefix_hit", _DEVICE_HIT, _CAP)
    ),
    "imbalance": _Kind(_IMBALANCE.title, "ratio"),
    "queueing": _Kind(
        _QUEUE.title, "ms", (*_PREFILL, "step_time", "accept_length", "stalls", _SLOWER_DECODING)
    ),
    "front_end": _Kind("Time in the HTTP front end", "ms"),
    "stalls": _Kind("Time lost to freezes", "share", (*_PREFILL, "front_end", _CAP)),
}


@dataclass
class _Sides:
    runs: Runs
    base: Group
    new: Group
    limits: Thresholds

    def change(self, metric: Metric) -> Contrast | None:
        return contrast(metric.series(self.runs, [*self.base, *self.new]), self.base, self.new)

    def tests(self, ways: Sequence[Metric]) -> list[Test]:
        """Test each way to measure a factor. The first gets half of alpha, and the rest half."""
        found = [(way, change) for way in ways if (change := self.change(way))]
        found = [each for each in found if each[1].source != Source.CALIBRATED_TOKENS]
        tests = [Test.of(*each, self.limits) for each in found]
        for at, test in enumerate(tests):
            share = 1 / min(len(tests), 2) / (len(tests) - 1 if at else 1)
            test.is_significant = test.contrast.p_value / 2 <= ALPHA * share
        return tests

    def mean(self, values: Sequence[float | None], group: Group) -> float | None:
        known = [value for at in group if (value := values[at]) is not None]
        return float(np.mean(known)) if len(known) == len(group) else None


def attribute(runs: Runs, base: Group, new: Group, limits: Thresholds, direction: int) -> Cause:
    """Return what moved. `direction` is 1 to explain a loss, -1 a gain, and 0 to blame nothing."""
    sides = _Sides(runs, base, new, limits)
    evidence = {name: sides.tests(ways) for name, ways in _factors(sides).items()}
    whole, ttft = sides.change(METRICS["e2e_mean_ms"]), sides.change(METRICS["ttft_mean_ms"])
    causes = _causes(sides, evidence, direction) if direction else {}
    shown = {name: causes.get(name) or _most_telling(tests) for name, tests in evidence.items()}
    effects = _effects_ms(sides, shown, whole, ttft) if whole and ttft else {}
    blamed = _blame(causes, effects, whole, direction)
    if whole and ttft:
        _fit_into(effects, blamed, whole)
    factors = [_factor(name, test, effects.get(name), whole) for name, test in shown.items()]
    cause = Cause(blamed=blamed, factors=factors)
    if whole and ttft:
        cause.stages = _stages(sides, whole, ttft)
        cause.request_time = whole.change
        cause.unexplained = whole.change - sum(effects.values()) / whole.base
        cause.unexplained_share = cause.unexplained / whole.change if _has_a_sign(whole) else None
    return cause


def _causes(sides: _Sides, evidence: dict[str, list[Test]], direction: int) -> dict[str, Test]:
    """Return the factors that moved in this direction and are no symptom of another."""

    def may_have_moved(test: Test) -> bool:
        found = test.contrast
        return test.is_past_threshold and direction * found.harm > 0 and _has_a_sign(found)

    suspects = {name for name, tests in evidence.items() if any(map(may_have_moved, tests))}
    is_queued = "queueing" in suspects and "imbalance" not in suspects
    decode = sides.change(METRICS["user_tok_s_mean"])
    if is_queued and _runs_fewer_at_once(sides, direction):
        suspects.add(_CAP)
    elif decode and direction * decode.harm > sides.limits.throughput:
        suspects.add(_SLOWER_DECODING)

    def is_cause(name: str, test: Test) -> bool:
        is_direct = test.contrast.source.is_calibrated or (name == "queueing" and _CAP in suspects)
        is_symptom = not is_direct and suspects.intersection(_FACTORS[name].follows)
        return test.is_significant and may_have_moved(test) and not is_symptom

    found = {name: [t for t in tests if is_cause(name, t)] for name, tests in evidence.items()}
    return {name: tests[0] for name, tests in found.items() if tests}


def _factors(sides: _Sides) -> dict[str, list[Metric]]:
    """Return the ways to measure each factor, the most direct first."""
    runs, latest = sides.runs, sides.runs.results[sides.new[-1]]
    cells = list(calibration.cells_of(latest))
    limited = [cell for cell in cells if calibration.is_front_end_limited(runs, cell)]
    steps = [c for c in cells if c.kind == "step" and not c.is_of_trace and c not in limited]
    prefills = sorted((c for c in cells if c.kind == "prefill"), key=lambda cell: -cell.new)
    speed, hit, front = METRICS["prefill_speed"], METRICS["prefix_hit"], METRICS["front_end"]
    has_host_tier = any(
        rate for result in runs.results for tier, rate in (result.prefix_hit.by_tier or {}).items()
        if tier != "device"
    )  # fmt: skip
    factors = {
        "step_time": [
            *(replace(STEP, measures=[each]) for each in STEP.measures),
            *(replace(STEP, measures=[cell_measure(cell)], cell=cell) for cell in steps),
        ],
        "accept_length": [replace(ACCEPT, threshold=limit("step"))],
        # Prefill work goes by the missed tokens, so a small loss of a high hit counts.
        "prefix_hit": [replace(hit, threshold=lambda limits, base: limits.prefill * (1 - base))],
        _DEVICE_HIT: [replace(hit, measures=[_device_hit])] if has_host_tier else None,
        "prefill_speed": [
            *(replace(speed, measures=[_speed_in(cell)], cell=cell) for cell in prefills),
            replace(speed, measures=[counters.priming_tok_s]),
            replace(speed, measures=[counters.window_tok_s]),
        ],
        "imbalance": [_IMBALANCE] if (latest.server.ranks or 1) > 1 else None,
        "queueing": [_QUEUE, METRICS["held_batch"]],
        "front_end": [
            # With disaggregation, a cached prompt also waits for its KV cache to be sent across.
            *([] if counters.is_split(latest) else [replace(front, threshold=limit("latency"))]),
            *(replace(front, measures=[cell_measure(cell)], cell=cell) for cell in limited),
        ],
        "stalls": [METRICS["stall_share"], METRICS["silent_share"]],
    }
    return {name: ways for name, ways in factors.items() if ways is not None}


_device_hit = partial(records.whole_prefix_hit, tier="device")


@cache
def _speed_in(cell: Cell) -> Measure:
    return partial(calibration.cell_tok_s, cell)


def _runs_fewer_at_once(sides: _Sides, direction: int) -> bool:
    """A slower server runs more requests at once, or as many. One that runs fewer has a cap.

    With disaggregation, slow prefill workers also leave the decode workers with fewer.
    """
    results = sides.runs.results
    if all(calibration_of(results[at]) for at in (*sides.base, *sides.new)):
        held = sides.change(METRICS["held_batch"])
        return bool(held and direction * held.harm > sides.limits.latency)
    peaks = [
        None if counters.is_split(r) else r.server_metrics.peak.get("running") for r in results
    ]
    before, after = sides.mean(peaks, sides.base), sides.mean(peaks, sides.new)
    return bool(before and after and direction * math.log(before / after) > sides.limits.latency)


def _most_telling(tests: list[Test]) -> Test | None:
    called = (test for test in tests if test.verdict in ("regressed", "improved"))
    return next(called, tests[0] if tests else None)


def _effects_ms(
    sides: _Sides, tests: dict[str, Test | None], whole: Contrast, ttft: Contrast
) -> dict[str, float]:
    """Return what each factor that has a formula adds to the mean request."""
    token, decode = sides.change(TOKEN), sides.change(METRICS["user_tok_s_mean"])
    queue, front = sides.change(_QUEUE), sides.change(METRICS["front_end"])
    decode_ms = max(whole.base - ttft.base, 0)
    stepping_ms = decode_ms * (min(token.base * decode.base / 1000, 1) if token and decode else 1)
    prompts = mean_prompt_tokens(sides.runs.results[sides.base[-1]]) / 10_000
    waited_ms = (queue.base if queue else 0) + (front.base * prompts if front else 0)
    prefill_ms = max(ttft.base - waited_ms, 0) + decode_ms - stepping_ms

    def added_ms(name: str, test: Test) -> float | None:
        found, longer = test.contrast, math.expm1(test.contrast.harm)
        if name in ("step_time", "accept_length") or (name == "front_end" and test.metric.cell):
            return stepping_ms * longer
        by_name = {
            "prefill_speed": prefill_ms * longer,
            "prefix_hit": prefill_ms * found.harm / (1 - found.base) if found.base < 1 else None,
            "front_end": prompts * (found.new - found.base),
            "stalls": whole.base * found.harm,
            "queueing": found.new - found.base if test.metric is _QUEUE else None,
        }
        return by_name.get(name)

    known = {name: added_ms(name, test) for name, test in tests.items() if test}
    effects = {name: effect for name, effect in known.items() if effect is not None}
    if (own := tests["front_end"]) and own.verdict in ("regressed", "improved"):
        # The front end has a queue of its own, which gets what nothing else explains of the TTFT.
        explained = ("queueing", "prefill_speed", "prefix_hit")
        rest_ms = ttft.new - ttft.base - sum(effects.get(name, 0) for name in explained)
        effects["front_end"] = max(
            effects["front_end"], rest_ms, key=lambda ms: ms * own.contrast.harm
        )
    return effects


def _blame(
    causes: dict[str, Test], effects: dict[str, float], whole: Contrast | None, direction: int
) -> list[str]:
    """Return the causes that explain a good part of the change, the largest first."""
    if not whole:  # with no load, nothing says which matters more to a request
        return sorted(causes, key=lambda name: causes[name].contrast.p_value)
    change_ms = whole.new - whole.base
    sizes = {name: direction * effects.get(name, change_ms) for name in causes}
    # A queue that is no cause is their symptom, so they need not explain it.
    change_ms -= 0 if "queueing" in causes else effects.get("queueing", 0)
    least_ms = MINOR_SHARE * max(
        [direction * change_ms * (whole.p_value < ALPHA), 0, *sizes.values()]
    )
    return sorted((name for name in sizes if sizes[name] > least_ms), key=lambda name: -sizes[name])


def _fit_into(effects: dict[str, float], blamed: list[str], whole: Contrast) -> None:
    """Give the rest to a blamed factor that has no formula, and keep effects within the whole."""
    whole_ms = whole.new - whole.base
    for name in blamed:
        effects.setdefault(
            name, whole_ms - sum(effects.get(each, 0) for each in {*blamed, "queueing"})
        )
    if _has_a_sign(whole) and (excess := sum(effects[name] for name in blamed) / whole_ms) > 1:
        effects |= {name: effects[name] / excess for name in blamed}


def _has_a_sign(found: Contrast) -> bool:
    return abs(found.delta) > found.margin()


def _factor(
    name: str, test: Test | None, effect_ms: float | None, whole: Contrast | None
) -> Factor:
    title, unit, _ = _FACTORS[name]
    if not test:
        return Factor(name=name, title=title, unit=unit)
    found, cell = test.contrast, test.metric.cell
    is_of_batch = test.metric.name == "held_batch"
    factor = Factor(
        name=name,
        title=test.metric.title if is_of_batch else title,
        unit=test.metric.unit,
        base=found.base,
        new=found.new,
        change=found.change,
        interval=found.interval(),
        moved={"unchanged": False, "too_noisy": None}.get(test.verdict, True),
        source=cell.title if cell else found.source.text,
        source_code=found.source,
        cell=cell,
    )
    if whole and effect_ms is not None:
        factor.effect = effect_ms / whole.base
        factor.share = factor.effect / whole.change if _has_a_sign(whole) else None
    return factor


def _stages(sides: _Sides, whole: Contrast, ttft: Contrast) -> list[Change]:
    """Cut the mean request's time into stages. Those that the server does not time share a row."""

    def stage(names: list[str], ms: tuple[float, float], margin_ms: float) -> Change:
        title = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]])).capitalize()
        row = Change(name="+".join(names).replace(" ", "_"), title=title, unit="ms")
        row.base, row.new = ms
        if min(ms) > 0:
            row.change = ms[1] / ms[0] - 1
            row.interval = [max(row.change + sign * margin_ms / ms[0], -1) for sign in (-1, 1)]
        return row

    def margin_of(found: Contrast) -> float:
        return found.margin() * math.sqrt(found.base * found.new)

    rest, rest_ms = ["front end", "queue", "prefill"], np.array([ttft.base, ttft.new])
    timed = []
    if queue := sides.change(_QUEUE):
        timed.append(("queue", (queue.base, queue.new), margin_of(queue)))
    own_ms = list(map(counters.own_prefill_ms, sides.runs.results))
    before, after = sides.mean(own_ms, sides.base), sides.mean(own_ms, sides.new)
    if before and after:
        timed.append(("prefill", (before, after), min(ttft.margin() * before, margin_of(ttft))))
    stages = []
    for name, ms, margin_ms in timed:
        stages.append(stage([name], ms, margin_ms))
        rest.remove(name)
        rest_ms = rest_ms - ms
    margins = (margin_ms for *_, margin_ms in timed)
    first = stage(rest, tuple(rest_ms.tolist()), math.hypot(margin_of(ttft), *margins))
    decode_ms = whole.base - ttft.base, whole.new - ttft.new
    decode = sides.change(METRICS["user_tok_s_mean"])
    return [first, *stages, stage(["decode"], decode_ms, (decode or whole).margin() * decode_ms[0])]
