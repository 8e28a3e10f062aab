"""Find which processes listen on a port, such as another server that took the port first.

This is apart from ports.py because it needs psutil, which a plain run does not load.
"""

import contextlib
from pathlib import Path

import psutil

from treeplay.servers.endpoint import Endpoint
from treeplay.servers.launch.command import CONTAINER_PROGRAMS, REMOTE_PROGRAMS

# These have a daemon or another machine start the server, so it is no descendant of the supervisor.
_INDIRECT_LAUNCHERS = (*CONTAINER_PROGRAMS, *REMOTE_PROGRAMS, "systemd", "sudo")


def foreign_listener(endpoint: Endpoint, supervisor_pid: int) -> int | None:
    """Return the pid that listens at the endpoint, if the command certainly did not start it."""
    host, port, _ = endpoint.address
    if host != "localhost":
        return None
    try:
        descendants = psutil.Process(supervisor_pid).children(recursive=True)
        if any(process.name().startswith(_INDIRECT_LAUNCHERS) for process in descendants):
            return None
        listener_pids = _listener_pids(port)
    except psutil.Error:
        return None
    if not listener_pids or any(process.pid in listener_pids for process in descendants):
        return None
    return listener_pids[0]


def listener_command(endpoint: Endpoint) -> list[str]:
    """Return the command line of the endpoint's process, if it runs here and in no container."""
    host, port, _ = endpoint.address
    with contextlib.suppress(psutil.Error, OSError):
        pid = next(filter(None, _listener_pids(port)), None) if host == "localhost" else None
        if pid and Path(f"/proc/{pid}/root").samefile("/"):
            # A forked worker inherits the socket and renames itself, so its parent's line follows.
            process = psutil.Process(pid)
            return [word for each in (process, *process.parents()[:1]) for word in each.cmdline()]
    return []


def _listener_pids(port: int | None) -> list[int | None]:
    return [
        connection.pid
        for connection in psutil.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
    ]


def listening_ports(supervisor_pid: int) -> list[int]:
    """Return the ports on which the command's processes listen, as far as they can be seen."""
    try:
        pids = {child.pid for child in psutil.Process(supervisor_pid).children(recursive=True)}
        connections = psutil.net_connections("tcp")
    except psutil.Error:
        return []
    return sorted(
        {c.laddr.port for c in connections if c.pid in pids and c.status == psutil.CONN_LISTEN}
    )
