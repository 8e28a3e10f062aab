"""This module fits prompts to a chat template's order of roles and to the tokens that it adds."""

from itertools import groupby
from typing import Any

import msgspec
import orjson

from treeplay.traces.blocks import head, length
from treeplay.traces.model import ASSISTANT, SYSTEM, USER, Layout, Request


def alternating(request: Request, has_system: bool) -> Request:
    """Merge a generated prompt's messages so that user and assistant alternate.

    The text does not change. A system message is kept only at the start, and only if `has_system`.
    """
    starts, roles = [], bytearray()
    for start, role in zip(request.layout.starts, request.layout.roles, strict=True):
        if role == SYSTEM:
            if roles or not has_system:
                role = USER
        elif USER not in roles:
            role = USER
        if not roles or roles[-1] != role:
            starts.append(start)
            roles.append(role)
    return msgspec.structs.replace(request, layout=Layout(starts, bytes(roles)))


def alternating_messages(messages: list[bytes], has_system: bool) -> list[bytes]:
    """Merge adjacent real messages of one role. Tool calls and their results are never merged."""
    decoded: list[dict[str, Any]] = list(map(orjson.loads, messages))
    for index, message in enumerate(decoded):
        if message.get("role") == "system" and (index > 0 or not has_system):
            message["role"] = "user"

    def merge_key(message: dict[str, Any]) -> object:
        is_plain = message.keys() == {"role", "content"} and isinstance(message["content"], str)
        return message["role"] if is_plain and message["role"] != "tool" else id(message)

    joined = []
    for _, group in groupby(decoded, merge_key):
        first, *rest = group
        if rest:
            first["content"] = "\n\n".join(message["content"] for message in (first, *rest))
        joined.append(orjson.dumps(first))
    return joined


def shortened(request: Request, tokens: int, block_size: int) -> Request:
    """Return the request cut to its first `tokens` tokens, ending with a user message."""
    blocks = min(length(request.blocks), (tokens - 1) // block_size)
    messages = zip(request.layout.starts, request.layout.roles, strict=True)
    remaining = [(start, role) for start, role in messages if start < blocks]
    if not remaining or remaining[-1][1] in (SYSTEM, ASSISTANT):
        remaining.append((blocks, USER))
    layout = Layout([start for start, _ in remaining], bytes(role for _, role in remaining))
    remaining_blocks = head(request.blocks, blocks)
    return msgspec.structs.replace(
        request, input_tokens=tokens, blocks=remaining_blocks, layout=layout
    )
