"""Format the answer of `--dry-run` as text: the totals, the warnings, and then the details."""

import orjson
from msgspec.structs import astuple

from treeplay.experiments.dry_run import DryLaunch, DryRun
from treeplay.reports.text import printable_line, table
from treeplay.values import count_of

_TOTAL_HEADINGS = ["phase", "requests", "prompt tokens", "in a shared prefix", "output tokens"]
_REQUEST_HEADINGS = ["time, s", "phase", "trace", "agent", "turn", "input", "shared", "output"]


def dry_run_text(points: list[DryRun], launches: list[DryLaunch]) -> str:
    sections = [_totals_text(point) for point in points]
    sections.append(_warnings_text(points))
    if launches:
        sections.append(_launches_text(launches))
    sections += [_first_requests_text(point) for point in points]
    return "\n\n".join(filter(None, sections))


def _load_text(point: DryRun) -> str:
    return f"{point.rate:g} sessions/s" if point.rate else f"conc {point.conc or 'unlimited'}"


def _totals_text(point: DryRun) -> str:
    rows = [_TOTAL_HEADINGS]
    for phase, counts in point.totals.items():
        rows.append([phase, *(f"{count:,}" for count in counts.values())])
    return (
        f"Dry run at {_load_text(point)}: nothing is sent. "
        f"Replies are assumed to arrive at {point.assumed_reply_tok_s} tok/s.\n"
        f"{count_of(point.plays, 'session')} would start, and "
        f"{count_of(point.left_out_count, 'trace')} would be skipped."
        f"\n\n{table(rows)}"
    )


def _warnings_text(points: list[DryRun]) -> str:
    """List the skipped traces and the warnings. All points read the same traces, so once each."""
    lines = []
    for point in points:
        for examples in point.left_out.values():
            lines += [f"skipped: {example}" for example in examples]
        lines += [f"warning: {warning}" for warning in point.warnings]
    return "\n".join(map(printable_line, dict.fromkeys(lines)))


def _launches_text(launches: list[DryLaunch]) -> str:
    lines = [f"No server is launched. These commands would each serve at {launches[0].url}:"]
    for launch in launches:
        lines.append(f"  {printable_line(launch.command)}")
        if launch.stop_command:
            lines.append(f"    to stop it: {printable_line(launch.stop_command)}")
    return "\n".join(lines)


def _first_requests_text(point: DryRun) -> str:
    rows = [list(map(str, astuple(request))) for request in point.first_requests]
    lines = [
        f"The first requests at {_load_text(point)}:",
        table([_REQUEST_HEADINGS, *rows], left_columns=4),
        "",
        "The body of the first request:",
        orjson.dumps(point.first_body, option=orjson.OPT_INDENT_2).decode(),
    ]
    return "\n".join(lines)
