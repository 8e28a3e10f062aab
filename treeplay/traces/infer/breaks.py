"""This module finds out why a prompt does not begin with its agent's previous prompt.

Tools are assumed to come before the system prompt. A chat template that puts them after it loses
less to a change of tools than is reported here.
"""

from collections import Counter
from collections.abc import Sequence

from treeplay.traces.infer.prompts import BYTES_PER_TOKEN, INSTRUCTION_KINDS, REASONING, TOOL, Piece
from treeplay.traces.model import PrefixBreak

_QUOTED_BYTES = 50  # on each side of the first difference


def find_break(old: Sequence[Piece], new: Sequence[Piece]) -> PrefixBreak | None:
    """Return the cause and place of the first difference, or None if the prompt only grew."""
    pairs = enumerate(zip(old, new, strict=False))
    at = next((index for index, (old_piece, new_piece) in pairs if old_piece != new_piece), None)
    if at is None:
        return PrefixBreak("rewind") if len(new) < len(old) else None
    old_piece, new_piece = old[at], new[at]
    same_bytes = old_piece.shared_bytes(new_piece)
    if at == len(old) - 1 and same_bytes == old_piece.size:
        return None  # The last message only grew.
    cause = _cause(old, new, at)
    return PrefixBreak(
        cause,
        _describe_place(old, at, same_bytes, cause),
        _quote(old_piece, same_bytes),
        _quote(new_piece, same_bytes),
    )


def _cause(old: Sequence[Piece], new: Sequence[Piece], at: int) -> str:
    """Classify the change, given the index `at` of the first piece that differs."""
    old_piece, new_piece = old[at], new[at]
    old_dialogue, new_dialogue = _dialogue(old), _dialogue(new)
    if old_piece.kind in INSTRUCTION_KINDS or new_piece.kind in INSTRUCTION_KINDS:
        if not _is_same_dialogue(old_dialogue, new_dialogue):
            is_same_agent = at > 0 or old_piece.shared_bytes(new_piece) > old_piece.size / 2
            return "compaction" if is_same_agent and len(new) < len(old) else "other_conversation"
        if TOOL not in (old_piece.kind, new_piece.kind):
            return "system_prompt_changed"
        is_reordered = Counter(_of_kind(old, TOOL)) == Counter(_of_kind(new, TOOL))
        return "tools_reordered" if is_reordered else "tools_changed"
    if old_piece.kind == REASONING and new_piece == old[at + 1]:
        return "reasoning_dropped"
    if len(new) >= len(old):
        return "messages_dropped" if new_piece in old[at + 1 :] else "message_edited"
    kept_a_reply = any(piece.kind == "assistant" for piece in old[:at])
    if kept_a_reply and at == len(new) - 1:
        return "rewind"
    return "messages_dropped" if new_piece in old[at + 1 :] else "compaction"


def _is_same_dialogue(old: list[Piece], new: list[Piece]) -> bool:
    """Return whether the new messages keep the first or the last of the old ones."""
    return bool(old and new) and (old[0] == new[0] or old[-1] in new)


def _dialogue(pieces: Sequence[Piece]) -> list[Piece]:
    """Return the pieces that are neither instructions nor reasoning."""
    return [piece for piece in pieces if piece.kind not in (*INSTRUCTION_KINDS, REASONING)]


def _of_kind(pieces: Sequence[Piece], kind: str) -> list[Piece]:
    return [piece for piece in pieces if piece.kind == kind]


def _describe_place(old: Sequence[Piece], at: int, same_bytes: int, cause: str) -> str:
    piece = old[at]
    if cause.startswith("tools_") or piece.kind == TOOL:
        return f"tool {at + 1}"
    number = 1 + sum(before.kind not in (TOOL, REASONING) for before in old[:at])
    place = f"message {number} ({'assistant' if piece.kind == REASONING else piece.kind})"
    if cause not in ("system_prompt_changed", "message_edited"):
        return place
    if piece.is_hashed:
        return f"{place}, after about {same_bytes // BYTES_PER_TOKEN:,} tokens"
    line = piece.body.count(b"\n", 0, same_bytes) + 1
    return f"{place}, line {line:,}"


def _quote(piece: Piece, same_bytes: int) -> str | None:
    if piece.is_hashed:
        return None
    start = max(piece.body.rfind(b"\n", 0, same_bytes) + 1, same_bytes - _QUOTED_BYTES)
    line = piece.body[start : same_bytes + _QUOTED_BYTES].partition(b"\n")[0]
    return line.decode(errors="ignore")
