"""Whether the server's counts of tokens can be true, and are those of the load that was asked."""

from collections.abc import Iterator

import numpy as np

from treeplay.metrics.table import Table
from treeplay.servers.dialects import dialect_of
from treeplay.store.codes import Code, Notice
from treeplay.store.result import Result
from treeplay.wire.apis import APIS
from treeplay.wire.openai import FORCING_FIELD

_MOST_WRONG_SHARE = 0.1
_MOST_CHARS_A_TOKEN = 30
_FEWEST_JUDGED_TOKENS = 4
_PROMPT_TOLERANCE = 0.01
_TEMPLATE_TOKENS = 50
_LEAST_SHARE_OF_ESTIMATE = 0.5
_TOKENIZERS_SPREAD = 0.05
_WARM_CACHE_MARGIN = 0.03
_COUNTERS_TOLERANCE = 0.02


def usage_problems(result: Result, table: Table) -> Iterator[Notice]:
    tokens = result.tokens
    is_short = tokens.short_replies and (tokens.output_share or 0) < 1 - _MOST_WRONG_SHARE
    if is_short and _is_sent(FORCING_FIELD, result):
        yield _shortfall(result)
    if problem := _impossible_counts(result, table) or _uncounted(result, table):
        yield problem
    asked, counted = tokens.prompt_asked, tokens.prompt_counted
    is_estimate = result.prompts.sized_by == "estimate" or bool(table["real_text"].any())
    is_estimate = is_estimate or _is_another_tokenizer(result, table)
    least_share = _LEAST_SHARE_OF_ESTIMATE if is_estimate else 1 - _MOST_WRONG_SHARE
    if asked and counted and counted + result.requests.ok * _TEMPLATE_TOKENS < least_share * asked:
        flag = dialect_of(result.server.kind).truncation_flag
        yield (
            Notice(
                Code.PROMPTS_TRUNCATED,
                f"the server counted only {counted / asked:.0%} of the prompt tokens sent; it cuts "
                f"long prompts{f' ({flag})' if flag else ''}, or leaves cached tokens out of its "
                "count",
            )
        )


def usage_warnings(result: Result, table: Table) -> Iterator[Notice]:
    tokens = result.tokens
    if tokens.short_replies:
        yield _shortfall(result)
    if too_long := int((_beyond_limit(table) > 1).sum()):
        yield Notice(
            Code.LONG_REPLIES,
            f"{too_long} replies were longer than asked; the server ignores max_tokens",
        )
    if surplus := int(table["surplus_tokens"][table.ok].sum()):
        yield (
            Notice(
                Code.HIDDEN_TOKENS,
                f"total_tokens holds {surplus:,} tokens beyond the prompts and the output; they "
                "are not counted, so output tok/s is too low if they are hidden reasoning",
            )
        )
    if tokens.replies_without_usage:
        yield Notice(
            Code.OUTPUT_ESTIMATED,
            f"{tokens.replies_without_usage} replies had no usage; their tokens are estimated",
        )
    elif tokens.output_estimated > tokens.output / 100:
        yield (
            Notice(
                Code.OUTPUT_ESTIMATED,
                f"{tokens.output_estimated / tokens.output:.0%} of the output tokens are "
                "estimated, as requests were cancelled before their usage came; lengthen --grace",
            )
        )
    yield from _about_prompts(result, table)


def _is_sent(field: str, result: Result) -> bool:
    is_removed = field in result.settings.extra_body and not result.settings.extra_body[field]
    return not is_removed and field not in result.server.left_out_fields


def _shortfall(result: Result) -> Notice:
    tokens = result.tokens
    why = f"the server ignores {FORCING_FIELD}, or clips what does not fit its cache"
    if not _is_sent(FORCING_FIELD, result):
        why = f"{FORCING_FIELD} was not sent, so the load was lighter than recorded"
    return Notice(
        Code.SHORT_REPLIES,
        f"{tokens.short_replies} replies fell short: {tokens.output_share:.1%} of the output "
        f"asked for came; {why}",
    )


def _beyond_limit(table: Table) -> np.ndarray:
    beyond = table["output_tokens"] - table["tokens_apart"] - table["asked_output_tokens"]
    return np.where(table.ok & (beyond > 0), beyond, 0)


