"""`treeplay plan`: predict the prefix hit and the speed by cache size and concurrency."""

from argparse import BooleanOptionalAction
from dataclasses import replace
from pathlib import Path

from treeplay.cli import screen
from treeplay.cli.parser import Parser
from treeplay.experiments.plan.assumptions import AS_SGLANG, WINDOW_REQUESTS, WINDOW_S
from treeplay.experiments.plan.sizes import byte_count, gigabytes, tokens_or_bytes
from treeplay.option import options_of
from treeplay.reports.terminal.plan import plan_text
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.values import count, duration, listed, number, positive

_DESCRIPTION = """\
Predict the prefix hit, tok/s, TTFT and TPOT of a trace by cache size and concurrency, with no
server. Sizes are in tokens for each data-parallel rank, or in bytes for each GPU, as in 40GB.
With --like, whatever is not given comes from that run."""
_EXAMPLES = """\
  treeplay plan agents.jsonl
  treeplay plan agents.jsonl --like runs/today --max-total-tokens 20GB,40GB --hicache-size 0,200
  treeplay plan agents.jsonl --conc 64,128 --dp-size 8 --page-size 64 --out plans/b200
  treeplay plan agents.jsonl --conc 32 --max-total-tokens 1M,2M --host-tokens 0,4M,8M"""

_WORKLOAD = (
    *("time_scale", "tree_idle_cap", "seed", "max_traces", "max_context", "max_output"),
    *("block_size", "column", "start_range", "grace"),
)
_SWITCHES = ("enable_dp_attention", "disable_radix_cache")
_SERVER = (
    *("dp_size", "page_size", "max_running_requests", "chunked_prefill_size"),
    *("context_length", "hicache_write_policy", *_SWITCHES),
    *("step_ms", "step_ms_per_request", "step_ms_per_mtok", "step_ms_per_longest_mtok"),
    *("accept_length", "prefill_tok_s", "prefill_halves_at", "prefill_pass_ms"),
    *("prefill_launch_ms", "prefill_us_per_hit_token", "host_load_tok_s"),
    *("front_us_per_prompt_token", "front_us_per_token", "front_delay_ms", "tokenizer_threads"),
)


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse(argv)
    trace = args.trace or args.path
    if (args.trace and args.path) or not (trace or args.like):
        parser.error("name one trace")

    from treeplay.experiments.plan.options import make_plan, save_plan

    values = vars(args) | {"trace": trace}
    plan = make_plan({k: v for k, v in values.items() if v is not None}, screen.note)
    screen.answer(args.json, plan, plan_text)
    if args.out:
        screen.note(f"wrote {save_plan(plan, args.out)}")
    return 0


def build_parser() -> Parser:
    """A flag that is not given is None or absent, so that --like can fill it in."""
    parser = Parser("treeplay plan", _DESCRIPTION, _EXAMPLES)
    parser.usage = "treeplay plan TRACE [flags]"
    add = parser.add_argument
    add("path", nargs="?", metavar="TRACE", help="a file, a folder, - or a Hugging Face dataset")
    add("--trace", metavar="PATH", help="the same")
    like = "a run or a calibration, whose server, speeds and load are the defaults"
    add("--like", type=Path, metavar="RUN", help=like)
    add("--json", action="store_true", help="print the plan as JSON")
    add("--out", type=Path, metavar="DIR", help="also write plan.json and plan.html there")

    group = parser.add_argument_group("what to try (each takes a list)")
    add = group.add_argument
    add("--conc", type=listed(positive(count)), metavar="N", help="live trees (8,32,128)")
    device, sizes = ("--max-total-tokens", "--device-tokens"), listed(positive(tokens_or_bytes))
    add(*device, type=sizes, metavar="N", help="the device tier (a range that suits the trace)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--hicache-ratio", type=listed(number), metavar="X", help="host tier; 0: none (0,2)")
    add("--host-tokens", type=listed(tokens_or_bytes), metavar="N", help="instead, its size")
    add("--hicache-size", type=listed(gigabytes), metavar="GB", help="the same, in GB")

    group = parser.add_argument_group("the load, as in a run")
    add = group.add_mutually_exclusive_group().add_argument
    window = f"the window ({WINDOW_S:g} s or {WINDOW_REQUESTS:,} requests, whichever ends first)"
    add("--duration", type=positive(duration), metavar="T", help=window)
    once = "instead, play each trace once, start to end"
    add("--once", action="store_true", default=None, help=once)
    options = options_of(Settings, EngineSettings, Speed)
    options |= {name: replace(options[name], default=n) for name, n in AS_SGLANG.items()}
    options["context_length"] = replace(options["context_length"], default=None)
    options |= {name: replace(options[name], kind="toggle") for name in _SWITCHES}
    parser.add_options((options[name] for name in _WORKLOAD), "what to send, as in a run")
    parser.add_options(options[name] for name in _SERVER)
    add = parser.add_argument_group("more about the server").add_argument
    token = "of KV cache on one GPU, for sizes in GB"
    add("--kv-bytes-per-token", type=positive(byte_count), metavar="N", help=token)
    add("--template-tokens", type=count, metavar="N", help="added to a message (5)")
    affinity = "the router keeps each agent on a rank, by its routing key (it does)"
    add("--affinity", action=BooleanOptionalAction, help=affinity)
    return parser
