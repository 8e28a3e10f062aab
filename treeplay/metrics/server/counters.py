"""This module summarizes a run's scrapes of the server's counters.

A counter's figure is its increase from the "start" mark to the "end" mark, summed over all sources.
It includes any other client's traffic. If a marked scrape is missing, the nearest one stands in and
`exact` is false. If that leaves out over 5% of the time, or a source was never read, all counters
are None, because a partial sum would describe another load. A counter that fell is None, and so is
any rate that uses it.

A server has restarted if its start time changed, or if all its totals fell after a missed scrape.
Under PD disaggregation both workers count the request that they share, so prompt figures come from
the prefill workers and output figures from the decode workers.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

from msgspec.structs import replace

from treeplay.metrics.server.series import SeriesBuilder
from treeplay.servers.dialects.dialect import Rule
from treeplay.servers.scraping.counters import COUNTERS
from treeplay.store.answers import Answer
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import ServerFacts
from treeplay.store.record import NS_PER_S
from treeplay.store.result import CounterIncreases, ServerMetrics
from treeplay.store.sample import Reading, Sample

MISSED_REQUESTS = Notice(
    Code.COUNTERS_PARTIAL,
    "the counters missed many of our requests; name every worker with --metrics-url",
)

_RANK_COUNTERS = (
    "decode_steps",
    "prefill_passes",
    "prefill_tokens",
    "retractions",
    "evicted_tokens",
)
_CPU_PREFIX = "cpu_s."
_KILLED_RUN_TOLERANCE_NS = 1.2 * NS_PER_S
_MAX_UNREAD_SHARE = 0.05  # of the measured load, at its two ends together
_MIN_COUNTED_REQUEST_SHARE = 0.9


@dataclass(eq=False)
class _Source:
    """This class follows one source's counters from the start of the measured load."""

    last_reading: Reading
    at_start: dict[str, float]
    latest: dict[str, float]
    from_ns: int  # when `at_start` was read
    to_ns: int  # when `latest` was read
    was_read_after_start: bool = False
    marks: set[str | None] = field(default_factory=set)
    fell: set[str] = field(default_factory=set)
    missed_last_scrape: bool = False
    # For each server process that was replaced, this holds when that was noticed.
    replaced_ns: dict[float | None, int] = field(default_factory=dict)
    is_shared: bool = False  # Several servers take turns to answer at this address.

    def add(self, reading: Reading, t_ns: int, is_start: bool) -> None:
        counters = _counters(reading)
        fell = {name for name, value in self.latest.items() if counters.get(name, 0) < value}
        self._note_restart(reading, t_ns, fell)
        if is_start:
            self.at_start = counters
            self.from_ns = t_ns
            self.fell = set()
        else:
            self.fell |= fell
        self.last_reading = reading
        self.latest = counters
        self.to_ns = t_ns
        self.was_read_after_start = not is_start
        self.missed_last_scrape = False

    def _note_restart(self, reading: Reading, t_ns: int, fell: set[str]) -> None:
        previous, current = self.last_reading.process, reading.process
        if previous is None or current is None:
            nonzero = {name for name in self.last_reading.totals if self.latest.get(name)}
            if self.missed_last_scrape and nonzero and nonzero <= fell:
                self.replaced_ns.setdefault(None, t_ns)
        elif current in self.replaced_ns:
            self.is_shared = True
        elif current != previous:
            self.replaced_ns[previous] = t_ns

    @property
    def output_tokens_per_request(self) -> float | None:
        tokens = self.increase("output_tokens", any_source_has_it=False)
        requests = self.increase("requests", any_source_has_it=False)
        return tokens / requests if tokens is not None and requests else None

    def counter_names(self, name: str) -> list[str]:
        """Return this source's counters that are `name` or `name.TIER`."""
        keys = self.latest | self.at_start
        return [key for key in keys if name in (key, key.partition(".")[0])]

    def increase(self, name: str, any_source_has_it: bool) -> float | None:
        names = self.counter_names(name)
        if not self.was_read_after_start or self.replaced_ns or self.fell.intersection(names):
            return None
        if names:
            return sum(self.latest.get(key, 0) - self.at_start.get(key, 0) for key in names)
        # Some servers list a counter only after its first increase, so an absent one is 0. But a
        # server that only imitates a few of their counters may simply lack this one.
        is_genuine = "prefill_tokens" in self.latest or self.last_reading.process is not None
        is_unused = COUNTERS[self.last_reading.kind].appear_on_first_use and is_genuine
        return 0 if is_unused or (any_source_has_it and self.latest) else None


