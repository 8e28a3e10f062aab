"""This module assembles a run's result from its folder. docs/results.md has the formulas."""

import numpy as np
from msgspec.structs import asdict

from treeplay.metrics.figures.accept_length import accept_length
from treeplay.metrics.figures.client_series import client_series
from treeplay.metrics.figures.cost import GPUS_UNKNOWN, cost_of, sessions_of
from treeplay.metrics.figures.prefix_hit import hit_rate, prefix_hit
from treeplay.metrics.figures.slo import judge_slo
from treeplay.metrics.figures.stalls import find_stalls
from treeplay.metrics.server.counters import summarize_server
from treeplay.metrics.server.gpus import gpu_figures
from treeplay.metrics.stats import NONE_FINISHED, describe, ratio, unknown
from treeplay.metrics.table import CANCELLED, OK, PRIMER, WARMUP, ColumnName, Mask, Table
from treeplay.metrics.validity.client import client_figures
from treeplay.metrics.validity.rules import check_calibration, check_run
from treeplay.replay.provenance import redact_stored_result
from treeplay.store import result as parts
from treeplay.store.answers import ANSWERS, Answers
from treeplay.store.calibration import Calibration
from treeplay.store.codes import Code, Notice
from treeplay.store.diagnostics import AFTER, LAUNCH, SERVER_LOG, AfterCommand, Launch, ServerLog
from treeplay.store.folder import CALIBRATION, RunFolder
from treeplay.store.histogram import Histogram
from treeplay.store.kernels import KERNELS, Kernels
from treeplay.store.manifest import SCHEMA_VERSION, Manifest
from treeplay.store.record import NS_PER_S
from treeplay.store.result import Result

_TOO_FEW_CHUNKS = Notice(Code.NO_SAMPLES, "no reply had two chunks and a token count")
_NO_FIRST_OUTPUT = Notice(
    Code.HIDDEN_TOKENS,
    "tokens came before the first text, and the streams do not show when",
)
_NO_TEXT = Notice(Code.NO_SAMPLES, "no reply had any text")
_TRUNCATED_SHARE = 0.9
_MIN_CHECKED_PROMPT_TOKENS = 1000


def summarize(folder: RunFolder, table: Table) -> Result:
    manifest, state = folder.manifest, folder.state
    server = manifest.server
    answers = folder.optional(ANSWERS, Answers)
    questions = answers.at("load") if answers else []
    metrics = summarize_server(folder.samples(), table.start_ns, table.end_ns, server, questions)
    stalls = find_stalls(table, state, manifest.settings)
    start_s = table.start_ns / NS_PER_S
    output_tok_s = ratio(table.output.tokens, table.seconds)
    input_tok_s = input_tok_s_of(table)
    why_none = _NO_TEXT if table.measured_ok.any() else NONE_FINISHED
    ttft_ms, e2e_ms, delay_ms = table.ttft_ms(), table.e2e_ms(), table.delay_ms()
    ttft = describe(ttft_ms, why_none)
    tpot = describe(table.tpot_ms(), _why_no_tpot(table) if table.measured_ok.any() else why_none)
    primers, warmups = (int((table["phase"] == phase).sum()) for phase in (PRIMER, WARMUP))
    result = Result(
        schema_version=SCHEMA_VERSION,
        status="aborted" if state.status == "running" else state.status,
        valid=False,
        invalid_reasons=[],
        warnings=[],
        simulated=manifest.simulated,
        window=parts.MeasuredWindow(manifest.origin_unix + start_s, table.seconds),
        requests=_request_counts(table, table.measured),
        failure_rate=ratio(
            table.measured_failed.sum(), table.measured_failed.sum() + table.measured_ok.sum()
        ),
        failures=_failure_groups(table, measured=True),
        output_tok_s=output_tok_s,
        input_tok_s=input_tok_s,
        ttft_ms=parts.WaitStats(**asdict(ttft), still_waiting=int(table.still_waiting.sum())),
        tpot_ms=tpot,
        e2e_ms=describe(e2e_ms, why_none),
        interactivity_tok_s=tok_s_per_user(tpot),
        chunk_gap_ms=Histogram([state.chunk_gap_us]).in_ms(),
        dispatch_delay_ms=describe(delay_ms, Notice(Code.NO_SAMPLES, "no request was sent")),
        ttft_from_due_ms=describe(ttft_ms + delay_ms, why_none),
        e2e_from_due_ms=describe(e2e_ms + delay_ms, why_none),
        prefix_hit=prefix_hit(table, metrics, server),
        accept_length=accept_length(table, metrics, server),
        per_gpu=_per_gpu(manifest, output_tok_s, input_tok_s),
        slo=judge_slo(table, manifest.settings, state.window.never_started, stalls),
        agentx=_agentx_rates(table),
        tokens=_tokens(table),
        concurrency=_concurrency(folder, table),
        by_role=parts.ByRole(
            _role_figures(table, table["agent"] == 0), _role_figures(table, table["agent"] != 0)
        ),
        warmup=parts.Warmup(primers, warmups, start_s, _failure_groups(table, measured=False)),
        traces=parts.TraceCounts(state.plays, state.left_out),
        client=client_figures(table, state),
        prompts=manifest.prompts,
        workload=manifest.workload,
        labels=manifest.labels,
        settings=manifest.settings,
        treeplay=manifest.treeplay,
        command=manifest.command,
        server=server,
        server_metrics=metrics,
        series=client_series(table, state),
        stalled=parts.StalledRequests(
            int(stalls.rows.sum()), int((stalls.rows & ~table.measured).sum()), stalls.lane_share
        ),
        answers=answers,
    )
    if result.accept_length.mean is not None:
        result.accept_length.text = _prompt_text(table, manifest)
    if table.has_token_times:
        result.first_output_ms = describe(table.first_output_ms(), _NO_FIRST_OUTPUT)
        result.by_text = parts.TextTimes(
            output_tok_s=ratio(
                table.output.tokens - table.output.tokens_missed_by_text_timing, table.seconds
            ),
            tpot_ms=describe(table.text_tpot_ms(), _TOO_FEW_CHUNKS),
            e2e_ms=describe(table.text_e2e_ms(), why_none),
        )
    _add_diagnostics(result, folder, table)
    if manifest.settings.only_calibrates:
        _clear_load_figures(result)
        problems, warnings = check_calibration(result, state)
    else:
        problems, warnings = check_run(result, table, state, stalls)
    launch = result.launch
    if launch and launch.problem_code and launch.problem:
        problems = list(dict.fromkeys([Notice(launch.problem_code, launch.problem), *problems]))
    result.set_validity(problems, warnings)
    _add_sizing(result)
    redact_stored_result(result)
    return result


