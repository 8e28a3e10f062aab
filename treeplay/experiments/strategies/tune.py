"""`treeplay tune` finds the combination and load with the most output per GPU within the SLO.

The search is successive halving:

1. Screen each combination on short runs. It begins at the best load so far, moves up while it
   meets the SLO and gains output, and moves down while a lower load could still win.
2. Promote the best screened entries to full-length runs, until a quarter of them have had one or
   the rest are too far behind the leader. A short run may not fill the KV cache, so only a
   full-length run can win.
3. Confirm the leader with a second full-length run on a fresh launch. If it then misses the SLO,
   the next one takes its place.

The search assumes that more load never improves a latency. Every load gets its own launch, because
a script may derive server flags from the concurrency. Each choice depends only on the runs so far,
so a resumed search goes on as the original would have.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from msgspec import Struct

from treeplay.errors import InputError
from treeplay.experiments.options import Combination, Load, Options, Varied, combinations_of
from treeplay.experiments.strategies import launches
from treeplay.experiments.strategies.next_run import NextRun
from treeplay.experiments.strategies.timing import TimeBudget, wall_time_s
from treeplay.metrics.frontier import operating_point, sizing_of
from treeplay.metrics.run import Run
from treeplay.reports.experiment_tables import labels_text
from treeplay.reports.sizing import sizing_sentence
from treeplay.reports.slo import SLO_METHOD_NOTE, miss_text
from treeplay.reports.text import number_text
from treeplay.store.codes import Code, Notice
from treeplay.store.experiment import Candidate, Tuning
from treeplay.store.frontier import Sizing
from treeplay.store.result import Result

# These are the stored values of a launch's `purpose`.
_SCREEN, _FULL, _CONFIRM = "screening", "in full", "confirm"

_SCREENING_WINDOW_SHARE = 0.2  # the share of --duration that a screening run measures
_MIN_SCREENING_WINDOW_S = 5.0
_MIN_SCREENING_WARMUP_S = 10.0
_MAX_SCREENING_BUDGET_SHARE = 0.6
# Once there is a leader, promotion stops at this share of the entries, but not below this count.
_PROMOTED_SHARE = 0.25
_MIN_PROMOTED = 3
_TIE = 0.01  # Outputs that are closer than this differ only by the noise between launches.
_NOTABLE_SPREAD = 0.05  # The answer has a note if the winner's runs differ by more than this.
_TIME_SAFETY_FACTOR = 1.05
_TYPICAL_FULL_RUNS = 3  # This only feeds the estimate of the time left.
_GOLDEN_RATIO = 0.618  # Its multiples, modulo 1, spread evenly over a grid of any size.


def screening_window_s(duration_s: float | None) -> float | None:
    """Return the window of a screening run, or None if screening would not save half the time."""
    if not duration_s:
        return None
    window_s = max(_SCREENING_WINDOW_SHARE * duration_s, _MIN_SCREENING_WINDOW_S)
    return window_s if window_s <= duration_s / 2 else None


def screening_warmup_s(window_s: float | None) -> float:
    """Return the warm-up of a screening run, without which it would measure a filling server."""
    return max(window_s / 2, _MIN_SCREENING_WARMUP_S) if window_s else 0.0


class Choice(NamedTuple):
    combination_index: int
    load_index: int  # Loads are sorted from the lowest.
    purpose: str


@dataclass(eq=False)
class Entry:
    """An entry holds the runs of one combination at one load."""

    combination_index: int
    load_index: int
    per_gpu: bool
    screening_runs: list[Run] = field(default_factory=list)
    full_runs: list[Run] = field(default_factory=list)
    retried_runs: list[Run] = field(default_factory=list)  # These failed, and do not count.
    _is_retry_due: bool = False

    def add(self, run: Run, is_full: bool) -> None:
        """Add a run. A crash or an inconclusive run counts only if its retry ends that way too."""
        has_crashed = run.status in ("failed", "aborted") and not _is_out_of_memory(run)
        self._is_retry_due = bool(run.why_uninformative or has_crashed) and not self._is_retry_due
        if self._is_retry_due:
            self.retried_runs.append(run)
        elif is_full:
            self.full_runs.append(run)
        else:
            self.screening_runs.append(run)

    @property
    def runs(self) -> list[Run]:
        """Return the runs that the entry is judged by: the full-length ones, if it has any."""
        return self.full_runs or self.screening_runs

    @property
    def has_second_full_run(self) -> bool:
        return len(self.full_runs) > 1

    @property
    def output(self) -> float:
        return statistics.mean(map(self.output_in, self.runs))

    @property
    def screened_output(self) -> float | None:
        return self.output_in(self.screening_runs[-1]) if self.screening_runs else None

    @property
    def slo_ratio(self) -> float:
        return max(map(_slo_ratio, self.runs))

    @property
    def meets_slo(self) -> bool:
        return self.slo_ratio <= 1

    @property
    def margin(self) -> float:
        """Return the share by which a figure may be off by chance, given the count of requests."""
        return 2 / math.sqrt(max(self.runs[-1].result.requests.total, 1))

    @property
    def is_near_miss(self) -> bool:
        return not self.full_runs and 1 < self.slo_ratio <= 1 + self.margin

    @property
    def gpus(self) -> int:
        return (self.runs[0].result.per_gpu.gpus or 1) if self.per_gpu else 1

    def output_in(self, run: Run) -> float:
        """Return the run's output tok/s, per GPU if the GPU counts of all runs are known."""
        result = run.result
        if not run.valid or run.why_uninformative:
            return 0.0
        return (result.per_gpu.output_tok_s if self.per_gpu else result.output_tok_s) or 0.0


