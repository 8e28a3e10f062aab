"""The ramp: climb until the server fails, then name the knee and what gave way."""

from typing import Any, Self

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Options
from treeplay.experiments.pace import Pace
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Knee, Sweep
from treeplay.store.result import Result

_FAILED_SHARE = 0.01
_HIT_LOSS = 0.1
_HIT_LOSS_WITH_EVICTIONS = 0.05
_FULL_POOL = 0.9
_QUEUED_PER_RUNNING = 0.2
_TTFT_GROWTH, _TTFT_GROWTH_MS = 3, 100
_NAMES = {
    "errors": "errors began",
    "cache": "the cache gave way",
    "queue": "the queue grew",
    "decode": "decoding slowed",
    "other": "the ramp stopped",
}


class Ramp(Struct, tag_field="kind", tag="ramp"):
    by: str  # "conc" or "rate"
    top: float | None = None  # the highest step

    @classmethod
    def wanted_by(cls, options: Options) -> Self | None:
        if not options.controls.ramp:
            return None
        concs, rates = (len(set(values)) for values in zip(*options.loads, strict=True))
        if (concs > 1) == (rates > 1):
            raise InputError(
                "--ramp needs steps of one load, as in --conc 8:256:x2 or --rate 1:10:1"
            )
        by = "rate" if rates > 1 else "conc"
        return cls(by, max(getattr(load, by) for load in options.loads))

    def next_run(self, options: Options, done: list[Run], pace: Pace) -> NextRun | None:
        left = sorted(set(options.loads))[len(done) :]
        return (
            NextRun(left[0].name, left[0]) if left and not (done and why_stop(done[-1])) else None
        )

    def conclude(self, sweep: Sweep) -> None:
        """It goes past what the server can do on purpose, so a step may be invalid."""
        sweep.finding = knee = find_knee(sweep.runs, self.by, self.top)
        has_crashed = any(run.status in ("failed", "aborted") for run in sweep.runs)
        has_answer = knee.finished or knee.gave_way is not None
        sweep.valid = any(run.valid for run in sweep.runs) and has_answer and not has_crashed


def why_stop(run: Run) -> str | None:
    if run.inconclusive or not run.valid:
        return run.inconclusive or run.result.invalid_reasons[0]
    return "the SLO was missed" if run.result.slo and run.result.slo.met is False else None


def find_knee(runs: list[Run], by: str, top: float | None = None) -> Knee:
    """Among the steps that tell of the server."""
    knee = _knee_among([run for run in runs if not run.inconclusive], by)
    if not runs:
        knee.finished = False
        return knee
    last, load = runs[-1], getattr(runs[-1].result.settings, by)
    if last.inconclusive:
        knee.text += f". The ramp is not finished: at {by} {load:g}, {last.inconclusive}"
    elif top and load < top and not why_stop(last):
        knee.text += f". The ramp is not finished: it was to go up to {top:g}"
    else:
        return knee
    knee.text += "; --resume goes on from there"
    knee.finished = False
    return knee


def _knee_among(runs: list[Run], by: str) -> Knee:
    loads = [getattr(run.result.settings, by) for run in runs]
    faults = [_gave_way(runs, place, by) for place in range(len(runs))]
    held = max((place for place, fault in enumerate(faults) if not fault), default=-1)
    if held == len(runs) - 1:
        reach = f"up to {by} {loads[-1]:g}" if loads else "yet"
        return Knee(f"no knee {reach}: nothing gave way", by)
    cause, evidence = faults[held + 1] or ("", "")
    load, next_load = loads[held] if held >= 0 else None, loads[held + 1]
    where = f"at {by} {load:g}" if load else "below the first step"
    text = f"the knee is {where}; at {next_load:g} {_NAMES[cause]}: {evidence}"
    if (reason := why_stop(runs[-1])) and reason != evidence:
        text += f". The ramp stopped at {loads[-1]:g}: {reason}"
    return Knee(text, by, load, next_load, cause)


