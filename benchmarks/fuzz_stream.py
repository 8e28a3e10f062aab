"""Damage real streams at random. The parser must not raise, nor depend on how reads are cut.

python -m benchmarks.fuzz_stream [SECONDS]
"""

import random
import sys
import time
from collections import Counter

from tests.support import CAPTURES
from treeplay.wire.openai import OpenAiReply
from treeplay.wire.reply import CLIENT_ERROR

_SPLICES = [
    *(b"\n", b"\r", b"\n\n", b"\r\n", b"data: ", b"[DONE]", b"event: error\n", b":", b"\xff"),
    *(b"null", b"NaN", b"-1", b"1e999", b"[]", b"{}", b'"error":1,', b"\\ud800", b"9" * 5000),
]


def verdict(reads: list[bytes]) -> tuple:
    reply = OpenAiReply(64, keep_text=True)
    for data in reads:
        reply.feed(data, 0)
    reply.close(0)
    cause = reply.failure and reply.failure[0]
    assert cause != CLIENT_ERROR, reply.failure
    return ("failed",) if cause else ("ok", reply.texts, reply.output_tokens, reply.verify_steps)


def main(seconds: float) -> None:
    bodies = (path.read_bytes() for path in sorted(CAPTURES.rglob("*.body")))
    streams = [body for body in bodies if body.startswith(b"data:")]
    rng, counts, end = random.Random(0), Counter(), time.monotonic() + seconds
    while time.monotonic() < end:
        data = bytearray(rng.choice(streams))
        for _ in range(rng.randint(1, 3)):
            at = rng.choice(
                [rng.randrange(len(data)), data.find(b":", rng.randrange(len(data))) + 1]
            )
            data[at : at + rng.choice([0, 1, 4, 20])] = rng.choice([*_SPLICES, rng.randbytes(1)])
        data = bytes(data)
        cuts = sorted(rng.sample(range(len(data)), rng.randint(1, 20)))
        pieces = [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        by_event = [event + b"\n\n" for event in data.split(b"\n\n")]
        by_event[-1] = by_event[-1][:-2]
        whole = verdict([data])
        assert whole == verdict(pieces) == verdict(by_event), data
        counts[whole[0]] += 1
    print(f"{counts.total():,} streams: {dict(counts)}")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)
