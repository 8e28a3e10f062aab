"""This module chooses the batch sizes and prompt lengths of the microbenchmarks.

Two calibrations are compared on the microbenchmarks that they have in common. So sizes are rounded
coarsely, mostly to powers of two, and a slower server still gets most of the same ones. All sizes
shrink to fit the context length, half the KV cache and the time allowed.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treeplay.replay.calibration.client import TracePrompt
from treeplay.settings import DEFAULT_CALIBRATION_CONC
from treeplay.store.manifest import ServerFacts
from treeplay.traces.model import Tree

SIZE_RATIO = 4  # the ratio between one prefill length and the next

_PREFILL_TOKENS = (64, 256, 1024, 4096, 16_384)
_SHORT_CONTEXT_TOKENS = 512
_MIN_PROMPT_TOKENS = 32
_DEFAULT_CONTEXT_TOKENS = 8192  # for a server that does not state its context length
_DEFAULT_PROMPT_TOKENS = 16_384  # for a calibration with no trace
_OUTPUT_RESERVE_TOKENS = 256
_MAX_BATCH = 1024
_LONG_BATCH_PER_RANK = 4
_TRACE_BATCH_PER_RANK = 16
_MAX_KV_SHARE = 0.5
_MAX_ROUND_TOKENS = 1 << 19  # SGLang takes 2 s to tokenize this many, cached or not.


@dataclass(frozen=True)
class SizeLimits:
    """These facts about the server and the workload limit the size of every microbenchmark."""

    conc: int
    ranks: int  # the DP ranks that decode
    context_tokens: int
    kv_tokens: float  # the KV cache capacity of those ranks together
    median_prompt_tokens: int
    trace_prompts: Sequence[TracePrompt] = ()  # shortest first

    @classmethod
    def of(cls, facts: ServerFacts, conc: int | None, trees: Iterable[Tree]) -> "SizeLimits":
        ranks = max((facts.ranks or 1) - (facts.prefill_ranks or 0), 1)
        prompts: list[TracePrompt] = []
        for tree in trees:
            prompts += [TracePrompt(tree, index) for index in range(len(tree.requests))]
        prompts.sort(key=lambda prompt: prompt.tokens)
        prompt_tokens = [prompt.tokens for prompt in prompts] or [_DEFAULT_PROMPT_TOKENS]
        kv_tokens = (facts.kv_pool_tokens or math.inf) * ranks / (facts.ranks or 1)
        return cls(
            conc=min(conc or DEFAULT_CALIBRATION_CONC, _MAX_BATCH),
            ranks=ranks,
            context_tokens=facts.context_tokens or _DEFAULT_CONTEXT_TOKENS,
            kv_tokens=facts.decode_pool_tokens or kv_tokens,
            median_prompt_tokens=statistics.median_low(prompt_tokens),
            trace_prompts=prompts,
        )

    @property
    def max_prompt_tokens(self) -> int:
        longest_request = min(self.context_tokens, self.kv_tokens / self.ranks)
        return max(_floor_power_of_two(longest_request / 2), _MIN_PROMPT_TOKENS)

    @property
    def short_context(self) -> int:
        return min(_SHORT_CONTEXT_TOKENS, self.max_prompt_tokens)

    def prefill_lengths(self) -> list[int]:
        fitting = [tokens for tokens in _PREFILL_TOKENS if tokens <= self.max_prompt_tokens]
        return fitting or [_MIN_PROMPT_TOKENS]

    def balanced_batch(self, batch: float) -> int:
        """Round a batch size down to a multiple of the ranks, unless it is smaller than that."""
        return int(batch // self.ranks * self.ranks) or max(int(batch), 1)

    def batches(self) -> list[int]:
        """Return the short-context batch sizes: one request a rank, `conc`, and one in between."""
        fitting = _MAX_KV_SHARE * self.kv_tokens / (self.short_context + _OUTPUT_RESERVE_TOKENS)
        limit = self.conc if self.conc <= fitting else _floor_power_of_two(fitting)
        smallest = min(self.ranks, limit)
        largest = self.balanced_batch(limit)
        middle = smallest * _floor_power_of_two(math.sqrt(largest / smallest))
        return sorted({smallest, middle, largest})

    def long_context_size(self, primable_tokens: float) -> tuple[int, int]:
        """Return a batch size, and a context length near that of the trace's median prompt.

        `primable_tokens` is how many tokens one rank can prefill in the time allowed for priming.
        """
        context = min(_floor_power_of_two(self.median_prompt_tokens), self.max_prompt_tokens)
        small_batch = min(self.ranks, self.conc)
        max_tokens = min(_MAX_KV_SHARE * self.kv_tokens, _MAX_ROUND_TOKENS)
        while context > _MIN_PROMPT_TOKENS:
            if context * small_batch <= max_tokens and context <= primable_tokens:
                break
            context //= 2
        batch = self.ranks * _LONG_BATCH_PER_RANK
        can_be_primed = _LONG_BATCH_PER_RANK * context <= primable_tokens
        if batch <= self.conc and batch * context <= max_tokens and can_be_primed:
            return batch, context
        return small_batch, context

    def trace_batch(self, primable_tokens: float, max_requests: int) -> list[TracePrompt]:
        """Return the largest batch that fits, spread evenly over the trace's prompt lengths.

        `primable_tokens` is for one rank. The batch is empty if not even one prompt fits.
        """
        prompts = self.trace_prompts
        batch = self.ranks * _TRACE_BATCH_PER_RANK
        tokens_per_rank = min(_MAX_KV_SHARE * self.kv_tokens / self.ranks, primable_tokens)
        while prompts and batch:
            # The sorted prompts are cut into `batch` equal parts, and each gives its middle one.
            chosen = [prompts[(2 * i + 1) * len(prompts) // (2 * batch)] for i in range(batch)]
            tokens = sum(prompt.tokens for prompt in chosen)
            max_round_tokens = _MAX_ROUND_TOKENS
            if batch <= self.ranks:  # Keeping one prompt on each rank is worth a slower round.
                max_round_tokens *= SIZE_RATIO
            fits = tokens <= max_round_tokens and tokens <= tokens_per_rank * min(batch, self.ranks)
            if fits and batch <= min(self.conc, max_requests):
                return chosen
            batch //= 2
        return []


def _floor_power_of_two(value: float) -> int:
    """Return the largest power of two that does not exceed the value, and at least 1."""
    return 1 << max(int(value).bit_length() - 1, 0)
