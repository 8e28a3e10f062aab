"""The runs of one comparison, and what every measure needs to know of them."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from treeplay.errors import InputError
from treeplay.metrics import rank_series
from treeplay.metrics.run import Run
from treeplay.metrics.server_counters import summarize_server
from treeplay.metrics.table import Table
from treeplay.servers.dialects import dialect_of
from treeplay.store.calibration import Calibration
from treeplay.store.evidence import GPUS, GpuSample
from treeplay.store.folder import MANIFEST, REQUESTS, STATE, RunFolder
from treeplay.store.result import Result
from treeplay.verdict.constants import (
    HOST_BOUND_STEP_MS,
    HOST_MS_A_PROMPT_TOKEN,
    HOST_REQUEST_MS,
    HOST_SHARE_OF_SHORT_STEP,
    SCHEDULER_SHARE,
)
from treeplay.verdict.model import Launch, Measurement

Measurements = list[Measurement | None]  # one for each run
Measure = Callable[["Runs"], Measurements]

# An experiment looks at a run many times, and its files are read once.
_read: WeakKeyDictionary[Run, tuple[Table | None, frozenset[str]]] = WeakKeyDictionary()


class Runs:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.results = list(runs), [run.result for run in runs]
        self.tables = [read_files(run)[0] for run in runs]
        self.launches = [
            Launch(run.result.server_metrics.start_id or run.path, read_files(run)[1])
            for run in runs
        ]
        self._measured: dict[Measure, Measurements] = {}

    def measured(self, measure: Measure) -> Measurements:
        if measure not in self._measured:
            self._measured[measure] = measure(self)
        return self._measured[measure]

    @cached_property
    def paired(self) -> dict[int, tuple[Table, NDArray[np.intp]]]:
        """Return, by run, its rows of the requests that every run with records measured.

        A faster server gets further through the traces, so only these can be compared.
        """
        tables = {at: t for at, t in enumerate(self.tables) if t and t.measured.any()}
        names = {
            at: np.where(
                table.measured, table["play"].astype(np.int64) << 32 | table["request"], -1
            )
            for at, table in tables.items()
        }
        shared = reduce(np.intersect1d, names.values()) if tables else np.zeros(0, np.int64)
        shared = shared[shared >= 0]
        return {
            at: (table, np.intersect1d(names[at], shared, return_indices=True)[1])
            for at, table in tables.items()
            if len(shared)
        }

    def check_requests(self) -> None:
        """Refuse runs in which the same request asks for different token counts."""
        paired, places = self.paired, list(self.paired)
        for at in places[1:]:
            both = paired[places[0]], paired[at]
            is_counted = ~np.any([table["real_text"][rows] for table, rows in both], axis=0)
            prompts = [table["asked_prompt_tokens"][rows] * is_counted for table, rows in both]
            outputs = [table["asked_output_tokens"][rows] for table, rows in both]
            for what, (before, after) in (("prompt", prompts), ("output", outputs)):
                for row in np.flatnonzero(before != after)[:1]:
                    table, rows = both[0]
                    remedy = context_remedy(self.results[places[0]], self.results[at])
                    raise InputError(
                        f"{self.runs[places[0]].path} and {self.runs[at].path} are different "
                        f"workloads: request {table['request'][rows[row]]} of play "
                        f"{table['play'][rows[row]]} asks for {before[row]} {what} tokens against "
                        f"{after[row]}" + (f"; {remedy}" if remedy else "")
                    )


def context_remedy(base: Result, new: Result) -> str:
    """Traces are cut to the server's context, so a new limit makes another workload."""
    if (before := base.workload.max_context) == (after := new.workload.max_context):
        return ""
    return f"the context limit is {before} against {after}: give both one --max-context"


def read_files(run: Run) -> tuple[Table | None, frozenset[str]]:
    """Return the run's records and its GPUs' ids, where its folder has them."""
    if run not in _read:
        _read[run] = None, frozenset()  # which stays if the records are damaged
        if all((run.path / name).is_file() for name in (MANIFEST, STATE, REQUESTS)):
            table = Table(folder := RunFolder(run.path))
            table.is_timed_by_text = run.is_timed_by_text
            samples = next(folder.lines(GPUS, GpuSample), []) if (run.path / GPUS).is_file() else []
            _read[run] = table, frozenset(samples[0].gpus if samples else ())
            _add_what_old_results_lack(run.result, folder)
    return _read[run]


def _add_what_old_results_lack(result: Result, folder: RunFolder) -> None:
    metrics = result.server_metrics
    if metrics.scrapes and metrics.start_id is None and metrics.graph_share is None:
        with contextlib.suppress(InputError):
            marked = [sample for sample in folder.samples() if sample.mark]
            now = summarize_server(marked, 0, 0, result.server)
            metrics.start_id, metrics.graph_share = now.start_id, now.graph_share


def calibration_of(result: Result) -> Calibration | None:
    return result.calibration if result.calibration and not result.calibration.problem else None


def steps_together(result: Result) -> bool:
    """Return whether the server's ranks wait for each other in every pass, as with DP attention."""
    flags, known = result.server.flags, dialect_of(result.server.kind).lockstep_flags
    is_set = any(flags.get(flag) not in (off, None) for flag, off in known)
    return is_set and (result.server.ranks or 1) > 1


def mean_prompt_tokens(result: Result) -> float:
    return (result.tokens.prompt_counted or 0) / max(result.requests.ok, 1)


def host_ms(result: Result, prompt_tokens: float) -> float:
    """Return the host's time for a request: the TTFT of a prompt that needs no prefill."""
    calibration = calibration_of(result)
    cells = [cell for cell in calibration.prefills if cell.prefill_ms] if calibration else []
    if len({cell.cached + cell.new for cell in cells}) < 2:
        usual_ms = HOST_REQUEST_MS + HOST_MS_A_PROMPT_TOKEN * prompt_tokens
        return min(usual_ms, result.ttft_ms.p50 or usual_ms)
    lengths, resent_ms = np.array([(c.cached + c.new, c.resent_ms) for c in cells]).T
    return float(max(np.polyval(np.polyfit(lengths, resent_ms, 1), prompt_tokens), resent_ms.min()))


def host_share_of_decoding(result: Result) -> float:
    """Return the share of a scheduler's time that goes to the host's work on new requests."""
    schedulers = 1 if steps_together(result) else result.server.ranks or 1
    requests_s = result.requests.total / (result.window.seconds or 1) / schedulers
    by_requests = requests_s * SCHEDULER_SHARE * host_ms(result, 0) / 1000
    # Requests may share a pass, so that is capped by the time for which decoding really paused.
    prefill_s, steps = rank_series.in_window(result, "timed_prefill_s", "timed_steps")[0]
    gaps, step_ms = (
        result.chunk_gap_ms,
        (result.tpot_ms.mean or 0) * (result.accept_length.mean or 1),
    )
    paused = 1.0
    if np.isfinite(steps).any():
        paused = float(np.nansum(prefill_s)) / (result.window.seconds or 1) / schedulers
    elif gaps.p50 and gaps.mean and gaps.p50 <= step_ms * 1.5:  # a chunk is one step
        paused = max(1 - gaps.p50 / gaps.mean, 0)
    return min(by_requests, paused, 1)


def host_share_of_step(step_ms: float) -> float:
    """The scheduler prepares the next step while the GPU runs this one, if that is long enough."""
    return HOST_SHARE_OF_SHORT_STEP if step_ms < HOST_BOUND_STEP_MS else 0.0
