"""Serve the requests of every API from the engine, and inject the planned faults.

Every request that is received ends in exactly one outcome, which is counted before its last bytes
are sent.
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

from treeplay.sim import tokens, translated, wire
from treeplay.sim.cache import TokenizedPrompt
from treeplay.sim.engine import Engine, RequestRejected
from treeplay.sim.faults import FAULT_KINDS, MID_STREAM_FAULTS, FaultPlan
from treeplay.sim.request import NS_PER_S, EngineRequest
from treeplay.sim.settings import EngineSettings, Speed

_DEFAULT_OUTPUT_TOKENS = 128
_ROUTING_HEADERS = ("X-SMG-Routing-Key", "X-Correlation-ID")
_OUTCOMES = ("ok", "disconnected", "bad_request", "queue_full", *FAULT_KINDS)
_INJECTED_MESSAGE = "The simulator injected this fault."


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
    output: asyncio.Event = field(default_factory=asyncio.Event)  # set when there is new output


class GenerationHandler:
    def __init__(self, settings: EngineSettings, speed: Speed, faults: FaultPlan) -> None:
        self._start_engine = partial(Engine, RealClock(), settings, speed)
        self.engine = self._start_engine()
        self._faults = faults
        self._first_request_ns: int | None = None
        self._in_flight: set[_HttpCall] = set()  # the calls that have no outcome yet
        self._outcomes = Counter(dict.fromkeys(_OUTCOMES, 0))
        self._received = self._sent_tokens = 0

    def stats(self) -> dict[str, Any]:
        return {
            "received": self._received,
            "in_flight": len(self._in_flight),
            "outcomes": self._outcomes,
            "output_tokens_sent": self._sent_tokens,
        }

    async def serve(self, request: web.Request) -> web.StreamResponse:
        call = _HttpCall(request)
        self._received += 1
        self._in_flight.add(call)
        try:
            return await self._answer(call)
        except RequestRejected as rejection:
            self._count_outcome(call, rejection.outcome)
            return error_response(rejection)
        except ConnectionError:
            return web.Response()
        finally:  # also reached when a closed connection cancels the handler
            self._count_outcome(call, "disconnected")

    def _count_outcome(self, call: _HttpCall, outcome: str) -> None:
        """Count a call's outcome unless it has one already, and free its place in the engine."""
        if call in self._in_flight:
            self._in_flight.remove(call)
            self._outcomes[outcome] += 1
            if call.req:
                self.engine.abort(call.req)

    async def _answer(self, call: _HttpCall) -> web.StreamResponse:
        raw = await read_body(call.request)
        # Stamped before parsing, so that --ttft-ms includes the parsing.
        arrived_ns = self.engine.clock.now_ns()
        call.fault = self._draw_fault(arrived_ns)
        if call.fault in ("restart", "death"):
            self._crash(call.fault)
        elif call.fault == "hangup":
            self._drop(call, call.fault)
        elif call.fault in ("http500", "http503"):
            self._count_outcome(call, call.fault)
            return error_response(
                RequestRejected(int(call.fault.removeprefix("http")), _INJECTED_MESSAGE)
            )
        if call not in self._in_flight:
            return web.Response()

        body = parse_body(raw)
        chat = call.request.path != "/v1/completions"
        reply: wire.ReplyWriter
        if writer := translated.WRITERS.get(call.request.path):
            body = translated.as_chat(body)
            reply = writer(body, self.engine)
        else:
            reply = wire.ReplyWriter(body, chat, self.engine)
        streaming = bool(body.get("stream"))
        ids = tokens.from_request(body, chat)
        output_tokens = _output_tokens(body, call.fault)
        prompt = TokenizedPrompt(str(body.get("cache_salt") or ""), (ids,), len(ids))
        del raw, body  # thousands of streams must not each keep their text
        key = next(filter(None, map(call.request.headers.get, _ROUTING_HEADERS)), None)
        # The listener must not refer to `call`, or a reference cycle would keep the prompt in
        # memory.
        wake = call.output.set
        try:
            call.req = self.engine.submit(
                prompt, output_tokens, lambda _: wake(), key, streaming, arrived_ns, _rank_of(call)
            )
        except RequestRejected as rejection:
            if not (streaming and rejection.in_stream):
                raise
            self._count_outcome(call, rejection.outcome)
            response = await _open_stream(call.request)
            await response.write_eof(reply.rejection_stream(rejection))
            return response
        if streaming:
            return await self._stream(call, call.req, reply)
        return await self._reply_unstreamed(call, call.req, reply)

    async def _stream(
        self, call: _HttpCall, req: EngineRequest, reply: wire.ReplyWriter
    ) -> web.StreamResponse:
        if call.fault == "no_usage":
            reply.include_usage = reply.continuous_usage = False
        if events := reply.before_output():
            response = await _open_stream(call.request)
            await response.write(events)
            await call.output.wait()
        else:
            await call.output.wait()  # SGLang's headers wait for the first output
            response = await _open_stream(call.request)
        events = reply.opening(req)
        sent_tokens = 0
        while True:
            call.output.clear()
            new_tokens = req.generated_tokens - sent_tokens
            sent_tokens = req.generated_tokens
            self._sent_tokens += new_tokens
            if req.finish_reason:
                break
            await response.write(events + reply.text(req, new_tokens))
            events = b""
            await call.output.wait()

        if call.fault in ("error", "cut", "drop", "stall"):
            events += reply.text(req, new_tokens)
        else:
            if call.fault == "malformed":
                events += b'data: {"choices":[{"ind\n\n'
            reason = _finish_reason(call)
            events += reply.text(req, new_tokens, reason) + reply.closing(req, reason)
        if call.fault == "error":
            events += reply.failure(RequestRejected(500, _INJECTED_MESSAGE))
        await self._finish(call, response, events)
        return response

    async def _reply_unstreamed(
        self, call: _HttpCall, req: EngineRequest, reply: wire.ReplyWriter
    ) -> web.StreamResponse:
        while not req.finish_reason:
            await call.output.wait()
            call.output.clear()
        self._sent_tokens += req.generated_tokens
        body = reply.unstreamed(req, _finish_reason(call))
        if call.fault == "no_usage":
            del body["usage"]
        elif call.fault == "error":
            body = {
                "error": wire.error(
                    RequestRejected(500, _INJECTED_MESSAGE), "INTERNAL_SERVER_ERROR"
                )
            }
        data = orjson.dumps(body)
        if call.fault in ("cut", "drop", "stall", "malformed"):
            data = data[: len(data) // 2]
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(call.request)
        await self._finish(call, response, data)
        return response

    async def _finish(self, call: _HttpCall, response: web.StreamResponse, data: bytes) -> None:
        self._count_outcome(call, call.fault or "ok")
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
        self._count_outcome(call, outcome)
        if call.request.transport:
            call.request.transport.close()

    def _crash(self, kind: str) -> None:
        if kind == "death":
            os._exit(1)
        for call in list(self._in_flight):
            self._drop(call, kind)
        self.engine = self._start_engine()


async def read_body(request: web.Request) -> bytearray:
    """Return the request's body. Unlike `request.read`, this leaves no copy on the request."""
    raw = bytearray()
    while data := await request.content.readany():
        raw += data
        if len(raw) > request.client_max_size:
            raise RequestRejected(
                413, f"The request is larger than {request.client_max_size} bytes."
            )
    return raw


def parse_body(raw: bytearray) -> dict[str, Any]:
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise RequestRejected(400, f"The request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestRejected(400, "The request must be a JSON object.")
    return body


def json_response(data: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(data), status=status, content_type="application/json")


def error_response(rejection: RequestRejected) -> web.Response:
    kind = "BadRequestError" if rejection.status == 400 else str(rejection.status.value)
    return json_response(wire.error(rejection, kind), rejection.status)


async def _open_stream(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    return response


def _output_tokens(body: dict[str, Any], fault: str | None) -> int:
    limits = (body.get("max_completion_tokens"), body.get("max_tokens"), _DEFAULT_OUTPUT_TOKENS)
    max_tokens = next(limit for limit in limits if limit is not None)
    if not isinstance(max_tokens, int) or max_tokens < 0:
        raise RequestRejected(400, "max_tokens must be a whole number, 0 or more.")
    if fault == "clip":
        return max_tokens // 2
    return (max_tokens + 1) // 2 if fault in MID_STREAM_FAULTS else max_tokens


def _rank_of(call: _HttpCall) -> int | None:
    text = call.request.headers.get("X-Data-Parallel-Rank")
    try:
        return None if text is None else int(text)
    except ValueError:
        raise RequestRejected(
            400, "Invalid X-Data-Parallel-Rank header: must be an integer"
        ) from None


def _finish_reason(call: _HttpCall) -> str:
    return "abort" if call.fault == "abort" else "length"
