"""What every source of GPU readings offers."""

from typing import NamedTuple, Protocol

from treeplay.store.evidence import GpuReading

POWER_CAP, THERMAL = "power cap", "thermal"

# NVML's bits, which DCGM passes on. Those for idleness and for clocks that were set are left out.
_CAUSES = {0x04: POWER_CAP, 0x10: "sync boost", 0x20 | 0x40: THERMAL, 0x80: "power brake"}
_SLOWDOWN, _CAUSES_OF_SLOWDOWN = 0x08, 0x40 | 0x80


class Gpu(NamedTuple):
    name: str  # distinct among all nodes
    number: str  # its index on its node
    uuid: str  # empty if unknown

    def has_id(self, wanted: str) -> bool:
        wanted = wanted.strip().lower().removeprefix("gpu-")
        return bool(wanted) and wanted in (self.number, self.uuid.lower().removeprefix("gpu-"))


class GpusUnread(Exception):
    """A source gave no readings. The message says why."""


class GpuSource(Protocol):
    name: str  # safe to show
    remedy: str  # for when it cannot be read at the start

    async def read(self, timeout_s: float) -> dict[Gpu, GpuReading]:
        """At least one, stamped with `time.monotonic_ns`. Otherwise it raises GpusUnread."""


def throttle_causes(bits: int) -> list[str]:
    causes = [cause for mask, cause in _CAUSES.items() if bits & mask]
    if bits & _SLOWDOWN and not bits & _CAUSES_OF_SLOWDOWN:
        causes.append("hardware slowdown")
    return causes
