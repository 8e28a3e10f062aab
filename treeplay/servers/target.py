"""`--sim`: the simulator in a process of its own, which ends when ours does."""

import contextlib
import shlex
import subprocess
from collections.abc import Iterator

from treeplay.child import start_module
from treeplay.errors import InputError


@contextlib.contextmanager
def simulator(flags: str) -> Iterator[str]:
    try:
        args = ["sim", "--port", "0", "--exit-with-stdin", *shlex.split(flags)]
    except ValueError as error:
        raise InputError(f"--sim-args: {error}") from None
    # In a session of its own, so that Ctrl-C reaches the client first and no stream is cut.
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with start_module("treeplay", *args, **options) as child:
        try:
            line = child.stdout.readline().decode() if child.stdout else ""
            if not line.startswith("listening on "):
                raise InputError("the simulator did not start; check --sim-args")
            yield line.split()[-1]
        finally:
            child.kill()