class _CpuMeter:
    """This class measures the CPU use of the server's processes in the window.

    A server publishes its CPU time in jumps, so only the readings at which it changed are used.
    """

    def __init__(self, start_ns: int, end_ns: int) -> None:
        self._start_ns, self._end_ns = start_ns, end_ns
        # Both dicts are keyed by (source, component). A change is a time and the CPU seconds by
        # then, and only the first and the last are kept.
        self._latest: dict[tuple[str, str], float] = {}
        self._changes: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)

    def add(self, t_ns: int, readings: dict[str, Reading]) -> None:
        for source, reading in readings.items():
            for name, seconds in reading.totals.items():
                if not name.startswith(_CPU_PREFIX):
                    continue
                key = source, name.removeprefix(_CPU_PREFIX)
                if seconds > self._latest.get(key, 0) and self._start_ns < t_ns <= self._end_ns:
                    self._changes[key][1:] = [(t_ns, seconds)]
                self._latest[key] = seconds

    def cores(self) -> dict[str, float] | None:
        """Return each component's CPU use, on the server where that component was busiest."""
        cores: dict[str, float] = {}
        for (_, component), changes in self._changes.items():
            from_ns, before_s = changes[0]
            to_ns, after_s = changes[-1]
            if to_ns > from_ns and after_s >= before_s:
                used = round((after_s - before_s) * NS_PER_S / (to_ns - from_ns), 3)
                cores[component] = max(used, cores.get(component, 0))
        return cores or None


class _CudaGraphMeter:
    """This class measures the share of decode steps that replayed a CUDA graph.

    It needs the server's raw series, which only the marked samples keep.
    """

    def __init__(self) -> None:
        self._steps_at_mark: dict[str, Counter[str]] = {}

    def add(self, mark: str | None, readings: dict[str, Reading]) -> None:
        if mark is None:
            return
        steps = self._steps_at_mark[mark] = Counter()
        for reading in readings.values():
            counters = COUNTERS[reading.kind]
            if graph_rule := counters.graph_steps:
                total_rule = next(rule for rule in counters.rules if rule.field == graph_rule.field)
                steps["graphed"] += _raw_total(reading, graph_rule)
                steps["total"] += _raw_total(reading, total_rule)

    def share(self) -> float | None:
        if self._steps_at_mark.keys() != {"start", "end"}:
            return None
        steps = self._steps_at_mark["end"] - self._steps_at_mark["start"]
        return steps["graphed"] / steps["total"] if steps["total"] else None


def _raw_total(reading: Reading, rule: Rule) -> int:
    return sum(
        int(value)
        for name, labels, value in reading.raw
        if name == rule.series and labels.get(rule.label, "").startswith(rule.values)
    )


def summarize_server(
    samples: Iterable[Sample],
    window_start_ns: int,
    window_end_ns: int,
    server: ServerFacts | None = None,
    questions: Sequence[Answer] = (),
) -> ServerMetrics:
    """Summarize the samples in one pass. `questions` were asked beside the load."""
    sources: dict[str, _Source] = {}
    name_by_process: dict[float, str] = {}
    series = SeriesBuilder(window_start_ns, window_end_ns)
    cpu = _CpuMeter(window_start_ns, window_end_ns)
    graphs = _CudaGraphMeter()
    never_read: Set[str] | None = None
    scrapes = missed_scrapes = 0
    from_ns = to_ns = window_start_ns
    is_hybrid = has_start_mark = has_end_mark = False
    for sample in samples:
        if sample.mark == "start":
            is_start = has_start_mark = True
        else:
            is_start = not has_start_mark and sample.t_ns <= window_start_ns
        if is_start or not scrapes:
            from_ns = sample.t_ns
        to_ns = sample.t_ns
        readings = {}
        for name, reading in sample.sources.items():
            if reading.process is not None:  # Earlier releases read one server under two names.
                name = name_by_process.setdefault(reading.process, name)
            readings[name] = reading
        for name, reading in readings.items():
            if name in sources:
                sources[name].add(reading, sample.t_ns, is_start)
            else:
                counters = _counters(reading)
                sources[name] = _Source(reading, counters, counters, sample.t_ns, sample.t_ns)
            is_hybrid |= reading.is_hybrid
            sources[name].marks.add(sample.mark)
        missed = sources.keys() - readings.keys()
        for name in missed:
            sources[name].missed_last_scrape = True
        series.add(sample.t_ns, readings)
        cpu.add(sample.t_ns, readings)
        graphs.add(sample.mark, readings)
        scrapes += 1
        if sample.failed or missed:
            missed_scrapes += 1
        failed = sample.failed.keys()
        never_read = failed if never_read is None else never_read & failed
        if sample.mark == "end":
            has_end_mark = True
            break

    reason = _why_partly_read(sources, from_ns, to_ns, window_start_ns, has_end_mark)
    usable = [] if never_read or reason else list(sources.values())
    restarts_ns: list[int] = []
    for source in sources.values():
        if not source.is_shared:
            restarts_ns += source.replaced_ns.values()
    prefill, decode = _by_role(usable)
    increases = _increases(usable, prefill, decode)
    if server and server.unseen_nodes:
        increases = replace(increases, **dict.fromkeys(_RANK_COUNTERS))
    looked_up = _looked_up_tokens(prefill, increases)
    # A question's verify steps are not known, so its tokens must stay in this ratio too.
    accept_length = _accept_length(decode, increases)
    for question in questions:
        increases = _without_question(increases, question)
        looked_up = _less(looked_up, question.prompt_tokens)
    hit_by_tier = None
    if increases.cached_by_tier and looked_up:
        tiers = increases.cached_by_tier.items()
        hit_by_tier = {tier: _share(tokens, looked_up) for tier, tokens in tiers}
    speculation_was_warm = server and server.speculation_was_warm
    last_readings = [source.last_reading for source in sources.values()]
    return ServerMetrics(
        counters=increases,
        hit_rate=_share(increases.cached_tokens, looked_up),
        hit_by_tier=hit_by_tier,
        accept_length=None if speculation_was_warm else accept_length,
        exact=bool(usable) and all(source.marks >= {"start", "end"} for source in usable),
        counters_move_at_end=any(
            COUNTERS[reading.kind].updated_at_request_end for reading in last_readings
        ),
        fell=sorted(f"{name} at {url}" for url in sources for name in sources[url].fell),
        restarted_at_ns=min(restarts_ns, default=None),
        scrapes=scrapes,
        missed_scrapes=missed_scrapes,
        unread_sources=sorted(never_read or ()),
        peak=series.peak,
        series=series.series(),
        prefill_sources=len([source for source in prefill if source not in decode]),
        is_hybrid=is_hybrid,
        front_end_cpu=cpu.cores(),
        reason_code=Code.COUNTERS_PARTIAL if reason else None,
        reason=reason,
        graph_share=graphs.share() if usable and not restarts_ns else None,
        start_id=_launch_id([reading.process for reading in last_readings]),
    )


