"""Flush the caches of servers, or report why one of them did not flush."""

import asyncio

from treeplay.servers.dialects.dialect import Dialect
from treeplay.servers.endpoint import Endpoint
from treeplay.servers.fetch import SLOW_TIMEOUT_S, Fetcher
from treeplay.store.manifest import ServerFacts

BUSY = "requests are still running on it; stop its other clients"

_ATTEMPTS = 10
_RETRY_S = 0.5


class FlushRefused(Exception):
    """A cache may still be warm. The message gives the cause and any remedy."""


async def flush(
    fetcher: Fetcher,
    dialect: Dialect,
    targets: list[tuple[Endpoint, ServerFacts]],
    with_storage: bool,
) -> None:
    if dialect.flush_route is None:
        raise FlushRefused(f"{dialect.title} has no route that empties its cache")
    routes = [(endpoint, dialect.flush_route) for endpoint, _ in targets]
    if with_storage and dialect.storage_flush:
        flag, route = dialect.storage_flush
        routes += [(endpoint, route) for endpoint, facts in targets if facts.flags.get(flag)]
    failures = await asyncio.gather(*(_flush_one(fetcher, dialect, *target) for target in routes))
    if failure := next(filter(None, failures), None):
        raise FlushRefused(failure)


async def _flush_one(
    fetcher: Fetcher, dialect: Dialect, endpoint: Endpoint, route: str
) -> str | None:
    """Flush one server, retrying while it is busy. Return why it failed, or None."""
    message = f"{endpoint.base}{route.partition('?')[0]} did not empty the cache"
    for _ in range(_ATTEMPTS):
        reply = await fetcher.fetch(endpoint, route, {}, SLOW_TIMEOUT_S)
        # SGLang answers 400 while requests run, which a router passes on as 206.
        if reply.status in (400, 206) or reply.json().get("success") is False:
            await asyncio.sleep(_RETRY_S)
        elif reply.status == 200:
            return None
        else:
            remedy = dialect.flush_remedies.get(reply.status)
            return f"{message} ({reply.problem})" + (f": {remedy}" if remedy else "")
    return f"{message}: {BUSY}"
