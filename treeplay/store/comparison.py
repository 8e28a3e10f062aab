"""This module defines the JSON output of `compare` and `history`."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any, Literal

from msgspec import Struct, field

from treeplay.store.codes import CLIENT_FAULT_CODES, Code, MicrobenchmarkId
from treeplay.store.diagnostics import WarningKind
from treeplay.store.encoding import JsonOutput
from treeplay.store.frontier import OperatingPoint, Sizing
from treeplay.store.kernels import PhaseComparison

Verdict = Literal["regressed", "improved", "unchanged", "too_noisy"]
EXIT_RERUN = 3


class Source(StrEnum):
    """A source says how a metric or a factor was measured."""

    # The calibration measured it.
    TRACE_BATCH = auto()
    CALIBRATION = auto()
    CALIBRATED_TOKENS = auto()
    CALIBRATION_CELL = auto()

    # The server measured it during the run.
    TIMED_STEPS = auto()
    TIMED_PREFILLS = auto()
    TIMED_PRIMING = auto()
    TIMED_WAITS = auto()
    QUEUE_LENGTH = auto()
    COUNTERS = auto()

    # The client derived it from the replies, either of paired requests or of the whole run.
    RECORDS = auto()
    USAGE = auto()
    TOTALS = auto()

    @property
    def text(self) -> str:
        return self.replace("_", " ")

    @property
    def is_calibrated(self) -> bool:
        """Return whether this source measures at a load that the server's speed does not change."""
        return self in (
            Source.TRACE_BATCH,
            Source.CALIBRATION,
            Source.CALIBRATED_TOKENS,
            Source.CALIBRATION_CELL,
        )


# The sentence for each topic is in the reports.verdict package.
class Topic(StrEnum):
    """A topic identifies the kind of a remark."""

    # These say why a point, or one of its runs, was not compared.
    RUN_MISSING = auto()
    NOT_RUN_YET = auto()
    BOTH_FAILED = auto()
    RUN_ENDED_EARLY = auto()
    RUN_FAILED = auto()
    RUN_INVALID = auto()
    CLIENT_LIMITED = auto()
    ENDED_BY_OTHER_RULES = auto()
    NOTHING_SHARED = auto()
    ONLY_ONE_NIGHT = auto()
    LAUNCHES_FAILED = auto()
    CELLS_FAILED = auto()
    CELLS_NOT_TIMED = auto()
    CALIBRATION_FAILED = auto()
    SEARCH_UNFINISHED = auto()
    SEARCH_ANSWER = auto()
    SEARCH_OF_OTHER_RELEASE = auto()

    # These are caveats about the figures.
    MORE_BAD_REQUESTS = auto()
    ONE_BASELINE = auto()
    ONLY_A_PART = auto()
    TIMED_BY_TEXT = auto()
    NOT_PAIRED = auto()
    UNLIKE_REPLIES = auto()
    DAMAGED_RECORDS = auto()
    OTHER_WORKLOAD = auto()
    POINT_ENDED = auto()
    CELLS_ON_ONE_SIDE = auto()
    REPEATS_DIFFER = auto()
    FACTS_ON_ONE_SIDE = auto()
    UNUSED_WAIVER = auto()


class Remark(Struct):
    """A remark is a note or a problem in machine-readable form."""

    topic: Topic
    facts: dict[str, Any] = {}  # the values that its sentence mentions, by name
    code: Code | None = None  # the problem's code; null for a note


class Thresholds(Struct, frozen=True):
    """A threshold is the smallest change that counts as a regression or an improvement."""

    throughput: float  # the relative change in tok/s
    latency: float  # the relative change in a latency
    latency_ms: float  # the absolute change that TTFT and E2E must also exceed
    failures: float  # the change in the fraction of requests that fail, stall or come short
    prefix_hit: float  # the absolute change in the prefix hit rate
    step: float = 0.01  # the relative change in the decode time per token
    prefill: float = 0.05  # the relative change in prefill speed


class Difference(Struct):
    """A difference is a setting that is not the same in the servers or the clients of two runs."""

    kind: str  # "version", "flag", "label", "env", "script" or "client"
    key: str  # the setting's name
    base: Any  # its value in the baseline
    new: Any  # its value in the new run
    how: Literal["added", "changed", "removed"]
    # false for an added or removed flag that is one of many and is unlikely to affect speed
    notable: bool = True


class Change(Struct, kw_only=True):
    name: str  # the stable identifier
    title: str  # the name for display
    unit: str  # the unit of `base` and `new`
    base: float | None = None  # the baseline's value
    new: float | None = None  # the new value
    change: float | None = None  # the relative change; the absolute difference if `unit` is "share"
    interval: list[float] | None = None  # the confidence interval of `change`, as [low, high]


