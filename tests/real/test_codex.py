"""Run the real Codex, with a subagent, through the proxy to a scripted server."""

import importlib.util
import json
import sys

import pytest

from tests.support import ROOT, need, treeplay
from tests.traces.agent_logs import load
from treeplay.traces.topology import Topology

pytestmark = pytest.mark.slow


def test_its_recording_and_its_own_logs_give_the_servers_account_and_replay(host, tmp_path):
    need(importlib.util.find_spec("codex_cli_bin"), "the extra `agents`")
    host.run(sys.executable, "-m", "tests.real.codex_session", tmp_path, PYTHONPATH=str(ROOT))
    served = json.loads((tmp_path / "served.json").read_text())
    counts = sorted((usage["input_tokens"], usage["output_tokens"]) for usage in served)
    assert "zq7marker" not in (tmp_path / "recording.jsonl").read_text()
    for number, source in enumerate([tmp_path / "recording.jsonl", tmp_path / "codex/sessions"]):
        [tree], skipped = load(source)
        family = Topology(tree)
        assert (skipped, list(map(len, family.chains))) == ([], [3, 2])
        assert family.joins == {1: family.chains[0][2]}
        assert sorted((r.input_tokens, r.output_tokens) for r in tree.requests) == counts
        done = treeplay(
            "--trace", source, "--once", "--sim", "--json", "--out", tmp_path / str(number)
        )
        result = json.loads(done.stdout)
        assert (result["requests"]["ok"], result["tokens"]["output"]) == (
            5,
            sum(out for _, out in counts),
        )
