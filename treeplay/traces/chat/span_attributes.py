"""Extract the request and the reply from a span's attributes.

Three naming conventions are in use: OpenTelemetry's GenAI, OpenLLMetry and OpenInference.
"""

from collections import defaultdict
from typing import Any

from treeplay.traces.chat.replies import LoggedReply, is_failure, reply_message
from treeplay.traces.chat.usage import TokenCounts, total_prompt_tokens
from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

_INPUT_TOKEN_KEYS = (
    *("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    *("llm.usage.prompt_tokens", "ai.usage.promptTokens", "ai.usage.inputTokens"),
)
_OUTPUT_TOKEN_KEYS = (
    *("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    *("llm.token_count.completion", "llm.usage.completion_tokens", "ai.usage.completionTokens"),
    "ai.usage.outputTokens",
)
_CACHE_READ_KEYS = (
    *("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens"),
    *("gen_ai.usage.cached_tokens", "llm.token_count.prompt_details.cache_read"),
    *("gen_ai.usage.cached_input_tokens", "gen_ai.usage.input_tokens.cached"),
    *("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
)
_CACHE_WRITE_KEYS = (
    *("gen_ai.usage.cache_write.input_tokens", "gen_ai.usage.cache_write_input_tokens"),
    *("gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_creation_input_tokens"),
    *("gen_ai.usage.input_tokens.cache_write", "llm.token_count.prompt_details.cache_write"),
    "ai.usage.inputTokenDetails.cacheWriteTokens",
)
_OUTCOME_KEYS = (
    *("gen_ai.response.finish_reasons", "gen_ai.response.finish_reason", "llm.finish_reason"),
    *("ai.response.finishReason", "http.response.status_code", "http.status_code"),
)
_MESSAGE_KEYS = (
    "gen_ai.input.messages",
    "gen_ai.prompt",
    "llm.input_messages",
    "ai.prompt.messages",
)
_REPLY_KEYS = ("gen_ai.output.messages", "gen_ai.completion", "llm.output_messages")
_REPLY_TEXT_KEYS = ("gen_ai.output.text", "gen_ai.output", "gen_ai.completion", "ai.response.text")
_TOOL_KEYS = ("gen_ai.tool.definitions", "llm.request.functions", "llm.tools", "ai.prompt.tools")
_REDACTED = "__REDACTED__"  # OpenInference writes this in place of hidden text
_SAMPLING_FIELDS = ("max_tokens", "temperature", "top_p", "top_k", "seed")
_WRAPPER_KEYS = ("message", "tool_call", "message_content", "tool", "json_schema")


def usage_in(span: Row) -> TokenCounts:
    prompt, cached = span.count(_INPUT_TOKEN_KEYS), span.count(_CACHE_READ_KEYS)
    if prompt is not None:
        prompt = total_prompt_tokens(prompt, cached, span.count(_CACHE_WRITE_KEYS))
    return TokenCounts(prompt or None, span.count(_OUTPUT_TOKEN_KEYS), cached)


def has_messages(span: Row) -> bool:
    return any(name.startswith(_MESSAGE_KEYS) for name in span.value)


def body_in(span: Row) -> Row | None:
    """Return the request body, or None if the text is absent, redacted or truncated mid-JSON."""
    if _REDACTED in span.value.values():
        return None
    messages = _list_attribute(span, _MESSAGE_KEYS)
    if not messages:
        return None
    body = {name: span.get(f"gen_ai.request.{name}") for name in _SAMPLING_FIELDS}
    instructions = span.embedded("gen_ai.system_instructions")
    if not isinstance(instructions, list):
        instructions = span.get("gen_ai.system_instructions")
    body |= {
        "messages": messages,
        "system": instructions,
        "tools": _list_attribute(span, _TOOL_KEYS) or None,
    }
    return Row(body, span.origin)


def reply_in(span: Row) -> LoggedReply:
    replies = [item for item in _list_attribute(span, _REPLY_KEYS)[:1] if isinstance(item, dict)]
    if not replies and isinstance(text := span.get(_REPLY_TEXT_KEYS), str):
        replies = [{"content": text}]
    messages = [{**reply, "role": "assistant"} for reply in replies]
    return LoggedReply(reply_message(messages, span.origin), usage_in(span))


def ended_in_failure(span: Row) -> bool:
    """Return whether the reply failed. A library may leave the span's own status unset."""
    outcomes = [span.embedded(name) or span.get(name) for name in _OUTCOME_KEYS]
    replies = _list_attribute(span, _REPLY_KEYS)
    outcomes += [reply.get("finish_reason") for reply in replies if type(reply) is dict]
    for outcome in outcomes:
        first = outcome[0] if isinstance(outcome, list) and outcome else outcome
        if is_failure(first):
            return True
    return False


def _list_attribute(span: Row, names: tuple[str, ...]) -> list[Any]:
    """Return a list that is JSON in one attribute, or spread over many such as `name.0.role`."""
    for name in names:
        prefix = f"{name}."
        flat = {
            key[len(prefix) :]: value for key, value in span.value.items() if key.startswith(prefix)
        }
        items = span.embedded(name) or _unflatten(flat)
        if isinstance(items, list) and items:
            return [_unwrap(item) for item in items]
    return []


def _unflatten(flat: JsonObject) -> Any:
    """Turn dotted keys into nested objects, and objects with only numeric keys into lists."""
    groups: dict[str, JsonObject] = defaultdict(dict)
    for name, value in flat.items():
        first, _, rest = name.partition(".")
        groups[first][rest] = value
    nested = {key: group[""] if "" in group else _unflatten(group) for key, group in groups.items()}
    is_list = bool(nested) and all(map(str.isdecimal, nested))
    return [nested[key] for key in sorted(nested, key=int)] if is_list else nested


def _unwrap(item: Any) -> Any:
    """Remove the wrappers, such as `{"message": ...}`, that OpenInference puts around each item."""
    while isinstance(item, dict) and len(item) == 1 and item.keys() & _WRAPPER_KEYS:
        [item] = item.values()
    if not isinstance(item, dict):
        return item
    item = dict(item)
    for name, chat_name in (("tool_calls", "tool_calls"), ("contents", "content")):
        if isinstance(item.get(name), list):
            item[chat_name] = list(map(_unwrap, item.pop(name)))
    content = Row(item, "").embedded("content")
    if isinstance(content, list) and content and all(map(_is_part, content)):
        item["content"] = content
    return item


def _is_part(value: Any) -> bool:
    kinds = ("text", "tool_use", "tool_result", "thinking", "image_url", "input_text")
    return isinstance(value, dict) and value.get("type") in kinds
