"""The one server that the proxy forwards to."""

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
    prefix: bytes
    tls: ssl.SSLContext | None

    def target(self, asked: bytes) -> bytes:
        """Agents differ on whether a base URL ends in /v1, so it may stand on either side."""
        if asked.startswith(self.prefix + b"/"):
            return asked
        is_doubled = self.prefix.endswith(b"/v1") and asked.startswith(b"/v1/")
        return (self.prefix.removesuffix(b"/v1") if is_doubled else self.prefix) + asked


def parse_upstream(text: str, ca_file: str | None) -> Upstream:
    endpoint = parse_endpoint(text, ca_file=ca_file)
    if endpoint.headers or endpoint.query:
        raise InputError("--upstream takes no password and no query; give keys to the agent")
    url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
    prefix = url.raw_path.rstrip("/")
    prefix = next((prefix.removesuffix(r) for r in _ROUTES if prefix.endswith(r)), prefix)
    tls = endpoint.tls() if url.scheme == "https" else None
    return Upstream(
        url=f"{url.origin()}{prefix}",
        host=url.raw_host or "",
        port=url.port or 0,
        authority=(url.host_port_subcomponent or "").encode(),
        prefix=prefix.encode(),
        tls=ssl.create_default_context() if tls is True else tls or None,
    )
