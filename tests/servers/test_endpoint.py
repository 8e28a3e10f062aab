import pytest

from treeplay.errors import InputError
from treeplay.servers.endpoint import backend_endpoint, parse_endpoint

KEY = {"Authorization": "Bearer sk-of-the-user"}


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize("scheme", ["", "http://"])
@pytest.mark.parametrize("host", ["localhost", "[::1]"])
@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_every_spelling_reaches_the_route_with_one_v1(scheme, host, end):
    url = parse_endpoint(f"{scheme}{host}:8000{end}").url("/v1/models")
    assert str(url) == f"http://{host}:8000/v1/models"


def test_path_and_query_are_kept_and_credentials_become_a_header():
    endpoint = parse_endpoint("https://Aladdin:open%20sesame@gw.test/a%20b/v1?key=abc")
    assert str(endpoint.url("/v1/models")) == "https://gw.test/a%20b/v1/models?key=abc"
    assert endpoint.headers == {"Authorization": "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="}  # RFC 7617
    assert "sesame" not in repr(endpoint) and "abc" not in repr(endpoint)


@pytest.mark.parametrize(
    "text",
    ["", "ftp://h", "http://", "h:port", "h:99999", "h:0", "a b:80", "[::1", "me:12/hunter2@h"],
)
def test_a_bad_url_is_refused_without_repeating_it(text):
    with pytest.raises(InputError, match="http://HOST:PORT") as caught:
        parse_endpoint(text)
    assert "hunter2" not in str(caught.value)


def test_a_proxy_is_used_except_for_loopback_and_no_proxy(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", "near.test")
    assert parse_endpoint("far.test:80").proxy == "http://proxy.test:3128"
    for host in ("127.0.0.1", "localhost", "[::1]", "0.0.0.0", "near.test"):
        assert parse_endpoint(f"{host}:80").proxy is None


def test_a_ca_file_that_cannot_be_read_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="--ca-cert"):
        parse_endpoint("https://h.test", ca_file=str(tmp_path / "none.pem")).tls()


def test_a_fragment_names_the_role():
    assert parse_endpoint("h.test:80/metrics#prefill").role == "prefill"


@pytest.mark.parametrize(
    ("router", "listed", "base", "headers"),
    [
        ("http://a.test:1", "http://a.test:2@3", "http://a.test:2", KEY),
        ("http://a.test:1", "http://b.test:2", "http://b.test:2", {}),
        ("http://a.test:1", "http://127.0.0.1:2", "http://a.test:2", KEY),
        ("http://localhost:1", "http://0.0.0.0:2", "http://localhost:2", KEY),
        ("https://a.test:1", "http://a.test:2", "http://a.test:2", {}),
    ],
)
def test_a_worker_is_addressed_from_here_and_gets_the_key_only_on_the_routers_host(
    router, listed, base, headers
):
    worker = backend_endpoint(listed, parse_endpoint(router, KEY), [])
    assert (worker.base, worker.headers) == (base, headers)


@pytest.mark.parametrize("listed", ["grpc://b.test:2", "http://169.254.0.7:2", ""])
def test_a_worker_without_a_routable_http_address_is_not_asked(listed):
    assert backend_endpoint(listed, parse_endpoint("a.test:1"), []) is None
