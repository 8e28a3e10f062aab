"""--ramp raises the load until a step fails, and then names the knee and what saturated.

The ramp stops at the first step that is invalid or misses the SLO. The knee is the last step at
which nothing was saturated. The step after it gets the first cause that applies, in the order
errors, cache, queue, decode, other. Causes come before their effects in that order: a cache that
thrashes also makes a queue. An inconclusive step, such as a client-limited one, is never judged.
"""

from typing import NamedTuple, Self

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Options
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.timing import TimeBudget
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Knee, Sweep
from treeplay.store.result import Result
from treeplay.values import count_of

_MAX_FAILED_SHARE = 0.01
# The cache is saturated if the gap between the ideal and the real hit rate grows by this much.
# The larger figure applies to a server that does not report its evictions.
_HIT_LOSS_WITH_EVICTIONS = 0.05
_HIT_LOSS_WITHOUT_COUNTER = 0.1
_FULL_KV_USAGE = 0.9
_QUEUED_PER_RUNNING = 0.2
# Without a queue gauge, a queue shows as a median TTFT that grew by both of these.
_TTFT_GROWTH_FACTOR = 3
_TTFT_GROWTH_MS = 100
_CAUSE_TEXTS = {
    "errors": "errors began",
    "cache": "the cache saturated",
    "queue": "the queue grew",
    "decode": "decoding slowed",
    "other": "the ramp stopped",
}


class _Saturation(NamedTuple):
    cause: str  # a key of _CAUSE_TEXTS
    detail: str


class Ramp(Struct, tag_field="kind", tag="ramp"):
    by: str  # "conc" or "rate"
    top: float | None = None  # the highest step

    @classmethod
    def from_options(cls, options: Options) -> Self | None:
        if not options.controls.ramp:
            return None
        has_conc_steps = len({load.conc for load in options.loads}) > 1
        has_rate_steps = len({load.rate for load in options.loads}) > 1
        if has_conc_steps == has_rate_steps:
            raise InputError(
                "--ramp needs steps of one load, as in --conc 8:256:x2 or --rate 1:10:1"
            )
        by = "rate" if has_rate_steps else "conc"
        return cls(by, max(getattr(load, by) for load in options.loads))

    def next_run(self, options: Options, done: list[Run], budget: TimeBudget) -> NextRun | None:
        remaining = sorted(set(options.loads))[len(done) :]
        if not remaining or (done and stop_reason(done[-1])):
            return None
        return NextRun(remaining[0].name, remaining[0])

    def conclude(self, sweep: Sweep) -> None:
        sweep.finding = knee = find_knee(sweep.runs, self.by, self.top)
        # A ramp overloads the server on purpose, so an invalid step does not invalidate it.
        is_broken = any(
            run.status in ("failed", "aborted") or run.has_wrong_output for run in sweep.runs
        )
        has_answer = knee.finished or knee.gave_way is not None
        sweep.valid = any(run.valid for run in sweep.runs) and has_answer and not is_broken


def stop_reason(run: Run) -> str | None:
    """Return why the ramp ends at this step, or None if it may go on."""
    if run.why_uninformative or not run.valid:
        return run.why_uninformative or run.result.invalid_reasons[0]
    return "the SLO was missed" if run.result.slo and run.result.slo.met is False else None


def find_knee(runs: list[Run], by: str, top: float | None = None) -> Knee:
    """Find the knee among the conclusive steps, and say so if the ramp is unfinished."""
    knee = _knee_among([run for run in runs if not run.why_uninformative], by)
    if not runs:
        knee.finished = False
        return knee
    last = runs[-1]
    load = getattr(last.result.settings, by)
    if last.why_uninformative:
        knee.text += f". The ramp is not finished: at {by} {load:g}, {last.why_uninformative}"
    elif top and load < top and not stop_reason(last):
        knee.text += f". The ramp is not finished: it was to go up to {top:g}"
    else:
        return knee
    knee.text += "; --resume goes on from there"
    knee.finished = False
    return knee


def _knee_among(runs: list[Run], by: str) -> Knee:
    loads = [getattr(run.result.settings, by) for run in runs]
    saturations = [_saturation(run, runs[:index], by) for index, run in enumerate(runs)]
    healthy = [index for index, saturation in enumerate(saturations) if not saturation]
    next_index = healthy[-1] + 1 if healthy else 0
    if next_index == len(runs):
        extent = f"up to {by} {loads[-1]:g}" if loads else "yet"
        return Knee(f"no knee {extent}: nothing saturated", by)
    saturation = saturations[next_index]
    assert saturation
    cause, detail = saturation
    load = loads[healthy[-1]] if healthy else None
    next_load = loads[next_index]
    if load:
        where = f"at {by} {load:g}, so the server saturates between {load:g} and {next_load:g}"
    else:
        where = "below the first step"
    text = f"the knee is {where}; at {next_load:g} {_CAUSE_TEXTS[cause]}: {detail}"
    reason = stop_reason(runs[-1])
    if reason and reason != detail:
        text += f". The ramp stopped at {loads[-1]:g}: {reason}"
    return Knee(text, by, load, next_load, cause)


