"""This module profiles the GPU's kernels for --kernels: a calibrated batch, and one cold prefill.

It runs after everything that is timed, because a server stays slower once it has been profiled.
"""

import asyncio
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from treeplay.errors import InputError
from treeplay.profiles.table import rank_of, reduce_timelines
from treeplay.profiles.timeline import read_timeline
from treeplay.replay.calibration.client import CalibrationRequest
from treeplay.replay.calibration.http_client import HttpCalibrationClient
from treeplay.replay.calibration.sizes import SizeLimits
from treeplay.servers.profiler import Profiler
from treeplay.store.calibration import Calibration, StepMicrobenchmark
from treeplay.store.codes import Code
from treeplay.store.kernels import Kernels, KernelTable, Phase

_DECODE_STEPS = 20
_PREFILL_TOKENS = 8192
_MAX_PREFILL_MS = 3000  # Only a server slower than this gets a shorter prefill.
_SPARE_DECODING_MS = 3000  # The batch must stay full until the profiler has started and stopped.
_TIMEOUT_S = 300.0


class KernelCapture:
    def __init__(
        self,
        client: HttpCalibrationClient,
        profiler: Profiler,
        limits: SizeLimits,
        keep_in: Path | None,
    ) -> None:
        self._client = client
        self._profiler = profiler
        self._limits = limits
        self._keep_in = keep_in

    async def run(self, calibration: Calibration, gpus: int | None) -> Kernels:
        """Return the tables that could be made. `gpus` is how many ranks a decode step needs."""
        began_s = time.monotonic()
        kernels = Kernels()
        self._client.is_pinning = calibration.is_pinned
        try:
            decode = await self._profile_decode(calibration)
            kernels.tables.append(decode)
            kernels.tables.append(await self._profile_prefill(calibration))
            if gpus and len(decode.ranks) < gpus:
                raise InputError(
                    f"only {len(decode.ranks)} of the {gpus} ranks gave a profile of decode steps; "
                    "every node must write into the folder of --profile-dir"
                )
        except InputError as error:
            kernels.reason_code, kernels.reason = Code.KERNELS_PARTIAL, str(error)
        finally:
            self._profiler.remove_files()
        kernels.seconds = round(time.monotonic() - began_s, 3)
        return kernels

    async def _profile_decode(self, calibration: Calibration) -> KernelTable:
        # Without a trace, the batch with the most cached tokens shows attention best.
        step = calibration.trace_step or max(calibration.steps, key=lambda s: s.batch * s.context)
        requests = self._requests_of(step)
        await self._send(requests)  # With their prompts cached, they begin to decode together.
        profiled_ms = _DECODE_STEPS * (step.step_ms or step.token_ms)
        spare_tokens = math.ceil((profiled_ms + _SPARE_DECODING_MS) / step.token_ms)
        free_tokens = self._limits.context_tokens - max(request.context for request in requests)
        tokens = max(min(step.output_tokens + spare_tokens, free_tokens // 2), step.output_tokens)
        held = [replace(r, output_tokens=tokens, wants_running_usage=False) for r in requests]
        async with self._client.holding(held, _TIMEOUT_S), self._profiler.capture("decode"):
            await asyncio.sleep(profiled_ms / 1000)
        table = await self._table("decode")
        table.context = step.context
        return table

    def _requests_of(self, step: StepMicrobenchmark) -> list[CalibrationRequest]:
        if not step.is_of_trace:
            return [CalibrationRequest(slot, step.context) for slot in range(step.batch)]
        prompts = self._limits.trace_batch(math.inf, step.batch)
        return [
            CalibrationRequest(slot, prompt.tokens, trace_prompt=prompt)
            for slot, prompt in enumerate(prompts)
        ]

    async def _profile_prefill(self, calibration: Calibration) -> KernelTable:
        tokens = min(_PREFILL_TOKENS, self._limits.max_prompt_tokens)
        token_ms = min((timed.ttft_ms / timed.new for timed in calibration.prefills), default=0)
        while tokens > 1 and tokens * token_ms > _MAX_PREFILL_MS:
            tokens //= 2
        tokens -= tokens // 32  # The chat template must not spill into one more chunk.
        # The first prompt of a length may make the server compile and tune kernels.
        await self._send([CalibrationRequest(0, tokens, marker_id=1, is_sticky=True)])
        async with self._profiler.capture("prefill"):
            await self._send([CalibrationRequest(0, tokens, marker_id=2, is_sticky=True)])
        return await self._table("prefill")

    async def _send(self, requests: Sequence[CalibrationRequest]) -> None:
        for reply in await self._client.send_batch(requests, _TIMEOUT_S):
            if reply.failure or reply.is_cut_off:
                raise InputError(f"a request failed: {reply.failure or 'it got no reply'}")

    async def _table(self, phase: Phase) -> KernelTable:
        files_by_worker = await self._profiler.files(phase)
        return await asyncio.to_thread(self._reduce, phase, files_by_worker)

    def _reduce(self, phase: Phase, files_by_worker: list[list[Path]]) -> KernelTable:
        ranks: dict[Path, str] = {}
        for number, files in enumerate(files_by_worker):
            worker = f"worker{number}-" if len(files_by_worker) > 1 else ""
            ranks |= {file: f"{worker}{rank}" for file in files if (rank := rank_of(file))}
        if self._keep_in:
            _keep(ranks, self._keep_in / phase)
        try:
            timelines = [read_timeline(file, rank) for file, rank in ranks.items()]
        except InputError as error:
            raise InputError(
                f"a profile is unusable, and --keep-profiles keeps it: {error}"
            ) from None
        if not any(timeline.names for timeline in timelines):
            raise InputError("the profiles hold no GPU kernels, as those of a server on a CPU do")
        for table in reduce_timelines(timelines):
            if table.phase == phase:
                return table
        raise InputError(f"the profiles mark no {phase} step, as those of old server releases do")


def _keep(ranks: dict[Path, str], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, rank in ranks.items():
            shutil.copyfile(file, folder / f"{rank}.trace.json{file.name.rpartition('.json')[2]}")
    except OSError as error:
        raise InputError(f"cannot keep the profiles in {folder}: {error.strerror}") from None
