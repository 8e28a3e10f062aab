"""Build small Weka traces with four tokens per block, and summarize the trees that they give."""

from treeplay.traces.formats.benchmarks.weka import from_value
from treeplay.traces.read.rows import ReadOptions


def call(t, api_time, ids, tokens=None, out=1, **more):
    tokens = 4 * len(ids) + 1 if tokens is None else tokens
    return {"t": t, "api_time": api_time, "hash_ids": ids, "in": tokens, "out": out, **more}


def entry(name, t, requests, **more):
    return {"type": "subagent", "agent_id": name, "t": t, "requests": requests, **more}


def tree_of(*requests, packed=False, **more):
    value = {"id": "example", "block_size": 4, "requests": list(requests), **more}
    return from_value(value, "example:1", ReadOptions(packed_forks=packed))


def agents(tree):
    return [request.agent for request in tree.requests]


def edges(tree):
    return [
        [(e.source, e.delay_s, "sent" if e.from_send else "ended") for e in request.after]
        for request in tree.requests
    ]


def messages(tree):
    """Return each prompt as role letters and token counts, such as "s4 u6"."""
    prompts = []
    for request in tree.requests:
        cuts = [start * tree.block_size for start in request.layout.starts] + [request.input_tokens]
        sizes = [f"{chr(r)}{cuts[i + 1] - cuts[i]}" for i, r in enumerate(request.layout.roles)]
        prompts.append(" ".join(sizes))
    return prompts


def ideal_hit(*trees):
    requests = [request for tree in trees for request in tree.requests]
    return sum(r.recorded_hit_blocks for r in requests), sum(r.recorded_blocks for r in requests)
