"""This module collects a run's problems, which make it invalid, and its warnings.

A run is invalid if:

- it was killed, or the replay stored a problem, such as a dead server or a failed cache flush;
- the server restarted: its start time changed, or its counters fell while connections broke;
- it ended before its window began, or no token arrived in the window;
- over `--max-failed` of the requests in flight during the window failed or stalled, including
  those sent in warm-up;
- it ended in a silence of over 10 s and over a quarter of the window;
- `--expect-accept-length` is given, and the length is unknown or over 5% away from it;
- `--once` could not read every trace;
- `answers.py` finds wrong answers, or that the command of `--after` failed; or
- `usage.py` rejects the server's token counts, or `client.py` finds that the client was the limit.

A run gets a warning if:

- any request failed or stalled, or a trace was left out;
- fewer than 90% of `--conc` sessions were live on average, or arrivals never started;
- a timed window held fewer than 20 requests;
- tok/s differs by over 25% between the window's first and last thirds;
- the server was silent for over 10 s and over a tenth of the window;
- most replies came in one burst, or tokens without text hid the token times;
- a server counter fell or was not read, or the counters differ from our requests by over 1%;
- the calibration or a diagnostic is incomplete; or
- `answers.py`, `usage.py`, `client.py` or `front_end.py` gives one.
"""

from collections.abc import Iterator

import numpy as np

from treeplay.metrics.figures.stalls import Stalls
from treeplay.metrics.table import CANCELLED, FAILED, MEASURE, OK, Table
from treeplay.metrics.validity.answers import answer_problems, answer_warnings
from treeplay.metrics.validity.client import client_problems, client_warnings
from treeplay.metrics.validity.front_end import client_token_ms, front_end_warnings
from treeplay.metrics.validity.usage import usage_problems, usage_warnings
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.store.codes import KILLED, Code, Notice, join_notices
from treeplay.store.record import NS_PER_MS, NS_PER_S
from treeplay.store.result import Result
from treeplay.store.state import State
from treeplay.values import count_of
from treeplay.wire.http import CONNECTION_LOST
from treeplay.wire.reply import CANNOT_CONNECT, STREAM_BROKEN
from treeplay.wire.timing import MAX_TEXTLESS_TOKENS

_ACCEPT_LENGTH_TOLERANCE = 0.05
_MIN_CONCURRENCY_SHARE = 0.9
_STEADY_TOLERANCE = 0.25
_MIN_WINDOW_FOR_STEADINESS_S = 6
_COUNTER_TOLERANCE = 0.01
_LONG_SILENCE_S = 10
_MIN_REQUESTS = 20
_LATE_TEXT_MS = 5.0
_LATE_TEXT_SHARE = 0.05
_BROKEN_CONNECTION_CAUSES = {CANNOT_CONNECT, CONNECTION_LOST, STREAM_BROKEN}
_LEFT_OUT_PHRASES = {
    "too_long": "left out as longer than the context",
    "malformed": "skipped as malformed",
    "unsendable": "left out as unfit for the API",
    "unreadable": "not read",
}


def check_run(
    result: Result, table: Table, state: State, stalls: Stalls
) -> tuple[list[Notice], list[Notice]]:
    """Return the run's problems and its other warnings."""
    problems = [
        *_stored_problems(state),
        *_run_problems(result, table, state, stalls),
        *client_problems(result),
        *answer_problems(result),
    ]
    warnings = [
        *_failure_warnings(result),
        *front_end_warnings(result.server_metrics, result.server, client_token_ms(table)),
        *_load_warnings(result, table, state),
        *usage_warnings(result, table),
        *_stream_warnings(result, table),
        *_counter_warnings(result, table),
        *client_warnings(result),
        *_trace_warnings(state),
        *answer_warnings(result),
        *_diagnostic_warnings(result),
        *_stored_notes(result, state),
    ]
    return problems, warnings


def check_calibration(result: Result, state: State) -> tuple[list[Notice], list[Notice]]:
    """Return the problems and the other warnings of a folder that holds only a calibration."""
    problems = [*_stored_problems(state), *answer_problems(result)]
    if result.calibration and result.calibration.problem:
        problems.append(_calibration_failed(result.calibration.problem))
    elif not result.calibration and not problems:
        problems.append(Notice(Code.CALIBRATION_FAILED, "the calibration did not finish"))
    if result.server_metrics.restarted_at_ns is not None:
        problems.append(
            Notice(Code.SERVER_RESTARTED, "the server restarted during the calibration")
        )
    warnings = [*answer_warnings(result), *_diagnostic_warnings(result)]
    return problems, warnings + _stored_notes(result, state)


