"""Run the commands of the guide and of the README's first screen, as a reader would type them.

Figures vary from run to run, so a shown line is checked by its label: the words before its first
figure or colon. The first line also decides the exit code.
"""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import COMMAND, ROOT

GUIDE = (ROOT / "docs" / "guide.md").read_text()
SECTIONS = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", GUIDE, re.MULTILINE))
WORKED_EXAMPLE = "From a grid to a pull request"


def blocks_of(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands_of(block):
    """Yield each command of a console block, with the lines that are shown as its output."""
    for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, *shown = entry.splitlines()
        yield command, shown


def missing_labels(shown, output):
    """Return the labels of the shown lines that the output lacks, or has in another order."""
    labels = [re.match(r"[^\d:]*", line.removesuffix("..."))[0].split() for line in shown]
    printed = (line.split() for line in output.splitlines())

    def is_printed(label):
        return any(" ".join(words).startswith(" ".join(label)) for words in printed)

    return [" ".join(label) for label in labels if label and not is_printed(label)]


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a shell command in a stand-in for a clone."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (program := tmp_path / "bin" / "treeplay").parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    program.chmod(0o755)
    env = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    options = {"shell": True, "cwd": tmp_path, "env": env, "capture_output": True, "text": True}
    return lambda command: subprocess.run(command, timeout=600, **options)


def test_a_stale_label_is_noticed():
    output = "Regressed: step +3%\nTTFT    p50 36 ms\nload  32 sessions"
    assert missing_labels(["Regressed: step +4%", "...", "TTFT p50 40 ms"], output) == []
    assert missing_labels(["Unchanged: step +0%"], output) == ["Unchanged"]
    assert missing_labels(["load 32 sessions", "TTFT p50 36 ms"], output) == ["TTFT p"]


def test_every_block_of_the_guide_is_of_a_kind_that_is_run():
    assert set(re.findall(r"^```(\w+)", GUIDE, re.MULTILINE)) == {"console", "python"}
    assert "".join(SECTIONS.values()).count("```") == GUIDE.count("```")


def follow(title, run):
    """Run the commands of a section, and check that each prints what the guide shows."""
    steps = [step for block in blocks_of(SECTIONS[title], "console") for step in commands_of(block)]
    for code in blocks_of(SECTIONS[title], "python"):
        steps.append((shlex.join([sys.executable, "-c", code]), ["True"]))
    assert steps
    for command, shown in steps:
        done = run(command)
        has_regressed = bool(shown) and shown[0].startswith("Regressed")
        assert done.returncode == (1 if has_regressed else 0), done.stdout + done.stderr
        assert missing_labels(shown, done.stdout) == [], done.stdout


@pytest.mark.one_core
@pytest.mark.parametrize("title", [title for title in SECTIONS if title != WORKED_EXAMPLE])
def test_a_section_of_the_guide_prints_what_it_shows(title, run):
    follow(title, run)


@pytest.mark.one_core
def test_the_worked_example_names_the_row_the_cause_and_the_switch(run, tmp_path):
    follow(WORKED_EXAMPLE, run)
    folder = tmp_path / "runs" / "grid"
    answer, *bullets = (folder / "comparison.md").read_text().partition("\n\n")[0].splitlines()
    lead = dict(bullet.removeprefix("- ").split(": ", 1) for bullet in bullets)

    # The script adds 1.5 ms to the steps of one row, which take 11 to 12 ms at these loads.
    assert answer.startswith("### Regressed: at row=dp-hicache")
    assert lead["Where"].startswith("row=dp-hicache regressed at all its loads")
    changes = [float(change) for change in re.findall(r"([+-][\d.]+)%", lead["Where"])]
    assert changes
    assert all(8 < change < 20 for change in changes)
    assert lead["Why"].startswith("Decode step time at equal load rose")
    assert lead["Elsewhere"].startswith("row=tp8 did not move")
    assert "enable_hierarchical_cache=true" in lead["In common"]
    assert lead["Changed"].startswith("flag enable_fused_moe: absent -> false")
    assert lead["New warning"] == (
        '"UserWarning: SGLANG_USE_FUSED_MOE is deprecated and has no effect. '
        'Pass --enable-fused-moe instead."'
    )
    assert (folder / "comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.one_core
def test_the_first_command_of_the_readme_prints_what_it_shows(run):
    readme = (ROOT / "README.md").read_text()
    flags = blocks_of(readme, "sh")[0].partition(" bench.py ")[2]
    done = run(f"treeplay {flags}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert missing_labels(blocks_of(readme, "text")[0].splitlines(), done.stdout) == []
