"""This module writes the questions. Each hides a five-digit code in about 1,100 tokens of notes.

Stored logprobs are compared between runs and releases, so these texts must not change.
"""

import random
from typing import NamedTuple

_CODES = ("58317", "26940", "73158", "41672")
_CODE_POSITIONS = (0.25, 0.5, 0.75, 0.6)  # as shares of the notes
_NOTE_COUNT = 120
_MAX_TOKENS_PER_NOTE = 12
_RESERVED_TOKENS = 256  # for the chat template, the question and the reply
_NOTE_PARTS = (
    ("The baker", "The pilot", "The nurse", "The farmer", "The tailor", "The miner", "The judge"),
    ("found", "lost", "bought", "carried", "dropped", "washed", "counted", "packed", "weighed"),
    ("the apples", "the ropes", "the letters", "the candles", "the shoes", "the nails", "the maps"),
    ("at dawn.", "at noon.", "at night.", "in town.", "at home.", "by the river.", "in the rain."),
)


class Question(NamedTuple):
    number: int  # from 1
    text: str
    code: str


def write_questions(context_tokens: int | None, is_chat: bool) -> list[Question]:
    """Return the questions, shortened if the server's context is too short for them."""
    count = _NOTE_COUNT
    if context_tokens:
        count = min(count, (context_tokens - _RESERVED_TOKENS) // _MAX_TOKENS_PER_NOTE)
    questions = []
    for number, (code, position) in enumerate(zip(_CODES, _CODE_POSITIONS, strict=True), start=1):
        draw = random.Random(number)
        notes = [" ".join(draw.choices(parts)[0] for parts in _NOTE_PARTS) for _ in range(count)]
        notes.insert(round(position * count), f"The code of the safe is {code}.")
        text = f"{' '.join(notes)}\n\nWhat is the code of the safe?"
        # Without a chat template, a model only continues the text.
        questions.append(Question(number, text if is_chat else f"{text}\nThe code is", code))
    return questions
