"""Read Weka traces, the format of kv-cache-tester and of the AgentX datasets.

Each object is a session, and lists its requests and its subagents. Subagents may nest.

- Without `t`, requests run in the order written. Adjacent subagents start together, and the next
  request waits for them, except for one with `"status": "async_launched"`.
- With `t`, requests are sorted by it. A subagent's times count from the start of the trace. But if
  any of them is below the subagent's own `t`, they all count from the subagent's start.
- One timed list may mix several agents, which `detect_chains` separates.
- If a trace has no `t` and no `hash_ids`, each prompt extends its agent's previous one. A shorter
  prompt keeps only the system prompt, and agents share nothing.
- Otherwise only `hash_ids` say what is shared. Tokens beyond the listed blocks are never shared.
- A subagent that is listed before any request of its parent is skipped and reported.

The fields `arrival_s`, `sharing`, `in_estimated` and `out_estimated` are treeplay's additions.
"""

import hashlib
import math
from collections.abc import Iterator

from msgspec import Struct

from treeplay.traces import blocks, limits
from treeplay.traces.infer.chains import (
    EPSILON_S,
    Chain,
    RecordedCall,
    calls_after_preamble,
    detect_chains,
)
from treeplay.traces.infer.edges import ChildGroup, link_barriers, link_children, link_turns
from treeplay.traces.infer.layout import lay_out
from treeplay.traces.model import (
    DEFAULT_BLOCK_SIZE,
    Agent,
    JsonObject,
    Request,
    Sharing,
    Skipped,
    Tree,
)
from treeplay.traces.read.ids import IdSpace, SeenIds
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "weka"
# `convert` writes one of these under `sharing` if it derived the block ids.
DERIVED_SHARING: tuple[Sharing, ...] = ("counts", "hashes")


def claims(row: Row) -> bool:
    return "requests" in row.value


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    seen_globally = SeenIds()
    for row in rows:
        try:
            linker = _ScopeLinker(row, options)
            tree = linker.build(seen_globally)
        except Malformed as error:
            yield error.skipped
        else:
            yield from linker.dropped_subagents
            yield tree


def from_value(value: JsonObject, origin: str, options: ReadOptions | None = None) -> Tree:
    """Return the tree of one trace, or raise Malformed. Dropped subagents are not reported."""
    return _ScopeLinker(Row(value, origin), options or ReadOptions()).build(SeenIds())


class _Scope(Struct):
    """A scope is one list of requests: the trace itself, or a subagent entry."""

    name: str
    system_tokens: int
    start_s: float
    end_s: float = 0.0  # infinite for a subagent that nothing waits for
    has_times: bool = True  # every request has a `t`
    items: list["RecordedCall | _Scope"] = []


