"""This module summarizes `gpus.jsonl`: the clocks, throttling, power and energy in the window.

Each GPU's readings are summarized in constant memory, and then combined. A figure is None, with a
reason, if any GPU lacks it or was unread for over a fifth of the window.

An exporter repeats its values until it next queries the GPU, which dcgm-exporter does every 30 s by
default. So a value counts only once it has changed within the window, and a counter counts only at
the moments when it changed. Energy is then scaled up from the counter's first change to its last,
which must span 80% of the window. Energy is None after a counter reset, or if the counter and the
power readings differ twofold. A GPU with no energy counter uses power multiplied by time.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from treeplay.store.codes import Code
from treeplay.store.diagnostics import GPUS, GpuFigures, GpuReading, GpuSample
from treeplay.store.folder import RunFolder
from treeplay.store.record import NS_PER_S

_TOLERANCE = 0.03
_MIN_COVERAGE = 0.8  # the share of the window that must be read, and that energy must cover
_MIN_GAUGE_COVERAGE = 0.5  # the share of the window that a gauge's mean must cover
_MAX_GAP_NS = 5 * NS_PER_S  # In a longer gap between readings, the GPU counts as unread.
_MAX_VALUE_AGE_NS = 65 * NS_PER_S  # An exporter that repeats its values for longer is stuck.
_MAX_COUNTER_PAUSE_NS = NS_PER_S // 2  # An energy counter that pauses longer is a cached copy.
_MIN_POWER_READINGS = 10
_MAX_MISMATCH_FACTOR = 2  # between the energy counter and the power readings
_COUNTERS_RESET = "a GPU's counters were reset"
_THROTTLING_REMEDIES = {
    "dcgm": "add DCGM_FI_DEV_CLOCKS_EVENT_REASONS to dcgm-exporter's --collectors file",
}
_GAUGES = ("sm_mhz", "memory_mhz", "watts", "celsius")


class _PowerDraw(NamedTuple):
    watts: float | None  # the mean over the window
    is_from_counter: bool = False
    why_no_energy: str | None = None  # why `watts` must not be used to derive energy


class _EnergyPoint(NamedTuple):
    t_ns: float
    joules: float
    uncertainty_ns: int = 0  # The counter may have changed this much earlier.


class _EnergyCounter:
    def __init__(self, start_ns: int, end_ns: int) -> None:
        self.was_reset = False
        self.latest: _EnergyPoint | None = None
        self._start_ns, self._end_ns = start_ns, end_ns
        self._is_stale = False
        self._changes: list[_EnergyPoint] = []  # the first and the last change in the window
        self._at_edges: dict[int, _EnergyPoint] = {}  # interpolated to the window's start and end

    def add(self, t_ns: int, joules: float) -> None:
        previous = self.latest
        self.latest = _EnergyPoint(t_ns, joules)
        if previous is None or t_ns < self._start_ns or previous.t_ns > self._end_ns:
            return
        gap_ns = int(t_ns - previous.t_ns)
        if t_ns > self._start_ns and previous.t_ns < self._end_ns:
            self.was_reset |= joules < previous.joules
            self._is_stale |= joules == previous.joules and gap_ns > _MAX_COUNTER_PAUSE_NS
        if joules > previous.joules and t_ns <= self._end_ns:
            self._changes[1:] = [_EnergyPoint(t_ns, joules, gap_ns)]
        for edge_ns in (self._start_ns, self._end_ns):
            if previous.t_ns <= edge_ns <= t_ns and 0 < gap_ns <= _MAX_GAP_NS:
                part = (joules - previous.joules) * (edge_ns - previous.t_ns) / gap_ns
                self._at_edges[edge_ns] = _EnergyPoint(edge_ns, previous.joules + part)

    def watts(self) -> float | None:
        """Return the mean power in the window, or None if the counter cannot give it reliably."""
        if self.was_reset or len(self._changes) < 2:
            return None
        first, last = self._changes
        inner_watts = _mean_watts(first, last)
        span_ns = last.t_ns - first.t_ns
        if len(self._at_edges) == 2 and not self._is_stale:
            window_watts = _mean_watts(self._at_edges[self._start_ns], self._at_edges[self._end_ns])
            if abs(window_watts - inner_watts) > _TOLERANCE * window_watts:
                return None  # The result depends too much on the interpolation at the edges.
            return window_watts
        if self._is_stale and max(first.uncertainty_ns, last.uncertainty_ns) > _TOLERANCE * span_ns:
            return None
        return inner_watts if span_ns >= _MIN_COVERAGE * (self._end_ns - self._start_ns) else None


def _mean_watts(first: _EnergyPoint, last: _EnergyPoint) -> float:
    return (last.joules - first.joules) * NS_PER_S / (last.t_ns - first.t_ns)


class _GpuMeter:
    """This class summarizes one GPU's readings. A fresh reading is one that is not a repeat."""

    def __init__(self, start_ns: int, end_ns: int) -> None:
        self.source: str | None = None
        self.failure: str | None = None
        self.reports_throttling = False
        self._start_ns, self._end_ns = start_ns, end_ns
        self._window_ns = end_ns - start_ns
        self._counter = _EnergyCounter(start_ns, end_ns)
        self._latest: GpuReading | None = None
        self._fresh: list[GpuReading] = []  # the first and the last fresh reading in the window
        self._fresh_count = 0
        self._read_ns = self._fresh_ns = 0
        self._known_ns: dict[str, int] = defaultdict(int)  # by field
        self._sums: dict[str, float] = defaultdict(float)  # by field: value times nanoseconds
        self._throttled_ns: dict[str, int] = defaultdict(int)  # by cause
        self._hottest = 0.0

    def add(self, reading: GpuReading) -> None:
        previous = self._latest
        t_ns = reading.t_ns
        if previous and t_ns <= previous.t_ns:
            return
        self._latest = reading
        self.source = reading.source
        self.reports_throttling |= reading.throttled_by is not None or bool(reading.throttled_ticks)
        if reading.joules is not None:
            self._counter.add(t_ns, reading.joules)
        if previous and t_ns - previous.t_ns <= _MAX_GAP_NS:
            duration_ns = max(0, min(t_ns, self._end_ns) - max(previous.t_ns, self._start_ns))
            self._read_ns += duration_ns
            if self._fresh and previous.t_ns - self._fresh[-1].t_ns <= _MAX_VALUE_AGE_NS:
                self._accumulate(previous, duration_ns)
        if self._start_ns <= t_ns <= self._end_ns and self._is_fresh(reading, previous):
            self._fresh[1:] = [reading]
            self._fresh_count += 1
            self._hottest = max(self._hottest, reading.celsius or 0)

    @property
    def has_fresh_values(self) -> bool:
        return self._fresh_ns >= _MIN_GAUGE_COVERAGE * self._window_ns

    @property
    def was_reset(self) -> bool:
        return self._counter.was_reset

    @property
    def too_short_reason(self) -> str:
        if self.source == "nvml":
            return "the window is too short for one reading per second (run for longer)"
        flag = ", or lower dcgm-exporter's --collect-interval" if self.source == "dcgm" else ""
        return f"the exporter's values changed too seldom for this window (run for longer{flag})"

    def why_unread(self) -> str | None:
        if (share := self._read_ns / self._window_ns) >= _MIN_COVERAGE:
            return None
        cause = f" ({self.failure})" if self.failure else ""
        return f"a GPU was unread for {1 - share:.0%} of the window{cause}"

    def mean(self, field: str, min_coverage: float = _MIN_GAUGE_COVERAGE) -> float | None:
        known_ns = self._known_ns[field]
        return self._sums[field] / known_ns if known_ns >= min_coverage * self._window_ns else None

    def hottest_celsius(self) -> float | None:
        return None if self.mean("celsius") is None else self._hottest

    def draw(self) -> _PowerDraw:
        has_enough = self._fresh_count >= _MIN_POWER_READINGS
        power = self.mean("watts", _MIN_COVERAGE) if has_enough else None
        if self.was_reset:
            return _PowerDraw(power, why_no_energy=_COUNTERS_RESET)
        if counter_watts := self._counter.watts():
            mismatch = counter_watts / power if power else 1
            if not 1 / _MAX_MISMATCH_FACTOR < mismatch < _MAX_MISMATCH_FACTOR:
                reason = "a GPU's energy counter contradicts its power readings"
                return _PowerDraw(None, why_no_energy=reason)
            return _PowerDraw(counter_watts, is_from_counter=True)
        # If the window is too short for the counter, it is too short for power readings as well.
        if self._counter.latest:
            return _PowerDraw(power, why_no_energy=self.too_short_reason)
        if self.has_fresh_values and not self._known_ns["watts"]:
            return _PowerDraw(None, why_no_energy="a GPU reports neither energy nor power")
        return _PowerDraw(power, why_no_energy=None if power else self.too_short_reason)

    def throttling(self) -> tuple[float, dict[str, float]] | None:
        """Return the share of the time spent throttled, in total and by cause."""
        if (share := self.mean("throttled_by")) is not None:
            known_ns = self._known_ns["throttled_by"]
            return share, {cause: ns / known_ns for cause, ns in self._throttled_ns.items()}
        if len(self._fresh) < 2 or self.was_reset:
            return None
        first, last = self._fresh
        span_ns = last.t_ns - first.t_ns
        ticks: float = span_ns
        if first.ticks or last.ticks:
            ticks = (last.ticks or 0) - (first.ticks or 0)
        causes = sorted(first.throttled_ticks.keys() & last.throttled_ticks.keys())
        if not causes or ticks <= 0 or span_ns < _MIN_GAUGE_COVERAGE * self._window_ns:
            return None
        shares = {
            cause: min(1, (last.throttled_ticks[cause] - first.throttled_ticks[cause]) / ticks)
            for cause in causes
        }
        # The counters do not show how the causes overlap, so the largest is taken as the total.
        return (max(shares.values()), shares) if min(shares.values()) >= 0 else None

    def _is_fresh(self, reading: GpuReading, previous: GpuReading | None) -> bool:
        if reading.source == "nvml":
            return True
        if previous is None or previous.t_ns < self._start_ns:
            return False
        return replace(previous, t_ns=reading.t_ns) != reading

    def _accumulate(self, reading: GpuReading, duration_ns: int) -> None:
        """Add a reading's values, weighted by the time until the next reading."""
        self._fresh_ns += duration_ns
        values = {field: getattr(reading, field) for field in _GAUGES}
        if reading.throttled_by is not None:
            values["throttled_by"] = bool(reading.throttled_by)
        for field, value in values.items():
            if value is not None:
                self._known_ns[field] += duration_ns
                self._sums[field] += value * duration_ns
        for cause in reading.throttled_by or ():
            self._throttled_ns[cause] += duration_ns


