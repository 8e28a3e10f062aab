"""Progress on stderr: a live panel in a terminal, and plain lines in a pipe or CI."""

import os
import sys
import time
from typing import TYPE_CHECKING

from treeplay.cli import screen
from treeplay.cli.answers import AnswerView
from treeplay.replay.driver import Driver
from treeplay.replay.live_figures import LiveFigures
from treeplay.reports.text import figure, printable, printable_line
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
            phase, load = _phase_text(driver, figures), _load_text(driver, figures)
            line = f"{phase}: {load}; {', '.join(known)}"
            screen.note(line.rstrip("; "))


class PanelView(PlainView):
    def __init__(self, as_json: bool) -> None:
        from treeplay.cli.panel import LivePanel

        super().__init__(as_json)
        self._panel = LivePanel(sys.stderr)

    def step(self, text: str) -> None:
        from rich.text import Text

        self._panel.draw(Text(printable_line(f"{text} ..."), style="dim"))

    def update(self, driver: Driver, figures: LiveFigures) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        head = Table.grid(padding=(0, 2))
        share = driver.phases.share_done()
        bar = ProgressBar(1 if share is not None else None, share or 0, width=30)
        head.add_row(Text(_phase_text(driver, figures), style="bold"), bar)
        numbers = _numbers(figures)
        table = Table(*numbers, box=None, header_style="dim", padding=(0, 3, 0, 0))
        table.add_row(*(Text(value, style="bold cyan") for value in numbers.values()))
        rows: list[RenderableType] = [head, Text(_load_text(driver, figures)), table]
        if failure := figures.last_failure:
            words = printable(f"last failure: {failure.cause}: {failure.message}")
            rows.append(Text(" ".join(words.split()), "red", overflow="ellipsis", no_wrap=True))
        self._panel.draw(Group(*rows))

    def close(self) -> None:
        self._panel.clear()


def _phase_text(driver: Driver, figures: LiveFigures) -> str:
    phases = driver.phases
    if phases.deadline_ns is not None:
        return f"{phases.name}, {_clock_text(phases.deadline_ns - driver.clock.now_ns())} left"
    parts = [phases.name]
    if phases.expected:
        parts.append(f"{phases.ended()} of {phases.expected}")
    if phases.name == "priming" and phases.primer_tokens:
        parts.append(f"{figures.primed_tokens:,} of {phases.primer_tokens:,} prompt tokens")
    return ", ".join([*parts, f"{_clock_text(phases.elapsed_ns())} so far"])


def _clock_text(span_ns: int) -> str:
    minutes, seconds = divmod(max(span_ns, 0) // NS_PER_S, 60)
    return f"{minutes}:{seconds:02}"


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
