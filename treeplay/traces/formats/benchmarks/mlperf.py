"""Read MLPerf's agentic JSONL, as mlcommons/endpoints defines it. Each row is a message.

Each `user` or `tool` row is a request that holds all rows up to it. The first user row's tools and
output limit are the defaults for the rest. A missing or repeated `turn` makes the conversation
malformed. Rows may come in any order, so all are read before the first tree is built.
"""

from collections import defaultdict
from collections.abc import Iterator

from treeplay.traces.chat.bodies import LIMIT_NAMES
from treeplay.traces.chat.history import MESSAGE_KEYS, chat_messages, role_of
from treeplay.traces.chat.tools import chat_tools
from treeplay.traces.infer.conversation import ChatRequest, request_fields, single_agent_tree
from treeplay.traces.infer.messages import Message, PromptMeter
from treeplay.traces.model import JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.transcript import Transcript

NAME = "mlperf"


def claims(row: Row) -> bool:
    return _is_header(row) or {"conversation_id", "role"} <= row.value.keys()


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    meter = PromptMeter(options)
    conversations: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if _is_header(row):
            yield Skipped(row.origin, "header", "the row describes the data set")
            continue
        try:
            conversations[row.required(row.identifier, "conversation_id")].append(row)
        except Malformed as error:
            yield error.skipped
    for name in list(conversations):
        try:
            ordered = _in_turn_order(conversations.pop(name))
            yield single_agent_tree(name, ordered[0].origin, meter, _chat_requests(ordered, meter))
        except Malformed as error:
            yield error.skipped


def _is_header(row: Row) -> bool:
    return row.value.get("_type") == "dataset_metadata"


def _in_turn_order(rows: list[Row]) -> list[Row]:
    numbered = [(row.required(row.count, "turn"), row) for row in rows]
    numbered.sort(key=lambda pair: pair[0])
    first_turn = min(numbered[0][0], 1)  # turns count from 0 or from 1
    for expected, (turn, row) in enumerate(numbered, start=first_turn):
        if turn != expected:
            raise row.value_error("turn", f"{expected}, or restore the rows of its conversation")
    return [row for _, row in numbered]


def _chat_requests(rows: list[Row], meter: PromptMeter) -> list[ChatRequest]:
    system = next(filter(None, (row.text("system") for row in rows)), None)
    history: Transcript[Message] = Transcript()
    if system:
        prompt = Row({"role": "system", "content": system}, rows[0].origin)
        history = history.plus([meter.message(prompt)])
    messages_by_row = [_messages_in_row(row, meter) for row in rows]
    first_user_row = next((row for row in rows if role_of(row) == "user"), rows[0])
    default_tools = _tools_field(first_user_row)
    default_limit = first_user_row.count(LIMIT_NAMES)
    turns = []
    following_by_row = [*messages_by_row[1:], []]
    for row, messages, following in zip(rows, messages_by_row, following_by_row, strict=True):
        history = history.plus(messages)
        if messages[0].role in ("user", "tool"):
            reply_tokens = None
            if following and following[0].role == "assistant":
                reply_tokens = following[0].tokens
            limit = row.count(LIMIT_NAMES) or default_limit
            tools = _tools_field(row) or default_tools
            pause_s = row.duration("delay_seconds")
            turns.append(ChatRequest(history, tools, reply_tokens, limit, pause_s))
    return turns


def _tools_field(row: Row) -> JsonObject:
    return request_fields({"tools": chat_tools(row) or None}, row)


def _messages_in_row(row: Row, meter: PromptMeter) -> list[Message]:
    role = role_of(row)
    if results := row.objects("tool_results"):
        return [meter.message(_tool_message(result)) for result in results]
    message = {key: row.value[key] for key in MESSAGE_KEYS if row.get(key) is not None}
    if "content" not in message and role != "assistant":
        raise Malformed(row.origin, "the row has neither content nor tool_results", "add one")
    message.setdefault("content", None if "tool_calls" in message else "")
    return list(map(meter.message, chat_messages([Row(message, row.origin)])))


def _tool_message(result: Row) -> Row:
    call_id = result.required(result.identifier, "tool_call_id")
    content = result.get("content")
    message = {"role": "tool", "tool_call_id": call_id, "content": content or ""}
    return Row(message, result.origin, result.path)
