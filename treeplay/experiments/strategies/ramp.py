"""Where a ramp stops, where its knee is, and what gave way. docs/sweeps.md has the rules."""

from typing import Any

from treeplay.metrics.collection import Point

Result = dict[str, Any]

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


def why_stop(point: Point) -> str | None:
    if not point.result:
        return point.failure
    if not point.result["valid"]:
        return str(point.result["invalid_reasons"][0])
    return "the SLO was missed" if (point.result.get("slo") or {}).get("met") is False else None


def find_knee(points: list[Point], by: str) -> Result:
    """`by` is "conc" or "rate". The knee is the last step at which everything held."""
    points = [p for p in points if not p.result or p.result["status"] != "interrupted"]
    loads = [getattr(point, by) for point in points]
    findings = [_gave_way(points, place, by) for place in range(len(points))]
    held = max((place for place, found in enumerate(findings) if not found), default=-1)
    knee = {"by": by, "load": None, "gave_way_at": None, "gave_way": None}
    if held == len(points) - 1:
        reach = f"up to {by} {loads[-1]:g}" if loads else "yet"
        return knee | {"text": f"no knee {reach}: nothing gave way"}
    cause, evidence = findings[held + 1] or ("", "")
    load, next_load = loads[held] if held >= 0 else None, loads[held + 1]
    where = f"at {by} {load:g}" if load else "below the first step"
    text = f"the knee is {where}; at {next_load:g} {_NAMES[cause]}: {evidence}"
    if (reason := why_stop(points[-1])) and reason != evidence:
        text += f". The ramp stopped at {loads[-1]:g}: {reason}"
    return knee | {"load": load, "gave_way_at": next_load, "gave_way": cause, "text": text}


def _gave_way(points: list[Point], place: int, by: str) -> tuple[str, str] | None:
    """Causes come before their effects: a cache that thrashes also makes a queue."""
    result, stop = points[place].result, why_stop(points[place])
    earlier = [point.result for point in points[:place] if point.result]
    if not result or result["status"] == "aborted":
        return "errors", stop or ""
    if (result["failure_rate"] or 0) > min(_FAILED_SHARE, result["settings"]["max_failed"]):
        cause = result["failures"][0]["cause"]
        share = f"{result['failure_rate']:.1%} of requests failed, most often with {cause}"
        return "errors", stop if stop and not result["valid"] else share
    queue = _queue(result, earlier)
    findings = {
        "cache": _lost_hits(result, earlier) or (queue and _full_pool(result, queue)),
        "queue": queue,
        "decode": _slow_decode(result, earlier[-1], by) if earlier else None,
        "other": stop,
    }
    return next(((cause, text) for cause, text in findings.items() if text), None)


def _lost_hits(result: Result, earlier: list[Result]) -> str | None:
    """Against the ideal, since each step reaches other requests."""
    hits = [each["prefix_hit"] for each in (*earlier, result)]
    gaps = [None if None in (h["rate"], h["ideal"]) else h["ideal"] - h["rate"] for h in hits]
    before = [gap for gap in gaps[:-1] if gap is not None]
    evicted = result["server_metrics"]["counters"]["evicted_tokens"]
    if gaps[-1] is None or not before or evicted == 0:
        return None
    if gaps[-1] - max(min(before), 0) < (_HIT_LOSS_WITH_EVICTIONS if evicted else _HIT_LOSS):
        return None
    text = f"the prefix hit was {hits[-1]['rate']:.0%} against an ideal {hits[-1]['ideal']:.0%}"
    return text + (f", and {evicted:,} tokens were evicted" if evicted else "")


def _full_pool(result: Result, queue: str) -> str | None:
    fullest = max(_window_means(result, "kv_usage"), default=0)
    if retractions := result["server_metrics"]["counters"]["retractions"]:
        return f"{retractions:,} requests were retracted for want of room, and {queue}"
    return f"the KV pool was {fullest:.0%} full, and {queue}" if fullest >= _FULL_POOL else None


def _queue(result: Result, earlier: list[Result]) -> str | None:
    if never_started := result["concurrency"]["never_started"]:
        return f"{never_started:,} arrivals never got a lane under --conc"
    if queued := _window_means(result, "queued"):
        waiting, running = sum(queued), sum(_window_means(result, "running"))
        if waiting >= max(1, _QUEUED_PER_RUNNING * running):
            return f"on average {waiting:.0f} requests waited while {running:.0f} ran"
        return None
    now_ms, *before = (each["ttft_from_due_ms"]["p50"] for each in (result, *earlier))
    best_ms = min(filter(None, before), default=None)
    if now_ms and best_ms and now_ms > max(best_ms * _TTFT_GROWTH, best_ms + _TTFT_GROWTH_MS):
        return f"TTFT p50 rose from {best_ms:,.0f} to {now_ms:,.0f} ms (the server gives no series)"
    return None


def _slow_decode(result: Result, last: Result, by: str) -> str | None:
    """More load bought little output, and made each token slower."""
    pairs = [(r["settings"][by], r["output_tok_s"], r["tpot_ms"]["p50"]) for r in (last, result)]
    if not all(pairs[0] + pairs[1]):
        return None
    load, output, tpot = (new / old - 1 for old, new in zip(*pairs, strict=True))
    if output < load / 4 and tpot > load / 2:
        return f"{load:.0%} more load changed output by {output:+.0%} and TPOT by {tpot:+.0%}"
    return None


def _window_means(result: Result, gauge: str) -> list[float]:
    """One for each rank that has the gauge."""
    series, seconds = result["server_metrics"]["series"], result["window"]["seconds"]
    means = []
    for rank in series["ranks"].values():
        readings = zip(series["t_s"], rank.get(gauge, ()), strict=False)
        if values := [value for t_s, value in readings if 0 < t_s <= seconds and value is not None]:
            means.append(sum(values) / len(values))
    return means
