"""Find and reserve ports, so that another server is never measured by mistake."""

import errno
import random
import socket

from treeplay.errors import InputError
from treeplay.servers.endpoint import Endpoint

# This is below the ephemeral ports, since an outgoing connection could take one of those while the
# model loads.
_PORT_RANGE = range(20_000, 30_000)
_CONNECT_TIMEOUT_S = 2.0


class PortTaken(InputError):
    """Another process holds the port. This says nothing about the server that was to launch."""


def free_port() -> int:
    for port in random.sample(_PORT_RANGE, 200):
        if not _is_bound("127.0.0.1", port):
            return port
    raise InputError("no free port was found; name one with --url")


def reserve_port(endpoint: Endpoint) -> socket.socket | None:
    """Reserve the port against other treeplay processes, or return None if one of them has it.

    A server may load for minutes before it binds its port. The reservation lasts until the returned
    socket is closed.
    """
    host, port, _ = endpoint.address
    reservation = socket.socket(socket.AF_UNIX)
    try:
        # This is a name in Linux's abstract namespace, which needs no file.
        reservation.bind(f"\0treeplay {port} {host}"[:100])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            reservation.close()
            return None
    return reservation


def is_taken(endpoint: Endpoint) -> bool:
    url = endpoint.url()
    host, port = url.host or "", url.port or 0
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_S).close()
    except OSError:
        return _is_bound(host, port)
    return True


def _is_bound(host: str, port: int) -> bool:
    """Return whether the port is bound, which it may be long before the server listens."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False
