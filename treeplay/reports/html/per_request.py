"""This module builds the charts and tables of a run's page that show individual requests.

A large run is sampled, so that the page stays under 10 MB, and the captions say how.
"""

import contextlib
from itertools import compress, filterfalse

import htpy as h
import msgspec
import numpy as np

from treeplay.metrics.table import FAILED, Floats, Mask, Table
from treeplay.reports.html.charts import Axis, Line, chart, legend_entry, plot
from treeplay.reports.html.markup import amount, columns, data_table, panel
from treeplay.store.folder import REQUESTS, RunFolder
from treeplay.store.record import NS_PER_MS, NS_PER_S, Record

_MAX_DOTS = 6_000
_SLOWEST_DOTS = 500
_MAX_BARS = 40_000
_MAX_TREES = 3_000
_SLOWEST_LISTED = 8
_PERCENTILES = (1, 10, 25, 50, 75, 90, 95, 99, 99.9, 100)
_BAR_COLOURS = {"queue and prefill": "c1", "decode": "c0", "cancelled": "muted", "failed": "bad"}


def percentiles_chart(table: Table) -> h.Node:
    latencies = {"TTFT": table.ttft_ms(), "TPOT": table.tpot_ms(), "end to end": table.e2e_ms()}
    names = [*(f"p{percentile}" for percentile in _PERCENTILES[:-1]), "max"]
    lines = [
        Line(name, [*range(len(names))], np.nanpercentile(ms, _PERCENTILES).round(3).tolist())
        for name, ms in latencies.items()
        if not np.isnan(ms).all()
    ]
    caption = "A steep rise on the right means a long tail."
    return chart("Latency percentiles", caption, lines, Axis(names=names), Axis("ms", log=True))


def ttft_scatter_chart(table: Table) -> h.Node:
    """Return a chart with a dot for each request, of its TTFT against its uncached tokens."""
    caption = "The lower edge is the prefill time. Requests above it also waited."
    if np.isnan(table["cached_tokens"]).all():
        uncached = table["asked_prompt_tokens"] - table["ideal_tokens"]
        caption += " The replies had no cached token counts, so an ideal cache is assumed."
    else:
        uncached = table["prompt_tokens"] - np.nan_to_num(table["cached_tokens"])
    uncached = np.maximum(uncached, 1)  # Zero has no place on a log axis.
    ttft_ms = table.ttft_ms().round(2)
    rows = np.flatnonzero(~np.isnan(ttft_ms + uncached))
    slowest = rows[:0]
    if len(rows) > _MAX_DOTS:
        random_count = _MAX_DOTS - _SLOWEST_DOTS
        caption += (
            f" Sampled: of {len(rows):,} requests, the {_SLOWEST_DOTS} slowest and a random "
            f"{random_count:,} of the rest are shown."
        )
        slowest, rest = np.split(rows[np.argsort(-ttft_ms[rows])], [_SLOWEST_DOTS])
        rows = np.random.default_rng(0).choice(rest, random_count, replace=False)
    is_root = table["agent"][rows] == 0
    groups = {"root agent": rows[is_root], "subagent": rows[~is_root], "slowest": slowest}
    dots = [
        Line(name, uncached[group].tolist(), ttft_ms[group].tolist(), "markers")
        for name, group in groups.items()
    ]
    axes = Axis("uncached tokens", log=True), Axis("ms", log=True)
    return chart("TTFT against uncached tokens", caption, dots, *axes)


def session_panels(folder: RunFolder, table: Table, time: Axis, slow_ms: float | None) -> h.Node:
    """Return the timeline of sessions, and below it the tables of the slowest requests.

    The timeline circles each request whose TTFT is above `slow_ms`.
    """
    ttft_ms, e2e_ms = table.ttft_ms(), table.e2e_ms()
    slowest_by_ttft, slowest_by_e2e = _slowest_rows(ttft_ms), _slowest_rows(e2e_ms)
    is_drawn = _rows_to_draw(table)
    is_needed = is_drawn.copy()
    is_needed[slowest_by_ttft + slowest_by_e2e] = True
    records = _read_records(folder, table, is_needed)
    drawn_plays = set(table["play"][is_drawn].tolist())

    def cells(row: int) -> list[h.Node]:
        record = records[table["play"][row], table["request"][row], "measure"]
        is_hidden = record.play not in drawn_plays
        button = h.button(".find", data_request=str(record.request), disabled=is_hidden)
        agent = _truncate(record.agent_name) if record.agent else "root"
        values = ((record.sent_ns - table.start_ns) / NS_PER_S, ttft_ms[row], e2e_ms[row])
        texts = [amount(None if np.isnan(value) else value) for value in values]
        session: list[h.Node] = [button[f"#{record.play}"], _truncate(record.trace)]
        return [session, f"{agent}, {record.request}", *texts]

    def slowest_panel(title: str, caption: str, rows: list[int]) -> h.Node:
        if not rows:
            return None
        headings = ["Session", "Agent, request", "Sent at, s", "TTFT, ms", "End to end, ms"]
        return panel(title, caption, data_table(headings, map(cells, rows), text_columns=[1]))

    slowest = columns(
        slowest_panel(
            "Longest TTFT",
            "This includes requests that were still waiting at the end.",
            slowest_by_ttft,
        ),
        slowest_panel(
            "Longest end to end", "This includes only finished requests.", slowest_by_e2e
        ),
    )
    drawn_records = [record for record in records.values() if record.play in drawn_plays]
    return _timeline(drawn_records, table, time, slow_ms), slowest


