"""LiteLLM's spend logs and callback payloads."""

import re
from collections.abc import Iterator

from treeplay.traces.chat.bodies import BODY_NAMES, LIMIT_NAMES, PROMPT_NAMES, sent_fields
from treeplay.traces.chat.replies import is_failure
from treeplay.traces.chat.usage import usage_of
from treeplay.traces.formats.gateways import request_log
from treeplay.traces.model import JsonObject, Skipped, Tree
from treeplay.traces.read.rows import ReadOptions, Row

NAME = "litellm"

_CHAT_CALL = re.compile("completion|responses|messages|generate_content")
_PASSTHROUGH = re.compile("pass_?through")  # which may be to any route of a provider
_OF_STORED_REPLY = re.compile("a?(get|cancel|delete)_")  # it may repeat that reply's usage
_MOST_TEMPLATE_TOKENS = 256  # that a chat template adds to one message, with its own system prompt


def claims(row: Row) -> bool:
    return {"call_type", "startTime"} <= row.value.keys()


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    return request_log.read_as(rows, options, _as_pair)


def _as_pair(row: Row) -> Row | Skipped:
    call_type = row.text("call_type") or "completion"
    if not _is_chat(row, call_type):
        return Skipped(row.origin, "not_chat", "the call is no chat request")
    if str(row.get("cache_hit")).lower() == "true":
        return Skipped(row.origin, "not_sent", "LiteLLM answered from its own cache")
    metadata = row.inner("metadata") or row
    received = row.inner(("proxy_server_request", *BODY_NAMES)) or metadata.inner(
        "proxy_server_request"
    )
    request = sent_fields(row) | {name: row.get(name) for name in LIMIT_NAMES}
    request |= _fields(row.inner(("model_parameters", "optional_params")))
    request |= _fields(received and (received.inner("body") or received))
    if request.keys().isdisjoint(PROMPT_NAMES):
        request |= _prompt_fields(row, call_type)
    if _is_only_latest_turn(request, row.count("prompt_tokens") or 0):
        request = {name: held for name, held in request.items() if name not in PROMPT_NAMES}
    usage = metadata.inner(("usage_object", "additional_usage_values"))
    headers = metadata.inner(("requester_custom_headers", "headers"))
    pair = {
        name: row.get(name)
        for name in ("startTime", "endTime", "status", "model", "request_id", "id")
    }
    pair |= {name: row.get(name) for name in ("prompt_tokens", "completion_tokens")}
    pair |= {
        "request": {"model": row.get("model"), **request},
        "response": row.embedded("response") or None,
        "usage": _fields(row.inner("usage") or usage),
        "cached_tokens": usage_of(usage or row).cached,
        "headers": _fields(headers),
        request_log.WEAK_SESSION: row.label("session_id") or row.label("trace_id"),
    }
    return Row(pair, row.origin)


def _is_chat(row: Row, call_type: str) -> bool:
    if _PASSTHROUGH.search(call_type):
        return bool(row.count("completion_tokens")) or is_failure(row.get("status"))
    return bool(_CHAT_CALL.search(call_type)) and not _OF_STORED_REPLY.match(call_type)


def _prompt_fields(row: Row, call_type: str) -> JsonObject:
    """Return what the row's `messages` tell of the request."""
    messages = row.embedded("messages") or row.get("messages")
    if not messages or messages in ("{}", "[]"):
        return {}
    if _PASSTHROUGH.search(call_type) and (text := _lone_text(messages)):
        # LiteLLM logs the whole body that it passed on as the text of one message.
        return _fields(Row({"body": text}, row.origin).inner("body")) or {"messages": messages}
    return {"messages" if isinstance(messages, list) else "input": messages}


def _is_only_latest_turn(request: JsonObject, prompt_tokens: int) -> bool:
    """Return whether the request is what `spend_logs_prompt_storage: latest_turn` leaves of one.

    That is the text of the user's last message. No mark says so, but the logged count does, since
    no text has more tokens than bytes.
    """
    if any(map(request.get, ("previous_response_id", "conversation", "tools", "system"))):
        return False
    text = _lone_text(request.get("messages") or request.get("input"))
    if text is None:
        return False
    return prompt_tokens > len(text.encode(errors="replace")) + _MOST_TEMPLATE_TOKENS


def _lone_text(messages: object) -> str | None:
    match messages:
        case [{"role": "user", "content": str(text)}]:
            return text
    return None


def _fields(row: Row | None) -> dict[str, object]:
    return dict(row.value) if row else {}
