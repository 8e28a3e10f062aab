"""This process is the Ray driver. It starts a worker beside each actor, and relays their bytes.

Its stdin is a socket to the coordinator, and it exits when that closes. Ray then ends the actors,
and each worker exits with its actor. A worker is a separate process and not an actor, so that Ray's
threads never delay the timestamp of a chunk.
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
_NODE_TIMEOUT_S = 10.0  # Ray itself can take minutes to notice that a node has vanished.
_START_TIMEOUT_S = 60.0
_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Inside a Ray job, our working_dir must replace the job's.
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
    # `uv run` would look for its project in our working_dir.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


class Relay:
    """This Ray actor starts one worker on its node, and passes bytes to it and from it.

    This module must import no third-party package at its top, so that `start` can report one that
    the node lacks.
    """

    def start(self) -> str | None:
        """Start the worker and return None, or return the import error that prevents it."""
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
        """Return the worker's next bytes: None if there are none yet, and empty once it exits."""
        is_readable = select.select([self._socket], [], [], _HEARTBEAT_S)[0]
        return self._socket.recv(_READ_BYTES) if is_readable else None


def choose_nodes(nodes: list[dict[str, Any]], count: int | None) -> list[dict[str, Any]]:
    """Return a node for each worker, using the first CPU of every node, then the second, and so on.

    By default, each live node that has a CPU gets one worker.
    """
    cpus = []  # (the CPU's number on its node, the node)
    for node in sorted(nodes, key=lambda node: node["NodeManagerAddress"]):
        if node["Alive"]:
            cpu_count = int(node["Resources"].get("CPU", 0))
            cpus += [(number, node) for number in range(cpu_count)]
    nodes_with_cpu = [node for number, node in cpus if number == 0]
    count = count or max(len(nodes_with_cpu), 1)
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
    address: str, count: int | None, working_dir: str, is_loopback: bool
) -> list[tuple[str, Any]]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Ray lowers an actor's priority, and the worker would inherit that.
    environment = {"working_dir": working_dir, "env_vars": {"RAY_worker_niceness": "0"}}
    ray.init(address, runtime_env=environment, log_to_driver=False)
    actor = ray.remote(num_cpus=1, max_concurrency=2)(Relay)
    relays = []
    for node in choose_nodes(ray.nodes(), count):
        host = node["NodeManagerAddress"]
        if is_loopback and not _is_this_machine(host):
            raise InputError(
                f"the node {host} cannot reach a server on this machine's loopback address, "
                "which --sim also uses; give --url an address that every node can reach"
            )
        placement = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        relays.append((host, actor.options(scheduling_strategy=placement).remote()))
    starts = [relay.start.remote() for _, relay in relays]
    _, timed_out = ray.wait(starts, num_returns=len(starts), timeout=_START_TIMEOUT_S)
    for (host, _), start in zip(relays, starts, strict=True):
        if start in timed_out:
            raise InputError(
                f"the node {host} started no worker in {_START_TIMEOUT_S:g} s; "
                "`ray status` shows whether other jobs hold its CPUs"
            )
        if missing := ray.get(start):
            raise InputError(f"on the node {host}: {missing}; install treeplay on every node")
    return relays


def _forward_bytes(relay: Any, link: socket.socket, is_to_worker: bool) -> None:
    """Forward bytes in one direction, with one call at a time so that they stay in order.

    Any failure closes the link, which the coordinator sees as the worker's death.
    """
    import ray

    try:
        if is_to_worker:
            while data := link.recv(_READ_BYTES):
                ray.get(relay.write.remote(data))
        else:
            while True:
                data = ray.get(relay.read.remote(), timeout=_NODE_TIMEOUT_S)
                if data == b"":
                    break
                link.sendall(data or b"")
    finally:
        link.shutdown(socket.SHUT_RDWR)


def _serve(control: "Connection[Any, Any]", request: tuple[str, int | None, str, bool]) -> None:
    """Send the coordinator the hosts and then a socket for each, or else an error message."""
    try:
        relays = _start_relays(*request)
    except InputError as error:
        return control.send(str(error))
    except Exception as error:  # Ray raises many types, and some hold a whole traceback.
        detail = " ".join(str(error).split())[-1000:]
        hint = "treeplay must run on a node, with the cluster's Ray version"
        return control.send(f"{detail} ({hint})")
    control.send([host for host, _ in relays])
    for _, relay in relays:
        ours, theirs = socket.socketpair()
        with theirs:
            send_handle(control, theirs.fileno(), os.getppid())
        for is_to_worker in (True, False):
            threading.Thread(target=_forward_bytes, args=(relay, ours, is_to_worker)).start()


def _exit_when_closed(control: "Connection[Any, Any]") -> None:
    select.select([control], [], [])
    os._exit(0)


def main() -> None:
    os.environ.update(_RAY_SETTINGS)
    control: Connection[Any, Any] = Connection(os.dup(0))
    request = control.recv()
    watcher = threading.Thread(target=_exit_when_closed, args=(control,))
    watcher.start()
    _serve(control, request)
    watcher.join()


if __name__ == "__main__":
    main()
