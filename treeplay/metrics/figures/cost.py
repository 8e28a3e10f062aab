"""This module computes what tokens and sessions cost at the price of --gpu-price.

Each figure bears the whole cost of the GPUs, so the figures are alternatives and do not add up.
"""

from treeplay.metrics.stats import ratio, unknown
from treeplay.metrics.validity.usage import MIN_OUTPUT_SHARE
from treeplay.store.codes import Code, Notice
from treeplay.store.result import Cost, Result

GPUS_UNKNOWN = Notice(Code.GPUS_UNKNOWN, "the number of GPUs is unknown; give --gpus")
_S_PER_HOUR = 3600


def sessions_of(result: Result) -> float | None:
    """Return the mean live sessions, unless their replies were too short to size anything by."""
    share = result.tokens.output_share
    return result.concurrency.mean_trees if share is None or share >= MIN_OUTPUT_SHARE else None


def cost_of(
    gpu_price: float,
    gpus: int | None,
    output_tok_s: float | None,
    total_tok_s: float | None,
    sessions: float | None,
) -> Cost:
    if not gpus:
        return unknown(Cost, GPUS_UNKNOWN, gpu_price=gpu_price)
    per_hour = gpu_price * gpus
    per_million_seconds = per_hour / _S_PER_HOUR * 1e6
    return Cost(
        gpu_price=gpu_price,
        per_million_output_tokens=ratio(per_million_seconds, output_tok_s),
        per_million_total_tokens=ratio(per_million_seconds, total_tok_s),
        per_session_hour=ratio(per_hour, sessions),
    )
