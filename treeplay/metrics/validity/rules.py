"""Whether a result may be used, and what its reader should know. docs/results.md has the rules."""

from collections.abc import Iterator

import numpy as np

from treeplay.metrics.client_limit import judge_client
from treeplay.metrics.front_end import front_end_limits
from treeplay.metrics.stalls import Stalls
from treeplay.metrics.table import CANCELLED, FAILED, MEASURE, OK, Table
from treeplay.metrics.token_time import client_token_ms
from treeplay.metrics.usage_checks import usage_problems, usage_warnings
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.store.codes import KILLED, Code, Notice, joined
from treeplay.store.record import NS_PER_MS, NS_PER_S
from treeplay.store.result import Result
from treeplay.store.state import State
from treeplay.wire.http import CONNECTION_LOST
from treeplay.wire.reply import CANNOT_CONNECT, CUT_SHORT
from treeplay.wire.timing import MOST_TOKENS_WITHOUT_TEXT

_ACCEPT_LENGTH_TOLERANCE = 0.05
_LEAST_HELD_SHARE = 0.9
_STEADY_TOLERANCE = 0.25
_SHORTEST_STEADY_S = 6
_FOREIGN_SHARE = 0.01
_LONG_SILENCE_S = 10
_FEWEST_REQUESTS = 20
_LATE_TEXT_MS, _LATE_TEXT_SHARE = 5.0, 0.05
_BROKEN_CONNECTION = {CANNOT_CONNECT, CONNECTION_LOST, CUT_SHORT}
_LEFT_OUT = {
    "too_long": "left out as longer than the context",
    "malformed": "skipped as malformed",
    "unreadable": "not read",
}


def judge(
    result: Result, table: Table, state: State, stalls: Stalls
) -> tuple[list[Notice], list[Notice]]:
    """Reasons to call the run invalid, and other warnings."""
    client_problems, client_warnings = judge_client(result)
    problems = [
        *_stored_problems(state),
        *_problems(result, table, state, stalls),
        *client_problems,
    ]
    warnings = [
        *_about_failures(result),
        *([_stalls(result)] if stalls.rows.any() else []),
        *front_end_limits(result.server_metrics, result.server, client_token_ms(table)),
        *_about_load(result, table, state),
        *usage_warnings(result, table),
        *_about_streams(result, table),
        *_about_counters(result, table),
        *client_warnings,
        *_about_traces(state),
        *_about_evidence(result),
        *_stored_notes(result, state),
    ]
    return problems, warnings


def judge_calibration(result: Result, state: State) -> tuple[list[Notice], list[Notice]]:
    """The same, of a folder that holds nothing else."""
    problems = _stored_problems(state)
    if result.calibration and result.calibration.problem:
        problems.append(
            Notice(Code.CALIBRATION_FAILED, f"calibration failed: {result.calibration.problem}")
        )
    elif not result.calibration and not problems:
        problems.append(Notice(Code.CALIBRATION_FAILED, "the calibration did not finish"))
    if result.server_metrics.restarted_at_ns is not None:
        problems.append(
            Notice(Code.SERVER_RESTARTED, "the server restarted during the calibration")
        )
    return problems, [*_about_evidence(result), *_stored_notes(result, state)]


def _stored_problems(state: State) -> list[Notice]:
    killed = [KILLED] if state.status == "running" else []
    return killed + joined(state.problem_codes, state.problems)


def _stored_notes(result: Result, state: State) -> list[Notice]:
    server = result.server
    return joined(state.note_codes, state.notes) + joined(server.note_codes, server.notes)


