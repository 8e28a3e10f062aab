"""The outline of `treeplay record`: open the file, start its writer, and relay until a signal."""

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
from treeplay.record.notices import RecordedCounts
from treeplay.record.relay import ProxyConnection
from treeplay.record.upstream import Upstream
from treeplay.record.writer_link import WriterLink

_LOOK_S = 0.05
_BACKLOG = 4096


@dataclass(frozen=True)
class Recording:
    upstream: Upstream
    host: str
    port: int
    out: Path
    keeps_text: bool
    grace_s: float


async def record(
    wanted: Recording,
    signals: asyncio.Queue[int],
    announce: Callable[[str], None],
    warn: Callable[[str], None],
) -> RecordedCounts:
    """The first signal lets the requests in flight end, and a second does not."""
    link, relays = WriterLink(warn), set[ProxyConnection]()
    with _listener(wanted) as listener, _opened(wanted.out, wanted.keeps_text) as file:
        host, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(host).is_loopback:
            warn(f"listening beyond this machine: whoever reaches it reaches {wanted.upstream.url}")
        await link.start(file, wanted.keeps_text)
        server = await asyncio.get_running_loop().create_server(
            lambda: ProxyConnection(wanted.upstream, link, relays), sock=listener, backlog=_BACKLOG
        )
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        await signals.get()
        server.close()
        if busy := sum(relay.is_busy for relay in relays):
            warn(f"waiting up to {wanted.grace_s:g} s for {busy:,} in flight; Ctrl-C ends them")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wanted.grace_s):
                while signals.empty() and any(relay.is_busy for relay in relays):
                    await asyncio.sleep(_LOOK_S)
        for relay in list(relays):
            relay.close()
        return await link.stop()


def _listener(wanted: Recording) -> socket.socket:
    family = socket.AF_INET6 if ":" in wanted.host else socket.AF_INET
    is_here = wanted.upstream.host in ("localhost", "127.0.0.1", "::1", "0.0.0.0", wanted.host)
    if is_here and wanted.upstream.port == wanted.port:
        raise InputError("--upstream is the proxy's own address; give --port another number")
    try:
        return socket.create_server((wanted.host, wanted.port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, UnicodeError, TypeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {wanted.host}:{wanted.port} ({why}); change --port or --host"
        ) from None


@contextlib.contextmanager
def _opened(path: Path, keeps_text: bool) -> Iterator[BinaryIO]:
    """For appending, so that a restart loses nothing. Only its owner may read it."""
    if str(path) == "-" or path.suffix.lower() in (".gz", ".zst", ".zstd"):
        raise InputError("--out needs a plain file, such as agents.jsonl; compress it afterwards")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        number = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror}); give --out another place"
        ) from None
    with os.fdopen(number, "r+b", buffering=0) as file:
        if stat.S_ISREG(os.fstat(number).st_mode):
            _take_over(file, path, keeps_text)
        elif not file.seekable():
            raise InputError(f"{path}: is no plain file; give --out the name of one")
        yield file


def _take_over(file: BinaryIO, path: Path, keeps_text: bool) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{path}: is being recorded to; give --out another name") from None
    if not (opening := file.read(4096)):
        return
    if not opening.startswith(b'{"treeplay_recording":'):
        raise InputError(f"{path}: exists, and is no recording; give --out another name")
    if bool(re.match(rb'[^\n]*"request":', opening)) != keeps_text:
        made = "without" if keeps_text else "with"
        raise InputError(f"{path}: was recorded {made} --keep-text; give --out another name")
    file.seek(-1, os.SEEK_END)
    if file.read(1) != b"\n":
        file.write(b"\n")
