"""Convert tool definitions, tool choices and tool calls to their chat completions form."""

import json
from collections.abc import Iterator
from typing import Any

from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")
_TOOL_GROUP_FIELDS = ("tools", "functionDeclarations", "function_declarations")
_ARGUMENT_FIELDS = ("arguments", "input", "args", "parameters", "action")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "required": "required", "none": "none"}


def chat_tools(row: Row, name: str = "tools") -> list[JsonObject] | None:
    if row.get(name) is None or row.get(name) == "":
        return None
    return [tool for entry in row.embedded_objects(name) for tool in _tools_in(entry)]


def _tools_in(row: Row) -> Iterator[JsonObject]:
    row = row.inner("toolSpec") or row
    if function := row.inner("function"):
        function.required(function.text, "name")
        yield row.value if row.get("type") else {"type": "function", **row.value}
    elif isinstance(row.get(_TOOL_GROUP_FIELDS), list):
        for member in row.objects(_TOOL_GROUP_FIELDS) or []:
            yield from _tools_in(member)
    else:
        # A tool that the provider runs, such as a web search, has only a type.
        definition: JsonObject = {"name": row.required(row.text, ("name", "type"))}
        if description := row.text("description"):
            definition["description"] = description
        schema = row.inner(_SCHEMA_FIELDS)
        if schema:
            schema = schema.inner("json") or schema  # Bedrock nests the schema under `json`
        definition["parameters"] = schema.value if schema else {"type": "object", "properties": {}}
        yield {"type": "function", "function": definition}


def chat_tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict) or "function" in choice:
        return choice
    if choice.get("name"):
        return {"type": "function", "function": {"name": choice["name"]}}
    return _TOOL_CHOICES.get(str(choice.get("type")))


def is_chat_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return False
    is_named = all(isinstance(call.get(key), str) for key in ("id", "type"))
    return is_named and all(isinstance(function.get(key), str) for key in ("name", "arguments"))


def chat_call(row: Row, fallback_id: str) -> JsonObject:
    function = row.inner(("function", "value")) or row
    arguments = function.get(_ARGUMENT_FIELDS)
    if row.get("type") == "custom_tool_call":  # its input is free text
        arguments = {"input": arguments}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    name_fields = ("name", "toolName", "type") if row.get("action") else ("name", "toolName")
    name = function.required(function.text, name_fields)
    return {
        "id": row.identifier(("call_id", "id", "toolUseId", "toolCallId")) or fallback_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments or "{}"},
    }
