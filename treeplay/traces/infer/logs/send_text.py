"""This module implements `--send-text`, which sends the messages of an agent's own log.

Such a log lacks the tools and the system prompt, so generated text of the same length stands in for
them. Attachments, images and hidden reasoning are not sent, so later prompts are shorter than the
logged ones.
"""

from functools import cache
from typing import NamedTuple

from treeplay.traces.chat.history import chat_messages
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.messages import MeasuredPrompt, Message, PromptMeter
from treeplay.traces.model import JsonObject, RealText, Tree
from treeplay.traces.read.rows import Row
from treeplay.traces.text.grammar import generate
from treeplay.traces.text.pool import digest
from treeplay.traces.transcript import Transcript

_STAND_IN_BYTES_PER_TOKEN = 3.2  # typical for the generated text
_LONGEST_STAND_IN_BYTES = 400_000


class _History(NamedTuple):
    messages: Transcript[Message]
    encoded: Transcript[bytes]
    measured: MeasuredPrompt | None


def attach_text(
    tree: Tree, session: list[LoggedRequest], heads: dict[LoggedRequest, int], meter: PromptMeter
) -> None:
    """Give each request of the tree its logged messages as real text."""
    histories: dict[LoggedRequest | None, _History] = {}
    for logged, request in zip(session, tree.requests, strict=True):
        rows = chat_messages((Row(added, logged.origin) for added in logged.added), is_lenient=True)
        added = [_without_media(row.value) for row in rows]
        if logged.follows not in histories or logged.is_compacted:
            history = _History(Transcript(), Transcript(), None)
            added.insert(0, _stand_in(logged, heads[logged], tree.trace_id))
        else:
            history = histories[logged.follows]
        new_messages = [meter.message(Row(message, logged.origin)) for message in added]
        messages = history.messages.plus(new_messages)
        encoded = history.encoded.plus(message.json for message in new_messages)
        measured = meter.prompt(messages, None, history.measured)
        histories[logged] = _History(messages, encoded, measured)
        starts_with_reply = (
            new_messages and new_messages[0].role == "assistant" and logged.follows is logged.source
        )
        request.text = RealText(
            encoded, reply_at=len(history.encoded) if starts_with_reply else None
        )
        request.text_tokens_and_blocks = max(measured.tokens, 1), measured.blocks


def _without_media(message: JsonObject) -> JsonObject:
    if not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": "\n".join(part["text"] for part in parts if "text" in part)}


def _stand_in(first: LoggedRequest, head_tokens: int, trace_id: str) -> JsonObject:
    """Return a generated system message for the tokens that the log does not show.

    It begins with the head, which agents of one kind share. The rest is unique to this agent.
    """
    unique_tokens = max(first.tokens - (first.added_tokens or 0) - head_tokens, 0)
    head_end = round(head_tokens * _STAND_IN_BYTES_PER_TOKEN)
    unique_end = head_end + round(unique_tokens * _STAND_IN_BYTES_PER_TOKEN)
    text = _generated_text()
    head = f"{digest(first.kind)}\n{text[:head_end]}"
    content = f"{head}\n{digest(trace_id, first.rank)}\n{text[head_end:unique_end]}"
    return {"role": "system", "content": content}


@cache
def _generated_text() -> str:
    return generate(0, _LONGEST_STAND_IN_BYTES)
