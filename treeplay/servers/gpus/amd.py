"""Read the series of AMD's device-metrics-exporter."""

from collections import defaultdict
from statistics import fmean

from treeplay.servers.gpus.source import POWER_CAP, THERMAL, Gpu
from treeplay.servers.scraping.prometheus import read_series
from treeplay.store.diagnostics import GpuReading

# A GPU model has only some of these series. The first one that it has is used.
_POWERS = ("gpu_package_power", "gpu_average_package_power", "gpu_power_usage")
_TEMPERATURES = ("gpu_junction_temperature", "gpu_edge_temperature")
_CLOCK = "gpu_clock"
_ENERGY = "gpu_energy_consumed"  # in microjoules
_TICKS = "gpu_violation_current_accumulated_counter"
_VIOLATIONS = {
    "gpu_violation_ppt_residency_accumulated": POWER_CAP,
    "gpu_violation_socket_thermal_residency_accumulated": THERMAL,
    "gpu_violation_hbm_thermal_residency_accumulated": "memory thermal",
    "gpu_violation_vr_thermal_residency_accumulated": "regulator thermal",
    "gpu_violation_processor_hot_residency_accumulated": "hardware slowdown",
}
_NAMES = frozenset(
    prefix + name
    for prefix in ("", "amd_")
    for name in (*_POWERS, *_TEMPERATURES, _CLOCK, _ENERGY, _TICKS, *_VIOLATIONS)
)
_MISSING_VALUE_MARKERS = (2.0**16 - 1, 2.0**32 - 1, 2.0**64)


def read_amd(page: str, node: str, t_ns: int) -> dict[Gpu, GpuReading]:
    # Values are kept by series and then by clock, since each die has a clock and each workload
    # repeats the series.
    series_by_gpu: dict[Gpu, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for name, labels, value in read_series(page, _NAMES):
        # The first partition reports the figures of the whole GPU.
        is_first_partition = not labels.get("gpu_partition_id", "").lstrip("0").isdigit()
        if "gpu_id" not in labels or not is_first_partition or value in _MISSING_VALUE_MARKERS:
            continue
        index, name = labels["gpu_id"], name.removeprefix("amd_")
        if name == _CLOCK:
            name = labels.get("clock_type", "").lower().removeprefix("gpu_clock_type_")
        gpu = Gpu(f"{node} GPU {index}", index, labels.get("gpu_uuid", ""))
        series_by_gpu[gpu][name][labels.get("clock_index", "")] = value
    return {gpu: _reading(series, t_ns) for gpu, series in series_by_gpu.items()}


def _reading(series: dict[str, dict[str, float]], t_ns: int) -> GpuReading:
    def first(*names: str) -> float | None:
        """Return the mean of the first series that is not 0, as an absent sensor may read 0."""
        for name in names:
            values = [value for value in series[name].values() if value]
            if values:
                return fmean(values)
        return None

    ticks, microjoules = first(_TICKS), first(_ENERGY)
    violations = {cause: first(name) or 0 for name, cause in _VIOLATIONS.items() if series[name]}
    return GpuReading(
        "amd",
        t_ns,
        sm_mhz=first("system"),
        memory_mhz=first("memory"),
        watts=first(*_POWERS),
        celsius=first(*_TEMPERATURES),
        joules=None if microjoules is None else microjoules / 1e6,
        throttled_ticks=violations if ticks else {},
        ticks=ticks,
    )
