"""Mooncake and Bailian traces: a row for each request, with ids that hold for the whole corpus.

A session's next turn may be on any line, so all rows are read before the first tree is built.

Under a `session_id`, AIPerf's rows hold only what each turn adds, and other writers' rows hold
whole prompts. The ids tell which: a whole prompt begins as the one before it did.
"""

from collections.abc import Iterator
from itertools import pairwise

from treeplay.traces import blocks, limits
from treeplay.traces.formats.benchmarks.weka import check_block_size
from treeplay.traces.infer.chains import RecordedCall
from treeplay.traces.infer.edges import link_turns
from treeplay.traces.model import NOTE, Agent, Request, Skipped, Tree
from treeplay.traces.read.ids import IdSpace, SeenIds
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "mooncake"
MOONCAKE_BLOCK_SIZE = 512
BAILIAN_BLOCK_SIZE = 16
_NEW_TOKENS, _WHOLE_PROMPTS = "deltas_without_responses", "message_array_with_responses"  # AIPerf's


class _MooncakeCall(RecordedCall, kw_only=True):
    origin: str
    block_size: int
    number: int
    timed: bool
    delay_s: float
    keys: list[str]  # rows with a key in common are one session
    context_mode: str | None


_Turns = list[_MooncakeCall]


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
    sessions = _by_session(calls)
    try:
        if not bailian:
            yield from _make_prompts_whole(calls, sessions)
    except Malformed as error:
        yield error.skipped
        return
    for call in calls:
        call.request.recorded_hit_blocks = seen.add(call.ids)
    first_s = min((call.start_s for call in calls if call.timed), default=0.0)
    for number, session in enumerate(sessions, 1):
        yield _tree(session, number, first_s)


def _mooncake_call(row: Row, ids: IdSpace, options: ReadOptions, bailian: bool) -> _MooncakeCall:
    if (mode := row.text("context_mode")) not in (None, _NEW_TOKENS, _WHOLE_PROMPTS):
        raise row.wrong("context_mode", f"{_NEW_TOKENS} or {_WHOLE_PROMPTS}")
    keys = [row.key(name) for name in ("session_id", "chat_id", "parent_chat_id")]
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
        context_mode=mode,
    )


def _by_session(calls: list[_MooncakeCall]) -> list[_Turns]:
    sessions: list[_Turns] = []
    by_key: dict[str, _Turns] = {}
    for call in calls:
        session = next((by_key[key] for key in call.keys if key in by_key), [])
        if not session:
            sessions.append(session)
        session.append(call)
        by_key.update(dict.fromkeys(call.keys, session))
    return sessions


def _make_prompts_whole(calls: list[_MooncakeCall], sessions: list[_Turns]) -> Iterator[Skipped]:
    """Add each turn's history if the rows lack it. Raise Malformed if nothing tells."""
    pairs = [pair for session in sessions for pair in pairwise(session)]
    stated = next((call.context_mode for call in calls if call.context_mode), None)
    if not pairs or stated == _WHOLE_PROMPTS or (not stated and any(map(_opens_alike, pairs))):
        return
    origin = pairs[0][1].origin
    say = 'add "context_mode": "{}" to the first row'.format
    # A partial block gets another id when it grows, so only a whole one shows a difference.
    if not stated and not any(before.request.blocks and call.ids for before, call in pairs):
        problem = "no hash_ids tell whether a session's later rows are whole prompts"
        remedy = f'{say(_WHOLE_PROMPTS)} if so, or "{_NEW_TOKENS}" if they hold only new tokens'
        raise Malformed(origin, f"{problem}; {remedy}")
    if not stated:
        assumed = "no turn repeats the first block of the one before, so its history is added to it"
        yield Skipped(origin, NOTE, f"{assumed}; if rows are whole prompts, {say(_WHOLE_PROMPTS)}")
    unused_id = max((first + count for call in calls for first, count in call.ids), default=0)
    for session in sessions:
        if len(session) > 1:
            unused_id = _add_history(session, unused_id)


def _opens_alike(pair: tuple[_MooncakeCall, _MooncakeCall]) -> bool:
    return blocks.common_prefix(pair[0].ids, pair[1].ids) > 0


def _add_history(session: _Turns, unused_id: int) -> int:
    """Put the earlier prompts and replies before each turn, and return the next unused id.

    A later turn's own ids are dropped: its text follows a reply, so no other session shares it.
    """
    ids, history_tokens = session[0].request.blocks, 0
    for call in session:
        request = call.request
        request.input_tokens += history_tokens
        if request.input_tokens > limits.TOKENS:
            problem = f"with its history, the prompt has over {limits.TOKENS:,} tokens"
            raise Malformed(call.origin, f"{problem}; split the session")
        request.recorded_blocks = request.input_tokens // call.block_size
        new = request.recorded_blocks - blocks.length(ids)
        call.ids = request.blocks = ids = blocks.merge([*ids, (unused_id, new)])
        unused_id += new
        history_tokens = request.input_tokens + request.output_tokens
    return unused_id


def _tree(session: _Turns, number: int, corpus_start_s: float) -> Tree:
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
