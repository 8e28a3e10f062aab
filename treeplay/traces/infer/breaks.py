"""Why a prompt does not begin with its agent's previous one."""

from collections import Counter
from collections.abc import Sequence

from treeplay.traces.infer.prompts import BYTES_PER_TOKEN, INSTRUCTIONS, REASONING, TOOL, Piece
from treeplay.traces.model import PrefixBreak

_QUOTED_BYTES = 50  # on each side of the first difference


def find_break(old: Sequence[Piece], new: Sequence[Piece]) -> PrefixBreak | None:
    at = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), None)
    if at is None:
        return PrefixBreak("rewind") if len(new) < len(old) else None
    was, now = old[at], new[at]
    same = was.shared_bytes(now)
    if at == len(old) - 1 and same == was.size:
        return None  # the last message grew
    cause = _cause(old, new, at)
    return PrefixBreak(cause, _place(old, at, same, cause), _quote(was, same), _quote(now, same))


def _cause(old: Sequence[Piece], new: Sequence[Piece], at: int) -> str:
    was, now = old[at], new[at]
    old_talk, new_talk = _talk(old), _talk(new)
    if was.kind in INSTRUCTIONS or now.kind in INSTRUCTIONS:
        if not _goes_on(old_talk, new_talk):
            is_same_agent = at > 0 or was.shared_bytes(now) > was.size / 2
            return "compaction" if is_same_agent and len(new) < len(old) else "other_conversation"
        if TOOL not in (was.kind, now.kind):
            return "system_prompt_changed"
        is_reordered = Counter(_of_kind(old, TOOL)) == Counter(_of_kind(new, TOOL))
        return "tools_reordered" if is_reordered else "tools_changed"
    if was.kind == REASONING and now == old[at + 1]:
        return "reasoning_dropped"
    if len(new) >= len(old):
        return "messages_dropped" if now in old[at + 1 :] else "message_edited"
    kept_a_reply = any(piece.kind == "assistant" for piece in old[:at])
    if kept_a_reply and at == len(new) - 1:
        return "rewind"
    return "messages_dropped" if now in old[at + 1 :] else "compaction"


def _goes_on(old: list[Piece], new: list[Piece]) -> bool:
    return bool(old and new) and (old[0] == new[0] or old[-1] in new)


def _talk(pieces: Sequence[Piece]) -> list[Piece]:
    return [piece for piece in pieces if piece.kind not in (*INSTRUCTIONS, REASONING)]


def _of_kind(pieces: Sequence[Piece], kind: str) -> list[Piece]:
    return [piece for piece in pieces if piece.kind == kind]


def _place(old: Sequence[Piece], at: int, same_bytes: int, cause: str) -> str:
    piece = old[at]
    if cause.startswith("tools_") or piece.kind == TOOL:
        return f"tool {at + 1}"
    number = 1 + sum(before.kind not in (TOOL, REASONING) for before in old[:at])
    place = f"message {number} ({'assistant' if piece.kind == REASONING else piece.kind})"
    if cause not in ("system_prompt_changed", "message_edited"):
        return place
    if piece.is_hashed:
        return f"{place}, after about {same_bytes // BYTES_PER_TOKEN:,} tokens"
    return f"{place}, line {piece.body.count(10, 0, same_bytes) + 1:,}"


def _quote(piece: Piece, same_bytes: int) -> str | None:
    if piece.is_hashed:
        return None
    start = max(piece.body.rfind(b"\n", 0, same_bytes) + 1, same_bytes - _QUOTED_BYTES)
    line = piece.body[start : same_bytes + _QUOTED_BYTES].partition(b"\n")[0]
    return line.decode(errors="ignore")
