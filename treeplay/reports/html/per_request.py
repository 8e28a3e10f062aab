"""What draws or lists single requests. A large run is thinned, and the page says how."""

import contextlib
from itertools import compress, filterfalse

import htpy as h
import msgspec
import numpy as np

from treeplay.metrics.table import FAILED, Floats, Mask, Table
from treeplay.reports.html.charts import Axis, Line, chart, key, plot
from treeplay.reports.html.markup import amount, columns, grid, panel
from treeplay.store.folder import REQUESTS, RunFolder
from treeplay.store.record import NS_PER_MS, NS_PER_S, Record

_MOST_DOTS, _SLOWEST_DOTS = 6_000, 500
_MOST_BARS, _MOST_TREES = 40_000, 3_000
_SLOWEST_LISTED = 8
_PERCENTILES = (1, 10, 25, 50, 75, 90, 95, 99, 99.9, 100)
_BAR_COLOURS = {"queue and prefill": "c1", "decode": "c0", "cancelled": "muted", "failed": "bad"}


def percentiles(table: Table) -> h.Node:
    latencies = {"TTFT": table.ttft_ms(), "TPOT": table.tpot_ms(), "end to end": table.e2e_ms()}
    names = [*(f"p{p}" for p in _PERCENTILES[:-1]), "max"]
    lines = [
        Line(name, [*range(len(names))], np.nanpercentile(ms, _PERCENTILES).round(3).tolist())
        for name, ms in latencies.items()
        if not np.isnan(ms).all()
    ]
    aid = "A steep right end is a long tail."
    return chart("Latency percentiles", aid, lines, Axis(names=names), Axis("ms", log=True))


def ttft_against_uncached(table: Table) -> h.Node:
    aid = "The lower edge is prefill time; dots above it waited."
    uncached = table["prompt_tokens"] - np.nan_to_num(table["cached_tokens"])
    if np.isnan(table["cached_tokens"]).all():
        uncached = table["asked_prompt_tokens"] - table["ideal_tokens"]
        aid += " The server gave no hits per request, so an ideal cache is assumed."
    uncached, ttft_ms = np.maximum(uncached, 1), table.ttft_ms().round(2)
    rows = np.flatnonzero(~np.isnan(ttft_ms + uncached))
    slowest = rows[:0]
    if len(rows) > _MOST_DOTS:
        aid += f" Thinned: of {len(rows):,} requests, the {_SLOWEST_DOTS} slowest"
        aid += f" and a random {_MOST_DOTS - _SLOWEST_DOTS:,} of the rest."
        slowest, rest = np.split(rows[np.argsort(-ttft_ms[rows])], [_SLOWEST_DOTS])
        rows = np.random.default_rng(0).choice(rest, _MOST_DOTS - _SLOWEST_DOTS, replace=False)
    is_root = table["agent"][rows] == 0
    groups = {"root": rows[is_root], "subagent": rows[~is_root], "slowest": slowest}
    dots = [
        Line(k, uncached[v].tolist(), ttft_ms[v].tolist(), "markers") for k, v in groups.items()
    ]
    axes = Axis("uncached tokens", log=True), Axis("ms", log=True)
    return chart("TTFT against uncached tokens", aid, dots, *axes)


def session_trees(folder: RunFolder, table: Table, time: Axis, slow_ms: float | None) -> h.Node:
    """The timeline, and below it the slowest requests."""
    ttft_ms, e2e_ms, drawn = table.ttft_ms(), table.e2e_ms(), _rows_to_draw(table)
    slowest = [_longest(ttft_ms), _longest(e2e_ms)]
    wanted = drawn.copy()
    wanted[slowest[0] + slowest[1]] = True
    records, plays = _read_rows(folder, table, wanted), set(table["play"][drawn].tolist())

    def listed(row: int) -> list[h.Node]:
        record = records[table["play"][row], table["request"][row], "measure"]
        find = h.button(".find", disabled=record.play not in plays)[f"#{record.play}"]
        agent = _cut(record.agent_name) if record.agent else "root"
        figures = ((record.sent_ns - table.start_ns) / NS_PER_S, ttft_ms[row], e2e_ms[row])
        known = [amount(None if np.isnan(figure) else figure) for figure in figures]
        return [[find, _cut(record.trace)], f"{agent}, {record.request}", *known]

    heads = ["Tree", "Agent, request", "Sent at, s", "TTFT, ms", "End to end, ms"]
    by_ttft, by_e2e = (grid(heads, map(listed, rows), [1]) for rows in slowest)
    lists = columns(
        by_ttft and panel("Longest TTFT", "With those still waiting at the end.", by_ttft),
        by_e2e and panel("Longest end to end", "Of the requests that finished.", by_e2e),
    )
    return _timeline([r for r in records.values() if r.play in plays], table, time, slow_ms), lists


