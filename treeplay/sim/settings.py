"""What a simulated server is like. The defaults resemble one node of 8 GPUs."""

import math
from dataclasses import dataclass

from treeplay.errors import InputError
from treeplay.option import Group
from treeplay.values import count, fraction, number, positive

_engine, _speed = Group("the server, by SGLang's flags (sizes are per rank)"), Group("its speed")
_size, _rate = positive(count), positive(number)


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """Named as SGLang's flags, and shown in /server_info. Sizes are per data-parallel rank."""

    served_model_name: str = _engine.option("simulated", str, "NAME", "the model's name")
    context_length: int = _engine.option(1_048_576, _size, "N", "most tokens of prompt and output")
    dp_size: int = _engine.option(8, _size, "N", "data-parallel ranks")
    max_total_tokens: int = _engine.option(6_291_456, _size, "N", "KV pool on the device")
    page_size: int = _engine.option(64, _size, "N", "hits are rounded down to this many tokens")
    disable_radix_cache: bool = _engine.switch("no prefix cache")
    enable_hierarchical_cache: bool = _engine.switch("add a host tier")
    hicache_ratio: float = _engine.option(2.0, _rate, "N", "size of the host tier, in KV pools")
    max_running_requests: int = _engine.option(1024, _size, "N", "largest batch")
    max_queued_requests: int | None = _engine.option(None, _size, "N", "longest queue (no limit)")
    chunked_prefill_size: int = _engine.option(16_384, _size, "N", "most tokens in a prefill pass")
    stream_interval: int = _engine.option(10, _size, "N", "about this many tokens a chunk")
    enable_cache_report: bool = True
    enable_metrics: bool = True
    random_seed: int = _engine.option(0, count, "N", "fixes jitter and faults")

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

    step_ms: float = _speed.option(18.0, number, "N", "base time of any forward pass")
    step_ms_per_request: float = _speed.option(0.25, number, "N", "added for each that it decodes")
    step_jitter: float = _speed.option(0.0, fraction, "N", "standard deviation of a pass, as 5%")
    prefill_tok_s: float = _speed.option(50e3, _rate, "N", "uncached tokens a second, on a rank")
    host_load_tok_s: float = _speed.option(1e6, _rate, "N", "tokens a second from the host tier")
    accept_length: float = _speed.option(2.5, number, "N", "mean tokens a step; 1: no speculation")
    ttft_ms: float | None = _speed.option(
        None, number, "N", "known timing: this TTFT, then --step-ms a step, at any load"
    )

    @property
    def draft_tokens(self) -> int:
        """The most tokens that a step can yield, or 0 without speculation."""
        return 0 if self.accept_length == 1 else math.ceil(2 * self.accept_length) - 1


def check_engine(settings: EngineSettings, speed: Speed) -> None:
    for broken, remedy in (
        (settings.dp_size > 1024, "--dp-size must be at most 1024"),
        (not 1 <= speed.accept_length <= 64, "--accept-length must be from 1 to 64"),
        (settings.hicache_ratio <= 1, "--hicache-ratio must be more than 1"),
        (settings.max_total_tokens < settings.page_size, "--max-total-tokens must hold a page"),
    ):
        if broken:
            raise InputError(remedy)
