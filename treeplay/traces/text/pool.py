"""Text whose size in tokens is known word by word, so that a run needs no tokenizer.

A word is a space and what follows, up to the next lone space. Tokenizers do not merge across
that boundary, so words can be joined in any order and their counts add up.
"""

from array import array
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain

from msgspec import Struct

# Each is one token in the common vocabularies, and four bytes with its space.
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
    """64 bits that are the same in every process, which `hash` is not."""
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest())


class Pool(Struct, frozen=True):
    vocabulary: list[bytes]  # the distinct words, JSON-escaped
    order: "array[int]"  # the text, as places in `vocabulary`
    tokens: "array[float]"  # for each entry of `order`; fractions where they are estimates
    units: list[bytes]  # one-token words, a power of two of them, for stamps and padding
    unit_tokens: float = 1.0  # what a unit really takes, on average
    marker_word_tokens: float = 1.0

    def cut(self, size_tokens: float, start: int = 0) -> Iterator[bytes]:
        """Endless consecutive pieces of `size_tokens` each, from word `start` on.

        A word that overshoots waits for the next piece while later words fill the gap, so little
        padding is needed. What rounding leaves over is carried, so it does not add up.
        """
        vocabulary, order, tokens = self.vocabulary, self.order, self.tokens
        places = (place % len(order) for place in range(start, 1 << 65))
        waiting: list[int] = []
        owed = 0.0
        while True:
            owed += size_tokens
            piece, passed = [], []
            earlier = iter(waiting)
            for place in chain(earlier, places):
                if tokens[place] < owed + 0.5:
                    piece.append(vocabulary[order[place]])
                    owed -= tokens[place]
                else:
                    passed.append(place)
                if owed < 0.5 or len(passed) == LOOK_AHEAD_WORDS:
                    break
            waiting = [late for late in chain(passed, earlier) if tokens[late] <= size_tokens]
            while owed > self.unit_tokens / 2:
                piece.append(self.units[(place + len(piece) * 37) % len(self.units)])
                owed -= self.unit_tokens
            yield b"".join(piece)

    def spell(self, number: int, words: int) -> bytes:
        """The last `words` digits of `number`, with units for digits."""
        base = len(self.units)
        return b"".join([self.units[number // base**digit % base] for digit in range(words)])
