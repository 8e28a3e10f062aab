"""Tool definitions, tool choices and tool calls."""

import json
from collections.abc import Iterator
from typing import Any

from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

_SCHEMA = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")
_GROUPED = ("tools", "functionDeclarations", "function_declarations")
_ARGUMENTS = ("arguments", "input", "args", "parameters", "action")
_CHOICES = {"auto": "auto", "any": "required", "required": "required", "none": "none"}


def chat_tools(row: Row, name: str = "tools") -> list[JsonObject] | None:
    if row.get(name) is None or row.get(name) == "":
        return None
    return [tool for listed in row.embedded_objects(name) for tool in _tools_in(listed)]


def _tools_in(row: Row) -> Iterator[JsonObject]:
    row = row.inner("toolSpec") or row
    if function := row.inner("function"):
        function.required(function.text, "name")
        yield row.value if row.get("type") else {"type": "function", **row.value}
    elif isinstance(row.get(_GROUPED), list):
        for member in row.objects(_GROUPED) or []:
            yield from _tools_in(member)
    else:
        # A tool that the provider runs, such as a web search, has only a type.
        defined: JsonObject = {"name": row.required(row.text, ("name", "type"))}
        if description := row.text("description"):
            defined["description"] = description
        schema = row.inner(_SCHEMA)
        schema = schema and (schema.inner("json") or schema)
        defined["parameters"] = schema.value if schema else {"type": "object", "properties": {}}
        yield {"type": "function", "function": defined}


def chat_tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict) or "function" in choice:
        return choice
    if choice.get("name"):
        return {"type": "function", "function": {"name": choice["name"]}}
    return _CHOICES.get(str(choice.get("type")))


def is_chat_call(call: Any) -> bool:
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        return False
    is_named = all(isinstance(call.get(key), str) for key in ("id", "type"))
    return is_named and all(isinstance(function.get(key), str) for key in ("name", "arguments"))


def chat_call(row: Row, spare_id: str) -> JsonObject:
    function = row.inner(("function", "value")) or row
    arguments = function.get(_ARGUMENTS)
    if row.get("type") == "custom_tool_call":  # its input is free text
        arguments = {"input": arguments}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    spellings = ("name", "toolName", "type") if row.get("action") else ("name", "toolName")
    name = function.required(function.text, spellings)
    return {
        "id": row.label(("call_id", "id", "toolUseId", "toolCallId")) or spare_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments or "{}"},
    }
