"""This module holds the runs of one comparison, and the facts about a run that all measures need.

The most important of those facts is how much of a latency is host (CPU) time, because host time
varies far more between launches than GPU time does. It is most of a short TTFT, a small part of
TPOT, and no part of a long decode step.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from treeplay.errors import InputError
from treeplay.metrics.run import Run
from treeplay.metrics.server.counters import summarize_server
from treeplay.metrics.server.series import rank_columns_in_window
from treeplay.metrics.table import Floats, Table
from treeplay.servers.dialects import dialect_of
from treeplay.store.calibration import Calibration
from treeplay.store.diagnostics import GPUS, GpuSample
from treeplay.store.folder import MANIFEST, REQUESTS, STATE, RunFolder
from treeplay.store.result import Result
from treeplay.verdict.constants import (
    HOST_BOUND_STEP_MS,
    HOST_MS_PER_PROMPT_TOKEN,
    HOST_REQUEST_MS,
    HOST_SHARE_OF_SHORT_STEP,
    SCHEDULER_SHARE,
)
from treeplay.verdict.model import Group, LaunchId, Measurement

Measurements = list[Measurement | None]  # one for each run
Measure = Callable[["ComparedRuns"], Measurements]


class RunFiles(NamedTuple):
    """These are the contents of a run folder that its result does not hold."""

    table: Table | None = None  # the records of the requests
    gpu_ids: frozenset[str] = frozenset()


class PairedRequests(NamedTuple):
    """These are the rows of one run's table that hold the requests which all runs measured."""

    table: Table
    rows: NDArray[np.intp]


# An experiment analyses each run many times, but reads its files only once.
_files_by_run: WeakKeyDictionary[Run, RunFiles] = WeakKeyDictionary()


