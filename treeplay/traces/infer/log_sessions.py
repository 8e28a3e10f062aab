"""Rebuild sessions from a log: a request follows the earlier one whose messages it begins with."""

import bisect
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import accumulate

from msgspec import Struct

from treeplay.traces.infer.conversation import TreeBuilder, Turn
from treeplay.traces.infer.messages import Message, Meter
from treeplay.traces.model import Edge, Tree


class Logged(Struct, frozen=True):
    origin: str
    turn: Turn
    reply: Message | None
    session: str | None
    start_s: float | None
    api_time_s: float


class _Node(Struct, eq=False):
    logged: Logged
    start_s: float
    source: "_Node | None" = None  # its agent's previous request, or else its spawner
    extends: bool = False  # its messages begin with those of `source`
    continues: bool = False  # `source` is of the same agent
    continued: bool = False
    session: list["_Node"] = []

    @property
    def end_s(self) -> float:
        return self.start_s + self.logged.api_time_s


def rebuild(log: list[Logged], meter: Meter) -> Iterator[Tree]:
    timed = any(logged.start_s is not None for logged in log)
    nodes, now_s = [], next((entry.start_s for entry in log if entry.start_s is not None), 0.0)
    for logged in log:
        now_s = now_s if logged.start_s is None else logged.start_s
        nodes.append(_Node(logged, now_s))
    # Where times are equal or absent, a shorter history came first, whatever the order of rows.
    nodes.sort(key=lambda node: (node.start_s, len(node.logged.turn.messages)))
    linker = _Linker()
    for node in nodes:
        linker.link(node)
    place = {id(logged): number for number, logged in enumerate(log)}
    roots = [node for node in nodes if node.source is None]
    roots.sort(key=lambda node: (node.start_s, place[id(node.logged)]))
    for number, root in enumerate(roots, start=1):
        builder = TreeBuilder(root.logged.session or f"session-{number}", root.logged.origin, meter)
        _fill(builder, root.session, timed)
        if timed:
            builder.tree.arrival_s = root.start_s - roots[0].start_s
            _add_joins(builder.tree)
        yield builder.tree


class _Linker:
    def __init__(self) -> None:
        self._by_history: dict[int, deque[_Node]] = defaultdict(deque)
        self._if_reply_was_edited: dict[int, deque[_Node]] = defaultdict(deque)
        self._named: dict[str, list[_Node]] = {}

    def link(self, node: _Node) -> None:
        logged = node.logged
        histories = list(accumulate(logged.turn.messages, _longer, initial=hash(logged.session)))
        node.source = self._longest_prefix(histories[1:-1])
        if node.source:
            node.extends, node.continues = True, not node.source.continued
        elif logged.session in self._named:
            self._place_in_session(node, self._named[logged.session])
        if node.source:
            node.source.continued |= node.continues
            node.session = node.source.session
        elif logged.session:
            self._named[logged.session] = node.session
        node.session.append(node)
        if logged.reply:  # tells apart sessions that open with the same words
            self._by_history[_longer(histories[-1], logged.reply)].append(node)
            self._if_reply_was_edited[histories[-1]].append(node)
        else:
            self._by_history[histories[-1]].append(node)

    def _longest_prefix(self, histories: list[int]) -> _Node | None:
        """Of equal requests, the oldest that nothing has continued yet."""
        for history in reversed(histories):
            found = []
            for index in (self._by_history, self._if_reply_was_edited):
                if waiting := index.get(history):
                    while len(waiting) > 1 and waiting[0].continued:
                        waiting.popleft()
                    found.append(waiting[0])
            if found:
                return min(found, key=lambda node: node.continued)
        return None

    def _place_in_session(self, node: _Node, session: list[_Node]) -> None:
        """New history under a known system prompt was compacted; anything else is a subagent."""
        system = _system_prompt(node)
        free = (n for n in reversed(session) if not n.continued and n.end_s <= node.start_s)
        node.source = next((n for n in free if _system_prompt(n) == system), None)
        node.continues = node.source is not None
        if node.source is None:
            of_root = _system_prompt(session[0])
            node.source = next(n for n in reversed(session) if _system_prompt(n) == of_root)


def _longer(history: int, message: Message) -> int:
    return hash((history, message.role, message.text))


def _system_prompt(node: _Node) -> bytes:
    first = node.logged.turn.messages[0]
    return first.text if first.role in ("system", "developer") else b""


def _fill(builder: TreeBuilder, session: list[_Node], timed: bool) -> None:
    requests = builder.tree.requests
    indices = {node: index for index, node in enumerate(session)}
    for node in session:
        if node.source is None:
            builder.add(builder.add_agent("root"), node.logged.turn, [], None)
        else:
            source = indices[node.source]
            agent = requests[source].agent
            edge = Edge(source, max(0.0, node.start_s - node.source.end_s))
            if not node.continues:
                agent = builder.add_agent(f"agent-{len(builder.tree.agents)}", agent)
                if timed and node.start_s < node.source.end_s:
                    edge = Edge(source, node.start_s - node.source.start_s, from_send=True)
            builder.add(agent, node.logged.turn, [edge], source if node.extends else None)
        if timed:
            requests[-1].api_time_s = node.logged.api_time_s


def _add_joins(tree: Tree) -> None:
    """A parent's first request after a child's end waits for that child."""
    chains: list[list[int]] = [[] for _ in tree.agents]
    for index, request in enumerate(tree.requests):
        chains[request.agent].append(index)
    for agent, chain in zip(tree.agents, chains, strict=True):
        if agent.parent is not None:
            last, parents = tree.requests[chain[-1]], chains[agent.parent]
            later = (tree.requests[i] for i in parents[bisect.bisect(parents, chain[-1]) :])
            end_s = last.recorded_s + last.api_time_s
            if joiner := next((r for r in later if r.recorded_s >= end_s), None):
                joiner.after += (Edge(chain[-1]),)
