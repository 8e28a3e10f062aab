"""Which batch sizes and lengths to time.

Two calibrations are compared by the cells that they share. So sizes come from coarse ladders, on
which a slower server keeps most of its cells.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from treeplay.replay.calibration.asking import TracePrompt
from treeplay.settings import USUAL_CONC
from treeplay.store.manifest import ServerFacts
from treeplay.traces.model import Tree

SHORT_CONTEXT = 512
RUNG = 4  # the ratio between two lengths of a ladder

_LARGEST_BATCH = 1024
_SHORTEST = 32
_PREFILLS = (64, 256, 1024, 4096, 16_384)
_USUAL_CONTEXT, _USUAL_PROMPT = 8192, 16_384
_LONG_BATCH = 4  # on a rank
_POOL_SHARE = 0.5
_OUTPUT_ROOM = 256
_MOST_TOKENS_A_ROUND = 1 << 19  # SGLang takes 2 s to tokenize these, cached or not
_TRACE_BATCH = 16  # on a rank


@dataclass(frozen=True)
class Bounds:
    conc: int
    ranks: int  # that decode
    context: int
    pool_tokens: float  # of those ranks
    typical_prompt: int
    trace_prompts: Sequence[TracePrompt] = ()  # from the shortest

    @classmethod
    def of(cls, facts: ServerFacts, conc: int | None, trees: Iterable[Tree]) -> "Bounds":
        ranks = max((facts.ranks or 1) - (facts.prefill_ranks or 0), 1)
        prompts = [TracePrompt(tree, at) for tree in trees for at in range(len(tree.requests))]
        prompts.sort(key=lambda prompt: prompt.tokens)
        pool_tokens = (facts.kv_pool_tokens or math.inf) * ranks / (facts.ranks or 1)
        return cls(
            conc=min(conc or USUAL_CONC, _LARGEST_BATCH),
            ranks=ranks,
            context=facts.context_tokens or _USUAL_CONTEXT,
            pool_tokens=facts.decode_pool_tokens or pool_tokens,
            typical_prompt=statistics.median_low([p.tokens for p in prompts] or [_USUAL_PROMPT]),
            trace_prompts=prompts,
        )

    @property
    def longest_prompt(self) -> int:
        return max(_power_of_two(min(self.context, self.pool_tokens / self.ranks) / 2), _SHORTEST)

    @property
    def short_context(self) -> int:
        return min(SHORT_CONTEXT, self.longest_prompt)

    def prefill_ladder(self) -> list[int]:
        return [tokens for tokens in _PREFILLS if tokens <= self.longest_prompt] or [_SHORTEST]

    def even(self, batch: float) -> int:
        """The largest batch up to this one that gives every rank the same."""
        return int(batch // self.ranks * self.ranks) or max(int(batch), 1)

    def batches(self) -> list[int]:
        """One request a rank, `conc`, and a power of two halfway between them."""
        fitting = _POOL_SHARE * self.pool_tokens / (self.short_context + _OUTPUT_ROOM)
        most = self.conc if self.conc <= fitting else _power_of_two(fitting)
        least, most = min(self.ranks, most), self.even(most)
        return sorted({least, least * _power_of_two(math.sqrt(most / least)), most})

    def long_cell(self, primable_tokens: float) -> tuple[int, int]:
        """A batch and a context like the trace's. `primable_tokens` is for one rank."""
        context = min(_power_of_two(self.typical_prompt), self.longest_prompt)
        least = min(self.ranks, self.conc)
        most_tokens = min(_POOL_SHARE * self.pool_tokens, _MOST_TOKENS_A_ROUND)
        while context > _SHORTEST and (context * least > most_tokens or context > primable_tokens):
            context //= 2
        batch = self.ranks * _LONG_BATCH
        has_room = batch * context <= most_tokens and _LONG_BATCH * context <= primable_tokens
        return batch if has_room and batch <= self.conc else least, context

    def trace_batch(self, primable_tokens: float, most_requests: int) -> list[TracePrompt]:
        """Return the largest batch that fits, spread evenly over the trace's prompt lengths.

        `primable_tokens` is for one rank. The batch is empty if not even one prompt fits.
        """
        prompts, batch = self.trace_prompts, self.ranks * _TRACE_BATCH
        rank_tokens = min(_POOL_SHARE * self.pool_tokens / self.ranks, primable_tokens)
        while prompts and batch:
            chosen = [prompts[(2 * at + 1) * len(prompts) // (2 * batch)] for at in range(batch)]
            tokens = sum(prompt.tokens for prompt in chosen)
            # One prompt for each rank is worth a longer round.
            is_quick = tokens <= _MOST_TOKENS_A_ROUND * (1 if batch > self.ranks else RUNG)
            has_room = tokens <= rank_tokens * min(batch, self.ranks)
            if batch <= min(self.conc, most_requests) and is_quick and has_room:
                return chosen
            batch //= 2
        return []


def _power_of_two(value: float) -> int:
    """The largest up to the value."""
    return 1 << max(int(value).bit_length() - 1, 0)
