"""Predict the prefix hit rate and the speed for each cache size and concurrency.

Each point is a whole run in virtual time. Replaying one schedule through every size would cost
less, but would miss a feedback: misses slow the server, waiting makes prefixes older, and older
prefixes are evicted.

`collapse_tokens` is the size below which more than COLLAPSE_LOSS of an unlimited cache's hits are
lost. The curve is often a cliff there, so that size is found by bisection and never interpolated.
A chart joins the sizes by straight lines, so any wide and steep gap between two is bisected too.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import msgspec

from treeplay.errors import InputError
from treeplay.experiments.plan.assumptions import assumptions, omissions
from treeplay.experiments.plan.engine_sender import PlanSender, templated_parts
from treeplay.experiments.plan.inputs import UNLIMITED_TOKENS, HostTier
from treeplay.metrics.stats import describe, ratio
from treeplay.metrics.table import Floats, Table
from treeplay.replay.driver import Driver
from treeplay.replay.sampling.sampler import TraceSampler
from treeplay.replay.schedule.shapes.shape import SampledTree
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.servers.dialects.sglang import add_server_info
from treeplay.settings import Settings
from treeplay.sim.engine import Engine
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.codes import Code
from treeplay.store.folder import RunFolder
from treeplay.store.manifest import (
    SCHEMA_VERSION,
    Manifest,
    PromptSizing,
    ServerFacts,
    Versions,
    Workload,
)
from treeplay.store.plan import (
    COLLAPSE_LOSS,
    Curve,
    CurvePoint,
    Latency,
    Plan,
    PredictedHit,
    PredictedSpeed,
    TierShares,
    format_token_count,
)
from treeplay.store.record import Record
from treeplay.store.state import LeftOutTraces, State
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.trace_set import TraceSet

POOL_MARGIN_TOKENS = 8  # A KV pool serves a context that is a little shorter than itself.
_AUTOMATIC_SIZE_COUNT = 7
_SMALLEST_SIZE_QUANTILE = 0.9  # The smallest automatic size fits this share of the traces.
_COLLAPSE_PRECISION = 1.1  # The bisection ends once its two sizes are within this ratio.
_WIDE_GAP_RATIO = 2.0  # the ratio of the sizes at the ends of a gap
_STEEP_GAP_RATE = 0.1  # the difference between the hit rates at the ends of a gap
_SHOWN_SETTINGS = ("duration", "requests", "once", "time_scale", "seed", "max_context")
_SHOWN_ENGINE_SETTINGS = (
    *("dp_size", "page_size", "max_running_requests", "chunked_prefill_size"),
    *("enable_dp_attention", "disable_radix_cache", "hicache_write_policy"),
)


class _Loss(NamedTuple):
    device_tokens: int
    share: float  # the share of an unlimited cache's hits that this size loses


@dataclass(frozen=True)
class _Simulation:
    point: CurvePoint
    # The other fields are set only for an unlimited cache.
    peak_contexts: Sequence[int] = ()  # the longest context of each session that was played
    footprint_tokens: float = 0.0  # the most that any rank held in its cache
    context_limit: int = 0
    too_long: LeftOutTraces | None = None  # the traces that exceed the context limit
    template_factor: float = 1.0  # the server's tokens, with the chat template, per trace token

    @property
    def hit(self) -> PredictedHit:
        return PredictedHit(self.point.rate, self.point.ideal)


class CachedTraceSet(TraceSet):
    """This trace set keeps its parsed traces in memory, so that many runs parse each only once."""

    def __init__(self, source: str, options: ReadOptions | None = None) -> None:
        super().__init__(source, options)
        self._cached: list[Tree | Skipped] = []
        self._unread = super().trees()

    def trees(self) -> Iterator[Tree | Skipped]:
        index = 0
        while index < len(self._cached) or self._read_next():
            yield self._cached[index]
            index += 1

    def _read_next(self) -> bool:
        if item := next(self._unread, None):
            self._cached.append(item)
        return item is not None


class Planner:
    def __init__(
        self,
        settings: Settings,
        trace_set: CachedTraceSet | None,
        engine: EngineSettings,
        speed: Speed,
        template_tokens: int,
        predicts_speed: bool,
    ) -> None:
        """`trace_set` is None for a generated workload."""
        self.settings = settings
        self.trace_set = trace_set
        self._engine = engine
        self._speed = speed
        self._template_tokens = template_tokens
        self._predicts_speed = predicts_speed
        self._skipped: dict[str, LeftOutTraces] = {}

    def plan(
        self,
        concs: Sequence[int],
        sizes: Sequence[int],
        hosts: Sequence[HostTier],
        on_progress: Callable[[str], None] = lambda _: None,
        extra_sizes: Sequence[int] = (),
    ) -> Plan:
        """Simulate a curve for each host tier and concurrency.

        If `sizes` is empty, a range that suits the trace is used. `extra_sizes` are always added.
        """
        unlimited_runs = {conc: self._simulate_unlimited(conc) for conc in concs}
        sizes = sizes or self._automatic_sizes(list(unlimited_runs.values()))
        sizes = sorted({*sizes, *extra_sizes})
        curves = []
        for host in hosts:
            for conc, unlimited in unlimited_runs.items():
                on_progress(f"simulating conc {conc}, {host.label}")
                curves.append(self._curve(conc, sizes, host, unlimited))
        settings, engine = self.settings, self._engine
        warnings = [
            f"{group.count} left out as {reason}: {group.examples[0]}"
            for reason, group in self._skipped.items()
        ]
        warnings += self._context_warnings(unlimited_runs[max(concs)])
        return Plan(
            schema_version=SCHEMA_VERSION,
            trace=settings.trace or settings.workload or f"{settings.isl} in, {settings.osl} out",
            settings=self._shown_settings(),
            curves=curves,
            assumptions=assumptions(settings, engine, self._speed, self._template_tokens),
            omissions=omissions(engine, self._speed),
            warnings=warnings,
            warning_codes=[Code.TRACES_LEFT_OUT for _ in warnings],
        )

    def _context_warnings(self, unlimited: _Simulation) -> list[str]:
        """Return a warning if the context limit leaves out traces, whatever the cache's size."""
        too_long, limit = unlimited.too_long, unlimited.context_limit
        if not too_long:
            return []
        source = "--max-context" if limit == self.settings.max_context else "the server's context"
        return [
            f"{source} of {limit:,} tokens leaves out {too_long.count:,} of the "
            f"{too_long.of_read:,} traces read, at every cache size"
        ]

    def simulate_run(
        self, conc: int, device_tokens: int, host: HostTier, workload: Workload
    ) -> CurvePoint | None:
        """Simulate a real run, or return None if its workload had other traces than these."""
        sampler = TraceSampler(
            replace(self.settings, conc=conc), self.trace_set, workload.max_context
        )
        if sampler.workload(None).parts["trace"] != workload.parts.get("trace"):
            return None
        return self._point(conc, device_tokens, host, self._simulate_unlimited(conc))

    def _shown_settings(self) -> dict[str, Any]:
        shown = {name: getattr(self.settings, name) for name in _SHOWN_SETTINGS}
        shown |= {name: getattr(self._engine, name) for name in _SHOWN_ENGINE_SETTINGS}
        context = self._engine.context_length
        shown["context_length"] = context if context < UNLIMITED_TOKENS else None
        return shown | asdict(self._speed)

    def _curve(
        self, conc: int, sizes: Sequence[int], host: HostTier, unlimited: _Simulation
    ) -> Curve:
        points = [self._point(conc, size, host, unlimited) for size in sizes]
        curve = Curve(conc, host.label, unlimited.hit, None, "", points, unlimited.point.speed)
        while size := _next_size_to_bisect(curve.all_points, unlimited.hit):
            curve.extra_points.append(self._point(conc, size, host, unlimited))
        curve.collapse_tokens, curve.collapse = find_collapse(curve.all_points, unlimited.hit)
        return curve

    def _simulate_unlimited(self, conc: int) -> _Simulation:
        return self._simulate(conc, self._sized_engine(UNLIMITED_TOKENS, HostTier()))

    def _sized_engine(self, device_tokens: int, host: HostTier) -> EngineSettings:
        engine = replace(self._engine, max_total_tokens=device_tokens)
        host_ratio = host.ratio or host.tokens / engine.max_total_num_tokens
        return replace(engine, enable_hierarchical_cache=bool(host_ratio), hicache_ratio=host_ratio)

    def _point(
        self, conc: int, device_tokens: int, host: HostTier, unlimited: _Simulation
    ) -> CurvePoint:
        """Simulate one size, unless it is known to behave as the unlimited cache does."""
        engine = self._sized_engine(device_tokens, host)
        never_evicts = engine.max_total_num_tokens >= unlimited.footprint_tokens
        # A generated workload is shaped to the context limit, which a small pool lowers.
        is_same_load = self.trace_set or self._context_limit(engine) == unlimited.context_limit
        if never_evicts and is_same_load:
            point = unlimited.point
        else:
            point = self._simulate(conc, engine, unlimited.template_factor).point
            point.traces_too_long_for_pool = self._count_too_long_for_pool(
                point.traces_left_out, self._context_limit(engine), unlimited.context_limit
            )
        return msgspec.structs.replace(
            point, device_tokens=device_tokens, host_tokens=engine.host_tokens
        )

    def _context_limit(self, engine: EngineSettings) -> int:
        """Return the longest allowed trace. With 0, all are sent, and the server rejects some."""
        if self.settings.max_context == 0 and engine.context_length < UNLIMITED_TOKENS:
            return 0
        pool = server_facts(replace(engine, context_length=UNLIMITED_TOKENS), self._speed)
        limits = pool.context_tokens or 1, engine.context_length, self.settings.max_context
        return min(filter(None, limits))

    def _count_if_none_fits(self, context_limit: int) -> int:
        """Return the number of traces if all are too long for the limit, and otherwise 0."""
        if not context_limit:
            return 0
        if not self.trace_set:
            fixed_tokens = (self.settings.isl or 0) + (self.settings.osl or 0)
            return 1 if fixed_tokens > context_limit else 0
        count = 0
        for tree in self.trace_set.trees():
            if isinstance(tree, Tree):
                if self._fits(tree, context_limit):
                    return 0
                count += 1
        return count

    def _count_too_long_for_pool(self, left_out: int, pool_limit: int, context_limit: int) -> int:
        """Return how many of the traces that a run left out were within the context limit."""
        if not (left_out and self.trace_set):  # A generated workload is within that limit.
            return left_out
        # A run reads the traces in order, so it left out the first ones that are too long.
        trees = (tree for tree in self.trace_set.trees() if isinstance(tree, Tree))
        too_long = (tree for tree in trees if not self._fits(tree, pool_limit))
        return sum(self._fits(tree, context_limit) for tree in islice(too_long, left_out))

    def _fits(self, tree: Tree, context_limit: int) -> bool:
        max_output = self.settings.max_output or context_limit
        return all(
            request.input_tokens + min(max(request.output_tokens, 1), max_output) <= context_limit
            for request in tree.requests
        )

    def _simulate(
        self, conc: int, engine: EngineSettings, template_factor: float = 1.0
    ) -> _Simulation:
        context_limit = self._context_limit(engine)
        is_limited = engine.max_total_tokens < UNLIMITED_TOKENS
        if is_limited and (trace_count := self._count_if_none_fits(context_limit)):
            return _Simulation(_hit_point([], trace_count))
        settings = replace(self.settings, conc=conc, max_context=context_limit)
        sampler = TraceSampler(settings, self.trace_set, None)
        played: dict[str, Tree] = {}

        def draws() -> Iterator[SampledTree]:
            for epoch, tree in sampler.sampled_trees():
                played[tree.trace_id] = tree
                yield epoch, tree

        # Prompts here have no chat template, so the pools shrink by the room that it would take.
        engine = replace(engine, max_total_tokens=round(engine.max_total_tokens / template_factor))
        clock = VirtualClock()
        state = State()
        driver = Driver(clock, settings, draws(), state)
        records: list[Record] = []
        sender = PlanSender(driver, engine, self._speed, records.append, self._template_tokens)
        clock.run(driver.run(sender))
        if state.problems:
            raise InputError(state.problems[0])
        too_long = sampler.left_out.pop("too_long", None)
        self._skipped |= sampler.left_out
        point = _hit_point(records, too_long.count if too_long else 0)
        if self._predicts_speed and point.requests:
            state.status = "complete"
            state.now_ns = clock.now_ns()
            point.speed = _predicted_speed(settings, state, records, sender.engine)
        if is_limited:
            return _Simulation(point)
        peaks = [tree.peak_context for tree in played.values()]
        footprint = max(rank.cache.peak_tokens for rank in sender.engine.ranks)
        footprint = max(footprint, max(peaks) + POOL_MARGIN_TOKENS)
        factor = 1 + self._template_tokens * _messages_per_token(played.values())
        return _Simulation(point, peaks, footprint * factor, context_limit, too_long, factor)

    def _automatic_sizes(self, unlimited_runs: list[_Simulation]) -> list[int]:
        """Return a geometric series from a size that fits most traces to one that never evicts."""
        peaks = sorted(peak for run in unlimited_runs for peak in run.peak_contexts)
        low = max(peaks[int(len(peaks) * _SMALLEST_SIZE_QUANTILE)], self._engine.page_size)
        high = max(2 * low, *(run.footprint_tokens for run in unlimited_runs))
        last = _AUTOMATIC_SIZE_COUNT - 1
        return [_round_up(low * (high / low) ** (step / last)) for step in range(last + 1)]


