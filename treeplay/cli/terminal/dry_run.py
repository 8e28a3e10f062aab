"""Format the answer of `--dry-run` as text: the totals, the warnings, and then the details."""

import orjson
from msgspec.structs import astuple

from treeplay.experiments.dry_run import DryLaunch, DryRun
from treeplay.experiments.strategies.timing import time_text
from treeplay.reports.text import printable_line, table
from treeplay.values import count_of

_TOTAL_HEADINGS = ["phase", "requests", "prompt tokens", "in a shared prefix", "output tokens"]
_REQUEST_HEADINGS = ["time, s", "phase", "trace", "agent", "turn", "input", "shared", "output"]


def dry_run_text(points: list[DryRun], launches: list[DryLaunch]) -> str:
    is_grid = any(point.row for point in points)
    sections = [_grid_text(points)] if is_grid else [_totals_text(point) for point in points]
    sections.append(_warnings_text(points))
    if launches:
        sections.append(_launches_text(launches))
    sections += [_first_requests_text(point) for point in (points[:1] if is_grid else points)]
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


def _grid_text(points: list[DryRun]) -> str:
    """Give one line for each point, with the totals of all its phases."""
    rows = [["row", "load", *_TOTAL_HEADINGS[1:]]]
    for point in points:
        totals = zip(*(counts.values() for counts in point.totals.values()), strict=True)
        rows.append([point.row or "", _load_text(point), *(f"{sum(each):,}" for each in totals)])
    return (
        f"Dry run of a grid of {count_of(len(points), 'load')}: nothing is sent. "
        f"Replies are assumed to arrive at {points[0].assumed_reply_tok_s} tok/s."
        f"\n\n{table(rows, left_columns=2)}"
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
    heading = f"These commands would each serve at {launches[0].url}"
    if launches[0].row:
        windows = time_text(sum(launch.duration_s or 0 for launch in launches))
        heading = f"The windows of these {count_of(len(launches), 'launch')} add up to {windows}"
        if not all(launch.duration_s for launch in launches):
            heading = f"There would be {count_of(len(launches), 'launch')}"
    lines = [f"No server is launched. {heading}:"]
    for launch in launches:
        row = f"{launch.row}: " if launch.row else ""
        lines.append(f"  {printable_line(row + launch.command)}")
        if launch.stop_command:
            lines.append(f"    to stop it: {printable_line(launch.stop_command)}")
    return "\n".join(lines)


def _first_requests_text(point: DryRun) -> str:
    rows = [list(map(str, astuple(request))) for request in point.first_requests]
    lines = [
        f"The first requests{f' of {point.row}' if point.row else ''} at {_load_text(point)}:",
        table([_REQUEST_HEADINGS, *rows], left_columns=4),
        "",
        "The body of the first request:",
        orjson.dumps(point.first_body, option=orjson.OPT_INDENT_2).decode(),
    ]
    return "\n".join(lines)
