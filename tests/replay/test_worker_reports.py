"""These tests check the workers' reports of chunks against the server's own timing."""

import json

import pytest

from tests.replay.scripted import Scripted, sessions


def test_streams_that_run_across_both_edges_are_cut_at_them(workspace):
    workspace.write(sessions(4, out=5000))
    flags = ["--conc", 4, "--workers", 2, "--warmup", 0.6, "--duration", 2.5, "--grace", 0.6]
    with Scripted(lambda call: call.answer(0, 0.01)) as server:
        result = workspace.run(server.url, *flags).result
    assert result["output_tok_s"] == pytest.approx(400, rel=0.1)
    assert result["chunk_gap_ms"]["p50"] is None  # Every request was sent in warm-up.
    window = json.loads((workspace.out / "state.json").read_text())["window"]
    start_ns = window["start_ns"]
    for record in workspace.records():
        weights = [weight for _, weight in record["arrivals"]]
        assert sum(weights) == record["text_chars"] == len(" word") * record["chunks"]
        before_edges_s = [
            min(edge_ns - at_ns for at_ns, _ in record["arrivals"] if at_ns <= edge_ns) / 1e9
            for edge_ns in (start_ns, start_ns + 10**9, start_ns + 2 * 10**9, window["end_ns"])
        ]
        assert before_edges_s == pytest.approx([0] * 4, abs=0.15)


def test_the_gaps_of_the_last_moments_are_counted(workspace):
    workspace.write(sessions(1, out=4))
    with Scripted(lambda call: call.answer(0, 0.05)) as server:
        result = workspace.run(server.url, "--once").result
    assert result["chunk_gap_ms"]["mean"] == pytest.approx(50, abs=20)
