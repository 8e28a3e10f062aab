"""Whether a result may be used, and what its reader should know. docs/results.md has the rules."""

from collections.abc import Iterator

import numpy as np

from treeplay.metrics.client_limit import judge_client
from treeplay.metrics.table import CANCELLED, FAILED, MEASURE, OK, Table
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.servers.dialects import dialect_of
from treeplay.store.record import NS_PER_MS, NS_PER_S
from treeplay.store.result import Result, Tokens
from treeplay.store.state import State

_LEAST_OUTPUT_SHARE = 0.9
_ACCEPT_LENGTH_TOLERANCE = 0.05
_LEAST_HELD_SHARE = 0.9
_STEADY_TOLERANCE = 0.25
_SHORTEST_STEADY_S = 6
_PROMPT_TOLERANCE = 0.01
_TEMPLATE_TOKENS = 50
_WARM_CACHE_MARGIN = 0.03
_FOREIGN_SHARE = 0.01
_LONG_SILENCE_S = 10
_FEWEST_REQUESTS = 20
_BURST_TOKENS, _BURST_SHARE = 16, 0.01
_BROKEN_CONNECTION = {"cannot connect", "connection lost", "stream ended early"}
_LEFT_OUT = {
    "too_long": "left out as longer than the context",
    "malformed": "skipped as malformed",
    "unreadable": "not read",
}


def judge(result: Result, table: Table, state: State) -> tuple[list[str], list[str]]:
    """Reasons to call the run invalid, and other warnings."""
    client_problems, client_warnings = judge_client(result)
    problems = [*state.problems, *_problems(result, table, state), *client_problems]
    warnings = [
        *_about_failures(result),
        *_about_load(result, table, state),
        *_about_tokens(result),
        *_about_streams(result, table),
        *_about_counters(result, table),
        *client_warnings,
        *_about_traces(state),
        *state.notes,
        *result.server.notes,
    ]
    return problems, [warning for warning in warnings if warning not in problems]


def _failure_text(result: Result) -> str:
    requests, worst = result.requests, result.failures[0]
    return (
        f"{requests.failed} of {requests.failed + requests.ok} requests failed "
        f"({result.failure_rate:.1%}), most often with {worst.cause}: {worst.message}"
    )


def _shortfall_text(tokens: Tokens) -> str:
    return (
        f"{tokens.short_replies} replies fell short: {tokens.output_share:.1%} of the output "
        "asked for came; the server ignores ignore_eos, or clips what does not fit its cache"
    )


def _problems(result: Result, table: Table, state: State) -> Iterator[str]:
    settings, tokens = result.settings, result.tokens
    if (restarted_ns := result.server_metrics.restarted_at_ns) is not None:
        at_s = (restarted_ns - (state.window.start_ns or 0)) / NS_PER_S
        yield f"the server restarted during the run, by {at_s:.0f} s"
    elif _looks_restarted(result):
        yield "the server restarted during the run: its connections broke and its counters fell"
    if state.window.start_ns is None:
        yield "the run ended before its window began, so nothing was measured"
        return
    if (result.failure_rate or 0) > settings.max_failed:
        yield _failure_text(result)
    elif not result.requests.ok and not result.output_tok_s:
        yield "no output arrived in the window; is the server stalled, or --duration too short?"
    silent_s = state.last_silence_ns / NS_PER_S
    if state.status == "complete" and silent_s > max(_LONG_SILENCE_S, table.seconds / 4):
        yield f"the server stalled: no token on any request for the last {silent_s:.0f} s"
    yield from _problems_inside_window(result, table)
    if tokens.short_replies and (tokens.output_share or 0) < _LEAST_OUTPUT_SHARE:
        yield _shortfall_text(tokens)
    expected, accept = settings.expect_accept_length, result.accept_length
    if expected and accept.mean is None:
        yield f"--expect-accept-length cannot be checked: {accept.reason}"
    elif expected and abs((accept.mean or 0) / expected - 1) > _ACCEPT_LENGTH_TOLERANCE:
        yield f"the acceptance length is {accept.mean:.2f}, and {expected:g} was expected"
    if settings.once and "unreadable" in state.left_out:
        yield f"not every trace was played: {state.left_out['unreadable'].examples[0]}"


def _problems_inside_window(result: Result, table: Table) -> Iterator[str]:
    """What spoils the window's throughput without being a measured request's failure."""
    ended = (table["ended_ns"] > table.start_ns) & (table["outcome"] != CANCELLED)
    failed = ended & (table["outcome"] == FAILED)
    is_too_many = failed.sum() > result.settings.max_failed * ended.sum()
    if is_too_many and (failed & ~table.measured).any():
        yield (
            f"{failed.sum()} of the {ended.sum()} requests that ran in the window failed, "
            "those sent in warm-up included"
        )
    server, tokens = result.server, result.tokens
    tokens_a_chunk = server.flags.get(dialect_of(server.kind).tokens_a_chunk_flag)
    merges_tokens = server.speculative or tokens_a_chunk not in (None, 1)
    is_blind = not (table["output_tokens"] > 1).any()
    if merges_tokens and is_blind and tokens.output_estimated > tokens.output / 10:
        yield (
            "no reply ended with its usage, and this server sends several tokens a chunk, so the "
            "output tokens cannot be counted; lengthen --grace"
        )


def _looks_restarted(result: Result) -> bool:
    """For a server that does not say when it started, and was back between two scrapes."""
    causes = {group.cause for group in result.failures}
    return bool(result.server_metrics.fell and causes & _BROKEN_CONNECTION)


