"""These tests check the digests of the traces that a run read, and its waits for traces."""

import gzip
import json
import os
import threading
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.metrics.runs import any_result, changed
from tests.support import as_json
from treeplay.errors import InputError
from treeplay.experiments.execution.resume import check_unchanged
from treeplay.metrics.run import Run
from treeplay.metrics.sweep import Sweep
from treeplay.replay import digests, provenance
from treeplay.replay.sampling import read_ahead
from treeplay.replay.sampling.read_ahead import TraceWaits
from treeplay.replay.sampling.sampler import TraceSampler, open_trace_set
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.folder import FolderWriter
from treeplay.store.state import State, Window
from treeplay.verdict import match

LIMITED = "the client limited the run: "


def sessions(count, changed_at=None):
    """Return sessions of 50 requests each, so that the fingerprint covers the first 20."""
    return [
        {"id": f"s{n}", "requests": [{"in": 70, "out": 3 if n == changed_at else 2}] * 50}
        for n in range(count)
    ]


def chat(words="good day", **fields):
    return [{"messages": [{"role": "user", "content": words}], "max_tokens": 5} | fields]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def settings_of(path, rows, **flags):
    path.write_bytes(rows if isinstance(rows, bytes) else lines(rows))
    return Settings(trace=str(path), **flags)


def played(settings, plays=1):
    """Sample some plays, and return the workload at the start and the state at the end."""
    sampler, state = TraceSampler(settings, open_trace_set(settings), None), State("complete")
    workload = sampler.workload(None)
    sampler.report_to(state)
    list(islice(sampler.sample_with_read_ahead(), plays))
    return workload, state


def run_of(settings, plays=1):
    workload, state = played(settings, plays)
    workload.traces = state.traces
    return Run(Path(), changed(any_result(), workload=as_json(workload)))


def resume(folder, old, new, plays=1):
    workload, state = played(old, plays)
    FolderWriter(folder, provenance.manifest(old, Secrets(), None, workload)).close(state)
    new = new()
    replayer = SimpleNamespace(secrets=Secrets(), trace_set=open_trace_set(new))
    check_unchanged([folder], lambda _: new, replayer)


OTHER_CONTENT = [
    (chat(), chat("nice day")),
    (chat(temperature=0), chat(temperature=1)),
    (chat(), chat(top_p=0.5)),
    (sessions(25), sessions(25, changed_at=24)),
    (sessions(25), sessions(26)),
    (sessions(25), sessions(24)),
]


@pytest.mark.parametrize(("old", "new"), OTHER_CONTENT)
def test_other_content_is_another_workload(old, new, tmp_path):
    trace = tmp_path / "trace.jsonl"
    runs = [run_of(settings_of(trace, rows)) for rows in (old, new)]
    with pytest.raises(InputError, match="the content of --trace"):
        match.check_comparable(runs)
    assert Sweep(Path(), runs).warnings == ["the runs differ in the content of --trace"]
    with pytest.raises(InputError, match="--trace holds other sessions"):
        resume(tmp_path / "run", settings_of(trace, old), lambda: settings_of(trace, new))