def _timeline(records: list[Record], table: Table, time: Axis, slow_ms: float | None) -> h.Node:
    aid = "A band is a tree: its root agent on top, subagents below. Click a tree to zoom to it."
    traces = {record.play: _cut(record.trace, 200) for record in records}
    if len(records) < len(table["play"]):
        aid += (
            f" Thinned: {len(records):,} of {len(table['play']):,} requests, in {len(traces):,} of "
            f"{len(np.unique(table['play'])):,} trees, taken in turn from those with the longest "
            "TTFT or end to end, those with failures, and at random."
        )
    if len(records) >= _MOST_BARS:
        aid += " This one tree is too large to draw whole."
    controls = h.div(".controls")[
        h.select(aria_label="Order"),
        h.input(type="search", aria_label="Find a tree", placeholder="Trace id, or #13"),
        [h.button["Previous"], h.button["Next"], h.span],
    ]
    keys = [key(name, colour) for name, colour in _BAR_COLOURS.items()]
    legend = h.div(".keys")[keys, h.span["— waiting"], h.span["○ TTFT above p99"]]
    bars = [_bar(record, table.start_ns) for record in sorted(records, key=lambda r: r.sent_ns)]
    drawn = plot(bars=bars, traces=traces, slow_ms=slow_ms, x=time, y=Axis())
    return panel("Timeline", aid, controls, legend, drawn)


def _bar(r: Record, start_ns: int) -> list[object]:
    """In the order that timeline.js unpacks."""
    who = [r.play, r.agent, _cut(r.agent_name), r.parent, r.request]
    ends = [(start_ns, r.sent_ns), (r.sent_ns, r.first_token_ns), (r.sent_ns, r.ended_ns)]
    ms = [None if end is None else round((end - start) / NS_PER_MS, 1) for start, end in ends]
    tokens = [r.prompt_tokens, r.cached_tokens, r.output_tokens]
    return [*who, *ms, *tokens, r.phase == "measure", r.outcome, r.cause]


def _cut(name: str, most_bytes: int = 60) -> str:
    return name.encode(errors="replace")[:most_bytes].decode(errors="ignore")


def _longest(ms: Floats) -> list[int]:
    return [row for row in np.argsort(-ms)[:_SLOWEST_LISTED] if not np.isnan(ms[row])]


def _rows_to_draw(table: Table) -> Mask:
    """Whole trees, since a missing request would look like a wait."""
    _, tree_of, sizes = np.unique(table["play"], return_inverse=True, return_counts=True)
    failures = np.bincount(tree_of, table["outcome"] == FAILED).astype(float)
    turns = [np.where(failures > 0, _ranks(failures) + 0.3, np.inf)]
    turns.append(np.random.default_rng(0).permutation(len(sizes)) + 0.6)
    for ms in (table.ttft_ms(), table.e2e_ms()):
        np.fmax.at(longest_ms := np.zeros(len(sizes)), tree_of, ms)
        turns.append(_ranks(longest_ms))
    order = np.argsort(np.minimum.reduce(turns))[:_MOST_TREES]
    kept = order[np.cumsum(sizes[order]) < _MOST_BARS]
    if len(kept):
        return np.isin(tree_of, kept)
    return _ranks(np.where(tree_of == order[0], np.nan_to_num(table.ttft_ms()), -1)) < _MOST_BARS


def _ranks(values: Floats) -> Floats:
    """0 for the largest."""
    return np.argsort(np.argsort(-values)).astype(float)


def _read_rows(folder: RunFolder, table: Table, rows: Mask) -> dict[tuple[int, int, str], Record]:
    """The table holds no text. Parsing only the lines wanted takes a fraction of a full read."""
    plays, decode = set(table["play"][rows].tolist()), msgspec.json.Decoder(Record).decode
    records = [record for record in folder.state.in_flight if record.play in plays]
    with (folder.path / REQUESTS).open("rb", buffering=1 << 20) as file:
        for text in compress(filterfalse(bytes.isspace, file), rows.tolist()):
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # a torn last line
                records.append(decode(text))
    return {(r.play, r.request, r.phase): r for r in records}
