"""From a request that is due to what a worker needs to send it."""

from dataclasses import dataclass, field

import orjson

from treeplay.replay.ledger import Flight, routing_key, sharing_group
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.replay.send.messages import Job
from treeplay.servers.dialects import dialect_of
from treeplay.settings import Settings
from treeplay.store.manifest import ServerFacts
from treeplay.traces.model import RealText, Request
from treeplay.traces.text import prompt
from treeplay.wire.apis import APIS

_DYNAMO_SESSION = "x-dynamo-session-id"


class BodyFields:
    """All of a request body but its prompt."""

    def __init__(self, settings: Settings, facts: ServerFacts) -> None:
        self._api = APIS[settings.api]
        self._fields = {"model": settings.model or facts.model, **self._api.stream_fields}
        self._fields |= dialect_of(facts.kind).request_fields
        self._extra = settings.extra_body

    def encode(self, output_tokens: int, text: RealText | None = None) -> bytes:
        fields = {**text.fields, **self._fields} if text else dict(self._fields)
        fields |= dict.fromkeys(self._api.limit_keys, output_tokens)
        if text is None or text.forces_output:
            fields["ignore_eos"] = True
        fields = {k: value for k, value in (fields | self._extra).items() if value is not None}
        return orjson.dumps(fields)[:-1] + b',"%s":' % self._api.prompt_key.encode()


@dataclass(slots=True)
class _Seat:
    play: Play
    marker: str
    keeps_replies: bool
    replies: dict[int, str] = field(default_factory=dict)  # by request
    live_messages: dict[int, bytes] = field(default_factory=dict)  # by id() of the recorded one


class JobMaker:
    def __init__(self, settings: Settings, facts: ServerFacts, run_id: str) -> None:
        self._settings = settings
        self._fields = BodyFields(settings, facts)
        self._run_id = run_id
        self._seats: dict[int, _Seat] = {}

    def make(self, flight: Flight) -> Job:
        play, index = flight.dispatch.play, flight.dispatch.index
        request, seat = play.tree.requests[index], self._seat(play)
        flight.record.url = self._url_of(play)
        return Job(
            id=flight.id,
            url=flight.record.url,
            headers=self._headers(flight),
            fields=self._fields.encode(flight.dispatch.output_tokens, request.text),
            prompt=self._real_prompt(seat, request, request.text)
            if request.text
            else prompt.describe(play.tree, index, self._settings.seed, seat.marker),
            output_tokens=flight.dispatch.output_tokens,
            keep_text=seat.keeps_replies,
            is_measured=flight.record.phase == "measure",
        )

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
            seat = self._seats[play.lane] = _Seat(play, marker, keeps_replies)
        return seat

    def _url_of(self, play: Play) -> int:
        """A whole tree stays on one URL. By lane where that divides evenly, as it keeps balance."""
        urls, conc = len(self._settings.url), self._settings.conc
        by_lane = conc and conc % urls == 0 and not SHAPES[self._settings.arrival].is_open
        return (play.lane if by_lane else play.number) % urls

    def _headers(self, flight: Flight) -> dict[str, str]:
        record = flight.record
        headers = dict.fromkeys(self._settings.routing_header, record.routing_key)
        if record.parent is not None and _DYNAMO_SESSION in map(str.lower, headers):
            parent_key = routing_key(self._settings.seed, record.play, record.parent)
            headers["X-Dynamo-Parent-Session-ID"] = parent_key
        headers["X-Request-ID"] = record.request_id = f"{self._run_id}-{flight.id}"
        return headers

    def _real_prompt(self, seat: _Seat, request: Request, text: RealText) -> bytes:
        wants_reply = text.needs_live_reply or self._settings.live_replies
        reply = seat.replies.get(request.after[0].source) if request.after else None
        if wants_reply and text.reply_at is not None and reply is not None:
            # Recorded tool calls stay, since the recorded tool results that follow answer them.
            recorded = text.messages[text.reply_at]
            live = orjson.dumps(orjson.loads(recorded) | {"content": reply})
            seat.live_messages[id(recorded)] = live
        messages = [seat.live_messages.get(id(message), message) for message in text.messages]
        if seat.marker:
            messages[0] = _with_marker(messages[0], seat.marker + "\n\n")
        return b"[" + b",".join(messages) + b"]"


def _with_marker(encoded: bytes, marker: str) -> bytes:
    message = orjson.loads(encoded)
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = [{"type": "text", "text": marker}, *content]
    else:
        message["content"] = marker + (content or "")
    return orjson.dumps(message)
