"""Hold the options of `plan` in typed form. They come from flags, or from the run of --like."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from treeplay.errors import InputError
from treeplay.option import ParsedOptions, build, copy_fields
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.plan import BYTES_PER_GB, format_token_count
from treeplay.values import ByteSize

# Unless a window is given, it ends at whichever of these comes first.
WINDOW_S = 600.0
WINDOW_REQUESTS = 4000
UNLIMITED_TOKENS = 10**14
SGLANG_DEFAULTS = {"dp_size": 1, "page_size": 1}  # The simulator's own defaults differ.
GENERATED_WORKLOAD_OPTIONS = ("workload", "isl", "osl", "range_ratio")

_DEFAULT_CONCS = (8, 32, 128)
_DEFAULT_HICACHE_RATIOS = (0.0, 2.0)
_DEFAULT_TEMPLATE_TOKENS = 5
_MAX_TIER_TOKENS = 10**13


@dataclass(frozen=True)
class HostTier:
    """A host tier is sized as a multiple of the device pool, or in tokens. Zero means no tier."""

    ratio: float = 0.0
    tokens: int = 0
    gb: float = 0.0  # the size as it was given, if that was in bytes

    @property
    def label(self) -> str:
        if not (self.ratio or self.tokens):
            return "no host tier"
        if self.gb:
            return f"host tier of {self.gb:g} GB"
        if self.ratio:
            return f"host tier of {self.ratio:g} x device"
        return f"host tier of {format_token_count(self.tokens)}"


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """These options describe the planned server, per DP rank. None means not given.

    A plan lists those that it took from a run in the order of these fields.
    """

    dp_size: int | None = None
    enable_dp_attention: bool | None = None
    page_size: int | None = None
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None
    disable_radix_cache: bool | None = None
    kv_bytes_per_token: int | None = None
    template_tokens: int | None = None
    affinity: bool | None = None
    context_length: int | None = None
    # These three are alternative ways to size the host tier.
    hicache_ratio: list[float] | None = None
    host_tokens: list[int | ByteSize] | None = None
    hicache_size: list[ByteSize] | None = None
    hicache_write_policy: str | None = None
    max_total_tokens: list[int | ByteSize] | None = None

    @property
    def given_names(self) -> list[str]:
        names = (option.name for option in dataclasses.fields(self))
        return [name for name in names if getattr(self, name) is not None]

    @property
    def template_tokens_per_message(self) -> int:
        return _DEFAULT_TEMPLATE_TOKENS if self.template_tokens is None else self.template_tokens

    @property
    def has_host_tier(self) -> bool:
        """Return whether any curve of the plan has a host tier."""
        sizes = self.host_tokens or self.hicache_size or self.hicache_ratio
        return any(sizes or _DEFAULT_HICACHE_RATIOS)

    def device_sizes(self) -> list[int]:
        """Return the sizes of the device pool that were given, in tokens."""
        return [in_tokens(size, self.kv_bytes_per_token) for size in self.max_total_tokens or ()]

    def host_tiers(self) -> list[HostTier]:
        """Return the distinct host tiers to try."""
        tiers = []
        for size in self.host_tokens or self.hicache_size or ():
            gb = size.bytes / BYTES_PER_GB if isinstance(size, ByteSize) else 0.0
            tiers.append(HostTier(tokens=in_tokens(size, self.kv_bytes_per_token), gb=gb))
        if not tiers:
            tiers = [HostTier(ratio) for ratio in self.hicache_ratio or _DEFAULT_HICACHE_RATIOS]
        return list(dict.fromkeys(tiers))

    def engine(self, device_tokens: int | None) -> EngineSettings:
        """Return the engine's settings with the defaults filled in, and with no host tier yet."""
        default = EngineSettings()
        page_size = self.page_size or SGLANG_DEFAULTS["page_size"]
        return EngineSettings(
            dp_size=self.dp_size or SGLANG_DEFAULTS["dp_size"],
            enable_dp_attention=bool(self.enable_dp_attention),
            page_size=page_size,
            max_running_requests=self.max_running_requests or default.max_running_requests,
            chunked_prefill_size=self.chunked_prefill_size or default.chunked_prefill_size,
            disable_radix_cache=bool(self.disable_radix_cache),
            context_length=self.context_length or UNLIMITED_TOKENS,
            hicache_write_policy=self.hicache_write_policy or default.hicache_write_policy,
            max_total_tokens=page_size if device_tokens is None else device_tokens,
        )


@dataclass(frozen=True, kw_only=True)
class PlanInputs:
    """The inputs of a plan are its server, its load and its speeds."""

    server: ServerOptions = field(default_factory=ServerOptions)
    settings: Settings = field(default_factory=Settings)  # `concs` replaces its `conc`.
    concs: Sequence[int] = _DEFAULT_CONCS
    speed: Speed = field(default_factory=Speed)
    given: frozenset[str] = frozenset()  # the names of the options that are not merely defaults

    @classmethod
    def of(cls, parsed: ParsedOptions) -> Self:
        server_names = {option.name for option in dataclasses.fields(ServerOptions)}
        return cls(
            server=ServerOptions(**{name: parsed[name] for name in server_names & parsed.keys()}),
            settings=build(Settings, parsed | {"conc": Settings.conc}),
            concs=parsed.get("conc", _DEFAULT_CONCS),
            speed=build(Speed, parsed),
            given=frozenset(parsed),
        )

    @property
    def has_speeds(self) -> bool:
        """Return whether the speeds describe a real server. The defaults describe none."""
        return self.given >= {"step_ms", "prefill_tok_s"}

    def filled_from(self, other: "PlanInputs", names: Collection[str]) -> Self:
        """Return these inputs with the named options taken from `other`."""
        return replace(
            self,
            server=copy_fields(self.server, other.server, names),
            settings=copy_fields(self.settings, other.settings, names),
            concs=other.concs if "conc" in names else self.concs,
            speed=copy_fields(self.speed, other.speed, names),
            given=self.given.union(names),
        )


def in_tokens(size: int | ByteSize, bytes_per_token: int | None) -> int:
    if not isinstance(size, ByteSize):
        return size
    if size and not bytes_per_token:
        raise InputError(
            "a size in bytes needs the size of a token; give --kv-bytes-per-token (the KV cache's "
            "bytes on one GPU divided by its tokens, both in SGLang's log), or --like a run that "
            "has it"
        )
    return min(int(size.bytes // (bytes_per_token or 1)), _MAX_TIER_TOKENS)
