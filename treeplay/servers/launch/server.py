"""One start of the user's server, as treeplay sees it. keeper.py holds its processes."""

import contextlib
import os
import pickle
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from treeplay.child import start_module
from treeplay.errors import InputError
from treeplay.servers.endpoint import Endpoint, parse_endpoint
from treeplay.servers.launch import command, keeper, log
from treeplay.servers.launch.ports import is_taken
from treeplay.servers.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.evidence import LAUNCH_LOG, Launch

_PORT_S = 60.0  # for it to be free again
_POLL_S = 0.1
_LAST_BREATH_S = 2.0
_SHOW_EVERY_S = 15.0
_SHOWN_CHARS = 100


class LaunchedServer:
    def __init__(
        self, settings: Settings, out: Path, secrets: Secrets, show: Callable[[str], None]
    ) -> None:
        self.log, self._show = out / LAUNCH_LOG, show
        self._endpoints = list(map(parse_endpoint, settings.url))
        if taken := self._taken():
            raise InputError(
                f"{taken.base} is taken already, so another server would be measured; "
                "stop that one, or give a free port with --url"
            )
        try:
            out.mkdir(parents=True, exist_ok=True)
            self.log.touch()
        except OSError as error:
            raise InputError(f"cannot write to {out}: {error.strerror}; change --out") from None
        values = command.values_of(settings)
        orders = keeper.Orders(
            command.filled(settings.serve or "", values),
            command.filled(settings.serve_stop or "", values),
            # Or Python would take its last words with it.
            {"PYTHONUNBUFFERED": "1"} | dict(os.environ) | command.variables(values),
            self.log.absolute(),
            secrets,
        )
        self.record = Launch(command.shown(settings.serve or "", settings, secrets))
        self._secrets, self._events = secrets, list[tuple[str, str]]()
        self._began = self._shown_at = time.monotonic()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # In a session of its own, so that Ctrl-C reaches the client first and no stream is cut.
        self._keeper = start_module(keeper.__name__, start_new_session=True, bufsize=0, **pipes)
        assert self._keeper.stdout
        os.set_blocking(self._keeper.stdout.fileno(), False)
        self._send(pickle.dumps(orders))

    def while_waiting(self) -> None:
        """Raises if there is nothing left to wait for."""
        if why := self.why_gone():
            raise InputError(why)
        if time.monotonic() - self._shown_at > _SHOW_EVERY_S:
            self._shown_at, lines = time.monotonic(), log.last_lines(self.log)
            said = f": {lines[-1].strip()[:_SHOWN_CHARS]}" if lines else ""
            self._show(f"waiting for the server, {self._elapsed_s:.0f} s so far{said}")

    def note_ready(self) -> None:
        self.record.ready_s = self.record.seconds = self._elapsed_s

    def why_gone(self) -> str | None:
        has_ended = self._keeper.poll() is not None
        why = next(iter(self._told(keeper.GONE)), None)
        return why or ("the process that looked after it was killed" if has_ended else None)

    def has_died(self, is_suspect: bool) -> bool:
        """After a fault, its command may need a moment to follow it."""
        deadline = time.monotonic() + (_LAST_BREATH_S if is_suspect else 0)
        while not self.why_gone() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        has_left_its_port = is_suspect and self.record.ready_s is not None and not self._taken()
        return bool(self.why_gone()) or has_left_its_port

    def note_failure(self, otherwise: str = "") -> str:
        """Before it is stopped, which would add words of its own. Gives the problem."""
        record, lines = self.record, log.last_lines(self.log)
        record.last_words, telling = log.last_words(lines), log.telling_line(lines)
        record.out_of_memory = bool(telling and log.out_of_memory([telling]))
        what = "did not start" if record.ready_s is None else "died"
        how = ["out of memory" if record.out_of_memory else "", self.why_gone() or otherwise]
        why = f" ({'; '.join(filter(None, how))})" if any(how) else ""
        words = f": {telling}" if telling else ", and wrote nothing"
        record.problem = self._secrets.scrub(f"the server {what}{why}{words}")
        record.seconds = self._elapsed_s
        return record.problem

    def stop(self, is_hurried: Callable[[], bool]) -> list[str]:
        """Gives what went wrong."""
        assert self._keeper.stdin and self._keeper.stdout
        self._show("stopping the server")
        self._send(keeper.STOP)
        while self._keeper.poll() is None:
            if is_hurried():
                self._keeper.stdin.close()
            time.sleep(_POLL_S / 5)
        troubles = self._told(keeper.TROUBLE)
        self._keeper.stdin.close()
        self._keeper.stdout.close()
        deadline = time.monotonic() + _PORT_S
        while (taken := self._taken()) and time.monotonic() < deadline and not is_hurried():
            time.sleep(_POLL_S)
        if taken:
            remedy = "stop it, and give --serve-stop a command that does"
            troubles.append(f"a server is still at {taken.base}; {remedy}")
        self.record.seconds = self._elapsed_s
        return troubles

    @property
    def _elapsed_s(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def _taken(self) -> Endpoint | None:
        return next(filter(is_taken, self._endpoints), None)

    def _send(self, data: bytes) -> None:
        assert self._keeper.stdin
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[self._keeper.stdin.write(data) :]

    def _told(self, kind: str) -> list[str]:
        assert self._keeper.stdout
        for line in (self._keeper.stdout.read() or b"").decode(errors="replace").splitlines():
            self._events.append(line.partition(" ")[::2])
        return [self._secrets.scrub(text) for each, text in self._events if each == kind]
