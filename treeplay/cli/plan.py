"""`treeplay plan`: predict the prefix-hit rate by cache size and concurrency."""

from dataclasses import replace
from pathlib import Path

from treeplay.cli import screen
from treeplay.cli.parser import Parser
from treeplay.experiments.plan.assumptions import AS_SGLANG, WINDOW_REQUESTS, WINDOW_S
from treeplay.option import options_of
from treeplay.reports.terminal.plan import plan_text
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.values import count, duration, listed, number, positive

_DESCRIPTION = """\
Predict the prefix-hit rate of a trace by cache size and concurrency, with no server.
Sizes are in tokens, for each data-parallel rank."""
_EXAMPLES = """\
  treeplay plan agents.jsonl
  treeplay plan agents.jsonl --conc 64,128 --dp-size 8 --page-size 64 --out plans/b200
  treeplay plan agents.jsonl --conc 32 --max-total-tokens 1M,2M --host-tokens 0,4M,8M"""

_WORKLOAD = ("time_scale", "tree_idle_cap", "seed", "max_traces", "max_context", "block_size")
_SERVER = (
    *("dp_size", "page_size", "max_running_requests", "chunked_prefill_size", "prefill_tok_s"),
    *("host_load_tok_s", "step_ms", "step_ms_per_request", "accept_length"),
)


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse(argv)
    if bool(args.trace) == bool(args.path):
        parser.error("name one trace")
    if any(0 < ratio <= 1 for ratio in args.hicache_ratio):
        parser.error("--hicache-ratio must be more than 1, or 0 for no host tier")

    from treeplay.experiments.plan.options import make_plan, save_plan

    plan = make_plan(vars(args) | {"trace": args.trace or args.path}, screen.note)
    screen.answer(args.json, plan, plan_text)
    if args.out:
        screen.note(f"wrote {save_plan(plan, args.out)}")
    return 0


def build_parser() -> Parser:
    parser = Parser("treeplay plan", _DESCRIPTION, _EXAMPLES)
    parser.usage = "treeplay plan TRACE [flags]"
    sizes = listed(positive(count))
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
    window = f"the window ({WINDOW_S:g} s or {WINDOW_REQUESTS:,} requests, whichever ends first)"
    add("--duration", type=positive(duration), metavar="T", help=window)
    add("--once", action="store_true", help="instead, play each trace once, start to end")
    options = options_of(Settings, EngineSettings, Speed)
    options |= {name: replace(options[name], default=n) for name, n in AS_SGLANG.items()}
    parser.add_options((options[name] for name in _WORKLOAD), "what to send, as in a run")
    parser.add_options(options[name] for name in _SERVER)
    add = parser.add_argument_group("more about the server").add_argument
    add("--template-tokens", type=count, default=5, metavar="N", help="added to a message (5)")
    add("--no-affinity", action="store_true", help="the router ignores routing keys")
    add("--like", type=Path, metavar="RUN", help="take the speeds from a run on your server")
    return parser
