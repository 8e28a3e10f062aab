"""This module renders the report of `compare` or `history` as text, Markdown or JUnit XML."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from treeplay.reports.text import printable, table
from treeplay.reports.verdict.document import Block, point_blocks, point_status, report_blocks
from treeplay.store.comparison import Comparison, History, Point

# An underscore inside a word is not Markdown syntax, and is left alone so that flags read well.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~#!$@]|:(?=:)|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_PREFIXES = {"title": "## ", "heading": "### "}


def as_text(report: Comparison | History) -> str:
    return blocks_text(report_blocks(report))


def blocks_text(blocks: Iterator[Block]) -> str:
    """Render blocks as paragraphs of text. A lead or a list continues the paragraph before it."""
    paragraphs: list[str] = []
    for kind, content in blocks:
        if kind in ("lead", "list"):
            indent = "  " if kind == "list" else ""
            paragraphs[-1] += "".join(f"\n{indent}{_one_line(line)}" for line in content)
        elif kind == "table":
            paragraphs.append(table(content))
        elif kind == "heading":
            paragraphs.append(f"== {_one_line(content)}")
        else:
            paragraphs.append(_one_line(content))
    return printable("\n\n".join(paragraphs))


def as_markdown(report: Comparison | History) -> bytes:
    paragraphs = []
    for kind, content in report_blocks(report):
        if kind == "table":
            rows = [[_escape_markdown(cell) for cell in row] for row in content]
            alignments = ["---", *["---:"] * (len(rows[0]) - 1)]
            rows.insert(1, alignments)
            paragraphs.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        elif kind == "lead":
            paragraphs[-1] += "".join(f"\n- {_escape_markdown(line)}" for line in content)
        elif kind == "list":
            paragraphs.append("\n".join(f"- {_escape_markdown(line)}" for line in content))
        else:
            paragraphs.append(_MARKDOWN_PREFIXES.get(kind, "") + _escape_markdown(content))
    return ("\n\n".join(paragraphs) + "\n").encode()


def as_junit(report: Comparison | History, strict: bool) -> bytes:
    """Render the report as JUnit XML, with one test case for each point."""
    suite = ElementTree.Element("testsuite", name="treeplay", tests=str(len(report.points)))
    for point in report.points:
        name = _one_line(point.name)
        case = ElementTree.SubElement(suite, "testcase", classname="treeplay", name=name)
        if outcome := _junit_outcome(point, strict):
            detail = ElementTree.SubElement(case, outcome, message=_one_line(point_status(point)))
        else:
            detail = ElementTree.SubElement(case, "system-out")
        detail.text = blocks_text(point_blocks(point, []))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suites = ElementTree.Element("testsuites", suite.attrib)
    suites.append(suite)
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, "utf-8", xml_declaration=True)) + b"\n"


def _junit_outcome(point: Point, strict: bool) -> str | None:
    """Return the JUnit element that marks the point's outcome, or None if the point passed."""
    if point.waived or point.verdict is None:
        return "skipped"
    if point.verdict == "regressed":
        return "failure"
    if point.verdict != "too_noisy":
        return None
    if strict:
        return "failure"
    return "error" if point.needs_rerun else "skipped"


def _one_line(text: str) -> str:
    """Replace line breaks and other unprintable characters, which XML cannot hold, by spaces."""
    return "".join(char if char.isprintable() else " " for char in text)


def _escape_markdown(text: str) -> str:
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;")
