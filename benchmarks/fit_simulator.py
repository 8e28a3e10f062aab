"""Fit the simulator's settings to a recorded run, and see how it then predicts the others.

usage: python -m benchmarks.fit_simulator TRACES

The runs are those of the small model in tests/recorded, and TRACES is what they played. Only
`same-2` is fitted. The front end's cost for a token is from `busy-front-end`, a prefill's fixed
cost from a calibration, and the variation between starts from the four that have the same step.
"""

import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

import treeplay
from benchmarks.virtual_run import virtual_run
from tests.recorded import unpack
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.metrics.verdict import series
from treeplay.option import flag_of
from treeplay.sim.settings import EngineSettings, Speed

STARTS = ("same-2", "same-3", "small-cache", "small-chunks")
FIGURES = {
    "output tok/s": lambda result: result.output_tok_s,
    "TTFT p50": lambda result: result.ttft_ms.p50,
    "TPOT mean": lambda result: result.tpot_ms.mean,
    "E2E mean": lambda result: result.e2e_ms.mean,
    "hit": lambda result: result.prefix_hit.rate,
}


def least_squares(columns, values, weights=1):
    """With no cost below zero."""
    columns, used = np.array(columns, float), list(range(len(columns)))
    while True:
        costs = np.zeros(len(columns))
        costs[used] = np.linalg.lstsq((columns[used] * weights).T, values * weights, rcond=None)[0]
        if costs.min() >= 0:
            return costs.tolist()
        used.remove(costs.argmin())


def fit_steps(run):
    names = ("timed_steps", "timed_batch", "timed_decode_s", "sequence_tokens")
    (steps, batch, seconds, context), _ = series.known(run.result, *names)
    columns = [steps, batch, steps * context / 1e6]
    costs = least_squares(columns, 1000 * seconds, 1 / np.sqrt(steps))
    return dict(zip(("step_ms", "step_ms_per_request", "step_ms_per_mtok"), costs, strict=True))


def fit_prefill(run, pass_ms):
    """Two equations: the priming, which is all cold, and the window, which is mostly cached."""
    requests, result = run.requests(), run.result
    cached = np.nan_to_num(requests["cached_tokens"])
    new = np.nan_to_num(requests["prompt_tokens"]) - cached
    timed_s, passes = np.nan_to_num(series.of_ranks(result, "timed_prefill_s", "prefill_passes"))
    is_priming = np.array(result.server_metrics.series.t_s) <= 0
    phases = [requests["phase"] == phase for phase in ("primer", "measure")]
    columns = [[each[rows].sum() for rows in phases] for each in (new, new * (cached + new / 2))]
    own_s = (timed_s - passes * pass_ms / 1000)[0]
    seconds = np.array([own_s[is_priming].sum(), own_s[~is_priming].sum()])
    token_s, context_s = least_squares(columns, seconds, 1 / seconds)
    halves_at = round(token_s / context_s) if context_s else None
    return {
        "prefill_pass_ms": pass_ms,
        "prefill_tok_s": 1 / token_s,
        "prefill_halves_at": halves_at,
    }


def fit_front_end(run, busy):
    requests = run.requests()
    is_cached = requests["cached_tokens"] > 0.95 * requests["prompt_tokens"]
    prompt_us = np.nanquantile(
        1000 * (requests["ttft_ms"] / requests["prompt_tokens"])[is_cached], 0.25
    )
    # The loop did nothing else in the busy run. Prompts did not hold up the streams.
    return {
        "front_us_per_prompt_token": float(prompt_us),
        "front_us_per_token": 1e6 / busy.result.output_tok_s,
        "tokenizer_threads": 8,
    }


def fit(runs, calibration):
    run = treeplay.open_run(runs / STARTS[0])
    steps = fit_steps(run)
    others = (treeplay.compare(run, runs / name).points[0] for name in STARTS)
    changes = [m.change for point in others for m in point.metrics if m.name == "step_time"]
    return Speed(
        **steps,
        **fit_prefill(run, calibration.prefills[0].resent_ms),
        **fit_front_end(run, treeplay.open_run(runs / "busy-front-end")),
        start_jitter=float(np.std(changes, ddof=1)),
        accept_length=1,
    )


def predict(run, speed, trace, out):
    flags, settings = run.result.server.flags, run.result.settings
    engine = EngineSettings(
        dp_size=1,
        page_size=1,
        context_length=run.result.server.context_tokens,
        max_total_tokens=flags["max_total_num_tokens"],
        chunked_prefill_size=flags["chunked_prefill_size"],
    )
    settings = replace(settings, trace=settings.trace and trace)
    folder = virtual_run(settings, engine, replace(speed, start_jitter=0), out)
    return summarize(folder, Table(folder))


def main(trace):
    with tempfile.TemporaryDirectory() as scratch:
        runs = unpack("small", Path(scratch))
        calibrated = treeplay.open_run(unpack("calibrated", Path(scratch)) / "0-1")
        speed = fit(runs, calibrated.result.calibration)
        fitted = {k: v for k, v in asdict(speed).items() if v != getattr(Speed(), k)}
        print(*(f"{flag_of(name)} {float(f'{value:.3g}'):g}" for name, value in fitted.items()))
        for name in (*STARTS, "busy-front-end"):
            run = treeplay.open_run(runs / name)
            simulated = predict(run, speed, trace, Path(scratch, name))
            errors = {
                title: figure(simulated) / real - 1
                for title, figure in FIGURES.items()
                if (real := figure(run.result)) > 0.1
            }
            print(f"{name}:", ", ".join(f"{title} {error:+.0%}" for title, error in errors.items()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
