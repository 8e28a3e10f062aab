"""The parts of one message: words, reasoning, media, tool calls and their results."""

import json
from typing import Any

from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Malformed, Row

_TEXT = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_WORDS = ("text", "value", "content", "thinking", "refusal")
_REASONING = ("thinking", "reasoning")
CALLS = (
    *("tool_use", "tool_call", "tool-call", "function_call", "custom_tool_call"),
    "local_shell_call",
)
RESULTS = (
    *("tool_result", "tool-result", "tool_call_response", "function_call_output"),
    *("custom_tool_call_output", "local_shell_call_output"),
)
_RESULT_ID = ("tool_use_id", "call_id", "tool_call_id", "toolUseId", "toolCallId", "id")
_RESULT = ("content", "output", "response", "result", "value")
_ENCRYPTED = ("redacted_thinking", "compaction")
# The provider ran these itself, so to another server they are only text.
_PROVIDERS = ("_tool_use", "_tool_result", "_call", "_output", "_reference", "search_result")
_CHAT_MEDIA = ("image_url", "audio_url", "video_url", "input_audio", "file")
_MEDIA = (*_CHAT_MEDIA, "image", "input_image", "document", "input_file", "blob", "uri")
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
    return kind in _CHAT_MEDIA and isinstance(part.get(kind), dict)


class Parts:
    """Sorts the content of one message."""

    def __init__(self, row: Row, name: str | tuple[str, ...], is_lenient: bool) -> None:
        """`is_lenient` takes a part of an unknown kind for text, and does not refuse it."""
        self.shown: list[JsonObject] = []  # text and media, as chat parts
        self.reasoning: list[str] = []
        self.calls: list[Row] = []
        self.results: list[tuple[str | None, str]] = []  # a call's id, and what it gave
        self._is_lenient = is_lenient
        content = row.get(name)
        for place, part in enumerate(content if isinstance(content, list) else [content]):
            path = f"{row.path}{row.spelling(name)}[{place}]."
            if isinstance(part, str):
                self._say(part)
            elif isinstance(part, dict):
                self._add(Row(part, row.origin, path))
            elif part is not None:
                raise row.misshapen(name, "a string or a list of parts")

    @property
    def words(self) -> str:
        return "\n".join(part["text"] for part in self.shown if part["type"] == "text")

    @property
    def content(self) -> str | list[JsonObject]:
        return self.words if all(part["type"] == "text" for part in self.shown) else self.shown

    def _say(self, words: str) -> None:
        if words:
            self.shown.append({"type": "text", "text": words})

    def _add(self, part: Row) -> None:
        try:
            self._sort(part)
        except Malformed:
            if not self._is_lenient:
                raise
            self._say(_as_text(part.value))

    def _sort(self, part: Row) -> None:
        kind = part.text("type")
        for key in () if kind else part.value.keys() & _TYPE_OF_KEY.keys():
            if inner := part.inner(key):
                kind, part = _TYPE_OF_KEY[key], inner
        if kind in _TEXT or (kind is None and "text" in part.value):
            self._say(part.required(part.text, _WORDS))
        elif kind in _REASONING:
            name = next((name for name in (*_WORDS, "summary") if part.get(name)), "text")
            self.reasoning.append(Parts(part, name, self._is_lenient).words)
        elif kind in CALLS:
            self.calls.append(part)
        elif kind in RESULTS:
            self.results.append((part.label(_RESULT_ID), self._result(part)))
        elif kind in _MEDIA:
            self.shown.append(_media(part, kind))
        elif kind and kind.endswith(_PROVIDERS):
            self._say(_as_text(part.value))
        elif kind not in _ENCRYPTED:
            raise Malformed(
                part.origin,
                f"{part.path[:-1]} is no kind of part that treeplay knows; "
                'write it as {"type": "text", "text": ...}',
            )

    def _result(self, part: Row) -> str:
        """A tool's message holds only text, so its pictures go into a message after it."""
        result = part.get(_RESULT)
        if not isinstance(result, str | list | None):
            return _as_text(result)
        try:
            inner = Parts(part, _RESULT, is_lenient=False)
        except Malformed:  # a list of the tool's own values
            return _as_text(result)
        self.shown += [shown for shown in inner.shown if shown["type"] != "text"]
        return inner.words


def _media(part: Row, kind: str) -> JsonObject:
    if is_chat_part(part.value):
        return part.value
    source = part.inner("source") or part
    if source.get("type") == "text":
        return {"type": "text", "text": source.required(source.text, "data")}
    if media_type := source.text(("media_type", "mime_type")):
        data = source.text(("data", "content"))
        url = data and f"data:{media_type};base64,{data}"
    else:
        url = None
    url = url or source.text(("url", "uri", "image_url", "file_data", "file_url", "value", kind))
    if not url or not url.startswith(("http://", "https://", "data:")):
        remedy = "give its URL or its data, as local and stored files are not read"
        raise Malformed(part.origin, f"{part.path[:-1]} names a file; {remedy}")
    if kind in ("document", "input_file", "file"):
        return {"type": "file", "file": {"file_data": url}}
    kind = kind if kind.endswith("_url") else "image_url"
    return {"type": kind, kind: {"url": url}}


def _as_text(value: Any) -> str:
    if isinstance(value, dict):  # this mark moves from turn to turn, and no model sees it
        value = {key: held for key, held in value.items() if key != "cache_control"}
    return json.dumps(value, ensure_ascii=False)
