"""Find out what the server is, how it is configured, and whether it is busy.

Discovery waits until each URL is ready, and then describes every backend behind it. A router hides
its backends' flags and counters, so each backend that it lists is contacted directly. The servers
of --metrics-url then replace those that were discovered. A server that has several addresses counts
once.
"""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import msgspec

from treeplay.errors import InputError
from treeplay.servers.dialects import DIALECTS, KINDS, dialect_of
from treeplay.servers.dialects.dialect import Dialect, Router, RouterListing
from treeplay.servers.dialects.replies import positive_int
from treeplay.servers.discovery.backends import Backend, add_front_ends, join_nodes
from treeplay.servers.discovery.duplicates import find_duplicates
from treeplay.servers.discovery.facts import combine_facts, facts_from_models
from treeplay.servers.discovery.ready import NotReadyError, check_ready, check_reply
from treeplay.servers.endpoint import Endpoint, backend_endpoint
from treeplay.servers.fetch import SLOW_TIMEOUT_S, TIMEOUT_S, Fetcher, Page
from treeplay.servers.flush import BUSY, FlushRefused, flush
from treeplay.servers.redaction.secrets import Secrets
from treeplay.servers.scraping.counters import NO_COUNTERS
from treeplay.servers.scraping.scraper import Scraper, Source, find_source
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import MetricsSource, ServerFacts
from treeplay.store.pages import MetricsPage
from treeplay.store.sample import ROLES, Sample
from treeplay.wire.apis import CHAT, Api

_RETRY_S = 0.5
_IDLE_BEFORE_FLUSH_S = 10.0


