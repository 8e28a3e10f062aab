"""From a run folder to `result.json`. docs/metrics.md has the formulas."""

from dataclasses import asdict
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from treeplay.metrics import cache
from treeplay.metrics.client_limit import client_health
from treeplay.metrics.client_series import series
from treeplay.metrics.hit_gap import hit_gap
from treeplay.metrics.server_counters import summarize_server
from treeplay.metrics.slo import judge_slo
from treeplay.metrics.stats import describe, ratio
from treeplay.metrics.table import CANCELLED, OK, PRIMER, WARMUP, Mask, Table
from treeplay.metrics.validity import judge
from treeplay.servers.counters import Sample
from treeplay.store.folder import SAMPLES, SCHEMA_VERSION, RunFolder
from treeplay.store.histogram import Histogram
from treeplay.store.record import NS_PER_S

Result = dict[str, Any]

_SPAN = ("sent_ns", "ended_ns")
_ONE_TOKEN = "no reply had two chunks and a token count"
_TRUNCATED_SHARE = 0.9
_SHORTEST_JUDGED_PROMPT = 1000


def summarize(folder: RunFolder, table: Table) -> Result:
    manifest, state, server = folder.manifest, folder.state, folder.manifest["server"]
    samples = chain.from_iterable(folder.lines(SAMPLES, Sample))
    counters = summarize_server(samples, table.start_ns, table.end_ns)
    start_unix = manifest["origin_unix"] + table.start_ns / NS_PER_S
    output_tok_s, input_tok_s = ratio(table.window_tokens, table.seconds), _input_tok_s(table)
    hit = cache.prefix_hit(table, counters, server)
    result: Result = {
        "schema_version": SCHEMA_VERSION,
        "status": "aborted" if state.status == "running" else state.status,
        "valid": False,
        "invalid_reasons": [],
        "warnings": [],
        "simulated": manifest["simulated"],
        "window": {"start_unix": start_unix, "seconds": table.seconds},
        "requests": _counts(table, table.measured),
        "failure_rate": ratio(table.failed.sum(), table.failed.sum() + table.ok.sum()),
        "failures": _failures(table, measured=True),
        "output_tok_s": output_tok_s,
        "input_tok_s": input_tok_s,
        **_latencies(table, Histogram([state.chunk_gap_us])),
        "prefix_hit": hit | {"gap": hit_gap(table, hit, counters, server)},
        "accept_length": cache.accept_length(table, counters, server),
        "per_gpu": _per_gpu(manifest, output_tok_s, input_tok_s),
        "slo": judge_slo(table, manifest["settings"], state.window.never_started),
        "agentx": _agentx(table),
        "tokens": _tokens(table),
        "concurrency": _concurrency(folder, table),
        "by_role": {
            "root": _role(table, table["agent"] == 0),
            "subagent": _role(table, table["agent"] != 0),
        },
        "warmup": {
            "primers": int((table["phase"] == PRIMER).sum()),
            "requests": int((table["phase"] == WARMUP).sum()),
            "seconds": table.start_ns / NS_PER_S,
            "failures": _failures(table, measured=False),
        },
        "traces": {"plays": state.plays, "left_out": msgspec.to_builtins(state.left_out)},
        "client": client_health(table, state),
        **{key: manifest[key] for key in ("prompts", "workload", "labels", "settings", "treeplay")},
        "command": manifest.get("command"),
        "server": server,
        "server_metrics": counters,
        "series": series(table, state),
    }
    problems, warnings = judge(result, table, state)
    verdict = {"valid": not problems, "invalid_reasons": problems, "warnings": problems + warnings}
    return result | verdict


def _counts(table: Table, rows: Mask) -> dict[str, int]:
    masks = {"ok": table.ok, "failed": table.failed, "cancelled": table.cancelled}
    return {name: int((mask & rows).sum()) for name, mask in masks.items()}


def _failures(table: Table, measured: bool) -> list[Result]:
    groups = [group for key, group in table.failures.items() if key[0] == measured]
    return [asdict(group) for group in sorted(groups, key=lambda group: -group.count)]


def _input_tok_s(table: Table) -> float | None:
    """Prompts count, cached tokens and all, at the moment of their first token."""
    at_ns = np.where(table["chunks"] > 0, table["first_token_ns"], table["ended_ns"])
    served = (table["outcome"] == OK) | ((table["outcome"] == CANCELLED) & (table["chunks"] > 0))
    rows = served & (at_ns > table.start_ns) & (at_ns <= table.end_ns)
    counted, asked = table["prompt_tokens"][rows], table["asked_prompt_tokens"][rows]
    return ratio(np.where(np.isnan(counted), asked, counted).sum(), table.seconds)


