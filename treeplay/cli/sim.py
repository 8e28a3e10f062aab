"""treeplay sim: serve the simulator."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from typing import Any

import orjson

from treeplay.cli import screen
from treeplay.cli.parser import Parser, count, duration, fraction, key_value, number, positive
from treeplay.errors import InputError
from treeplay.sim.faults import KINDS, Fault, FaultPlan
from treeplay.sim.settings import EngineSettings, Speed

_EXAMPLES = """\
  treeplay sim
  treeplay sim --ttft-ms 50 --step-ms 10             known timing
  treeplay sim --max-total-tokens 1.5M --enable-hierarchical-cache
  treeplay sim --fault cut=2% --fault http503@10s-20s --fault restart@1m

faults:
""" + "\n".join(f"  {kind:<11}{effect}" for kind, effect in KINDS.items())

# By field: the kind of value that its flag takes (None for a switch), and its help.
_Flags = dict[str, tuple[Callable[[str], Any] | None, str]]
SETTINGS_FLAGS: _Flags = {
    "served_model_name": (str, "the model's name"),
    "context_length": (positive(count), "most tokens of prompt and output"),
    "dp_size": (positive(count), "data-parallel ranks"),
    "max_total_tokens": (positive(count), "KV pool on the device"),
    "page_size": (positive(count), "hits are rounded down to this many tokens"),
    "disable_radix_cache": (None, "no prefix cache"),
    "enable_hierarchical_cache": (None, "add a host tier"),
    "hicache_ratio": (positive(number), "size of the host tier, in KV pools"),
    "max_running_requests": (positive(count), "largest batch"),
    "max_queued_requests": (positive(count), "longest queue; no limit unless set"),
    "chunked_prefill_size": (positive(count), "most tokens in a prefill pass"),
    "stream_interval": (positive(count), "about this many tokens a chunk"),
    "random_seed": (count, "fixes jitter and faults"),
}
SPEED_FLAGS: _Flags = {
    "step_ms": (number, "base time of a forward pass"),
    "step_ms_per_request": (number, "added to a decode step for each request in it"),
    "step_jitter": (fraction, "standard deviation of a pass, such as 5%%"),
    "prefill_tok_s": (positive(number), "uncached tokens a second, on each rank"),
    "host_load_tok_s": (positive(number), "tokens a second from the host tier"),
    "accept_length": (number, "mean tokens a step; 1 turns speculation off"),
    "ttft_ms": (number, "known timing: this TTFT, then --step-ms a step, at any load"),
}


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    settings = EngineSettings(
        **{field.name: getattr(args, field.name) for field in fields(EngineSettings)}
    )
    speed = Speed(**{field.name: getattr(args, field.name) for field in fields(Speed)})
    if args.instant:
        speed = replace(speed, ttft_ms=0, step_ms=0)
    check_engine(settings, speed)
    if args.port > 65535:
        raise InputError("--port must be at most 65535")

    import uvloop

    from treeplay.sim.generation import Generation
    from treeplay.sim.server import Front, serve

    generation = Generation(settings, speed, FaultPlan(args.fault, settings.random_seed))
    flags = {key: _flag_value(value) for key, value in args.server_flag}
    front = Front(
        args.host, args.port, args.server_version, flags, args.api_key, args.exit_with_stdin
    )
    return uvloop.run(serve(generation, front, lambda url: screen.show(f"listening on {url}")))


def _parser() -> Parser:
    parser = Parser("treeplay sim", "Serve a simulated SGLang, with no model.", _EXAMPLES)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="default %(default)s")
    add("--port", type=count, default=30000, help="default %(default)s; 0 picks a free one")
    add("--api-key", metavar="KEY", help="require this key")
    add("--exit-with-stdin", action="store_true", help="exit when standard input closes")

    add = parser.add_argument_group("server, by SGLang's flags (sizes are per rank)").add_argument
    add_flags(add, SETTINGS_FLAGS, asdict(EngineSettings()))
    for switch, what in (("cache_report", "cached tokens in usage"), ("metrics", "/metrics")):
        flag = f"--no-{switch.replace('_', '-')}"
        add(flag, dest=f"enable_{switch}", action="store_false", help=f"leave out {what}")

    add = parser.add_argument_group("speed").add_argument
    add_flags(add, SPEED_FLAGS, asdict(Speed()))
    add("--instant", action="store_true", help="answer as fast as possible")

    add = parser.add_argument_group("rehearsing regressions and faults").add_argument
    add("--server-version", default="0.5.23+sim", metavar="TEXT", help="shown in /server_info")
    add(
        "--server-flag",
        type=key_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="add a flag to /server_info; may repeat",
    )
    add(
        "--fault",
        type=_fault,
        action="append",
        default=[],
        metavar="KIND[=SHARE][@FROM[-TO]]",
        help="fail a share of requests (default all), in a time from the first one; may repeat",
    )
    return parser


def add_flags(add: Callable[..., object], flags: _Flags, defaults: dict[str, Any]) -> None:
    for name, (kind, text) in flags.items():
        flag, default = f"--{name.replace('_', '-')}", defaults[name]
        if kind is None:
            add(flag, action="store_true", help=text)
        else:
            text += f" (default {default})" if default else ""
            add(flag, type=kind, default=default, metavar="NAME" if kind is str else "N", help=text)


def check_engine(settings: EngineSettings, speed: Speed) -> None:
    for broken, remedy in (
        (settings.dp_size > 1024, "--dp-size must be at most 1024"),
        (not 1 <= speed.accept_length <= 64, "--accept-length must be from 1 to 64"),
        (settings.hicache_ratio <= 1, "--hicache-ratio must be more than 1"),
        (settings.max_total_tokens < settings.page_size, "--max-total-tokens must hold a page"),
    ):
        if broken:
            raise InputError(remedy)


def _fault(text: str) -> Fault:
    found = re.fullmatch(r"(\w+)(?:=([^@]+))?(?:@([^-]+)(?:-(.+))?)?", text)
    if not found or found[1] not in KINDS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a fault such as cut=2% or death@30s; the kinds are {', '.join(KINDS)}"
        )
    kind, share, start, end = found.groups()
    start_s, end_s = duration(start or "0"), duration(end) if end else math.inf
    if end_s <= start_s:
        raise argparse.ArgumentTypeError(f"{text!r} ends before it starts")
    return Fault(kind, fraction(share) if share else None, start_s, end_s)


def _flag_value(text: str) -> Any:
    """JSON where it is JSON, with Python's spelling of its three words; else the text."""
    try:
        return orjson.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except orjson.JSONDecodeError:
        return text
