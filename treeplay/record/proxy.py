"""Run `treeplay record`: open the file, start the writer, and relay requests until a signal."""

import asyncio
import contextlib
import fcntl
import ipaddress
import os
import re
import socket
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from treeplay.errors import InputError
from treeplay.record.events import RecordedCounts
from treeplay.record.relay import ProxyConnection
from treeplay.record.upstream import Upstream
from treeplay.record.writer_link import WriterLink

_POLL_INTERVAL_S = 0.05
_BACKLOG = 4096


@dataclass(frozen=True)
class RecordOptions:
    upstream: Upstream
    host: str
    port: int
    out: Path
    keeps_text: bool
    grace_s: float


async def record(
    options: RecordOptions,
    signals: asyncio.Queue[int],
    announce: Callable[[str], None],
    warn: Callable[[str], None],
) -> RecordedCounts:
    """Relay and record requests until a signal arrives, and return the counts.

    After the first signal, requests in flight get the grace period to finish. A second signal ends
    them.
    """
    link = WriterLink(warn)
    connections: set[ProxyConnection] = set()
    with _listen(options) as listener, _open_recording(options.out, options.keeps_text) as file:
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            warn(
                "listening beyond this machine: "
                f"anyone who can reach the proxy can reach {options.upstream.url}"
            )
        await link.start(file, options.keeps_text)
        server = await asyncio.get_running_loop().create_server(
            lambda: ProxyConnection(options.upstream, link, connections),
            sock=listener,
            backlog=_BACKLOG,
        )
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        await signals.get()
        server.close()
        if busy := sum(connection.is_busy for connection in connections):
            warn(f"waiting up to {options.grace_s:g} s for {busy:,} in flight; Ctrl-C ends them")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(options.grace_s):
                while signals.empty() and any(connection.is_busy for connection in connections):
                    await asyncio.sleep(_POLL_INTERVAL_S)
        for connection in list(connections):
            connection.close()
        return await link.stop()


def _listen(options: RecordOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    local_hosts = ("localhost", "127.0.0.1", "::1", "0.0.0.0", options.host)
    if options.upstream.host in local_hosts and options.upstream.port == options.port:
        raise InputError("--upstream is the proxy's own address; give --port another number")
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, UnicodeError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {options.host}:{options.port} ({reason}); change --port or --host"
        ) from None


@contextlib.contextmanager
def _open_recording(path: Path, keeps_text: bool) -> Iterator[BinaryIO]:
    """Open the recording for appending, so a restart loses nothing. Only its owner may read it."""
    if str(path) == "-" or path.suffix.lower() in (".gz", ".zst", ".zstd"):
        raise InputError("--out needs a plain file, such as agents.jsonl; compress it afterwards")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror}); give --out another path"
        ) from None
    with os.fdopen(descriptor, "r+b", buffering=0) as file:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            _lock_and_check(file, path, keeps_text)
        elif not file.seekable():
            raise InputError(f"{path}: is not a regular file; give --out the name of one")
        yield file


def _lock_and_check(file: BinaryIO, path: Path, keeps_text: bool) -> None:
    """Lock the file, check that it is empty or a matching recording, and end its last line."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{path}: is being recorded to; give --out another name") from None
    if not (head := file.read(4096)):
        return
    if not head.startswith(b'{"treeplay_recording":'):
        raise InputError(f"{path}: exists, and is not a recording; give --out another name")
    if bool(re.match(rb'[^\n]*"request":', head)) != keeps_text:
        mode = "without" if keeps_text else "with"
        raise InputError(f"{path}: was recorded {mode} --keep-text; give --out another name")
    file.seek(-1, os.SEEK_END)
    if file.read(1) != b"\n":
        file.write(b"\n")