def _add_sizing(result: Result) -> None:
    gpus, sessions = result.per_gpu.gpus, sessions_of(result)
    if result.slo and result.slo.met and result.valid:
        result.slo.sessions_per_gpu = ratio(sessions, gpus)
    if price := result.settings.gpu_price:
        result.cost = cost_of(price, gpus, result.output_tok_s, result.total_tok_s, sessions)


def _prompt_text(table: Table, manifest: Manifest) -> parts.PromptText:
    is_recorded = table["real_text"][table.measured]
    if is_recorded.any():
        return "recorded" if is_recorded.all() else "mixed"
    return "corpus" if manifest.settings.corpus else "generated"


def _add_diagnostics(result: Result, folder: RunFolder, table: Table) -> None:
    result.calibration = folder.optional(CALIBRATION, Calibration)
    result.server_log = folder.optional(SERVER_LOG, ServerLog)
    result.launch = folder.optional(LAUNCH, Launch)
    result.after = folder.optional(AFTER, AfterCommand)
    result.kernels = folder.optional(KERNELS, Kernels)
    if result.settings.only_calibrates:
        result.gpus = gpu_figures(folder, 0, folder.state.now_ns, None)
    else:
        result.gpus = gpu_figures(folder, table.start_ns, table.end_ns, table.output.tokens)


def _clear_load_figures(result: Result) -> None:
    """Clear the figures that would describe a calibration's requests instead of a workload."""
    reason = Notice(Code.ONLY_CALIBRATED, "a calibration sends no load")
    result.prefix_hit = unknown(parts.PrefixHit, reason, gap=unknown(parts.HitGap, reason))
    result.accept_length = unknown(parts.AcceptLength, reason)


def tok_s_per_user(tpot: parts.Stats) -> parts.Percentiles:
    tpots_ms = tpot.mean, tpot.p50, tpot.p90, tpot.p99, tpot.p75, tpot.p95
    return parts.Percentiles(*(ratio(1000, ms) for ms in tpots_ms))


def _why_no_tpot(table: Table) -> Notice:
    if not table.untimed.any():
        return _TOO_FEW_CHUNKS
    if 2 * table.buffered.sum() > table.untimed.sum():
        return Notice(
            Code.STREAM_BUFFERED,
            "the replies came all at once, so the streams do not show when tokens were generated",
        )
    return Notice(
        Code.HIDDEN_TOKENS,
        "some tokens may have had no text, and the server sends no per-chunk usage to show "
        "when they were generated",
    )


def _request_counts(table: Table, rows: Mask) -> parts.RequestCounts:
    masks = table.measured_ok, table.measured_failed, table.measured_cancelled
    return parts.RequestCounts(*(int((mask & rows).sum()) for mask in masks))


def _failure_groups(table: Table, measured: bool) -> list[parts.FailureGroup]:
    groups = [
        group for (is_measured, _), group in table.failures.items() if is_measured == measured
    ]
    return sorted(groups, key=lambda group: -group.count)


