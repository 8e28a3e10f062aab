"""What the server's own counters say about a run. docs/servers.md describes the keys."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from typing import Any

from treeplay.metrics.server_series import Timeline
from treeplay.servers.counters import Reading, Sample

_RANK_COUNTERS = (
    "decode_steps",
    "prefill_passes",
    "prefill_tokens",
    "retractions",
    "evicted_tokens",
)


@dataclass
class _Source:
    """One server's counters, followed from the start of the measured load."""

    last: Reading
    at_start: dict[str, float]
    latest: dict[str, float]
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
            self.at_start, self.fell = counters, set()
        else:
            self.fell |= fell
        self.last, self.latest = reading, counters
        self.read_again, self.missed_last = not is_start, False

    def _note_restart(self, reading: Reading, t_ns: int, fell: set[str]) -> None:
        before, now = self.last.process, reading.process
        if before is None or now is None:
            moved = {name for name, value in self.last.totals.items() if value}
            if self.missed_last and moved and moved <= fell:
                self.ended_ns.setdefault(None, t_ns)
        elif now in self.ended_ns:
            self.is_shared = True
        elif now != before:
            self.ended_ns[before] = t_ns

    def names(self, name: str) -> list[str]:
        """The counter of this name, or for "cached", one for each tier."""
        return [n for n in self.latest | self.at_start if name in (n, n.partition(".")[0])]

    def increase(self, name: str, others_have_it: bool) -> float | None:
        names = self.names(name)
        if not self.read_again or self.ended_ns or self.fell.intersection(names):
            return None
        if names:
            return sum(self.latest.get(n, 0) - self.at_start.get(n, 0) for n in names)
        # SGLang lists a counter only after its first increase. A look-alike with a few of
        # its counters may simply lack this one.
        is_complete = "prefill_tokens" in self.latest or self.last.process is not None
        is_sglang = self.last.kind == "sglang" and is_complete
        return 0 if is_sglang or (others_have_it and self.latest) else None


def summarize_server(
    samples: Iterable[Sample], window_start_ns: int, window_end_ns: int
) -> dict[str, Any]:
    """Counters run from the "start" mark to the "end" mark, or the nearest samples without them."""
    sources: dict[str, _Source] = {}
    names_of_processes: dict[float, str] = {}
    timeline = Timeline(window_start_ns, window_end_ns)
    unread: Set[str] | None = None  # sources that failed every time
    scrapes = missed_scrapes = 0
    started = False
    for sample in samples:
        is_start = sample.mark == "start" or (not started and sample.t_ns <= window_start_ns)
        started = started or sample.mark == "start"
        readings = {}
        for name, reading in sample.sources.items():
            if reading.process is not None:  # One server may have been given two names.
                name = names_of_processes.setdefault(reading.process, name)
            readings[name] = reading
        for name, reading in readings.items():
            if name in sources:
                sources[name].add(reading, sample.t_ns, is_start)
            else:
                sources[name] = _Source(reading, _counters(reading), _counters(reading))
            sources[name].marks.add(sample.mark)
        for name in sources.keys() - readings.keys():
            sources[name].missed_last = True
        timeline.add(sample.t_ns, readings)
        scrapes += 1
        missed_scrapes += bool(sample.failed or sources.keys() - readings.keys())
        unread = sample.failed.keys() if unread is None else unread & sample.failed.keys()
        if sample.mark == "end":
            break
    # Without one of the sources, a sum would be too low and a rate would describe the others.
    counted = [] if unread else list(sources.values())
    restarts = [ns for s in sources.values() if not s.is_shared for ns in s.ended_ns.values()]
    return {
        **_figures(counted),
        "exact": bool(counted) and all(s.marks >= {"start", "end"} for s in counted),
        "counters_move_at_end": any(s.last.kind != "vllm" for s in sources.values()),
        "fell": sorted(f"{name} at {at}" for at, s in sources.items() for name in s.fell),
        "restarted_at_ns": min(restarts, default=None),
        "scrapes": scrapes,
        "missed_scrapes": missed_scrapes,
        "unread_sources": sorted(unread or ()),
        "peak": timeline.peak,
        "series": timeline.columns(),
    }


def _counters(reading: Reading) -> dict[str, float]:
    counters = dict(reading.totals)
    for rank in reading.ranks.values():
        for name in _RANK_COUNTERS:
            if (value := getattr(rank, name)) is not None:
                counters[name] = counters.get(name, 0) + value
    return counters


def _figures(sources: list[_Source]) -> dict[str, Any]:
    # A prefill worker and a decode worker both count the request that they share.
    prefill = [source for source in sources if source.last.role != "decode"]
    decode = [source for source in sources if source.last.role != "prefill"]
    counters = {
        "prompt_tokens": _sum(prefill, "prompt_tokens"),
        "cached_tokens": _sum(prefill, "cached"),
        **{name: _sum(decode, name) for name in ("output_tokens", "requests", "verify_steps")},
        **{name: _sum(sources, name) for name in _RANK_COUNTERS},
    }
    if not any("verify_steps" in source.latest for source in decode):
        counters["verify_steps"] = None
    tiers = {name for s in prefill for name in s.latest if name.startswith("cached.")}
    by_tier = None
    if tiers and "cached.total" not in tiers and counters["cached_tokens"] is not None:
        by_tier = {name.removeprefix("cached."): _sum(prefill, name) for name in sorted(tiers)}
    is_vllm = any("looked_up_tokens" in source.latest for source in prefill)
    looked_up = _sum(prefill, "looked_up_tokens") if is_vllm else counters["prompt_tokens"]
    if looked_up == 0:  # vLLM looks nothing up when its cache is off.
        looked_up = counters["prompt_tokens"]
    return {
        "counters": {**counters, "cached_by_tier": by_tier},
        "hit_rate": _share(counters["cached_tokens"], looked_up),
        "hit_by_tier": {tier: _share(tokens, looked_up) for tier, tokens in by_tier.items()}
        if by_tier and looked_up
        else None,
        "accept_length": _accept_length(decode, counters),
    }


def _accept_length(decode: list[_Source], counters: dict[str, int | None]) -> float | None:
    steps, output, requests = (counters[n] for n in ("verify_steps", "output_tokens", "requests"))
    if not steps:
        return None
    if any(source.last.kind == "vllm" for source in decode):
        accepted = _sum(decode, "accepted_tokens")
        return None if accepted is None else 1 + accepted / steps
    if not any(source.names("requests") for source in decode):
        requests = 0
    # A request's first token comes from prefill, not from a verify step.
    return None if output is None or requests is None else max(output - requests, 0) / steps


def _sum(sources: list[_Source], name: str) -> int | None:
    is_listed = any(source.names(name) for source in sources)
    increases = [source.increase(name, is_listed) for source in sources]
    known = [increase for increase in increases if increase is not None]
    return round(sum(known)) if known and len(known) == len(increases) else None


def _share(part: int | None, whole: int | None) -> float | None:
    return part / whole if part is not None and whole and part <= whole else None
