"""From the pages that servers publish to a `Sample`, by the rules of their dialects."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from treeplay.servers.dialects import DIALECTS
from treeplay.servers.dialects.dialect import Counters
from treeplay.servers.prometheus import read_series
from treeplay.store.sample import GAUGES, ROLES, RankReading, RawSeries, Reading, Sample, brief

COUNTERS = {dialect.kind: dialect.counters for dialect in DIALECTS if dialect.counters}
NO_COUNTERS = "no counters of " + " or ".join(d.title for d in DIALECTS if d.counters)
_NAMES = frozenset(
    name
    for each in COUNTERS.values()
    for name in (*(rule.series for rule in each.rules), each.shard_series, *each.hybrid_series)
    if name
)
_MARKED_NAMES = _NAMES.union(*(counters.saved_at_marks for counters in COUNTERS.values()))
_BACKEND_LABELS = [dialect.router.backend_label for dialect in DIALECTS if dialect.router]
_LAZY_PREFIXES = {kind: each.prefix for kind, each in COUNTERS.items() if each.appear_on_first_use}
_WORKER_LABEL = "dynamo_component"  # which Dynamo adds to the series of any engine
_RANK_FIELDS = frozenset(RankReading.__struct_fields__)

_Place = tuple[str, str | None]  # a field, and its rank; None where the server does not say which


def read_sample(
    pages: Mapping[str, str],
    roles: Mapping[str, str | None],
    t_ns: int,
    mark: str | None = None,
    loads: Mapping[str, str] | None = None,
    shards: Mapping[str, int] = {},
) -> Sample:
    """`pages` has the text of each source's /metrics, and `loads` that of its route for loads.

    `shards` are those of each rank of a source, for a page that does not list them.
    """
    sources: dict[str, Reading] = {}
    failed = {}
    for source, page in pages.items():
        by_backend = defaultdict(list)
        for series in read_series(page, _MARKED_NAMES if mark else _NAMES):
            # A router's merged page holds the series of all its backends.
            backend = next(filter(None, map(series.labels.get, _BACKEND_LABELS)), None)
            by_backend[_without_credentials(backend) if backend else source].append(series)
        for backend, found in by_backend.items():
            sources[backend] = _read(found, roles.get(backend), shards.get(backend, 1), bool(mark))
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
                sources |= {source: reading} if reading.ranks else {}
    return Sample(t_ns, sources, mark, failed)


def kind_of_page(page: str) -> str | None:
    return next((each.kind for each in read_sample({"": page}, {}, 0).sources.values()), None)


def is_of_later_node(page: str) -> bool:
    """Whether it lists shards or ranks, and not the first of them."""
    if (kind := kind_of_page(page)) is None or not COUNTERS[kind].shard_labels:
        return False
    names = (COUNTERS[kind].rank_label, *COUNTERS[kind].shard_labels)
    places = {tuple(map(series.labels.get, names)) for series in read_series(page, _NAMES)}
    places.discard((None,) * len(names))
    return bool(places) and not any(set(place) <= {"0", None} for place in places)


def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", re.sub(r"@\d+$", "", url))


def _read(found: list[RawSeries], role: str | None, shards: int, keep_raw: bool) -> Reading:
    kind = next(kind for kind, each in COUNTERS.items() if found[0].name.startswith(each.prefix))
    counters = COUNTERS[kind]
    totals: dict[str, float] = {}
    ranks: dict[str, RankReading] = {}
    for (field, rank), value in _by_field_and_rank(found, counters, shards).items():
        if field in _RANK_FIELDS and rank is not None:
            setattr(ranks.setdefault(rank, RankReading()), field, brief(value))
        else:
            totals[field] = totals.get(field, 0) + value
    process = totals.pop("process", None)
    if process is not None and process == round(process, 3):
        process = None  # Too round to be one server's own.
    labelled_roles = (series.labels.get(counters.role_label) for series in found)
    workers_roles = (series.labels.get(_WORKER_LABEL) for series in found)
    return Reading(
        kind=kind,
        totals={name: brief(value) for name, value in totals.items()},
        ranks=ranks,
        role=role
        or next((name for name in (*labelled_roles, *workers_roles) if name in ROLES), None),
        process=process,
        raw=[_without_backend(series) for series in found] if keep_raw else [],
        is_hybrid=any(value for name, _, value in found if name in counters.hybrid_series),
    )


def _without_backend(series: RawSeries) -> RawSeries:
    labels = {name: value for name, value in series.labels.items() if name not in _BACKEND_LABELS}
    return series._replace(labels=labels)


def _by_field_and_rank(
    found: list[RawSeries], counters: Counters, shards: int
) -> dict[_Place, float]:
    rules_of = defaultdict(list)
    for rule in counters.rules:
        rules_of[rule.series].append(rule)
    listed = Counter(
        labels.get(counters.rank_label)
        for name, labels, _ in found
        if name == counters.shard_series
    )
    by_shard: dict[tuple[_Place, object], float] = defaultdict(float)
    for name, labels, value in found:
        rank: str | None = labels.get(counters.rank_label) or "0"
        shard = tuple(map(labels.get, counters.shard_labels))
        for rule in rules_of[name]:
            is_a_part = rule.field in GAUGES and labels.get(counters.part_label)
            if is_a_part or not labels.get(rule.label, "").startswith(rule.values):
                continue
            if rule.sums_shards_if_bare and not any(shard):
                value /= most if (most := max(listed.values(), default=1)) > 1 else shards
                rank = None if len(listed) > 1 and counters.rank_label not in labels else rank
            tier = f".{labels.get(rule.tier_label, 'total')}" if rule.tier_label else ""
            by_shard[(rule.field + tier, rank), shard] += value
    by_rank: dict[_Place, float] = {}
    for (place, _), value in by_shard.items():
        by_rank[place] = max(value, by_rank.get(place, value))
    return by_rank
