"""This module decides when each question is asked, and what the replies mean.

Every question is asked cold, and then from the cache. All but the last are asked again during the
load, and after it. The last is left alone until the end, so that the load can evict its prefix to a
slower tier, from which the server must then restore it.

The check fails if no question is answered cold, if one that was is answered wrongly later, or if
no question gets a reply after the load.
"""

import asyncio
import os
import re
import sys
from collections.abc import Callable, Mapping

from treeplay.replay.answers.asker import Asker, Reply
from treeplay.replay.answers.questions import Question, write_questions
from treeplay.replay.driver import Driver
from treeplay.servers.dialects.sglang import FORCED_ACCEPT_LENGTH
from treeplay.servers.discovery.server import Server
from treeplay.servers.launch import command
from treeplay.settings import Settings
from treeplay.store.answers import STAGE_PHRASES, Answer, Answers, Stage
from treeplay.store.codes import Code, Notice
from treeplay.wire.apis import APIS

# A model that ends its reply within the first limit gets the second from then on, as its wording
# may vary. Any other gets room to think.
_FIRST_TOKENS, _SHORT_TOKENS, _THINKING_TOKENS = 24, 64, 4096
_MIN_WORDS_OF_PROSE = 5  # A broken server often repeats one token, and is given no more room.
_POLL_S = 0.05
_DRAIN_TIMEOUT_S = 30.0
_SHOWN_CHARS = 60
_SAMPLING_METHOD_FLAG = "speculative_config.rejection_sample_method"  # vLLM's


class AnswerCheck:
    def __init__(self, settings: Settings, server: Server, server_env: Mapping[str, str]) -> None:
        self.answers = Answers()
        self._server = server
        self._asker = Asker(settings, server)
        self._questions: list[Question] = []  # those that were answered cold
        self._limits: dict[int, int] = {}  # the output tokens, by the question's number
        self._may_think = True
        is_chat = APIS[settings.api].carries_messages
        self._all_questions = write_questions(server.facts.context_tokens, is_chat)
        self._idle_question: Question | None = None
        self._forced_by = _what_forces_acceptance(settings, server, server_env)
        self._conclude(is_finished=False)

    async def ask_before_load(self) -> None:
        if self._forced_by:
            return
        for question in self._all_questions:
            if await self._ask_cold(question):
                self._questions.append(question)
        if len(self._questions) > 1:
            self._idle_question = self._questions[-1]
        for question in self._questions:
            # Two hits on an idle server show whether its logprobs repeat exactly.
            for _ in range(2 if question is self._idle_question else 1):
                await self._ask(question, "cached")
        await self._server.wait_until_idle(_DRAIN_TIMEOUT_S)

    async def ask_during_load(self, driver: Driver, is_over: Callable[[], bool]) -> None:
        """Ask the questions one at a time, spread over the window, while requests are in flight."""
        # The questions' hits must be subtracted from the server's counters. If the replies do not
        # give them, a new salt makes sure that there are none.
        reports_hits = any(reply.cached_tokens for reply in self.answers.at("cached"))
        questions = [
            question for question in self._questions if question is not self._idle_question
        ]

        def is_due(share: float) -> bool:
            if driver.state.window.start_ns is None or not driver.tracker.in_flight:
                return False
            share_done = driver.phases.share_done()  # This is unknown with --once.
            return driver.state.window.is_closed or share_done is None or share_done >= share

        for number, question in enumerate(questions, start=1):
            while not (is_over() or is_due(number / (len(questions) + 1))):
                await asyncio.sleep(_POLL_S)
            if is_over():
                return
            await self._ask(question, "load", salt="" if reports_hits else "load")

    async def ask_after_load(self) -> None:
        is_idle = bool(self._questions) and await self._server.wait_until_idle(_DRAIN_TIMEOUT_S)
        # The idle question goes first, before the others' prefixes can displace its own.
        for question in reversed(self._questions):
            await self._ask(question, "restored" if question is self._idle_question else "after")
        if is_idle:
            self.answers.is_cache_exact = self._is_cache_exact()
        self._conclude(is_finished=True)

    async def _ask_cold(self, question: Question) -> bool:
        """Ask a question for the first time, set its token limit, and return if it was answered."""
        limit = _SHORT_TOKENS
        reply = await self._asker.ask(question, "cold", _FIRST_TOKENS, wants_logprobs=True)
        logprobs = reply.answer.logprobs
        if reply.shows_reasoning or (self._may_think and _may_be_thinking(reply)):
            limit = self._thinking_limit(reply)
            if reply.answer.is_cut_off and not reply.answer.is_right:
                reply = await self._asker.ask(question, "cold", limit)
                reply.answer.logprobs = logprobs
                # Random weights write words without end, and one such reply is enough.
                self._may_think = bool(reply.answer.is_right) or not reply.answer.is_cut_off
        self._limits[question.number] = limit
        self._add(reply.answer)
        return bool(reply.answer.is_right)

    async def _ask(self, question: Question, stage: Stage, salt: str = "") -> None:
        # Logprobs would slow the load's batches, so they are asked for only on an idle server.
        wants_logprobs = question is self._idle_question and any(
            reply.logprobs for reply in self.answers.at("cold")
        )
        limit = self._limits[question.number]
        if self.answers.problem and limit > _SHORT_TOKENS:
            return  # A broken server might use all of its room for every remaining question.
        reply = await self._asker.ask(question, stage, limit, wants_logprobs, salt)
        # A model may think about only some requests.
        needs_room = reply.shows_reasoning and reply.answer.is_cut_off and not reply.answer.is_right
        if needs_room and limit < self._thinking_limit(reply):
            self._limits[question.number] = self._thinking_limit(reply)
            reply.answer.is_right = None
            self._add(reply.answer)
            await self._ask(question, stage, salt=salt and f"{salt}-again")
        else:
            self._add(reply.answer)

    def _thinking_limit(self, reply: Reply) -> int:
        context_tokens = self._server.facts.context_tokens or sys.maxsize
        free_tokens = context_tokens - (reply.answer.prompt_tokens or 0) - _SHORT_TOKENS
        return max(min(_THINKING_TOKENS, free_tokens), _SHORT_TOKENS)

    def _add(self, answer: Answer) -> None:
        self.answers.replies.append(answer)
        self._conclude(is_finished=False)

    def _is_cache_exact(self) -> bool | None:
        if not self._idle_question:
            return None
        hits = [
            reply
            for reply in self.answers.replies
            if reply.question == self._idle_question.number and reply.stage != "cold"
        ]
        if len(hits) != 3 or not all(hit.logprobs and hit.cached_tokens for hit in hits):
            return None
        first, second, restored = hits
        # Prompt tokens that are computed again may round differently.
        is_repeatable = first.logprobs == second.logprobs
        if not is_repeatable or restored.cached_tokens != second.cached_tokens:
            return None
        return restored.logprobs == second.logprobs

    def _conclude(self, is_finished: bool) -> None:
        answers = self.answers
        reason: Notice | None
        if self._forced_by:
            text = f"{self._forced_by} forces the acceptance length, which garbles every reply"
            answers.passed, reason = None, Notice(Code.ACCEPT_LENGTH_FORCED, text)
        elif reason := _failure(answers, len(self._all_questions), is_finished):
            answers.passed = False
        elif is_finished:
            answers.passed = True
        else:
            reason = Notice(Code.INTERRUPTED, "the run ended before all questions were asked")
        answers.reason_code, answers.reason = reason or (None, None)


