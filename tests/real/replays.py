"""Replay small sessions with subagents on a real server, between two readings of its counters."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.real.servers import total
from tests.sim.calls import call
from tests.support import treeplay


def session(name, blocks=12, out=30, **fields):
    """Return a root agent of three requests, with two subagents of two each."""

    def request(t, ids):
        return {"t": t, "api_time": 0.1, "in": 64 * len(ids) + 9, "out": out, "hash_ids": ids}

    def child(agent_id, own):
        turns = [request(1, [*root[:4], own]), request(1.2, [*root[:4], own, own + 1])]
        return {"type": "subagent", "agent_id": agent_id, "t": 1, "requests": turns}

    root = list(range(blocks))
    later = [request(2, [*root, 50]), request(2.2, [*root, 50, 51, 52])]
    requests = [request(0, root), child("a", 100), child("b", 200), *later]
    return {"id": name, "block_size": 64, "requests": requests, **fields}


def sessions(count=4, **shape):
    return [session(f"s{number}", **shape) for number in range(count)]


def tool_session():
    """Return a log of an agent's three chat requests, with tools, reasoning and parallel calls."""

    def tool_call(call_id, city):
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        return {"id": call_id, "type": "function", "function": function}

    def result(call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = {"name": "weather", "description": "Look up the weather.", "parameters": schema}
    messages = [
        {"role": "system", "content": "You plan journeys, and you are brief. " * 30},
        {"role": "user", "content": "Is it warmer in Oslo or in Bergen?"},
        {
            "role": "assistant",
            "reasoning_content": "I need both cities.",
            "content": "I will look.",
            "tool_calls": [tool_call("call_1", "Oslo"), tool_call("call_2", "Bergen")],
        },
        result("call_1", "4 degrees and clear"),
        result("call_2", "7 degrees and rain"),
        {"role": "assistant", "content": "Bergen is warmer."},
        {"role": "user", "content": "Then what should I pack?"},
    ]
    fields = {"tools": [{"type": "function", "function": tool}], "tool_choice": "none"}
    return [
        {
            "session_id": "journey",
            "timestamp": turn,
            "request": {"messages": messages[:length], **fields},
            "response": {"usage": {"completion_tokens": 8}},
        }
        for turn, length in enumerate((2, 5, 7))
    ]


ONCE = ("--once", "--conc", 4, "--time-scale", 0)


@dataclass
class Replay:
    path: Path
    result: dict
    pages: dict  # for each server's port, its metrics before and after

    def increase(self, server, name, labels=""):
        before, after = (total(page, name, labels) for page in self.pages[server.port])
        return after - before


def replay(folder, server, traces, *flags, workers=None):
    """Run treeplay. The counters are read at `workers`, if the server is a router."""
    trace = Path(tempfile.mkdtemp(dir=folder), "trace.jsonl")
    trace.write_text("".join(json.dumps(each) + "\n" for each in traces))
    out, workers = trace.with_name("run"), [server] if workers is None else workers
    before = [worker.metrics() for worker in workers]
    done = treeplay("--trace", trace, "--url", server.url, "--out", out, *flags, timeout=400)
    assert (out / "result.json").exists(), done.stderr
    pages = {w.port: (page, w.metrics()) for w, page in zip(workers, before, strict=True)}
    return Replay(out, json.loads((out / "result.json").read_text()), pages)


def replay_over(api, folder, server, counters, traces, *flags):
    """Replay over Messages or Responses, check the result's counts, and return the result.

    `counters` names the server's counter of each count. They also include the preflight's one-token
    request, so the same request is sent from here first, to see what it adds once it is cached.
    """
    prompt_key, limit_key = {
        "messages": ("messages", "max_tokens"),
        "responses": ("input", "max_output_tokens"),
    }[api]
    body = {"model": "tiny", prompt_key: [{"role": "user", "content": "a"}], limit_key: 1}
    pages = []
    for _ in range(2):
        status, text = call(server.url, f"/v1/{api}", body, {"Content-Type": "application/json"})
        assert status == 200, text
        pages.append(server.metrics())
    run = replay(folder, server, traces, *ONCE, "--api", api, *flags)
    counts = {
        count: run.increase(server, name) - (total(pages[1], name) - total(pages[0], name))
        for count, name in counters.items()
    }
    assert_counts_are(run.result, **counts)
    assert run.result["valid"]
    return run.result


def assert_tool_session_is_the_same_on_every_api(folder, server, counters):
    """The server renders each API's form of the session as a prompt of the same length."""
    salt = ("--cache-salt", "tools")
    over_chat = replay(folder, server, tool_session(), *ONCE, *salt)
    for api in ("messages", "responses"):
        result = replay_over(api, folder, server, counters, tool_session(), *salt)
        assert result["requests"]["ok"] == 3
        assert result["tokens"]["prompt_counted"] == over_chat.increase(server, counters["prompt"])


def assert_counts_are(result, *, requests, prompt, output, cached):
    """Check the result against what the server counted."""
    tokens = result["tokens"]
    assert result["requests"] == {"ok": requests, "failed": 0, "cancelled": 0}
    assert (tokens["prompt_counted"], tokens["output"]) == (prompt, output)
    by_counters = result["prefix_hit"]["source"] == "counters"  # no reply told of its hit
    assert tokens["cached"] == (None if by_counters else cached)
    assert result["server_metrics"]["counters"]["cached_tokens"] == cached
    assert result["prefix_hit"]["rate"] == pytest.approx(cached / prompt)
    assert cached > 0
    assert "other_traffic" not in result["warning_codes"]
