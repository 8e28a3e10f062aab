"""These helpers provide tokenizers for the prompt tests, and model a server's prefix cache."""

import json
import re
from array import array
from bisect import bisect_left
from collections import Counter
from functools import cache

import numpy as np
import tokenizers

from treeplay.traces.blocks import to_ranges
from treeplay.traces.model import Agent, Layout, Request, Tree
from treeplay.traces.text.grammar import generate
from treeplay.traces.text.prompt import describe, marker


def write_tiny_bpe(folder, **settings):
    """Write a byte-level BPE tokenizer that knows the 1,500 commonest words of a sample."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    vocabulary = [*map(chr, printable), *map(chr, range(256, 256 + 256 - len(printable)))]
    merges = {}
    for word, _ in Counter(re.findall(" ?[a-z]+| +", generate(0, 100_000))).most_common(1500):
        word = word.replace(" ", "Ġ")
        merges |= {word[: end + 1]: f"{word[:end]} {word[end]}" for end in range(1, len(word))}
    ranked = sorted(merges, key=lambda token: (token[0] != "Ġ", -len(token)))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {
        "type": "BPE",
        "vocab": {token: i for i, token in enumerate(vocabulary + ranked)},
        "merges": [merges[token] for token in ranked],
    }
    content = {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(content | settings))
    return folder


def encoder(path):
    """Return a function from text to token ids that does not use the code under test."""
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def tree_of(ids, tail=0, block_size=64, layout=None, trace_id="t", global_ids=False):
    """Return a tree with one request."""
    tokens = len(ids) * block_size + tail
    request = Request(0, 0.0, tokens, 1, blocks=to_ranges(ids), layout=layout or Layout())
    return Tree(trace_id, "test:1", block_size, [Agent("root")], [request], global_ids)


def messages_of(renderer, tree, index=0, seed=1, mark=""):
    return json.loads(b"".join(renderer.messages(describe(tree, index, seed, mark))))


def text_of(renderer, tree, index=0, seed=1, mark=""):
    return json.loads(b"".join(renderer.prompt(describe(tree, index, seed, mark))))


def serve(renderer, trees, encode):
    """Send the prompts as ChatML through an unlimited prefix cache.

    Return the recorded lengths, the actual lengths, the actual hit rate and the recorded hit rate.
    """
    opening, closing = array("i", [-1]).tobytes(), array("i", [-2]).tobytes()
    recorded_tokens, actual_tokens = [], []
    reused = served = recorded_hits = recorded = 0
    for tree in trees:
        ids = cache(lambda text: array("i", encode(text)).tobytes())
        seen = []
        for index, request in sorted(enumerate(tree.requests), key=lambda r: r[1].recorded_s):
            messages = messages_of(renderer, tree, index, mark=marker("salt", tree.trace_id))
            turns = (opening + ids(f"{m['role']}\n{m['content']}") + closing for m in messages)
            prompt = ids("\n").join([*turns, opening + ids("assistant\n")])
            at = bisect_left(seen, prompt)
            reused += max((_shared(prompt, o) for o in seen[max(at - 1, 0) : at + 1]), default=0)
            seen.insert(at, prompt)
            served += len(prompt) // 4
            recorded_tokens.append(request.input_tokens)
            actual_tokens.append(sum(len(ids(m["content"])) // 4 for m in messages))
            recorded_hits += request.recorded_hit_blocks
            recorded += request.recorded_blocks
    return (
        np.array(recorded_tokens),
        np.array(actual_tokens),
        reused / served,
        recorded_hits / recorded,
    )


def _shared(left, right):
    tokens = min(len(left), len(right)) // 4
    differs = np.frombuffer(left, "i", tokens) != np.frombuffer(right, "i", tokens)
    return int(differs.argmax()) if differs.any() else tokens
