"""The time of an output token as the scheduler timed it, and as the client saw it."""

from dataclasses import dataclass

import numpy as np

from treeplay.metrics.table import Table
from treeplay.store.result import ServerSeries

_COLUMNS = ("timed_steps", "timed_batch", "timed_batch_by_s", "timed_decode_tokens")
_FEWEST_STEPS = 50


@dataclass(frozen=True)
class TokenTime:
    stepping_ms: float
    stalled_ms: float  # while its rank prefilled for others; rather too much than too little


def scheduler_token_time(series: ServerSeries) -> TokenTime | None:
    """From the start of the window. None unless the server times its steps."""
    lists = series.columns(*_COLUMNS, "timed_prefill_s", "running", without_role="prefill")
    if not lists[0]:
        return None
    columns = np.nan_to_num(np.array(lists, np.float64))[:, :, np.array(series.t_s) > 0]
    steps, batches, stream_s, tokens, prefill_s, running = columns
    if steps.sum() < _FEWEST_STEPS or not tokens.sum():
        return None
    stalled_s = prefill_s * np.maximum(batches / np.maximum(steps, 1), running)
    return TokenTime(*(float(1000 * each.sum() / tokens.sum()) for each in (stream_s, stalled_s)))


def client_token_ms(table: Table) -> float | None:
    """The mean TPOT over tokens."""
    tpot_ms, tokens = table.tpot_ms(), table["output_tokens"] - 1
    rows = np.isfinite(tpot_ms * tokens)
    return float(np.average(tpot_ms[rows], weights=tokens[rows])) if tokens[rows].sum() else None
