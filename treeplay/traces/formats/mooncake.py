"""Mooncake and Bailian traces: a row for each request, with ids that hold for the whole corpus.

A session's next turn may be on any line, so all rows are read before the first tree is built.
"""

from collections.abc import Iterator

from msgspec import Struct

from treeplay.traces import blocks
from treeplay.traces.formats.weka import check_block_size
from treeplay.traces.infer.chains import Call
from treeplay.traces.infer.edges import link_turns
from treeplay.traces.model import Agent, Request, Skipped, Tree
from treeplay.traces.read.ids import IdSpace, SeenIds
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "mooncake"
MOONCAKE_BLOCK_SIZE = 512
BAILIAN_BLOCK_SIZE = 16


class _Turn(Struct):
    call: Call
    origin: str
    block_size: int
    number: int
    timed: bool
    delay_s: float
    keys: list[str]  # turns with a key in common are one session


def claims(row: Row) -> bool:
    has_text = any(row.get(name) for name in ("messages", "text", "text_input"))
    return row.get("input_length") is not None and not has_text


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    ids, seen = IdSpace(global_ids=True), SeenIds()
    turns = []
    latest_s: dict[str, float] = {}
    bailian = None
    for row in rows:
        if bailian is None:  # decided once, as the turns of a session need one block size
            bailian = row.get("chat_id") is not None
        try:
            turn = _turn(row, ids, options, bailian)
        except Malformed as error:
            yield error.skipped
            continue
        for key in turn.keys[:1]:
            if not turn.timed and key in latest_s:
                turn.call.request.recorded_s = latest_s[key] + turn.delay_s
            latest_s[key] = turn.call.start_s
        turns.append(turn)
    turns.sort(key=lambda turn: (turn.call.start_s, turn.number))
    for turn in turns:
        turn.call.request.recorded_hit_blocks = seen.add(turn.call.ids)
    first_s = min((turn.call.start_s for turn in turns if turn.timed), default=0.0)
    for number, session in enumerate(_sessions(turns), 1):
        yield _tree(session, number, first_s)


def _turn(row: Row, ids: IdSpace, options: ReadOptions, bailian: bool) -> _Turn:
    keys = [row.label(name) for name in ("session_id", "chat_id", "parent_chat_id")]
    block_size = options.block_size or (BAILIAN_BLOCK_SIZE if bailian else MOONCAKE_BLOCK_SIZE)
    timestamp = row.number("timestamp")
    listed = ids.read(row) or ()
    input_tokens = row.required(row.count, "input_length")
    request = Request(
        agent=0,
        recorded_s=(timestamp or 0.0) / (1 if bailian else 1000),  # seconds or milliseconds
        input_tokens=input_tokens,
        output_tokens=row.required(row.count, "output_length"),
        blocks=blocks.head(listed, input_tokens // block_size),
        recorded_blocks=blocks.length(listed),
    )
    if not options.block_size:
        check_block_size(request, block_size, row.origin, "pass --block-size")
    return _Turn(
        Call(request, listed, model=None),
        row.origin,
        block_size,
        number=row.count("turn") or 0,
        timed=timestamp is not None,
        delay_s=row.duration("delay") / 1000,
        keys=[key for key in keys if key and key != "-1"],
    )


def _sessions(turns: list[_Turn]) -> list[list[_Turn]]:
    sessions: list[list[_Turn]] = []
    by_key: dict[str, list[_Turn]] = {}
    for turn in turns:
        keys = turn.keys
        session = next((by_key[key] for key in keys if key in by_key), [])
        if not session:
            sessions.append(session)
        session.append(turn)
        by_key.update(dict.fromkeys(keys, session))
    return sessions


def _tree(session: list[_Turn], number: int, corpus_start_s: float) -> Tree:
    first = session[0]
    start_s = first.call.start_s
    for index, turn in enumerate(session):
        turn.call.index = index
        turn.call.request.recorded_s -= start_s
    link_turns([turn.call for turn in session])
    return Tree(
        trace_id=first.keys[0] if first.keys else f"request-{number}",
        origin=first.origin,
        block_size=first.block_size,
        agents=[Agent("root")],
        requests=[turn.call.request for turn in session],
        global_ids=True,
        arrival_s=start_s - corpus_start_s if first.timed else None,
    )
