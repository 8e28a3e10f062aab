"""This module defines `state.json`, which holds what a run knows beyond its records.

The file is replaced regularly during the run, so that a killed run's result can be rebuilt.
"""

from typing import Literal

import msgspec

from treeplay.store.codes import Code, Notice, join_notices, split_notices
from treeplay.store.record import Record

Status = Literal["running", "complete", "interrupted", "aborted"]

_VERY_MANY_LANES = 8192


def save_interval_s(conc: int | None) -> float:
    """Return the time between saves, which also bounds how stale a saved stream's figures are.

    The interval is longer with very many streams, where refreshing them is most of the
    coordinator's work.
    """
    return 1.0 if (conc or 0) > _VERY_MANY_LANES else 0.5


class Window(msgspec.Struct):
    start_ns: int | None = None  # None if the run ended during warm-up
    end_ns: int | None = None  # None if the window lasts until the last request ends
    is_closed: bool = False
    mean_trees: float = 0.0  # the mean number of concurrent sessions
    never_started: int = 0  # arrivals that were still waiting for a lane at the end


class ProcessHealth(msgspec.Struct):
    """This describes one client process during the window."""

    name: str
    seconds: float = 0.0
    cpu_s: float = 0.0
    # The sum of half the squared length of each lag of the event loop. Divided by `seconds`, it is
    # the mean time that a chunk arriving at a random moment waited to be noticed.
    stall_area_s2: float = 0.0
    loop_lag_us: str = ""  # an encoded HdrHistogram
    peak_rss_mb: float = 0.0
    host: str | None = None
    clock_offset_ms: float | None = None
    clock_error_ms: float | None = None


class LeftOutTraces(msgspec.Struct):
    """These are the traces, or parts of traces, that were left out for one reason."""

    count: int = 0
    examples: list[str] = []  # the messages about the first few
    # how many traces were read in all; a run seldom reads the whole trace set
    of_read: int | None = None


class TraceDigests(msgspec.Struct, frozen=True):
    """These digests cover the traces that a run read, including those left out as too long."""

    # pairs of a count N and the digest of the first N traces; all runs use the same counts, except
    # that the last pair covers every trace that was read
    first: list[tuple[int, str]]
    is_whole: bool  # true if the run read the whole trace set

    @property
    def count(self) -> int:
        return self.first[-1][0] if self.first else 0

    def differ_within(self, other: "TraceDigests") -> int | None:
        """Return the fewest leading traces in which the two sets are known to differ, if any."""
        other_digests = dict(other.first)
        for count, digest in self.first:
            if other_digests.get(count, digest) != digest:
                return count
        shorter, longer = sorted((self, other), key=lambda digests: digests.count)
        return shorter.count + 1 if shorter.is_whole and shorter.count < longer.count else None


class State(msgspec.Struct):
    status: Status = "running"
    now_ns: int = 0
    window: Window = msgspec.field(default_factory=Window)
    problems: list[str] = []  # reasons why the run is invalid
    problem_codes: list[Code] = []
    notes: list[str] = []
    note_codes: list[Code] = []
    left_out: dict[str, LeftOutTraces] = {}
    plays: int = 0
    live_trees: list[int] = []  # the number of concurrent sessions in each second of the run
    # the longest time with requests in flight and no token on any of them
    longest_silence_ns: int = 0
    last_silence_ns: int = 0  # the length of such a silence at the end of the run
    chunk_gap_us: str = ""  # an encoded HdrHistogram
    processes: list[ProcessHealth] = []
    in_flight: list[Record] = []  # the records that these requests would get if cancelled now
    traces: TraceDigests | None = None
    lines: dict[str, int] | None = None  # how many lines each file had when this state was saved

    def add_problem(self, problem: Notice) -> None:
        self.problem_codes.append(problem.code)
        self.problems.append(problem.text)

    def add_notes(self, *notes: Notice) -> None:
        self.note_codes, self.notes = split_notices(
            [*join_notices(self.note_codes, self.notes), *notes]
        )

    def withdraw(self, code: Code) -> None:
        """Remove the problems and the notes that have this code."""
        problems = join_notices(self.problem_codes, self.problems)
        notes = join_notices(self.note_codes, self.notes)
        self.problem_codes, self.problems = split_notices(
            notice for notice in problems if notice.code != code
        )
        self.note_codes, self.notes = split_notices(
            notice for notice in notes if notice.code != code
        )
