"""Prompts made to fit a server's chat template: its order of roles, and the tokens that it adds."""

from itertools import groupby
from typing import Any

import msgspec
import orjson

from treeplay.traces.blocks import head, length
from treeplay.traces.model import ASSISTANT, SYSTEM, USER, Layout, Request


def alternating(request: Request, has_system: bool) -> Request:
    """The same text in fewer messages: perhaps the system's, then the user's and the other's."""
    starts, roles = [], bytearray()
    for start, role in zip(request.layout.starts, request.layout.roles, strict=True):
        is_misplaced = bool(roles) or not has_system if role == SYSTEM else USER not in roles
        role = USER if is_misplaced else role
        if not roles or roles[-1] != role:
            starts.append(start)
            roles.append(role)
    return msgspec.structs.replace(request, layout=Layout(starts, bytes(roles)))


def alternating_messages(messages: list[bytes], has_system: bool) -> list[bytes]:
    """Only plain text is joined; a tool call or its result keeps its own message."""
    decoded: list[dict[str, Any]] = list(map(orjson.loads, messages))
    for place, message in enumerate(decoded):
        if message.get("role") == "system" and (place or not has_system):
            message["role"] = "user"

    def key(message: dict[str, Any]) -> object:
        is_plain = message.keys() == {"role", "content"} and isinstance(message["content"], str)
        return message["role"] if is_plain and message["role"] != "tool" else id(message)

    joined = []
    for _, group in groupby(decoded, key):
        first, *rest = group
        if rest:
            first["content"] = "\n\n".join(message["content"] for message in (first, *rest))
        joined.append(orjson.dumps(first))
    return joined


def shortened(request: Request, tokens: int, block_size: int) -> Request:
    """Its first so many tokens, of which the last are the user's."""
    blocks = min(length(request.blocks), (tokens - 1) // block_size)
    messages = zip(request.layout.starts, request.layout.roles, strict=True)
    kept = [(start, role) for start, role in messages if start < blocks]
    if not kept or kept[-1][1] in (SYSTEM, ASSISTANT):
        kept.append((blocks, USER))
    layout = Layout([start for start, _ in kept], bytes(role for _, role in kept))
    blocks_kept = head(request.blocks, blocks)
    return msgspec.structs.replace(request, input_tokens=tokens, blocks=blocks_kept, layout=layout)
