"""The model of an SGLang server. It does no IO and is given its clock, real or virtual."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import asdict
from http import HTTPStatus
from typing import Any

from treeplay.sim.cache import TokenizedPrompt
from treeplay.sim.rank import BatchedRank, EngineRank, PacedRank
from treeplay.sim.request import EngineClock, EngineRequest
from treeplay.sim.settings import EngineSettings, Speed


class Refused(Exception):
    """`in_stream`: SGLang's scheduler refuses it, so a streamed reply has status 200."""

    def __init__(self, status: int, message: str, in_stream: bool = False) -> None:
        super().__init__(message)
        self.status, self.in_stream = HTTPStatus(status), in_stream
        self.outcome = "queue_full" if status == 503 else "bad_request"  # in /sim/stats


class Engine:
    def __init__(self, clock: EngineClock, settings: EngineSettings, speed: Speed) -> None:
        self.clock, self.settings, self.speed = clock, settings, speed
        kind = BatchedRank if speed.ttft_ms is None else PacedRank
        numbers = range(settings.dp_size)
        self.ranks: list[EngineRank] = [kind(clock, settings, speed, i) for i in numbers]
        self._step_carry = 0.5

    def submit(
        self,
        prompt: TokenizedPrompt,
        output_tokens: int,
        on_output: Callable[[EngineRequest], None],
        routing_key: str | None = None,
        streaming: bool = True,
        arrived_ns: int | None = None,
    ) -> EngineRequest:
        """Queue a request, or raise Refused.

        `on_output` is called later: at the first token, after each stream interval, and at the end,
        when `finish_reason` is set.
        """
        self._check_context(prompt.tokens, output_tokens)
        index = self._route(routing_key)
        rank, settings = self.ranks[index], self.settings
        if len(rank.queue) == settings.max_queued_requests:
            raise Refused(503, "The request queue is full.", in_stream=True)
        if prompt.tokens >= settings.max_req_input_len:
            # SGLang counts it as a request with one token in and one out.
            rank.ended.update((name, streaming) for name in ("requests", "prompt", "generated"))
            message = (
                f"Input length ({prompt.tokens} tokens) exceeds the maximum allowed length "
                f"({settings.max_req_input_len} tokens)."
            )
            raise Refused(400, message, in_stream=True)
        # Output that does not fit the pool is clipped with no error, as in SGLang.
        output_tokens = min(output_tokens, settings.max_total_num_tokens - 2 - prompt.tokens)
        arrived_ns = self.clock.now_ns() if arrived_ns is None else arrived_ns
        steps = self._decode_steps(output_tokens)
        req = EngineRequest(prompt, output_tokens, on_output, index, arrived_ns, streaming, steps)
        rank.submit(req)
        return req

    def abort(self, req: EngineRequest) -> None:
        """End a request now, if it has not ended. Its listener hears no more."""
        if req.finish_reason is None:
            self.ranks[req.rank].abort(req)

    def flush_cache(self) -> bool:
        if any(rank.load for rank in self.ranks):
            return False
        for rank in self.ranks:
            rank.cache.flush()
        return True

    def describe(self, version: str, flags: dict[str, Any]) -> dict[str, Any]:
        """As /server_info does. `flags` are only shown, and have no effect."""
        return {
            **asdict(self.settings),
            "tp_size": 1,
            "disaggregation_mode": "null",
            "hicache_write_policy": "write_through",
            "speculative_algorithm": "EAGLE" if self.speed.draft_tokens else None,
            "status": "ready",
            "max_total_num_tokens": self.settings.max_total_num_tokens,
            "max_req_input_len": self.settings.max_req_input_len,
            "version": version,
            **flags,
            "simulated": True,
        }

    def _check_context(self, prompt_tokens: int, output_tokens: int) -> None:
        context = self.settings.context_length
        if prompt_tokens < 1:
            raise Refused(400, "Prompt cannot be empty")
        if prompt_tokens >= context:
            raise Refused(
                400,
                f"The input ({prompt_tokens} tokens) is longer than the model's context length "
                f"({context} tokens).",
            )
        if prompt_tokens + output_tokens > context:
            raise Refused(
                400,
                f"Requested token count exceeds the model's maximum context length of {context} "
                f"tokens. You requested a total of {prompt_tokens + output_tokens} tokens: "
                f"{prompt_tokens} tokens from the input messages and {output_tokens} tokens for "
                "the completion.",
            )

    def _route(self, routing_key: str | None) -> int:
        if routing_key is None:
            return min(range(len(self.ranks)), key=lambda index: self.ranks[index].load)
        digest = hashlib.blake2b(routing_key.encode(errors="replace"), digest_size=8).digest()
        return int.from_bytes(digest) % len(self.ranks)

    def _decode_steps(self, output_tokens: int) -> int:
        """What rounding takes from one request goes to the next, so the mean is the one set."""
        if output_tokens <= 1:
            return 0
        self._step_carry, steps = math.modf(
            self._step_carry + (output_tokens - 1) / self.speed.accept_length
        )
        return max(1, int(steps))
