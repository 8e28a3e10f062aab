"""A run that says nothing about the server is neither a missed SLO nor a knee."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.experiments.test_ramp import MISSED, step
from tests.metrics.runs import request, write_run
from treeplay.experiments.execution.resume import is_done
from treeplay.experiments.options import Load
from treeplay.experiments.strategies import assemble
from treeplay.experiments.strategies.ramp import Ramp
from treeplay.experiments.strategies.search import Search
from treeplay.store.encoding import to_json

MET = MISSED | {"met": True}
CLIENT_FAILURES = [{"cause": "client error", "count": 1, "first_s": 0, "message": "no memory"}]


def invalid(*reasons, status="complete"):
    return {"valid": False, "invalid_reasons": list(reasons), "status": status}


INCONCLUSIVE = [
    invalid("the client limited the run: its worker used 99% of a core"),
    invalid("9 of 9 requests failed", "client worker 0 died", status="aborted"),
    invalid("a client worker stopped answering", status="aborted"),
    invalid("cannot write the run folder: No space left on device", status="aborted"),
    invalid("a worker process did not start") | {"workload__fingerprint": None},
    invalid("nothing was measured", status="aborted") | {"warnings": ["the run was killed, or"]},
    {"status": "aborted", "invalid_reasons": []},
    {"status": "interrupted", "invalid_reasons": []},
    {"failures": CLIENT_FAILURES, "invalid_reasons": []},
]


@pytest.mark.parametrize("fault", INCONCLUSIVE)
def test_a_search_ends_unfinished(fault):
    search, runs = Search(1, 2), [step(1, slo=MET), step(2, slo=MISSED, **fault)]
    sweep = assemble(Path(), runs, search)
    answer = sweep.finding
    assert (answer.conc, answer.missed_at, answer.finished, sweep.valid) == (1, None, False, False)
    assert "--resume" in answer.text
    assert search.next_run(None, runs, None) is None


def test_a_search_takes_a_fault_of_the_server_for_a_miss():
    runs = [step(1, slo=MET), step(2, slo=MET, **invalid("the server stalled"))]
    answer = assemble(Path(), runs, Search(1, 2)).finding
    assert (answer.conc, answer.missed_at, answer.finished) == (1, 2, True)


@pytest.mark.parametrize("fault", INCONCLUSIVE)
def test_a_ramp_ends_with_no_knee(fault):
    ramp, runs = Ramp("conc", 32), [step(8), step(16, queued=20, **fault)]
    sweep = assemble(Path(), runs, ramp)
    knee = sweep.finding
    assert (knee.load, knee.gave_way, knee.finished, sweep.valid) == (None, None, False, False)
    options = SimpleNamespace(loads=[Load(8), Load(16), Load(32)])
    assert ramp.next_run(options, runs, None) is None
    assert ramp.next_run(options, runs[:1], None).load == Load(16)


def test_a_knee_below_the_fault_stands():
    sweep = assemble(
        Path(), [step(8), step(16, queued=9), step(32, **INCONCLUSIVE[0])], Ramp("conc")
    )
    assert (sweep.finding.load, sweep.finding.gave_way, sweep.valid) == (8, "queue", True)


@pytest.mark.parametrize(("top", "is_finished"), [(16, True), (32, False)])
def test_a_ramp_that_ended_between_steps_is_unfinished(top, is_finished):
    sweep = assemble(Path(), [step(8), step(16)], Ramp("conc", top))
    assert sweep.finding.finished == sweep.valid == is_finished


@pytest.mark.parametrize(
    ("fault", "is_kept"), [(INCONCLUSIVE[0], False), (invalid("it stalled"), True)]
)
def test_resuming_runs_a_point_again_only_if_it_was_client_limited(fault, is_kept, tmp_path):
    write_run(tmp_path, [request()])
    (tmp_path / "result.json").write_bytes(to_json(step(1, **fault).result))
    assert is_done(tmp_path) == is_kept