class Server:
    """This class stands for the deployment under test, with all its URLs and backends.

    Use it in `async with`, and call `discover` first.
    """

    def __init__(
        self,
        endpoints: list[Endpoint],
        metrics_endpoints: list[Endpoint],
        secrets: Secrets,
        api: Api = CHAT,
        model: str | None = None,
    ) -> None:
        self._api = api
        self._given_model = model  # --model
        self.endpoints = endpoints
        self._distinct_endpoints = _distinct(endpoints)
        self._metrics_endpoints = _distinct(metrics_endpoints)
        self.secrets = secrets
        self.facts = ServerFacts()
        self._routers: dict[str, tuple[RouterListing, Router]] = {}  # by the router's base URL
        self._backends: list[Backend] = []
        self._notes: list[Notice] = []
        self._first_url_model: str | None = None  # for requests that are sent before `facts` is set
        for endpoint in endpoints + metrics_endpoints:
            secrets.add_url(f"{endpoint.base}?{endpoint.query}")
            secrets.add_url(endpoint.proxy or "")
            for name, value in endpoint.headers.items():
                secrets.add_header(name, value)

    @property
    def dialect(self) -> Dialect:
        return dialect_of(self.facts.kind)

    @property
    def _model(self) -> str | None:
        return self._given_model or self.facts.model

    @property
    def largest_page_bytes(self) -> int:
        return self._scraper.largest_page_bytes

    @property
    def reports_step_times(self) -> bool:
        """Return whether the server reports its own decode step times."""
        return any(source.loads_route for source in self._scraper.sources)

    @property
    def admin_targets(self) -> list[tuple[Endpoint, ServerFacts]]:
        """Return the servers to which a command such as a flush must go.

        The backends get it directly, since a gateway would pass it to only one of them, and a
        router with --dp-aware to none.
        """
        backends = [(backend.endpoint, backend.facts) for backend in self._backends]
        can_be_reached = all(
            facts.flags and (self._routers or facts.model) for _, facts in backends
        )
        if backends and can_be_reached:
            return backends
        return [(endpoint, self.facts) for endpoint in self._distinct_endpoints]

    @property
    def nameable_ranks(self) -> int:
        """Return how many DP ranks a request to one URL can choose from. A router allows none."""
        facts = self.facts
        if not self.dialect.rank_header or facts.workers or facts.is_split:
            return 0
        return (facts.ranks or 1) // len(self.endpoints)

    def over_chat(self) -> Self:
        """Return a view of this server for requests to its chat route, with facts of its own."""
        if any(endpoint.api_route == "" for endpoint in self.endpoints):
            raise InputError("--url names one route, and does not show where the chat route is")
        view = copy.copy(self)
        view._api = CHAT
        view.facts = msgspec.structs.replace(self.facts, left_out_fields={})
        route = CHAT.route.removeprefix("/v1")
        view.endpoints = [replace(e, api_route=e.api_route and route) for e in self.endpoints]
        return view

    async def __aenter__(self) -> Self:
        self._fetcher = Fetcher()
        self._scraper = Scraper(self._fetcher)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._fetcher.close()

    async def discover(
        self,
        wait_s: float = 0,
        metrics_optional: bool = False,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> ServerFacts:
        """Wait up to `wait_s` for the server to be ready, and return its facts."""
        deadline = time.monotonic() + wait_s
        while True:
            try:
                self.facts = await self._discover(metrics_optional)
                return self.facts
            except NotReadyError as error:
                if time.monotonic() < deadline:
                    await asyncio.sleep(_RETRY_S)
                    while_waiting()
                    continue
                hint = f"waited {wait_s:g} s" if wait_s else "--wait-ready waits for a server"
                raise InputError(self.secrets.scrub(f"{error} ({hint})")) from None
            except InputError as error:
                raise InputError(self.secrets.scrub(str(error))) from None

    async def fetch(
        self, endpoint: Endpoint, route: str, body: object = None, timeout_s: float = TIMEOUT_S
    ) -> Page:
        return await self._fetcher.fetch(endpoint, route, body, timeout_s)

    async def sample(self, t_ns: int, mark: str | None = None) -> Sample | None:
        """Scrape every source at once, or return None if there is no source.

        A scrape that fails is recorded in the sample.
        """
        return await self._scraper.sample(t_ns, mark)

    def on_metrics_page(self, keep: Callable[[MetricsPage], None]) -> None:
        """Pass the text of every page that is scraped to `keep`."""
        self._scraper.keep_page = keep

    async def wait_until_idle(self, limit_s: float) -> bool:
        """Wait until the server is idle, and return False if it is still busy at the limit.

        A server that does not report its running requests counts as idle at once.
        """
        return await self._scraper.wait_until_idle(limit_s)

    async def is_listening(self) -> bool:
        """Return whether any URL still has a server behind it, even one that is slow to answer."""
        for endpoint in self._distinct_endpoints:
            _, router = self._routers.get(endpoint.base, (None, None))
            route = router.ready_route if router else "/v1/models"
            reply = await self._fetcher.fetch(endpoint, route, timeout_s=5)
            no_backend = reply.status == 502 or (router and reply.status == 503)
            if reply.failure in (None, "timeout") and not no_backend:
                return True
        return False

    async def flush_cache(self, with_storage: bool = True) -> None:
        """Empty the caches, and raise FlushRefused unless every server confirms it."""
        # A busy DP rank does not flush, and the reply reports on only one rank.
        is_idle = (self.facts.ranks or 1) == 1 or await self.wait_until_idle(_IDLE_BEFORE_FLUSH_S)
        await flush(self._fetcher, self.dialect, self.admin_targets, with_storage)
        if not is_idle:
            raise FlushRefused(f"some ranks of the server may have kept their cache: {BUSY}")

    async def has_never_speculated(self) -> bool:
        """Return whether the counters show that no draft was verified since the server's launch."""
        sample = await self.sample(0)
        if not sample or sample.failed or not sample.sources:
            return False
        return all(reading.totals.get("verify_steps") == 0 for reading in sample.sources.values())

    async def count_prompt(self, prompt: object) -> int | None:
        """Return a prompt's tokens with the chat template, or None if the server cannot count."""
        behind_router = [b.endpoint for b in self._backends if self._routers and b.page.status]
        body = {"model": self._model, "messages" if isinstance(prompt, list) else "prompt": prompt}
        reply = await self._fetcher.fetch(
            [*behind_router, *self._distinct_endpoints][0], "/tokenize", body
        )
        return positive_int(reply.json(), "count")

    async def token_counter(self) -> Callable[[str], Awaitable[int]] | None:
        """Return a function that has the server count a text's tokens, if it has such a route."""
        behind_router = [b.endpoint for b in self._backends if self._routers and b.page.status]
        for endpoint in self._distinct_endpoints[:1] + behind_router[:1]:
            for route, key in (
                ("/tokenize", self.dialect.tokenize_key),
                ("/v1/tokenize", "prompt"),
                ("/tokenize", "content"),
            ):
                count = self._counter(endpoint, route, key)
                try:
                    # llama.cpp answers a field that it does not know with no tokens.
                    if await count("hello world"):
                        return count
                except InputError:
                    continue
        return None

    def _counter(self, endpoint: Endpoint, route: str, key: str) -> Callable[[str], Awaitable[int]]:
        model = {"model": self._model} if self._model else {}

        async def count(text: str) -> int:
            body = {**model, key: text, "add_special_tokens": False}
            reply = await self._fetcher.fetch(endpoint, route, body, SLOW_TIMEOUT_S)
            answer = reply.json()
            if isinstance(tokens := answer.get("tokens"), list):
                return len(tokens)
            if isinstance(number := answer.get("count"), int):
                return number
            raise InputError(
                f"{endpoint.base}{route} gave no token count ({reply.problem}); give --tokenizer"
            )

        return count

    async def _discover(self, metrics_optional: bool) -> ServerFacts:
        self._routers, self._backends, self._notes = {}, [], []
        self._scraper = Scraper(self._fetcher)
        route = self._api.route
        ready_endpoints, url_facts = {}, []
        for endpoint in self._distinct_endpoints:
            ready, listing = await check_ready(self._fetcher, endpoint, route)
            ready_endpoints[endpoint.address] = ready
            url_facts.append(facts_from_models(listing, self._given_model))
        self._distinct_endpoints = list(ready_endpoints.values())
        self.endpoints = [
            replace(endpoint, api_route=ready_endpoints[endpoint.address].api_route)
            for endpoint in self.endpoints
        ]
        for endpoint, facts_at_url in zip(self._distinct_endpoints, url_facts, strict=True):
            await self._add_server(endpoint, facts_at_url)
            if endpoint.proxy:
                self._notes.append(
                    Notice(
                        Code.THROUGH_PROXY,
                        f"{endpoint.base} is reached through a proxy, which may buffer streams; "
                        "set NO_PROXY to connect directly",
                    )
                )
        self._first_url_model = url_facts[0].model
        await self._drop_duplicates()
        await self._use_metrics_endpoints(metrics_optional)
        return await self._summarize(url_facts)

    async def _summarize(self, url_facts: list[ServerFacts]) -> ServerFacts:
        facts = combine_facts([b.facts for b in self._backends], [b.role for b in self._backends])
        # Requests go to --url, so only the model names that it lists will work.
        at_url = combine_facts(url_facts, [None] * len(url_facts))
        facts.model = at_url.model or facts.model
        facts.models = at_url.models or facts.models
        facts.tokenizer = facts.tokenizer or at_url.tokenizer
        facts.context_tokens = facts.context_tokens or at_url.context_tokens
        if self._routers:
            listing, router = next(iter(self._routers.values()))
            facts.router, facts.dropped_fields = listing.router, listing.dropped_fields
            backend_kind = at_url.kind if facts.kind == "unknown" else facts.kind
            is_named_after_router = backend_kind in router.backend_kinds and listing.router in KINDS
            facts.kind = listing.router if is_named_after_router else backend_kind
            facts.workers = [backend.endpoint.base for backend in self._backends]
        if unseen_nodes := sum(backend.unseen_nodes for backend in self._backends):
            facts.unseen_nodes = unseen_nodes
            facts.add_notes(
                Notice(
                    Code.COUNTERS_PARTIAL,
                    f"{unseen_nodes} of the server's nodes were not read, so its decode steps, "
                    "prefill and evictions are unknown; name every node with --metrics-url",
                )
            )
        if sample := await self.sample(0):
            readings = sample.sources.items()
            facts.metrics_sources = [MetricsSource(url, reading.role) for url, reading in readings]
            facts.is_split |= any(reading.role for _, reading in readings)
            if facts.ranks is None and not sample.failed:
                facts.ranks = sum(len(reading.ranks) for _, reading in readings) or None
                prefill_ranks = [
                    len(reading.ranks) for _, reading in readings if reading.role == "prefill"
                ]
                facts.prefill_ranks = sum(prefill_ranks) or None
        facts.version = self.secrets.redact(facts.version)
        facts.add_notes(*self._notes)
        facts.notes = list(map(self.secrets.scrub, facts.notes))
        if "://" in (facts.tokenizer or ""):
            facts.tokenizer = self.secrets.redact(facts.tokenizer)
        return facts

    def _add_backends(self, backends: list[Backend]) -> None:
        known = {backend.endpoint.address for backend in self._backends}
        for backend in backends:
            if backend.endpoint.address not in known:
                self._backends.append(backend)
                self._scraper.roles[backend.source.name] = backend.role
                self._scraper.shards[backend.source.name] = backend.shards_per_rank
                if backend.has_source:
                    self._scraper.sources.append(backend.source)
                else:
                    self._scraper.unreachable[backend.endpoint.base] = backend.page.problem
                    self._save_unknown_page(backend)

    async def _drop_duplicates(self) -> None:
        for duplicate in await find_duplicates(self._backends, self._fetcher, self._send_request):
            self._backends.remove(duplicate)
            self._scraper.sources = [s for s in self._scraper.sources if s is not duplicate.source]
            self._scraper.unreachable.pop(duplicate.endpoint.base, None)
        self._scraper.roles |= {backend.source.name: backend.role for backend in self._backends}

    async def _send_request(self, number: int) -> bool:
        """Send a four-token request to the next URL in turn, and return whether it was served."""
        api = self._api
        endpoint = self._distinct_endpoints[number % len(self._distinct_endpoints)]
        headers = endpoint.headers | {"X-Request-ID": f"preflight-identity-{number}"}
        endpoint = replace(endpoint, headers=headers)
        model = self._given_model or self._first_url_model
        body = {"model": model, api.prompt_key: api.wrap("a"), api.limit_keys[0]: 4}
        route = endpoint.route_for(api.route)
        reply = await self._fetcher.fetch(endpoint, route, body | api.forcing_fields(4))
        return reply.status == 200

    def _save_unknown_page(self, backend: Backend) -> None:
        """Save a metrics page that no dialect knows, since its series belong in the export."""
        if backend.page.status == 200 and "# TYPE " in backend.page.text:
            self._scraper.sources.append(Source(backend.endpoint, "/metrics", is_counted=False))

    async def _add_server(self, endpoint: Endpoint, facts_at_url: ServerFacts) -> None:
        for dialect in DIALECTS:
            router = dialect.router
            if router and (listing := await router.list_backends(self._fetcher.getter(endpoint))):
                self._routers[endpoint.base] = listing, router
                return await self._add_router(endpoint, router, listing, facts_at_url)
        self._add_backends([await self._describe(endpoint, facts_at_url)])

    async def _add_router(
        self,
        router_endpoint: Endpoint,
        router: Router,
        listing: RouterListing,
        facts_at_url: ServerFacts,
    ) -> None:
        is_up = any(backend.is_healthy for backend in listing.backends)
        if (
            not is_up
            or (await self._fetcher.fetch(router_endpoint, router.ready_route)).status == 503
        ):
            raise NotReadyError(f"the router at {router_endpoint.base} has no healthy worker")
        endpoints = []
        for url, role, is_healthy in listing.backends:
            self.secrets.add_url(url)
            if endpoint := backend_endpoint(url, router_endpoint, self._metrics_endpoints):
                if not is_healthy:  # the worker may recover and take a share of the load
                    self._notes.append(
                        Notice(
                            Code.WORKER_UNHEALTHY,
                            f"the router reports its worker {endpoint.base} as unhealthy",
                        )
                    )
                    if not (await self._fetcher.fetch(endpoint, "/v1/models")).status:
                        continue
                endpoints.append(replace(endpoint, role=role if role in ROLES else None))
            else:
                self._notes.append(
                    Notice(
                        Code.WORKER_UNREAD,
                        f"the router's worker {url} has no HTTP address to scrape",
                    )
                )
                self._scraper.unreachable[self.secrets.scrub(url)] = "no HTTP address"
        endpoints = sorted(_distinct(endpoints), key=lambda endpoint: endpoint.base)
        backends = await asyncio.gather(*map(self._describe, endpoints))
        for backend in backends:
            if not backend.facts.flags:
                why = "did not report its flags" if backend.page.status else "is unreachable"
                self._notes.append(
                    Notice(
                        Code.WORKER_UNREAD,
                        f"the worker {backend.endpoint.base} {why}; if it needs the key or has "
                        "another address from here, name it with --metrics-url",
                    )
                )
        if not (backends and all(backend.source.route for backend in backends)):
            # The router's merged page has no flags, and fails under --dp-aware, so it comes last.
            merged, _ = await find_source(
                self._fetcher, router_endpoint, router.merged_metrics_route
            )
            if merged.route:
                self._scraper.sources.append(merged)
                self._scraper.unreachable.clear()
                self._scraper.roles |= {backend.endpoint.base: backend.role for backend in backends}
                self._backends += backends
                backends = []
        self._add_backends(backends)
        if not any(backend.facts.tokenizer for backend in self._backends):
            facts_at_url.tokenizer = await router.find_tokenizer(
                self._fetcher.getter(router_endpoint)
            )

    async def _use_metrics_endpoints(self, are_optional: bool) -> None:
        """Replace the sources that were discovered with those of --metrics-url."""
        with_counters, unrecognized, unreachable = [], [], {}
        for endpoint in self._metrics_endpoints:
            server = replace(endpoint, base=endpoint.base.removesuffix("/metrics"))
            backend = await self._describe(server)
            if backend.source.route is None and server.base == endpoint.base and endpoint.path:
                backend.source, backend.page = await find_source(self._fetcher, endpoint, "")
            try:
                check_reply(endpoint, backend.page, "--metrics-url")
            except InputError:
                if not are_optional:
                    raise
                unreachable[endpoint.base] = backend.page.problem
                self._notes.append(
                    Notice(
                        Code.COUNTERS_UNREAD,
                        f"{endpoint.base} cannot be read ({backend.page.problem})",
                    )
                )
                continue
            if backend.has_source:
                with_counters.append(backend)
            elif not (are_optional and server.base in self._routers):  # a router has no page
                unrecognized.append(backend)
                problem = f"{NO_COUNTERS} ({backend.page.problem})"
                self._notes.append(
                    Notice(Code.COUNTERS_UNREAD, f"--metrics-url {endpoint.base} has {problem}")
                )
        if with_counters:
            await self._replace_backends(with_counters)
        self._scraper.unreachable |= unreachable
        scraped_addresses = {source.endpoint.address for source in self._scraper.sources}
        for backend in unrecognized:
            if backend.endpoint.address not in scraped_addresses:
                self._save_unknown_page(backend)

    async def _replace_backends(self, named: list[Backend]) -> None:
        """Scrape the named backends, but keep the facts of the discovered ones if they say more."""
        discovered = self._backends
        self._backends = []
        self._scraper = Scraper(self._fetcher)
        named = join_nodes(named, discovered)
        self._add_backends(add_front_ends(named, discovered))
        await self._drop_duplicates()
        named = [backend for backend in named if backend in self._backends]
        for backend in discovered:
            same = next((b for b in named if b.endpoint.address == backend.endpoint.address), None)
            if same:
                # The user may give a PD role that the server does not report.
                backend.role = backend.role or same.role
                backend.source = same.source
        says_more = _count_with_flags(discovered) >= _count_with_flags(named)
        if says_more or any(backend.is_front_end for backend in discovered):
            self._backends = discovered

    async def _describe(self, endpoint: Endpoint, facts: ServerFacts | None = None) -> Backend:
        source, page = await find_source(self._fetcher, endpoint, _metrics_route(facts))
        if facts is None and page.failure in ("unreachable", "tls", "timeout"):
            return Backend(endpoint, ServerFacts(), source, page, endpoint.role)
        if facts is None:
            listing = (await self._fetcher.fetch(endpoint, "/v1/models")).json()
            facts = facts_from_models(listing, self._given_model)
            if source.route is None and _metrics_route(facts) != _metrics_route(None):
                source, page = await find_source(self._fetcher, endpoint, _metrics_route(facts))
        get = partial(self._get_settings, endpoint, facts)
        for dialect in DIALECTS:
            if dialect.describe and await dialect.describe(facts, get, page.text):
                break
        facts.flags = self.secrets.redact(facts.flags)
        mode = facts.flags.get(dialect_of(facts.kind).role_flag)
        role = endpoint.role or (mode if mode in ROLES else None)
        return Backend(endpoint, facts, source, page, role)

    async def _get_settings(
        self, endpoint: Endpoint, facts: ServerFacts, route: str
    ) -> dict[str, Any]:
        """Return the JSON at a route that describes the server, and note a failure.

        A server of a known kind has the route, but may be slow to answer it the first time.
        """
        is_known = facts.kind != "unknown"
        timeout_s = SLOW_TIMEOUT_S if is_known else TIMEOUT_S
        reply = await self._fetcher.fetch(endpoint, route, timeout_s=timeout_s)
        if is_known and (reply.failure or reply.status >= 500):
            url = endpoint.base + route.partition("?")[0]
            text = f"{url} could not be read ({reply.problem}), so flags may be missing"
            self._notes.append(Notice(Code.FLAGS_UNREAD, text))
        return reply.json()


def _count_with_flags(backends: list[Backend]) -> int:
    return len([backend for backend in backends if backend.facts.flags])


def _metrics_route(facts: ServerFacts | None) -> str:
    counters = dialect_of(facts.kind).counters if facts else None
    return counters.route if counters else "/metrics"


def _distinct(endpoints: list[Endpoint]) -> list[Endpoint]:
    by_address: dict[object, Endpoint] = {}
    for endpoint in endpoints:
        by_address.setdefault(endpoint.address, endpoint)
    return list(by_address.values())