def _saturation(run: Run, earlier_runs: list[Run], by: str) -> _Saturation | None:
    """Return what was saturated at this step, if anything was."""
    result = run.result
    reason = stop_reason(run)
    if run.status in ("failed", "aborted"):
        return _Saturation("errors", reason or "")
    if (result.failure_rate or 0) > min(_MAX_FAILED_SHARE, result.settings.max_failed):
        cause = result.failures[0].cause
        failed = f"{result.failure_rate:.1%} of requests failed, most often with {cause}"
        return _Saturation("errors", reason if reason and not result.valid else failed)
    earlier = [step.result for step in earlier_runs if step.reached_server]
    queue = _queue_text(result, earlier)
    if lost_hits := _lost_hits_text(result, earlier):
        return _Saturation("cache", lost_hits)
    if queue and (full_pool := _full_pool_text(result)):
        return _Saturation("cache", f"{full_pool}, and {queue}")
    if queue:
        return _Saturation("queue", queue)
    if earlier and (slow_decode := _slow_decode_text(result, earlier[-1], by)):
        return _Saturation("decode", slow_decode)
    return _Saturation("other", reason) if reason else None


def _hit_gap(result: Result) -> float | None:
    """Return the hit rate's distance from the ideal, which allows for each step's own requests."""
    hit = result.prefix_hit
    return None if hit.rate is None or hit.ideal is None else hit.ideal - hit.rate


def _lost_hits_text(result: Result, earlier: list[Result]) -> str | None:
    gap = _hit_gap(result)
    earlier_gaps = [value for value in map(_hit_gap, earlier) if value is not None]
    evicted = result.server_metrics.counters.evicted_tokens
    if gap is None or not earlier_gaps or evicted == 0:
        return None
    min_loss = _HIT_LOSS_WITH_EVICTIONS if evicted else _HIT_LOSS_WITHOUT_COUNTER
    if gap - max(min(earlier_gaps), 0) < min_loss:
        return None
    hit = result.prefix_hit
    text = f"the prefix hit rate was {hit.rate:.0%} against an ideal {hit.ideal:.0%}"
    return f"{text}, and {evicted:,} tokens were evicted" if evicted else text


def _full_pool_text(result: Result) -> str | None:
    if retractions := result.server_metrics.counters.retractions:
        return f"a full KV pool caused {count_of(retractions, 'retraction')}"
    usage = max(_window_means(result, "kv_usage"), default=0)
    return f"the KV pool was {usage:.0%} full" if usage >= _FULL_KV_USAGE else None


def _queue_text(result: Result, earlier: list[Result]) -> str | None:
    if never_started := result.concurrency.never_started:
        return f"{count_of(never_started, 'session')} never started, because of the --conc limit"
    if queued := _window_means(result, "queued"):
        waiting = sum(queued)
        running = sum(_window_means(result, "running"))
        if waiting >= max(1, _QUEUED_PER_RUNNING * running):
            return f"on average {waiting:.0f} requests waited while {running:.0f} ran"
        return None
    ttft_ms = result.ttft_from_due_ms.p50
    best_ms = min(filter(None, (step.ttft_from_due_ms.p50 for step in earlier)), default=None)
    if not (ttft_ms and best_ms):
        return None
    if ttft_ms <= max(best_ms * _TTFT_GROWTH_FACTOR, best_ms + _TTFT_GROWTH_MS):
        return None
    return f"TTFT p50 rose from {best_ms:,.0f} to {ttft_ms:,.0f} ms (the server has no queue gauge)"


def _slow_decode_text(result: Result, previous: Result, by: str) -> str | None:
    """Describe a step at which more load added little output, and made each token slower."""
    load = _growth(getattr(previous.settings, by), getattr(result.settings, by))
    output = _growth(previous.output_tok_s, result.output_tok_s)
    tpot = _growth(previous.tpot_ms.p50, result.tpot_ms.p50)
    if load is None or output is None or tpot is None:
        return None
    if output < load / 4 and tpot > load / 2:
        return f"{load:.0%} more load changed output by {output:+.0%} and TPOT by {tpot:+.0%}"
    return None


def _growth(old: float | None, new: float | None) -> float | None:
    return new / old - 1 if old and new else None


def _window_means(result: Result, gauge: str) -> list[float]:
    """Return the gauge's mean over the measurement window, for each DP rank that reports it."""
    columns = result.server_metrics.series.known(gauge, 0, result.window.seconds)
    return [sum(values) / len(values) for values in columns if values]
