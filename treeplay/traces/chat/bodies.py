"""Convert the body of a request to chat completions, completions, Messages or Responses.

`system` and `instructions` become a system message, and Responses' `text.format` becomes
`response_format`. Only the fields that shape a reply are kept; the model's name is not.
"""

import re

from msgspec import Struct
from msgspec.structs import replace

from treeplay.traces.chat.history import chat_messages, role_of
from treeplay.traces.chat.tools import chat_tool_choice, chat_tools
from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row

LIMIT_NAMES = ("max_completion_tokens", "max_tokens", "max_new_tokens", "output_length")
PROMPT_NAMES = ("messages", "input", "contents", "prompt")
# A log keeps a request's body under one of these fields.
BODY_NAMES = ("request", "request_body", "requestBody", "body", "payload")
_SYSTEM_FIELDS = ("system", "systemInstruction", "system_instruction")
# A log may put its own metadata beside the request's fields, so only these are sent.
_REPLAYED_FIELDS = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logprobs", "top_logprobs"),
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
)
# The line is a run of `name=value;`, which a gateway may join to the next block with no newline.
_BILLING_LINE = re.compile(
    r"^x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\s]*;?)+|.*)\s*", re.MULTILINE
)


class ChatBody(Struct):
    system: list[Row]  # a system prompt that the body gives outside its messages
    messages: list[Row]
    fields: JsonObject
    limit: int | None  # on output tokens
    previous_id: str | None  # of a stored response, whose conversation comes before `messages`
    may_be_stored: bool  # a later request may name this one's response as `previous_id`


def holds_request(row: Row) -> bool:
    """Return whether the row holds a request body, which makes its file a log of requests."""
    bodies = filter(None, map(row.inner, BODY_NAMES))
    return "messages" in row.value or any(body.get(("messages", "body")) for body in bodies)


def lists_messages(body: Row) -> bool:
    """Return whether the prompt is a list of messages or items, possibly as JSON in a string."""
    name = body.spelling(PROMPT_NAMES)
    prompt = body.get(name)
    if name in ("messages", "contents"):
        return isinstance(body.embedded(name), list)
    is_json = isinstance(prompt, str) and prompt.startswith("[{")
    items = body.embedded(name) if is_json else prompt
    if not (isinstance(items, list) and items and isinstance(items[0], dict)):
        return False
    return not is_json or "role" in items[0]


def chat_body(body: Row, is_lenient: bool = False) -> ChatBody:
    """Convert a request body. With `is_lenient`, content of an unknown type is taken as text."""
    name = body.spelling(PROMPT_NAMES)
    previous_id = body.identifier("previous_response_id")
    adds_nothing = bool(previous_id) and not body.get(name)  # as in a request for a compaction
    is_responses_api = name == "input" or (adds_nothing and name not in body.value)
    messages = [] if adds_nothing else _prompt_messages(body, name, is_lenient)
    system = []
    system_fields = ("instructions", *_SYSTEM_FIELDS) if is_responses_api else _SYSTEM_FIELDS
    if content := body.get(system_fields):
        if isinstance(content, dict):
            content = content.get("parts", content)
        system = [Row({"role": "system", "parts": content}, body.origin, body.path)]
    is_unlimited = body.get("max_tokens") == -1  # llama.cpp writes -1 for no limit
    is_stored = is_responses_api if body.get("store") is None else body.get("store") is True
    return ChatBody(
        _without_billing_line(chat_messages(system, is_lenient)),
        _without_billing_line(chat_messages(messages, is_lenient)),
        sent_fields(body),
        None if is_unlimited else body.count((*LIMIT_NAMES, "max_output_tokens")),
        previous_id,
        is_stored,
    )


def _without_billing_line(messages: list[Row]) -> list[Row]:
    """Drop the billing line with which Claude Code opens its system prompt.

    The line differs in every request. Anthropic and vLLM remove it before the model sees it, but a
    chat request that contained it would miss the prefix cache every time.
    """
    cleaned = []
    for row in messages:
        content = row.get("content")
        is_system = role_of(row) in ("system", "developer")
        stripped = _strip_billing_line(content) if is_system else content
        if stripped == content:
            cleaned.append(row)
        elif stripped:
            cleaned.append(replace(row, value=row.value | {"content": stripped}))
    return cleaned


def _strip_billing_line(content: str | list[JsonObject]) -> str | list[JsonObject]:
    if isinstance(content, str):
        return _BILLING_LINE.sub("", content)
    parts = []
    for part in content:
        if part["type"] != "text" or not _BILLING_LINE.search(part["text"]):
            parts.append(part)
        elif stripped := _strip_billing_line(part["text"]):
            parts.append(part | {"text": stripped})
    return parts


def _prompt_messages(body: Row, name: str, is_lenient: bool) -> list[Row]:
    prompt = body.required(body.get, name)
    if name == "prompt" and isinstance(prompt, list) and is_lenient:  # texts, or token ids
        prompt = " ".join(map(str, prompt))
    if isinstance(prompt, str) and name != "messages" and not lists_messages(body):
        return [Row({"role": "user", "content": prompt}, body.origin)]
    if not (messages := body.embedded_objects(name)):
        raise body.type_error(name, "a list of one message or more")
    if name == "contents":  # Gemini's messages may omit the role "user"
        return [Row({"role": "user", **row.value}, row.origin, row.path) for row in messages]
    return messages


def sent_fields(body: Row) -> JsonObject:
    """Return the body's fields that are sent in a replay, in their chat completions form."""
    fields = {name: body.get(name) for name in _REPLAYED_FIELDS}
    fields["tools"] = chat_tools(body, "functions" if body.get("functions") else "tools")
    fields["tool_choice"] = chat_tool_choice(fields["tool_choice"])
    if not fields["tools"] and fields["tool_choice"] not in ("none", "auto"):
        fields["tool_choice"] = None
    text = body.inner("text") if "input" in body.value else None
    if text and (text_format := text.inner("format")):
        fields["response_format"] = _response_format(text_format.value)
    if "top_logprobs" in body.value and "input" in body.value:  # Responses has no `logprobs`
        fields["top_logprobs"] = None
    return {name: value for name, value in fields.items() if value is not None}


def _response_format(text_format: JsonObject) -> JsonObject | None:
    """Convert the Responses API's `text.format` to a `response_format`."""
    kind = text_format.get("type")
    if kind == "json_schema":
        schema = {key: value for key, value in text_format.items() if key != "type"}
        return {"type": kind, "json_schema": schema}
    return None if kind == "text" else text_format
