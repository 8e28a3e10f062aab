"""What may explain a result: the state of the GPUs, the server's warnings, and its start."""

from typing import Literal

from msgspec import Struct

from treeplay.store.codes import Code

GPUS = "gpus.jsonl"
SERVER_LOG = "server-log.json"
LAUNCH, LAUNCH_LOG = "launch.json", "server.log"  # with --serve


class GpuReading(Struct, omit_defaults=True):
    """What a source said of one GPU. What it did not say is left out."""

    source: str  # "nvml", "dcgm" or "amd"
    t_ns: int  # when it was read, which is a little after its sample began
    sm_mhz: float | None = None
    memory_mhz: float | None = None
    watts: float | None = None
    celsius: float | None = None
    joules: float | None = None  # a counter
    throttled_by: list[str] | None = None  # what holds the clocks down at this moment
    throttled_ticks: dict[str, float] = {}  # counters of the time spent throttled, by cause
    ticks: float | None = None  # a counter of all time in their unit; without it, a tick is 1 ns


class GpuSample(Struct, omit_defaults=True):
    """A line of gpus.jsonl. Each GPU is either in `gpus` or in `failed`."""

    t_ns: int
    gpus: dict[str, GpuReading]
    failed: dict[str, str] = {}  # GPU: why it was not read


class GpuFigures(Struct):
    """The GPUs during the window. A figure is known only if it is known of every GPU."""

    source: str | None  # "nvml", "dcgm" or "amd", joined by ", " if there are several
    count: int
    sm_mhz: float | None = None  # mean over the GPUs and the window
    lowest_sm_mhz: float | None = None  # mean of the slowest GPU
    memory_mhz: float | None = None
    watts: float | None = None  # sum over the GPUs, mean over the window
    hottest_celsius: float | None = None
    throttled_share: float | None = None  # of GPU time; being idle or set to a clock is not counted
    throttled_by: dict[str, float] = {}  # that share by cause; causes may overlap
    joules: float | None = None  # in the window
    joules_per_token: float | None = None  # per output token
    energy_source: Literal["counter", "power"] | None = None
    reason_code: Code | None = None
    reason: str | None = None  # why figures are missing


class WarningKind(Struct):
    text: str  # the message, with * for whatever varies or may be secret
    count: int


class ServerLog(Struct, omit_defaults=True):
    """server-log.json: the warnings and errors in the file of --server-log."""

    lines: int
    warnings: int  # lines that are a warning or an error
    kinds: list[WarningKind]  # most frequent first
    reason_code: Code | None = None
    reason: str | None = None  # why kinds are missing


class Launch(Struct):
    """launch.json: the server that --serve started for this run."""

    command: str  # with its values and variables, and without secrets
    ready_s: float | None = None  # from its start until it took requests; null if it never did
    seconds: float = 0.0  # from its start until it had stopped
    problem_code: Code | None = None
    problem: str | None = None  # it did not start, or it died
    ending: str | None = None  # how its command then ended, such as "exit code 1"
    error_class: str | None = None  # of the exception in its log that says why
    out_of_memory: bool = False
    last_words: list[str] = []  # the end of its log, if there was a problem
    scripts: dict[str, str] = {}  # those that the command names, each with a short digest
