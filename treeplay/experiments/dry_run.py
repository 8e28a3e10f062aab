"""A run against no server at all, in virtual time, to see what it would send."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from treeplay.replay.ledger import Flight, Ledger
from treeplay.replay.schedule.clock import to_ns
from treeplay.replay.schedule.phases import Phases
from treeplay.replay.schedule.scheduler import Dispatch, Scheduler
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.send.jobs import JobMaker
from treeplay.replay.send.messages import Ending, Job, Progress
from treeplay.replay.supply import Supply
from treeplay.servers.facts import ServerFacts
from treeplay.settings import Settings
from treeplay.store.record import Record
from treeplay.store.state import Window

REPLY_TOK_S = 50


@dataclass
class Rehearsal:
    plays: int
    totals: dict[str, dict[str, int]]  # by phase
    first_records: list[Record]
    first_job: Job


def rehearse(settings: Settings, supply: Supply, kept_records: int) -> Rehearsal:
    if settings.cache_salt is None:
        settings = replace(settings, cache_salt="dry run")
    clock, window = VirtualClock(), Window()
    ledger = Ledger(clock, settings.seed, window)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    records: list[Record] = []
    jobs: list[Job] = []

    def send(dispatch: Dispatch) -> None:
        flight = ledger.open(dispatch)
        record = flight.record
        totals[record.phase].update(
            requests=1,
            prompt_tokens=record.asked_prompt_tokens,
            shared_tokens=record.ideal_tokens,
            output_tokens=record.asked_output_tokens,
        )
        if not jobs:
            jobs.append(JobMaker(settings, ServerFacts(), ledger, "dry-run").make(flight))
        if len(records) < kept_records:
            records.append(record)
        takes_ns = to_ns(dispatch.output_tokens / REPLY_TOK_S)
        clock.call_at(clock.now_ns() + takes_ns, lambda: end(flight))

    def end(flight: Flight) -> None:
        ledger.close(Ending(Progress(flight.id, flight.record.sent_ns), clock.now_ns(), "ok"), 0)
        scheduler.note_ended(flight.dispatch, clock.now_ns())

    scheduler = Scheduler(clock, settings, supply.draws(), send)
    phases = Phases(scheduler, settings, window)
    for deadline_ns in itertools.chain(phases.warm_up(), phases.measure()):
        clock.run_until(lambda: scheduler.is_quiet, deadline_ns)
    by_phase = {phase: dict(counts) for phase, counts in totals.items()}
    return Rehearsal(scheduler.plays_started, by_phase, records, jobs[0])
