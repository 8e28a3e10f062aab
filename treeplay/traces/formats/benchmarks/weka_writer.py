"""Write any trace set as Weka traces that load back to the same requests, sharing and tree shape.

Weka input keeps its ids and names, and loses only the fields that do not describe the load. From
other formats only numbers are written. Their blocks are numbered in order, so no id is a hash that
could be matched to known text. Estimated lengths and derived sharing stay marked.

There are two exceptions. Mooncake's id for a partial last block is dropped, which moves the ideal
hit rate a little. Subagents with the same spawn and join are timed together, so if one starts while
the spawning request runs, all count their pause from its sending.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from treeplay.traces import limits
from treeplay.traces.blocks import length, to_ids
from treeplay.traces.formats.benchmarks import weka
from treeplay.traces.infer.chains import RecordedCall, detect_chains
from treeplay.traces.model import JsonObject, Skipped, Tree
from treeplay.traces.read.ids import IdSpace
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.topology import Topology
from treeplay.traces.trace_set import TraceSet

# Weka finds a join by its time, so a parent's requests must start at different times.
_MIN_API_TIME_S = 0.001
_WEKA_FIELDS = {
    *("id", "models", "block_size", "hash_id_scope", "tool_tokens", "system_tokens", "arrival_s"),
    *("t", "type", "model", "in", "out", "api_time", "think_time", "ttft"),
    *("agent_id", "subagent_type", "status", "duration_ms", "total_tokens", "tool_use_count"),
    *("sharing", "in_estimated", "out_estimated"),
}


def weka_values(trace_set: TraceSet) -> Iterator[JsonObject | Skipped]:
    """Yield each trace as a Weka object, or a Skipped if it cannot be written."""
    skipped = []
    for number, item in enumerate(trace_set.trees(), start=1):
        if trace_set.format == weka.NAME:
            # A tree lacks the fields that chain detection needs, so Weka rows are copied instead.
            yield from _copy_traces(trace_set)
            return
        if isinstance(item, Skipped):
            skipped.append(item)
            continue
        try:
            yield _TreeWriter(item).trace(f"trace-{number - len(skipped)}")
        except Malformed as error:
            yield error.skipped
    yield from skipped


def _copy_traces(trace_set: TraceSet) -> Iterator[JsonObject | Skipped]:
    for row in trace_set.rows():
        if isinstance(row, Malformed):
            yield row.skipped
            continue
        for item in weka.read(iter([row]), ReadOptions(block_size=trace_set.options.block_size)):
            if isinstance(item, Skipped):
                yield item
            else:
                copy = _copy_row(row, IdSpace(item.global_ids))
                yield {"id": item.trace_id, **copy, "block_size": item.block_size}


def _copy_row(row: Row, ids: IdSpace) -> JsonObject:
    copy = {key: value for key, value in row.value.items() if key in _WEKA_FIELDS}
    if (ranges := ids.read(row)) is not None:
        copy["hash_ids"] = list(to_ids(ranges))
    if isinstance(row.get("requests"), list):
        copy["requests"] = [_copy_row(inner, ids) for inner in row.objects("requests") or []]
    return copy


class _TreeWriter:
    """This class writes one tree with numbers only: no text, name or id of the source.

    Times follow from the pauses alone. A join is written as the subagent's duration, so that the
    wait for it does not become think time.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._family = Topology(tree)
        self._min_api_time_s = _MIN_API_TIME_S if len(tree.agents) > 1 else 0.0

    def trace(self, trace_id: str) -> JsonObject:
        tree = self._tree
        if max(self._family.depths) > limits.SUBAGENT_DEPTH:
            problem = f"the session forks over {limits.SUBAGENT_DEPTH} deep"
            raise Malformed(tree.origin, problem, "split it")
        trace: JsonObject = {
            "id": trace_id,
            "models": ["model"],
            "block_size": tree.block_size,
            "hash_id_scope": "global" if tree.global_ids else "local",
        }
        if tree.arrival_s is not None:
            trace["arrival_s"] = round(tree.arrival_s, 6)
        if tree.sharing in weka.DERIVED_SHARING:
            trace["sharing"] = tree.sharing
        trace["requests"] = self._entries(0, 0.0, 0.0)
        return trace

    def _entries(self, agent: int, start_s: float, delay_s: float) -> list[JsonObject]:
        calls = self._timed_calls(agent, start_s + delay_s)
        entries = []
        for call in calls.values():
            entries.append(_request_entry(call))
            for child in self._family.spawned.get(call.index, []):
                entries.append(self._subagent_entry(child, call, calls))
        if len(detect_chains(list(calls.values()))) > 1:
            # Prompts that share too little would be read back as several agents. A list is split
            # only if every request has a `t`, so removing one prevents that.
            del entries[0]["t"]
            entries[0]["think_time"] = delay_s
        return entries

    def _timed_calls(self, agent: int, start_s: float) -> dict[int, RecordedCall]:
        calls: dict[int, RecordedCall] = {}
        for index in self._family.chains[agent]:
            request = self._tree.requests[index]
            for edge in request.after:
                if source := calls.get(edge.source):
                    from_s = source.start_s if edge.from_send else source.end_s
                    start_s = max(start_s, from_s + edge.delay_s)
            api_time_s = round(max(request.api_time_s, self._min_api_time_s), 6)
            timed = replace(request, recorded_s=round(start_s, 6), api_time_s=api_time_s)
            timed.recorded_blocks = length(request.blocks)
            calls[index] = RecordedCall(timed, request.blocks, None, index)
        return calls

    def _subagent_entry(
        self, agent: int, spawner: RecordedCall, parent_calls: dict[int, RecordedCall]
    ) -> JsonObject:
        edge = self._tree.requests[self._family.chains[agent][0]].after[0]
        start_s = round(spawner.start_s if edge.from_send else spawner.end_s, 6)
        join = self._family.joins.get(agent)
        if join is None:
            end_s = next(reversed(parent_calls.values())).end_s
        else:
            end_s = parent_calls[join].start_s
        return {
            "t": start_s,
            "type": "subagent",
            "agent_id": f"agent-{agent}",
            "subagent_type": "task",
            "status": "completed",
            "duration_ms": round(1000 * (end_s - start_s), 3),
            "models": ["model"],
            "requests": self._entries(agent, start_s, edge.delay_s),
        }


def _request_entry(call: RecordedCall) -> JsonObject:
    request = call.request
    entry: JsonObject = {
        "t": call.start_s,
        "type": "s",
        "model": "model",
        "in": request.input_tokens,
        "out": request.output_tokens,
    }
    if request.is_input_estimated:
        entry["in_estimated"] = True
    if request.is_output_estimated:
        entry["out_estimated"] = True
    entry["api_time"] = request.api_time_s
    entry["hash_ids"] = list(to_ids(call.ids))
    return entry
