"""This mock server does what a test tells it to, on bare sockets and with no code of treeplay."""

import asyncio
import contextlib
import json
import threading
import time
from dataclasses import dataclass

from tests.replay.wire import DONE, FINISH, ROLE, TEXT, usage
from tests.support import treeplay

# This tokenizer counts words, as `Call.prompt_tokens` does.
WORD_TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {"[UNK]": 0}, "unk_token": "[UNK]"},
}


@dataclass
class Call:
    number: int
    target: str
    headers: dict
    body: dict
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @property
    def prompt(self):
        messages = self.body.get("messages")
        return "".join(m["content"] or "" for m in messages) if messages else self.body["prompt"]

    @property
    def prompt_tokens(self):
        return len(self.prompt.split())

    @property
    def asked(self):
        return self.body.get("max_tokens") or self.body["max_completion_tokens"]

    def reply(self, status, body=b"", headers=""):
        head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
        self.writer.write(head.encode() + body)

    async def stream(self, *steps, end=True):
        """Send each bytes step as a chunk, and sleep for each number of seconds.

        The headers go out with the first chunk.
        """
        head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        due = time.monotonic()
        if end:
            steps = [*steps, b""]
        for step in steps:
            if isinstance(step, bytes):
                self.writer.write(head + b"%x\r\n%s\r\n" % (len(step), step))
                head = b""
                await self.writer.drain()
            else:
                due += step
                await asyncio.sleep(due - time.monotonic())

    async def answer(self, first_s=0.0, step_s=0.0, tokens=None, cached=None):
        tokens = self.asked if tokens is None else tokens
        rest = [step_s, TEXT] * (tokens - 1) if step_s else [TEXT] * (tokens - 1)
        closing = FINISH + usage(self.prompt_tokens, tokens, cached) + DONE
        await self.stream(first_s, ROLE + TEXT, *rest, closing)

    async def until_closed(self):
        await self.reader.read()


class Scripted:
    def __init__(
        self,
        script=Call.answer,
        pages=None,
        idle_s=None,
        tls=None,
        host="127.0.0.1",
        scripts_preflight=False,
    ):
        self._scripts_preflight = scripts_preflight
        self.calls = []
        self.preflights = []  # answered plainly, unless `scripts_preflight`
        self.others = []  # (target, headers) of what was not a generation
        self.open_calls = self.most_open_calls = 0
        self._script, self._idle_s, self._tls, self._host = script, idle_s, tls, host
        self._pages = {"/v1/models": {"data": [{"id": "scripted"}]}} | (pages or {})
        self._loop = asyncio.new_event_loop()
        self._writers = set()

    def __enter__(self):
        options = {"ssl": self._tls, "backlog": 5000, "limit": 1 << 20}
        start = asyncio.start_server(self._serve, self._host, 0, **options)
        self._server = self._loop.run_until_complete(start)
        self.port = self._server.sockets[0].getsockname()[1]
        scheme = "https" if self._tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        async def stop():
            self.die()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def die(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while not writer.is_closing():
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), self._idle_s)
                first, *lines = head.decode().strip().split("\r\n")
                headers = {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                call = Call(
                    len(self.calls),
                    first.split()[1],
                    headers,
                    json.loads(body or "{}"),
                    reader,
                    writer,
                )
                await self._handle(call)
        self._writers.discard(writer)
        writer.close()

    async def _handle(self, call):
        if not call.body.keys() & {"max_tokens", "max_completion_tokens", "max_output_tokens"}:
            self.others.append((call.target, call.headers))
            page = self._pages.get(call.target.partition("?")[0])
            page = page() if callable(page) else page
            text = page if isinstance(page, str) else json.dumps(page)
            return call.reply(404 if page is None else 200, text.encode())
        if call.headers.get("x-request-id", "").startswith("preflight"):
            self.preflights.append(call)
            return await (self._script if self._scripts_preflight else Call.answer)(call)
        self.calls.append(call)
        self.open_calls += 1
        self.most_open_calls = max(self.most_open_calls, self.open_calls)
        try:
            await self._script(call)
        finally:
            self.open_calls -= 1


class Workspace:
    """A workspace is a folder with a trace and a tokenizer, from which treeplay is run."""

    def __init__(self, folder):
        self.folder, self.out, self.trace = folder, folder / "run", folder / "trace.jsonl"
        (folder / "tokenizer.json").write_text(json.dumps(WORD_TOKENIZER))
        self.write(sessions(1))

    def write(self, traces):
        self.trace.write_text("".join(json.dumps(trace) + "\n" for trace in traces))

    def flags(self, url, *more):
        return [
            "--trace",
            self.trace,
            "--tokenizer",
            self.folder,
            "--url",
            url,
            "--out",
            self.out,
            *more,
        ]

    def run(self, url, *more, **options):
        done = treeplay(*self.flags(url, *more), **options)
        done.result = self.result() if (self.out / "result.json").exists() else None
        return done

    def result(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads((self.out / "result.json").read_text(), parse_constant=refuse)

    def records(self):
        return [json.loads(line) for line in (self.out / "requests.jsonl").read_text().splitlines()]


def sessions(count, turns=1, tokens=100, out=5, think_s=0.0):
    requests = [
        {"in": tokens * (turn + 1), "out": out, "think_time": think_s} for turn in range(turns)
    ]
    return [{"id": f"s{number}", "requests": requests} for number in range(count)]
