"""What a simulated server is like. The defaults resemble one node of 8 GPUs."""

import math
import random
from dataclasses import dataclass, replace

from treeplay.errors import InputError
from treeplay.option import Group
from treeplay.values import count, fraction, number, positive

_engine, _speed = Group("the server, by SGLang's flags (sizes are per rank)"), Group("its speed")
_roles = Group("split roles, behind a router")
_size, _rate = positive(count), positive(number)
WRITE_POLICIES = ("write_through", "write_back")


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """Named as SGLang's flags, and shown in /server_info. Sizes are per data-parallel rank."""

    served_model_name: str = _engine.option("simulated", str, "NAME", "the model's name")
    context_length: int = _engine.option(1_048_576, _size, "N", "most tokens of prompt and output")
    dp_size: int = _engine.option(8, _size, "N", "data-parallel ranks")
    enable_dp_attention: bool = _engine.switch("the ranks step together, at the slowest's pace")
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
    prefill_ranks: int = _roles.option(0, count, "N", "these prefill, and --dp-size ranks decode")
    decode_total_tokens: int | None = _roles.option(
        None, _size, "N", "a smaller KV pool for the ranks that decode"
    )
    hicache_write_policy: str = _engine.option(
        "write_through",
        str,
        f"{{{','.join(WRITE_POLICIES)}}}",
        "copy to the host tier at once, or on eviction",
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
    """Left out of /server_info, since a real server does not state its speed."""

    step_ms: float = _speed.option(18.0, number, "N", "base time of any forward pass")
    step_ms_per_request: float = _speed.option(0.25, number, "N", "added for each that it decodes")
    step_ms_per_mtok: float = _speed.option(0.0, number, "N", "and for 1M tokens of their contexts")
    step_ms_per_longest_mtok: float = _speed.option(
        0.0, number, "N", "and for 1M tokens of the longest one"
    )
    step_jitter: float = _speed.option(0.0, fraction, "N", "standard deviation of a pass, as 5%")
    start_jitter: float = _speed.option(
        0.0, fraction, "N", "and of a start's speed, drawn anew unless --random-seed is given"
    )
    host_jitter: float = _speed.option(
        0.0, fraction, "N", "the same for its host: the front end, and --prefill-launch-ms"
    )
    prefill_tok_s: float = _speed.option(50e3, _rate, "N", "uncached tokens a second, on a rank")
    prefill_pass_ms: float | None = _speed.option(
        None, number, "N", "base time of a prefill pass, if it is not --step-ms"
    )
    prefill_halves_at: int | None = _speed.option(
        None, _size, "N", "the context at which prefill is half as fast (none)"
    )
    prefill_launch_ms: float = _speed.option(
        0.0, number, "N", "least time of a prefill pass, behind which a short one hides"
    )
    prefill_us_per_hit_token: float = _speed.option(
        0.0, number, "N", "the scheduler's time for each cached token of a prompt"
    )
    host_load_tok_s: float = _speed.option(1e6, _rate, "N", "tokens a second from the host tier")
    accept_length: float = _speed.option(2.5, number, "N", "mean tokens a step; 1: no speculation")
    transfer_tok_s: float = _speed.option(5e6, _rate, "N", "tokens a second between split roles")
    front_us_per_prompt_token: float = _speed.option(
        0.0, number, "N", "CPU time of the one HTTP and tokenizer process"
    )
    front_us_per_token: float = _speed.option(0.0, number, "N", "the same, for an output token")
    front_delay_ms: float = _speed.option(0.0, number, "N", "a prompt's delay there, using no CPU")
    tokenizer_threads: int = _speed.option(
        0, count, "N", "take the prompts off that process's loop"
    )
    routing_skew: float = _speed.option(0.0, fraction, "X", "share of agents sent to rank 0 anyway")
    ttft_ms: float | None = _speed.option(
        None, number, "N", "known timing: this TTFT, then --step-ms a step, at any load"
    )

    @property
    def draft_tokens(self) -> int:
        """The most tokens that a step can yield, or 0 without speculation."""
        return 0 if self.accept_length == 1 else math.ceil(2 * self.accept_length) - 1

    def at_a_start(self, seed: int) -> "Speed":
        if not (self.start_jitter or self.host_jitter):
            return self
        gauss = random.Random(seed or None).gauss
        slower, host = math.exp(gauss(0, self.start_jitter)), math.exp(gauss(0, self.host_jitter))
        return replace(
            self,
            step_ms=self.step_ms * slower,
            step_ms_per_request=self.step_ms_per_request * slower,
            step_ms_per_mtok=self.step_ms_per_mtok * slower,
            step_ms_per_longest_mtok=self.step_ms_per_longest_mtok * slower,
            prefill_tok_s=self.prefill_tok_s / slower,
            prefill_launch_ms=self.prefill_launch_ms * host,
            front_us_per_prompt_token=self.front_us_per_prompt_token * host,
            front_us_per_token=self.front_us_per_token * host,
            front_delay_ms=self.front_delay_ms * host,
        )


def check_engine(settings: EngineSettings, speed: Speed) -> None:
    decode_tokens = settings.decode_total_tokens or settings.max_total_tokens
    is_batched = settings.prefill_ranks or settings.enable_dp_attention
    for broken, remedy in (
        (settings.dp_size > 1024, "--dp-size must be at most 1024"),
        (speed.tokenizer_threads > 1024, "--tokenizer-threads must be at most 1024"),
        (settings.prefill_ranks > 1024, "--prefill-ranks must be at most 1024"),
        (not 1 <= speed.accept_length <= 64, "--accept-length must be from 1 to 64"),
        (
            settings.hicache_ratio <= 1 and not settings.writes_back,
            "--hicache-ratio must be more than 1, unless --hicache-write-policy is write_back",
        ),
        (settings.max_total_tokens < settings.page_size, "--max-total-tokens must hold a page"),
        (
            settings.decode_total_tokens and not settings.prefill_ranks,
            "--decode-total-tokens needs --prefill-ranks",
        ),
        (
            not settings.page_size <= decode_tokens <= settings.max_total_tokens,
            "--decode-total-tokens must be from one page to --max-total-tokens",
        ),
        (
            is_batched and speed.ttft_ms is not None,
            "a known timing has no batches; leave out --prefill-ranks and --enable-dp-attention",
        ),
    ):
        if broken:
            raise InputError(remedy)
