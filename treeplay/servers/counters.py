"""From the pages that servers publish to a `Sample`, by the rules of their dialects."""

import re
from collections import defaultdict
from collections.abc import Mapping

from treeplay.servers.dialects import DIALECTS
from treeplay.servers.dialects.dialect import Counters
from treeplay.servers.prometheus import read_series
from treeplay.store.sample import GAUGES, ROLES, RankReading, RawSeries, Reading, Sample, brief

COUNTERS = {dialect.kind: dialect.counters for dialect in DIALECTS if dialect.counters}
NO_COUNTERS = "no counters of " + " or ".join(d.title for d in DIALECTS if d.counters)
_NAMES = frozenset(rule.series for counters in COUNTERS.values() for rule in counters.rules)
_MARKED_NAMES = _NAMES.union(*(counters.saved_at_marks for counters in COUNTERS.values()))
_BACKEND_LABELS = [dialect.router.backend_label for dialect in DIALECTS if dialect.router]
_LAZY_PREFIXES = {kind: each.prefix for kind, each in COUNTERS.items() if each.appear_on_first_use}
_RANK_FIELDS = frozenset(RankReading.__struct_fields__)


def read_sample(
    pages: Mapping[str, str],
    roles: Mapping[str, str | None],
    t_ns: int,
    mark: str | None = None,
    loads: Mapping[str, str] | None = None,
) -> Sample:
    """`pages` has the text of each source's /metrics, and `loads` that of its route for loads."""
    sources: dict[str, Reading] = {}
    failed = {}
    for source, page in pages.items():
        by_backend = defaultdict(list)
        for series in read_series(page, _MARKED_NAMES if mark else _NAMES):
            # A router's merged page holds the series of all its backends.
            backend = next(filter(None, map(series.labels.get, _BACKEND_LABELS)), None)
            by_backend[_without_credentials(backend) if backend else source].append(series)
        for backend, found in by_backend.items():
            sources[backend] = _read(found, roles.get(backend), keep_raw=mark is not None)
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
                counters.add_loads(reading.ranks, text)
                sources |= {source: reading} if reading.ranks else {}
    return Sample(t_ns, sources, mark, failed)


def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", re.sub(r"@\d+$", "", url))


def _read(found: list[RawSeries], role: str | None, keep_raw: bool) -> Reading:
    kind = next(kind for kind, each in COUNTERS.items() if found[0].name.startswith(each.prefix))
    totals: dict[str, float] = {}
    ranks: dict[str, RankReading] = {}
    for (field, rank), value in _by_field_and_rank(found, COUNTERS[kind]).items():
        if field in _RANK_FIELDS:
            setattr(ranks.setdefault(rank, RankReading()), field, brief(value))
        else:
            totals[field] = totals.get(field, 0) + value
    process = totals.pop("process", None)
    if process is not None and process == round(process, 3):
        process = None  # Too round to be one server's own.
    labelled_roles = (series.labels.get(COUNTERS[kind].role_label) for series in found)
    return Reading(
        kind=kind,
        totals={name: brief(value) for name, value in totals.items()},
        ranks=ranks,
        role=role or next((name for name in labelled_roles if name in ROLES), None),
        process=process,
        raw=[_without_backend(series) for series in found] if keep_raw else [],
    )


def _without_backend(series: RawSeries) -> RawSeries:
    labels = {name: value for name, value in series.labels.items() if name not in _BACKEND_LABELS}
    return series._replace(labels=labels)


def _by_field_and_rank(found: list[RawSeries], counters: Counters) -> dict[tuple[str, str], float]:
    rules_of = defaultdict(list)
    for rule in counters.rules:
        rules_of[rule.series].append(rule)
    by_shard: dict[tuple[str, str, object], float] = defaultdict(float)
    for name, labels, value in found:
        rank = labels.get(counters.rank_label) or "0"
        shard = tuple(map(labels.get, counters.shard_labels))
        for rule in rules_of[name]:
            is_a_part = rule.field in GAUGES and labels.get(counters.part_label)
            if labels.get(rule.label, "").startswith(rule.values) and not is_a_part:
                tier = f".{labels.get(rule.tier_label, 'total')}" if rule.tier_label else ""
                by_shard[rule.field + tier, rank, shard] += value
    by_rank: dict[tuple[str, str], float] = {}
    for (field, rank, _), value in by_shard.items():
        by_rank[field, rank] = max(value, by_rank.get((field, rank), value))
    return by_rank
