"""This module turns a due request into a job, which has all that a worker needs to send it."""

import math
from dataclasses import dataclass, field

import orjson

from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.replay.send.body import BodyFields
from treeplay.replay.send.messages import Job
from treeplay.replay.tracking.tracker import TrackedRequest, routing_key, sharing_group
from treeplay.servers.dialects import dynamo
from treeplay.settings import Settings
from treeplay.store.manifest import ChatTemplate, ServerFacts
from treeplay.store.record import request_id_prefix
from treeplay.traces.chat.senders import PARENT_HEADER
from treeplay.traces.model import RealText, Request, Tree
from treeplay.traces.text import fitting, prompt
from treeplay.wire.apis import APIS
from treeplay.wire.openai import RUNNING_USAGE

# This maps the header that names an agent to the header that names its parent. `treeplay record`
# reads both.
_PARENT_HEADERS = {
    dynamo.SESSION_HEADER: dynamo.PARENT_SESSION_HEADER,
    "X-Session-ID": PARENT_HEADER,
}


@dataclass(slots=True)
class _PlayState:
    play: Play
    marker: str  # the words that open each prompt, so that only its sharing group hits its cache
    keeps_replies: bool
    last_requests: dict[int, int]  # the index of each agent's last request
    replies: dict[int, str] = field(default_factory=dict)  # by request index
    # The key is the id() of the recorded message that the live one replaces.
    live_messages: dict[int, bytes] = field(default_factory=dict)