def _may_be_thinking(reply: Reply) -> bool:
    """Return whether a reply was cut off in mid-text. Some templates open the reasoning tag."""
    words = set(re.findall(r"[^\W\d]+", reply.answer.text))
    return reply.answer.is_cut_off and len(words) >= _MIN_WORDS_OF_PROSE


def _failure(answers: Answers, question_count: int, is_finished: bool) -> Notice | None:
    cold = answers.at("cold")
    if len(cold) == question_count and not any(reply.is_right for reply in cold):
        if wrong := [reply for reply in cold if reply.is_right is False]:
            text = (
                f"wrong answers: the server recalled none of {len(cold)} codes, even cold; "
                f"{_example(wrong[0])}. With random weights or a forced acceptance length, leave "
                "out --check-answers"
            )
            return Notice(Code.WRONG_ANSWERS, text)
        text = f"the answers could not be checked, as every question failed: {cold[0].failure}"
        return Notice(Code.ANSWERS_UNCHECKED, text)
    later = [reply for reply in answers.replies if reply.stage != "cold"]
    if wrong := [reply for reply in later if reply.is_right is False]:
        stages = ", ".join(dict.fromkeys(STAGE_PHRASES[reply.stage] for reply in wrong))
        text = (
            f"wrong answers: codes that the server recalled cold were wrong in {len(wrong)} of "
            f"{len(later)} later replies ({stages}); {_example(wrong[0])}"
        )
        return Notice(Code.WRONG_ANSWERS, text)
    last_replies = [*answers.at("restored"), *answers.at("after")]
    if is_finished and not any(reply.is_right for reply in last_replies):
        text = f"every question after the load failed: {last_replies[-1].failure}"
        return Notice(Code.ANSWERS_UNCHECKED, text)
    return None


def _example(reply: Answer) -> str:
    text = f'"{reply.text[:_SHOWN_CHARS]}"' if reply.text else "no text"
    cut_off = ", up to its token limit," if reply.is_cut_off else ""
    return f"it gave {text}{cut_off} for {reply.expected}"


def _what_forces_acceptance(
    settings: Settings, server: Server, server_env: Mapping[str, str]
) -> str | None:
    """Return the setting by which the server accepts drafts unchecked, if one is declared."""
    if server.facts.flags.get(_SAMPLING_METHOD_FLAG) == "synthetic":
        return "vLLM's synthetic rejection sampling"
    declared: dict[str, object] = {}
    if settings.serve:
        values = command.placeholder_values(settings)
        words = " ".join(command.fill_command(settings.serve, values))
        declared |= {**os.environ, **command.as_variables(values)}
        declared |= dict(re.findall(rf"({FORCED_ACCEPT_LENGTH})=['\"]?([-\d.]*)", words))
    declared |= {**server_env, **server.facts.flags}
    length = str(declared.get(FORCED_ACCEPT_LENGTH, ""))
    is_positive = re.fullmatch(r"0*[1-9]\d*\.?\d*", length)  # SGLang's default is -1.
    return f"{FORCED_ACCEPT_LENGTH}={length}" if is_positive else None