def gpu_figures(
    folder: RunFolder, start_ns: int, end_ns: int, output_tokens: float | None
) -> GpuFigures | None:
    if not (folder.path / GPUS).exists():
        return None
    meters: dict[str, _GpuMeter] = defaultdict(lambda: _GpuMeter(start_ns, end_ns))
    for sample in chain.from_iterable(folder.lines(GPUS, GpuSample)):
        for name, reading in sample.gpus.items():
            meters[name].add(reading)
        for name, problem in sample.failed.items():
            meters[name].failure = problem
    gpus = list(meters.values())
    sources = sorted({gpu.source for gpu in gpus if gpu.source})
    figures = GpuFigures(", ".join(sources) or None, len(gpus))
    if not gpus or end_ns <= start_ns:
        figures.reason = "no GPU was read in the window"
    elif unread := next(filter(None, (gpu.why_unread() for gpu in gpus)), None):
        figures.reason = unread
    else:
        reasons = [
            _add_gauges(figures, gpus),
            _add_energy(figures, gpus, (end_ns - start_ns) / NS_PER_S, output_tokens),
            _add_throttling(figures, gpus),
        ]
        figures.reason = "; ".join(dict.fromkeys(filter(None, reasons))) or None
    figures.reason_code = Code.GPU_METRICS_PARTIAL if figures.reason else None
    return figures


