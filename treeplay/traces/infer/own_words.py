"""`--send-text`: the messages of an agent's own log, in place of generated prompts.

Such a log lacks the tools and the system prompt, so generated text of their length stands in.
"""

from functools import cache

from treeplay.traces.chat.history import chat_messages
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.infer.messages import MeasuredPrompt, Message, Meter
from treeplay.traces.model import JsonObject, RealText, Tree
from treeplay.traces.read.rows import Row
from treeplay.traces.text.grammar import generate
from treeplay.traces.text.pool import digest
from treeplay.traces.transcript import Transcript

_STAND_IN_BYTES_PER_TOKEN = 3.2  # of generated text
_LONGEST_STAND_IN_BYTES = 400_000

_Past = tuple[Transcript[Message], Transcript[bytes], MeasuredPrompt | None]


def attach_words(
    tree: Tree, session: list[LoggedRequest], heads: dict[LoggedRequest, int], meter: Meter
) -> None:
    pasts: dict[LoggedRequest | None, _Past] = {}
    for logged, request in zip(session, tree.requests, strict=True):
        rows = chat_messages((Row(added, logged.origin) for added in logged.added), is_lenient=True)
        added = [_without_media(row.value) for row in rows]
        if logged.follows not in pasts or logged.is_compacted:
            past: _Past = Transcript(), Transcript(), None
            added.insert(0, _stand_in(logged, heads[logged], tree.trace_id))
        else:
            past = pasts[logged.follows]
        said = [meter.message(Row(message, logged.origin)) for message in added]
        messages, sent = past[0].plus(said), past[1].plus(message.json for message in said)
        measured = meter.prompt(messages, None, past[2])
        pasts[logged] = messages, sent, measured
        is_its_reply = said and said[0].role == "assistant" and logged.follows is logged.source
        request.text = RealText(sent, reply_at=len(past[1]) if is_its_reply else None)
        request.estimate = max(measured.tokens, 1), measured.blocks


def _without_media(message: JsonObject) -> JsonObject:
    if not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": "\n".join(part["text"] for part in parts if "text" in part)}


def _stand_in(first: LoggedRequest, head_tokens: int, trace_id: str) -> JsonObject:
    """The head, which agents of one kind share, and then what else the log does not show."""
    own_tokens = max(first.tokens - (first.added_tokens or 0) - head_tokens, 0)
    head, own = (round(tokens * _STAND_IN_BYTES_PER_TOKEN) for tokens in (head_tokens, own_tokens))
    text, stamps = _generated_text(), (digest(first.kind), digest(trace_id, first.rank))
    content = f"{stamps[0]}\n{text[:head]}\n{stamps[1]}\n{text[head : head + own]}"
    return {"role": "system", "content": content}


@cache
def _generated_text() -> str:
    return generate(0, _LONGEST_STAND_IN_BYTES)
