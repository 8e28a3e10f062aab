"""Tokenize text for the simulator. Every 4 bytes of UTF-8 are one token, and are also its id.

So tokenizing is only a copy, and equal prefixes of text give equal prefixes of tokens.
"""

from array import array
from typing import Any

import orjson

from treeplay.sim.engine import RequestRejected

TOKEN_BYTES = 4


def from_text(text: Any) -> "array[int]":
    if not isinstance(text, str):
        raise RequestRejected(400, "A prompt must be a string or a list of token ids.")
    return array("I", _padded(text.encode()))


def from_messages(messages: Any, tools: Any = None) -> "array[int]":
    """Tokenize a chat. The template adds a token before each message, and one for the reply."""
    if not isinstance(messages, list) or not messages:
        raise RequestRejected(400, "messages must be a list, and cannot be empty.")
    ids = array("I", _padded(orjson.dumps(tools)) if tools else b"")
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RequestRejected(400, "Each message must be an object with a role.")
        ids.frombytes(_role_token(message["role"]))
        ids.frombytes(_padded(_content(message)))
    ids.frombytes(_role_token("assistant"))
    return ids


def from_request(body: dict[str, Any], chat: bool) -> "array[int]":
    prompt = body.get("input_ids" if chat else "prompt")
    if isinstance(prompt, list):
        try:
            return array("I", prompt)
        except (TypeError, OverflowError):
            raise RequestRejected(400, "Token ids must be whole numbers, for one prompt.") from None
    return from_messages(body.get("messages"), body.get("tools")) if chat else from_text(prompt)


def _content(message: dict[str, Any]) -> bytes:
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str):
        raise RequestRejected(400, "A message's content must be a string or a list of parts.")
    calls = message.get("tool_calls")
    return content.encode() + orjson.dumps(calls) if calls else content.encode()


def _role_token(role: str) -> bytes:
    return _padded(b"\xff" + role.encode()[: TOKEN_BYTES - 1])  # no text holds the byte 0xff


def _padded(text: bytes) -> bytes:
    return text + bytes(-len(text) % TOKEN_BYTES)
