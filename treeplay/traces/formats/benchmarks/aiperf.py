"""Read AIPerf's `dag_jsonl` and multi-turn files. Each row is a session with a list of turns.

A turn holds only the messages that it adds, unless `context_mode` says that it is a whole prompt.
The file has no replies, so the history has a placeholder for each, which the live reply fills.

- A session that no other session names is the root of a tree.
- A spawn starts with no history when its turn ends. The next turn waits for it, or the turn that
  `join_at` names.
- A fork starts with its parent's history and tools, and nothing waits for it. It must be on the
  last turn, unless it is marked `background`.
- `pre_session_spawns` start when the first turn is sent.
- An orchestrator sends nothing, so the first session that it starts acts as the root. Each of its
  rounds waits for the round before, and then for `think_time_ms`. `think_time_sigma` is ignored.
- `delay` and `timestamp` are in milliseconds, and a turn keeps at least the recorded gap.
- Media must be URLs, so that a trace cannot upload a local file.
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
from treeplay.traces.infer.messages import Message, PromptMeter
from treeplay.traces.model import Edge, JsonObject, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.transcript import Transcript

NAME = "aiperf"

# A session may be spawned from many places, so a small file can describe an enormous tree.
MAX_TREE_REQUESTS = 100_000
_SPEAKER_FIELDS = frozenset(("speaker", "sender", "from"))
_CONTEXT_MODES = ("deltas_without_responses", "message_array_with_responses")


class _ChildSession(Struct, frozen=True):
    session: str
    inherits: bool = False  # a fork begins with its parent's history, a spawn with none
    join_at: int | None = None  # the parent's turn that waits for it


class _Turn(Struct, frozen=True):
    messages: list[Message]
    row: Row
    children: list[_ChildSession]


class _Session(Struct):
    origin: str
    turns: list[_Turn] = []
    pre_session_spawns: list[str] = []
    problem: Malformed | None = None
    has_whole_prompts: bool = False  # each turn spells out its own history
    rounds: list[tuple[list[str], float]] = []  # an orchestrator's: sessions to start, and a pause


class _Context(Struct, frozen=True):
    """A context is the history and the tools that an agent's next request starts from."""

    messages: Transcript[Message] = field(default_factory=Transcript)
    tools: Any = None
    last: int | None = None  # the request whose reply ends `messages`


def claims(row: Row) -> bool:
    if not isinstance(turns := row.get("turns"), list):
        return row.get("orchestrator") is True
    # Turns that name a speaker are both sides of a dialogue, while AIPerf's are all requests.
    return not any(isinstance(turn, dict) and turn.keys() & _SPEAKER_FIELDS for turn in turns)


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    meter = PromptMeter(options)
    sessions: dict[str, _Session] = {}
    children: set[str] = set()
    for number, row in enumerate(rows, start=1):
        try:
            name = row.identifier("session_id") or f"session-at-row-{number}"
        except Malformed as error:
            yield error.skipped
            continue
        session = sessions.setdefault(name, _Session(row.origin))
        try:
            _add_row(session, row, meter, children)
        except Malformed as error:
            session.problem = session.problem or error
    reached: set[str] = set()
    roots = [name for name in sessions if name not in children]
    for name in roots:
        try:
            builder = TreeBuilder(name, sessions[name].origin, meter)
            _TreeExpander(sessions, builder, meter, reached).add_root(name)
            yield builder.tree
        except Malformed as error:
            yield error.skipped
    unreached = [name for name in sessions if name not in reached]
    for name in unreached:
        cause = "the session that names it is malformed, or they name each other in a cycle"
        yield Skipped(sessions[name].origin, "malformed", f"nothing starts {name!r}: {cause}")


