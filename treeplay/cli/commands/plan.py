"""`treeplay plan` predicts the prefix hit rate and the speed by cache size and concurrency.

A flag that is not given is None or absent in the parsed arguments, so that --like can fill it in.
"""

from argparse import BooleanOptionalAction
from dataclasses import replace
from pathlib import Path

from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen
from treeplay.experiments.plan.inputs import SGLANG_DEFAULTS, WINDOW_REQUESTS, WINDOW_S
from treeplay.option import options_of
from treeplay.reports.terminal.plan import plan_text
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.values import (
    byte_count,
    count,
    duration,
    gigabytes,
    listed,
    number,
    positive,
    tokens_or_bytes,
)

_DESCRIPTION = """\
Predict the prefix hit rate, tok/s, TTFT and TPOT of a trace by cache size and concurrency, with no
server. Sizes are in tokens per DP rank, or in bytes per GPU, such as 40GB.
With --like, every flag that is not given is taken from that run."""
_EXAMPLES = """\
  treeplay plan agents.jsonl
  treeplay plan agents.jsonl --like runs/today --max-total-tokens 20GB,40GB --hicache-size 0,200
  treeplay plan --like runs/today --conc 32,512 --slo ttft=5s,tok_s_user=30 --gpu-price 2.5
  treeplay plan agents.jsonl --conc 64,128 --dp-size 8 --page-size 64 --out plans/b200
  treeplay plan agents.jsonl --conc 32 --max-total-tokens 1M,2M --host-tokens 0,4M,8M"""

_WORKLOAD_OPTIONS = (
    *("time_scale", "tree_idle_cap", "seed", "max_traces", "max_context", "max_output"),
    *("block_size", "column", "start_range", "grace"),
)
# These switches also get a --no- form, which overrides the run of --like.
_TOGGLES = ("enable_dp_attention", "disable_radix_cache")
_SERVER_OPTIONS = (
    *("dp_size", "page_size", "max_running_requests", "chunked_prefill_size"),
    *("context_length", "hicache_write_policy", *_TOGGLES),
    *("step_ms", "step_ms_per_request", "step_ms_per_mtok", "step_ms_per_longest_mtok"),
    *("accept_length", "prefill_tok_s", "prefill_halves_at", "prefill_pass_ms"),
    *("prefill_launch_ms", "prefill_us_per_hit_token", "host_load_tok_s"),
    *("front_us_per_prompt_token", "front_us_per_token", "front_delay_ms", "tokenizer_threads"),
)


def build_parser() -> Parser:
    parser = Parser("treeplay plan", _DESCRIPTION, _EXAMPLES, "treeplay plan TRACE [flags]")
    add = parser.add_argument
    add(
        "path",
        nargs="?",
        metavar="TRACE",
        help="the traces to plan for: a file, a folder, - for standard input, or hf:ORG/NAME",
    )
    add("--trace", metavar="PATH", help="the traces to plan for, as an alternative to TRACE")
    add(
        "--like",
        type=Path,
        metavar="RUN",
        help="take the server's settings, its speeds and the load from this run or calibration",
    )
    add("--json", action="store_true", help="print the plan as JSON")
    add("--out", type=Path, metavar="DIR", help="also write plan.json and plan.html to this folder")
    _add_grid_flags(parser)
    _add_workload_flags(parser)
    _add_server_flags(parser)
    _add_sizing_flags(parser)
    return parser


def _add_grid_flags(parser: Parser) -> None:
    group = parser.group("concurrencies and cache sizes")
    group.add_argument(
        "--conc",
        type=listed(positive(count)),
        metavar="N[,N...]",
        help="the numbers of concurrent sessions to try (default: 8,32,128)",
    )
    group.add_argument(
        "--max-total-tokens",
        "--device-tokens",
        type=listed(positive(tokens_or_bytes)),
        metavar="SIZE[,SIZE...]",
        help="the sizes of the KV cache on the device to try, in tokens or bytes (default: a range "
        "that suits the trace)",
    )
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--hicache-ratio",
        type=listed(number),
        metavar="RATIO[,RATIO...]",
        help="the sizes of the host tier to try, as multiples of the device's KV cache; 0 means no "
        "host tier (default: 0,2)",
    )
    add(
        "--host-tokens",
        type=listed(tokens_or_bytes),
        metavar="SIZE[,SIZE...]",
        help="the sizes of the host tier to try, in tokens or bytes",
    )
    add(
        "--hicache-size",
        type=listed(gigabytes),
        metavar="GB[,GB...]",
        help="the sizes of the host tier to try, in GB",
    )


def _add_workload_flags(parser: Parser) -> None:
    title = "workload"
    add = parser.group(title).add_mutually_exclusive_group().add_argument
    add(
        "--duration",
        type=positive(duration),
        metavar="DURATION",
        help=f"the length of the simulated measurement window (default: {WINDOW_S:g} s or "
        f"{WINDOW_REQUESTS:,} requests, whichever ends first)",
    )
    add(
        "--once",
        action="store_true",
        default=None,
        help="replay each trace once from start to end, rather than for --duration",
    )
    options = options_of(Settings)
    parser.add_options((options[name] for name in _WORKLOAD_OPTIONS), title)


def _add_server_flags(parser: Parser) -> None:
    options = options_of(EngineSettings, Speed)
    for name, default in {**SGLANG_DEFAULTS, "context_length": None}.items():
        options[name] = replace(options[name], default=default)
    for name in _TOGGLES:
        options[name] = replace(options[name], kind="toggle")
    parser.add_options(options[name] for name in _SERVER_OPTIONS)

    add = parser.group("model and router").add_argument
    add(
        "--kv-bytes-per-token",
        type=positive(byte_count),
        metavar="BYTES",
        help="the KV cache that one token takes on one GPU, which sizes in bytes or GB need",
    )
    add(
        "--template-tokens",
        type=count,
        metavar="TOKENS",
        help="the tokens that the chat template adds to each message (default: 5)",
    )
    add(
        "--affinity",
        action=BooleanOptionalAction,
        help="the router keeps each agent on one DP rank, by its routing key (default: on)",
    )


def _add_sizing_flags(parser: Parser) -> None:
    options = options_of(Settings)
    helps = {
        "slo": "find the most sessions that meet these limits at each cache size, between the "
        "lowest and the highest --conc, such as ttft_p90=2s,tok_s_user_p90=30",
        "gpus": "the number of GPUs of the whole server, for the sessions per GPU and the cost",
        "gpu_price": "the cost of one GPU for an hour, in any currency, for the cost of a million "
        "tokens and of a session-hour within the SLO",
    }
    parser.add_options((replace(options[name], help=helps[name]) for name in helps), "sizing")


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse(argv)
    trace = args.trace or args.path
    if (args.trace and args.path) or not (trace or args.like):
        parser.error("name one trace")

    from treeplay.experiments.plan.options import make_plan, save_plan

    flags = vars(args) | {"trace": trace}
    given = {name: value for name, value in flags.items() if value is not None}
    plan = make_plan(given, screen.note)
    screen.show_answer(args.json, plan, plan_text)
    if args.out:
        screen.note(f"wrote {save_plan(plan, args.out)}")
    return 0
