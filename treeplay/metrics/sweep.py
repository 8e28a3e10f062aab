"""This module puts several runs side by side, as rows, and finds their Pareto frontier."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct

from treeplay.metrics.catalogue import METRICS, RunMetric
from treeplay.metrics.frontier import operating_point, sizing_of
from treeplay.metrics.run import Run
from treeplay.option import flag_of
from treeplay.store.codes import Code, Notice
from treeplay.store.comparison import Comparison
from treeplay.store.frontier import OperatingPoint, Sizing
from treeplay.store.manifest import SCHEMA_VERSION
from treeplay.values import count_of

# Scripts may read columns by position, so these keep their order and new ones go after them.
_FIRST_COLUMNS = """path config labels conc rate status valid reason output_tok_s ttft_p50_ms
ttft_p90_ms ttft_p99_ms prefix_hit ideal_hit accept_length input_tok_s gpus output_tok_s_per_gpu
total_tok_s_per_gpu interactivity_p50_tok_s interactivity_p90_tok_s requests_ok requests_failed
slo_met goodput_req_s goodput_tok_s simulated on_frontier"""
_METRIC_BY_COLUMN = {metric.column: metric for metric in METRICS.values() if metric.column}
COLUMNS = list(dict.fromkeys([*_FIRST_COLUMNS.split(), *_METRIC_BY_COLUMN]))


class Finding(Struct):
    """A finding is what a strategy concludes from its runs."""

    key: ClassVar[str]  # the finding's key in sweep.json
    text: str


class Knee(Finding):
    """The knee is the load of a ramp above which the server saturates."""

    key = "knee"
    by: str  # the load that was ramped: "conc" or "rate"
    load: float | None = None  # the highest load that the server sustained
    gave_way_at: float | None = None  # the load at which the server saturated
    gave_way: str | None = None  # what saturated: "errors", "cache", "queue", "decode" or "other"
    finished: bool = True  # true if the ramp reached its top, or a load at which the server failed


class SearchAnswer(Finding):
    key = "search"
    conc: int | None  # the highest concurrency that met the SLO
    missed_at: int | None  # the lowest concurrency that missed it
    finished: bool


@dataclass(repr=False, eq=False)
class Sweep:
    """A sweep is a set of runs that are reported together."""

    path: Path
    runs: list[Run]
    strategy: object = None  # the strategy that chose the runs; None for separate runs
    finding: Finding | None = None
    # true if `path` holds the sweep's files; runs are then named relative to it
    has_own_files: bool = True
    comparison: Comparison | None = None  # that of a grid's two sides
    is_strict: bool = False  # true if that grid was given --strict
    cannot_be_compared: bool = False  # true if it has two sides, and a warning says why they differ

    def __post_init__(self) -> None:
        self._absolute = self.path.absolute()
        self.valid = all(run.valid for run in self.runs)
        self.warnings = list(_mismatches([run for run in self.runs if run.reached_server]))
        self.warning_codes = [Code.RUNS_DIFFER for _ in self.warnings]
        self.axes, self.frontier = _pareto_frontier(self.runs)

    def __repr__(self) -> str:
        runs = count_of(len(self.runs), "run")
        return f"<Sweep {self.path}: {runs}, {'valid' if self.valid else 'invalid'}>"

    def __fspath__(self) -> str:
        return str(self._absolute)

    def exit_code(self) -> int:
        if self.comparison:
            return self.comparison.exit_code(self.is_strict)
        if self.cannot_be_compared:
            return 2
        return 0 if self.valid else 1

    def warn(self, warning: Notice) -> None:
        self.warning_codes.append(warning.code)
        self.warnings.append(warning.text)

    def name_of(self, run: Run) -> str:
        return str(run.path.relative_to(self.path) if self.has_own_files else run.path)

    @property
    def points_by_config(self) -> dict[str, list[OperatingPoint]]:
        points = defaultdict(list)
        for run in self.runs:
            points[run.config].append(operating_point([run]))
        return points

    @property
    def sizing(self) -> list[Sizing]:
        """Return the sessions per GPU that meet the SLO, for each configuration that has one."""
        sizings = (sizing_of(*item) for item in self.points_by_config.items())
        return [sizing for sizing in sizings if sizing]

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each run, as in sweep.json. `pandas.DataFrame` accepts them."""
        return [dict.fromkeys(COLUMNS) | self._row(run) for run in self.runs]

    def as_json(self) -> dict[str, Any]:
        content: dict[str, Any] = {
            "schema_version": SCHEMA_VERSION,
            "valid": self.valid,
            "warnings": self.warnings,
            "warning_codes": self.warning_codes,
            "plan": self.strategy,
            "frontier": {"x": self.axes[0].column, "y": self.axes[1].column},
            "rows": self.rows(),
        }
        if sizing := self.sizing:
            content["sizing"] = sizing
        if self.finding:
            content[self.finding.key] = self.finding
        return content

    def _row(self, run: Run) -> dict[str, Any]:
        result = run.result
        row = {
            "path": self.name_of(run),
            "config": run.config,
            "labels": result.labels,
            "conc": result.settings.conc,
            "rate": result.settings.rate,
            "status": run.status,
            "valid": result.valid,
            "reason": run.reason,
            "reason_code": run.reason_code if run.reason else None,
            "on_frontier": run in self.frontier,
        }
        if run.reached_server:
            row |= {column: metric.of(result) for column, metric in _METRIC_BY_COLUMN.items()}
            row |= {"gpus": result.per_gpu.gpus, "simulated": result.simulated}
            row["slo_met"] = result.slo.met if result.slo else None
        return row


