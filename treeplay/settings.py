"""Declare every option once: its default, its help, and whether it changes the workload.

Each field is a flag, a key of a config file and a Python keyword of the same name. The fields of
`Settings` are also stored keys. Durations are in seconds.

A help text must stand alone, without the flag above it or its group's title. A fixed default is
appended to it automatically. A computed default is written out, as "(default: ...)".

Declare an option with `Group.fingerprinted` if it changes what is sent. A run that was stored
before an option existed is taken to have had its default, so a new default must change nothing.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treeplay import values
from treeplay.option import Group, ParsedOptions
from treeplay.values import count, fraction, key_value, large_share, number, positive, small_share

FIXED_LENGTHS = {"1k1k": (1024, 1024), "8k1k": (8192, 1024), "1k8k": (1024, 8192)}
DEFAULT_CALIBRATION_CONC = 32
DEFAULT_WAIT_READY_S = 1800.0  # with --serve, or with a --wait-ready that has no value
ROW_LABEL = "row"  # Each run of a grid has the name of its [[point]] row as this label.
# The agentx preset sends the load of InferenceX's AgentX harness. A given flag overrides it.
PRESETS: dict[str, ParsedOptions] = {
    "agentx": {
        "duration": 3600.0,
        "lane_warmup": 10,
        "max_context": 0,
        "fail_fast": True,
        "packed_forks": True,
        "resume_at_start_point": True,
        "overflow_ends_agent": True,
    }
}

_workload = Group("workload")
_load = Group("load and duration")
_sweep = Group("SLOs and sweeps")
_server = Group("server connection")
_launch = Group("server launch")
_result = Group("output")
_diagnostics = Group("calibration and diagnostics")
_validity = Group("validity limits")
_client = Group("client")
_advanced = Group("advanced settings")
_verdict = Group("verdict")
_files = Group("output files")
_experiment = Group("experiment")
_baseline = Group("baseline")
# `treeplay --help` shows the groups in this order.
RUN_GROUP_TITLES = [
    _workload.title,
    _load.title,
    _sweep.title,
    _server.title,
    _launch.title,
    _result.title,
    _diagnostics.title,
    _validity.title,
    _client.title,
    _advanced.title,
]

_positive_count = positive(count)
_positive_duration = positive(values.duration)
_ROUTING_HEADERS = ("X-Correlation-ID", "X-SMG-Routing-Key", "X-Session-ID")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """These are the options of one run. They are saved with it."""

    trace: str | None = _workload.fingerprinted(
        None,
        str,
        "PATH",
        "the traces to replay: a file, a folder, - for standard input, or a Hugging Face dataset "
        "as hf:ORG/NAME",
        kind="once",
    )
    workload: str | None = _workload.fingerprinted(
        None,
        str,
        "NAME",
        "generate the load, with no trace: agent sessions, or fixed input and output lengths "
        "(1k is 1,024 tokens)",
    )
    isl: int | None = _workload.fingerprinted(
        None,
        _positive_count,
        "TOKENS",
        "send generated prompts of this input length, with no trace; needs --osl",
    )
    osl: int | None = _workload.fingerprinted(
        None, _positive_count, "TOKENS", "the output length to ask for with each prompt of --isl"
    )
    range_ratio: float = _workload.fingerprinted(
        0.8,
        fraction,
        "FRACTION",
        "draw each fixed length between this fraction of --isl or --osl and its full value",
    )
    column: dict[str, str] = _workload.fingerprinted(
        {},
        values.column,
        "ROLE=NAME",
        "say what a column of a table holds, such as input=ctx or time=at:ms; may be repeated",
        kind="append",
        pair_sign="=",
    )
    send_text: bool = _workload.switch(
        "send the real text of an agent's own logs, rather than generated text", is_workload=True
    )
    max_traces: int | None = _workload.fingerprinted(
        None, _positive_count, "N", "use only the first N traces that fit the context"
    )
    max_context: int | None = _workload.fingerprinted(
        None,
        count,
        "TOKENS",
        "skip traces that need a longer context than this; 0 skips none "
        "(default: the server's context length)",
    )
    max_output: int | None = _workload.fingerprinted(
        None, _positive_count, "TOKENS", "cap the output length of every request"
    )
    corpus: str | None = _workload.fingerprinted(
        None, str, "PATH", "cut the prompts from your own text, rather than from generated text"
    )
    seed: int = _workload.fingerprinted(
        42, count, "N", "the random seed for start points, prompt text and routing keys"
    )
    preset: str | None = _workload.option(
        None, str, "NAME", "send the load of InferenceX's AgentX harness, and write its files"
    )

    # `conc` and `rate` are given as lists, and each run takes one value. In an open loop, a `conc`
    # of None means no limit.
    conc: int | None = _load.fingerprinted(
        1,
        values.steps(count),
        "N[,N...]",
        "the number of concurrent sessions; a list such as 1,8,64, 8:64:8 or 1:64:x2 makes a sweep",
    )
    duration: float | None = _load.fingerprinted(
        300.0,
        _positive_duration,
        "DURATION",
        "the length of the measurement window, such as 90 or 10m",
    )
    once: bool = _load.switch(
        "replay each trace once from start to end, rather than for --duration", is_workload=True
    )
    requests: int | None = _load.fingerprinted(
        None,
        _positive_count,
        "N",
        "end the measurement window after this many requests "
        "(default: 10 times --conc with fixed lengths and no --duration)",
    )
    warmup: float = _load.fingerprinted(
        0.0,
        values.duration,
        "DURATION",
        "send unmeasured load for this long before the measurement window",
    )
    warmup_requests: int = _load.fingerprinted(
        0,
        count,
        "N",
        "send this many unmeasured requests before the measurement window "
        "(default: 2 times --conc with fixed lengths and no --warmup)",
    )
    time_scale: float = _load.fingerprinted(
        1.0, number, "FACTOR", "multiply the recorded pauses by this factor; 0 removes them"
    )
    rate: float | None = _load.fingerprinted(
        None,
        values.steps(number),
        "RATE[,RATE...]",
        "start this many sessions per second (open loop); --conc then caps the concurrent sessions",
    )
    arrival: str | None = _load.fingerprinted(
        None,
        str,
        "NAME",
        "how session starts are spaced in an open loop (default: poisson with --rate; recorded "
        "if the trace has start times and there is no --conc)",
    )
    burstiness: float = _load.fingerprinted(
        0.25,
        positive(number),
        "SHAPE",
        "the gamma shape of the gaps with --arrival bursty; lower is burstier",
    )
    grace: float = _load.option(
        30.0,
        values.duration,
        "DURATION",
        "how long requests may run on after the measurement window before they are cancelled",
    )

    slo: dict[str, float] = _sweep.option(
        {},
        values.limits,
        "LIMITS",
        "limits on ttft, tpot, e2e or tok_s_user that define the SLO and goodput, "
        "such as ttft_p90=2s,tok_s_user_p90=30 or 'p90 TTFT < 2s'; a limit that names no "
        "statistic is on p90",
        kind="extend",
        pair_sign="=",
    )

    url: tuple[str, ...] = _server.option(
        ("http://127.0.0.1:30000",),
        str,
        "URL",
        "the address of the server; repeat it for several servers",
        kind="append",
    )
    sim: bool = _server.switch("start the built-in simulator and send the load to it")
    sim_args: str = _server.option(
        "",
        str,
        "FLAGS",
        "flags for the simulator that --sim starts, such as --sim-args='--dp-size 8'",
        is_command=True,
    )
    model: str | None = _server.option(
        None,
        str,
        "NAME",
        "the model name to send in requests (default: the model that the server lists)",
    )
    tokenizer: str | None = _server.option(
        None,
        str,
        "NAME",
        "the tokenizer that sizes the prompts, as a Hugging Face name or a path "
        "(default: the server's)",
    )
    api: str = _server.fingerprinted(
        "chat",
        str,
        "NAME",
        "the API that the load is sent to; with messages (Anthropic's) or responses (OpenAI's), "
        "some servers cannot force the output's length, and a calibration and --check-answers "
        "still use chat",
    )
    header_names: tuple[str, ...] = ()  # the names of --header; the values are never saved
    ca_cert: str | None = _server.option(
        None, str, "FILE", "the certificate of a private CA to verify the server's TLS against"
    )
    metrics_url: tuple[str, ...] = _server.option(
        (),
        str,
        "URL",
        "a metrics page to scrape; may be repeated (default: the pages of the server and its "
        "workers)",
        kind="append",
    )
    metrics_optional: bool = _server.switch(
        "go on if a --metrics-url does not answer; the server's totals are then null"
    )
    scrape_interval: float | None = _server.option(
        None,
        _positive_duration,
        "DURATION",
        "the time between scrapes of the server's metrics (default: 1 s, or longer if scraping "
        "is costly)",
    )
    extra_body: dict[str, Any] = _server.fingerprinted(
        {},
        values.body_fields,
        "JSON",
        "fields to add to every request body; a null value removes the field",
    )
    wait_ready: float = _server.option(
        0.0,
        values.duration,
        "DURATION",
        "wait this long for the server to come up (default: 30 minutes with --serve, or if the "
        "flag has no value; otherwise no wait)",
        bare=DEFAULT_WAIT_READY_S,
    )
    flush_cache: bool = _server.switch("empty the server's prefix cache before the run")
    require: tuple[tuple[str, str], ...] = _server.option(
        (),
        key_value,
        "KEY=PATTERN",
        "refuse to run unless the server's version, flag or label matches, such as "
        "'version=0.5.*'; may be repeated",
        kind="append",
        pair_sign="=",
    )

    serve: str | None = _launch.option(
        None,
        values.command_line,
        "COMMAND",
        "launch the server with this command for each run; {port}, {conc} and the names of "
        "--vary are filled in",
        is_command=True,
    )
    serve_stop: str | None = _launch.option(
        None,
        values.command_line,
        "COMMAND",
        "the command that stops the server of --serve, which docker and ssh need",
        is_command=True,
    )
    # Each name is given a list, and each run takes one value from it.
    vary: dict[str, str] = _launch.option(
        {},
        values.varied,
        "NAME=A,B",
        "values to try for {NAME} and $NAME in the --serve command; each becomes a label of its "
        "run; may be repeated",
        kind="append",
        pair_sign="=",
        has_lists=True,
    )

    gpus: int | None = _result.option(
        None,
        _positive_count,
        "N",
        "the number of GPUs, for the figures per GPU (default: what the server's flags imply)",
    )
    gpu_price: float | None = _result.option(
        None,
        positive(number),
        "X",
        "the cost of one GPU for an hour, in any currency; the result then gives the cost of a "
        "million tokens and of a session-hour",
    )
    label: dict[str, str] = _result.option(
        {},
        key_value,
        "KEY=VALUE",
        "a label to save with the run, such as image=v0.5; may be repeated",
        kind="append",
        pair_sign="=",
    )
    server_env: str | None = _result.option(
        None,
        str,
        "FILE",
        "a file of the server's environment variables, so that compare can show what changed",
    )
    show_env: tuple[str, ...] = _result.option(
        (),
        str,
        "PATTERN",
        "save the server's environment variables that match this pattern unredacted; a wildcard "
        "such as 'SGLANG_*' still hides what looks like a credential; may be repeated",
        kind="append",
    )

    calibrate: bool = _diagnostics.switch(
        "time decode steps at fixed batch sizes, and prefill, before the load; compare then "
        "detects smaller changes"
    )
    calibrate_for: float = _diagnostics.option(
        60.0, _positive_duration, "DURATION", "roughly how long the calibration may take"
    )
    only_calibrates: bool = False  # true for `treeplay calibrate`, which sends no other load
    kernels: bool = _diagnostics.switch(
        "calibrate, and after the load profile the GPU's kernels in SGLang or vLLM; compare then "
        "names the kernel that slowed"
    )
    profile_dir: str | None = _diagnostics.option(
        None,
        str,
        "DIR[:SERVER_DIR]",
        "a folder in which the server's profiles appear, and its path on the server if that "
        "differs (default: a local server's own folder)",
    )
    keep_profiles: bool = _diagnostics.switch(
        "keep the profiles of --kernels in the run's folder, to open them in Perfetto"
    )
    gpu_metrics: tuple[str, ...] = _diagnostics.option(
        (),
        str,
        "SOURCE",
        "read GPU clocks, power and throttling from nvml, or from the URL of a DCGM or AMD "
        "exporter; may be repeated",
        kind="append",
    )
    gpu_ids: tuple[str, ...] = _diagnostics.option(
        (),
        values.listed(str),
        "ID[,ID...]",
        "the GPUs of --gpu-metrics that the server uses (default: all)",
        kind="extend",
    )
    server_log: str | None = _diagnostics.option(
        None, str, "FILE", "the server's log file, whose warnings are counted by kind"
    )

    max_failed: float = _validity.option(
        0.1,
        large_share,
        "FRACTION",
        "the run is invalid if more than this fraction of its requests fail or stall",
    )
    expect_accept_length: float | None = _validity.option(
        None,
        positive(number),
        "TOKENS",
        "the run is invalid unless the acceptance length is within 5% of this",
    )
    check_answers: bool = _validity.switch(
        "ask questions with known answers before, during and after the load; a wrong answer makes "
        "the run invalid"
    )
    after: str | None = _validity.option(
        None,
        values.command_line,
        "COMMAND",
        "run this command, such as an evaluation, after the load; the run is invalid if it fails; "
        "{url}, {port}, {conc}, {out} and the names of --vary are filled in",
        is_command=True,
    )
    request_timeout: float = _validity.option(
        3600.0,
        _positive_duration,
        "DURATION",
        "fail a request that waits this long for its next token, upload included",
    )
    stall_timeout: float = _validity.option(
        900.0,
        values.duration,
        "DURATION",
        "abort the run if no request receives a token for this long",
    )
    warmup_timeout: float = _validity.option(
        1800.0, _positive_duration, "DURATION", "abort the run if warm-up takes longer than this"
    )
    fail_fast: bool = _validity.switch(
        "abort the run once failures pass --max-failed, or if a root agent's request fails in "
        "warm-up",
        kind="toggle",
    )

    workers: int | None = _client.option(
        None,
        _positive_count,
        "N",
        "the number of client processes that send requests (default: one per 256 concurrent "
        "sessions)",
    )
    ray: str | None = _client.option(
        None, str, "ADDRESS", "run the client's worker processes on this Ray cluster"
    )

    cache_salt: str | None = _advanced.option(
        None,
        str,
        "TEXT",
        "the salt of the marker that begins every prompt; '' sends no marker (default: a new "
        "salt for each run, so that it starts with a cold cache)",
    )
    block_size: int | None = _advanced.fingerprinted(
        None, _positive_count, "TOKENS", "the tokens per hash id, for traces that do not declare it"
    )
    live_replies: bool = _advanced.switch(
        "in traces with real text, put the server's replies into later prompts, rather than the "
        "recorded ones",
        is_workload=True,
    )
    routing_header: tuple[str, ...] = _advanced.option(
        _ROUTING_HEADERS,
        values.header_name,
        "NAME",
        "a header that carries each agent's routing key; may be repeated",
        kind="append",
    )
    dynamo_sessions: float | None = _advanced.fingerprinted(
        None,
        _positive_duration,
        "DURATION",
        "bind each agent to one Dynamo worker for this long, through nvext.session_control",
    )
    tree_idle_cap: float = _advanced.fingerprinted(
        300.0,
        values.duration,
        "DURATION",
        "the longest that one session may pause with no request in flight; 0 means no cap",
    )
    system_idle_cap: float = _advanced.fingerprinted(
        10.0,
        values.duration,
        "DURATION",
        "the longest that all sessions may pause at once; 0 means no cap",
    )
    start_range: tuple[float, float] = _advanced.fingerprinted(
        (0.25, 0.75),
        values.two_shares,
        "LOW,HIGH",
        "the first sessions start between these two fractions of their recorded time",
    )
    lane_warmup: int = _advanced.fingerprinted(
        0,
        count,
        "N",
        "after priming, send this many one-token warm-up requests for each concurrent session",
    )
    resume_at_start_point: bool = _advanced.switch(
        "after warm-up, wait out the recorded pauses that warm-up skipped",
        kind="toggle",
        is_workload=True,
    )
    packed_forks: bool = _advanced.switch(
        "send the history that a forked agent inherits as one user message",
        kind="toggle",
        is_workload=True,
    )
    overflow_ends_agent: bool = _advanced.switch(
        "stop an agent once one of its requests overflows the context",
        kind="toggle",
        is_workload=True,
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class Credentials:
    """These options are separate from `Settings`, so that they are never saved."""

    api_key: str | None = _server.option(
        None,
        values.one_line,
        "KEY",
        "the API key to send to the server (default: $OPENAI_API_KEY, or $ANTHROPIC_API_KEY with "
        "--api messages)",
    )
    header: dict[str, str] = _server.option(
        {},
        values.header,
        "'NAME: VALUE'",
        "an HTTP header to send with every request; may be repeated",
        kind="append",
        pair_sign=": ",
    )


@dataclass(frozen=True, kw_only=True)
class Controls:
    """These options choose which runs are made and where their output goes."""

    config: str | None = _workload.option(
        None,
        str,
        "FILE",
        "read flags, and the [[point]] rows of a grid, from this TOML file; the command line "
        "overrides it",
    )
    search: bool = _sweep.switch(
        "search the range of --conc LOW,HIGH for the highest concurrency that meets --slo"
    )
    ramp: bool = _sweep.switch(
        "step through --conc or --rate until a run is invalid or misses --slo, and report where "
        "the server saturated"
    )
    row: tuple[str, ...] = _sweep.option(
        (),
        str,
        "NAME",
        "run only this [[point]] row of the grid in --config; may be repeated",
        kind="append",
    )
    resume: bool = _sweep.switch("keep the finished runs in --out, and make only the missing ones")
    out: str | None = _result.option(
        None, str, "DIR", "the folder to write the results to (default: a new one under runs/)"
    )
    json: bool = _result.switch("print the result as JSON")
    dry_run: bool = _result.switch("show what would be sent, without contacting a server")


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions:
    """These options belong to `ab`, `bisect` and `tune`. A grid takes the budget."""

    budget: float | None = _experiment.option(
        None,
        _positive_duration,
        "DURATION",
        "the longest that the experiment may take, server launches included",
    )
    hunt: str | None = _experiment.option(
        None,
        str,
        "FAULT",
        "the fault that makes a build count as bad (default: whichever the last build has)",
    )


@dataclass(frozen=True, kw_only=True)
class VerdictOptions:
    """These options belong to `compare` and `history`. `ab` and `bisect` take the thresholds."""

    throughput_threshold: float = _verdict.option(
        0.02, small_share, "FRACTION", "the smallest drop in tok/s that counts as a regression"
    )
    step_threshold: float | None = _verdict.option(
        None,
        small_share,
        "FRACTION",
        "the smallest rise in decode time per token that counts as a regression "
        "(default: half of --throughput-threshold)",
    )
    latency_threshold: float = _verdict.option(
        0.1, large_share, "FRACTION", "the smallest rise in a latency that counts as a regression"
    )
    latency_floor_ms: float = _verdict.option(
        10.0,
        number,
        "MS",
        "the smallest rise in TTFT or end-to-end latency, in milliseconds, that counts as a "
        "regression",
    )
    prefill_threshold: float | None = _verdict.option(
        None,
        small_share,
        "FRACTION",
        "the smallest drop in prefill speed that counts as a regression "
        "(default: half of --latency-threshold)",
    )
    failure_threshold: float = _verdict.option(
        0.01,
        small_share,
        "FRACTION",
        "the smallest rise in failed, stalled or cut-short requests, as a fraction of all "
        "requests, that counts as a regression",
    )
    hit_threshold: float = _verdict.option(
        0.02,
        small_share,
        "FRACTION",
        "the smallest drop in the prefix hit rate, as a fraction of all prompt tokens, that "
        "counts as a regression",
    )
    waive: tuple[str, ...] = _verdict.option(
        (),
        str,
        "POINT",
        "let this point fail without failing the command, such as 128 or tp=4,conc=128; "
        "may be repeated",
        kind="append",
    )
    match: list[str] | None = _verdict.option(
        None,
        values.listed(str),
        "KEY[,KEY...]",
        "the labels that identify a configuration when runs are paired (default: those that "
        "vary within a folder and occur on both sides)",
    )
    strict: bool = _verdict.switch("also exit with 1 if the result is too noisy to judge")
    markdown: Path | None = _files.option(
        None, Path, "FILE", "append the verdict to this file as Markdown, for a CI job summary"
    )
    junit: Path | None = _files.option(
        None, Path, "FILE", "write the verdict to this file as JUnit XML"
    )
    html: Path | None = _files.option(
        None, Path, "FILE", "write the verdict to this file as an HTML page"
    )
    out: Path | None = _files.option(
        None,
        Path,
        "DIR",
        "write the verdict into this folder as Markdown, JUnit XML, HTML and JSON",
    )


@dataclass(frozen=True, kw_only=True)
class AcceptOptions:
    """These options of `history` make a night the new baseline."""

    accept: str | None = _baseline.option(
        None,
        str,
        "NIGHT",
        "make this night's level the baseline from here on; the choice is saved in DIR",
    )
    reason: str | None = _baseline.option(
        None, str, "TEXT", "why the night of --accept is accepted as the baseline"
    )
