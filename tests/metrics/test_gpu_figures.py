import math

import msgspec
import pytest

from tests.metrics.runs import begin_run
from treeplay.metrics.server.gpus import gpu_figures
from treeplay.store.diagnostics import GPUS, GpuFigures, GpuReading, GpuSample
from treeplay.store.folder import RunFolder
from treeplay.store.manifest import ServerFacts
from treeplay.store.state import State

S = 10**9


@pytest.fixture
def folder(tmp_path):
    begin_run(tmp_path, ServerFacts()).close(State())
    return RunFolder(tmp_path)


@pytest.fixture
def figures(folder):
    def figures_of(gpus, start_s, end_s, tokens=1000):
        """A GPU is a function from the second to its reading, or to None while it is unread."""
        with (folder.path / GPUS).open("wb") as file:
            for second in range(math.ceil(end_s) + 1):
                readings = {str(index): gpu(second) for index, gpu in enumerate(gpus)}
                failed = {name: "HTTP 503" for name, value in readings.items() if not value}
                read = {name: value for name, value in readings.items() if value}
                file.write(msgspec.json.encode(GpuSample(second * S, read, failed)) + b"\n")
        return gpu_figures(folder, int(start_s * S), int(end_s * S), tokens)

    return figures_of


def gpu(source="nvml", every_s=1, **fields):
    """Return a GPU that draws 500 W. A field may be a function of the second of collection."""
    usual = {"sm_mhz": 1980, "memory_mhz": 2619, "watts": 500, "celsius": 60, "throttled_by": []}
    fields = usual | {"joules": lambda t: 1e6 + 500 * t} | fields

    def read(second):
        t = second // every_s * every_s
        values = {name: value(t) if callable(value) else value for name, value in fields.items()}
        return GpuReading(source, second * S, **values)

    return read


def test_a_run_without_the_file_has_no_figures(folder):
    assert gpu_figures(folder, 0, S, 1) is None


def test_a_worked_example(figures):
    capped = gpu(
        sm_mhz=lambda t: 1980 if t < 13 else 1580,
        celsius=lambda t: 99 if t < 2 else 70,
        throttled_by=lambda t: [] if t < 13 else ["power cap"],
    )
    assert figures([gpu(), capped], 3, 23) == GpuFigures(
        "nvml", 2, 1880, 1780, 2619, 1000, 70, 0.25, {"power cap": 0.25}, 20_000, 20, "counter"
    )


def test_the_counter_is_interpolated_to_the_edges(figures):
    rising = gpu(joules=lambda t: 1e6 + 400 * t + t**2)
    assert figures([rising], 10.5, 50.5).joules == 400 * 40 + 50.5**2 - 10.5**2


def test_energy_is_unknown_if_it_depends_too_much_on_the_edges(figures):
    burst = gpu(joules=lambda t: 1e6 + 600 * min(max(t, 1.5), 4.5))
    found = figures([burst], 1.5, 4.5)
    assert (found.joules, found.sm_mhz) == (None, 1980) and "too short" in found.reason


def test_without_a_counter_energy_is_from_power(figures):
    found = figures([gpu(), gpu("amd", joules=None, watts=lambda t: 300 + t % 2)], 0, 21)
    assert (found.source, found.energy_source) == ("amd, nvml", "power")
    assert found.joules == pytest.approx(800.5 * 21)


def test_stale_values_count_from_when_they_changed(figures):
    """Until the window begins, the GPU idles at 100 W and 345 MHz."""
    stale = gpu(
        "dcgm",
        30,
        sm_mhz=lambda t: 345 if t < 35 else 1980,
        joules=lambda t: 1e6 + 100 * t + 400 * max(0, t - 35),
        throttled_by=None,
    )
    found = figures([stale], 35, 335)
    assert (found.sm_mhz, found.watts, found.joules) == (1980, 500, 150_000)
    assert found.throttled_share is None and "DCGM_FI_DEV_CLOCKS_EVENT_REASONS" in found.reason


@pytest.mark.parametrize(("end_s", "sm_mhz"), [(55, None), (100, 1980)])
def test_a_window_too_short_for_the_exporter_names_its_flag(figures, end_s, sm_mhz):
    found = figures([gpu("dcgm", 30)], 35, end_s)
    assert (found.sm_mhz, found.watts, found.joules) == (sm_mhz, None, None)
    assert "--collect-interval" in found.reason


def test_a_reset_leaves_the_energy_unknown(figures):
    found = figures([gpu(), gpu(joules=lambda t: 1 + 500 * (t % 15))], 0, 20)
    assert (found.joules, found.watts, found.reason) == (None, 1000, "a GPU's counters were reset")


def test_a_counter_in_another_unit_is_not_believed(figures):
    found = figures([gpu("amd", joules=lambda t: 1 + 500 / 15.3 * t)], 0, 20)
    assert found.joules is None and "contradicts" in found.reason


@pytest.mark.parametrize(("until_s", "share"), [(0, "100%"), (11, "50%")])
def test_one_unread_gpu_leaves_every_figure_unknown(figures, until_s, share):
    found = figures([gpu(), lambda t: gpu()(t) if t < until_s else None], 0, 20)
    reason = f"a GPU was unread for {share} of the window (HTTP 503)"
    assert found == GpuFigures("nvml", 2, reason_code="gpu_metrics_partial", reason=reason)


def test_a_short_gap_loses_no_energy(figures):
    assert figures([lambda t: None if 20 < t < 30 else gpu()(t)], 0, 100).joules == 50_000


@pytest.mark.parametrize(("source", "ticks", "per_s"), [("dcgm", None, S), ("amd", True, 1000)])
def test_throttling_from_counters(figures, source, ticks, per_s):
    throttled = gpu(
        source,
        throttled_by=None,
        throttled_ticks=lambda t: {"power cap": 0.4 * per_s * t, "thermal": 0},
        ticks=ticks and (lambda t: per_s * t),
    )
    found = figures([throttled], 0, 20)
    assert (found.throttled_share, found.throttled_by) == (0.4, {"power cap": 0.4})


def test_no_tokens_leave_only_the_ratio_unknown(figures):
    found = figures([gpu()], 0, 20, tokens=None)
    assert (found.joules, found.joules_per_token) == (10_000, None)
