"""Mooncake and Bailian traces: a row for each request, with ids that hold for the whole corpus.

A session's next turn may be on any line, so all rows are read before the first tree is built.
"""

from collections.abc import Iterator

from treeplay.traces import blocks
from treeplay.traces.formats.weka import check_block_size
from treeplay.traces.infer.chains import RecordedCall
from treeplay.traces.infer.edges import link_turns
from treeplay.traces.model import Agent, Request, Skipped, Tree
from treeplay.traces.read.ids import IdSpace, SeenIds
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "mooncake"
MOONCAKE_BLOCK_SIZE = 512
BAILIAN_BLOCK_SIZE = 16


class _MooncakeCall(RecordedCall, kw_only=True):
    origin: str
    block_size: int
    number: int
    timed: bool
    delay_s: float
    keys: list[str]  # rows with a key in common are one session


def claims(row: Row) -> bool:
    has_text = any(row.get(name) for name in ("messages", "text", "text_input", "payload"))
    is_plain_table = row.is_of_table and "hash_ids" not in row.value
    return row.get("input_length") is not None and not has_text and not is_plain_table


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    ids, seen = IdSpace(global_ids=True), SeenIds()
    calls = []
    latest_s: dict[str, float] = {}
    bailian = None
    for row in rows:
        if bailian is None:  # decided once, as the turns of a session need one block size
            bailian = row.get("chat_id") is not None
        try:
            call = _mooncake_call(row, ids, options, bailian)
        except Malformed as error:
            yield error.skipped
            continue
        for key in call.keys[:1]:
            if not call.timed and key in latest_s:
                call.request.recorded_s = latest_s[key] + call.delay_s
            latest_s[key] = call.start_s
        calls.append(call)
    calls.sort(key=lambda call: (call.start_s, call.number))
    for call in calls:
        call.request.recorded_hit_blocks = seen.add(call.ids)
    first_s = min((call.start_s for call in calls if call.timed), default=0.0)
    for number, session in enumerate(_by_session(calls), 1):
        yield _tree(session, number, first_s)


def _mooncake_call(row: Row, ids: IdSpace, options: ReadOptions, bailian: bool) -> _MooncakeCall:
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
    return _MooncakeCall(
        request,
        listed,
        origin=row.origin,
        block_size=block_size,
        number=row.count("turn") or 0,
        timed=timestamp is not None,
        delay_s=row.duration("delay") / 1000,
        keys=[key for key in keys if key and key != "-1"],
    )


def _by_session(calls: list[_MooncakeCall]) -> list[list[_MooncakeCall]]:
    sessions: list[list[_MooncakeCall]] = []
    by_key: dict[str, list[_MooncakeCall]] = {}
    for call in calls:
        session = next((by_key[key] for key in call.keys if key in by_key), [])
        if not session:
            sessions.append(session)
        session.append(call)
        by_key.update(dict.fromkeys(call.keys, session))
    return sessions


def _tree(session: list[_MooncakeCall], number: int, corpus_start_s: float) -> Tree:
    first, start_s = session[0], session[0].start_s
    for index, call in enumerate(session):
        call.index = index
        call.request.recorded_s -= start_s
    link_turns(session)
    return Tree(
        trace_id=first.keys[0] if first.keys else f"request-{number}",
        origin=first.origin,
        block_size=first.block_size,
        agents=[Agent("root")],
        requests=[call.request for call in session],
        global_ids=True,
        arrival_s=start_s - corpus_start_s if first.timed else None,
    )
