"""`treeplay tune`: the combination and load with the most output per GPU that meets the SLO."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Load, Options
from treeplay.experiments.pace import Pace
from treeplay.experiments.serving import Varied, combinations_of
from treeplay.experiments.strategies import starts
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.tune import findings
from treeplay.experiments.strategies.tune.choice import CONFIRM, FULL, LOOK, choose, looks_left
from treeplay.experiments.strategies.tune.entries import Entry
from treeplay.experiments.strategies.tune.standings import Standings
from treeplay.metrics.run import Run
from treeplay.reports.text import figure
from treeplay.store.experiment import Candidate, Tuning

_SHORT_SHARE, _SHORTEST_S = 0.2, 5.0
_USUAL_FULL_RUNS = 3
_STARTS_APART = 0.05


def short_of(duration: float | None) -> float | None:
    """The window of a first look, if that would save much."""
    short = max(_SHORT_SHARE * (duration or 0), _SHORTEST_S)
    return short if duration and short <= duration / 2 else None


class Tune(Struct, tag_field="kind", tag="tune"):
    varied: Varied
    loads: list[Load]  # from the lowest
    duration: float | None
    short_duration: float | None  # of a first look; null if every run is of full length

    @classmethod
    def wanted_by(cls, options: Options) -> Self:
        if all(len(set(each)) > 1 for each in zip(*options.loads, strict=True)):
            raise InputError("tune searches one load; give several --conc or several --rate")
        if options.loads[0].rate and not options.first.slo:
            raise InputError("a server falls behind at any --rate that is too high; give --slo")
        varied = {name: list(dict.fromkeys(values)) for name, values in options.varied.items()}
        duration = options.first.duration
        return cls(varied, sorted(set(options.loads)), duration, short_of(duration))

    def next_run(self, options: Options, done: list[Run], pace: Pace) -> NextRun | None:
        standings = self._standings(done)
        if not (choice := choose(standings, pace, self.short_duration)):
            return None
        values, load = standings.combinations[choice.combination], self.loads[choice.step]
        looks = len(looks_left(standings)) - (choice.purpose == LOOK)
        fulls = _USUAL_FULL_RUNS if looks and self.short_duration else len(standings.contenders)
        after_s = looks * pace.run_s(self.short_duration)
        after_s += (min(fulls, _USUAL_FULL_RUNS) + (choice.purpose == LOOK)) * pace.run_s()
        duration = self.short_duration if choice.purpose == LOOK else None
        name = starts.numbered(done, values, load)
        return NextRun(name, load, values, duration, choice.purpose, after_s)

    def may_resume(self, earlier: object) -> bool:
        return True

    def answer(self, top: Path, done: list[Run], is_final: bool = True) -> Tuning:
        standings = self._standings(done)
        winner = findings.winner_of(standings)
        best = findings.candidate_of(standings, winner, top) if winner else None
        is_finished = not choose(standings, Pace(0, 0, is_known=False), self.short_duration)
        tried = len({entry.combination for entry in standings.entries})
        count = len(standings.combinations)
        lead = [
            *self._verdict_lines(standings, winner, best),
            f"Tried: {tried} of {count} combination{'s' * (count > 1)}, with "
            f"{starts.cost_text(done)}; the whole grid takes {count * len(self.loads)} in full.",
            *([] if is_finished else [starts.unfinished_text(None)]),
        ]
        return Tuning(
            **starts.envelope(top, done, self, lead),
            finished=is_finished,
            starts=[starts.row_of(top, run, self._purpose(standings, run)) for run in done],
            notes=list(self._notes(standings, winner, done)),
            best=best,
            confirmed=bool(winner and winner.fulls[1:]),
            per_gpu=standings.per_gpu,
            frontier=findings.frontier(standings, top),
            dropped=findings.dropped(standings, top),
        )

    def _standings(self, done: list[Run]) -> Standings:
        return Standings(combinations_of(self.varied), self.loads, self.duration, done)

    def _purpose(self, standings: Standings, run: Run) -> str:
        if any(run in entry.fulls[1:] for entry in standings.entries):
            return CONFIRM
        return FULL if run.result.settings.duration == self.duration else LOOK

    def _verdict_lines(
        self, standings: Standings, winner: Entry | None, best: Candidate | None
    ) -> list[str]:
        if not (winner and best):
            if standings.entries and not any(entry.has_begun for entry in standings.entries):
                return [f"No winner: {standings.entries[0].longest[0].reason}"]
            has_hope = standings.contenders or not standings.entries
            why = "no run of full length is done" if has_hope else "nothing tried meets the SLO"
            return [f"No winner: {why}"]
        unit = "output tok/s" + (" per GPU" if standings.per_gpu else "")
        outputs = " and ".join(figure(winner.output_in(run)) for run in winner.fulls)
        slo = ", within the SLO" if best.slo_met else ""
        sure = f"Confirmed: on a fresh start. Its runs in full gave {outputs}{slo}."
        unsure = "Not confirmed: it has had only one run in full."
        return [
            f"Best: {findings.title_of(best)}, with {figure(winner.output)} {unit}",
            sure if winner.fulls[1:] else unsure,
            f"Command: {best.command}",
        ]

    def _notes(self, standings: Standings, winner: Entry | None, done: list[Run]) -> Iterator[str]:
        results = [run.result for run in done if run.has_begun]
        if results and not standings.per_gpu:
            yield "The number of GPUs is not known, so total output is compared; give --gpus."
        if len({result.server.gpus for result in results}) > 1 and results[0].settings.gpus:
            yield "The servers differ in their GPUs, yet --gpus gives all the same; leave it out."
        if not winner:
            return
        if not winner.fulls[-1].result.slo:
            yield "No --slo was given, so latency had no say."
        if self.loads[1:] and winner.step == len(self.loads) - 1:
            yield "The best load is the highest that was given. A higher one may give more."
        for run in winner.lost:
            yield f"One more start of the winner does not count: {run.inconclusive or run.reason}"
        outputs = list(map(winner.output_in, winner.fulls))
        if (apart := max(outputs) / min(outputs) - 1) > _STARTS_APART:
            yield f"The winner's own runs differ by {apart:.0%}, so smaller margins mean little."
        result = winner.fulls[-1].result
        if result.server_metrics.counters.evicted_tokens == 0 and not result.settings.isl:
            yield (
                "The winner's cache never filled, even at full length. Under hours of load a "
                "larger cache may do better; lengthen --duration to see."
            )
