"""This module defines `kernels.json`, and the comparison of two kernel tables.

Every time is for one step. A prefill counts as one step, however many chunks it was cut into.
"""

from typing import Literal

from msgspec import Struct, field

from treeplay.store.codes import Code
from treeplay.store.encoding import JsonOutput

KERNELS = "kernels.json"
PROFILES = "profiles"  # This subfolder exists only with --keep-profiles.

# A profile that no LLM server marked has torch's own steps, or else it counts as a whole.
Phase = Literal["decode", "prefill", "step", "whole"]
Family = Literal["attention", "matrix products", "MoE", "communication", "other"]


class RankKernels(Struct, kw_only=True):
    """This is one rank's GPU time for a step."""

    rank: str  # the rank, as its profile's file name gives it
    steps: int  # how many forward passes were profiled
    busy_us: float  # the time in which a kernel ran, not counting `waiting_us`
    waiting_us: float  # the time that communication kernels only waited for a slower rank
    idle_us: float  # the time in which no kernel ran; profiling slows the host and overstates it
    us: list[float]  # the time of each kernel in `names`, without any waiting
    calls: list[float]  # the calls of each kernel in `names`

    @property
    def work_us(self) -> float:
        """Return the rank's own part of a step. The others wait for the rank with the largest."""
        return self.busy_us + self.idle_us


class KernelTable(Struct, kw_only=True):
    """A kernel table is what remains of the profiles of one phase."""

    phase: Phase
    # the requests in a decode step, or the tokens of the prefill, as a mean over the ranks
    size: float | None
    context: int | None = None  # the mean prompt tokens of the decode batch, if known
    names: list[str]  # the full names of the kernels
    ranks: list[RankKernels]


class Kernels(Struct, kw_only=True):
    """This is what --kernels measured. It is also `kernels.json`."""

    seconds: float = 0.0  # how long profiling took
    tables: list[KernelTable] = field(default_factory=list)
    reason_code: Code | None = None
    reason: str | None = None  # why a table or a rank is missing


class Sides(Struct):
    base: float
    new: float

    @property
    def difference(self) -> float:
        return self.new - self.base


class FamilyChange(Struct, kw_only=True):
    name: str
    base_us: float
    new_us: float

    @property
    def added_us(self) -> float:
        return self.new_us - self.base_us


class KernelChange(FamilyChange, kw_only=True):
    """This compares one kernel. Its `name` is short, and no other kernel in the list has it."""

    family: Family
    base_calls: float
    new_calls: float
    # how the kernel differs; null if its time changed little, or only as much as the others'
    how: Literal["new", "gone", "more calls", "fewer calls", "slower", "faster"] | None = None
    full_name: str  # the name in the profile


class PhaseComparison(JsonOutput, kw_only=True):
    """This compares the kernels of one phase, on the rank that the others wait for."""

    phase: Phase
    rank: str  # NEW's slowest rank, which is compared with BASE's slowest
    ranks: Sides  # how many ranks were profiled
    # the requests in a decode step, or the tokens of the prefill; NEW's prefill times are scaled to
    # BASE's tokens
    size: Sides | None
    context: Sides | None  # the mean prompt tokens of the decode batch, if known
    is_same_load: bool  # false if `size` or `context` differs by over 10%
    busy_us: Sides  # the time in which a kernel ran, not counting `waiting_us`
    waiting_us: Sides  # the time that communication kernels only waited for a slower rank
    idle_us: Sides  # the time in which no kernel ran; profiling slows the host and overstates it
    families: list[FamilyChange]  # largest change first
    kernels: list[KernelChange]  # largest change first; a side that lacks a kernel has 0


class KernelComparison(PhaseComparison, kw_only=True):
    """This compares the decode step, or else the one phase that both sides have."""

    schema_version: int  # the version of the file format
    summary: str = ""  # the finding in words
    base: str  # the path of the baseline
    new: str  # the path of the new run or profile
    prefill: PhaseComparison | None = None  # the prefill, if the decode step was compared too

    @property
    def phases(self) -> list[PhaseComparison]:
        return [self, self.prefill] if self.prefill else [self]