def _impossible_counts(result: Result, table: Table) -> Notice | None:
    rows = table.ok & (table["output_tokens"] > 0)
    counts, chunks, chars = (table[n][rows] for n in ("output_tokens", "chunks", "text_chars"))
    most = max(_MOST_WRONG_SHARE * counts.sum(), _FEWEST_JUDGED_TOKENS)
    prompts, asked = table["prompt_tokens"][rows], table["asked_output_tokens"][rows]
    has_prompt = (chunks > 1) & ((counts - prompts == chunks) | (counts - prompts == asked))
    if prompts[has_prompt].sum() > most and has_prompt.mean() > 0.5:
        return Notice(
            Code.WRONG_OUTPUT_COUNT,
            "the server's count of output tokens includes the prompt's, so it cannot be used",
        )
    has_limit = any(_is_sent(key, result) for key in APIS[result.settings.api].limit_keys)
    beyond = _beyond_limit(table)
    if has_limit and beyond[beyond > 1].sum() > most:
        return Notice(
            Code.LONG_REPLIES,
            f"the server counted {beyond.sum():,.0f} output tokens beyond the limits that were "
            "sent; it ignores them, or its count is wrong",
        )
    unexplained = table["unexplained_tokens"][rows].sum()
    if unexplained > most and not _is_borne_out(result):
        return Notice(
            Code.WRONG_OUTPUT_COUNT,
            f"the server counted {counts.sum():,.0f} output tokens for {chars.sum():,} characters, "
            "and its streams had no pause in which the others could be made; its count is wrong",
        )
    if (chars > _MOST_CHARS_A_TOKEN * counts)[chunks > counts + 1].sum() > rows.sum() / 2:
        return Notice(
            Code.WRONG_OUTPUT_COUNT,
            f"the server counted only {counts.sum():,.0f} output tokens for {chunks.sum():,} "
            f"chunks of {chars.sum():,} characters; its count is wrong",
        )
    return None


def _is_borne_out(result: Result) -> bool:
    """By the server's own counters, or by its setting to bundle tokens, which hides their pace."""
    counted, ours = result.server_metrics.counters.output_tokens, result.tokens.output_counted
    is_confirmed = counted is not None and counted >= (ours or 0) * (1 - _COUNTERS_TOLERANCE)
    return is_confirmed or _merges_tokens(result)


def _merges_tokens(result: Result) -> bool:
    server = result.server
    tokens_a_chunk = server.flags.get(dialect_of(server.kind).tokens_a_chunk_flag)
    return bool(server.speculative) or tokens_a_chunk not in (None, 1)


def _uncounted(result: Result, table: Table) -> Notice | None:
    tokens = result.tokens
    most = _MOST_WRONG_SHARE * tokens.output
    # Where usage is not asked for, a reply that ends at its limit is known to have that many.
    is_unasked = not _is_sent("stream_options", result) and table.output.all_estimated_reach_limit
    if table.output.estimated_of_ended > most and not is_unasked:
        return Notice(
            Code.OUTPUT_ESTIMATED,
            f"{table.output.estimated_of_ended / tokens.output:.0%} of the output came in replies "
            "with no usage, so its tokens cannot be counted",
        )
    is_blind = not (table["output_tokens"] > 1).any()
    if _merges_tokens(result) and is_blind and tokens.output_estimated > most and not is_unasked:
        return Notice(
            Code.OUTPUT_ESTIMATED,
            "no reply ended with its usage, and this server sends several tokens a chunk, so the "
            "output tokens cannot be counted; lengthen --grace",
        )
    return None


def _is_another_tokenizer(result: Result, table: Table) -> bool:
    """That scales all prompts alike, whereas a limit cuts the long ones to one length."""
    rows = table.ok & (table["prompt_tokens"] > 0)
    if result.prompts.sized_by != "tokenizer" or not rows.any():
        return False
    asked, counted = table["asked_prompt_tokens"][rows], table["prompt_tokens"][rows]
    scale = max(counted.sum() / asked.sum(), _LEAST_SHARE_OF_ESTIMATE)
    is_scaled = np.abs(counted - scale * asked) <= _TOKENIZERS_SPREAD * asked + _TEMPLATE_TOKENS
    at_limit = (counted == counted.max()).sum()
    return bool(is_scaled.mean() > 1 - _MOST_WRONG_SHARE and at_limit <= max(rows.sum() / 2, 1))


def _about_prompts(result: Result, table: Table) -> Iterator[Notice]:
    tokens, hit = result.tokens, result.prefix_hit
    if result.prompts.sized_by == "estimate":
        yield Notice(
            Code.PROMPTS_ESTIMATED, f"prompt lengths are only estimated: {result.prompts.why}"
        )
    asked, counted = tokens.prompt_asked, tokens.prompt_counted
    template = _TEMPLATE_TOKENS * result.requests.ok
    if asked and counted and not table["real_text"].any():
        margin = asked * _PROMPT_TOLERANCE
        if not asked - margin <= counted <= asked + margin + template:
            yield (
                Notice(
                    Code.PROMPT_COUNT_DIFFERS,
                    f"the server counted {counted / asked - 1:+.1%} prompt tokens against those "
                    "asked; it may truncate prompts, use another tokenizer, or have a long chat "
                    "template",
                )
            )
    if tokens.truncated_prompts and not _is_another_tokenizer(result, table):
        yield Notice(
            Code.PROMPTS_TRUNCATED,
            f"the server counted under 90% of {tokens.truncated_prompts} prompts; truncated?",
        )
    if hit.rate is not None and hit.ideal is not None and counted:
        template_share = template / counted
        if hit.rate > hit.ideal + _WARM_CACHE_MARGIN + template_share:
            yield (
                Notice(
                    Code.CACHE_WAS_WARM,
                    f"the prefix hit ({hit.rate:.1%}) is above the ideal ({hit.ideal:.1%}), so "
                    "the cache was warm, or its counts include other traffic; try --flush-cache",
                )
            )
