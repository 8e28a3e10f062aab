"""A worker process builds request bodies, sends them, and times the chunks of their replies.

It does nothing else, so that no slow work delays a timestamp.

Its stdin is a socket to the coordinator. It exits when that closes, so it never outlives the run.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import time
import traceback
from collections import deque

import uvloop

from treeplay.file_limit import raise_file_limit
from treeplay.replay.interpreter import GC_THRESHOLDS
from treeplay.replay.send.client import Client, Exchange
from treeplay.replay.send.health_meter import HealthMeter
from treeplay.replay.send.messages import (
    REPORT_EVERY_S,
    CancelAll,
    Channel,
    ChunkGaps,
    Ending,
    Job,
    Ping,
    Progress,
    Setup,
    ToWorker,
    WindowOpened,
)

# A request needs at most this many iterations of the event loop to connect to a nearby server.
_MAX_ITERATIONS_TO_SEND = 5


class Worker:
    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self.channel = Channel(ToWorker, self._on_message, self.closed.set)
        self._loop = asyncio.get_running_loop()
        self._backlog: deque[Job] = deque()
        self._is_starting = False
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def _on_message(self, message: ToWorker) -> None:
        match message:
            case Job():
                self._backlog.append(message)
                if not self._is_starting:
                    self._start_next()
            case Ping():
                self.channel.queue(self._meter.take())
                self.channel.queue(ChunkGaps(dict(self._client.chunk_gaps)))
                self._client.chunk_gaps.clear()
                self.channel.send(Ping(message.sent_ns, time.monotonic_ns()))
            case WindowOpened():
                self._client.window = message.window
            case CancelAll():
                self._cancel_all()
            case Setup():
                self._set_up(message)

    def _set_up(self, setup: Setup) -> None:
        self._client = Client(pickle.loads(setup.pickled))
        # A full collection of start-up's objects would delay every stream for tens of milliseconds.
        gc.freeze()
        gc.set_threshold(*GC_THRESHOLDS)
        self._meter = HealthMeter()
        self._flush_periodically()

    def _flush_periodically(self) -> None:
        self.channel.flush()
        self._loop.call_later(REPORT_EVERY_S, self._flush_periodically)

    def _start_next(self) -> None:
        """Start one job. Jobs that started together would count each other's set-up as TTFT."""
        self._is_starting = bool(self._backlog)
        if self._backlog:
            job = self._backlog.popleft()
            exchange = Exchange(self._client, job, self.channel.queue)
            self._tasks[job.id] = self._loop.create_task(self._run(job, exchange))
            self._loop.call_soon(self._start_next_once_sent, exchange, _MAX_ITERATIONS_TO_SEND)

    def _start_next_once_sent(self, exchange: Exchange, iterations_left: int) -> None:
        if iterations_left and not exchange.is_sent:
            self._loop.call_soon(self._start_next_once_sent, exchange, iterations_left - 1)
        else:
            self._start_next()

    async def _run(self, job: Job, exchange: Exchange) -> None:
        try:
            self.channel.send(await exchange.run())
        except Exception:
            # This is a bug. Exiting aborts the run, whereas a lost request would hang it.
            traceback.print_exc()
            self.closed.set()
        del self._tasks[job.id]

    def _cancel_all(self) -> None:
        while self._backlog:
            job = self._backlog.pop()
            now_ns = time.monotonic_ns() - job.origin_ns
            self.channel.send(Ending(Progress(job.id, now_ns), now_ns, "cancelled"))
        for task in self._tasks.values():
            # The cancellation is deferred, as a task cancelled before it starts would never report.
            self._loop.call_soon(task.cancel)


async def serve() -> None:
    worker = Worker()
    loop = asyncio.get_running_loop()
    # SIGTERM may go to the whole process group. The coordinator then needs its workers for a moment
    # to end the run cleanly, so the exit is delayed.
    loop.add_signal_handler(signal.SIGTERM, loop.call_later, 2, worker.closed.set)
    await loop.create_connection(lambda: worker.channel, sock=socket.socket(fileno=os.dup(0)))
    await worker.closed.wait()
    os._exit(0)  # The kernel closes thousands of connections faster than Python could.


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise_file_limit()
    uvloop.run(serve())
