"""Read token counts under the field names of any API.

The prompt count always includes the cached tokens. If the cache reads and writes exceed the logged
input, they are added to it. Of Anthropic's `iterations`, the model's last pass gives the prompt,
and its first pass gives the cache read.
"""

from msgspec import Struct
from msgspec.structs import astuple

from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

_PROMPT_FIELDS = ("prompt_tokens", "promptTokens", "promptTokenCount", "prompt_eval_count")
_INPUT_FIELDS = ("input_tokens", "inputTokens")
_OUTPUT_FIELDS = (
    *("completion_tokens", "output_tokens", "completionTokens", "outputTokens"),
    *("candidatesTokenCount", "eval_count"),
)
# Anthropic and Bedrock count these separately from the input.
_SEPARATE_CACHE_READ_FIELDS = ("cache_read_input_tokens", "cacheReadInputTokens")
_SEPARATE_CACHE_WRITE_FIELDS = ("cache_creation_input_tokens", "cacheWriteInputTokens")
_CACHE_READ_FIELDS = (
    *("cached_tokens", "cached_input_tokens", "cache_read_tokens", "prompt_cache_hit_tokens"),
    *("cachedContentTokenCount", *_SEPARATE_CACHE_READ_FIELDS),
)
_CACHE_WRITE_FIELDS = ("cache_creation_tokens", "cache_write_tokens")
_DETAIL_FIELDS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")
_PROMPT_PART_FIELDS = (*_INPUT_FIELDS, *_SEPARATE_CACHE_READ_FIELDS, *_SEPARATE_CACHE_WRITE_FIELDS)
# Passes of other types belong to an advisor or a compaction, which read a different context.
_MODEL_PASS_TYPES = ("message", "fallback_message")


class TokenCounts(Struct, frozen=True):
    """These are the logged token counts of one request. A count that is not logged is None."""

    prompt: int | None = None  # cached tokens included
    output: int | None = None  # reasoning included
    cached: int | None = None

    def or_else(self, other: "TokenCounts") -> "TokenCounts":
        """Return these counts, with each missing one taken from `other`."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return TokenCounts(*(fallback if count is None else count for count, fallback in pairs))


def usage_of(row: Row) -> TokenCounts:
    """Return the counts of an object that has a `usage`, or that is one."""
    inner = row.inner(("usage", "usageMetadata", "usage_metadata", "usageDetails", "tokens"))
    # Bare `input` and `output` are counts only inside a usage object. Elsewhere they are text.
    input_fields = (*_INPUT_FIELDS, "input") if inner else _INPUT_FIELDS
    output_fields = (*_OUTPUT_FIELDS, "output") if inner else _OUTPUT_FIELDS
    row = inner or row
    prompt = row.count(_PROMPT_FIELDS)
    if prompt is None:
        prompt = row.count(input_fields)
        if prompt is not None:
            prompt += row.count(_SEPARATE_CACHE_READ_FIELDS) or 0
            prompt += row.count(_SEPARATE_CACHE_WRITE_FIELDS) or 0
    details = row.inner(_DETAIL_FIELDS)
    cached = details.count(("cached_tokens", "cache_read")) if details else None
    if cached is None:
        cached = row.count(_CACHE_READ_FIELDS)
    if prompt is not None:
        prompt = total_prompt_tokens(prompt, cached, row.count(_CACHE_WRITE_FIELDS))
    output = row.count(output_fields)
    if output is not None:
        output += row.count("thoughtsTokenCount") or 0
    if prompt == 0:  # gateways write 0 when the provider gave no count
        return TokenCounts(output=output or None)
    if passes := _passes(row):
        prompt = passes[-1].prompt
        # A later pass also reads what this request cached, so only the smallest read is a hit.
        cached = min(
            (counts.cached for counts in passes if counts.cached is not None), default=None
        )
    return TokenCounts(prompt, output, cached)


def _passes(usage: Row) -> list[TokenCounts]:
    """Return the counts of the model's passes over one growing context.

    A reply takes several passes when the provider runs a tool itself. Anthropic's totals sum them.
    """
    iterations = usage.get("iterations")
    if not isinstance(iterations, list):
        return []
    passes = []
    for index, iteration in enumerate(iterations):
        if isinstance(iteration, dict) and iteration.get("type") in _MODEL_PASS_TYPES:
            counts = usage_of(Row(iteration, usage.origin, f"{usage.path}iterations[{index}]."))
            if counts.prompt:
                passes.append(counts)
    return passes


def updated_usage(earlier: JsonObject, later: JsonObject) -> JsonObject:
    """Return a stream's usage after one more event.

    Gateways write 0 for a count that they do not know. So an output count of 0 is ignored. Another
    0 replaces an earlier count only if the event changes how the prompt is split between input and
    cache.
    """
    counts = {name: count for name, count in later.items() if count}
    zeros = {name: 0 for name, count in later.items() if count == 0 and name not in _OUTPUT_FIELDS}
    if any(counts[name] != earlier.get(name) for name in _PROMPT_PART_FIELDS if name in counts):
        return earlier | zeros | counts
    return zeros | earlier | counts


def total_prompt_tokens(input_tokens: int, cache_read: int | None, cache_write: int | None) -> int:
    """Return the input tokens, plus the cache's counts if those are too large to be included.

    Some libraries rename Anthropic's fields, but still leave the cached tokens out of the input.
    """
    cache_tokens = (cache_read or 0) + (cache_write or 0)
    return input_tokens + cache_tokens if cache_tokens > input_tokens else input_tokens
