"""What the server's own counters say about a run."""

import hashlib
import math
from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from msgspec.structs import replace

from treeplay.metrics.front_end import CPU_PREFIX, CpuMeter
from treeplay.metrics.graphs import GraphMeter
from treeplay.metrics.server_series import SeriesBuilder
from treeplay.servers.counters import COUNTERS
from treeplay.store.codes import Code
from treeplay.store.manifest import ServerFacts
from treeplay.store.record import NS_PER_S
from treeplay.store.result import CounterIncreases, ServerMetrics
from treeplay.store.sample import Reading, Sample

_RANK_COUNTERS = (
    "decode_steps",
    "prefill_passes",
    "prefill_tokens",
    "retractions",
    "evicted_tokens",
)
_LAST_SECOND_NS = 1.2 * NS_PER_S
_MOST_UNREAD_SHARE = 0.05  # of the measured load, at its two ends


@dataclass(eq=False)
class _Tracked:
    """One server's counters, followed from the start of the measured load."""

    last: Reading
    at_start: dict[str, float]
    latest: dict[str, float]
    from_ns: int  # the times of those two
    to_ns: int
    read_again: bool = False
    marks: set[str | None] = field(default_factory=set)
    fell: set[str] = field(default_factory=set)
    missed_last: bool = False
    ended_ns: dict[float | None, int] = field(default_factory=dict)  # by process
    is_shared: bool = False  # several servers answer at this address

    def add(self, reading: Reading, t_ns: int, is_start: bool) -> None:
        counters = _counters(reading)
        fell = {name for name, value in self.latest.items() if counters.get(name, 0) < value}
        self._note_restart(reading, t_ns, fell)
        if is_start:
            self.at_start, self.fell, self.from_ns = counters, set(), t_ns
        else:
            self.fell |= fell
        self.last, self.latest, self.to_ns = reading, counters, t_ns
        self.read_again, self.missed_last = not is_start, False

    def _note_restart(self, reading: Reading, t_ns: int, fell: set[str]) -> None:
        before, now = self.last.process, reading.process
        if before is None or now is None:
            moved = {name for name in self.last.totals if self.latest.get(name)}
            if self.missed_last and moved and moved <= fell:
                self.ended_ns.setdefault(None, t_ns)
        elif now in self.ended_ns:
            self.is_shared = True
        elif now != before:
            self.ended_ns[before] = t_ns

    @property
    def tokens_a_request(self) -> float | None:
        """Of output. A worker that only prefills makes one."""
        tokens, requests = self.increase("output_tokens", False), self.increase("requests", False)
        return tokens / requests if tokens is not None and requests else None

    def names(self, name: str) -> list[str]:
        """The counter of this name, or for "cached", one for each tier."""
        return [n for n in self.latest | self.at_start if name in (n, n.partition(".")[0])]

    def increase(self, name: str, others_have_it: bool) -> float | None:
        names = self.names(name)
        if not self.read_again or self.ended_ns or self.fell.intersection(names):
            return None
        if names:
            return sum(self.latest.get(n, 0) - self.at_start.get(n, 0) for n in names)
        # Some servers list a counter only after its first increase. A look-alike with a few of
        # their counters may simply lack this one.
        is_complete = "prefill_tokens" in self.latest or self.last.process is not None
        is_unused = COUNTERS[self.last.kind].appear_on_first_use and is_complete
        return 0 if is_unused or (others_have_it and self.latest) else None


