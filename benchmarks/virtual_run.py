"""A whole run in virtual time, which leaves an ordinary run folder, marked as simulated."""

from pathlib import Path
from typing import Any

import orjson

from treeplay.experiments.plan.engine_sender import EngineSender
from treeplay.experiments.plan.planner import server_facts
from treeplay.replay import provenance
from treeplay.replay.driver import Driver
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.supply import Supply, read_options
from treeplay.servers.counters import read_sample
from treeplay.servers.secrets import Secrets
from treeplay.settings import Settings
from treeplay.sim import prometheus
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.folder import FolderWriter, RunFolder
from treeplay.store.manifest import Prompts
from treeplay.store.record import NS_PER_S
from treeplay.store.state import State
from treeplay.traces.corpus import Corpus

_SAMPLE_S = 5
_SOURCE = "simulator"


class _SampledSender(EngineSender):
    """Also records tokens in the second in which they came, and the engine's counters."""

    def __init__(self, driver, engine, speed, folder):
        super().__init__(driver, engine, speed, folder.add_record)
        self._folder = folder
        self._alarm = self.clock.call_at(NS_PER_S, self.tick)

    async def open_window(self):
        self.tick()  # from here on, at the window's own seconds
        self.sample("start")

    async def close_window(self):
        self.tick()

    def tick(self):
        self._alarm.cancel()
        self._alarm = self.clock.call_at(self.clock.now_ns() + NS_PER_S, self.tick)
        self.note_progress()
        live_trees = self.driver.state.live_trees
        if len(live_trees) <= self.clock.now_ns() // NS_PER_S:
            live_trees.append(len(self.driver.scheduler.plays))
            if len(live_trees) % _SAMPLE_S == 0:
                self.sample()

    def sample(self, mark=None):
        pages = {_SOURCE: prometheus.render(self.engine)}
        loads = {_SOURCE: orjson.dumps({"loads": prometheus.loads(self.engine)}).decode()}
        self._folder.add_sample(read_sample(pages, {}, self.clock.now_ns(), mark, loads))


def virtual_run(
    settings: Settings,
    engine: EngineSettings,
    speed: Speed,
    out: Path,
    corpus: Corpus | None = None,
    version: str = "virtual",
    flags: dict[str, Any] | None = None,
) -> RunFolder:
    """Give a KeptCorpus to parse `settings.trace` once for many runs. `flags` are only shown."""
    if corpus is None and settings.trace:
        corpus = Corpus(settings.trace, read_options(settings))
    facts = server_facts(engine, speed, version, **flags or {})
    supply = Supply(settings, corpus, facts.context_tokens)
    about = supply.workload(None), Prompts("block ids")
    folder = FolderWriter(out, provenance.manifest(settings, Secrets(), facts, *about))
    clock, state = VirtualClock(), State(left_out=supply.left_out)
    driver = Driver(clock, settings, supply.draws(), state)
    sender = _SampledSender(driver, engine, speed, folder)
    clock.run(driver.run(sender))
    sender.tick()
    sender.sample("end")
    state.status = driver.stopped_as or "complete"
    state.now_ns, state.plays = clock.now_ns(), driver.scheduler.plays_started
    folder.close(state)
    return RunFolder(out, state)