class _ScopeReader:
    """This class validates the fields of a trace, and puts all its requests on one clock."""

    def __init__(self, ids: IdSpace) -> None:
        self.lists_ids_or_times = False
        self._ids = ids

    def scope(self, row: Row, start_s: float, depth: int = 0) -> _Scope:
        if depth > limits.SUBAGENT_DEPTH:
            what = f"subagents nested over {limits.SUBAGENT_DEPTH} deep"
            raise limits.exceeded(row.origin, what, "flatten them")
        system_tokens = sum(row.count(name) or 0 for name in ("tool_tokens", "system_tokens"))
        scope = _Scope(row.identifier("agent_id") or "", system_tokens, start_s, start_s)
        rows = row.required(row.objects, "requests")
        times = [entry.number("t") for entry in rows]
        earliest_s = min((t for t in times if t is not None), default=start_s)
        # Some datasets count a subagent's times from its own start, others from the trace's.
        offset_s = start_s if earliest_s < start_s - EPSILON_S else 0.0
        # With no `t`, a subagent follows the last request, and a request follows everything.
        replied_s = idle_s = start_s
        for entry, t in zip(rows, times, strict=True):
            is_subagent = entry.get("type") == "subagent" or bool(entry.get("requests"))
            if t is None:
                think_s = entry.duration("think_time")
                at_s = (replied_s if is_subagent else idle_s) + think_s
            else:
                at_s = t + offset_s
                self.lists_ids_or_times = True
            added: RecordedCall | _Scope
            if is_subagent:
                added = self._subagent_scope(entry, at_s, depth + 1)
            else:
                added = self._read_call(entry, at_s)
            scope.items.append(added)
            if isinstance(added, RecordedCall):
                replied_s = idle_s = added.end_s
                scope.has_times &= t is not None
            if added.end_s < math.inf:
                idle_s = max(idle_s, added.end_s)
                scope.end_s = max(scope.end_s, added.end_s)
        # A subagent's position identifies its spawner, so a list that is in order is not sorted.
        starts_s = [entry.start_s for entry in scope.items if isinstance(entry, RecordedCall)]
        if starts_s != sorted(starts_s):
            scope.items.sort(key=lambda entry: entry.start_s)
        return scope

    def _subagent_scope(self, row: Row, start_s: float, depth: int) -> _Scope:
        scope = self.scope(row, start_s, depth)
        duration_ms = row.number("duration_ms")
        if duration_ms is not None:
            scope.end_s = start_s + max(0.0, duration_ms) / 1000
        elif row.get("status") == "async_launched" and row.get("t") is None:
            scope.end_s = math.inf
        return scope

    def _read_call(self, row: Row, start_s: float) -> RecordedCall:
        ids = self._ids.read(row)
        self.lists_ids_or_times |= ids is not None
        request = Request(
            agent=0,
            recorded_s=start_s,
            input_tokens=row.required(row.count, "in"),
            output_tokens=row.required(row.count, "out"),
            api_time_s=row.duration("api_time"),
            recorded_blocks=blocks.length(ids or ()),
            is_input_estimated=row.get("in_estimated") is True,
            is_output_estimated=row.get("out_estimated") is True,
        )
        return RecordedCall(request, ids or (), row.identifier("model"))


