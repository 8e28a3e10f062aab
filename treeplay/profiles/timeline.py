"""This module reads one rank's torch profile into its GPU kernels and its steps.

The file is parsed as a stream, and only a few numbers are kept of each kernel. A kernel belongs to
the step during which the host launched it, because the GPU may run a whole step behind the host.
"""

import io
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ijson
import numpy as np
from numpy.typing import NDArray

from treeplay.errors import InputError
from treeplay.store.kernels import Phase
from treeplay.traces.limits import exceeded
from treeplay.traces.read.compression import DECOMPRESSION_ERRORS, decompressed

MAX_PROFILE_BYTES = 2 * 10**9  # after decompression

# Releases of torch before 1.13 capitalize these categories, and have shorter names for some.
_GPU_CATEGORIES = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}
_LAUNCH_CATEGORIES = {"cuda_runtime", "cuda_driver", "Runtime"}
# The GPU's copies of the step marks, under "gpu_user_annotation", come once for each stream.
_MARK_CATEGORIES = {"user_annotation", "cpu_op", "Operator"}
_MARK_PREFIXES = ("step[", "execute_", "ProfilerStep")
_SGLANG_STEP = re.compile(r"step\[(\w+) bs=(\d+)(?: toks=(\d+))?")
_VLLM_STEP = re.compile(r"execute_(?:\d+_)?context_\d+\((?:sq)?(\d+).*?\)_generation_(\d+)")
_SGLANG_PHASES: dict[str, Phase | None] = {
    "DECODE": "decode",
    "VERIFY": "decode",
    "TARGET_VERIFY": "decode",
    "EXTEND": "prefill",
    "MIXED": "prefill",
    "SPLIT_PREFILL": "prefill",
    "IDLE": None,
}
_MAX_STRAY_SHARE = 0.1  # A rank may run a few kernels or copies on another rank's GPU.
_REMEDY = "give a profile that torch.profiler wrote, such as ID-TP-0.trace.json.gz"


class Step(NamedTuple):
    began_us: float  # on the host
    phase: Phase | None  # None for a pass in which the rank had no request
    size: int = 0  # the requests of a decode step, or the tokens of a prefill step


@dataclass
class Timeline:
    """Each array has one entry for each kernel that ran, in the order of their starts."""

    rank: str
    steps: list[Step]
    names: list[str]
    name_indices: NDArray[np.int64]
    step_indices: NDArray[np.int64]  # -1 for a kernel that was launched before the first step
    starts_us: NDArray[np.float64]
    durations_us: NDArray[np.float64]

    @property
    def ends_us(self) -> NDArray[np.float64]:
        return self.starts_us + self.durations_us


def read_timeline(path: Path, rank: str = "") -> Timeline:
    collector = _Collector()
    try:
        for event in _events(path):
            if event.get("ph") == "X":  # Only such events have a duration.
                collector.add(event)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}; {_REMEDY}") from None
    except (ijson.JSONError, *DECOMPRESSION_ERRORS) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{path} is cut short or is not JSON ({cause}); if the server is still writing it, "
            f"wait, and otherwise {_REMEDY}"
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise InputError(f"{path} has an event without a name or a time; {_REMEDY}") from None
    if not collector.event_count:
        raise InputError(f"{path} holds no trace events; {_REMEDY}")
    counts = collector.counts_by_gpu
    if counts.total() - max(counts.values(), default=0) > _MAX_STRAY_SHARE * counts.total():
        raise InputError(
            f"{path} holds the kernels of {len(counts)} GPUs; give the folder that has one "
            "profile for each rank"
        )
    return collector.timeline(rank)


