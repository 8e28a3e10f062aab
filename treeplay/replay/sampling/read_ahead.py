"""This module reads trees in a thread, and reports the time lost when that thread falls behind.

The scheduler blocks its event loop while it waits for a tree, so every lane waits too. A short wait
is ignored, and a longer one gives a warning. If waits take over 1% of the measurement window, the
run is client-limited and so invalid.
"""

import queue
import threading
import time
from collections.abc import Iterator

from treeplay.replay.schedule.shapes.shape import SampledTree
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.state import State
from treeplay.traces.trace_set import TraceSet

_HARMLESS_WAIT_S = 0.25  # in total
_HARMLESS_WINDOW_SHARE = 0.01
_MIN_TIMEOUT_S = 30.0
# In a wait this short, parsing counts as the client's ordinary work, which the CPU check covers.
_SHORT_WAIT_S = 0.05


class TraceWaits:
    """This class sums the waits, and keeps their notice current in a state that is saved often."""

    def __init__(self, settings: Settings, state: State, trace_set: TraceSet | None) -> None:
        self._state = state
        self._duration_s = settings.duration
        self._window_began_s: float | None = None
        self._waited_in_window_s = 0.0
        self._waited_outside_s = 0.0
        self._has_timed_out = False
        if trace_set is None:
            self._cause = "sessions were generated too slowly; save them first with treeplay synth"
        elif trace_set.is_on_disk:
            self._cause = (
                f"{settings.trace} was read too slowly; put it on a faster disk, "
                "or use fewer traces with --max-traces"
            )
        else:
            self._cause = (
                f"--trace {settings.trace} did not arrive fast enough; save it to a file first"
            )

    @property
    def timeout_s(self) -> float:
        """Return how long to wait for one tree. A longer wait would make the run invalid anyway."""
        return max(_MIN_TIMEOUT_S, _HARMLESS_WINDOW_SHARE * (self._duration_s or 0))

    def note(self, waited_s: float, now_s: float, timed_out: bool = False) -> None:
        """Add the wait for one tree, and update the notice.

        Call this even if the wait was zero. A window with no set duration keeps growing, so an
        early wait may become harmless.
        """
        state, window = self._state, self._state.window
        if timed_out:
            self._has_timed_out = True
        if window.start_ns is None or window.is_closed:
            self._waited_outside_s += waited_s
        else:
            self._waited_in_window_s += waited_s
            if self._window_began_s is None:
                self._window_began_s = now_s - waited_s
        total_s = self._waited_in_window_s + self._waited_outside_s
        if total_s <= _HARMLESS_WAIT_S:
            return
        elapsed_s = 0 if self._window_began_s is None else now_s - self._window_began_s
        limit_s = max(_HARMLESS_WAIT_S, _HARMLESS_WINDOW_SHARE * (self._duration_s or elapsed_s))
        state.withdraw(Code.TRACES_TOO_SLOW)
        text = f"all sessions waited for the next trace, for {total_s:.1f} s in all: {self._cause}"
        if self._waited_in_window_s > limit_s or self._has_timed_out:
            state.add_problem(Notice(Code.TRACES_TOO_SLOW, f"the client limited the run: {text}"))
        else:
            state.add_notes(Notice(Code.TRACES_TOO_SLOW, text))


class ReadAhead:
    """A thread keeps up to `queue_size` trees ready, and iterating takes them in order."""

    def __init__(self, trees: Iterator[SampledTree], queue_size: int, waits: TraceWaits) -> None:
        self._trees = trees
        self._waits = waits
        # None marks the end of the trees. An exception is raised again in the thread that takes it.
        self._ready: queue.Queue[SampledTree | Exception | None] = queue.Queue(queue_size)
        self._is_closed = False
        threading.Thread(target=self._read, daemon=True).start()

    def __iter__(self) -> Iterator[SampledTree]:
        while item := self._take():
            if isinstance(item, Exception):
                raise item
            yield item

    def close(self) -> None:
        self._is_closed = True
        while not self._ready.empty():  # The thread may be blocked on a full queue.
            self._ready.get()

    def _read(self) -> None:
        try:
            for sampled in self._trees:
                self._ready.put(sampled)
                if self._is_closed:
                    return
            self._ready.put(None)
        except Exception as error:
            self._ready.put(error)

    def _take(self) -> SampledTree | Exception | None:
        if not self._ready.empty():
            self._waits.note(0, time.monotonic())
            return self._ready.get()
        began_s = time.monotonic()
        cpu_before_s = time.process_time()
        timed_out = False
        try:
            item = self._ready.get(timeout=self._waits.timeout_s)
        except queue.Empty:
            item = None
            timed_out = True
        waited_s = time.monotonic() - began_s
        if waited_s < _SHORT_WAIT_S:
            waited_s = max(waited_s - (time.process_time() - cpu_before_s), 0)
        self._waits.note(waited_s, time.monotonic(), timed_out)
        return item
