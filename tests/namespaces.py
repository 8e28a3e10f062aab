"""Build a host from Linux namespaces, for other people's programs that a test runs.

It has no network but its own loopback, an empty home, and none of our environment. Its processes
end with its first one, which ends when our pipe to it closes.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from tests.support import need

_UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]


def can_unshare(*flags):
    return subprocess.run([*_UNSHARE, *flags, "true"], capture_output=True).returncode == 0


def need_namespaces():
    has_tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    need(has_tools and can_unshare(), "root and `ip`, for a network namespace")


def _join_network(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(ctypes.get_errno(), f"cannot join {file.name}")


class Host:
    def __init__(self, home, clock_offset_s=0, **env):
        self.home, self.clock_offset_s = home, clock_offset_s
        home.mkdir()
        self._env = {"PATH": os.environ["PATH"], "HOME": str(home)} | env
        clock = ["--time", f"--monotonic={clock_offset_s}"] if clock_offset_s else []
        command = [*_UNSHARE, *clock, "sh", "-c", "echo; read _"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline()
        [self.pid] = [child.pid for child in psutil.Process(self._holder.pid).children()]
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", *clock[:1]]
        self._network = Path(f"/proc/{self.pid}/ns/net").readlink()
        assert self._network != Path("/proc/self/ns/net").readlink()
        self.run("ip", "link", "set", "lo", "up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate(timeout=60)

    def start(self, *command, output=subprocess.PIPE, **env):
        """Start the command in a process group of its own."""
        return subprocess.Popen(
            [*self._enter, "env", f"--chdir={self.home}", *map(str, command)],
            env=self._env | env,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
            start_new_session=True,
        )

    def run(self, *command, **env):
        process = self.start(*command, **env)
        out, errors = process.communicate(timeout=300)
        assert process.returncode == 0, out + errors
        return out

    @contextlib.contextmanager
    def joined(self):
        """Put the calling thread, and all that it starts, on this host's network."""
        with (
            Path("/proc/thread-self/ns/net").open("rb") as ours,
            Path(f"/proc/{self.pid}/ns/net").open("rb") as theirs,
        ):
            _join_network(theirs)
            try:
                yield self
            finally:
                _join_network(ours)

    def hide(self, folder):
        self.run("mount", "-t", "tmpfs", "none", folder)

    def processes(self, word):
        """Return the processes of this host that have `word` in their command line."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_ours = Path(f"/proc/{process.pid}/ns/net").readlink() == self._network
                if is_ours and word in " ".join(process.cmdline()):
                    found.append(process)
        return found
