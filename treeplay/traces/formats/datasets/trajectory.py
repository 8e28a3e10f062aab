"""Read finished conversations that are lists of messages, bare or in an agent's trajectory file.

Each reply is a request. A list of bare strings under `turns`, as in MT-Bench, holds only the user's
side, and the model's live replies go between.

A reply's own token counts are used wherever it has them. If the text holds under half of those
tokens, as in Cline's history, which lacks the system prompt, the prompts are generated. Counts are
refused if it is unclear whether the input includes the cache reads.
"""

import math
import re
from collections.abc import Iterator

from treeplay.traces.chat.bodies import LIMIT_NAMES, holds_request, sent_fields
from treeplay.traces.chat.history import MESSAGE_KEYS, chat_messages
from treeplay.traces.chat.replies import reply_of
from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.conversation import ChatRequest, request_fields, single_agent_tree
from treeplay.traces.infer.logs.reader import lacks_most_text
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.logs.trees import LogTreeBuilder
from treeplay.traces.infer.messages import Message, PromptMeter
from treeplay.traces.model import NOTE, JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.transcript import Transcript

NAME = "trajectory"

_MESSAGE_LIST_FIELDS = (
    *("messages", "history", "trajectory", "traj", "turns", "dialog", "dialogue", "chat"),
    *("chosen_messages", "chosen", "prompt"),
)
# Beside `messages`, these fields show whether a row is a finished agent run or a single request.
_AGENT_RUN_FIELDS = ("instance_id", "traj_id", "resolved")
_SINGLE_CALL_FIELDS = (*LIMIT_NAMES, "response", "response_body", "choices")
_REQUEST_FIELDS = (*_SINGLE_CALL_FIELDS, "usage", "timestamp")
# A reply's counts are under a usage field, which may be nested in the parent fields.
_USAGE_FIELDS = ("usage", "usage_metadata", "usageMetadata", "token_usage", "tokens", "metrics")
_USAGE_PARENT_FIELDS = ("extra", "response", "metrics", "metadata", "response_metadata")
_TOKEN_COUNT_NAME = re.compile(
    r"(prompt|input|completion|output)(_?tokens?(_?count)?)?|tokens_?(in|out)", re.IGNORECASE
)
# With these names, some agents include the cached tokens in the input and some do not.
_AMBIGUOUS_CACHE_FIELDS = ("cache", "cache_read", "cache_reads", "cache_write", "cache_writes")
_CAPITAL = re.compile(r"[A-Z]")
_MISSING_TEXT_MESSAGE = (
    "the text holds under half of the logged tokens, so the prompts are generated"
)


def claims(row: Row) -> bool:
    if row.get("trajectory_format") is not None:
        return True
    if not holds_request(row):
        return _is_message(row.value) or _message_list_field(row) is not None
    if (name := _message_list_field(row)) is None:
        return False
    if row.get(_AGENT_RUN_FIELDS) is not None and row.get(_REQUEST_FIELDS) is None:
        return True
    # A reply that has its own token counts came from a request of its own.
    messages = (Row(item, row.origin) for item in row.embedded(name) if isinstance(item, dict))
    return row.get(_SINGLE_CALL_FIELDS) is None and any(map(_counts_of, messages))


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    trees = LogTreeBuilder(options)
    for number, row in enumerate(_conversations(rows), start=1):
        try:
            yield from _read_conversation(row, f"conversation-{number}", trees)
        except Malformed as error:
            yield error.skipped
        trees.forget_prompts()


def _is_message(value: object) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    return "content" in value or "parts" in value


def _message_list_field(row: Row) -> str | None:
    for name in _MESSAGE_LIST_FIELDS:
        items = row.embedded(name)
        if isinstance(items, list) and items:
            is_user_turns = isinstance(items[0], str) and name == "turns"
            if is_user_turns or _is_message(items[0]):
                return name
    return None


def _conversations(rows: Iterator[Row]) -> Iterator[Row]:
    """Yield a row per conversation. Rows that are single messages are joined by list or file."""
    messages: list[Row] = []
    for row in rows:
        is_message = "role" in row.value
        if messages and (not is_message or _starts_new_conversation(messages[-1], row)):
            yield _as_conversation(messages)
            messages = []
        if is_message:
            messages.append(row)
        else:
            yield row
    if messages:
        yield _as_conversation(messages)


def _as_conversation(messages: list[Row]) -> Row:
    return Row({"messages": [message.value for message in messages]}, messages[0].origin)


def _starts_new_conversation(previous: Row, row: Row) -> bool:
    if row.opens_list or previous.origin.rpartition(":")[0] != row.origin.rpartition(":")[0]:
        return True
    session_fields = ("session_id", "conversation_id")
    return str(previous.get(session_fields)) != str(row.get(session_fields))


