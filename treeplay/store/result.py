"""This module defines `result.json`. An unknown figure is None, and its `reason` says why."""

from typing import Any, Literal

from msgspec import Struct, field

from treeplay.settings import Settings
from treeplay.store.answers import Answers
from treeplay.store.calibration import Calibration
from treeplay.store.codes import Code, Notice, join_notices, split_notices
from treeplay.store.diagnostics import AfterCommand, GpuFigures, Launch, ServerLog
from treeplay.store.encoding import JsonOutput
from treeplay.store.kernels import Kernels, KernelTable
from treeplay.store.manifest import PromptSizing, ServerFacts, Versions, Workload
from treeplay.store.sample import SERIES_COLUMNS
from treeplay.store.state import LeftOutTraces

Column = list[float | None]
PromptText = Literal["generated", "corpus", "recorded", "mixed"]


class _Part(Struct, omit_defaults=True):
    """This base class leaves a field out of the JSON while the field has its default value."""


class Tail(_Part):
    mean: float | None
    p50: float | None
    p90: float | None
    p99: float | None


class Percentiles(Tail):
    p75: float | None
    p95: float | None


class HistogramStats(Tail):
    """These statistics come from a histogram, and are accurate to 1%."""

    max: float | None


class Stats(Percentiles):
    """These statistics are exact. Percentiles use linear interpolation."""

    max: float | None
    std: float | None  # the standard deviation
    count: int  # the number of values
    reason_code: Code | None = None
    reason: str | None = None  # why the figures are null


class WaitStats(Stats, kw_only=True):
    # requests that had no text when the run ended; each counts with its wait so far
    still_waiting: int


class MeasuredWindow(_Part):
    start_unix: float  # when the measurement window began, in Unix seconds
    seconds: float  # the length of the window


class RequestCounts(_Part):
    ok: int
    failed: int
    cancelled: int  # requests that were still in flight after the grace period

    @property
    def total(self) -> int:
        return self.ok + self.failed + self.cancelled


class StalledRequests(_Part):
    """A stalled request was silent, or nearly so, for far longer than any other in the window."""

    count: int
    from_warmup: int  # how many of the stalled requests were sent during warm-up
    # the fraction of all concurrent sessions' time in the window that was spent stalled
    lane_share: float


class FailureGroup(_Part):
    cause: str  # the kind of failure
    count: int
    first_s: float  # when the first such failure happened, from the start of the window
    message: str  # the error message of the first such failure


class HitGap(_Part):
    """The gap is the ideal hit rate minus the real one, split by cause.

    Each part is a fraction of the prompt tokens.
    """

    total: float | None  # the sum of `page_rounding`, `still_computing`, `lost` and `other`
    page_rounding: float | None  # missed because the server reuses only whole pages
    # missed because an earlier request was still computing the prefix
    still_computing: float | None
    lost: float | None  # missed although the prefix had been computed
    other: float | None  # the remainder, such as chat template tokens; it may be negative
    lost_own: float | None  # the part of `lost` that the same agent had sent before
    evicted: float | None  # the part of `lost` that was evicted; null if the cause is ambiguous
    # the part of `lost` that was cached on another DP rank; null if the cause is ambiguous
    routed_elsewhere: float | None
    prefill_s: float | None  # the prefill time that the missed tokens cost, summed over ranks
    # whether `prefill_s` uses the server's own timing, or a fit of TTFT to uncached tokens
    prefill_source: Literal["counters", "fit"] | None = None
    lost_reason_code: Code | None = None
    lost_reason: str | None = None  # why `evicted` and `routed_elsewhere` are null
    reason_code: Code | None = None
    reason: str | None = None  # why the gap or `prefill_s` is null


class PrefixHit(_Part):
    rate: float | None  # the prefix hit rate: cached tokens divided by prompt tokens
    ideal: float | None  # the hit rate that an unlimited cache would give the same requests
    recorded: float | None  # AgentX's theoretical hit rate, computed from the trace alone
    # whether `rate` comes from the replies' usage or the server's counters
    source: Literal["usage", "counters"] | None
    by_tier: dict[str, float | None] | None  # `rate` by cache tier; the parts add up to `rate`
    gap: HitGap
    reason_code: Code | None = None
    reason: str | None = None  # why `rate` is null
    by_tier_reason_code: Code | None = None
    by_tier_reason: str | None = None  # why `by_tier` is null


class AcceptLength(_Part):
    mean: float | None  # the acceptance length: output tokens per speculative verify step
    # whether `mean` comes from details in the replies or the server's counters
    source: Literal["details", "counters"] | None
    reason_code: Code | None = None
    reason: str | None = None  # why `mean` is null
    # the kind of text in the prompts; only "recorded" text gives the acceptance length that real
    # users would see
    text: PromptText | None = None


