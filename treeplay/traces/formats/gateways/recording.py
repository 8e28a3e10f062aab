"""What `treeplay record` writes by default: a line for each request, with hashes and no text.

The writer and the reader share these types. A line lists only what its prompt adds to an earlier
line's, so a long session costs its length and not the square of it.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec import Struct

from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.log_trees import LogTrees
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.infer.messages import estimated_tokens
from treeplay.traces.infer.prompts import INSTRUCTIONS, Piece, PromptPath
from treeplay.traces.model import NOTE, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "recording"
VERSION = 1


class HashedPiece(Struct, array_like=True, frozen=True, omit_defaults=True):
    kind: str
    size: int  # of its text, in bytes
    hashes: bytes  # one for each block of that; base64 in the file
    media: int = 0


class RecordedLine(Struct, kw_only=True, omit_defaults=True):
    """Every name, of an agent, a model or a response, is a keyed hash."""

    treeplay_recording: int
    id: str
    timestamp: float  # Unix seconds, when the request began to arrive
    latency_s: float
    first_byte_s: float | None = None
    api: str
    status: int | None = None  # of HTTP; absent if no response came
    failed: bool = False
    model: str = ""
    session_id: str | None = None
    agent_id: str | None = None
    parent_agent_id: str | None = None
    prompt_tokens: int | None = None  # the server's counts, cached tokens included
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    extends: tuple[str, int] | None = None  # a line, and how many pieces of its prompt come first
    pieces: list[HashedPiece] = []
    reply: list[HashedPiece] = []
    response_id: str | None = None
    previous_response_id: str | None = None


def claims(row: Row) -> bool:
    return "treeplay_recording" in row.value and "request" not in row.value


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    trees = LogTrees(options)
    prompts = _RecordedPrompts(trees)
    log = []
    numbers: dict[str, set[int]] = defaultdict(set)  # of the lines, by the start of the proxy
    origin = ""
    for row in rows:
        try:
            line = _line_of(row)
            logged = _request(line, prompts.of(line, row.origin), row.origin)
        except Malformed as error:
            yield error.skipped
            continue
        start, _, number = line.id.rpartition("-")
        numbers[start].add(int(number) if number.isdecimal() else 0)
        origin = origin or row.origin
        if line.failed:
            yield Skipped(row.origin, "failed", "the request failed when it was recorded")
        else:
            log.append(logged)
    if missing := sum(max(max(each) - len(each), 0) for each in numbers.values()):
        yield Skipped(
            origin, NOTE, f"{missing:,} requests that passed the proxy are not in the file"
        )
    yield from trees.of(log)


def _line_of(row: Row) -> RecordedLine:
    if (row.count("treeplay_recording") or 0) > VERSION:
        raise Malformed(row.origin, "a later treeplay recorded this; upgrade treeplay")
    try:
        given = {key: held for key, held in row.value.items() if held is not None}
        line = msgspec.convert(given, RecordedLine, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Malformed(row.origin, f"{error}; restore the line, or remove it") from None
    for name in ("prompt_tokens", "completion_tokens", "cached_tokens"):
        row.count(name)
    line.timestamp, line.latency_s = row.time_s("timestamp") or 0.0, row.duration("latency_s")
    if any(
        not 0 <= n <= 2**31 for each in (*line.pieces, *line.reply) for n in (each.size, each.media)
    ):
        raise Malformed(
            row.origin, "a piece's size is out of range; restore the line, or remove it"
        )
    return line


def _request(line: RecordedLine, prompt: PromptPath | None, origin: str) -> LoggedRequest:
    if not (prompt or line.failed):
        raise Malformed(origin, "the line has no prompt; restore it, or remove it")
    return LoggedRequest(
        origin=origin,
        timed=True,
        start_s=line.timestamp,
        api_time_s=line.latency_s,
        usage=TokenCounts(line.prompt_tokens, line.completion_tokens, line.cached_tokens),
        guessed_output=estimated_tokens(sum(piece.size for piece in line.reply)),
        sender=SentBy(line.session_id, line.agent_id, line.parent_agent_id, is_named_openly=True),
        kind=line.model,
        prompt=prompt,
        reply=_pieces(line.reply),
    )


def _pieces(hashed: list[HashedPiece]) -> tuple[Piece, ...]:
    return tuple(Piece(each.kind, each.hashes, each.size, True, each.media) for each in hashed)


class _RecordedPrompts:
    def __init__(self, trees: LogTrees) -> None:
        self._tree = trees.prompts
        self._sent: dict[str, PromptPath | None] = {}  # by line
        self._stored: dict[str, tuple[PromptPath | None, tuple[Piece, ...]]] = {}  # by response

    def of(self, line: RecordedLine, origin: str) -> PromptPath | None:
        start = None
        if line.extends:
            earlier, kept = self._sent.get(line.extends[0]), line.extends[1]
            if earlier is None or not 0 < kept <= earlier.length:
                problem = "the line goes on from one that is not above it"
                raise Malformed(origin, f"{problem}; keep a recording whole, and in its order")
            start = next(islice(earlier.back(), earlier.length - kept, None))
        prompt = self._sent[line.id] = self._tree.path(_pieces(line.pieces), start)
        if line.previous_response_id in self._stored:
            prompt = self._after_stored(prompt, *self._stored[line.previous_response_id])
        if line.response_id:
            self._stored[line.response_id] = prompt, _pieces(line.reply)
        return prompt

    def _after_stored(
        self, sent: PromptPath | None, earlier: PromptPath | None, reply: tuple[Piece, ...]
    ) -> PromptPath | None:
        """The server puts a stored conversation between the instructions and the new input."""
        pieces, past = (path.pieces() if path else [] for path in (sent, earlier))
        own = [piece for piece in pieces if piece.kind in INSTRUCTIONS]
        talk = [piece for piece in (*past, *reply, *pieces) if piece.kind not in INSTRUCTIONS]
        return self._tree.path([*own, *talk])