def _events(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        text = _LimitedText(io.TextIOWrapper(decompressed(file), "utf-8-sig", "replace"), path)  # type: ignore[type-var]
        # The format allows a bare list of events.
        yield from ijson.items(text, "item" if text.is_list else "traceEvents.item")


class _LimitedText:
    """This stream gives valid UTF-8, which a profile may not be, and ends at the size limit."""

    def __init__(self, text: io.TextIOBase, path: Path) -> None:
        self._text, self._path = text, path
        self._unread = text.read(1024)
        self._bytes = 0
        self.is_list = self._unread.lstrip().startswith("[")

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        chunk = (self._unread or self._text.read(size // 4)).encode()
        self._unread = ""
        self._bytes += len(chunk)
        if self._bytes > MAX_PROFILE_BYTES:
            what = f"the profile holds over {MAX_PROFILE_BYTES / 10**9:g} GB of JSON"
            raise exceeded(str(self._path), what, "profile fewer steps, and without stacks")
        return chunk


class _Collector:
    def __init__(self) -> None:
        self.event_count = 0
        self.counts_by_gpu: Counter[object] = Counter()
        self._index_by_name: dict[str, int] = {}
        self._name_indices, self._correlations = array("q"), array("q")
        self._starts_us, self._durations_us = array("d"), array("d")
        self._launch_correlations, self._launches_us = array("q"), array("d")
        self._marks: list[tuple[float, str]] = []

    def add(self, event: dict[str, Any]) -> None:
        self.event_count += 1
        category = event.get("cat")
        if category in _GPU_CATEGORIES:
            indices = self._index_by_name
            self._name_indices.append(indices.setdefault(event["name"].strip(), len(indices)))
            start_us, duration_us = float(event["ts"]), float(event["dur"])
            if not math.isfinite(start_us + duration_us):
                raise ValueError
            self._starts_us.append(start_us)
            self._durations_us.append(max(duration_us, 0))
            self._correlations.append(event.get("args", {}).get("correlation", -1))
            self.counts_by_gpu[event.get("pid")] += 1
        elif category in _LAUNCH_CATEGORIES and "correlation" in event.get("args", ()):
            self._launch_correlations.append(event["args"]["correlation"])
            self._launches_us.append(float(event["ts"]))
        elif category in _MARK_CATEGORIES and event["name"].startswith(_MARK_PREFIXES):
            self._marks.append((float(event["ts"]), event["name"]))

    def timeline(self, rank: str) -> Timeline:
        marks = sorted(self._marks)
        steps = _sglang_steps(marks) or _vllm_steps(marks) or _torch_steps(marks)
        steps = steps or [Step(-np.inf, "whole")]
        began_us = [step.began_us for step in steps]
        step_indices = np.searchsorted(began_us, self._launched_us(), side="right") - 1
        order = np.argsort(self._starts_us, kind="stable")
        return Timeline(
            rank=rank,
            steps=steps,
            names=list(self._index_by_name),
            name_indices=np.asarray(self._name_indices)[order],
            step_indices=step_indices[order],
            starts_us=np.asarray(self._starts_us)[order],
            durations_us=np.asarray(self._durations_us)[order],
        )

    def _launched_us(self) -> NDArray[np.float64]:
        """Return when each kernel was launched, or when it began if its launch is not recorded."""
        starts_us = np.asarray(self._starts_us)
        if not self._launch_correlations:
            return starts_us
        known, first = np.unique(self._launch_correlations, return_index=True)
        positions = np.searchsorted(known, self._correlations).clip(max=len(known) - 1)
        launches_us = np.asarray(self._launches_us)[first[positions]]
        return np.where(known[positions] == self._correlations, launches_us, starts_us)


def _sglang_steps(marks: list[tuple[float, str]]) -> list[Step]:
    """Return the target model's passes. A draft model's passes count toward the step before."""
    matches = [(began_us, match) for began_us, name in marks if (match := _SGLANG_STEP.match(name))]
    phases = dict(_SGLANG_PHASES)
    if any(match[1].endswith("VERIFY") for _, match in matches):
        del phases["DECODE"]  # Older releases give this name to the draft model's passes.
    return [
        Step(began_us, phases[match[1]], int(match[3] or match[2]))
        for began_us, match in matches
        if match[1] in phases
    ]


def _vllm_steps(marks: list[tuple[float, str]]) -> list[Step]:
    steps = []
    for began_us, name in marks:
        if match := _VLLM_STEP.match(name):
            prefill_tokens, decoding_requests = int(match[1]), int(match[2])
            if prefill_tokens:
                steps.append(Step(began_us, "prefill", prefill_tokens))
            else:
                phase: Phase | None = "decode" if decoding_requests else None
                steps.append(Step(began_us, phase, decoding_requests))
    return steps


def _torch_steps(marks: list[tuple[float, str]]) -> list[Step]:
    return [Step(began_us, "step") for began_us, name in marks if name.startswith("ProfilerStep")]
