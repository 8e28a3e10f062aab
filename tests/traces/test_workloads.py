from itertools import islice
from statistics import median
from types import SimpleNamespace

import pytest

from tests.support import public_trace
from treeplay.errors import InputError
from treeplay.traces.inspection.survey import survey
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.synth import shape
from treeplay.traces.synth.workloads import agentic_trees, fixed_trees
from treeplay.traces.topology import Topology
from treeplay.traces.trace_set import TraceSet


def agentic(count, seed=1, max_context=None):
    return list(islice(agentic_trees(seed, max_context, ReadOptions()), count))


def summary_of(trees):
    return survey(SimpleNamespace(trees=lambda: trees, format=None), None, [])


def test_a_seed_fixes_the_sessions():
    assert agentic(3) == agentic(3) != agentic(3, seed=2)


@pytest.mark.parametrize("max_context", [256, 4096, 131_072])
def test_every_request_fits_the_context_with_room_for_the_template(max_context):
    peak = max(tree.peak_context for tree in agentic(40, max_context=max_context))
    assert 0.6 * max_context < peak <= 0.9 * max_context + 1


def test_a_context_too_small_for_a_session_is_refused():
    with pytest.raises(InputError, match="too small"):
        agentic(1, max_context=100)


def test_subagents_send_about_the_share_of_requests_that_they_do_in_agentx():
    trees = agentic(150)
    summary = summary_of(trees)
    assert summary.subagent_requests / summary.requests == pytest.approx(42.0 / 98.8, abs=0.07)
    assert summary.subagent_requests / summary.subagents == pytest.approx(42_000 / 1697, abs=3)
    assert 0 < summary.background_subagents < summary.subagents / 2
    assert max(len(group) for tree in trees for group in Topology(tree).spawned.values()) >= 4


@pytest.mark.slow
def test_the_built_in_root_agent_is_that_of_the_public_traces():
    real = shape.fit_shape(TraceSet(str(public_trace("weka-607.jsonl.zst"))).trees())
    for name in ("first_tokens", "growth_tokens", "output_tokens", "think_s"):
        built_in = getattr(shape.CODING_AGENTS.root, name)
        assert built_in == pytest.approx(getattr(real.root, name), rel=0.02, abs=0.02)


def test_fixed_lengths_are_uniform_from_the_ratio_up_to_the_length():
    trees = list(islice(fixed_trees(1, 1024, 10, 0.8), 5000))
    inputs = [tree.requests[0].input_tokens for tree in trees]
    assert (min(inputs), max(inputs)) == (819, 1024)
    assert median(inputs) == pytest.approx(921.5, abs=5)
    assert {tree.requests[0].output_tokens for tree in trees} == {8, 9, 10}


def test_fixed_requests_share_nothing():
    trees = list(islice(fixed_trees(1, 1024, 10, 1.0), 50))
    assert len({tree.trace_id for tree in trees}) == 50
    assert not any(tree.global_ids for tree in trees)
