"""Control one launch of the user's server, through the process of supervisor.py."""

import contextlib
import copy
import math
import os
import pickle
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from treeplay.child import start_module
from treeplay.errors import ClientError, InputError
from treeplay.servers.endpoint import Endpoint, parse_endpoint
from treeplay.servers.launch import command, log, supervisor
from treeplay.servers.launch.listeners import foreign_listener, listening_ports
from treeplay.servers.launch.ports import PortTaken, is_taken, reserve_port
from treeplay.servers.redaction.secrets import Secrets
from treeplay.servers.redaction.variables import may_show
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.diagnostics import LAUNCH_LOG, Launch

_PORT_RELEASE_TIMEOUT_S = 60.0
_POLL_S = 0.1
_EXIT_DELAY_S = 2.0  # how long the command may take to exit after its server has crashed
_URGENT_STOP_TIMEOUT_S = 2.5
_SHOW_EVERY_S = 15.0
_SHOWN_CHARS = 100
_MIN_SECRET_VALUE_CHARS = 8  # a shorter value is too often an ordinary word


class LaunchedServer:
    """Creating this object launches the server of --serve. The caller must call `stop`."""

    def __init__(
        self, settings: Settings, out: Path, secrets: Secrets, show: Callable[[str], None]
    ) -> None:
        self.log = out / LAUNCH_LOG
        self._show = show
        self._endpoints = list(map(parse_endpoint, settings.url))
        self._reservation = self._reserve_port()
        try:
            out.mkdir(parents=True, exist_ok=True)
            self.log.touch()
        except OSError as error:
            self._reservation.close()
            raise ClientError(f"cannot write to {out}: {error.strerror}; change --out") from None
        values = command.placeholder_values(settings)
        spec = launch_spec(settings.serve or "", values, self.log, settings, secrets)
        spec.stop_command = command.fill_command(settings.serve_stop or "", values)
        self.record = Launch(
            command.display_command(settings.serve or "", values, settings, secrets)
        )
        self.record.scripts = command.script_digests(settings)
        self._has_stop_command = bool(settings.serve_stop)
        self._is_port_stolen = False
        self._secrets = secrets
        self._events: list[tuple[str, str]] = []  # the kind and the text of each
        self._started_at = self._shown_at = time.monotonic()
        self._supervisor = start_supervisor()
        assert self._supervisor.stdout
        os.set_blocking(self._supervisor.stdout.fileno(), False)
        self._send(pickle.dumps(spec))

    def while_waiting(self) -> None:
        """Show progress while the server loads, and raise an InputError if it has ended."""
        if reason := self._exit_reason():
            raise InputError(reason)
        if time.monotonic() - self._shown_at > _SHOW_EVERY_S:
            self._shown_at = time.monotonic()
            lines = log.last_lines(self.log)
            last_line = f": {lines[-1].strip()[:_SHOWN_CHARS]}" if lines else ""
            waiting = f"waiting for {self._endpoints[0].base}, {self._elapsed_s:.0f} s so far"
            self._show(f"{waiting}{self._other_ports_hint()}{last_line}")

    def _other_ports_hint(self) -> str:
        """Return a hint if the server listens only on other ports than the expected one.

        A script may choose its own port. This is no error, since a server that is still loading
        listens on internal ports too.
        """
        ports = listening_ports(self._supervisor.pid)
        if not ports or self._endpoints[0].address[1] in ports:
            return ""
        return (
            f" (it listens only on {', '.join(map(str, ports[:4]))}; if one is its API, give --url)"
        )

    def record_ready(self) -> None:
        """Record that the server is ready, or raise PortTaken if another process answered.

        With --serve-stop, a daemon may have started the server, so its process is not checked.
        """
        endpoint = self._endpoints[0]
        if not self._has_stop_command and (pid := foreign_listener(endpoint, self._supervisor.pid)):
            self._is_port_stolen = True
            raise PortTaken(
                f"{endpoint.base} is answered by process {pid}, which the command did not start; "
                "give a free port with --url, or --serve-stop if a daemon starts it for the command"
            )
        self.record.ready_s = self.record.seconds = self._elapsed_s

    def has_lost_lines(self) -> bool:
        return bool(self._event_texts(supervisor.LINES_LOST))

    def _exit_reason(self) -> str | None:
        """Return how the server ended, or None if it has not. This is stored as `Launch.ending`."""
        has_supervisor_ended = self._supervisor.poll() is not None
        if reason := next(iter(self._event_texts(supervisor.EXITED)), None):
            return reason
        return "the process that looked after it was killed" if has_supervisor_ended else None

    def has_died(self, after_error: bool) -> bool:
        """Return whether the server has ended.

        `after_error` says that the run met an error. The command then gets a moment to exit, and a
        server that has left its port counts as dead.
        """
        deadline = time.monotonic() + (_EXIT_DELAY_S if after_error else 0)
        while not self._exit_reason() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        has_left_its_port = (
            after_error and self.record.ready_s is not None and not self._taken_endpoint()
        )
        return bool(self._exit_reason()) or has_left_its_port

    def record_failure(self, default_reason: str = "") -> Notice:
        """Record and return why the server failed. Call it before `stop`, which extends the log."""
        record = self.record
        lines = log.last_lines(self.log)
        cause_line = log.find_cause_line(lines)
        record.last_words = log.final_excerpt(lines)
        record.error_class = log.error_class(cause_line or "".join(lines[-1:]))
        record.out_of_memory = bool(cause_line and log.find_out_of_memory_line([cause_line]))
        record.ending = self._exit_reason()

        if record.ready_s is None:
            code, text = Code.SERVER_DID_NOT_START, "the server did not start"
        else:
            code, text = Code.SERVER_DIED, "the server died"
        reasons = ["out of memory"] if record.out_of_memory else []
        if ending := record.ending or default_reason:
            reasons.append(ending)
        if reasons:
            text += f" ({'; '.join(reasons)})"
        if cause_line:
            text += f": {cause_line}"
        elif lines:
            text += f"; its last line: {record.last_words[-1].strip()}"
        else:
            text += ", and wrote nothing"

        problem = Notice(code, self._secrets.scrub(text))
        record.problem_code, record.problem = problem
        record.seconds = self._elapsed_s
        return problem

    def stop(self, is_urgent: Callable[[], bool]) -> list[str]:
        """Stop the server, and return whatever went wrong in doing so."""
        assert self._supervisor.stdin and self._supervisor.stdout
        self._show("stopping the server")
        self._send(supervisor.STOP)
        errors = self._wait_for_supervisor(is_urgent)
        self._supervisor.stdin.close()
        self._supervisor.stdout.close()
        if self._supervisor.poll() is not None and not self._is_port_stolen:
            errors += self._wait_for_port(is_urgent)
        self._reservation.close()
        self.record.seconds = self._elapsed_s
        return errors

    def _wait_for_supervisor(self, is_urgent: Callable[[], bool]) -> list[str]:
        """Wait for the supervisor to exit, and return the errors that it reported.

        In an urgent stop, the supervisor is left to finish a slow --serve-stop by itself.
        """
        assert self._supervisor.stdin
        deadline = math.inf
        while self._supervisor.poll() is None:
            if is_urgent() and not self._supervisor.stdin.closed:
                self._supervisor.stdin.close()
                deadline = time.monotonic() + _URGENT_STOP_TIMEOUT_S
            if self._has_stop_command and time.monotonic() > deadline:
                return ["the budget is spent, and --serve-stop is left to finish by itself"]
            time.sleep(_POLL_S / 5)
        return self._event_texts(supervisor.STOP_ERROR)

    def _wait_for_port(self, is_urgent: Callable[[], bool]) -> list[str]:
        deadline = time.monotonic() + _PORT_RELEASE_TIMEOUT_S
        while taken := self._taken_endpoint():
            if time.monotonic() >= deadline or is_urgent():
                remedy = "stop it, and give --serve-stop a command that stops it"
                return [f"a server is still at {taken.base}; {remedy}"]
            time.sleep(_POLL_S)
        return []

    @property
    def _elapsed_s(self) -> float:
        return round(time.monotonic() - self._started_at, 3)

    def _reserve_port(self) -> socket.socket:
        taken = self._taken_endpoint()
        if not taken and (reservation := reserve_port(self._endpoints[0])):
            return reservation
        raise PortTaken(
            f"{(taken or self._endpoints[0]).base} is taken already, so another server would be "
            "measured; stop that one, or give a free port with --url"
        )

    def _taken_endpoint(self) -> Endpoint | None:
        return next(filter(is_taken, self._endpoints), None)

    def _send(self, data: bytes) -> None:
        assert self._supervisor.stdin
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[self._supervisor.stdin.write(data) :]

    def _event_texts(self, kind: str) -> list[str]:
        """Read the supervisor's new events, and return the texts of all events of this kind."""
        assert self._supervisor.stdout
        for line in (self._supervisor.stdout.read() or b"").decode(errors="replace").splitlines():
            event_kind, _, text = line.partition(" ")
            self._events.append((event_kind, text))
        return [
            self._secrets.scrub(text) for event_kind, text in self._events if event_kind == kind
        ]