def _stored_problems(state: State) -> list[Notice]:
    killed = [KILLED] if state.status == "running" else []
    return killed + join_notices(state.problem_codes, state.problems)


def _stored_notes(result: Result, state: State) -> list[Notice]:
    run_notes = join_notices(state.note_codes, state.notes)
    return run_notes + join_notices(result.server.note_codes, result.server.notes)


def _calibration_failed(problem: str) -> Notice:
    return Notice(Code.CALIBRATION_FAILED, f"calibration failed: {problem}")


def _requests_failed(result: Result) -> Notice:
    requests = result.requests
    commonest = result.failures[0]
    return Notice(
        Code.REQUESTS_FAILED,
        f"{requests.failed:,} of {count_of(requests.failed + requests.ok, 'request')} failed "
        f"({result.failure_rate:.1%}), most often with {commonest.cause}: {commonest.message}",
    )


def _requests_stalled(result: Result) -> Notice:
    stalled = result.stalled
    assert stalled
    text = f"{count_of(stalled.count, 'request')} stalled"
    if stalled.from_warmup:
        text += f", {stalled.from_warmup} of them sent in warm-up"
    text += ": few or no tokens arrived until the run ended"
    if stalled.lane_share:
        text += f", which took up {stalled.lane_share:.0%} of the concurrent sessions' time"
    return Notice(Code.REQUESTS_STALLED, f"{text}; if the server was only slow, lengthen --grace")


def _run_problems(result: Result, table: Table, state: State, stalls: Stalls) -> Iterator[Notice]:
    settings = result.settings
    if (restarted_ns := result.server_metrics.restarted_at_ns) is not None:
        at_s = (restarted_ns - (state.window.start_ns or 0)) / NS_PER_S
        yield Notice(
            Code.SERVER_RESTARTED, f"the server restarted during the run (noticed at {at_s:.0f} s)"
        )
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
        yield _requests_failed(result)
    elif not result.output_tok_s:
        yield Notice(
            Code.NO_OUTPUT,
            "no output arrived in the window; check whether the server is hung, or lengthen "
            "--duration",
        )
    silent_s = state.last_silence_ns / NS_PER_S
    if state.status == "complete" and silent_s > max(_LONG_SILENCE_S, table.seconds / 4):
        yield Notice(
            Code.SERVER_STALLED,
            f"the server went silent: no token on any request for the last {silent_s:.0f} s",
        )
    yield from _in_flight_problems(result, table, stalls)
    yield from usage_problems(result, table)
    yield from _accept_length_problems(result)
    if settings.once and "unreadable" in state.left_out:
        yield Notice(
            Code.TRACES_UNPLAYED,
            f"not every trace was played: {state.left_out['unreadable'].examples[0]}",
        )


def _looks_restarted(result: Result) -> bool:
    """Detect the restart of a server that reports no start time and was back by the next scrape."""
    causes = {group.cause for group in result.failures}
    return bool(result.server_metrics.fell and causes & _BROKEN_CONNECTION_CAUSES)


def _in_flight_problems(result: Result, table: Table, stalls: Stalls) -> Iterator[Notice]:
    """Check what `failure_rate` misses: stalls, and warm-up requests that failed in the window."""
    max_failed = result.settings.max_failed
    ended = (table["ended_ns"] > table.start_ns) & (table["outcome"] != CANCELLED)
    failed = ended & (table["outcome"] == FAILED)
    if failed.sum() > max_failed * ended.sum() and (failed & ~table.measured).any():
        yield Notice(
            Code.REQUESTS_FAILED,
            f"{failed.sum()} of the {ended.sum()} requests that ran in the window failed, "
            "including requests sent in warm-up",
        )
    # A stalled lane sends nothing more, so the requests that it would have sent count as well.
    lost = (stalls.rows & ~failed).sum() + stalls.unsent_requests
    if lost and failed.sum() + lost > max_failed * (ended.sum() + lost):
        yield _requests_stalled(result)


def _accept_length_problems(result: Result) -> Iterator[Notice]:
    expected = result.settings.expect_accept_length
    measured = result.accept_length
    if not expected:
        return
    if measured.mean is None:
        yield Notice(
            Code.UNEXPECTED_ACCEPT_LENGTH,
            f"--expect-accept-length cannot be checked: {measured.reason}",
        )
    elif abs(measured.mean / expected - 1) > _ACCEPT_LENGTH_TOLERANCE:
        yield Notice(
            Code.UNEXPECTED_ACCEPT_LENGTH,
            f"the acceptance length is {measured.mean:.2f}, but {expected:g} was expected",
        )


