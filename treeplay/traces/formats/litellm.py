"""LiteLLM's spend logs and callback payloads."""

from collections.abc import Iterator

from treeplay.traces.chat.bodies import BODY_NAMES, LIMIT_NAMES, sent_fields
from treeplay.traces.chat.usage import usage_of
from treeplay.traces.formats import request_log
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import ReadOptions, Row

NAME = "litellm"

_CHAT_CALLS = ("completion", "responses", "messages", "generate_content", "pass_through")


def claims(row: Row) -> bool:
    return {"call_type", "startTime"} <= row.value.keys()


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    return request_log.read_as(rows, options, _as_pair)


def _as_pair(row: Row) -> Row | Skipped:
    call_type = row.text("call_type") or "completion"
    if not any(kind in call_type for kind in _CHAT_CALLS):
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
    messages = row.embedded("messages") or row.get("messages")
    if messages and messages != "{}" and not request.keys() & {"messages", "input"}:
        request["messages" if isinstance(messages, list) else "input"] = messages
    headers = metadata.inner(("requester_custom_headers", "headers"))
    pair = {
        name: row.get(name)
        for name in ("startTime", "endTime", "status", "model", "usage", "request_id", "id")
    }
    pair |= {name: row.get(name) for name in ("prompt_tokens", "completion_tokens")}
    pair |= {
        "request": {"model": row.get("model"), **request},
        "response": row.embedded("response") or None,
        "cached_tokens": usage_of(metadata.inner("usage_object") or row).cached,
        "headers": _fields(headers),
        request_log.WEAK_SESSION: row.label(("session_id", "trace_id")),
    }
    return Row(pair, row.origin)


def _fields(row: Row | None) -> dict[str, object]:
    return dict(row.value) if row else {}