def _add_row(session: _Session, row: Row, meter: PromptMeter, children: set[str]) -> None:
    """Add a row's turns to its session. A multi-turn session may span several rows."""
    if row.get("orchestrator") is True:
        session.rounds = _orchestrator_rounds(row)
        children.update(name for names, _ in session.rounds for name in names)
        return
    mode = row.text("context_mode") or _CONTEXT_MODES[0]
    if mode not in _CONTEXT_MODES:
        raise row.value_error("context_mode", " or ".join(_CONTEXT_MODES))
    session.has_whole_prompts = mode == "message_array_with_responses"
    turns = row.required(row.objects, "turns")
    session.pre_session_spawns += [
        name for name, _ in _listed_strings(row, "pre_session_spawns", "child")
    ]
    children_by_turn = [
        _child_sessions(turn, turn_index, len(turns)) for turn_index, turn in enumerate(turns)
    ]
    children.update(
        session.pre_session_spawns, (child.session for group in children_by_turn for child in group)
    )
    if not turns:
        raise row.value_error("turns", "a list of one turn or more")
    if session.turns and turns[0].value.get("messages"):
        raise row.value_error("session_id", f"a name other than that at {session.origin}")
    system_prompt: list[Message] = []
    for turn, group in zip(turns, children_by_turn, strict=True):
        messages = system_prompt + [meter.message(message) for message in _added_messages(turn)]
        # A multi-turn file gives its system prompt as a first turn, which is not sent alone.
        if turn is turns[0] and len(turns) > 1 and _is_system_turn(turn, messages):
            system_prompt = messages
        else:
            system_prompt = []
            session.turns.append(_Turn(messages, turn, group))


def _orchestrator_rounds(row: Row) -> list[tuple[list[str], float]]:
    if row.get("turns"):
        raise row.type_error("turns", "an empty list, as an orchestrator sends nothing")
    if isinstance(row.get("rounds"), list):
        entries = row.required(row.objects, "rounds")
    else:
        entries = [row] * min(row.count("rounds") or 1, MAX_TREE_REQUESTS + 2)
    rounds = []
    for entry in entries or [row]:
        names = [name for name, _ in _listed_strings(entry, "spawns", "children")]
        if not names:
            raise Malformed(
                row.origin, f"{entry.path}spawns is missing", "name the sessions to start"
            )
        pause_holder = row if entry.get("think_time_ms") is None else entry
        rounds.append((names, pause_holder.duration("think_time_ms") / 1000))
    return rounds


def _is_system_turn(turn: Row, messages: list[Message]) -> bool:
    return messages[0].role == "system" and not turn.get("messages")


def _added_messages(turn: Row) -> list[Row]:
    if messages := chat_messages(turn.objects("messages") or ()):
        return messages
    parts: list[JsonObject] = [{"type": "text", "text": text} for text in _contents(turn, "text")]
    for kind in ("image", "audio", "video"):
        for url in _contents(turn, kind):
            if not url.startswith(("http://", "https://", "data:")):
                raise turn.value_error((kind, f"{kind}s"), "a URL; local files are not read")
            parts.append({"type": f"{kind}_url", f"{kind}_url": {"url": url}})
    if not parts:
        raise Malformed(turn.origin, f"{turn.path[:-1]} has neither messages nor text", "add one")
    content = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
    return [Row({"role": turn.text("role") or "user", "content": content}, turn.origin)]


def _contents(turn: Row, kind: str) -> list[str]:
    """Return a turn's strings of one kind, such as those under `text` or `texts`.

    The plural field lists strings, or objects that hold strings under `contents`.
    """
    if single := turn.text(kind):
        return [single]
    return [text for text, _ in _listed_strings(turn, f"{kind}s", "contents")]


def _listed_strings(row: Row, name: str, key: str) -> Iterator[tuple[str, Row]]:
    """Yield each string of a list, together with a row for the item that holds it.

    An item is a bare string, or an object with one string or a list of them under `key`.
    """
    items = row.get(name) or []
    for index, item in enumerate(items if isinstance(items, list) else [items]):
        entry = item if isinstance(item, dict) else {key: item}
        path = f"{row.path}{name}[{index}]."
        strings = entry.get(key)
        for value in strings if isinstance(strings, list) else [strings]:
            inner = Row({**entry, key: value}, row.origin, path)
            yield inner.required(inner.identifier, key), inner


def _child_sessions(turn: Row, turn_index: int, turn_count: int) -> list[_ChildSession]:
    children = []
    for name, entry in _listed_strings(turn, "forks", "child"):
        if turn_index < turn_count - 1 and not entry.get("background"):
            remedy = 'move it to the last turn, or write {"child": ..., "background": true}'
            raise Malformed(turn.origin, f"{entry.path[:-1]} ends its session early", remedy)
        children.append(_ChildSession(name, inherits=True))
    for name, entry in _listed_strings(turn, "spawns", "children"):
        join_at = entry.count("join_at")
        if join_at is not None and not turn_index < join_at < turn_count:
            raise entry.value_error("join_at", "a later turn of the session, counting from 0")
        children.append(_ChildSession(name, join_at=join_at or turn_index + 1))
    return children


