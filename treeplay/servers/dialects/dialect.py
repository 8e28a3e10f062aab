"""Define what can be special about a kind of server. The defaults fit a plain OpenAI server."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treeplay.store.manifest import ServerFacts
from treeplay.store.sample import Reading

# This returns the JSON at a route, or an empty object if there is none.
GetJson = Callable[[str], Awaitable[dict[str, Any]]]


class Rule(NamedTuple):
    """A rule maps a Prometheus series to one of treeplay's totals, or to a `RankReading` field."""

    field: str
    series: str
    label: str = ""
    values: tuple[str, ...] = ("",)  # the label's value must start with one of these
    tier_label: str = ""  # the total is kept for each value of this label, as FIELD.VALUE
    is_exported: bool = False  # whether the series goes into the InferenceX export
    # If the series has no shard labels, it is the sum over a node's shards, as in SGLang 0.5.16.
    is_summed_over_shards: bool = False


@dataclass(frozen=True, kw_only=True)
class Counters:
    """This class describes how a kind of server publishes its counters and gauges."""

    prefix: str  # the prefix of every series name
    rules: tuple[Rule, ...]
    route: str = "/metrics"
    # These series are also saved at the start and the end of the load, for the InferenceX export.
    boundary_series: tuple[str, ...] = ()
    graph_steps: Rule | None = None  # the decode steps that replayed a CUDA graph
    rank_label: str = ""  # the label that names the DP rank
    shard_labels: tuple[str, ...] = ()  # each shard of a rank reports the whole rank's figure
    shard_series: str = ""  # a series that every shard lists from its launch on
    # These series are above 0 only with a sliding-window or Mamba pool.
    hybrid_series: tuple[str, ...] = ()
    breakdown_label: str = ""  # a gauge with this label is a part of the same gauge without it
    role_label: str = ""  # the label that names the PD role
    updated_at_request_end: bool = True  # a request is counted only when it ends
    appear_on_first_use: bool = False  # a counter is absent while it is 0
    gauges_go_stale: bool = False  # gauges keep their last value when the server falls idle
    is_front_end: bool = False  # these counters count the same requests as the workers' counters
    # This route has fresher figures than the metrics page. `add_loads` adds its reply to the ranks.
    loads_route: str | None = None
    add_loads: Callable[[Reading, str], None] | None = None


@dataclass(frozen=True, kw_only=True)
class FrontEnd:
    """This class describes an HTTP front end that can limit the server. Costs are CPU seconds."""

    chunk_s: float  # the cost of streaming one chunk
    prompt_token_s: float  # the cost of receiving one prompt token
    page_byte_s: float  # the cost of serving one byte of /metrics
    cpu_step_s: float  # the interval at which the front end publishes its CPU time
    processes_flags: Mapping[str, str]  # by component, the flag that starts more of its processes
    remedy: str


@dataclass(frozen=True, kw_only=True)
class Profiling:
    """This class describes how a kind of server is made to write torch profiles."""

    # This returns the body of /start_profile, given the start of the files' names and their folder.
    start_body: Callable[[str, str], dict[str, Any]]
    # This returns fields with which a start and a stop make the folder and do little else. Each
    # set is tried if the one before fails.
    trial_fields: Callable[[ServerFacts], list[dict[str, Any]]] | None = None
    folder_flag: str = ""  # the flag that names the folder, if that is fixed at launch
    remedies: Mapping[int, str]  # by HTTP status


class ListedBackend(NamedTuple):
    url: str
    role: str | None
    is_healthy: bool


class RouterListing(NamedTuple):
    """A listing holds the backends that a router reports."""

    router: str  # the name of the router
    backends: list[ListedBackend]
    dropped_fields: list[str]  # request fields that this router silently removes


@dataclass(frozen=True, kw_only=True)
class Router:
    """This class describes how to read a kind of router."""

    # This returns None if the server is not such a router.
    list_backends: Callable[[GetJson], Awaitable[RouterListing | None]]
    find_tokenizer: Callable[[GetJson], Awaitable[str | None]]
    ready_route: str  # this route answers 503 while no backend is healthy
    merged_metrics_route: str  # the route with the series of all backends on one page
    backend_label: str  # the label that names the backend on that page
    # With backends of these kinds, `server.kind` names the router. Otherwise it names the backends.
    backend_kinds: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A dialect holds everything that is special about one kind of server."""

    kind: str  # the value of a result's `server.kind`
    title: str
    owners: tuple[str, ...] = ()  # the values of `owned_by` in /v1/models
    # This fills in the facts, and is also given the text of /metrics. It returns False if the
    # server is of another kind.
    describe: Callable[[ServerFacts, GetJson, str], Awaitable[bool]] | None = None
    # This returns a value that is unique to a server launch, for when the counters have none.
    identify: Callable[[GetJson], Awaitable[object]] | None = None
    router: Router | None = None
    counters: Counters | None = None

    front_end_costs: FrontEnd | None = None

    request_fields: Mapping[str, object] = field(default_factory=dict)
    # Request fields, each with why it is rejected.
    rejected_fields: Mapping[str, str] = field(default_factory=dict)
    accepts_any_field: bool = False  # if True, the optional request fields need no trial requests
    # On these APIs, a stream's first event comes with the first token, even if that has no text.
    opens_at_first_output: tuple[str, ...] = ()
    # Given the name of an API, this says why the server cannot force the output's length on it and
    # what to do instead. It returns None if the server can, or may.
    why_length_is_unforced: Callable[[str, ServerFacts], str | None] | None = None
    # With PD disaggregation, replies report transferred tokens as cached.
    decode_counts_transfers: bool = False
    reuses_connections: bool = True
    ready_route: str | None = None  # this route answers 503 while the server warms up
    flush_route: str | None = None
    flush_remedies: Mapping[int, str] = field(default_factory=dict)  # by HTTP status
    # A flush also clears what speculative decoding has learned from earlier output.
    flush_clears_speculation: bool = False
    # This is the flag that enables a storage tier, which survives a flush, and the route that
    # clears it.
    storage_flush: tuple[str, str] | None = None
    profiling: Profiling | None = None
    has_cache_salt: bool = False  # prompts with different `cache_salt` fields share no prefix
    tokenize_key: str = "prompt"
    rank_header: str = ""  # the header that sends a request to a given DP rank

    # These are the server's names for the flags that change how a run is made or read.
    role_flag: str = ""
    nodes_flag: str = ""
    queue_limit_flag: str = ""
    stream_interval_flag: str = ""
    cache_off_flag: str = ""
    # if this flag is missing, the server reported only some of its flags
    full_flags_marker: str = ""
    # DP attention is on if one of these flags has another value than the one given here.
    dp_attention_flags: tuple[tuple[str, object], ...] = ()

    # Each hint tells the user how to make the server report a figure. None means that it cannot.
    hit_hint: str
    tier_hint: str | None = None
    speculation_hint: str | None = None
    speculation_flag: str | None = None
    truncation_flag: str | None = None  # the flag that makes the server truncate long prompts

    def replies_count_transfers(self, facts: ServerFacts) -> bool:
        """Return whether replies report transferred KV as cached, which reads as a 100% hit."""
        is_split = facts.is_split or any(source.role for source in facts.metrics_sources)
        return is_split and self.decode_counts_transfers
