"""The speed of a simulated run, by the code that gives a real run's result."""

from collections.abc import Iterator

from treeplay.metrics.stats import describe, ratio
from treeplay.metrics.table import Floats, Table
from treeplay.settings import Settings
from treeplay.sim.engine import Engine
from treeplay.store.folder import RunFolder
from treeplay.store.manifest import (
    SCHEMA_VERSION,
    Manifest,
    Prompts,
    ServerFacts,
    Versions,
    Workload,
)
from treeplay.store.plan import Latency, PredictedSpeed
from treeplay.store.record import Record
from treeplay.store.state import State


class _UnsavedFolder(RunFolder):
    """As much of a run folder as a Table reads."""

    def __init__(self, settings: Settings, state: State, records: list[Record]) -> None:
        self.state, self._records = state, records
        self.manifest = Manifest(
            schema_version=SCHEMA_VERSION,
            treeplay=Versions("", ""),
            simulated=True,
            labels={},
            settings=settings,
            server=ServerFacts(),
            origin_unix=0,
            workload=Workload(),
            prompts=Prompts(),
        )

    def records(self) -> Iterator[list[Record]]:
        yield self._records


def predicted_speed(
    settings: Settings, state: State, records: list[Record], engine: Engine
) -> PredictedSpeed:
    table = Table(_UnsavedFolder(settings, state, records))
    sums = [rank.step_sums for rank in engine.ranks]
    return PredictedSpeed(
        output_tok_s=ratio(table.output.tokens, table.seconds),
        ttft_ms=_latency(table.ttft_ms()),
        tpot_ms=_latency(table.tpot_ms()),
        mean_batch=ratio(sum(each.batch for each in sums), sum(each.steps for each in sums)),
        mean_prompt_tokens=describe(table["prompt_tokens"][table.measured]).mean,
    )


def _latency(values_ms: Floats) -> Latency:
    stats = describe(values_ms)
    return Latency(stats.mean, stats.p50, stats.p90)
