"""Serves chat and completion requests from the engine, faults included.

Every request received ends in exactly one outcome, which is counted before its last bytes leave.
"""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import orjson
from aiohttp import web

from treeplay.sim import tokens, wire
from treeplay.sim.cache import TokenizedPrompt
from treeplay.sim.engine import Engine, Refused
from treeplay.sim.faults import HALF_WAY, KINDS, FaultPlan
from treeplay.sim.request import NS_PER_S, EngineRequest
from treeplay.sim.settings import EngineSettings, Speed

_DEFAULT_OUTPUT_TOKENS = 128
_ROUTING_HEADERS = ("X-SMG-Routing-Key", "X-Correlation-ID")
_OUTCOMES = ("ok", "disconnected", "bad_request", "queue_full", *KINDS)
_INJECTED = "The simulator injected this fault."


class RealClock:
    def now_ns(self) -> int:
        return time.monotonic_ns()

    def call_at(self, when_ns: int, callback: Callable[[], None]) -> asyncio.Handle:
        delay_s = max(0, when_ns - time.monotonic_ns()) / NS_PER_S
        return asyncio.get_running_loop().call_later(delay_s, callback)


@dataclass(slots=True, eq=False)
class _HttpCall:
    request: web.Request
    fault: str | None = None
    req: EngineRequest | None = None
    output: asyncio.Event = field(default_factory=asyncio.Event)  # set when there is more


