"""Whether the server's HTTP process, and not its GPUs, was the limit."""

from collections import defaultdict
from collections.abc import Iterator

from treeplay.servers.dialects import dialect_of
from treeplay.store.manifest import ServerFacts
from treeplay.store.record import NS_PER_S
from treeplay.store.sample import Reading

CPU_PREFIX = "cpu_s."
_SATURATED = 0.9
_NAMES = {"tokenizer": "HTTP and tokenizer"}

_Moment = tuple[int, float]  # a time, and the CPU seconds by then


class CpuMeter:
    """A server publishes its CPU time in steps, so only the moments when it moved are used."""

    def __init__(self, start_ns: int, end_ns: int) -> None:
        self._start_ns, self._end_ns = start_ns, end_ns
        self._latest: dict[tuple[str, str], float] = {}
        self._moves: dict[tuple[str, str], list[_Moment]] = defaultdict(list)  # first and last

    def add(self, t_ns: int, readings: dict[str, Reading]) -> None:
        for source, reading in readings.items():
            for name, seconds in reading.totals.items():
                if not name.startswith(CPU_PREFIX):
                    continue
                key = source, name.removeprefix(CPU_PREFIX)
                has_moved = seconds > self._latest.get(key, 0)
                if has_moved and self._start_ns < t_ns <= self._end_ns:
                    self._moves[key][1:] = [(t_ns, seconds)]
                self._latest[key] = seconds

    def cores(self) -> dict[str, float] | None:
        """By component, on the server where it was busiest."""
        cores: dict[str, float] = {}
        for (_, component), moves in self._moves.items():
            (from_ns, before), (to_ns, after) = moves[0], moves[-1]
            if to_ns > from_ns and after >= before:
                used = round((after - before) * NS_PER_S / (to_ns - from_ns), 3)
                cores[component] = max(used, cores.get(component, 0))
        return cores or None


def front_end_limits(cores: dict[str, float] | None, server: ServerFacts) -> Iterator[str]:
    if not (front_end := dialect_of(server.kind).front_end) or not cores:
        return
    for component, flag in front_end.processes_flags.items():
        processes = server.flags.get(flag)
        used = cores.get(component, 0) / (max(processes, 1) if type(processes) is int else 1)
        if used >= _SATURATED:
            yield (
                f"the server's {_NAMES.get(component, component)} process was the limit, at "
                f"{used:.0%} of a core, so these figures are not those of its GPUs; "
                f"{front_end.remedy}"
            )
