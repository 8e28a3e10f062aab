"""This module defines `ab.json`, `bisect.json` and `tune.json`."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from treeplay.store.codes import Code
from treeplay.store.comparison import EXIT_RERUN, ComparedPoint, Thresholds, Verdict
from treeplay.store.encoding import JsonOutput
from treeplay.store.frontier import OperatingPoint, Sizing

BisectTarget = Literal["slowdown", "failure"]
BuildStatus = Literal["good", "bad", "skipped", "undecided", "untested"]


class LaunchSummary(Struct, kw_only=True):
    """This summarizes one server launch and the run against it."""

    path: str  # the run folder, relative to the experiment's folder
    labels: dict[str, str]  # the value of each varied name
    conc: int | None  # the value of --conc
    rate: float | None  # the value of --rate
    purpose: str  # the stage of the experiment that needed this launch
    status: str  # the run's status, or `failed` if the server did not start
    valid: bool
    reason_code: Code | None = None
    reason: str | None  # why the run does not count
    seconds: float  # the time taken, including the server's launch and shutdown
    # the change in the experiment's `metric` from the first launch that ran
    change: float | None = None


class Experiment(JsonOutput, kw_only=True):
    kind: ClassVar[str]
    schema_version: int  # the version of the file format
    lead: list[str]  # the conclusion, in a few lines
    finished: bool  # false if the experiment ran out of time or was interrupted
    simulated: bool  # true if the server was treeplay's simulator
    folder: str
    seconds: float  # the total time of all server launches
    starts: list[LaunchSummary]  # every server launch
    notes: list[str]
    plan: Any  # the experiment's options

    def __fspath__(self) -> str:
        return self.folder

    def exit_code(self) -> int:
        raise NotImplementedError


class AbTest(Experiment, kw_only=True):
    kind = "ab"
    verdict: Verdict | None  # the verdict on `new`; null if the two sides could not be compared
    name: str  # the name that was varied
    base: str  # its value on the baseline side
    new: str  # its value on the new side
    metric: str | None  # the metric that decided the verdict, or else the time per token
    thresholds: Thresholds
    # the full comparison; its intervals reflect the variation between launches
    comparison: ComparedPoint | None

    def exit_code(self) -> int:
        if self.verdict is None:
            return 2 if self.finished else EXIT_RERUN
        if self.verdict == "too_noisy":
            return 1 if self.plan.strict else EXIT_RERUN
        return 1 if self.verdict == "regressed" else 0


class Build(Struct):
    value: str  # the build's value of the varied name
    standing: BuildStatus  # what the bisection found about this build
    starts: int  # how many times the build was launched
    change: float | None  # the change in the experiment's `metric` from the first launch that ran
    reason: str | None  # why the build failed
    reason_code: Code | None = None


class Bisection(Experiment, kw_only=True):
    kind = "bisect"
    # the first bad build; null unless the search reached one build and its retest agreed
    first_bad: str | None
    last_good: str | None  # the last build known to be good
    range: list[str]  # the builds that may be the first bad one; empty if no build is bad
    name: str  # the name that was varied
    hunt: BisectTarget | None  # whether the bisection looked for a slowdown or a failure
    metric: str | None  # the metric that the bisection followed
    builds: list[Build]
    thresholds: Thresholds
    # the comparison of the last pair of builds, or else of the first and last builds
    comparison: ComparedPoint | None

    def exit_code(self) -> int:
        return 1 if self.first_bad is None else 0


class Candidate(Struct, kw_only=True):
    """A candidate is one combination at one load. Its figures are from its longest runs."""

    labels: dict[str, str]  # the value of each varied name
    conc: int | None = None  # the value of --conc; null if the combination was never run
    rate: float | None = None  # the value of --rate; null if the combination was never run
    runs: list[str] = field(default_factory=list)  # the folders of its runs
    is_short: bool = False  # true if it had no full-length run
    # output tok/s in its screening run; per GPU if `per_gpu` is true
    screened_output: float | None = None
    output_tok_s: float | None = None
    output_tok_s_per_gpu: float | None = None
    interactivity_p90_tok_s: float | None = None  # tok/s per user, at the p90 of TPOT
    ttft_p90_ms: float | None = None
    prefix_hit: float | None = None  # the prefix hit rate
    slo_met: bool | None = None
    figures: OperatingPoint | None = None  # its place in the chart, and its cost
    command: str | None = None  # the command that launched its server
    reason_code: Code | None = None
    reason: str | None = None  # why the candidate was dropped


class Tuning(Experiment, kw_only=True):
    kind = "tune"
    best: Candidate | None  # the winner, which met the SLO in every full-length run
    confirmed: bool  # true if the winner had two full-length runs, each on its own server launch
    # true if output per GPU was compared; false if the GPU count is unknown and total output was
    # compared
    per_gpu: bool
    # the Pareto frontier: the candidates that no other beats on both output and tok/s per user
    frontier: list[Candidate]
    dropped: list[Candidate]
    # the most sessions per GPU with which the winning combination met the SLO in a full-length run
    sizing: Sizing | None = None

    def exit_code(self) -> int:
        return 0 if self.confirmed else 1


EXPERIMENT_FILES = [f"{experiment.kind}.json" for experiment in (AbTest, Bisection, Tuning)]


def experiment_file(top: Path) -> Path | None:
    """Return the path of the folder's `ab.json`, `bisect.json` or `tune.json`, if it has one."""
    return next(filter(Path.is_file, (top / name for name in EXPERIMENT_FILES)), None)
