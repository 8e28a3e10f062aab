"""Check that a server can take load, and is not loading, absent or at another address."""

from dataclasses import replace
from typing import Any

from treeplay.errors import InputError
from treeplay.servers.dialects import dialect_of
from treeplay.servers.discovery.facts import facts_from_models
from treeplay.servers.endpoint import Endpoint
from treeplay.servers.fetch import Fetcher, Page
from treeplay.servers.redaction.text import redact_text

_CHAT_ROUTE = "/v1/chat/completions"
_UNAUTHORIZED = (401, 403)
_UNAVAILABLE = (502, 503, 504)


class NotReadyError(InputError):
    """The server cannot take load yet, but waiting may help."""


async def check_ready(
    fetcher: Fetcher, endpoint: Endpoint, usual_route: str = _CHAT_ROUTE
) -> tuple[Endpoint, dict[str, Any]]:
    """Return the endpoint that takes requests, and the server's list of models if it has one.

    The check makes the server generate nothing.
    """
    candidates = [endpoint]
    # The path may be a client's base URL, or the API route itself.
    if endpoint.path and endpoint.api_route is None:
        routes = (usual_route.removeprefix("/v1"), "")
        candidates += [replace(endpoint, api_route=route) for route in routes]
    for candidate in candidates:
        if (listing := await _list_models(fetcher, candidate, usual_route)) is not None:
            return candidate, listing
    raise InputError(
        f"{endpoint.base} is not an OpenAI-compatible server: it has neither /v1/models nor "
        f"{endpoint.route_for(usual_route)}; check the port and path of --url"
    )


async def _list_models(
    fetcher: Fetcher, endpoint: Endpoint, usual_route: str
) -> dict[str, Any] | None:
    """Return the reply of /v1/models, which may be empty, or None if there is no API here."""
    api_route = endpoint.route_for(usual_route)
    models = await fetcher.fetch(endpoint, "/v1/models")
    if models.status in _UNAUTHORIZED:  # a gateway's key may be valid only for requests
        reply = await fetcher.fetch(endpoint, api_route, body={})
        if reply.status in (400, 422):
            return {}
    check_reply(endpoint, models, "--url")
    # Llama.cpp lists its models without a key, but needs one for the chat route.
    reply = await fetcher.fetch(endpoint, api_route)
    if reply.status == 401:
        check_reply(endpoint, reply, "--url")
    if route := dialect_of(facts_from_models(models.json()).kind).ready_route:
        ready = await fetcher.fetch(endpoint, route)
        if ready.status in (404, 405):  # older releases lack that route
            ready = await fetcher.fetch(endpoint, "/health")
        if ready.status == 503:
            check_reply(endpoint, ready, "--url")
    if "data" in models.json() or reply.status == 405:
        return models.json()
    # The API's route rejects an empty request as malformed, where an unknown route answers 404.
    reply = await fetcher.fetch(endpoint, api_route, body={})
    if reply.status:
        check_reply(endpoint, reply, "--url")
    is_html = reply.status == 200 and reply.text.lstrip()[:1] == "<"
    return None if is_html or reply.status in (404, 405, 501) else {}


def check_reply(endpoint: Endpoint, reply: Page, flag: str) -> None:
    """Raise an InputError if the reply is one that a usable server gives on no route."""
    where = endpoint.base + (" (through a proxy)" if endpoint.proxy else "")
    if reply.failure == "tls":
        raise InputError(
            f"TLS with {where} failed: {reply.text}; give a private CA with --ca-cert, "
            "or write http:// if the server has no TLS"
        )
    if reply.failure == "broken":
        raise NotReadyError(f"{where} gave {reply.text}; check the scheme and port of {flag}")
    if reply.failure:
        raise NotReadyError(f"no server at {where}: {reply.text}; start it, or correct {flag}")
    if reply.status in _UNAVAILABLE:
        excerpt = redact_text(" ".join(reply.text.split()[:30]))
        if len(excerpt) >= 500:
            excerpt = ""
        raise NotReadyError(f"{where} is not ready: {reply.problem} {excerpt}".rstrip())
    if reply.status in _UNAUTHORIZED:
        raise InputError(
            f"{where} refused the credentials ({reply.problem}); "
            "give its key with --api-key or OPENAI_API_KEY (ANTHROPIC_API_KEY for --api messages)"
        )
    if reply.status == 407:
        raise InputError(
            f"the proxy for {endpoint.base} needs a password; "
            "add it to the proxy's URL, or set NO_PROXY"
        )
    if 300 <= reply.status < 400:
        raise InputError(
            f"{where} redirects to {reply.location or 'another address'}; a redirect could take "
            f"credentials to another host, so give the final address as {flag}"
        )
