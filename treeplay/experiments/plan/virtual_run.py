"""A whole run in virtual time, which leaves an ordinary run folder, marked as simulated."""

import time
from pathlib import Path
from typing import Any

import orjson

from treeplay.experiments.plan.engine_sender import Load
from treeplay.replay import provenance
from treeplay.replay.schedule.phases import WarmupTimeout
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.supply import Supply, read_options
from treeplay.servers.counters import read_sample
from treeplay.servers.facts import ServerFacts, add_sglang
from treeplay.servers.secrets import Secrets
from treeplay.settings import Settings
from treeplay.sim import prometheus
from treeplay.sim.engine import Engine
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.folder import FolderWriter, RunFolder
from treeplay.store.record import NS_PER_S
from treeplay.store.state import State
from treeplay.traces.corpus import Corpus

_SAMPLE_S = 5
_SOURCE = "simulator"


def server_facts(
    engine: EngineSettings, speed: Speed, version: str = "virtual", **flags: Any
) -> ServerFacts:
    facts = ServerFacts(model=engine.served_model_name)
    add_sglang(facts, Engine(VirtualClock(), engine, speed).describe(version, flags))
    return facts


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
    about = {
        "origin_unix": time.time(),
        "workload": supply.describe(None),
        "prompts": {"sized_by": "block ids", "tokenizer": None, "why": None},
    }
    folder = FolderWriter(out, provenance.manifest(settings, facts, Secrets(), None) | about)
    load = Load(settings, engine, speed, supply.draws(), folder.add_record)
    state = State(status="complete", window=load.window, left_out=supply.left_out)

    def sample(mark: str | None = None) -> None:
        pages = {_SOURCE: prometheus.render(load.engine)}
        loads = {_SOURCE: orjson.dumps({"loads": prometheus.loads(load.engine)}).decode()}
        folder.add_sample(read_sample(pages, {}, load.clock.now_ns(), mark, loads))
        load.ledger.chunk_gaps()  # frees the chunk times, whose gaps mean nothing here

    def each_second() -> None:
        if len(state.live_trees) <= load.clock.now_ns() // NS_PER_S:
            state.live_trees.append(len(load.scheduler.plays))
            if len(state.live_trees) % _SAMPLE_S == 0:
                sample()

    try:
        load.drive(load.phases.warm_up(), each_second)
        sample("start")
        load.drive(load.phases.measure(), each_second)
    except WarmupTimeout as error:
        state.status, state.problems = "aborted", [str(error)]
    load.finish()
    each_second()
    sample("end")
    state.now_ns, state.plays = load.clock.now_ns(), load.scheduler.plays_started
    folder.close(state)
    return RunFolder(out, state)
