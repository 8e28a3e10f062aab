"""This module holds the text of each remark that a verdict can make.

A remark is a topic and some facts. It is shown either as a point's problem or as a note.
"""

from treeplay.reports.verdict.phrases import join_list, lowercase_first
from treeplay.store.comparison import Remark, Topic
from treeplay.verdict.constants import OTHER_MACHINE, SAME_MACHINE

LEFT_OUT_TOPICS = (Topic.RUN_ENDED_EARLY, Topic.RUN_FAILED, Topic.RUN_INVALID, Topic.CLIENT_LIMITED)

# A problem follows the name of its point, so it is not a whole sentence.
_PROBLEMS = {
    Topic.RUN_MISSING: "missing{side}",
    Topic.NOT_RUN_YET: "--resume runs it",
    Topic.BOTH_FAILED: "failed on both sides: {reason}",
    Topic.RUN_ENDED_EARLY: (
        "{how}{side} after {seconds} s of its measurement window; --resume runs it again"
    ),
    Topic.RUN_FAILED: "failed{side}: {reason}",
    Topic.RUN_INVALID: "invalid{side}: {reason}",
    Topic.CLIENT_LIMITED: "inconclusive{side}: {reason}",
    Topic.ENDED_BY_OTHER_RULES: (
        "missing in NEW, which stopped earlier under the rules of another treeplay release"
    ),
    Topic.NOTHING_SHARED: (
        "one side has only a calibration, and the two sides share no microbenchmark; calibrate both"
    ),
    Topic.ONLY_ONE_NIGHT: "{night} is the baseline, and no later night has run",
    Topic.LAUNCHES_FAILED: "{name} failed in {failures} of {launches} launches: {reason}",
    Topic.CELLS_FAILED: "requests failed in NEW's calibration, in the {cells}",
    Topic.CELLS_NOT_TIMED: "NEW's calibration could not time the {cells}",
    Topic.CALIBRATION_FAILED: "the calibration of {run} failed: {reason}",
    Topic.SEARCH_UNFINISHED: "not finished{side}",
    Topic.SEARCH_ANSWER: "{base} -> {new}",
    Topic.SEARCH_OF_OTHER_RELEASE: (
        "{base} -> {new}, but the searches followed the rules of different treeplay releases"
    ),
}
_NOTES = {
    Topic.CALIBRATION_FAILED: "The calibration of {run} failed: {reason}.",
    Topic.MORE_BAD_REQUESTS: (
        "Of the new run's {total} requests, {counts}; the baseline had {base} in total."
    ),
    Topic.ONE_BASELINE: (
        "With only one baseline, the noise between launches is assumed: {prior}. Give several "
        "baseline runs of each point to measure it."
    ),
    Topic.ONLY_A_PART: (
        "Only part of the run is compared: it was {how} in BASE after {seconds} s of its "
        "measurement window."
    ),
    Topic.TIMED_BY_TEXT: (
        "A run of an older treeplay timed its replies by their text, so all runs are compared by "
        "those times."
    ),
    Topic.NOT_PAIRED: (
        "Requests could not be paired, because a run has no records or the runs share no request. "
        "Whole runs are compared instead, and they may have reached different requests."
    ),
    Topic.UNLIKE_REPLIES: (
        "Some replies stopped before the requested length: {output_shares}. {is_paired}, and the "
        "interval of each speed is widened by the gap in length. More runs do not narrow it, but "
        "forcing the length does; the runs' warnings say how."
    ),
    Topic.DAMAGED_RECORDS: "Requests could not be paired, so whole runs are compared: {reason}",
    Topic.OTHER_WORKLOAD: "{point}: nights such as {night} are left out: {reason}",
    Topic.POINT_ENDED: "{point} has not run since the accepted night, and is no longer judged.",
    Topic.CELLS_ON_ONE_SIDE: (
        "These microbenchmarks were timed on only one side, and are not compared: {cells}."
    ),
    Topic.REPEATS_DIFFER: (
        "The {count} runs{side} count as repeats, but they differ in {keys}. If they are different "
        "configurations, give each a --label."
    ),
    Topic.FACTS_ON_ONE_SIDE: (
        "Only one side recorded the server's {what}, so no such changes can be listed."
    ),
    Topic.UNUSED_WAIVER: "--waive {waiver} names no point.",
}


def problem_text(remark: Remark) -> str:
    """Return the remark as a phrase that follows the name of its point."""
    return _PROBLEMS[remark.topic].format(**_format_facts(remark))


def note_text(remark: Remark) -> str:
    """Return the remark as a note that stands by itself."""
    if remark.topic in LEFT_OUT_TOPICS:
        return f"Left out: {remark.facts['run']}, {problem_text(remark)}"
    return _NOTES[remark.topic].format(**_format_facts(remark))


def prior_text(is_other_machine: bool) -> str:
    """Describe the prior for the noise between launches."""
    prior = OTHER_MACHINE if is_other_machine else SAME_MACHINE
    where = "across different GPUs" if is_other_machine else "on one machine"
    return f"{prior.gpu:.2%} of GPU time and {prior.host:.0%} of host time, as is typical {where}"


def _format_facts(remark: Remark) -> dict[str, object]:
    """Return the remark's facts in the form in which its text uses them."""
    facts = {key: "none" if value is None else value for key, value in remark.facts.items()}
    for key, value in remark.facts.items():
        if key == "side" and value:
            preposition = "in" if value in ("BASE", "NEW") else "on"
            facts[key] = f" {preposition} {value}"
        elif key == "cells":
            facts[key] = join_list([lowercase_first(title) for title in value])
        elif key == "keys":
            facts[key] = ", ".join(value)
        elif key == "counts":
            verbs = {
                "failed": "failed",
                "stalled": "stalled",
                "short": "were shorter than requested",
            }
            counts = [f"{count} {verbs[kind]}" for kind, count in value.items() if count]
            facts[key] = join_list(counts)
        elif key == "what" and value == "env":
            facts[key] = "environment (--server-env)"
        elif key == "output_shares":
            base, new = ("none" if share is None else f"{share:.1%}" for share in value.values())
            facts[key] = f"{base} of the output arrived in the baseline, and {new} in the new run"
        elif key == "is_paired":
            facts[key] = "Only equally long replies are paired" if value else "No request is paired"
        elif key == "is_other_machine":
            facts["prior"] = prior_text(value)
    return facts
