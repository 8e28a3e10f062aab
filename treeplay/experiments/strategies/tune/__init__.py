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
from treeplay.experiments.strategies.tune.ranking import CONFIRM, FULL, SCREEN, Entry, Ranking
from treeplay.metrics.run import Run
from treeplay.reports.slo import HOW_JUDGED
from treeplay.reports.text import figure
from treeplay.store.experiment import Candidate, Tuning

_SHORT_SHARE, _SHORTEST_S = 0.2, 5.0
_SHORTEST_WARMUP_S = 10.0
_USUAL_FULL_RUNS = 3
_STARTS_APART = 0.05


def short_of(duration: float | None) -> float | None:
    """Return the window of a screening run, if that would save much."""
    short = max(_SHORT_SHARE * (duration or 0), _SHORTEST_S)
    return short if duration and short <= duration / 2 else None


def warmup_of(short_duration: float | None) -> float:
    """A window opens on an idle server, and a short one would be over before the server is full."""
    return max(short_duration / 2, _SHORTEST_WARMUP_S) if short_duration else 0.0


class Tune(Struct, tag_field="kind", tag="tune"):
    varied: Varied
    loads: list[Load]  # from the lowest
    duration: float | None
    short_duration: float | None  # of a screening run; null if every run is of full length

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
        ranking = self._ranking(done)
        warmup = warmup_of(self.short_duration)
        screening_s = self.short_duration and self.short_duration + warmup
        if not (choice := ranking.choose(pace, screening_s)):
            return None
        values, load = ranking.combinations[choice.combination], self.loads[choice.load]
        name, is_screening = starts.numbered(done, values, load), choice.purpose == SCREEN
        screens = len(ranking.to_screen) - is_screening
        fulls = _USUAL_FULL_RUNS if is_screening else min(len(ranking.to_promote), _USUAL_FULL_RUNS)
        after_s = screens * pace.run_s(screening_s) + fulls * pace.run_s()
        if is_screening and self.short_duration:
            return NextRun(name, load, values, self.short_duration, SCREEN, after_s, warmup)
        return NextRun(name, load, values, None, FULL if is_screening else choice.purpose, after_s)

    def may_resume(self, earlier: object) -> bool:
        return True

    def answer(self, top: Path, done: list[Run], is_final: bool = True) -> Tuning:
        ranking = self._ranking(done)
        winner = ranking.confirmed or ranking.leader  # one run's better figure counts for less
        best = findings.candidate_of(ranking, winner, top) if winner else None
        is_finished = not ranking.choose(Pace(0, 0, is_known=False), self.short_duration)
        found = Tuning(
            **starts.envelope(top, done, self),
            finished=is_finished,
            starts=[starts.row_of(top, run, self._purpose(ranking, run)) for run in done],
            notes=list(self._notes(ranking, winner, done)),
            best=best,
            confirmed=bool(winner and winner.fulls[1:]),
            per_gpu=ranking.per_gpu,
            frontier=findings.frontier(ranking, top),
            dropped=findings.dropped(ranking, winner, top),
        )
        tried = len({entry.combination for entry in ranking.entries})
        count = len(ranking.combinations)
        cost = (
            f"Tried: {tried} of {count} combination{'s' * (count > 1)}, with "
            f"{starts.cost_text(done)}; the whole grid takes {count * len(self.loads)} in full."
        )
        starts.set_lead(found, [*self._verdict_lines(ranking, winner, best), cost])
        return found

    def _ranking(self, done: list[Run]) -> Ranking:
        return Ranking(combinations_of(self.varied), self.loads, self.duration, done)

    def _purpose(self, ranking: Ranking, run: Run) -> str:
        if any(run in entry.fulls[1:] for entry in ranking.entries):
            return CONFIRM
        return FULL if run.result.settings.duration == self.duration else SCREEN

    def _verdict_lines(
        self, ranking: Ranking, winner: Entry | None, best: Candidate | None
    ) -> list[str]:
        if not (winner and best):
            if ranking.entries and not any(e.longest[0].has_begun for e in ranking.entries):
                return [f"No winner: {ranking.entries[0].longest[0].reason}"]
            has_hope = ranking.to_promote or not ranking.entries
            why = "no run of full length is done" if has_hope else "nothing tried meets the SLO"
            return [f"No winner: {why}"]
        unit = "output tok/s" + (" per GPU" if ranking.per_gpu else "")
        outputs = " and ".join(figure(winner.output_in(run)) for run in winner.fulls)
        slo = ", within the SLO" if best.slo_met else ""
        sure = f"Confirmed: on a fresh start. Its runs in full gave {outputs}{slo}."
        unsure = "Not confirmed: it has had only one run in full."
        return [
            f"Best: {findings.title_of(best)}, with {figure(winner.output)} {unit}",
            sure if winner.fulls[1:] else unsure,
            f"Command: {best.command}",
        ]

    def _notes(self, ranking: Ranking, winner: Entry | None, done: list[Run]) -> Iterator[str]:
        results = [run.result for run in done if run.has_begun]
        if results and not ranking.per_gpu:
            yield "The number of GPUs is not known, so total output is compared; give --gpus."
        if len({result.server.gpus for result in results}) > 1 and results[0].settings.gpus:
            yield "The servers differ in their GPUs, yet --gpus gives all the same; leave it out."
        if not winner:
            return
        if not winner.fulls[-1].result.slo:
            yield "No --slo was given, so latency had no say."
        if self.loads[1:] and winner.load == len(self.loads) - 1:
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
        if any(each.slo and each.slo.met is False for each in results):
            yield f"{HOW_JUDGED} So a figure that missed it may be above the table's."
