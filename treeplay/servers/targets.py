"""Provide the server of a run: one that is already up, the simulator, or that of --serve."""

import contextlib
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from treeplay.child import start_module
from treeplay.errors import InputError
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Settings

if TYPE_CHECKING:
    from treeplay.servers.launch.server import LaunchedServer


class Target(Protocol):
    """A target provides the server that runs are sent to."""

    def is_selected(self, settings: Settings) -> bool: ...

    def serve(self, settings: Settings) -> contextlib.AbstractContextManager[tuple[str, ...]]:
        """Provide the URLs for all the runs that are made while the context lasts."""

    def start(
        self, settings: Settings, out: Path, secrets: Secrets, show: Callable[[str], None]
    ) -> "LaunchedServer | None":
        """Launch a server for one run, if this target does so. The caller must stop it."""
        return None


class ExistingServer(Target):
    def is_selected(self, settings: Settings) -> bool:
        return True

    def serve(self, settings: Settings) -> contextlib.AbstractContextManager[tuple[str, ...]]:
        return contextlib.nullcontext(settings.url)


class Simulator(Target):
    """The simulator runs in a process of its own, which ends when treeplay does."""

    def is_selected(self, settings: Settings) -> bool:
        return settings.sim

    @contextlib.contextmanager
    def serve(self, settings: Settings) -> Iterator[tuple[str, ...]]:
        try:
            args = ["sim", "--port", "0", "--exit-with-stdin", *shlex.split(settings.sim_args)]
        except ValueError as error:
            raise InputError(f"--sim-args: {error}") from None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # The simulator gets its own session, so that Ctrl-C reaches only the client and cuts no
        # stream.
        with (
            tempfile.TemporaryFile() as log,
            start_module("treeplay", *args, stderr=log, start_new_session=True, **pipes) as child,
        ):
            try:
                line = child.stdout.readline().decode() if child.stdout else ""
                if not line.startswith("listening on "):
                    log.seek(0)
                    error_text = (
                        log.read().decode(errors="replace").strip().removeprefix("treeplay: ")
                    )
                    raise InputError(f"the simulator did not start; check --sim-args: {error_text}")
                yield (line.split()[-1],)
            finally:
                child.kill()


class ServeCommand(ExistingServer):
    """The command of --serve launches a fresh server for each run."""

    def is_selected(self, settings: Settings) -> bool:
        return bool(settings.serve)

    def start(
        self, settings: Settings, out: Path, secrets: Secrets, show: Callable[[str], None]
    ) -> "LaunchedServer":
        from treeplay.servers.launch.server import LaunchedServer  # only --serve needs psutil

        return LaunchedServer(settings, out, secrets, show)


TARGETS: list[Target] = [Simulator(), ServeCommand(), ExistingServer()]


def target_of(settings: Settings) -> Target:
    return next(target for target in TARGETS if target.is_selected(settings))
