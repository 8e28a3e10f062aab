"""Describe how to reach a server: its address, credentials, proxy and TLS settings."""

import base64
import ipaddress
import re
import ssl
from dataclasses import dataclass, field, replace

from yarl import URL

from treeplay.errors import InputError
from treeplay.settings import Credentials, Settings
from treeplay.store.sample import ROLES
from treeplay.wire.apis import APIS

_API_SUFFIXES = (*(api.route for api in APIS.values()), "/v1")
_OTHER_ROUTES = tuple(api.route.removeprefix("/v1") for api in APIS.values())
_THIS_HOST = ("127.0.0.1", "::1", "0.0.0.0", "::")


@dataclass(frozen=True, slots=True)
class Endpoint:
    """An endpoint is a server's base URL with all that is needed to send it a request.

    A request to it must never follow a redirect, which could carry its headers to another host.
    """

    base: str  # safe to show, since it has no credentials or query; it has no trailing /v1 either
    query: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    proxy: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    role: str | None = None  # "prefill" or "decode", written as URL#prefill
    api_route: str | None = None  # where requests go, on a server whose routes are not under /v1

    @property
    def path(self) -> str:
        return self.url().raw_path.rstrip("/")

    @property
    def address(self) -> tuple[str, int | None, str]:
        """Return a key that is equal for two spellings of one server's URL."""
        url = self.url()
        host = "localhost" if url.host in _THIS_HOST else url.host or ""
        return host, url.port, self.path.removesuffix("/metrics")

    def url(self, route: str = "") -> URL:
        if self.api_route is not None:
            route = route.removeprefix("/v1")
        if self.query:
            separator = "&" if "?" in route else "?"
            route += separator + self.query
        return URL(self.base + route, encoded=True)

    def route_for(self, default_route: str) -> str:
        return default_route if self.api_route is None else self.api_route

    def tls(self) -> ssl.SSLContext | bool:
        """Return the value for aiohttp's `ssl`. Building a context is slow, so keep the result."""
        if self.ca_file is None:
            return True
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise InputError(f"--ca-cert {self.ca_file}: {error}; give a PEM file") from None


def parse_endpoint(
    text: str, headers: dict[str, str] | None = None, ca_file: str | None = None
) -> Endpoint:
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        is_usable = url.scheme in ("http", "https") and bool(url.host) and bool(url.port)
        # An unescaped /, ? or # in a password ends the host early, and the rest of the password
        # would be shown as part of the URL.
        is_usable = (
            is_usable and " " not in str(url.host) and "@" not in url.raw_path + url.raw_fragment
        )
    except ValueError:
        is_usable = False
    if not is_usable:
        # The message does not repeat the text, which may hold a password.
        raise InputError(
            "a URL could not be read; write it as http://HOST:PORT, and percent-encode a password"
        )
    headers = dict(headers or {})
    has_credentials = url.user is not None or url.password is not None
    if has_credentials and not any(name.lower() == "authorization" for name in headers):
        pair = f"{url.user or ''}:{url.password or ''}".encode()
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    path = url.raw_path.rstrip("/")
    path = next(
        (path.removesuffix(suffix) for suffix in _API_SUFFIXES if path.endswith(suffix)), path
    )
    route = next((suffix for suffix in _OTHER_ROUTES if path.endswith(suffix)), None)
    role = url.fragment if url.fragment in ROLES else None
    base = f"{url.origin()}{path.removesuffix(route or '')}"
    return Endpoint(base, url.raw_query_string, headers, _proxy(url), ca_file, role, route)


def endpoints_of(urls: tuple[str, ...], settings: Settings, keys: Credentials) -> list[Endpoint]:
    """Return the endpoints with the headers that the API needs, unless the user gave them."""
    api = APIS[settings.api]
    ours = dict(api.headers)
    if keys.api_key:
        ours["Authorization"] = f"Bearer {keys.api_key}"
        if api.key_header:
            ours[api.key_header] = keys.api_key
    given = set(map(str.lower, keys.header))
    headers = keys.header | {name: ours[name] for name in ours if name.lower() not in given}
    for url in urls:
        _check_route(url, settings.api)
    return [parse_endpoint(url, headers, settings.ca_cert) for url in urls]


def _check_route(url: str, api_name: str) -> None:
    """Refuse a URL that ends in the route of an API with other replies than `--api` has."""
    path = re.split("[?#]", url.strip())[0].rstrip("/")
    for name, api in APIS.items():
        is_named = path.endswith(api.route.removeprefix("/v1")) and not path.endswith(f"//{name}")
        if is_named and api.reply is not APIS[api_name].reply:
            raise InputError(
                f"a URL ends in the route of --api {name}, but requests would be sent as --api "
                f"{api_name}; give --api {name}, or leave the route out of the URL"
            )


def backend_endpoint(text: str, router: Endpoint, named: list[Endpoint]) -> Endpoint | None:
    """Return how to reach a backend that a router lists, or None if it must not be contacted.

    A router may list any host, so the user's credentials go only to hosts that the user named.
    Credentials that were given for an https router never cross the network unencrypted.
    """
    try:
        # With --dp-aware each rank is listed as URL@RANK.
        backend = parse_endpoint(re.sub(r"@\d+$", "", text), ca_file=router.ca_file)
    except InputError:
        return None
    url, router_url = backend.url(), router.url()
    host, router_host = url.host or "", router_url.host or ""
    if _is_loopback(host) and (not _is_loopback(router_host) or host in ("0.0.0.0", "::")):
        # A loopback address in the router's list means the router's own machine.
        url = url.with_host(router_host)
        backend = parse_endpoint(str(url), backend.headers, router.ca_file)
    elif _is_link_local(host):  # clouds serve a machine's own credentials at such addresses
        return None
    for endpoint in named:
        if endpoint.address == backend.address:
            return replace(endpoint, base=endpoint.base.removesuffix("/metrics"))
    is_safe_for_credentials = url.scheme in ("https", router_url.scheme) or _is_loopback(
        router_host
    )
    if backend.address[0] == router.address[0] and is_safe_for_credentials:
        return replace(backend, headers=router.headers | backend.headers)
    return backend


def _is_link_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_link_local
    except ValueError:
        return False


def _proxy(url: URL) -> str | None:
    host = url.host or ""
    if _is_loopback(host):
        return None
    import urllib.request  # It is slow to import, and the workers, which load this module, skip it.

    if urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    if proxy is None or "://" in proxy:
        return proxy
    return f"http://{proxy}"


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
