import json

import pytest

from tests.support import public_trace
from tests.traces.weka_examples import edges, ideal_hit
from treeplay.traces.blocks import to_ids
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.trace_set import TraceSet


def read(tmp_path, *rows, **options):
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return list(TraceSet(str(path), ReadOptions(**options)).trees())


def row(timestamp, ids, tokens=1100, **more):
    lengths = {"input_length": tokens, "output_length": 7}
    return {"timestamp": timestamp, "hash_ids": ids, **lengths, **more}


def test_rows_are_sorted_by_arrival_and_share_ids_across_the_file(tmp_path):
    first, second = read(tmp_path, row(3500, [1, 2, 9]), row(1000, [1, 2, 3]))
    assert (first.arrival_s, second.arrival_s, first.block_size) == (0, 2.5, 512)
    assert first.global_ids and list(to_ids(second.requests[0].blocks)) == [1, 2]
    assert ideal_hit(second) == (2, 3)


def test_a_session_id_chains_turns_by_timestamp_or_delay(tmp_path):
    session, other = read(
        tmp_path,
        row(1000, [1], session_id="a"),
        row(2000, [2], session_id="b"),
        row(4000, [1, 3], session_id="a"),
        row(None, [1, 3], session_id="a", delay=500),
    )
    assert (session.trace_id, other.trace_id) == ("a", "b")
    assert edges(session) == [[], [(0, 3, "ended")], [(1, 0.5, "ended")]]


def lengths(tree):
    return [request.input_tokens for request in tree.requests]


def test_turns_that_hold_only_their_new_tokens_get_their_history(tmp_path):
    turns = [(4096, list(range(8))), (512, [8]), (512, [9])]
    rows = [
        row(None, ids, tokens, session_id=name, output_length=100)
        for name in "ab"
        for tokens, ids in turns
    ]
    note, first, second = read(tmp_path, *rows)
    assert (note.reason, note.origin[-2:]) == ("note", ":2")
    assert lengths(first) == lengths(second) == [4096, 4708, 5320]
    # Each turn repeats the whole blocks before it, and the sessions share only their first prompt.
    assert [r.recorded_hit_blocks for r in first.requests] == [0, 8, 9]
    assert [r.recorded_hit_blocks for r in second.requests] == [8, 8, 9]


def test_one_compaction_does_not_make_whole_prompts_add_up(tmp_path):
    turns = [(1024, [1, 2]), (1536, [1, 2, 3]), (512, [4])]
    (tree,) = read(tmp_path, *(row(None, ids, tokens, session_id="a") for tokens, ids in turns))
    assert lengths(tree) == [1024, 1536, 512]


@pytest.mark.parametrize("ids", [(None, None), ([1], [2])])
@pytest.mark.parametrize(
    ("mode", "second"), [("deltas_without_responses", 707), ("message_array_with_responses", 400)]
)
def test_turns_with_ambiguous_ids_are_refused_without_a_context_mode(tmp_path, ids, mode, second):
    first, last = row(0, ids[0], 300, session_id="a"), row(9, ids[1], 400, session_id="a")
    (refusal,) = read(tmp_path, first, last)
    assert refusal.reason == "malformed" and mode in refusal.message
    (tree,) = read(tmp_path, first | {"context_mode": mode}, last)
    assert lengths(tree) == [300, second]


def test_bailian_chains_by_parent_and_counts_seconds_and_16_token_blocks(tmp_path):
    chat, other = read(
        tmp_path,
        row(9, [1, 2, 3], 48, chat_id=7, parent_chat_id=5, turn=3),
        row(1, [1], 16, chat_id=0, parent_chat_id=-1, turn=1),
        row(2, [4], 16, chat_id=1, parent_chat_id=-1, turn=1),
        row(4, [1, 2], 32, chat_id=5, parent_chat_id=0, turn=2),
    )
    assert (chat.block_size, other.arrival_s) == (16, 1)
    assert edges(chat) == [[], [(0, 3, "ended")], [(1, 5, "ended")]]


def test_a_row_that_lacks_its_chat_id_keeps_the_units_of_the_file(tmp_path):
    (chat,) = read(tmp_path, row(1, [1], 16, chat_id=0), row(4, [1, 2], 32, parent_chat_id=0))
    assert (chat.requests[1].recorded_s, chat.requests[1].blocks) == (3, ((1, 2),))


def test_more_ids_than_blocks_asks_for_the_block_size(tmp_path):
    (skipped,) = read(tmp_path, row(0, [1, 2, 3, 4], 256))
    assert "--block-size" in skipped.message
    (tree,) = read(tmp_path, row(0, [1, 2, 3, 4], 256), block_size=64)
    assert tree.requests[0].blocks == ((1, 4),)


def test_the_public_sample_keeps_every_row():
    path = public_trace("mooncake-300.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    trees = list(TraceSet(str(path)).trees())
    assert [(tree.arrival_s, tree.requests[0].input_tokens) for tree in trees] == [
        (row["timestamp"] / 1000, row["input_length"]) for row in rows
    ]
