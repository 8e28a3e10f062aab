"""The metrics of a verdict: their thresholds, and the measures of each in order of preference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import attrgetter

from treeplay.metrics import catalogue
from treeplay.metrics.table import Table
from treeplay.store.codes import Cell
from treeplay.store.comparison import Source, Thresholds
from treeplay.store.result import Result
from treeplay.verdict.bootstrap import Error
from treeplay.verdict.measure import calibration, counters, records
from treeplay.verdict.measure.records import for_each, inverse, latency
from treeplay.verdict.measure.runs import Measure, Measurements, Runs, calibration_of
from treeplay.verdict.model import Group, Measurement, Series, combined

LOWER, HIGHER = -1, 1  # which of the two is worse
Threshold = Callable[[Thresholds, float], float]  # of the limits, and of the baseline's value


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    unit: str  # a "share" changes by points, and all else in proportion
    worse: int
    threshold: Threshold
    measures: Sequence[Measure]
    cell: Cell | None = None
    decides: bool = False  # a point is unchanged only if all of these are
    is_main: bool = False  # the time of a token from its sharpest source; it gets most of alpha
    explains_token_time: bool = False  # it is a part of that, and is not tested by itself

    def measure_for(self, runs: Runs, among: Group) -> Measure:
        """Return the first measure that the latest run and most others have, whatever it shows."""

        def reach(measure: Measure) -> tuple[bool, int]:
            found = runs.measured(measure)
            return bool(found[among[-1]]), sum(bool(found[at]) for at in among)

        whole = (each for each in self.measures if reach(each) == (True, len(among)))
        return next(whole, None) or max(self.measures, key=reach)

    def series(self, runs: Runs, among: Group) -> Series:
        found = runs.measured(self.measure_for(runs, among))
        return Series(found, runs.launches, self.unit == "share", self.worse)


def limit(name: str, times: float = 1.0) -> Threshold:
    return lambda limits, _: times * float(getattr(limits, name))


def latency_limit(limits: Thresholds, base_ms: float) -> float:
    return max(limits.latency, limits.latency_ms / base_ms)


def _one_without_speculation(measure: Measure) -> Measure:
    def is_plain(result: Result) -> bool:
        cells = found.steps if (found := calibration_of(result)) else []
        by_tokens = bool(cells) and all(cell.steps_from == "tokens" for cell in cells)
        return result.server.speculative is False or (by_tokens and not result.accept_length.mean)

    plain = Measurement(1.0, Error(), Source.TOTALS)
    return lambda runs: [
        plain if is_plain(result) else each
        for each, result in zip(runs.measured(measure), runs.results, strict=True)
    ]


def _per_token(step_ms: Measure, keeps_scale: bool = False) -> Measure:
    """Divide a step by the acceptance length, or with `keeps_scale` by its ratio to the first."""

    def measure(runs: Runs) -> Measurements:
        accepted = ACCEPT.series(runs, range(len(runs.runs))).measurements
        scale = next((each.value for each in accepted if each and keeps_scale), 1.0)

        def divided(step: Measurement | None, accept: Measurement | None) -> Measurement | None:
            if not (step and accept) or step.source == Source.CALIBRATED_TOKENS:
                return step if keeps_scale else None
            value = step.value * scale / accept.value
            return step._replace(value=value, error=combined(step.error, accept.error))

        return list(map(divided, runs.measured(step_ms), accepted))

    return measure


def _listed(
    name: str, worse: int, threshold: Threshold, *measures: Measure, **role: bool
) -> Metric:
    listed = catalogue.METRICS[name]
    return Metric(name, listed.title, listed.unit, worse, threshold, measures, None, **role)


_ttft = partial(
    latency, Table.ttft_ms, attrgetter("ttft_ms"), host_share=records.host_share_of_ttft
)
_tpot = partial(
    latency, Table.tpot_ms, attrgetter("tpot_ms"), host_share=records.host_share_of_tpot
)
_e2e = partial(latency, Table.e2e_ms, attrgetter("e2e_ms"), host_share=records.host_share_of_e2e)
_TPOT_P50 = _tpot("p50")
_ACCEPTED = (
    records.paired_accept_length,
    for_each(records.counted_accept_length),
    calibration.accept_length,
)
_STEPS: list[Measure] = [calibration.trace_step_ms, counters.step_ms, calibration.fixed_step_ms]
_TRACE_TOKEN, _REPLAY_TOKEN, _FIXED_TOKEN = map(_per_token, _STEPS)
_FIXED_TOKENS = _FIXED_TOKEN, calibration.fixed_token_ms

# fmt: off
ACCEPT = _listed("accept_length", LOWER, limit("throughput"),
                 *map(_one_without_speculation, _ACCEPTED), explains_token_time=True)
STEP = Metric("step_time", "Decode step time", "ms", HIGHER, limit("step"), _STEPS,
              explains_token_time=True)
TOKEN = Metric("token_time", "Decode time per token", "ms", HIGHER, limit("step"),
               (_TRACE_TOKEN, calibration.trace_token_ms, _REPLAY_TOKEN, *_FIXED_TOKENS))

METRICS = {metric.name: metric for metric in (
    _listed("output_tok_s", LOWER, limit("throughput"),
            records.paired_output_tok_s, for_each(records.whole_output_tok_s)),
    _listed("user_tok_s", LOWER, limit("throughput"), *map(inverse, _TPOT_P50)),
    _listed("user_tok_s_mean", LOWER, limit("throughput"),
            inverse(records.token_weighted_tpot_ms), inverse(_tpot("mean")[1])),
    _listed("ttft_mean_ms", HIGHER, latency_limit, *_ttft("mean")),
    _listed("ttft_p50_ms", HIGHER, latency_limit, *_ttft("p50")),
    _listed("ttft_p90_ms", HIGHER, latency_limit, *_ttft("p90")),
    # It is the reciprocal of tok/s per user, so it has that threshold and always that verdict.
    _listed("tpot_p50_ms", HIGHER, limit("throughput"), *_TPOT_P50),
    _listed("tpot_p90_ms", HIGHER, limit("latency"), *_tpot("p90")),
    _listed("e2e_mean_ms", HIGHER, latency_limit, *_e2e("mean"), decides=True),
    Metric("failure_rate", "Failed, stalled or cut short", "share", HIGHER, limit("failures"),
           [records.bad_share], decides=True),
    _listed("prefix_hit", LOWER, limit("prefix_hit"), records.paired_prefix_hit,
            records.whole_prefix_hit, for_each(calibration.prefix_hit), decides=True),
    ACCEPT,
    STEP,
    Metric("prefill_speed", "Prefill speed", "tok/s", LOWER, limit("prefill"),
           [calibration.prefill_tok_s, counters.priming_tok_s], decides=True),
    TOKEN,
    Metric("fixed_token_time", "Decode time per token in fixed batches", "ms", HIGHER,
           limit("step"), _FIXED_TOKENS),
    Metric("replay_token_time", "Decode time per token in the replay", "ms", HIGHER, limit("step"),
           [_REPLAY_TOKEN]),
    Metric("stall_share", "Time lost to freezes in held batches", "share", HIGHER,
           limit("throughput"), [calibration.stall_share], decides=True),
    Metric("silent_share", "Seconds with no token on any stream", "share", HIGHER, limit("step"),
           [records.silent_share]),
    Metric("front_end", "TTFT per 10k cached prompt tokens", "ms", HIGHER, latency_limit,
           [for_each(calibration.front_end_ms)]),
    Metric("held_batch", "Largest batch held", "requests", LOWER, limit("latency"),
           [calibration.held_batch]),
)}
# fmt: on


def metrics_of(runs: Runs, base: Group, new: Group) -> list[Metric]:
    """Return the metrics, and then the cells, that these runs may have. None repeats another."""
    among = [*base, *new]

    def is_on_both_sides(metric: Metric) -> bool:
        series = metric.series(runs, among)
        return metric in metrics and bool(series.known(base) and series.known(new))

    token = TOKEN.measure_for(runs, among)
    is_plain = all(
        each is None or each.value == 1 for each in ACCEPT.series(runs, among).measurements
    )
    metrics = [
        metric
        for metric in METRICS.values()
        if (metric is TOKEN or token not in metric.measures) and not (metric is ACCEPT and is_plain)
    ]
    # The replay shows a slowdown's size, but only a held batch is sharp enough to rule one out. A
    # server that was not calibrated and does not time its steps shows them only in its streams.
    names = ["token_time", "fixed_token_time", "user_tok_s_mean"]
    if token is _REPLAY_TOKEN:
        names[:2] = names[1::-1]
    main = next((name for name in names if is_on_both_sides(METRICS[name])), None)
    metrics = [replace(m, decides=True, is_main=True) if m.name == main else m for m in metrics]
    if main == "user_tok_s_mean":  # with no time of a token to explain, it stands by itself
        metrics = [replace(m, explains_token_time=False) if m is ACCEPT else m for m in metrics]
    codes = calibration.cells_of(runs.results[among[-1]])
    return metrics + [
        _of_cell(code, calibration.is_front_end_limited(runs, code)) for code in codes
    ]


@cache
def cell_measure(code: Cell) -> Measure:
    return partial(calibration.cell_ms, code)


@cache
def _of_cell(code: Cell, is_limited: bool) -> Metric:
    """A step is shown at the first run's acceptance length, so a trade of the two is no change."""
    name, measure = code.title.lower().replace(",", "").replace(" ", "_"), cell_measure(code)
    if code.kind == "prefill":
        return Metric(name, code.title, "ms", HIGHER, latency_limit, [measure], cell=code)
    threshold = limit("latency") if is_limited else limit("step", times=2)
    return Metric(name, code.title, "ms", HIGHER, threshold, [_per_token(measure, True)], cell=code)
