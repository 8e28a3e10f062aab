"""Replay the same traces through the AgentX harness and treeplay, and compare what each sent.

usage: python -m benchmarks.agreement AIPERF TRACES TOKENIZER_FOLDER [flags]

Each tool gets a fresh simulator behind a front that notes every request. The front also counts
the prompt with the real tokenizer, as a real server would, and puts that count in the usage.
"""

import argparse
import asyncio
import contextlib
import functools
import math
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path

import aiohttp
import numpy as np
import orjson
from aiohttp import web

from benchmarks import peer
from tests.traces.prompting import encoder
from treeplay.reports.inferencex.requests import request_metrics
from treeplay.reports.text import table
from treeplay.servers.targets import Simulator
from treeplay.settings import Settings

# Six small ones of kv-cache-tester's traces, each with subagents.
TRACE_IDS = "trace_0010,trace_0254,trace_0274,trace_0276,trace_0279,trace_0282"
# One rank, since the harness's routing keys are random and would pick other ranks in each run.
SIM_ARGS = "--dp-size 1 --prefill-tok-s 400000 --stream-interval 20"
TOLERANCE = 0.02
LEAST_SAME = 0.95
APART_S = 1.0
_PROMPT_TOKENS = re.compile(rb'"prompt_tokens": ?\d+')
_FORK = re.compile(r":+(fa|aux|wg):.*")


class Front:
    def __init__(self, url, session, tokenizer, counting):
        encode = encoder(str(tokenizer / "tokenizer.json"))
        self._count = functools.cache(lambda text: len(encode(text)))
        self._url, self._session, self._counting = url, session, counting
        self.seen = []

    async def forward(self, request):
        body, key = await request.read(), request.headers.get("X-Correlation-ID")
        headers = {"Content-Type": "application/json", "X-Correlation-ID": key or ""}
        tokens = await self._note(key, orjson.loads(body)) if key and body else None
        url = self._url + request.path_qs
        async with self._session.request(request.method, url, data=body, headers=headers) as reply:
            response = web.StreamResponse(status=reply.status)
            response.content_type = reply.content_type
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                async for part in reply.content.iter_any():
                    if tokens:
                        part = _PROMPT_TOKENS.sub(b'"prompt_tokens":%d' % tokens, part)
                    await response.write(part)
        return response

    async def _note(self, key, body):
        messages = body["messages"]
        seen = {"key": key, "at_s": time.monotonic(), "limit": body["max_completion_tokens"]}
        self.seen.append(seen)
        seen["roles"] = "".join(message["role"][0] for message in messages)
        seen["tokens"] = await asyncio.get_running_loop().run_in_executor(
            self._counting, lambda: [self._count(message["content"]) for message in messages]
        )
        return sum(seen["tokens"])


async def record(run, args, scratch):
    """Run one tool against a fresh simulator, and save what it sent."""
    scratch.mkdir()
    simulator = Simulator().serve(Settings(sim_args=args.sim_args))
    with simulator as (url,), ThreadPoolExecutor(1) as counting:
        unlimited = {"connector": aiohttp.TCPConnector(limit=0, force_close=True)}
        async with aiohttp.ClientSession(**unlimited) as session:
            front = Front(url, session, args.tokenizer, counting)
            app = web.Application(client_max_size=2**27)
            app.router.add_route("*", "/{path:.*}", front.forward)
            runner = web.AppRunner(app, handler_cancellation=True)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            try:
                address = f"http://127.0.0.1:{runner.addresses[0][1]}"
                await asyncio.to_thread(run, args, scratch, address)
            finally:
                await runner.cleanup()
    (scratch / "sent.json").write_bytes(orjson.dumps(front.seen))


def run_peer(args, scratch, url):
    traces = scratch.parent / "traces"
    words = peer.command(args.aiperf, traces, scratch, url, args.conc, args.duration, "simulated")
    with peer.started(words, scratch, args.tokenizer) as process:
        if process.wait():
            raise RuntimeError("the harness failed:\n" + (scratch / "peer.log").read_text()[-2000:])


def run_treeplay(args, scratch, url):
    flags = ["--preset", "agentx", "--trace", scratch.parent / "traces", "--url", url]
    flags += ["--conc", args.conc, "--duration", args.duration, "--tokenizer", args.tokenizer]
    words = [sys.executable, "-m", "treeplay", *flags, "--out", scratch / "run"]
    subprocess.run(list(map(str, words)), stdout=sys.stderr, check=True)


def speed_up(traces, factor):
    """Divide the recorded times, which the harness has no flag for."""

    def divide(entries):
        for entry in entries:
            for name in ("t", "api_time"):
                if entry.get(name):
                    entry[name] /= factor
            if entry.get("duration_ms"):
                entry["duration_ms"] = round(entry["duration_ms"] / factor)
            divide(entry.get("requests", ()))

    for path in traces.iterdir():
        trace = orjson.loads(path.read_bytes())
        divide(trace["requests"])
        path.write_bytes(orjson.dumps(trace))


