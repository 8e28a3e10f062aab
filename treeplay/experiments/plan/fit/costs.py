"""Define the costs that every fit looks for, and solve for them by least squares."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from treeplay.metrics.table import Floats

Costs = dict[str, float]  # Each key is the name of a field of the simulator's Speed.

# Prefill speed halves no sooner than at this context: even a small model spends as much on a
# token's weights as on attending to this many tokens.
_MIN_HALVING_TOKENS = 4096
MIN_COST_MS = 1e-6  # A cost of zero would mean an unset option, or an infinite speed.
MAX_TOKENIZER_THREADS = 8  # SGLang tokenizes in parallel, as far as its cores and the GIL allow.


class TimedRange(NamedTuple):
    """These are the largest batch and context that were timed. Far beyond, a fit is a guess."""

    batch: float = 0.0  # on one DP rank
    context_tokens: float = 0.0


def solve(columns: Mapping[str, Floats], values: Floats, weights: Floats) -> Costs:
    """Fit the costs by least squares, with none below zero."""
    from scipy.optimize import nnls  # scipy is slow to import, and a run does not need it.

    rows = np.array(list(columns.values())).T * weights[:, None]
    scales = np.maximum(np.abs(rows).max(axis=0), 1e-30)
    solution = nnls(rows / scales, values * weights)[0]
    return dict(zip(columns, (solution / scales).tolist(), strict=True))


def attention_pairs(cached: Floats, new: Floats) -> Floats:
    """Return how many pairs of a new token and an earlier token attention must compute."""
    return new * (cached + new / 2)


def token_columns(new: Floats, pairs: Floats) -> dict[str, Floats]:
    """Return two columns for prefill: one that ignores the context, and the steepest plausible.

    Any non-negative mix of them halves the speed at `_MIN_HALVING_TOKENS` tokens or later.
    """
    return {"flat": new, "steep": new + pairs / _MIN_HALVING_TOKENS}


def prefill_speed(costs_ms: Costs) -> Costs:
    """Turn the fitted costs of `token_columns` into a prefill speed and its halving context."""
    steep_ms = costs_ms.get("steep", 0)
    token_ms = costs_ms["flat"] + steep_ms
    costs = {"prefill_tok_s": 1000 / at_least_min_cost(token_ms)}
    if steep_ms:
        costs["prefill_halves_at"] = round(_MIN_HALVING_TOKENS * token_ms / steep_ms)
    return costs


def prompt_costs(us_per_token: float) -> Costs:
    """Return the front end's costs for prompts, or none if it takes no measurable time."""
    costs = {"front_us_per_prompt_token": us_per_token, "tokenizer_threads": MAX_TOKENIZER_THREADS}
    return costs if us_per_token > 0 else {}


def at_least_min_cost(cost_ms: float) -> float:
    return max(cost_ms, MIN_COST_MS)
