"""Writes gpus.jsonl while a run lasts. Nothing here may break the run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import msgspec

from treeplay.servers.gpus import Gpus
from treeplay.store.evidence import GPUS

_INTERVAL_S = 1.0


@contextlib.asynccontextmanager
async def watch_gpus(
    gpus: Gpus | None, folder: Path, now_ns: Callable[[], int]
) -> AsyncIterator[None]:
    """Samples at once, every second, and on leaving."""
    if gpus is None:
        yield
        return
    has_begun, is_leaving = asyncio.Event(), asyncio.Event()

    async def watch() -> None:
        # A write that fails ends the watch, since only the last line may be torn.
        with contextlib.suppress(OSError), (folder / GPUS).open("wb") as file:
            while True:
                is_last = is_leaving.is_set()
                due = loop.time() + _INTERVAL_S
                file.write(msgspec.json.encode(await gpus.sample(now_ns())) + b"\n")
                file.flush()
                has_begun.set()
                if is_last:
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(is_leaving.wait(), due - loop.time())

    loop = asyncio.get_running_loop()
    task = loop.create_task(watch())
    task.add_done_callback(lambda _: has_begun.set())
    try:
        await has_begun.wait()
        yield
    finally:
        is_leaving.set()
        await task
