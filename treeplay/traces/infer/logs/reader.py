"""This module collects the requests of a log that holds their text, such as a gateway's log.

Every request repeats its history, so each distinct message is stored only once. If a request's text
is missing, truncated or far shorter than its logged token count, only its counts are kept, and all
prompts of its session are then generated.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from treeplay.traces.chat.bodies import ChatBody
from treeplay.traces.chat.replies import LoggedReply
from treeplay.traces.infer.conversation import ChatRequest, request_fields
from treeplay.traces.infer.logs.linking import order_tied_requests
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.logs.trees import LogTreeBuilder
from treeplay.traces.infer.messages import (
    Message,
    estimate_visible_tokens,
    has_media,
    json_to_send,
    tool_pieces,
)
from treeplay.traces.infer.prompts import PromptPath
from treeplay.traces.model import NOTE, JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

# LiteLLM leaves these marks where it truncates or redacts a text.
_TRUNCATION_MARKS = (b"litellm_truncated", b"redacted-by-litellm")
_MIN_MISSING_TOKENS = 2000
_SO_GENERATED = "so the session's prompts are generated"
_NO_LENGTH = (
    "the reply's length was not found, so the request runs to its output limit; "
    "if the row has one, pass --column output=NAME"
)


class RequestLogReader:
    """A request log reader takes requests one at a time, and `finish` then yields the trees."""

    def __init__(self, options: ReadOptions) -> None:
        self.trees = LogTreeBuilder(options)
        self._log: list[LoggedRequest] = []
        self._messages: dict[tuple[int, int], Message] = {}
        # the id() of each truncated message and of all that follow it
        self._truncated: set[int] = set()
        self._fields: dict[bytes, tuple[JsonObject, PromptPath | None]] = {}
        self._stored_responses: dict[str, tuple[list[Row], Row | None]] = {}  # keyed by response id
        # for each note, its rows' origins
        self._note_origins: dict[str, list[str]] = defaultdict(list)
        self._by_id: dict[str | None, LoggedRequest] = {}
        self._expecting_length: list[LoggedRequest] = []
        self._failed: set[LoggedRequest] = set()

    def note(self, row: Row, message: str) -> None:
        self._note_origins[message].append(row.origin)

    def expect_length(self, logged: LoggedRequest) -> None:
        """Ask for a note if the reply's length is still unknown at the end of the log."""
        self._expecting_length.append(logged)

    def add(self, logged: LoggedRequest, request_id: str | None = None) -> None:
        """Add a request, unless it is a duplicate, as happens when exports overlap."""
        earlier = self._by_id.get(request_id) if request_id else None
        if earlier and logged.usage.output is not None and _identity(earlier) == _identity(logged):
            self._note_origins["a request that is in the log twice counts once"].append(
                logged.origin
            )
            return
        self._by_id[request_id] = logged
        self._log.append(logged)

    def answer(self, request_id: str | None, reply: LoggedReply, at_s: float | None) -> bool:
        """Attach a reply that was logged in its own row. Return whether a request waited for it."""
        request = self._by_id.get(request_id) if request_id else None
        if not (request and request.turn and request.turn.reply_tokens is None):
            return False
        if reply.has_failed:
            self._failed.add(request)
        self._take_reply(request, reply)
        request.turn = replace(request.turn, reply_tokens=_reply_tokens(request, reply))
        if request.is_timed and at_s is not None:
            request.api_time_s = max(at_s - request.start_s, 0.0)
        return True

    def finish(self) -> Iterator[Tree | Skipped]:
        """Yield the notes and the failed requests, and then the trees."""
        for logged in self._expecting_length:
            if logged.turn and logged.turn.reply_tokens is None and logged not in self._failed:
                self._note_origins[_NO_LENGTH].append(logged.origin)
        for message, origins in self._note_origins.items():
            if len(origins) > 1:
                message += f" ({len(origins):,} rows)"
            yield Skipped(origins[0], NOTE, message)
        for logged in filter(self._failed.__contains__, self._log):
            yield Skipped(logged.origin, "failed", "the request failed when it was logged")
        self._log = [logged for logged in self._log if logged not in self._failed]
        # Some gateways make up a session id for each request, so such an id counts only if it
        # recurs.
        uses = Counter(
            logged.sender.session for logged in self._log if logged.sender.is_session_unreliable
        )
        for logged in self._log:
            if logged.sender.is_session_unreliable and uses[logged.sender.session] == 1:
                logged.sender = replace(logged.sender, session=None)
        if all(logged.is_timed for logged in self._log):
            yield from order_tied_requests(self._log)
        yield from self.trees.build(self._log)

    def request(
        self, row: Row, body: ChatBody | None, reply: LoggedReply, trusts_text: bool = True
    ) -> LoggedRequest:
        """Return the request of a row. If its text is missing or truncated, it has only counts."""
        logged = LoggedRequest(origin=row.origin)
        self._take_reply(logged, reply)
        if body:
            self._add_text(logged, row, body, reply)
        # Images may account for the missing tokens, so a request with images keeps its text.
        has_images = trusts_text and body and any(map(has_media, body.messages))
        if logged.turn and not has_images and lacks_most_text(logged.turn, logged.usage.prompt):
            self.note(row, f"the text holds under half of the logged tokens, {_SO_GENERATED}")
            logged.turn = logged.prompt = None
        if not logged.turn and logged.usage.output is None and not reply.message:
            raise Malformed(row.origin, "the reply's tokens are missing", "add completion_tokens")
        return logged

    def _take_reply(self, logged: LoggedRequest, reply: LoggedReply) -> None:
        logged.usage = reply.usage
        if reply.message:
            message = self.trees.meter.message(reply.message)
            logged.reply = message.pieces
            logged.estimated_output_tokens = message.tokens

    def _add_text(
        self, logged: LoggedRequest, row: Row, body: ChatBody, reply: LoggedReply
    ) -> None:
        messages = self._history([*body.system, *self._conversation(row, body, reply)])
        if not messages:
            raise Malformed(row.origin, "the request holds no message", "add one")
        if id(messages[-1]) in self._truncated and logged.usage.prompt:
            self.note(row, f"the log truncates or redacts text, {_SO_GENERATED}")
            return
        fields = request_fields(body.fields, row)
        if (key := json_to_send(fields, row)) not in self._fields:
            self._fields[key] = fields, self.trees.prompts.path(tool_pieces(fields.get("tools")))
        fields, tools = self._fields[key]
        logged.turn = ChatRequest(messages, fields, _reply_tokens(logged, reply), body.limit)
        pieces = (piece for message in messages for piece in message.pieces)
        logged.prompt = self.trees.prompts.path(pieces, tools)

    def _conversation(self, row: Row, body: ChatBody, reply: LoggedReply) -> list[Row]:
        """Return the request's messages, preceded by the conversation of `previous_response_id`."""
        messages = body.messages
        if body.previous_id:
            if body.previous_id not in self._stored_responses:
                problem = "previous_response_id names a response that is not above it in the log"
                raise Malformed(row.origin, problem, "add that row, or remove this one")
            earlier, answer = self._stored_responses[body.previous_id]
            answers = [answer] if answer else []
            messages = [*earlier, *answers, *messages]
        if reply.id and body.may_be_stored:
            self._stored_responses[reply.id] = messages, reply.message
        return messages

    def _history(self, rows: list[Row]) -> tuple[Message, ...]:
        """Return the messages, reusing the objects of requests with the same history.

        Equal text at a different position must be a different object, or a live reply would replace
        both.
        """
        messages: list[Message] = []
        for row in rows:
            before = id(messages[-1]) if messages else 0
            key = before, hash(json_to_send(row.value, row))
            if (message := self._messages.get(key)) is None:
                message = self._messages[key] = self.trees.meter.message(row)
                if before in self._truncated or any(
                    mark in message.text for mark in _TRUNCATION_MARKS
                ):
                    self._truncated.add(id(message))
            messages.append(message)
        return tuple(messages)


def _reply_tokens(logged: LoggedRequest, reply: LoggedReply) -> int | None:
    return logged.output_tokens if reply.message else logged.usage.output


def _identity(logged: LoggedRequest) -> object:
    return logged.start_s, logged.usage, logged.prompt


def lacks_most_text(turn: ChatRequest, logged_tokens: int | None) -> bool:
    """Return whether the text accounts for well under half of the logged prompt tokens."""
    text_tokens = sum(message.tokens for message in turn.messages)
    missing = (logged_tokens or 0) - _MIN_MISSING_TOKENS - 2 * text_tokens
    return missing > 0 and missing > 3 * estimate_visible_tokens(turn.fields.get("tools"))