def _add_gauges(figures: GpuFigures, gpus: list[_GpuMeter]) -> str | None:
    """Fill in the clocks and the temperature, and return why any is missing."""
    if clocks := _all_or_none(gpu.mean("sm_mhz") for gpu in gpus):
        figures.sm_mhz = round(fmean(clocks), 1)
        figures.lowest_sm_mhz = round(min(clocks), 1)
    if memory := _all_or_none(gpu.mean("memory_mhz") for gpu in gpus):
        figures.memory_mhz = round(fmean(memory), 1)
    if temperatures := _all_or_none(gpu.hottest_celsius() for gpu in gpus):
        figures.hottest_celsius = max(temperatures)
    if stale := next((gpu for gpu in gpus if not gpu.has_fresh_values), None):
        return stale.too_short_reason
    known = {"SM clock": clocks, "memory clock": memory, "temperature": temperatures}
    missing = " or ".join(name for name, values in known.items() if not values)
    return f"a GPU reports no {missing}" if missing else None


def _add_energy(
    figures: GpuFigures, gpus: list[_GpuMeter], seconds: float, output_tokens: float | None
) -> str | None:
    """Fill in the power and the energy, and return why the energy is missing, if it is."""
    draws = [gpu.draw() for gpu in gpus]
    if watts := _all_or_none(draw.watts for draw in draws):
        figures.watts = round(sum(watts), 1)
    if reason := next((draw.why_no_energy for draw in draws if draw.why_no_energy), None):
        return reason
    joules = sum(watts) * seconds
    figures.joules = round(joules, 1)
    figures.energy_source = "counter" if all(draw.is_from_counter for draw in draws) else "power"
    if output_tokens:
        figures.joules_per_token = float(f"{joules / output_tokens:.5g}")
    return None


def _add_throttling(figures: GpuFigures, gpus: list[_GpuMeter]) -> str | None:
    """Fill in the throttling, and return why it is missing, if it is."""
    by_cause: dict[str, float] = defaultdict(float)
    shares = []
    for gpu in gpus:
        if not gpu.reports_throttling:
            remedy = _THROTTLING_REMEDIES.get(gpu.source or "")
            return "throttling is not reported" + (f" ({remedy})" if remedy else "")
        if (throttling := gpu.throttling()) is None:
            return _COUNTERS_RESET if gpu.was_reset else gpu.too_short_reason
        total_share, cause_shares = throttling
        shares.append(total_share)
        for cause, share in cause_shares.items():
            by_cause[cause] += share / len(gpus)
    figures.throttled_share = round(fmean(shares), 4)
    largest_first = sorted(by_cause.items(), key=lambda item: -item[1])
    figures.throttled_by = {cause: round(share, 4) for cause, share in largest_first if share}
    return None


def _all_or_none(values: Iterable[float | None]) -> list[float]:
    """Return all the values, or none if any is unknown, so that a part never passes for all."""
    values = list(values)
    known = [value for value in values if value is not None]
    return known if len(known) == len(values) else []