def _failure_warnings(result: Result) -> Iterator[Notice]:
    if result.failures:
        yield _requests_failed(result)
    for group in result.warmup.failures:
        yield Notice(
            Code.WARMUP_FAILED,
            f"{group.count} warm-up requests failed with {group.cause} "
            f"({group.message}), so the prefix cache may have been colder than intended",
        )
    if result.stalled and result.stalled.count:
        yield _requests_stalled(result)


def _load_warnings(result: Result, table: Table, state: State) -> Iterator[Notice]:
    concurrency = result.concurrency
    if state.status == "interrupted":
        yield Notice(
            Code.INTERRUPTED, f"the run was interrupted; the figures cover {table.seconds:.1f} s"
        )
    if state.window.start_ns is None:
        return
    is_closed_loop = not SHAPES[result.settings.arrival].is_open
    min_trees = _MIN_CONCURRENCY_SHARE * (concurrency.target or 0)
    if is_closed_loop and concurrency.mean_trees < min_trees:
        yield Notice(
            Code.LOAD_NOT_HELD,
            f"the concurrency was below its target: {concurrency.mean_trees:.1f} of "
            f"{concurrency.target} sessions were running on average",
        )
    measured = result.requests.total
    if result.settings.duration and 0 < measured < _MIN_REQUESTS:
        yield Notice(
            Code.FEW_REQUESTS,
            f"the window has only {count_of(measured, 'request')}, so the percentiles are "
            "unreliable; lengthen --duration, or shorten pauses with --time-scale",
        )
    if concurrency.never_started:
        yield Notice(
            Code.LOAD_NOT_HELD,
            f"{count_of(concurrency.never_started, 'arrival')} never started, because all "
            "concurrent sessions were busy; the arrival rate is higher than the rate that was "
            "served",
        )
    silence_s = state.longest_silence_ns / NS_PER_S
    if silence_s > max(_LONG_SILENCE_S, table.seconds / 10):
        yield Notice(
            Code.SERVER_STALLED, f"the server sent no token on any request for {silence_s:.0f} s"
        )
    if result.settings.duration and table.seconds >= _MIN_WINDOW_FOR_STEADINESS_S:
        third_s = int(table.seconds) // 3
        tok_s = table.output.by_window_second[: int(table.seconds)]
        first_tok_s, last_tok_s = tok_s[:third_s].mean(), tok_s[-third_s:].mean()
        if abs(first_tok_s - last_tok_s) > _STEADY_TOLERANCE * max(first_tok_s, last_tok_s):
            yield Notice(
                Code.NOT_STEADY,
                f"throughput was not steady: {first_tok_s:,.0f} tok/s in the window's first third "
                f"and {last_tok_s:,.0f} in its last; lengthen --duration or add --warmup",
            )


def _stream_warnings(result: Result, table: Table) -> Iterator[Notice]:
    buffered = table.buffered
    if buffered.sum() > table.long_enough_to_show_buffering.sum() / 2:
        yield Notice(
            Code.STREAM_BUFFERED,
            f"{count_of(buffered.sum(), 'reply')} came all at once, so TTFT and TPOT do not "
            "measure the server; check whether a proxy is buffering the stream",
        )
    if untimed := (table.untimed & ~buffered).sum():
        yield Notice(
            Code.HIDDEN_TOKENS,
            f"{count_of(untimed, 'reply')} had no TPOT: some tokens may have had no text, and the "
            "server sends no per-chunk usage to show when those were generated",
        )
    if not table.has_token_times:
        return
    has_text = table.measured_ok & (table["chunks"] > 0)
    if textless := (
        table.measured_ok & ~has_text & (table["output_tokens"] > MAX_TEXTLESS_TOKENS)
    ).sum():
        yield Notice(
            Code.HIDDEN_TOKENS,
            f"{count_of(textless, 'reply')} had tokens but no text at all, and so no TTFT",
        )
    text_delay_ms = (table["first_token_ns"] - table["first_output_ns"])[has_text] / NS_PER_MS
    unknown = np.isnan(text_delay_ms).sum()
    max_total_delay_ms = max(
        _LATE_TEXT_MS * len(text_delay_ms), _LATE_TEXT_SHARE * table.ttft_ms()[has_text].sum()
    )
    if unknown > _LATE_TEXT_SHARE * len(text_delay_ms):
        yield Notice(
            Code.HIDDEN_TOKENS,
            f"in {count_of(unknown, 'reply')}, TTFT may include tokens that came "
            "before the first text",
        )
    elif np.nansum(text_delay_ms) > max_total_delay_ms:
        yield Notice(
            Code.HIDDEN_TOKENS,
            f"the first text came {np.nanmean(text_delay_ms):,.0f} ms after the first token, "
            "because the first tokens had no text; TTFT is measured to the first text, and "
            "first_output_ms to the first token",
        )


