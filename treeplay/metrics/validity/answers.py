"""This module gives the problems and the warnings of --check-answers and --after."""

from collections.abc import Iterator

from treeplay.store.answers import STAGE_PHRASES
from treeplay.store.codes import Code, Notice
from treeplay.store.diagnostics import AFTER_LOG
from treeplay.store.result import Result


def answer_problems(result: Result) -> Iterator[Notice]:
    answers, after = result.answers, result.after
    if answers and answers.problem:
        yield answers.problem
    if after and after.exit_code:
        code = after.exit_code
        ending = f"exit code {code}" if code > 0 else f"signal {-code}"
        last_line = f": {after.last_words[-1]}" if after.last_words else ""
        yield Notice(
            Code.AFTER_FAILED, f"--after failed with {ending} (see {AFTER_LOG}){last_line}"
        )
    # These checks follow the load, so a run can be complete and yet lack them.
    is_unfinished = {
        "--check-answers": answers and answers.reason_code is Code.INTERRUPTED,
        "--after": result.settings.after and not after,
    }
    for flag in filter(is_unfinished.get, is_unfinished):
        if result.status == "complete":
            yield Notice(Code.KILLED, f"the run was stopped before {flag} had ended")


def answer_warnings(result: Result) -> Iterator[Notice]:
    answers = result.answers
    if not answers or answers.passed is False:
        return
    if answers.reason_code is Code.ACCEPT_LENGTH_FORCED:
        yield Notice(answers.reason_code, f"the answers were not checked: {answers.reason}")
    cold = answers.at("cold")
    if wrong := [reply for reply in cold if reply.is_right is False]:
        yield Notice(
            Code.ANSWERS_UNCHECKED,
            f"{len(wrong)} of {len(cold)} questions were answered wrongly even cold, and were not "
            "asked again; the model may be too weak for them, or its weights damaged",
        )
    if failed := [reply for reply in answers.replies if reply.failure]:
        yield Notice(
            Code.ANSWERS_UNCHECKED,
            f"{len(failed)} of the requests of --check-answers failed, the first one "
            f"{STAGE_PHRASES[failed[0].stage]}: {failed[0].failure}",
        )
    if answers.passed and not (answers.at("load") or result.settings.only_calibrates):
        text = "no question was asked under load, as the load ended first; lengthen the run"
        yield Notice(Code.ANSWERS_UNCHECKED, text)
    if answers.is_cache_exact is False:
        yield Notice(
            Code.CACHE_INEXACT,
            "a prefix that stayed cached through the load gave other logprobs afterwards, so the "
            "cache may have damaged it",
        )
