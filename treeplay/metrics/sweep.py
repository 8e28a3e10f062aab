"""Several points side by side: their rows, the frontier, and the same as CSV."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treeplay.experiments.strategies.ramp import find_knee
from treeplay.experiments.strategies.search import search_summary
from treeplay.metrics.collection import Point
from treeplay.store.folder import SCHEMA_VERSION

SWEEP = "sweep.json"
SWEEP_CSV = "sweep.csv"

Row = dict[str, Any]
# What was asked for: a "sweep" of `points`, a "ramp" `by` a load, a "search" from `low` to `high`.
Plan = dict[str, Any]

# Column: its place in result.json.
_FIGURES = {
    "output_tok_s": "output_tok_s",
    "ttft_p50_ms": "ttft_ms.p50",
    "ttft_p90_ms": "ttft_ms.p90",
    "ttft_p99_ms": "ttft_ms.p99",
    "prefix_hit": "prefix_hit.rate",
    "ideal_hit": "prefix_hit.ideal",
    "accept_length": "accept_length.mean",
    "input_tok_s": "input_tok_s",
    "gpus": "per_gpu.gpus",
    "output_tok_s_per_gpu": "per_gpu.output_tok_s",
    "total_tok_s_per_gpu": "per_gpu.total_tok_s",
    "interactivity_p50_tok_s": "interactivity_tok_s.p50",
    "interactivity_p90_tok_s": "interactivity_tok_s.p90",
    "requests_ok": "requests.ok",
    "requests_failed": "requests.failed",
    "slo_met": "slo.met",
    "goodput_req_s": "slo.goodput.requests_s",
    "goodput_tok_s": "slo.goodput.output_tok_s",
    "simulated": "simulated",
}
_INTERACTIVITY = "interactivity_p90_tok_s"
_FORMULA_STARTS = ("=", "+", "-", "@")


def sweep_summary(
    points: list[Point], top: Path | None = None, plan: Plan | None = None
) -> dict[str, Any]:
    """Paths are from `top`. `frontier` names the two columns that `on_frontier` is judged by."""
    rows = [row_of(point, top) for point in points]
    summary: dict[str, Any] = {
        "schema_version": SCHEMA_VERSION,
        "valid": all(row["valid"] for row in rows),
        "warnings": list(_mismatches(points)),
        "plan": plan,
        "frontier": _mark_frontier(rows),
        "rows": rows,
    }
    # A ramp and a search go past what the server can do on purpose, so a step may be invalid.
    if plan and plan["kind"] == "ramp":
        summary["knee"] = find_knee(points, plan["by"])
        has_crashed = any(row["status"] in ("failed", "aborted") for row in rows)
        summary["valid"] = any(row["valid"] for row in rows) and not has_crashed
    elif plan and plan["kind"] == "search":
        found = summary["search"] = search_summary(plan["low"], plan["high"], points)
        summary["valid"] = found["finished"] and found["conc"] is not None
    elif plan:
        paths = {row["path"] for row in rows}
        if missing := [name for name in plan["points"] if name not in paths]:
            summary["warnings"].append(f"not run: {', '.join(missing)}; --resume runs them")
            summary["valid"] = False
    return summary


def _mismatches(points: list[Point]) -> Iterator[str]:
    ran = [(point.config, point.result) for point in points if point.result]
    for name in ("trace", "workload", "isl", "osl", "time_scale"):
        if len(values := {str(result["settings"][name]) for _, result in ran}) > 1:
            flag = name.replace("_", "-")
            yield f"the runs differ in --{flag}: {', '.join(sorted(values))}"
    for name in ("model", "version"):
        if len({(config, result["server"][name]) for config, result in ran}) > len(dict(ran)):
            yield f"runs with the same labels differ in the server's {name}; give each a --label"


def _mark_frontier(rows: list[Row]) -> dict[str, str]:
    drawn = [row for row in rows if row["valid"] and row[_INTERACTIVITY] and row["output_tok_s"]]
    per_gpu = all(row["gpus"] for row in drawn)
    x, y = _INTERACTIVITY, "output_tok_s_per_gpu" if per_gpu else "output_tok_s"
    for row in drawn:
        row["on_frontier"] = not any(
            other[x] >= row[x] and other[y] >= row[y] and (other[x], other[y]) != (row[x], row[y])
            for other in drawn
        )
    return {"x": x, "y": y}


def sweep_csv(summary: dict[str, Any]) -> bytes:
    columns = [name for name in row_of(Point(Path())) if name != "labels"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([spreadsheet_cell(row[name]) for name in columns] for row in summary["rows"])
    return text.getvalue().encode(errors="replace")


def dig(result: dict[str, Any] | None, place: str) -> Any:
    """The value at "a.b.c", or None where any part is unknown."""
    value: Any = result
    for key in place.split("."):
        value = value.get(key) if value else None
    return value


def row_of(point: Point, top: Path | None = None) -> Row:
    result = point.result or {"status": "failed", "valid": False, "invalid_reasons": []}
    return {
        "path": str(point.path.relative_to(top) if top else point.path),
        "config": point.config,
        "labels": point.labels,
        "conc": point.conc,
        "rate": point.rate,
        "status": result["status"],
        "valid": result["valid"],
        "reason": point.failure or "; ".join(result["invalid_reasons"]) or None,
        **{column: dig(point.result, place) for column, place in _FIGURES.items()},
        "on_frontier": False,
    }


def spreadsheet_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