class _ScopeLinker:
    """This class turns the scopes of one trace into agents and edges."""

    def __init__(self, row: Row, options: ReadOptions) -> None:
        self.dropped_subagents: list[Skipped] = []
        self._row = row
        self._packed_forks = options.packed_forks
        declared = row.count("block_size")
        if declared == 0:
            raise row.value_error("block_size", "the tokens per hash id, such as 64")
        self._stated_block_size = declared or options.block_size
        self._block_size = self._stated_block_size or DEFAULT_BLOCK_SIZE
        id_scope = (row.text("hash_id_scope") or "local").strip().lower()
        if id_scope not in ("local", "global"):
            raise row.value_error("hash_id_scope", '"local" or "global"')
        self._global_ids = id_scope == "global"
        self._reader = _ScopeReader(IdSpace(self._global_ids))
        self._calls: list[RecordedCall] = []
        self._agents: list[Agent] = []
        self._system_blocks: list[int] = []  # of each agent
        self._next_id = 0

    def build(self, seen_globally: SeenIds) -> Tree:
        row = self._row
        root = self._reader.scope(row, 0.0)
        root.name = "root"
        if not self._index_calls(root):
            raise Malformed(
                row.origin, "the trace has no request", 'add one, such as {"in": 1000, "out": 100}'
            )
        # Implied ids are always local, whatever `hash_id_scope` says.
        global_ids = self._global_ids and self._reader.lists_ids_or_times
        self._link(root, None)
        seen = seen_globally if global_ids else SeenIds()
        in_time_order = sorted(self._calls, key=lambda call: call.start_s)
        first_s = in_time_order[0].start_s
        for call in in_time_order:
            request = call.request
            if not self._stated_block_size:
                check_block_size(request, self._block_size, row.origin, "add block_size")
            request.recorded_s -= first_s
            request.blocks = blocks.head(call.ids, request.input_tokens // self._block_size)
            request.recorded_hit_blocks = seen.add(call.ids)
        requests = [call.request for call in self._calls]
        trace_id = row.identifier("id") or _content_id(requests)
        tree = Tree(trace_id, row.origin, self._block_size, self._agents, requests, global_ids)
        tree.arrival_s = row.number("arrival_s")
        tree.sharing = row.get("sharing") if row.get("sharing") in DERIVED_SHARING else "ids"
        # With global ids, message roles that depend on one trace's history would break a prefix
        # that traces share.
        if not global_ids:
            lay_out(tree, self._system_blocks, self._packed_forks)
        return tree

    def _index_calls(self, scope: _Scope) -> bool:
        """Number the calls in list order, and drop the subagents that cannot run.

        Return whether the scope still has a request.
        """
        runnable: list[RecordedCall | _Scope] = []
        for item in scope.items:
            if isinstance(item, RecordedCall):
                item.index = len(self._calls)
                self._calls.append(item)
                runnable.append(item)
            elif runnable:
                item.name = item.name or f"subagent-{len(self._calls)}"
                if self._index_calls(item):
                    runnable.append(item)
            elif item.items:
                problem = f"subagent {item.name!r} is skipped"
                remedy = "list the request that spawns it first"
                self.dropped_subagents.append(
                    Skipped.with_remedy(self._row.origin, "no_spawner", problem, remedy)
                )
        scope.items = runnable
        return bool(runnable)

    def _link(self, scope: _Scope, parent: int | None) -> list[Chain]:
        """Add the agents of a scope and its subagents, and return the scope's own chains.

        For a subagent's scope, the caller adds the edges that spawn those chains.
        """
        calls = [item for item in scope.items if isinstance(item, RecordedCall)]
        system_blocks = -(-scope.system_tokens // self._block_size)  # rounded up
        if not self._reader.lists_ids_or_times:
            self._imply_ids(calls, system_blocks)
        chains = detect_chains(calls) if scope.has_times else [calls]
        main, *forks = chains
        agent = self._add_agent(main, Agent(scope.name, parent), system_blocks)
        system_ids = blocks.head(calls_after_preamble(calls)[0].ids, system_blocks) if forks else ()
        for number, fork in enumerate(forks, 1):
            same_system = blocks.common_prefix(system_ids, fork[0].ids) == system_blocks
            fork_agent = Agent(f"{scope.name}/fork-{number}", agent if parent is None else parent)
            self._add_agent(fork, fork_agent, system_blocks if same_system else 0)
        if parent is None:
            link_children(
                main, [ChildGroup([fork], fork[0].start_s, fork[-1].end_s) for fork in forks]
            )
        entries = [item for item in scope.items if isinstance(item, _Scope)]
        subagents = [
            ChildGroup(self._link(entry, agent), entry.start_s, entry.end_s) for entry in entries
        ]
        link_children(main, subagents)
        if forks:
            link_barriers(calls)
        return chains

    def _add_agent(self, chain: Chain, agent: Agent, system_blocks: int) -> int:
        for call in chain:
            call.request.agent = len(self._agents)
        link_turns(chain)
        self._agents.append(agent)
        self._system_blocks.append(system_blocks)
        return len(self._agents) - 1

    def _imply_ids(self, chain: Chain, system_blocks: int) -> None:
        """Assign ids so that each prompt extends the one before.

        A prompt that is shorter than the one before keeps only the system prompt.
        """
        ids = blocks.IdRanges()
        previous_tokens = 0
        for call in chain:
            request = call.request
            total_blocks = request.recorded_blocks = request.input_tokens // self._block_size
            if request.input_tokens < previous_tokens:
                ids = blocks.head(ids, min(total_blocks, system_blocks))
            new_blocks = total_blocks - blocks.length(ids)
            call.ids = ids = blocks.merge([*ids, (self._next_id, new_blocks)])
            self._next_id += new_blocks
            previous_tokens = request.input_tokens


def check_block_size(request: Request, default_block_size: int, origin: str, remedy: str) -> None:
    """Raise Malformed if a request has more ids than blocks of the default size.

    Such a trace was recorded with smaller blocks.
    """
    if request.recorded_blocks > request.input_tokens // default_block_size + 1:
        raise Malformed(
            origin,
            f"{request.recorded_blocks} hash_ids are too many for {request.input_tokens} tokens "
            f"at the default of {default_block_size} tokens per block",
            remedy,
        )


def _content_id(requests: list[Request]) -> str:
    """Return a trace id made from the request lengths.

    The id seeds the prompt text, so it must not depend on the file name or the line.
    """
    lengths = [(request.input_tokens, request.output_tokens) for request in requests]
    return "trace-" + hashlib.blake2b(repr(lengths).encode(), digest_size=4).hexdigest()
