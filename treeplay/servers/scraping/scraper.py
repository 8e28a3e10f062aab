"""Find where a server publishes its counters, and scrape them."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from treeplay.servers.endpoint import Endpoint
from treeplay.servers.fetch import TIMEOUT_S, Fetcher, Page
from treeplay.servers.scraping.counters import COUNTERS, read_sample
from treeplay.store.pages import MetricsPage
from treeplay.store.sample import Sample

_SCRAPE_TIMEOUT_S = 3.0
_IDLE_POLL_S = 0.1
_STALE_AFTER_S = 5.0
_ENGINE_SPECIFIC_ROUTES = {counters.route for counters in COUNTERS.values()} - {"/metrics"}


@dataclass(frozen=True, slots=True)
class Source:
    """A source is an endpoint with the routes at which its counters are scraped."""

    endpoint: Endpoint
    route: str | None  # the route of the Prometheus page; None if there is none
    loads_route: str | None = None
    secondary_nodes: tuple["Source", ...] = ()  # the other nodes of the same server
    is_counted: bool = True  # if False, the page is saved but its counters are not used

    @property
    def name(self) -> str:
        if self.route is None or self.route == "/metrics":
            return self.endpoint.base
        return self.endpoint.base + self.route


async def find_source(
    fetcher: Fetcher, endpoint: Endpoint, route: str = "/metrics"
) -> tuple[Source, Page]:
    """Return the routes of this endpoint that can be scraped, if any, and its metrics page."""
    page = await fetcher.fetch(endpoint, route)
    # At a route that only one engine has, an empty page means that the server is fresh.
    is_fresh = route in _ENGINE_SPECIFIC_ROUTES and not page.text.strip()
    has_page = page.status == 200 and (is_fresh or read_sample({"": page.text}, {}, 0).sources)
    source = Source(endpoint, route if has_page else None)
    if route != "/metrics" or not page.status:
        return source, page
    for loads_route in filter(None, (counters.loads_route for counters in COUNTERS.values())):
        loads = await fetcher.fetch(endpoint, loads_route)
        if read_sample({}, {}, 0, loads={"": loads.text}).sources:
            return replace(source, loads_route=loads_route), page
    return source, page


class Scraper:
    """A scraper reads all the sources of a deployment at once."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.sources: list[Source] = []
        self.roles: dict[str, str | None] = {}
        self.shards: dict[str, int] = {}
        self.unreachable: dict[str, str] = {}  # backends whose counters are missing, and why
        self.keep_page: Callable[[MetricsPage], None] = lambda _: None
        self.largest_page_bytes = 0
        self._fetcher = fetcher

    async def sample(self, t_ns: int, mark: str | None = None) -> Sample | None:
        nodes = [node for source in self.sources for node in (source, *source.secondary_nodes)]
        replies = await asyncio.gather(*(self._scrape(source, mark) for source in nodes))
        pages, loads, failed = {}, {}, dict(self.unreachable)
        for source, (page, load) in zip(nodes, replies, strict=True):
            required = page or load
            if required and required.status != 200:
                if source.is_counted:
                    failed[source.name] = required.problem
                continue
            if page:
                pages[source.name] = page.text
                self.largest_page_bytes = max(self.largest_page_bytes, len(page.text))
                self.keep_page(MetricsPage(t_ns, mark, source.name, page.text))
            if load:
                loads[source.name] = load.text
        if not (counted := [source for source in self.sources if source.is_counted]):
            return None
        # A server's nodes are read as one page, and only if all of them answered.
        merged_pages = {}
        for source in counted:
            names = [node.name for node in (source, *source.secondary_nodes)]
            if pages.keys() >= set(names):
                merged_pages[source.name] = "\n".join(pages[name] for name in names)
            elif source.route:
                loads.pop(source.name, None)
        sample = read_sample(merged_pages, self.roles, t_ns, mark, loads, self.shards)
        sample.failed |= failed
        return sample

    async def wait_until_idle(self, limit_s: float) -> bool:
        """Wait until no request runs or waits, and no work was done since the last scrape.

        Return False if the server is still busy after `limit_s`.
        """
        started_at = unchanged_since = time.monotonic()
        previous_work = None
        while (sample := await self.sample(0)) and sample.sources:
            ranks = [rank for reading in sample.sources.values() for rank in reading.ranks.values()]
            if all(rank.running is None for rank in ranks):
                break
            # The gauges miss a request in the middle of a chunked prefill; the counters do not.
            work = [(r.decode_steps, r.prefill_tokens, r.timed_prefill_tokens) for r in ranks]
            now = time.monotonic()
            if previous_work is not None and work != previous_work:
                unchanged_since = now
            elif not any(rank.running or rank.queued for rank in ranks):
                if previous_work is not None or now - started_at >= limit_s:
                    break
            elif now - unchanged_since >= _STALE_AFTER_S and self._may_be_stale(sample):
                break
            if now - started_at >= limit_s:
                return False
            previous_work = work
            await asyncio.sleep(_IDLE_POLL_S)
        return True

    def _may_be_stale(self, sample: Sample) -> bool:
        """Return whether gauges that show running requests may be left over from the last batch."""
        return not any(source.loads_route for source in self.sources) and all(
            COUNTERS[reading.kind].gauges_go_stale
            and any(r.decode_steps for r in reading.ranks.values())
            for reading in sample.sources.values()
        )

    async def _scrape(self, source: Source, mark: str | None) -> tuple[Page | None, Page | None]:
        async def get(route: str | None) -> Page | None:
            if route is None:
                return None
            timeout_s = TIMEOUT_S if mark else _SCRAPE_TIMEOUT_S
            reply = await self._fetcher.fetch(source.endpoint, route, timeout_s=timeout_s)
            if mark and reply.status != 200 and reply.failure not in ("timeout", "unreachable"):
                # The run's totals depend on its first and last samples, so those get a retry.
                reply = await self._fetcher.fetch(source.endpoint, route, timeout_s=timeout_s)
            return reply

        return await asyncio.gather(get(source.route), get(source.loads_route))
