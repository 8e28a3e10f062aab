"""Find the servers that were given under two addresses, so that each counts once.

An address proves little, since a host name, an IP address and a relay may all lead to one server.
So two backends are the same server if they report the same launch, such as the same start-up time.
If they report none, treeplay sends small requests and sees whose counters rise together. Traffic
from other clients can hide that.
"""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import combinations, pairwise

from treeplay.servers.dialects import dialect_of
from treeplay.servers.discovery.backends import Backend
from treeplay.servers.fetch import Fetcher
from treeplay.servers.scraping.counters import is_secondary_node, read_sample
from treeplay.store.sample import Reading

# This sends the request with the given number, and returns whether it was served.
SendRequest = Callable[[int], Awaitable[bool]]

_COUNTER_DELAY_S = 0.1  # a server may count a request just after it has answered


async def find_duplicates(
    backends: list[Backend], fetcher: Fetcher, send_request: SendRequest
) -> list[Backend]:
    """Return the backends that duplicate another one, which takes over their PD role."""
    if len(backends) < 2:
        return []
    # The first of two duplicates is kept, so those with a metrics page and a version come first.
    backends = sorted(backends, key=lambda b: (not b.source.route, not b.facts.version))
    launch_ids = await asyncio.gather(*(_launch_id(backend, fetcher) for backend in backends))
    launch_id_of = dict(zip(backends, launch_ids, strict=True))
    duplicates = []
    for one, other in combinations(backends, 2):
        is_same_page = one.page_address == other.page_address
        is_same_launch = launch_id_of[one] and launch_id_of[one] == launch_id_of[other]
        if is_same_page or (is_same_launch and _may_be_same_server(one, other)):
            duplicates.append((one, other))
    known = {other for _, other in duplicates}
    unidentified = [
        b for b in backends if b.source.route and not launch_id_of[b] and b not in known
    ]
    duplicates += await _pairs_that_rise_together(unidentified, fetcher, send_request)
    for one, other in duplicates:
        one.role = one.role or other.role
    return list(dict.fromkeys(other for _, other in duplicates))


async def _launch_id(backend: Backend, fetcher: Fetcher) -> object:
    """Return a value that is unique to this server launch, or None if the server gives none."""
    if reading := _reading(backend.page.text):
        return reading.process
    identify = dialect_of(backend.facts.kind).identify
    return await identify(fetcher.getter(backend.endpoint)) if identify else None


def _may_be_same_server(one: Backend, other: Backend) -> bool:
    """Return whether nothing rules out that the two are one server.

    An address may lead only to a metrics page, and then its backend has no flags to compare.
    """
    flags = one.facts.flags, other.facts.flags
    is_same_node = is_secondary_node(one.page.text) == is_secondary_node(other.page.text)
    return is_same_node and (flags[0] == flags[1] or not all(flags))


async def _pairs_that_rise_together(
    backends: list[Backend], fetcher: Fetcher, send_request: SendRequest
) -> list[tuple[Backend, Backend]]:
    """Return the pairs whose counters, read alternately, rise as if they were one counter.

    Two fresh or evenly loaded servers may have equal counters, so equality alone proves nothing.
    """

    async def totals_of(backend: Backend) -> dict[str, float]:
        page = await fetcher.fetch(backend.endpoint, backend.source.route or "")
        return reading.totals if (reading := _reading(page.text)) else {}

    async def read() -> dict[Backend, dict[str, float]]:
        return {backend: await totals_of(backend) for backend in backends}

    def rise_together(a: Backend, b: Backend) -> bool:
        in_reading_order = before[a], before[b], after[a], after[b]
        return all(
            earlier.get(name, 0) <= later.get(name, 0)
            for earlier, later in pairwise(in_reading_order)
            for name in earlier
        )

    duplicates: list[tuple[Backend, Backend]] = []
    pairs = [pair for pair in combinations(backends, 2) if _may_be_same_server(*pair)]
    if not pairs:
        return duplicates
    before = await read()
    after = await read()
    for number in range(len(backends)):
        pairs = [(a, b) for a, b in pairs if rise_together(a, b) and (a, b) not in duplicates]
        if not pairs or not await send_request(number):
            break
        await asyncio.sleep(_COUNTER_DELAY_S)
        before, after = after, await read()
        if after == before:
            break
        for a, b in pairs:
            # A prefill worker counts the request too, but with only one output token.
            has_decoded = after[a].get("output_tokens", 0) > before[a].get("output_tokens", 0) + 1
            if has_decoded and rise_together(a, b):
                duplicates.append((a, b))
    return duplicates


def _reading(page: str) -> Reading | None:
    return read_sample({"": page}, {}, 0).sources.get("")
