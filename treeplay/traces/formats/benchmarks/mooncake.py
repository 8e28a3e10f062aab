"""Read Mooncake and Bailian traces. Each row is a request, with block ids that are global.

A Bailian row has a `chat_id`, counts time in seconds, and links to its session by `parent_chat_id`.
A Mooncake row counts milliseconds, and links by `session_id`. A session is one agent, and an
unlinked row is a session of its own. A session's turns may be on any lines, so all rows are read
before the first tree is built. No durations are recorded, so a turn waits for the whole gap between
two timestamps after the previous reply, or else for `delay`.

Within a session, AIPerf's rows hold only each turn's new tokens, and other tools' rows hold whole
prompts. One reading applies to the whole trace set:

1. `context_mode` decides, if any row has it.
2. Otherwise rows are whole prompts if some turn begins with the first id of the turn before.
3. Otherwise they are new tokens, and a note says so. With no ids of whole blocks to compare, the
   trace set is refused.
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
# These are the values of AIPerf's `context_mode`.
_NEW_TOKENS = "deltas_without_responses"
_WHOLE_PROMPTS = "message_array_with_responses"


class _MooncakeCall(RecordedCall, kw_only=True):
    origin: str
    block_size: int
    turn: int
    has_timestamp: bool
    delay_s: float
    keys: list[str]  # rows with a key in common are one session
    context_mode: str | None


_Session = list[_MooncakeCall]


def claims(row: Row) -> bool:
    has_text = any(row.get(name) for name in ("messages", "text", "text_input", "payload"))
    is_plain_table = row.is_from_table and "hash_ids" not in row.value
    return row.get("input_length") is not None and not has_text and not is_plain_table


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    ids = IdSpace(global_ids=True)
    seen = SeenIds()
    calls = []
    latest_s: dict[str, float] = {}
    is_bailian = None
    for row in rows:
        if is_bailian is None:  # decided once, as the turns of a session need one block size
            is_bailian = row.get("chat_id") is not None
        try:
            call = _mooncake_call(row, ids, options, is_bailian)
        except Malformed as error:
            yield error.skipped
            continue
        if call.keys:
            key = call.keys[0]
            if not call.has_timestamp and key in latest_s:
                call.request.recorded_s = latest_s[key] + call.delay_s
            latest_s[key] = call.start_s
        calls.append(call)
    calls.sort(key=lambda call: (call.start_s, call.turn))
    sessions = _group_by_session(calls)
    try:
        if not is_bailian:
            yield from _make_prompts_whole(calls, sessions)
    except Malformed as error:
        yield error.skipped
        return
    for call in calls:
        call.request.recorded_hit_blocks = seen.add(call.ids)
    first_s = min((call.start_s for call in calls if call.has_timestamp), default=0.0)
    for number, session in enumerate(sessions, 1):
        yield _tree(session, number, first_s)


def _mooncake_call(row: Row, ids: IdSpace, options: ReadOptions, is_bailian: bool) -> _MooncakeCall:
    if (mode := row.text("context_mode")) not in (None, _NEW_TOKENS, _WHOLE_PROMPTS):
        raise row.value_error("context_mode", f"{_NEW_TOKENS} or {_WHOLE_PROMPTS}")
    keys = [row.key(name) for name in ("session_id", "chat_id", "parent_chat_id")]
    default_block_size = BAILIAN_BLOCK_SIZE if is_bailian else MOONCAKE_BLOCK_SIZE
    block_size = options.block_size or default_block_size
    time_units_per_s = 1 if is_bailian else 1000
    timestamp = row.number("timestamp")
    hash_ids = ids.read(row) or ()
    input_tokens = row.required(row.count, "input_length")
    request = Request(
        agent=0,
        recorded_s=(timestamp or 0.0) / time_units_per_s,
        input_tokens=input_tokens,
        output_tokens=row.required(row.count, "output_length"),
        blocks=blocks.head(hash_ids, input_tokens // block_size),
        recorded_blocks=blocks.length(hash_ids),
    )
    if not options.block_size:
        check_block_size(request, block_size, row.origin, "pass --block-size")
    return _MooncakeCall(
        request,
        hash_ids,
        origin=row.origin,
        block_size=block_size,
        turn=row.count("turn") or 0,
        has_timestamp=timestamp is not None,
        delay_s=row.duration("delay") / 1000,
        keys=[key for key in keys if key and key != "-1"],
        context_mode=mode,
    )


def _group_by_session(calls: list[_MooncakeCall]) -> list[_Session]:
    sessions: list[_Session] = []
    by_key: dict[str, _Session] = {}
    for call in calls:
        session = next((by_key[key] for key in call.keys if key in by_key), [])
        if not session:
            sessions.append(session)
        session.append(call)
        by_key.update(dict.fromkeys(call.keys, session))
    return sessions


def _make_prompts_whole(calls: list[_MooncakeCall], sessions: list[_Session]) -> Iterator[Skipped]:
    """Add each turn's history if the rows lack it. Raise Malformed if that cannot be decided."""
    pairs = [pair for session in sessions for pair in pairwise(session)]
    stated_mode = next((call.context_mode for call in calls if call.context_mode), None)
    if not pairs or stated_mode == _WHOLE_PROMPTS:
        return
    if not stated_mode:
        if any(map(_shares_first_block, pairs)):
            return
        origin = pairs[0][1].origin
        add_mode = f'add "context_mode": "{_WHOLE_PROMPTS}" to the first row'
        # A partial block gets another id when it grows, so only a whole one shows a difference.
        if not any(previous.request.blocks and call.ids for previous, call in pairs):
            problem = "the hash_ids do not show whether a session's later rows are whole prompts"
            remedy = f'{add_mode} if so, or "{_NEW_TOKENS}" if they hold only new tokens'
            raise Malformed(origin, problem, remedy)
        note = (
            "no turn repeats the first block of the turn before, so each row is read as new tokens "
            f"and its history is added; if rows are whole prompts, {add_mode}"
        )
        yield Skipped(origin, NOTE, note)
    unused_id = max((first + count for call in calls for first, count in call.ids), default=0)
    for session in sessions:
        if len(session) > 1:
            unused_id = _add_history(session, unused_id)


def _shares_first_block(pair: tuple[_MooncakeCall, _MooncakeCall]) -> bool:
    return blocks.common_prefix(pair[0].ids, pair[1].ids) > 0


def _add_history(session: _Session, unused_id: int) -> int:
    """Put the earlier prompts and replies before each turn, and return the next unused id.

    A later turn's own ids are dropped: its text follows a reply, so no other session shares it.
    """
    ids = session[0].request.blocks
    history_tokens = 0
    for call in session:
        request = call.request
        request.input_tokens += history_tokens
        if request.input_tokens > limits.TOKENS:
            problem = f"with its history, the prompt has over {limits.TOKENS:,} tokens"
            raise Malformed(call.origin, problem, "split the session")
        request.recorded_blocks = request.input_tokens // call.block_size
        new_blocks = request.recorded_blocks - blocks.length(ids)
        ids = blocks.merge([*ids, (unused_id, new_blocks)])
        call.ids = request.blocks = ids
        unused_id += new_blocks
        history_tokens = request.input_tokens + request.output_tokens
    return unused_id


def _tree(session: _Session, number: int, first_start_s: float) -> Tree:
    first = session[0]
    start_s = first.start_s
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
        arrival_s=start_s - first_start_s if first.has_timestamp else None,
    )
