"""The series of NVIDIA's dcgm-exporter."""

from treeplay.servers.gpus.source import POWER_CAP, THERMAL, Gpu, throttle_causes
from treeplay.servers.prometheus import read_series
from treeplay.store.evidence import GpuReading

_PREFIX = "DCGM_FI_DEV_"
_ENERGY = "TOTAL_ENERGY_CONSUMPTION"  # in mJ
_GAUGES = ("SM_CLOCK", "MEM_CLOCK", "POWER_USAGE", "GPU_TEMP")
# The default list of series has none of these two kinds.
_BITS = ("CLOCKS_EVENT_REASONS", "CLOCK_THROTTLE_REASONS")
_VIOLATIONS = {"POWER_VIOLATION": POWER_CAP, "THERMAL_VIOLATION": THERMAL}  # in ns
_NAMES = frozenset(_PREFIX + name for name in (_ENERGY, *_GAUGES, *_BITS, *_VIOLATIONS))

# DCGM marks a missing value by one of the 16 numbers from these on, for each type of field.
_BLANK_INT32, _BLANK_DOUBLE, _BLANK_INT64 = 2**31 - 16, 2**47, 2**63 - 16


def read_dcgm(page: str, node: str, t_ns: int) -> dict[Gpu, GpuReading]:
    found: dict[Gpu, dict[str, float]] = {}
    for name, labels, value in read_series(page, _NAMES):
        if "gpu" in labels and not _is_blank(value):
            uuid = labels.get("UUID") or labels.get("uuid", "")
            gpu = Gpu(uuid or f"{node} GPU {labels['gpu']}", labels["gpu"], uuid)
            # Each MIG instance and each pod repeats the figures of the whole GPU.
            found.setdefault(gpu, {}).setdefault(name.removeprefix(_PREFIX), value)
    return {gpu: _reading(values, t_ns) for gpu, values in found.items()}


def _is_blank(value: float) -> bool:
    is_marked = any(0 <= value - blank < 16 for blank in (_BLANK_INT32, _BLANK_DOUBLE))
    return is_marked or not 0 <= value < _BLANK_INT64


def _reading(values: dict[str, float], t_ns: int) -> GpuReading:
    bits = next((values[name] for name in _BITS if name in values), None)
    return GpuReading(
        "dcgm",
        t_ns,
        sm_mhz=values.get("SM_CLOCK"),
        memory_mhz=values.get("MEM_CLOCK"),
        watts=values.get("POWER_USAGE") or None,
        celsius=values.get("GPU_TEMP"),
        joules=values.get(_ENERGY, 0) / 1000 or None,
        throttled_by=None if bits is None else throttle_causes(int(bits)),
        throttled_ticks={why: values[name] for name, why in _VIOLATIONS.items() if name in values},
    )
