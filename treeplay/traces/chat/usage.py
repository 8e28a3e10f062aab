"""Token counts, under the names that each API gives them."""

from msgspec import Struct

from treeplay.traces.read.rows import Row

_WHOLE_PROMPT = ("prompt_tokens", "promptTokens", "promptTokenCount", "prompt_eval_count")
_INPUT = ("input_tokens", "inputTokens")
_OUTPUT = (
    *("completion_tokens", "output_tokens", "completionTokens", "outputTokens"),
    *("candidatesTokenCount", "eval_count"),
)
# Anthropic and Bedrock count these apart from the input.
_READ_APART = ("cache_read_input_tokens", "cacheReadInputTokens")
_WRITTEN_APART = ("cache_creation_input_tokens", "cacheWriteInputTokens")
_CACHED = (
    *("cached_tokens", "cached_input_tokens", "cache_read_tokens", "prompt_cache_hit_tokens"),
    *("cachedContentTokenCount", *_READ_APART),
)


class TokenCounts(Struct, frozen=True):
    """None is what was not logged."""

    prompt: int | None = None  # cached tokens included
    output: int | None = None  # reasoning included
    cached: int | None = None


def usage_of(row: Row) -> TokenCounts:
    """Of an object that has a `usage`, or that is one."""
    row = row.inner(("usage", "usageMetadata", "usage_metadata")) or row
    prompt = row.count(_WHOLE_PROMPT)
    if prompt is None and (prompt := row.count(_INPUT)) is not None:
        prompt += (row.count(_READ_APART) or 0) + (row.count(_WRITTEN_APART) or 0)
    details = row.inner(("prompt_tokens_details", "input_tokens_details"))
    cached = details.count("cached_tokens") if details else None
    if (output := row.count(_OUTPUT)) is not None:
        output += row.count("thoughtsTokenCount") or 0
    if prompt == 0 and not output:  # as a gateway writes when it was told nothing
        return TokenCounts()
    return TokenCounts(prompt or None, output, row.count(_CACHED) if cached is None else cached)
