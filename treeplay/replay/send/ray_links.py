"""This module connects the coordinator to workers on a Ray cluster, for `--ray`.

The Ray driver runs as a separate process, in ray_bridge.py. Inside the coordinator it would take
over signals, print to stdout, and show the cluster our command line with its API key. It would also
end the process before the result is written if the cluster's head node were lost.
"""

import asyncio
import contextlib
import importlib.util
import multiprocessing
import os
import re
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator
from multiprocessing.reduction import recv_handle
from pathlib import Path

from treeplay.child import start_module
from treeplay.errors import ClientError
from treeplay.replay.send.workers import SHIPPED_CA_FILE, Link
from treeplay.servers.endpoint import Endpoint

_ADDRESS = re.compile(r"(?:ray://)?\[?([\w.:-]+)\]?:(\d{1,5})", re.ASCII)
_LOOPBACK = re.compile(r"(.+\.)?localhost|127[.\d]+")
_REACH_TIMEOUT_S = 5.0
_START_TIMEOUT_S = 90.0
_NOT_CONNECTED = (
    f"Ray did not connect in {_START_TIMEOUT_S:g} s; give the address that `ray start` printed, "
    "and run treeplay on one of the cluster's nodes"
)


@contextlib.asynccontextmanager
async def ray_links(
    address: str, count: int | None, endpoints: list[Endpoint]
) -> AsyncIterator[list[Link]]:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if not importlib.util.find_spec("ray"):
        raise ClientError("--ray needs Ray; pip install ray, in the version that the cluster runs")
    if address != "auto":
        await _check_address(address)
    with contextlib.ExitStack() as stack:
        working_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="treeplay-ray-"))
        _copy_package(Path(working_dir), endpoints[0].ca_file)
        log = stack.enter_context(tempfile.TemporaryFile())
        control, theirs = multiprocessing.Pipe()
        with theirs:
            bridge = start_module(
                "treeplay.replay.send.ray_bridge",
                stdin=theirs,
                stdout=log,
                stderr=log,
                start_new_session=True,  # The coordinator still needs the bridge after Ctrl-C.
            )
        stack.callback(control.close)
        stack.callback(bridge.wait)
        stack.callback(bridge.kill)
        is_loopback = any(_LOOPBACK.fullmatch(endpoint.address[0]) for endpoint in endpoints)
        control.send((address, count, working_dir, is_loopback))
        await asyncio.to_thread(control.poll, _START_TIMEOUT_S)
        try:
            hosts_or_error = control.recv() if control.poll() else _NOT_CONNECTED
        except (EOFError, OSError):
            log.seek(0)
            log_tail = log.read()[-400:].decode(errors="replace").strip()
            hosts_or_error = f"Ray's driver ended: {log_tail}"
        if isinstance(hosts_or_error, str):
            raise ClientError(f"--ray {address}: {hosts_or_error}")
        # The nodes have their copies. Removing ours early means that a killed run leaves nothing.
        shutil.rmtree(working_dir)
        yield [Link(socket.socket(fileno=recv_handle(control)), host) for host in hosts_or_error]


async def _check_address(address: str) -> None:
    """Check that something listens at the address.

    Ray itself would start a cluster for "local", and would wait for minutes at a closed port.
    """
    parts = _ADDRESS.fullmatch(address)
    if not parts or int(parts[2]) > 65535:
        raise ClientError(
            f"--ray {address}: give a running cluster as HOST:PORT, ray://HOST:PORT or auto; "
            "treeplay never starts one"
        )
    try:
        async with asyncio.timeout(_REACH_TIMEOUT_S):
            _, writer = await asyncio.open_connection(parts[1], int(parts[2]))
        writer.close()
    except (OSError, UnicodeError):
        raise ClientError(
            f"--ray {address}: no cluster answers there; give the address that `ray start` printed"
        ) from None


def _copy_package(folder: Path, ca_file: str | None) -> None:
    """Copy treeplay's source for upload, so that the nodes run it whatever they have installed."""
    package = Path(__file__).parents[2]
    for source in package.rglob("*.py"):
        copy = folder / source.relative_to(package.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    if ca_file:
        shutil.copyfile(ca_file, folder / SHIPPED_CA_FILE)
