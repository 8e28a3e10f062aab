"""This module checks that the server's token counts can be true, and match the requested load.

A run is invalid if:

- under 90% of the output that `ignore_eos` asked for arrived. On Messages and Responses, where a
  server may have no way to force the length, replies that the model ended itself are left out;
- over 10% of the counted output cannot be true, because it includes the prompt, exceeds the limit,
  or has neither text nor a silence to account for it;
- most replies have far more text than their counts allow;
- over 10% of the output came in replies with no usage;
- the server sends several tokens per chunk, no reply had usage, and over 10% of the tokens are
  estimated; or
- the server counted under 90% of the prompt tokens. The bound is 50% if the prompt lengths are
  estimates, or if all prompts are short by the same factor, as when `--tokenizer` is not the
  server's.

A run gets a warning for any reply of the wrong length or without usage, for prompt counts that are
off by over 1% plus a chat template, and for a hit rate above the ideal. It also gets one if its
server is known to have no way to force the output's length on the chosen API.
"""

from collections.abc import Iterator

import numpy as np

from treeplay.metrics.table import Floats, Table
from treeplay.servers.dialects import dialect_of
from treeplay.store.codes import Code, Notice
from treeplay.store.result import Result
from treeplay.values import count_of
from treeplay.wire.apis import APIS

_MAX_WRONG_SHARE = 0.1
# With less of the requested output than this, the load is not the one that was recorded.
MIN_OUTPUT_SHARE = 1 - _MAX_WRONG_SHARE
_MAX_CHARS_PER_TOKEN = 30
_NEGLIGIBLE_TOKENS = 4
_PROMPT_TOLERANCE = 0.01
_TEMPLATE_TOKENS = 50  # the allowance for the chat template, per request
_MIN_SHARE_OF_ESTIMATE = 0.5
_TOKENIZER_RATIO_TOLERANCE = 0.05
_WARM_CACHE_MARGIN = 0.03
_COUNTER_TOLERANCE = 0.02


def usage_problems(result: Result, table: Table) -> Iterator[Notice]:
    api, tokens = APIS[result.settings.api], result.tokens
    is_short = tokens.short_replies and (tokens.output_share or 0) < MIN_OUTPUT_SHARE
    if api.is_translated:
        if _cut_share(table) > _MAX_WRONG_SHARE:
            yield _cut_replies(result, table)
    elif is_short and _was_sent(api.forcing_key, result):
        yield _short_replies(result)
    if problem := _impossible_output_count(result, table) or _uncountable_output(result, table):
        yield problem
    if problem := _truncated_prompts(result, table):
        yield problem


def usage_warnings(result: Result, table: Table) -> Iterator[Notice]:
    tokens = result.tokens
    if APIS[result.settings.api].is_translated:
        yield from _length_not_forced(result)
        if tokens.cut_replies:
            yield _cut_replies(result, table)
    elif tokens.short_replies:
        yield _short_replies(result)
    if long_replies := int((_tokens_over_limit(table) > 1).sum()):
        yield Notice(
            Code.LONG_REPLIES,
            f"{count_of(long_replies, 'reply')} ran longer than requested; the server "
            "ignores max_tokens",
        )
    if surplus := int(table["surplus_tokens"][table.measured_ok].sum()):
        yield Notice(
            Code.HIDDEN_TOKENS,
            f"total_tokens includes {count_of(surplus, 'token')} beyond prompt and output; such "
            "tokens are not counted, so output tok/s is too low if they are hidden reasoning",
        )
    if tokens.replies_without_usage:
        yield Notice(
            Code.OUTPUT_ESTIMATED,
            f"{count_of(tokens.replies_without_usage, 'reply')} had no usage, so the tokens "
            "are estimated",
        )
    elif tokens.output_estimated > tokens.output / 100:
        yield Notice(
            Code.OUTPUT_ESTIMATED,
            f"{tokens.output_estimated / tokens.output:.0%} of the output tokens are estimated, "
            "because requests were cancelled before their usage arrived; lengthen --grace",
        )
    yield from _prompt_warnings(result, table)


def _was_sent(field: str, result: Result) -> bool:
    """Return whether the requests had this field. --extra-body or a rejection can remove one."""
    is_removed = field in result.settings.extra_body and not result.settings.extra_body[field]
    return not is_removed and field not in result.server.left_out_fields


def _short_replies(result: Result) -> Notice:
    tokens = result.tokens
    field = APIS[result.settings.api].forcing_key
    if _was_sent(field, result):
        cause = f"the server ignores {field}, or cuts replies that do not fit its KV cache"
    else:
        cause = f"{field} was not sent, so the load was lighter than recorded"
    return Notice(
        Code.SHORT_REPLIES,
        f"{count_of(tokens.short_replies, 'reply')} fell short: {tokens.output_share:.1%} of "
        f"the requested output arrived; {cause}",
    )


