"""Serve the simulator's routes over HTTP."""

import asyncio
import contextlib
import gc
import hmac
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from treeplay.errors import InputError
from treeplay.file_limit import raise_file_limit
from treeplay.sim import prometheus, tokens, translated
from treeplay.sim.engine import Engine, RequestRejected
from treeplay.sim.generation import (
    GenerationHandler,
    error_response,
    json_response,
    parse_body,
    read_body,
)

_MAX_BODY_BYTES = 128 * 2**20
_BACKLOG = 65_536
_KEEP_ALIVE_S = 5  # the same as SGLang's
_ROUTES_WITHOUT_KEY = ("/health", "/metrics", "/sim/stats")
_ROLES = ("prefill", "decode")


@dataclass(frozen=True, slots=True)
class ServerOptions:
    host: str
    port: int
    version: str
    flags: dict[str, Any]  # added to /server_info, and without effect
    api_key: str | None = field(repr=False)
    exit_with_stdin: bool


class Routes:
    def __init__(self, generation: GenerationHandler, options: ServerOptions) -> None:
        self._generation, self._options = generation, options
        self._settings = generation.engine.settings

    def application(self) -> web.Application:
        app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[self._check_key])
        for route in ("/v1/chat/completions", "/v1/completions", *translated.WRITERS):
            app.router.add_post(route, self._generation.serve)
        app.router.add_get("/sim/stats", self._stats)
        app.add_routes(self._info_routes(""))
        # With PD disaggregation, the simulator acts as sglang-router, with a worker under each
        # path.
        if self._generation.engine.prefill:
            app.router.add_get("/workers", self._workers)
            app.router.add_get("/readiness", self._health)
            app.add_routes(self._info_routes(f"/{{role:{'|'.join(_ROLES)}}}"))
        return app

    def _info_routes(self, path: str) -> list[web.RouteDef]:
        routes = [
            web.post(f"{path}/tokenize", self._tokenize),
            web.post(f"{path}/v1/tokenize", self._tokenize),
            web.get(f"{path}/v1/models", self._models),
            web.get(f"{path}/v1/loads", self._loads),
            web.get(f"{path}/model_info", self._model_info),
            web.get(f"{path}/get_model_info", self._model_info),
            web.get(f"{path}/server_info", self._server_info),
            web.get(f"{path}/get_server_info", self._server_info),
            web.get(f"{path}/flush_cache", self._flush_cache),
            web.post(f"{path}/flush_cache", self._flush_cache),
            web.get(f"{path}/health", self._health),
        ]
        if self._settings.enable_metrics:
            routes.append(web.get(f"{path}/metrics", self._metrics))
        return routes

    def _engine_for(self, request: web.Request) -> Engine:
        """Return the prefill engine for a route under /prefill, and otherwise the main engine."""
        engine = self._generation.engine
        is_prefill = request.match_info.get("role") == "prefill"
        return engine.prefill if is_prefill and engine.prefill else engine

    @web.middleware
    async def _check_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._options.api_key and not request.path.endswith(_ROUTES_WITHOUT_KEY):
            authorization = request.headers.get("Authorization", "").encode(
                errors="surrogateescape"
            )
            if not hmac.compare_digest(
                authorization, os.fsencode(f"Bearer {self._options.api_key}")
            ):
                return json_response({"error": "Unauthorized"}, 401)
        return await handler(request)

    async def _tokenize(self, request: web.Request) -> web.Response:
        ids: list[Any]
        count: int | list[int]
        try:
            body = parse_body(await read_body(request))
            prompt = body.get("prompt")
            if isinstance(prompt, list):
                ids = [tokens.from_text(text).tolist() for text in prompt]
                count = [len(text) for text in ids]
            else:
                ids = tokens.from_request(body, chat="messages" in body).tolist()
                count = len(ids)
        except RequestRejected as refusal:
            return error_response(refusal)
        context = self._settings.context_length
        return json_response({"tokens": ids, "count": count, "max_model_len": context})

    async def _models(self, _: web.Request) -> web.Response:
        model = {
            "id": self._settings.served_model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "sglang",
            "root": self._settings.served_model_name,
            "parent": None,
            "max_model_len": self._settings.context_length,
        }
        return json_response({"object": "list", "data": [model]})

    def _model(self) -> dict[str, Any]:
        name = self._settings.served_model_name
        return {"model_path": name, "served_model_name": name, "tokenizer_path": None}

    async def _model_info(self, _: web.Request) -> web.Response:
        return json_response(self._model() | {"is_generation": True, "weight_version": "default"})

    async def _server_info(self, request: web.Request) -> web.Response:
        info = self._engine_for(request).describe(self._options.version, self._options.flags)
        # The real SGLang reveals its key here too, so clients must redact it.
        return json_response(self._model() | {"api_key": self._options.api_key} | info)

    async def _loads(self, request: web.Request) -> web.Response:
        loads = prometheus.loads(self._engine_for(request))
        return json_response({"version": self._options.version, "loads": loads})

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(text=prometheus.render(self._engine_for(request)), headers=headers)

    async def _flush_cache(self, _: web.Request) -> web.Response:
        if self._generation.engine.flush_cache():
            return web.Response(text="Cache flushed.\n")
        return web.Response(text="Requests are running or waiting.\n", status=400)

    async def _workers(self, request: web.Request) -> web.Response:
        workers = [
            {"url": f"{request.url.origin()}/{role}", "worker_type": role, "is_healthy": True}
            for role in _ROLES
        ]
        return json_response({"workers": workers})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _stats(self, _: web.Request) -> web.Response:
        return json_response(self._generation.stats())


async def serve(
    generation: GenerationHandler, options: ServerOptions, on_ready: Callable[[str], None]
) -> int:
    """Serve until told to stop, and return the exit code."""
    raise_file_limit()
    runner = web.AppRunner(
        Routes(generation, options).application(),
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=_KEEP_ALIVE_S,
        shutdown_timeout=0.05,
        read_bufsize=2**20,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, options.host, options.port, backlog=_BACKLOG).start()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"cannot listen on {options.host} port {options.port}: {error}; "
                "choose another --host or --port (0 picks a free port)"
            ) from None
        exit_codes = _exit_code_queue(options.exit_with_stdin)
        gc.freeze()  # a collection that walks every imported module would delay tokens
        host = f"[{options.host}]" if ":" in options.host else options.host
        on_ready(f"http://{host}:{runner.addresses[0][1]}")
        return await exit_codes.get()
    finally:
        await runner.cleanup()


def _exit_code_queue(exit_with_stdin: bool) -> asyncio.Queue[int]:
    """Return a queue that gets an exit code when a signal or the end of stdin asks for a stop."""
    loop = asyncio.get_running_loop()
    exit_codes: asyncio.Queue[int] = asyncio.Queue()

    def wait_for_end_of_stdin() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 4096):
                pass
        with contextlib.suppress(RuntimeError):  # a signal has already closed the loop
            loop.call_soon_threadsafe(exit_codes.put_nowait, 0)

    loop.add_signal_handler(signal.SIGTERM, exit_codes.put_nowait, 128 + signal.SIGTERM)
    if exit_with_stdin:
        # Ctrl-C reaches the parent too, which needs its server until it has written its result.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=wait_for_end_of_stdin, daemon=True).start()
    else:
        loop.add_signal_handler(signal.SIGINT, exit_codes.put_nowait, 128 + signal.SIGINT)
    return exit_codes
