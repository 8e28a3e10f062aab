"""This module checks which parts of a recorded chat request the other APIs can carry.

A trace keeps its messages and fields in the form of the chat API. What has no equivalent on
Messages and Responses is refused, since leaving it out would send another workload.
"""

from typing import Any

from treeplay.traces.chat.parts import is_chat_part
from treeplay.traces.chat.tools import is_chat_call
from treeplay.traces.model import JsonObject

# These change the prompt, and each is given with the value that leaves it as it is.
_CHAT_ONLY_FIELDS = {"continue_final_message": False, "add_generation_prompt": True}


class Unsendable(Exception):
    """An API has no way to carry a part of a request. The message names that part."""


def portable_parts(message: JsonObject) -> list[JsonObject]:
    """Return a chat message's content as parts of text and images, with no empty text."""
    if message["role"] == "function":
        raise Unsendable("a message with the role function")
    if not all(map(is_chat_call, message.get("tool_calls") or ())):
        raise Unsendable("a tool call that is not a function's")
    content = message.get("content")
    if not isinstance(content, list):
        return [{"type": "text", "text": content}] if content else []
    parts = []
    for part in content:
        if not is_chat_part(part):
            raise Unsendable("content of an unknown type")
        kind = part["type"]
        if kind in ("text", "refusal"):
            if part[kind]:
                parts.append({"type": "text", "text": part[kind]})
        elif kind == "image_url" and isinstance(part[kind].get("url"), str):
            parts.append(part)
        else:
            raise Unsendable(f"content of the type {kind}")
    return parts


def portable_fields(chat_fields: JsonObject) -> JsonObject:
    """Return a copy of a chat request's fields, once they are known to have the usual forms.

    Fields that an API does not define, such as `seed`, stay. They are extensions of the server.
    """
    fields = dict(chat_fields)
    fields.pop("ignore_eos", None)  # Each API has its own field that forces the length.
    for name, neutral in _CHAT_ONLY_FIELDS.items():
        if fields.pop(name, neutral) != neutral:
            raise Unsendable(f"the field {name}")
    choice = fields.get("tool_choice", "auto")
    if choice not in ("auto", "required", "none") and not _names_function(choice):
        raise Unsendable("this form of tool_choice")
    if not all(map(_names_function, fields.get("tools") or ())):
        raise Unsendable("a tool that is not a function")
    if "response_format" in fields and not _is_usual_format(fields["response_format"]):
        raise Unsendable("this form of response_format")
    return fields


def _names_function(tool: Any) -> bool:
    function = tool.get("function") if isinstance(tool, dict) else None
    return isinstance(function, dict) and "name" in function


def _is_usual_format(response_format: Any) -> bool:
    return (
        isinstance(response_format, dict)
        and response_format.get("type") in ("text", "json_object", "json_schema")
        and isinstance(response_format.get("json_schema", {}), dict)
    )
