"""Gathers a log of requests with text. Each repeats its history, so each message is kept once."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from treeplay.traces.chat.bodies import ChatBody
from treeplay.traces.chat.replies import LoggedReply
from treeplay.traces.infer.conversation import ChatRequest, request_fields
from treeplay.traces.infer.log_trees import LogTrees
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.infer.messages import Message, json_to_send, tokens_shown, tool_pieces
from treeplay.traces.infer.prompts import PromptPath
from treeplay.traces.model import NOTE, JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

# What LiteLLM leaves where it cuts or hides a text.
_CUT_MARKS = (b"litellm_truncated", b"redacted-by-litellm")
_LEAST_MISSING_TOKENS = 2000


class LogReader:
    def __init__(self, options: ReadOptions) -> None:
        self.trees = LogTrees(options)
        self._log: list[LoggedRequest] = []
        self._messages: dict[tuple[int, int], Message] = {}
        self._cut: set[int] = set()  # the id() of each message from a cut one on
        self._fields: dict[bytes, tuple[JsonObject, PromptPath | None]] = {}
        self._stored: dict[str, tuple[list[Row], Row | None]] = {}  # by the id of a response
        self._notes: dict[str, str] = {}  # each with where it was first made
        self._note_counts: Counter[str] = Counter()

    def note(self, row: Row, message: str) -> None:
        self._notes.setdefault(message, row.origin)
        self._note_counts[message] += 1

    def add(self, logged: LoggedRequest) -> None:
        self._log.append(logged)

    def finish(self) -> Iterator[Tree | Skipped]:
        for message, origin in self._notes.items():
            times = self._note_counts[message]
            yield Skipped(origin, NOTE, f"{message} ({times:,} rows)" if times > 1 else message)
        uses = Counter(logged.sender.session for logged in self._log if logged.sender.is_weak)
        for logged in self._log:
            if logged.sender.is_weak and uses[logged.sender.session] == 1:
                logged.sender = replace(logged.sender, session=None)
        yield from self.trees.of(self._log)

    def request(
        self, row: Row, body: ChatBody | None, reply: LoggedReply, trusts_text: bool = True
    ) -> LoggedRequest:
        """With no body, or one whose text was cut, it is known only by its counts."""
        logged = LoggedRequest(origin=row.origin, usage=reply.usage)
        if reply.message:
            said = self.trees.meter.message(reply.message)
            logged.reply, logged.guessed_output = said.pieces, said.tokens
        if body:
            self._add_text(logged, row, body, reply)
        if logged.turn and _lacks_most_text(logged.turn, logged.usage.prompt):
            problem = "the text holds under half of the logged tokens"
            if trusts_text:
                self.note(row, f"{problem}; to send the logged lengths, use treeplay convert")
            else:
                self.note(row, f"{problem}, so such a session's is generated")
                logged.turn = logged.prompt = None
        if not logged.turn and not (logged.usage.output is not None or reply.message):
            raise Malformed(row.origin, "the reply's tokens are missing; add completion_tokens")
        return logged

    def _add_text(
        self, logged: LoggedRequest, row: Row, body: ChatBody, reply: LoggedReply
    ) -> None:
        messages = self._history([*body.system, *self._conversation(row, body, reply)])
        if not messages:
            raise Malformed(row.origin, "the request holds no message; add one")
        if id(messages[-1]) in self._cut and logged.usage.prompt:
            return self.note(row, "the log cuts or hides text, so such a session's is generated")
        fields = request_fields(body.fields, row)
        if (key := json_to_send(fields, row)) not in self._fields:
            self._fields[key] = fields, self.trees.prompts.path(tool_pieces(fields.get("tools")))
        fields, tools = self._fields[key]
        reply_tokens = logged.usage.output
        if reply_tokens is None and reply.message:
            reply_tokens = logged.guessed_output
        logged.turn = ChatRequest(messages, fields, reply_tokens, body.limit)
        pieces = (piece for message in messages for piece in message.pieces)
        logged.prompt = self.trees.prompts.path(pieces, tools)

    def _conversation(self, row: Row, body: ChatBody, reply: LoggedReply) -> list[Row]:
        listed = body.messages
        if body.previous_id:
            if body.previous_id not in self._stored:
                problem = "previous_response_id names a response that is not above it in the log"
                raise Malformed(row.origin, f"{problem}; add that row, or remove this one")
            earlier, answer = self._stored[body.previous_id]
            listed = [*earlier, *([answer] if answer else []), *listed]
        if reply.id and body.may_be_stored:
            self._stored[reply.id] = listed, reply.message
        return listed

    def _history(self, rows: list[Row]) -> tuple[Message, ...]:
        """Equal words at another place are another object, or a live reply would replace both."""
        messages: list[Message] = []
        for row in rows:
            before = id(messages[-1]) if messages else 0
            key = before, hash(json_to_send(row.value, row))
            if (message := self._messages.get(key)) is None:
                message = self._messages[key] = self.trees.meter.message(row)
                if before in self._cut or any(mark in message.text for mark in _CUT_MARKS):
                    self._cut.add(id(message))
            messages.append(message)
        return tuple(messages)


def _lacks_most_text(turn: ChatRequest, logged_tokens: int | None) -> bool:
    missing = (
        (logged_tokens or 0) - _LEAST_MISSING_TOKENS - 2 * sum(m.tokens for m in turn.messages)
    )
    return missing > 0 and missing > 3 * tokens_shown(turn.fields.get("tools"))
