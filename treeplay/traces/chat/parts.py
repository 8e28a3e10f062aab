"""Sort the content of one message into text, reasoning, media, tool calls and tool results.

Encrypted reasoning is dropped. A call that the provider ran itself, such as a web search, becomes
its JSON as text. Images and documents become `image_url` and `file` parts, and must be URLs or
inline data: a part that names a local file is malformed.
"""

import json
from typing import Any

from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Malformed, Row

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_TEXT_FIELDS = ("text", "value", "content", "thinking", "refusal")
_REASONING_TYPES = ("thinking", "reasoning")
_TOOL_CALL_TYPES = (
    *("tool_use", "tool_call", "tool-call", "function_call", "custom_tool_call"),
    "local_shell_call",
)
TOOL_RESULT_TYPES = (
    *("tool_result", "tool-result", "tool_call_response", "function_call_output"),
    *("custom_tool_call_output", "local_shell_call_output"),
)
_RESULT_ID_FIELDS = ("tool_use_id", "call_id", "tool_call_id", "toolUseId", "toolCallId", "id")
_RESULT_FIELDS = ("content", "output", "response", "result", "value")
_ENCRYPTED_TYPES = ("redacted_thinking", "compaction")
# The provider ran these tools itself, so to another server their calls and results are only text.
_PROVIDER_TOOL_SUFFIXES = (
    "_tool_use",
    "_tool_result",
    "_call",
    "_output",
    "_reference",
    "search_result",
)
_CHAT_MEDIA_TYPES = ("image_url", "audio_url", "video_url", "input_audio", "file")
_MEDIA_TYPES = (*_CHAT_MEDIA_TYPES, "image", "input_image", "document", "input_file", "blob", "uri")
# Gemini and Bedrock have no `type`; a part's only key says what it is.
_TYPE_OF_KEY = {
    **dict.fromkeys(("toolUse", "functionCall", "function_call"), "tool_call"),
    **dict.fromkeys(("toolResult", "functionResponse", "function_response"), "tool_result"),
    "cachePoint": "compaction",
}


def is_chat_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind = part.get("type")
    if kind in ("text", "refusal"):
        return isinstance(part.get(kind), str)
    return kind in _CHAT_MEDIA_TYPES and isinstance(part.get(kind), dict)


class MessageParts:
    """This class holds the content of one message, sorted by type."""

    def __init__(self, row: Row, name: str | tuple[str, ...], is_lenient: bool) -> None:
        """Sort the content under `name`. With `is_lenient`, an unknown part is taken as text."""
        self.visible: list[JsonObject] = []  # text and media, as chat parts
        self.reasoning: list[str] = []
        self.calls: list[Row] = []
        self.results: list[tuple[str | None, str]] = []  # a tool call's id, and its result
        self._is_lenient = is_lenient
        content = row.get(name)
        for index, part in enumerate(content if isinstance(content, list) else [content]):
            path = f"{row.path}{row.spelling(name)}[{index}]."
            if isinstance(part, str):
                self._add_text(part)
            elif isinstance(part, dict):
                self._add(Row(part, row.origin, path))
            elif part is not None:
                raise row.type_error(name, "a string or a list of parts")

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self.visible if part["type"] == "text")

    @property
    def content(self) -> str | list[JsonObject]:
        return self.text if all(part["type"] == "text" for part in self.visible) else self.visible

    def _add_text(self, text: str) -> None:
        if text:
            self.visible.append({"type": "text", "text": text})

    def _add(self, part: Row) -> None:
        try:
            self._classify(part)
        except Malformed:
            if not self._is_lenient:
                raise
            self._add_text(_as_text(part.value))

    def _classify(self, part: Row) -> None:
        kind = part.text("type")
        if not kind:
            for key in part.value.keys() & _TYPE_OF_KEY.keys():
                if inner := part.inner(key):
                    kind = _TYPE_OF_KEY[key]
                    part = inner
        if kind in _TEXT_TYPES or (kind is None and "text" in part.value):
            self._add_text(part.required(part.text, _TEXT_FIELDS))
        elif kind in _REASONING_TYPES:
            name = next((name for name in (*_TEXT_FIELDS, "summary") if part.get(name)), "text")
            self.reasoning.append(MessageParts(part, name, self._is_lenient).text)
        elif kind in _TOOL_CALL_TYPES:
            self.calls.append(part)
        elif kind in TOOL_RESULT_TYPES:
            self.results.append((part.identifier(_RESULT_ID_FIELDS), self._result_text(part)))
        elif kind in _MEDIA_TYPES:
            self.visible.append(_media(part, kind))
        elif kind and kind.endswith(_PROVIDER_TOOL_SUFFIXES):
            self._add_text(_as_text(part.value))
        elif kind not in _ENCRYPTED_TYPES:
            raise Malformed(
                part.origin,
                f"{part.path[:-1]} is a content part of an unknown type",
                'write it as {"type": "text", "text": ...}',
            )

    def _result_text(self, part: Row) -> str:
        """Return a tool result's text, and add its media to `visible`.

        A tool message holds only text, so the media go into a message after it.
        """
        result = part.get(_RESULT_FIELDS)
        if not isinstance(result, str | list | None):
            return _as_text(result)
        try:
            inner = MessageParts(part, _RESULT_FIELDS, is_lenient=False)
        except Malformed:  # the list holds the tool's own values, and not content parts
            return _as_text(result)
        self.visible += [media for media in inner.visible if media["type"] != "text"]
        return inner.text


def _media(part: Row, kind: str) -> JsonObject:
    if is_chat_part(part.value):
        return part.value
    source = part.inner("source") or part
    if source.get("type") == "text":
        return {"type": "text", "text": source.required(source.text, "data")}
    url = None
    media_type = source.text(("media_type", "mime_type"))
    if media_type and (data := source.text(("data", "content"))):
        url = f"data:{media_type};base64,{data}"
    url = url or source.text(("url", "uri", "image_url", "file_data", "file_url", "value", kind))
    if not url or not url.startswith(("http://", "https://", "data:")):
        remedy = "give its URL or its data, as local and stored files are not read"
        raise Malformed(part.origin, f"{part.path[:-1]} names a file", remedy)
    if kind in ("document", "input_file", "file"):
        return {"type": "file", "file": {"file_data": url}}
    kind = kind if kind.endswith("_url") else "image_url"
    return {"type": kind, kind: {"url": url}}


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        # `cache_control` moves from turn to turn, and no model sees it.
        value = {key: item for key, item in value.items() if key != "cache_control"}
    return json.dumps(value, ensure_ascii=False)
