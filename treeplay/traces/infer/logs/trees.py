"""This module turns the requests of a log into session trees.

It measures the prompts, links each request to the one that it follows, groups the linked requests
into sessions, and adds the edges. A logged token count always overrides an estimate.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush

from msgspec.structs import replace

from treeplay.traces import blocks
from treeplay.traces.infer.breaks import find_break
from treeplay.traces.infer.conversation import ASSUMED_API_TIME_S, TreeBuilder, due_s
from treeplay.traces.infer.layout import lay_out
from treeplay.traces.infer.logs.counted_sharing import CountedSharing, counted_break
from treeplay.traces.infer.logs.linking import PrefixLinker, link_agents
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.logs.send_text import attach_text
from treeplay.traces.infer.messages import PromptMeter
from treeplay.traces.infer.prompts import BlockIds, PromptTree
from treeplay.traces.model import Edge, PrefixBreak, Request, Tree
from treeplay.traces.read.ids import SeenIds
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.topology import Topology

_Session = list[LoggedRequest]  # in order of time, except that each request follows its source


class LogTreeBuilder:
    """A log tree builder serves one trace set, which may consist of one log or of many."""

    def __init__(self, options: ReadOptions, block_size: int | None = None) -> None:
        self.meter = PromptMeter(replace(options, block_size=block_size or options.block_size))
        self.ids = BlockIds(self.meter.block_size)
        self.prompts = PromptTree(self.ids)
        self._options = options
        self._counted = CountedSharing(self.ids)
        self._seen = SeenIds()
        self._session_count = 0
        self._first_start_s: float | None = None

    def build(self, log: list[LoggedRequest]) -> Iterator[Tree]:
        """Yield a tree for each session of the log."""
        is_timed = any(logged.is_timed for logged in log)
        # If the log has no counts, or the user gave a tokenizer, the text is measured as in any
        # other trace.
        has_counts = not self._options.count_tokens and any(logged.usage.prompt for logged in log)
        in_order = _in_order(log)
        linker = PrefixLinker()
        # A session that lacks a prompt cannot be linked by prefix, so it is treated as one agent.
        agent_ids = {logged.sender.agent for logged in log}
        for logged in log:
            if not logged.prompt and logged.blocks is None:
                agent_ids.add(logged.sender.session)
        for logged in in_order:
            logged.tokens = logged.usage.prompt or 0
            if logged.prompt:
                logged.tokens, logged.blocks = self.prompts.measure(logged.prompt, logged.tokens)
            if not logged.sender.agent and logged.sender.session in agent_ids:
                logged.sender = replace(logged.sender, agent=logged.sender.session)
            if not logged.sender.agent:
                linker.link(logged)
        link_agents([logged for logged in in_order if logged.sender.agent])
        sessions = list(_group_sessions(log))
        is_mixed = len(set(map(_has_text, sessions))) > 1
        for session in sessions:
            tree = self._build_tree(session, is_timed, has_counts)
            tree.is_in_mixed_set = is_mixed
            yield tree
        self.ids.close_ranges()

    def forget_prompts(self) -> None:
        """Free the prompts read so far, which a trace set of many logs would otherwise all keep."""
        self.prompts = PromptTree(self.ids)

    def _build_tree(self, session: _Session, is_timed: bool, has_counts: bool) -> Tree:
        self._session_count += 1
        root = session[0]
        has_text = _has_text(session)
        name = root.sender.name_to_save or f"session-{self._session_count}"
        builder = TreeBuilder(name, root.origin, self.meter)
        tree = builder.tree
        heads = self._counted.derive(session)
        for logged, agent, edges in _with_agents_and_edges(session, builder, is_timed):
            if has_text and logged.turn:
                builder.add(agent, logged.turn, edges, edges[0].source if logged.extends else None)
            else:
                tree.requests.append(self._generated_request(logged, agent, edges, tree))
            request = tree.requests[-1]
            if has_counts or not has_text:
                self._apply_logged_counts(request, logged)
            request.is_output_estimated = logged.usage.output is None
            request.api_time_s = logged.api_time_s if is_timed else ASSUMED_API_TIME_S
        if not has_text:
            if heads:
                tree.sharing = "counts"
            elif root.prompt:
                tree.sharing = "hashes"
            else:
                tree.sharing = "ids"
        if len(heads) == len(session):
            self._assign_roles(tree, session, heads)
        if is_timed:
            if self._first_start_s is None:
                self._first_start_s = root.start_s
            tree.arrival_s = max(root.start_s - self._first_start_s, 0.0)
            if not root.is_from_agent_log:
                _add_joins(tree)
        return tree

    def _generated_request(
        self, logged: LoggedRequest, agent: int, edges: list[Edge], tree: Tree
    ) -> Request:
        request = Request(agent, due_s(tree, edges), 0, logged.output_tokens, after=tuple(edges))
        if self._options.finds_breaks and logged.continues and logged.source:
            request.prefix_break = _break_between(logged.source, logged)
        return request

    def _apply_logged_counts(self, request: Request, logged: LoggedRequest) -> None:
        if request.text:
            request.text_tokens_and_blocks = request.input_tokens, request.blocks
        request.input_tokens = logged.tokens
        request.blocks = logged.blocks or ()
        request.recorded_blocks = blocks.length(request.blocks)
        request.recorded_hit_blocks = self._seen.add(request.blocks)
        request.cached_tokens = logged.usage.cached
        request.is_input_estimated = not logged.usage.prompt

    def _assign_roles(self, tree: Tree, session: _Session, heads: dict[LoggedRequest, int]) -> None:
        """Divide the prompts into messages, for a tree whose sharing comes from counts.

        Such trees share only their heads with each other, and a head is always a system message.
        """
        has_all_text = all(
            logged.is_from_agent_log and logged.added_tokens is not None for logged in session
        )
        if self._options.sends_text and has_all_text:
            attach_text(tree, session, heads, self.meter)
        else:
            first_requests = (logged for logged in session if not logged.continues)
            head_blocks = [heads[first] // tree.block_size for first in first_requests]
            lay_out(tree, head_blocks, self._options.packed_forks)


def _has_text(session: _Session) -> bool:
    return all(logged.turn for logged in session)


def _in_order(log: list[LoggedRequest]) -> list[LoggedRequest]:
    """Sort the requests by time and set their ranks. One without a time takes the previous one."""
    now_s = next((logged.start_s for logged in log if logged.is_timed), 0.0)
    for logged in log:
        if logged.is_timed:
            now_s = logged.start_s
        logged.start_s = now_s

    def key(logged: LoggedRequest) -> tuple[float, int]:
        # Among requests that are linked by their text, the shorter history wins a tie.
        if logged.turn and not logged.sender.agent:
            return logged.start_s, len(logged.turn.messages)
        return logged.start_s, 0

    in_order = sorted(log, key=key)
    for rank, logged in enumerate(in_order):
        logged.rank = rank
    return in_order


def _group_sessions(log: list[LoggedRequest]) -> Iterator[_Session]:
    """Group linked requests into sessions, earliest session first."""
    followers: dict[LoggedRequest | None, list[LoggedRequest]] = defaultdict(list)
    for logged in log:
        followers[logged.source].append(logged)
    for root in sorted(followers.pop(None, ()), key=lambda root: root.start_s):
        session = []
        ready = [(root.rank, root)]
        while ready:
            session.append(heappop(ready)[1])
            for follower in followers.pop(session[-1], ()):
                heappush(ready, (follower.rank, follower))
        yield session


def _with_agents_and_edges(
    session: _Session, builder: TreeBuilder, is_timed: bool
) -> Iterator[tuple[LoggedRequest, int, list[Edge]]]:
    """Yield each request with its agent and its edges.

    The caller must add each request to the tree before it takes the next.
    """
    indices = {logged: index for index, logged in enumerate(session)}
    unjoined: dict[str | None, LoggedRequest] = {}  # each agent's latest request
    for logged in session:
        if (source := logged.source) is None:
            yield logged, builder.add_agent("root"), []
            continue
        awaited = [unjoined.pop(agent) for agent in logged.awaits if agent in unjoined]
        awaited = [child for child in awaited if child is not source]
        # Waiting for a subagent is not think time, because its length depends on the server. The
        # pause therefore counts from whichever awaited request ended last.
        last = max([source, *awaited], key=lambda earlier: earlier.end_s)
        pause_s = max(logged.pause_s, logged.start_s - last.end_s)
        edges = [Edge(indices[source], pause_s)]
        edges += [Edge(indices[child], pause_s if child is last else 0.0) for child in awaited]
        agent = builder.tree.requests[indices[source]].agent
        if not logged.continues:
            agent = builder.add_agent(f"agent-{len(builder.tree.agents)}", agent)
            if is_timed and logged.start_s < source.end_s:
                delay_s = max(0.0, logged.start_s - source.start_s)
                edges[0] = Edge(indices[source], delay_s, from_send=True)
        unjoined[logged.sender.agent] = logged
        yield logged, agent, edges


def _break_between(previous: LoggedRequest, logged: LoggedRequest) -> PrefixBreak | None:
    old, new = previous.prompt, logged.prompt
    if not old and not new:
        return counted_break(logged, previous)
    if old and new and old not in new.prefixes():
        return find_break(old.pieces(), new.pieces())
    return None


def _add_joins(tree: Tree) -> None:
    """Make a parent's first request after a child's end wait for that child."""
    chains = Topology(tree).chains
    joins: dict[int, list[Edge]] = defaultdict(list)
    for agent, chain in zip(tree.agents, chains, strict=True):
        if agent.parent is not None:
            last = tree.requests[chain[-1]]
            end_s = last.recorded_s + last.api_time_s
            parent_chain = chains[agent.parent]
            first_later = bisect_right(parent_chain, chain[-1])
            position = bisect_left(
                parent_chain, end_s, first_later, key=lambda i: tree.requests[i].recorded_s
            )
            if position < len(parent_chain):
                joins[parent_chain[position]].append(Edge(chain[-1]))
    for index, edges in joins.items():
        tree.requests[index].after += tuple(edges)
