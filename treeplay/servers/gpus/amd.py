"""The series of AMD's device-metrics-exporter."""

from collections import defaultdict
from statistics import fmean

from treeplay.servers.gpus.source import POWER_CAP, THERMAL, Gpu
from treeplay.servers.prometheus import read_series
from treeplay.store.evidence import GpuReading

# A model has only some of each. The first that it has is used.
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
_BLANKS = (2.0**16 - 1, 2.0**32 - 1, 2.0**64)


def read_amd(page: str, node: str, t_ns: int) -> dict[Gpu, GpuReading]:
    # By series, then by clock: each die has a clock, and each workload repeats the series.
    found: dict[Gpu, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for name, labels, value in read_series(page, _NAMES):
        # The first partition speaks for the whole GPU.
        is_first = not labels.get("gpu_partition_id", "").lstrip("0").isdigit()
        if "gpu_id" not in labels or not is_first or value in _BLANKS:
            continue
        index, name = labels["gpu_id"], name.removeprefix("amd_")
        if name == _CLOCK:
            name = labels.get("clock_type", "").lower().removeprefix("gpu_clock_type_")
        gpu = Gpu(f"{node} GPU {index}", index, labels.get("gpu_uuid", ""))
        found[gpu][name][labels.get("clock_index", "")] = value
    return {gpu: _reading(series, t_ns) for gpu, series in found.items()}


def _reading(series: dict[str, dict[str, float]], t_ns: int) -> GpuReading:
    def first(*names: str) -> float | None:
        """A sensor that the model lacks may read 0."""
        known = (list(filter(None, series[name].values())) for name in names)
        return next((fmean(values) for values in known if values), None)

    ticks, microjoules = first(_TICKS), first(_ENERGY)
    violations = {why: first(name) or 0 for name, why in _VIOLATIONS.items() if series[name]}
    return GpuReading(
        "amd",
        t_ns,
        sm_mhz=first("system"),
        memory_mhz=first("memory"),
        watts=first(*_POWERS),
        celsius=first(*_TEMPERATURES),
        joules=microjoules and microjoules / 1e6,
        throttled_ticks=violations if ticks else {},
        ticks=ticks,
    )