def _mismatches(runs: list[Run]) -> Iterator[str]:
    """Yield a warning for each way in which the runs are not comparable."""
    for name in ("trace", "workload", "isl", "osl", "time_scale"):
        values = {str(getattr(run.result.settings, name)) for run in runs}
        if len(values) > 1:
            yield f"the runs differ in {flag_of(name)}: {', '.join(sorted(values))}"
    digests = [run.result.workload.traces for run in runs if run.result.workload.traces]
    longest = max(digests, key=lambda traces: traces.count, default=None)
    is_one_path = len({run.result.settings.trace for run in runs}) == 1
    if longest and is_one_path and any(map(longest.differ_within, digests)):
        yield "the runs differ in the content of --trace"
    scripts: set[tuple[str, str]] = set()  # each script's name and digest
    for run in runs:
        if run.result.launch:
            scripts.update(run.result.launch.scripts.items())
    for name, versions in sorted(Counter(name for name, _ in scripts).items()):
        if versions > 1:
            yield f"{name} was edited between the runs"
    contexts = {run.result.workload.max_context for run in runs}
    varied = [run for run in runs if run.result.settings.vary]
    if len(contexts) > 1 and any(map(_depends_on_context, varied)):
        yield (
            "the servers' context lengths differ, so the runs replayed different traces; give "
            "them all the same --max-context"
        )
    if any(run.has_only_text_times for run in runs) and any(run.result.by_text for run in runs):
        yield (
            "some runs are from an older treeplay, which timed text instead of tokens; if the "
            "server sends several tokens per chunk or tokens without text, their tok/s per user "
            "is too high"
        )
    labels = [frozenset(run.result.labels.items()) for run in runs]
    for name in ("model", "version"):
        facts = (getattr(run.result.server, name) for run in runs)
        if len(set(zip(labels, facts, strict=True))) > len(set(labels)):
            yield f"runs with the same labels differ in the server's {name}; give each a --label"


def _depends_on_context(run: Run) -> bool:
    """Return whether the server's context length affected which traces the run replayed."""
    return "too_long" in run.result.traces.left_out or run.result.settings.workload == "agentic"


def _pareto_frontier(runs: list[Run]) -> tuple[tuple[RunMetric, RunMetric], list[Run]]:
    """Return the two axes, and the valid runs that no other run beats on both."""
    x = METRICS["user_tok_s_p90"]
    candidates = [run for run in runs if run.valid and x.of(run.result) and run.result.output_tok_s]
    is_per_gpu = all(run.result.per_gpu.gpus for run in candidates)
    y = METRICS["output_per_gpu" if is_per_gpu else "output_tok_s"]
    points = {run: (x.of(run.result) or 0, y.of(run.result) or 0) for run in candidates}

    def is_dominated(point: tuple[float, float]) -> bool:
        others = (other for other in points.values() if other != point)
        return any(other[0] >= point[0] and other[1] >= point[1] for other in others)

    return (x, y), [run for run, point in points.items() if not is_dominated(point)]
