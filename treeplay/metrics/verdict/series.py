"""The server's series of a result, as arrays."""

import numpy as np

from treeplay.metrics.table import Floats
from treeplay.metrics.verdict.estimate import Groups, spans
from treeplay.store.result import Result


def of_ranks(run: Result, *names: str, without: str | None = None) -> Floats:
    """`[column, rank, interval]`, of the ranks that have the first column. NaN is unknown."""
    series = run.server_metrics.series
    blank = [None] * len(series.t_s)
    ranks = [
        rank
        for rank in series.ranks.values()
        if names[0] in rank and not (without and rank["role"] == without)
    ]
    columns = [[rank.get(name, blank) for rank in ranks] for name in names]
    return np.array(columns, np.float64).reshape(len(names), len(ranks), len(blank))


def in_window(run: Result, *names: str, without: str | None = None) -> tuple[Floats, Groups]:
    """The same inside the window, and the span of time of each rank's intervals."""
    t_s = np.array(run.server_metrics.series.t_s)
    inside = (t_s > 0) & (t_s <= run.window.seconds)
    columns = of_ranks(run, *names, without=without)[:, :, inside]
    return columns, np.tile(spans(t_s[inside]), (columns.shape[1], 1))


def known(run: Result, *names: str, without: str | None = None) -> tuple[Floats, list[Groups]]:
    """`[column, row]`, for each rank and interval in which the first column is above zero."""
    columns, groups = in_window(run, *names, without=without)
    rows = ~np.isnan(columns).any(axis=0) & (columns[0] > 0)
    return columns[:, rows], [groups[rows]]
