"""The coordinator uses this module to start its worker processes, talk to them and end them."""

import asyncio
import contextlib
import math
import os
import pickle
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from treeplay.child import start_module
from treeplay.errors import ClientError
from treeplay.file_limit import raise_file_limit
from treeplay.replay.send import WORKER_MODULE
from treeplay.replay.send.client import ClientSetup
from treeplay.replay.send.messages import Channel, FromWorker, Ping, Setup
from treeplay.settings import Settings

SHIPPED_CA_FILE = "ca.pem"  # the copy of --ca-cert in the folder where a Ray worker runs
_LANES_PER_WORKER = 256
_MAX_DEFAULT_WORKERS = 16
_ASSUMED_OPEN_LOOP_LANES = 1024
_SPARE_FILES = 64
_START_TIMEOUT_S = 60.0
_FIRST_PINGS = 8
_PINGS_KEPT = 60


@dataclass
class Link:
    """A link is a socket whose other end is a worker, on this machine or on a Ray node."""

    socket: socket.socket
    host: str | None = None  # None for this machine, which shares our monotonic clock


class WorkerHandle:
    def __init__(self, number: int, link: Link) -> None:
        self.number = number
        self.link = link
        self.is_alive = True
        self.clock_offset_ns = 0  # the worker's clock minus the coordinator's
        self.clock_error_ns = 0
        self.on_message: Callable[[WorkerHandle, FromWorker], None] = lambda *_: None
        self.on_death: Callable[[WorkerHandle], None] = lambda _: None
        self.channel = Channel(FromWorker, self._receive, self._on_disconnect)
        # Each sample is a round-trip time, and the clock offset that the ping implies.
        self._ping_samples: deque[tuple[int, int]] = deque(maxlen=_PINGS_KEPT)
        self.unanswered_pings: deque[asyncio.Event] = deque()  # A worker answers pings in order.

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_connection(lambda: self.channel, sock=self.link.socket)

    def ping(self) -> asyncio.Event:
        """Ask for the worker's usage and clock. The event is set when it answers or dies."""
        answered = asyncio.Event()
        if self.is_alive:
            self.unanswered_pings.append(answered)
            self.channel.send(Ping(time.monotonic_ns()))
        else:
            answered.set()
        return answered

    def _receive(self, message: FromWorker) -> None:
        if not isinstance(message, Ping):
            self.on_message(self, message)
            return
        round_trip_ns = time.monotonic_ns() - message.sent_ns
        offset_ns = message.worker_ns - message.sent_ns - round_trip_ns // 2
        self._ping_samples.append((round_trip_ns, offset_ns))
        if self.link.host is not None:
            # The quickest round trip gives the offset most exactly, to within half its time. Only
            # recent pings are kept, so that the offset follows a drifting clock.
            round_trip_ns, self.clock_offset_ns = min(self._ping_samples)
            self.clock_error_ns = round_trip_ns // 2
        self.unanswered_pings.popleft().set()

    def _on_disconnect(self) -> None:
        self.is_alive = False
        while self.unanswered_pings:
            self.unanswered_pings.popleft().set()
        self.on_death(self)


def choose_worker_count(settings: Settings) -> int:
    """Return how many workers to start, and check that the open-file limit allows the load.

    The default leaves one core free for the coordinator.
    """
    lanes = settings.conc or _ASSUMED_OPEN_LOOP_LANES
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    default = min(math.ceil(lanes / _LANES_PER_WORKER), _MAX_DEFAULT_WORKERS, (cores or 1) - 1)
    count = settings.workers or max(default, 1)
    limit = raise_file_limit()
    needed = math.ceil((settings.conc or 0) / count) + _SPARE_FILES
    if needed > limit:
        raise ClientError(
            f"--conc {settings.conc} needs {needed} open files in a worker, and the hard limit is "
            f"{limit}; raise it (ulimit -Hn, or docker run --ulimit nofile=65536), or add --workers"
        )
    return count


@contextlib.contextmanager
def local_links(count: int) -> Iterator[list[Link]]:
    with contextlib.ExitStack() as stack:
        links = []
        for _ in range(count):
            coordinator_end, worker_end = socket.socketpair()
            with worker_end:
                child = start_module(WORKER_MODULE, stdin=worker_end, stdout=subprocess.DEVNULL)
            stack.callback(child.wait)
            stack.callback(child.kill)
            links.append(Link(coordinator_end))
        yield links


async def start_workers(links: list[Link], setup: ClientSetup) -> list[WorkerHandle]:
    workers = [WorkerHandle(number, link) for number, link in enumerate(links)]
    if links[0].host is not None and setup.endpoints[0].ca_file:
        endpoints = [replace(endpoint, ca_file=SHIPPED_CA_FILE) for endpoint in setup.endpoints]
        setup = replace(setup, endpoints=endpoints)
    message = Setup(pickle.dumps(setup))
    for worker in workers:
        await worker.connect()
        worker.channel.send(message)
    for _ in range(_FIRST_PINGS):
        is_ready = await ping_all(workers, _START_TIMEOUT_S)
        if not is_ready or not all(worker.is_alive for worker in workers):
            raise ClientError("a worker process did not start; any error that it printed is above")
    return workers


async def ping_all(workers: list[WorkerHandle], timeout_s: float) -> bool:
    """Ping every worker, and return whether each one answered or died within the timeout."""
    answers = [worker.ping() for worker in workers]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            for answer in answers:
                await answer.wait()
            return True
    return False