class PerGpu(_Part):
    gpus: int | None  # the number of GPUs
    source: Literal["--gpus", "server"] | None  # where the number of GPUs came from
    output_tok_s: float | None
    input_tok_s: float | None
    total_tok_s: float | None  # input plus output tok/s per GPU
    reason_code: Code | None = None
    reason: str | None = None  # why the figures are null


class SloLimit(_Part):
    limit: float  # the limit given to --slo, in ms or tok/s
    value: float | None  # the measured value, in the unit of `limit`
    met: bool | None  # null if no request could be judged
    share: float | None  # the fraction of requests that are within the limit
    reason_code: Code | None = None
    reason: str | None = None  # why `value` is null


class Goodput(_Part):
    """Goodput counts only the requests that meet every SLO limit."""

    requests_s: float | None  # such requests completed per second
    output_tok_s: float | None  # their output tokens per second
    share: float | None  # their fraction of all requests


class Slo(_Part):
    met: bool | None  # true if every limit is met, false if any is missed, and otherwise null
    limits: dict[str, SloLimit]
    goodput: Goodput
    # the mean concurrent sessions divided by the GPUs, if the run is valid, met the SLO and got 90%
    # of the requested output; a higher load may meet it too
    sessions_per_gpu: float | None = None


class Cost(_Part):
    """Each of these figures bears the whole cost of the GPUs, in the currency of --gpu-price."""

    gpu_price: float  # the cost of one GPU for an hour
    per_million_output_tokens: float | None
    per_million_total_tokens: float | None  # for input and output tokens, cached input included
    # the cost of keeping one session running for an hour; null if under 90% of the requested output
    # arrived
    per_session_hour: float | None
    reason_code: Code | None = None
    reason: str | None = None  # why the figures are null


class AgentXRates(_Part):
    """AgentX's formula counts only successful requests, so it usually reads lower."""

    seconds: float | None  # the time from the first send to the last chunk
    output_tok_s: float | None
    input_tok_s: float | None
    reason_code: Code | None = None
    reason: str | None = None  # why the figures are null


class TextTimes(_Part):
    """These figures use only the chunks that have text, as AgentX and older releases do."""

    output_tok_s: float | None
    tpot_ms: Stats  # the time from the first text to the last, per token after the first
    e2e_ms: Stats  # the time from sending to the last text


class Tokens(_Part):
    """`output` and `output_estimated` cover the window. Each other field says what it covers."""

    output: int  # output tokens that arrived in the window
    # the part of `output` that is estimated, because the server gave no count
    output_estimated: int
    # output tokens requested by successful measured requests that reported usage
    output_asked: int | None
    # output tokens that the server counted for successful measured requests
    output_counted: int | None
    # the fraction of the requested output that arrived, among replies meant to run to their limit
    output_share: float | None
    short_replies: int  # replies that were meant to run to their limit but stopped before it
    replies_without_usage: int  # successful measured replies with no token count
    # measured requests that the trace recorded with no output, and that asked for one token
    raised_to_one: int
    # intended prompt tokens of successful measured requests that reported usage
    prompt_asked: int | None
    # prompt tokens that the server counted for successful measured requests
    prompt_counted: int | None
    truncated_prompts: int  # prompts for which the server counted under 90% of the intended tokens
    cached: int | None  # prompt tokens of successful measured requests that hit the prefix cache
    # the part of `short_replies` that the model ended itself, as their length was not forced;
    # absent in older runs
    stopped_early: int | None = None

    @property
    def cut_replies(self) -> int:
        """Return the short replies that the server ended, and not the model."""
        return self.short_replies - (self.stopped_early or 0)


class Concurrency(_Part):
    target: int | None  # the value of --conc
    mean_trees: float  # the mean number of concurrent sessions in the window
    mean_requests: float | None  # the mean number of requests in flight in the window
    peak_requests: int  # the highest number of requests in flight in the window
    never_started: int  # open-loop arrivals that were still waiting for a free lane at the end


class RoleFigures(_Part):
    requests: RequestCounts
    output_tokens: int
    ttft_ms: Stats
    tpot_ms: Stats
    prefix_hit: float | None  # the prefix hit rate


class ByRole(_Part):
    """These figures separate the requests of root agents from those of subagents."""

    root: RoleFigures
    subagent: RoleFigures


class Warmup(_Part):
    primers: int  # the number of priming requests
    requests: int  # the number of other warm-up requests
    seconds: float  # the time from the start of the run to the start of the window
    failures: list[FailureGroup]


class TraceCounts(_Part):
    plays: int  # how many times a session was started
    left_out: dict[str, LeftOutTraces]  # the traces that were left out, by reason


