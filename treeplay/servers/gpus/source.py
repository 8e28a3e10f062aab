"""Define the interface that every source of GPU readings has."""

from typing import NamedTuple, Protocol

from treeplay.store.diagnostics import GpuReading

POWER_CAP, THERMAL = "power cap", "thermal"

# These are NVML's throttle bits, which DCGM passes on. Those for an idle GPU and for clocks that
# the user set are left out.
_CAUSE_BY_BITS = {0x04: POWER_CAP, 0x10: "sync boost", 0x20 | 0x40: THERMAL, 0x80: "power brake"}
_SLOWDOWN, _CAUSES_OF_SLOWDOWN = 0x08, 0x40 | 0x80


class Gpu(NamedTuple):
    name: str  # unique among all nodes
    number: str  # its index on its node
    uuid: str  # empty if unknown

    def has_id(self, gpu_id: str) -> bool:
        gpu_id = gpu_id.strip().lower().removeprefix("gpu-")
        return bool(gpu_id) and gpu_id in (self.number, self.uuid.lower().removeprefix("gpu-"))


class GpuReadError(Exception):
    """A source gave no readings. The message says why."""


class GpuSource(Protocol):
    name: str  # safe to show
    remedy: str  # shown if the source cannot be read at the start

    async def read(self, timeout_s: float) -> dict[Gpu, GpuReading]:
        """Return at least one reading, stamped by `time.monotonic_ns`, or raise GpuReadError."""


def throttle_causes(bits: int) -> list[str]:
    causes = [cause for mask, cause in _CAUSE_BY_BITS.items() if bits & mask]
    if bits & _SLOWDOWN and not bits & _CAUSES_OF_SLOWDOWN:
        causes.append("hardware slowdown")
    return causes
