"""This module draws one session tree as text."""

from collections.abc import Iterator
from itertools import islice

from treeplay.traces.model import Request, Tree
from treeplay.traces.topology import Topology
from treeplay.values import count_of

MAX_LINES = 40


def draw_tree(tree: Tree) -> str:
    """Return a drawing of each agent's requests, grouped between its spawns and joins."""
    lines = list(islice(_agent_lines(tree, Topology(tree), 0), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        totals = (
            f"{count_of(len(tree.agents), 'agent')} and {count_of(len(tree.requests), 'request')}"
        )
        lines[-1] = f"... cut here; the whole tree has {totals}"
    lines.insert(0, f"{tree.trace_id} ({tree.origin})")
    return "\n".join(line.replace("\n", "\\n") for line in lines)


def _agent_lines(tree: Tree, topology: Topology, agent: int) -> Iterator[str]:
    chain = topology.chains[agent]
    joining_requests = set(topology.joins.values())
    # A group of requests ends at the end of the chain, after a spawn, and before a join.
    ends = []
    for end, index in enumerate(chain, start=1):
        if end == len(chain) or index in topology.spawned or chain[end] in joining_requests:
            ends.append(end)
    for start, end in zip([0, *ends], ends, strict=False):
        branch, indent = _connectors(end == len(chain))
        yield branch + _describe_requests(
            [tree.requests[index] for index in chain[start:end]], start + 1
        )
        children = topology.spawned.get(chain[end - 1], [])
        for child in children:
            branch, child_indent = _connectors(child == children[-1])
            join = topology.joins.get(child)
            ending = f"joined by request {chain.index(join) + 1}" if join in chain else "background"
            yield f"{indent}{branch}{tree.agents[child].name}: {ending}"
            yield from (
                indent + child_indent + line for line in _agent_lines(tree, topology, child)
            )


def _connectors(is_last: bool) -> tuple[str, str]:
    """Return the text that opens a branch, and the indent for the lines below it."""
    return ("`- ", "   ") if is_last else ("|- ", "|  ")


def _describe_requests(requests: list[Request], number: int) -> str:
    first, last = requests[0], requests[-1]
    label, tokens = f"request {number}", f"{first.input_tokens:,}"
    if last is not first:
        label = f"requests {number}-{number + len(requests) - 1}"
        tokens += f" to {last.input_tokens:,}"
    output = sum(request.output_tokens for request in requests)
    return f"{label} at {first.recorded_s:,.1f} s: {tokens} in, {output:,} out"
