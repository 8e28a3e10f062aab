"""This module defines `answers.json`, which holds the replies that --check-answers got."""

from typing import Literal

from msgspec import Struct, field

from treeplay.store.codes import Code, Notice

ANSWERS = "answers.json"

Stage = Literal["cold", "cached", "load", "restored", "after"]
STAGE_PHRASES: dict[Stage, str] = {
    "cold": "cold",
    "cached": "from the cache",
    "load": "under load",
    "restored": "from a prefix left idle",
    "after": "after the load",
}


class Answer(Struct, kw_only=True):
    """This is the reply to one question at one stage."""

    question: int  # the question's number, from 1
    # when it was asked: `cold` and `cached` before the load, `load` during it, and `after` it;
    # `restored` is after it too, for the question that was not asked during it
    stage: Stage
    expected: str  # the code that the reply must contain
    text: str = ""  # the reply, shortened
    is_right: bool | None = None  # null if the request failed, or was sent again with more room
    is_cut_off: bool = False  # true if the reply reached its token limit
    failure: str | None = None  # why the request failed
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    cached_by_tier: dict[str, int] | None = None
    output_tokens: int | None = None
    # the logprobs of the five likeliest first tokens, if they were asked for and given
    logprobs: dict[str, float] | None = None


class Answers(Struct, kw_only=True):
    """This is what --check-answers found. It is also `answers.json`."""

    # false if a wrong answer makes the run invalid; null if the answers were not checked
    passed: bool | None = None
    reason_code: Code | None = None
    reason: str | None = None  # why the check did not pass
    replies: list[Answer] = field(default_factory=list)
    # whether the cache gave the same logprobs after the load as before; null if the prefix was not
    # found again, or if the server's logprobs do not repeat exactly
    is_cache_exact: bool | None = None

    @property
    def problem(self) -> Notice | None:
        """Return why the answers make the run invalid, if they do."""
        if self.passed is False and self.reason_code and self.reason:
            return Notice(self.reason_code, self.reason)
        return None

    def at(self, stage: Stage) -> list[Answer]:
        return [reply for reply in self.replies if reply.stage == stage]
