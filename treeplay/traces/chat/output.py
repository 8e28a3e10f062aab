"""Find the generated text in a chat message, or in a delta of its stream."""

from typing import Any

from treeplay.traces.model import JsonObject

# A gateway may give the same reasoning under several of these, so only the first one counts.
REASONING_FIELDS = (
    *("reasoning_content", "reasoning", "reasoning_text", "reasoning_details"),
    *("thinking", "thinking_blocks"),
)
# A reply may have one of these fields in place of `content` or `tool_calls`.
OTHER_ANSWER_FIELDS = ("refusal", "function_call", "audio")
# Only these keys hold generated text. Others hold ids, signatures or encrypted reasoning.
_TEXT_KEYS = ("text", "summary", "thinking", "transcript", "name", "arguments", "input")


def generated_text(value: Any) -> str:
    """Return the text in a field's value, which is a string, an object or a list of objects."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(map(generated_text, value))
    if isinstance(value, dict):
        return "".join([generated_text(value[key]) for key in _TEXT_KEYS if key in value])
    return ""


def reasoning_in(message: JsonObject) -> str:
    return _first_text(message, REASONING_FIELDS)


def other_answer_in(message: JsonObject) -> str:
    return _first_text(message, OTHER_ANSWER_FIELDS)


def _first_text(message: JsonObject, names: tuple[str, ...]) -> str:
    texts = (generated_text(message[name]) for name in names if name in message)
    return next(filter(None, texts), "")
