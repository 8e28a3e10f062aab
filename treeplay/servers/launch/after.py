"""Run the command of --after, under a supervisor that redacts its output and ends its processes."""

import pickle
import time
from collections.abc import Callable
from pathlib import Path

from treeplay.servers.launch import command, log, supervisor
from treeplay.servers.launch.server import launch_spec, start_supervisor
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.diagnostics import AFTER_LOG, AfterCommand

_POLL_S = 0.05
_NOT_STARTED = 127  # as a shell reports it


def run_after(
    settings: Settings, out: Path, secrets: Secrets, is_interrupted: Callable[[], bool]
) -> AfterCommand | None:
    """Run the command until it ends, or stop it and return None if the run is interrupted."""
    template = settings.after or ""
    values = command.after_values(settings, out)
    spec = launch_spec(template, values, out / AFTER_LOG, settings, secrets)
    spec.is_server = False
    began_s = time.monotonic()
    with start_supervisor() as process:
        assert process.stdin and process.stdout
        process.stdin.write(pickle.dumps(spec))
        while process.poll() is None:
            if is_interrupted():
                return None  # Leaving the block closes the supervisor's stdin, and waits for it.
            time.sleep(_POLL_S)
        lines = process.stdout.read().decode().splitlines()
    events = {kind: text for kind, _, text in (line.partition(" ") for line in lines)}
    last_words = log.final_excerpt(log.last_lines(out / AFTER_LOG))
    if supervisor.EXITED in events:
        last_words.append(secrets.scrub(events[supervisor.EXITED]))
    return AfterCommand(
        command=command.display_command(template, values, settings, secrets),
        exit_code=int(events.get(supervisor.EXIT_CODE, _NOT_STARTED)),
        seconds=round(time.monotonic() - began_s, 3),
        last_words=last_words,
    )
