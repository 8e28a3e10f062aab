"""Read profiles, and reduce them to a time for each kernel."""

import gzip
import json

import pytest

from tests.profiles.written import (
    ALL_REDUCE,
    ATTENTION,
    DECODE,
    MATMUL,
    event,
    events_of,
    write,
    write_ranks,
)
from treeplay.errors import InputError
from treeplay.profiles import timeline
from treeplay.profiles.table import read_tables

STEP = [(ATTENTION, 100), (MATMUL, 300), (MATMUL, 200)]


@pytest.fixture
def tables(tmp_path):
    def read(events):
        found = read_tables(write(tmp_path / "profile.json", events))
        return {table.phase: table for table in found}

    return read


def times_of(table, rank=0):
    return dict(zip(table.names, table.ranks[rank].us, strict=True))


def test_times_are_for_one_step(tables):
    table = tables(events_of([(DECODE, STEP)] * 5, idle_us=40))["decode"]
    [rank] = table.ranks
    assert (table.size, rank.steps, rank.busy_us, rank.idle_us) == (4, 5, 600, 40)
    assert (times_of(table), rank.calls) == ({ATTENTION: 100, MATMUL: 500}, [1, 2])


def test_a_kernel_belongs_to_the_step_that_launched_it(tables):
    prefill = "step[EXTEND bs=1 toks=512]", [(ATTENTION, 5000)]
    found = tables(events_of([prefill, prefill, (DECODE, STEP), (DECODE, STEP)], lag_us=6000))
    assert times_of(found["decode"]) == {ATTENTION: 100, MATMUL: 500}
    assert (found["prefill"].size, times_of(found["prefill"])) == (1024, {ATTENTION: 10_000})


def test_the_gpus_copies_of_a_step_mark_are_no_steps(tables):
    copies = [event("gpu_user_annotation", DECODE, 1000 + us, 600) for us in (1, 2, 601, 602)]
    assert tables(events_of([(DECODE, STEP)] * 2) + copies)["decode"].ranks[0].steps == 2


@pytest.mark.parametrize(("draft", "verify"), [("DRAFT", "VERIFY"), ("DECODE", "TARGET_VERIFY")])
def test_a_draft_models_passes_are_part_of_a_decode_step(tables, draft, verify):
    drafting = f"step[{draft} bs=4]", [("draft", 10)]
    steps = [(f"step[{verify} bs=4]", STEP), drafting, drafting] * 3
    assert times_of(tables(events_of(steps))["decode"])["draft"] == 20


@pytest.mark.parametrize(
    ("mark", "phase", "size"),
    [
        ("execute_context_0(0)_generation_32(32)", "decode", 32),
        ("execute_context_1(888)_generation_3(3)", "prefill", 2 * 888),
        (
            "execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk55sqsq32sqsk55)",
            "decode",
            32,
        ),
        ("ProfilerStep#6", "step", None),
    ],
)
def test_the_marks_of_vllm_and_of_torch_are_steps(tables, mark, phase, size):
    table = tables(events_of([(mark, STEP)] * 2))[phase]
    assert (table.size, table.ranks[0].steps) == (size, 2)


def test_a_profile_without_marks_counts_as_a_whole(tables):
    assert tables(events_of([(None, STEP)] * 3))["whole"].ranks[0].busy_us == 1800


def test_kernels_on_two_streams_are_busy_once(tables):
    kernels = [event("kernel", MATMUL, 10, 100), event("kernel", ATTENTION, 60, 100)]
    [rank] = tables([event("user_annotation", DECODE, 0, 1), *kernels])["decode"].ranks
    assert (rank.busy_us, rank.us) == (150, [100, 100])


def test_the_pause_while_the_profiler_starts_is_not_the_idle_time(tables):
    first, *rest = events_of([(DECODE, [(MATMUL, 100)])] * 6, idle_us=10)
    for each in rest[2:]:
        each["ts"] += 5000
    assert tables([first, *rest])["decode"].ranks[0].idle_us == 10


