import asyncio
import socket

from treeplay.replay.send.messages import Channel, ToWorker
from treeplay.replay.send.workers import Link, WorkerHandle, ping_all


async def worker_that_answers_when_told():
    ours, theirs = socket.socketpair()
    pings = asyncio.Queue()
    far_end = Channel(ToWorker, pings.put_nowait, lambda: None)
    await asyncio.get_running_loop().create_connection(lambda: far_end, sock=theirs)
    worker = WorkerHandle(0, Link(ours))
    await worker.connect()
    return worker, far_end, pings


def test_a_worker_that_is_always_one_ping_behind_is_not_silent():
    async def scenario():
        worker, far_end, pings = await worker_that_answers_when_told()
        waiting = asyncio.create_task(ping_all([worker], 10))
        first = await pings.get()
        worker.ping()
        far_end.send(first)
        assert await waiting
        assert not await ping_all([worker], 0.05)
        far_end.transport.close()
        assert await ping_all([worker], 10)
        assert not worker.is_alive

    asyncio.run(scenario())