class ProcessFigures(_Part):
    """These figures describe one of treeplay's own processes."""

    name: str
    cpu: float | None  # mean CPU use, in cores
    added_delay_ms: float | None  # the mean time that an event waited for this process to notice it
    peak_rss_mb: float  # peak resident memory
    host: str | None = None  # the machine that ran the process, with --ray
    # the offset between its clock and the coordinator's, with --ray
    clock_offset_ms: float | None = None
    clock_error_ms: float | None = None  # the uncertainty of `clock_offset_ms`


class ClientFigures(_Part):
    workers: int  # the number of worker processes
    cpu: float | None  # mean CPU use of the busiest process, in cores
    loop_lag_ms: HistogramStats  # the lag of the workers' event loops
    added_delay_ms: float | None  # the mean time that a chunk waited for a worker to notice it
    send_lag_ms: Stats  # how late requests were sent, not counting any wait for a free lane
    processes: list[ProcessFigures]  # the workers, followed by the coordinator


class CounterIncreases(_Part):
    """Each figure is a server counter's increase over the measured load, summed over ranks."""

    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    requests: int | None
    verify_steps: int | None
    decode_steps: int | None
    prefill_passes: int | None
    prefill_tokens: int | None  # prompt tokens that were computed, which excludes cached ones
    retractions: int | None  # requests that were retracted or preempted
    evicted_tokens: int | None  # tokens evicted from the KV cache in GPU memory
    cached_by_tier: dict[str, int | None] | None


class ServerSeries(_Part):
    t_s: list[float]  # the end of each interval, from the start of the window
    # for each "SOURCE#RANK": its `role`, the mean of each gauge per interval, and the increase of
    # each counter per interval
    ranks: dict[str, dict[str, Any]]

    def columns(self, *names: str, without_role: str | None = None) -> list[list[Column]]:
        """Return values as `[name][rank][interval]`, for the ranks that have all these columns."""
        assert SERIES_COLUMNS.issuperset(names), names
        ranks = [rank for rank in self.ranks.values() if rank.keys() >= set(names)]
        if without_role:
            ranks = [rank for rank in ranks if rank["role"] != without_role]
        return [[rank[name] for rank in ranks] for name in names]

    def known(self, name: str, from_s: float, to_s: float) -> list[list[float]]:
        """Return each rank's non-null values of a column, after `from_s` and up to `to_s`."""
        by_rank = []
        for column in self.columns(name)[0]:
            points = zip(self.t_s, column, strict=True)
            values = [value for t_s, value in points if from_s < t_s <= to_s]
            by_rank.append([value for value in values if value is not None])
        return by_rank


class ServerMetrics(_Part):
    counters: CounterIncreases
    hit_rate: float | None  # the prefix hit rate according to the counters
    hit_by_tier: dict[str, float | None] | None  # `hit_rate` by cache tier
    accept_length: float | None  # the acceptance length according to the counters
    exact: bool  # true if every source was scraped at both ends of the measured load
    # true if the server counts a request's tokens only when the request ends
    counters_move_at_end: bool
    fell: list[str]  # counters that decreased during the run, and are therefore not used
    restarted_at_ns: int | None  # when a server restart was first noticed
    scrapes: int  # how many times the metrics pages were scraped
    missed_scrapes: int  # scrapes in which a source could not be read
    # sources that could never be read; if there are any, all counters are null
    unread_sources: list[str]
    # the highest value of each gauge in the window; `running` and `queued` are summed over ranks
    peak: dict[str, float | None]
    series: ServerSeries
    # how many prefill-only sources the hit rate comes from, under PD disaggregation
    prefill_sources: int = 0
    # true if the server has a sliding-window or Mamba pool, whose evictions are not counted
    is_hybrid: bool = False
    # mean CPU use in the window of each kind of server process, in cores
    front_end_cpu: dict[str, float] | None = None
    reason_code: Code | None = None
    reason: str | None = None  # why the counters are null
    graph_share: float | None = None  # the fraction of decode steps that replayed a CUDA graph
    start_id: str | None = None  # an id that is equal for runs against the same server launch


class ClientSeries(_Part):
    """Each list has one value per interval of the run."""

    step_s: int  # the length of an interval
    t_s: list[float]  # the end of each interval, from the start of the window; warm-up is negative
    output_tok_s: Column
    input_tok_s: Column
    ttft_p50_ms: Column
    ttft_p90_ms: Column
    tpot_p50_ms: Column
    prefix_hit: Column  # the prefix hit rate
    ideal_hit: Column  # the hit rate that an unlimited cache would give
    in_flight: Column  # requests in flight at the middle of the interval
    live_trees: Column  # concurrent sessions at the middle of the interval
    failed: Column  # requests that failed in the interval


