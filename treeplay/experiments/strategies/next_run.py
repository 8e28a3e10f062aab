"""What a strategy asks for."""

import re
import zlib
from dataclasses import dataclass, field, replace

from treeplay.experiments.options import Load
from treeplay.experiments.serving import Combination
from treeplay.settings import Settings

_LONGEST_PART, _LONGEST_NAME = 40, 160


@dataclass(frozen=True)
class NextRun:
    name: str  # of its folder
    load: Load
    values: Combination = field(default_factory=dict)  # if empty, the only ones that are given
    duration: float | None = None  # if it is to be shorter than --duration
    why: str = ""
    after_s: float | None = None  # how long the runs after it are likely to take
    warmup: float = 0.0  # seconds, if it is to have at least so many

    def applied_to(self, settings: Settings) -> Settings:
        duration, warmup = self.duration or settings.duration, max(self.warmup, settings.warmup)
        return replace(settings, duration=duration, warmup=warmup)


def name_of(values: Combination, *more: str) -> str:
    """Fit for a folder, whatever the values are."""
    named = [f"{name}-{_part_of(value)}" for name, value in values.items()]
    return "_".join(filter(None, ["_".join(named)[:_LONGEST_NAME], *more]))


def _part_of(value: str) -> str:
    """The end of a long one tells most."""
    plain = re.sub(r"[^\w.+]+", "-", value, flags=re.ASCII).strip("-")[-_LONGEST_PART:]
    return plain or (f"{zlib.crc32(value.encode()):08x}" if value else "none")
