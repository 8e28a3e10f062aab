"""`treeplay sim` serves the simulator."""

import argparse
import math
import re
from dataclasses import replace
from typing import Any

import orjson

from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen
from treeplay.errors import InputError
from treeplay.option import build, options_of
from treeplay.sim.faults import FAULT_KINDS, Fault, FaultPlan
from treeplay.sim.settings import EngineSettings, Speed, check_engine
from treeplay.values import count, duration, fraction, key_value, utf8

_DESCRIPTION = """\
Serve a simulated SGLang, with no model or GPU. It prints "listening on URL" when it is ready."""
_EXAMPLES = """\
  treeplay sim
  treeplay sim --ttft-ms 50 --step-ms 10             # fixed, known timing
  treeplay sim --max-total-tokens 1.5M --enable-hierarchical-cache
  treeplay sim --enable-dp-attention --step-ms-per-mtok 4 --start-jitter 0.3%
  treeplay sim --fault cut=2% --fault http503@10s-20s --fault restart@1m

routes:
  /v1/chat/completions, /v1/completions, /v1/messages, /v1/responses, /v1/models, /v1/loads,
  /metrics, /server_info, /model_info, /tokenize, /flush_cache, /health and /sim/stats.
  With --prefill-ranks, also /workers and /readiness, and each side's own routes under /prefill
  and /decode.
  In /sim/stats, "received" is "in_flight" plus the sum of "outcomes": ok, bad_request,
  queue_full, disconnected, or a kind of fault.
  X-Data-Parallel-Rank names a rank, and X-SMG-Routing-Key or X-Correlation-ID picks one.
  A request with no output limit gets 128 tokens.

faults:
""" + "\n".join(f"  {kind:<11}{effect}" for kind, effect in FAULT_KINDS.items())


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    settings = build(EngineSettings, vars(args))
    speed = build(Speed, vars(args))
    settings = replace(settings, enable_cache_report=args.usage, enable_metrics=args.metrics)
    if args.instant:
        speed = replace(speed, ttft_ms=0, step_ms=0)
    check_engine(settings, speed)
    if args.port > 65535:
        raise InputError("--port must be at most 65535")

    import uvloop

    from treeplay.sim.generation import GenerationHandler
    from treeplay.sim.server import ServerOptions, serve

    generation = GenerationHandler(settings, speed, FaultPlan(args.fault, settings.random_seed))
    flags = {key: _flag_value(value) for key, value in args.server_flag}
    front = ServerOptions(
        args.host, args.port, args.server_version, flags, args.api_key, args.exit_with_stdin
    )
    return uvloop.run(serve(generation, front, lambda url: screen.show(f"listening on {url}")))


def build_parser() -> Parser:
    parser = Parser("treeplay sim", _DESCRIPTION, _EXAMPLES)
    add = parser.group("HTTP server").add_argument
    add(
        "--host",
        type=utf8,
        default="127.0.0.1",
        help="the address to listen on (default: %(default)s)",
    )
    add(
        "--port",
        type=count,
        default=30000,
        help="the port to listen on; 0 picks a free one (default: %(default)s)",
    )
    add("--api-key", type=utf8, metavar="KEY", help="reject requests that lack this API key")
    add("--exit-with-stdin", action="store_true", help="exit when standard input closes")

    parser.add_options(options_of(EngineSettings, Speed).values())

    add = parser.group("regressions and faults").add_argument
    add("--instant", action="store_true", help="answer every request as fast as possible")
    add(
        "--no-cache-report",
        dest="usage",
        action="store_false",
        help="leave the cached tokens out of each reply's usage",
    )
    add("--no-metrics", dest="metrics", action="store_false", help="do not serve the /metrics page")
    add(
        "--server-version",
        type=utf8,
        default="0.5.23+sim",
        metavar="TEXT",
        help="the version to report in /server_info (default: %(default)s)",
    )
    add(
        "--server-flag",
        type=key_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a server flag to report in /server_info; may be repeated",
    )
    add(
        "--fault",
        type=_parse_fault,
        action="append",
        default=[],
        metavar="KIND[=FRACTION][@FROM[-TO]]",
        help="inject a fault into a fraction of the requests (all, if none is given), between two "
        "times that count from the first request; may be repeated",
    )
    return parser


def _parse_fault(text: str) -> Fault:
    match = re.fullmatch(r"(\w+)(?:=([^@]+))?(?:@([^-]+)(?:-(.+))?)?", text)
    if not match or match[1] not in FAULT_KINDS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a fault such as cut=2% or death@30s; "
            f"the kinds are {', '.join(FAULT_KINDS)}"
        )
    kind, share, start, end = match.groups()
    start_s = duration(start or "0")
    end_s = duration(end) if end else math.inf
    if end_s <= start_s:
        raise argparse.ArgumentTypeError(f"{text!r} ends before it starts")
    return Fault(kind, fraction(share) if share else None, start_s, end_s)


def _flag_value(text: str) -> Any:
    """Parse the text as JSON, or as Python's True, False or None. Return other text unchanged."""
    try:
        return orjson.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except orjson.JSONDecodeError:
        return text