def summarize_server(
    samples: Iterable[Sample],
    window_start_ns: int,
    window_end_ns: int,
    server: ServerFacts | None = None,
) -> ServerMetrics:
    """Counters run from the "start" mark to the "end" mark, or the nearest samples without them."""
    sources: dict[str, _Tracked] = {}
    names_of_processes: dict[float, str] = {}
    by_rank = SeriesBuilder(window_start_ns, window_end_ns)
    unread: Set[str] | None = None  # sources that failed every time
    cpu = CpuMeter(window_start_ns, window_end_ns)
    graphs = GraphMeter()
    scrapes = missed_scrapes = 0
    from_ns = to_ns = window_start_ns
    is_hybrid = has_ended = False
    started = False
    for sample in samples:
        is_start = sample.mark == "start" or (not started and sample.t_ns <= window_start_ns)
        started = started or sample.mark == "start"
        from_ns, to_ns = sample.t_ns if is_start or not scrapes else from_ns, sample.t_ns
        readings = {}
        for name, reading in sample.sources.items():
            if reading.process is not None:  # Earlier releases read one server under two names.
                name = names_of_processes.setdefault(reading.process, name)
            readings[name] = reading
        for name, reading in readings.items():
            if name in sources:
                sources[name].add(reading, sample.t_ns, is_start)
            else:
                counters = _counters(reading)
                sources[name] = _Tracked(reading, counters, counters, sample.t_ns, sample.t_ns)
            is_hybrid |= reading.is_hybrid
            sources[name].marks.add(sample.mark)
        for name in sources.keys() - readings.keys():
            sources[name].missed_last = True
        by_rank.add(sample.t_ns, readings)
        cpu.add(sample.t_ns, readings)
        graphs.add(sample.mark, readings)
        scrapes += 1
        missed_scrapes += bool(sample.failed or sources.keys() - readings.keys())
        unread = sample.failed.keys() if unread is None else unread & sample.failed.keys()
        if has_ended := sample.mark == "end":
            break
    # Without one of the sources, a sum would be too low and a rate would describe the others.
    reason = _partly_read(sources, from_ns, to_ns, window_start_ns, has_ended)
    counted = [] if unread or reason else list(sources.values())
    restarts = [ns for s in sources.values() if not s.is_shared for ns in s.ended_ns.values()]
    prefill, decode = _by_role(counted)
    increases = _increases(counted, prefill, decode)
    if server and server.unseen_nodes:
        increases = replace(increases, **dict.fromkeys(_RANK_COUNTERS))
    # Where look-ups are counted apart, there are none while the cache is off.
    looked_up = increases.prompt_tokens
    if any("looked_up_tokens" in source.latest for source in prefill):
        looked_up = count if (count := _sum(prefill, "looked_up_tokens")) != 0 else looked_up
    tiers = (increases.cached_by_tier or {}).items()
    is_warm = server and server.speculation_was_warm
    return ServerMetrics(
        counters=increases,
        hit_rate=_share(increases.cached_tokens, looked_up),
        hit_by_tier={tier: _share(n, looked_up) for tier, n in tiers}
        if tiers and looked_up
        else None,
        accept_length=None if is_warm else _accept_length(decode, increases),
        exact=bool(counted) and all(s.marks >= {"start", "end"} for s in counted),
        counters_move_at_end=any(COUNTERS[s.last.kind].move_at_end for s in sources.values()),
        fell=sorted(f"{name} at {at}" for at, s in sources.items() for name in s.fell),
        restarted_at_ns=min(restarts, default=None),
        scrapes=scrapes,
        missed_scrapes=missed_scrapes,
        unread_sources=sorted(unread or ()),
        peak=by_rank.peak,
        series=by_rank.series(),
        prefill_sources=sum(source not in decode for source in prefill),
        is_hybrid=is_hybrid,
        front_end_cpu=cpu.cores(),
        reason_code=Code.COUNTERS_PARTIAL if reason else None,
        reason=reason,
        graph_share=graphs.share() if counted and not restarts else None,
        start_id=_start_id([source.last.process for source in sources.values()]),
    )


def _start_id(processes: list[float | None]) -> str | None:
    if not processes or None in processes:
        return None
    return hashlib.sha256(repr(sorted(map(repr, processes))).encode()).hexdigest()[:12]


def _partly_read(
    sources: dict[str, _Tracked], from_ns: int, to_ns: int, zero_ns: int, has_ended: bool
) -> str | None:
    """A source whose readings miss an end of the load gives the figures of another load."""
    for name, source in sources.items():
        unread_ns = abs(source.from_ns - from_ns) + to_ns - source.to_ns
        # A killed run has no end mark, and its figures lack its last second anyway.
        most_ns = max(_MOST_UNREAD_SHARE * (to_ns - from_ns), 0 if has_ended else _LAST_SECOND_NS)
        if unread_ns > most_ns:
            first_s, last_s, all_s = (
                (ns - zero_ns) / NS_PER_S for ns in (source.from_ns, source.to_ns, to_ns)
            )
            return (
                f"the counters of {name} could be read only from {first_s:z.1f} to {last_s:z.1f} s "
                f"of {all_s:.1f}, so none are added up"
            )
    return None


