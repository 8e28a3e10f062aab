"""Test `inspect`, `convert` and `synth`."""

import json
import re
import shlex

import pytest

from tests.support import EXAMPLE, ROOT, public_trace, treeplay
from tests.traces.real_text import DAG, LOG, SAMPLES, SHAREGPT, edges, logged, text, user, write
from treeplay.cli.main import main
from treeplay.traces.blocks import common_prefix
from treeplay.traces.trace_set import TraceSet


def call(at_s, ids, api_time=1):
    return {"t": at_s, "in": 4 * len(ids), "out": 2, "api_time": api_time, "hash_ids": ids}


def subagent(name, at_s, requests, **more):
    return {"type": "subagent", "agent_id": name, "t": at_s, "requests": requests, **more}


WEKA = {
    "id": "small",
    "block_size": 4,
    "requests": [
        call(0, [1, 2], api_time=2),
        subagent("X", 3, [call(3, [1, 7]), call(6, [1, 7, 8])], duration_ms=4000),
        subagent("Y", 4, [call(4, [1, 9], api_time=20)]),
        call(5, [1, 2, 3]),
        call(9, [1, 2, 3, 4]),
    ],
}
MOONCAKE = [
    {"timestamp": ms, "session_id": name, "input_length": 1100, "output_length": 5, "hash_ids": ids}
    for ms, name, ids in [(0, "a", [1, 2, 3]), (700, "b", [1, 4, 5]), (2000, "a", [1, 7, 8])]
]
COMPACTED = [logged(n, [user(text(n, 200))], "ok", session_id="s") for n in range(3)]
SOURCES = SAMPLES | {"weka": [WEKA], "mooncake": MOONCAKE, "compacted": COMPACTED}


@pytest.fixture
def run(capsys):
    def run(*args):
        code = main(list(map(str, args)))
        return code, *capsys.readouterr()

    return run


def inspected(run, path):
    code, out, _ = run("inspect", path, "--json")
    assert code == 0
    return json.loads(out)


def structure_of(path):
    """Return each request's lengths, agent and edges, and its shared prefix with every other."""
    trees = list(TraceSet(str(path)).trees())
    requests = [request for tree in trees for request in tree.requests]
    return (
        [(tree.arrival_s, [agent.parent for agent in tree.agents], edges(tree)) for tree in trees],
        [(request.agent, request.input_tokens, request.output_tokens) for request in requests],
        [common_prefix(a.blocks, b.blocks) for a in requests for b in requests],
    )


def test_inspect_counts_a_worked_example(run, tmp_path):
    summary = inspected(run, write(tmp_path, [WEKA]))
    counts = ("sessions", "requests", "subagents", "background_subagents", "input_tokens")
    assert [summary[name] for name in counts] == [1, 6, 2, 1, 64]
    assert summary["ideal_hit"] == {"rate": 9 / 16, "hit_blocks": 9, "blocks": 16}
    think_s = summary["distributions"]["think_s"]
    assert (think_s["min"], think_s["max"], summary["distributions"]["fan_out"]["max"]) == (2, 3, 2)


def test_inspect_draws_spawns_and_joins(run, tmp_path):
    _, out, _ = run("inspect", "--trace", write(tmp_path, [WEKA]))
    assert out.splitlines()[-7:] == [
        "|- request 1 at 0.0 s: 8 in, 2 out",
        "|  |- X: joined by request 3",
        "|  |  `- requests 1-2 at 3.0 s: 8 to 12 in, 4 out",
        "|  `- Y: background",
        "|     `- request 1 at 4.0 s: 8 in, 2 out",
        "|- request 2 at 5.0 s: 12 in, 2 out",
        "`- request 3 at 9.0 s: 16 in, 2 out",
    ]


def test_inspect_lists_every_problem_with_its_line(tmp_path):
    path = write(tmp_path, [{"requests": [{"in": -1, "out": 1}]}, WEKA, {"requests": [{"in": 1}]}])
    done = treeplay("inspect", path)
    assert done.returncode == 2
    assert re.findall(r"trace.jsonl:(\d)", done.stderr) == ["1", "3"]
    assert "small" in done.stdout


@pytest.mark.slow
def test_inspect_gives_the_published_totals_of_the_public_traces(run):
    summary = inspected(run, public_trace("weka-607.jsonl.zst"))
    assert (summary["requests"], summary["input_tokens"]) == (42_568, 5_213_984_019)
    assert summary["ideal_hit"]["hit_blocks"] == 78_477_655


@pytest.mark.parametrize("name", SOURCES)
def test_a_converted_trace_loads_back_the_same(run, tmp_path, name):
    source, out = write(tmp_path, SOURCES[name]), tmp_path / "out.jsonl"
    assert run("convert", source, out)[0] == 0
    assert inspected(run, out)["format"] == "weka"
    assert structure_of(out) == structure_of(source)


