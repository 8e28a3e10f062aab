"""A pool is text with a known token count for each word, so that a run needs no tokenizer.

A word is a space and what follows it, up to the next lone space. Tokenizers do not merge across
that boundary, so words can be joined in any order and their counts add up.
"""

from array import array
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain

from msgspec import Struct

# Each of these words is one token in the common vocabularies, and four bytes with its space.
MARKER_WORDS = tuple(
    " " + word
    for word in """
    act add age air all and any are art ask bad bar bed big bit box but buy can car cut day did
    end eye far few fit for fun get had has her hit hot how job key law let low map may new not
    now off old one our out own pay put red run say see set top try use way
    """.split()  # noqa: SIM905
)
LOOK_AHEAD_WORDS = 8


def digest(*parts: object) -> int:
    """Return a 64-bit hash that, unlike `hash`, is the same in every process."""
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest())


class Pool(Struct, frozen=True):
    vocabulary: list[bytes]  # the distinct words, JSON-escaped
    order: "array[int]"  # the text, as indexes into `vocabulary`
    tokens: "array[float]"  # the tokens of each entry of `order`; estimates may be fractional
    # Fillers are one-token words for stamps and padding. Their number is a power of two.
    fillers: list[bytes]
    tokens_per_filler: float = 1.0  # the measured mean tokens of a filler
    marker_word_tokens: float = 1.0

    def cut(self, size_tokens: float, start: int = 0) -> Iterator[bytes]:
        """Yield consecutive pieces of `size_tokens` each, endlessly, starting at word `start`.

        A word that does not fit waits for the next piece while later words fill the gap, so little
        padding is needed. The rounding error of one piece is carried into the next, so errors do
        not accumulate.
        """
        vocabulary, order, tokens = self.vocabulary, self.order, self.tokens
        positions = (position % len(order) for position in range(start, 1 << 65))
        waiting: list[int] = []
        missing_tokens = 0.0
        while True:
            missing_tokens += size_tokens
            piece, deferred = [], []
            deferred_earlier = iter(waiting)
            for position in chain(deferred_earlier, positions):
                if tokens[position] < missing_tokens + 0.5:
                    piece.append(vocabulary[order[position]])
                    missing_tokens -= tokens[position]
                else:
                    deferred.append(position)
                if missing_tokens < 0.5 or len(deferred) == LOOK_AHEAD_WORDS:
                    break
            waiting = [
                word for word in chain(deferred, deferred_earlier) if tokens[word] <= size_tokens
            ]
            while missing_tokens > self.tokens_per_filler / 2:
                piece.append(self.fillers[(position + len(piece) * 37) % len(self.fillers)])
                missing_tokens -= self.tokens_per_filler
            yield b"".join(piece)

    def spell(self, number: int, words: int) -> bytes:
        """Write the last `words` digits of `number`, using the fillers as digits."""
        base = len(self.fillers)
        return b"".join([self.fillers[number // base**digit % base] for digit in range(words)])