def _timeline(records: list[Record], table: Table, time: Axis, slow_ms: float | None) -> h.Node:
    caption = (
        "Each band is a session, with its root agent on top and its subagents below. Click a "
        "session to zoom in on it. A frame marks the request that you chose, here or in the tables "
        "below."
    )
    traces = {record.play: _truncate(record.trace, 200) for record in records}
    if len(records) < len(table["play"]):
        caption += (
            f" Sampled: {len(records):,} of {len(table['play']):,} requests, in {len(traces):,} of "
            f"{len(np.unique(table['play'])):,} sessions, are shown. These are the sessions with "
            "the longest TTFT or end-to-end latency, those with failures, and a random sample."
        )
    if len(records) >= _MAX_BARS:
        caption += " This one session is too large to draw whole."
    # timeline.js finds these controls by their order.
    controls = h.div(".controls")[
        h.select(aria_label="Order"),
        h.input(type="search", aria_label="Find a session", placeholder="Trace id, or #13"),
        h.button["Previous"],
        h.button["Next"],
        h.span,
    ]
    entries = [legend_entry(name, colour) for name, colour in _BAR_COLOURS.items()]
    legend = h.div(".legend-row")[entries, h.span["— between requests"], h.span["○ TTFT above p99"]]
    bars = [_bar(record, table.start_ns) for record in sorted(records, key=lambda r: r.sent_ns)]
    timeline = plot(bars=bars, traces=traces, slow_ms=slow_ms, x=time, y=Axis())
    return panel("Timeline", caption, controls, legend, timeline)


def _bar(record: Record, start_ns: int) -> list[object]:
    """Return a request's fields in the order in which `barOf` in timeline.js unpacks them."""
    return [
        record.play,
        record.agent,
        _truncate(record.agent_name),
        record.parent,
        record.request,
        _elapsed_ms(start_ns, record.sent_ns),
        _elapsed_ms(record.sent_ns, record.first_token_ns),
        _elapsed_ms(record.sent_ns, record.ended_ns),
        record.prompt_tokens,
        record.cached_tokens,
        record.output_tokens,
        record.phase == "measure",
        record.outcome,
        record.cause,
    ]


def _elapsed_ms(start_ns: int, end_ns: int | None) -> float | None:
    return None if end_ns is None else round((end_ns - start_ns) / NS_PER_MS, 1)


def _truncate(name: str, max_bytes: int = 60) -> str:
    return name.encode(errors="replace")[:max_bytes].decode(errors="ignore")


def _slowest_rows(ms: Floats) -> list[int]:
    return [row for row in np.argsort(-ms)[:_SLOWEST_LISTED] if not np.isnan(ms[row])]


def _rows_to_draw(table: Table) -> Mask:
    """Choose the requests for the timeline.

    Whole session trees are chosen, because a missing request would look like a pause. The trees are
    ranked in four ways, and taken from the top of each ranking in turn.
    """
    _, tree_of_row, sizes = np.unique(table["play"], return_inverse=True, return_counts=True)
    failures = np.bincount(tree_of_row, table["outcome"] == FAILED).astype(float)
    # The fractions break ties between the rankings: latency first, then failures, then chance.
    rankings = [
        np.where(failures > 0, _ranks(failures) + 0.3, np.inf),
        np.random.default_rng(0).permutation(len(sizes)) + 0.6,
    ]
    for ms in (table.ttft_ms(), table.e2e_ms()):
        longest_ms = np.zeros(len(sizes))
        np.fmax.at(longest_ms, tree_of_row, ms)
        rankings.append(_ranks(longest_ms))
    order = np.argsort(np.minimum.reduce(rankings))[:_MAX_TREES]
    chosen = order[np.cumsum(sizes[order]) < _MAX_BARS]
    if len(chosen):
        return np.isin(tree_of_row, chosen)
    # Even the first tree is too large, so only its requests with the longest TTFT are drawn.
    ttft_in_first_tree = np.where(tree_of_row == order[0], np.nan_to_num(table.ttft_ms()), -1)
    return _ranks(ttft_in_first_tree) < _MAX_BARS


def _ranks(values: Floats) -> Floats:
    """Return the rank of each value, with 0 for the largest."""
    return np.argsort(np.argsort(-values)).astype(float)


def _read_records(
    folder: RunFolder, table: Table, rows: Mask
) -> dict[tuple[int, int, str], Record]:
    """Return the records of these rows by play, request and phase.

    The table lacks the names. Parsing only these lines is much faster than reading all records.
    """
    plays = set(table["play"][rows].tolist())
    decode = msgspec.json.Decoder(Record).decode
    records = [record for record in folder.state.in_flight if record.play in plays]
    with (folder.path / REQUESTS).open("rb", buffering=1 << 20) as file:
        for line in compress(filterfalse(bytes.isspace, file), rows.tolist()):
            # The last line of a killed run may be incomplete.
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                records.append(decode(line))
    return {(record.play, record.request, record.phase): record for record in records}
