"""This module warns when the server's HTTP front end, and not its GPUs, was the bottleneck.

There are two signs. A front-end process used 90% of a core, or tokens took over 1.5 times as long
to arrive as the scheduler took to generate them.
"""

import numpy as np

from treeplay.metrics.table import Table
from treeplay.servers.dialects import dialect_of
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import ServerFacts
from treeplay.store.result import ServerMetrics, ServerSeries

_SATURATED_CPU = 0.9
_MAX_ARRIVAL_SLOWDOWN = 1.5
_MIN_TIMED_STEPS = 50
_COMPONENT_NAMES = {"tokenizer": "HTTP and tokenizer"}
_STEP_COLUMNS = ("timed_steps", "timed_batch", "timed_batch_by_s", "timed_decode_tokens")


def front_end_warnings(
    metrics: ServerMetrics, server: ServerFacts, arrival_ms: float | None
) -> list[Notice]:
    """Return the warnings. `arrival_ms` is the mean time per token as the client saw it."""
    front_end = dialect_of(server.kind).front_end_costs
    if not front_end:
        return []
    symptoms = []
    for component, processes_flag in front_end.processes_flags.items():
        cores = (metrics.front_end_cpu or {}).get(component, 0)
        processes = server.flags.get(processes_flag)
        if type(processes) is int and processes > 1:
            cores /= processes
        if cores >= _SATURATED_CPU:
            name = _COMPONENT_NAMES.get(component, component)
            symptoms.append(f"the server's {name} process was the limit, at {cores:.0%} of a core")
    scheduler_ms = _scheduler_token_ms(metrics.series)
    is_late = scheduler_ms and arrival_ms and arrival_ms > _MAX_ARRIVAL_SLOWDOWN * scheduler_ms
    if is_late and not symptoms:
        symptoms.append(
            "the server's HTTP and tokenizer process, or a proxy, was the limit: the scheduler "
            f"generated a token every {scheduler_ms:.1f} ms, but one arrived every "
            f"{arrival_ms:.1f} ms"
        )
    consequence = f"so these figures do not measure the GPUs; {front_end.remedy}"
    return [Notice(Code.FRONT_END_LIMITED, f"{symptom}, {consequence}") for symptom in symptoms]


def client_token_ms(table: Table) -> float | None:
    """Return the mean TPOT, with each reply weighted by its tokens."""
    tpot_ms = table.tpot_ms()
    tokens = table["output_tokens"] - 1
    rows = np.isfinite(tpot_ms * tokens)
    return float(np.average(tpot_ms[rows], weights=tokens[rows])) if tokens[rows].sum() else None


def _scheduler_token_ms(series: ServerSeries) -> float | None:
    """Return the scheduler's time per token since the window began, if it times its steps."""
    lists = series.columns(*_STEP_COLUMNS, "timed_prefill_s", "running", without_role="prefill")
    if not lists[0]:
        return None
    columns = np.nan_to_num(np.array(lists, np.float64))[:, :, np.array(series.t_s) > 0]
    steps, batch_sums, decoding_s, tokens, prefill_s, running = columns
    if steps.sum() < _MIN_TIMED_STEPS or not tokens.sum():
        return None
    # Every running request waits while its rank prefills another. This estimate errs on the high
    # side, so that the front end is not blamed for that wait.
    waiting_s = prefill_s * np.maximum(batch_sums / np.maximum(steps, 1), running)
    decoding_ms = float(1000 * decoding_s.sum() / tokens.sum())
    waiting_ms = float(1000 * waiting_s.sum() / tokens.sum())
    return decoding_ms + waiting_ms
