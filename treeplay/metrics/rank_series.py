"""The server's series of a result, as arrays."""

import numpy as np

from treeplay.metrics.table import Floats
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


def in_window(run: Result, *names: str, without: str | None = None) -> tuple[Floats, Floats]:
    """Return the same inside the window, and the time at which each interval ends."""
    t_s = np.array(run.server_metrics.series.t_s)
    inside = (t_s > 0) & (t_s <= run.window.seconds)
    return of_ranks(run, *names, without=without)[:, :, inside], t_s[inside]
