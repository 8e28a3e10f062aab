"""Declare the settings of a simulated server. The defaults resemble one node with 8 GPUs."""

import math
import random
from dataclasses import dataclass, replace

from treeplay.errors import InputError
from treeplay.option import Group
from treeplay.values import count, fraction, number, positive

_engine = Group("the simulated server (flags are named as SGLang's, and sizes are per DP rank)")
_speed = Group("the simulated server's speed")
_disaggregation = Group("prefill/decode (PD) disaggregation, behind a router")
_size = positive(count)
_rate = positive(number)
WRITE_POLICIES = ("write_through", "write_back")


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """These settings are named as SGLang's flags, and are shown in /server_info.

    Sizes are per DP rank.
    """

    served_model_name: str = _engine.option(
        "simulated", str, "NAME", "the name of the served model"
    )
    context_length: int = _engine.option(
        1_048_576, _size, "N", "the most tokens of prompt and output in one request"
    )
    dp_size: int = _engine.option(8, _size, "N", "the number of data-parallel (DP) ranks")
    enable_dp_attention: bool = _engine.switch(
        "use DP attention: all ranks run each forward pass together, as slowly as the slowest"
    )
    max_total_tokens: int = _engine.option(
        6_291_456, _size, "N", "the size of each rank's KV cache on the GPU, in tokens"
    )
    page_size: int = _engine.option(
        64, _size, "N", "the tokens in a KV page; prefix hits are rounded down to whole pages"
    )
    disable_radix_cache: bool = _engine.switch("turn off the prefix cache")
    enable_hierarchical_cache: bool = _engine.switch("add a cache tier in host memory (HiCache)")
    hicache_ratio: float = _engine.option(
        2.0, _rate, "N", "the size of the host tier, as a multiple of the KV cache on the GPU"
    )
    max_running_requests: int = _engine.option(
        1024, _size, "N", "the most requests that a rank runs at once"
    )
    max_queued_requests: int | None = _engine.option(
        None, _size, "N", "the most requests that may wait in a rank's queue (default: no limit)"
    )
    chunked_prefill_size: int = _engine.option(
        16_384, _size, "N", "the most tokens in one prefill pass"
    )
    stream_interval: int = _engine.option(
        10, _size, "N", "the approximate number of tokens in a streamed chunk"
    )
    enable_cache_report: bool = True
    enable_metrics: bool = True
    random_seed: int = _engine.option(0, count, "N", "the seed of the jitter and the faults")
    prefill_ranks: int = _disaggregation.option(
        0, count, "N", "the number of prefill ranks; if above 0, the --dp-size ranks only decode"
    )
    decode_total_tokens: int | None = _disaggregation.option(
        None,
        _size,
        "N",
        "the size of each decode rank's KV cache, in tokens (default: --max-total-tokens)",
    )
    hicache_write_policy: str = _engine.option(
        "write_through",
        str,
        f"{{{','.join(WRITE_POLICIES)}}}",
        "when KV is copied to the host tier: at once (write_through) or on eviction (write_back)",
        choices=WRITE_POLICIES,
    )

    @property
    def writes_back(self) -> bool:
        return self.hicache_write_policy == "write_back"

    @property
    def host_tokens(self) -> int:
        ratio = self.hicache_ratio if self.enable_hierarchical_cache else 0
        return round(self.max_total_num_tokens * ratio)

    @property
    def max_total_num_tokens(self) -> int:
        return self.max_total_tokens - self.max_total_tokens % self.page_size

    @property
    def max_req_input_len(self) -> int:
        return min(self.context_length, self.max_total_num_tokens) - 6  # SGLang's margin


