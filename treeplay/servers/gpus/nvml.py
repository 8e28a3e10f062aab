"""Read this machine's NVIDIA GPUs through the optional package nvidia-ml-py."""

import asyncio
import contextlib
import importlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from treeplay.errors import InputError
from treeplay.servers.gpus.source import Gpu, GpuReadError, throttle_causes
from treeplay.store.diagnostics import GpuReading

_CLOSE_TIMEOUT_S = 2.0
_MAX_ENERGY_CALL_NS = 500_000_000  # after a slower call, the reading's time is too uncertain

Returned = TypeVar("Returned")


class Nvml:
    name = "nvml"
    remedy = "run treeplay where nvidia-smi shows the server's GPUs, or give an exporter's URL"

    def __init__(self) -> None:
        self._nvml: Any = None  # the pynvml module, once it is initialised
        self._handles: dict[Gpu, object] = {}
        self._call: Future[Any] | None = None

    async def read(self, timeout_s: float) -> dict[Gpu, GpuReading]:
        return await self._in_thread(self._read_all, timeout_s)

    async def close(self) -> None:
        if self._nvml:
            with contextlib.suppress(GpuReadError):
                await self._in_thread(self._nvml.nvmlShutdown, _CLOSE_TIMEOUT_S)

    async def _in_thread(self, work: Callable[[], Returned], timeout_s: float) -> Returned:
        """Run `work` in a daemon thread, and wait up to `timeout_s` for it.

        A call to a broken GPU may never return, and Python waits for a thread pool when it exits.
        """
        if self._call and not self._call.done():
            raise GpuReadError("an earlier call has not returned")
        call: Future[Returned] = Future()
        call.set_running_or_notify_cancel()
        self._call = call

        def run() -> None:
            try:
                call.set_result(work())
            except (GpuReadError, InputError) as error:
                call.set_exception(error)
            except Exception as error:
                call.set_exception(GpuReadError(str(error) or type(error).__name__))

        threading.Thread(target=run, name="nvml", daemon=True).start()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(call), timeout_s)
        except TimeoutError:
            raise GpuReadError(f"no answer in {timeout_s:g} s") from None

    def _start(self) -> None:
        try:
            nvml = importlib.import_module("pynvml")
        except ImportError:
            raise InputError(
                "--gpu-metrics nvml needs nvidia-ml-py; run pip install 'treeplay[nvml]'"
            ) from None
        nvml.nvmlInit()
        self._nvml = nvml
        for index in range(nvml.nvmlDeviceGetCount()):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            uuid = uuid.decode() if isinstance(uuid, bytes) else uuid
            self._handles[Gpu(uuid, str(index), uuid)] = handle

    def _read_all(self) -> dict[Gpu, GpuReading]:
        if not self._nvml:
            self._start()
        readings = {gpu: self._read_one(handle) for gpu, handle in self._handles.items()}
        if not any(readings.values()):
            raise GpuReadError("no GPU gives its clocks or power")
        return {gpu: reading for gpu, reading in readings.items() if reading}

    def _read_one(self, handle: object) -> GpuReading | None:
        nvml = self._nvml

        def query(field: str, *arguments: int) -> int | None:
            try:
                return int(getattr(nvml, f"nvmlDeviceGet{field}")(handle, *arguments))
            except (nvml.NVMLError, AttributeError):  # this GPU or this release lacks the call
                return None

        before_ns = time.monotonic_ns()
        millijoules = query("TotalEnergyConsumption")
        took_ns = time.monotonic_ns() - before_ns
        milliwatts = query("PowerUsage")
        if (bits := query("CurrentClocksEventReasons")) is None:
            bits = query("CurrentClocksThrottleReasons")
        reading = GpuReading(
            self.name,
            before_ns + took_ns // 2,
            sm_mhz=query("ClockInfo", nvml.NVML_CLOCK_SM),
            memory_mhz=query("ClockInfo", nvml.NVML_CLOCK_MEM),
            watts=milliwatts / 1000 if milliwatts else None,
            celsius=query("Temperature", nvml.NVML_TEMPERATURE_GPU),
            joules=millijoules / 1000 if millijoules and took_ns < _MAX_ENERGY_CALL_NS else None,
            throttled_by=None if bits is None else throttle_causes(bits),
        )
        return reading if reading.sm_mhz or reading.watts or reading.joules else None