def _about_failures(result: Result) -> Iterator[str]:
    if result.failures:
        yield _failure_text(result)
    for group in result.warmup.failures:
        yield (
            f"{group.count} warm-up requests failed with {group.cause} "
            f"({group.message}), so the cache may have been colder than meant"
        )


def _about_load(result: Result, table: Table, state: State) -> Iterator[str]:
    load = result.concurrency
    if state.status == "running":
        yield "the run was killed, or is still going; this is rebuilt from what it had saved"
    elif state.status == "interrupted":
        yield f"the run was interrupted; the figures cover {table.seconds:.1f} s"
    if state.window.start_ns is None:
        return
    is_closed_loop = not SHAPES[result.settings.arrival].is_open
    if is_closed_loop and load.mean_trees < _LEAST_HELD_SHARE * (load.target or 0):
        yield (
            f"the concurrency was not held: {load.mean_trees:.1f} of {load.target} trees "
            "were live on average"
        )
    measured = result.requests.total
    if result.settings.duration and 0 < measured < _FEWEST_REQUESTS:
        yield (
            f"only {measured} requests were sent in the window, so percentiles mean little; "
            "lengthen --duration, or shorten pauses with --time-scale"
        )
    if load.never_started:
        yield f"{load.never_started} arrivals never got a lane; the rate is more than was served"
    silence_s = state.longest_silence_ns / NS_PER_S
    if silence_s > max(_LONG_SILENCE_S, table.seconds / 10):
        yield f"the server sent no token on any request for {silence_s:.0f} s"
    if result.settings.duration and table.seconds >= _SHORTEST_STEADY_S:
        third = int(table.seconds) // 3
        rates = table.tokens_by_second[-table.first_second :][: int(table.seconds)]
        first, last = rates[:third].mean(), rates[-third:].mean()
        if abs(first - last) > _STEADY_TOLERANCE * max(first, last):
            yield (
                f"the window was not steady: {first:,.0f} tok/s in its first third and "
                f"{last:,.0f} in its last; lengthen --duration or add --warmup"
            )


def _about_tokens(result: Result) -> Iterator[str]:
    tokens, hit = result.tokens, result.prefix_hit
    if tokens.short_replies:
        yield _shortfall_text(tokens)
    if tokens.replies_without_usage:
        yield f"{tokens.replies_without_usage} replies had no usage; their tokens are estimated"
    elif tokens.output_estimated > tokens.output / 100:
        yield (
            f"{tokens.output_estimated / tokens.output:.0%} of the output tokens are "
            "estimated, as requests were cancelled before their usage came; lengthen --grace"
        )
    if result.prompts.sized_by == "estimate":
        yield f"prompt lengths are only estimated: {result.prompts.why}"
    asked, counted = tokens.prompt_asked, tokens.prompt_counted
    template = _TEMPLATE_TOKENS * result.requests.ok
    if asked and counted and result.prompts.sized_by != "real text":
        margin = asked * _PROMPT_TOLERANCE
        if not asked - margin <= counted <= asked + margin + template:
            yield (
                f"the server counted {counted / asked - 1:+.1%} prompt tokens against those asked; "
                "it may truncate prompts, use another tokenizer, or have a long chat template"
            )
    if tokens.truncated_prompts:
        yield f"the server counted under 90% of {tokens.truncated_prompts} prompts; truncated?"
    if hit.rate is not None and hit.ideal is not None and counted:
        template_share = template / counted
        if hit.rate > hit.ideal + _WARM_CACHE_MARGIN + template_share:
            yield (
                f"the prefix hit ({hit.rate:.1%}) is above the ideal ({hit.ideal:.1%}), so "
                "the cache was warm, or its counts include other traffic; try --flush-cache"
            )


def _about_streams(result: Result, table: Table) -> Iterator[str]:
    if too_long := (table.ok & (table["output_tokens"] > table["asked_output_tokens"] + 1)).sum():
        yield f"{too_long} replies were longer than asked; the server ignores max_tokens"
    rows = table.ok & (table["output_tokens"] >= _BURST_TOKENS)
    waited_ns = (table["first_token_ns"] - table["sent_ns"])[rows]
    flowed_ns = (table["last_token_ns"] - table["first_token_ns"])[rows]
    is_burst = flowed_ns < np.minimum(_BURST_SHARE * waited_ns, 5 * NS_PER_MS)
    at_once = is_burst & (waited_ns > NS_PER_S / 10)
    if at_once.sum() > rows.sum() / 2:
        yield (
            f"{at_once.sum()} replies came all at once, so TTFT and TPOT are not the server's; "
            "is a proxy buffering the stream?"
        )


def _about_counters(result: Result, table: Table) -> Iterator[str]:
    metrics = result.server_metrics
    if fell := metrics.fell:
        yield f"a server counter fell during the run, so it is not used: {', '.join(fell[:3])}"
    if unread := metrics.unread_sources:
        yield f"no counters could be read from {', '.join(unread)}, so none are added up"
    if not metrics.exact:
        return
    counted, served = metrics.counters.requests, table.ok.sum()
    if counted and counted < served * (1 - _FOREIGN_SHARE) - 1:
        yield (
            f"the server's counters show {counted:,} of our {served:,} requests, so figures from "
            "them describe only a part; is a worker missing from --metrics-url?"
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
                f"the server counted {counted:,} {name} and ours were at most "
                f"{our_count:,.0f}: there was other traffic, or a router retried"
            )
            return


def _about_traces(state: State) -> Iterator[str]:
    for reason, left in state.left_out.items():
        what = _LEFT_OUT.get(reason, f"changed or left out ({reason})")
        yield f"{left.count} {'trace' if left.count == 1 else 'traces'} {what}: {left.examples[0]}"