def _about_evidence(result: Result) -> Iterator[Notice]:
    if calibration := result.calibration:
        if calibration.problem:
            yield Notice(Code.CALIBRATION_FAILED, f"calibration failed: {calibration.problem}")
        for code, text in joined(calibration.note_codes, calibration.notes):
            yield Notice(code, f"calibration: {text}")
        for cell in calibration.all_steps:
            if cell.limited_by:
                yield (
                    Notice(
                        Code.CELL_LIMITED,
                        f"calibration: at a batch of {cell.batch}, the {cell.limited_by} could not "
                        "keep up with the steps, so that cell does not show their time",
                    )
                )
    if (gpus := result.gpus) and gpus.reason:
        yield Notice(Code.GPU_METRICS_PARTIAL, f"--gpu-metrics: {gpus.reason}")
    if gpus and result.per_gpu.gpus and gpus.count != result.per_gpu.gpus:
        yield (
            Notice(
                Code.GPU_COUNT_DIFFERS,
                f"--gpu-metrics read {gpus.count} GPUs and the server has {result.per_gpu.gpus}, "
                "so power and energy are not its own; name its GPUs with --gpu-ids, and every node",
            )
        )
    if result.server_log and result.server_log.reason:
        yield Notice(Code.SERVER_LOG_PARTIAL, f"--server-log: {result.server_log.reason}")


def _failures(result: Result) -> Notice:
    requests, worst = result.requests, result.failures[0]
    return Notice(
        Code.REQUESTS_FAILED,
        f"{requests.failed} of {requests.failed + requests.ok} requests failed "
        f"({result.failure_rate:.1%}), most often with {worst.cause}: {worst.message}",
    )


def _stalls(result: Result) -> Notice:
    stalled = result.stalled
    assert stalled
    early = f", {stalled.from_warmup} of them sent in warm-up" if stalled.from_warmup else ""
    held = f", and held {stalled.lane_share:.0%} of the lanes' time" if stalled.lane_share else ""
    return Notice(
        Code.REQUESTS_STALLED,
        f"{stalled.count} requests stalled{early}: they fell silent or crawled until the end"
        f"{held}; if they were only slow, lengthen --grace",
    )


def _problems(result: Result, table: Table, state: State, stalls: Stalls) -> Iterator[Notice]:
    settings = result.settings
    if (restarted_ns := result.server_metrics.restarted_at_ns) is not None:
        at_s = (restarted_ns - (state.window.start_ns or 0)) / NS_PER_S
        yield Notice(Code.SERVER_RESTARTED, f"the server restarted during the run, by {at_s:.0f} s")
    elif _looks_restarted(result):
        yield Notice(
            Code.SERVER_RESTARTED,
            "the server restarted during the run: its connections broke and its counters fell",
        )
    if state.window.start_ns is None:
        yield Notice(
            Code.NO_WINDOW, "the run ended before its window began, so nothing was measured"
        )
        return
    if (result.failure_rate or 0) > settings.max_failed:
        yield _failures(result)
    elif not result.output_tok_s:
        yield Notice(
            Code.NO_OUTPUT,
            "no output arrived in the window; is the server stalled, or --duration too short?",
        )
    silent_s = state.last_silence_ns / NS_PER_S
    if state.status == "complete" and silent_s > max(_LONG_SILENCE_S, table.seconds / 4):
        yield Notice(
            Code.SERVER_STALLED,
            f"the server stalled: no token on any request for the last {silent_s:.0f} s",
        )
    yield from _problems_inside_window(result, table, stalls)
    yield from usage_problems(result, table)
    expected, accept = settings.expect_accept_length, result.accept_length
    if expected and accept.mean is None:
        yield Notice(
            Code.UNEXPECTED_ACCEPT_LENGTH,
            f"--expect-accept-length cannot be checked: {accept.reason}",
        )
    elif expected and abs((accept.mean or 0) / expected - 1) > _ACCEPT_LENGTH_TOLERANCE:
        yield Notice(
            Code.UNEXPECTED_ACCEPT_LENGTH,
            f"the acceptance length is {accept.mean:.2f}, and {expected:g} was expected",
        )
    if settings.once and "unreadable" in state.left_out:
        yield Notice(
            Code.TRACES_UNPLAYED,
            f"not every trace was played: {state.left_out['unreadable'].examples[0]}",
        )