class JobMaker:
    def __init__(
        self, settings: Settings, facts: ServerFacts, run_id: str, sizing_error: float = 0.0
    ) -> None:
        self.cut_prompts = 0
        self.max_cut_tokens = 0
        self._settings = settings
        self._api = APIS[settings.api]
        self._fields = BodyFields(settings, facts)
        self._template = facts.template or ChatTemplate()
        self._context_tokens = None if settings.max_context == 0 else facts.context_tokens
        self._sizing_error = sizing_error
        self._routing_headers = list(settings.routing_header)
        if dynamo.SESSION_FIELD in facts.left_out_fields:
            self._routing_headers.append(dynamo.SESSION_HEADER)
        lowercase_headers = set(map(str.lower, self._routing_headers))
        self._parent_headers = [
            parent_header
            for agent_header, parent_header in _PARENT_HEADERS.items()
            if agent_header.lower() in lowercase_headers
        ]
        self._request_id_prefix = request_id_prefix(run_id)
        self._states_by_lane: dict[int, _PlayState] = {}

    def make(self, tracked: TrackedRequest, wants_running_usage: bool = True) -> Job:
        dispatch, record = tracked.dispatch, tracked.record
        play, index, output_tokens = dispatch.play, dispatch.index, dispatch.output_tokens
        request = play.tree.requests[index]
        state = self._state_of(play)
        record.url = self._url_index(play)
        session_fields = {}
        if timeout_s := self._settings.dynamo_sessions:
            is_last = state.last_requests[request.agent] == index
            session_fields = dynamo.session_control(record.routing_key, timeout_s, is_last)
        without = () if wants_running_usage else (RUNNING_USAGE,)
        job_prompt: prompt.PromptSpec | bytes
        if request.text:
            messages = self._messages_with_live_replies(state, request, request.text)
            job_prompt = self._real_prompt(messages, state.marker)
        else:
            job_prompt = self._generated_prompt(play.tree, index, state.marker, output_tokens)
        return Job(
            id=tracked.id,
            url=record.url,
            headers=self._headers(tracked),
            fields=self._fields.encode(output_tokens, request.text, session_fields, without),
            prompt=job_prompt,
            output_tokens=output_tokens,
            keep_text=state.keeps_replies,
            is_measured=record.phase == "measure",
        )

    def standalone_prompt(
        self, tree: Tree, index: int, marker: str, output_tokens: int
    ) -> prompt.PromptSpec | bytes:
        """Return a request's prompt for use outside a play. It contains the recorded replies."""
        if text := tree.requests[index].text:
            return self._real_prompt(list(text.messages), marker)
        return self._generated_prompt(tree, index, marker, output_tokens)

    def on_reply(self, tracked: TrackedRequest, text: str) -> None:
        self._state_of(tracked.dispatch.play).replies[tracked.dispatch.index] = text

    def _state_of(self, play: Play) -> _PlayState:
        state = self._states_by_lane.get(play.lane)
        if state is None or state.play is not play:
            salt = self._settings.cache_salt
            keeps_replies = any(
                request.text and (request.text.needs_live_reply or self._settings.live_replies)
                for request in play.tree.requests
            )
            marker = prompt.marker(salt, sharing_group(play)) if salt else ""
            last_requests = {request.agent: i for i, request in enumerate(play.tree.requests)}
            state = _PlayState(play, marker, keeps_replies, last_requests)
            self._states_by_lane[play.lane] = state
        return state

    def _url_index(self, play: Play) -> int:
        """Return which `--url` gets all requests of this play.

        Choosing by lane keeps the load balanced, but only if the lanes divide evenly among URLs.
        """
        url_count, conc = len(self._settings.url), self._settings.conc
        if conc and conc % url_count == 0 and not SHAPES[self._settings.arrival].is_open:
            return play.lane % url_count
        return play.number % url_count

    def _headers(self, tracked: TrackedRequest) -> dict[str, str]:
        record = tracked.record
        headers = dict.fromkeys(self._routing_headers, record.routing_key)
        if record.parent is not None:
            parent_key = routing_key(self._settings.seed, record.play, record.parent)
            headers |= dict.fromkeys(self._parent_headers, parent_key)
        headers["X-Request-ID"] = record.request_id = f"{self._request_id_prefix}{tracked.id}"
        return headers

    def _generated_prompt(
        self, tree: Tree, index: int, marker: str, output_tokens: int
    ) -> prompt.PromptSpec:
        request, template = tree.requests[index], self._template
        if template.alternates:
            request = fitting.alternating(request, template.has_system)
        if cut := self._tokens_to_cut(request, output_tokens):
            self.cut_prompts += 1
            self.max_cut_tokens = max(self.max_cut_tokens, cut)
            request = fitting.shortened(request, request.input_tokens - cut, tree.block_size)
        return prompt.describe(tree, index, self._settings.seed, marker, request)

    def _tokens_to_cut(self, request: Request, output_tokens: int) -> int:
        """Return how many tokens to cut so that the chat template also fits in the context.

        Skipping such a trace instead would give servers with different templates different traces.
        A prompt that is too long even without the template is not cut.
        """
        template, tokens = self._template, request.input_tokens
        if not self._context_tokens or template.tokens is None:
            return 0
        free_tokens = self._context_tokens - tokens - output_tokens
        boundaries = len(request.layout.roles) - 1
        tokens_per_message = template.tokens_a_message
        template_tokens = template.tokens + tokens_per_message * boundaries
        # The text may tokenize differently where two messages meet, and its sizing may be inexact.
        margin_tokens = boundaries + self._sizing_error * tokens
        cut = math.ceil(template_tokens + margin_tokens) - free_tokens
        return cut if free_tokens >= 0 and 0 < cut < tokens else 0

    def _messages_with_live_replies(
        self, state: _PlayState, request: Request, text: RealText
    ) -> list[bytes]:
        wants_reply = text.needs_live_reply or self._settings.live_replies
        reply = state.replies.get(request.after[0].source) if request.after else None
        if wants_reply and text.reply_at is not None and reply is not None:
            # Recorded tool calls stay, since the recorded tool results that follow answer them.
            recorded = text.messages[text.reply_at]
            live = orjson.dumps(orjson.loads(recorded) | {"content": reply})
            state.live_messages[id(recorded)] = live
        return [state.live_messages.get(id(message), message) for message in text.messages]

    def _real_prompt(self, messages: list[bytes], marker: str) -> bytes:
        if marker:
            messages[0] = _with_marker(messages[0], marker + "\n\n")
        if self._template.alternates:
            messages = fitting.alternating_messages(messages, self._template.has_system)
        assert self._api.join_messages  # The replayer refuses such a trace for any other API.
        return self._api.join_messages(messages)


def _with_marker(encoded: bytes, marker: str) -> bytes:
    message = orjson.loads(encoded)
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = [{"type": "text", "text": marker}, *content]
    else:
        message["content"] = marker + (content or "")
    return orjson.dumps(message)
