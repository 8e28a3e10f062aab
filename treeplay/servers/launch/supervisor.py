"""Run the command of --serve or --after, and end every process that it started.

The supervisor is a process of its own, so that the server is stopped even if treeplay is killed. It
reads a pickled `LaunchSpec` from stdin. One more byte there requests a graceful stop. If stdin
closes instead, treeplay has died or has run out of time, and the grace period is shorter. Each line
that the supervisor writes to stdout is an event: its kind, a space and its text.

To stop the server, the supervisor runs --serve-stop, sends SIGTERM to every descendant, and sends
SIGKILL after the grace period.

The text of an EXITED event is stored as `Launch.ending`, which `bisect` compares between runs, so
its wording must not change.
"""

import contextlib
import ctypes
import fcntl
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from treeplay.servers.launch.log import LogCopier
from treeplay.servers.redaction.secrets import Secrets
from treeplay.servers.redaction.text import redact_text
from treeplay.settings import Settings

# These are the kinds of event.
EXITED, EXIT_CODE, STOP_ERROR, LINES_LOST = "exited", "exit-code", "stop-error", "lines-lost"
STOP = b"."

_GRACE_S = 20.0  # between SIGTERM and SIGKILL
_URGENT_GRACE_S = 2.0
_STOP_COMMAND_TIMEOUT_S = 120.0
_LOG_FLUSH_TIMEOUT_S = 10.0
_KILL_TIMEOUT_S = 60.0  # a process that holds a GPU may take long to exit
_POLL_S = 0.05
_PIPE_BYTES = 1 << 20  # so that a burst of log lines does not hold up the server
_PR_SET_CHILD_SUBREAPER = 36
# A shell runs this as a watchdog. It kills the server's process group if the supervisor is killed
# too, as by `pkill -9 -f treeplay`. --serve-stop does not run in that case.
_WATCHDOG_SCRIPT = 'read _; kill -s KILL -- "-$1"'


@dataclass
class LaunchSpec:
    command: list[str]
    stop_command: list[str]
    environment: dict[str, str]
    log: Path
    secrets: Secrets
    settings: Settings
    is_server: bool = True  # Any other command is expected to end, and the supervisor ends with it.


