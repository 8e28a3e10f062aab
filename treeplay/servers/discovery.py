"""Asks the server about itself: what it is, how it is set up, and whether it is busy."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from treeplay.errors import InputError
from treeplay.servers import facts as read
from treeplay.servers.counters import ROLES, Sample
from treeplay.servers.endpoint import Endpoint, worker_endpoint
from treeplay.servers.facts import ServerFacts
from treeplay.servers.fetch import Fetcher, Page
from treeplay.servers.ready import NotReadyError, check_ready, check_reply
from treeplay.servers.scrape import Scraper, Source, find_source
from treeplay.servers.secrets import Secrets

_RETRY_S = 0.5
_FLUSH_ATTEMPTS = 10
_SLOW_TIMEOUT_S = 60.0


@dataclass(slots=True)
class _Backend:
    """A server that runs the model: what a URL names, or one of those behind a router."""

    endpoint: Endpoint
    facts: ServerFacts
    source: Source
    page: Page
    role: str | None

    @property
    def has_source(self) -> bool:
        return self.source.route is not None or self.source.has_loads


class Server:
    """Use it in `async with`, and call `discover` first."""

    def __init__(
        self, endpoints: list[Endpoint], metrics_endpoints: list[Endpoint], secrets: Secrets
    ) -> None:
        self._endpoints = _distinct(endpoints)
        self._metrics_endpoints = _distinct(metrics_endpoints)
        self.secrets = secrets
        self._facts = ServerFacts()
        self._routers: list[Endpoint] = []
        self._workers: list[_Backend] = []
        self._notes: list[str] = []
        for endpoint in endpoints + metrics_endpoints:
            secrets.add_url(f"{endpoint.base}?{endpoint.query}")
            secrets.add_url(endpoint.proxy or "")
            for name, value in endpoint.headers.items():
                secrets.add_header(name, value)

    async def __aenter__(self) -> Self:
        self._fetcher = Fetcher()
        self._scraper = Scraper(self._fetcher)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._fetcher.close()

    async def discover(self, wait_s: float = 0) -> ServerFacts:
        deadline = time.monotonic() + wait_s
        while True:
            try:
                self._facts = await self._discover()
                return self._facts
            except NotReadyError as error:
                if time.monotonic() < deadline:
                    await asyncio.sleep(_RETRY_S)
                    continue
                hint = f"waited {wait_s:g} s" if wait_s else "--wait-ready waits for a server"
                raise InputError(self.secrets.scrub(f"{error} ({hint})")) from None
            except InputError as error:
                raise InputError(self.secrets.scrub(str(error))) from None

    async def sample(self, t_ns: int, mark: str | None = None) -> Sample | None:
        """Scrape every source at once. None if there is no source; failures are in the sample."""
        return await self._scraper.sample(t_ns, mark)

    async def wait_until_idle(self, limit_s: float) -> bool:
        """False if the server is still busy at the limit; True at once if it cannot tell."""
        return await self._scraper.wait_until_idle(limit_s)

    async def is_listening(self) -> bool:
        """Whether any URL still has a server behind it. One that is slow to answer counts."""
        for endpoint in self._endpoints:
            is_router = endpoint in self._routers
            route = "/readiness" if is_router else "/v1/models"
            reply = await self._fetcher.fetch(endpoint, route, timeout_s=5)
            no_worker = reply.status == 502 or (is_router and reply.status == 503)
            if reply.failure in (None, "timeout") and not no_worker:
                return True
        return False

    async def flush_cache(self) -> bool:
        """True only if every server confirmed it."""
        route = "/reset_prefix_cache" if self._facts.kind == "vllm" else "/flush_cache"
        targets = self._endpoints
        # With --dp-aware, the router's own route does not reach its workers.
        if self._routers and self._workers and all(worker.facts.flags for worker in self._workers):
            targets = [worker.endpoint for worker in self._workers]
        return all(await asyncio.gather(*(self._flush(target, route) for target in targets)))

    async def token_counter(self) -> Callable[[str], Awaitable[int]] | None:
        """A function that counts the tokens of plain text on the server, if it has such a route."""
        behind_router = [w.endpoint for w in self._workers if self._routers and w.page.status]
        for endpoint in self._endpoints[:1] + behind_router[:1]:
            for route, key in (
                ("/tokenize", "content" if self._facts.kind == "llama.cpp" else "prompt"),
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
        model = {"model": self._facts.model} if self._facts.model else {}

        async def count(text: str) -> int:
            body = {**model, key: text, "add_special_tokens": False}
            reply = await self._fetcher.fetch(endpoint, route, body, _SLOW_TIMEOUT_S)
            answer = reply.json()
            if isinstance(tokens := answer.get("tokens"), list):
                return len(tokens)
            if isinstance(number := answer.get("count"), int):
                return number
            raise InputError(
                f"{endpoint.base}{route} gave no token count ({reply.problem}); give --tokenizer"
            )

        return count

    async def _flush(self, endpoint: Endpoint, route: str) -> bool:
        for _ in range(_FLUSH_ATTEMPTS):
            reply = await self._fetcher.fetch(endpoint, route, {}, _SLOW_TIMEOUT_S)
            # SGLang answers 400 while requests run, which a router passes on as 206.
            if reply.status not in (400, 206) and reply.json().get("success") is not False:
                return reply.status == 200
            await asyncio.sleep(_RETRY_S)
        return False

    async def _discover(self) -> ServerFacts:
        self._routers, self._workers, self._notes = [], [], []
        self._scraper = Scraper(self._fetcher)
        listings = [await check_ready(self._fetcher, endpoint) for endpoint in self._endpoints]
        fronts = [read.from_models(listing) for listing in listings]
        for endpoint, front in zip(self._endpoints, fronts, strict=True):
            listing = (await self._fetcher.fetch(endpoint, "/workers")).json()
            if isinstance(listing.get("workers"), list):
                await self._add_router(endpoint, read.objects(listing, "workers"), front)
            else:
                self._add_workers([await self._describe(endpoint, front)])
            if endpoint.proxy:
                self._notes.append(
                    f"{endpoint.base} is reached through a proxy, which may buffer streams; "
                    "set NO_PROXY to go direct"
                )
        await self._use_metrics_endpoints()
        return await self._summarize(fronts)

    async def _summarize(self, fronts: list[ServerFacts]) -> ServerFacts:
        facts = read.combine([w.facts for w in self._workers], [w.role for w in self._workers])
        # Requests go to the front, so its names for the model are the ones that work.
        front = read.combine(fronts, [None] * len(fronts))
        facts.model, facts.models = front.model or facts.model, front.models or facts.models
        facts.tokenizer = facts.tokenizer or front.tokenizer
        facts.context_tokens = facts.context_tokens or front.context_tokens
        if self._routers:
            facts.kind = "sglang-router"
            facts.workers = [worker.endpoint.base for worker in self._workers]
        if sample := await self.sample(0):
            readings = sample.sources.items()
            facts.metrics_sources = [{"url": url, "role": each.role} for url, each in readings]
            if facts.ranks is None and not sample.failed:
                facts.ranks = sum(len(each.ranks) for _, each in readings) or None
        facts.version = self.secrets.redact(facts.version)
        facts.notes = [self.secrets.scrub(note) for note in self._notes + facts.notes]
        if "://" in (facts.tokenizer or ""):
            facts.tokenizer = self.secrets.redact(facts.tokenizer)
        return facts

    def _add_workers(self, workers: list[_Backend]) -> None:
        known = {worker.endpoint.address for worker in self._workers}
        for worker in workers:
            if worker.endpoint.address not in known:
                self._workers.append(worker)
                self._scraper.roles[worker.source.name] = worker.role
                if worker.has_source:
                    self._scraper.sources.append(worker.source)
                else:
                    self._scraper.out_of_reach[worker.endpoint.base] = worker.page.problem

    async def _add_router(
        self, router: Endpoint, entries: list[dict[str, Any]], front: ServerFacts
    ) -> None:
        is_up = any(entry.get("is_healthy") is not False for entry in entries)
        if not is_up or (await self._fetcher.fetch(router, "/readiness")).status == 503:
            raise NotReadyError(f"the router at {router.base} has no healthy worker")
        self._routers.append(router)
        endpoints = []
        for entry in entries:
            url, role = read.text(entry, "url") or "", read.text(entry, "worker_type")
            self.secrets.add_url(url)
            if endpoint := worker_endpoint(url, router, self._metrics_endpoints):
                if entry.get("is_healthy") is False:  # it may recover and take a share of the load
                    self._notes.append(f"the router called its worker {endpoint.base} unhealthy")
                    if not (await self._fetcher.fetch(endpoint, "/v1/models")).status:
                        continue
                endpoints.append(replace(endpoint, role=role if role in ROLES else None))
            else:
                self._notes.append(f"the router's worker {url} has no HTTP address to ask")
                self._scraper.out_of_reach[self.secrets.scrub(url)] = "no HTTP address"
        endpoints = sorted(_distinct(endpoints), key=lambda endpoint: endpoint.base)
        workers = await asyncio.gather(*map(self._describe, endpoints))
        for worker in workers:
            if not worker.facts.flags:
                why = "did not give its flags" if worker.page.status else "is out of reach"
                self._notes.append(
                    f"the worker {worker.endpoint.base} {why}; if it needs the key or has "
                    "another address from here, name it with --metrics-url"
                )
        if not (workers and all(worker.source.route for worker in workers)):
            merged, _ = await find_source(self._fetcher, router, "/engine_metrics")
            if merged.route:
                self._scraper.sources.append(merged)
                self._scraper.out_of_reach.clear()
                self._scraper.roles |= {worker.endpoint.base: worker.role for worker in workers}
                self._workers += workers
                workers = []
        self._add_workers(workers)
        if not any(worker.facts.tokenizer for worker in self._workers):
            info = (await self._fetcher.fetch(router, "/get_model_info")).json()
            front.tokenizer = read.text(info, "tokenizer_path")

    async def _use_metrics_endpoints(self) -> None:
        """Sources that the user names take the place of those that were found."""
        named = []
        for endpoint in self._metrics_endpoints:
            server = replace(endpoint, base=endpoint.base.removesuffix("/metrics"))
            worker = await self._describe(server)
            if worker.source.route is None and server.base == endpoint.base and endpoint.path:
                worker.source, worker.page = await find_source(self._fetcher, endpoint, "")
            check_reply(endpoint, worker.page, "--metrics-url")
            if worker.has_source:
                named.append(worker)
            else:
                self._notes.append(
                    f"--metrics-url {endpoint.base} has no counters of SGLang, vLLM or "
                    f"llama.cpp ({worker.page.problem})"
                )
        if not named:
            return
        found = self._workers
        self._workers, self._scraper = [], Scraper(self._fetcher)
        self._add_workers(named)
        if sum(bool(w.facts.flags) for w in found) >= sum(bool(w.facts.flags) for w in named):
            self._workers = found

    async def _describe(self, endpoint: Endpoint, facts: ServerFacts | None = None) -> _Backend:
        async def get(route: str) -> dict[str, Any]:
            return (await self._fetcher.fetch(endpoint, route)).json()

        source, page = await find_source(self._fetcher, endpoint)
        if facts is None and page.failure in ("unreachable", "tls", "timeout"):
            return _Backend(endpoint, ServerFacts(), source, page, endpoint.role)
        facts = facts or read.from_models(await get("/v1/models"))
        if facts.kind == "vllm" or "\nvllm:" in page.text:
            facts.kind = "vllm"
            read.add_vllm(facts, await get("/version"), await get("/server_info"), page.text)
        elif facts.kind != "llama.cpp" and _is_sglang(
            info := await get("/server_info") or await get("/get_server_info")
        ):
            read.add_sglang(facts, info)
        elif "default_generation_settings" in (props := await get("/props")):
            read.add_llama(facts, props)
        facts.flags = self.secrets.redact(facts.flags)
        mode = facts.flags.get("disaggregation_mode")
        role = endpoint.role or (mode if mode in ROLES else None)
        return _Backend(endpoint, facts, source, page, role)


def _is_sglang(info: dict[str, Any]) -> bool:
    return any(key in info for key in ("version", "model_path", "tp_size", "simulated"))


def _distinct(endpoints: list[Endpoint]) -> list[Endpoint]:
    by_address: dict[object, Endpoint] = {}
    for endpoint in endpoints:
        by_address.setdefault(endpoint.address, endpoint)
    return list(by_address.values())
