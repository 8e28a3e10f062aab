"""This module builds a pool by finding the token count of each word of the source text.

There are three ways, from the most exact to the least:

1. `pool_from_tokenizer` counts each word with the model's tokenizer.
2. `pool_from_counts` has the server count long segments, through its tokenize route or with
   one-token requests, and divides each count among the words by regression.
3. `pool_from_estimate` gives each word a typical count.
"""

import re
from array import array
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from zlib import crc32

import orjson

from treeplay.errors import InputError
from treeplay.traces.text.pool import MARKER_WORDS, Pool
from treeplay.traces.text.source import source_text, split_words
from treeplay.traces.text.tokenizer import load_tokenizer

# Text is counted after this word, since tokenizers and templates treat a text's start specially.
ANCHOR = "text"
# These serve as fillers if the tokenizer has too few words that are a single token.
LETTERS = tuple("abcdefghijklmnopqrstuvwxyz012345")
MIN_FILLERS = 16
MAX_FILLERS = 1024
CHECKED_WORDS = 4000

# A tokenize call is cheap. A probe request costs a prefill, so there are fewer and longer ones.
TOKENIZE_CALLS = 400
TOKENIZE_SEGMENT_TOKENS = 1000
REQUEST_CALLS = 56
REQUEST_SEGMENT_TOKENS = 3000
CALLS_AT_ONCE = 4
# A word longer than a block is never used, so the error of its estimate would not cancel the errors
# of the other words in its segment.
LONGEST_ESTIMATED_WORD_BYTES = 32

# A word's tokens are estimated from how often each pattern matches it. Each value is the typical
# number of tokens per match.
_FEATURES = {
    r"(?s).": 0.0,
    r"\S+": 0.0,
    r"[A-Z]?[a-z]+|[A-Z]+": 1.0,
    r"[A-Z]{2}": 0.2,
    r"[a-z]{8}": 0.2,
    r"[^ A-Za-z][A-Za-z]": 0.0,
    r"\d": 0.3,
    r"\d{1,3}": 0.6,
    r" \d": 0.5,
    r"_": 0.5,
    r"[!-/:-@\[-^`{-~]": 0.2,
    r"[!-/:-@\[-^`{-~]+": 0.7,
    r"\s*\n\s*": 0.8,
    r"[ \t](?=[ \t])|\t": 0.2,
    r"[^\x00-\x7f]": 1.0,
}
_FRAGMENT = re.compile(r" ?(?:[A-Z]?[a-z]+|[A-Z]+|\d+|[!-/:-@\[-`{-~]+|\S)|\s+")
FRAGMENT_SLOTS = 4096


def pool_from_tokenizer(seed: int, corpus: Path | None, tokenizer_name: str) -> Pool:
    """Return a pool with exact counts, by tokenizing each distinct word once."""
    # The tokenizer loads first, so that no time is wasted on a model that has none.
    tokenizer = load_tokenizer(tokenizer_name)
    special = tokenizer.special_tokens() if corpus else []
    words, order = _index(split_words(source_text(seed, corpus, special)))

    def count(texts: Iterable[str]) -> list[int]:
        anchor, *counts = tokenizer.count([ANCHOR, *(ANCHOR + text for text in texts)])
        return [tokens - anchor for tokens in counts]

    word_tokens = count(words)
    sample = order[:CHECKED_WORDS]
    [joined_tokens] = count(["".join(words[i] for i in sample)])
    summed_tokens = sum(word_tokens[i] for i in sample)
    if min(joined_tokens, summed_tokens) <= 0:
        raise InputError(f"tokenizer {tokenizer_name}: it finds no tokens in the prompt text")
    # The scale is 1 unless the tokenizer merges across spaces.
    scale = joined_tokens / summed_tokens

    marker_tokens = count(MARKER_WORDS)
    candidates = zip([*words, *MARKER_WORDS], word_tokens + marker_tokens, strict=True)
    one_token_words = (word for word, n in candidates if n == 1 and re.fullmatch(" [a-z]+", word))
    fillers: Sequence[str] = list(dict.fromkeys(one_token_words))[:MAX_FILLERS]
    if len(fillers) < MIN_FILLERS:
        fillers = LETTERS
    fillers = fillers[: 1 << (len(fillers).bit_length() - 1)]  # Round down to a power of two.
    return Pool(
        vocabulary=_escape(words),
        order=order,
        tokens=array("f", (word_tokens[i] * scale for i in order)),
        fillers=_escape(fillers),
        marker_word_tokens=sum(marker_tokens) / len(MARKER_WORDS),
    )


def pool_from_estimate(seed: int, corpus: Path | None) -> Pool:
    """Return a pool sized for a typical tokenizer. A real one may differ by a quarter."""
    words, order = _index(split_words(source_text(seed, corpus)))
    estimates = [max(1, round(tokens)) for tokens in _regress(words, [], [])]
    tokens = array("f", (estimates[i] for i in order))
    return Pool(_escape(words), order, tokens, _escape(MARKER_WORDS))


