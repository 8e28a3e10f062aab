"""`ab.json`, `bisect.json` and `tune.json`: the answer, and every start behind it."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from treeplay.store.answer import Answer
from treeplay.store.codes import Code
from treeplay.store.comparison import NO_ANSWER, ComparedPoint, Thresholds, Verdict

Hunt = Literal["slowdown", "failure"]
Standing = Literal["good", "bad", "skipped", "undecided", "untested"]


class ServerStart(Struct, kw_only=True):
    """One start of the server, and the run on it."""

    path: str  # of the run folder, from the experiment's
    labels: dict[str, str]  # the varied values
    conc: int | None
    rate: float | None
    purpose: str
    status: str  # as in a sweep: `failed` if the server did not start
    valid: bool
    reason_code: Code | None = None
    reason: str | None  # why it does not count
    seconds: float  # with the server's start and stop
    change: float | None = None  # in `metric`, against the first start that ran


class Experiment(Answer, kw_only=True):
    kind: ClassVar[str]
    schema_version: int
    lead: list[str]  # the answer, in a few lines
    finished: bool  # false if it ended for want of time, or was interrupted
    simulated: bool
    folder: str
    seconds: float  # of all its starts
    starts: list[ServerStart]
    notes: list[str]
    plan: Any  # what was asked for

    def __fspath__(self) -> str:
        return self.folder

    def exit_code(self) -> int:
        raise NotImplementedError


class AbTest(Experiment, kw_only=True):
    kind = "ab"
    verdict: Verdict | None  # on the second value; null if the two could not be compared
    name: str  # that was varied
    base: str
    new: str
    metric: str | None  # the one that decided, or else the time of a token
    thresholds: Thresholds
    comparison: ComparedPoint | None  # its intervals are over the starts

    def exit_code(self) -> int:
        if self.verdict is None:
            return 2 if self.finished else NO_ANSWER
        if self.verdict == "too_noisy":
            return 1 if self.plan.strict else NO_ANSWER
        return int(self.verdict == "regressed")


class Build(Struct):
    value: str
    standing: Standing
    starts: int
    change: float | None  # in `metric`, against the first start that ran
    reason: str | None  # why it failed
    reason_code: Code | None = None


class Bisection(Experiment, kw_only=True):
    kind = "bisect"
    first_bad: str | None  # null unless it is one build, and its retest agreed
    last_good: str | None
    range: list[str]  # the builds among which the first bad one is; empty if none is bad
    name: str  # that was varied
    hunt: Hunt | None
    metric: str | None  # that was followed
    builds: list[Build]
    thresholds: Thresholds
    comparison: ComparedPoint | None  # of the last pair, or else of the two ends

    def exit_code(self) -> int:
        return int(self.first_bad is None)


class Candidate(Struct, kw_only=True):
    """A combination at one load. Its figures are of its longest runs."""

    labels: dict[str, str]
    conc: int | None = None  # this and `rate` are null for a combination that was never run
    rate: float | None = None
    runs: list[str] = field(default_factory=list)
    is_short: bool = False  # it had no run of full length
    screened_output: float | None = None  # in its screening run; for each GPU if `per_gpu`
    output_tok_s: float | None = None
    output_tok_s_per_gpu: float | None = None
    interactivity_p90_tok_s: float | None = None
    ttft_p90_ms: float | None = None
    prefix_hit: float | None = None
    slo_met: bool | None = None
    command: str | None = None  # that started its server
    reason_code: Code | None = None
    reason: str | None = None  # why it was dropped


class Tuning(Experiment, kw_only=True):
    kind = "tune"
    best: Candidate | None  # it met the SLO in every run of full length
    confirmed: bool  # it had two of those, each on a start of its own
    per_gpu: bool  # false if the GPUs are not known, and total output was compared
    frontier: list[Candidate]  # no other beats them on both output and tok/s per user
    dropped: list[Candidate]

    def exit_code(self) -> int:
        return int(not self.confirmed)


EXPERIMENT_FILES = [f"{each.kind}.json" for each in (AbTest, Bisection, Tuning)]


def experiment_file(top: Path) -> Path | None:
    return next(filter(Path.is_file, (top / name for name in EXPERIMENT_FILES)), None)
