"""Write SGLang's replies to chat and completion requests, as bytes."""

import time
import uuid
from typing import Any

import orjson

from treeplay.sim.engine import Engine, RequestRejected
from treeplay.sim.request import EngineRequest

DONE = b"data: [DONE]\n\n"
WORD = " sim"  # one token


def event(data: dict[str, Any]) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


def error(rejection: RequestRejected, kind: str) -> dict[str, Any]:
    message, code = str(rejection), rejection.status.value
    return {"object": "error", "message": message, "type": kind, "param": None, "code": code}


def error_event(rejection: RequestRejected) -> bytes:
    return event({"error": error(rejection, rejection.status.name)})


class ReplyWriter:
    def __init__(self, body: dict[str, Any], chat: bool, engine: Engine) -> None:
        options = body.get("stream_options") or {}
        if not isinstance(options, dict):
            raise RequestRejected(400, "stream_options must be an object.")
        self._chat, self._engine = chat, engine
        self.include_usage = bool(options.get("include_usage"))
        self.continuous_usage = bool(options.get("continuous_usage_stats"))
        self._cache_details = bool(body.get("return_cached_tokens_details"))
        self._spec_details = bool(body.get("return_spec_tokens_details"))
        self._head = {
            "id": uuid.uuid4().hex,
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": body.get("model") or engine.settings.served_model_name,
        }

    def before_output(self) -> bytes:
        """Return the events that do not wait for the first token."""
        return b""

    def opening(self, req: EngineRequest) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return event(self._delta(delta, None)) if self._chat else b""

    def text(self, req: EngineRequest, tokens: int, finish_reason: str | None = None) -> bytes:
        """Return the events for the next tokens. A chat's finish reason gets its own event."""
        if self._chat:
            chunk = self._delta({"content": WORD * tokens}, None)
        else:
            chunk = self._chunk({"text": WORD * tokens}, finish_reason) | {"usage": None}
        if self.continuous_usage:
            chunk["usage"] = self._usage(req)
        if self._chat and finish_reason:
            return (event(chunk) if tokens else b"") + event(self._delta({}, finish_reason))
        return event(chunk) if tokens or finish_reason else b""

    def closing(self, req: EngineRequest, finish_reason: str) -> bytes:
        empty: dict[str, Any] = self._head | {"choices": [], "usage": None}
        extension = self._extension(req)
        events = event(empty | extension) if extension else b""
        if self.include_usage:
            events += event(empty | {"usage": self._usage(req)})
        return events + DONE

    def failure(self, rejection: RequestRejected) -> bytes:
        """Return the events that end a stream with an error."""
        return error_event(rejection) + DONE

    def rejection_stream(self, rejection: RequestRejected) -> bytes:
        """Return a stream that carries only an error.

        As in SGLang, the usage after the error is meaningless: 1 + 1 tokens after a 400, else 0.
        """
        usage = self._counts(1, 1, 0) if rejection.status == 400 else self._counts(0, 0, None)
        last = event(self._head | {"choices": [], "usage": usage}) if self.include_usage else b""
        return error_event(rejection) + last + DONE

    def unstreamed(self, req: EngineRequest, finish_reason: str) -> dict[str, Any]:
        """Return the reply to a request that is not streamed."""
        text = WORD * req.generated_tokens
        message = {"role": "assistant", "content": text, "reasoning_content": None}
        reply = self._chunk({"message": message} if self._chat else {"text": text}, finish_reason)
        reply["object"] = "chat.completion" if self._chat else "text_completion"
        versions = [{"version": "default", "start": 0, "end": req.generated_tokens}]
        metadata = {"weight_version": "default", "weight_versions": versions}
        usage = self._usage(req) | {"completion_tokens_details": None}
        return reply | {"usage": usage, "metadata": metadata} | self._extension(req)

    def _delta(self, delta: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        return self._chunk({"delta": {"reasoning_content": None, **delta}}, finish_reason)

    def _chunk(self, output: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        rest = {"logprobs": None, "finish_reason": finish_reason, "matched_stop": None}
        return {**self._head, "choices": [{"index": 0, **output, **rest}]}

    def _usage(self, req: EngineRequest) -> dict[str, Any]:
        return self._counts(req.prompt.tokens, req.generated_tokens, req.cached_tokens)

    def _counts(self, prompt: int, completion: int, cached: int | None) -> dict[str, Any]:
        reported = cached is not None and self._engine.settings.enable_cache_report
        usage = {
            "prompt_tokens": prompt,
            "total_tokens": prompt + completion,
            "completion_tokens": completion,
            "prompt_tokens_details": {"cached_tokens": cached} if reported else None,
            "reasoning_tokens": 0,
        }
        return usage | {"completion_tokens_details": None} if self._chat else usage

    def _extension(self, req: EngineRequest) -> dict[str, Any]:
        details: dict[str, Any] = {}
        if self._cache_details and req.cached_tokens:
            details["cached_tokens_details"] = {"device": req.device_hit, "host": req.host_hit}
        if self._spec_details and req.steps and self._engine.speed.draft_tokens:
            details["spec_tokens_details"] = _speculation(req, self._engine.speed.draft_tokens)
        return {"sglext": details} if details else {}


def _speculation(req: EngineRequest, draft_tokens: int) -> dict[str, Any]:
    """Return SGLang's speculative decoding details, with accepted drafts spread evenly."""
    correct = req.generated_tokens - 1 - req.steps
    proposed = req.steps * (draft_tokens - 1)
    fewest, steps_with_more = divmod(correct, req.steps)
    histogram = [0] * fewest + [req.steps - steps_with_more]
    if steps_with_more:
        histogram.append(steps_with_more)
    return {
        "spec_accept_rate": correct / proposed,
        "spec_accept_length": req.generated_tokens / req.steps,  # SGLang counts prefill's token too
        "spec_cap_length": 0.0,
        "spec_block_accept_length": 0.0,
        "spec_num_correct_drafts": correct,
        "spec_num_proposed_drafts": proposed,
        "spec_verify_ct": req.steps,
        "spec_correct_drafts_histogram": histogram,
        "spec_cap_lens_histogram": [],
    }
