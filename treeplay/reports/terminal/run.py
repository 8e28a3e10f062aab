"""Format the result of one run for the terminal.

The summary opens with whether the run is valid, and with its headline figures. The details, the
diagnostics and the warnings follow.
"""

import shutil
import textwrap
from collections.abc import Collection, Iterable, Iterator

from treeplay.replay.schedule.shapes import SHAPES
from treeplay.reports.run_tables import ACCEPT_LENGTH_NOTES, calibration_tables, diagnostics_rows
from treeplay.reports.sizing import cost_summary
from treeplay.reports.terminal.notices import notice_text
from treeplay.reports.text import number_text, printable_line, table
from treeplay.store.codes import Code, Notice
from treeplay.store.result import HitGap, Result, Slo, Stats, Tail
from treeplay.values import count_of

_Row = tuple[str, str]  # a label and its text

_MIN_WIDTH = 60
_MAX_WIDTH = 100
_LABEL_WIDTH = 19
_MIN_SHOWN_HIT_GAP = 0.01  # of the prompt tokens
_MIN_SHOWN_FIRST_OUTPUT_LEAD = 0.05  # of the mean TTFT
_SIZED_BY = {
    "tokenize route": "sized by the server's own counts",
    "probe requests": "sized by the server's own counts",
    "estimate": "sized by an estimate",
    "real text": "the text is real, so the intended count is an estimate",
}
_SLO_STATES = {True: "met", False: "MISSED", None: "unknown"}


def summary_text(result: Result, already_printed: Collection[Notice] = ()) -> str:
    """Return the summary. Notices in `already_printed` are referred to, not repeated."""
    launch = result.launch
    if launch and launch.problem and launch.ready_s is None:
        failure = _rows_text([("FAILED", launch.problem), ("launch command", launch.command)])
        return "\n".join([failure, *(f"  | {line}" for line in launch.last_words)])

    has_load = not result.settings.only_calibrates
    reasons = [("invalid because", notice_text(n, already_printed)) for n in result.problems]
    warnings = [("warning", notice_text(n, already_printed)) for n in result.other_warnings]
    sections = [f"{_headline(result)}\n{_rows_text(reasons)}".rstrip()]
    if has_load:
        sections.append(_rows_text(_headline_rows(result)))
    if result.slo:
        sections.append(_rows_text(_slo_rows(result.slo)))
    if result.cost and has_load:
        sections.append(_rows_text([("cost", cost_summary(result.cost))]))
    if has_load:
        sections.append(_rows_text(_detail_rows(result)))
    if result.calibration:
        sections += [table(rows) for rows in calibration_tables(result.calibration)]
    diagnostics = [(label, printable_line(text)) for label, text in diagnostics_rows(result)]
    sections += [_rows_text(diagnostics), _rows_text(warnings)]
    return "\n\n".join(filter(None, sections))


def _rows_text(rows: Iterable[_Row]) -> str:
    columns = shutil.get_terminal_size((_MAX_WIDTH, 0)).columns
    return "\n".join(
        textwrap.fill(
            text,
            min(max(columns, _MIN_WIDTH), _MAX_WIDTH),
            initial_indent=f"{label} ".ljust(_LABEL_WIDTH),
            subsequent_indent=" " * _LABEL_WIDTH,
            break_on_hyphens=False,
        )
        for label, text in rows
    )


def _headline(result: Result) -> str:
    settings = result.settings
    validity = "Valid" if result.valid else "INVALID"
    status = "" if result.status == "complete" else f" ({result.status})"
    server = _server_text(result)
    if not settings.only_calibrates:
        load = SHAPES[settings.arrival].describe(settings)
        return (
            f"{validity} run{status}: {load} for {number_text(result.window.seconds)} s on {server}"
        )
    headline = f"{validity} calibration{status} on {server}"
    if calibration := result.calibration:
        headline += f": {calibration.passes} passes in {calibration.seconds:.0f} s"
    return headline


def _server_text(result: Result) -> str:
    if result.simulated:
        return "the simulator (SIMULATED figures)"
    name = printable_line(result.server.kind_and_version)
    return "an unknown server" if name == "unknown" else name


def _headline_rows(result: Result) -> Iterator[_Row]:
    output = f"{number_text(result.output_tok_s)} tok/s"
    if result.tokens.output_estimated > result.tokens.output / 100:
        output += " (estimated)"
    if result.per_gpu.output_tok_s is not None:
        output += (
            f"   {number_text(result.per_gpu.output_tok_s)} per GPU (of {result.per_gpu.gpus})"
        )
    yield "output", output

    ttft = _latency_text(result.ttft_ms)
    if result.ttft_ms.still_waiting:
        ttft += f"   ({result.ttft_ms.still_waiting} still waiting)"
    yield "TTFT", ttft
    yield "TPOT", _latency_text(result.tpot_ms)
    if result.tpot_ms.p50:
        yield "per user", _percentiles_text(result.interactivity_tok_s, "tok/s")
    yield "prefix hit rate", _hit_rate_text(result)

    accept = result.accept_length
    if accept.mean is None:
        yield "acceptance length", f"unknown: {accept.reason}"
    else:
        yield (
            "acceptance length",
            f"{accept.mean:.2f}   {ACCEPT_LENGTH_NOTES[accept.text]}".rstrip(),
        )


def _hit_rate_text(result: Result) -> str:
    hit = result.prefix_hit
    text = f"unknown: {hit.reason}" if hit.rate is None else f"{hit.rate:.1%}"
    if hit.ideal is not None:
        text += f"   ideal {hit.ideal:.1%}"
    if hit.rate is not None and hit.by_tier:
        tiers = ", ".join(f"{tier} {rate:.1%}" for tier, rate in hit.by_tier.items())
        text += f"   ({tiers})"
    return text


