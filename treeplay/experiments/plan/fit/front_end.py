"""Fit the HTTP front end's costs to the time that the client saw but the server did not count."""

import heapq

import numpy as np

from treeplay.experiments.plan.fit.costs import (
    MAX_TOKENIZER_THREADS,
    Costs,
    attention_pairs,
    prompt_costs,
)
from treeplay.experiments.plan.fit.served import ServedRequests
from treeplay.metrics.server.series import rank_columns_in_window
from treeplay.metrics.table import Floats
from treeplay.sim.settings import Speed
from treeplay.store.result import Result

_MIN_REQUESTS = 5
# The front end is saturated if TPOT is this many times what the server's own passes explain.
_SATURATED_TPOT_RATIO = 2.0


def cost_of_prompts(served: ServedRequests | None, speed: Speed, step_ms: float) -> Costs:
    """Fit the cost per prompt token to the TTFT of requests that did not queue."""
    if not served or served.is_unqueued.sum() < _MIN_REQUESTS:
        return {}
    rows = served.is_unqueued
    unexplained_ms = 1000 * (served.first_s - served.sent_s - _prefill_s(served, speed))[rows]
    if np.median(unexplained_ms) < step_ms:  # The wait for the current step may explain all of it.
        return {}
    unexplained_ms -= step_ms / 2
    return prompt_costs(1000 * float(np.median(unexplained_ms / served.prompt[rows])))


def cost_of_waiting(served: ServedRequests, speed: Speed, step_ms: float, ranks: int) -> Costs:
    """Return the number of tokenizer threads and the fixed delay that best explain TTFT."""
    rows = np.flatnonzero(served.sent_s >= 0)
    # The delay is read from unqueued requests, so that a wait for KV cache is not taken for it.
    is_alone = served.is_unqueued[rows]
    if is_alone.sum() < _MIN_REQUESTS:
        return {}
    front_s = served.prompt[rows] * speed.front_us_per_prompt_token / 1e6
    prefill_s = _prefill_s(served, speed)[rows]
    errors_s, delays_s = {}, {}
    for threads in range(MAX_TOKENIZER_THREADS, 0, -1):
        tokenized_s = _finish_times_s(served.sent_s[rows], front_s, threads)
        unexplained_s = served.first_s[rows] - _finish_times_s(tokenized_s, prefill_s, ranks)
        delays_s[threads] = max(float(np.median(unexplained_s[is_alone])), 0.0)
        errors_s[threads] = abs(float(unexplained_s.mean()) - delays_s[threads])
    best = min(errors_s, key=errors_s.__getitem__)
    # The model already waits for the current step, which takes half a step on average.
    delay_ms = max(1000 * delays_s[best] - step_ms / 2, 0.0)
    return {"tokenizer_threads": best, "front_delay_ms": delay_ms}


def _finish_times_s(arrived_s: Floats, service_s: Floats, servers: int) -> Floats:
    """Return when each job finishes in a first-come, first-served queue with this many servers."""
    free_s = [-np.inf] * servers
    done_s = np.zeros(len(arrived_s))
    for row in np.argsort(arrived_s):
        done_s[row] = max(free_s[0], arrived_s[row]) + service_s[row]
        heapq.heapreplace(free_s, done_s[row])
    return done_s


def _prefill_s(served: ServedRequests, speed: Speed) -> Floats:
    """Return the time to prefill each request alone, in one pass."""
    work = served.new + attention_pairs(served.cached, served.new) / (
        speed.prefill_halves_at or np.inf
    )
    seconds = work / speed.prefill_tok_s + served.from_host / speed.host_load_tok_s
    seconds += served.cached * speed.prefill_us_per_hit_token / 1e6
    return seconds + (speed.prefill_pass_ms or speed.step_ms) / 1000


def cost_of_output(result: Result, accept_length: float) -> Costs:
    """Return the cost per output token, which shows only if the front end was saturated."""
    columns, _ = rank_columns_in_window(result, "timed_steps", "timed_decode_s", "timed_prefill_s")
    steps, decode_s, prefill_s = np.nansum(columns, axis=(1, 2))
    if not (steps and result.tpot_ms.p50 and result.output_tok_s):
        return {}
    explained_ms = 1000 * (decode_s + prefill_s) / steps / accept_length
    is_saturated = result.tpot_ms.p50 > _SATURATED_TPOT_RATIO * explained_ms
    return {"front_us_per_token": 1e6 / result.output_tok_s} if is_saturated else {}
