import json

from benchmarks import agreement, peer
from treeplay.traces.read.compression import zstd


def side(*requests):
    """Each request is (conversation, turn, limit), sent 2 s after the one before."""
    rows, seen = [], []
    for number, (conversation, turn, limit) in enumerate(requests):
        metadata = {
            **{"conversation_id": conversation, "x_correlation_id": conversation},
            **{"source_trace_id": "t", "root_correlation_id": "t", "phase_kind": "profiling"},
            **{"turn_index": turn, "agent_depth": int("::" in conversation)},
        }
        rows.append({"metadata": metadata | {"credit_issued_ns": number}})
        seen.append({"key": conversation, "at_s": 2 * number, "limit": limit, "roles": "u"})
    return agreement.requests_by_name(rows, seen)


def differing(theirs, ours):
    return {what for what, (a, b) in agreement.compare(theirs, ours).items() if a != b}


def test_each_kind_of_difference_is_seen_and_the_name_of_a_fork_is_not_one():
    first, second, fork = ("t", 0, 5), ("t", 1, 6), ("t::fa:000", 0, 7)
    theirs = side(first, second, ("t::aux:000", 0, 7))
    assert differing(theirs, side(first, second, fork)) == set()
    assert differing(theirs, side(first, fork, second)) == {"order of pairs in a play"}
    assert differing(theirs, side(first, ("t", 1, 9), fork)) == {"output limits"}
    assert differing(theirs, side(first, second)) == {"agents", "measured requests"}


def test_traces_are_written_a_file_each_in_trace_set_order(tmp_path):
    trace_set = tmp_path / "traces.jsonl.zst"
    trace_set.write_bytes(zstd.compress(b'{"id": "z"}\n{"id": "m"}\n{"id": "a"}\n'))
    for name, choice, expected in (("n", {"count": 2}, "zm"), ("ids", {"ids": ["a", "z"]}, "za")):
        peer.write_traces(trace_set, tmp_path / name, **choice)
        files = sorted((tmp_path / name).iterdir())
        assert [json.loads(path.read_text())["id"] for path in files] == list(expected)
