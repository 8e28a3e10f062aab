"""Read the GPUs of --gpu-metrics, through NVML or from exporters."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from treeplay.errors import InputError
from treeplay.servers.fetch import Fetcher
from treeplay.servers.gpus.exporter import Exporter
from treeplay.servers.gpus.nvml import Nvml
from treeplay.servers.gpus.source import Gpu, GpuReadError, GpuSource
from treeplay.servers.redaction.secrets import Secrets
from treeplay.store.diagnostics import GpuSample

_FIRST_TIMEOUT_S = 20.0  # a driver that is not kept loaded takes seconds for each GPU
_TIMEOUT_S = 3.0


class Gpus:
    """This class samples the GPUs that were chosen at the start, and reports any that vanish."""

    def __init__(self, selected: dict[GpuSource, list[Gpu]], secrets: Secrets) -> None:
        self._selected = selected
        self._secrets = secrets

    async def sample(self, t_ns: int) -> GpuSample:
        sample = GpuSample(t_ns, {}, {})
        offset_ns = t_ns - time.monotonic_ns()
        await asyncio.gather(*(self._add(source, sample, offset_ns) for source in self._selected))
        return sample

    async def _add(self, source: GpuSource, sample: GpuSample, offset_ns: int) -> None:
        readings = {}
        problem = "no figures for this GPU"
        try:
            readings = await source.read(_TIMEOUT_S)
        except GpuReadError as error:
            problem = str(error)
        except Exception as error:  # a fault in reading the GPUs must not end the run
            problem = type(error).__name__
        by_name = {gpu.name: reading for gpu, reading in readings.items()}
        for gpu in self._selected[source]:
            name = self._secrets.scrub(gpu.name)
            if reading := by_name.get(gpu.name):
                reading.t_ns += offset_ns
                sample.gpus[name] = reading
            else:
                sample.failed[name] = self._secrets.scrub(f"{source.name}: {problem}")


@contextlib.asynccontextmanager
async def open_gpus(
    sources: Sequence[str], ids: Sequence[str], secrets: Secrets, ca_cert: str | None
) -> AsyncIterator[Gpus | None]:
    """Open the sources, each of which is "nvml" or an exporter's URL.

    An index in `ids` selects the GPU with that index on every source.
    """
    if not sources:
        yield None
        return
    async with contextlib.AsyncExitStack() as stack:
        fetcher = Fetcher()
        stack.push_async_callback(fetcher.close)
        by_name: dict[str, GpuSource] = {}
        for text in sources:
            source: GpuSource
            if text.strip().lower() == Nvml.name:
                source = Nvml()
                stack.push_async_callback(source.close)
            else:
                secrets.add_url(text)
                source = Exporter(text, fetcher, ca_cert)
            by_name.setdefault(source.name, source)
        found = {source: await _gpus_of(source, secrets) for source in by_name.values()}
        _check_distinct(found)
        yield Gpus(_select_by_id(found, ids) if ids else found, secrets)


async def _gpus_of(source: GpuSource, secrets: Secrets) -> list[Gpu]:
    try:
        return list(await source.read(_FIRST_TIMEOUT_S))
    except GpuReadError as error:
        message = f"--gpu-metrics {source.name}: {error}; {source.remedy}"
        raise InputError(secrets.scrub(message)) from None


def _check_distinct(found: dict[GpuSource, list[Gpu]]) -> None:
    """Refuse two sources that report the same GPU, whose power would count twice."""
    owners: dict[str, GpuSource] = {}
    for source, gpus in found.items():
        for gpu in gpus:
            if (owner := owners.setdefault(gpu.uuid or gpu.name, source)) is not source:
                raise InputError(
                    f"--gpu-metrics {owner.name} and {source.name} report the same GPU; "
                    "give one source for each node"
                )


def _select_by_id(
    found: dict[GpuSource, list[Gpu]], ids: Sequence[str]
) -> dict[GpuSource, list[Gpu]]:
    all_gpus = [gpu for gpus in found.values() for gpu in gpus]
    for gpu_id in ids:
        if not any(gpu.has_id(gpu_id) for gpu in all_gpus):
            indexes = ", ".join(dict.fromkeys(gpu.number for gpu in all_gpus))
            raise InputError(f"--gpu-ids {gpu_id} matches no GPU; give a UUID, or one of {indexes}")
    selected = {
        source: [gpu for gpu in gpus if any(map(gpu.has_id, ids))] for source, gpus in found.items()
    }
    return {source: gpus for source, gpus in selected.items() if gpus}
