"""This module starts a real Ray cluster of two hosts that can reach only each other.

Each host is a set of Linux namespaces. Ray may query cloud metadata addresses, so Ray is never run
or imported outside them.
"""

import contextlib
import os
import subprocess
import sys

from tests.namespaces import Host, can_unshare
from tests.support import ROOT

HEAD, OTHER = "10.213.0.1", "10.213.0.2"
ADDRESS = f"{HEAD}:6379"
_TOKEN = os.urandom(32).hex()


def _host(home, clock_offset_s=0):
    env = {
        "PYTHONPATH": str(home),
        "PYTHONDONTWRITEBYTECODE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_TMPDIR": str(home.parent),
    }
    host = Host(home, clock_offset_s, **env)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return host


@contextlib.contextmanager
def cluster(folder):
    """Yield both hosts, with two CPUs each. The other's clock is ahead, if the kernel can do so."""
    with contextlib.ExitStack() as stack:
        head = stack.enter_context(_host(folder / "head"))
        offset_s = 5000 if can_unshare("--time") else 0
        other = stack.enter_context(_host(folder / "other", offset_s))
        ends = f"wire netns {head.pid} type veth peer name wire netns {other.pid}"
        subprocess.run(["ip", "link", "add", *ends.split()], check=True)
        (folder / "ray").mkdir()
        other.hide(ROOT / "treeplay")
        other.hide(head.home)
        for host, ip, role in [
            (head, HEAD, ["--head", "--port=6379", "--include-dashboard=false"]),
            (other, OTHER, [f"--address={ADDRESS}"]),
        ]:
            host.hide(folder / "ray")  # Each host has its own Ray files, as a machine would.
            host.run("ip", "address", "add", f"{ip}/30", "dev", "wire")
            host.run("ip", "link", "set", "wire", "up")
            flags = [f"--node-ip-address={ip}", "--num-cpus=2", "--object-store-memory=80000000"]
            ray = [sys.executable, "-m", "ray.scripts.scripts"]
            host.run(*ray, "start", *role, *flags, "--disable-usage-stats")
        yield head, other