def _problems_inside_window(result: Result, table: Table, stalls: Stalls) -> Iterator[Notice]:
    """What spoils the window's throughput without being a measured request's failure."""
    ended = (table["ended_ns"] > table.start_ns) & (table["outcome"] != CANCELLED)
    failed = ended & (table["outcome"] == FAILED)
    is_too_many = failed.sum() > result.settings.max_failed * ended.sum()
    if is_too_many and (failed & ~table.measured).any():
        yield (
            Notice(
                Code.REQUESTS_FAILED,
                f"{failed.sum()} of the {ended.sum()} requests that ran in the window failed, "
                "those sent in warm-up included",
            )
        )
    # A frozen lane sends nothing more, so what it kept back counts as well.
    lost = (stalls.rows & ~failed).sum() + stalls.kept_back
    if lost and failed.sum() + lost > result.settings.max_failed * (ended.sum() + lost):
        yield _stalls(result)


def _looks_restarted(result: Result) -> bool:
    """For a server that does not say when it started, and was back between two scrapes."""
    causes = {group.cause for group in result.failures}
    return bool(result.server_metrics.fell and causes & _BROKEN_CONNECTION)


def _about_failures(result: Result) -> Iterator[Notice]:
    if result.failures:
        yield _failures(result)
    for group in result.warmup.failures:
        yield (
            Notice(
                Code.WARMUP_FAILED,
                f"{group.count} warm-up requests failed with {group.cause} "
                f"({group.message}), so the cache may have been colder than meant",
            )
        )


def _about_load(result: Result, table: Table, state: State) -> Iterator[Notice]:
    load = result.concurrency
    if state.status == "interrupted":
        yield Notice(
            Code.INTERRUPTED, f"the run was interrupted; the figures cover {table.seconds:.1f} s"
        )
    if state.window.start_ns is None:
        return
    is_closed_loop = not SHAPES[result.settings.arrival].is_open
    if is_closed_loop and load.mean_trees < _LEAST_HELD_SHARE * (load.target or 0):
        yield (
            Notice(
                Code.LOAD_NOT_HELD,
                f"the concurrency was not held: {load.mean_trees:.1f} of {load.target} trees "
                "were live on average",
            )
        )
    measured = result.requests.total
    if result.settings.duration and 0 < measured < _FEWEST_REQUESTS:
        yield (
            Notice(
                Code.FEW_REQUESTS,
                f"only {measured} requests were sent in the window, so percentiles mean little; "
                "lengthen --duration, or shorten pauses with --time-scale",
            )
        )
    if load.never_started:
        yield Notice(
            Code.LOAD_NOT_HELD,
            f"{load.never_started} arrivals never got a lane; the rate is more than was served",
        )
    silence_s = state.longest_silence_ns / NS_PER_S
    if silence_s > max(_LONG_SILENCE_S, table.seconds / 10):
        yield Notice(
            Code.SERVER_STALLED, f"the server sent no token on any request for {silence_s:.0f} s"
        )
    if result.settings.duration and table.seconds >= _SHORTEST_STEADY_S:
        third = int(table.seconds) // 3
        rates = table.output.by_second[-table.output.first_second :][: int(table.seconds)]
        first, last = rates[:third].mean(), rates[-third:].mean()
        if abs(first - last) > _STEADY_TOLERANCE * max(first, last):
            yield (
                Notice(
                    Code.NOT_STEADY,
                    f"the window was not steady: {first:,.0f} tok/s in its first third and "
                    f"{last:,.0f} in its last; lengthen --duration or add --warmup",
                )
            )