class Generation:
    def __init__(self, settings: EngineSettings, speed: Speed, faults: FaultPlan) -> None:
        self._start_engine = partial(Engine, RealClock(), settings, speed)
        self.engine = self._start_engine()
        self._faults = faults
        self._first_request_ns: int | None = None
        self._open: set[_HttpCall] = set()  # those with no outcome yet
        self._outcomes = Counter(dict.fromkeys(_OUTCOMES, 0))
        self._received = self._sent_tokens = 0

    def stats(self) -> dict[str, Any]:
        return {
            "received": self._received,
            "in_flight": len(self._open),
            "outcomes": self._outcomes,
            "output_tokens_sent": self._sent_tokens,
        }

    async def serve(self, request: web.Request) -> web.StreamResponse:
        call = _HttpCall(request)
        self._received += 1
        self._open.add(call)
        try:
            return await self._answer(call)
        except Refused as refusal:
            self._settle(call, refusal.outcome)
            return error_response(refusal)
        except ConnectionError:
            return web.Response()
        finally:  # also reached when a closed connection cancels the handler
            self._settle(call, "disconnected")

    def _settle(self, call: _HttpCall, outcome: str) -> None:
        if call in self._open:
            self._open.remove(call)
            self._outcomes[outcome] += 1
            if call.req:
                self.engine.abort(call.req)

    async def _answer(self, call: _HttpCall) -> web.StreamResponse:
        raw = await read_body(call.request)
        arrived_ns = self.engine.clock.now_ns()  # before parsing, which a set TTFT then includes
        call.fault = self._draw_fault(arrived_ns)
        if call.fault in ("restart", "death"):
            self._crash(call.fault)
        elif call.fault == "hangup":
            self._drop(call, call.fault)
        elif call.fault in ("http500", "http503"):
            self._settle(call, call.fault)
            return error_response(Refused(int(call.fault.removeprefix("http")), _INJECTED))
        if call not in self._open:
            return web.Response()

        body, chat = parse_body(raw), call.request.path.endswith("/chat/completions")
        reply, streaming = wire.ReplyWriter(body, chat, self.engine), bool(body.get("stream"))
        ids, output_tokens = tokens.from_request(body, chat), _output_tokens(body, call.fault)
        prompt = TokenizedPrompt(str(body.get("cache_salt") or ""), (ids,), len(ids))
        del raw, body  # thousands of streams must not each keep their text
        key = next(filter(None, map(call.request.headers.get, _ROUTING_HEADERS)), None)
        wake = call.output.set  # the listener must not hold `call`, or a cycle would keep prompts
        try:
            call.req = self.engine.submit(
                prompt, output_tokens, lambda _: wake(), key, streaming, arrived_ns, _rank_of(call)
            )
        except Refused as refusal:
            if not (streaming and refusal.in_stream):
                raise
            self._settle(call, refusal.outcome)
            response = await _open_stream(call.request)
            await response.write_eof(reply.refusal(refusal))
            return response
        return await (self._stream if streaming else self._whole)(call, call.req, reply)

    async def _stream(
        self, call: _HttpCall, req: EngineRequest, reply: wire.ReplyWriter
    ) -> web.StreamResponse:
        if call.fault == "no_usage":
            reply.include_usage = reply.continuous_usage = False
        await call.output.wait()  # SGLang's headers wait for the first output
        response = await _open_stream(call.request)
        events, sent = reply.opening(), 0
        while True:
            call.output.clear()
            fresh, sent = req.generated_tokens - sent, req.generated_tokens
            self._sent_tokens += fresh
            if req.finish_reason:
                break
            await response.write(events + reply.text(req, fresh))
            events = b""
            await call.output.wait()

        if call.fault in ("error", "cut", "drop", "stall"):
            events += reply.text(req, fresh)
        else:
            events += b'data: {"choices":[{"ind\n\n' if call.fault == "malformed" else b""
            events += reply.text(req, fresh, _finish_reason(call)) + reply.closing(req)
        if call.fault == "error":
            events += wire.error_event(Refused(500, _INJECTED)) + wire.DONE
        await self._finish(call, response, events)
        return response

    async def _whole(
        self, call: _HttpCall, req: EngineRequest, reply: wire.ReplyWriter
    ) -> web.StreamResponse:
        while not req.finish_reason:
            await call.output.wait()
            call.output.clear()
        self._sent_tokens += req.generated_tokens
        whole = reply.whole(req, _finish_reason(call))
        if call.fault == "no_usage":
            del whole["usage"]
        elif call.fault == "error":
            whole = {"error": wire.error(Refused(500, _INJECTED), "INTERNAL_SERVER_ERROR")}
        data = orjson.dumps(whole)
        if call.fault in ("cut", "drop", "stall", "malformed"):
            data = data[: len(data) // 2]
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(call.request)
        await self._finish(call, response, data)
        return response

    async def _finish(self, call: _HttpCall, response: web.StreamResponse, data: bytes) -> None:
        self._settle(call, call.fault or "ok")
        if call.fault == "stall":
            await response.write(data)
            await asyncio.Event().wait()  # until the client gives up
        elif call.fault == "drop":
            await response.write(data)
            self._drop(call, call.fault)
        else:
            await response.write_eof(data)

    def _draw_fault(self, now_ns: int) -> str | None:
        if self._first_request_ns is None:
            self._first_request_ns = now_ns
            for fault in self._faults.timed:
                asyncio.get_running_loop().call_later(fault.start_s, self._crash, fault.kind)
        return self._faults.draw((now_ns - self._first_request_ns) / NS_PER_S)

    def _drop(self, call: _HttpCall, outcome: str) -> None:
        self._settle(call, outcome)
        if call.request.transport:
            call.request.transport.close()

    def _crash(self, kind: str) -> None:
        if kind == "death":
            os._exit(1)
        for call in list(self._open):
            self._drop(call, kind)
        self.engine = self._start_engine()


async def read_body(request: web.Request) -> bytearray:
    """Unlike `request.read`, this does not keep the body for as long as the request lives."""
    raw = bytearray()
    while data := await request.content.readany():
        raw += data
        if len(raw) > request.client_max_size:
            raise Refused(413, f"The request is larger than {request.client_max_size} bytes.")
    return raw


def parse_body(raw: bytearray) -> dict[str, Any]:
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise Refused(400, f"The request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refused(400, "The request must be a JSON object.")
    return body


def json_response(data: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(data), status=status, content_type="application/json")


def error_response(refusal: Refused) -> web.Response:
    kind = "BadRequestError" if refusal.status == 400 else str(refusal.status.value)
    return json_response(wire.error(refusal, kind), refusal.status)


async def _open_stream(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    return response


def _output_tokens(body: dict[str, Any], fault: str | None) -> int:
    limits = (body.get("max_completion_tokens"), body.get("max_tokens"), _DEFAULT_OUTPUT_TOKENS)
    asked = next(limit for limit in limits if limit is not None)
    if not isinstance(asked, int) or asked < 0:
        raise Refused(400, "max_tokens must be a whole number, 0 or more.")
    if fault == "clip":
        return asked // 2
    return (asked + 1) // 2 if fault in HALF_WAY else asked


def _rank_of(call: _HttpCall) -> int | None:
    text = call.request.headers.get("X-Data-Parallel-Rank")
    try:
        return None if text is None else int(text)
    except ValueError:
        raise Refused(400, "Invalid X-Data-Parallel-Rank header: must be an integer") from None


def _finish_reason(call: _HttpCall) -> str:
    return "abort" if call.fault == "abort" else "length"
