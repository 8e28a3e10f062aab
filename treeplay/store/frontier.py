"""This module defines the figures behind the Pareto frontier, and the sizing that follows."""

from msgspec import Struct

from treeplay.store.result import Cost


class OperatingPoint(Struct, kw_only=True):
    """These are the figures of one configuration at one load, averaged over its valid runs."""

    run: str  # the folder of the latest run; empty in a plan
    conc: int | None  # the value of --conc
    rate: float | None  # the value of --rate
    slo: dict[str, float]  # the limits of --slo
    # false if any run missed the SLO or overloaded the server; null if no run was judged
    slo_met: bool | None
    gpus: int | None = None  # the number of GPUs
    # the mean number of concurrent sessions; null if under 90% of the requested output arrived
    sessions: float | None = None
    user_tok_s: float | None = None  # tok/s per user, at the p90 of TPOT
    output_tok_s: float | None = None
    total_tok_s: float | None = None  # input plus output tok/s, with cached input included
    cost: Cost | None = None  # null without --gpu-price


class Sizing(Struct, kw_only=True):
    """A sizing is the most sessions that one configuration served within its SLO."""

    config: str  # the labels that set the configuration apart
    slo: dict[str, float]  # the limits of --slo
    # the concurrent sessions of `met`, divided by its GPUs; null if no load met the SLO, or if
    # either number is unknown
    sessions_per_gpu: float | None
    met: OperatingPoint | None  # the highest load that met the SLO, as every lower one did
    missed: OperatingPoint | None  # the lowest load that missed it; if null, more sessions may fit