def server_facts(
    engine: EngineSettings, speed: Speed, version: str = "virtual", **flags: Any
) -> ServerFacts:
    """Return what a run would learn about a simulated server with these settings."""
    facts = ServerFacts(model=engine.served_model_name)
    add_server_info(facts, Engine(VirtualClock(), engine, speed).describe(version, flags))
    return facts


def find_collapse(points: list[CurvePoint], unlimited: PredictedHit) -> tuple[int | None, str]:
    """Return the size below which too many hits are lost, if the points span it, and its label."""
    losses = _losses(points, unlimited)
    if not losses:
        return None, "no hits to lose"
    if bracket := _collapse_bracket(losses):
        tokens = bracket[1].device_tokens
        return tokens, f"below {format_token_count(tokens)}"
    if losses[-1].share > COLLAPSE_LOSS:
        return None, f"even at {format_token_count(losses[-1].device_tokens)}"
    return None, f"not down to {format_token_count(losses[0].device_tokens)}"


def _next_size_to_bisect(points: list[CurvePoint], unlimited: PredictedHit) -> int | None:
    """Return a size in the middle of a gap that is still too wide, or None if there is none."""
    gaps = [
        (small.device_tokens, large.device_tokens, _WIDE_GAP_RATIO)
        for small, large in pairwise(points)
        if abs((large.rate or 0) - (small.rate or 0)) > _STEEP_GAP_RATE
    ]
    if bracket := _collapse_bracket(_losses(points, unlimited)):
        gaps.append((bracket[0].device_tokens, bracket[1].device_tokens, _COLLAPSE_PRECISION))
    simulated = {point.device_tokens for point in points}
    for low, high, max_ratio in gaps:
        size = _round_up(math.sqrt(low * high))
        if high > max_ratio * low and size < high and size not in simulated:
            return size
    return None