def requests_by_name(rows, seen):
    """Return what the front saw by (play, agent, turn, phase), as each tool's export names them.

    A play is its trace, its root's first turn, and its place among such plays by when its measured
    requests began. The tools name forks differently, so a fork goes by its place too.
    """
    by_key, by_play = defaultdict(list), defaultdict(list)
    for request in seen:
        by_key[request["key"]].append(request)
    for row in sorted((row["metadata"] for row in rows), key=lambda m: m["credit_issued_ns"]):
        by_play[row["root_correlation_id"]].append(row)

    def measured_from_ns(play):
        return next((r["credit_issued_ns"] for r in play if r["phase_kind"] != "warmup"), math.inf)

    agents, places, named = {}, Counter(), {}
    for play in sorted(by_play.values(), key=measured_from_ns):
        first = next((row for row in play if not row["agent_depth"]), play[0])
        start = first["source_trace_id"], first["turn_index"]
        places[start] += 1
        for row in play:
            key = row["x_correlation_id"]
            if key not in agents:
                agent = (*start, places[start]), _FORK.sub(":fork", row["conversation_id"])
                places[agent] += 1
                agents[key] = (*agent, places[agent])
            named[agents[key], row["turn_index"], row["phase_kind"]] = by_key[key].pop(0)
    return named


def compare(theirs, ours):
    """Return, for each thing compared, its set in the harness's run and in treeplay's."""
    both = [name for name in theirs if name in ours]
    # Requests that the harness sent close together may swap places by chance.
    pairs = [
        (first, second)
        for first, second in permutations((name for name in both if name[2] == "profiling"), 2)
        if first[0][0] == second[0][0] and theirs[second]["at_s"] - theirs[first]["at_s"] > APART_S
    ]
    picks = {
        "plays, by start point": lambda side: {name[0][0] for name in side},
        "agents": lambda side: {name[0] for name in side},
        "primers and warm-up requests": lambda side: {n for n in side if n[2] == "warmup"},
        "measured requests": lambda side: {n for n in side if n[2] == "profiling"},
        "roles": lambda side: {(name, side[name]["roles"]) for name in both},
        "output limits": lambda side: {(name, side[name]["limit"]) for name in both},
        "order of pairs in a play": lambda side: {
            (a, b, side[a]["at_s"] < side[b]["at_s"]) for a, b in pairs
        },
    }
    return {what: (pick(theirs), pick(ours)) for what, pick in picks.items()}


def differences(theirs, ours):
    both = [name for name in theirs if name in ours]
    lengths = [sum(ours[name]["tokens"]) / sum(theirs[name]["tokens"]) - 1 for name in both]
    measured = [name for name in both if name[2] == "profiling"]
    sent_s = [np.array([side[name]["at_s"] for name in measured]) for side in (theirs, ours)]
    later_s = (sent_s[1] - sent_s[1].min()) - (sent_s[0] - sent_s[0].min())
    shares = (0, 5, 50, 95, 100)
    return [
        ("treeplay against the harness", "least", "p5", "median", "p95", "most"),
        ("prompt length", *(f"{x:+.3%}" for x in np.percentile(lengths, shares))),
        ("send time in the window", *(f"{x:+.2f} s" for x in np.percentile(later_s, shares))),
    ]


def report(scratch):
    folders = (("peer", "artifacts"), ("treeplay", "run/inferencex/aiperf_artifacts"))
    sent, rates = [], []
    for tool, folder in folders:
        lines = (scratch / tool / folder / "profile_export.jsonl").read_bytes().splitlines()
        rows = [orjson.loads(line) for line in lines]
        sent.append(
            requests_by_name(rows, orjson.loads((scratch / tool / "sent.json").read_bytes()))
        )
        rates.append(request_metrics(rows, None)["throughput"])
    sets = compare(*sent)
    counts = [("", "harness", "treeplay", "the same")]
    counts += [(what, *(str(len(s)) for s in (a, b, a & b))) for what, (a, b) in sets.items()]
    # Which requests end the warm-up and the window is a race, between two runs of one tool too.
    agrees = all(a and a == b for a, b in (sets["roles"], sets["output limits"]))
    agrees &= all(a and len(a & b) >= LEAST_SAME * max(len(a), len(b)) for a, b in sets.values())
    lines = [("exported tok/s (simulated)", "harness", "treeplay", "difference")]
    for kind in ("output", "input", "total"):
        theirs, ours = (rate[kind]["tokens_per_second"] for rate in rates)
        lines.append((kind, f"{theirs:,.1f}", f"{ours:,.1f}", f"{ours / theirs - 1:+.2%}"))
        agrees &= abs(ours / theirs - 1) <= TOLERANCE
    print("\n\n".join(map(table, (counts, differences(*sent), lines))))
    for tool, one, other in (("the harness", *sent), ("treeplay", *reversed(sent))):
        for (play, agent, _), turn, phase in sorted(one.keys() - other.keys())[:20]:
            print(f"only {tool}: play {play}, {agent}, turn {turn}, {phase}")
    return agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("aiperf", "traces", "tokenizer"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--ids", default=TRACE_IDS, help="the traces to take from the trace set")
    parser.add_argument("--conc", type=int, default=24)
    parser.add_argument("--duration", type=float, default=120)
    parser.add_argument("--speed-up", type=float, default=1, help="divides the recorded times")
    parser.add_argument("--sim-args", default=SIM_ARGS)
    parser.add_argument("--keep", type=Path, help="a new folder, with a short path, for both runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (args.keep or Path(temporary)).absolute()
        peer.write_traces(args.traces, scratch / "traces", ids=args.ids.split(","))
        speed_up(scratch / "traces", args.speed_up)
        for tool, run in (("peer", run_peer), ("treeplay", run_treeplay)):
            asyncio.run(record(run, args, scratch / tool))
        return 0 if report(scratch) else 1


if __name__ == "__main__":
    sys.exit(main())
