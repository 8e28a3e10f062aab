"""`treeplay inspect` checks every trace of a set, and describes the set."""

from msgspec.structs import astuple

from treeplay.cli.commands.trace_flags import add_source_flags, source_of
from treeplay.cli.parser import Parser
from treeplay.cli.terminal import screen
from treeplay.cli.terminal.problems import problem_printer
from treeplay.errors import InputError
from treeplay.reports.text import printable_line, table
from treeplay.traces.inspection.break_costs import CAUSE_DESCRIPTIONS
from treeplay.traces.inspection.survey import Quantities, QuantitySpread, Survey, survey
from treeplay.traces.model import NoValidTrace, Skipped
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.trace_set import TraceSet, no_valid_trace_error
from treeplay.values import count_of

_DESCRIPTION = """\
Check every trace of a set, and describe the set: its sessions, lengths and pauses, its ideal
prefix hit rate, and what breaks its prefixes."""
_EXAMPLES = """\
  treeplay inspect examples/agentic.jsonl
  treeplay inspect ~/.claude/projects
  treeplay inspect usage.csv --column input=ctx --column time=at:ms --json
  treeplay inspect traces.jsonl.zst --draw trace_0007"""
_QUANTITY_LABELS = Quantities(
    session_requests="requests per session",
    session_subagents="subagents per session",
    depth="depth of subagents",
    fan_out="subagents per spawning request",
    session_s="session length, s",
    peak_context_tokens="peak context, tokens",
    input_tokens="input tokens",
    output_tokens="output tokens",
    think_s="think time, s",
)


def build_parser() -> Parser:
    parser = Parser("treeplay inspect", _DESCRIPTION, _EXAMPLES)
    add_source_flags(parser)
    add = parser.add_argument
    add(
        "--draw",
        metavar="ID",
        help="draw the session tree of the trace with this id (default: the first trace with "
        "subagents)",
    )
    add("--show-text", action="store_true", help="quote the prompt text at which a prefix broke")
    add("--json", action="store_true", help="print the description as JSON")
    return parser


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse(argv)
    options = ReadOptions(block_size=args.block_size, columns=dict(args.column), finds_breaks=True)
    trace_set = TraceSet(source_of(parser, args), options)
    problems: list[Skipped] = []
    try:
        summary = survey(trace_set, args.draw, problems, args.show_text)
        if args.json or summary.sessions:
            screen.show_answer(args.json, summary, _summary_text)
    except InputError as error:
        if not isinstance(error, NoValidTrace):  # That error names the problems itself.
            _print_problems(problems)
        raise
    if not summary.sessions:
        raise no_valid_trace_error(trace_set.source, problems)
    _print_problems(problems)
    if malformed := sum(problem.reason == "malformed" for problem in problems):
        raise InputError(f"{trace_set.source}: {malformed:,} malformed, listed above")
    if not summary.tree:
        raise InputError(f"{trace_set.source}: no trace has the id {args.draw!r}; check --draw")
    return 0


def _print_problems(problems: list[Skipped]) -> None:
    with problem_printer() as print_problem:
        for problem in problems:
            print_problem(problem)


def _summary_text(summary: Survey) -> str:
    sections = [
        table(_total_rows(summary), left_columns=2),
        table(_distribution_rows(summary)),
        _prefix_breaks_text(summary),
        summary.tree,
    ]
    return "\n\n".join(filter(None, sections))


def _total_rows(summary: Survey) -> list[tuple[str, str]]:
    is_all_estimated = summary.estimated.prompts == summary.estimated.replies == summary.requests
    tokens = f"{summary.input_tokens:,} in, {summary.output_tokens:,} out"
    if is_all_estimated:
        tokens += " (estimated from the text)"
    ideal = summary.ideal_hit
    if ideal.rate is None:
        ideal_text = "unknown: no prompt has a block id"
    else:
        ideal_text = f"{ideal.rate:.2%}, {ideal.hit_blocks:,} of {ideal.blocks:,} blocks"
    rows = [
        ("format", str(summary.format)),
        ("sessions", f"{summary.sessions:,}"),
        ("requests", f"{summary.requests:,}, {summary.subagent_requests:,} of them by subagents"),
        (
            "subagents",
            f"{summary.subagents:,}, {summary.background_subagents:,} of them never joined",
        ),
        ("tokens", tokens),
        ("ideal hit rate", ideal_text),
    ]
    if logged := summary.logged_hit:
        logged_text = f"{logged.rate:.2%} of prompt tokens"
        if logged.requests < summary.requests:
            logged_text += f" in {count_of(logged.requests, 'request')}"
        rows.append(("logged hit rate", f"{logged_text}, against an ideal {logged.ideal_rate:.2%}"))
        if contradiction := logged.contradiction():
            rows.append(("warning", contradiction))
    if not is_all_estimated:
        for index, phrase in enumerate(summary.estimated.phrases(summary.requests)):
            rows.append(("estimated" if index == 0 else "", phrase))
    return rows


def _distribution_rows(summary: Survey) -> list[list[str]]:
    rows = [["", *QuantitySpread.__struct_fields__]]
    labels = astuple(_QUANTITY_LABELS)
    for label, distribution in zip(labels, astuple(summary.distributions), strict=True):
        if distribution:
            rows.append([label, *map(_rounded_text, astuple(distribution))])
    return rows


def _prefix_breaks_text(summary: Survey) -> str:
    if not summary.prefix_breaks:
        return ""
    lines = ["what broke the prefix"]
    for cost in summary.prefix_breaks:
        prefill_tokens = cost.prefill_tokens / cost.requests
        unbroken_tokens = (cost.prefill_tokens - cost.lost_tokens) / cost.requests
        times = "once" if cost.requests == 1 else f"{cost.requests:,} times"
        example = cost.example
        place = f"{example.place} of " if example.place else ""
        lines += [
            f"  {CAUSE_DESCRIPTIONS[cost.cause]}, {times}: "
            f"such a request prefills {prefill_tokens:,.0f} "
            f"tokens rather than {unbroken_tokens:,.0f}, which costs "
            f"{cost.lost_tokens / summary.input_tokens:.1%} of all input",
            f"    worst at {place}request {example.turn}, {example.agent}, {example.trace}",
        ]
        if example.was is not None:
            lines += [f"    was: {example.was}", f"    now: {example.now}"]
    return "\n".join(map(printable_line, lines))


def _rounded_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