def _by_role(sources: list[_Tracked]) -> tuple[list[_Tracked], list[_Tracked]]:
    """Those that prefill, and those that decode. Split ones both count the request they share."""
    unnamed = [source for source in sources if source.last.role is None]
    prefill_only = [source for source in sources if source.last.role == "prefill"]
    decode_only = [source for source in sources if source.last.role == "decode"]
    if not prefill_only and any((source.tokens_a_request or 0) > 2 for source in sources):
        prefill_only = [source for source in unnamed if (source.tokens_a_request or 2) <= 1]
    if prefill_only:
        decode_only += [source for source in unnamed if source not in prefill_only]
    prefill = [source for source in sources if source not in decode_only]
    return prefill, [source for source in sources if source not in prefill_only]


def _counters(reading: Reading) -> dict[str, float]:
    counters = {n: value for n, value in reading.totals.items() if not n.startswith(CPU_PREFIX)}
    for rank in reading.ranks.values():
        for name in _RANK_COUNTERS:
            if (value := getattr(rank, name)) is not None:
                counters[name] = counters.get(name, 0) + value
    return counters


def _increases(
    every: list[_Tracked], prefill: list[_Tracked], decode: list[_Tracked]
) -> CounterIncreases:
    cached, by_tier = _sum(prefill, "cached"), None
    is_front = any(COUNTERS[source.last.kind].is_front for source in prefill)
    if is_front and not _sum(prefill, "replies_with_hits"):
        cached = None  # its workers do not tell it
    tiers = {name for s in prefill for name in s.latest if name.startswith("cached.")}
    if tiers and "cached.total" not in tiers and cached is not None:
        by_tier = {name.removeprefix("cached."): _sum(prefill, name) for name in sorted(tiers)}
        by_tier |= _external_tiers(prefill, by_tier.get("external"))
    speculates = any("verify_steps" in source.latest for source in decode)
    steps = _sum(decode, "request_steps") or _sum(decode, "verify_steps")
    return CounterIncreases(
        prompt_tokens=_sum(prefill, "prompt_tokens"),
        cached_tokens=cached,
        output_tokens=_sum(decode, "output_tokens"),
        requests=_sum(decode, "requests"),
        verify_steps=steps if speculates else None,
        cached_by_tier=by_tier,
        decode_steps=_sum(decode, "decode_steps"),
        prefill_passes=_sum(prefill, "prefill_passes"),
        prefill_tokens=_sum(prefill, "prefill_tokens"),
        retractions=_sum(every, "retractions"),
        evicted_tokens=_sum(prefill, "evicted_tokens"),
    )


def _external_tiers(prefill: list[_Tracked], external: int | None) -> dict[str, int]:
    """Return the external hits by tier. Those of no known tier stay under "external"."""
    names = {name for s in prefill for name in s.latest if name.startswith("external.")}
    tiers = {n.removeprefix("external."): hits for n in sorted(names) if (hits := _sum(prefill, n))}
    return tiers | {"external": external - sum(tiers.values())} if external else {}


def _accept_length(decode: list[_Tracked], increases: CounterIncreases) -> float | None:
    steps, output = increases.verify_steps, increases.output_tokens
    if not steps:
        return None
    # A request's first token comes from prefill, not from a verify step.
    counts_every_step = bool(_sum(decode, "request_steps"))
    first_tokens = _sum(decode, "first_tokens") if counts_every_step else increases.requests
    if not any(source.names("requests") for source in decode):
        first_tokens = 0
    made: float | None = None
    if output is not None and first_tokens is not None:
        made = max(output - first_tokens, 0)
    rules = (rule for source in decode for rule in COUNTERS[source.last.kind].rules)
    if not counts_every_step and any(rule.field == "accepted_tokens" for rule in rules):
        # Only steps with a draft are counted, and the output also holds the tokens of the others.
        # The accepted tokens hold those that a request's limit cut off. So each is an upper bound.
        accepted = _sum(decode, "accepted_tokens")
        made = None if accepted is None else min(steps + accepted, made or math.inf)
    return None if made is None else made / steps


def _sum(sources: list[_Tracked], name: str) -> int | None:
    is_listed = any(source.names(name) for source in sources)
    increases = [source.increase(name, is_listed) for source in sources]
    known = [increase for increase in increases if increase is not None]
    return round(sum(known)) if known and len(known) == len(increases) else None


def _share(part: int | None, whole: int | None) -> float | None:
    return part / whole if part is not None and whole and part <= whole else None
