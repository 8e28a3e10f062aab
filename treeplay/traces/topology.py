"""This module derives from a tree's edges which request spawns each agent, and which joins it."""

from collections import defaultdict

from treeplay.traces.model import Tree


class Topology:
    """A topology lists a tree's chains, spawns and joins, by request and agent index."""

    def __init__(self, tree: Tree) -> None:
        self.chains: list[list[int]] = [[] for _ in tree.agents]  # each agent's requests
        # The agents that each request starts.
        self.spawned: dict[int, list[int]] = defaultdict(list)
        self.joins: dict[int, int] = {}  # for each agent, the parent's request that waits for it
        self.depths = [0]  # each agent's nesting depth
        for index, request in enumerate(tree.requests):
            self.chains[request.agent].append(index)
        for agent, chain in enumerate(self.chains[1:], start=1):
            self.spawned[tree.requests[chain[0]].after[0].source].append(agent)
            self.depths.append(self.depths[tree.agents[agent].parent or 0] + 1)
        for index, request in enumerate(tree.requests):
            for edge in request.after[1:]:
                child = tree.requests[edge.source].agent
                is_last = edge.source == self.chains[child][-1]
                if is_last and tree.agents[child].parent == request.agent:
                    self.joins.setdefault(child, index)
