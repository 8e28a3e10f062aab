"""When a reply's tokens were made, from what its stream showed. docs/results.md has the rules.

A chunk may hold many tokens, and a token may have no text. So TPOT is timed from a moment at which
the count of tokens is known, to the moment of the last token.
"""

from dataclasses import dataclass
from typing import NamedTuple

from treeplay.store.record import NS_PER_MS

_SAME_MOMENT_NS = 5 * NS_PER_MS
_QUICKEST_TOKEN_NS = NS_PER_MS // 2
_BURST_GAP_NS = NS_PER_MS // 3
_FEWEST_BYTES_A_TOKEN = 2.5  # thinner text has tokens without any
_MOST_BYTES_OF_ONE_TOKEN = 6  # on average
_NEGLIGIBLE_SHARE = 0.1
_AT_ONCE_SHARE = 0.03
_ABOUT = 0.25
_SMALLEST_PLAIN_BUNDLE = 5  # a smaller one may be one long token
_LONGEST_TOKEN_CHARS = 20
MOST_TOKENS_WITHOUT_TEXT = 4  # in any reply: half a character, or a special token


class TokenTimes(NamedTuple):
    """The fields of `Record` that have these names."""

    first_output_ns: int | None
    last_output_ns: int
    timed_from_ns: int | None
    timed_tokens: int | None
    tokens_apart: int
    unexplained_tokens: int
    surplus_tokens: int


_Moment = tuple[int, int]  # a time, and the tokens made by then


