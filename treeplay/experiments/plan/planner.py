"""The prefix hit by cache size and concurrency. Each point is a whole run in virtual time.

One schedule replayed through every size would cost less, but would miss the cliff: misses slow the
server, waiting makes prefixes older, and older prefixes are evicted.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import msgspec

from treeplay.errors import InputError
from treeplay.experiments.plan.assumptions import OMISSIONS, assumptions
from treeplay.experiments.plan.corpus import KeptCorpus
from treeplay.experiments.plan.engine_sender import EngineSender
from treeplay.metrics.stats import ratio
from treeplay.replay.driver import Driver
from treeplay.replay.schedule.shapes.shape import Draw
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.supply import Supply, read_options
from treeplay.servers.dialects.sglang import add_server_info
from treeplay.settings import Settings
from treeplay.sim.engine import Engine
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.manifest import SCHEMA_VERSION, ServerFacts
from treeplay.store.plan import (
    COLLAPSE_LOSS,
    Curve,
    CurvePoint,
    Plan,
    PredictedHit,
    TierShares,
    short,
)
from treeplay.store.record import Record
from treeplay.store.state import Left, State
from treeplay.traces.model import Tree

UNLIMITED_TOKENS = 10**14
_ENGINE_MARGIN_TOKENS = 8  # a pool serves a context a little shorter than itself
_SIZES = 7
_SMALLEST_SIZE_FITS = 0.9  # of the traces
_SHOWN_SETTINGS = ("duration", "requests", "once", "time_scale", "seed", "max_context")
_SHOWN_ENGINE = ("dp_size", "page_size", "max_running_requests", "chunked_prefill_size")


@dataclass(frozen=True)
class HostTier:
    """A host tier, sized in device pools or in tokens. With neither, there is none."""

    ratio: float = 0.0
    tokens: int = 0

    @property
    def label(self) -> str:
        size = f"{self.ratio:g} x device" if self.ratio else short(self.tokens)
        return f"host tier of {size}" if self.ratio or self.tokens else "no host tier"


@dataclass(frozen=True)
class _Simulated:
    point: CurvePoint
    # The rest is known for an unlimited cache.
    peak_contexts: Sequence[int] = ()  # of the trees played
    footprint_tokens: float = 0.0  # all that the fullest rank cached
    inflation: float = 1.0  # a server's tokens for each of the trace's


class Planner:
    def __init__(
        self, settings: Settings, engine: EngineSettings, speed: Speed, template_tokens: int
    ) -> None:
        self._settings, self._speed, self._template_tokens = settings, speed, template_tokens
        self._engine = replace(engine, context_length=UNLIMITED_TOKENS)
        self._corpus = KeptCorpus(str(settings.trace), read_options(settings))
        self._skipped: dict[str, Left] = {}

    def plan(
        self,
        concs: Sequence[int],
        sizes: Sequence[int] | None,
        hosts: Sequence[HostTier],
        on_curve: Callable[[str], None] = lambda _: None,
    ) -> Plan:
        boundless = self._sized(UNLIMITED_TOKENS, HostTier())
        unlimited = {conc: self._run(conc, boundless) for conc in concs}
        sizes = sorted(set(sizes or self._automatic_sizes(list(unlimited.values()))))
        curves = []
        for host in hosts:
            for conc, best in unlimited.items():
                on_curve(f"simulating conc {conc}, {host.label}")
                points = [self._point(conc, self._sized(size, host), best) for size in sizes]
                bound = PredictedHit(best.point.rate, best.point.ideal)
                curves.append(Curve(conc, host.label, bound, *find_collapse(points, bound), points))
        return Plan(
            schema_version=SCHEMA_VERSION,
            trace=str(self._settings.trace),
            settings={name: getattr(self._settings, name) for name in _SHOWN_SETTINGS}
            | {name: getattr(self._engine, name) for name in _SHOWN_ENGINE}
            | asdict(self._speed),
            curves=curves,
            assumptions=assumptions(
                self._settings, self._engine, self._speed, self._template_tokens
            ),
            omissions=OMISSIONS,
            warnings=[
                f"{left.count} left out as {reason}: {left.examples[0]}"
                for reason, left in self._skipped.items()
            ],
        )

    def _sized(self, device_tokens: int, host: HostTier) -> EngineSettings:
        engine = replace(self._engine, max_total_tokens=device_tokens)
        pools = host.ratio or host.tokens / engine.max_total_num_tokens
        return replace(engine, enable_hierarchical_cache=bool(pools), hicache_ratio=pools)

    def _point(self, conc: int, engine: EngineSettings, unlimited: _Simulated) -> CurvePoint:
        never_evicts = engine.max_total_num_tokens >= unlimited.footprint_tokens
        outcome = unlimited if never_evicts else self._run(conc, engine, unlimited.inflation)
        sizes = {"device_tokens": engine.max_total_tokens, "host_tokens": engine.host_tokens}
        return msgspec.structs.replace(outcome.point, **sizes)

    def _run(self, conc: int, engine: EngineSettings, inflation: float = 1.0) -> _Simulated:
        context = server_facts(engine, self._speed).context_tokens or 1
        context = min(context, self._settings.max_context or context)
        sums: Counter[str] = Counter()
        trees = (tree for tree in self._corpus.trees() if isinstance(tree, Tree))
        is_limited = engine.max_total_tokens < UNLIMITED_TOKENS
        if is_limited and all(tree.peak_context > context for tree in trees):
            too_long = sum(isinstance(tree, Tree) for tree in self._corpus.trees())
            return _Simulated(_point(sums, too_long))
        settings = replace(self._settings, conc=conc, max_context=context)
        supply = Supply(settings, self._corpus, None)
        played: dict[str, Tree] = {}

        def draws() -> Iterator[Draw]:
            for lap, tree in supply.draws():
                played[tree.trace_id] = tree
                yield lap, tree

        # Prompts here have no chat template, so the pools shrink by the room that it would take.
        engine = replace(engine, max_total_tokens=round(engine.max_total_tokens / inflation))
        clock, state = VirtualClock(), State()
        driver = Driver(clock, settings, draws(), state)
        sender = EngineSender(driver, engine, self._speed, partial(_add, sums))
        clock.run(driver.run(sender))
        if state.problems:
            raise InputError(state.problems[0])
        too_long = supply.left_out.pop("too_long", Left()).count
        self._skipped |= supply.left_out
        point = _point(sums, too_long)
        if is_limited:
            return _Simulated(point)
        peaks = [tree.peak_context for tree in played.values()]
        footprint = max(rank.cache.peak_tokens for rank in sender.engine.ranks)
        footprint = max(footprint, max(peaks) + _ENGINE_MARGIN_TOKENS)
        inflation = 1 + self._template_tokens * _messages_per_token(played.values())
        return _Simulated(point, peaks, footprint * inflation, inflation)

    def _automatic_sizes(self, unlimited: list[_Simulated]) -> list[int]:
        """From a size that few traces are too long for, to one at which nothing is evicted."""
        peaks = sorted(peak for outcome in unlimited for peak in outcome.peak_contexts)
        low = max(peaks[int(len(peaks) * _SMALLEST_SIZE_FITS)], self._engine.page_size)
        high = max(2 * low, *(outcome.footprint_tokens for outcome in unlimited))
        return [_round_up(low * (high / low) ** (i / (_SIZES - 1))) for i in range(_SIZES)]


def server_facts(
    engine: EngineSettings, speed: Speed, version: str = "virtual", **flags: Any
) -> ServerFacts:
    facts = ServerFacts(model=engine.served_model_name)
    add_server_info(facts, Engine(VirtualClock(), engine, speed).describe(version, flags))
    return facts


def find_collapse(points: list[CurvePoint], unlimited: PredictedHit) -> tuple[int | None, str]:
    """The size below which COLLAPSE_LOSS of an unlimited cache's hits are lost, and its words.

    Each hit is taken against its own ideal, since a small device leaves the longest traces out.
    """
    losses = [
        (p.device_tokens, 1 - ((p.rate or 0) / p.ideal) / (unlimited.rate / unlimited.ideal))
        for p in points
        if p.ideal and unlimited.rate and unlimited.ideal
    ]
    if not losses:
        return None, "no hits to lose"
    if losses[-1][1] > COLLAPSE_LOSS:
        return None, f"above {short(losses[-1][0])}"
    for (large, held), (small, lost) in pairwise(reversed(losses)):
        if lost > COLLAPSE_LOSS:
            tokens = _round_up(large * (small / large) ** ((COLLAPSE_LOSS - held) / (lost - held)))
            tokens = min(tokens, large)
            return tokens, f"at {short(tokens)}"
    return None, f"not down to {short(losses[0][0])}"


def _messages_per_token(trees: Iterable[Tree]) -> float:
    """With one more for each prompt, since a template also opens the reply."""
    requests = [request for tree in trees for request in tree.requests]
    messages = sum(1 + len(r.text.transcript if r.text else r.layout.roles) for r in requests)
    return messages / max(sum(r.input_tokens for r in requests), 1)


def _add(sums: Counter[str], record: Record) -> None:
    """The requests that a run's prefix hit counts: measured, and answered."""
    if record.phase == "measure" and record.prompt_tokens:
        sums["requests"] += 1
        sums["prompt"] += record.prompt_tokens
        sums["ideal"] += record.ideal_tokens
        sums.update(record.cached_by_tier)


def _point(sums: Counter[str], too_long: int) -> CurvePoint:
    """Without its sizes."""
    prompt, device, host = sums["prompt"], sums["device"], sums["host"]
    rate, ideal = ratio(device + host, prompt), ratio(sums["ideal"], prompt)
    by_tier = TierShares(device / prompt, host / prompt) if prompt else None
    return CurvePoint(rate, ideal, 0, 0, by_tier, sums["requests"], too_long)


def _round_up(tokens: float) -> int:
    """To two digits."""
    unit: int = 10 ** max(int(math.log10(tokens)) - 1, 0)
    return math.ceil(tokens / unit) * unit
