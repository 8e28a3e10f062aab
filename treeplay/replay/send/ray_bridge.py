"""Ray's driver: it starts a worker beside each of its actors, and carries their bytes both ways.

Its stdin is a socket to the coordinator. It exits when that closes; Ray then ends the actors, and
each worker follows its actor. A worker is no actor itself, so Ray's threads never delay a chunk.
"""

import importlib
import os
import select
import socket
import subprocess
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from treeplay.child import start_module
from treeplay.errors import InputError
from treeplay.replay.send import WORKER_MODULE

_READ_BYTES = 1 << 20
_HEARTBEAT_S = 1.0
_SILENCE_S = 10.0  # Ray itself can take minutes to give up a node that has vanished
_START_TIMEOUT_S = 60.0
_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # in a Ray job, our working_dir replaces the job's
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # `uv run` would look for its project in our working_dir
}


class Relay:
    """The actor. This module imports no dependency, so that it can name one that is missing."""

    def start(self) -> str | None:
        try:
            importlib.import_module(WORKER_MODULE)
        except ImportError as error:
            return str(error)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._worker = start_module(WORKER_MODULE, stdin=theirs, stdout=subprocess.DEVNULL)
        return None

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def read(self) -> bytes | None:
        """None if the worker has nothing to say yet; empty once it has ended."""
        is_readable = select.select([self._socket], [], [], _HEARTBEAT_S)[0]
        return self._socket.recv(_READ_BYTES) if is_readable else None


def choose_nodes(nodes: list[dict[str, Any]], count: int | None) -> list[dict[str, Any]]:
    """A node for each worker: the first CPU of every node, then the second, and so on."""
    cpus = [
        (place, node)
        for node in sorted(nodes, key=lambda node: node["NodeManagerAddress"])
        if node["Alive"]
        for place in range(int(node["Resources"].get("CPU", 0)))
    ]
    count = count or max(sum(place == 0 for place, _ in cpus), 1)
    if count > len(cpus):
        raise InputError(
            f"the cluster has {len(cpus)} CPUs and the workers need {count}; "
            "lower --workers, or add nodes"
        )
    return [node for _, node in sorted(cpus, key=lambda cpu: cpu[0])[:count]]


def _is_this_machine(host: str) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        try:
            probe.bind((host, 0))
        except OSError:
            return False
    return True


def _start_relays(
    address: str, count: int | None, shipped: str, is_loopback: bool
) -> list[tuple[str, Any]]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Ray lowers an actor's priority, and the worker would inherit that.
    environment = {"working_dir": shipped, "env_vars": {"RAY_worker_niceness": "0"}}
    ray.init(address, runtime_env=environment, log_to_driver=False)
    actor = ray.remote(num_cpus=1, max_concurrency=2)(Relay)
    relays = []
    for node in choose_nodes(ray.nodes(), count):
        host = node["NodeManagerAddress"]
        if is_loopback and not _is_this_machine(host):
            raise InputError(
                f"the node {host} cannot reach a server on this machine's loopback, as --sim's "
                "is; give --url an address that every node can reach"
            )
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        relays.append((host, actor.options(scheduling_strategy=place).remote()))
    starts = [relay.start.remote() for _, relay in relays]
    _, late = ray.wait(starts, num_returns=len(starts), timeout=_START_TIMEOUT_S)
    for (host, _), start in zip(relays, starts, strict=True):
        if start in late:
            raise InputError(
                f"the node {host} started no worker in {_START_TIMEOUT_S:g} s; "
                "`ray status` shows whether other jobs hold its CPUs"
            )
        if missing := ray.get(start):
            raise InputError(f"on the node {host}: {missing}; install treeplay on every node")
    return relays


def _carry(relay: Any, link: socket.socket, is_outward: bool) -> None:
    """One call at a time, which keeps the order. Any failure shows as the worker's death."""
    import ray

    try:
        if is_outward:
            while data := link.recv(_READ_BYTES):
                ray.get(relay.write.remote(data))
        else:
            while (data := ray.get(relay.read.remote(), timeout=_SILENCE_S)) != b"":
                link.sendall(data or b"")
    finally:
        link.shutdown(socket.SHUT_RDWR)


def _serve(control: "Connection[Any, Any]", request: tuple[str, int | None, str, bool]) -> None:
    try:
        relays = _start_relays(*request)
    except InputError as error:
        return control.send(str(error))
    except Exception as error:  # Ray's are of many kinds, and some hold a whole traceback
        said = " ".join(str(error).split())[-1000:]
        return control.send(f"{said} (treeplay must run on a node, with the cluster's Ray version)")
    control.send([host for host, _ in relays])
    for _, relay in relays:
        ours, theirs = socket.socketpair()
        with theirs:
            send_handle(control, theirs.fileno(), os.getppid())
        for is_outward in (True, False):
            threading.Thread(target=_carry, args=(relay, ours, is_outward)).start()


def _exit_with(control: "Connection[Any, Any]") -> None:
    select.select([control], [], [])
    os._exit(0)


def main() -> None:
    os.environ.update(_RAY_SETTINGS)
    control: Connection[Any, Any] = Connection(os.dup(0))
    request = control.recv()
    watcher = threading.Thread(target=_exit_with, args=(control,))
    watcher.start()
    _serve(control, request)
    watcher.join()


if __name__ == "__main__":
    main()