def _counter_warnings(result: Result, table: Table) -> Iterator[Notice]:
    metrics = result.server_metrics
    if fell := metrics.fell:
        yield Notice(
            Code.COUNTER_FELL,
            f"a server counter fell during the run, so it is not used: {', '.join(fell[:3])}",
        )
    if unread := metrics.unread_sources:
        yield Notice(
            Code.COUNTERS_UNREAD,
            f"no counters could be read from {', '.join(unread)}, so no server counters are used",
        )
    elif metrics.reason:
        yield Notice(Code.COUNTERS_PARTIAL, metrics.reason)
    if not metrics.exact:
        return
    counted = metrics.counters.requests
    served = table.measured_ok.sum()
    if counted and counted < served * (1 - _COUNTER_TOLERANCE) - 1:
        yield Notice(
            Code.COUNTERS_PARTIAL,
            f"the server's counters show only {counted:,} of our {served:,} requests, so the "
            "figures from them cover only part of the load; check that --metrics-url names every "
            "worker",
        )
    # Take the most that our requests can have added: the full limit for any without a final count.
    ours = (table["phase"] == MEASURE) | (table["ended_ns"] > table.start_ns - NS_PER_S / 10)
    has_count = (table["outcome"] == OK) & ~np.isnan(table["output_tokens"])
    tokens = np.where(has_count, table["output_tokens"], table["asked_output_tokens"])
    for name, counted, our_count in (
        ("requests", metrics.counters.requests, ours.sum()),
        ("output tokens", metrics.counters.output_tokens, tokens[ours].sum()),
    ):
        if counted and counted > our_count * (1 + _COUNTER_TOLERANCE) + 1:
            yield Notice(
                Code.OTHER_TRAFFIC,
                f"the server counted {counted:,} {name}, but this run accounts for at most "
                f"{our_count:,.0f}: there was other traffic, or a router retried requests",
            )
            return


def _trace_warnings(state: State) -> Iterator[Notice]:
    for reason, left_out in state.left_out.items():
        phrase = _LEFT_OUT_PHRASES.get(reason, f"changed or left out ({reason})")
        subject = count_of(left_out.count, "trace")
        if left_out.of_read and reason != "unreadable":
            subject += f" of the {left_out.of_read:,} read"
        yield Notice(Code.TRACES_LEFT_OUT, f"{subject} {phrase}: {left_out.examples[0]}")


def _diagnostic_warnings(result: Result) -> Iterator[Notice]:
    if calibration := result.calibration:
        if calibration.problem:
            yield _calibration_failed(calibration.problem)
        for code, text in join_notices(calibration.note_codes, calibration.notes):
            yield Notice(code, f"calibration: {text}")
        for step in calibration.all_steps:
            if step.limited_by:
                yield Notice(
                    Code.CELL_LIMITED,
                    f"calibration: at a batch of {step.batch}, the {step.limited_by} could not "
                    "keep up with the decode steps, so that microbenchmark does not measure the "
                    "step time",
                )
    if result.kernels and result.kernels.reason:
        yield Notice(Code.KERNELS_PARTIAL, f"--kernels: {result.kernels.reason}")
    elif result.settings.kernels and not result.kernels and result.status == "complete":
        text = "--kernels: the run or its sweep was stopped before the server was profiled"
        yield Notice(Code.KERNELS_PARTIAL, text)
    gpus = result.gpus
    if gpus and gpus.reason:
        yield Notice(Code.GPU_METRICS_PARTIAL, f"--gpu-metrics: {gpus.reason}")
    if gpus and result.per_gpu.gpus and gpus.count != result.per_gpu.gpus:
        yield Notice(
            Code.GPU_COUNT_DIFFERS,
            f"--gpu-metrics read {count_of(gpus.count, 'GPU')} but the server has "
            f"{result.per_gpu.gpus}, so power and energy are not the server's; select its GPUs "
            "with --gpu-ids, and give --gpu-metrics for every node",
        )
    if result.server_log and result.server_log.reason:
        yield Notice(Code.SERVER_LOG_PARTIAL, f"--server-log: {result.server_log.reason}")