class JudgedMetric(Change, kw_only=True):
    verdict: Verdict | None  # null for a metric that is shown but not judged
    # for a `too_noisy` metric, the run length that would give a verdict; null if longer runs would
    # not help
    settle_s: int | None
    is_primary: bool = False  # true if this metric must be unchanged for the point to be unchanged
    threshold: float | None = None  # the smallest change that counts
    ruled_out: float | None = None  # the largest loss that is inside the confidence interval
    source: str | None = None  # how it was measured, in words
    source_code: Source | None = None  # how it was measured
    cell: MicrobenchmarkId | None = None  # the microbenchmark that measured it, if a single one did
    worse: int = 1  # 1 if higher is worse, -1 if lower is worse
    p_value: float | None = None  # two-sided, before Holm's correction
    # true if the estimated change exceeds `threshold`, significant or not
    is_past_threshold: bool = False

    @property
    def is_loss(self) -> bool:
        """Return whether the estimate is worse by more than the threshold, significant or not."""
        return self.is_past_threshold and self.worse * (self.change or 0) > 0


class Factor(Change, kw_only=True):
    """A factor is a possible cause of a change in the mean request time."""

    moved: bool | None = None  # whether the factor changed; null if inconclusive
    # the relative change in the mean request time that this factor explains
    effect: float | None = None
    source: str | None = None  # how it was measured, in words
    source_code: Source | None = None  # how it was measured
    cell: MicrobenchmarkId | None = None  # the microbenchmark that measured it, if a single one did
    # this factor's fraction of the whole change in the mean request time; null if that change has
    # no clear direction
    share: float | None = None


class Cause(Struct, kw_only=True):
    """A cause attributes a change in the mean request time to factors."""

    summary: str = ""  # the attribution in words
    blamed: list[str]  # the names of the factors that caused the change, largest first
    factors: list[Factor]
    stages: list[Change] = []  # the stages of a request, which add up to the mean request time
    request_time: float | None = None  # the relative change in the mean request time
    unexplained: float | None = None  # `request_time` minus the `effect` of every factor
    unexplained_share: float | None = None  # 1 minus the `share` of every factor


class Noise(Struct):
    """This is the variation between runs in the time per token. The intervals include it."""

    is_restart: bool  # false if all runs are known to share one server launch
    deviation: float  # the standard deviation of one run, as a fraction
    # `repeats` if it was measured from repeated launches, `floor` if it is assumed from the prior
    source: Literal["repeats", "floor"]
    starts: int  # the number of server launches, or of runs if they all share one launch
    is_other_machine: bool = False  # true if the runs are known to be on different GPUs

    @property
    def has_one_baseline(self) -> bool:
        return self.starts == 2  # one of each side


class ComparedDiagnostics(Struct):
    """Diagnostics may help to explain a change. They do not affect the verdict."""

    # GPU clocks, throttling, power and energy, CUDA graph use, and the count of log warnings
    figures: list[Change] = []
    # kinds of warning in the new server log that no baseline has; null unless both sides have a log
    new_warnings: list[WarningKind] | None = None
    # those of `new_warnings` that name a flag or a variable; first come those that name one which
    # the launch command, --server-env or a change has
    flag_warnings: list[WarningKind] = []
    # the kernels of the decode step and of the prefill; empty unless both sides had --kernels
    kernels: list[PhaseComparison] = []
    # the mean difference in the first token's top logprobs, for the question of --check-answers
    # where it is largest
    logprob_gap: float | None = None


class Point(Struct, kw_only=True):
    """A point is one configuration at one load."""

    name: str = ""
    verdict: Verdict | None = None  # null if the point was not compared
    problem_code: Code | None = None
    problem: str | None = None  # why it was not compared as usual, such as a missing or invalid run
    problem_remark: Remark | None = None  # `problem` in machine-readable form
    waived: bool = False  # true if --waive allows this point to fail
    # true if the new run failed through the client's fault, if its calibration is incomplete, or if
    # a primary metric is worse by more than its threshold but the change is not significant
    needs_rerun: bool = False

    @property
    def fails_if_strict(self) -> bool:
        """Return whether the point is too noisy although it was run, with a sound client."""
        is_excused = self.problem_code in (*CLIENT_FAULT_CODES, Code.POINTS_NOT_RUN)
        return self.verdict == "too_noisy" and not (self.waived or is_excused)


class ComparedPoint(Point, kw_only=True):
    """This is the comparison of one configuration at one load."""

    config: str = ""  # the labels that identify the configuration, as "k=v, k=v"
    conc: int | None = None  # the value of --conc
    rate: float | None = None  # the value of --rate
    base: list[str] = []  # the folders of the baseline runs
    new: list[str] = []  # the folders of the new runs
    # how many requests both sides sent, and so could be compared in pairs
    paired_requests: int | None = None
    metrics: list[JudgedMetric] = []
    changes: list[Difference] = []  # the settings that differ between the two sides
    cause: Cause | None = None
    notes: list[str] = []
    remarks: list[Remark] = []  # each entry of `notes` in machine-readable form
    left_out: list[str] = []  # the entries of `notes` that say why a run was not used
    cells: list[JudgedMetric] = []  # the comparison of each microbenchmark of the calibrations
    noise: Noise | None = None
    evidence: ComparedDiagnostics | None = None  # diagnostics; they never affect the verdict
    last_base: str | None = None  # the folder of the latest baseline run that was used
    since: str | None = None  # the folder of the first new run
    base_figures: OperatingPoint | None = None  # the baseline's figures over its whole runs
    new_figures: OperatingPoint | None = None  # the new figures over the whole runs


