"""`treeplay plan`: predict the prefix-hit rate by cache size and concurrency."""

import argparse
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from treeplay.cli import screen
from treeplay.cli.parser import Parser, count, duration, listed, number, positive
from treeplay.cli.sim import SETTINGS_FLAGS, SPEED_FLAGS, add_flags, check_engine
from treeplay.errors import InputError
from treeplay.experiments.plan.assumptions import COLLAPSE_LOSS, short
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed

Plan = dict[str, Any]

_DESCRIPTION = """\
Predict the prefix-hit rate of a trace by cache size and concurrency, with no server.
Sizes are in tokens, for each data-parallel rank."""
_EXAMPLES = """\
  treeplay plan agents.jsonl
  treeplay plan agents.jsonl --conc 64,128 --dp-size 8 --page-size 64 --out plans/b200
  treeplay plan agents.jsonl --conc 32 --max-total-tokens 1M,2M --host-tokens 0,4M,8M"""

_WINDOW_S, _WINDOW_REQUESTS = 600.0, 4000
_NO_TIMEOUT_S = 1e9
_WORKLOAD = ("time_scale", "tree_idle_cap", "seed", "max_traces", "max_context", "block_size")
_ENGINE = ("dp_size", "page_size", "max_running_requests", "chunked_prefill_size")
_SPEED = ("prefill_tok_s", "host_load_tok_s", "step_ms", "step_ms_per_request", "accept_length")
_FILES = ("plan.json", "plan.html")
_BAR_WIDTH = 40
_WIDTH = 100


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse(argv)
    if args.like:
        from treeplay.experiments.plan.speeds import speeds_like

        parser.set_defaults(**speeds_like(args.like))
        args = parser.parse(argv)
    if bool(args.trace) == bool(args.path):
        parser.error("name one trace")
    sizes = args.max_total_tokens
    smallest = min(sizes or [args.page_size])
    engine = EngineSettings(**_picked(args, _ENGINE), max_total_tokens=smallest)
    speed = Speed(**_picked(args, _SPEED))
    check_engine(engine, speed)
    if any(0 < ratio <= 1 for ratio in args.hicache_ratio):
        parser.error("--hicache-ratio must be more than 1, or 0 for no host tier")
    if args.out and any((args.out / name).exists() for name in _FILES):
        raise InputError(f"{args.out} already holds a plan; choose another --out")

    from treeplay.experiments.plan.planner import Host, Planner

    hosts = [Host(tokens=tokens) for tokens in args.host_tokens or ()]
    hosts = list(dict.fromkeys(hosts or map(Host, args.hicache_ratio)))
    planner = Planner(_settings(args), engine, speed, args.template_tokens)
    plan = planner.plan(sorted(set(args.conc)), sizes, hosts, screen.note)
    if args.json:
        screen.show_json(plan)
    else:
        screen.show("\n".join(_lines(plan)))
    if args.out:
        _save(plan, args.out)
    return 0


def _parser() -> Parser:
    parser = Parser("treeplay plan", _DESCRIPTION, _EXAMPLES)
    parser.usage = "treeplay plan TRACE [flags]"
    size, sizes = positive(count), listed(positive(count))
    add = parser.add_argument
    add("path", nargs="?", metavar="TRACE", help="a file, a folder, - or a Hugging Face dataset")
    add("--trace", metavar="PATH", help="the same")
    add("--json", action="store_true", help="print the plan as JSON")
    add("--out", type=Path, metavar="DIR", help="also write plan.json and plan.html there")

    group = parser.add_argument_group("what to try (each takes a list)")
    add = group.add_argument
    add("--conc", type=sizes, default="8,32,128", metavar="N", help="live trees (%(default)s)")
    device = ("--max-total-tokens", "--device-tokens")
    add(*device, type=sizes, metavar="N", help="the device tier (a range that suits the trace)")
    add = group.add_mutually_exclusive_group().add_argument
    ratios = listed(number)
    add("--hicache-ratio", type=ratios, default="0,2", metavar="X", help="host tier; 0: none (0,2)")
    add("--host-tokens", type=listed(count), metavar="N", help="instead, its size")

    group = parser.add_argument_group("the load, as in a run")
    add = group.add_mutually_exclusive_group().add_argument
    window = f"the window ({_WINDOW_S:g} s or {_WINDOW_REQUESTS:,} requests, whichever ends first)"
    add("--duration", type=positive(duration), metavar="T", help=window)
    add("--once", action="store_true", help="instead, play each trace once, start to end")
    add = group.add_argument
    add("--time-scale", type=number, metavar="X", help="multiplies recorded delays")
    add("--tree-idle-cap", type=duration, metavar="T", help="longest pause of a tree (300; 0 off)")
    add("--seed", type=count, metavar="N", help="fixes start points and routing keys (42)")
    add("--max-traces", type=size, metavar="N", help="use only the first N that fit")
    add("--max-context", type=count, metavar="N", help="leave out longer traces")
    add("--block-size", type=size, metavar="N", help="for traces that declare none")

    add = parser.add_argument_group("the server").add_argument
    as_sglang = asdict(EngineSettings(dp_size=1, page_size=1))
    add_flags(add, {name: SETTINGS_FLAGS[name] for name in _ENGINE}, as_sglang)
    add("--template-tokens", type=count, default=5, metavar="N", help="added to a message (5)")
    add("--no-affinity", action="store_true", help="the router ignores routing keys")
    add("--like", type=Path, metavar="RUN", help="take the speeds below from a run on your server")
    add_flags(add, {name: SPEED_FLAGS[name] for name in _SPEED}, asdict(Speed()))
    return parser


