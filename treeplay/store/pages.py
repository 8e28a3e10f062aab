"""The server's /metrics pages, whole, for the export to InferenceX."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from treeplay.settings import Settings

PAGES = "metrics.jsonl.zst"


class MetricsPage(NamedTuple):
    t_ns: int
    mark: str | None  # "start" or "end" of the measured load
    source: str
    text: str


class PageWriter:
    def __init__(self, folder: Path, settings: Settings, scrub: Callable[[str], str]) -> None:
        self._folder, self._settings, self._scrub = folder, settings, scrub

    def add(self, page: MetricsPage) -> None:
        pass

    def close(self) -> None:
        pass
