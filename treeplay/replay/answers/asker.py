"""This module sends one question, outside the load and its records, and reads the whole reply."""

import contextlib
import math
import os
import re
from dataclasses import replace
from typing import Any, NamedTuple

from treeplay.replay.answers.questions import Question
from treeplay.servers.discovery.server import Server
from treeplay.servers.fetch import Page
from treeplay.servers.redaction.text import redact_text
from treeplay.settings import Settings
from treeplay.store.answers import Answer, Stage
from treeplay.traces.chat.output import generated_text, reasoning_in
from treeplay.wire.apis import APIS
from treeplay.wire.openai import IGNORE_EOS, STREAM_FIELDS
from treeplay.wire.reply import error_message

_TOP_LOGPROBS = 5
_MAX_TEXT_CHARS = 200
_MAX_TIMEOUT_S = 600.0
_REJECTED_STATUSES = (400, 422)
# These fields of --extra-body shape the load's replies, and would keep a model from answering.
_LOAD_FIELDS = (*STREAM_FIELDS, IGNORE_EOS, "min_tokens", "logit_bias", "stop", "n")
_REASONING_END = "</think>"
_REASONING_TAG = re.compile(r"</?think|\[THINK\]|<\|channel\|>")


class Reply(NamedTuple):
    answer: Answer
    shows_reasoning: bool = False


class Asker:
    def __init__(self, settings: Settings, server: Server) -> None:
        self._settings = settings
        self._server = server
        self._api = APIS[settings.api]
        # The prompts are the same in every run, so only a salt keeps the first ones cold.
        self._salt = os.urandom(6).hex()
        # These are given up one by one, from the end, if the server rejects the first question.
        self._extras = ["temperature", "cache_salt", "rank", "details"]
        self._has_been_answered = False

    async def ask(
        self,
        question: Question,
        stage: Stage,
        output_tokens: int,
        wants_logprobs: bool = False,
        salt: str = "",
    ) -> Reply:
        """Ask a question. It misses the prefix cache if its `salt` is new."""
        answer = Answer(question=question.number, stage=stage, expected=question.code)
        page = await self._post(question, output_tokens, wants_logprobs, salt)
        if wants_logprobs and page.status in (*_REJECTED_STATUSES, 500, 501):
            # A server may refuse logprobs, as with speculative decoding, or fail to encode NaN.
            return await self.ask(question, stage, output_tokens, salt=salt)
        if page.status in _REJECTED_STATUSES and self._extras and not self._has_been_answered:
            self._extras.pop()
            return await self.ask(question, stage, output_tokens, salt=salt)
        self._has_been_answered |= page.status == 200
        try:
            return self._read(page.json(), answer)
        except (AttributeError, LookupError, TypeError):
            message = f": {error_message(page.text.encode())}" if page.status else ""
            answer.failure = self._shown(f"{page.problem}{message}")
            return Reply(answer)

    async def _post(
        self, question: Question, output_tokens: int, wants_logprobs: bool, salt: str
    ) -> Page:
        settings, server, api = self._settings, self._server, self._api
        body: dict[str, Any] = {"model": settings.model or server.facts.model}
        body |= {key: v for key, v in settings.extra_body.items() if key not in _LOAD_FIELDS}
        # A question stays with one URL and one DP rank, where its prefix is.
        rank, url = divmod(question.number, len(server.endpoints))
        headers = dict.fromkeys(settings.routing_header, f"question-{question.number}")
        if "temperature" in self._extras:
            body["temperature"] = 0
        if "cache_salt" in self._extras and server.dialect.has_cache_salt:
            body["cache_salt"] = self._salt + salt
        if "rank" in self._extras and server.nameable_ranks > 1:
            headers[server.dialect.rank_header] = str(rank % server.nameable_ranks)
        if "details" in self._extras:
            body |= server.dialect.request_fields
        body |= dict.fromkeys(api.limit_keys, output_tokens)
        if wants_logprobs and api.carries_messages:
            body |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        elif wants_logprobs:
            body["logprobs"] = _TOP_LOGPROBS
        body[api.prompt_key] = api.wrap(question.text)
        for key in list(body):
            if key in server.facts.left_out_fields or settings.extra_body.get(key, True) is None:
                del body[key]
        endpoint = server.endpoints[url]
        return await server.fetch(
            replace(endpoint, headers=endpoint.headers | headers),
            endpoint.route_for(api.route),
            body,
            min(settings.request_timeout, _MAX_TIMEOUT_S),
        )

    def _read(self, reply: dict[str, Any], answer: Answer) -> Reply:
        choice = reply["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        content = generated_text(message.get("content"))
        reasoning = reasoning_in(message)
        # The reasoning counts only if no answer follows it, as when the reply is cut off.
        text = content.rpartition(_REASONING_END)[2].strip() or content or reasoning
        digits = r"[\s,]?".join(answer.expected)
        answer.is_right = bool(re.search(rf"(?<!\d){digits}(?!\d)", text))
        answer.is_cut_off = choice.get("finish_reason") == "length"
        answer.text = self._shown(text)
        answer.logprobs = _first_logprobs(choice)

        usage = reply.get("usage") or {}
        answer.prompt_tokens = _count(usage, "prompt_tokens")
        answer.output_tokens = _count(usage, "completion_tokens")
        if not self._server.dialect.replies_count_transfers(self._server.facts):
            tiers = (reply.get("sglext") or {}).get("cached_tokens_details") or {}
            by_tier = {tier: tokens for tier in tiers if (tokens := _count(tiers, tier))}
            answer.cached_by_tier = by_tier or None
            cached_tokens = _count(usage.get("prompt_tokens_details"), "cached_tokens")
            answer.cached_tokens = sum(by_tier.values()) or cached_tokens
        has_hidden_reasoning = any(
            _count(counts, "reasoning_tokens")
            for counts in (usage, usage.get("completion_tokens_details"))
        )
        shows_reasoning = bool(reasoning or has_hidden_reasoning or _REASONING_TAG.search(content))
        return Reply(answer, shows_reasoning)

    def _shown(self, text: str) -> str:
        return redact_text(self._server.secrets.scrub(text.strip()))[:_MAX_TEXT_CHARS]


def _count(counts: object, key: str) -> int | None:
    count = counts.get(key) if isinstance(counts, dict) else None
    return count if isinstance(count, int) else None


def _first_logprobs(choice: dict[str, Any]) -> dict[str, float] | None:
    """Return the likeliest first tokens with their logprobs, or None unless all are numbers."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        logprobs = choice["logprobs"]
        if "message" in choice:
            entries = logprobs["content"][0]["top_logprobs"]
            top = {entry["token"]: entry["logprob"] for entry in entries}
        else:
            top = logprobs["top_logprobs"][0]
        if top and all(map(math.isfinite, top.values())):
            return {str(token): float(logprob) for token, logprob in top.items()}
    return None
