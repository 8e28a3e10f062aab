"""Tests in several folders share these helpers."""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from treeplay.cli.main import main
from treeplay.store.encoding import to_json

ROOT = Path(__file__).parent.parent
CAPTURES = ROOT / "tests" / "captures"
EXAMPLE = ROOT / "examples" / "agentic.jsonl"
COMMAND = [sys.executable, str(ROOT / "bench.py")]


def need(present, what):
    """Skip a test whose server, browser or data is absent; in CI, fail it."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return present


def as_json(value):
    """Return a typed value as its file holds it."""
    return json.loads(to_json(value))


def assert_repeats_agree_with(step, server_ms, margin):
    """Check a decode microbenchmark against the server's own step time, within a factor.

    A shared CPU's speed can halve from one second to the next, and the two clocks do not cover the
    same steps. So the server's figure is held to the range of the repeats, not to their median.
    """
    repeats_ms = [each for each in step["step_repeats_ms"] if each]
    assert min(repeats_ms) / margin < server_ms < max(repeats_ms) * margin
    assert step["step_ms"] == pytest.approx(statistics.median(repeats_ms), rel=0.001)


def public_trace(name):
    path = Path(os.environ.get("TREEPLAY_TRACES", ROOT.parent / "shared" / "traces")) / name
    need(path.exists(), f"the public trace {name} in the folder $TREEPLAY_TRACES")
    return path


def treeplay(*args, timeout=120, **options):
    """Run the command as a user would. No input may end in a traceback."""
    done = subprocess.run(
        [*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def in_process(*args):
    """Run the command in this process, which saves half a second of imports."""
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        code = main(list(map(str, args)))
    out, errors = (stream.buffer.getvalue().decode() for stream in streams)
    return subprocess.CompletedProcess(args, code, out, errors)
