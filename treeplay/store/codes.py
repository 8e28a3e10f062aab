"""This module defines the codes that identify reasons, warnings and microbenchmarks.

The text beside a code is for people, and may be reworded in any release. The program and users'
scripts read only the code. A code that has been stored is never removed or given another meaning.
"""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from msgspec import Struct


class Code(StrEnum):
    """A code identifies the kind of a reason or a warning."""

    # The run did not reach its end.
    KILLED = auto()
    INTERRUPTED = auto()
    NOT_STARTED = auto()
    NO_WINDOW = auto()
    WARMUP_TIMEOUT = auto()

    # The client or its input made the run invalid.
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
    LENGTH_NOT_FORCED = auto()
    LONG_REPLIES = auto()
    WRONG_OUTPUT_COUNT = auto()
    OUTPUT_ESTIMATED = auto()
    HIDDEN_TOKENS = auto()
    STREAM_BUFFERED = auto()
    PROMPTS_TRUNCATED = auto()
    PROMPT_COUNT_DIFFERS = auto()
    FIELD_REFUSED = auto()
    UNEXPECTED_ACCEPT_LENGTH = auto()

    # The server's answers are wrong or in doubt, or the user's own evaluation failed.
    WRONG_ANSWERS = auto()
    ANSWERS_UNCHECKED = auto()
    ACCEPT_LENGTH_FORCED = auto()
    CACHE_INEXACT = auto()
    AFTER_FAILED = auto()

    # The load differed from the one that was intended.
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

    # Some of the server's settings, counters or diagnostics could not be read, or may mislead.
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
    KERNELS_PARTIAL = auto()

    # The calibration is incomplete.
    CALIBRATION_FAILED = auto()
    CELL_NOT_TIMED = auto()
    CELL_LIMITED = auto()
    UNEVEN_RANKS = auto()
    CALIBRATED_OVER_CHAT = auto()

    # These explain why a figure is null.
    NO_SAMPLES = auto()
    NOT_REPORTED = auto()
    NO_SPECULATION = auto()
    NOTHING_CACHED = auto()
    TRANSFERS_COUNTED = auto()
    CAUSE_AMBIGUOUS = auto()
    GPUS_UNKNOWN = auto()
    ONLY_CALIBRATED = auto()

    # A sweep or a plan may be misleading.
    RUNS_DIFFER = auto()
    POINTS_NOT_RUN = auto()
    RUN_INVALID = auto()
    MODEL_DIFFERS = auto()
    EXTRAPOLATED = auto()

    # A point was not compared as usual, or a candidate of `tune` was dropped.
    RUN_MISSING = auto()
    BOTH_FAILED = auto()
    NOTHING_SHARED = auto()
    SEARCH_UNFINISHED = auto()
    SEARCH_ANSWER = auto()
    SLO_MISSED = auto()
    BEATEN = auto()
    OUT_OF_TIME = auto()

    # An earlier release stored a text with no code, and this release does not recognise it.
    UNCLASSIFIED = auto()


# A run that is invalid for one of these reasons does not show whether the server can take the load.
CLIENT_FAULT_CODES = frozenset(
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
# Too high a load can make a run invalid for one of these reasons.
OVERLOAD_CODES = frozenset(
    {
        Code.NO_WINDOW,
        Code.WARMUP_TIMEOUT,
        Code.SERVER_DIED,
        Code.SERVER_RESTARTED,
        Code.SERVER_STALLED,
        Code.REQUESTS_FAILED,
        Code.REQUESTS_STALLED,
        Code.WARMUP_FAILED,
        Code.NO_OUTPUT,
        Code.SHORT_REPLIES,
    }
)


class MicrobenchmarkId(Struct, frozen=True):
    """These values identify a microbenchmark, and are the same in every calibration."""

    kind: Literal["step", "prefill"]  # whether it times a decode step or a prefill
    batch: int  # concurrent requests
    context: int  # tokens per request that are already in the KV cache
    new: int  # tokens that the prefill computes; 0 for a decode step
    # true if the prompts come from the trace; `context` is then their mean length
    is_of_trace: bool = False

    @classmethod
    def of_step(cls, batch: int, context: int, is_of_trace: bool = False) -> "MicrobenchmarkId":
        return cls("step", batch, context, 0, is_of_trace)

    @classmethod
    def of_prefill(cls, cached: int, new: int) -> "MicrobenchmarkId":
        return cls("prefill", 1, cached, new)

    @property
    def title(self) -> str:
        if self.kind == "step":
            prompts = "trace prompts, context" if self.is_of_trace else "context"
            return f"Decode step ({prompts} {self.context:,}, batch {self.batch})"
        cached = f"after {self.context:,} cached" if self.context else "cold"
        return f"Prefill ({self.new:,} tokens, {cached})"

    @property
    def metric_name(self) -> str:
        """Return the stored name of this microbenchmark's row in a comparison."""
        if self.kind == "step":
            prompts = "from_the_trace" if self.is_of_trace else "tokens"
            return f"step_of_{self.batch}_x_{self.context}_{prompts}"
        cached = f"on_{self.context}_cached" if self.context else "cold"
        return f"prefill_of_{self.new}_{cached}"


class Notice(NamedTuple):
    """A notice is a reason or a warning, stored as two keys such as `reason_code` and `reason`.

    A *problem* is a notice that makes a run invalid, and is stored among its `invalid_reasons`. A
    *note* is one that the run keeps for its result's `warnings`. A *reason* says why a figure is
    null. A verdict has `Remark`s instead.
    """

    code: Code
    text: str


KILLED = Notice(
    Code.KILLED, "the run was killed, or is still going; this is rebuilt from what it had saved"
)


def join_notices(codes: Iterable[Code], texts: Iterable[str]) -> list[Notice]:
    """Pair a stored list of codes with its list of texts."""
    return list(map(Notice, codes, texts))


def split_notices(notices: Iterable[Notice]) -> tuple[list[Code], list[str]]:
    """Return the codes and the texts as two lists, which is how they are stored."""
    notices = list(notices)
    return [notice.code for notice in notices], [notice.text for notice in notices]
