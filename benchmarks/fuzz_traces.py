"""Mutate small traces at random, and report any that crash the reader or give an invalid tree.

python benchmarks/fuzz_traces.py --seconds 60 [SAMPLE ...]
"""

import argparse
import gzip
import json
import math
import random
import re
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from treeplay.errors import InputError
from treeplay.traces import blocks
from treeplay.traces.model import USER, Tree
from treeplay.traces.read.compression import zstd
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.trace_set import TraceSet

WEKA = b"""{"id":"a","block_size":4,"hash_id_scope":"local","system_tokens":3,"requests":[
{"t":0,"model":"m","in":9,"out":5,"api_time":2,"hash_ids":[1,2]},
{"t":1,"model":"m","in":12,"out":5,"api_time":1,"hash_ids":[1,2,6]},
{"type":"subagent","agent_id":"x","t":3,"duration_ms":900,"requests":[
{"t":0,"in":8,"out":0,"hash_ids":[1,7]},{"t":1,"requests":[{"t":0,"in":5,"out":1}]}]},
{"t":5,"model":"m","in":21,"out":3,"hash_ids":[1,2,3,4,5]}]}""".replace(b"\n", b"")
TYPED = b'{"requests":[{"in":200,"out":9},{"requests":[{"in":70,"out":1,"think_time":2}]}]}'
MOONCAKE = b'{"timestamp":5,"session_id":"s","input_length":600,"output_length":2,"hash_ids":[0,1]}'
BAILIAN = MOONCAKE.replace(b'"session_id":"s"', b'"chat_id":2,"parent_chat_id":1,"turn":2')
SAMPLES = [
    *(row + b"\n" + row for row in (WEKA, TYPED, MOONCAKE, BAILIAN)),
    json.dumps([json.loads(WEKA)], indent=1).encode(),
]
VALUES = b"""0 1 2 4 -1 0.5 1e-7 1e15 -1e15 1e999 NaN null true [] {} [[1]] "" "7" "\\ud800"
"\\u00000" 99999999 18446744073709551615 "global" "subagent" "requests" "hash_ids" """.split()
PIECES = [*VALUES, *(bytes([byte]) for byte in b'{}[],:"\\\n\0\xff')]
SCALAR = re.compile(rb'"[^"]*"|-?[0-9.]+')


def mutate(rng: random.Random, data: bytes) -> bytes:
    at = rng.randrange(len(data) + 1)
    end = at + rng.choice([0, 1, 5, 60])
    kind = rng.random()
    if kind < 0.7 and (scalar := SCALAR.search(data, at)):
        return data[: scalar.start()] + rng.choice(VALUES) + data[scalar.end() :]
    if kind < 0.85:
        return data[:at] + rng.choice(PIECES) + data[end:]
    return data[:at] + data[at:end] * rng.choice([0, 2]) + data[end:]


def check(tree: Tree) -> None:
    assert tree.requests and tree.trace_id.encode()
    for index, request in enumerate(tree.requests):
        assert 0 <= request.agent < len(tree.agents) and 0 <= request.recorded_s < math.inf
        assert all(e.source < index and 0 <= e.delay_s < math.inf for e in request.after)
        if request.text is None:
            size, starts = blocks.length(request.blocks), list(request.layout.starts)
            tail = request.input_tokens - size * tree.block_size
            assert tail == 0 or (tail > 0 and request.layout.roles[-1] == USER)
            assert starts == sorted({0, *starts}) and starts[-1] <= size
            assert all(0 <= first <= 2**62 - count for first, count in request.blocks)


def outcome(path: Path, options: ReadOptions) -> str:
    try:
        items = list(TraceSet(str(path), options).trees())
    except InputError:
        return "refused"
    trees = [item for item in items if isinstance(item, Tree)]
    for tree in trees:
        check(tree)
    return "read" if len(trees) == len(items) else "skipped some"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="*", type=Path, help="more files to start from")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    samples = SAMPLES + [path.read_bytes() for path in args.samples]
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace")
        while time.monotonic() < deadline and outcomes["crashed"] < 5:
            data = rng.choice(samples)
            for _ in range(rng.choice([1, 1, 2, 4])):
                data = mutate(rng, data)
            if rng.random() < 0.05:
                data = mutate(rng, rng.choice([gzip.compress, zstd.compress])(data))
            path.write_bytes(data)
            try:
                options = ReadOptions(
                    rng.random() < 0.5, sends_text=rng.random() < 0.3, finds_breaks=True
                )
                outcomes[outcome(path, options)] += 1
            except Exception:
                outcomes["crashed"] += 1
                print(data[:2000], traceback.format_exc(limit=-3), sep="\n")
    print(f"{outcomes.total():,} runs: {dict(outcomes)}")
    return 1 if outcomes["crashed"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
