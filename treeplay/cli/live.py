"""Progress on stderr: a live panel in a terminal, and plain lines in a pipe or CI."""

import contextlib
import os
import sys
import time
from typing import TYPE_CHECKING

from treeplay.cli import screen
from treeplay.cli.answers import AnswerView
from treeplay.replay.driver import Driver
from treeplay.replay.live_figures import LiveFigures
from treeplay.reports.text import figure, printable
from treeplay.store.record import NS_PER_S

if TYPE_CHECKING:
    from rich.console import RenderableType

_FIRST_LINE_AFTER_S = 2.0
_LONGEST_BETWEEN_LINES_S = 30.0


def choose_view(as_json: bool) -> "PlainView":
    is_watched = sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return PanelView(as_json) if is_watched and not os.environ.get("CI") else PlainView(as_json)


class PlainView(AnswerView):
    def __init__(self, as_json: bool) -> None:
        super().__init__(as_json)
        self._phase = ""
        self._next_line_at = 0.0
        self._pause_s = _FIRST_LINE_AFTER_S

    def step(self, text: str) -> None:
        screen.note(text)

    def update(self, driver: Driver, figures: LiveFigures) -> None:
        numbers, now = _numbers(figures), time.monotonic()
        if driver.phases.name != self._phase:
            self._phase = driver.phases.name
            self._next_line_at, self._pause_s = now, _FIRST_LINE_AFTER_S
        if now >= self._next_line_at and self._phase != "starting":
            self._next_line_at = now + self._pause_s
            self._pause_s = min(2 * self._pause_s, _LONGEST_BETWEEN_LINES_S)
            known = [f"{name} {value}" for name, value in numbers.items() if value != "-"]
            line = f"{_phase_text(driver)}: {_load_text(driver, figures)}; {', '.join(known)}"
            screen.note(line.rstrip("; "))


class PanelView(PlainView):
    def __init__(self, as_json: bool) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(as_json)
        # No thread of its own: it is drawn when the coordinator has a moment.
        self._live = Live(
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def step(self, text: str) -> None:
        from rich.text import Text

        self._draw(Text(printable(f"{text} ..."), style="dim"))

    def update(self, driver: Driver, figures: LiveFigures) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        head = Table.grid(padding=(0, 2))
        share = driver.phases.share_done()
        bar = ProgressBar(1 if share is not None else None, share or 0, width=30)
        head.add_row(Text(_phase_text(driver), style="bold"), bar)
        numbers = _numbers(figures)
        table = Table(*numbers, box=None, header_style="dim", padding=(0, 3, 0, 0))
        table.add_row(*(Text(value, style="bold cyan") for value in numbers.values()))
        rows: list[RenderableType] = [head, Text(_load_text(driver, figures)), table]
        if failure := figures.last_failure:
            words = printable(f"last failure: {failure.cause}: {failure.message}")
            rows.append(Text(" ".join(words.split()), "red", overflow="ellipsis", no_wrap=True))
        self._draw(Group(*rows))

    def close(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._live.stop()

    def _draw(self, content: "RenderableType") -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed terminal must not cost a run
            self._live.start()
            self._live.update(content, refresh=True)


def _phase_text(driver: Driver) -> str:
    phases = driver.phases
    if phases.deadline_ns is not None:
        left_s = max(phases.deadline_ns - driver.clock.now_ns(), 0) // NS_PER_S
        return f"{phases.name}, {left_s // 60}:{left_s % 60:02} left"
    if phases.expected:
        return f"{phases.name}, {phases.ended()} of {phases.expected}"
    return phases.name


def _load_text(driver: Driver, figures: LiveFigures) -> str:
    outcomes = figures.outcomes
    return (
        f"{len(driver.scheduler.plays)} trees, {driver.scheduler.in_flight} requests in flight, "
        f"{outcomes['ok']:,} ok, {outcomes['failed']:,} failed"
    )


def _numbers(figures: LiveFigures) -> dict[str, str]:
    recent = figures.recent()
    return {
        "output tok/s": figure(recent.output_tok_s) if recent.output_tok_s else "-",
        "TTFT p50": "-" if recent.ttft_ms is None else f"{figure(recent.ttft_ms)} ms",
        "prefix hit": "-" if recent.prefix_hit is None else f"{recent.prefix_hit:.1%}",
        "accept length": "-" if recent.accept_length is None else f"{recent.accept_length:.2f}",
    }
