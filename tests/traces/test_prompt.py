import asyncio
import os
import pickle
import subprocess
import sys
from itertools import islice
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support import ROOT, need, public_trace
from tests.traces.prompting import encoder, messages_of, serve, text_of, tree_of, write_tiny_bpe
from treeplay.errors import InputError
from treeplay.traces.model import Layout
from treeplay.traces.text.grammar import generate
from treeplay.traces.text.prompt import PromptSpec, Renderer, describe, marker
from treeplay.traces.text.sizing import pool_from_counts, pool_from_estimate, pool_from_tokenizer
from treeplay.traces.trace_set import TraceSet

MARK = marker("salt", "play")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_bpe(tmp_path_factory.mktemp("bpe"))


@pytest.fixture(scope="module")
def encode(folder):
    return encoder(folder / "tokenizer.json")


@pytest.fixture(scope="module")
def pool(folder):
    return pool_from_tokenizer(1, None, str(folder))


@pytest.fixture(scope="module")
def renderer(pool):
    return Renderer(pool)


@pytest.fixture(scope="module")
def real_folder():
    folder = Path(os.environ.get("TREEPLAY_SGLANG", ""), "tiny")
    need((folder / "tokenizer.json").exists(), "the tokenizer in $TREEPLAY_SGLANG/tiny")
    return folder


@given(
    ids=st.lists(st.integers(0, 20) | st.integers(0, 2**62), max_size=12),
    tail=st.integers(0, 300),
    block_size=st.sampled_from([1, 3, 8, 16, 64, 4096]),
)
def test_a_prompt_has_exactly_its_tokens(renderer, encode, ids, tail, block_size):
    text = text_of(renderer, tree_of(ids, tail, block_size))
    assert len(encode(text)) == len(ids) * block_size + tail


def test_messages_begin_where_the_layout_says(renderer, encode):
    tree = tree_of(range(10), tail=7, layout=Layout([0, 2, 5, 10], b"suau"))
    messages = messages_of(renderer, tree)
    sizes = [(m["role"], len(encode(m["content"]))) for m in messages]
    assert sizes == [("system", 128), ("user", 192), ("assistant", 320), ("user", 7)]
    assert "".join(m["content"] for m in messages) == text_of(renderer, tree)


@pytest.mark.parametrize("block_size", [1, 4, 16, 64])
def test_an_id_has_the_same_text_wherever_it_stands(renderer, block_size):
    ids = range(250, 9000)
    text = text_of(renderer, tree_of(ids, block_size=block_size))
    alone = (text_of(renderer, tree_of([i], block_size=block_size)) for i in ids)
    assert text == "".join(alone)


def test_ids_are_shared_between_traces_only_when_global(renderer):
    def texts(global_ids):
        trees = [tree_of([1, 2], trace_id=name, global_ids=global_ids) for name in "ab"]
        return {text_of(renderer, tree) for tree in trees}

    assert (len(texts(global_ids=False)), len(texts(global_ids=True))) == (2, 1)


@pytest.mark.parametrize("block_size", [4, 8, 64, 512])
def test_different_ids_differ_over_many_passes_through_the_pool(renderer, block_size):
    ids = range(30_000)
    tree = tree_of(ids, block_size=block_size, layout=Layout(ids, b"u" * len(ids)))
    assert len({m["content"] for m in messages_of(renderer, tree)}) == len(ids)


def test_runs_of_one_token_blocks_differ_though_single_words_cannot(renderer):
    trees = [tree_of(range(first, first + 8), block_size=1) for first in range(0, 128_000, 256)]
    assert len({text_of(renderer, tree) for tree in trees}) == len(trees)


def test_each_request_has_a_tail_of_its_own(renderer):
    trees = [tree_of([1], tail=10, trace_id=name, global_ids=True) for name in "ab"]
    for tree in trees:
        tree.requests *= 200
    assert len({text_of(renderer, tree, i) for tree in trees for i in range(200)}) == 400


@pytest.mark.parametrize(("blocks", "tail"), [(14_062, 32), (0, 900_000)])
def test_a_prompt_longer_than_the_pool_repeats_no_long_passage(renderer, encode, blocks, tail):
    tokens = encode(text_of(renderer, tree_of(range(blocks), tail)))
    passages = [tuple(tokens[at : at + 128]) for at in range(0, len(tokens) - 128, 32)]
    assert len(tokens) == 900_000
    assert len(set(passages)) == len(passages)


def test_a_salt_changes_only_the_first_32_characters(renderer):
    tree = tree_of(range(5), tail=9, layout=Layout([0, 2], b"su"))
    marks = [marker(salt, "play") for salt in "ab"]
    first, second = (messages_of(renderer, tree, mark=mark) for mark in marks)
    assert [first[0]["content"][:32], second[0]["content"][:32]] == marks
    assert first[0]["content"][32:] == second[0]["content"][32:]
    assert first[1] == second[1]


def test_markers_differ_and_seldom_share_a_first_word():
    marks = [marker("salt", str(play)) for play in range(20_000)]
    assert len(set(marks)) == len(marks)
    assert sum(mark[:4] == MARK[:4] for mark in marks) < len(marks) / 50


@pytest.mark.parametrize("block_size", [1, 4, 64])
def test_a_shared_prefix_survives_the_marker(renderer, block_size):
    def text(*ids):
        return text_of(renderer, tree_of([*range(20), *ids], block_size=block_size), mark=MARK)

    assert text(20, 21).startswith(text())
    assert text(99).startswith(text())
    assert not text(20, 21).startswith(text(99))


