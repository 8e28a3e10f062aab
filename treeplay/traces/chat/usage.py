"""Token counts, under the names that each API gives them."""

from msgspec import Struct
from msgspec.structs import astuple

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
_WRITTEN = ("cache_creation_tokens", "cache_write_tokens")


class TokenCounts(Struct, frozen=True):
    """None is what was not logged."""

    prompt: int | None = None  # cached tokens included
    output: int | None = None  # reasoning included
    cached: int | None = None

    def or_else(self, other: "TokenCounts") -> "TokenCounts":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return TokenCounts(*(theirs if own is None else own for own, theirs in pairs))


def usage_of(row: Row) -> TokenCounts:
    """Of an object that has a `usage`, or that is one."""
    inner = row.inner(("usage", "usageMetadata", "usage_metadata", "usageDetails", "tokens"))
    row, is_usage = inner or row, inner is not None
    prompt = row.count(_WHOLE_PROMPT)
    if (
        prompt is None
        and (prompt := row.count((*_INPUT, "input") if is_usage else _INPUT)) is not None
    ):
        prompt += (row.count(_READ_APART) or 0) + (row.count(_WRITTEN_APART) or 0)
    details = row.inner(("prompt_tokens_details", "input_tokens_details"))
    if details is None or (cached := details.count("cached_tokens")) is None:
        cached = row.count(_CACHED)
    if prompt is not None:
        prompt = whole_prompt(prompt, cached, row.count(_WRITTEN))
    if (output := row.count((*_OUTPUT, "output") if is_usage else _OUTPUT)) is not None:
        output += row.count("thoughtsTokenCount") or 0
    if prompt == 0 and not output:  # as a gateway writes when it was told nothing
        return TokenCounts()
    return TokenCounts(prompt or None, output, cached)


def whole_prompt(counted: int, read: int | None, written: int | None) -> int:
    """Some libraries rename Anthropic's counts, and still leave the cache's out of the input."""
    apart = (read or 0) + (written or 0)
    return counted + apart if apart > counted else counted