def _latencies(table: Table, chunk_gaps: Histogram) -> Result:
    why_none = "no reply had any text" if table.ok.any() else "no request finished"
    ttft_ms, e2e_ms, delay_ms = table.ttft_ms(), table.e2e_ms(), table.delay_ms()
    tpot = describe(table.tpot_ms(), _ONE_TOKEN if table.ok.any() else why_none)
    return {
        "ttft_ms": describe(ttft_ms, why_none) | {"still_waiting": int(table.still_waiting.sum())},
        "tpot_ms": tpot,
        "e2e_ms": describe(e2e_ms, why_none),
        # The inverse of the same statistic, so p90 is the slow tail.
        "interactivity_tok_s": {
            name: ratio(1000, tpot[name]) for name in ("mean", "p50", "p75", "p90", "p95", "p99")
        },
        "chunk_gap_ms": chunk_gaps.in_ms(),
        "dispatch_delay_ms": describe(delay_ms, "no request was sent"),
        "ttft_from_due_ms": describe(ttft_ms + delay_ms, why_none),
        "e2e_from_due_ms": describe(e2e_ms + delay_ms, why_none),
    }


def _per_gpu(manifest: Result, output_tok_s: float | None, input_tok_s: float | None) -> Result:
    given = manifest["settings"]["gpus"]
    gpus = given or manifest["server"]["gpus"]
    total = None if output_tok_s is None or input_tok_s is None else output_tok_s + input_tok_s
    figures = {
        "gpus": gpus,
        "source": "--gpus" if given else "server" if gpus else None,
        "output_tok_s": ratio(output_tok_s, gpus),
        "input_tok_s": ratio(input_tok_s, gpus),
        "total_tok_s": ratio(total, gpus),
    }
    return figures if gpus else figures | {"reason": "the number of GPUs is unknown; give --gpus"}


def _agentx(table: Table) -> Result:
    """AgentX's formula: whole successful requests, from the first send to the last chunk."""
    rows = table.ok & (table["chunks"] > 0)
    if not rows.any() or np.isnan(table["output_tokens"][rows]).any():
        unknown = dict.fromkeys(("seconds", "output_tok_s", "input_tok_s"))
        return unknown | {"reason": "it needs successful requests, each with its usage"}
    seconds = float(table["last_token_ns"][rows].max() - table["sent_ns"][rows].min()) / NS_PER_S
    return {
        "seconds": seconds,
        "output_tok_s": ratio(table["output_tokens"][rows].sum(), seconds),
        "input_tok_s": ratio(np.nansum(table["prompt_tokens"][rows]), seconds),
    }


def _tokens(table: Table) -> Result:
    """`output` is of the window. The rest is of successful measured requests that gave usage."""
    rows = table.ok & ~np.isnan(table["output_tokens"])
    prompts = table.ok & ~np.isnan(table["prompt_tokens"])
    forced = rows & table["output_forced"]
    got, asked = table["output_tokens"][forced], table["asked_output_tokens"][forced]
    sized = prompts & ~table["real_text"] & (table["asked_prompt_tokens"] > _SHORTEST_JUDGED_PROMPT)
    prompt_shares = table["prompt_tokens"][sized] / table["asked_prompt_tokens"][sized]

    def total(name: str, mask: Mask) -> int | None:
        known = table[name][mask]
        return None if np.isnan(known).all() else int(np.nansum(known))

    return {
        "output": round(table.window_tokens),
        "output_estimated": round(table.estimated_window_tokens),
        "output_asked": total("asked_output_tokens", rows),
        "output_counted": total("output_tokens", rows),
        "output_share": ratio(np.minimum(got, asked).sum(), asked.sum()),
        "short_replies": int((got < asked).sum()),
        "replies_without_usage": int((table.ok & ~rows).sum()),
        "raised_to_one": int((table.measured & table["output_raised"]).sum()),
        "prompt_asked": total("asked_prompt_tokens", prompts),
        "prompt_counted": total("prompt_tokens", prompts),
        "truncated_prompts": int((prompt_shares < _TRUNCATED_SHARE).sum()),
        "cached": total("cached_tokens", table.ok),
    }


def _concurrency(folder: RunFolder, table: Table) -> Result:
    sent_ns, ended_ns = (np.clip(table[n], table.start_ns, table.end_ns) for n in _SPAN)
    starts_ns = np.sort(sent_ns)
    in_flight = np.arange(1, len(starts_ns) + 1) - np.searchsorted(
        np.sort(ended_ns), starts_ns, side="right"
    )
    return {
        "target": folder.manifest["settings"]["conc"],
        "mean_trees": folder.state.window.mean_trees,
        "mean_requests": ratio((ended_ns - sent_ns).sum() / NS_PER_S, table.seconds),
        "peak_requests": int(in_flight.max(initial=0)),
        "never_started": folder.state.window.never_started,
    }


def _role(table: Table, rows: Mask) -> Result:
    return {
        "requests": _counts(table, rows),
        "output_tokens": int(np.nansum(table["output_tokens"][rows & table.ok])),
        "ttft_ms": describe(table.ttft_ms()[rows]),
        "tpot_ms": describe(table.tpot_ms()[rows]),
        "prefix_hit": cache.hit_rate(table, rows),
    }