def _losses(points: list[CurvePoint], unlimited: PredictedHit) -> list[_Loss]:
    if not (unlimited.rate and unlimited.ideal):
        return []
    # Each hit rate is divided by its own ideal, because a small pool skips the longest traces.
    best_share = unlimited.rate / unlimited.ideal
    return [
        _Loss(point.device_tokens, 1 - (point.rate or 0) / point.ideal / best_share)
        for point in points
        if point.ideal
    ]


def _collapse_bracket(losses: list[_Loss]) -> tuple[_Loss, _Loss] | None:
    """Return the largest size that loses too many hits, and the next larger size."""
    if not losses or losses[-1].share > COLLAPSE_LOSS:
        return None
    pairs = ((small, large) for small, large in pairwise(losses) if small.share > COLLAPSE_LOSS)
    return max(pairs, default=None)


def _messages_per_token(trees: Iterable[Tree]) -> float:
    requests = [request for tree in trees for request in tree.requests]
    messages = sum(map(templated_parts, requests))
    return messages / max(sum(request.input_tokens for request in requests), 1)


def _hit_point(records: list[Record], too_long: int) -> CurvePoint:
    """Return a point with the hit rates that a real run would report, but no sizes or speed."""
    sums: Counter[str] = Counter()
    for record in records:
        if record.phase == "measure" and record.prompt_tokens:
            sums["requests"] += 1
            sums["prompt"] += record.prompt_tokens
            sums["ideal"] += record.ideal_tokens
            sums.update(record.cached_by_tier)
    prompt, device, host = sums["prompt"], sums["device"], sums["host"]
    return CurvePoint(
        rate=ratio(device + host, prompt),
        ideal=ratio(sums["ideal"], prompt),
        device_tokens=0,
        host_tokens=0,
        by_tier=TierShares(device / prompt, host / prompt) if prompt else None,
        requests=sums["requests"],
        traces_left_out=too_long,
    )


