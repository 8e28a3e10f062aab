"""Whether the server's HTTP process, and not its GPUs, was the limit."""

from collections import defaultdict

from treeplay.metrics.token_time import scheduler_token_time
from treeplay.servers.dialects import dialect_of
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import ServerFacts
from treeplay.store.record import NS_PER_S
from treeplay.store.result import ServerMetrics
from treeplay.store.sample import Reading

CPU_PREFIX = "cpu_s."
SATURATED = 0.9
_BEHIND = 1.5
_NAMES = {"tokenizer": "HTTP and tokenizer"}

_CpuReading = tuple[int, float]  # a time, and the CPU seconds by then


class CpuMeter:
    """A server publishes its CPU time in steps, so only the moments when it moved are used."""

    def __init__(self, start_ns: int, end_ns: int) -> None:
        self._start_ns, self._end_ns = start_ns, end_ns
        self._latest: dict[tuple[str, str], float] = {}
        self._moves: dict[tuple[str, str], list[_CpuReading]] = defaultdict(list)  # first and last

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


def front_end_limits(
    metrics: ServerMetrics, server: ServerFacts, seen_ms: float | None
) -> list[Notice]:
    """`seen_ms` is the mean time of a token as it arrived."""
    if not (front_end := dialect_of(server.kind).front_end):
        return []
    limits = [
        f"the server's {_NAMES.get(component, component)} process was the limit, at {used:.0%} of "
        "a core"
        for component, used in cores_of_a_process(metrics, server).items()
        if used >= SATURATED
    ]
    made = scheduler_token_time(metrics.series)
    made_ms = made.stepping_ms + made.stalled_ms if made else None
    if not limits and made_ms and seen_ms and seen_ms > _BEHIND * made_ms:
        limits.append(
            f"the server's HTTP and tokenizer process, or a proxy, was the limit: its scheduler "
            f"made a token each {made_ms:.1f} ms, and one arrived each {seen_ms:.1f} ms"
        )
    consequence = f"so these figures are not those of its GPUs; {front_end.remedy}"
    return [Notice(Code.FRONT_END_LIMITED, f"{limit}, {consequence}") for limit in limits]


def cores_of_a_process(metrics: ServerMetrics, server: ServerFacts) -> dict[str, float]:
    """By component, shared among as many processes as the server's flags give it."""
    front_end, cores = dialect_of(server.kind).front_end, {}
    for component, flag in front_end.processes_flags.items() if front_end else ():
        count = server.flags.get(flag)
        used = (metrics.front_end_cpu or {}).get(component, 0)
        cores[component] = used / (max(count, 1) if type(count) is int else 1)
    return cores