def test_a_large_trace_set_is_checked_as_far_as_it_was_played(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_LOOK_AHEAD_BYTES", 0)
    old = settings_of(tmp_path / "old", sessions(60))
    new = settings_of(tmp_path / "new", sessions(60, changed_at=44))
    assert played(old)[0].traces.count == 20
    match.check_comparable([run_of(old, 46), run_of(old, 60)])
    with pytest.raises(InputError, match="within its first 46 traces"):
        match.check_comparable([run_of(old, 46), run_of(new, 60)])
    resume(tmp_path / "same", old, lambda: old, plays=45)
    with pytest.raises(InputError, match="other sessions"):
        resume(tmp_path / "other", old, lambda: new, plays=45)


@pytest.mark.parametrize("rows", [chat(top_p=1, seed=2), sessions(22)])
@pytest.mark.parametrize(
    "save",
    [
        lambda rows: gzip.compress(lines(rows)),
        lambda rows: lines(rows).replace(b"\n", b"\r\n"),
        lambda rows: json.dumps(rows, indent=1, sort_keys=True).encode(),
    ],
)
def test_the_same_sessions_saved_in_another_way_are_the_same_workload(save, rows, tmp_path):
    old, new = settings_of(tmp_path / "a", rows), settings_of(tmp_path / "b", save(rows))
    match.check_comparable([run_of(old), run_of(new)])
    resume(tmp_path / "run", old, lambda: new)


def test_the_text_of_a_corpus_is_known_to_its_end(tmp_path):
    words = " ".join(f"word{n}" for n in range(900))
    for name, text in {"a": words, "moved": words, "b": f"{words} more"}.items():
        (tmp_path / name).write_text(text)
    old, moved, new = (
        Settings(isl=9, osl=2, corpus=str(tmp_path / n)) for n in ("a", "moved", "b")
    )
    resume(tmp_path / "same", old, lambda: moved)
    with pytest.raises(InputError, match="--corpus holds other text"):
        resume(tmp_path / "other", old, lambda: new)
    with pytest.raises(InputError, match="the content of --corpus"):
        match.check_comparable([run_of(old), run_of(new)])


def test_only_what_changes_the_load_or_its_verdict_blocks_resuming(tmp_path):
    old = settings_of(tmp_path / "trace", chat())
    free = {"scrape_interval": 5.0, "show_env": ("A",), "workers": 3, "warmup_timeout": 9.0}
    resume(tmp_path / "a", old, lambda: replace(old, **free))
    with pytest.raises(InputError, match=r"--seed was 42 and is now 1; --slo was \{\}"):
        resume(tmp_path / "b", old, lambda: replace(old, seed=1, slo={"ttft_p90_ms": 1.0}))


def test_a_run_stored_before_a_switch_that_is_on_by_default_had_it_on(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(Settings):
        warm_start: bool = True

    monkeypatch.setattr(match, "Settings", Later)
    old, on, off = (
        Run(Path(), changed(any_result(), workload__parts=parts))
        for parts in ({}, {"warm_start": True}, {"warm_start": False})
    )
    match.check_comparable([old, on])
    with pytest.raises(InputError, match="--warm-start is true against false"):
        match.check_comparable([old, off])


def test_skipped_traces_are_counted_among_those_read(tmp_path):
    rows = [{"requests": [{"in": 900 if n % 3 == 0 else 70, "out": 2}] * 100} for n in range(30)]
    settings = settings_of(tmp_path / "trace", rows, max_context=100, once=True)
    sampler = TraceSampler(settings, open_trace_set(settings), None)
    skipped = sampler.left_out["too_long"]
    assert (skipped.count, skipped.of_read) == (5, 15)
    list(sampler.sampled_trees())
    assert (skipped.count, skipped.of_read) == (10, 30)


def test_a_trace_set_that_is_read_at_once_is_not_read_again_for_each_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr("treeplay.replay.sampling.sampler._MAX_CACHED_REQUESTS", 2)
    rows = [{"input_length": 9, "output_length": 2}] * 5
    settings = settings_of(tmp_path / "trace", rows)
    trace_set = open_trace_set(settings)
    passes, trees = [], trace_set.trees
    monkeypatch.setattr(trace_set, "trees", lambda: passes.append(1) or trees())
    epochs = [
        epoch for epoch, _ in islice(TraceSampler(settings, trace_set, None).sampled_trees(), 11)
    ]
    assert (epochs, len(passes)) == ([0] * 5 + [1] * 5 + [2], 1)


@pytest.mark.parametrize(
    ("duration", "start_ns", "waits_s", "problems", "notes"),
    [
        (10, 0, [0.2], 0, 0),
        (10, 0, [3], 1, 0),
        (10, 0, [0.01] * 50, 1, 0),
        (3600, 0, [3], 0, 1),
        (10, None, [3], 0, 1),
        (None, 0, [3], 1, 0),
        (None, 0, [3] + [0] * 400, 0, 1),
    ],
)
def test_waits_count_against_the_window(duration, start_ns, waits_s, problems, notes):
    state = State(window=Window(start_ns))
    waits = TraceWaits(Settings(duration=duration), state, None)
    for now_s, waited_s in enumerate(waits_s):
        waits.note(waited_s, now_s)
    assert (len(state.problems), len(state.notes)) == (problems, notes)
    assert all(problem.startswith(LIMITED) for problem in state.problems)


def test_a_pipe_that_stays_silent_makes_the_run_client_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "_MIN_TIMEOUT_S", 0.3)
    os.mkfifo(pipe := tmp_path / "pipe")
    is_over = threading.Event()

    def feed():
        with pipe.open("wb") as file:
            file.write(lines(sessions(21)) + b" " * 2**18)  # A pipe is read in whole chunks.
            file.flush()
            is_over.wait()

    threading.Thread(target=feed, daemon=True).start()
    try:
        [problem] = played(Settings(trace=str(pipe), duration=10), plays=99)[1].problems
    finally:
        is_over.set()
    assert problem.startswith(LIMITED) and "save it to a file" in problem
