"""The manual keeps up with the code."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from docs import generate
from tests.support import ROOT
from treeplay.cli.commands import COMMANDS

DOCS, GOLDENS = ROOT / "docs", ROOT / "tests" / "goldens"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), *sorted(ROOT.glob("[bet]*/README.md"))]
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def read(path):
    return path.read_text(encoding="utf-8")


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE_BLOCK.sub("", read(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


def unknown_flags(code):
    quoted = r"""--serve '[^']*'|'[^'\n]*'|"[^"\n]*"| #.*"""
    unquoted = re.sub(quoted, "", code.replace("\\\n", " "))
    for line in re.findall(r"(?:\btreeplay|bench\.py) +([^\n|&;]+)", unquoted):
        words = line.split()
        command = words[0] if words[0] in COMMANDS else "run"
        flags = {word.partition("=")[0] for word in words if word.startswith("--")}
        yield from sorted(flags - generate.parser_of(command)._option_string_actions.keys())


def test_the_generated_files_are_up_to_date():
    stale = [name for name, text in generate.generated().items() if read(DOCS / name) != text]
    assert not stale, "run: python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_flag_in_a_code_block_is_known_to_its_command(page):
    assert list(unknown_flags("\n".join(CODE_BLOCK.findall(read(page))))) == []


def test_every_flag_in_the_nightly_workflow_is_known_to_its_command():
    assert list(unknown_flags(read(ROOT / "examples" / "nightly.yml"))) == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", read(ROOT / "README.md"))
    assert set(listed) == {page.name for page in DOCS.glob("*.md")}


def test_every_page_that_the_code_names_exists():
    tops = ROOT / "treeplay", ROOT / "tests", ROOT / "benchmarks"
    code = "".join(read(path) for top in tops for path in top.rglob("*.py"))
    named = set(re.findall(r"\bdocs/([\w-]+\.md)", code))
    assert named
    assert {name for name in named if not (DOCS / name).exists()} == set()


def test_a_broken_link_and_a_wrong_flag_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b.c`\n[1](#a-bc) [2](page.md#d) [3](absent.md) [4](https://e.example)")
    assert list(broken_links(page)) == ["page.md#d", "absent.md"]
    code = "treeplay --sim-args='--dp-size 1' \\\n --junit\ntreeplay compare --junit --conc=2"
    assert list(unknown_flags(code)) == ["--junit", "--conc"]


def test_every_source_path_in_the_page_for_developers_exists():
    paths = re.findall(r"`([\w./-]+(?:\.py|\.sh|\.toml|/))[` ]", read(DOCS / "architecture.md"))
    assert len(paths) > 30
    tops = ROOT, ROOT / "treeplay"
    assert [path for path in paths if not any(Path(top, path).exists() for top in tops)] == []


@pytest.mark.parametrize(
    ("schema", "pattern"),
    [
        ("manifest", "v*/stored/**/run.json"),
        ("comparison", "v*/expected/compare*.json"),
        ("history", "v*/expected/history.json"),
    ],
)
def test_what_a_release_stored_fits_todays_schema(schema, pattern):
    validator = jsonschema.Draft202012Validator(json.loads(read(DOCS / f"{schema}.schema.json")))
    stored = [json.loads(read(path)) for path in GOLDENS.glob(pattern)]
    assert stored
    for value in stored:
        validator.validate(value.get("json", value))  # an answer is kept beside its exit code
    assert not validator.is_valid({"schema_version": 1})