class _TreeExpander(Struct, frozen=True):
    """This class builds one tree by following the spawns and forks from a root session."""

    sessions: dict[str, _Session]
    builder: TreeBuilder
    meter: PromptMeter
    reached: set[str]

    def add_root(self, name: str) -> None:
        """Add a root session, or the sessions of all its rounds if it is an orchestrator."""
        if not self._checked_session([name]).rounds:
            self.add_agent([name], None, [], _Context())
        requests = self.builder.tree.requests
        last_requests: list[int] = []  # of the sessions of the previous round
        for names, pause_s in self.sessions[name].rounds:
            waits = [Edge(last, pause_s) for last in last_requests]
            last_requests = []
            for child in names:
                start = waits
                if not waits and requests:  # the first round starts together with the root
                    start = [Edge(0, from_send=True)]
                parent = requests[start[0].source].agent if start else None
                last_requests.append(self.add_agent([name, child], parent, start, _Context()))

    def add_agent(
        self, path: list[str], parent: int | None, start: list[Edge], context: _Context
    ) -> int:
        """Add the last session of `path` and all its descendants. Return its last request."""
        session = self._checked_session(path)
        if session.rounds:
            raise Malformed(
                session.origin, "another session starts this orchestrator", "make it a root"
            )
        agent = self.builder.add_agent(path[-1], parent)
        joins: dict[int | None, list[Edge]] = defaultdict(list)
        index = -1
        for turn_index, turn in enumerate(session.turns):
            delay_s = turn.row.duration("delay") / 1000
            if turn_index:
                gap_s = _gap_s(session.turns[turn_index - 1].row, turn.row)
                after = [Edge(index, delay_s), *joins[turn_index]]
                if gap_s:
                    after.append(Edge(index, gap_s, from_send=True))
            else:
                after = [
                    Edge(edge.source, edge.delay_s + delay_s, edge.from_send) for edge in start
                ]
            if session.has_whole_prompts:
                context = _Context(tools=context.tools)
            messages = context.messages.plus(turn.messages)
            request = _chat_request(turn.row, messages, context.tools)
            index = self.builder.add(agent, request, after, context.last)
            reply = self.meter.unknown_reply(request.output_tokens)
            context = _Context(messages.plus([reply]), request.fields.get("tools"), index)
            if turn_index == 0:
                for name in session.pre_session_spawns:
                    self.add_agent([*path, name], agent, [Edge(index, from_send=True)], _Context())
            for child in turn.children:
                forked = _Context(context.messages.fork(), context.tools, index)
                inherited = forked if child.inherits else _Context()
                last = self.add_agent([*path, child.session], agent, [Edge(index)], inherited)
                joins[child.join_at].append(Edge(last))
        if parent is None and (start_ms := session.turns[0].row.number("timestamp")) is not None:
            self.builder.tree.arrival_s = start_ms / 1000
        return index

    def _checked_session(self, path: list[str]) -> _Session:
        """Return the last session of `path`, and mark it reached. Raise Malformed if unusable."""
        name = path[-1]
        named_by = path[-2] if len(path) > 1 else name
        origin = self.sessions[named_by].origin
        if name not in self.sessions:
            raise Malformed(
                origin, f"the session starts {name!r}, but no row has that session_id", "add it"
            )
        if name in path[:-1]:
            raise Malformed(origin, f"{' > '.join(path)} is a cycle", "break it")
        if len(path) > limits.SUBAGENT_DEPTH or len(self.builder.tree.requests) > MAX_TREE_REQUESTS:
            limit = f"{limits.SUBAGENT_DEPTH} levels or {MAX_TREE_REQUESTS:,} requests"
            raise Malformed(origin, f"the session tree has over {limit}", "split it")
        self.reached.add(name)
        session = self.sessions[name]
        if session.problem:
            raise session.problem
        return session


def _chat_request(row: Row, messages: Transcript[Message], previous_tools: Any) -> ChatRequest:
    extra = row.get("extra") or {}
    if not isinstance(extra, dict):
        raise row.value_error("extra", "an object of request fields")
    tools = previous_tools if row.get("tools") is None else chat_tools(row)
    limit = Row(extra, row.origin, f"{row.path}extra.").count(LIMIT_NAMES)
    fields = request_fields({"tools": tools or None, **extra}, row)
    return ChatRequest(messages, fields, limit=limit or row.count(LIMIT_NAMES))


def _gap_s(previous: Row, turn: Row) -> float:
    start_ms, end_ms = previous.number("timestamp"), turn.number("timestamp")
    return 0.0 if start_ms is None or end_ms is None else max(0.0, end_ms - start_ms) / 1000
