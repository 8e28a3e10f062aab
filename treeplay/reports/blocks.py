"""This module renders a document, given as a sequence of blocks, as plain text or as Markdown."""

import html
import re
from collections.abc import Iterable
from typing import Any

from treeplay.reports.text import Rows, printable, table

# A block is a kind and its content. A "title", a "heading" or a "text" holds a string, and a "lead"
# or a "list" holds lines. A "table" holds rows, and so does an "overview", whose last column is
# text. A "fold" holds a summary and a list of blocks, which Markdown hides until it is opened.
Block = tuple[str, Any]

# An underscore inside a word is not Markdown syntax, and is left alone so that flags read well.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~#!$@]|:(?=:)|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_PREFIXES = {"title": "### ", "heading": "#### "}


def blocks_text(blocks: Iterable[Block]) -> str:
    """Render blocks as paragraphs of text. A lead or a list continues the paragraph before it."""
    paragraphs: list[str] = []
    for kind, content in blocks:
        if kind in ("lead", "list"):
            indent = "  " if kind == "list" else ""
            paragraphs[-1] += "".join(f"\n{indent}{one_line(line)}" for line in content)
        elif kind in ("table", "overview"):
            paragraphs.append(table(content, ends_in_text=kind == "overview"))
        elif kind == "heading":
            paragraphs.append(f"== {one_line(content)}")
        else:
            paragraphs.append(one_line(content))
    return printable("\n\n".join(paragraphs))


def blocks_markdown(blocks: Iterable[Block]) -> str:
    paragraphs = []
    for kind, content in blocks:
        if kind in ("table", "overview"):
            paragraphs.append(_markdown_table(content, ends_in_text=kind == "overview"))
        elif kind == "fold":
            summary, inner = content
            # Markdown is not read inside a summary, but a CI runner still reads "##[".
            opening = f"<details><summary>{html.escape(printable(one_line(summary)))}</summary>"
            paragraphs.append(f"{opening}\n\n{blocks_markdown(inner)}\n</details>")
        elif kind == "lead":
            paragraphs[-1] += "".join(f"\n- {_escape_markdown(line)}" for line in content)
        elif kind == "list":
            paragraphs.append("\n".join(f"- {_escape_markdown(line)}" for line in content))
        else:
            paragraphs.append(_MARKDOWN_PREFIXES.get(kind, "") + _escape_markdown(content))
    return "\n\n".join(paragraphs) + "\n"


def _markdown_table(content: Rows, ends_in_text: bool) -> str:
    rows = [[_escape_markdown(cell) for cell in row] for row in content]
    alignments = ["---", *["---:"] * (len(rows[0]) - 1)]
    if ends_in_text:
        alignments[-1] = "---"
    rows.insert(1, alignments)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def one_line(text: str) -> str:
    """Replace line breaks and other unprintable characters, which XML cannot hold, by spaces."""
    return "".join(char if char.isprintable() else " " for char in text)


def _escape_markdown(text: str) -> str:
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;")
