"""This module calibrates a real server, before a run or by itself, and profiles its kernels."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable
from pathlib import Path

from treeplay.replay.calibration.http_client import HttpCalibrationClient
from treeplay.replay.calibration.procedure import Calibrator
from treeplay.replay.calibration.sizes import SizeLimits
from treeplay.replay.interpreter import tuned_for_timing
from treeplay.replay.schedule.clock import Clock
from treeplay.replay.send.client import ClientSetup
from treeplay.replay.view import ProgressView
from treeplay.servers.discovery.server import Server
from treeplay.servers.profiler import Profiler
from treeplay.settings import Settings
from treeplay.store.calibration import Calibration
from treeplay.store.codes import Code, Notice
from treeplay.store.folder import CALIBRATION, FolderWriter
from treeplay.store.kernels import PROFILES, Kernels
from treeplay.store.state import State
from treeplay.traces.model import Tree

_DRAIN_TIMEOUT_S = 30.0


async def calibrate(
    settings: Settings,
    server: Server,
    setup: ClientSetup,
    trees: Iterable[Tree],
    view: ProgressView,
) -> Calibration:
    limits = SizeLimits.of(server.facts, settings.conc, trees)
    client = HttpCalibrationClient(settings, server, setup)
    with contextlib.closing(client), tuned_for_timing():
        calibrator = Calibrator(
            client, limits, server.facts.speculative, settings.calibrate_for, view.step
        )
        calibration = await calibrator.run()
    # The server may still be working on requests that timed out.
    await server.wait_until_idle(_DRAIN_TIMEOUT_S)
    return calibration


async def profile_kernels(
    settings: Settings,
    server: Server,
    setup: ClientSetup,
    trees: Iterable[Tree],
    calibration: Calibration,
    out: Path,
) -> Kernels:
    from treeplay.replay.calibration.kernels import KernelCapture  # Only --kernels needs it.

    facts = server.facts
    limits = SizeLimits.of(facts, settings.conc, trees)
    profiler = Profiler(server, settings.profile_dir)
    await server.wait_until_idle(_DRAIN_TIMEOUT_S)
    with contextlib.closing(HttpCalibrationClient(settings, server, setup)) as client:
        keep_in = out / PROFILES if settings.keep_profiles else None
        capture = KernelCapture(client, profiler, limits, keep_in)
        # The GPUs of PD prefill workers, and of DP ranks that the batch leaves empty, run no step.
        are_all_decoding = not facts.is_split and limits.conc >= limits.ranks
        return await capture.run(calibration, facts.gpus if are_all_decoding else None)


async def write_calibration_folder(
    calibration: Awaitable[Calibration], server: Server, clock: Clock, folder: FolderWriter
) -> State:
    """Run a calibration and save it in a folder of its own, which always gets a final state."""
    state = State(status="aborted")
    try:
        if sample := await server.sample(clock.now_ns(), "start"):
            folder.add_sample(sample)
        folder.add_file(CALIBRATION, await calibration)
        if sample := await server.sample(clock.now_ns(), "end"):
            folder.add_sample(sample)
        state.status = "complete"
    except asyncio.CancelledError:
        state.status = "interrupted"
    finally:
        state.now_ns = clock.now_ns()
        if folder.error:
            state.add_problem(
                Notice(Code.CANNOT_WRITE, f"cannot write the run folder: {folder.error.strerror}")
            )
        folder.close(state)
    return state