@dataclass(slots=True)
class Sightings:
    """What a stream has shown so far."""

    opens_at_first_output: bool = False  # as this kind of server is known to
    opened_ns: int | None = None
    first_text_ns: int | None = None
    first_text_chars: int = 0
    first_chunks: int = 1  # that came in one burst, and so count as the first
    last_text_ns: int = 0
    longest_gap_ns: int = 0  # between chunks of text
    chunks: int = 0
    text_chars: int = 0
    wide_bytes: int = 0  # that the text has beyond one for each character
    first_count: _Moment | None = None
    count: int = 0  # the highest that the server has given
    counted_ns: int = 0
    count_at_last_text: int = 0
    finished_ns: int | None = None
    hidden_tokens: int = 0  # of reasoning, counted and not streamed
    tokens_apart: int = 0
    surplus_tokens: int = 0

    @property
    def heard_ns(self) -> int:
        """The last sign of output; 0 before any."""
        opened_ns = self.opened_ns if self.opens_at_first_output else None
        return max(self.last_text_ns, self.counted_ns, opened_ns or 0)

    def note_longest_gap(self, gap_ns: int) -> None:
        """It follows the chunks so far. A proxy or a filter may have let those go together."""
        self.longest_gap_ns = gap_ns
        took_ns = self.last_text_ns - (self.first_text_ns or 0)
        if gap_ns > max(_SAME_MOMENT_NS, took_ns) and took_ns < self.chunks * _BURST_GAP_NS:
            self.first_chunks, self.first_text_chars = self.chunks, self.text_chars
            if self.first_count and self.first_count[0] == self.first_text_ns:
                self.first_count = self.first_text_ns, self.count_at_last_text

    def could_be_silent(self, tokens: int) -> bool:
        """Whether so many tokens can have been made, though the stream held no text."""
        if tokens - self.hidden_tokens <= MOST_TOKENS_WITHOUT_TEXT:
            return True
        return self.counted_ns - (self.opened_ns or 0) >= (tokens - 1) * _QUICKEST_TOKEN_NS

    def token_times(self, sent_ns: int, tokens: int | None) -> TokenTimes | None:
        """None while there is no output."""
        if not self.heard_ns and not self.chunks:
            return None
        if tokens is None:
            first_ns = self.opened_ns if self.opens_at_first_output else self.first_text_ns
            return TokenTimes(first_ns, self.heard_ns, None, None, 0, 0, 0)
        last_ns = self._last_output_ns(tokens)
        first_ns, start = self._start(tokens, sent_ns, last_ns)
        from_ns, timed = (start[0], max(tokens - start[1], 0)) if start else (None, None)
        unexplained = self._unexplained(tokens, sent_ns, last_ns)
        odd = self.tokens_apart, unexplained, self.surplus_tokens
        return TokenTimes(first_ns, last_ns, from_ns, timed, *odd)

    def _last_output_ns(self, tokens: int) -> int:
        if self.chunks and max(self.count_at_last_text, self.chunks + self.hidden_tokens) >= tokens:
            return self.last_text_ns
        return max(self.last_text_ns, min(self.counted_ns, self.finished_ns or self.counted_ns))

    def _start(self, tokens: int, sent_ns: int, last_ns: int) -> tuple[int | None, _Moment | None]:
        """The time of the first output, and the moment to time from. None where it is not shown."""
        text_ns = self.first_text_ns
        counted = self.first_count if self.first_count and self.first_count[1] < tokens else None
        if self.opens_at_first_output and not self._opened_early(tokens, sent_ns, last_ns, counted):
            return self._start_at_opening(tokens, last_ns, counted)
        if counted:
            return self._first_output_before(counted, tokens, last_ns), counted
        if text_ns is None:
            return (last_ns, (last_ns, 1)) if tokens == 1 else (None, None)
        return self._start_by_text(text_ns, tokens, sent_ns, last_ns)

    def _opened_early(
        self, tokens: int, sent_ns: int, last_ns: int, counted: _Moment | None
    ) -> bool:
        """As through a gateway that passes for the server, and opens the stream itself."""
        opened_ns = self.opened_ns or 0
        if counted:
            gap_ns = counted[0] - opened_ns
            is_unfilled = gap_ns > 2 * _time_to_make(counted, tokens, last_ns)
            return is_unfilled and opened_ns - sent_ns < _NEGLIGIBLE_SHARE * gap_ns
        pace_ns = self._chunk_pace_ns()
        is_at_once = opened_ns - sent_ns < pace_ns * self.chunks / max(tokens, 1)
        is_long_before = (self.first_text_ns or 0) - opened_ns > 2 * pace_ns
        return is_at_once and is_long_before and self._first_bundle(tokens) is not None

    def _start_at_opening(
        self, tokens: int, last_ns: int, counted: _Moment | None
    ) -> tuple[int, _Moment | None]:
        opened_ns = self.opened_ns or 0
        shown_ns = min(self.first_text_ns or last_ns, counted[0] if counted else last_ns)
        if self.chunks >= tokens or (counted and counted[1] == 1):
            return shown_ns, (shown_ns, counted[1] if counted else self.first_chunks)
        least_ns = (1 - _ABOUT) * _time_to_make(counted, tokens, last_ns) if counted else 0
        if counted and counted[0] - opened_ns < least_ns:
            return opened_ns, counted  # the opening came with several tokens
        if shown_ns - opened_ns > _SAME_MOMENT_NS or not self.chunks:
            return opened_ns, (opened_ns, 1)
        if counted:
            return opened_ns, counted
        # The first chunk is mostly prefill's one token, so it takes plain signs of a bundle.
        bundle = self._first_bundle(tokens)
        if bundle and (bundle >= _SMALLEST_PLAIN_BUNDLE or bundle * self.chunks == tokens):
            return opened_ns, (opened_ns, bundle)
        is_several = not bundle and self.first_text_chars > _LONGEST_TOKEN_CHARS * self.first_chunks
        return opened_ns, None if is_several else (opened_ns, self.first_chunks)

    def _first_output_before(self, counted: _Moment, tokens: int, last_ns: int) -> int | None:
        at_ns, count = counted
        if self.first_text_ns is not None and self.first_text_ns < at_ns:
            return self.first_text_ns
        if count <= MOST_TOKENS_WITHOUT_TEXT + self.first_text_chars * (
            self.first_text_ns == at_ns
        ):
            return at_ns
        # Tokens came before their count did. The opening was the first if their pace leads to it.
        took_ns = _time_to_make(counted, tokens, last_ns)
        return self.opened_ns if _is_about(at_ns - (self.opened_ns or 0), took_ns) else None

    def _start_by_text(
        self, text_ns: int, tokens: int, sent_ns: int, last_ns: int
    ) -> tuple[int | None, _Moment | None]:
        hidden, opened_ns = self.hidden_tokens, self.opened_ns or 0
        first_ns = None if hidden else text_ns
        missing = tokens - hidden - self.chunks
        pace_ns = self._chunk_pace_ns()
        missing_ns = missing * pace_ns  # that they took, if they were silent
        later_ns = last_ns - self.last_text_ns + self.longest_gap_ns - pace_ns
        came_later = pace_ns and later_ns >= (1 - _ABOUT) * missing_ns
        if came_later or missing <= _NEGLIGIBLE_SHARE * (tokens - hidden):
            return first_ns, (text_ns, hidden + self.first_chunks)
        bundle = self._first_bundle(tokens - hidden)
        if pace_ns and not hidden:
            are_single = self._text_bytes <= _MOST_BYTES_OF_ONE_TOKEN * self.chunks
            if _is_about(text_ns - opened_ns + later_ns, missing_ns):
                # A gateway's own opening comes at once.
                if opened_ns - sent_ns >= max(pace_ns / 2, _AT_ONCE_SHARE * (text_ns - opened_ns)):
                    return opened_ns, (opened_ns, 1)
                if are_single and not bundle:
                    return None, (opened_ns, 1)
            if are_single and text_ns - sent_ns + later_ns >= (1 - _ABOUT) * missing_ns:
                return None, None  # silent tokens and a long prefill look alike
        if not bundle:
            return None, None
        tail_ns = last_ns - self.last_text_ns  # of silent tokens, or only a late finish
        has_tail = tail_ns > max(_NEGLIGIBLE_SHARE * (last_ns - text_ns), pace_ns, _SAME_MOMENT_NS)
        return first_ns, None if has_tail else (text_ns, hidden + bundle)

    def _first_bundle(self, tokens: int) -> int | None:
        """The first chunk's tokens, by its share of the text, if the text can hold them all."""
        if self._text_bytes < _FEWEST_BYTES_A_TOKEN * tokens or not self.chunks:
            return None
        by_share = round(tokens * self.first_text_chars / self.text_chars)
        return max(min(by_share, tokens - self.chunks + self.first_chunks), self.first_chunks)

    def _unexplained(self, tokens: int, sent_ns: int, last_ns: int) -> int:
        """Tokens that neither the text, nor a running count, nor a silence can account for."""
        if self.first_text_ns is None:
            return 0
        is_running = self.first_count is not None and self.first_count[1] < tokens
        shown = self.count_at_last_text if is_running else self.chunks
        missing = tokens - self.hidden_tokens - max(shown, self._text_bytes)
        if missing <= max(MOST_TOKENS_WITHOUT_TEXT, _ABOUT * tokens):
            return 0
        pace_ns = self._chunk_pace_ns() * self.chunks / max(shown, 1)
        silent_ns = self.first_text_ns - sent_ns + self.longest_gap_ns + last_ns - self.last_text_ns
        needed_ns = (tokens - self.hidden_tokens - shown) * max(pace_ns / 2, _QUICKEST_TOKEN_NS)
        return missing if silent_ns < needed_ns else 0

    def _chunk_pace_ns(self) -> float:
        """Leaving out the longest gap; 0 if too few are left."""
        span_ns = self.last_text_ns - (self.first_text_ns or 0) - self.longest_gap_ns
        return span_ns / (self.chunks - 2) if self.chunks > 2 else 0

    @property
    def _text_bytes(self) -> int:
        return self.text_chars + self.wide_bytes


def _time_to_make(counted: _Moment, tokens: int, last_ns: int) -> float:
    """From the first token to that count, at the pace of the tokens after it."""
    at_ns, count = counted
    return (count - 1) * (last_ns - at_ns) / (tokens - count)


def _is_about(value: float, expected: float) -> bool:
    return abs(value - expected) <= _ABOUT * expected
