"""A run against no server at all, in virtual time, to see what it would send."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from treeplay.errors import InputError
from treeplay.replay.driver import Driver
from treeplay.replay.ledger import Flight
from treeplay.replay.schedule.clock import to_ns
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.send.jobs import JobMaker
from treeplay.replay.send.messages import Ending, Job, Progress
from treeplay.replay.supply import Supply
from treeplay.servers.facts import ServerFacts
from treeplay.settings import Settings
from treeplay.store.record import Record
from treeplay.store.state import State

REPLY_TOK_S = 50


@dataclass
class Rehearsal:
    plays: int
    totals: dict[str, dict[str, int]]  # by phase
    first_records: list[Record]
    first_job: Job


class _Tally:
    """The sender of a dry run: it counts each request, and ends it after a likely time."""

    def __init__(self, driver: Driver, kept_records: int) -> None:
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.records: list[Record] = []
        self.first_job: Job | None = None
        self._driver, self._kept_records = driver, kept_records

    def send(self, flight: Flight) -> None:
        driver, record = self._driver, flight.record
        self.totals[record.phase].update(
            requests=1,
            prompt_tokens=record.asked_prompt_tokens,
            shared_tokens=record.ideal_tokens,
            output_tokens=record.asked_output_tokens,
        )
        if not self.records:
            jobs = JobMaker(driver.settings, ServerFacts(), "dry-run")
            self.first_job = jobs.make(flight)
        if len(self.records) < self._kept_records:
            self.records.append(record)
        ended_ns = record.sent_ns + to_ns(record.asked_output_tokens / REPLY_TOK_S)
        ending = Ending(Progress(flight.id, record.sent_ns), ended_ns, "ok")
        driver.clock.call_at(ended_ns, lambda: driver.release(driver.ledger.close(ending)))

    async def open_window(self) -> None:
        """Nothing is measured."""

    close_window = cancel_rest = open_window


def rehearse(settings: Settings, supply: Supply, kept_records: int) -> Rehearsal:
    salt = "dry run" if settings.cache_salt is None else settings.cache_salt
    clock, state = VirtualClock(), State()
    # The assumed speed of replies must not end the warm-up.
    driver = Driver(
        clock, replace(settings, cache_salt=salt, warmup_timeout=1e9), supply.draws(), state
    )
    tally = _Tally(driver, kept_records)
    clock.run(driver.run(tally))
    if state.problems or not tally.first_job:
        raise InputError("; ".join(state.problems) or "no request is due; lengthen --duration")
    by_phase = {phase: dict(counts) for phase, counts in tally.totals.items()}
    return Rehearsal(driver.scheduler.plays_started, by_phase, tally.records, tally.first_job)
