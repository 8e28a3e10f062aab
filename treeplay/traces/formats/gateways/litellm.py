"""Read LiteLLM's spend logs and callback payloads, by reshaping their rows for `request_log.py`.

Tools come from `model_parameters` or `proxy_server_request`. A passthrough call counts if it
generated a reply. Embeddings, and replies from LiteLLM's own cache, are skipped. The session is
`session_id`, or else `trace_id`.
"""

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
_PASSTHROUGH = re.compile("pass_?through")  # such a call may go to any route of a provider
_STORED_REPLY_CALL = re.compile("a?(get|cancel|delete)_")  # may repeat the stored reply's usage
# A chat template adds at most this much to a single message, including its default system prompt.
_MAX_TEMPLATE_TOKENS = 256


def claims(row: Row) -> bool:
    return {"call_type", "startTime"} <= row.value.keys()


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    return request_log.read_as(rows, options, _as_request_log_row)


def _as_request_log_row(row: Row) -> Row | Skipped:
    call_type = row.text("call_type") or "completion"
    if not _is_chat(row, call_type):
        return Skipped(row.origin, "not_chat", "the call is not a chat request")
    if str(row.get("cache_hit")).lower() == "true":
        return Skipped(row.origin, "not_sent", "LiteLLM answered from its own cache")
    metadata = row.inner("metadata") or row
    received = row.inner(("proxy_server_request", *BODY_NAMES))
    received = received or metadata.inner("proxy_server_request")
    request = sent_fields(row) | {name: row.get(name) for name in LIMIT_NAMES}
    request |= _fields(row.inner(("model_parameters", "optional_params")))
    if received:
        request |= _fields(received.inner("body") or received)
    if request.keys().isdisjoint(PROMPT_NAMES):
        request |= _prompt_fields(row, call_type)
    if _is_only_latest_turn(request, row.count("prompt_tokens") or 0):
        request = {name: value for name, value in request.items() if name not in PROMPT_NAMES}
    usage = metadata.inner(("usage_object", "additional_usage_values"))
    headers = metadata.inner(("requester_custom_headers", "headers"))
    reshaped = {
        name: row.get(name)
        for name in ("startTime", "endTime", "status", "model", "request_id", "id")
    }
    reshaped |= {name: row.get(name) for name in ("prompt_tokens", "completion_tokens")}
    reshaped |= {
        "request": {"model": row.get("model"), **request},
        "response": row.embedded("response") or None,
        "usage": _fields(row.inner("usage") or usage),
        "cached_tokens": usage_of(usage or row).cached,
        "headers": _fields(headers),
        request_log.UNRELIABLE_SESSION_FIELD: row.identifier("session_id")
        or row.identifier("trace_id"),
    }
    return Row(reshaped, row.origin)


def _is_chat(row: Row, call_type: str) -> bool:
    if _PASSTHROUGH.search(call_type):
        return bool(row.count("completion_tokens")) or is_failure(row.get("status"))
    return bool(_CHAT_CALL.search(call_type)) and not _STORED_REPLY_CALL.match(call_type)


def _prompt_fields(row: Row, call_type: str) -> JsonObject:
    """Return the request fields that can be recovered from the row's `messages`."""
    messages = row.embedded("messages") or row.get("messages")
    if not messages or messages in ("{}", "[]"):
        return {}
    if _PASSTHROUGH.search(call_type) and (text := _single_user_text(messages)):
        # LiteLLM logs the whole body that it passed on as the text of one message.
        return _fields(Row({"body": text}, row.origin).inner("body")) or {"messages": messages}
    return {"messages" if isinstance(messages, list) else "input": messages}


def _is_only_latest_turn(request: JsonObject, prompt_tokens: int) -> bool:
    """Return whether `spend_logs_prompt_storage: latest_turn` has reduced the request.

    That setting keeps only the text of the user's last message, and leaves no mark. The logged
    token count reveals it, since no text has more tokens than bytes.
    """
    if any(map(request.get, ("previous_response_id", "conversation", "tools", "system"))):
        return False
    text = _single_user_text(request.get("messages") or request.get("input"))
    if text is None:
        return False
    return prompt_tokens > len(text.encode(errors="replace")) + _MAX_TEMPLATE_TOKENS


def _single_user_text(messages: object) -> str | None:
    match messages:
        case [{"role": "user", "content": str(text)}]:
            return text
    return None


def _fields(row: Row | None) -> dict[str, object]:
    return dict(row.value) if row else {}
