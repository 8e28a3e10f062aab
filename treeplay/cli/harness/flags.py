"""Declare the harness's flags: the supported ones, those without effect, and the refused ones."""

import re
from argparse import SUPPRESS, Action, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import orjson

from treeplay import values
from treeplay.cli.parser import Parser
from treeplay.errors import InputError
from treeplay.values import count, fraction, number, positive

NO_LIMIT_S = 30 * 86400.0  # stands for a time without limit

_NO_EFFECT_SWITCHES = (
    *("--use-server-token-count", "--use-legacy-max-tokens", "--tokenizer-trust-remote-code"),
    *("--no-gpu-telemetry", "--allow-dataset-wrap", "--verbose", "-v", "--extra-verbose", "-vv"),
)
_NO_EFFECT = (
    *("--stats-interval", "--ui-type", "--ui", "--log-level", "--workers-max", "--max-workers"),
    *("--record-processor-service-count", "--record-processors", "--zmq-host", "--zmq-ipc-path"),
    *("--wait-for-model-mode", "--wait-for-model-interval", "--server-metrics-formats"),
    *("--export-level", "--profile-export-level", "--tokenizer-revision"),
)
_NO_OUTPUT = (
    *("--gpu-telemetry", "--export-http-trace", "--show-trace-timing", "--export-outputs-json"),
    *("--api-port", "--api-host", "--otel-url", "--wandb-project", "--mlflow-tracking-uri"),
)
# Each pattern of flags is refused with this reason or remedy.
_REFUSED = {
    r"--(.*-ramp-duration|request-rate-series)": "treeplay keeps one load for the whole run",
    r"--(warmup-)?prefill-concurrency": "treeplay does not limit requests in prefill",
    r"--(inter-turn-delay|max-idle-gap)-cap-seconds|--use-think-time-only|--replay-speedup": (
        "treeplay replays the recorded delays, under the two idle caps"
    ),
    r"--burst-phase-starts": "treeplay spreads each phase's first requests as they were recorded",
    r"--agentic-cache-warmup-duration": "give --warmup-requests-per-lane",
    r"--synthesis-.*|--trace-session-sample-ratio": "treeplay replays traces as they are",
    r"--request-cancellation-.*": "treeplay cancels requests only at the end of a run",
    r"--(audio|image|video|rankings)-.*": "treeplay sends only text",
    r"--(conversation-.*|session-(turn|delay).*|num-conversations|num-sessions)": (
        "treeplay's sessions come from traces"
    ),
    r"--(user-centric-rate|num-users)": "treeplay has no per-user schedule",
    r"--use-legacy-dynamo-session-control": "treeplay sends only the bind and close actions",
    r"--(num-profile-runs|search-.*|parameter-sweep-.*)": "call treeplay profile once for each run",
    r"--config|-f": "give the flags themselves",
}
# These are the harness's names for the metrics of --goodput, and treeplay's.
_GOODPUT_METRICS = {
    "time_to_first_token": "ttft_ms",
    "inter_token_latency": "tpot_ms",
    "request_latency": "e2e_ms",
    "output_token_throughput_per_user": "tok_s_user",
}


class _RecordFlag(Action):
    """This action records which flags were given, and drops their values."""

    def __call__(self, parser: Any, args: Namespace, value: Any, flag: Any = None) -> None:
        setattr(args, self.dest, [*getattr(args, self.dest, []), flag])


def add_flags(parser: Parser) -> None:
    """Add the harness's flags.

    A flag that is not given is absent from the parsed arguments, so that a scenario can fill it in.
    The defaults that the help names are applied in translate.py.
    """
    _add_server_flags(parser)
    _add_workload_flags(parser)
    _add_load_flags(parser)
    _add_output_flags(parser)
    _add_ignored_flags(parser)


class _FlagGroup:
    """This is one section of the help. A flag's spellings are given in one string."""

    def __init__(self, parser: Parser, title: str) -> None:
        self._group = parser.group(title)

    def value(
        self, flags: str, parse: Callable[[str], Any], metavar: str, help: str, **keywords: Any
    ) -> None:
        self._group.add_argument(
            *flags.split(), type=parse, metavar=metavar, default=SUPPRESS, help=help, **keywords
        )

    def repeated(
        self, flags: str, parse: Callable[[str], Any], metavar: str, help: str, nargs: str = "+"
    ) -> None:
        """Add a flag that takes several values and may be repeated."""
        self.value(flags, parse, metavar, help, nargs=nargs, action="extend")

    def switch(self, flags: str, help: str) -> None:
        self._group.add_argument(*flags.split(), action="store_true", default=SUPPRESS, help=help)

    def only(self, flags: str, allowed: str, help: str) -> None:
        """Add a flag of which only one value is supported."""
        self.value(flags, _only(allowed), allowed, f"{help}; only {allowed} is supported")


