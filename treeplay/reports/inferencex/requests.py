"""Turn records into the harness's rows, and compute InferenceX's figures from such rows.

Unlike the harness's, the rows have no `inter_chunk_latency` or `http_req_*` timings. Every fork is
named `fa:NNN`, where the harness calls some of them `aux` or `wg`.
"""

from collections import Counter
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeplay.metrics.stats import describe, ratio
from treeplay.store.record import NS_PER_MS, NS_PER_S, Record

Json = dict[str, Any]  # The harness defines these formats, so they get no structs here.

STATS = ("mean", "p50", "p75", "p90", "p95", "std")
PERCENTILES = (1, 5, 10, 25, 50, 75, 90, 95, 99)
_HTTP_ERRORS = {status.value: status.phrase for status in HTTPStatus if status >= 300}


def harness_rows(records: list[Record], origin_ns: int) -> list[Json]:
    """Return the rows of profile_export.jsonl. `origin_ns` is the run's start in Unix time."""
    routing_keys = {(record.play, record.agent): record.routing_key for record in records}
    return [
        {"metadata": _metadata(record, number, origin_ns, routing_keys), **_outcome(record)}
        for number, record in enumerate(records)
    ]


def _metadata(
    record: Record, number: int, origin_ns: int, routing_keys: dict[tuple[int, int], str]
) -> Json:
    phase = "profiling" if record.phase == "measure" else "warmup"
    metadata = {
        "session_num": number,
        "x_request_id": record.request_id,
        "x_correlation_id": record.routing_key,
        "conversation_id": _conversation_id(record),
        "turn_index": record.turn,
        "source_trace_id": record.trace,
        "credit_issued_ns": origin_ns + record.due_ns,
        "request_start_ns": origin_ns + record.sent_ns,
        "request_end_ns": origin_ns + (record.last_token_ns or record.ended_ns),
        "worker_id": f"worker_{record.worker}",
        "benchmark_phase": phase,
        "phase_kind": phase,
        "was_cancelled": False,
        "agent_depth": 0 if record.parent is None else 1,
        # An agent that sent nothing in this run has no key on record.
        "root_correlation_id": routing_keys.get((record.play, 0), f"play-{record.play}"),
    }
    if record.parent is not None:
        metadata["parent_correlation_id"] = routing_keys.get((record.play, record.parent))
    return metadata


def _conversation_id(record: Record) -> str:
    """Name an agent as the harness does: TRACE::sa:AGENT for a subagent, and :fa:NNN for a fork."""
    subagent, _, fork = record.agent_name.partition("/fork-")
    parts = []
    if record.agent and subagent != "root":
        parts.append(f"sa:{subagent}")
    if fork.isdecimal():
        parts.append(f"fa:{int(fork) - 1:03}")
    return f"{record.trace}::{':'.join(parts)}" if parts else record.trace


def _outcome(record: Record) -> Json:
    first_ns = record.first_token_ns
    last_ns = record.last_token_ns
    tokens = record.output_tokens
    if tokens:
        # The harness takes usage's completion_tokens, without any reasoning counted separately.
        tokens -= record.tokens_apart
    if record.outcome != "ok":
        kind = _HTTP_ERRORS.get(record.http_status or 0, record.cause)
        error = {"code": record.http_status, "type": kind, "message": record.message or ""}
        return {"metrics": {}, "error": error}
    if first_ns is None or last_ns is None:
        error = {"type": "InvalidInferenceResultError", "message": "the reply had no content"}
        return {"metrics": {}, "error": error}
    gaps = max((tokens or 0) - 1, 0)
    times_ns = {
        "request_latency": last_ns - record.sent_ns,
        "time_to_first_token": first_ns - record.sent_ns,
        "inter_token_latency": ratio(last_ns - first_ns, gaps),
        "full_response_inter_token_latency": ratio(record.ended_ns - first_ns, gaps),
    }
    counts = {
        "input_sequence_length": record.prompt_tokens,
        "output_sequence_length": tokens,
        "output_token_count": tokens,
        "usage_prompt_tokens": record.prompt_tokens,
        "usage_completion_tokens": tokens,
        "usage_prompt_cache_read_tokens": record.cached_tokens,
    }
    metrics = {name: (ratio(ns, NS_PER_MS), "ms") for name, ns in times_ns.items()}
    metrics |= {name: (count, "tokens") for name, count in counts.items()}
    known = {
        name: {"value": value, "unit": unit}
        for name, (value, unit) in metrics.items()
        if value is not None
    }
    return {"metrics": known}


def is_measured(row: Json) -> bool:
    return bool(row["metadata"]["benchmark_phase"] == "profiling")


