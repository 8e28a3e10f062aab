"""`compare` judges runs on Messages in which the model ended replies before their limit."""

import functools
import itertools
import json
from unittest import mock

import pytest

from tests.verdict.simulated_runs import copy, named, simulate, slower
from treeplay.sim.engine import Engine

# Each model gives the share of the requested tokens that its replies have, in turn.
MODELS = {"whole": [1], "terse": [0.05], "half": [0.5], "seldom short": [1] * 49 + [0.3]}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @functools.cache
    def run(model, step_factor=1):
        shares, submit = itertools.cycle(MODELS[model]), Engine.submit

        def submit_shorter(engine, prompt, limit, listener, key):
            tokens = max(round(limit * next(shares)), 1)

            def stop_early(req):
                if req.finish_reason == "length" and tokens < limit:
                    req.finish_reason = "stop"
                listener(req)

            return submit(engine, prompt, tokens, stop_early, key)

        path, seed = tmp_path_factory.mktemp("runs") / "run", list(MODELS).index(model)
        with mock.patch.object(Engine, "submit", submit_shorter):
            return simulate(path, seed, slower(step_factor), api="messages")

    return run


def lengths_by_request(run):
    records = map(json.loads, (run / "requests.jsonl").read_text().splitlines())
    return {
        (record["play"], record["request"]): record["output_tokens"]
        for record in records
        if record.get("phase", "measure") == "measure"
    }


def test_only_equally_long_replies_are_paired(run_of, command):
    runs = run_of("whole"), run_of("seldom short")
    base, new = map(lengths_by_request, runs)
    shared = base.keys() & new.keys()
    [point] = command("compare", *runs)[1]["points"]
    assert point["paired_requests"] == sum(base[key] == new[key] for key in shared) < len(shared)
    assert point["verdict"] == "unchanged"


@pytest.mark.parametrize(
    ("models", "records"),
    [(("whole", "terse"), True), (("whole", "terse"), False), (("terse", "whole"), False)],
    ids=["shorter", "shorter, by results alone", "longer, by results alone"],
)
def test_other_lengths_on_the_same_server_are_neither_a_change_nor_a_pass(
    run_of, command, tmp_path, models, records
):
    runs = [copy(run_of(model), tmp_path / model, records) for model in models]
    comparison = command("compare", *runs)[1]
    [point] = comparison["points"]
    assert comparison["lead"][-1].startswith("Unforced length: Some replies stopped before")
    assert (point["verdict"], point["paired_requests"]) == ("too_noisy", None)
    assert not {row["verdict"] for row in point["metrics"]} & {"regressed", "improved"}
    assert named(point["metrics"], "failure_rate")["change"] == 0


@pytest.mark.slow
def test_a_slower_step_is_still_found_among_unlike_replies(run_of, command):
    code, comparison = command("compare", run_of("whole"), run_of("half", step_factor=1.15))
    [point] = comparison["points"]
    assert (code, point["verdict"], point["cause"]["blamed"]) == (1, "regressed", ["step_time"])


def test_a_result_from_before_early_stops_were_counted_is_compared(run_of, command, tmp_path):
    old = copy(run_of("whole"), tmp_path / "old", records=False)
    result = json.loads((old / "result.json").read_text())
    del result["tokens"]["stopped_early"]
    (old / "result.json").write_text(json.dumps(result))
    code, text = command("compare", old, run_of("terse"), text=True)
    assert code != 1 and "100.0% of the output arrived in the baseline" in " ".join(text.split())