def _add_server_flags(parser: Parser) -> None:
    add = _FlagGroup(parser, "server connection")
    add.repeated(
        "--url -u",
        values.listed(str),
        "URL",
        "the addresses of the servers (default: http://localhost:8000)",
    )
    add.value(
        "--endpoint --custom-endpoint",
        str,
        "PATH",
        "the route to send requests to (default: the usual one for --endpoint-type)",
    )
    add.value(
        "--endpoint-type",
        str,
        "NAME",
        "the API to use, chat or completions (default: chat)",
        choices=("chat", "completions"),
    )
    add.value(
        "--model --model-names -m",
        str,
        "NAME",
        "the model name to send in requests (default: the model that the server lists)",
    )
    add.value(
        "--tokenizer",
        str,
        "NAME",
        "the tokenizer that sizes the prompts; if it cannot be loaded, the server counts instead",
    )
    add.value("--api-key", values.one_line, "KEY", "the API key to send as a bearer token")
    add.repeated("--header -H", _headers, "NAME:VALUE", "HTTP headers to send with every request")
    add.repeated(
        "--extra-inputs",
        _fields,
        "KEY:VALUE",
        "fields to add to every request body, as pairs or as a JSON object",
    )
    add.switch("--streaming", "stream the replies; this is required without --scenario")
    add.value(
        "--session-header",
        values.header_name,
        "NAME",
        "the header that carries each agent's routing key (default: X-Correlation-ID)",
    )
    add.switch(
        "--use-dynamo-conv-aware-routing",
        "bind each agent to one Dynamo worker, through nvext.session_control",
    )
    add.value(
        "--dynamo-session-timeout-seconds",
        positive(_seconds),
        "SECONDS",
        "how long Dynamo keeps an agent bound to its worker (default: 300 s)",
    )
    add.value(
        "--request-timeout-seconds",
        positive(_seconds),
        "SECONDS",
        "fail a request that waits this long for its next token (default: 6 hours)",
    )
    add.value(
        "--wait-for-model-timeout", _seconds, "SECONDS", "wait this long for the server to come up"
    )
    add.repeated(
        "--server-metrics",
        values.listed(str),
        "URL",
        "metrics pages to scrape in addition to those of --url",
        nargs="*",
    )
    add.switch(
        "--no-server-metrics", "neither scrape the server's metrics during the load nor write them"
    )


def _add_workload_flags(parser: Parser) -> None:
    add = _FlagGroup(parser, "workload")
    add.value(
        "--scenario",
        str,
        "NAME",
        "apply the defaults and rules of inferencex-agentx-mvp, or of agentx, which adds "
        "InferenceX's own values",
    )
    add.switch(
        "--unsafe-override",
        "run even if a rule of --scenario is broken, and mark the run as not a valid submission",
    )
    add.value("--public-dataset", str, "NAME", "replay this one of AgentX's public datasets")
    add.value(
        "--hf-weka-dataset", str, "ORG/NAME", "replay this Hugging Face dataset of Weka traces"
    )
    add.value("--input-file", str, "PATH", "replay this file or folder of traces")
    add.value(
        "--custom-dataset-type",
        str,
        "NAME",
        "the format of --input-file; it must be one that treeplay reads, and is detected anyway",
    )
    add.value(
        "--num-dataset-entries --num-prompts",
        positive(count),
        "N",
        "use only the first N traces or prompts (default: 393 with --scenario agentx, 100 with "
        "fixed lengths, otherwise all)",
    )
    add.value(
        "--max-context-length",
        positive(count),
        "TOKENS",
        "skip traces that need a longer context than this",
    )
    add.value(
        "--isl --synthetic-input-tokens-mean --prompt-input-tokens-mean",
        positive(count),
        "TOKENS",
        "the input length of generated prompts, without a dataset (default: 550)",
    )
    add.value(
        "--osl --output-tokens-mean --prompt-output-tokens-mean",
        positive(count),
        "TOKENS",
        "the output length to ask for, without a dataset",
    )
    add.value(
        "--isl-block-size --prompt-input-tokens-block-size",
        positive(count),
        "TOKENS",
        "the tokens per hash id, for traces that do not declare it",
    )
    add.switch(
        "--apply-chat-template",
        "count the chat template in --isl; it is accepted only with traces, where it has no effect",
    )
    add.value(
        "--cache-bust",
        _normalized,
        "WHERE",
        "where to put the marker that keeps the cache cold, first_turn_prefix or none "
        "(default: first_turn_prefix with --scenario, otherwise none)",
    )
    add.value(
        "--random-seed",
        count,
        "N",
        "the random seed for start points, prompt text and routing keys (default: 42)",
    )
    add.only(
        "--isl-stddev --synthetic-input-tokens-stddev --prompt-input-tokens-stddev",
        "0",
        "the standard deviation of the input length",
    )
    add.only(
        "--osl-stddev --output-tokens-stddev --prompt-output-tokens-stddev",
        "0",
        "the standard deviation of the output length",
    )
    add.only("--dataset-sampling-strategy", "sequential", "the order in which traces are taken")
    add.only("--connection-reuse-strategy", "pooled", "how HTTP connections are reused")
    add.only("--url-strategy", "round_robin", "how sessions are spread over several URLs")


