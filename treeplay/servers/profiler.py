"""Have a server's workers write torch profiles, and find the files.

No route returns a profile, so each worker writes into a folder that this machine can read too.

Once torch's profiler has run on an NVIDIA GPU, launching kernels stays slower until the server is
restarted. The check before the load therefore avoids starting it.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treeplay.errors import InputError
from treeplay.servers.dialects import dialect_of
from treeplay.servers.dialects.dialect import Profiling
from treeplay.servers.discovery.server import Server
from treeplay.servers.endpoint import Endpoint
from treeplay.servers.fetch import SLOW_TIMEOUT_S, Page
from treeplay.store.manifest import ServerFacts

# SGLang's scheduler dies if it cannot write a profile, and any user may write here.
_DEFAULT_FOLDER = "/tmp"
_START, _STOP = "/start_profile", "/stop_profile"
_TRIAL = "check"
_WRITE_TIMEOUT_S = 600.0  # The stop returns only when the profiles are written.
_APPEAR_TIMEOUT_S = 3.0  # A network file system may show a new file late.
_POLL_S = 0.1
_MAPPING_REMEDY = (
    "share a folder with the server, and name it with --profile-dir, as in "
    "--profile-dir /data/profiles:/profiles for docker's -v /data/profiles:/profiles"
)


@dataclass(frozen=True, eq=False)
class _Worker:
    endpoint: Endpoint
    facts: ServerFacts
    profiling: Profiling
    folder: Path  # where its profiles appear on this machine
    server_folder: str


class Profiler:
    """Every method raises an InputError that names the remedy, if the server cannot profile."""

    def __init__(self, server: Server, profile_dir: str | None) -> None:
        self._server = server
        self._workers = [_worker(*target, profile_dir) for target in server.admin_targets]
        self._prefix = f"treeplay-{os.urandom(6).hex()}"

    async def check(self) -> None:
        """Check the key, the routes and the folder of every worker."""
        can_try = [worker for worker in self._workers if worker.profiling.trial_fields]
        for worker in (worker for worker in self._workers if worker not in can_try):
            reply = await self._server.fetch(worker.endpoint, _START)
            if reply.status != 405:  # This is what a GET gets from a route that exists.
                raise _refused(worker, _START, reply)
        try:
            async with self._recording(can_try, _TRIAL):
                pass
            await asyncio.gather(*(self._files_of(worker, _TRIAL) for worker in can_try))
        finally:
            self.remove_files()

    def capture(self, phase: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Profile every worker while the block runs."""
        return self._recording(self._workers, phase)

    @contextlib.asynccontextmanager
    async def _recording(self, workers: list[_Worker], purpose: str) -> AsyncIterator[None]:
        started = list(workers)  # A request that is cancelled may still take effect.

        async def start(worker: _Worker) -> InputError | None:
            for body in self._start_bodies(worker, purpose):
                reply = await self._server.fetch(worker.endpoint, _START, body, SLOW_TIMEOUT_S)
                if reply.status != 500:
                    break
            if reply.status not in (0, 200):
                started.remove(worker)  # Someone else's profile must not be stopped.
            return None if reply.status == 200 else _refused(worker, _START, reply)

        try:
            if refusal := next(filter(None, await asyncio.gather(*map(start, workers))), None):
                raise refusal
            yield
        finally:
            replies = await asyncio.gather(
                *(self._server.fetch(w.endpoint, _STOP, {}, _WRITE_TIMEOUT_S) for w in started)
            )
        for worker, reply in zip(started, replies, strict=True):
            if reply.status != 200:
                raise _refused(worker, _STOP, reply)

    def _start_bodies(self, worker: _Worker, purpose: str) -> list[dict[str, Any]]:
        profiling, name = worker.profiling, self._name(worker, purpose)
        if purpose == _TRIAL and profiling.trial_fields:
            # A trial may write no file, so it is given a subfolder to make.
            body = profiling.start_body(name, f"{worker.server_folder}/{name}")
            return [body | fields for fields in profiling.trial_fields(worker.facts)]
        return [profiling.start_body(name, worker.server_folder)]

    async def files(self, phase: str) -> list[list[Path]]:
        """Return the files that each worker wrote for a capture."""
        return await asyncio.gather(*(self._files_of(worker, phase) for worker in self._workers))

    def remove_files(self) -> None:
        for folder in {worker.folder for worker in self._workers}:
            for path in (*folder.glob(f"{self._prefix}*/*"), *folder.glob(f"{self._prefix}*")):
                with contextlib.suppress(OSError):  # The server's user may own the file.
                    path.rmdir() if path.is_dir() else path.unlink()

    def _name(self, worker: _Worker, purpose: str) -> str:
        return f"{self._prefix}-{self._workers.index(worker)}-{purpose}"

    async def _files_of(self, worker: _Worker, purpose: str) -> list[Path]:
        for _ in range(round(_APPEAR_TIMEOUT_S / _POLL_S)):
            if paths := sorted(worker.folder.glob(f"{self._name(worker, purpose)}*")):
                return paths
            await asyncio.sleep(_POLL_S)
        raise InputError(
            f"what {worker.endpoint.base} wrote did not appear in {worker.folder}; "
            f"{_MAPPING_REMEDY}"
        )


def _worker(endpoint: Endpoint, facts: ServerFacts, profile_dir: str | None) -> _Worker:
    dialect = dialect_of(facts.kind)
    profiling = dialect.profiling
    if not profiling or facts.simulated:
        title = "the simulator" if facts.simulated else f"{dialect.title} at {endpoint.base}"
        raise InputError(
            f"{title} cannot be profiled, as only SGLang and vLLM can; leave out --kernels, or "
            "name such workers with --metrics-url"
        )
    if profile_dir:
        here, _, there = profile_dir.partition(":")
        folder = Path(here).expanduser().absolute()
        if not (folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)):
            raise InputError(f"--profile-dir {here} is not a readable folder; create it first")
        return _Worker(endpoint, facts, profiling, folder, there or str(folder))
    server_folder = _DEFAULT_FOLDER
    if profiling.folder_flag:
        server_folder = _folder_set_at_launch(endpoint, facts, profiling)
    return _Worker(endpoint, facts, profiling, Path(server_folder), server_folder)


def _folder_set_at_launch(endpoint: Endpoint, facts: ServerFacts, profiling: Profiling) -> str:
    """Return the folder that a local server's flags or its process's command line name."""
    from treeplay.servers.launch.listeners import listener_command  # This loads psutil.

    key = profiling.folder_flag.rpartition(".")[2].replace("_", "[_-]")
    pattern = rf"""{key}(?:[=\0]([^\0]+)|['"]\s*:\s*['"]([^'"]+))"""
    if match := re.search(pattern, "\0".join(listener_command(endpoint))):
        folder = match[1] or match[2]
        if Path(folder).is_absolute():
            return folder
    folder = str(facts.flags.get(profiling.folder_flag) or "")
    if folder and endpoint.address[0] == "localhost" and Path(folder).is_dir():
        return folder
    raise InputError(
        f"the folder into which {endpoint.base} writes profiles is not known here; "
        f"{profiling.remedies[404]}, and give that folder's path on this machine as --profile-dir"
    )


def _refused(worker: _Worker, route: str, reply: Page) -> InputError:
    remedy = worker.profiling.remedies.get(reply.status, "see the server's log")
    return InputError(f"{worker.endpoint.base}{route} failed ({reply.problem}); {remedy}")