def successes(rows: list[Json]) -> list[Json]:
    return [row for row in rows if is_measured(row) and not row.get("error")]


def values(rows: list[Json], metric: str) -> list[float]:
    return [row["metrics"][metric]["value"] for row in rows if metric in row["metrics"]]


def accounting(rows: list[Json]) -> Json:
    """Return the aggregate's `request_accounting`."""
    errors = Counter(row["error"]["type"] for row in rows if "error" in row)
    profiled = len(successes(rows))
    return {
        "records_total": len(rows),
        "records_profiled": profiled,
        "records_dropped_total": len(rows) - profiled,
        "records_warmup_dropped": sum(not is_measured(row) for row in rows),
        "records_error_dropped": errors.total(),
        "error_categories": dict(errors),
    }


def request_metrics(rows: list[Json], gpus: int | None) -> Json:
    """Return the aggregate's `request_metrics`, by InferenceX's formulas."""
    rows = successes(rows)

    def seconds_of(name: str) -> list[float]:
        return [ms / 1000 for ms in values(rows, name) if ms > 0]

    ttft = seconds_of("time_to_first_token")
    e2el = seconds_of("request_latency")
    itl = seconds_of("inter_token_latency")
    full_itl = seconds_of("full_response_inter_token_latency")
    e2el_per_token = []
    for row in rows:
        metrics = row["metrics"]
        if tokens := metrics.get("output_sequence_length", {}).get("value"):
            e2el_per_token.append(metrics["request_latency"]["value"] / 1000 / tokens)
    inputs = values(rows, "input_sequence_length")
    outputs = values(rows, "output_sequence_length")
    ends_ns = [row["metadata"]["request_end_ns"] for row in rows]
    first_ns = min((row["metadata"]["request_start_ns"] for row in rows), default=0)
    seconds = (max(ends_ns, default=0) - first_ns) / NS_PER_S
    sums = {"input": sum(inputs), "output": sum(outputs), "total": sum(inputs) + sum(outputs)}
    rates = {kind: ratio(total or None, seconds) for kind, total in sums.items()}
    return {
        "qps": _qps(ends_ns),
        "latency": {
            "ttft": stats(ttft),
            "e2el": stats(e2el),
            "itl": stats(itl),
            "tpot": stats(itl),
            "intvty": _interactivity(itl),
            "e2e_norm_intvty": _interactivity(e2el_per_token),
            "full_response_itl": stats(full_itl),
            "full_response_intvty": _interactivity(full_itl),
        },
        "tokens": {"input": stats(inputs), "output_actual": stats(outputs)},
        "throughput": {
            **{kind: {"tokens_per_second": rate} for kind, rate in rates.items()},
            "duration_seconds": seconds,
            "per_gpu": {f"{kind}_tput_tps": ratio(rate, gpus) for kind, rate in rates.items()},
        },
    }


def stats(numbers: Iterable[float]) -> Json:
    """Return the statistics that InferenceX gives for a figure, or nothing without numbers."""
    figures = describe(np.fromiter(numbers, float))
    return {name: getattr(figures, name) for name in STATS} if figures.count else {}


def basic_stats(numbers: list[float] | NDArray[Any], ddof: int = 0) -> Json:
    std = np.std(numbers, ddof=ddof) if len(numbers) > ddof else 0
    figures = np.mean(numbers), np.min(numbers), np.max(numbers), std
    return dict(zip(("avg", "min", "max", "std"), map(float, figures), strict=True))


def harness_stats(numbers: list[float] | NDArray[Any], ddof: int = 0) -> Json:
    ranked = zip(PERCENTILES, np.percentile(numbers, PERCENTILES), strict=True)
    return basic_stats(numbers, ddof) | {f"p{p}": float(value) for p, value in ranked}


def _interactivity(seconds_per_token: list[float]) -> Json:
    """Return tok/s per user as the inverse of each statistic, so that p90 is the slow tail.

    Only `std` is computed from the inverses themselves.
    """
    inverse = {name: ratio(1, value) for name, value in stats(seconds_per_token).items()}
    if not inverse:
        return {}
    return inverse | {"std": stats(1 / s for s in seconds_per_token if s)["std"]}


def _qps(ends_ns: list[int]) -> Json:
    """Return statistics of the completions in each whole second since the first completion."""
    if len(set(ends_ns)) < 2:
        return {}
    since_ns = np.array(ends_ns) - min(ends_ns)
    counts = np.bincount(since_ns // NS_PER_S)[:-1]
    figures = stats(counts) or {"mean": ratio(len(ends_ns) * NS_PER_S, since_ns.max())}
    return {"window_seconds": 1.0, "samples": len(counts), **figures}
