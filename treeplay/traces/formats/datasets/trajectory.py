"""Finished conversations as lists of messages: bare, or in an agent's trajectory file."""

import math
import re
from collections.abc import Iterator

from treeplay.traces.chat.bodies import LIMIT_NAMES, holds_request, sent_fields
from treeplay.traces.chat.history import MESSAGE_KEYS, chat_messages
from treeplay.traces.chat.replies import reply_of
from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.conversation import ChatRequest, chain, request_fields
from treeplay.traces.infer.log_reader import lacks_most_text
from treeplay.traces.infer.log_trees import LogTrees
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.infer.messages import Message, Meter
from treeplay.traces.model import NOTE, JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.transcript import Transcript

NAME = "trajectory"

_LISTS = (
    *("messages", "history", "trajectory", "traj", "turns", "dialog", "dialogue", "chat"),
    *("chosen_messages", "chosen", "prompt"),
)
# Beside `messages`, the first mark a finished run of an agent, and the second one request.
_OF_A_RUN = ("instance_id", "traj_id", "resolved")
_OF_ONE_CALL = (*LIMIT_NAMES, "response", "response_body", "choices")
_OF_A_REQUEST = (*_OF_ONE_CALL, "usage", "timestamp")
# A reply's counts are under one of the first names, perhaps inside objects with the second.
_COUNTS = ("usage", "usage_metadata", "usageMetadata", "token_usage", "tokens", "metrics")
_HOLDERS = ("extra", "response", "metrics", "metadata", "response_metadata")
_NAMES_TOKENS = re.compile(
    r"(prompt|input|completion|output)(_?tokens?(_?count)?)?|tokens_?(in|out)", re.IGNORECASE
)
# With these names, some agents count the cache's tokens in the input and some do not.
_UNCLEAR_CACHE = ("cache", "cache_read", "cache_reads", "cache_write", "cache_writes")
_CAPITAL = re.compile(r"[A-Z]")
_UNKNOWN_COUNTS = (
    "a reply's tokens are counted under names that treeplay does not know; "
    "record the agent with treeplay record"
)
_MISSING_TEXT = "the text holds under half of the logged tokens, so the prompts are generated"


def claims(row: Row) -> bool:
    if row.get("trajectory_format") is not None:
        return True
    if not holds_request(row):
        return _is_message(row.value) or _list_name(row) is not None
    if (name := _list_name(row)) is None:
        return False
    if row.get(_OF_A_RUN) is not None and row.get(_OF_A_REQUEST) is None:
        return True
    # Replies that have their own counts were each a request.
    listed = (Row(each, row.origin) for each in row.embedded(name) if isinstance(each, dict))
    return row.get(_OF_ONE_CALL) is None and any(map(_counts_of, listed))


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
        if any(each.turn and lacks_most_text(each.turn, each.usage.prompt) for each in log):
            yield Skipped(row.origin, NOTE, _MISSING_TEXT)
            for logged in log:
                logged.turn = logged.prompt = None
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
    is_cache_apart = any(map(_has_cache_apart, filter(None, map(_counts_of, said))))
    for row in messages:
        kept = {key: row.value[key] for key in MESSAGE_KEYS if row.get(key) is not None}
        message = trees.meter.message(Row({"content": "", **kept}, row.origin, row.path))
        written = by_path[row.path]
        extra = written.inner("extra") or written
        at_s = extra.time_s("timestamp")
        is_asked = bool(history) and history[-1].role != "assistant"
        if message.role == "assistant" and is_asked and not written.get("is_demo"):
            usage = _usage(written, is_cache_apart)
            tokens = message.tokens if usage.output is None else usage.output
            start_s = at_s if asked_s is None or at_s is None else min(asked_s, at_s)
            logged = LoggedRequest(
                origin=row.origin, sender=SentBy(name, name, is_named_openly=True), usage=usage
            )
            logged.turn, logged.prompt = ChatRequest(history, fields, tokens), path
            logged.guessed_output = message.tokens
            if at_s is not None and start_s is not None:
                logged.timed, logged.start_s, logged.api_time_s = True, start_s, at_s - start_s
            log.append(logged)
        asked_s = at_s or asked_s
        history, path = history.plus([message]), trees.prompts.path(message.pieces, path)
    if not log and history and history[-1].role in ("user", "tool"):
        log.append(LoggedRequest(origin=said[0].origin, turn=ChatRequest(history, fields)))
    return log


def _counts_of(message: Row, depth: int = 3) -> Row | None:
    """Return the innermost object that holds a reply's counts of tokens."""
    for holder in filter(None, map(message.inner, _HOLDERS if depth else ())):
        if found := _counts_of(holder, depth - 1):
            return found
    for counts in filter(None, map(message.inner, _COUNTS)):
        if any(map(_NAMES_TOKENS.fullmatch, counts.value)):
            return counts
    return None


def _has_cache_apart(counts: Row) -> bool:
    """Cline's `cached`, its cache's reads and writes, is part of `prompt` with some providers."""
    return (counts.count("cached") or 0) > (counts.count("prompt") or math.inf)


def _usage(message: Row, is_cache_apart: bool) -> TokenCounts:
    if (counts := _counts_of(message)) is None:
        extra = message.inner("extra") or message
        response = extra.inner("response")
        return reply_of(response.value, extra.origin).usage if response else usage_of(extra)
    if (prompt := counts.count("prompt")) is not None:
        prompt += (counts.count("cached") or 0) if is_cache_apart else 0
        return TokenCounts(prompt or None, counts.count("completion") or None)
    snake_case = {_CAPITAL.sub(r"_\g<0>", name).lower(): v for name, v in counts.value.items()}
    usage = usage_of(Row({"usage": snake_case | counts.value}, counts.origin, counts.path))
    is_unread = usage == TokenCounts() and any(
        value for name, value in counts.value.items() if _NAMES_TOKENS.fullmatch(name)
    )
    if is_unread or any(map(snake_case.get, _UNCLEAR_CACHE)):
        raise Malformed(message.origin, _UNKNOWN_COUNTS)
    return usage
