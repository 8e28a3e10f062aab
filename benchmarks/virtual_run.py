"""Make a whole run in virtual time, which leaves an ordinary run folder, marked as simulated."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson

from treeplay.experiments.plan.engine_sender import EngineSender
from treeplay.experiments.plan.planner import server_facts
from treeplay.replay import provenance
from treeplay.replay.calibration.client import CalibrationReply
from treeplay.replay.calibration.procedure import Calibrator
from treeplay.replay.calibration.sizes import SizeLimits
from treeplay.replay.driver import Driver
from treeplay.replay.sampling.sampler import TraceSampler, read_options
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.servers.redaction.secrets import Secrets
from treeplay.servers.scraping.counters import read_sample
from treeplay.settings import Settings
from treeplay.sim import prometheus
from treeplay.sim.cache import block_prompt
from treeplay.sim.engine import Engine
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.folder import CALIBRATION, FolderWriter, RunFolder
from treeplay.store.manifest import PromptSizing
from treeplay.store.record import NS_PER_S
from treeplay.store.state import State
from treeplay.traces.trace_set import TraceSet

_CALIBRATION_CHUNK = 10  # tokens


class _SampledSender(EngineSender):
    """This sender also records the engine's counters, and the second in which each token came."""

    def __init__(self, driver, engine, speed, folder, startup_s):
        super().__init__(driver, engine, speed, folder.add_record)
        self.engine.startup_s = startup_s or self.engine.startup_s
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
        self.report_progress()
        live_trees = self.driver.state.live_trees
        if len(live_trees) <= self.clock.now_ns() // NS_PER_S:
            live_trees.append(len(self.driver.scheduler.plays))
            if len(live_trees) % (self.driver.settings.scrape_interval or 1) == 0:
                self.sample()

    def sample(self, mark=None):
        self._folder.add_sample(_sample(self.engine, mark))


def _sample(engine, mark=None):
    sides = {side.role: side for side in (engine, engine.prefill) if side}
    pages = {name: prometheus.render(side) for name, side in sides.items()}
    loads = {n: orjson.dumps({"loads": prometheus.loads(s)}).decode() for n, s in sides.items()}
    return read_sample(pages, {}, engine.clock.now_ns(), mark, loads)


class VirtualCalibrationClient:
    """This client sends a calibration's requests straight to an engine."""

    is_pinning = True

    def __init__(self, engine, speed):
        self.clock = VirtualClock()
        self.engine = Engine(self.clock, engine, speed)
        self.now_ns = self.clock.now_ns

    def cpu_ns(self):
        return 0

    async def counters(self):
        return _sample(self.engine)

    async def send_batch(self, requests, timeout_s):
        replies = [CalibrationReply(self.now_ns()) for _ in requests]
        sent = [self._submit(*each) for each in zip(requests, replies, strict=True)]
        waiting = list(sent)

        def have_ended():
            while waiting and waiting[-1].finish_reason:
                waiting.pop()
            return not waiting

        await self.clock.wait_until(have_ended, self.now_ns() + round(timeout_s * NS_PER_S))
        for req, reply in zip(sent, replies, strict=True):
            reply.is_cut_off = not req.finish_reason
            self.engine.abort(req)
        return replies

    def _submit(self, request, reply):
        def hear(req):
            if fresh := req.generated_tokens - (reply.output_tokens or 0):
                reply.times_ns.append(self.now_ns())
                reply.weights.append(fresh)
            reply.first_ns, reply.last_ns = reply.times_ns[0], reply.times_ns[-1]
            reply.prompt_tokens, reply.cached_tokens = req.prompt.tokens, req.cached_tokens
            reply.output_tokens = req.generated_tokens
            reply.verify_steps = req.steps if self.engine.speed.draft_tokens else None

        number, tail = request.tail
        runs = [(0, request.context), (number << 32, tail)][: 1 + bool(tail)]
        prompt = block_prompt((request.slot, request.marker_id), runs, 1, request.context + tail)
        key = f"slot-{request.slot}" if request.is_sticky else None
        rank = request.slot % len(self.engine.ranks) if self.is_pinning else None
        return self.engine.submit(prompt, request.output_tokens, hear, key, to_rank=rank)


def virtual_calibration(settings, engine, speed, facts=None, trees=()):
    client, found = (
        VirtualCalibrationClient(replace(engine, stream_interval=_CALIBRATION_CHUNK), speed),
        [],
    )
    facts = facts or server_facts(engine, speed)
    bounds = SizeLimits.of(facts, settings.conc, trees)

    async def calibrate():
        found.append(
            await Calibrator(client, bounds, facts.speculative, settings.calibrate_for).run()
        )

    client.clock.run(calibrate())
    return found[0]


def virtual_run(
    settings: Settings,
    engine: EngineSettings,
    speed: Speed,
    out: Path,
    trace_set: TraceSet | None = None,
    version: str = "virtual",
    flags: dict[str, Any] | None = None,
    startup_s: float | None = None,
) -> RunFolder:
    """Make a run, and return its folder. `flags` are only shown.

    Give a CachedTraceSet to parse `settings.trace` once for many runs.

    Runs with one `startup_s` pass for runs on one server process.
    """
    if trace_set is None and settings.trace:
        trace_set = TraceSet(settings.trace, read_options(settings))
    facts = server_facts(engine, speed, version, **flags or {})
    sampler = TraceSampler(settings, trace_set, facts.context_tokens)
    about = sampler.workload(None), PromptSizing("block ids")
    folder = FolderWriter(out, provenance.manifest(settings, Secrets(), facts, *about))
    if settings.calibrate:
        trees = [tree for _, tree in sampler.initial_trees]
        folder.add_file(CALIBRATION, virtual_calibration(settings, engine, speed, facts, trees))
    clock, state = VirtualClock(), State(left_out=sampler.left_out)
    driver = Driver(clock, settings, sampler.sampled_trees(), state)
    sender = _SampledSender(driver, engine, speed, folder, startup_s)
    clock.run(driver.run(sender))
    sender.tick()
    sender.sample("end")
    state.status = driver.stopped_as or "complete"
    state.now_ns, state.plays = clock.now_ns(), driver.scheduler.plays_started
    folder.close(state)
    return RunFolder(out, state)