def _without_question(increases: CounterIncreases, question: Answer) -> CounterIncreases:
    if not question.prompt_tokens:
        return increases
    cached = question.cached_tokens or 0
    by_tier = increases.cached_by_tier
    if by_tier:
        own_tiers = question.cached_by_tier or {"device": cached}
        by_tier = {tier: _less(tokens, own_tiers.get(tier)) for tier, tokens in by_tier.items()}
    return replace(
        increases,
        requests=_less(increases.requests, 1),
        prompt_tokens=_less(increases.prompt_tokens, question.prompt_tokens),
        cached_tokens=_less(increases.cached_tokens, cached),
        cached_by_tier=by_tier,
        prefill_tokens=_less(increases.prefill_tokens, question.prompt_tokens - cached),
        output_tokens=_less(increases.output_tokens, question.output_tokens),
    )


def _less(total: int | None, part: int | None) -> int | None:
    return None if total is None else max(total - (part or 0), 0)


def why_unusable(metrics: ServerMetrics) -> Notice | None:
    """Return why the counters could not be summed, if they could not."""
    return Notice(Code.COUNTERS_PARTIAL, metrics.reason) if metrics.reason else None


def missed_many_requests(metrics: ServerMetrics, served_requests: int) -> bool:
    """Return whether the counters saw so few of our requests that their rates must not be used."""
    counted = metrics.counters.requests or 0
    return bool(0 < counted < _MIN_COUNTED_REQUEST_SHARE * served_requests - 1)


def _launch_id(processes: list[float | None]) -> str | None:
    if not processes or None in processes:
        return None
    return hashlib.sha256(repr(sorted(map(repr, processes))).encode()).hexdigest()[:12]


def _why_partly_read(
    sources: dict[str, _Source], from_ns: int, to_ns: int, window_start_ns: int, has_end_mark: bool
) -> str | None:
    """Return a reason if any source's readings miss too much of the load's start or end."""
    max_unread_ns = _MAX_UNREAD_SHARE * (to_ns - from_ns)
    if not has_end_mark:
        # A killed run has no end mark, and its figures lack the last second anyway.
        max_unread_ns = max(max_unread_ns, _KILLED_RUN_TOLERANCE_NS)
    for name, source in sources.items():
        unread_ns = abs(source.from_ns - from_ns) + to_ns - source.to_ns
        if unread_ns > max_unread_ns:
            first_s, last_s, total_s = (
                (ns - window_start_ns) / NS_PER_S for ns in (source.from_ns, source.to_ns, to_ns)
            )
            return (
                f"the counters of {name} could be read only from {first_s:z.1f} to {last_s:z.1f} s "
                f"of {total_s:.1f}, so no server counters are used"
            )
    return None