def _round_up(tokens: float) -> int:
    """Round up to two significant digits."""
    unit: int = 10 ** max(int(math.log10(tokens)) - 1, 0)
    return math.ceil(tokens / unit) * unit


class _InMemoryFolder(RunFolder):
    """This stands in for a run folder, with only the parts that a Table reads."""

    def __init__(self, settings: Settings, state: State, records: list[Record]) -> None:
        self.state = state
        self._records = records
        self.manifest = Manifest(
            schema_version=SCHEMA_VERSION,
            treeplay=Versions("", ""),
            simulated=True,
            labels={},
            settings=settings,
            server=ServerFacts(),
            origin_unix=0,
            workload=Workload(),
            prompts=PromptSizing(),
        )

    def records(self) -> Iterator[list[Record]]:
        yield self._records


def _predicted_speed(
    settings: Settings, state: State, records: list[Record], engine: Engine
) -> PredictedSpeed:
    """Return the speed of a simulated run, computed by the same code as a real run's result."""
    table = Table(_InMemoryFolder(settings, state, records))
    steps = sum(rank.step_sums.steps for rank in engine.ranks)
    batch_sum = sum(rank.step_sums.batch for rank in engine.ranks)
    return PredictedSpeed(
        output_tok_s=ratio(table.output.tokens, table.seconds),
        ttft_ms=_latency(table.ttft_ms()),
        tpot_ms=_latency(table.tpot_ms()),
        mean_batch=ratio(batch_sum, steps),
        mean_prompt_tokens=describe(table["prompt_tokens"][table.measured]).mean,
    )


def _latency(values_ms: Floats) -> Latency:
    stats = describe(values_ms)
    return Latency(stats.mean, stats.p50, stats.p90)
