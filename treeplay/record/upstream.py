"""Parse `--upstream`, the one server that the proxy forwards to."""

import ssl
from dataclasses import dataclass

from yarl import URL

from treeplay.errors import InputError
from treeplay.servers.endpoint import parse_endpoint

_ROUTES = ("/chat/completions", "/completions", "/messages", "/responses")


@dataclass(frozen=True)
class Upstream:
    url: str
    host: str
    port: int
    authority: bytes  # for the Host header
    prefix: bytes  # the base URL's path, without an API route
    tls: ssl.SSLContext | None

    def target(self, requested: bytes) -> bytes:
        """Return the upstream's path for a requested path.

        Agents differ on whether a base URL ends in /v1, so either side or both may have it.
        """
        if requested.startswith(self.prefix + b"/"):
            return requested
        is_doubled = self.prefix.endswith(b"/v1") and requested.startswith(b"/v1/")
        return (self.prefix.removesuffix(b"/v1") if is_doubled else self.prefix) + requested


def parse_upstream(text: str, ca_file: str | None) -> Upstream:
    endpoint = parse_endpoint(text, ca_file=ca_file)
    if endpoint.headers or endpoint.query:
        raise InputError("--upstream takes no password and no query; set API keys in the agent")
    url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
    prefix = url.raw_path.rstrip("/")
    for route in _ROUTES:
        if prefix.endswith(route):
            prefix = prefix.removesuffix(route)
            break
    tls = endpoint.tls() if url.scheme == "https" else None
    if tls is True:
        tls = ssl.create_default_context()
    return Upstream(
        url=f"{url.origin()}{prefix}",
        host=url.raw_host or "",
        port=url.port or 0,
        authority=(url.host_port_subcomponent or "").encode(),
        prefix=prefix.encode(),
        tls=tls or None,
    )
