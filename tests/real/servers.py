"""Start real servers on the CPU, each on a `Host`, and read their counters.

The counters are read here, so that a fault in treeplay's own reading cannot hide itself.
"""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT, need

SGLANG_KIT = ROOT / "tests" / "sglang-cpu"
START_LIMIT_S = 600  # on a busy machine, with no bytecode yet
# Below the range of outgoing connections, with room for the ports that a server derives.
_PORTS = itertools.cycle(range(10_000, 32_000, 1000))


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
        return page.read().decode()


def total(page, name, labels=""):
    """Add up a metric over those of its series whose labels match the pattern."""
    pattern = rf"^{name}{{[^}}]*{labels}[^}}]*}} (\S+)$"
    return sum(map(float, re.findall(pattern, page, re.MULTILINE)))


@dataclass
class Server:
    process: subprocess.Popen
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def metrics(self):
        return get(f"{self.url}/metrics")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def installed(name):
    """Return the folder into which a kit's setup.sh installed its server."""
    variable = f"TREEPLAY_{name.upper()}"
    folder = os.environ.get(variable, "")
    need(folder and Path(folder).is_dir(), f"{name} in ${variable} (tests/README.md)")
    return Path(folder).resolve()


def _answers(url):
    try:
        get(url)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _started(host, script, folder, ready_route, flags, env):
    port, began = next(_PORTS), time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = host.start("bash", script, folder, port, *flags, output=log, **env)
        server = Server(process, port)
        try:
            while not _answers(server.url + ready_route):
                if process.poll() is not None or time.monotonic() > began + START_LIMIT_S:
                    log.seek(0)
                    raise AssertionError(f"{script.name} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.25)
            yield server
        finally:
            server.kill()
            process.communicate()


def sglang(host, *flags, **env):
    return _started(host, SGLANG_KIT / "sglang.sh", installed("SGLang"), "/health", flags, env)


def router(host, worker, *flags, **env):
    script, flags = SGLANG_KIT / "router.sh", [worker.port, *flags]
    return _started(host, script, installed("SGLang"), "/readiness", flags, env)


@contextlib.contextmanager
def disaggregated_sglang(host):
    """Yield the router, the prefill worker and the decode worker."""
    script = SGLANG_KIT / "disaggregated.sh"
    with _started(host, script, installed("SGLang"), "/readiness", [], {}) as front:
        yield front, *(Server(front.process, front.port + offset) for offset in (2, 3))


def vllm(host, *flags, **env):
    script = ROOT / "tests" / "vllm-cpu" / "vllm.sh"
    return _started(host, script, installed("vLLM"), "/health", flags, env)


def dynamo(host, mode):
    script, flags = ROOT / "tests" / "dynamo" / "dynamo.sh", [installed("SGLang") / "tiny", mode]
    return _started(host, script, installed("Dynamo"), "/v1/models/tiny", flags, {})
