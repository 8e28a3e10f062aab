"""This module saves diagnostics beside a run's records: a calibration, GPU state and server log.

Diagnostics only help to explain a result, so a failure to sample them must never break the run.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from treeplay.replay.answers.check import AnswerCheck
from treeplay.replay.schedule.clock import Clock
from treeplay.servers.gpus import Gpus, open_gpus
from treeplay.servers.redaction.secrets import Secrets
from treeplay.servers.redaction.variables import may_show
from treeplay.servers.server_log import check_log, read_log
from treeplay.settings import Settings
from treeplay.store.answers import ANSWERS
from treeplay.store.calibration import Calibration
from treeplay.store.diagnostics import GPUS, SERVER_LOG, ServerLog
from treeplay.store.folder import CALIBRATION, FolderWriter

_GPU_INTERVAL_S = 1.0


@dataclass
class Diagnostics:
    gpus: Gpus | None
    read_log: Callable[[], ServerLog] | None
    calibration: Calibration | None = None
    answer_check: AnswerCheck | None = None

    @contextlib.asynccontextmanager
    async def collect_into(self, folder: FolderWriter, clock: Clock) -> AsyncIterator[None]:
        """Save the calibration, sample the GPUs while the block runs, and then read the log."""
        if self.calibration:
            folder.add_file(CALIBRATION, self.calibration)
        self.save_answers(folder)
        async with watch_gpus(self.gpus, folder.path, clock.now_ns):
            yield
        self.save_answers(folder)
        if self.read_log:
            folder.add_file(SERVER_LOG, await asyncio.to_thread(self.read_log))

    def save_answers(self, folder: FolderWriter) -> None:
        if self.answer_check:
            folder.add_file(ANSWERS, self.answer_check.answers)


@contextlib.asynccontextmanager
async def open_diagnostics(
    settings: Settings,
    secrets: Secrets,
    server_env: dict[str, str],
    has_lost_lines: Callable[[], bool] = lambda: False,
) -> AsyncIterator[Diagnostics]:
    """Open the sources of diagnostics, so that an unreadable one is reported before any load."""
    log_reader = None
    if settings.server_log:
        check_log(settings.server_log)
        redacted_values = [
            value
            for name, value in server_env.items()
            if not may_show(name, value, settings.show_env)
        ]
        log_reader = partial(
            read_log, settings.server_log, secrets, redacted_values, has_lost_lines
        )
    async with open_gpus(settings.gpu_metrics, settings.gpu_ids, secrets, settings.ca_cert) as gpus:
        yield Diagnostics(gpus, log_reader)


@contextlib.asynccontextmanager
async def watch_gpus(
    gpus: Gpus | None, folder: Path, now_ns: Callable[[], int]
) -> AsyncIterator[None]:
    """Write a sample to gpus.jsonl on entering the block, every second, and on leaving it."""
    if gpus is None:
        yield
        return
    has_begun, is_leaving = asyncio.Event(), asyncio.Event()

    async def watch() -> None:
        # A failed write ends the sampling, because readers accept only the last line as partial.
        with contextlib.suppress(OSError), (folder / GPUS).open("wb") as file:
            while True:
                is_last = is_leaving.is_set()
                next_sample_s = loop.time() + _GPU_INTERVAL_S
                file.write(msgspec.json.encode(await gpus.sample(now_ns())) + b"\n")
                file.flush()
                has_begun.set()
                if is_last:
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(is_leaving.wait(), next_sample_s - loop.time())

    loop = asyncio.get_running_loop()
    task = loop.create_task(watch())
    task.add_done_callback(lambda _: has_begun.set())
    try:
        await has_begun.wait()
        yield
    finally:
        is_leaving.set()
        await task
