"""Play a run in virtual time, with no server, to show what it would send."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import orjson

from treeplay.errors import InputError
from treeplay.experiments import strategies
from treeplay.experiments.config import errors_from
from treeplay.experiments.grid import Grid
from treeplay.experiments.options import Load, Options
from treeplay.experiments.strategies.rows import GridPoint, launches_of
from treeplay.replay.driver import Driver, Sender
from treeplay.replay.sampling.sampler import TraceSampler, open_trace_set
from treeplay.replay.schedule.clock import to_ns
from treeplay.replay.schedule.phases import NO_WARMUP_TIMEOUT_S
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.send.jobs import JobMaker
from treeplay.replay.send.messages import Ending, Job, Progress
from treeplay.replay.tracking.tracker import TrackedRequest
from treeplay.servers.launch import command
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.codes import Code
from treeplay.store.manifest import ServerFacts
from treeplay.store.record import NS_PER_S, Record
from treeplay.store.state import State
from treeplay.traces.text import sizing
from treeplay.traces.text.prompt import Renderer
from treeplay.wire.apis import APIS

REPLY_TOK_S = 50
_MAX_LIVE_TREES = 100_000  # Without a limit, an uncapped open loop could fill the memory.
_SHOWN_REQUESTS = 12
_SHOWN_MESSAGES = 6
_SHOWN_CHARS = 70


class DueRequest(msgspec.Struct):
    at_s: float
    phase: str
    trace: str
    agent: str
    turn: int
    prompt: int = msgspec.field(name="in")
    shared: int
    out: int


class DryRun(msgspec.Struct):
    conc: int | None
    rate: float | None
    assumed_reply_tok_s: int
    plays: int
    totals: dict[str, Counter[str]]  # by phase
    left_out: dict[str, list[str]]  # examples of skipped traces, by reason
    left_out_count: int
    first_requests: list[DueRequest]
    first_body: dict[str, Any]
    warnings: list[str]  # the warnings about the traces that a real run would also give
    warning_codes: list[Code]
    row: str | None = None  # its row of a grid


class DryLaunch(msgspec.Struct):
    labels: dict[str, str]
    conc: int | None
    url: str
    command: str
    stop_command: str | None
    row: str | None  # its row of a grid
    duration_s: float | None  # the measurement window, unless a count of requests ends the run


class _CountingSender(Sender):
    """This sender counts each request, and ends it as if the reply came at REPLY_TOK_S."""

    def __init__(self, driver: Driver) -> None:
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.records: list[Record] = []
        self.first_job: Job | None = None
        self._driver = driver

    def send(self, tracked: TrackedRequest) -> None:
        driver = self._driver
        record = tracked.record
        if not driver.settings.conc and len(driver.scheduler.plays) > _MAX_LIVE_TREES:
            problem = f"over {_MAX_LIVE_TREES:,} sessions would be running at once"
            raise InputError(f"{problem}; lower --rate, or cap them with --conc")
        self.totals[record.phase].update(
            requests=1,
            prompt_tokens=record.asked_prompt_tokens,
            shared_tokens=record.ideal_tokens,
            output_tokens=record.asked_output_tokens,
        )
        if not self.records:
            jobs = JobMaker(driver.settings, ServerFacts(), "dry-run")
            self.first_job = jobs.make(tracked)
        if len(self.records) < _SHOWN_REQUESTS:
            self.records.append(record)
        ended_ns = record.sent_ns + to_ns(record.asked_output_tokens / REPLY_TOK_S)
        ending = Ending(Progress(tracked.id, record.sent_ns), ended_ns, "ok")
        driver.clock.call_at(ended_ns, lambda: driver.release(driver.tracker.close(ending)))


def dry_run(options: Options) -> list[DryRun]:
    """Play each load in virtual time, and return what it would send."""
    strategies.choose(options)  # This raises the errors that a real run would.
    points = []
    for row in options.rows:
        with errors_from(row.origin):
            points += _dry_run_of_row(row)
    return points


def _dry_run_of_row(options: Options) -> list[DryRun]:
    if options.first_settings.only_calibrates:  # The microbenchmarks depend on the server's speed.
        return []
    # The first trace must be read to learn whether it has recorded start times.
    provisional = options.settings(Load(None, options.loads[0].rate), has_recorded_times=True)
    trace_set = open_trace_set(provisional)
    first_tree = TraceSampler(provisional, trace_set, None).initial_trees[0][1]
    if first_tree.requests[0].text and not APIS[provisional.api].carries_messages:
        raise InputError(f"{provisional.trace} holds chat messages; leave out --api")
    has_recorded_times = first_tree.arrival_s is not None
    points = (options.settings(load, has_recorded_times) for load in options.loads)
    return [_simulate(each, TraceSampler(each, trace_set, None), options.row) for each in points]


def dry_launches(options: Options, played: list[DryRun]) -> list[DryLaunch]:
    """Return every server command that may be run, with its secrets redacted."""
    if options.experiment:
        strategies.choose_experiment(options)  # This raises the errors that a real one would.
    points = [GridPoint(options, *point) for point in options.points]
    launches = []
    for row, combination, load in launches_of(options) if isinstance(options, Grid) else points:
        settings = row.settings(load, has_recorded_times=True, combination=combination)
        if not settings.serve:
            continue
        if not load.conc:  # Only the trace says whether that means one session or an open loop.
            concs = (each.conc for each in played if (each.row or "") == row.row)
            settings = replace(settings, conc=next(concs, settings.conc))
        secrets = Secrets.of(row.first_settings, row.credentials)
        values = command.placeholder_values(settings)
        serve, stop = (
            text and command.display_command(text, values, settings, secrets)
            for text in (settings.serve, settings.serve_stop)
        )
        url = secrets.scrub(settings.url[0])
        launch = DryLaunch(
            combination, settings.conc, url, serve or "", stop, row.row or None, settings.duration
        )
        launches.append(launch)
    return launches


def _simulate(settings: Settings, sampler: TraceSampler, row: str) -> DryRun:
    salt = "dry run" if settings.cache_salt is None else settings.cache_salt
    clock = VirtualClock()
    state = State()
    dry_settings = replace(settings, cache_salt=salt, warmup_timeout=NO_WARMUP_TIMEOUT_S)
    driver = Driver(clock, dry_settings, sampler.sampled_trees(), state)
    sender = _CountingSender(driver)
    clock.run(driver.run(sender))
    if state.problems or not sender.first_job:
        raise InputError("; ".join(state.problems) or "no request is due; lengthen --duration")
    return DryRun(
        conc=settings.conc,
        rate=settings.rate,
        assumed_reply_tok_s=REPLY_TOK_S,
        plays=driver.scheduler.plays_started,
        totals=dict(sender.totals),
        left_out={reason: group.examples for reason, group in sampler.left_out.items()},
        left_out_count=sum(group.count for group in sampler.left_out.values()),
        first_requests=list(map(_due_request, sender.records)),
        first_body=Secrets().redact(_body(settings, sender.first_job)),
        warnings=[note.text for note in sampler.notes],
        warning_codes=[note.code for note in sampler.notes],
        row=row or None,
    )


def _due_request(record: Record) -> DueRequest:
    return DueRequest(
        at_s=round(record.sent_ns / NS_PER_S, 2),
        phase=record.phase,
        trace=record.trace,
        agent=record.agent_name,
        turn=record.turn,
        prompt=record.asked_prompt_tokens,
        shared=record.ideal_tokens,
        out=record.asked_output_tokens,
    )


def _body(settings: Settings, job: Job) -> dict[str, Any]:
    """Return the job's request body, shortened for display."""
    api = APIS[settings.api]
    if isinstance(job.prompt, bytes):
        prompt = job.prompt
    else:
        corpus = Path(settings.corpus).expanduser() if settings.corpus else None
        renderer = Renderer(
            sizing.pool_from_tokenizer(settings.seed, corpus, settings.tokenizer)
            if settings.tokenizer
            else sizing.pool_from_estimate(settings.seed, corpus)
        )
        prompt = b"".join(api.render(renderer, job.prompt))
    body: dict[str, Any] = orjson.loads(job.fields + prompt + b"}")
    if api.carries_messages:
        messages = body[api.prompt_key]
        if len(messages) > _SHOWN_MESSAGES:
            messages[_SHOWN_MESSAGES:] = [f"and {len(messages) - _SHOWN_MESSAGES} more"]
    return {name: _shortened(value) for name, value in body.items()}


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shortened(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    if isinstance(value, str) and len(value) > _SHOWN_CHARS:
        return f"{value[:_SHOWN_CHARS]}... ({len(value):,} characters)"
    return value
