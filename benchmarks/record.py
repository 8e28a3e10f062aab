"""Measure what `treeplay record` adds to TTFT, and its memory over a day's worth of requests.

python -m benchmarks.record [--only delay|memory] [--requests N]

It takes about 10 minutes, and wants the machine to itself.
"""

import argparse
import contextlib
import json
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.known_server import Timing, known_server
from tests.record.launch import recorder
from treeplay.traces.text.grammar import generate

TARGET_MS = 2.0
PROMPT_BYTES = 400_000  # 100,000 tokens at four bytes each
TURN_BYTES = 2_000
TEXT = generate(0, 2 * PROMPT_BYTES)


def turn(session: int, number: int) -> list[dict]:
    words = f"{session} {number} {TEXT[number * TURN_BYTES :][:TURN_BYTES]}"
    return [{"role": "assistant", "content": words[:400]}, {"role": "user", "content": words[400:]}]


def request(session: int, turns: list[str]) -> bytes:
    body = f'{{"max_tokens":4,"stream":true,"messages":[{",".join(turns)}]}}'.encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nX-Session-ID: {session}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def sessions(first_turns: int, last_turns: int):
    """Yield requests without end, from sessions that grow by one turn at a time."""
    for session in range(sys.maxsize):
        turns = [json.dumps(turn(session, n))[1:-1] for n in range(last_turns)]
        for length in range(first_turns, last_turns + 1):
            yield request(session, turns[:length])


def connect(url: str) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def first_token_ms(connection: socket.socket, data: bytes) -> float:
    began_s = time.perf_counter()
    connection.sendall(data)
    reply = connection.recv(2**16)
    first_s = time.perf_counter()
    while not reply.endswith(b"0\r\n\r\n"):
        reply += connection.recv(2**16)
    return 1000 * (first_s - began_s)


def delay(folder: Path, requests: int = 400) -> bool:
    """Alternate 50 direct requests with 50 through the proxy, so that both meet the same noise."""
    is_met, turns = True, PROMPT_BYTES // TURN_BYTES
    cases = {
        "first token after 20 ms": (Timing(0.02, 0.002), False),
        "the same, on a new connection each time": (Timing(0.02, 0.002), True),
        "answered at once, back to back": (Timing(0, 0, 10), False),
    }
    for number, (name, (timing, reconnects)) in enumerate(cases.items()):
        with known_server(timing) as url, recorder(url, folder / f"{number}.jsonl") as proxy:
            times = {url: [], proxy.url: []}
            bodies = sessions(turns, turns + 9)
            for _ in range(requests // 50):
                batch = [next(bodies) for _ in range(50)]
                for where, taken in times.items():
                    with contextlib.ExitStack() as stack:
                        for place, data in enumerate(batch):
                            if reconnects or not place:
                                connection = stack.enter_context(connect(where))
                            taken.append(first_token_ms(connection, data))
                    time.sleep(0.3)
        direct, through = (statistics.quantiles(each, n=100) for each in times.values())
        added = through[49] - direct[49]
        is_met &= added < TARGET_MS
        print(
            f"{name}: p50 {direct[49]:.2f} ms direct and {through[49]:.2f} through, +{added:.2f}; "
            f"p99 +{through[98] - direct[98]:.2f}; {proxy.printed.split(' to ')[0]}"
        )
    return is_met


def memory(folder: Path, requests: int) -> bool:
    out, readings = folder / "day.jsonl", []
    with known_server(Timing(0.002, 0, 10)) as url, recorder(url, out) as proxy:
        family = [psutil.Process(proxy.pid), *psutil.Process(proxy.pid).children()]
        bodies, sent_bytes = sessions(50, 200), 0
        for _ in range(10):
            for _ in range(requests // 1000):
                with connect(proxy.url) as connection:
                    for _ in range(100):
                        first_token_ms(connection, data := next(bodies))
                        sent_bytes += len(data)
            readings.append([round(each.memory_info().rss / 2**20) for each in family])
    print(f"{proxy.printed.split(' to ')[0]}, {sent_bytes / 1e9:.1f} GB of them")
    print(f"the file has {out.stat().st_size / 1e6:.0f} MB")
    print(f"MB of the proxy and of its writer, after each tenth: {readings}")
    return proxy.returncode == 0 and sum(readings[-1]) < 1.1 * sum(readings[4])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["delay", "memory"])
    parser.add_argument("--requests", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        is_met = args.only == "memory" or delay(Path(folder))
        is_met &= args.only == "delay" or memory(Path(folder), args.requests)
    print("met" if is_met else "MISSED")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
