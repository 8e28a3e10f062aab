"""Serve the Messages and Responses APIs as SGLang does: as chat, with other events.

SGLang's quirks are kept. On Messages an aborted reply ends like a finished one, and a cache miss is
not reported. On Responses the stream opens before the first token, and unreported hits read as 0.
"""

import uuid
from typing import Any

import orjson

from treeplay.sim.engine import Engine, RequestRejected
from treeplay.sim.request import EngineRequest
from treeplay.sim.wire import WORD, ReplyWriter, event


def as_chat(body: dict[str, Any]) -> dict[str, Any]:
    """Return a request to either API as a chat request. What is not text counts as its JSON."""
    items = body.get("input", body.get("messages"))
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not (items and isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise RequestRejected(400, "The prompt must be a list of objects, and cannot be empty.")
    if system := body.get("system") or body.get("instructions"):
        items = [{"role": "system", "content": system}, *items]
    messages = [
        {"role": item.get("role", "tool"), "content": _text(item.get("content", item))}
        for item in items
    ]
    kept = {key: body[key] for key in ("model", "stream", "tools", "cache_salt") if key in body}
    limit = body.get("max_output_tokens", body.get("max_tokens"))
    return kept | {"messages": messages, "max_tokens": limit}


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    text = content.get("text") if isinstance(content, dict) else content
    return text if isinstance(text, str) else orjson.dumps(content).decode()


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %s\n" % kind.encode() + event({"type": kind, **fields})


class _TranslatedWriter(ReplyWriter):
    def __init__(self, body: dict[str, Any], engine: Engine) -> None:
        super().__init__(body, True, engine)
        self.include_usage = True
        self._head = {"id": uuid.uuid4().hex, "model": self._head["model"]}

    def rejection_stream(self, rejection: RequestRejected) -> bytes:
        return self.before_output() + self.failure(rejection)

    def _reported_hit(self, req: EngineRequest) -> int:
        return req.cached_tokens if self._engine.settings.enable_cache_report else 0


class MessagesWriter(_TranslatedWriter):
    def opening(self, req: EngineRequest) -> bytes:
        message = self._message([], self._input_usage(req) | {"output_tokens": 0})
        block = _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        return _event("message_start", message=message) + block

    def text(self, req: EngineRequest, tokens: int, finish_reason: str | None = None) -> bytes:
        delta = {"type": "text_delta", "text": WORD * tokens}
        return _event("content_block_delta", index=0, delta=delta) if tokens else b""

    def closing(self, req: EngineRequest, finish_reason: str) -> bytes:
        usage = {"output_tokens": req.generated_tokens if self.include_usage else 0}
        end = _event("message_delta", delta=self._stop(finish_reason), usage=usage)
        return _event("content_block_stop", index=0) + end + _event("message_stop")

    def failure(self, rejection: RequestRejected) -> bytes:
        error = {"type": "api_error", "message": str(rejection)}
        return _event("error", error=error) + _event("message_stop")

    def unstreamed(self, req: EngineRequest, finish_reason: str) -> dict[str, Any]:
        content = [{"type": "text", "text": WORD * req.generated_tokens}]
        usage = self._input_usage(req) | {"output_tokens": req.generated_tokens}
        return self._message(content, usage) | self._stop(finish_reason)

    def _message(self, content: list[Any], usage: dict[str, int]) -> dict[str, Any]:
        message = {"type": "message", "role": "assistant", "content": content, "usage": usage}
        return self._head | message

    def _input_usage(self, req: EngineRequest) -> dict[str, int]:
        hit = self._reported_hit(req)
        usage = {"input_tokens": req.prompt.tokens - hit}
        return usage | {"cache_read_input_tokens": hit} if hit else usage

    def _stop(self, finish_reason: str) -> dict[str, str]:
        return {"stop_reason": "max_tokens" if finish_reason == "length" else "end_turn"}


class ResponsesWriter(_TranslatedWriter):
    def before_output(self) -> bytes:
        return _event("response.created", response=self._response("in_progress"))

    def opening(self, req: EngineRequest) -> bytes:
        return _event("response.output_item.added", output_index=0, item=self._item(0))

    def text(self, req: EngineRequest, tokens: int, finish_reason: str | None = None) -> bytes:
        place = {"output_index": 0, "content_index": 0}
        return _event("response.output_text.delta", delta=WORD * tokens, **place) if tokens else b""

    def closing(self, req: EngineRequest, finish_reason: str) -> bytes:
        item, response = self._item(req.generated_tokens), self.unstreamed(req, finish_reason)
        done = _event("response.output_item.done", output_index=0, item=item)
        return done + _event(f"response.{response['status']}", response=response)

    def failure(self, rejection: RequestRejected) -> bytes:
        return _event("response.failed", response=self._failed(str(rejection)))

    def unstreamed(self, req: EngineRequest, finish_reason: str) -> dict[str, Any]:
        if finish_reason != "length":
            return self._failed("Generation aborted")
        usage = {
            "input_tokens": req.prompt.tokens,
            "input_tokens_details": {"cached_tokens": self._reported_hit(req)},
            "output_tokens": req.generated_tokens,
            "total_tokens": req.prompt.tokens + req.generated_tokens,
        }
        return self._response("incomplete") | {
            "output": [self._item(req.generated_tokens)],
            "incomplete_details": {"reason": "max_output_tokens"},
            "usage": usage if self.include_usage else None,
        }

    def _response(self, status: str) -> dict[str, Any]:
        return self._head | {"object": "response", "status": status, "output": [], "usage": None}

    def _failed(self, message: str) -> dict[str, Any]:
        return self._response("failed") | {"error": {"code": "server_error", "message": message}}

    def _item(self, tokens: int) -> dict[str, Any]:
        content = [{"type": "output_text", "text": WORD * tokens}] if tokens else []
        return {"type": "message", "role": "assistant", "content": content}


WRITERS = {"/v1/messages": MessagesWriter, "/v1/responses": ResponsesWriter}
