"""Operations on runs give the same answers as operations on plain lists."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from treeplay.traces import blocks
from treeplay.traces.read.ids import IdSpace, SeenIds
from treeplay.traces.read.json_rows import decode_rows

seeded = settings(derandomize=True, deadline=None, database=None)
id_range = st.builds(range, st.sampled_from([0, 1, 3, 1020, 1022]), st.sampled_from([2, 5, 1030]))
id_list = st.lists(id_range, max_size=4).map(lambda parts: [i for p in parts for i in p[:12]])
id_lists = st.lists(id_list, max_size=8)


def shared(left, right):
    return max(size for size in range(len(left) + 1) if left[:size] == right[:size])


@seeded
@given(id_list, id_list, st.integers(0, 20))
def test_length_head_and_common_prefix(left, right, size):
    runs = blocks.to_ranges(left)
    assert (list(blocks.to_ids(runs)), blocks.length(runs)) == (left, len(left))
    assert blocks.head(runs, size) == blocks.to_ranges(left[:size])
    assert blocks.common_prefix(runs, blocks.to_ranges(right)) == shared(left, right)


@seeded
@given(id_lists)
def test_the_prefix_index_finds_the_longest_match_and_its_owner(lists):
    index = blocks.PrefixIndex()
    for number, ids in enumerate(lists):
        matched, owner = index.match(blocks.to_ranges(ids))
        assert matched == max((shared(ids, other) for other in lists[:number]), default=0)
        assert shared(ids, owner or []) == matched
        index.add(blocks.to_ranges(ids), ids)


@seeded
@given(id_lists)
def test_seen_ids_count_the_leading_ids_of_a_set(lists):
    seen, plain = SeenIds(), set()
    for ids in lists:
        leading = next((i for i, block in enumerate(ids) if block not in plain), len(ids))
        assert seen.add(blocks.to_ranges(ids)) == leading
        plain.update(ids)


@seeded
@given(id_lists, st.sampled_from([None, 1]))
def test_lists_read_from_their_differences_equal_the_lists_written(lists, indent):
    text = json.dumps({"requests": [{"hash_ids": ids} for ids in lists]}, indent=indent)
    (row,) = decode_rows(iter([text.encode()]), "f")
    read = [IdSpace(global_ids=False).read(request) for request in row.objects("requests")]
    assert read == [blocks.to_ranges(ids) for ids in lists]
