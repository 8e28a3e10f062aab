"""Read the series of NVIDIA's dcgm-exporter."""

from treeplay.servers.gpus.source import POWER_CAP, THERMAL, Gpu, throttle_causes
from treeplay.servers.scraping.prometheus import read_series
from treeplay.store.diagnostics import GpuReading

_PREFIX = "DCGM_FI_DEV_"
_BITS = "bits"
# Each series maps to the figure that it gives, and the factor that converts it to that figure's
# unit. The first name of each pair is that of release 4.9 and later.
_SERIES = {
    "SM_CLOCK_HERTZ": ("sm_mhz", 1e-6),
    "SM_CLOCK": ("sm_mhz", 1),
    "MEMORY_CLOCK_HERTZ": ("memory_mhz", 1e-6),
    "MEM_CLOCK": ("memory_mhz", 1),
    "BOARD_POWER_WATTS": ("watts", 1),
    "POWER_USAGE": ("watts", 1),
    "GPU_TEMP_CELSIUS": ("celsius", 1),
    "GPU_TEMP": ("celsius", 1),
    "GPU_ENERGY_JOULES_TOTAL": ("joules", 1),
    "TOTAL_ENERGY_CONSUMPTION": ("joules", 1e-3),
    # The exporter's default list has none of the rest. Time spent throttled is kept in ns.
    "GPU_POWER_THROTTLE_SECONDS_TOTAL": (POWER_CAP, 1e9),
    "POWER_VIOLATION": (POWER_CAP, 1),
    "GPU_THERMAL_THROTTLE_SECONDS_TOTAL": (THERMAL, 1e9),
    "THERMAL_VIOLATION": (THERMAL, 1),
    "CLOCKS_EVENT_REASONS": (_BITS, 1),
    "CLOCK_THROTTLE_REASONS": (_BITS, 1),
}
_NAMES = frozenset(_PREFIX + name for name in _SERIES)

# DCGM marks a missing value with one of the 16 numbers that start at these, by type of field.
_BLANK_INT32, _BLANK_DOUBLE, _BLANK_INT64 = 2**31 - 16, 2**47, 2**63 - 16


def read_dcgm(page: str, node: str, t_ns: int) -> dict[Gpu, GpuReading]:
    values_by_gpu: dict[Gpu, dict[str, float]] = {}
    for name, labels, value in read_series(page, _NAMES):
        if "gpu" in labels and not _is_blank(value):
            uuid = labels.get("UUID") or labels.get("uuid", "")
            gpu = Gpu(uuid or f"{node} GPU {labels['gpu']}", labels["gpu"], uuid)
            figure, factor = _SERIES[name.removeprefix(_PREFIX)]
            # Each MIG instance and each pod repeats the figures of the whole GPU.
            values_by_gpu.setdefault(gpu, {}).setdefault(figure, round(value * factor, 6))
    return {gpu: _reading(values, t_ns) for gpu, values in values_by_gpu.items()}


def _is_blank(value: float) -> bool:
    is_marked = any(0 <= value - blank < 16 for blank in (_BLANK_INT32, _BLANK_DOUBLE))
    return is_marked or not 0 <= value < _BLANK_INT64


def _reading(values: dict[str, float], t_ns: int) -> GpuReading:
    return GpuReading(
        "dcgm",
        t_ns,
        sm_mhz=values.get("sm_mhz"),
        memory_mhz=values.get("memory_mhz"),
        watts=values.get("watts") or None,
        celsius=values.get("celsius"),
        joules=values.get("joules") or None,
        throttled_by=throttle_causes(int(values[_BITS])) if _BITS in values else None,
        throttled_ticks={cause: values[cause] for cause in (POWER_CAP, THERMAL) if cause in values},
    )