def _length_not_forced(result: Result) -> Iterator[Notice]:
    """Warn if replies stopped early, or if nothing would have kept them from it."""
    api, tokens = APIS[result.settings.api], result.tokens
    why_unforced = dialect_of(result.server.kind).why_length_is_unforced
    cause = None
    if why_unforced and not result.simulated:  # The simulator passes for SGLang, but never stops.
        cause = why_unforced(result.settings.api, result.server)
    if tokens.stopped_early:
        effect = (
            f"{count_of(tokens.stopped_early, 'reply')} stopped early and {tokens.output_share:.1%}"
            " of the requested output arrived, so the load was lighter than recorded"
        )
        if not _was_sent(api.forcing_key, result):
            cause = cause or f"{api.forcing_key} was not sent"
        cause = cause or f"{api.forcing_key} did not hold them on {api.route}; try --api chat"
    elif cause and tokens.output_share:
        effect = "no reply stopped early in this run, but one may in another"
    else:
        return
    yield Notice(Code.LENGTH_NOT_FORCED, f"the output's length was not forced: {effect}; {cause}")


def _cut_share(table: Table) -> float:
    """Return the share of the requested output that is missing from replies that were cut off."""
    rows = table.measured_ok & table["output_forced"] & ~np.isnan(table["output_tokens"])
    missing = np.maximum(table["asked_output_tokens"] - table["output_tokens"], 0)
    asked = table["asked_output_tokens"][rows].sum()
    return float(missing[rows & ~table["ended_itself"]].sum() / max(asked, 1))


def _cut_replies(result: Result, table: Table) -> Notice:
    count = result.tokens.cut_replies
    return Notice(
        Code.SHORT_REPLIES,
        f"the server cut {count_of(count, 'reply')} short, by {_cut_share(table):.1%} of the "
        "requested output; it lowers the limit, or cuts replies that do not fit its KV cache",
    )


def _tokens_over_limit(table: Table) -> Floats:
    excess = table["output_tokens"] - table["tokens_apart"] - table["asked_output_tokens"]
    return np.where(table.measured_ok & (excess > 0), excess, 0)


def _impossible_output_count(result: Result, table: Table) -> Notice | None:
    rows = table.measured_ok & (table["output_tokens"] > 0)
    counts = table["output_tokens"][rows]
    chunks = table["chunks"][rows]
    chars = table["text_chars"][rows]
    prompts = table["prompt_tokens"][rows]
    limits = table["asked_output_tokens"][rows]
    max_wrong_tokens = max(_MAX_WRONG_SHARE * counts.sum(), _NEGLIGIBLE_TOKENS)

    includes_prompt = (chunks > 1) & ((counts - prompts == chunks) | (counts - prompts == limits))
    if prompts[includes_prompt].sum() > max_wrong_tokens and includes_prompt.mean() > 0.5:
        return Notice(
            Code.WRONG_OUTPUT_COUNT,
            "the server's count of output tokens includes the prompt tokens, so it cannot be used",
        )
    has_limit = any(_was_sent(key, result) for key in APIS[result.settings.api].limit_keys)
    excess = _tokens_over_limit(table)
    if has_limit and excess[excess > 1].sum() > max_wrong_tokens:
        return Notice(
            Code.LONG_REPLIES,
            f"the server counted {excess.sum():,.0f} output tokens beyond the limits that were "
            "sent; it ignores the limits, or its count is wrong",
        )
    unexplained = table["unexplained_tokens"][rows].sum()
    if unexplained > max_wrong_tokens and not _is_count_corroborated(result):
        return Notice(
            Code.WRONG_OUTPUT_COUNT,
            f"the server counted {counts.sum():,.0f} output tokens for {chars.sum():,} characters, "
            "and its streams had no pause long enough to generate tokens without text; its count "
            "is wrong",
        )
    is_undercounted = (chars > _MAX_CHARS_PER_TOKEN * counts) & (chunks > counts + 1)
    if is_undercounted.sum() > rows.sum() / 2:
        return Notice(
            Code.WRONG_OUTPUT_COUNT,
            f"the server counted only {counts.sum():,.0f} output tokens for {chunks.sum():,} "
            f"chunks with {chars.sum():,} characters in all; its count is wrong",
        )
    return None


def _is_count_corroborated(result: Result) -> bool:
    """Return whether the server's counters confirm the count, or bundling can explain it.

    A server that bundles tokens into chunks hides their rate, so its stream proves nothing.
    """
    counted = result.server_metrics.counters.output_tokens
    min_counted = (result.tokens.output_counted or 0) * (1 - _COUNTER_TOLERANCE)
    return (counted is not None and counted >= min_counted) or _bundles_tokens(result)


