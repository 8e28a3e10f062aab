"""Describe the run that a strategy asks for, and name its folder."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from treeplay.experiments.options import Combination, Load
from treeplay.settings import Settings

_MAX_VALUE_CHARS = 40
_MAX_COMBINATION_CHARS = 160


@dataclass(frozen=True)
class NextRun:
    name: str  # the name of the run's folder
    load: Load
    values: Combination = field(default_factory=dict)  # Empty means the first combination.
    duration: float | None = None  # a window in seconds that replaces --duration
    purpose: str = ""  # the reason for the run, for the progress line
    later_runs_s: float | None = None  # the expected wall time of all the runs after this one
    min_warmup_s: float = 0.0
    row: str = ""  # the name of its row, in a grid
    run_count: int | None = None  # how many runs there are in all, if that is known
    runs_needed: int = 1  # It is of no use unless this many runs of its length fit the budget.
    other_side: str = ""  # the folder of the run that a grid compares it with

    def applied_to(self, settings: Settings) -> Settings:
        return replace(
            settings,
            duration=self.duration or settings.duration,
            warmup=max(self.min_warmup_s, settings.warmup),
        )


def folder_name(combination: Combination, load_name: str) -> str:
    """Return a name that is safe for a folder, whatever the varied values are."""
    labels = "_".join(f"{name}-{safe_text(value)}" for name, value in combination.items())
    return "_".join(filter(None, [labels[:_MAX_COMBINATION_CHARS], load_name]))


def numbered_if_repeated(names: Iterable[str]) -> list[str]:
    """Make folder names distinct, by adding _2 to the second of a name and so on."""
    distinct = []
    repeats = Counter[str]()
    for name in names:
        key = name.lower()  # Some file systems ignore case.
        repeats[key] += 1
        distinct.append(f"{name}_{repeats[key]}" if repeats[key] > 1 else name)
    return distinct


def launch_number(folder: Path) -> int:
    """Return the number that the folder's name begins with, or 0 if it has none."""
    digits = folder.name.partition("_")[0]
    return int(digits) if digits.isascii() and digits.isdigit() else 0


def safe_text(value: str) -> str:
    if not value:
        return "none"
    # A long value keeps its end, which is where image tags and paths differ.
    text = re.sub(r"[^\w.+]+", "-", value, flags=re.ASCII).strip("-")[-_MAX_VALUE_CHARS:]
    return text or f"{zlib.crc32(value.encode()):08x}"
