"""The next run of `tune`: a first look, a run in full, or the winner's confirmation."""

from typing import NamedTuple

from treeplay.experiments.pace import Pace, seconds_of
from treeplay.experiments.strategies.tune.entries import Entry, is_out_of_memory
from treeplay.experiments.strategies.tune.prospects import prospects
from treeplay.experiments.strategies.tune.standings import TIE, Standings

LOOK, FULL, CONFIRM = "first look", "in full", "confirm"

_SHARE_FOR_LOOKS = 0.6  # of the budget
_LOOKS_BEFORE_A_FULL_RUN = 8
_KEPT_FULL_RUNS = 3
_MARGINAL = 0.9  # of a limit
_SAFE_FULL_RUNS = 5
_SLACK = 1.05


class Pick(NamedTuple):
    combination: int
    step: int
    purpose: str


def choose(standings: Standings, pace: Pace, short_s: float | None) -> Pick | None:
    """`short_s` is the window of a first look, if that is shorter."""
    look_s, full_s = _SLACK * pace.run_s(short_s), _SLACK * pace.run_s()
    look, contender = next(iter(looks_left(standings)), None), _contender(standings, pace)
    kept_s = full_s * (_KEPT_FULL_RUNS if short_s else 1)
    is_time_for_looks = _has_share_left(standings, pace) and pace.fits(look_s + kept_s)
    if look and is_time_for_looks and not (contender and _needs_a_full_run(standings)):
        return look
    if not (contender or look) and (shot := standings.long_shot()):
        contender = Pick(shot.combination, shot.step, FULL)
    # Once there is a leader, there must be time to confirm whichever entry beats it.
    leader = standings.leader
    confirm_s = full_s if leader else 0
    contender = contender if pace.fits(full_s + confirm_s) else None
    look = look if pace.fits(look_s + (full_s if short_s else 0) + confirm_s) else None
    if leader and not leader.fulls[1:]:
        may_miss = leader.strain > _MARGINAL and not pace.fits(kept_s + full_s)
        if may_miss or not (contender or look):
            return Pick(leader.combination, leader.step, CONFIRM)
    return contender or look


def _has_share_left(standings: Standings, pace: Pace) -> bool:
    looked_s = sum(seconds_of(run) for entry in standings.entries for run in entry.shorts)
    full_s = sum(seconds_of(run) for entry in standings.entries for run in entry.fulls)
    return looked_s < _SHARE_FOR_LOOKS * (looked_s + full_s + pace.left_s)


def _needs_a_full_run(standings: Standings) -> bool:
    """It shows how far the short ones can be believed."""
    tried = len({entry.combination for entry in standings.entries})
    return tried >= _LOOKS_BEFORE_A_FULL_RUN and not any(each.fulls for each in standings.entries)


def _contender(standings: Standings, pace: Pace) -> Pick | None:
    """When time is short and no run has passed in full, an answer matters more than the best."""
    failed = [entry for entry in standings.entries if entry.fulls and entry.step and entry.shorts]
    best = standings.likeliest(standings.contenders)
    if failed and not standings.leader and not pace.fits(_SAFE_FULL_RUNS * pace.run_s()):
        lowest = min(failed, key=lambda entry: (entry.step, entry.strain))
        below = [entry for entry in standings.contenders if entry.step < lowest.step]
        own = standings.of(lowest.combination)
        if not below and all(entry.step != lowest.step - 1 for entry in own):
            return Pick(lowest.combination, lowest.step - 1, FULL)
        best = standings.likeliest(below) or best
    return Pick(best.combination, best.step, FULL) if best else None


def looks_left(standings: Standings) -> list[Pick]:
    """One for each combination that has a load worth trying, the most promising first."""
    merits: dict[int, float] = {}
    for entry in standings.entries:
        merit = entry.output / max(entry.strain, 1) ** 0.5
        merits[entry.combination] = max(merit, merits.get(entry.combination, 0))
    promise, front = prospects(standings.combinations, merits), standings.front
    ranked = []
    for combination in range(len(standings.combinations)):
        own = standings.of(combination)
        if (step := _next_step(standings, own, front)) is not None:
            is_urgent = own and (not front or any(e not in standings.missed for e in own))
            ranked.append((bool(is_urgent), promise[combination], Pick(combination, step, LOOK)))
    return [choice for *_, choice in sorted(ranked, key=lambda each: each[:2], reverse=True)]


def _next_step(standings: Standings, own: list[Entry], front: Entry | None) -> int | None:
    """It starts at the best load so far, and moves in ever larger steps until it has a bracket."""
    steps = len(standings.loads)
    if not own:
        lowest = min((entry.step for entry in standings.entries if entry.has_begun), default=None)
        return front.step if front else steps // 2 if lowest is None else lowest
    if not any(entry.has_begun for entry in own):
        # A recipe may size its graphs by the load.
        may_fit = own[0].step and not own[1:] and is_out_of_memory(own[0].longest[0])
        return (min(front.step, own[0].step - 1) if front else 0) if may_fit else None
    missed = next((entry for entry in own if entry in standings.missed), None)
    met = [entry for entry in own if not missed or entry.step < missed.step]
    if met and missed and missed.step > met[-1].step + 1:
        return (met[-1].step + missed.step) // 2
    is_rising = not met[1:] or met[-1].output > TIE * met[-2].output
    if met and not missed and is_rising and met[-1].strain <= 1 and met[-1].step < steps - 1:
        return min(met[-1].step + 2 ** (len(met) - 1), steps - 1)
    if own[0].step and _may_gain_below(standings, own, front):
        return max(own[0].step - (1 if front else 2 ** (len(own) - 1)), 0)
    return None


def _may_gain_below(standings: Standings, own: list[Entry], front: Entry | None) -> bool:
    """Less load gives less output, unless the server was past its knee."""
    lowest = own[0]
    if not front or (lowest in standings.missed and lowest.output > TIE * front.output):
        return True
    others = [e.output * e.gpus for e in standings.entries if e.step == lowest.step - 1]
    if others:
        return max(others) / lowest.gpus > TIE * front.output
    return not own[1:] or own[1].output <= lowest.output
