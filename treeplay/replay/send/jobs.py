"""From a request that is due to what a worker needs to send it."""

import math
from dataclasses import dataclass, field

import orjson

from treeplay.replay.ledger import Flight, routing_key, sharing_group
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.replay.send.body import BodyFields
from treeplay.replay.send.messages import Job
from treeplay.servers.dialects import dynamo
from treeplay.settings import Settings
from treeplay.store.manifest import ChatTemplate, ServerFacts
from treeplay.traces.chat.senders import PARENT_HEADER
from treeplay.traces.model import RealText, Request, Tree
from treeplay.traces.text import fitting, prompt
from treeplay.wire.openai import RUNNING_USAGE

# By the header that names an agent, the one that names its parent. `treeplay record` reads both.
_PARENT_HEADERS = {
    dynamo.SESSION_HEADER: dynamo.PARENT_SESSION_HEADER,
    "X-Session-ID": PARENT_HEADER,
}


@dataclass(slots=True)
class _Seat:
    play: Play
    marker: str
    keeps_replies: bool
    last_requests: dict[int, int]  # of each agent
    replies: dict[int, str] = field(default_factory=dict)  # by request
    live_messages: dict[int, bytes] = field(default_factory=dict)  # by id() of the recorded one


class JobMaker:
    def __init__(
        self, settings: Settings, facts: ServerFacts, run_id: str, sizing_error: float = 0.0
    ) -> None:
        self.cut_prompts = self.longest_cut = 0
        self._settings = settings
        self._fields = BodyFields(settings, facts)
        self._template = facts.template or ChatTemplate()
        self._context = None if settings.max_context == 0 else facts.context_tokens
        self._sizing_error = sizing_error
        self._routing_headers = list(settings.routing_header)
        if dynamo.SESSION_FIELD in facts.left_out_fields:
            self._routing_headers.append(dynamo.SESSION_HEADER)
        named = set(map(str.lower, self._routing_headers))
        self._parent_headers = [up for own, up in _PARENT_HEADERS.items() if own.lower() in named]
        self._run_id = run_id
        self._seats: dict[int, _Seat] = {}

    def make(self, flight: Flight, wants_running_usage: bool = True) -> Job:
        play, index, record = flight.dispatch.play, flight.dispatch.index, flight.record
        request, seat = play.tree.requests[index], self._seat(play)
        record.url, output_tokens = self._url_of(play), flight.dispatch.output_tokens
        session = {}
        if timeout_s := self._settings.dynamo_sessions:
            is_last = seat.last_requests[request.agent] == index
            session = dynamo.session_control(record.routing_key, timeout_s, is_last)
        without = () if wants_running_usage else (RUNNING_USAGE,)
        return Job(
            id=flight.id,
            url=record.url,
            headers=self._headers(flight),
            fields=self._fields.encode(output_tokens, request.text, session, without),
            prompt=self._real_prompt(self._messages(seat, request, request.text), seat.marker)
            if request.text
            else self._generated_prompt(play.tree, index, seat.marker, output_tokens),
            output_tokens=output_tokens,
            keep_text=seat.keeps_replies,
            is_measured=record.phase == "measure",
        )

    def prompt_alone(
        self, tree: Tree, index: int, marker: str, output_tokens: int
    ) -> prompt.PromptSpec | bytes:
        """Return a request's prompt outside any play, and so with its recorded replies."""
        if text := tree.requests[index].text:
            return self._real_prompt(list(text.messages), marker)
        return self._generated_prompt(tree, index, marker, output_tokens)

    def note_reply(self, flight: Flight, text: str) -> None:
        self._seat(flight.dispatch.play).replies[flight.dispatch.index] = text

    def _seat(self, play: Play) -> _Seat:
        seat = self._seats.get(play.lane)
        if seat is None or seat.play is not play:
            salt = self._settings.cache_salt
            keeps_replies = any(
                request.text and (request.text.needs_live_reply or self._settings.live_replies)
                for request in play.tree.requests
            )
            marker = prompt.marker(salt, sharing_group(play)) if salt else ""
            last = {request.agent: index for index, request in enumerate(play.tree.requests)}
            seat = self._seats[play.lane] = _Seat(play, marker, keeps_replies, last)
        return seat

    def _url_of(self, play: Play) -> int:
        """A whole tree stays on one URL. By lane where that divides evenly, as it keeps balance."""
        urls, conc = len(self._settings.url), self._settings.conc
        by_lane = conc and conc % urls == 0 and not SHAPES[self._settings.arrival].is_open
        return (play.lane if by_lane else play.number) % urls

    def _headers(self, flight: Flight) -> dict[str, str]:
        record = flight.record
        headers = dict.fromkeys(self._routing_headers, record.routing_key)
        if record.parent is not None:
            parent_key = routing_key(self._settings.seed, record.play, record.parent)
            headers |= dict.fromkeys(self._parent_headers, parent_key)
        headers["X-Request-ID"] = record.request_id = f"{self._run_id}-{flight.id}"
        return headers

    def _generated_prompt(
        self, tree: Tree, index: int, marker: str, output_tokens: int
    ) -> prompt.PromptSpec:
        request, template = tree.requests[index], self._template
        if template.alternates:
            request = fitting.alternating(request, template.has_system)
        if cut := self._overflow_by_template(request, output_tokens):
            self.cut_prompts, self.longest_cut = self.cut_prompts + 1, max(self.longest_cut, cut)
            request = fitting.shortened(request, request.input_tokens - cut, tree.block_size)
        return prompt.describe(tree, index, self._settings.seed, marker, request)

    def _overflow_by_template(self, request: Request, output_tokens: int) -> int:
        """To cut these keeps the workload as it is; to leave the trace out would not."""
        template, tokens = self._template, request.input_tokens
        if not self._context or template.tokens is None:
            return 0
        room = self._context - tokens - output_tokens
        added = template.tokens + template.tokens_a_message * (len(request.layout.roles) - 1)
        # Where two messages meet, the text may tokenize otherwise.
        doubt = len(request.layout.roles) - 1 + self._sizing_error * tokens
        cut = math.ceil(added + doubt) - room
        return cut if room >= 0 and 0 < cut < tokens else 0

    def _messages(self, seat: _Seat, request: Request, text: RealText) -> list[bytes]:
        wants_reply = text.needs_live_reply or self._settings.live_replies
        reply = seat.replies.get(request.after[0].source) if request.after else None
        if wants_reply and text.reply_at is not None and reply is not None:
            # Recorded tool calls stay, since the recorded tool results that follow answer them.
            recorded = text.messages[text.reply_at]
            live = orjson.dumps(orjson.loads(recorded) | {"content": reply})
            seat.live_messages[id(recorded)] = live
        return [seat.live_messages.get(id(message), message) for message in text.messages]

    def _real_prompt(self, messages: list[bytes], marker: str) -> bytes:
        if marker:
            messages[0] = _with_marker(messages[0], marker + "\n\n")
        if self._template.alternates:
            messages = fitting.alternating_messages(messages, self._template.has_system)
        return b"[" + b",".join(messages) + b"]"


def _with_marker(encoded: bytes, marker: str) -> bytes:
    message = orjson.loads(encoded)
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = [{"type": "text", "text": marker}, *content]
    else:
        message["content"] = marker + (content or "")
    return orjson.dumps(message)
