"""Decide which of the servers behind a URL are nodes of one server, and which are counted."""

from dataclasses import dataclass, replace

from treeplay.servers.dialects import dialect_of
from treeplay.servers.endpoint import Endpoint
from treeplay.servers.fetch import Page
from treeplay.servers.scraping.counters import COUNTERS, is_secondary_node, kind_of_page
from treeplay.servers.scraping.scraper import Source
from treeplay.store.manifest import ServerFacts


@dataclass(slots=True, eq=False)
class Backend:
    """A backend is a server that runs the model, named directly or listed by a router."""

    endpoint: Endpoint
    facts: ServerFacts
    source: Source
    page: Page
    role: str | None

    @property
    def has_source(self) -> bool:
        return self.source.route is not None or self.source.loads_route is not None

    @property
    def page_address(self) -> tuple[str, int | None, str]:
        host, port, _ = self.endpoint.address
        return host, port, self.endpoint.path + (self.source.route or "")

    @property
    def is_front_end(self) -> bool:
        kind = kind_of_page(self.page.text)
        return kind is not None and COUNTERS[kind].is_front_end

    @property
    def shards_per_rank(self) -> int:
        return max((self.facts.gpus or 1) // (self.facts.ranks or 1), 1)

    @property
    def unseen_nodes(self) -> int:
        """Return how many nodes hold DP ranks of their own but are not scraped."""
        nodes = self.facts.flags.get(dialect_of(self.facts.kind).nodes_flag)
        if not isinstance(nodes, int) or (self.facts.ranks or 1) == 1 or not self.source.route:
            return 0
        return max(nodes - 1 - len(self.source.secondary_nodes), 0)


def join_nodes(named: list[Backend], discovered: list[Backend]) -> list[Backend]:
    """Attach each secondary node to its server's head node, and return the head nodes.

    Each node publishes only its own shards, so the pages of a server's nodes are read as one. A
    secondary node joins the last head node that --metrics-url names before it. If --metrics-url
    names no head node, it joins the server of --url. A node with a PD role prefers a head node
    with the same role.
    """
    is_secondary = {backend: is_secondary_node(backend.page.text) for backend in named}
    heads = [backend for backend in named if not is_secondary[backend]]
    if not heads and not any(backend.source.route for backend in discovered):
        return named
    heads = heads or discovered
    last_head = heads[0]
    for backend in named:
        if not is_secondary[backend]:
            last_head = backend
            continue
        same_role = [head for head in (last_head, *heads) if backend.role in (None, head.role)]
        head = same_role[0] if same_role else last_head
        nodes = (*head.source.secondary_nodes, backend.source)
        head.source = replace(head.source, secondary_nodes=nodes)
    return heads


def add_front_ends(named: list[Backend], discovered: list[Backend]) -> list[Backend]:
    """Return the named backends together with the front ends that were discovered.

    A front end counts the same requests as its workers, so it is counted only if no worker is.
    """
    addresses = {backend.endpoint.address for backend in named}
    backends = list(named)
    for backend in discovered:
        if backend.is_front_end and backend.endpoint.address not in addresses:
            backends.append(backend)
    front_ends = [backend for backend in backends if backend.is_front_end]
    if len(front_ends) < len(backends):
        for front_end in front_ends:
            front_end.source = replace(front_end.source, is_counted=False)
    return backends
