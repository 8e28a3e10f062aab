"""Replay Weka sessions with subagents through `treeplay record`, then replay the recording.

python -m benchmarks.round_trip WEKA_TRACES --url URL [--ids ID ...] [-- FLAGS OF BOTH RUNS]

The server needs a cache that holds all of it, and must report cached tokens.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.meter import BENCH
from tests.record.launch import recorder
from treeplay.traces.blocks import to_ids
from treeplay.traces.model import Tree
from treeplay.traces.topology import Topology
from treeplay.traces.trace_set import TraceSet


@dataclass
class Pass:
    result: dict
    outputs: Counter  # the server's counts
    shapes: Counter
    joins: int


def shape_of(tree: Tree, most_output: int | None):
    """Return each agent's output lengths in order, and likewise those of its subagents."""
    chains = Topology(tree).chains

    def of(agent):
        asked = (max(tree.requests[index].output_tokens, 1) for index in chains[agent])
        children = (n for n, each in enumerate(tree.agents) if each.parent == agent)
        return tuple(min(n, most_output or n) for n in asked), tuple(sorted(map(of, children)))

    return of(0)


def replay(trace: Path, url: str, out: Path, flags: list) -> Pass:
    command = [
        sys.executable,
        BENCH,
        "--trace",
        trace,
        "--url",
        url,
        "--out",
        out,
        "--once",
        *flags,
    ]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert (out / "result.json").exists(), done.stderr
    result = json.loads((out / "result.json").read_text())
    records = map(json.loads, (out / "requests.jsonl").read_text().splitlines())
    trees = [tree for tree in TraceSet(str(trace)).trees() if isinstance(tree, Tree)]
    return Pass(
        result,
        Counter(record["output_tokens"] for record in records if record["outcome"] == "ok"),
        Counter(shape_of(tree, result["settings"]["max_output"]) for tree in trees),
        sum(len(Topology(tree).joins) for tree in trees),
    )


def round_trip(sessions: list[dict], url: str, folder: Path, flags: list) -> tuple[Pass, Pass]:
    source, recording = folder / "sessions.jsonl", folder / "recording.jsonl"
    source.write_text("".join(json.dumps(session) + "\n" for session in sessions))
    flags = ["--conc", len(sessions), "--time-scale", 0, *flags]
    with recorder(url, recording) as proxy:
        first = replay(source, proxy.url, folder / "first", flags)
    assert proxy.returncode == 0, proxy.noted
    return first, replay(recording, url, folder / "second", flags)


def sessions_in(path: Path, ids: list[str]) -> list[dict]:
    """Return the named sessions, or else all that have subagents."""
    trace_set = TraceSet(str(path))
    ids = ids or [t.trace_id for t in trace_set.trees() if isinstance(t, Tree) and t.agents[1:]]
    rows = (row.value for row in trace_set.rows() if row.get("id") in ids)
    return [
        json.loads(json.dumps(row, default=lambda listed: [*to_ids(listed.ranges)])) for row in rows
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--url", required=True)
    parser.add_argument("--ids", nargs="*", default=[])
    own, _, flags = " ".join(sys.argv[1:]).partition(" -- ")
    args = parser.parse_args(own.split())
    sessions = sessions_in(args.traces, args.ids)
    with tempfile.TemporaryDirectory() as folder:
        first, second = round_trip(sessions, args.url, Path(folder), flags.split())
    for name, each in (("through the proxy", first), ("the recording", second)):
        tokens, hit = each.result["tokens"], each.result["prefix_hit"]["rate"]
        print(
            f"{name}: {each.shapes.total()} trees, {each.joins} joins, {each.result['requests']}, "
            f"{tokens['prompt_counted']:,} in, {tokens['output']:,} out, hit {hit:.2%}"
        )
    same_shapes = (first.shapes & second.shapes).total()
    gap = abs(first.result["prefix_hit"]["rate"] - second.result["prefix_hit"]["rate"])
    print(
        f"same output lengths: {first.outputs == second.outputs}; same shape: {same_shapes} trees"
    )
    is_met = first.outputs == second.outputs and first.shapes == second.shapes and gap < 0.01
    print(f"the hits differ by {100 * gap:.2f} points: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
