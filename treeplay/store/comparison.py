"""The JSON of `compare` and of `history`."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any, Literal

from msgspec import Struct, field

from treeplay.store.answer import Answer
from treeplay.store.codes import OF_THE_CLIENT, Cell, Code
from treeplay.store.evidence import WarningKind

Verdict = Literal["regressed", "improved", "unchanged", "too_noisy"]
NO_ANSWER = 3  # the exit code that asks for another run


class Source(StrEnum):
    """Where the figure of a metric or a factor comes from."""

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

    # It follows from the paired requests' replies, or from the whole run's.
    RECORDS = auto()
    USAGE = auto()
    TOTALS = auto()

    @property
    def text(self) -> str:
        return self.replace("_", " ")

    @property
    def is_calibrated(self) -> bool:
        """Return whether it was measured at a load that the server's speed does not change."""
        return self in (
            Source.TRACE_BATCH,
            Source.CALIBRATION,
            Source.CALIBRATED_TOKENS,
            Source.CALIBRATION_CELL,
        )


class Topic(StrEnum):
    """What a remark is about. reports/verdict/remarks.py has the sentence of each."""

    # Why a point, or a run of it, was not compared.
    RUN_MISSING = auto()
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

    # What a reader of the figures should know.
    MORE_BAD_REQUESTS = auto()
    ONE_BASELINE = auto()
    ONLY_A_PART = auto()
    TIMED_BY_TEXT = auto()
    NOT_PAIRED = auto()
    DAMAGED_RECORDS = auto()
    OTHER_WORKLOAD = auto()
    POINT_ENDED = auto()
    CELLS_ON_ONE_SIDE = auto()
    REPEATS_DIFFER = auto()
    FACTS_ON_ONE_SIDE = auto()
    UNUSED_WAIVER = auto()


class Remark(Struct):
    """A note or a problem, as a script can read it."""

    topic: Topic
    facts: dict[str, Any] = {}  # what its sentence names
    code: Code | None = None  # of a problem


class Thresholds(Struct, frozen=True):
    throughput: float
    latency: float
    latency_ms: float
    failures: float
    prefix_hit: float
    step: float = 0.01
    prefill: float = 0.05


class Difference(Struct):
    """Between the servers or the clients of two runs."""

    kind: str  # "version", "flag", "label", "env" or "client"
    key: str
    base: Any
    new: Any
    how: Literal["added", "changed", "removed"]
    notable: bool = True  # false for the less likely of many new flags


class Change(Struct, kw_only=True):
    name: str
    title: str
    unit: str
    base: float | None = None
    new: float | None = None
    change: float | None = None  # relative; for a share, the difference
    interval: list[float] | None = None  # of the change


class JudgedMetric(Change, kw_only=True):
    verdict: Verdict | None  # null for one that is only shown
    settle_s: int | None  # if it is too noisy: runs this long would settle it
    is_primary: bool = False  # the point is unchanged only if these are
    threshold: float | None = None  # the least change that counts
    ruled_out: float | None = None  # it is not worse by more than this, by the interval
    source: str | None = None  # of a figure that has several
    source_code: Source | None = None
    cell: Cell | None = None  # if it is one cell of the calibrations
    worse: int = 1  # 1 if a rise is a loss, and -1 if a fall is
    p_value: float | None = None  # two-sided, before Holm's correction
    is_past_threshold: bool = False

    @property
    def is_loss(self) -> bool:
        """Return whether its estimate is worse by more than the threshold, significant or not."""
        return self.is_past_threshold and self.worse * (self.change or 0) > 0


class Factor(Change, kw_only=True):
    moved: bool | None = None  # null: cannot tell
    effect: float | None = None  # on the mean request's time, as a share of it
    source: str | None = None
    source_code: Source | None = None
    cell: Cell | None = None  # if it is measured in one cell of the calibrations
    share: float | None = None  # of the change in the mean request's time, if that has a sign


class Cause(Struct, kw_only=True):
    summary: str = ""
    blamed: list[str]  # names of factors, the largest first
    factors: list[Factor]
    stages: list[Change] = []  # of the mean request's time, which they add up to
    request_time: float | None = None  # the change in the mean request's time
    unexplained: float | None = None  # that change, less the effects of all factors
    unexplained_share: float | None = None  # one, less their shares


