"""Measure what prompts cost, and how closely they follow real traces, by tokenizer and sizing.

usage: python -m benchmarks.prompts TRACES TOKENIZER... (hub names)
"""

import asyncio
import sys
import time
from itertools import islice

from huggingface_hub import hf_hub_download

from tests.traces.prompting import encoder, serve, text_of, tree_of
from treeplay.traces.model import Layout, Tree
from treeplay.traces.text.prompt import Renderer, describe, marker
from treeplay.traces.text.sizing import pool_from_counts, pool_from_estimate, pool_from_tokenizer
from treeplay.traces.trace_set import TraceSet

EVERY_NTH_TRACE = 30
SHORT_TOKENS = 5000
SHORT_IDS = [*range(26), *range(5000, 5026), *range(90_000, 90_026)]  # three runs, as is usual


def compare(name, trees):
    encode = encoder(hf_hub_download(name, "tokenizer.json"))

    async def count(text):
        return len(encode(text))

    ways = {
        "tokenizer": lambda: pool_from_tokenizer(42, None, name),
        "tokenize route": lambda: asyncio.run(pool_from_counts(42, None, count, 8192, True)),
        "requests": lambda: asyncio.run(pool_from_counts(42, None, count, 8192, False)),
        "estimate": lambda: pool_from_estimate(42, None),
    }
    for way, build in ways.items():
        started = time.process_time()
        pool = build()
        cpu_s = time.process_time() - started
        renderer = Renderer(pool)
        asked, counted, reuse, recorded = serve(renderer, trees, encode)
        worst = abs(counted / asked - 1).max()
        short = (tree_of(SHORT_IDS, SHORT_TOKENS % 64, trace_id=str(i)) for i in range(40))
        short_worst = max(abs(len(encode(text_of(renderer, t))) / SHORT_TOKENS - 1) for t in short)
        print(
            f"{name}, {way}: pool {cpu_s:.1f} CPU s, total {counted.sum() / asked.sum() - 1:+.3%},"
            f" worst prompt {worst:.2%}, worst of 40 short prompts {short_worst:.2%},"
            f" reuse {reuse:.2%} against {recorded:.2%}",
            flush=True,
        )


def time_rendering(rounds=1000):
    renderer = Renderer(pool_from_estimate(42, None))
    layout = Layout(range(0, 1800, 12), b"s" + b"ua" * 74 + b"u")
    tree = tree_of([*range(1000), *range(5000, 5874)], tail=64, layout=layout)
    spec = describe(tree, 0, 42, marker("salt", "play"))
    started = time.process_time()
    for _ in range(rounds):
        renderer.messages(spec)
    print(
        f"120,000 tokens in 150 messages: {(time.process_time() - started) / rounds * 1e6:.0f} us"
    )


if __name__ == "__main__":
    path, *names = sys.argv[1:]
    time_rendering()
    readable = (tree for tree in TraceSet(path).trees() if isinstance(tree, Tree))
    sample = list(islice(readable, 0, None, EVERY_NTH_TRACE))
    sizes = [request.input_tokens for tree in sample for request in tree.requests]
    print(f"{len(sample)} traces, {len(sizes)} requests of {min(sizes)} to {max(sizes)} tokens")
    for name in names:
        compare(name, sample)