def _bundles_tokens(result: Result) -> bool:
    server = result.server
    tokens_per_chunk = server.flags.get(dialect_of(server.kind).stream_interval_flag)
    return bool(server.speculative) or tokens_per_chunk not in (None, 1)


def _uncountable_output(result: Result, table: Table) -> Notice | None:
    tokens = result.tokens
    # If usage was not requested, a reply that ends at its limit is known to have that many tokens.
    if not _was_sent("stream_options", result) and table.output.all_estimated_reach_limit:
        return None
    max_estimated = _MAX_WRONG_SHARE * tokens.output
    if table.output.estimated_in_successes > max_estimated:
        return Notice(
            Code.OUTPUT_ESTIMATED,
            f"{table.output.estimated_in_successes / tokens.output:.0%} of the output came in "
            "replies with no usage, so its tokens cannot be counted",
        )
    has_any_count = (table["output_tokens"] > 1).any()
    if _bundles_tokens(result) and not has_any_count and tokens.output_estimated > max_estimated:
        return Notice(
            Code.OUTPUT_ESTIMATED,
            "no reply ended with its usage, and this server sends several tokens per chunk, so the "
            "output tokens cannot be counted; lengthen --grace",
        )
    return None


def _truncated_prompts(result: Result, table: Table) -> Notice | None:
    asked, counted = result.tokens.prompt_asked, result.tokens.prompt_counted
    if not asked or not counted:
        return None
    is_estimate = (
        result.prompts.sized_by == "estimate"
        or table["real_text"].any()
        or _is_another_tokenizer(result, table)
    )
    min_share = _MIN_SHARE_OF_ESTIMATE if is_estimate else 1 - _MAX_WRONG_SHARE
    if counted + result.requests.ok * _TEMPLATE_TOKENS >= min_share * asked:
        return None
    flag = dialect_of(result.server.kind).truncation_flag
    flag_hint = f" ({flag})" if flag else ""
    return Notice(
        Code.PROMPTS_TRUNCATED,
        f"the server counted only {counted / asked:.0%} of the prompt tokens sent; it truncates "
        f"long prompts{flag_hint}, or leaves cached tokens out of its count",
    )


def _is_another_tokenizer(result: Result, table: Table) -> bool:
    """Return whether the server's prompt counts suggest a different tokenizer.

    Another tokenizer scales all prompts alike, whereas truncation cuts the long ones to one length.
    """
    rows = table.measured_ok & (table["prompt_tokens"] > 0)
    if result.prompts.sized_by != "tokenizer" or not rows.any():
        return False
    asked, counted = table["asked_prompt_tokens"][rows], table["prompt_tokens"][rows]
    scale = max(counted.sum() / asked.sum(), _MIN_SHARE_OF_ESTIMATE)
    tolerance = _TOKENIZER_RATIO_TOLERANCE * asked + _TEMPLATE_TOKENS
    is_scaled = np.abs(counted - scale * asked) <= tolerance
    at_longest = (counted == counted.max()).sum()
    return bool(is_scaled.mean() > 1 - _MAX_WRONG_SHARE and at_longest <= max(rows.sum() / 2, 1))


def _prompt_warnings(result: Result, table: Table) -> Iterator[Notice]:
    tokens = result.tokens
    if result.prompts.sized_by == "estimate":
        yield Notice(
            Code.PROMPTS_ESTIMATED, f"prompt lengths are only estimated: {result.prompts.why}"
        )
    asked, counted = tokens.prompt_asked, tokens.prompt_counted
    template_tokens = _TEMPLATE_TOKENS * result.requests.ok
    if asked and counted and not table["real_text"].any():
        margin = asked * _PROMPT_TOLERANCE
        if not asked - margin <= counted <= asked + margin + template_tokens:
            yield Notice(
                Code.PROMPT_COUNT_DIFFERS,
                f"the server's count of prompt tokens differs by {counted / asked - 1:+.1%} from "
                "the intended count; it may truncate prompts, use another tokenizer, or have a "
                "long chat template",
            )
    if tokens.truncated_prompts and not _is_another_tokenizer(result, table):
        yield Notice(
            Code.PROMPTS_TRUNCATED,
            f"the server counted under 90% of the tokens in "
            f"{count_of(tokens.truncated_prompts, 'prompt')}; it may have truncated the text",
        )
    hit = result.prefix_hit
    if hit.rate is None or hit.ideal is None or not counted:
        return
    if hit.rate > hit.ideal + _WARM_CACHE_MARGIN + template_tokens / counted:
        yield Notice(
            Code.CACHE_WAS_WARM,
            f"the prefix hit rate ({hit.rate:.1%}) is above the ideal ({hit.ideal:.1%}), so the "
            "cache was warm, or the server's counts include other traffic; try --flush-cache",
        )
