"""Test the readers on real logs. The expected counts come from an independent script."""

import pytest

from tests.support import public_trace
from tests.traces.agent_logs import load, outline
from treeplay.traces.topology import Topology

# Each entry has the requests per agent (root first), the prompt tokens and the output tokens.
COUNTS = {
    "claude-code/subagents": ([2, 5, 2, 4], 302_975, 2_301),
    "claude-code/compaction": ([2], 40_530, 10),
    "claude-code/background": ([2], 59_395, 744),
    "claude-code/resume": ([2], 62_469, 11),
    "codex/subagents": ([6, 1, 2], 116_990, 1_201),
    "codex/fork": ([2, 1], 90_831, 30),
    "codex/compaction": ([1], 30_256, 5),
    "otel/tempo-nested": ([2], 4_648, 129),
    "otel/sdk-json": ([3], 1_020, 76),
    "openhands/completion-logs": ([6], 35_428, 804),
    "mini-swe-agent/messages-only": ([10], None, None),
}


def tree_in(folder):
    [tree], skipped = load(public_trace(f"agent-logs/{folder}"))
    assert {item.reason for item in skipped} <= {"no_log"}
    return tree


@pytest.mark.parametrize("folder", COUNTS)
def test_a_sample_gives_its_counts(folder):
    tree, (requests, prompt, output) = tree_in(folder), COUNTS[folder]
    assert list(map(len, Topology(tree).chains)) == requests
    assert all(r.is_input_estimated == r.is_output_estimated == (not prompt) for r in tree.requests)
    if prompt:
        assert sum(request.input_tokens for request in tree.requests) == prompt
        assert sum(request.output_tokens for request in tree.requests) == output


def test_siblings_share_what_the_one_with_a_warm_cache_read():
    tree = tree_in("claude-code/subagents")
    firsts = [chain[0] for chain in Topology(tree).chains[1:]]
    assert [outline(tree)[index][3] for index in firsts] == [0, *[17_969 // 64 * 64] * 2]
    assert [tree.requests[index].after[0].from_send for index in firsts] == [True, True, False]


def test_openhands_requests_keep_their_tools_and_start_before_their_timestamps():
    first, second, *_ = tree_in("openhands/completion-logs").requests
    assert second.text.fields["tools"][0]["function"]["name"] == "terminal"
    # The second is stamped 1757015029.090 and took 3.115 s; the first is stamped 1757015025.972.
    assert second.api_time_s == pytest.approx(3.115, abs=0.001)
    assert second.recorded_s - first.api_time_s == pytest.approx(0.003, abs=0.001)