def test_ranks_that_take_turns_to_be_late_wait_and_do_not_communicate(tmp_path):
    [table] = read_tables(write_ranks(tmp_path, [[100, 400], [300, 100]], transfer_us=50))
    assert [times_of(table, rank)[ALL_REDUCE] for rank in (0, 1)] == [100, 100]
    assert [(rank.busy_us, rank.waiting_us) for rank in table.ranks] == [(600, 200), (500, 300)]


def test_ranks_that_were_profiled_for_unequal_times_still_pair_their_calls(tmp_path):
    for rank, (work_us, steps) in enumerate([((100, 300), 5), ((300, 100), 4)]):
        kernels = [each for us in work_us for each in ((MATMUL, us), (ALL_REDUCE, 350 - us))]
        write(tmp_path / f"rank{rank}.json", events_of([(DECODE, kernels)] * steps))
    [table] = read_tables(tmp_path)
    assert [rank.waiting_us for rank in table.ranks] == [200, 200]
    assert times_of(table, 1)[ALL_REDUCE] == 100


@pytest.mark.parametrize("name", ["worker{group}-TP-{rank}.json", "id-TP-{rank}-DP-{group}.json"])
def test_ranks_of_other_workers_and_replicas_are_not_waited_for(tmp_path, name):
    for group, us in enumerate([100, 300]):
        for rank in (0, 1):
            events = events_of([(DECODE, [(ALL_REDUCE, us)])] * 3)
            write(tmp_path / name.format(group=group, rank=rank), events)
    [table] = read_tables(tmp_path)
    assert sorted(rank.us[0] for rank in table.ranks) == [100, 100, 300, 300]


def test_the_steps_of_a_batch_that_drains_are_left_out(tables):
    table = tables(events_of([(DECODE, STEP)] * 5 + [("step[DECODE bs=1]", [("gemv", 9)])]))[
        "decode"
    ]
    assert (table.size, times_of(table)) == (4, {ATTENTION: 100, MATMUL: 500})


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: json.dumps(json.loads(text)["traceEvents"], indent=1).encode(),
        lambda text: text.replace(b"cudaLaunchKernel", b"caf\xe9"),
        lambda text: text.replace(b'"pid": 0', b'"pid": 18446744073709551615'),
        gzip.compress,
    ],
    ids=["a BOM", "a bare list", "invalid UTF-8", "a huge integer", "gzip with no suffix"],
)
def test_a_profile_reads_the_same_however_it_was_saved(tmp_path, save):
    clean = write(tmp_path / "clean.json", events_of([(DECODE, STEP)] * 2))
    (other := tmp_path / "other.json").write_bytes(save(clean.read_bytes()))
    assert read_tables(other) == read_tables(clean)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "cut short or is not JSON"),
        (gzip.compress(json.dumps(events_of([(DECODE, STEP)] * 9)).encode())[:-40], "cut short"),
        (b'{"rows": []}', "holds no trace events"),
        (b'[{"ph": "X", "cat": "kernel", "name": "k"}]', "without a name or a time"),
        (json.dumps([event("cpu_op", "aten::mm", 1, 1)]).encode(), "holds no GPU kernels"),
        (json.dumps([event("kernel", "k", 1, 1, pid=gpu) for gpu in (0, 1)]).encode(), "2 GPUs"),
    ],
    ids=["empty", "truncated", "other JSON", "no time", "CPU only", "merged"],
)
def test_a_bad_profile_is_named_with_its_problem(tmp_path, content, problem):
    (path := tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.json.*{problem}"):
        read_tables(path)


def test_a_folder_of_two_captures_is_refused(tmp_path):
    for name in ("monday", "tuesday"):
        write(tmp_path / f"{name}-TP-0.trace.json.gz", events_of([(DECODE, STEP)]))
    with pytest.raises(InputError, match="several profiles of TP-0"):
        read_tables(tmp_path)


def test_the_limit_counts_the_bytes_after_decompression(tmp_path, monkeypatch):
    path = write(tmp_path / "large.json.gz", events_of([(DECODE, STEP)] * 500))
    monkeypatch.setattr(timeline, "MAX_PROFILE_BYTES", 2 * path.stat().st_size)
    with pytest.raises(InputError, match="which is the limit; profile fewer steps"):
        read_tables(path)