class Ranking:
    """A ranking orders the entries by output, and chooses the next run."""

    def __init__(
        self,
        combinations: Sequence[Combination],
        loads: Sequence[Load],
        full_duration_s: float | None,
        done: Sequence[Run],
    ) -> None:
        self.combinations = combinations
        self.loads = loads
        self.per_gpu = all(run.result.per_gpu.gpus for run in done if run.reached_server)
        entries: dict[tuple[int, int], Entry] = {}
        for run in done:
            settings = run.result.settings
            load = Load(settings.conc, settings.rate)
            if settings.vary in combinations and load in loads:
                key = combinations.index(settings.vary), loads.index(load)
                entry = entries.setdefault(key, Entry(*key, self.per_gpu))
                entry.add(run, is_full=settings.duration == full_duration_s)
        self.entries = [entry for entry in entries.values() if entry.runs]
        # By combination, this holds a failed run that has not been retried yet.
        self.awaiting_retry = {
            entry.combination_index: entry.retried_runs[-1]
            for entry in entries.values()
            if not entry.runs
        }
        remaining = (entry for entry in self.entries if not self.is_ruled_out(entry))
        self._ranked = sorted(remaining, key=lambda entry: -entry.output)
        self._within_slo = [entry for entry in self._ranked if entry.meets_slo]
        promoted = [entry for entry in self._within_slo if entry.full_runs]
        self.confirmed = next((entry for entry in promoted if entry.has_second_full_run), None)
        self.leader = promoted[0] if promoted else None
        if self.confirmed and promoted[0].output <= self.confirmed.output * (1 + _TIE):
            self.leader = self.confirmed

    def entries_of(self, combination_index: int) -> dict[int, Entry]:
        """Return a combination's entries by load index, from the lowest load."""
        entries = [entry for entry in self.entries if entry.combination_index == combination_index]
        entries.sort(key=lambda entry: entry.load_index)
        return {entry.load_index: entry for entry in entries}

    def is_ruled_out(self, entry: Entry) -> bool:
        """Return whether a screened entry's combination missed the SLO in full at a lower load."""
        if entry.full_runs:
            return False
        return any(
            other.load_index < entry.load_index and other.full_runs and not other.meets_slo
            for other in self.entries_of(entry.combination_index).values()
        )

    def expected_output(self, entry: Entry) -> float:
        """Return a screened entry's output, raised by the leader's full-to-screening ratio."""
        leader = self.leader
        gain = leader.output / leader.screened_output if leader and leader.screened_output else 1
        return entry.output * max(gain, 1)

    @property
    def to_promote(self) -> list[Entry]:
        """Return the screened entries that may beat the leader: the best, then SLO near misses."""
        max_promoted = max(_PROMOTED_SHARE * len(self.entries), _MIN_PROMOTED)
        promoted = [entry for entry in self.entries if entry.full_runs]
        if self.leader and len(promoted) >= max_promoted:
            return []
        output_to_beat = self.leader.output if self.leader else 0
        near_misses = [entry for entry in self._ranked if entry.is_near_miss]
        screened = [entry for entry in (*self._within_slo, *near_misses) if not entry.full_runs]
        return [
            entry
            for entry in screened
            if self.expected_output(entry) * (1 + entry.margin) > output_to_beat
        ]

    @property
    def to_screen(self) -> list[Choice]:
        """Return each combination's next screening run, the most promising first.

        The budget may not reach them all. The sorts below are stable, so the last has priority.
        """
        count = len(self.combinations)
        # Combinations that are otherwise equal are spread over the grid, from its middle.
        order = sorted(range(count), key=lambda index: (index - count // 2) * _GOLDEN_RATIO % 1)
        # Combinations that share more values with the best entry go earlier.
        nearest_to_slo = min(self.entries, key=lambda entry: entry.slo_ratio, default=None)
        best = self._within_slo[0] if self._within_slo else nearest_to_slo
        if best and best.output:
            best_values = self.combinations[best.combination_index].items()
            order.sort(key=lambda index: len(best_values - self.combinations[index].items()))
        # A combination that has begun is finished before another begins.
        order.sort(key=lambda index: not self.entries_of(index))
        choices = []
        for index in order:
            load_index = self._next_load_index(index)
            if load_index is not None:
                choices.append(Choice(index, load_index, _SCREEN))
        return choices

    def choose(self, budget: TimeBudget, screening_s: float | None) -> Choice | None:
        """Choose the next run. `screening_s` is None if every run is of full length."""
        screening_run_s = _TIME_SAFETY_FACTOR * budget.run_s(screening_s)
        full_run_s = _TIME_SAFETY_FACTOR * budget.run_s()
        screening = next(iter(self.to_screen), None)
        promotion = next(iter(self.to_promote), None)

        # Screening must leave time for the winner's full-length run and for its confirmation.
        reserved_s = 2 * full_run_s if screening_s and self._within_slo else full_run_s
        can_promote = promotion and promotion.meets_slo
        may_screen = self._has_screening_time(budget) or not can_promote
        if screening and may_screen and budget.fits(screening_run_s + reserved_s):
            return screening

        is_last_chance = not self.leader and not budget.fits(2 * full_run_s)
        if promotion and is_last_chance:  # Prefer the entry that is likeliest to meet the SLO.
            promotion = min(self.to_promote, key=lambda entry: entry.slo_ratio)
        needed_s = 2 * full_run_s if self.leader else budget.run_s()
        if promotion and budget.fits(needed_s):
            return Choice(promotion.combination_index, promotion.load_index, _FULL)

        if self.leader and self.leader is not self.confirmed:
            return Choice(self.leader.combination_index, self.leader.load_index, _CONFIRM)
        return None if self.entries else screening

    def _has_screening_time(self, budget: TimeBudget) -> bool:
        """Return whether screening has used less than its share of the budget."""
        screening_s = sum(wall_time_s(run) for e in self.entries for run in e.screening_runs)
        full_s = sum(wall_time_s(run) for e in self.entries for run in e.full_runs)
        return screening_s < _MAX_SCREENING_BUDGET_SHARE * (screening_s + full_s + budget.left_s)

    def _next_load_index(self, combination_index: int) -> int | None:
        """Return the load at which to screen the combination next, or None if it is finished."""
        entries = self.entries_of(combination_index)
        overall_best = self._within_slo[0] if self._within_slo else None
        if not entries:
            if overall_best:
                return overall_best.load_index
            tried = [entry.load_index for entry in self.entries if entry.runs[0].reached_server]
            return min(tried, default=len(self.loads) // 2)

        lowest = entries[min(entries)]
        below = lowest.load_index - 1
        if not any(run.reached_server for entry in entries.values() for run in entry.runs):
            # A script may size its CUDA graphs by the load, so a lower load may fit in memory.
            may_fit = len(entries) == 1 and _is_out_of_memory(lowest.runs[0])
            return below if below >= 0 and may_fit else None

        within_slo = (e for e in self._within_slo if e.combination_index == combination_index)
        best = next(within_slo, None)
        if best:
            above = best.load_index + 1
            if above < len(self.loads) and above not in entries:
                return above
        # Less load gives less output, unless there are fewer GPUs or the server was past its knee.
        may_win = (
            not overall_best
            or overall_best is best
            or below >= overall_best.load_index
            or lowest.gpus < overall_best.gpus
        )
        return below if below >= 0 and may_win and best in (None, lowest) else None


def _slo_ratio(run: Run) -> float:
    """Return the run's worst ratio of a figure to its SLO limit. Up to 1, the SLO is met."""
    if not run.valid or run.why_uninformative:
        return math.inf
    limits = run.result.slo.limits if run.result.slo else {}
    ratios = [0.0]
    for name, check in limits.items():
        if not check.value or check.met is None:
            return math.inf
        ratio = check.value / check.limit if name.endswith("_ms") else check.limit / check.value
        # `met` has the last word, so the ratio is moved to its side of 1.
        ratios.append(min(ratio, 1) if check.met else max(ratio, math.nextafter(1, 2)))
    return max(ratios)


def _is_out_of_memory(run: Run) -> bool:
    return bool(run.result.launch and run.result.launch.out_of_memory)


class Tune(Struct, tag_field="kind", tag="tune"):
    varied: Varied
    loads: list[Load]  # sorted from the lowest
    duration: float | None
    short_duration: float | None  # a screening run's window; null if every run is of full length

    @classmethod
    def from_options(cls, options: Options) -> Self:
        concs = {load.conc for load in options.loads}
        rates = {load.rate for load in options.loads}
        if len(concs) > 1 and len(rates) > 1:
            raise InputError("tune searches one load; give several --conc or several --rate")
        if options.loads[0].rate and not options.first_settings.slo:
            raise InputError("tune needs an SLO to tell when a --rate is too high; give --slo")
        varied = {name: list(dict.fromkeys(values)) for name, values in options.varied.items()}
        duration_s = options.first_settings.duration
        return cls(varied, sorted(set(options.loads)), duration_s, screening_window_s(duration_s))

    def next_run(self, options: Options, done: list[Run], budget: TimeBudget) -> NextRun | None:
        ranking = self._ranking(done)
        warmup_s = screening_warmup_s(self.short_duration)
        screening_s = self.short_duration + warmup_s if self.short_duration else None
        choice = ranking.choose(budget, screening_s)
        if not choice:
            return None
        combination = ranking.combinations[choice.combination_index]
        load = self.loads[choice.load_index]
        name = launches.next_folder_name(done, combination, load)

        is_screening = choice.purpose == _SCREEN
        screenings_left = len(ranking.to_screen)
        full_runs_left = _TYPICAL_FULL_RUNS
        if is_screening:
            screenings_left -= 1
        else:
            full_runs_left = min(len(ranking.to_promote), full_runs_left)
        later_runs_s = screenings_left * budget.run_s(screening_s) + full_runs_left * budget.run_s()

        if is_screening and self.short_duration:
            window_s = self.short_duration
            return NextRun(name, load, combination, window_s, _SCREEN, later_runs_s, warmup_s)
        purpose = _FULL if is_screening else choice.purpose
        return NextRun(name, load, combination, purpose=purpose, later_runs_s=later_runs_s)

    def may_resume(self, earlier: object) -> bool:
        return True

    def answer(self, top: Path, done: list[Run], is_final: bool = True) -> Tuning:
        ranking = self._ranking(done)
        winner = ranking.confirmed or ranking.leader  # Two runs outweigh one with more output.
        best = _candidate(ranking, winner, top) if winner else None
        unlimited = TimeBudget(window_s=0, overhead_s=0, is_measured=False)
        answer = Tuning(
            **launches.common_fields(top, done, self),
            finished=not ranking.choose(unlimited, self.short_duration),
            starts=[launches.launch_row(top, run, self._purpose(ranking, run)) for run in done],
            notes=list(_notes(ranking, winner, done)),
            best=best,
            confirmed=bool(winner and winner.has_second_full_run),
            per_gpu=ranking.per_gpu,
            frontier=_pareto_frontier(ranking, top),
            dropped=_dropped(ranking, winner, top),
        )
        if winner and best:
            lines = _winner_lines(winner, best)
            answer.sizing = _sizing(best, answer.dropped)
            if answer.sizing:
                lines.append(f"Sizing: {sizing_sentence(answer.sizing)}")
        else:
            lines = [f"No winner: {_no_winner_reason(ranking)}"]
        launches.set_lead(answer, [*lines, _cost_line(ranking, done)])
        return answer

    def _ranking(self, done: list[Run]) -> Ranking:
        return Ranking(combinations_of(self.varied), self.loads, self.duration, done)

    def _purpose(self, ranking: Ranking, run: Run) -> str:
        if any(run in entry.full_runs[1:] for entry in ranking.entries):
            return _CONFIRM
        return _FULL if run.result.settings.duration == self.duration else _SCREEN


def _candidate(ranking: Ranking, entry: Entry, top: Path) -> Candidate:
    """Return the entry in the form that tune.json stores."""

    def mean(figure_of: Callable[[Result], float | None]) -> float | None:
        figures = [figure_of(run.result) for run in entry.runs if run.valid]
        known = [value for value in figures if value is not None]
        return statistics.mean(known) if known else None

    last = entry.runs[-1]
    load = ranking.loads[entry.load_index]
    runs = (*entry.screening_runs, *entry.full_runs, *entry.retried_runs)
    figures = operating_point(entry.runs)
    figures.run = str(last.path.relative_to(top))
    return Candidate(
        labels=ranking.combinations[entry.combination_index],
        conc=load.conc,
        rate=load.rate,
        runs=[str(path.relative_to(top)) for path in sorted(run.path for run in runs)],
        is_short=not entry.full_runs,
        screened_output=entry.screened_output or None,
        output_tok_s=mean(lambda result: result.output_tok_s),
        output_tok_s_per_gpu=mean(lambda result: result.per_gpu.output_tok_s),
        interactivity_p90_tok_s=mean(lambda result: result.interactivity_tok_s.p90),
        ttft_p90_ms=mean(lambda result: result.ttft_ms.p90),
        prefix_hit=mean(lambda result: result.prefix_hit.rate),
        slo_met=entry.meets_slo if last.result.settings.slo and last.reached_server else None,
        figures=figures,
        command=last.result.launch.command if last.result.launch else None,
    )


def _sizing(best: Candidate, dropped: list[Candidate]) -> Sizing | None:
    """Size the winning combination. A screening run counts only if it missed the SLO."""
    own = [candidate for candidate in (best, *dropped) if candidate.labels == best.labels]
    judged = [c.figures for c in own if c.figures and not (c.is_short and c.slo_met)]
    return sizing_of(labels_text(best.labels), judged)


def _pareto_frontier(ranking: Ranking, top: Path) -> list[Candidate]:
    """Return the entries that none beats on both output and tok/s per user, most output first."""
    frontier = []
    best_user_tok_s = 0.0
    for entry in sorted(ranking.entries, key=lambda entry: -entry.output):
        candidate = _candidate(ranking, entry, top)
        user_tok_s = candidate.interactivity_p90_tok_s or 0
        if entry.output and user_tok_s > best_user_tok_s:
            best_user_tok_s = user_tok_s
            frontier.append(candidate)
    return frontier


def _dropped(ranking: Ranking, winner: Entry | None, top: Path) -> list[Candidate]:
    """Return every entry but the winner, and every untried combination, each with its reason."""
    dropped = []
    for index, labels in enumerate(ranking.combinations):
        entries = ranking.entries_of(index)
        if not entries:
            reason = "not run: the time ran out"
            if failed := ranking.awaiting_retry.get(index):
                reason = (
                    f"no time to try again after this: {failed.why_uninformative or failed.reason}"
                )
            dropped.append(Candidate(labels=labels, reason_code=Code.OUT_OF_TIME, reason=reason))
        for entry in entries.values():
            if entry is not winner:
                candidate = _candidate(ranking, entry, top)
                candidate.reason_code, candidate.reason = _drop_reason(ranking, entry, winner)
                dropped.append(candidate)
    return dropped


def _drop_reason(ranking: Ranking, entry: Entry, winner: Entry | None) -> Notice:
    worst = max(entry.runs, key=_slo_ratio)
    stage = "at full length" if entry.full_runs else "in its screening run"
    if not worst.valid or worst.why_uninformative:
        problem = worst.why_uninformative or worst.result.invalid_reasons[0]
        return Notice(worst.reason_code or Code.RUN_INVALID, problem)
    if worst.result.slo and not entry.meets_slo:
        if entry.has_second_full_run:
            stage = "when it was run again"
        return Notice(Code.SLO_MISSED, f"missed the SLO {stage}: {miss_text(worst.result.slo)}")
    if ranking.is_ruled_out(entry):
        problem = "its combination missed the SLO in a full-length run at a lower load"
        return Notice(Code.SLO_MISSED, problem)
    if not winner:
        return Notice(Code.OUT_OF_TIME, "the time ran out before its full-length run")

    output = entry.output if entry.full_runs else ranking.expected_output(entry)
    figures = f"{number_text(entry.output)} tok/s {stage}"
    if output != entry.output:
        figures += f", or {number_text(output)} if it gains as much as the winner did,"
    figures += f" against the winner's {number_text(winner.output)} at full length"
    is_ahead = entry.full_runs and output > winner.output * (1 + _TIE)
    if entry in ranking.to_promote or is_ahead:
        missing = "it was confirmed" if entry.full_runs else "its full-length run"
        return Notice(Code.OUT_OF_TIME, f"the time ran out before {missing}: {figures}")
    if not entry.full_runs and output * (1 + entry.margin) > winner.output:
        return Notice(Code.BEATEN, f"ranked too low for a full-length run: {figures}")
    if output >= winner.output * (1 - _TIE):
        return Notice(Code.BEATEN, f"no better, within {_TIE:.0%}: {figures}")
    return Notice(Code.BEATEN, f"{1 - output / winner.output:.1%} less output: {figures}")


def _winner_lines(winner: Entry, best: Candidate) -> list[str]:
    terms = [f"{name}={value or 'none'}" for name, value in best.labels.items()]
    if best.rate:
        terms.append(f"rate {best.rate:g}")
    if best.conc:
        terms.append(f"conc {best.conc:g}")
    unit = "output tok/s per GPU" if winner.per_gpu else "output tok/s"
    confirmation = "Not confirmed: it has had only one full-length run."
    if winner.has_second_full_run:
        outputs = " and ".join(number_text(winner.output_in(run)) for run in winner.full_runs)
        slo = ", within the SLO" if best.slo_met else ""
        confirmation = f"Confirmed: on a fresh launch. Its full-length runs gave {outputs}{slo}."
    return [
        f"Best: {', '.join(terms)}, with {number_text(winner.output)} {unit}",
        confirmation,
        f"Command: {best.command}",
    ]


def _no_winner_reason(ranking: Ranking) -> str | None:
    entries = ranking.entries
    if entries and not any(entry.runs[0].reached_server for entry in entries):
        return entries[0].runs[0].reason
    if ranking.to_promote or not entries:
        return "no full-length run has finished"
    return "nothing tried meets the SLO"


def _cost_line(ranking: Ranking, done: list[Run]) -> str:
    tried = len({entry.combination_index for entry in ranking.entries})
    count = len(ranking.combinations)
    noun = "combinations" if count > 1 else "combination"
    grid_size = count * len(ranking.loads)
    return (
        f"Tried: {tried} of {count} {noun}, with {launches.cost_text(done)}; "
        f"the whole grid would take {grid_size} at full length."
    )


def _notes(ranking: Ranking, winner: Entry | None, done: list[Run]) -> Iterator[str]:
    results = [run.result for run in done if run.reached_server]
    if results and not ranking.per_gpu:
        yield "The number of GPUs is not known, so total output is compared; give --gpus."
    if len({result.server.gpus for result in results}) > 1 and results[0].settings.gpus:
        yield "The servers have different GPU counts, but --gpus sets one for all; leave it out."
    if not winner:
        return
    last = winner.full_runs[-1].result
    if not last.slo:
        yield "No --slo was given, so latency did not affect the choice."
    if len(ranking.loads) > 1 and winner.load_index == len(ranking.loads) - 1:
        yield "The best load is the highest that was given. A higher one may give more."
    for run in winner.retried_runs:
        yield f"One launch of the winner was not counted: {run.why_uninformative or run.reason}"
    outputs = list(map(winner.output_in, winner.full_runs))
    spread = max(outputs) / min(outputs) - 1
    if spread > _NOTABLE_SPREAD:
        yield f"The winner's own runs differ by {spread:.0%}, so smaller margins mean little."
    if last.server_metrics.counters.evicted_tokens == 0 and not last.settings.isl:
        yield (
            "The winner's cache never filled, even at full length. Under hours of load a "
            "larger cache may do better; lengthen --duration to see."
        )
    if any(result.slo and result.slo.met is False for result in results):
        yield f"{SLO_METHOD_NOTE} A figure that missed the SLO may thus exceed that in the table."
