"""The harness's flags: those that are honoured, those that change no load, and the refused."""

import re
from argparse import SUPPRESS, Action, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

import orjson

from treeplay import values
from treeplay.cli.parser import Parser
from treeplay.errors import InputError
from treeplay.values import count, fraction, number, positive

NO_LIMIT_S = 30 * 86400.0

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
_REFUSED = {
    r"--(.*-ramp-duration|request-rate-series)": "treeplay holds one load for the whole run",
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
    r"--(user-centric-rate|num-users)": "treeplay has no such schedule",
    r"--use-legacy-dynamo-session-control": "treeplay sends only the bind and close actions",
    r"--(num-profile-runs|search-.*|parameter-sweep-.*)": "call it once for each run",
    r"--config|-f": "give the flags themselves",
}


class _Named(Action):
    """Keeps the flags that were given, and not their values."""

    def __call__(self, parser: Any, args: Namespace, value: Any, flag: Any = None) -> None:
        setattr(args, self.dest, [*getattr(args, self.dest, []), flag])


def add_flags(parser: Parser) -> None:
    """A flag that is not given is absent, so that a scenario can fill it in."""
    size, span = positive(count), positive(_seconds)

    def group(title: str) -> Callable[..., None]:
        add_argument = parser.add_argument_group(title).add_argument

        def add(flags: str, kind: Any, metavar: str, help: str, **more: Any) -> None:
            more |= {"type": kind, "metavar": metavar} if kind else {"action": "store_true"}
            add_argument(*flags.split(), default=SUPPRESS, help=help, **more)

        return add

    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add = group("the server")
    add("--url -u", values.listed(str), "URL", "default: http://localhost:8000", **many)
    add("--endpoint --custom-endpoint", str, "PATH", "the route, if it is not the usual one")
    add("--endpoint-type", str, "NAME", "chat or completions", choices=("chat", "completions"))
    add("--model --model-names -m", str, "NAME", "default: ask the server")
    add("--tokenizer", str, "NAME", "if it cannot be loaded, the server counts")
    add("--api-key", values.one_line, "KEY", "sent as a bearer token")
    add("--header -H", _headers, "K:V", "more headers", **many)
    add("--extra-inputs", _fields, "K:V", "more fields, also as JSON", **many)
    add("--streaming", None, "", "needed without a scenario")
    add("--session-header", values.header_name, "NAME", "in place of X-Correlation-ID")
    add("--use-dynamo-conv-aware-routing", None, "", "send nvext.session_control")
    add("--dynamo-session-timeout-seconds", span, "T", "how long it binds an agent (300)")
    add("--request-timeout-seconds", span, "T", "longest wait for a request's next token (6 h)")
    add("--wait-for-model-timeout", _seconds, "T", "wait for the server to come up")
    add(
        "--server-metrics", values.listed(str), "URL", "read besides --url", **many | {"nargs": "*"}
    )
    add("--no-server-metrics", None, "", "read none during the load, and write none")

    add = group("what to send")
    add("--scenario", str, "NAME", "inferencex-agentx-mvp, or agentx with InferenceX's values")
    add("--unsafe-override", None, "", "run against the scenario's rules, marked as such")
    add("--public-dataset", str, "NAME", "one of AgentX's corpora")
    add("--hf-weka-dataset", str, "ORG/NAME", "Weka traces on the hub")
    add("--input-file", str, "PATH", "a file or a folder of traces")
    add("--custom-dataset-type", str, "NAME", "the format is detected anyway")
    add("--num-dataset-entries --num-prompts", size, "N", "use only the first N")
    add("--max-context-length", size, "N", "leave out longer traces")
    add("--isl --synthetic-input-tokens-mean --prompt-input-tokens-mean", size, "N", "(550)")
    add("--osl --output-tokens-mean --prompt-output-tokens-mean", size, "N", "without a dataset")
    add("--isl-block-size --prompt-input-tokens-block-size", size, "N", "if traces declare none")
    add("--apply-chat-template", None, "", "traces only, where it changes nothing")
    add("--cache-bust", _word, "WHERE", "first_turn_prefix or none")
    add("--random-seed", count, "N", "(42)")
    for flags, only in (
        ("--isl-stddev --synthetic-input-tokens-stddev --prompt-input-tokens-stddev", "0"),
        ("--osl-stddev --output-tokens-stddev --prompt-output-tokens-stddev", "0"),
        ("--dataset-sampling-strategy", "sequential"),
        ("--connection-reuse-strategy", "pooled"),
        ("--url-strategy", "round_robin"),
    ):
        add(flags, _only(only), only, "no other value can be honoured")

    add = group("how hard, and for how long")
    add("--concurrency", size, "N", "live session trees (1)")
    add("--benchmark-duration", span, "T", "the window")
    add("--benchmark-grace-period", _seconds, "T", "wait for the last requests to end (30)")
    add("--request-count --num-requests", size, "N", "stop at a count")
    add("--request-rate", positive(number), "R", "a second; fixed lengths only")
    add("--arrival-pattern --request-rate-mode", _word, "NAME", "poisson, constant or gamma")
    add("--arrival-smoothness --vllm-burstiness", positive(number), "X", "the shape of gamma (1)")
    add("--fixed-schedule", None, "", "start sessions when they were recorded")
    add("--no-fixed-schedule", None, "", "hold --concurrency instead")
    add("--ignore-trace-delays", None, "", "remove the recorded delays")
    add("--trajectory-start-min-ratio", fraction, "X", "where first plays start: from here")
    add("--trajectory-start-max-ratio", fraction, "X", "to here")
    add("--trace-idle-gap-cap-seconds", span, "T", "a tree's longest pause")
    add("--system-idle-gap-cap-seconds", span, "T", "of all trees at once")
    add("--warmup-requests-per-lane", count, "N", "one-token requests a lane after priming")
    add("--warmup-grace-period --agentic-warmup-grace-period", span, "T", "for each round of them")
    add("--warmup-request-count --num-warmup-requests", count, "N", "without a scenario")
    add("--warmup-duration", _seconds, "T", "without a scenario")
    add("--failed-request-threshold", fraction, "X", "the share at which the run is given up")

    add = group("the files")
    add("--output-artifact-dir --artifact-dir", str, "DIR", "default: artifacts")
    add("--profile-export-prefix --profile-export-file", _prefix, "NAME", "of every file")
    add("--slice-duration", span, "T", "of the server's series (none)")
    add("--goodput", _limits, "METRIC:X", "limits, for treeplay's own result", **many)

    add_argument = parser.add_argument_group("accepted, since they change no load").add_argument
    named: dict[str, Any] = {"action": _Named, "default": SUPPRESS, "metavar": "X"}
    add_argument(*_NO_EFFECT_SWITCHES, dest="ignored", nargs=0, help="no effect", **named)
    add_argument(*_NO_EFFECT, dest="ignored", nargs="+", help="no effect", **named)
    add_argument(*_NO_OUTPUT, dest="unwritten", nargs="*", help="its output is not made", **named)


