"""Follow a command and all its processes: CPU, memory, sockets and scratch disk over time."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

BENCH = Path(__file__).parent.parent / "bench.py"
_READINGS_A_PSS = 20


@dataclass
class Reading:
    at_s: float  # on the monotonic clock
    cpu_s: float
    memory_mb: float  # summed over the processes
    open_files: int
    extra: dict


def follow(process: subprocess.Popen, probe: Callable[[], dict] = dict, every_s=0.25, shared=False):
    """Take readings until the process ends. `probe` adds to each, such as the server's counts.

    Memory is resident size. With `shared`, pages that the processes share count once (PSS), which
    is slow to read and so is read seldom.
    """
    root, readings = psutil.Process(process.pid), []
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family, extra = [root, *root.children(recursive=True)], probe()
            # A child's time passes to its parent when it has ended.
            cpu_s = sum(sum(member.cpu_times()[:4]) for member in family)
            if not shared:
                memory_mb = sum(member.memory_info().rss for member in family) / 2**20
            elif len(readings) % _READINGS_A_PSS == 0:
                memory_mb = sum(member.memory_full_info().pss for member in family) / 2**20
            files = sum(member.num_fds() for member in family)
            readings.append(Reading(time.monotonic(), cpu_s, memory_mb, files, extra))
        time.sleep(every_s)
    return readings


def peak_mb(readings: list[Reading]) -> float:
    return max(reading.memory_mb for reading in readings)


def cpu_until(readings: list[Reading], at_s: float) -> float:
    """Return the CPU time at the first reading after that moment, which is never too little."""
    return next((each for each in readings if each.at_s >= at_s), readings[-1]).cpu_s


def cpu_us_each(readings: list[Reading], count: str) -> float:
    """Return the CPU time per chunk or request, over the middle four fifths of them."""
    total = readings[-1].extra[count]
    first, last = (next(r for r in readings if r.extra[count] >= total * s) for s in (0.1, 0.9))
    return 1e6 * (last.cpu_s - first.cpu_s) / (last.extra[count] - first.extra[count])


def start_treeplay(url: str, out: Path, *flags: object, program=None, **options):
    """Start this checkout's treeplay, or the command in `program`."""
    program = [program] if program else [sys.executable, BENCH]
    command = [*program, "--url", url, "--out", out, *flags]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(list(map(str, command)), **quiet | options)


def result_in(out: Path) -> dict:
    return json.loads((out / "result.json").read_text())


def print_table(rows: list[list[str]]) -> None:
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        print("|", " | ".join(row), "|", flush=True)
