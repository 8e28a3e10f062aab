"""Read what `treeplay record` writes by default: a line per request, with hashes and no text.

The writer and the reader share these types. A prompt consists of pieces: tools, messages and
reasoning. A line lists only the pieces that its prompt adds to an earlier line's, so a session's
size in the file is linear in its length and not quadratic. A recording must therefore stay whole.
One made with `--keep-text` has a `request` on each line, and `request_log.py` reads it.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec import Struct

from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.logs.trees import LogTreeBuilder
from treeplay.traces.infer.messages import estimated_tokens
from treeplay.traces.infer.prompts import INSTRUCTION_KINDS, Piece, PromptPath
from treeplay.traces.model import NOTE, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.values import count_of

NAME = "recording"
VERSION = 1


class HashedPiece(Struct, array_like=True, frozen=True, omit_defaults=True):
    kind: str
    size: int  # of its text, in bytes
    hashes: bytes  # one per block of its text; base64 in the file
    media: int = 0  # the number of images and other media


class RecordedLine(Struct, kw_only=True, omit_defaults=True):
    """A line describes one request. Every agent, model and response name is a keyed hash."""

    treeplay_recording: int  # the format's version
    id: str  # a random id for this launch of the proxy, "-", and the request's number
    timestamp: float  # Unix seconds, when the request began to arrive
    latency_s: float
    first_byte_s: float | None = None
    api: str
    status: int | None = None  # the HTTP status; absent if no response came
    failed: bool = False
    model: str = ""
    session_id: str | None = None
    agent_id: str | None = None
    parent_agent_id: str | None = None
    prompt_tokens: int | None = None  # the server's counts, cached tokens included
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    extends: tuple[str, int] | None = None  # an earlier line's id, and the count of shared pieces
    pieces: list[HashedPiece] = []
    reply: list[HashedPiece] = []
    response_id: str | None = None
    previous_response_id: str | None = None


def claims(row: Row) -> bool:
    return "treeplay_recording" in row.value and "request" not in row.value


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    trees = LogTreeBuilder(options)
    prompts = _RecordedPrompts(trees)
    log = []
    numbers_by_launch: dict[str, set[int]] = defaultdict(set)
    origin = ""
    for row in rows:
        try:
            line = _line_of(row)
            logged = _request(line, prompts.add(line, row.origin), row.origin)
        except Malformed as error:
            yield error.skipped
            continue
        launch, _, number = line.id.rpartition("-")
        numbers_by_launch[launch].add(int(number) if number.isdecimal() else 0)
        origin = origin or row.origin
        if line.failed:
            yield Skipped(row.origin, "failed", "the request failed when it was recorded")
        else:
            log.append(logged)
    # The proxy numbers its requests from 1, so a gap is a request that it could not record.
    missing = sum(max(max(numbers) - len(numbers), 0) for numbers in numbers_by_launch.values())
    if missing:
        yield Skipped(
            origin, NOTE, f"the file lacks {count_of(missing, 'request')} that passed the proxy"
        )
    yield from trees.build(log)


def _line_of(row: Row) -> RecordedLine:
    if (row.count("treeplay_recording") or 0) > VERSION:
        raise Malformed(row.origin, "a newer version of treeplay recorded this", "upgrade it")
    try:
        fields = {key: value for key, value in row.value.items() if value is not None}
        line = msgspec.convert(fields, RecordedLine, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Malformed(row.origin, str(error), "restore the line, or remove it") from None
    for name in ("prompt_tokens", "completion_tokens", "cached_tokens"):
        row.count(name)  # raises Malformed if the count is out of range
    line.timestamp = row.time_s("timestamp") or 0.0
    line.latency_s = row.duration("latency_s")
    for piece in (*line.pieces, *line.reply):
        if not (0 <= piece.size <= 2**31 and 0 <= piece.media <= 2**31):
            problem = "a piece's size is out of range"
            raise Malformed(row.origin, problem, "restore the line, or remove it")
    return line


def _request(line: RecordedLine, prompt: PromptPath | None, origin: str) -> LoggedRequest:
    if not (prompt or line.failed):
        raise Malformed(origin, "the line has no prompt", "restore it, or remove it")
    return LoggedRequest(
        origin=origin,
        is_timed=True,
        start_s=line.timestamp,
        api_time_s=line.latency_s,
        usage=TokenCounts(line.prompt_tokens, line.completion_tokens, line.cached_tokens),
        estimated_output_tokens=estimated_tokens(sum(piece.size for piece in line.reply)),
        sender=Sender(line.session_id, line.agent_id, line.parent_agent_id, is_id_public=True),
        kind=line.model,
        prompt=prompt,
        reply=_pieces(line.reply),
    )


def _pieces(hashed: list[HashedPiece]) -> tuple[Piece, ...]:
    return tuple(Piece(piece.kind, piece.hashes, piece.size, True, piece.media) for piece in hashed)


class _RecordedPrompts:
    """This class rebuilds each line's whole prompt from the earlier lines that it refers to."""

    def __init__(self, trees: LogTreeBuilder) -> None:
        self._tree = trees.prompts
        self._by_line_id: dict[str, PromptPath | None] = {}
        self._by_response_id: dict[str, tuple[PromptPath | None, tuple[Piece, ...]]] = {}

    def add(self, line: RecordedLine, origin: str) -> PromptPath | None:
        """Register a line, and return its whole prompt."""
        start = None
        if line.extends:
            earlier_id, shared_pieces = line.extends
            earlier = self._by_line_id.get(earlier_id)
            if earlier is None or not 0 < shared_pieces <= earlier.length:
                problem = "the line extends an earlier line that is missing"
                raise Malformed(origin, problem, "keep a recording whole, and in order")
            start = next(islice(earlier.prefixes(), earlier.length - shared_pieces, None))
        prompt = self._by_line_id[line.id] = self._tree.path(_pieces(line.pieces), start)
        if line.previous_response_id in self._by_response_id:
            prompt = self._with_stored_conversation(
                prompt, *self._by_response_id[line.previous_response_id]
            )
        if line.response_id:
            self._by_response_id[line.response_id] = prompt, _pieces(line.reply)
        return prompt

    def _with_stored_conversation(
        self, sent: PromptPath | None, earlier: PromptPath | None, reply: tuple[Piece, ...]
    ) -> PromptPath | None:
        """Return the prompt as the server builds it: instructions, stored conversation, input."""
        new = sent.pieces() if sent else []
        stored = earlier.pieces() if earlier else []
        instructions = [piece for piece in new if piece.kind in INSTRUCTION_KINDS]
        messages = [
            piece for piece in (*stored, *reply, *new) if piece.kind not in INSTRUCTION_KINDS
        ]
        return self._tree.path([*instructions, *messages])
