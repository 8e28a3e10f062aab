"""The front end's costs: what a run's client saw, beyond what the server timed."""

import heapq

import numpy as np

from treeplay.experiments.plan.fit.costs import MOST_THREADS, Costs, attended, prompt_costs
from treeplay.experiments.plan.fit.served import Served
from treeplay.metrics.rank_series import in_window
from treeplay.metrics.table import Floats
from treeplay.sim.settings import Speed
from treeplay.store.result import Result

_FEWEST_REQUESTS = 5
_SATURATED = 2.0  # times the pace that the server's own passes explain


def cost_of_prompts(served: Served | None, speed: Speed, step_ms: float) -> Costs:
    """From the TTFT of requests that no other held up."""
    if not served or (rows := served.waited_for_none).sum() < _FEWEST_REQUESTS:
        return {}
    rest_ms = 1000 * (served.first_s - served.sent_s - _prefill_s(served, speed))[rows]
    if np.median(rest_ms) < step_ms:  # it may all be the wait for the step under way
        return {}
    rest_ms -= step_ms / 2
    return prompt_costs(1000 * float(np.median(rest_ms / served.prompt[rows])))


def cost_of_waiting(served: Served, speed: Speed, step_ms: float, ranks: int) -> Costs:
    """How many prompts it handles at once, and its fixed delay: those that best explain TTFT."""
    rows = np.flatnonzero(served.sent_s >= 0)
    is_alone = served.waited_for_none[rows]  # so a wait for room is not taken for a delay
    if is_alone.sum() < _FEWEST_REQUESTS:
        return {}
    front_s = served.prompt[rows] * speed.front_us_per_prompt_token / 1e6
    prefill_s = _prefill_s(served, speed)[rows]
    errors_s, delays_s = {}, {}
    for threads in range(MOST_THREADS, 0, -1):
        tokenized_s = _queue(served.sent_s[rows], front_s, threads)
        rest_s = served.first_s[rows] - _queue(tokenized_s, prefill_s, ranks)
        delays_s[threads] = max(float(np.median(rest_s[is_alone])), 0.0)
        errors_s[threads] = abs(float(rest_s.mean()) - delays_s[threads])
    best = min(errors_s, key=errors_s.__getitem__)
    # The model has a wait of its own, for the step under way.
    delay_ms = max(1000 * delays_s[best] - step_ms / 2, 0.0)
    return {"tokenizer_threads": best, "front_delay_ms": delay_ms}


def _queue(arrived_s: Floats, takes_s: Floats, servers: int) -> Floats:
    """When each is done, first come first served."""
    free_s, done_s = [-np.inf] * servers, np.zeros(len(arrived_s))
    for row in np.argsort(arrived_s):
        done_s[row] = max(free_s[0], arrived_s[row]) + takes_s[row]
        heapq.heapreplace(free_s, done_s[row])
    return done_s


def _prefill_s(served: Served, speed: Speed) -> Floats:
    """Of each request by itself, in one pass."""
    work = served.new + attended(served.cached, served.new) / (speed.prefill_halves_at or np.inf)
    seconds = work / speed.prefill_tok_s + served.from_host / speed.host_load_tok_s
    seconds += served.cached * speed.prefill_us_per_hit_token / 1e6
    return seconds + (speed.prefill_pass_ms or speed.step_ms) / 1000


def cost_of_output(result: Result, accept_length: float) -> Costs:
    """It shows only where the front end did nothing else, and the streams fell behind."""
    columns, _ = in_window(result, "timed_steps", "timed_decode_s", "timed_prefill_s")
    steps, decode_s, prefill_s = np.nansum(columns, axis=(1, 2))
    if not (steps and result.tpot_ms.p50 and result.output_tok_s):
        return {}
    explained_ms = 1000 * (decode_s + prefill_s) / steps / accept_length
    is_saturated = result.tpot_ms.p50 > _SATURATED * explained_ms
    return {"front_us_per_token": 1e6 / result.output_tok_s} if is_saturated else {}