def input_tok_s_of(table: Table) -> float | None:
    """Return input tok/s. A whole prompt, cached or not, counts when its first token arrives."""
    at_ns = np.fmin(np.fmin(table["first_output_ns"], table["first_token_ns"]), table["ended_ns"])
    served = (table["outcome"] == OK) | ((table["outcome"] == CANCELLED) & (table["chunks"] > 0))
    rows = served & (at_ns > table.start_ns) & (at_ns <= table.end_ns)
    counted, asked = table["prompt_tokens"][rows], table["asked_prompt_tokens"][rows]
    return ratio(np.where(np.isnan(counted), asked, counted).sum(), table.seconds)


def _per_gpu(
    manifest: Manifest, output_tok_s: float | None, input_tok_s: float | None
) -> parts.PerGpu:
    gpus = manifest.settings.gpus or manifest.server.gpus
    total = None if output_tok_s is None or input_tok_s is None else output_tok_s + input_tok_s
    if not gpus:
        return unknown(parts.PerGpu, GPUS_UNKNOWN)
    return parts.PerGpu(
        gpus=gpus,
        source="--gpus" if manifest.settings.gpus else "server",
        output_tok_s=ratio(output_tok_s, gpus),
        input_tok_s=ratio(input_tok_s, gpus),
        total_tok_s=ratio(total, gpus),
    )


def _agentx_rates(table: Table) -> parts.AgentXRates:
    """Apply AgentX's formula: whole successful requests, from the first send to the last chunk.

    It drops cancelled requests and includes the grace period, so it reads lower than ours.
    """
    rows = table.measured_ok & (table["chunks"] > 0)
    if not rows.any() or np.isnan(table["output_tokens"][rows]).any():
        reason = Notice(
            Code.NO_SAMPLES, "AgentX's formula needs successful requests that all report usage"
        )
        return unknown(parts.AgentXRates, reason)
    seconds = float(table["last_token_ns"][rows].max() - table["sent_ns"][rows].min()) / NS_PER_S
    return parts.AgentXRates(
        seconds=seconds,
        output_tok_s=ratio((table["output_tokens"] - table["tokens_apart"])[rows].sum(), seconds),
        input_tok_s=ratio(np.nansum(table["prompt_tokens"][rows]), seconds),
    )


def _tokens(table: Table) -> parts.Tokens:
    rows = table.measured_ok & ~np.isnan(table["output_tokens"])
    prompts = table.measured_ok & ~np.isnan(table["prompt_tokens"])
    forced = rows & table["output_forced"]
    received, asked = table["output_tokens"][forced], table["asked_output_tokens"][forced]
    is_long = table["asked_prompt_tokens"] > _MIN_CHECKED_PROMPT_TOKENS
    checked = prompts & ~table["real_text"] & is_long
    prompt_shares = table["prompt_tokens"][checked] / table["asked_prompt_tokens"][checked]

    def total(name: ColumnName, mask: Mask) -> int | None:
        known = table[name][mask]
        return None if np.isnan(known).all() else int(np.nansum(known))

    return parts.Tokens(
        output=round(table.output.tokens),
        output_estimated=round(table.output.estimated),
        output_asked=total("asked_output_tokens", rows),
        output_counted=total("output_tokens", rows),
        output_share=ratio(np.minimum(received, asked).sum(), asked.sum()),
        short_replies=int((received < asked).sum()),
        stopped_early=int(((received < asked) & table["ended_itself"][forced]).sum()),
        replies_without_usage=int((table.measured_ok & ~rows).sum()),
        raised_to_one=int((table.measured & table["output_raised"]).sum()),
        prompt_asked=total("asked_prompt_tokens", prompts),
        prompt_counted=total("prompt_tokens", prompts),
        truncated_prompts=int((prompt_shares < _TRUNCATED_SHARE).sum()),
        cached=total("cached_tokens", table.measured_ok),
    )


def _concurrency(folder: RunFolder, table: Table) -> parts.Concurrency:
    sent_ns, ended_ns = np.clip([table["sent_ns"], table["ended_ns"]], table.start_ns, table.end_ns)
    starts_ns = np.sort(sent_ns)
    # The peak can only be at a send, so count the requests in flight after each send.
    ended_by_then = np.searchsorted(np.sort(ended_ns), starts_ns, side="right")
    in_flight = np.arange(1, len(starts_ns) + 1) - ended_by_then
    return parts.Concurrency(
        target=folder.manifest.settings.conc,
        mean_trees=folder.state.window.mean_trees,
        mean_requests=ratio((ended_ns - sent_ns).sum() / NS_PER_S, table.seconds),
        peak_requests=int(in_flight.max(initial=0)),
        never_started=folder.state.window.never_started,
    )


def _role_figures(table: Table, rows: Mask) -> parts.RoleFigures:
    return parts.RoleFigures(
        requests=_request_counts(table, rows),
        output_tokens=int(np.nansum(table["output_tokens"][rows & table.measured_ok])),
        ttft_ms=describe(table.ttft_ms()[rows]),
        tpot_ms=describe(table.tpot_ms()[rows]),
        prefix_hit=hit_rate(table, rows),
    )
