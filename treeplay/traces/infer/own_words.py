"""`--send-text`: the messages of an agent's own log, in place of generated prompts.

Such a log lacks the tools and the system prompt, so generated text of their length stands in.
"""

from functools import cache

from treeplay.traces.chat.history import chat_messages
from treeplay.traces.infer.logged import LoggedRequest, wordless
from treeplay.traces.infer.messages import json_to_send
from treeplay.traces.model import JsonObject, RealText, Tree
from treeplay.traces.read.rows import Row
from treeplay.traces.text.grammar import generate
from treeplay.traces.transcript import Transcript

_STAND_IN_BYTES_PER_TOKEN = 3.2  # of generated text
_LONGEST_STAND_IN_BYTES = 400_000


def attach_words(tree: Tree, session: list[LoggedRequest], heads: dict[LoggedRequest, int]) -> None:
    histories: dict[LoggedRequest | None, Transcript[bytes]] = {}
    for logged, request in zip(session, tree.requests, strict=True):
        rows = chat_messages((Row(added, logged.origin) for added in logged.added), is_lenient=True)
        said = [json_to_send(_without_media(row.value), row) for row in rows]
        past = histories.get(logged.follows)
        if past is None or logged.is_compacted:
            stand_in = _stand_in(logged, heads[logged])
            past = Transcript([json_to_send(stand_in, Row(stand_in, logged.origin))])
        histories[logged] = past.plus(said)
        has_reply = bool(rows) and rows[0].get("role") == "assistant"
        is_its_reply = has_reply and logged.follows is logged.source and not logged.is_compacted
        request.text = RealText(histories[logged], reply_at=len(past) if is_its_reply else None)


def _without_media(message: JsonObject) -> JsonObject:
    if not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": "\n".join(part["text"] for part in parts if "text" in part)}


def _stand_in(first: LoggedRequest, head_tokens: int) -> JsonObject:
    """The head, which agents of one kind share, and then what else the log does not show."""
    own_tokens = max(first.tokens - (first.added_tokens or 0) - head_tokens, 0)
    head, own = (round(tokens * _STAND_IN_BYTES_PER_TOKEN) for tokens in (head_tokens, own_tokens))
    text = _generated_text()
    words = [wordless(first.kind), text[:head], wordless(first.origin), text[head : head + own]]
    return {"role": "system", "content": "\n".join(words)}


@cache
def _generated_text() -> str:
    return generate(0, _LONGEST_STAND_IN_BYTES)
