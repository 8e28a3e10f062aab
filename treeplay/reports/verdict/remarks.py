"""The sentence for each remark of a verdict."""

from treeplay.reports.verdict.words import listed, lower
from treeplay.store.comparison import Remark, Topic
from treeplay.verdict.constants import OTHER_MACHINE, SAME_MACHINE

LEFT_OUT = (Topic.RUN_ENDED_EARLY, Topic.RUN_FAILED, Topic.RUN_INVALID, Topic.CLIENT_LIMITED)

# A problem follows a point's name, so it is a phrase.
_PROBLEMS = {
    Topic.RUN_MISSING: "missing{side}",
    Topic.RUN_ENDED_EARLY: "{how}{side} after {seconds} s of its window; --resume runs it again",
    Topic.RUN_FAILED: "failed{side}: {reason}",
    Topic.RUN_INVALID: "invalid{side}: {reason}",
    Topic.CLIENT_LIMITED: "not a measure of the server{side}: {reason}",
    Topic.ENDED_BY_OTHER_RULES: "missing in NEW, which ended by another release's rules",
    Topic.NOTHING_SHARED: "only calibrated on one side, with no cell like it on the other; "
    "calibrate both",
    Topic.ONLY_ONE_NIGHT: "{night} is the baseline, and no later night has run",
    Topic.LAUNCHES_FAILED: "{name} failed in {failures} of {launches} starts: {reason}",
    Topic.CELLS_FAILED: "NEW's requests fail in the calibration's {cells}",
    Topic.CELLS_NOT_TIMED: "NEW's calibration could not time the {cells}",
    Topic.CALIBRATION_FAILED: "the calibration of {run} failed: {reason}",
    Topic.SEARCH_UNFINISHED: "not finished{side}",
    Topic.SEARCH_ANSWER: "{base} -> {new}",
    Topic.SEARCH_OF_OTHER_RELEASE: "{base} -> {new}, but by the rules of two releases",
}
_NOTES = {
    Topic.CALIBRATION_FAILED: "The calibration of {run} failed: {reason}.",
    Topic.MORE_BAD_REQUESTS: "Of {total} new requests, {counts}; the baseline had {base} such.",
    Topic.ONE_BASELINE: "With one baseline, the noise between launches is assumed: {prior}. Give "
    "several baseline runs of each point to measure it.",
    Topic.ONLY_A_PART: "Only a part is compared: {how} in BASE after {seconds} s of its window.",
    Topic.TIMED_BY_TEXT: "A run of an older treeplay has only the times of its text, so both sides "
    "are timed so.",
    Topic.NOT_PAIRED: "Requests could not be paired (a run has no records, or none in common), so "
    "these figures are of whole runs, which may have reached different requests.",
    Topic.DAMAGED_RECORDS: "Requests are not paired, and results alone are used: {reason}",
    Topic.OTHER_WORKLOAD: "{point}: nights such as {night} are left out: {reason}",
    Topic.POINT_ENDED: "{point} has not run since the accepted night, and is no longer judged.",
    Topic.CELLS_ON_ONE_SIDE: "Timed on one side only, and not compared: the {cells}.",
    Topic.REPEATS_DIFFER: "The {count} runs{side} count as repeats, yet differ in {keys}; if they "
    "are configurations, give each a --label.",
    Topic.FACTS_ON_ONE_SIDE: "Only one side has the server's {what}, so no change is listed.",
    Topic.UNUSED_WAIVER: "--waive {waiver} names no point.",
}


def problem_text(remark: Remark) -> str:
    return _PROBLEMS[remark.topic].format(**_words(remark))


def note_text(remark: Remark) -> str:
    if remark.topic in LEFT_OUT:
        return f"Left out: {remark.facts['run']}, {problem_text(remark)}"
    return _NOTES[remark.topic].format(**_words(remark))


def prior_text(is_other_machine: bool) -> str:
    prior = OTHER_MACHINE if is_other_machine else SAME_MACHINE
    where = "on different GPUs" if is_other_machine else "on one machine"
    return (
        f"{prior.gpu:.2%} of the GPU's time and {prior.host:.0%} of the host's, as measured {where}"
    )


def _words(remark: Remark) -> dict[str, object]:
    facts = {key: "none" if value is None else value for key, value in remark.facts.items()}
    for key, value in remark.facts.items():
        if key == "side":
            facts[key] = value and f" {'in' if value in ('BASE', 'NEW') else 'on'} {value}"
        elif key == "cells":
            facts[key] = listed(list(map(lower, value)))
        elif key == "keys":
            facts[key] = ", ".join(value)
        elif key == "counts":
            words = {"failed": "failed", "stalled": "stalled", "short": "came short"}
            facts[key] = listed([f"{n} {words[kind]}" for kind, n in value.items() if n])
        elif key == "what" and value == "env":
            facts[key] = "environment (--server-env)"
        elif key == "is_other_machine":
            facts["prior"] = prior_text(value)
    return facts
