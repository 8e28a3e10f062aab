"""Rebuild sessions from a log: a request follows the earlier one whose messages it begins with."""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import accumulate

from msgspec import Struct

from treeplay.traces.family import Family
from treeplay.traces.infer.conversation import ChatRequest, TreeBuilder
from treeplay.traces.infer.messages import Message, Meter
from treeplay.traces.model import Edge, Tree


class LoggedRequest(Struct, eq=False):
    origin: str
    turn: ChatRequest
    reply: Message | None
    session_id: str | None
    timed: bool  # if not, it is taken to start with the row before it
    start_s: float
    api_time_s: float
    # What linking finds out:
    source: "LoggedRequest | None" = None  # its agent's previous request, or else its spawner
    extends: bool = False  # its messages begin with those of `source`
    continues: bool = False  # `source` is of the same agent
    continued: bool = False
    session: list["LoggedRequest"] = []

    @property
    def end_s(self) -> float:
        return self.start_s + self.api_time_s


def sessions_of(log: list[LoggedRequest], meter: Meter) -> Iterator[Tree]:
    timed = any(logged.timed for logged in log)
    now_s = next((logged.start_s for logged in log if logged.timed), 0.0)
    for logged in log:
        logged.start_s = now_s = logged.start_s if logged.timed else now_s
    linker = _Linker()
    # Where times are equal or absent, a shorter history came first, whatever the order of rows.
    for logged in sorted(log, key=lambda logged: (logged.start_s, len(logged.turn.messages))):
        linker.link(logged)
    roots = sorted((logged for logged in log if not logged.source), key=lambda root: root.start_s)
    for number, root in enumerate(roots, start=1):
        builder = TreeBuilder(root.session_id or f"session-{number}", root.origin, meter)
        _fill(builder, root.session, timed)
        if timed:
            builder.tree.arrival_s = root.start_s - roots[0].start_s
            _add_joins(builder.tree)
        yield builder.tree


class _Linker:
    def __init__(self) -> None:
        self._by_history: dict[int, deque[LoggedRequest]] = defaultdict(deque)
        self._if_reply_was_edited: dict[int, deque[LoggedRequest]] = defaultdict(deque)
        self._named: dict[str, _NamedSession] = {}

    def link(self, logged: LoggedRequest) -> None:
        histories = list(accumulate(logged.turn.messages, _longer, initial=hash(logged.session_id)))
        logged.source = self._longest_prefix(histories[1:-1])
        if logged.source:
            logged.extends, logged.continues = True, not logged.source.continued
        elif logged.session_id in self._named:
            self._named[logged.session_id].place(logged)
        if logged.source:
            logged.source.continued |= logged.continues
            logged.session = logged.source.session
        elif logged.session_id:
            self._named[logged.session_id] = _NamedSession(logged)
        logged.session.append(logged)
        if logged.session_id:
            self._named[logged.session_id].add(logged)
        if logged.reply:  # tells apart sessions that open with the same words
            self._by_history[_longer(histories[-1], logged.reply)].append(logged)
            self._if_reply_was_edited[histories[-1]].append(logged)
        else:
            self._by_history[histories[-1]].append(logged)

    def _longest_prefix(self, histories: list[int]) -> LoggedRequest | None:
        """Of equal requests, the oldest that nothing has continued yet."""
        for history in reversed(histories):
            found = []
            for index in (self._by_history, self._if_reply_was_edited):
                if waiting := index.get(history):
                    while len(waiting) > 1 and waiting[0].continued:
                        waiting.popleft()
                    found.append(waiting[0])
            if found:
                return min(found, key=lambda logged: logged.continued)
        return None


class _NamedSession:
    """Where a request with a known session id belongs, if its messages follow no other's."""

    def __init__(self, root: LoggedRequest) -> None:
        self._root_system, self._last_of_root = _system_prompt(root), root
        # Heaps for each system prompt: by the end of a request, and then the latest first.
        self._running: dict[bytes, list[tuple[float, int, LoggedRequest]]] = defaultdict(list)
        self._ended: dict[bytes, list[tuple[int, LoggedRequest]]] = defaultdict(list)

    def add(self, logged: LoggedRequest) -> None:
        system = _system_prompt(logged)
        heappush(self._running[system], (logged.end_s, len(logged.session), logged))
        if system == self._root_system:
            self._last_of_root = logged

    def place(self, logged: LoggedRequest) -> None:
        """New history under a known system prompt was compacted; anything else is a subagent."""
        system = _system_prompt(logged)
        running, ended = self._running[system], self._ended[system]
        while running and running[0][0] <= logged.start_s:
            _, number, earlier = heappop(running)
            heappush(ended, (-number, earlier))
        while ended and ended[0][1].continued:
            heappop(ended)
        logged.continues = bool(ended)
        logged.source = ended[0][1] if ended else self._last_of_root


def _longer(history: int, message: Message) -> int:
    return hash((history, message.role, message.text))


def _system_prompt(logged: LoggedRequest) -> bytes:
    first = logged.turn.messages[0]
    return first.text if first.role in ("system", "developer") else b""


def _fill(builder: TreeBuilder, session: list[LoggedRequest], timed: bool) -> None:
    requests = builder.tree.requests
    indices = {logged: index for index, logged in enumerate(session)}
    for logged in session:
        if logged.source is None:
            builder.add(builder.add_agent("root"), logged.turn, [], None)
        else:
            source = indices[logged.source]
            agent = requests[source].agent
            edge = Edge(source, max(0.0, logged.start_s - logged.source.end_s))
            if not logged.continues:
                agent = builder.add_agent(f"agent-{len(builder.tree.agents)}", agent)
                if timed and logged.start_s < logged.source.end_s:
                    edge = Edge(source, logged.start_s - logged.source.start_s, from_send=True)
            builder.add(agent, logged.turn, [edge], source if logged.extends else None)
        if timed:
            requests[-1].api_time_s = logged.api_time_s


def _add_joins(tree: Tree) -> None:
    """A parent's first request after a child's end waits for that child."""
    chains = Family(tree).chains
    joins: dict[int, list[Edge]] = defaultdict(list)
    for agent, chain in zip(tree.agents, chains, strict=True):
        if agent.parent is not None:
            last, parents = tree.requests[chain[-1]], chains[agent.parent]
            end_s, later = last.recorded_s + last.api_time_s, bisect_right(parents, chain[-1])
            place = bisect_left(parents, end_s, later, key=lambda i: tree.requests[i].recorded_s)
            if place < len(parents):
                joins[parents[place]].append(Edge(chain[-1]))
    for index, edges in joins.items():
        tree.requests[index].after += tuple(edges)