def _read_conversation(row: Row, name: str, trees: LogTreeBuilder) -> Iterator[Tree | Skipped]:
    if (list_name := _message_list_field(row)) is None:
        raise Malformed(row.origin, "the row holds no list of messages", "remove it")
    fields = request_fields(sent_fields(row), row)
    items = row.embedded(list_name)
    if all(isinstance(turn, str) for turn in items):
        yield single_agent_tree(
            name, row.origin, trees.meter, _live_turns(items, row, fields, trees.meter)
        )
        return
    messages = [item for item in row.embedded_objects(list_name) if item.get("role") != "exit"]
    log = _requests(messages, name, fields, trees)
    if any(logged.is_timed or logged.usage.prompt for logged in log):
        if any(logged.turn and lacks_most_text(logged.turn, logged.usage.prompt) for logged in log):
            yield Skipped(row.origin, NOTE, _MISSING_TEXT_MESSAGE)
            for logged in log:
                logged.turn = logged.prompt = None
        for tree in trees.build(log):
            tree.arrival_s = None  # files come in the order of their names, not of their times
            yield tree
    else:
        yield single_agent_tree(
            name, row.origin, trees.meter, [logged.turn for logged in log if logged.turn]
        )


def _live_turns(
    user_texts: list[str], row: Row, fields: JsonObject, meter: PromptMeter
) -> list[ChatRequest]:
    """Return a request for each user message, with placeholders for the live replies between."""
    turns: list[ChatRequest] = []
    history: Transcript[Message] = Transcript()
    for text in user_texts:
        history = history.plus([meter.message(Row({"role": "user", "content": text}, row.origin))])
        turns.append(ChatRequest(history, fields))
        history = history.plus([meter.unknown_reply(turns[-1].output_tokens)])
    return turns


def _requests(
    originals: list[Row], name: str, fields: JsonObject, trees: LogTreeBuilder
) -> list[LoggedRequest]:
    """Return a request for each reply. Messages after the last reply were never sent."""
    log: list[LoggedRequest] = []
    history: Transcript[Message] = Transcript()
    path = trees.prompts.path(ChatRequest((), fields).pieces())
    previous_s = None  # the latest timestamp of the messages so far
    converted = chat_messages(originals)
    original_by_path = {row.path: row for row in originals}
    excludes_cache = any(map(_prompt_excludes_cache, filter(None, map(_counts_of, originals))))
    for row in converted:
        chat_fields = {key: row.value[key] for key in MESSAGE_KEYS if row.get(key) is not None}
        message = trees.meter.message(Row({"content": "", **chat_fields}, row.origin, row.path))
        original = original_by_path[row.path]
        extra = original.inner("extra") or original
        at_s = extra.time_s("timestamp")
        follows_input = bool(history) and history[-1].role != "assistant"
        if message.role == "assistant" and follows_input and not original.get("is_demo"):
            usage = _usage(original, excludes_cache)
            output_tokens = message.tokens if usage.output is None else usage.output
            logged = LoggedRequest(
                origin=row.origin, sender=Sender(name, name, is_id_public=True), usage=usage
            )
            logged.turn = ChatRequest(history, fields, output_tokens)
            logged.prompt = path
            logged.estimated_output_tokens = message.tokens
            if at_s is not None:
                logged.is_timed = True
                logged.start_s = at_s if previous_s is None else min(previous_s, at_s)
                logged.api_time_s = at_s - logged.start_s
            log.append(logged)
        previous_s = at_s or previous_s
        history = history.plus([message])
        path = trees.prompts.path(message.pieces, path)
    if not log and history and history[-1].role in ("user", "tool"):
        log.append(LoggedRequest(origin=originals[0].origin, turn=ChatRequest(history, fields)))
    return log


def _counts_of(message: Row, depth: int = 3) -> Row | None:
    """Return the innermost object that holds a reply's token counts."""
    for holder in filter(None, map(message.inner, _USAGE_PARENT_FIELDS if depth else ())):
        if found := _counts_of(holder, depth - 1):
            return found
    for counts in filter(None, map(message.inner, _USAGE_FIELDS)):
        if any(map(_TOKEN_COUNT_NAME.fullmatch, counts.value)):
            return counts
    return None


def _prompt_excludes_cache(counts: Row) -> bool:
    """Return whether `cached` exceeds `prompt`, and so cannot be a part of it.

    Cline's `cached` sums cache reads and writes. Only with some providers does `prompt` include it.
    """
    return (counts.count("cached") or 0) > (counts.count("prompt") or math.inf)


def _usage(message: Row, excludes_cache: bool) -> TokenCounts:
    if (counts := _counts_of(message)) is None:
        extra = message.inner("extra") or message
        response = extra.inner("response")
        return reply_of(response.value, extra.origin).usage if response else usage_of(extra)
    if (prompt := counts.count("prompt")) is not None:
        if excludes_cache:
            prompt += counts.count("cached") or 0
        return TokenCounts(prompt or None, counts.count("completion") or None)
    snake_case = {
        _CAPITAL.sub(r"_\g<0>", name).lower(): count for name, count in counts.value.items()
    }
    usage = usage_of(Row({"usage": snake_case | counts.value}, counts.origin, counts.path))
    has_unknown_names = usage == TokenCounts() and any(
        value for name, value in counts.value.items() if _TOKEN_COUNT_NAME.fullmatch(name)
    )
    if has_unknown_names or any(map(snake_case.get, _AMBIGUOUS_CACHE_FIELDS)):
        problem = "a reply's token counts have field names that treeplay does not know"
        raise Malformed(message.origin, problem, "record the agent with treeplay record")
    return usage
