"""What the sources of a fit share: the costs that they look for, and how they are solved for."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from treeplay.metrics.table import Floats

Costs = dict[str, float]  # by the name of a field of the simulator's Speed

# Even a small model spends as much on a token's weights as on this many tokens of attention.
_LEAST_HALVES_AT = 4096
_LEAST_COST = 1e-6  # ms, where zero would stand for no value or for an endless speed
MOST_THREADS = 8  # SGLang tokenizes prompts side by side, as far as its cores and its GIL allow


class Timed(NamedTuple):
    """The most that a fit has seen. Far beyond it, its costs are a guess."""

    batch: float = 0.0  # on a rank
    context_tokens: float = 0.0


def solve(columns: Mapping[str, Floats], values: Floats, weights: Floats) -> Costs:
    """Fit the costs by least squares, with none below zero."""
    from scipy.optimize import nnls  # it is slow to import, and a run does not need it

    rows, target = np.array(list(columns.values())).T * weights[:, None], values * weights
    scales = np.maximum(np.abs(rows).max(axis=0), 1e-30)
    best = nnls(rows / scales, target)[0]
    return dict(zip(columns, (best / scales).tolist(), strict=True))


def attended(cached: Floats, new: Floats) -> Floats:
    """The pairs of a new token and a token before it."""
    return new * (cached + new / 2)


def token_columns(new: Floats, pairs: Floats) -> dict[str, Floats]:
    """Any mix of these two halves the speed at `_LEAST_HALVES_AT` tokens or later."""
    return {"flat": new, "steep": new + pairs / _LEAST_HALVES_AT}


def prefill_speed(costs_ms: Costs) -> Costs:
    """From the costs of `token_columns`."""
    token_ms, steep_ms = costs_ms["flat"] + costs_ms.get("steep", 0), costs_ms.get("steep")
    halving = (
        {"prefill_halves_at": round(_LEAST_HALVES_AT * token_ms / steep_ms)} if steep_ms else {}
    )
    return {"prefill_tok_s": 1000 / above_zero(token_ms), **halving}


def prompt_costs(us_per_token: float) -> Costs:
    costs = {"front_us_per_prompt_token": us_per_token, "tokenizer_threads": MOST_THREADS}
    return costs if us_per_token > 0 else {}


def above_zero(cost_ms: float) -> float:
    return max(cost_ms, _LEAST_COST)