def _add_load_flags(parser: Parser) -> None:
    add = _FlagGroup(parser, "load and duration")
    add.value(
        "--concurrency", positive(count), "N", "the number of concurrent sessions (default: 1)"
    )
    add.value(
        "--benchmark-duration",
        positive(_seconds),
        "SECONDS",
        "the length of the measurement window (default: 3,600 s with --scenario agentx, 1,800 s "
        "with inferencex-agentx-mvp)",
    )
    add.value(
        "--benchmark-grace-period",
        _seconds,
        "SECONDS",
        "how long requests may run on after the measurement window (default: 30 s)",
    )
    add.value(
        "--request-count --num-requests",
        positive(count),
        "N",
        "end the measurement window after this many requests",
    )
    add.value(
        "--request-rate",
        positive(number),
        "RATE",
        "send this many requests per second; only with fixed lengths",
    )
    add.value(
        "--arrival-pattern --request-rate-mode",
        _normalized,
        "NAME",
        "how the requests of --request-rate are spaced: poisson, constant or gamma "
        "(default: poisson)",
    )
    add.value(
        "--arrival-smoothness --vllm-burstiness",
        positive(number),
        "SHAPE",
        "the shape of the gaps with --arrival-pattern gamma; lower is burstier (default: 1)",
    )
    add.switch("--fixed-schedule", "start each session at its recorded time")
    add.switch(
        "--no-fixed-schedule",
        "keep --concurrency sessions running, even if the trace has start times",
    )
    add.switch("--ignore-trace-delays", "remove the recorded pauses between requests")
    add.value(
        "--trajectory-start-min-ratio",
        fraction,
        "FRACTION",
        "the earliest point at which a first session starts, as a fraction of its recorded time "
        "(default: 0.25 with --scenario agentx, otherwise 0)",
    )
    add.value(
        "--trajectory-start-max-ratio",
        fraction,
        "FRACTION",
        "the latest point at which a first session starts, as a fraction of its recorded time "
        "(default: 0.75 with --scenario agentx, 1 with inferencex-agentx-mvp)",
    )
    add.value(
        "--trace-idle-gap-cap-seconds",
        positive(_seconds),
        "SECONDS",
        "the longest that one session may pause (default: 300 s with --scenario agentx, "
        "otherwise no cap)",
    )
    add.value(
        "--system-idle-gap-cap-seconds",
        positive(_seconds),
        "SECONDS",
        "the longest that all sessions may pause at once (default: 10 s with --scenario)",
    )
    add.value(
        "--warmup-requests-per-lane",
        count,
        "N",
        "after priming, send this many one-token requests for each concurrent session "
        "(default: 10 with --scenario agentx, otherwise none)",
    )
    add.value(
        "--warmup-grace-period --agentic-warmup-grace-period",
        positive(_seconds),
        "SECONDS",
        "the time that warm-up may take for each of --warmup-requests-per-lane "
        "(default: 1,800 s with --scenario agentx, otherwise no limit)",
    )
    add.value(
        "--warmup-request-count --num-warmup-requests",
        count,
        "N",
        "send this many unmeasured requests first; only without --scenario",
    )
    add.value(
        "--warmup-duration",
        _seconds,
        "SECONDS",
        "send unmeasured load for this long first; only without --scenario",
    )
    add.value(
        "--failed-request-threshold",
        fraction,
        "FRACTION",
        "give up the run if more than this fraction of its requests fail "
        "(default: 10%% with --scenario agentx, otherwise no limit)",
    )


