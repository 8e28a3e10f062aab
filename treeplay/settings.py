"""Everything that a run is told. Each field is the flag of the same name; `--help` explains it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What is sent. Durations are in seconds."""

    trace: str | None = None
    workload: str | None = None
    isl: int | None = None
    osl: int | None = None
    range_ratio: float = 0.8
    max_traces: int | None = None
    max_context: int | None = None  # None: the server's; 0: no limit
    max_output: int | None = None
    block_size: int | None = None
    corpus: str | None = None
    seed: int = 42
    api: str = "chat"
    extra_body: dict[str, Any] = field(default_factory=dict)
    live_replies: bool = False
    packed_forks: bool = False

    conc: int | None = 1  # None: no limit, in an open loop
    rate: float | None = None
    arrival: str | None = None  # None: a closed loop
    burstiness: float = 0.25
    duration: float | None = 300.0
    once: bool = False
    requests: int | None = None
    time_scale: float = 1.0
    tree_idle_cap: float = 300.0  # 0: no cap
    system_idle_cap: float = 10.0
    start_range: tuple[float, float] = (0.25, 0.75)
    lane_warmup: int = 0
    warmup_requests: int = 0
    warmup: float = 0.0
    resume_at_start_point: bool = False
    overflow_ends_agent: bool = False


@dataclass(frozen=True, kw_only=True)
class Settings(Workload):
    """The workload, and the rest: where it goes, how it is sent and how it is judged."""

    preset: str | None = None
    url: tuple[str, ...] = ("http://127.0.0.1:30000",)
    metrics_url: tuple[str, ...] = ()
    sim: bool = False
    sim_args: str = ""
    model: str | None = None
    tokenizer: str | None = None
    api_key: str | None = field(default=None, repr=False)
    header: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    ca_cert: str | None = None
    routing_header: tuple[str, ...] = ("X-Correlation-ID", "X-SMG-Routing-Key", "X-Session-ID")
    cache_salt: str | None = None
    flush_cache: bool = False
    wait_ready: float = 0.0
    require: tuple[tuple[str, str], ...] = ()
    server_env: str | None = None
    gpus: int | None = None
    label: dict[str, str] = field(default_factory=dict)

    workers: int | None = None
    ray: str | None = None
    grace: float = 30.0
    request_timeout: float = 3600.0
    stall_timeout: float = 900.0
    warmup_timeout: float = 1800.0

    max_failed: float = 0.1
    fail_fast: bool = False
    expect_accept_length: float | None = None
    slo: dict[str, float] = field(default_factory=dict)
