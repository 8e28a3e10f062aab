"""A comparison or a history as an outline, and that as Markdown or JUnit XML."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any
from xml.etree import ElementTree

import orjson

Json = dict[str, Any]
Rows = list[list[str]]
Block = tuple[str, Any]  # "title", "heading" or "text" with a string; "list"; or "table" with rows

_LONGEST_VALUE = 80
_MOST_LISTED = 25
_MOST_NIGHTS_DRAWN = 40
_THRESHOLDS = (
    "Unchanged means within {throughput:.1%} for tok/s, and within {latency:.1%} "
    "or {latency_ms:g} ms for a latency. To call a change takes more than its 95% interval, "
    "so that a false alarm has a chance of 1% over all the metrics."
)
_BARS = "▁▂▃▄▅▆▇█"


def outline(report: Json) -> Iterator[Block]:
    yield "title", report["summary"] + " (simulated)" * report["simulated"]
    if nights := report.get("nights"):
        yield "text", f"Nights: {len(nights)}, from {nights[0]} to {nights[-1]}"
    else:
        yield "text", f"{report['base']} -> {report['new']}"
    listed: list[list[Json]] = []  # the points of a sweep mostly share their changes
    for point in sorted(report["points"], key=lambda point: point["verdict"] != "regressed"):
        yield "heading", f"{point['name']}: {_headline(point)}"
        yield from _point_blocks(point, listed)
    if limits := report.get("thresholds"):
        yield "text", _THRESHOLDS.format(**limits)
    for note in report["notes"]:
        yield "text", note


def _headline(point: Json) -> str:
    verdict = _words(point["verdict"]) or "not compared"
    problem = f" ({point['problem']})" if point["problem"] else ""
    return verdict + problem + (", waived" if point["waived"] else "")


def _point_blocks(point: Json, listed: list[list[Json]]) -> Iterator[Block]:
    if "events" in point:
        if point["metrics"]:
            yield "table", _trend_rows(point["metrics"])
        for event in point["events"]:
            yield "text", " ".join(filter(None, [event["summary"], event["cause"]]))
            when = "on" if event["kind"] == "shift" else "within a night of"
            yield from _change_blocks(event["changes"], f"{when} {event['night']}")
        return
    factors = point["cause"]["factors"] if point["cause"] else []
    is_suspect = point["verdict"] == "too_noisy" and any(factor["moved"] for factor in factors)
    is_moved = is_suspect or point["verdict"] in ("regressed", "improved")
    if point["cause"] and is_moved:
        yield "text", f"{'What moved' if is_suspect else 'Cause'}: {point['cause']['summary']}"
    if point["changes"] in listed:
        yield "text", "The same changes as above."
    elif point["changes"] or (is_moved and point["metrics"]):
        yield from _change_blocks(point["changes"], "between the runs")
        listed += [point["changes"]] if point["changes"] else []
    if point["metrics"]:
        paired = point["paired_requests"]
        first = f"{paired:,} paired requests" if paired else "Metric"
        rows = [[*_figures(metric), _settling(metric)] for metric in point["metrics"]]
        yield "table", [[first, "base", "new", "change", "95% interval", "verdict"], *rows]
    if point["cause"] and is_moved:
        head = ["Factor", "base", "new", "change", "95% interval", "request time", "from"]
        rows = [
            [*_figures(factor), _change(factor["effect"], ""), factor["source"] or "no data"]
            for factor in point["cause"]["factors"]
        ]
        yield "table", [head, *rows]
    for note in point["notes"]:
        yield "text", note


def _change_blocks(changes: list[Json], when: str) -> Iterator[Block]:
    if not changes:
        yield "text", f"No recorded version, flag, label or variable changed {when}."
        return
    notable = [change for change in changes if change["notable"]][:_MOST_LISTED]
    lines = [
        f"{c['kind'].replace('version', 'server')} {c['key']}: "
        f"{_value(c, 'base', 'added')} -> {_value(c, 'new', 'removed')}"
        for c in notable
    ]
    for how in ("changed", "added", "removed"):
        rest = [change for change in changes[len(notable) :] if change["how"] == how]
        side = "base" if how == "removed" else "new"
        if names := [f"{change['key']}={_value(change, side, '')}" for change in rest]:
            cut = ", ... (all are in --json)" * (len(names) > _MOST_LISTED)
            lines.append(f"{len(names)} more {how}: {', '.join(names[:_MOST_LISTED])}{cut}")
    yield "text", f"Changed {when}:"
    yield "list", lines


def _value(change: Json, side: str, absent_if: str) -> str:
    value = change[side]
    text = value if value and isinstance(value, str) else orjson.dumps(value).decode()
    if len(text) > _LONGEST_VALUE:  # show where the two part
        both = zip(str(change["base"]), str(change["new"]), strict=False)
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], both)))
        start = max(min(same - 20, len(text) - _LONGEST_VALUE), 0)
        end = start + _LONGEST_VALUE
        text = "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
    return "absent" if change["how"] == absent_if else text


def _figures(row: Json) -> list[str]:
    unit = row["unit"]
    interval = " to ".join(_change(end, unit) for end in row["interval"] or ())
    base, new = (_amount(row[side], unit) for side in ("base", "new"))
    return [row["title"], base, new, _change(row["change"], unit), interval]


def _amount(value: float | None, unit: str) -> str:
    if value is None or unit == "share":
        return "-" if value is None else f"{value:.1%}"
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}" + " ms" * (unit == "ms")


def _change(change: float | None, unit: str) -> str:
    if change is None or change > 100:
        return "-" if change is None else ">100x"
    return f"{change * 100:+z.1f}{' pt' if unit == 'share' else '%'}"


def _words(verdict: str | None) -> str:
    return "too noisy to tell" if verdict == "too_noisy" else verdict or ""


def _settling(metric: Json) -> str:
    if metric["verdict"] == "unchanged" and metric["unit"] == "ms" and metric["change"] > 0.25:
        return "within the threshold"  # as by its floor in milliseconds
    if metric["verdict"] != "too_noisy":
        return _words(metric["verdict"])
    if not (seconds := metric["settle_s"]):
        return f"too noisy; {'repeat the runs' if metric['interval'] else 'run longer'}"
    unit, size = ("h", 3600) if seconds > 7200 else ("min", 60) if seconds > 120 else ("s", 1)
    length = "over a day" if seconds > 86_400 else f"{math.ceil(seconds / size)} {unit}"
    return f"too noisy; run {length}"


def _trend_rows(metrics: list[Json]) -> Rows:
    rows = [["Metric", "first level", "latest", "change", "trend", "verdict"]]
    for metric in metrics:
        known, unit = [value for value in metric["values"] if value is not None], metric["unit"]
        # The bars span at least 5%, so that a steady series looks steady.
        low, span = min(known), max(max(known) - min(known), 0.05 * max(known)) or 1
        bars = "".join(
            " " if value is None else _BARS[round((value - low) / span * (len(_BARS) - 1))]
            for value in metric["values"][-_MOST_NIGHTS_DRAWN:]
        )
        levels = [level for level in metric["levels"] if level is not None]
        ends = _amount(levels[0], unit), _amount(levels[-1], unit)
        change = _change(metric["change"], unit)
        rows.append([metric["title"], *ends, change, bars, _words(metric["verdict"])])
    return rows


def as_text(blocks: Iterator[Block], table: Callable[[Rows], str]) -> str:
    parts: list[str] = []
    for kind, content in blocks:
        if kind == "list":
            parts[-1] += "".join(f"\n  {_one_line(line)}" for line in content)
        else:
            text = table(content) if kind == "table" else _one_line(content)
            parts.append(f"== {text}" if kind == "heading" else text)
    return "\n\n".join(parts)


def as_markdown(report: Json) -> bytes:
    parts = []
    for kind, content in outline(report):
        if kind == "table":
            rows = [[_escaped(cell) for cell in row] for row in content]
            rows.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        elif kind == "list":
            parts.append("\n".join(f"- {_escaped(line)}" for line in content))
        else:
            parts.append({"title": "## ", "heading": "### "}.get(kind, "") + _escaped(content))
    return ("\n\n".join(parts) + "\n").encode()


def as_junit(report: Json, strict: bool, table: Callable[[Rows], str]) -> bytes:
    """A test case for each point."""
    suite = ElementTree.Element("testsuite", name="treeplay", tests=str(len(report["points"])))
    for point in report["points"]:
        name, verdict = _one_line(point["name"]), point["verdict"]
        case = ElementTree.SubElement(suite, "testcase", classname="treeplay", name=name)
        tag, about = "system-out", {"message": _one_line(_headline(point))}
        if not point["waived"] and (verdict == "regressed" or (strict and verdict == "too_noisy")):
            tag = "failure"
        elif point["waived"] or verdict in (None, "too_noisy"):
            tag = "skipped"
        detail = ElementTree.SubElement(case, tag, {} if tag == "system-out" else about)
        detail.text = as_text(_point_blocks(point, []), table)
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suites = ElementTree.Element("testsuites", suite.attrib)
    suites.append(suite)
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, "utf-8", xml_declaration=True)) + b"\n"


def _one_line(text: str) -> str:
    """Also without the characters that XML cannot hold."""
    return "".join(each if each.isprintable() else " " for each in text)


def _escaped(text: str) -> str:
    """An underscore inside a word means nothing to Markdown, and stays, so that flags read well."""
    text = re.sub(r"[\\`*\[\]|~#!$@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;")