@pytest.mark.parametrize(
    ("rows", "marks"),
    [
        (SHAREGPT, [(True, True), (True, True), "ids"]),
        ([{"prompt": "Why?", "output_tokens": 9}], [(True, False), "ids"]),
        ([{"input_tokens": 700, "output_tokens": 9}], [(False, False), "counts"]),
    ],
)
def test_convert_keeps_the_marks_of_what_was_estimated(run, tmp_path, rows, marks):
    run("convert", write(tmp_path, rows), tmp_path / "once")
    run("convert", tmp_path / "once", tmp_path / "twice")
    for name in ("once", "twice"):
        [tree] = TraceSet(str(tmp_path / name)).trees()
        lengths = [(r.is_input_estimated, r.is_output_estimated) for r in tree.requests]
        assert [*lengths, tree.sharing] == marks


@pytest.mark.parametrize(("suffix", "magic"), [("gz", b"\x1f\x8b"), ("zst", b"\x28\xb5")])
def test_convert_compresses_by_suffix(run, tmp_path, suffix, magic):
    source, out = write(tmp_path, DAG), tmp_path / f"out.jsonl.{suffix}"
    run("convert", source, "--out", out)
    assert out.read_bytes().startswith(magic)
    assert structure_of(out) == structure_of(source)


def test_what_convert_writes_does_not_depend_on_the_words_or_names(run, tmp_path):
    rows = [row | {"session_id": "alice"} for row in LOG]
    reworded = (
        json.dumps(rows).replace("rules", "xyzzy").replace("Ann", "Eve").replace("alice", "b")
    )
    for name, source in (("a", rows), ("b", json.loads(reworded.replace("private-", "")))):
        assert run("convert", write(tmp_path, source), tmp_path / name)[0] == 0
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()


def test_convert_counts_with_a_tokenizer(run, tmp_path):
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate("abcdefghijklmnopqrstuvwxyz ")}}
    letters = write(
        tmp_path, [{"version": "1.0", "model": model | {"merges": []}}], "tokenizer.json"
    )
    run("convert", write(tmp_path, SHAREGPT), tmp_path / "out", "--tokenizer", letters)
    requests = json.loads((tmp_path / "out").read_text())["requests"]
    assert [(r["in"], r["out"], len(r["hash_ids"])) for r in requests] == [
        (400, 160, 6),
        (800, 28, 12),
    ]


def test_convert_never_overwrites(run, tmp_path):
    source = write(tmp_path, DAG)
    before = source.read_text()
    code, _, errors = run("convert", source, source)
    assert (code, source.read_text()) == (2, before)
    assert "already exists" in errors


@pytest.mark.parametrize(
    "rows", [[WEKA, {"requests": []}], [{"x": 1}, WEKA], [*SHAREGPT, {"x": 1}]]
)
def test_a_malformed_trace_leaves_no_file_unless_it_may_be_skipped(run, tmp_path, rows):
    source, out = write(tmp_path, rows), tmp_path / "out.jsonl"
    assert run("convert", source, out)[0] == 2
    assert list(tmp_path.iterdir()) == [source]
    code, _, errors = run("convert", source, out, "--skip-malformed")
    assert (code, errors.count(": malformed:"), len(out.read_text().splitlines())) == (0, 1, 1)


def test_the_documented_command_makes_the_example(run, tmp_path):
    docs = (ROOT / "examples" / "README.md").read_text().replace("\\\n", "")
    flags = re.search(r"treeplay synth --out examples/agentic.jsonl (.*)", docs)[1]
    run("synth", "--out", tmp_path / "example.jsonl", *shlex.split(flags))
    assert (tmp_path / "example.jsonl").read_bytes() == EXAMPLE.read_bytes()


def test_synth_keeps_to_its_parameters_and_a_fit_finds_them_again(run, tmp_path):
    made, fitted = tmp_path / "made.jsonl", tmp_path / "fitted.jsonl"
    flags = "--max-context 16k --turns 12 --subagents 3 --subagent-turns 4 --osl 50 --think-time 2s"
    run("synth", "--out", made, "--sessions", 200, *flags.split())
    run("synth", "--out", fitted, "--sessions", 200, "--fit", made)
    summaries = [inspected(run, path) for path in (made, fitted)]
    for summary in summaries:
        spread = summary["distributions"]
        assert spread["output_tokens"]["p50"] == pytest.approx(50, rel=0.1)
        assert spread["think_s"]["p50"] == pytest.approx(2, rel=0.15)
        assert spread["session_subagents"]["mean"] == pytest.approx(3, rel=0.25)
    assert summaries[1]["ideal_hit"]["rate"] == pytest.approx(
        summaries[0]["ideal_hit"]["rate"], abs=0.02
    )


@pytest.mark.parametrize("name", SOURCES)
def test_synth_fits_a_trace_set_of_any_format_however_small(run, tmp_path, name):
    run(
        "synth", "--out", tmp_path / "out", "--sessions", 5, "--fit", write(tmp_path, SOURCES[name])
    )
    assert inspected(run, tmp_path / "out")["sessions"] == 5


def test_a_rare_problem_is_printed_after_many_that_share_a_remedy(run, tmp_path):
    negative = [{"id": f"t{n}", "requests": [{"in": -n, "out": 1}]} for n in range(1, 9)]
    code, _, errors = run("inspect", write(tmp_path, [WEKA, *negative, {"requests": []}]))
    assert (code, errors.count("in is -"), errors.count("the trace has no request")) == (2, 5, 1)
    assert "and 3 more like that (malformed): set it to a whole number" in errors