class ComparedRuns:
    """This class holds the runs of one comparison, and caches what has been measured in them."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.all = list(runs)
        self.results = [run.result for run in runs]
        self.tables = [read_files(run).table for run in runs]
        self.launches = [
            LaunchId(run.result.server_metrics.start_id or run.path, read_files(run).gpu_ids)
            for run in runs
        ]
        self._measured: dict[Measure, Measurements] = {}

    def of_group(self, group: Group) -> list[Run]:
        return [self.all[index] for index in group]

    def measured(self, measure: Measure) -> Measurements:
        """Return each run's measurement by this measure."""
        if measure not in self._measured:
            self._measured[measure] = measure(self)
        return self._measured[measure]

    @cached_property
    def has_unforced_replies(self) -> bool:
        return any(result.tokens.stopped_early for result in self.results)

    @cached_property
    def paired(self) -> dict[int, PairedRequests]:
        """Return the shared requests, without those whose replies differ in length between runs.

        If most of them differ, nothing is paired, as the rest would not represent the workload.
        """
        if not (self._shared and self.has_unforced_replies):
            return self._shared
        lengths = self._shared_reply_lengths
        is_unlike = np.fmax.reduce(lengths) > np.fmin.reduce(lengths)
        if is_unlike.mean() > 0.5:
            return {}
        return {
            index: PairedRequests(table, rows[~is_unlike])
            for index, (table, rows) in self._shared.items()
        }

    def reply_length_sds(self, effect: Callable[[float], float]) -> list[float]:
        """Return, for each run, the uncertainty that the length of its unforced replies adds.

        `effect` says how far a metric's logarithm may move with the mean tokens of a reply. Repeats
        would not average that out, so the values grow with the number of runs. A contrast's error
        then includes the whole effect of the gap in length.
        """
        if not self.has_unforced_replies:
            return [0.0] * len(self.all)
        levels = {index: effect(tokens) for index, tokens in self._mean_reply_tokens.items()}
        typical = float(np.median(list(levels.values())))
        scale = math.sqrt(len(levels))
        return [abs(levels.get(index, typical) - typical) * scale for index in range(len(self.all))]

    @cached_property
    def _mean_reply_tokens(self) -> dict[int, float]:
        """Return the mean length of a reply to the same requests, by the index of each run."""
        shares = {
            index: share
            for index, result in enumerate(self.results)
            if (share := result.tokens.output_share)
        }
        # Runs reach different requests, so the shared ones show the gap best.
        if self._shared.keys() >= shares.keys():
            lengths = self._shared_reply_lengths
            has_ended = (lengths > 0).all(axis=0)
            if has_ended.any():
                return dict(zip(self._shared, lengths[:, has_ended].mean(axis=1), strict=True))
        asked = sum(result.tokens.output_asked or 0 for result in self.results)
        replies = sum(result.requests.ok for result in self.results)
        return {index: share * asked / replies for index, share in shares.items()}

    @cached_property
    def _shared_reply_lengths(self) -> Floats:
        """Return the output tokens, indexed [run, shared request], or NaN for no whole reply."""
        return np.array(
            [
                np.where(table.measured_ok, table["output_tokens"], np.nan)[rows]
                for table, rows in self._shared.values()
            ]
        )

    @cached_property
    def _shared(self) -> dict[int, PairedRequests]:
        """Return the requests that every run with records measured, by the index of each run.

        A faster server gets further through the traces, so only these requests are comparable.
        """
        tables = {}
        request_ids = {}
        for index, table in enumerate(self.tables):
            if table and table.measured.any():
                tables[index] = table
                ids = table["play"].astype(np.int64) << 32 | table["request"]
                request_ids[index] = np.where(table.measured, ids, -1)
        if not tables:
            return {}
        shared_ids = reduce(np.intersect1d, request_ids.values())
        shared_ids = shared_ids[shared_ids >= 0]
        if not len(shared_ids):
            return {}
        paired = {}
        for index, table in tables.items():
            _, rows, _ = np.intersect1d(request_ids[index], shared_ids, return_indices=True)
            paired[index] = PairedRequests(table, rows)
        return paired

    def check_same_requests(self) -> None:
        """Raise an error if the same request asks for different token counts in two runs."""
        indices = list(self._shared)
        for index in indices[1:]:
            self._check_pair(indices[0], index)

    def _check_pair(self, first: int, second: int) -> None:
        both = self._shared[first], self._shared[second]
        # The length of a prompt of real text is not asked for, so it is not compared.
        has_real_text = np.any([table["real_text"][rows] for table, rows in both], axis=0)
        prompts = [
            np.where(has_real_text, 0, table["asked_prompt_tokens"][rows]) for table, rows in both
        ]
        outputs = [table["asked_output_tokens"][rows] for table, rows in both]
        for kind, (before, after) in (("prompt", prompts), ("output", outputs)):
            mismatches = np.flatnonzero(before != after)
            if not len(mismatches):
                continue
            mismatch = mismatches[0]
            table, rows = both[0]
            request, play = table["request"][rows[mismatch]], table["play"][rows[mismatch]]
            message = (
                f"{self.all[first].path} and {self.all[second].path} are different workloads: "
                f"request {request} of session {play} asks for {before[mismatch]} {kind} tokens "
                f"against {after[mismatch]}"
            )
            remedy = context_remedy(self.results[first], self.results[second])
            raise InputError(f"{message}; {remedy}" if remedy else message)


def per_run(measure: Callable[[Result], Measurement | None]) -> Measure:
    """Turn a function of one run's result into a measure of all runs."""
    return lambda runs: [measure(result) for result in runs.results]


def context_remedy(base: Result, new: Result) -> str:
    """Return advice for two runs with different context limits, or "" if the limits are equal.

    Traces longer than the server's context are skipped, so a new limit makes a different workload.
    """
    before, after = base.workload.max_context, new.workload.max_context
    if before == after:
        return ""
    return f"the context limit is {before} against {after}: give both runs the same --max-context"


def read_files(run: Run) -> RunFiles:
    """Return the run's records and the ids of its GPUs, as far as its folder has them.

    Damaged records raise an error on the first call only. Later calls return no records.
    """
    if run not in _files_by_run:
        _files_by_run[run] = RunFiles()
        if all((run.path / name).is_file() for name in (MANIFEST, STATE, REQUESTS)):
            folder = RunFolder(run.path)
            table = Table(folder)
            table.is_timed_by_text = run.was_switched_to_text_times
            samples = next(folder.lines(GPUS, GpuSample), []) if (run.path / GPUS).is_file() else []
            _files_by_run[run] = RunFiles(table, frozenset(samples[0].gpus if samples else ()))
            _add_what_old_results_lack(run.result, folder)
    return _files_by_run[run]