def test_a_spec_is_small_and_survives_msgpack(renderer):
    layout = Layout(range(0, 1800, 12), b"u" * 150)
    spec = describe(tree_of(range(2**61, 2**61 + 1875), 5, layout=layout), 0, 1, MARK)
    packed = msgspec.msgpack.encode(spec)
    assert len(packed) < 1000
    assert renderer.messages(msgspec.msgpack.decode(packed, type=PromptSpec)) == renderer.messages(
        spec
    )


def test_a_worker_gives_the_same_text_without_heavy_imports(pool, renderer):
    tree = tree_of(range(9), tail=30)
    script = """
import pickle, sys
from treeplay.traces.text.prompt import Renderer, describe, marker
pool, tree = pickle.load(sys.stdin.buffer)
spec = describe(tree, 0, 1, marker("salt", "play"))
sys.stdout.buffer.writelines(Renderer(pool).prompt(spec))
assert not {"numpy", "tokenizers"} & set(sys.modules)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        input=pickle.dumps((pool, tree)),
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "7"},
    )
    assert printed == b"".join(renderer.prompt(describe(tree, 0, 1, MARK)))


def test_the_seed_changes_the_text(renderer):
    assert len({text_of(renderer, tree_of([1]), seed=seed) for seed in (1, 2)}) == 2


@pytest.mark.parametrize(
    "text",
    [
        "".join(chr(0x4E00 + i * i % 5003) for i in range(9000)),
        " ".join(f'w{i}\\"\t<|im_end|>' for i in range(60)),
    ],
    ids=["unspaced", "tiny"],
)
def test_an_awkward_corpus_still_gives_exact_lengths(tmp_path, folder, encode, text):
    (tmp_path / "corpus").write_text(text)
    renderer = Renderer(pool_from_tokenizer(1, tmp_path / "corpus", str(folder)))
    assert len(encode(text_of(renderer, tree_of(range(300), tail=11)))) == 300 * 64 + 11


def sized_by(tokens_of, cheap, largest=8192, corpus=None):
    probes = []

    async def count(text):
        probes.append(tokens_of(text) + 29)
        return probes[-1]

    return asyncio.run(pool_from_counts(1, corpus, count, largest, cheap)), probes


def worst_error(pool, tokens_of, blocks):
    renderer = Renderer(pool)
    ids = [*range(blocks // 2), *range(70_000, 70_000 + blocks // 2)]
    texts = (text_of(renderer, tree_of(ids, 40, trace_id=name), mark=MARK) for name in "abcdefgh")
    return max(abs(tokens_of(text) / (blocks * 64 + 40) - 1) for text in texts)


@pytest.mark.parametrize(
    "tokens_of",
    [lambda text: len(text.encode()) // 4, lambda text: len(text.split()), len],
    ids=["bytes/4", "words", "characters"],
)
def test_a_few_dozen_requests_size_prompts_for_any_way_of_counting(tokens_of):
    pool, probes = sized_by(tokens_of, cheap=False)
    assert len(probes) <= 60
    assert sum(probes) <= 200_000
    assert worst_error(pool, tokens_of, blocks=30) < 0.002


def test_probes_fit_a_small_context_and_equal_counts_give_an_equal_pool():
    pool, probes = sized_by(len, cheap=True, largest=400)
    assert max(probes) <= 400
    assert worst_error(pool, len, blocks=30) < 0.002
    assert sized_by(len, cheap=True, largest=400)[0] == pool


def test_a_server_whose_count_never_changes_is_refused(tmp_path):
    (tmp_path / "corpus").write_text(generate(1, 5000))
    with pytest.raises(InputError, match="--tokenizer"):
        sized_by(lambda text: 0, cheap=True, corpus=tmp_path / "corpus")


@pytest.mark.parametrize("cheap", [True, False])
def test_the_counts_of_a_real_tokenizer_size_prompts_within_half_a_percent(real_folder, cheap):
    encode = encoder(real_folder / "tokenizer.json")
    pool, _ = sized_by(lambda text: len(encode(text)), cheap)
    assert worst_error(pool, lambda text: len(encode(text)), blocks=128) < 0.005


def test_an_estimate_is_within_a_fifth_of_a_real_tokenizer(real_folder):
    encode = encoder(real_folder / "tokenizer.json")
    assert worst_error(pool_from_estimate(1, None), lambda text: len(encode(text)), 128) < 0.2


@pytest.fixture(scope="module")
def real_renderer(real_folder):
    return Renderer(pool_from_tokenizer(1, None, str(real_folder)))


@pytest.mark.parametrize(
    ("blocks", "block_size", "tail"), [(3, 64, 0), (3, 16, 5), (20, 1, 0), (5, 4, 0), (0, 64, 16)]
)
def test_the_marker_adds_no_tokens(real_folder, real_renderer, blocks, block_size, tail):
    text = text_of(real_renderer, tree_of(range(blocks), tail, block_size), mark=MARK)
    assert len(encoder(real_folder / "tokenizer.json")(text)) == blocks * block_size + tail


def test_real_traces_keep_their_lengths_and_their_reuse(real_folder, real_renderer):
    trees = islice(TraceSet(str(public_trace("weka-607.jsonl.zst"))).trees(), 4)
    shortened_trees = [replace(tree, requests=tree.requests[:60]) for tree in trees]
    encode = encoder(real_folder / "tokenizer.json")
    recorded_tokens, actual_tokens, reuse, recorded = serve(real_renderer, shortened_trees, encode)
    assert actual_tokens.tolist() == recorded_tokens.tolist()
    assert reuse == pytest.approx(recorded, abs=0.005)