def _gave_way(runs: list[Run], place: int, by: str) -> tuple[str, str] | None:
    """Causes come before their effects: a cache that thrashes also makes a queue."""
    result, stop = runs[place].result, why_stop(runs[place])
    earlier = [run.result for run in runs[:place] if run.has_begun]
    if runs[place].status in ("failed", "aborted"):
        return "errors", stop or ""
    if (result.failure_rate or 0) > min(_FAILED_SHARE, result.settings.max_failed):
        cause = result.failures[0].cause
        share = f"{result.failure_rate:.1%} of requests failed, most often with {cause}"
        return "errors", stop if stop and not result.valid else share
    queue = _queue(result, earlier)
    faults = {
        "cache": _lost_hits(result, earlier) or (queue and _full_pool(result, queue)),
        "queue": queue,
        "decode": _slow_decode(result, earlier[-1], by) if earlier else None,
        "other": stop,
    }
    return next(((cause, text) for cause, text in faults.items() if text), None)


def _lost_hits(result: Result, earlier: list[Result]) -> str | None:
    """Against the ideal, since each step reaches other requests."""
    hits = [each.prefix_hit for each in (*earlier, result)]
    gaps = [None if h.rate is None or h.ideal is None else h.ideal - h.rate for h in hits]
    before = [gap for gap in gaps[:-1] if gap is not None]
    evicted = result.server_metrics.counters.evicted_tokens
    if gaps[-1] is None or not before or evicted == 0:
        return None
    if gaps[-1] - max(min(before), 0) < (_HIT_LOSS_WITH_EVICTIONS if evicted else _HIT_LOSS):
        return None
    text = f"the prefix hit was {hits[-1].rate:.0%} against an ideal {hits[-1].ideal:.0%}"
    return text + (f", and {evicted:,} tokens were evicted" if evicted else "")


def _full_pool(result: Result, queue: str) -> str | None:
    fullest = max(_window_means(result, "kv_usage"), default=0)
    if retractions := result.server_metrics.counters.retractions:
        return f"{retractions:,} requests were retracted for want of room, and {queue}"
    return f"the KV pool was {fullest:.0%} full, and {queue}" if fullest >= _FULL_POOL else None


def _queue(result: Result, earlier: list[Result]) -> str | None:
    if never_started := result.concurrency.never_started:
        return f"{never_started:,} arrivals never got a lane under --conc"
    if queued := _window_means(result, "queued"):
        waiting, running = sum(queued), sum(_window_means(result, "running"))
        if waiting >= max(1, _QUEUED_PER_RUNNING * running):
            return f"on average {waiting:.0f} requests waited while {running:.0f} ran"
        return None
    now_ms, *before = (each.ttft_from_due_ms.p50 for each in (result, *earlier))
    best_ms = min(filter(None, before), default=None)
    if now_ms and best_ms and now_ms > max(best_ms * _TTFT_GROWTH, best_ms + _TTFT_GROWTH_MS):
        return f"TTFT p50 rose from {best_ms:,.0f} to {now_ms:,.0f} ms (the server gives no series)"
    return None


def _slow_decode(result: Result, last: Result, by: str) -> str | None:
    """More load bought little output, and made each token slower."""
    pairs: list[Any] = [
        (getattr(r.settings, by), r.output_tok_s, r.tpot_ms.p50) for r in (last, result)
    ]
    if not all(pairs[0] + pairs[1]):
        return None
    load, output, tpot = (new / old - 1 for old, new in zip(*pairs, strict=True))
    if output < load / 4 and tpot > load / 2:
        return f"{load:.0%} more load changed output by {output:+.0%} and TPOT by {tpot:+.0%}"
    return None


def _window_means(result: Result, gauge: str) -> list[float]:
    """One for each rank that has the gauge."""
    columns = result.server_metrics.series.known(gauge, 0, result.window.seconds)
    return [sum(values) / len(values) for values in columns if values]
