"""What `tune` found: its winner, the frontier, and why each of the others was dropped."""

import statistics
from collections.abc import Callable
from pathlib import Path

from treeplay.experiments.strategies.tune.ranking import (
    TIE,
    Entry,
    Ranking,
    slo_ratio_of,
)
from treeplay.reports.slo import miss_text
from treeplay.reports.text import figure
from treeplay.store.codes import Code, Notice
from treeplay.store.experiment import Candidate
from treeplay.store.result import Result

_UNTRIED = "not run: the time ran out"


def title_of(candidate: Candidate) -> str:
    terms = [f"{name}={value or 'none'}" for name, value in candidate.labels.items()]
    loads = {"rate": candidate.rate, "conc": candidate.conc}
    return ", ".join([*terms, *(f"{name} {load:g}" for name, load in loads.items() if load)])


def candidate_of(ranking: Ranking, entry: Entry, top: Path) -> Candidate:
    def mean(of: Callable[[Result], float | None]) -> float | None:
        known = [
            value for run in entry.longest if run.valid and (value := of(run.result)) is not None
        ]
        return statistics.mean(known) if known else None

    launch, load = entry.longest[-1].result.launch, ranking.loads[entry.load]
    has_slo = entry.longest[-1].result.settings.slo
    runs = sorted((*entry.screens, *entry.fulls, *entry.lost), key=lambda run: run.path)
    return Candidate(
        labels=ranking.combinations[entry.combination],
        conc=load.conc,
        rate=load.rate,
        runs=[str(run.path.relative_to(top)) for run in runs],
        is_short=not entry.fulls,
        screened_output=entry.screened_output or None,
        output_tok_s=mean(lambda result: result.output_tok_s),
        output_tok_s_per_gpu=mean(lambda result: result.per_gpu.output_tok_s),
        interactivity_p90_tok_s=mean(lambda result: result.interactivity_tok_s.p90),
        ttft_p90_ms=mean(lambda result: result.ttft_ms.p90),
        prefix_hit=mean(lambda result: result.prefix_hit.rate),
        slo_met=entry.slo_ratio <= 1 if has_slo and entry.longest[-1].has_begun else None,
        command=launch.command if launch else None,
    )


def dropped(ranking: Ranking, winner: Entry | None, top: Path) -> list[Candidate]:
    found = []
    for combination, labels in enumerate(ranking.combinations):
        if not (own := ranking.of(combination)):
            lost = ranking.only_lost.get(combination)
            why = lost and f"no time to try again after this: {lost.inconclusive or lost.reason}"
            found.append(
                Candidate(labels=labels, reason_code=Code.OUT_OF_TIME, reason=why or _UNTRIED)
            )
        for entry in (each for each in own.values() if each is not winner):
            found.append(candidate_of(ranking, entry, top))
            found[-1].reason_code, found[-1].reason = _why_dropped(ranking, entry, winner)
    return found


def frontier(ranking: Ranking, top: Path) -> list[Candidate]:
    """Of each entry's longest runs, from the most output to the least."""
    best_speed, found = 0.0, []
    for entry in sorted(ranking.entries, key=lambda entry: -entry.output):
        candidate = candidate_of(ranking, entry, top)
        if entry.output and (speed := candidate.interactivity_p90_tok_s or 0) > best_speed:
            best_speed = speed
            found.append(candidate)
    return found


def _why_dropped(ranking: Ranking, entry: Entry, winner: Entry | None) -> Notice:
    worst = max(entry.longest, key=slo_ratio_of)
    where = "in full" if entry.fulls else "in its screening run"
    if not worst.valid or worst.inconclusive:
        why = worst.inconclusive or worst.result.invalid_reasons[0]
        return Notice(worst.reason_code or Code.RUN_INVALID, why)
    if worst.result.slo and not entry.meets_slo:
        where = "when it was run again" if entry.fulls[1:] else where
        return Notice(Code.SLO_MISSED, f"missed the SLO {where}: {miss_text(worst.result.slo)}")
    if ranking.is_ruled_out(entry):
        return Notice(Code.SLO_MISSED, "its combination missed the SLO in full at a lower load")
    if not winner:
        return Notice(Code.OUT_OF_TIME, "the time ran out before its run in full")
    output = entry.output if entry.fulls else ranking.expected_output(entry)
    own = f"{figure(entry.output)} tok/s {where}"
    if output != entry.output:
        own += f", or {figure(output)} if it gains as the winner did,"
    figures = f"{own} against the winner's {figure(winner.output)} in full"
    if entry in ranking.to_promote or (entry.fulls and output > winner.output * (1 + TIE)):
        missing = "it was confirmed" if entry.fulls else "its run in full"
        return Notice(Code.OUT_OF_TIME, f"the time ran out before {missing}: {figures}")
    if not entry.fulls and output * (1 + entry.margin) > winner.output:
        return Notice(Code.BEATEN, f"not among the best that were promoted: {figures}")
    if output >= winner.output * (1 - TIE):
        return Notice(Code.BEATEN, f"no better, within {TIE:.0%}: {figures}")
    return Notice(Code.BEATEN, f"{1 - output / winner.output:.1%} less output: {figures}")