class Trait(Struct):
    """A trait is a setting with its value."""

    kind: str  # "version", "flag", "label", "env" or "workload"
    key: str  # the setting's name
    value: Any  # null if it is not set


class Scope(Struct):
    """The scope of a regression sets the configurations that it hit against those it spared."""

    # the configurations in which a metric regressed, or if there are none, those that now fail
    regressed: list[str]
    # the configurations in which no point looks worse, and a loss of that size is ruled out
    spared: list[str]
    # what all the regressed points' new runs have, and none of the spared ones; likeliest first
    shared: list[Trait]


class ComparedSizing(Struct):
    """This gives the sessions per GPU that meet the SLO in one configuration, on both sides."""

    config: str  # the labels that identify the configuration
    base: Sizing | None  # null if no baseline run was judged by the SLO of the new runs
    new: Sizing | None  # null if no new run was judged by an SLO


class VerdictOutput(JsonOutput, kw_only=True):
    schema_version: int  # the version of the file format
    verdict: Verdict  # the worst verdict among the points that are not waived
    summary: str = ""  # the verdict in words
    simulated: bool  # true if the runs were against treeplay's simulator
    notes: list[str] = field(default_factory=list)
    # each entry of `notes` in machine-readable form
    remarks: list[Remark] = field(default_factory=list)
    lead: list[str] = field(default_factory=list)  # the conclusion, in a few lines
    points: Sequence[Point]

    @property
    def pending(self) -> list[Point]:
        """Return the points of a grid that have not run yet."""
        return [point for point in self.points if point.problem_code == Code.POINTS_NOT_RUN]

    def exit_code(self, strict: bool = False) -> int:
        """Return 1 for a regression, 3 if a point needs another run, and otherwise 0.

        With `strict`, a point that is too noisy also gives 1.
        """
        if self.verdict == "regressed" or (strict and any(p.fails_if_strict for p in self.points)):
            return 1
        too_noisy = [p for p in self.points if p.verdict == "too_noisy" and not p.waived]
        return EXIT_RERUN if any(point.needs_rerun for point in too_noisy) else 0


class Comparison(VerdictOutput, kw_only=True):
    base: str  # the path of the baseline
    new: str  # the path of the new runs
    confidence: float  # the confidence level of the intervals
    thresholds: Thresholds
    points: list[ComparedPoint]
    scope: Scope | None = None  # null unless some configurations regressed and others did not
    sizing: list[ComparedSizing] = field(default_factory=list)  # empty without an SLO
    side_names: tuple[str, str] | None = None  # in a grid, the two values of --vary


class Trend(Struct):
    """A trend follows one metric over the nights."""

    name: str  # the metric's stable identifier
    title: str  # the metric's name for display
    unit: str
    values: list[float | None]  # the measured value on each night
    levels: list[float | None]  # the fitted level on each night
    # the relative change from `base` to `new`; the absolute difference if `unit` is "share"
    change: float
    verdict: Verdict | None
    is_primary: bool = False  # true if this metric must be unchanged for the point to be unchanged
    base: float | None = None  # the baseline's level
    new: float | None = None  # the latest level


class TrendEvent(Struct, kw_only=True):
    """An event is a change in a metric's level: a sudden shift, or a drift over several nights."""

    night: str  # the first night that left the old level
    until: str = ""  # the first night on the new level; equal to `night` for a shift
    kind: Literal["shift", "drift"]
    metric: str  # the name of the metric that changed
    change: float  # the change from the mean of the old level's nights to that of the new level's
    verdict: Verdict
    summary: str = ""  # the event in words
    changes: list[Difference]  # the settings that differ between the two levels
    cause: str | None = None  # the cause in words
    blamed: list[str] = []  # the names of the factors that caused the change, largest first
    attribution: Cause | None = None  # the figures behind `cause`
    evidence: ComparedDiagnostics | None = None  # diagnostics; they never affect the verdict
    is_accepted: bool = False  # true if the event is no later than the accepted night
    is_standing: bool = False  # true if the metric has stayed off its baseline ever since


class TrendPoint(Point, kw_only=True):
    """This is the history of one configuration at one load."""

    metrics: list[Trend] = []
    events: list[TrendEvent] = []
    latest: ComparedPoint | None = None  # the comparison of the last night with the baseline


class Acceptance(Struct):
    """An acceptance makes one night's level the baseline from that night on."""

    night: str  # the night given to --accept
    reason: str  # the text given to --reason
    # when that night began, in Unix seconds; this places it in order even if its folder is deleted
    start_unix: float


class Acceptances(Struct):
    """This is `accepted.json`, which is kept in the folder of nights."""

    schema_version: int
    accepted: list[Acceptance]  # in the order given; the last one sets the baseline


class History(VerdictOutput, kw_only=True):
    nights: list[str]  # the names of the nights' folders, oldest first
    points: list[TrendPoint]
    thresholds: Thresholds | None = None
    # the accepted nights; the baseline begins at the last one
    accepted: list[Acceptance] = field(default_factory=list)
