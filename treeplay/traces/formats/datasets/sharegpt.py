"""Read ShareGPT files. Each row is a finished conversation.

A request is sent, with no pause, for each reply and for a last unanswered message. LLaMA-Factory's
`system`, `tools`, `function_call` and `observation` become their OpenAI equivalents.
"""

import itertools
import json
from collections import deque
from collections.abc import Iterator

from treeplay.traces.infer.conversation import request_fields, single_agent_tree, transcript_turns
from treeplay.traces.infer.messages import PromptMeter
from treeplay.traces.model import JsonObject, Skipped, Tree
from treeplay.traces.read.rows import FieldName, Malformed, ReadOptions, Row

NAME = "sharegpt"

_LIST_FIELDS = ("conversations", "conversation")
_SPEAKER_FIELDS = ("from", "role")
_TEXT_FIELDS = ("value", "content")
_ROLE_OF_SPEAKER = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
    "function_call": "function_call",
}


def claims(row: Row) -> bool:
    return any(isinstance(row.get(name), list) for name in _LIST_FIELDS)


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    meter = PromptMeter(options)
    for number, row in enumerate(rows, start=1):
        try:
            name = row.identifier(("id", "conversation_id")) or f"conversation-{number}"
            messages = [meter.message(Row(message, row.origin)) for message in _transcript(row)]
            yield single_agent_tree(
                name, row.origin, meter, transcript_turns(messages, _tools_field(row))
            )
        except Malformed as error:
            yield error.skipped


def _transcript(row: Row) -> Iterator[JsonObject]:
    if system := row.text("system"):
        yield {"role": "system", "content": system}
    call_ids = (f"call_{number}" for number in itertools.count(1))
    unanswered: deque[str] = deque()
    for entry in row.required(row.objects, _LIST_FIELDS):
        role = _ROLE_OF_SPEAKER.get(entry.required(entry.text, _SPEAKER_FIELDS).strip().lower())
        text = entry.required(entry.text, _TEXT_FIELDS)
        if role is None:
            raise entry.value_error(_SPEAKER_FIELDS, f"one of {', '.join(_ROLE_OF_SPEAKER)}")
        if role == "function_call":
            calls = [_tool_call(next(call_ids), call) for call in _objects_in(entry, _TEXT_FIELDS)]
            unanswered = deque(call["id"] for call in calls)
            yield {"role": "assistant", "content": None, "tool_calls": calls}
        elif role == "tool":
            call_id = unanswered.popleft() if unanswered else next(call_ids)
            yield {"role": role, "tool_call_id": call_id, "content": text}
        else:
            yield {"role": role, "content": text}


def _tool_call(call_id: str, call: JsonObject) -> JsonObject:
    arguments = call.get("arguments") or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": call.get("name"), "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def _tools_field(row: Row) -> JsonObject:
    definitions = _objects_in(row, "tools") if row.get("tools") else []
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in definitions
    ]
    return request_fields({"tools": tools or None}, row)


def _objects_in(row: Row, name: FieldName) -> list[JsonObject]:
    """Return the tools or tool calls under a field, which holds them as JSON inside a string."""
    value = row.embedded(name)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise row.value_error(name, "a JSON object or a list of them")
    return items
