"""Finished conversations as lists of messages: bare, or in an agent's trajectory file."""

from collections.abc import Iterator

from treeplay.traces.chat.bodies import LIMIT_NAMES, holds_request, sent_fields
from treeplay.traces.chat.history import MESSAGE_KEYS, chat_messages
from treeplay.traces.chat.replies import reply_of
from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.conversation import ChatRequest, chain, request_fields
from treeplay.traces.infer.log_trees import LogTrees
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.infer.messages import Message, Meter
from treeplay.traces.model import JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.transcript import Transcript

NAME = "trajectory"

_LISTS = (
    *("messages", "history", "trajectory", "traj", "turns", "dialog", "dialogue", "chat"),
    *("chosen_messages", "chosen", "prompt"),
)
# Beside `messages`, the first mark a finished run of an agent, and the second one request.
_OF_A_RUN = ("instance_id", "traj_id", "resolved")
_OF_A_REQUEST = (*LIMIT_NAMES, "response", "response_body", "usage", "choices", "timestamp")


def claims(row: Row) -> bool:
    if row.get("trajectory_format") is not None:
        return True
    if not holds_request(row):
        return _is_message(row.value) or _list_name(row) is not None
    return (
        bool(_list_name(row)) and row.get(_OF_A_RUN) is not None and row.get(_OF_A_REQUEST) is None
    )


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    trees = LogTrees(options)
    for number, row in enumerate(_conversations(rows), start=1):
        try:
            yield from _replayed(row, f"conversation-{number}", trees)
        except Malformed as error:
            yield error.skipped
        trees.forget_prompts()


def _is_message(value: object) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    return "content" in value or "parts" in value


def _list_name(row: Row) -> str | None:
    for name in _LISTS:
        listed = row.embedded(name)
        if isinstance(listed, list) and listed:
            are_turns = isinstance(listed[0], str) and name == "turns"
            if are_turns or _is_message(listed[0]):
                return name
    return None


def _conversations(rows: Iterator[Row]) -> Iterator[Row]:
    """Where each row is a message, a conversation is one list, or one file, of them."""
    held: list[Row] = []
    for row in rows:
        is_message = "role" in row.value
        if held and (not is_message or _starts_anew(held[-1], row)):
            yield Row({"messages": [each.value for each in held]}, held[0].origin)
            held = []
        if is_message:
            held.append(row)
        else:
            yield row
    if held:
        yield Row({"messages": [each.value for each in held]}, held[0].origin)


def _starts_anew(last: Row, row: Row) -> bool:
    sessions = (each.get(("session_id", "conversation_id")) for each in (last, row))
    files = (each.origin.rpartition(":")[0] for each in (last, row))
    return row.opens_list or len(set(files)) > 1 or len(set(map(str, sessions))) > 1


def _replayed(row: Row, name: str, trees: LogTrees) -> Iterator[Tree | Skipped]:
    if (list_name := _list_name(row)) is None:
        raise Malformed(row.origin, "the row holds no list of messages; remove it")
    fields = request_fields(sent_fields(row), row)
    listed = row.embedded(list_name)
    if all(isinstance(turn, str) for turn in listed):
        yield chain(name, row.origin, trees.meter, _live_turns(listed, row, fields, trees.meter))
        return
    said = [each for each in row.embedded_objects(list_name) if each.get("role") != "exit"]
    log = _requests(said, name, fields, trees)
    if any(logged.timed or logged.usage.prompt for logged in log):
        for tree in trees.of(log):
            tree.arrival_s = None  # files come in the order of their names, not of their times
            yield tree
    else:
        yield chain(name, row.origin, trees.meter, [each.turn for each in log if each.turn])


def _live_turns(said: list[str], row: Row, fields: JsonObject, meter: Meter) -> list[ChatRequest]:
    """Only the user's side is given, so the model's own replies go between."""
    turns: list[ChatRequest] = []
    history: Transcript[Message] = Transcript()
    for words in said:
        history = history.plus([meter.message(Row({"role": "user", "content": words}, row.origin))])
        turns.append(ChatRequest(history, fields))
        history = history.plus([meter.unknown_reply(turns[-1].output_tokens)])
    return turns


def _requests(
    said: list[Row], name: str, fields: JsonObject, trees: LogTrees
) -> list[LoggedRequest]:
    """One for each reply. An agent never sent what follows its last."""
    log: list[LoggedRequest] = []
    history: Transcript[Message] = Transcript()
    path = trees.prompts.path(ChatRequest((), fields).pieces())
    asked_s = None
    messages = chat_messages(said)
    by_path = {row.path: row for row in said}
    for row in messages:
        kept = {key: row.value[key] for key in MESSAGE_KEYS if row.get(key) is not None}
        message = trees.meter.message(Row({"content": "", **kept}, row.origin, row.path))
        written = by_path[row.path]
        extra = written.inner("extra") or written
        at_s = extra.time_s("timestamp")
        is_asked = bool(history) and history[-1].role != "assistant"
        if message.role == "assistant" and is_asked and not written.get("is_demo"):
            usage = _usage(extra)
            tokens = message.tokens if usage.output is None else usage.output
            start_s = at_s if asked_s is None or at_s is None else min(asked_s, at_s)
            logged = LoggedRequest(
                origin=row.origin, sender=SentBy(name, name, is_named_openly=True), usage=usage
            )
            logged.turn, logged.prompt = ChatRequest(history, fields, tokens), path
            if at_s is not None and start_s is not None:
                logged.timed, logged.start_s, logged.api_time_s = True, start_s, at_s - start_s
            log.append(logged)
        asked_s = at_s or asked_s
        history, path = history.plus([message]), trees.prompts.path(message.pieces, path)
    if not log and history and history[-1].role in ("user", "tool"):
        log.append(LoggedRequest(origin=said[0].origin, turn=ChatRequest(history, fields)))
    return log


def _usage(extra: Row) -> TokenCounts:
    response = extra.inner("response")
    return reply_of(response.value, extra.origin).usage if response else usage_of(extra)
