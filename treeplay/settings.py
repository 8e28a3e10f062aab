"""Every option, once: its default, its help, and whether it changes the workload.

Each field is the flag and the Python keyword of the same name. Durations are in seconds.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treeplay import values
from treeplay.option import Given, Group
from treeplay.values import count, fraction, key_value, large_share, number, positive, small_share

FIXED_LENGTHS = {"1k1k": (1024, 1024), "8k1k": (8192, 1024), "1k8k": (1024, 8192)}
USUAL_CONC = 32  # of a calibration that is given none
START_S = 1800.0  # the usual wait for a server
PRESETS: dict[str, Given] = {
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

_send = Group("what to send")
_load = Group("how hard, and for how long")
_sweep = Group("targets and sweeps")
_server = Group("the server")
_launch = Group("starting the server")
_result = Group("the result")
_evidence = Group("evidence for a verdict")
_judge = Group("when a run is invalid")
_client = Group("the client")
_fine = Group("fine points")
_verdict = Group("the verdict")
_files = Group("files to write")
_experiment = Group("the experiment")
_OF_A_RUN = (_send, _load, _sweep, _server, _launch, _result, _evidence, _judge, _client, _fine)
GROUPS = [each.title for each in _OF_A_RUN]

_size, _time, _span = positive(count), values.duration, positive(values.duration)
_ROUTING_HEADERS = ("X-Correlation-ID", "X-SMG-Routing-Key", "X-Session-ID")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What one run is told. It is saved with the run."""

    trace: str | None = _send.workload(
        None, str, "PATH", "a file, a folder, - or a Hugging Face dataset", kind="once"
    )
    workload: str | None = _send.workload(None, str, "NAME", "generated; 1k is 1,024 here")
    isl: int | None = _send.workload(None, _size, "N", "fixed lengths: input tokens")
    osl: int | None = _send.workload(None, _size, "N", "fixed lengths: output tokens")
    range_ratio: float = _send.workload(0.8, fraction, "X", "lengths run from X times these")
    column: dict[str, str] = _send.workload(
        {},
        values.column,
        "ROLE=NAME",
        "what a table's column means, as input=ctx or time=at:ms; may repeat",
        kind="append",
        pair_sign="=",
    )
    send_text: bool = _send.switch("send the words of agents' own logs", is_workload=True)
    max_traces: int | None = _send.workload(None, _size, "N", "use only the first N that fit")
    max_context: int | None = _send.workload(
        None, count, "N", "leave out longer traces (the server's context; 0 leaves none out)"
    )
    max_output: int | None = _send.workload(None, _size, "N", "cap every output length")
    corpus: str | None = _send.workload(None, str, "PATH", "cut prompts from your own text")
    seed: int = _send.workload(42, count, "N", "fixes start points, text and routing keys")
    preset: str | None = _send.option(None, str, "NAME", "InferenceX's AgentX settings")

    # None is no limit, in an open loop. This and `rate` are given as lists, and a run takes one.
    conc: int | None = _load.workload(
        1, values.steps(count), "N[,N...]", "live session trees; a list, 8:64:8 or 1:64:x2 sweeps"
    )
    duration: float | None = _load.workload(300.0, _span, "T", "the window, such as 10m")
    once: bool = _load.switch("instead, play each trace once, start to end", is_workload=True)
    requests: int | None = _load.workload(
        None, _size, "N", "instead, stop at a count (fixed lengths: 10 times --conc)"
    )
    warmup: float = _load.workload(0.0, _time, "T", "unmeasured load before the window")
    warmup_requests: int = _load.workload(
        0, count, "N", "unmeasured requests first (fixed lengths: 2 times --conc)"
    )
    time_scale: float = _load.workload(
        1.0, number, "X", "multiplies recorded delays; 0 removes them"
    )
    rate: float | None = _load.workload(
        None, values.steps(number), "R[,R...]", "open loop: trees a second; --conc is then a cap"
    )
    arrival: str | None = _load.workload(None, str, "NAME", "when trees start at a rate (poisson)")
    burstiness: float = _load.workload(0.25, positive(number), "X", "gamma shape of bursty")
    grace: float = _load.option(30.0, _time, "T", "wait for the last requests to end")

    slo: dict[str, float] = _sweep.option(
        {},
        values.limits,
        "LIMITS",
        "for goodput, such as ttft_p90=2s,tok_s_user_p90=30; also tpot and e2e",
        kind="extend",
        pair_sign="=",
    )

    url: tuple[str, ...] = _server.option(
        ("http://127.0.0.1:30000",), str, "URL", "may repeat", kind="append"
    )
    sim: bool = _server.switch("start the simulator and aim at it")
    sim_args: str = _server.option(
        "", str, "FLAGS", "for the simulator, as in --sim-args='--dp-size 8'", is_command=True
    )
    model: str | None = _server.option(None, str, "NAME", "default: ask the server")
    tokenizer: str | None = _server.option(
        None, str, "NAME", "on the hub, or a path (the server's)"
    )
    api: str = _server.workload("chat", str, "NAME", "the route to use")
    header_names: tuple[str, ...] = ()  # of --header, whose values are never saved
    ca_cert: str | None = _server.option(None, str, "FILE", "a private CA to verify TLS against")
    metrics_url: tuple[str, ...] = _server.option(
        (), str, "URL", "where counters are; may repeat", kind="append"
    )
    metrics_optional: bool = _server.switch("go on if one does not answer; totals are then null")
    scrape_interval: float | None = _server.option(
        None, _span, "T", "between readings of the counters (1, or more if costly)"
    )
    extra_body: dict[str, Any] = _server.workload(
        {}, values.body_fields, "JSON", "more fields; null removes one"
    )
    wait_ready: float = _server.option(
        0.0, _time, "T", "for the server to come up (30m if bare, or with --serve)", bare=START_S
    )
    flush_cache: bool = _server.switch("empty the server's cache first")
    require: tuple[tuple[str, str], ...] = _server.option(
        (),
        key_value,
        "KEY=PATTERN",
        "refuse a server whose version, flag or label does not match",
        kind="append",
        pair_sign="=",
    )

    serve: str | None = _launch.option(
        None,
        values.command_line,
        "COMMAND",
        "start this for each run; {port}, {conc} and varied names are filled in",
        is_command=True,
    )
    serve_stop: str | None = _launch.option(
        None, values.command_line, "COMMAND", "stops it, as docker or ssh need", is_command=True
    )
    # Given as lists, and a run takes one value of each.
    vary: dict[str, str] = _launch.option(
        {},
        values.varied,
        "NAME=A,B",
        "values for {NAME} and $NAME, which become labels; may repeat",
        kind="append",
        pair_sign="=",
        has_lists=True,
    )

    gpus: int | None = _result.option(None, _size, "N", "for figures per GPU")
    label: dict[str, str] = _result.option(
        {}, key_value, "K=V", "such as image=v0.5; may repeat", kind="append", pair_sign="="
    )
    server_env: str | None = _result.option(
        None, str, "FILE", "the server's environment, to compare"
    )
    show_env: tuple[str, ...] = _result.option(
        (), str, "PATTERN", "variables of it to save in the clear; may repeat", kind="append"
    )

    calibrate: bool = _evidence.switch("first time steps and prefill with the batch held still")
    calibrate_for: float = _evidence.option(60.0, _span, "T", "about how long that may take")
    only_calibrates: bool = False  # as `treeplay calibrate` does
    gpu_metrics: tuple[str, ...] = _evidence.option(
        (), str, "SOURCE", "nvml, or a DCGM or AMD exporter's URL; may repeat", kind="append"
    )
    gpu_ids: tuple[str, ...] = _evidence.option(
        (), values.listed(str), "ID[,ID...]", "the server's GPUs there (all)", kind="extend"
    )
    server_log: str | None = _evidence.option(
        None, str, "FILE", "the server's log, whose kinds of warning are counted"
    )

    max_failed: float = _judge.option(0.1, large_share, "X", "share of failed requests")
    expect_accept_length: float | None = _judge.option(None, positive(number), "X", "to within 5%")
    request_timeout: float = _judge.option(
        3600.0, _span, "T", "longest wait for a request's next token, upload included"
    )
    stall_timeout: float = _judge.option(900.0, _time, "T", "for a token on any request")
    warmup_timeout: float = _judge.option(1800.0, _span, "T", "for warm-up to end")
    fail_fast: bool = _judge.switch("end a failing run early", kind="toggle")

    workers: int | None = _client.option(None, _size, "N", "processes (one per 256 trees)")
    ray: str | None = _client.option(None, str, "ADDRESS", "run the workers on this Ray cluster")

    cache_salt: str | None = _fine.option(
        None, str, "S", "default: fresh, so each run is cold; '' for no marker"
    )
    block_size: int | None = _fine.workload(None, _size, "N", "for traces that declare none")
    live_replies: bool = _fine.switch("carry real replies into real-text turns", is_workload=True)
    routing_header: tuple[str, ...] = _fine.option(
        _ROUTING_HEADERS, values.header_name, "NAME", "carries an agent's key", kind="append"
    )
    dynamo_sessions: float | None = _fine.workload(
        None, _span, "T", "bind each agent to a worker by nvext.session_control, for this long"
    )
    tree_idle_cap: float = _fine.workload(300.0, _time, "T", "a tree's longest pause; 0 off")
    system_idle_cap: float = _fine.workload(10.0, _time, "T", "of all trees at once; 0 off")
    start_range: tuple[float, float] = _fine.workload(
        (0.25, 0.75), values.two_shares, "A,B", "where first plays start"
    )
    lane_warmup: int = _fine.workload(0, count, "N", "one-token requests a lane after priming")
    resume_at_start_point: bool = _fine.switch(
        "wait out the time that warm-up skipped", kind="toggle", is_workload=True
    )
    packed_forks: bool = _fine.switch(
        "an agent's inherited history is one message", kind="toggle", is_workload=True
    )
    overflow_ends_agent: bool = _fine.switch(
        "a context overflow ends its agent", kind="toggle", is_workload=True
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class Credentials:
    """Kept apart from the settings, so that they are never saved."""

    api_key: str | None = _server.option(None, values.one_line, "KEY", "default: $OPENAI_API_KEY")
    header: dict[str, str] = _server.option(
        {}, values.header, "'K: V'", "may repeat", kind="append", pair_sign=": "
    )


@dataclass(frozen=True, kw_only=True)
class Controls:
    """Which runs are made, and where they go."""

    config: str | None = _send.option(None, str, "FILE", "a TOML file of flags; those given win")
    search: bool = _sweep.switch("the highest --conc LOW,HIGH that meets --slo")
    ramp: bool = _sweep.switch("climb --conc or --rate until it fails; name the knee")
    resume: bool = _sweep.switch("run only what is missing from --out")
    out: str | None = _result.option(None, str, "DIR", "the run folder (a new one under runs/)")
    json: bool = _result.switch("print the result as JSON")
    dry_run: bool = _result.switch("show what would be sent, with no server")


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions:
    """Of `ab`, `bisect` and `tune`."""

    budget: float | None = _experiment.option(
        None, _span, "T", "the most wall time, server starts included"
    )
    hunt: str | None = _experiment.option(
        None, str, "FAULT", "what makes a build bad (whatever is wrong with the last)"
    )


@dataclass(frozen=True, kw_only=True)
class VerdictOptions:
    """Of `compare` and `history`. `ab` and `bisect` take the thresholds."""

    throughput_threshold: float = _verdict.option(0.02, small_share, "X", "of tok/s")
    step_threshold: float | None = _verdict.option(
        None, small_share, "X", "of the decode time for a token (half of that for tok/s: 0.01)"
    )
    latency_threshold: float = _verdict.option(0.1, large_share, "X", "of latencies")
    latency_floor_ms: float = _verdict.option(
        10.0, number, "N", "and for TTFT and E2E, this many ms"
    )
    prefill_threshold: float | None = _verdict.option(
        None, small_share, "X", "of prefill speed (half of that for latencies: 0.05)"
    )
    failure_threshold: float = _verdict.option(
        0.01, small_share, "X", "of requests that fail, stall or come short"
    )
    hit_threshold: float = _verdict.option(0.02, small_share, "X", "of prompt tokens")
    waive: tuple[str, ...] = _verdict.option(
        (), str, "POINT", "a point that may fail, as 128 or tp=4,conc=128", kind="append"
    )
    match: list[str] | None = _verdict.option(
        None, values.listed(str), "KEY[,KEY...]", "the labels that name a configuration (found)"
    )
    strict: bool = _verdict.switch("also fail if it is too noisy to tell")
    markdown: Path | None = _files.option(None, Path, "FILE", "append a job summary")
    junit: Path | None = _files.option(None, Path, "FILE", "write JUnit XML")
    html: Path | None = _files.option(None, Path, "FILE", "write a page")
    out: Path | None = _files.option(None, Path, "DIR", "write those three and JSON into a folder")


_baseline = Group("the baseline")


@dataclass(frozen=True, kw_only=True)
class AcceptOptions:
    """These options of `history` make a night the new baseline."""

    accept: str | None = _baseline.option(
        None, str, "NIGHT", "make this night's level the baseline from here on; it is kept in DIR"
    )
    reason: str | None = _baseline.option(None, str, "TEXT", "why the change is accepted")