@dataclass(frozen=True, slots=True)
class Speed:
    """These speeds are left out of /server_info, since a real server does not report its speed."""

    step_ms: float = _speed.option(
        18.0, number, "N", "the time of one decode step with an empty batch, in ms"
    )
    step_ms_per_request: float = _speed.option(
        0.25, number, "N", "the time that each request in the batch adds to a decode step, in ms"
    )
    step_ms_per_mtok: float = _speed.option(
        0.0,
        number,
        "N",
        "the time that 1M tokens of context in the batch add to a decode step, in ms",
    )
    step_ms_per_longest_mtok: float = _speed.option(
        0.0,
        number,
        "N",
        "the time that 1M tokens of the batch's longest context add to a decode step, in ms",
    )
    step_jitter: float = _speed.option(
        0.0, fraction, "N", "the standard deviation of a forward pass's time, such as 5%"
    )
    start_jitter: float = _speed.option(
        0.0,
        fraction,
        "N",
        "the standard deviation of GPU speed between server launches, such as 0.3%; "
        "each launch draws anew unless --random-seed is given",
    )
    host_jitter: float = _speed.option(
        0.0,
        fraction,
        "N",
        "the standard deviation of host speed between server launches, such as 5%; "
        "it scales the front end's times and --prefill-launch-ms",
    )
    prefill_tok_s: float = _speed.option(
        50e3, _rate, "N", "the prefill speed of one rank, in uncached tokens per second"
    )
    prefill_pass_ms: float | None = _speed.option(
        None, number, "N", "the base time of a prefill pass, in ms (default: the same as --step-ms)"
    )
    prefill_halves_at: int | None = _speed.option(
        None,
        _size,
        "N",
        "the context length at which prefill is half as fast, in tokens "
        "(default: the context does not slow prefill)",
    )
    prefill_launch_ms: float = _speed.option(
        0.0, number, "N", "the minimum time of a prefill pass (its kernel launch overhead), in ms"
    )
    prefill_us_per_hit_token: float = _speed.option(
        0.0, number, "N", "the scheduler's time for each cached token of a prompt, in microseconds"
    )
    host_load_tok_s: float = _speed.option(
        1e6, _rate, "N", "the speed of loading KV from the host tier, in tokens per second"
    )
    accept_length: float = _speed.option(
        2.5,
        number,
        "N",
        "the mean acceptance length, in tokens per decode step; 1 turns off speculative decoding",
    )
    transfer_tok_s: float = _speed.option(
        5e6,
        _rate,
        "N",
        "the speed of KV transfer from prefill to decode ranks, in tokens per second",
    )
    front_us_per_prompt_token: float = _speed.option(
        0.0, number, "N", "the HTTP front end's CPU time for each prompt token, in microseconds"
    )
    front_us_per_token: float = _speed.option(
        0.0, number, "N", "the HTTP front end's CPU time for each output token, in microseconds"
    )
    front_delay_ms: float = _speed.option(
        0.0,
        number,
        "N",
        "the time that each prompt waits in the HTTP front end without using CPU, in ms",
    )
    tokenizer_threads: int = _speed.option(
        0,
        count,
        "N",
        "the number of threads that tokenize prompts; with 0, the HTTP front end's loop does it",
    )
    routing_skew: float = _speed.option(
        0.0,
        fraction,
        "X",
        "the share of agents that are routed to rank 0 whatever their routing key",
    )
    ttft_ms: float | None = _speed.option(
        None,
        number,
        "N",
        "a fixed TTFT at any load, in ms; every decode step then takes --step-ms "
        "(default: the timing follows the load)",
    )

    @property
    def draft_tokens(self) -> int:
        """Return the most tokens that a step can yield, or 0 without speculative decoding."""
        return 0 if self.accept_length == 1 else math.ceil(2 * self.accept_length) - 1

    def with_launch_jitter(self, seed: int) -> "Speed":
        """Return the speeds of one server launch. With a seed of 0, each call draws anew."""
        if not (self.start_jitter or self.host_jitter):
            return self
        gauss = random.Random(seed or None).gauss
        gpu_factor = math.exp(gauss(0, self.start_jitter))
        host_factor = math.exp(gauss(0, self.host_jitter))
        return replace(
            self,
            step_ms=self.step_ms * gpu_factor,
            step_ms_per_request=self.step_ms_per_request * gpu_factor,
            step_ms_per_mtok=self.step_ms_per_mtok * gpu_factor,
            step_ms_per_longest_mtok=self.step_ms_per_longest_mtok * gpu_factor,
            prefill_tok_s=self.prefill_tok_s / gpu_factor,
            prefill_launch_ms=self.prefill_launch_ms * host_factor,
            front_us_per_prompt_token=self.front_us_per_prompt_token * host_factor,
            front_us_per_token=self.front_us_per_token * host_factor,
            front_delay_ms=self.front_delay_ms * host_factor,
        )


def check_engine(settings: EngineSettings, speed: Speed) -> None:
    decode_tokens = settings.decode_total_tokens or settings.max_total_tokens
    is_batched = settings.prefill_ranks or settings.enable_dp_attention
    for is_broken, message in (
        (settings.dp_size > 1024, "--dp-size must be at most 1024"),
        (speed.tokenizer_threads > 1024, "--tokenizer-threads must be at most 1024"),
        (settings.prefill_ranks > 1024, "--prefill-ranks must be at most 1024"),
        (not 1 <= speed.accept_length <= 64, "--accept-length must be from 1 to 64"),
        (
            settings.hicache_ratio <= 1 and not settings.writes_back,
            "--hicache-ratio must be more than 1, unless --hicache-write-policy is write_back",
        ),
        (
            settings.max_total_tokens < settings.page_size,
            "--max-total-tokens must be at least --page-size",
        ),
        (
            settings.decode_total_tokens and not settings.prefill_ranks,
            "--decode-total-tokens needs --prefill-ranks",
        ),
        (
            not settings.page_size <= decode_tokens <= settings.max_total_tokens,
            "--decode-total-tokens must be from --page-size to --max-total-tokens",
        ),
        (
            is_batched and speed.ttft_ms is not None,
            "the fixed timing of --ttft-ms or --instant simulates no batches; "
            "leave out --prefill-ranks and --enable-dp-attention",
        ),
    ):
        if is_broken:
            raise InputError(message)
