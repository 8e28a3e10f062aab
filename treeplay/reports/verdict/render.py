"""The outline of a comparison or a history as text, Markdown or JUnit XML."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from treeplay.reports.text import printable, table
from treeplay.reports.verdict.outline import Block, headline, outline, point_blocks
from treeplay.store.comparison import Comparison, History


def as_text(report: Comparison | History) -> str:
    return blocks_text(outline(report))


def blocks_text(blocks: Iterator[Block]) -> str:
    parts: list[str] = []
    for kind, content in blocks:
        if kind in ("lead", "list"):
            indent = "  " * (kind == "list")
            parts[-1] += "".join(f"\n{indent}{_one_line(line)}" for line in content)
        else:
            text = table(content) if kind == "table" else _one_line(content)
            parts.append(f"== {text}" if kind == "heading" else text)
    return printable("\n\n".join(parts))


def as_markdown(report: Comparison | History) -> bytes:
    parts = []
    for kind, content in outline(report):
        if kind == "table":
            rows = [[_escaped(cell) for cell in row] for row in content]
            rows.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        elif kind == "lead":
            parts[-1] += "".join(f"\n- {_escaped(line)}" for line in content)
        elif kind == "list":
            parts.append("\n".join(f"- {_escaped(line)}" for line in content))
        else:
            parts.append({"title": "## ", "heading": "### "}.get(kind, "") + _escaped(content))
    return ("\n\n".join(parts) + "\n").encode()


def as_junit(report: Comparison | History, strict: bool) -> bytes:
    """A test case for each point."""
    suite = ElementTree.Element("testsuite", name="treeplay", tests=str(len(report.points)))
    for point in report.points:
        name, verdict = _one_line(point.name), point.verdict
        case = ElementTree.SubElement(suite, "testcase", classname="treeplay", name=name)
        tag, about = "system-out", {"message": _one_line(headline(point))}
        if not point.waived and (verdict == "regressed" or (strict and verdict == "too_noisy")):
            tag = "failure"
        elif not point.waived and verdict == "too_noisy" and point.needs_rerun:
            tag = "error"
        elif point.waived or verdict in (None, "too_noisy"):
            tag = "skipped"
        detail = ElementTree.SubElement(case, tag, {} if tag == "system-out" else about)
        detail.text = blocks_text(point_blocks(point, []))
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
    text = re.sub(r"[\\`*\[\]|~#!$@]|:(?=:)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;")