def _picked(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _settings(args: argparse.Namespace) -> Settings:
    return Settings(
        trace=args.trace or args.path,
        once=args.once,
        duration=None if args.once else args.duration or _WINDOW_S,
        requests=None if args.once or args.duration else _WINDOW_REQUESTS,
        routing_header=() if args.no_affinity else Settings.routing_header,
        warmup_timeout=_NO_TIMEOUT_S,
        **_picked(args, _WORKLOAD),
    )


def _save(plan: Plan, out: Path) -> None:
    from treeplay.reports.html.plan import plan_page
    from treeplay.store.folder import replace_file, to_json

    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, content in zip(_FILES, (to_json(plan), plan_page(plan)), strict=True):
            replace_file(out / name, content)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}; change --out") from None
    screen.note(f"wrote {out / _FILES[-1]}")


def _lines(plan: Plan) -> Iterator[str]:
    yield "Prefix hit by device tokens on each rank (SIMULATED)"
    for host, curves in groupby(plan["curves"], lambda curve: curve["host"]):
        yield f"\n{host}\n{_table(list(curves))}"
    yield f"\nThe hit collapses at the size that loses {COLLAPSE_LOSS:.0%} of the unlimited hits."
    if any(point["traces_left_out"] for curve in plan["curves"] for point in curve["points"]):
        yield "* Traces too long for the device or --max-context are left out, as in a run."
    busiest = max(curve["conc"] for curve in plan["curves"])
    for curve in plan["curves"]:
        if curve["conc"] == busiest:
            yield f"\nconc {busiest}, {curve['host']}: # device, + host, . short of the ideal"
            yield screen.table([_bar(point) for point in curve["points"]], left_columns=0)
    for title in ("assumptions", "omissions", "warnings"):
        yield from [f"\n{title}"] if plan[title] else []
        for line in plan[title]:
            yield textwrap.fill(line, _WIDTH, initial_indent="- ", subsequent_indent="  ")


def _table(curves: list[Plan]) -> str:
    sizes = [short(point["device_tokens"]) + " " for point in curves[0]["points"]]
    rows = [["conc", *sizes, "unlimited", "collapses"]]
    for curve in curves:
        points = curve["points"]
        cells = [_percent(p["rate"]) + ("*" if p["traces_left_out"] else " ") for p in points]
        unlimited = _percent(curve["unlimited"]["rate"])
        rows.append([str(curve["conc"]), *cells, unlimited, curve["collapse"]])
        if points[0]["host_tokens"]:
            from_host = [_percent(p["by_tier"] and p["by_tier"]["host"]) + " " for p in points]
            rows.append(["  from host", *from_host, "", ""])
    return screen.table(rows)


def _bar(point: Plan) -> list[str]:
    bar = ""
    if point["by_tier"]:
        ends = (point["by_tier"]["device"], point["rate"], point["ideal"])
        for mark, share in zip("#+.", ends, strict=True):
            bar = bar.ljust(round(share * _BAR_WIDTH), mark)
    return [short(point["device_tokens"]), f"|{bar:{_BAR_WIDTH}}|", _percent(point["rate"])]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