def _about_streams(result: Result, table: Table) -> Iterator[Notice]:
    at_once = table.at_once
    if at_once.sum() > table.may_be_burst.sum() / 2:
        yield (
            Notice(
                Code.STREAM_BUFFERED,
                f"{at_once.sum()} replies came all at once, so TTFT and TPOT are not the server's; "
                "is a proxy buffering the stream?",
            )
        )
    if untimed := (table.untimed & ~at_once).sum():
        yield (
            Notice(
                Code.HIDDEN_TOKENS,
                f"{untimed} replies have no TPOT: some of their tokens may have had no text, and "
                "with no running usage the streams do not show when those came",
            )
        )
    if not table.has_token_times:
        return
    has_text = table.ok & (table["chunks"] > 0)
    if silent := (table.ok & ~has_text & (table["output_tokens"] > MOST_TOKENS_WITHOUT_TEXT)).sum():
        yield Notice(
            Code.HIDDEN_TOKENS,
            f"{silent} replies had tokens and no text at all, so they have no TTFT",
        )
    text_ms = table.ttft_ms()[has_text]
    later_ms = (table["first_token_ns"] - table["first_output_ns"])[has_text] / NS_PER_MS
    if (unknown := np.isnan(later_ms).sum()) > _LATE_TEXT_SHARE * len(later_ms):
        yield Notice(
            Code.HIDDEN_TOKENS,
            f"in {unknown} replies, TTFT may include tokens that came before the first text",
        )
    elif np.nansum(later_ms) > max(_LATE_TEXT_MS * len(later_ms), _LATE_TEXT_SHARE * text_ms.sum()):
        yield (
            Notice(
                Code.HIDDEN_TOKENS,
                f"the first text came {np.nanmean(later_ms):,.0f} ms after the first output, as "
                "the first tokens had none; TTFT is to the text, and first_output_ms to the output",
            )
        )


def _about_counters(result: Result, table: Table) -> Iterator[Notice]:
    metrics = result.server_metrics
    if fell := metrics.fell:
        yield Notice(
            Code.COUNTER_FELL,
            f"a server counter fell during the run, so it is not used: {', '.join(fell[:3])}",
        )
    if unread := metrics.unread_sources:
        yield Notice(
            Code.COUNTERS_UNREAD,
            f"no counters could be read from {', '.join(unread)}, so none are added up",
        )
    elif metrics.reason:
        yield Notice(Code.COUNTERS_PARTIAL, metrics.reason)
    if not metrics.exact:
        return
    counted, served = metrics.counters.requests, table.ok.sum()
    if counted and counted < served * (1 - _FOREIGN_SHARE) - 1:
        yield (
            Notice(
                Code.COUNTERS_PARTIAL,
                f"the server's counters show {counted:,} of our {served:,} requests, so figures "
                "from them describe only a part; is a worker missing from --metrics-url?",
            )
        )
    # The most that our own requests can have added: all of any that did not end well.
    ours = (table["phase"] == MEASURE) | (table["ended_ns"] > table.start_ns - NS_PER_S / 10)
    is_counted = (table["outcome"] == OK) & ~np.isnan(table["output_tokens"])
    tokens = np.where(is_counted, table["output_tokens"], table["asked_output_tokens"])
    for name, counted, our_count in (
        ("requests", metrics.counters.requests, ours.sum()),
        ("output tokens", metrics.counters.output_tokens, tokens[ours].sum()),
    ):
        if counted and counted > our_count * (1 + _FOREIGN_SHARE) + 1:
            yield (
                Notice(
                    Code.OTHER_TRAFFIC,
                    f"the server counted {counted:,} {name} and ours were at most "
                    f"{our_count:,.0f}: there was other traffic, or a router retried",
                )
            )
            return


def _about_traces(state: State) -> Iterator[Notice]:
    for reason, left in state.left_out.items():
        what = _LEFT_OUT.get(reason, f"changed or left out ({reason})")
        count = f"{left.count} {'trace' if left.count == 1 else 'traces'}"
        if left.of_read and reason != "unreadable":
            count += f" of the {left.of_read:,} read"
        yield Notice(Code.TRACES_LEFT_OUT, f"{count} {what}: {left.examples[0]}")
