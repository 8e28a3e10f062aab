"""Read a node's GPUs from the Prometheus page of NVIDIA's or AMD's exporter."""

import time

from treeplay.errors import InputError
from treeplay.servers.endpoint import parse_endpoint
from treeplay.servers.fetch import Fetcher
from treeplay.servers.gpus.amd import read_amd
from treeplay.servers.gpus.dcgm import read_dcgm
from treeplay.servers.gpus.source import Gpu, GpuReadError
from treeplay.store.diagnostics import GpuReading


class Exporter:
    remedy = (
        "give the URL of a running dcgm-exporter (port 9400) "
        "or AMD device-metrics-exporter (port 5000)"
    )

    def __init__(self, url: str, fetcher: Fetcher, ca_cert: str | None) -> None:
        try:
            # No headers are passed, since the server's credentials must not reach an exporter.
            self._endpoint = parse_endpoint(url, ca_file=ca_cert)
        except InputError as error:
            raise InputError(f"--gpu-metrics: {error}") from None
        self._route = "" if self._endpoint.path.endswith("/metrics") else "/metrics"
        self._fetcher = fetcher
        self.name = self._endpoint.base if self._route else self._endpoint.base[: -len("/metrics")]

    async def read(self, timeout_s: float) -> dict[Gpu, GpuReading]:
        before_ns = time.monotonic_ns()
        page = await self._fetcher.fetch(self._endpoint, self._route, timeout_s=timeout_s)
        t_ns = (before_ns + time.monotonic_ns()) // 2
        if page.status != 200:
            raise GpuReadError(page.problem)
        readings = read_dcgm(page.text, self.name, t_ns) or read_amd(page.text, self.name, t_ns)
        if not readings:
            raise GpuReadError("its page has no known series of a GPU")
        return readings
