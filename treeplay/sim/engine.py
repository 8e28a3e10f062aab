"""Model an SGLang server. The engine does no IO, and is given a real or a virtual clock.

Each DP rank has its own queue, batch and prefix cache. A request goes to the rank that it names, or
else to a rank by a hash of its routing key, or else to the rank with the fewest requests.

The model leaves out retraction, sliding-window and Mamba pools, a storage tier, cache-aware
scheduling and routing, and a host whose speed varies over time.
"""

import hashlib
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from http import HTTPStatus
from typing import Any

from treeplay.sim.batch import BatchedRank, Stepper
from treeplay.sim.cache import TokenizedPrompt
from treeplay.sim.disaggregation import DecodeRank
from treeplay.sim.http_process import HttpProcess
from treeplay.sim.rank import EngineRank, FixedTimingRank
from treeplay.sim.request import EngineClock, EngineRequest
from treeplay.sim.settings import EngineSettings, Speed

_SIMULATOR_ONLY_SETTINGS = ("prefill_ranks", "decode_total_tokens")


class RequestRejected(Exception):
    """The server rejects a request.

    `in_stream` means that SGLang's scheduler would reject it, so a streamed reply has status 200
    and carries the error as an event.
    """

    def __init__(self, status: int, message: str, in_stream: bool = False) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)
        self.in_stream = in_stream
        self.outcome = "queue_full" if status == 503 else "bad_request"  # in /sim/stats


class Engine:
    """An engine is one server. With PD disaggregation it decodes, and `prefill` prefills."""

    def __init__(
        self, clock: EngineClock, settings: EngineSettings, speed: Speed, role: str = "unified"
    ) -> None:
        self.clock, self.settings, self.role = clock, settings, role
        self.speed = speed.with_launch_jitter(settings.random_seed)
        self.startup_s = 10 + random.random()  # clients tell server launches apart by this time
        self.http_process = HttpProcess.create_if_needed(clock, self.speed)
        self.prefill: Engine | None = None
        if settings.prefill_ranks:
            self._create_prefill_side()
        self.ranks = self._make_ranks()
        self._step_carry = 0.5

    def _create_prefill_side(self) -> None:
        settings = self.settings
        prefill_settings = replace(
            settings, dp_size=settings.prefill_ranks, prefill_ranks=0, max_queued_requests=None
        )
        speed = replace(self.speed, start_jitter=0, host_jitter=0, front_delay_ms=0)
        speed = replace(speed, front_us_per_prompt_token=0, front_us_per_token=0)
        self.prefill = Engine(self.clock, prefill_settings, speed, "prefill")
        self.role = "decode"
        self.settings = replace(
            settings,
            max_total_tokens=settings.decode_total_tokens or settings.max_total_tokens,
            disable_radix_cache=True,
            enable_hierarchical_cache=False,
        )

    def _make_ranks(self) -> list[EngineRank]:
        rank_args = (self.clock, self.settings, self.speed)
        numbers = range(self.settings.dp_size)
        if self.speed.ttft_ms is not None:
            return [FixedTimingRank(*rank_args) for _ in numbers]
        seeds = [f"{self.settings.random_seed}/{number}" for number in numbers]
        steppers = [Stepper(self.clock, self.speed.step_jitter, seed) for seed in seeds]
        if self.settings.enable_dp_attention:
            steppers = steppers[:1] * len(numbers)  # one stepper drives all ranks
        if self.prefill:
            return [DecodeRank(*rank_args, stepper, self.prefill) for stepper in steppers]
        return [BatchedRank(*rank_args, stepper) for stepper in steppers]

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
        """Queue a request, or raise RequestRejected.

        `on_output` is called later: at the first token, after each stream interval, and at the end,
        when `finish_reason` is set.
        """
        self.check_context(prompt.tokens, output_tokens)
        index = self._route(routing_key) if to_rank is None else to_rank
        if not 0 <= index < len(self.ranks):
            raise RequestRejected(
                400, f"routed_dp_rank={index} out of range [0, {len(self.ranks)})"
            )
        rank, settings = self.ranks[index], self.settings
        if len(rank.queue) == settings.max_queued_requests:
            raise RequestRejected(503, "The request queue is full.", in_stream=True)
        if prompt.tokens >= settings.max_req_input_len:
            # SGLang counts it as a request with one token in and one out.
            rank.ended.update((name, streaming) for name in ("requests", "prompt", "generated"))
            message = (
                f"Input length ({prompt.tokens} tokens) exceeds the maximum allowed length "
                f"({settings.max_req_input_len} tokens)."
            )
            raise RequestRejected(400, message, in_stream=True)
        # Output that does not fit the pool is clipped with no error, as in SGLang.
        output_tokens = min(output_tokens, settings.max_total_num_tokens - 2 - prompt.tokens)
        arrived_ns = self.clock.now_ns() if arrived_ns is None else arrived_ns
        steps = self._decode_steps(output_tokens)
        req = EngineRequest(prompt, output_tokens, on_output, index, arrived_ns, streaming, steps)
        req.routing_key = routing_key
        if self.http_process:
            self.http_process.submit(req, rank)
        else:
            rank.submit(req)
        return req

    def abort(self, req: EngineRequest) -> None:
        """End a request now, unless it has ended. Its `on_output` is not called again."""
        if req.finish_reason is not None:
            return
        if self.http_process:
            self.http_process.abort(req, self.ranks[req.rank])
        else:
            self.ranks[req.rank].abort(req)

    def flush_cache(self) -> bool:
        """Empty the caches and return True, or return False if requests are running or waiting."""
        if any(rank.load for rank in self.ranks):
            return False
        for rank in self.ranks:
            rank.cache.flush()
        return self.prefill is None or self.prefill.flush_cache()

    def describe(self, version: str, flags: dict[str, Any]) -> dict[str, Any]:
        """Return the reply of /server_info. `flags` are only shown, and have no effect."""
        return {
            **{
                key: value
                for key, value in asdict(self.settings).items()
                if key not in _SIMULATOR_ONLY_SETTINGS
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
            raise RequestRejected(400, "Prompt cannot be empty")
        if prompt_tokens >= context:
            raise RequestRejected(
                400,
                f"The input ({prompt_tokens} tokens) is longer than the model's context length "
                f"({context} tokens).",
            )
        if prompt_tokens + output_tokens > context:
            raise RequestRejected(
                400,
                f"Requested token count exceeds the model's maximum context length of {context} "
                f"tokens. You requested a total of {prompt_tokens + output_tokens} tokens: "
                f"{prompt_tokens} tokens from the input messages and {output_tokens} tokens for "
                "the completion.",
            )

    def _route(self, routing_key: str | None) -> int:
        if routing_key is None:
            pending_prompts = self.http_process.pending_prompts if self.http_process else Counter()
            indexes = range(len(self.ranks))
            return min(indexes, key=lambda index: self.ranks[index].load + pending_prompts[index])
        digest = hashlib.blake2b(routing_key.encode(errors="replace"), digest_size=8).digest()
        if int.from_bytes(digest[:2]) < self.speed.routing_skew * 2**16:
            return 0
        return int.from_bytes(digest) % len(self.ranks)

    def _decode_steps(self, output_tokens: int) -> int:
        """Return how many decode steps an output takes.

        The rounding error carries over to the next request, so that the mean acceptance length is
        the configured one.
        """
        if output_tokens <= 1:
            return 0
        self._step_carry, steps = math.modf(
            self._step_carry + (output_tokens - 1) / self.speed.accept_length
        )
        return max(1, int(steps))
