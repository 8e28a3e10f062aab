"""Stand in front of the simulator as an SGLang that has a model and a profiler."""

import asyncio
import contextlib
import re
import threading
from concurrent.futures import Future
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.profiles.written import ATTENTION, DECODE, MATMUL, events_of, write
from tests.servers.canned_server import canned
from tests.sim.launch import simulator

SIM_FLAGS = ["--dp-size", "1", "--context-length", "8192", "--step-ms", "4", "--accept-length", "1"]


class Front:
    """Tests replace `answer`, and read `log`, which names each request in order."""

    def __init__(self, upstream):
        self.upstream, self.url = upstream, ""
        self.log, self.questions = [], []
        self.streams = 0  # in flight now
        self.admin_key = None
        self.mount = lambda folder: Path(folder)  # where a folder of the server really is
        self.attention_us = 1000
        self._profile = None

    def answer(self, code, body):
        """Return fields for the reply's choice, or an HTTP status."""
        return {"message": {"content": f"It is {code}."}, "finish_reason": "stop"}

    async def handle(self, request):
        body = await request.json() if request.can_read_body else None
        if request.path.endswith("_profile"):
            return self._profile_route(request, body)
        is_question = body and request.path.endswith("completions") and not body.get("stream")
        if is_question:
            self.log.append("question")
            self.questions.append(body)
            choice = self.answer(re.search(r"safe is (\d+)", str(body))[1], body)
            if isinstance(choice, int):
                return choice
            body = body | dict.fromkeys(("max_tokens", "max_completion_tokens"), 5)
        async with (
            aiohttp.ClientSession(self.upstream) as session,
            session.request(request.method, request.path_qs, json=body) as reply,
        ):
            if is_question:
                return await reply.json() | {"choices": [choice]}
            if request.path == "/server_info":
                hidden = ("simulated", "model_path")
                info = {key: v for key, v in (await reply.json()).items() if key not in hidden}
                return info | {"device": "cuda"}
            return await self._relay(request, reply)

    async def _relay(self, request, reply):
        is_stream = "X-Request-ID" in request.headers
        if is_stream:
            is_load = not request.headers["X-Request-ID"].startswith("calibration")
            self.log.append("load" if is_load else "calibration")
        self.streams += is_stream
        response = web.StreamResponse(status=reply.status)
        response.content_type = reply.content_type
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        self.streams -= is_stream
        return response

    def _profile_route(self, request, body):
        if self.admin_key and request.headers.get("Authorization") != f"Bearer {self.admin_key}":
            return 401
        if (request.path == "/start_profile") == bool(self._profile):
            return 500
        if request.path == "/start_profile":
            self._profile = body | {"batch": self.streams}
            self.log.append("profile" if "GPU" in body["activities"] else body["activities"][0])
            return 200
        profile, self._profile = self._profile, None
        folder = self.mount(profile["output_dir"])
        folder.mkdir(parents=True, exist_ok=True)
        if "GPU" in profile["activities"]:
            mark = DECODE if profile["batch"] else "step[IDLE bs=0]"
            if self.log[-1] != "profile":  # A request arrived while the profiler ran.
                mark = "step[EXTEND bs=1 toks=4096]"
            step = mark, [(ATTENTION, self.attention_us), (MATMUL, 3000)]
            write(folder / f"{profile['profile_id']}-TP-0.trace.json.gz", events_of([step] * 3))
        return 200


@contextlib.contextmanager
def front(*sim_flags):
    started = Future()

    async def serve(server):
        async with canned({"*": server.handle}) as listening:
            server.url, stop = listening.url, asyncio.Event()
            started.set_result((asyncio.get_running_loop(), stop))
            await stop.wait()

    with simulator(*SIM_FLAGS, *sim_flags) as upstream:
        server = Front(upstream)
        thread = threading.Thread(target=asyncio.run, args=[serve(server)], daemon=True)
        thread.start()
        loop, stop = started.result(30)
        try:
            yield server
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join(30)