class Supervisor:
    def __init__(self, spec: LaunchSpec) -> None:
        self._spec = spec
        self._parent_pid = os.getppid()
        self._should_stop = False
        self._is_urgent = False
        self._server: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._exit_codes: dict[int, int] = {}  # by process id
        source, self._log_pipe = os.pipe()
        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(source, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        log = os.open(spec.log, os.O_RDWR | os.O_APPEND | os.O_CREAT)
        with contextlib.suppress(OSError):  # the lock tells --resume that the server is still up
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._has_lost_lines = False
        self._copier = LogCopier(source, log, self._redact, self._note_lost_lines)

    def _redact(self, text: str) -> str:
        return redact_text(self._spec.secrets.scrub_known(text), self._spec.settings)

    def _note_lost_lines(self) -> None:
        if not self._has_lost_lines:
            self._has_lost_lines = True
            _send_event(LINES_LOST, "")

    def run(self) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, lambda *_: self._stop_urgently())
        # As a subreaper, the supervisor stays the ancestor of a process that detaches itself.
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        threading.Thread(target=self._read_stdin, daemon=True).start()
        try:
            self._start()
            self._watch()
        finally:
            self._stop()

    def _stop_urgently(self) -> None:
        self._should_stop = self._is_urgent = True

    def _read_stdin(self) -> None:
        while sys.stdin.buffer.read(1):
            self._should_stop = True
        self._stop_urgently()

    def _spawn(self, words: list[str]) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=self._log_pipe,
            stderr=self._log_pipe,
            env=self._spec.environment,
            process_group=0,
        )

    def _start(self) -> None:
        try:
            self._server = self._spawn(self._spec.command)
        except OSError as error:
            _send_event(EXITED, f"{self._spec.command[0]} cannot be run: {error.strerror}")
            return
        words = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", str(self._server.pid)]
        self._watchdog = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def _watch(self) -> None:
        has_reported_exit = self._server is None
        while not self._should_stop:
            time.sleep(_POLL_S if self._exit_code is None else 10 * _POLL_S)
            self._reap()
            if os.getppid() != self._parent_pid:  # a fork of treeplay may hold stdin open
                self._stop_urgently()
            if not self._spec.is_server:
                if self._exit_code is not None:
                    _send_event(EXIT_CODE, str(self._exit_code))
                self._should_stop |= has_reported_exit or self._exit_code is not None
            elif not has_reported_exit and (reason := self._exit_reason()):
                os.write(self._log_pipe, b"\n")  # the server may have ended in the middle of a line
                time.sleep(4 * _POLL_S)  # let the server's last output leave the pipe
                self._copier.flush(_LOG_FLUSH_TIMEOUT_S)
                _send_event(EXITED, reason)
                has_reported_exit = True

    def _exit_reason(self) -> str | None:
        """Return how the server ended, or None if it may still be running.

        A command that exits with 0 may have left its server running, here or on another machine.
        """
        code = self._exit_code
        if code is None or (code == 0 and (self._spec.stop_command or self._descendants())):
            return None
        if code == 0:
            return "its command ended and left nothing running; a detached one needs --serve-stop"
        return f"exit code {code}" if code > 0 else f"signal {-code}, {signal.strsignal(-code)}"

    @property
    def _exit_code(self) -> int | None:
        return self._exit_codes.get(self._server.pid) if self._server else None

    def _reap(self) -> dict[int, int]:
        """Collect the children that have ended, and return all exit codes by process id."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                self._exit_codes.setdefault(pid, os.waitstatus_to_exitcode(status))
        return self._exit_codes

    def _descendants(self) -> list[psutil.Process]:
        """Return the supervisor's descendants, apart from the watchdog."""
        self._reap()
        watchdog_pid = self._watchdog.pid if self._watchdog else None
        descendants = psutil.Process().children(recursive=True)
        return [process for process in descendants if process.pid != watchdog_pid]

    def _stop(self) -> None:
        if self._server and self._spec.stop_command:
            self._run_stop_command()
        self._signal_all(signal.SIGTERM)
        started_at = time.monotonic()
        while self._descendants():
            waited_s = time.monotonic() - started_at
            if waited_s > _GRACE_S + _KILL_TIMEOUT_S:
                pids = ", ".join(str(process.pid) for process in self._descendants())
                _send_event(STOP_ERROR, f"the server's processes {pids} could not be ended")
                break
            if waited_s > (_URGENT_GRACE_S if self._is_urgent else _GRACE_S):
                self._signal_all(signal.SIGKILL)
            time.sleep(_POLL_S)
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.wait()
        os.close(self._log_pipe)
        flush_timeout_s = _URGENT_GRACE_S if self._is_urgent else _LOG_FLUSH_TIMEOUT_S
        self._copier.flush(flush_timeout_s, is_closed=True)

    def _run_stop_command(self) -> None:
        """Run --serve-stop, and report if it fails.

        It gets its full time even in an urgent stop, but the local processes are then killed
        without waiting for it.
        """
        has_failed = bool(self._exit_code)  # if the server failed, there may be nothing to stop
        try:
            stop_process = self._spawn(self._spec.stop_command)
        except OSError as error:
            _send_event(STOP_ERROR, f"--serve-stop cannot be run: {error.strerror}")
            return
        started_at = time.monotonic()
        while stop_process.pid not in self._reap():
            if (waited_s := time.monotonic() - started_at) > _STOP_COMMAND_TIMEOUT_S:
                _send_event(
                    STOP_ERROR, f"--serve-stop did not end in {_STOP_COMMAND_TIMEOUT_S:g} s"
                )
                return
            if self._is_urgent and waited_s > _URGENT_GRACE_S:
                self._signal_all(signal.SIGKILL, except_group=stop_process.pid)
            time.sleep(_POLL_S)
        if (code := self._exit_codes[stop_process.pid]) and not has_failed:
            _send_event(
                STOP_ERROR, f"--serve-stop ended with exit code {code}; see {self._spec.log}"
            )

    def _signal_all(self, signal_number: int, except_group: int | None = None) -> None:
        for process in self._descendants():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) != except_group:
                    process.send_signal(signal_number)


def _send_event(kind: str, text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, f"{kind} {' '.join(text.split())}\n".encode(errors="replace"))


if __name__ == "__main__":
    try:
        Supervisor(pickle.load(sys.stdin.buffer)).run()
    except Exception as error:
        _send_event(EXITED, f"it could not be looked after: {error!r}")
    os._exit(0)  # a normal exit would wait for the thread that reads stdin
