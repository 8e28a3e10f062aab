"""Show progress on stderr: as a live panel in a terminal, and as plain lines in a pipe or in CI."""

import os
import sys
import time
from typing import TYPE_CHECKING

from treeplay.cli.terminal import screen
from treeplay.cli.terminal.answers import AnswerView
from treeplay.replay.driver import Driver
from treeplay.replay.tracking.live_metrics import LiveMetrics
from treeplay.reports.text import number_text, printable, printable_line
from treeplay.store.record import NS_PER_S
from treeplay.values import count_of

if TYPE_CHECKING:
    from rich.console import RenderableType

_FIRST_INTERVAL_S = 2.0
_MAX_INTERVAL_S = 30.0
_UNKNOWN = "-"


def choose_view(as_json: bool) -> "PlainView":
    is_terminal = sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return PanelView(as_json) if is_terminal and not os.environ.get("CI") else PlainView(as_json)


class PlainView(AnswerView):
    """This view prints a line as each phase begins, and then at intervals that double."""

    def __init__(self, as_json: bool) -> None:
        super().__init__(as_json)
        self._phase = ""
        self._next_line_at = 0.0
        self._interval_s = _FIRST_INTERVAL_S

    def step(self, text: str) -> None:
        screen.note(text)

    def update(self, driver: Driver, figures: LiveMetrics) -> None:
        recent = _recent_figures(figures)
        now = time.monotonic()
        if driver.phases.name != self._phase:
            self._phase = driver.phases.name
            self._next_line_at = now
            self._interval_s = _FIRST_INTERVAL_S
        if now < self._next_line_at or self._phase == "starting":
            return
        self._next_line_at = now + self._interval_s
        self._interval_s = min(2 * self._interval_s, _MAX_INTERVAL_S)
        line = f"{_phase_text(driver, figures)}: {_load_text(driver, figures)}"
        known = [f"{name} {value}" for name, value in recent.items() if value != _UNKNOWN]
        if known:
            line += f"; {', '.join(known)}"
        screen.note(line)


class PanelView(PlainView):
    """This view redraws a panel in place. It imports rich, which a run in a pipe never loads."""

    def __init__(self, as_json: bool) -> None:
        from treeplay.cli.terminal.panel import LivePanel

        super().__init__(as_json)
        self._panel = LivePanel(sys.stderr)

    def step(self, text: str) -> None:
        from rich.text import Text

        self._panel.draw(Text(printable_line(f"{text} ..."), style="dim"))

    def update(self, driver: Driver, figures: LiveMetrics) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        heading = Table.grid(padding=(0, 2))
        share_done = driver.phases.share_done()
        bar = ProgressBar(None if share_done is None else 1, share_done or 0, width=30)
        heading.add_row(Text(_phase_text(driver, figures), style="bold"), bar)
        recent = _recent_figures(figures)
        table = Table(*recent, box=None, header_style="dim", padding=(0, 3, 0, 0))
        table.add_row(*(Text(value, style="bold cyan") for value in recent.values()))
        rows: list[RenderableType] = [heading, Text(_load_text(driver, figures)), table]
        if failure := figures.last_failure:
            text = printable(f"last failure: {failure.cause}: {failure.message}")
            rows.append(Text(" ".join(text.split()), "red", overflow="ellipsis", no_wrap=True))
        self._panel.draw(Group(*rows))

    def close(self) -> None:
        self._panel.clear()


def _phase_text(driver: Driver, figures: LiveMetrics) -> str:
    phases = driver.phases
    if phases.deadline_ns is not None:
        return f"{phases.name}, {_clock_text(phases.deadline_ns - driver.clock.now_ns())} left"
    parts = [phases.name]
    if phases.expected:
        parts.append(f"{phases.ended():,} of {count_of(phases.expected, 'request')}")
    if phases.name == "priming" and phases.primer_tokens:
        parts.append(f"{figures.primed_tokens:,} of {phases.primer_tokens:,} prompt tokens")
    parts.append(f"{_clock_text(phases.elapsed_ns())} so far")
    return ", ".join(parts)


def _clock_text(duration_ns: int) -> str:
    minutes, seconds = divmod(max(duration_ns, 0) // NS_PER_S, 60)
    return f"{minutes}:{seconds:02}"


def _load_text(driver: Driver, figures: LiveMetrics) -> str:
    scheduler = driver.scheduler
    return (
        f"{count_of(len(scheduler.plays), 'session')}, "
        f"{count_of(scheduler.in_flight, 'request')} in flight, "
        f"{figures.outcomes['ok']:,} ok, {figures.outcomes['failed']:,} failed"
    )


def _recent_figures(figures: LiveMetrics) -> dict[str, str]:
    recent = figures.recent()
    return {
        "output tok/s": number_text(recent.output_tok_s) if recent.output_tok_s else _UNKNOWN,
        "TTFT p50": _UNKNOWN if recent.ttft_ms is None else f"{number_text(recent.ttft_ms)} ms",
        "prefix hit rate": _UNKNOWN if recent.prefix_hit is None else f"{recent.prefix_hit:.1%}",
        "acceptance length": (
            _UNKNOWN if recent.accept_length is None else f"{recent.accept_length:.2f}"
        ),
    }