def _by_role(sources: list[_Source]) -> tuple[list[_Source], list[_Source]]:
    """Return the sources that prefill and those that decode. A source may do both."""
    unlabelled = [source for source in sources if source.last_reading.role is None]
    prefill_only = [source for source in sources if source.last_reading.role == "prefill"]
    decode_only = [source for source in sources if source.last_reading.role == "decode"]
    # A prefill worker can be recognised without a label, as it generates one token per request.
    if not prefill_only and any((source.output_tokens_per_request or 0) > 2 for source in sources):
        for source in unlabelled:
            if source.output_tokens_per_request and source.output_tokens_per_request <= 1:
                prefill_only.append(source)
    if prefill_only:
        decode_only += [source for source in unlabelled if source not in prefill_only]
    prefill = [source for source in sources if source not in decode_only]
    decode = [source for source in sources if source not in prefill_only]
    return prefill, decode


def _counters(reading: Reading) -> dict[str, float]:
    """Return a reading's server-wide counters, and its per-rank counters summed over the ranks."""
    totals = reading.totals.items()
    counters = {name: value for name, value in totals if not name.startswith(_CPU_PREFIX)}
    for rank in reading.ranks.values():
        for name in _RANK_COUNTERS:
            if (value := getattr(rank, name)) is not None:
                counters[name] = counters.get(name, 0) + value
    return counters


def _looked_up_tokens(prefill: list[_Source], increases: CounterIncreases) -> int | None:
    """Return the hit rate's denominator: the cache look-ups if counted, else the prompt tokens."""
    if any("looked_up_tokens" in source.latest for source in prefill):
        looked_up = _sum(prefill, "looked_up_tokens")
        if looked_up != 0:  # There are no look-ups while the prefix cache is off.
            return looked_up
    return increases.prompt_tokens


def _increases(
    sources: list[_Source], prefill: list[_Source], decode: list[_Source]
) -> CounterIncreases:
    cached = _sum(prefill, "cached")
    by_tier = None
    is_front_end = any(COUNTERS[source.last_reading.kind].is_front_end for source in prefill)
    if is_front_end and not _sum(prefill, "replies_with_hits"):
        cached = None  # This front end gets no hit counts from its workers.
    tiers = _names_with_prefix(prefill, "cached.")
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
        retractions=_sum(sources, "retractions"),
        evicted_tokens=_sum(prefill, "evicted_tokens"),
    )


def _external_tiers(prefill: list[_Source], external: int | None) -> dict[str, int]:
    """Return the external hits by tier. Those of no known tier stay under "external"."""
    if not external:
        return {}
    tiers = {}
    for name in sorted(_names_with_prefix(prefill, "external.")):
        if hits := _sum(prefill, name):
            tiers[name.removeprefix("external.")] = hits
    return tiers | {"external": external - sum(tiers.values())}


def _names_with_prefix(sources: list[_Source], prefix: str) -> set[str]:
    return {name for source in sources for name in source.latest if name.startswith(prefix)}


def _accept_length(decode: list[_Source], increases: CounterIncreases) -> float | None:
    steps, output = increases.verify_steps, increases.output_tokens
    if not steps:
        return None
    # A request's first token comes from prefill, not from a verify step.
    counts_every_step = bool(_sum(decode, "request_steps"))
    first_tokens = _sum(decode, "first_tokens") if counts_every_step else increases.requests
    if not any(source.counter_names("requests") for source in decode):
        first_tokens = 0
    generated: float | None = None
    if output is not None and first_tokens is not None:
        generated = max(output - first_tokens, 0)
    rules = (rule for source in decode for rule in COUNTERS[source.last_reading.kind].rules)
    if not counts_every_step and any(rule.field == "accepted_tokens" for rule in rules):
        # This server counts only steps with a draft, while its output includes other steps' tokens.
        # Its accepted tokens include those that a request's limit cut off. Both totals are
        # therefore upper bounds, so use the smaller.
        accepted = _sum(decode, "accepted_tokens")
        generated = None if accepted is None else min(steps + accepted, generated or math.inf)
    return None if generated is None else generated / steps


def _sum(sources: list[_Source], name: str) -> int | None:
    """Return a counter's increase summed over the sources, or None if any of them is unknown."""
    is_listed = any(source.counter_names(name) for source in sources)
    increases = [source.increase(name, is_listed) for source in sources]
    known = [increase for increase in increases if increase is not None]
    return round(sum(known)) if known and len(known) == len(increases) else None


def _share(part: int | None, whole: int | None) -> float | None:
    return part / whole if part is not None and whole and part <= whole else None
