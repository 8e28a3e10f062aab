"""Turn the metrics pages of servers into a `Sample`, by the rules of their dialects.

Each DP rank gets a reading of its own. The tensor- and pipeline-parallel shards of a rank all
report the whole rank's figure, so they count once.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from treeplay.servers.dialects import DIALECTS
from treeplay.servers.dialects.dialect import Counters
from treeplay.servers.scraping.prometheus import read_series
from treeplay.store.sample import (
    GAUGES,
    ROLES,
    RankReading,
    RawSeries,
    Reading,
    Sample,
    round_for_storage,
)

COUNTERS = {dialect.kind: dialect.counters for dialect in DIALECTS if dialect.counters}
NO_COUNTERS = "no counters of " + " or ".join(d.title for d in DIALECTS if d.counters)


def _series_names(counters: Counters) -> list[str]:
    names = [rule.series for rule in counters.rules]
    return [name for name in (*names, counters.shard_series, *counters.hybrid_series) if name]


_NAMES = frozenset(name for counters in COUNTERS.values() for name in _series_names(counters))
_BOUNDARY_NAMES = _NAMES.union(*(counters.boundary_series for counters in COUNTERS.values()))
_BACKEND_LABELS = [dialect.router.backend_label for dialect in DIALECTS if dialect.router]
# A fresh server of these kinds lists none of the wanted series, so its prefix identifies it.
_LAZY_PREFIXES = {
    kind: counters.prefix for kind, counters in COUNTERS.items() if counters.appear_on_first_use
}
_WORKER_LABEL = "dynamo_component"  # Dynamo adds this label to the series of any engine
_RANK_FIELDS = frozenset(RankReading.__struct_fields__)

_FieldAndRank = tuple[str, str | None]  # the rank is None if the server does not name it


def read_sample(
    pages: Mapping[str, str],
    roles: Mapping[str, str | None],
    t_ns: int,
    mark: str | None = None,
    loads: Mapping[str, str] | None = None,
    shards: Mapping[str, int] = {},
) -> Sample:
    """Parse one scrape of every source.

    `pages` has the text of each source's /metrics, and `loads` has that of its load route. `shards`
    gives a source's number of shards per rank, for pages that do not list them. A sample with a
    `mark` is taken at the start or the end of the load, and also keeps its raw series.
    """
    sources: dict[str, Reading] = {}
    failed = {}
    for source, page in pages.items():
        by_backend = defaultdict(list)
        for series in read_series(page, _BOUNDARY_NAMES if mark else _NAMES):
            # A router's merged page holds the series of all its backends.
            backend = next(filter(None, map(series.labels.get, _BACKEND_LABELS)), None)
            by_backend[_without_credentials(backend) if backend else source].append(series)
        for backend, all_series in by_backend.items():
            sources[backend] = _make_reading(
                all_series, roles.get(backend), shards.get(backend, 1), bool(mark)
            )
        if by_backend:
            continue
        if kind := next((kind for kind, prefix in _LAZY_PREFIXES.items() if prefix in page), None):
            sources[source] = Reading(kind, {}, {}, roles.get(source))
        else:
            failed[source] = NO_COUNTERS
    for source, text in (loads or {}).items():
        for kind, counters in COUNTERS.items():
            reading = sources.get(source) or Reading(kind, {}, {}, roles.get(source))
            if counters.add_loads and source not in failed:
                counters.add_loads(reading, text)
                if reading.ranks:
                    sources[source] = reading
    return Sample(t_ns, sources, mark, failed)


def kind_of_page(page: str) -> str | None:
    """Return the kind of server that published this page, or None if it is of no known kind."""
    readings = read_sample({"": page}, {}, 0).sources.values()
    return next((reading.kind for reading in readings), None)


def is_secondary_node(page: str) -> bool:
    """Return whether the page lists ranks or shards, but not the server's first one."""
    if (kind := kind_of_page(page)) is None or not COUNTERS[kind].shard_labels:
        return False
    label_names = (COUNTERS[kind].rank_label, *COUNTERS[kind].shard_labels)
    shard_ids = {tuple(map(series.labels.get, label_names)) for series in read_series(page, _NAMES)}
    shard_ids.discard((None,) * len(label_names))
    return bool(shard_ids) and not any(set(shard_id) <= {"0", None} for shard_id in shard_ids)


def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", re.sub(r"@\d+$", "", url))


def _make_reading(
    all_series: list[RawSeries], role: str | None, shards: int, keep_raw: bool
) -> Reading:
    kind = next(
        kind
        for kind, candidate in COUNTERS.items()
        if all_series[0].name.startswith(candidate.prefix)
    )
    counters = COUNTERS[kind]
    totals: dict[str, float] = {}
    ranks: dict[str, RankReading] = {}
    for (field, rank), value in _by_field_and_rank(all_series, counters, shards).items():
        if field in _RANK_FIELDS and rank is not None:
            setattr(ranks.setdefault(rank, RankReading()), field, round_for_storage(value))
        else:
            totals[field] = totals.get(field, 0) + value
    process = totals.pop("process", None)
    if process is not None and process == round(process, 3):
        process = None  # Such a round value may not be unique to one server launch.
    labelled_roles = (series.labels.get(counters.role_label) for series in all_series)
    worker_roles = (series.labels.get(_WORKER_LABEL) for series in all_series)
    return Reading(
        kind=kind,
        totals={name: round_for_storage(value) for name, value in totals.items()},
        ranks=ranks,
        role=role
        or next((name for name in (*labelled_roles, *worker_roles) if name in ROLES), None),
        process=process,
        raw=[_without_backend_label(series) for series in all_series] if keep_raw else [],
        is_hybrid=any(value for name, _, value in all_series if name in counters.hybrid_series),
    )


def _without_backend_label(series: RawSeries) -> RawSeries:
    labels = {name: value for name, value in series.labels.items() if name not in _BACKEND_LABELS}
    return series._replace(labels=labels)


def _by_field_and_rank(
    all_series: list[RawSeries], counters: Counters, shards: int
) -> dict[_FieldAndRank, float]:
    """Apply the rules to the series, and count the shards of each rank once."""
    rules_by_series = defaultdict(list)
    for rule in counters.rules:
        rules_by_series[rule.series].append(rule)
    shards_by_rank = Counter(
        labels.get(counters.rank_label)
        for name, labels, _ in all_series
        if name == counters.shard_series
    )
    by_shard: dict[tuple[_FieldAndRank, object], float] = defaultdict(float)
    for name, labels, value in all_series:
        rank: str | None = labels.get(counters.rank_label) or "0"
        shard = tuple(map(labels.get, counters.shard_labels))
        for rule in rules_by_series[name]:
            is_breakdown = rule.field in GAUGES and labels.get(counters.breakdown_label)
            if is_breakdown or not labels.get(rule.label, "").startswith(rule.values):
                continue
            if rule.is_summed_over_shards and not any(shard):
                listed_shards = max(shards_by_rank.values(), default=1)
                value /= listed_shards if listed_shards > 1 else shards
                if len(shards_by_rank) > 1 and counters.rank_label not in labels:
                    rank = None
            tier = f".{labels.get(rule.tier_label, 'total')}" if rule.tier_label else ""
            by_shard[(rule.field + tier, rank), shard] += value
    by_rank: dict[_FieldAndRank, float] = {}
    for (key, _), value in by_shard.items():
        by_rank[key] = max(value, by_rank.get(key, value))
    return by_rank
