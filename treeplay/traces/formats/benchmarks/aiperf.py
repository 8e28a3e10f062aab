"""AIPerf's `dag_jsonl` and multi-turn files: a row for each session, with its turns.

A turn holds only what it adds. The model's replies are not in the file, so each has a place in the
history that the live reply fills. A session that no other forks or spawns is the root of a tree.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field

from treeplay.traces import limits
from treeplay.traces.chat.bodies import LIMIT_NAMES
from treeplay.traces.chat.history import chat_messages
from treeplay.traces.chat.tools import chat_tools
from treeplay.traces.infer.conversation import ChatRequest, TreeBuilder, request_fields
from treeplay.traces.infer.messages import Message, Meter
from treeplay.traces.model import Edge, JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.transcript import Transcript

NAME = "aiperf"

# A session may be spawned from many places, so a small file can describe an enormous tree.
MOST_REQUESTS = 100_000
_SPEAKERS = frozenset(("speaker", "sender", "from"))
_CONTEXT_MODES = ("deltas_without_responses", "message_array_with_responses")


class _ChildSession(Struct, frozen=True):
    session: str
    inherits: bool = False  # a fork begins with its parent's history, a spawn with none
    join_at: int | None = None  # the parent's turn that waits for it


class _ListedTurn(Struct, frozen=True):
    messages: list[Message]
    row: Row
    children: list[_ChildSession]


class _ListedSession(Struct):
    origin: str
    turns: list[_ListedTurn] = []
    early: list[str] = []  # spawned as its first turn is sent
    problem: Malformed | None = None
    has_whole_prompts: bool = False  # each turn spells out its own history
    rounds: list[tuple[list[str], float]] = []  # of an orchestrator: whom it starts, after a pause


class _Context(Struct, frozen=True):
    messages: Transcript[Message] = field(default_factory=Transcript)
    tools: Any = None
    last: int | None = None  # the request whose reply ends `messages`


def claims(row: Row) -> bool:
    if not isinstance(turns := row.get("turns"), list):
        return row.get("orchestrator") is True
    # Turns that name a speaker are both sides of a dialogue, where AIPerf's are all requests.
    return not any(isinstance(turn, dict) and turn.keys() & _SPEAKERS for turn in turns)


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    meter = Meter(options)
    sessions: dict[str, _ListedSession] = {}
    children: set[str] = set()
    for number, row in enumerate(rows, start=1):
        try:
            name = row.label("session_id") or f"session-at-row-{number}"
        except Malformed as error:
            yield error.skipped
            continue
        session = sessions.setdefault(name, _ListedSession(row.origin))
        try:
            _add_row(session, row, meter, children)
        except Malformed as error:
            session.problem = session.problem or error
    reached: set[str] = set()
    for name in (name for name in sessions if name not in children):
        try:
            builder = TreeBuilder(name, sessions[name].origin, meter)
            _Walk(sessions, builder, meter, reached).root(name)
            yield builder.tree
        except Malformed as error:
            yield error.skipped
    for name in (name for name in sessions if name not in reached):
        cause = "the session that names it is malformed, or they name each other in a cycle"
        yield Skipped(sessions[name].origin, "malformed", f"nothing starts {name!r}: {cause}")


def _add_row(session: _ListedSession, row: Row, meter: Meter, children: set[str]) -> None:
    """The rows of one multi-turn session follow on from each other."""
    if row.get("orchestrator") is True:
        session.rounds = _rounds(row)
        children.update(name for names, _ in session.rounds for name in names)
        return
    mode = row.text("context_mode") or _CONTEXT_MODES[0]
    if mode not in _CONTEXT_MODES:
        raise row.wrong("context_mode", " or ".join(_CONTEXT_MODES))
    session.has_whole_prompts = mode == "message_array_with_responses"
    turns = row.required(row.objects, "turns")
    session.early += [name for name, _ in _listed_strings(row, "pre_session_spawns", "child")]
    started = [_child_sessions(turn, place, len(turns)) for place, turn in enumerate(turns)]
    children.update(session.early, (child.session for group in started for child in group))
    if not turns:
        raise row.wrong("turns", "a list of one turn or more")
    if session.turns and turns[0].value.get("messages"):
        raise row.wrong("session_id", f"a name other than that at {session.origin}")
    carried: list[Message] = []
    for turn, group in zip(turns, started, strict=True):
        messages = carried + [meter.message(message) for message in _added_messages(turn)]
        # A multi-turn file gives its system prompt as a first turn, which is not sent alone.
        is_prompt = turn is turns[0] and len(turns) > 1 and _is_system(turn, messages)
        carried = messages if is_prompt else []
        if not is_prompt:
            session.turns.append(_ListedTurn(messages, turn, group))


def _rounds(row: Row) -> list[tuple[list[str], float]]:
    if row.get("turns"):
        raise row.misshapen("turns", "an empty list, as an orchestrator sends nothing")
    if isinstance(row.get("rounds"), list):
        listed = row.required(row.objects, "rounds")
    else:
        listed = [row] * min(row.count("rounds") or 1, MOST_REQUESTS + 2)
    rounds = []
    for entry in listed or [row]:
        names = [name for name, _ in _listed_strings(entry, "spawns", "children")]
        if not names:
            raise Malformed(
                row.origin, f"{entry.path}spawns is missing; name the sessions to start"
            )
        timed = row if entry.get("think_time_ms") is None else entry
        rounds.append((names, timed.duration("think_time_ms") / 1000))
    return rounds


def _is_system(turn: Row, messages: list[Message]) -> bool:
    return messages[0].role == "system" and not turn.get("messages")


def _added_messages(turn: Row) -> list[Row]:
    if messages := chat_messages(turn.objects("messages") or ()):
        return messages
    parts: list[JsonObject] = [{"type": "text", "text": t} for t in _contents(turn, "text")]
    for kind in ("image", "audio", "video"):
        for url in _contents(turn, kind):
            if not url.startswith(("http://", "https://", "data:")):
                raise turn.wrong((kind, f"{kind}s"), "a URL; local files are not read")
            parts.append({"type": f"{kind}_url", f"{kind}_url": {"url": url}})
    if not parts:
        raise Malformed(turn.origin, f"{turn.path[:-1]} has neither messages nor text; add one")
    content = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
    return [Row({"role": turn.text("role") or "user", "content": content}, turn.origin)]


def _contents(turn: Row, kind: str) -> list[str]:
    """From `text`, or from `texts`: strings, or objects that hold strings as `contents`."""
    if single := turn.text(kind):
        return [single]
    return [text for text, _ in _listed_strings(turn, f"{kind}s", "contents")]


def _listed_strings(row: Row, name: str, key: str) -> Iterator[tuple[str, Row]]:
    """The strings of a list, each bare or under `key` in an object, which then comes with it."""
    listed = row.get(name) or []
    for place, item in enumerate(listed if isinstance(listed, list) else [listed]):
        entry = item if isinstance(item, dict) else {key: item}
        path = f"{row.path}{name}[{place}]."
        held = entry.get(key)
        for value in held if isinstance(held, list) else [held]:
            inner = Row({**entry, key: value}, row.origin, path)
            yield inner.required(inner.label, key), inner


def _child_sessions(turn: Row, place: int, turns: int) -> list[_ChildSession]:
    children = []
    for name, entry in _listed_strings(turn, "forks", "child"):
        if place < turns - 1 and not entry.get("background"):
            remedy = 'move it to the last turn, or write {"child": ..., "background": true}'
            raise Malformed(turn.origin, f"{entry.path[:-1]} ends its session early; {remedy}")
        children.append(_ChildSession(name, inherits=True))
    for name, entry in _listed_strings(turn, "spawns", "children"):
        join_at = entry.count("join_at")
        if join_at is not None and not place < join_at < turns:
            raise entry.wrong("join_at", "a later turn of the session, counting from 0")
        children.append(_ChildSession(name, join_at=join_at or place + 1))
    return children


class _Walk(Struct, frozen=True):
    sessions: dict[str, _ListedSession]
    builder: TreeBuilder
    meter: Meter
    reached: set[str]

    def root(self, name: str) -> None:
        """An orchestrator sends nothing, so the first session that it starts is the root."""
        if not self.session([name]).rounds:
            self.agent([name], None, [], _Context())
        requests, ends = self.builder.tree.requests, list[int]()
        for names, pause_s in self.sessions[name].rounds:
            waits, ends = [Edge(end, pause_s) for end in ends], []
            for child in names:
                start = waits or ([Edge(0, from_send=True)] if requests else [])
                parent = requests[start[0].source].agent if start else None
                ends.append(self.agent([name, child], parent, start, _Context()))

    def agent(self, path: list[str], parent: int | None, start: list[Edge], past: _Context) -> int:
        """Add the last session of `path` and all that it starts; return its last request."""
        session = self.session(path)
        if session.rounds:
            raise Malformed(session.origin, "a session starts this orchestrator; make it a root")
        agent = self.builder.add_agent(path[-1], parent)
        joins: dict[int | None, list[Edge]] = defaultdict(list)
        index = -1
        for place, listed in enumerate(session.turns):
            delay_s = listed.row.duration("delay") / 1000
            if place:
                gap_s = _gap_s(session.turns[place - 1].row, listed.row)
                after = [Edge(index, delay_s), *joins[place]]
                after += [Edge(index, gap_s, from_send=True)] if gap_s else []
            else:
                after = [Edge(e.source, e.delay_s + delay_s, e.from_send) for e in start]
            past = _Context(tools=past.tools) if session.has_whole_prompts else past
            messages = past.messages.plus(listed.messages)
            turn = _chat_request(listed.row, messages, past.tools)
            index = self.builder.add(agent, turn, after, past.last)
            reply = self.meter.unknown_reply(turn.output_tokens)
            past = _Context(messages.plus([reply]), turn.fields.get("tools"), index)
            for name in () if place else session.early:
                self.agent([*path, name], agent, [Edge(index, from_send=True)], _Context())
            for child in listed.children:
                forked = _Context(past.messages.fork(), past.tools, index)
                inherited = forked if child.inherits else _Context()
                last = self.agent([*path, child.session], agent, [Edge(index)], inherited)
                joins[child.join_at].append(Edge(last))
        if parent is None and (began_ms := session.turns[0].row.number("timestamp")) is not None:
            self.builder.tree.arrival_s = began_ms / 1000
        return index

    def session(self, path: list[str]) -> _ListedSession:
        name, origin = path[-1], self.sessions[path[max(0, len(path) - 2)]].origin
        if name not in self.sessions:
            raise Malformed(origin, f"it starts {name!r}, but no row has that session_id; add it")
        if name in path[:-1]:
            raise Malformed(origin, f"{' > '.join(path)} is a cycle; break it")
        if len(path) > limits.SUBAGENT_DEPTH or len(self.builder.tree.requests) > MOST_REQUESTS:
            most = f"{limits.SUBAGENT_DEPTH} levels or {MOST_REQUESTS:,} requests"
            raise Malformed(origin, f"its tree has over {most}; split it")
        self.reached.add(name)
        session = self.sessions[name]
        if session.problem:
            raise session.problem
        return session


def _chat_request(row: Row, messages: Transcript[Message], past_tools: Any) -> ChatRequest:
    extra = row.get("extra") or {}
    if not isinstance(extra, dict):
        raise row.wrong("extra", "an object of request fields")
    tools = past_tools if row.get("tools") is None else chat_tools(row)
    limit = Row(extra, row.origin, f"{row.path}extra.").count(LIMIT_NAMES)
    sent_with = request_fields({"tools": tools or None, **extra}, row)
    return ChatRequest(messages, sent_with, limit=limit or row.count(LIMIT_NAMES))


def _gap_s(before: Row, turn: Row) -> float:
    start_ms, end_ms = before.number("timestamp"), turn.number("timestamp")
    return 0.0 if start_ms is None or end_ms is None else max(0.0, end_ms - start_ms) / 1000