class Noise(Struct):
    """Between runs, in the time of a token. The intervals include it."""

    is_restart: bool  # false if all runs are known to be of the same server processes
    deviation: float  # of one run, as a share
    source: Literal["repeats", "floor"]  # the launches showed it; or it is the prior
    starts: int  # or runs, if all are of one start
    is_other_machine: bool = False  # the runs are known to be on different GPUs


class ComparedEvidence(Struct):
    """What else a person would look at. None of it is judged."""

    figures: list[Change] = []  # clocks, throttling, power, energy, CUDA graphs, warnings
    new_warnings: list[WarningKind] | None = None  # in the server's log; null without both logs


class Point(Struct, kw_only=True):
    name: str = ""
    verdict: Verdict | None = None  # null: not compared
    problem_code: Code | None = None
    problem: str | None = None  # such as a run that is missing or invalid
    problem_remark: Remark | None = None
    waived: bool = False
    # The client limited the new run, or a deciding metric is worse by more than its threshold
    # without being significant.
    needs_rerun: bool = False


class ComparedPoint(Point, kw_only=True):
    conc: int | None = None
    rate: float | None = None
    base: list[str] = []  # the folders of its runs
    new: list[str] = []
    paired_requests: int | None = None
    metrics: list[JudgedMetric] = []
    changes: list[Difference] = []
    cause: Cause | None = None
    notes: list[str] = []
    remarks: list[Remark] = []  # one for each note
    left_out: list[str] = []  # those of the notes that say why a run was not used
    cells: list[JudgedMetric] = []  # of the calibrations, each by itself
    noise: Noise | None = None
    evidence: ComparedEvidence | None = None
    last_base: str | None = None  # the latest baseline that counts
    since: str | None = None  # the first run of NEW


class Judgement(Answer, kw_only=True):
    schema_version: int
    verdict: Verdict  # the worst among the points that are not waived
    summary: str = ""
    simulated: bool
    notes: list[str] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)  # one for each note
    lead: list[str] = field(default_factory=list)  # the answer, in a few lines
    points: Sequence[Point]

    def exit_code(self, strict: bool = False) -> int:
        unsure = [p for p in self.points if p.verdict == "too_noisy" and not p.waived]
        is_noisy = any(point.problem_code not in OF_THE_CLIENT for point in unsure)
        if self.verdict == "regressed" or (strict and is_noisy):
            return 1
        return NO_ANSWER if any(point.needs_rerun for point in unsure) else 0


class Comparison(Judgement, kw_only=True):
    base: str
    new: str
    confidence: float  # of the intervals
    thresholds: Thresholds
    points: list[ComparedPoint]


class Trend(Struct):
    name: str
    title: str
    unit: str
    values: list[float | None]  # for each night
    levels: list[float | None]  # fitted
    change: float  # from the baseline to the latest level
    verdict: Verdict | None
    is_primary: bool = False
    base: float | None = None  # the two ends of `change`
    new: float | None = None


class TrendEvent(Struct, kw_only=True):
    night: str  # the first off the old level
    until: str = ""  # the first on the new level, which for a shift is the same
    kind: Literal["shift", "drift"]
    metric: str
    change: float  # between the means of the two levels' nights
    verdict: Verdict
    summary: str = ""
    changes: list[Difference]
    cause: str | None = None
    blamed: list[str] = []
    attribution: Cause | None = None  # the figures behind `cause`
    evidence: ComparedEvidence | None = None
    is_accepted: bool = False  # it is no later than the accepted night
    is_standing: bool = False  # the metric has stayed off its baseline ever since


class TrendPoint(Point, kw_only=True):
    metrics: list[Trend] = []
    events: list[TrendEvent] = []
    latest: ComparedPoint | None = None  # the last night, against the baseline


class Acceptance(Struct):
    night: str
    reason: str
    start_unix: float  # of that night, so that it keeps its place if its folder is deleted


class Acceptances(Struct):
    """`accepted.json`, in the folder of nights."""

    schema_version: int
    accepted: list[Acceptance]  # in the order in which they were given; the last one counts


class History(Judgement, kw_only=True):
    nights: list[str]
    points: list[TrendPoint]
    thresholds: Thresholds | None = None
    accepted: list[Acceptance] = field(default_factory=list)  # the baseline begins at the last
