"""What a simulated server is like. The defaults resemble one node of 8 GPUs."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """Named as SGLang's flags, and shown in /server_info. Sizes are per data-parallel rank."""

    served_model_name: str = "simulated"
    context_length: int = 1_048_576
    dp_size: int = 8
    max_total_tokens: int = 6_291_456
    page_size: int = 64
    disable_radix_cache: bool = False
    enable_hierarchical_cache: bool = False
    hicache_ratio: float = 2.0
    max_running_requests: int = 1024
    max_queued_requests: int | None = None
    chunked_prefill_size: int = 16_384
    stream_interval: int = 10
    enable_cache_report: bool = True
    enable_metrics: bool = True
    random_seed: int = 0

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
    """Left out of /server_info, since a real server does not state its speed."""

    step_ms: float = 18.0  # every forward pass, prefill or decode
    step_ms_per_request: float = 0.25
    step_jitter: float = 0.0  # standard deviation of a pass, as a share of its time
    prefill_tok_s: float = 50_000.0
    host_load_tok_s: float = 1_000_000.0
    accept_length: float = 2.5  # 1 turns speculative decoding off
    # When set, each request runs on its own timers: this long to its first token, then `step_ms`
    # a step, whatever the load.
    ttft_ms: float | None = None

    @property
    def draft_tokens(self) -> int:
        """The most tokens that a step can yield, or 0 without speculation."""
        return 0 if self.accept_length == 1 else math.ceil(2 * self.accept_length) - 1