def _add_what_old_results_lack(result: Result, folder: RunFolder) -> None:
    """Compute the launch id and the CUDA graph coverage, which the first release did not store."""
    metrics = result.server_metrics
    if metrics.scrapes and metrics.start_id is None and metrics.graph_share is None:
        with contextlib.suppress(InputError):
            marked = [sample for sample in folder.samples() if sample.mark]
            recomputed = summarize_server(marked, 0, 0, result.server)
            metrics.start_id = recomputed.start_id
            metrics.graph_share = recomputed.graph_share


def valid_calibration(result: Result) -> Calibration | None:
    """Return the run's calibration, or None if it has none or the calibration failed."""
    return result.calibration if result.calibration and not result.calibration.problem else None


def has_lockstep_ranks(result: Result) -> bool:
    """Return whether the server's ranks wait for each other in every step, as with DP attention."""
    flags = result.server.flags
    dp_attention_flags = dialect_of(result.server.kind).dp_attention_flags
    is_enabled = any(flags.get(flag) not in (off, None) for flag, off in dp_attention_flags)
    return is_enabled and (result.server.ranks or 1) > 1


def mean_prompt_tokens(result: Result) -> float:
    return (result.tokens.prompt_counted or 0) / max(result.requests.ok, 1)


def host_ms(result: Result, prompt_tokens: float) -> float:
    """Estimate the host time of a request, which is the TTFT of a fully cached prompt.

    The estimate is a line through the calibration's cached prompts, or else a typical value.
    """
    calibration = valid_calibration(result)
    prefills = [p for p in calibration.prefills if p.prefill_ms] if calibration else []
    lengths = np.array([prefill.cached + prefill.new for prefill in prefills], np.float64)
    if len(set(lengths)) < 2:
        typical_ms = HOST_REQUEST_MS + HOST_MS_PER_PROMPT_TOKEN * prompt_tokens
        return min(typical_ms, result.ttft_ms.p50 or typical_ms)
    cached_ttft_ms = np.array([prefill.resent_ms for prefill in prefills])
    fitted_ms = np.polyval(np.polyfit(lengths, cached_ttft_ms, 1), prompt_tokens)
    return float(max(fitted_ms, cached_ttft_ms.min()))


def host_share_of_decoding(result: Result) -> float:
    """Estimate the share of a scheduler's time that goes to host work on new requests."""
    schedulers = 1 if has_lockstep_ranks(result) else result.server.ranks or 1
    window_s = result.window.seconds or 1
    requests_per_s = result.requests.total / window_s / schedulers
    share_by_requests = requests_per_s * SCHEDULER_SHARE * host_ms(result, 0) / 1000

    # Requests may share a prefill pass, so the share of time in which decoding paused is a cap.
    prefill_s, steps = rank_columns_in_window(result, "timed_prefill_s", "timed_steps")[0]
    itl_ms = result.chunk_gap_ms
    step_ms = (result.tpot_ms.mean or 0) * (result.accept_length.mean or 1)
    paused_share = 1.0
    if np.isfinite(steps).any():
        paused_share = float(np.nansum(prefill_s)) / window_s / schedulers
    elif itl_ms.p50 and itl_ms.mean and itl_ms.p50 <= step_ms * 1.5:  # Each chunk is one step.
        paused_share = max(1 - itl_ms.p50 / itl_ms.mean, 0)
    return min(share_by_requests, paused_share, 1)


def host_share_of_step(step_ms: float) -> float:
    """Estimate the share of a decode step that is host time.

    The scheduler prepares the next step while the GPU runs this one, so a long step hides it all.
    """
    return HOST_SHARE_OF_SHORT_STEP if step_ms < HOST_BOUND_STEP_MS else 0.0
