"""The code that stands beside every reason, warning and calibration cell.

The text is for people, and may be reworded in any release. The program, and a user's script, read
only the code. A code that has been stored is never removed or given another meaning.
"""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from msgspec import Struct


class Code(StrEnum):
    """What a reason or a warning is about."""

    # The run did not reach its end.
    KILLED = auto()
    INTERRUPTED = auto()
    NOT_STARTED = auto()
    NO_WINDOW = auto()
    WARMUP_TIMEOUT = auto()

    # The client, or what it was given, spoiled the run.
    CLIENT_LIMITED = auto()
    CLIENT_FAILED = auto()
    CANNOT_WRITE = auto()
    KEY_REFUSED = auto()
    TRACES_TOO_SLOW = auto()
    TRACES_UNPLAYED = auto()

    # The server failed.
    SERVER_DID_NOT_START = auto()
    SERVER_DIED = auto()
    SERVER_RESTARTED = auto()
    SERVER_STALLED = auto()
    REQUESTS_FAILED = auto()
    REQUESTS_STALLED = auto()
    WARMUP_FAILED = auto()
    NO_OUTPUT = auto()

    # The server's replies are not what was asked for, or cannot be counted or timed.
    SHORT_REPLIES = auto()
    LONG_REPLIES = auto()
    WRONG_OUTPUT_COUNT = auto()
    OUTPUT_ESTIMATED = auto()
    HIDDEN_TOKENS = auto()
    STREAM_BUFFERED = auto()
    PROMPTS_TRUNCATED = auto()
    PROMPT_COUNT_DIFFERS = auto()
    FIELD_REFUSED = auto()
    UNEXPECTED_ACCEPT_LENGTH = auto()

    # The load was not the one that was meant.
    CLIENT_BUSY = auto()
    FRONT_END_LIMITED = auto()
    LOAD_NOT_HELD = auto()
    FEW_REQUESTS = auto()
    NOT_STEADY = auto()
    NOT_DRAINED = auto()
    CACHE_NOT_FLUSHED = auto()
    CACHE_WAS_WARM = auto()
    SPECULATION_WARM = auto()
    OTHER_TRAFFIC = auto()
    PROMPTS_CUT = auto()
    PROMPTS_ESTIMATED = auto()
    NO_TOKENIZER = auto()
    TOKENIZER_FAILED = auto()
    TRACES_LEFT_OUT = auto()
    TRACES_ESTIMATED = auto()
    SHARING_CONTRADICTED = auto()
    TRACE_NOTE = auto()

    # The server could not be read in full.
    THROUGH_PROXY = auto()
    WORKER_UNHEALTHY = auto()
    WORKER_UNREAD = auto()
    WORKERS_DIFFER = auto()
    FLAGS_UNREAD = auto()
    COUNTERS_UNREAD = auto()
    COUNTERS_PARTIAL = auto()
    COUNTER_FELL = auto()
    GPU_METRICS_PARTIAL = auto()
    GPU_COUNT_DIFFERS = auto()
    SERVER_LOG_PARTIAL = auto()

    # The calibration is incomplete.
    CALIBRATION_FAILED = auto()
    CELL_NOT_TIMED = auto()
    CELL_LIMITED = auto()
    UNEVEN_RANKS = auto()

    # A figure is null.
    NO_SAMPLES = auto()
    NOT_REPORTED = auto()
    NO_SPECULATION = auto()
    NOTHING_CACHED = auto()
    TRANSFERS_COUNTED = auto()
    CAUSE_AMBIGUOUS = auto()
    GPUS_UNKNOWN = auto()
    ONLY_CALIBRATED = auto()

    # A sweep or a plan deserves doubt.
    RUNS_DIFFER = auto()
    POINTS_NOT_RUN = auto()
    RUN_INVALID = auto()
    MODEL_DIFFERS = auto()
    EXTRAPOLATED = auto()

    # A point was not compared as usual, or a candidate of `tune` was dropped.
    RUN_MISSING = auto()
    NOTHING_SHARED = auto()
    SEARCH_UNFINISHED = auto()
    SEARCH_ANSWER = auto()
    SLO_MISSED = auto()
    BEATEN = auto()
    OUT_OF_TIME = auto()

    # An earlier release stored this text, and it is not known.
    UNCLASSIFIED = auto()


# With one of these among its reasons, a run does not tell whether the server can take its load.
OF_THE_CLIENT = frozenset(
    {
        Code.CLIENT_LIMITED,
        Code.CLIENT_FAILED,
        Code.CANNOT_WRITE,
        Code.KEY_REFUSED,
        Code.CACHE_NOT_FLUSHED,
        Code.TRACES_TOO_SLOW,
        Code.TRACES_UNPLAYED,
    }
)


class Cell(Struct, frozen=True):
    """What a calibration's cell times. It names the same cell in every calibration."""

    kind: Literal["step", "prefill"]
    batch: int  # requests at once
    context: int  # tokens of each that are in the cache already
    new: int  # tokens that a prefill computes; 0 for a step
    is_of_trace: bool = False  # its prompts are the trace's own, and `context` is their mean

    @classmethod
    def of_step(cls, batch: int, context: int, is_of_trace: bool = False) -> "Cell":
        return cls("step", batch, context, 0, is_of_trace)

    @classmethod
    def of_prefill(cls, cached: int, new: int) -> "Cell":
        return cls("prefill", 1, cached, new)

    @property
    def title(self) -> str:
        if self.is_of_trace:
            return f"Step of {self.batch} x {self.context:,} from the trace"
        if self.kind == "step":
            return f"Step of {self.batch} x {self.context:,} tokens"
        cached = f"on {self.context:,} cached" if self.context else "cold"
        return f"Prefill of {self.new:,} {cached}"


class Notice(NamedTuple):
    """A reason or a warning. It is stored as two keys, such as `reason_code` and `reason`."""

    code: Code
    text: str


KILLED = Notice(
    Code.KILLED, "the run was killed, or is still going; this is rebuilt from what it had saved"
)


def joined(codes: Iterable[Code], texts: Iterable[str]) -> list[Notice]:
    return list(map(Notice, codes, texts))


def apart(notices: Iterable[Notice]) -> tuple[list[Code], list[str]]:
    every = list(notices)
    return [notice.code for notice in every], [notice.text for notice in every]
