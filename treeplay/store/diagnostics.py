"""This module defines the stored diagnostics: GPU state, log warnings, and the user's commands."""

from typing import Literal

from msgspec import Struct

from treeplay.store.codes import Code

GPUS = "gpus.jsonl"
SERVER_LOG = "server-log.json"
# These two files exist only with --serve.
LAUNCH = "launch.json"
LAUNCH_LOG = "server.log"
# These two exist only with --after.
AFTER = "after.json"
AFTER_LOG = "after.log"


class GpuReading(Struct, omit_defaults=True):
    """This is one reading of one GPU. Values that the source did not report are left out."""

    source: str  # "nvml", "dcgm" or "amd"
    t_ns: int  # when this GPU was read, which is slightly after its sample began
    sm_mhz: float | None = None
    memory_mhz: float | None = None
    watts: float | None = None
    celsius: float | None = None
    joules: float | None = None  # the energy counter
    throttled_by: list[str] | None = None  # the causes of throttling at this moment
    throttled_ticks: dict[str, float] = {}  # counters of the time spent throttled, by cause
    ticks: float | None = None  # a counter of all elapsed ticks; without it, a tick is 1 ns


class GpuSample(Struct, omit_defaults=True):
    """This is one line of `gpus.jsonl`. Each GPU is either in `gpus` or in `failed`."""

    t_ns: int
    gpus: dict[str, GpuReading]
    failed: dict[str, str] = {}  # why each unread GPU could not be read


class GpuFigures(Struct):
    """These figures cover the measurement window. A figure is null unless every GPU reports it."""

    source: str | None  # "nvml", "dcgm" or "amd"; several are joined by ", "
    count: int  # the number of GPUs monitored
    sm_mhz: float | None = None  # the SM clock, averaged over the GPUs and the window
    lowest_sm_mhz: float | None = None  # the mean SM clock of the slowest GPU
    memory_mhz: float | None = None  # the memory clock, averaged over the GPUs and the window
    watts: float | None = None  # the mean power, summed over the GPUs
    hottest_celsius: float | None = None  # the highest temperature of any GPU
    # the fraction of GPU time in which power, heat or the hardware lowered the clocks; idling and
    # locked clocks do not count
    throttled_share: float | None = None
    throttled_by: dict[str, float] = {}  # `throttled_share` by cause; causes may overlap
    joules: float | None = None  # the energy that all the GPUs used in the window
    joules_per_token: float | None = None  # `joules` per output token
    # whether `joules` comes from the energy counters, or from power multiplied by time
    energy_source: Literal["counter", "power"] | None = None
    reason_code: Code | None = None
    reason: str | None = None  # why some figures are null


class WarningKind(Struct):
    """A kind groups the log lines that differ only in their variable parts."""

    text: str  # the message, with * in place of anything that varies or may be secret
    count: int  # the number of log lines of this kind


class ServerLog(Struct, omit_defaults=True):
    """This counts the warnings and errors in the server's log. It is also `server-log.json`."""

    lines: int  # the number of lines in the log
    warnings: int  # the number of lines that are a warning or an error
    kinds: list[WarningKind]  # the kinds of warning and error, most frequent first
    reason_code: Code | None = None
    reason: str | None = None  # why some kinds are missing


class Launch(Struct):
    """This describes the server that --serve launched for the run. It is also `launch.json`."""

    command: str  # the launch command, with values and variables filled in and secrets redacted
    # the time from launch until the server accepted requests; null if it never did
    ready_s: float | None = None
    seconds: float = 0.0  # the time from launch until the server had stopped
    problem_code: Code | None = None
    problem: str | None = None  # what went wrong, if the server did not start or died
    ending: str | None = None  # how the command ended after a problem, such as "exit code 1"
    # the class of the exception in the log that explains the problem
    error_class: str | None = None
    out_of_memory: bool = False  # true if the server ran out of memory
    last_words: list[str] = []  # the last lines of the log, if there was a problem
    scripts: dict[str, str] = {}  # a short digest of each script that the command names


class AfterCommand(Struct):
    """This describes how the command of --after ended. It is also `after.json`."""

    command: str  # the command, with values and variables filled in and secrets redacted
    exit_code: int  # negative if a signal ended the command, and 127 if it could not be started
    seconds: float
    last_words: list[str]  # the last lines of its output, all of which is in `after.log`
