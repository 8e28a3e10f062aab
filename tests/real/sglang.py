"""Start a real SGLang server or router on the CPU, as tests/sglang-cpu/README.md describes."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from tests.support import ROOT, need

SCRIPTS = ROOT / "tests" / "sglang-cpu"
START_LIMIT_S = 600  # two ranks on a busy machine, with no bytecode yet
NGRAM = (
    *("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 4),
    *("--speculative-ngram-max-bfs-breadth", 1),
)
HICACHE = (
    *("--enable-hierarchical-cache", "--hicache-ratio", 8, "--hicache-io-backend", "direct"),
    *("--hicache-mem-layout", "layer_first", "--max-total-tokens", 4096, "--page-size", 1),
)


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as page:
        return page.read().decode()


def counter(url, name, labels=""):
    """Read here, so that a fault in treeplay's own reading cannot hide itself."""
    pattern = rf"^sglang:{name}_total{{[^}}]*{labels}[^}}]*}} (\S+)$"
    return sum(map(float, re.findall(pattern, get(f"{url}/metrics"), re.MULTILINE)))


def timed(url, name):
    """The sum in seconds, and the count, of one of the server's histograms, over streams."""
    page = get(f"{url}/metrics").replace('is_streaming="false"', "}")
    patterns = (rf"^sglang:{name}_seconds_{part}{{[^}}]*}} (\S+)$" for part in ("sum", "count"))
    return [sum(map(float, re.findall(pattern, page, re.MULTILINE))) for pattern in patterns]


def folder():
    path = os.environ.get("TREEPLAY_SGLANG", "")
    need(path and Path(path, "tiny").exists(), "SGLang in $TREEPLAY_SGLANG (docs/development.md)")
    return path


def model(name):
    return Path(os.environ.get("TREEPLAY_SGLANG", ""), "tiny", name)


def _free_port():
    """Below the range of outgoing connections, with room for the ports that SGLang derives."""
    for port in range(21000 + os.getpid() % 80 * 100, 30000, 10):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no free port")


@contextlib.contextmanager
def _started(script, ready_route, flags, env):
    port = _free_port()
    command = ["bash", SCRIPTS / script, folder(), *map(str, [port, *flags])]
    with tempfile.TemporaryFile("w+") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen(command, env=os.environ | env, **options)
        process.port, process.url = port, f"http://127.0.0.1:{port}"
        try:
            deadline = time.monotonic() + START_LIMIT_S
            while not _answers(process.url + ready_route):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise AssertionError(f"{script} did not start:\n{log.read()[-4000:]}")
                time.sleep(1)
            yield process
        finally:
            kill(process)
            process.wait()


def _answers(url):
    try:
        get(url)
    except OSError:
        return False
    return True


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def server(*flags, **env):
    return _started("sglang.sh", "/health", flags, env)


def router(worker, *flags):
    return _started("router.sh", "/readiness", [worker.port, *flags], {})