def refuse_known_flags(argv: list[str]) -> None:
    """With a reason. The parser refuses any other flag that it lacks, without one."""
    for flag in (word.partition("=")[0] for word in argv):
        for pattern, why in _REFUSED.items():
            if re.fullmatch(pattern, flag):
                raise InputError(f"{flag} would change the load, and cannot be honoured; {why}")


def _seconds(text: str) -> float:
    return NO_LIMIT_S if text.lower() == "inf" else min(values.duration(text), NO_LIMIT_S)


def _word(text: str) -> str:
    return text.lower().replace("-", "_")


def _only(allowed: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if _word(text).removesuffix(".0") != allowed:
            raise ArgumentTypeError(f"{text!r} would change the load; only {allowed} is honoured")
        return allowed

    return parse


def _prefix(text: str) -> str:
    name = re.sub(r"\.(jsonl?|csv)$", "", text)
    if not name or "/" in name:
        raise ArgumentTypeError("give a name, and the folder with --artifact-dir")
    return name


def _pairs(text: str) -> dict[str, Any]:
    """From JSON, or from K:V,K:V. The text is never repeated: it may hold a key."""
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
    try:
        return list(values.body_fields(orjson.dumps(fields).decode()).items())
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{str(error).partition(';')[0]}; leave it out") from None
    except orjson.JSONEncodeError as error:
        raise ArgumentTypeError(f"it cannot be sent as JSON: {error}") from None


def _typed(text: str) -> Any:
    words = {"true": True, "false": False, "none": None, "null": None}
    if re.fullmatch(r"-?(0|[1-9][0-9]*)", text):
        return int(text)
    if re.fullmatch(r"-?([0-9]+\.[0-9]*|\.[0-9]+)", text):
        return float(text)
    return words.get(text.lower(), text)


def _limits(text: str) -> list[tuple[str, float]]:
    ours = {
        "time_to_first_token": "ttft_ms",
        "inter_token_latency": "tpot_ms",
        "request_latency": "e2e_ms",
        "output_token_throughput_per_user": "tok_s_user",
    }
    pairs = [part.partition(":") for part in text.split()]
    if not all(name in ours for name, _, _ in pairs):
        raise ArgumentTypeError(f"write METRIC:X, with one of {', '.join(ours)}")
    return [limit for name, _, x in pairs for limit in values.limits(f"{ours[name]}={x}")]
