"""Check whether a launched server is slowed by its own log: python benchmarks/server_log.py

The server writes lines for each token, and blocks if the pipe is full, as real ones do. Each line
has a new key in it, which is the most work for the masking. A step that overruns is never made up.
The floor is the same server, with its output sent to /dev/null.
"""

import argparse
import asyncio
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from aiohttp import web

STEP_S, CONC = 0.01, 16
LINE = "Decode batch, #running-req: 16, token usage: 0.05, key={} gen throughput (token/s): 99.5\n"
LINE_BYTES = len(LINE.format("0" * 32))


def lines_per_token(bytes_per_s):
    return math.ceil(bytes_per_s * STEP_S / CONC / LINE_BYTES)


def serve(port, bytes_per_s, silent):
    log = os.open(os.devnull, os.O_WRONLY) if silent else sys.stdout.fileno()
    lines = lines_per_token(bytes_per_s)

    async def chat(request):
        body, loop = await request.json(), asyncio.get_running_loop()
        if "messages" not in body:
            raise web.HTTPBadRequest
        count, due = body["max_tokens"], loop.time()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(**chunk):
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        for _ in range(count):
            due = max(due + STEP_S, loop.time())
            await asyncio.sleep(due - loop.time())
            text = "".join(LINE.format(os.urandom(16).hex()) for _ in range(lines))
            os.write(log, text.encode())
            await send(choices=[{"delta": {"content": " a"}}])
        words = sum(len(message["content"].split()) for message in body["messages"])
        usage = {"prompt_tokens": words, "completion_tokens": count}
        await send(choices=[{"delta": {}, "finish_reason": "length"}], usage=usage)
        await response.write(b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    web.run_app(app, host="127.0.0.1", port=port, print=None)


def output_tok_s(treeplay, server, seconds):
    load = f"--isl 50 --osl 100 --conc {CONC} --duration {seconds} --grace 5 --json"
    with tempfile.TemporaryDirectory() as folder:
        words = [*treeplay, *load.split(), "--serve", server, "--out", folder]
        result = json.loads(subprocess.run(words, stdout=subprocess.PIPE).stdout)
        return result["output_tok_s"], Path(folder, "server.log").stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--treeplay", type=shlex.split, default=[sys.executable, "-m", "treeplay"])
    parser.add_argument("--log-bytes-per-s", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--port", type=int, help="be the server")
    parser.add_argument("--silent", action="store_true", help="as the server, log to /dev/null")
    args = parser.parse_args()
    if args.port:
        return serve(args.port, args.log_bytes_per_s, args.silent)
    server = shlex.join([sys.executable, __file__, "--log-bytes-per-s", str(args.log_bytes_per_s)])
    server += " --port {port}"
    ratios = []
    for _ in range(args.pairs):
        floor, _ = output_tok_s(args.treeplay, f"{server} --silent", args.seconds)
        logging, size = output_tok_s(args.treeplay, server, args.seconds)
        ratios.append(logging / floor)
        written = logging * lines_per_token(args.log_bytes_per_s) * LINE_BYTES
        print(
            f"silent {floor:,.0f} tok/s, logging {logging:,.0f}; {written / 1e6:.2f} MB/s written, "
            f"{size / 1e6:.1f} MB kept after masking"
        )
    print(f"logging over silent: median {statistics.median(ratios):.3f}, least {min(ratios):.3f}")


if __name__ == "__main__":
    main()
