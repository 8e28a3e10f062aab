"""One session tree, drawn as text."""

from collections.abc import Iterator
from itertools import islice

from treeplay.traces.family import Family
from treeplay.traces.model import Request, Tree

MOST_LINES = 40


def draw_tree(tree: Tree) -> str:
    """Each agent's requests, cut where it spawns a subagent or waits for one."""
    lines = list(islice(_agent_lines(tree, Family(tree), 0), MOST_LINES + 1))
    if len(lines) > MOST_LINES:
        lines[-1] = f"... cut here; in all {len(tree.agents)} agents, {len(tree.requests)} requests"
    lines.insert(0, f"{tree.trace_id} ({tree.origin})")
    return "\n".join(line.replace("\n", "\\n") for line in lines)


def _agent_lines(tree: Tree, family: Family, agent: int) -> Iterator[str]:
    chain = family.chains[agent]
    joiners = set(family.joins.values())
    ends = [
        place
        for place, index in enumerate(chain, start=1)
        if place == len(chain) or index in family.spawned or chain[place] in joiners
    ]
    for start, end in zip([0, *ends], ends, strict=False):
        fork, stem = _connectors(end == len(chain))
        yield fork + _stretch([tree.requests[index] for index in chain[start:end]], start + 1)
        children = family.spawned.get(chain[end - 1], [])
        for child in children:
            fork, inner = _connectors(child == children[-1])
            join = family.joins.get(child)
            fate = f"joined by request {chain.index(join) + 1}" if join in chain else "background"
            yield f"{stem}{fork}{tree.agents[child].name}: {fate}"
            yield from (stem + inner + line for line in _agent_lines(tree, family, child))


def _connectors(last: bool) -> tuple[str, str]:
    return ("`- ", "   ") if last else ("|- ", "|  ")


def _stretch(requests: list[Request], number: int) -> str:
    first, last = requests[0], requests[-1]
    which, tokens = f"request {number}", f"{first.input_tokens:,}"
    if last is not first:
        which = f"requests {number}-{number + len(requests) - 1}"
        tokens += f" to {last.input_tokens:,}"
    output = sum(request.output_tokens for request in requests)
    return f"{which} at {first.recorded_s:,.1f} s: {tokens} in, {output:,} out"