def launch_spec(
    template: str, values: dict[str, str], log_path: Path, settings: Settings, secrets: Secrets
) -> supervisor.LaunchSpec:
    words = command.fill_command(template, values)
    return supervisor.LaunchSpec(
        command=words,
        stop_command=[],
        # A Python program that buffers its output would lose its last lines in a crash.
        environment={"PYTHONUNBUFFERED": "1"} | dict(os.environ) | command.as_variables(values),
        log=log_path.absolute(),
        secrets=_log_secrets(words, settings, secrets),
        settings=settings,
    )


def start_supervisor() -> "subprocess.Popen[bytes]":
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # The supervisor gets its own session, so that Ctrl-C reaches only the client and cuts no
    # stream.
    return start_module(supervisor.__name__, start_new_session=True, bufsize=0, **pipes)


def _log_secrets(words: list[str], settings: Settings, known: Secrets) -> Secrets:
    """Return the known secrets and the server's variables, which it may print without names."""
    secrets = copy.deepcopy(known)
    public_values = [*settings.label.values(), *words]
    for name, value in [*os.environ.items(), *command.assignments(words)]:
        is_public = value.startswith("/") or value in public_values
        if is_public or may_show(name, value, settings.show_env):
            continue
        for line in value.splitlines():
            if len(line) >= _MIN_SECRET_VALUE_CHARS:
                secrets.add(line)
    return secrets
