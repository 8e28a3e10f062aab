"""Whether a port is in use, so that a stranger's server is never measured for ours."""

import errno
import random
import socket

from treeplay.errors import InputError
from treeplay.servers.endpoint import Endpoint

# Below the ports of outgoing connections, one of which could take ours while the model loads.
_RANGE = range(20_000, 30_000)
_CONNECT_S = 2.0


class PortTaken(InputError):
    """It says nothing of the server that was to start."""


def free_port() -> int:
    for port in random.sample(_RANGE, 200):
        if not _is_bound("127.0.0.1", port):
            return port
    raise InputError("no free port was found; name one with --url")


def claim(endpoint: Endpoint) -> socket.socket | None:
    """Among treeplays, for the minutes in which a server loads and does not yet hold its port.

    It lasts until the socket is closed. None if another has it.
    """
    host, port, _ = endpoint.address
    mark = socket.socket(socket.AF_UNIX)
    try:
        mark.bind(f"\0treeplay {port} {host}"[:100])  # a name of Linux's, which needs no file
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            mark.close()
            return None
    return mark


def is_taken(endpoint: Endpoint) -> bool:
    url = endpoint.url()
    host, port = url.host or "", url.port or 0
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except OSError:
        return _is_bound(host, port)
    return True


def _is_bound(host: str, port: int) -> bool:
    """A server may hold its port long before it listens."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False