def _add_output_flags(parser: Parser) -> None:
    add = _FlagGroup(parser, "output")
    add.value(
        "--output-artifact-dir --artifact-dir",
        str,
        "DIR",
        "the folder to write the harness's files to (default: artifacts)",
    )
    add.value(
        "--profile-export-prefix --profile-export-file",
        _prefix,
        "NAME",
        "the prefix of the names of the harness's files",
    )
    add.value(
        "--slice-duration",
        positive(_seconds),
        "SECONDS",
        "the length of the time slices of the server's metrics (default: 1 s with --scenario "
        "agentx, otherwise no slices)",
    )
    add.repeated(
        "--goodput",
        _limits,
        "METRIC:LIMIT",
        "the limits that define goodput; only treeplay's own result reports it",
    )


def _add_ignored_flags(parser: Parser) -> None:
    add = partial(
        parser.group("flags that change no load").add_argument,
        action=_RecordFlag,
        default=SUPPRESS,
        metavar="X",
    )
    ignored = "accepted for compatibility, and ignored"
    add(*_NO_EFFECT_SWITCHES, dest="ignored", nargs=0, help=ignored)
    add(*_NO_EFFECT, dest="ignored", nargs="+", help=ignored)
    add(*_NO_OUTPUT, dest="unwritten", nargs="*", help="accepted, but their output is not written")


def refuse_unsupported_flags(argv: list[str]) -> None:
    """Refuse the harness's unsupported flags with a reason, which the parser could not give."""
    for flag in (word.partition("=")[0] for word in argv):
        for pattern, reason in _REFUSED.items():
            if re.fullmatch(pattern, flag):
                raise unsupported(flag, reason)


def unsupported(flag: str, reason: str) -> InputError:
    return InputError(f"{flag} would change the load, and is not supported; {reason}")


def _seconds(text: str) -> float:
    return NO_LIMIT_S if text.lower() == "inf" else min(values.duration(text), NO_LIMIT_S)


def _normalized(text: str) -> str:
    return text.lower().replace("-", "_")


def _only(allowed: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if _normalized(text).removesuffix(".0") != allowed:
            raise ArgumentTypeError(f"{text!r} would change the load; only {allowed} is supported")
        return allowed

    return parse


def _prefix(text: str) -> str:
    name = re.sub(r"\.(jsonl?|csv)$", "", text)
    if not name or "/" in name:
        raise ArgumentTypeError("give a name, and the folder with --artifact-dir")
    return name


def _pairs(text: str) -> dict[str, Any]:
    """Parse a JSON object, or K:V,K:V. No message quotes the text, as it may hold an API key."""
    if text.startswith("{"):
        try:
            return dict(orjson.loads(text))
        except orjson.JSONDecodeError:
            raise ArgumentTypeError("it is not JSON; did the shell split it at a space?") from None
    parts = [part.partition(":") for part in text.split(",")]
    if not all(key.strip() and colon for key, colon, _ in parts):
        raise ArgumentTypeError("write it as key:value, or as a JSON object")
    return {key.strip(): value.strip() for key, _, value in parts}


def _headers(text: str) -> list[tuple[str, str]]:
    return [values.header(f"{name}: {value}") for name, value in _pairs(text).items()]


def _fields(text: str) -> list[tuple[str, Any]]:
    fields = _pairs(text)
    if not text.startswith("{"):
        fields = {name: _typed(value) for name, value in fields.items()}
    if name := values.reserved_field(fields):
        raise ArgumentTypeError(f"{name} is set by treeplay; leave it out")
    try:
        return list(orjson.loads(orjson.dumps(fields)).items())
    except orjson.JSONEncodeError as error:
        raise ArgumentTypeError(f"it cannot be sent as JSON: {error}") from None


def _typed(text: str) -> Any:
    """Convert a value of --extra-inputs to the type that the harness gives it."""
    words = {"true": True, "false": False, "none": None, "null": None}
    if re.fullmatch(r"-?(0|[1-9][0-9]*)", text):
        return int(text)
    if re.fullmatch(r"-?([0-9]+\.[0-9]*|\.[0-9]+)", text):
        return float(text)
    return words.get(text.lower(), text)


def _limits(text: str) -> list[tuple[str, float]]:
    limits = []
    pairs = [part.partition(":") for part in text.split()]
    if not all(name in _GOODPUT_METRICS for name, _, _ in pairs):
        raise ArgumentTypeError(f"write METRIC:LIMIT, with one of {', '.join(_GOODPUT_METRICS)}")
    for name, _, limit in pairs:
        limits += values.limits(f"{_GOODPUT_METRICS[name]}={limit}")
    return limits
