"""The model of an SGLang server. It does no IO and is given its clock, real or virtual."""

import hashlib
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from http import HTTPStatus
from typing import Any

from treeplay.sim.batch import BatchedRank
from treeplay.sim.cache import TokenizedPrompt
from treeplay.sim.http_process import HttpProcess
from treeplay.sim.rank import EngineRank, PacedRank
from treeplay.sim.request import EngineClock, EngineRequest
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.sim.split import DecodeRank
from treeplay.sim.stepper import Stepper

_NOT_SGLANGS = ("prefill_ranks", "decode_total_tokens")


class Refused(Exception):
    """`in_stream`: SGLang's scheduler refuses it, so a streamed reply has status 200."""

    def __init__(self, status: int, message: str, in_stream: bool = False) -> None:
        super().__init__(message)
        self.status, self.in_stream = HTTPStatus(status), in_stream
        self.outcome = "queue_full" if status == 503 else "bad_request"  # in /sim/stats


class Engine:
    """With split roles, this is the side that decodes, and `prefill` is the other."""

    def __init__(
        self, clock: EngineClock, settings: EngineSettings, speed: Speed, role: str = "unified"
    ) -> None:
        self.clock, self.settings, self.role = clock, settings, role
        self.speed = speed.at_a_start(settings.random_seed)
        self.startup_s = 10 + random.random()  # no two starts of SGLang take equally long
        self.http_process = HttpProcess.if_costly(clock, self.speed)
        self.prefill: Engine | None = None
        if settings.prefill_ranks:
            self._split_roles()
        self.ranks = self._make_ranks()
        self._step_carry = 0.5

    def _split_roles(self) -> None:
        both = self.settings
        own = replace(both, dp_size=both.prefill_ranks, prefill_ranks=0, max_queued_requests=None)
        speed = replace(self.speed, start_jitter=0, host_jitter=0, front_delay_ms=0)
        speed = replace(speed, front_us_per_prompt_token=0, front_us_per_token=0)
        self.prefill, self.role = Engine(self.clock, own, speed, "prefill"), "decode"
        self.settings = replace(
            both,
            max_total_tokens=both.decode_total_tokens or both.max_total_tokens,
            disable_radix_cache=True,
            enable_hierarchical_cache=False,
        )

    def _make_ranks(self) -> list[EngineRank]:
        parts, numbers = (self.clock, self.settings, self.speed), range(self.settings.dp_size)
        if self.speed.ttft_ms is not None:
            return [PacedRank(*parts) for _ in numbers]
        seeds = [f"{self.settings.random_seed}/{number}" for number in numbers]
        steppers = [Stepper(self.clock, self.speed.step_jitter, seed) for seed in seeds]
        if self.settings.enable_dp_attention:
            steppers = steppers[:1] * len(numbers)
        if self.prefill:
            return [DecodeRank(*parts, stepper, self.prefill) for stepper in steppers]
        return [BatchedRank(*parts, stepper) for stepper in steppers]

    def submit(
        self,
        prompt: TokenizedPrompt,
        output_tokens: int,
        on_output: Callable[[EngineRequest], None],
        routing_key: str | None = None,
        streaming: bool = True,
        arrived_ns: int | None = None,
        to_rank: int | None = None,
    ) -> EngineRequest:
        """Queue a request, or raise Refused.

        `on_output` is called later: at the first token, after each stream interval, and at the end,
        when `finish_reason` is set.
        """
        self.check_context(prompt.tokens, output_tokens)
        index = self._route(routing_key) if to_rank is None else to_rank
        if not 0 <= index < len(self.ranks):
            raise Refused(400, f"routed_dp_rank={index} out of range [0, {len(self.ranks)})")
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
        req.routing_key = routing_key
        if self.http_process:
            self.http_process.pass_on(req, rank)
        else:
            rank.submit(req)
        return req

    def abort(self, req: EngineRequest) -> None:
        """End a request now, if it has not ended. Its listener hears no more."""
        if req.finish_reason is None and self.http_process:
            self.http_process.abort(req, self.ranks[req.rank])
        elif req.finish_reason is None:
            self.ranks[req.rank].abort(req)

    def flush_cache(self) -> bool:
        if any(rank.load for rank in self.ranks):
            return False
        for rank in self.ranks:
            rank.cache.flush()
        return self.prefill is None or self.prefill.flush_cache()

    def describe(self, version: str, flags: dict[str, Any]) -> dict[str, Any]:
        """As /server_info does. `flags` are only shown, and have no effect."""
        return {
            **{
                key: value
                for key, value in asdict(self.settings).items()
                if key not in _NOT_SGLANGS
            },
            "tp_size": self.settings.dp_size if self.settings.enable_dp_attention else 1,
            "disaggregation_mode": "null" if self.role == "unified" else self.role,
            "speculative_algorithm": "EAGLE" if self.speed.draft_tokens else None,
            "status": "ready",
            "max_total_num_tokens": self.settings.max_total_num_tokens,
            "max_req_input_len": self.settings.max_req_input_len,
            "version": version,
            **flags,
            "simulated": True,
        }

    def check_context(self, prompt_tokens: int, output_tokens: int) -> None:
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
            coming = self.http_process.coming if self.http_process else Counter()
            return min(range(len(self.ranks)), key=lambda at: self.ranks[at].load + coming[at])
        digest = hashlib.blake2b(routing_key.encode(errors="replace"), digest_size=8).digest()
        if int.from_bytes(digest[:2]) < self.speed.routing_skew * 2**16:
            return 0
        return int.from_bytes(digest) % len(self.ranks)

    def _decode_steps(self, output_tokens: int) -> int:
        """What rounding takes from one request goes to the next, so the mean is the one set."""
        if output_tokens <= 1:
            return 0
        self._step_carry, steps = math.modf(
            self._step_carry + (output_tokens - 1) / self.speed.accept_length
        )
        return max(1, int(steps))
