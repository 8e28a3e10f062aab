"""Where a run's URLs come from: a server that is there already, or one that we start."""

import contextlib
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from treeplay.child import start_module
from treeplay.errors import InputError
from treeplay.servers.secrets import Secrets
from treeplay.settings import Settings

if TYPE_CHECKING:
    from treeplay.servers.launch.server import LaunchedServer


class Target(Protocol):
    def is_wanted(self, settings: Settings) -> bool: ...

    def serve(self, settings: Settings) -> contextlib.AbstractContextManager[tuple[str, ...]]:
        """Gives the URLs of all the runs that are made while the context lasts."""

    def start(
        self, settings: Settings, out: Path, secrets: Secrets, show: Callable[[str], None]
    ) -> "LaunchedServer | None":
        """A server for one run alone, which the caller must stop."""
        return None


class Remote(Target):
    def is_wanted(self, settings: Settings) -> bool:
        return True

    def serve(self, settings: Settings) -> contextlib.AbstractContextManager[tuple[str, ...]]:
        return contextlib.nullcontext(settings.url)


class Simulator(Target):
    """In a process of its own, which ends when ours does."""

    def is_wanted(self, settings: Settings) -> bool:
        return settings.sim

    @contextlib.contextmanager
    def serve(self, settings: Settings) -> Iterator[tuple[str, ...]]:
        try:
            args = ["sim", "--port", "0", "--exit-with-stdin", *shlex.split(settings.sim_args)]
        except ValueError as error:
            raise InputError(f"--sim-args: {error}") from None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # In a session of its own, so that Ctrl-C reaches the client first and no stream is cut.
        with (
            tempfile.TemporaryFile() as log,
            start_module("treeplay", *args, stderr=log, start_new_session=True, **pipes) as child,
        ):
            try:
                line = child.stdout.readline().decode() if child.stdout else ""
                if not line.startswith("listening on "):
                    log.seek(0)
                    words = log.read().decode(errors="replace").strip().removeprefix("treeplay: ")
                    raise InputError(f"the simulator did not start; check --sim-args: {words}")
                yield (line.split()[-1],)
            finally:
                child.kill()


class Launched(Remote):
    """The command of --serve, started anew for each run."""

    def is_wanted(self, settings: Settings) -> bool:
        return bool(settings.serve)

    def start(
        self, settings: Settings, out: Path, secrets: Secrets, show: Callable[[str], None]
    ) -> "LaunchedServer":
        from treeplay.servers.launch.server import LaunchedServer  # only --serve needs psutil

        return LaunchedServer(settings, out, secrets, show)


TARGETS: list[Target] = [Simulator(), Launched(), Remote()]


def target_of(settings: Settings) -> Target:
    return next(target for target in TARGETS if target.is_wanted(settings))
