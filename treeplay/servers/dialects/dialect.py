"""All that can be special about a kind of server. The defaults are those of plain OpenAI."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treeplay.store.manifest import ServerFacts
from treeplay.store.sample import RankReading

Get = Callable[[str], Awaitable[dict[str, Any]]]  # the JSON at a route; empty if there is none


class Rule(NamedTuple):
    """A Prometheus series that gives a total, or a field of `RankReading`."""

    field: str
    series: str
    label: str = ""
    values: tuple[str, ...] = ("",)  # the label must start with one of these
    tier_label: str = ""  # the total is kept for each value of this label, as FIELD.VALUE
    is_exported: bool = False  # to InferenceX


@dataclass(frozen=True, kw_only=True)
class Counters:
    prefix: str  # of its series
    rules: tuple[Rule, ...]
    saved_at_marks: tuple[str, ...] = ()  # more series, kept at the window's ends for InferenceX
    rank_label: str = ""
    shard_labels: tuple[str, ...] = ()  # each shard of a rank reports the whole rank's figure
    part_label: str = ""  # a gauge with this label is a part of the one without it
    role_label: str = ""
    move_at_end: bool = True  # a request is counted only when it ends
    appear_on_first_use: bool = False  # so one that is absent is 0
    gauges_go_stale: bool = False  # they keep their last value when the server falls idle
    # A route with fresher figures than the page, and how its JSON fills in the ranks.
    loads_route: str | None = None
    add_loads: Callable[[dict[str, RankReading], str], None] | None = None


class ListedBackend(NamedTuple):
    url: str
    role: str | None
    is_healthy: bool


@dataclass(frozen=True, kw_only=True)
class Router:
    list_backends: Callable[[Get], Awaitable[list[ListedBackend] | None]]  # None: not this router
    find_tokenizer: Callable[[Get], Awaitable[str | None]]
    ready_route: str  # 503 while no backend is healthy
    merged_metrics_route: str  # the series of all backends on one page
    backend_label: str  # which names the backend there


@dataclass(frozen=True, kw_only=True)
class Dialect:
    kind: str  # in a result's `server.kind`
    title: str
    owner: str | None = None  # its `owned_by` in /v1/models
    # Fills in the facts, given the /metrics page too. False if the server is of another kind.
    describe: Callable[[ServerFacts, Get, str], Awaitable[bool]] | None = None
    router: Router | None = None
    counters: Counters | None = None

    request_fields: Mapping[str, object] = field(default_factory=dict)
    reuses_connections: bool = True
    ready_route: str | None = None  # 503 while it warms up
    flush_route: str = "/flush_cache"
    tokenize_key: str = "prompt"

    # Its names for the flags that change how a run is made or read.
    role_flag: str = ""
    queue_limit_flag: str = ""
    tokens_a_chunk_flag: str = ""
    cache_off_flag: str = ""

    hit_hint: str  # how to get the prefix hit from it
    speculation_flag: str | None = None  # None: it does not report verify steps
