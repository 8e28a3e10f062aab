"""The engine model's speeds, fitted to what a server timed of itself during a run."""

import math
from pathlib import Path

from treeplay.errors import InputError
from treeplay.store.folder import RESULT, read_json
from treeplay.store.result import Result


def speeds_like(run: Path) -> dict[str, float]:
    """Fields of the simulator's Speed. Nothing of the run's hits is used."""
    result = read_json(run / RESULT if run.is_dir() else run, Result)

    def total(name: str) -> float:
        return sum(map(sum, result.server_metrics.series.known(name, -math.inf, math.inf)))

    steps, batch, seconds = map(total, ("timed_steps", "timed_batch", "timed_decode_s"))
    if not (steps and batch and total("timed_prefill_s") and total("timed_prefill_tokens")):
        raise InputError(
            f"{run}: its server did not time its steps (SGLang's /v1/loads does); "
            "give --step-ms and --prefill-tok-s instead"
        )
    # Least squares of step time against batch size.
    spread = steps * total("timed_batch_squared") - batch**2
    slope_s = (steps * total("timed_batch_by_s") - batch * seconds) / spread if spread > 0 else 0.0
    slope_s = min(max(slope_s, 0), seconds / batch)
    step_s = (seconds - slope_s * batch) / steps
    # The model charges each prefill pass one step, besides its tokens.
    prefill_s = total("timed_prefill_s")
    prefill_s = max(prefill_s - step_s * total("prefill_passes"), prefill_s / 100)
    return {
        "step_ms": 1000 * step_s,
        "step_ms_per_request": 1000 * slope_s,
        "prefill_tok_s": total("timed_prefill_tokens") / prefill_s,
        "accept_length": max(result.accept_length.mean or 1, 1),
    }
