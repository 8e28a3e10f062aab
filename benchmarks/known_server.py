"""This server has known timing and costs little. It keeps its own account of each request.

Each stream has its own timer, so writes are spread and a new request is noticed at once. Its
events have the fields of SGLang's.
"""

import asyncio
import contextlib
import json
import multiprocessing
import re
import resource
import socket
import time
import urllib.request
from dataclasses import dataclass

import uvloop

_HEAD = b'{"id":"53c77438976744baa52dfc3b1b4a5c8f","object":"chat.completion.chunk","created":1798196400,"model":"m",'  # noqa: E501
_TEXT = b'"choices":[{"index":0,"delta":{"reasoning_content":null,"content":"%s"},"logprobs":null,"finish_reason":%s,"matched_stop":null}]'  # noqa: E501
_USAGE = b',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,"prompt_tokens_details":{"cached_tokens":0},"reasoning_tokens":0,"completion_tokens_details":null}'  # noqa: E501
_SPEC = b'"choices":[],"sglext":{"spec_tokens_details":{"spec_verify_ct":%d}}'
_OK = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_LIMIT = re.compile(rb'"max_(?:completion_)?tokens": ?(\d+)')
_EDGE_BYTES = 600  # a body's settings are before or after its prompt


@dataclass(frozen=True)
class Timing:
    ttft_s: float = 0.0
    step_s: float = 0.0
    tokens_per_step: float = 1.0


def _chunk(*parts: bytes) -> bytes:
    event = b"data: %s%s}\n\n" % (_HEAD, b"".join(parts))
    return b"%x\r\n%s\r\n" % (len(event), event)


class _Connection(asyncio.Protocol):
    def __init__(self, timing: Timing, account: dict) -> None:
        self.timing, self.account = timing, account
        self.head, self.edges, self.missing = b"", b"", None

    def connection_made(self, transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if self.missing is None:
            self.head += data
            if b"\r\n\r\n" not in self.head:
                return
            self.head, _, data = self.head.partition(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", self.head)
            self.missing = self.size = int(length[1]) if length else 0
        self.missing -= len(data)
        edges = self.edges + data[:_EDGE_BYTES] + data[-_EDGE_BYTES:]
        self.edges = edges[:_EDGE_BYTES] + edges[_EDGE_BYTES:][-2 * _EDGE_BYTES :]
        if not self.missing:
            self._answer()
            self.head, self.edges, self.missing = b"", b"", None

    def _answer(self) -> None:
        if limit := _LIMIT.search(self.edges):
            name = re.search(rb"(?i)x-request-id: (\S+)", self.head)
            self.name, self.asked = name[1].decode() if name else "", int(limit[1])
            self.counts_as_it_goes = b"continuous_usage_stats" in self.edges
            self.came_s, self.steps = time.monotonic(), 0
            if not self.name.startswith("preflight"):
                self.account["first_request_s"] = self.account["first_request_s"] or self.came_s
            return self._later()
        pages = {b"/v1/models": {"data": [{"id": "m"}]}, b"/account": self.account}
        pages[b"/counts"] = {k: v for k, v in self.account.items() if not isinstance(v, dict)}
        page = pages.get(self.head.split()[1])
        body = json.dumps(page).encode()
        status = b"404 Not Found" if page is None else b"200 OK"
        self.transport.write(
            b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)
        )

    def _later(self) -> None:
        due_s = self.came_s + self.timing.ttft_s + self.steps * self.timing.step_s
        asyncio.get_running_loop().call_later(due_s - time.monotonic(), self._step)

    def _tokens(self, steps: int) -> int:
        return min(1 + int(steps * self.timing.tokens_per_step), self.asked) if steps >= 0 else 0

    def _step(self) -> None:
        if self.transport.is_closing():
            return
        account, tokens, prompt = self.account, self._tokens(self.steps), self.size // 4
        new = tokens - self._tokens(self.steps - 1)
        usage = _USAGE % (prompt, prompt + tokens, tokens)
        data = _chunk(_TEXT % (b" word" * min(new, 50), b"null"), usage * self.counts_as_it_goes)
        if tokens == self.asked:
            data += _chunk(_TEXT % (b"", b'"length"')) + _chunk(_SPEC % self.steps)
            data += _chunk(b'"choices":[]', usage) + b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
            account["requests"] += 1
            account["prompt_bytes"] += self.size
        now_s = time.monotonic()
        if not self.steps:
            data = _OK + data
            account["held_s"][self.name] = now_s - self.came_s
        self.transport.write(data)
        account["chunks"] += 1
        tenth = str(int(now_s * 10))
        account["tokens_by_tenth"][tenth] = account["tokens_by_tenth"].get(tenth, 0) + new
        self.steps += 1
        if tokens < self.asked:
            self._later()


async def _serve(listener: socket.socket, timing: Timing) -> None:
    account = {"first_request_s": None, "requests": 0, "chunks": 0, "prompt_bytes": 0}
    account |= {"held_s": {}, "tokens_by_tenth": {}}
    loop = asyncio.get_running_loop()
    await loop.create_server(lambda: _Connection(timing, account), sock=listener, backlog=8192)
    await asyncio.Event().wait()


@contextlib.contextmanager
def known_server(timing: Timing):
    """Start the server, and yield its URL."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=lambda: uvloop.run(_serve(listener, timing)), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def ask(url: str, route: str = "/counts") -> dict:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + route) as page:
        return json.load(page)
