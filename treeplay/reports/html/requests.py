"""The charts that draw single requests. A large run is thinned, and the page says how."""

import contextlib
from itertools import compress, filterfalse
from typing import Any

import msgspec
import numpy as np

from treeplay.metrics.table import FAILED, Floats, Mask, Table
from treeplay.reports.html.markup import Html, Json, chart, line, panel, plot
from treeplay.store.folder import REQUESTS, RunFolder
from treeplay.store.record import NS_PER_MS, Record

_MOST_DOTS = 6_000
_SLOWEST_DOTS = 500
_MOST_BARS = 40_000
_MOST_TREES = 3_000
_LONGEST_NAME = 60
_PERCENTILES = (1, 10, 25, 50, 75, 90, 95, 99, 99.9, 100)


def percentiles(table: Table) -> Html:
    latencies = {"TTFT": table.ttft_ms(), "TPOT": table.tpot_ms(), "end to end": table.e2e_ms()}
    places = list(range(len(_PERCENTILES)))
    return chart(
        "Latency percentiles",
        "A steep right end is a long tail.",
        [
            line(name, places, np.nanpercentile(ms, _PERCENTILES).round(3).tolist(), dots=True)
            for name, ms in latencies.items()
            if not np.isnan(ms).all()
        ],
        x={"names": [*(f"p{p}" for p in _PERCENTILES[:-1]), "max"]},
        y={"unit": "ms", "log": True},
    )


def ttft_against_uncached(table: Table) -> Html:
    aid = "The lower edge is prefill time; dots above it waited."
    uncached = table["prompt_tokens"] - np.nan_to_num(table["cached_tokens"])
    if np.isnan(table["cached_tokens"]).all():
        uncached = table["asked_prompt_tokens"] - table["ideal_tokens"]
        aid += " The server gave no hits per request, so an ideal cache is assumed."
    ttft_ms = table.ttft_ms()
    rows = np.flatnonzero(~np.isnan(ttft_ms + uncached))
    slowest = rows[:0]
    if len(rows) > _MOST_DOTS:
        aid += (
            f" Thinned: of {len(rows):,} requests, the {_SLOWEST_DOTS} slowest "
            f"and a random {_MOST_DOTS - _SLOWEST_DOTS:,} of the rest."
        )
        slowest, rest = np.split(rows[np.argsort(-ttft_ms[rows])], [_SLOWEST_DOTS])
        rows = np.random.default_rng(0).choice(rest, _MOST_DOTS - _SLOWEST_DOTS, replace=False)
    is_root = table["agent"][rows] == 0
    groups = {"root": rows[is_root], "subagent": rows[~is_root], "slowest": slowest}
    return chart(
        "TTFT against uncached tokens",
        aid,
        [
            line(name, np.maximum(uncached[kept], 1).tolist(), ttft_ms[kept].round(2).tolist())
            for name, kept in groups.items()
        ],
        kind="dots",
        x={"unit": "uncached tokens", "log": True},
        y={"unit": "ms", "log": True},
    )


def timeline(folder: RunFolder, table: Table, time_axis: Json, slow_ms: float | None) -> Html:
    aid = "A band is a tree: its root agent on top, subagents below. Click a tree to zoom to it."
    trees: dict[int, Json] = {}
    records = sorted(_read_rows(folder, table, _rows_to_draw(table)), key=lambda r: r.sent_ns)
    for record in records:
        about = {"play": record.play, "trace": record.trace[:_LONGEST_NAME], "agents": {}}
        agents = trees.setdefault(record.play, about)["agents"]
        agent: Json = {
            "name": record.agent_name[:_LONGEST_NAME],
            "parent": record.parent,
            "bars": [],
        }
        agents.setdefault(record.agent, agent)["bars"].append(_bar(record, table.start_ns))
    if len(records) < len(table["play"]):
        aid += (
            f" Thinned: {len(records):,} of {len(table['play']):,} requests, in {len(trees):,} of "
            f"{len(np.unique(table['play'])):,} trees, taken in turn from those with the longest "
            "TTFT, those with failures, and at random."
        )
        aid += " This one tree is too large to draw whole." * (len(records) == _MOST_BARS)
    spec = {"kind": "trees", "trees": [*trees.values()], "slow_ms": slow_ms, "x": time_axis}
    return panel("Timeline", aid, plot(spec))


def _bar(record: Record, start_ns: int) -> list[Any]:
    """In the order that report.js unpacks."""
    first_ns = record.first_token_ns
    return [
        record.request,
        round((record.sent_ns - start_ns) / NS_PER_MS),
        None if first_ns is None else round((first_ns - record.sent_ns) / NS_PER_MS, 1),
        round((record.ended_ns - record.sent_ns) / NS_PER_MS, 1),
        record.prompt_tokens,
        record.cached_tokens,
        record.output_tokens,
        int(record.phase == "measure"),
        record.outcome,
        *([record.cause] if record.cause else []),
    ]


def _rows_to_draw(table: Table) -> Mask:
    """Whole trees, since a missing request would look like a wait."""
    wait_ms = np.nan_to_num(table.ttft_ms())
    _, tree_of, sizes = np.unique(table["play"], return_inverse=True, return_counts=True)
    longest_ms = np.zeros(len(sizes))
    np.maximum.at(longest_ms, tree_of, wait_ms)
    failures = np.bincount(tree_of, table["outcome"] == FAILED)
    turns = np.minimum.reduce(
        [
            _ranks(longest_ms),
            np.where(failures > 0, _ranks(failures) + 0.3, np.inf),
            np.random.default_rng(0).permutation(len(sizes)) + 0.6,
        ]
    )
    order = np.argsort(turns)[:_MOST_TREES]
    kept = order[np.cumsum(sizes[order]) < _MOST_BARS]
    if len(kept):
        return np.isin(tree_of, kept)
    return _ranks(np.where(tree_of == order[0], wait_ms, -1)) < _MOST_BARS


def _ranks(values: Any) -> Floats:
    """0 for the largest."""
    ranks = np.empty(len(values))
    ranks[np.argsort(-values)] = np.arange(len(values))
    return ranks


def _read_rows(folder: RunFolder, table: Table, rows: Mask) -> list[Record]:
    """The table holds no text. Parsing only the lines wanted takes a fraction of a full read."""
    plays, decode = set(table["play"][rows].tolist()), msgspec.json.Decoder(Record).decode
    records = [record for record in folder.state.in_flight if record.play in plays]
    with (folder.path / REQUESTS).open("rb", buffering=1 << 20) as file:
        for text in compress(filterfalse(bytes.isspace, file), rows.tolist()):
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # a torn last line
                records.append(decode(text))
    return list({(r.play, r.request, r.phase): r for r in records}.values())