async def pool_from_counts(
    seed: int,
    corpus: Path | None,
    count: Callable[[str], Awaitable[int]],
    largest_probe_tokens: int,
    is_cheap: bool,
) -> Pool:
    """Return a pool sized by the server's token counts for segments of the text.

    `count` may add any constant, such as a chat template's tokens. `is_cheap` says that it calls a
    tokenize route. The pool holds only as much text as was counted.
    """
    import asyncio  # The tokenizer's process loads this module too, and has no use for asyncio.

    words, order = _index(split_words(source_text(seed, corpus), LONGEST_ESTIMATED_WORD_BYTES))
    anchor_tokens = await count(ANCHOR)

    async def measure(texts: Iterable[str]) -> int:
        tokens = await count(ANCHOR + "".join(texts)) - anchor_tokens
        if tokens <= 0:
            raise InputError(
                "the server's token count does not grow with the prompt, so prompts cannot be "
                "sized by it; name the model's tokenizer with --tokenizer"
            )
        return tokens

    calls = TOKENIZE_CALLS if is_cheap else REQUEST_CALLS
    room_tokens = largest_probe_tokens - anchor_tokens
    segment_tokens = TOKENIZE_SEGMENT_TOKENS if is_cheap else REQUEST_SEGMENT_TOKENS
    # Half of the room is left free, because some text has more tokens per byte than the sample.
    segment_tokens = min(segment_tokens, room_tokens // 2)
    # A token is at least a byte, so this sample fits whatever the tokenizer.
    [sample] = _segments(words, order[:: len(order) // 200 + 1], min(room_tokens, 2000), 1)
    sample_text = "".join(words[i] for i in sample)
    bytes_per_token = len(sample_text.encode()) / await measure([sample_text])
    segments = _segments(words, order, segment_tokens * bytes_per_token, calls)

    counts: list[int] = []
    for start in range(0, len(segments), CALLS_AT_ONCE):
        group = segments[start : start + CALLS_AT_ONCE]
        counts += await asyncio.gather(*(measure(words[i] for i in part) for part in group))
        if sum(counts) > calls * segment_tokens:
            break
    segments = segments[: len(counts)]
    marker_word_tokens = await measure(MARKER_WORDS) / len(MARKER_WORDS)
    fillers, tokens_per_filler = MARKER_WORDS, marker_word_tokens
    if marker_word_tokens > 3:
        fillers, tokens_per_filler = LETTERS, await measure(LETTERS) / len(LETTERS)

    order = order[: sum(map(len, segments))]
    words = words[: max(order) + 1]
    estimates = _refine(words, _regress(words, segments, counts), segments, counts)
    tokens = array("f")
    for segment, counted in zip(segments, counts, strict=True):
        scale = counted / sum(estimates[i] for i in segment)
        tokens.extend(estimates[i] * scale for i in segment)
    return Pool(
        _escape(words), order, tokens, _escape(fillers), tokens_per_filler, marker_word_tokens
    )


def _index(text: Iterable[str]) -> tuple[list[str], "array[int]"]:
    """Return the distinct words in order of appearance, and the text as indexes into that list."""
    indexes: dict[str, int] = {}
    order = array("I", (indexes.setdefault(word, len(indexes)) for word in text))
    return list(indexes), order


def _escape(words: Iterable[str]) -> list[bytes]:
    return [orjson.dumps(word)[1:-1] for word in words]


def _segments(
    words: list[str], order: "array[int]", segment_bytes: float, max_segments: int
) -> list["array[int]"]:
    """Cut up to `max_segments` consecutive segments, each within `segment_bytes` or one word."""
    starts, size = [0], 0
    for position, word in enumerate(order):
        word_bytes = len(words[word].encode())
        if size and size + word_bytes > segment_bytes:
            starts.append(position)
            size = 0
        if len(starts) > max_segments:
            break
        size += word_bytes
    else:
        starts.append(len(order))
    return [order[start:end] for start, end in pairwise(starts)]


def _regress(words: list[str], segments: list["array[int]"], counts: list[int]) -> list[float]:
    """Estimate each word's tokens by a ridge regression of the segments' counts on their features.

    The penalty that pulls towards the typical weights is proportional to the previous round's
    residual. It therefore vanishes for a server that counts characters, bytes or spaces, and the
    estimates for such a server become exact.
    """
    import numpy as np

    by_word = np.empty((len(words), 1 + len(_FEATURES)))
    by_word[:, 0] = [len(word.encode()) for word in words]
    for column, pattern in enumerate(map(re.compile, _FEATURES), start=1):
        by_word[:, column] = list(map(len, map(pattern.findall, words)))
    typical_weights = weights = np.array([0.0, *_FEATURES.values()])
    if segments:
        by_segment = np.array([by_word[np.asarray(part)].sum(axis=0) for part in segments])
        for _ in range(8):
            noise = np.mean((counts - by_segment @ weights) ** 2) + 1e-3
            normal = by_segment.T @ by_segment + 4 * noise * np.eye(len(typical_weights))
            weights = typical_weights + np.linalg.solve(
                normal, by_segment.T @ (counts - by_segment @ typical_weights)
            )
    estimates: list[float] = (by_word @ weights).tolist()
    return estimates


def _refine(
    words: list[str], estimates: list[float], segments: list["array[int]"], counts: list[int]
) -> list[float]:
    """Remove the remaining errors with the smallest change to the counts of word fragments.

    An identifier that tokenizes badly recurs nearby, so its error would not average out.
    """
    import numpy as np

    fragments = [
        [crc32(part.encode()) % FRAGMENT_SLOTS for part in _FRAGMENT.findall(word)]
        for word in words
    ]
    uses = np.zeros((len(segments), FRAGMENT_SLOTS))
    errors = np.array(counts, dtype=float)
    for row, segment in enumerate(segments):
        np.add.at(uses[row], [slot for i in segment for slot in fragments[i]], 1)
        errors[row] -= sum(estimates[i] for i in segment)
    changes = (uses.T @ np.linalg.solve(uses @ uses.T + np.eye(len(uses)), errors)).tolist()
    return [
        round(max(0.25, estimate + sum(changes[slot] for slot in slots)), 4)
        for estimate, slots in zip(estimates, fragments, strict=True)
    ]
