"""This module renders the report of `compare` or `history` as text, Markdown or JUnit XML."""

from xml.etree import ElementTree

from treeplay.reports.blocks import Block, blocks_markdown, blocks_text, one_line
from treeplay.reports.verdict.document import (
    answer_blocks,
    details_by_point,
    footnotes,
    point_blocks,
    point_status,
)
from treeplay.store.comparison import Comparison, History, Point

_MAX_MARKDOWN_CHARS = 60_000  # GitHub refuses a comment of more than 65,536 characters.


def as_text(report: Comparison | History) -> str:
    blocks = list(answer_blocks(report))
    if len(report.points) == 1:  # Its own table follows at once.
        blocks = [block for block in blocks if block[0] != "overview"]
    for heading, details in details_by_point(report):
        blocks += [("heading", heading), *details]
    return blocks_text([*blocks, *_note_blocks(report)])


def as_markdown(report: Comparison | History) -> bytes:
    """Render the answer, with the details in one fold, as far as they fit in a comment."""
    answer, notes = list(answer_blocks(report)), _note_blocks(report)
    room = _MAX_MARKDOWN_CHARS - len(blocks_markdown([*answer, *notes]))
    folds: list[Block] = []
    for index, (heading, details) in enumerate(details_by_point(report)):
        blocks = details if len(report.points) == 1 else [("fold", (heading, details))]
        room -= len(blocks_markdown(blocks))
        if room < 0:
            rest = len(report.points) - index
            folds.append(("text", f"The page has the details of the other points ({rest})."))
            break
        folds += blocks
    return blocks_markdown([*answer, ("fold", ("Details", [*folds, *notes]))]).encode()


def _note_blocks(report: Comparison | History) -> list[Block]:
    return [("text", note) for note in (*footnotes(report), *report.notes)]


def as_junit(report: Comparison | History, strict: bool) -> bytes:
    """Render the report as JUnit XML, with one test case for each point."""
    suite = ElementTree.Element("testsuite", name="treeplay", tests=str(len(report.points)))
    for point in report.points:
        name = one_line(point.name)
        case = ElementTree.SubElement(suite, "testcase", classname="treeplay", name=name)
        if outcome := _junit_outcome(point, strict):
            detail = ElementTree.SubElement(case, outcome, message=one_line(point_status(point)))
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
    if strict and point.fails_if_strict:
        return "failure"
    return "error" if point.needs_rerun else "skipped"
