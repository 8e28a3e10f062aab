"""Run the AgentX harness (`agentx-harness` 1.0.12, in an environment of its own) as a peer.

It stays offline, talks only to the URL that it is given, and writes only inside one scratch folder.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import orjson

from treeplay.traces.read.compression import zstd

_TOKENIZER_NAME = "local/tokenizer"


def write_traces(
    trace_set: Path,
    folder: Path,
    count: int | None = None,
    ids: Collection[str] = (),
    first: int = 0,
):
    """Write `count` traces from number `first` on, or those named by `ids`, as a file each."""
    folder.mkdir(parents=True)
    with trace_set.open("rb") as file:
        if trace_set.suffix == ".zst":
            file = zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
        lines = (line for line in file if not ids or orjson.loads(line)["id"] in ids)
        lines = islice(lines, first, None)
        for number, line in enumerate(islice(lines, count or len(ids) or None)):
            (folder / f"{number:05}.json").write_bytes(line)


def command(
    aiperf: Path, traces: Path, scratch: Path, url: str, conc: int, duration_s: float, model: str
) -> list[str]:
    """Return the command with InferenceX's settings. Its files land in `scratch`/artifacts."""
    flags = {
        "--scenario": "inferencex-agentx-mvp",
        "--custom-dataset-type": "weka_trace",
        "--input-file": traces,
        "--url": url,
        "--model": model,
        "--tokenizer": _TOKENIZER_NAME,
        "--endpoint-type": "chat",
        "--concurrency": conc,
        "--benchmark-duration": duration_s,
        "--random-seed": 42,
        "--trajectory-start-min-ratio": 0.25,
        "--trajectory-start-max-ratio": 0.75,
        "--warmup-requests-per-lane": 10,
        "--warmup-grace-period": 1800,
        "--trace-idle-gap-cap-seconds": 300,
        "--failed-request-threshold": 0.1,
        "--slice-duration": 1.0,
        "--ui": "none",
        "--artifact-dir": scratch / "artifacts",
    }
    # GPU telemetry would otherwise look for exporters on ports 9400 and 9401.
    switches = ["--unsafe-override", "--streaming", "--use-server-token-count"]
    words = [str(word) for pair in flags.items() for word in pair]
    return [str(aiperf), "profile", *words, *switches, "--no-gpu-telemetry"]


def environment(scratch: Path, tokenizer: Path) -> dict[str, str]:
    """Return the peer's variables.

    Keep `scratch` short: the peer's Unix sockets go there, and their paths hold 107 bytes.
    """
    # Offline, the peer takes a tokenizer only from a hub cache, so the folder is laid out as one.
    cached = scratch / "hub" / f"models--{_TOKENIZER_NAME.replace('/', '--')}"
    revision = "0" * 40
    for folder in (cached / "refs", cached / "snapshots", scratch / "home", scratch / "tmp"):
        folder.mkdir(parents=True)
    (cached / "refs" / "main").write_text(revision)
    (cached / "snapshots" / revision).symlink_to(tokenizer.resolve())
    return {
        "PATH": os.defpath,
        "HOME": str(scratch / "home"),
        "TMPDIR": str(scratch / "tmp"),
        "HF_HUB_CACHE": str(scratch / "hub"),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "TRANSFORMERS_OFFLINE": "1",
        "AIPERF_DATASET_CONFIGURATION_TIMEOUT": "1800",
        "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT": "1800",
    }


@contextlib.contextmanager
def started(words: list[str], scratch: Path, tokenizer: Path) -> Iterator[subprocess.Popen]:
    """Yield the running peer, whose output is in `scratch`/peer.log, and then end its processes."""
    env = environment(scratch, tokenizer)
    with (scratch / "peer.log").open("wb") as log:
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen(words, env=env, cwd=scratch, process_group=0, **options) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