def _slo_rows(slo: Slo) -> Iterator[_Row]:
    sessions = f", with {number_text(slo.sessions_per_gpu)} sessions per GPU"
    yield "SLO", _SLO_STATES[slo.met] + (sessions if slo.sessions_per_gpu else "")
    for name, limit in slo.limits.items():
        value = limit.reason or number_text(limit.value)
        yield "", f"{name} {_SLO_STATES[limit.met]}: {value}, against a limit of {limit.limit:g}"
    goodput = slo.goodput
    if goodput.requests_s is not None and goodput.share is not None:
        rates = f"{number_text(goodput.output_tok_s)} tok/s"
        rates += f"   {number_text(goodput.requests_s)} requests/s"
        yield "goodput", f"{rates}   ({goodput.share:.1%} of requests meet every limit)"


def _detail_rows(result: Result) -> Iterator[_Row]:
    yield from _latency_rows(result)
    yield "input", f"{number_text(result.input_tok_s)} tok/s"
    if (result.prefix_hit.gap.total or 0) >= _MIN_SHOWN_HIT_GAP:
        yield "missed hits", _hit_gap_text(result.prefix_hit.gap)
    yield from _request_rows(result)
    yield from _prompt_rows(result)


def _latency_rows(result: Result) -> Iterator[_Row]:
    first_output = result.first_output_ms
    if first_output and _differs_from_ttft(first_output, result.ttft_ms):
        yield "first output", _latency_text(first_output)
    if SHAPES[result.settings.arrival].is_open:
        yield "TTFT from due time", _latency_text(result.ttft_from_due_ms)
    if result.chunk_gap_ms.p50 is not None:
        yield (
            "ITL",
            f"{_percentiles_text(result.chunk_gap_ms, 'ms')}   (per chunk, not per token)",
        )
    yield "end to end", _latency_text(result.e2e_ms)


def _request_rows(result: Result) -> Iterator[_Row]:
    requests = result.requests
    counts = f"{requests.ok:,} ok   {requests.failed:,} failed"
    if requests.failed:
        counts += f" ({result.failure_rate:.1%})".replace(".0%", "%")
    counts += f"   {requests.cancelled:,} cancelled at the end"
    if result.stalled and result.stalled.count:
        counts += f"   {result.stalled.count:,} stalled"
    yield "requests", counts
    for group in result.failures:
        first = f"first at {max(group.first_s, 0):.1f} s"
        yield "", f"{group.count:,} x {group.cause}, {first}: {group.message}"
    load = result.concurrency
    if load.mean_requests is not None:
        sessions = f"{number_text(load.mean_trees)} concurrent sessions"
        yield (
            "load",
            f"{sessions} and {number_text(load.mean_requests)} requests in flight, on average",
        )


def _prompt_rows(result: Result) -> Iterator[_Row]:
    tokens = result.tokens
    if tokens.prompt_counted:
        counts = f"{tokens.prompt_asked:,} intended, {tokens.prompt_counted:,} counted"
        if tokens.prompt_asked:
            counts += f" ({tokens.prompt_counted / tokens.prompt_asked - 1:+.2%})"
        sized_by = _SIZED_BY.get(result.prompts.sized_by or "", "sized by the tokenizer")
        yield "prompt tokens", f"{counts}; {sized_by}"
        if result.prompts.why_code == Code.TOKENIZER_FAILED:
            yield "", result.prompts.why or ""
    if count := tokens.raised_to_one:
        yield "", f"{count_of(count, 'request')} had no output in the trace, and asked for 1 token"
    if fields := result.server.left_out_fields:
        yield "fields not sent", f"{', '.join(fields)}, which the server rejects"
    if result.server.template and result.server.template.alternates:
        yield "messages", "joined, because the server's chat template requires alternating roles"


def _latency_text(stats: Stats) -> str:
    return f"unknown: {stats.reason}" if stats.p50 is None else _percentiles_text(stats, "ms")


def _percentiles_text(stats: Tail, unit: str) -> str:
    percentiles = {"p50": stats.p50, "p90": stats.p90, "p99": stats.p99}
    return "   ".join(f"{name} {number_text(value)} {unit}" for name, value in percentiles.items())


def _differs_from_ttft(first_output: Stats, ttft: Stats) -> bool:
    if first_output.mean is None or ttft.mean is None:
        return first_output.mean != ttft.mean
    return abs(ttft.mean - first_output.mean) > _MIN_SHOWN_FIRST_OUTPUT_LEAD * ttft.mean


def _hit_gap_text(gap: HitGap) -> str:
    """List the causes of the gap between the ideal and the real hit rate, largest first."""
    if gap.evicted is None:
        shares = {"lost": gap.lost}
    else:
        shares = {"evicted": gap.evicted, "routed elsewhere": gap.routed_elsewhere}
    shares |= {
        "prefix not yet computed": gap.still_computing,
        "page rounding": gap.page_rounding,
        "other": gap.other,
    }
    visible = {cause: share for cause, share in shares.items() if share and round(share, 3) > 0}
    causes = sorted(visible, key=lambda cause: -visible[cause])
    text = ", ".join(f"{visible[cause]:.1%} {cause}" for cause in causes)
    text = f"{gap.total:.1%} of prompt tokens: {text}"
    if gap.prefill_s is not None:
        text += f"; they cost {number_text(gap.prefill_s)} s of prefill"
    return text
