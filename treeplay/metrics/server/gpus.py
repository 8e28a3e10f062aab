"""One GPU's readings, summed up over the window in constant memory.

An exporter repeats its values until it next asks the GPU, by default for 30 s. So a value counts
only once it has changed within the window, and a counter only at the moments when it moved.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from treeplay.store.evidence import GpuReading
from treeplay.store.record import NS_PER_S

_TOLERANCE = 0.03
_MOST = 0.8  # of the window: what must be read, and what energy must be measured over
_HALF = 0.5  # of the window: what a mean of clocks must cover
_LONGEST_GAP_NS = 5 * NS_PER_S  # between readings; in a longer one the GPU is unread
_OLDEST_VALUE_NS = 65 * NS_PER_S  # an exporter that repeats itself for longer is stuck
_LONGEST_STEP_NS = NS_PER_S // 2  # a counter that stands still for longer is a stale copy
_FEWEST_POWER_READINGS = 10
_WORST_MISMATCH = 2  # between the counter and the power, as a factor
_GAUGES = ("sm_mhz", "memory_mhz", "watts", "celsius")


class PowerDraw(NamedTuple):
    watts: float | None  # mean over the window
    is_counted: bool = False  # it is from the energy counter
    no_energy: str | None = None  # why no energy may be derived from it


class _CounterMove(NamedTuple):
    t_ns: float
    joules: float
    slack_ns: int = 0  # it may have moved this much earlier


class _EnergyCounter:
    def __init__(self, start_ns: int, end_ns: int) -> None:
        self.was_reset = False
        self.latest: _CounterMove | None = None
        self._start_ns, self._end_ns = start_ns, end_ns
        self._is_stale = False
        self._moves: list[_CounterMove] = []  # the first and the last in the window
        self._edges: dict[int, _CounterMove] = {}

    def add(self, t_ns: int, joules: float) -> None:
        before, self.latest = self.latest, _CounterMove(t_ns, joules)
        if before is None or t_ns < self._start_ns or before.t_ns > self._end_ns:
            return
        gap_ns = int(t_ns - before.t_ns)
        if t_ns > self._start_ns and before.t_ns < self._end_ns:
            self.was_reset |= joules < before.joules
            self._is_stale |= joules == before.joules and gap_ns > _LONGEST_STEP_NS
        if joules > before.joules and t_ns <= self._end_ns:
            self._moves[1:] = [_CounterMove(t_ns, joules, gap_ns)]
        for edge_ns in (self._start_ns, self._end_ns):
            if before.t_ns <= edge_ns <= t_ns and 0 < gap_ns <= _LONGEST_GAP_NS:
                part = (joules - before.joules) * (edge_ns - before.t_ns) / gap_ns
                self._edges[edge_ns] = _CounterMove(edge_ns, before.joules + part)

    def watts(self) -> float | None:
        if self.was_reset or len(self._moves) < 2:
            return None
        first, last = self._moves
        inside, span_ns = _slope(first, last), last.t_ns - first.t_ns
        if len(self._edges) == 2 and not self._is_stale:
            whole = _slope(self._edges[self._start_ns], self._edges[self._end_ns])
            # If the edges weigh this much, so does the guess at when their energy was used.
            return whole if abs(whole - inside) <= _TOLERANCE * whole else None
        if self._is_stale and max(first.slack_ns, last.slack_ns) > _TOLERANCE * span_ns:
            return None
        return inside if span_ns >= _MOST * (self._end_ns - self._start_ns) else None


def _slope(first: _CounterMove, last: _CounterMove) -> float:
    return (last.joules - first.joules) * NS_PER_S / (last.t_ns - first.t_ns)


class GpuMeter:
    def __init__(self, start_ns: int, end_ns: int) -> None:
        self.source: str | None = None
        self.failure: str | None = None
        self.reports_throttling = False
        self._start_ns, self._end_ns, self._window_ns = start_ns, end_ns, end_ns - start_ns
        self._counter = _EnergyCounter(start_ns, end_ns)
        self._latest: GpuReading | None = None
        self._fresh: list[GpuReading] = []  # the first and the last in the window
        self._fresh_count = 0
        self._read_ns = self._current_ns = 0
        self._known_ns: dict[str, int] = defaultdict(int)  # by field
        self._sums: dict[str, float] = defaultdict(float)  # by field: value times nanoseconds
        self._throttled_ns: dict[str, int] = defaultdict(int)  # by cause
        self._hottest = 0.0

    def add(self, reading: GpuReading) -> None:
        before, t_ns = self._latest, reading.t_ns
        if before and t_ns <= before.t_ns:
            return
        self._latest, self.source = reading, reading.source
        self.reports_throttling |= reading.throttled_by is not None or bool(reading.throttled_ticks)
        if reading.joules is not None:
            self._counter.add(t_ns, reading.joules)
        if before and t_ns - before.t_ns <= _LONGEST_GAP_NS:
            held_ns = max(0, min(t_ns, self._end_ns) - max(before.t_ns, self._start_ns))
            self._read_ns += held_ns
            if self._fresh and before.t_ns - self._fresh[-1].t_ns <= _OLDEST_VALUE_NS:
                self._hold(before, held_ns)
        if self._start_ns <= t_ns <= self._end_ns and self._is_fresh(reading, before):
            self._fresh[1:] = [reading]
            self._fresh_count += 1
            self._hottest = max(self._hottest, reading.celsius or 0)

    @property
    def is_current(self) -> bool:
        return self._current_ns >= _HALF * self._window_ns

    @property
    def was_reset(self) -> bool:
        return self._counter.was_reset

    @property
    def too_short(self) -> str:
        if self.source == "nvml":
            return "the window is too short for readings a second apart (run for longer)"
        flag = ", or lower dcgm-exporter's --collect-interval" if self.source == "dcgm" else ""
        return f"the exporter's values changed too seldom for this window (run for longer{flag})"

    def why_unread(self) -> str | None:
        if (share := self._read_ns / self._window_ns) >= _MOST:
            return None
        cause = f" ({self.failure})" if self.failure else ""
        return f"a GPU was unread for {1 - share:.0%} of the window{cause}"

    def mean(self, field: str, least_share: float = _HALF) -> float | None:
        known_ns = self._known_ns[field]
        return self._sums[field] / known_ns if known_ns >= least_share * self._window_ns else None

    def hottest_celsius(self) -> float | None:
        return None if self.mean("celsius") is None else self._hottest

    def draw(self) -> PowerDraw:
        has_enough = self._fresh_count >= _FEWEST_POWER_READINGS
        power = self.mean("watts", _MOST) if has_enough else None
        if self.was_reset:
            return PowerDraw(power, no_energy="a GPU's counters were reset")
        if counted := self._counter.watts():
            if power and not 1 / _WORST_MISMATCH < counted / power < _WORST_MISMATCH:
                return PowerDraw(None, no_energy="a GPU's energy counter contradicts its power")
            return PowerDraw(counted, is_counted=True)
        if self._counter.latest:  # Spot readings are no better than a counter that falls short.
            return PowerDraw(power, no_energy=self.too_short)
        if self.is_current and not self._known_ns["watts"]:
            return PowerDraw(None, no_energy="a GPU reports neither energy nor power")
        return PowerDraw(power, no_energy=None if power else self.too_short)

    def throttling(self) -> tuple[float, dict[str, float]] | None:
        """The share of the time, and the same by cause."""
        if (share := self.mean("throttled_by")) is not None:
            known_ns = self._known_ns["throttled_by"]
            return share, {cause: ns / known_ns for cause, ns in self._throttled_ns.items()}
        if len(self._fresh) < 2 or self.was_reset:
            return None
        first, last = self._fresh
        span_ns = last.t_ns - first.t_ns
        ticks = (last.ticks or 0) - (first.ticks or 0) if first.ticks or last.ticks else span_ns
        causes = sorted(first.throttled_ticks.keys() & last.throttled_ticks.keys())
        if not causes or ticks <= 0 or span_ns < _HALF * self._window_ns:
            return None
        shares = {
            cause: min(1, (last.throttled_ticks[cause] - first.throttled_ticks[cause]) / ticks)
            for cause in causes
        }
        # Counters do not tell how causes overlap, so the largest stands for all.
        return (max(shares.values()), shares) if min(shares.values()) >= 0 else None

    def _is_fresh(self, reading: GpuReading, before: GpuReading | None) -> bool:
        if reading.source == "nvml":
            return True
        if before is None or before.t_ns < self._start_ns:
            return False
        return replace(before, t_ns=reading.t_ns) != reading

    def _hold(self, reading: GpuReading, held_ns: int) -> None:
        """A reading stands until the next."""
        self._current_ns += held_ns
        values = {field: getattr(reading, field) for field in _GAUGES}
        if reading.throttled_by is not None:
            values["throttled_by"] = bool(reading.throttled_by)
        for field, value in values.items():
            if value is not None:
                self._known_ns[field] += held_ns
                self._sums[field] += value * held_ns
        for cause in reading.throttled_by or ():
            self._throttled_ns[cause] += held_ns