def _always_written() -> list[Code]:
    """Return an empty list. With `list` as its factory, msgspec would omit an empty field."""
    return []


class Result(_Part, JsonOutput, kw_only=True):
    schema_version: int  # the version of the file format
    status: Literal["complete", "interrupted", "aborted"]
    valid: bool  # false if the figures should not be used
    invalid_reasons: list[str]  # why the run is invalid
    # the code of each entry of `invalid_reasons`
    invalid_reason_codes: list[Code] = field(default_factory=_always_written)
    warnings: list[str]  # the invalid reasons, followed by all other warnings
    # the code of each entry of `warnings`
    warning_codes: list[Code] = field(default_factory=_always_written)
    simulated: bool  # true if the server was treeplay's simulator
    window: MeasuredWindow
    requests: RequestCounts  # the requests that were sent in the window, by outcome
    failure_rate: float | None  # failed requests divided by failed plus successful ones
    failures: list[FailureGroup]  # the failures by cause, most frequent first
    output_tok_s: float | None  # output tokens that arrived in the window, divided by its length
    # prompt tokens per second, cached or not; a prompt counts when its first output token arrives
    input_tok_s: float | None
    ttft_ms: WaitStats  # time to first token: from the start of sending to the first text
    tpot_ms: Stats  # time per output token after the first output, including tokens without text
    e2e_ms: Stats  # end-to-end latency: from the start of sending to the last token
    # tok/s per user: 1000 divided by the same statistic of `tpot_ms`, so p90 is the slow tail
    interactivity_tok_s: Percentiles
    # inter-token latency (ITL) per chunk: the time between consecutive chunks of a reply, each of
    # which may hold several tokens
    chunk_gap_ms: HistogramStats
    dispatch_delay_ms: Stats  # the time from when a request was due until it was sent
    ttft_from_due_ms: Stats  # TTFT plus the dispatch delay
    e2e_from_due_ms: Stats  # end-to-end latency plus the dispatch delay
    prefix_hit: PrefixHit
    accept_length: AcceptLength
    per_gpu: PerGpu  # throughput divided by the number of GPUs
    slo: Slo | None  # null without --slo
    agentx: AgentXRates  # throughput by AgentX's formula
    tokens: Tokens
    concurrency: Concurrency
    by_role: ByRole
    warmup: Warmup
    traces: TraceCounts
    client: ClientFigures  # figures that show whether the client kept up
    prompts: PromptSizing  # how the prompts were sized
    workload: Workload
    labels: dict[str, str]  # the values of --label
    settings: Settings  # the value of every option
    treeplay: Versions
    command: str | None  # a command that repeats the run; secrets must be supplied again
    server: ServerFacts
    server_metrics: ServerMetrics  # figures from the server's own counters and gauges
    series: ClientSeries  # the run over time, as the client saw it
    # the time from the start of sending to the first token, with or without text
    first_output_ms: Stats | None = None
    by_text: TextTimes | None = None
    stalled: StalledRequests | None = None
    # present with --calibrate; the only measurement of `treeplay calibrate`
    calibration: Calibration | None = None
    gpus: GpuFigures | None = None  # present with --gpu-metrics
    server_log: ServerLog | None = None  # present with --server-log or --serve
    launch: Launch | None = None  # present with --serve
    answers: Answers | None = None  # present with --check-answers
    after: AfterCommand | None = None  # present with --after
    kernels: Kernels | None = None  # present with --kernels
    cost: Cost | None = None  # present with --gpu-price

    @property
    def total_tok_s(self) -> float | None:
        if self.output_tok_s is None or self.input_tok_s is None:
            return None
        return self.output_tok_s + self.input_tok_s

    @property
    def kernel_tables(self) -> list[KernelTable]:
        return self.kernels.tables if self.kernels else []

    @property
    def model_name(self) -> str | None:
        """Return the model that the requests named. A gateway may list several."""
        return self.settings.model or self.server.model

    @property
    def problems(self) -> list[Notice]:
        return join_notices(self.invalid_reason_codes, self.invalid_reasons)

    @property
    def other_warnings(self) -> list[Notice]:
        """Return the warnings that are not invalid reasons."""
        return join_notices(self.warning_codes, self.warnings)[len(self.invalid_reasons) :]

    def set_validity(self, problems: list[Notice], warnings: list[Notice]) -> None:
        self.valid = not problems
        self.invalid_reason_codes, self.invalid_reasons = split_notices(problems)
        others = [warning for warning in warnings if warning not in problems]
        self.warning_codes, self.warnings = split_notices(problems + others)
