"""Test the proxy between bare sockets."""

import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
import threading
import time

import psutil
import pytest

from benchmarks.round_trip import round_trip
from tests.record.launch import recorder
from tests.sim.launch import simulator
from tests.support import CAPTURES, EXAMPLE, treeplay
from treeplay.record.upstream import parse_upstream

BODY = json.dumps(
    {"model": "m", "messages": [{"role": "user", "content": "Why? " * 90_000}]}
).encode()
HEADERS = b"authorization: Bearer k\r\nX-Odd:  a,  b\r\nx-odd: c\r\n"
STREAM = (CAPTURES / "sglang/messages_stream.body").read_bytes()
HEAD = b"HTTP/1.1 200 Fine\r\nx-b: 1\r\nSet-Cookie: a\r\nTransfer-Encoding: chunked\r\n\r\n"


def request(host=b"proxy", target=b"/v1/messages?beta=true", body=BODY, method=b"POST"):
    head = b"%s %s HTTP/1.1\r\nHost: %s\r\n%s" % (method, target, host, HEADERS)
    return head.replace(b":  ", b": ") + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


FULL_RESPONSE = HEAD + chunk(STREAM) + chunk(b"")


def receive(connection, size):
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data


class Pair:
    """The test holds both the client's and the upstream's socket, and controls every byte."""

    def __init__(self, listener, proxy):
        self.proxy, self._listener = proxy, listener
        self.host = b"127.0.0.1:%d" % listener.getsockname()[1]
        self._open = contextlib.ExitStack()

    def send_request(self, sent=None, expected=None, tls=None):
        client = self._open.enter_context(
            socket.create_connection(("127.0.0.1", self.proxy.port), 30)
        )
        threading.Thread(target=client.sendall, args=[sent or request()], daemon=True).start()
        server = self._listener.accept()[0]
        server.settimeout(30)
        server = self._open.enter_context(
            tls.wrap_socket(server, server_side=True) if tls else server
        )
        expected = expected or request(self.host)
        assert receive(server, len(expected)) == expected
        return client, server

    def exchange(self, response=FULL_RESPONSE):
        client, server = self.send_request()
        assert_relayed(server, client, response)
        return client, server


def assert_relayed(sender, receiver, data):
    threading.Thread(target=sender.sendall, args=[data], daemon=True).start()
    assert receive(receiver, len(data)) == data


@pytest.fixture
def out(tmp_path):
    return tmp_path / "recording.jsonl"


@contextlib.contextmanager
def proxied(out, *flags, scheme="http", **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        with recorder(
            f"{scheme}://127.0.0.1:{listener.getsockname()[1]}", out, *flags, **options
        ) as proxy:
            pair = Pair(listener, proxy)
            with pair._open:
                yield pair


def lines_in(path, count):
    deadline = time.monotonic() + 30
    while path.read_bytes().count(b"\n") < count and time.monotonic() < deadline:
        time.sleep(0.02)
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_byte_passes_unchanged_before_the_next_is_sent(out):
    with proxied(out) as pair:
        assert [
            connection.laddr.ip for connection in psutil.Process(pair.proxy.pid).net_connections()
        ] == ["127.0.0.1"]
        client, server = pair.send_request()
        for piece in (
            HEAD[:9],
            HEAD[9:],
            chunk(STREAM[:99]),
            chunk(STREAM[99:])[:7],
            chunk(STREAM[99:])[7:],
            chunk(b""),
        ):
            assert_relayed(server, client, piece)
        # The same connection then carries an unrecorded request, and one with a chunked body.
        client.sendall(request(method=b"HEAD", target=b"/", body=b""))
        assert server.recv(999) == request(pair.host, b"/", b"", b"HEAD")
        assert_relayed(server, client, b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
        head = (
            b"POST /v1/messages HTTP/1.1\r\nHost: %s\r\nTransfer-Encoding: chunked\r\n\r\n"
            % pair.host
        )
        for piece in (
            head,
            chunk(b'{"messages":[{"role":'),
            chunk(b'"user","content":"a"}]}'),
            chunk(b""),
        ):
            assert_relayed(client, server, piece)
        assert_relayed(server, client, FULL_RESPONSE)
    assert [(line["prompt_tokens"], line["api"]) for line in lines_in(out, 2)] == [
        (32, "messages")
    ] * 2
    assert (pair.proxy.returncode, out.stat().st_mode & 0o777) == (0, 0o600)


def test_the_upstreams_errors_redirects_and_breaks_pass_through(out):
    with proxied(out) as pair:
        pair.exchange(b"HTTP/1.1 429 Slow\r\nRetry-After: 3\r\nContent-Length: 2\r\n\r\n{}")
        pair.exchange(b"HTTP/1.1 307 There\r\nLocation: /else\r\nContent-Length: 0\r\n\r\n")
        pair.exchange(b"no HTTP at all")
        client, server = pair.exchange(HEAD + chunk(STREAM[:300]))
        server.close()
        assert client.recv(9) == b""
        client, server = pair.exchange(HEAD + chunk(STREAM[:300]))
        client.close()
        assert server.recv(9) == b""  # so the upstream stops generating
        server.close()
    found = [(line.get("status"), line["failed"]) for line in lines_in(out, 5)]
    assert found == [(429, True), (307, True), (None, True), (200, True), (200, True)]


def test_an_upstream_that_is_down_gives_502_and_a_request_for_another_host_400(out):
    with socket.socket() as not_listening, socket.create_server(("127.0.0.1", 0)) as other:
        not_listening.bind(("127.0.0.1", 0))
        elsewhere = b"127.0.0.1:%d" % other.getsockname()[1]
        expected_statuses = {
            request(): b"502",
            request(target=b"http://%s/v1/messages" % elsewhere, body=b""): b"400",
            request(target=elsewhere, body=b"", method=b"CONNECT"): b"400",
        }
        with recorder(f"127.0.0.1:{not_listening.getsockname()[1]}", out) as proxy:
            for data, status in expected_statuses.items():
                with socket.create_connection(("127.0.0.1", proxy.port), 30) as client:
                    client.sendall(data)
                    head, _, body = receive(client, 9999).partition(b"\r\n\r\n")
                assert (
                    head.split()[1] == status
                    and "treeplay record" in json.loads(body)["error"]["message"]
                )
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


def test_a_websocket_is_relayed_with_a_warning_that_it_is_not_recorded(out):
    with proxied(out) as pair:
        upgrade = b"GET /v1/responses HTTP/1.1\r\nHost: %s\r\n" % pair.host
        upgrade += b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        client, server = pair.send_request(upgrade, upgrade)
        assert_relayed(server, client, b"HTTP/1.1 426 No\r\nContent-Length: 0\r\n\r\n")
        client.sendall(upgrade.replace(pair.host, b"proxy"))  # after a refusal, it is HTTP again
        assert receive(server, len(upgrade)) == upgrade
        assert_relayed(server, client, b"HTTP/1.1 101 Switching Protocols\r\n\r\n\x81\x01a")
        assert_relayed(client, server, b"\x81\x01b")
    assert "not recorded" in pair.proxy.noted


def test_an_offer_of_http2_is_not_passed_on_and_the_request_is_recorded(out):
    offer = (
        b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\nContent-L"
    )
    with proxied(out) as pair:
        client, server = pair.send_request(request().replace(b"Content-L", offer))
        assert_relayed(server, client, FULL_RESPONSE)
    assert lines_in(out, 1)[0]["prompt_tokens"] == 32


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, "a full disk"])
def test_requests_are_relayed_even_if_the_writer_fails(out, fault):
    with proxied("/dev/full" if fault == "a full disk" else out) as pair:
        [writer] = psutil.Process(pair.proxy.pid).children()
        if fault != "a full disk":
            writer.send_signal(fault)
        for _ in range(4):
            pair.exchange()
        if fault == signal.SIGSTOP:
            writer.send_signal(signal.SIGCONT)
    if fault == signal.SIGSTOP:
        assert (pair.proxy.returncode, len(lines_in(out, 4))) == (0, 4)
    else:
        assert pair.proxy.returncode == 1 and "4 more passed unrecorded" in pair.proxy.printed
        assert "requests are still forwarded" in pair.proxy.noted


def test_a_kill_loses_only_what_is_in_flight_and_a_restart_adds_to_the_file(out):
    with proxied(out, start_new_session=True) as pair:
        [writer] = psutil.Process(pair.proxy.pid).children()
        writer.suspend()  # the writer must catch up however far behind it is
        pair.exchange(HEAD + chunk(STREAM[:300]))
        for _ in range(8):
            client, server = pair.exchange()
        client.sendall(probe := request(pair.host, b"/", b"", b"GET"))
        assert receive(server, len(probe)) == probe  # so the proxy is done with the request before
        os.killpg(pair.proxy.pid, signal.SIGKILL)
        writer.resume()
    assert len(lines_in(out, 8)) == 8
    psutil.wait_procs([writer], 3)
    with proxied(out) as pair:
        pair.exchange()
    found = json.loads(treeplay("inspect", out, "--json").stdout)
    assert (found["requests"], [problem["reason"] for problem in found["problems"]]) == (
        9,
        ["note"],
    )


def test_a_signal_lets_a_request_in_flight_end(out):
    with proxied(out) as pair:
        client, server = pair.exchange(HEAD + chunk(STREAM[:300]))
        pair.proxy.send_signal(signal.SIGINT)
        while "waiting up to 30 s for 1 in flight" not in pair.proxy.stderr.readline():
            assert pair.proxy.poll() is None
        assert_relayed(server, client, chunk(STREAM[300:]) + chunk(b""))
        pair.proxy.wait(30)
    assert lines_in(out, 1)[0]["completion_tokens"] == 4


def test_an_upstream_behind_tls_is_verified(out, tmp_path):
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *more], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    with proxied(out, "--ca-cert", certificate, scheme="https") as pair:
        client, server = pair.send_request(tls=tls)
        assert_relayed(server, client, FULL_RESPONSE)
    with proxied(out, scheme="https") as pair, pytest.raises(OSError):
        pair.send_request(tls=tls)
    assert lines_in(out, 1)[0]["status"] == 200


@pytest.mark.parametrize(
    ("upstream", "requested", "forwarded"),
    [
        ("h:1", "/v1/messages", "/v1/messages"),
        ("h:1/v1/", "/v1/messages", "/v1/messages"),
        ("h:1/v1", "/chat/completions", "/v1/chat/completions"),
        ("h:1/api/v1/chat/completions", "/v1/chat/completions", "/api/v1/chat/completions"),
        ("h:1/anthropic", "/v1/messages?beta=true", "/anthropic/v1/messages?beta=true"),
    ],
)
def test_v1_may_be_in_the_upstream_url_or_the_request_or_both(upstream, requested, forwarded):
    assert parse_upstream(upstream, None).target(requested.encode()) == forwarded.encode()


def test_an_unusable_file_or_address_is_refused_and_the_file_is_unchanged(out, tmp_path):
    def refusal(*flags, upstream="127.0.0.1:9", to=out):
        done = treeplay("record", "--upstream", upstream, "--port", 0, "--out", to, *flags)
        assert done.returncode == 2
        return done.stderr

    (notes := tmp_path / "notes").write_text("mine")
    assert "is not a recording" in refusal(to=notes) and notes.read_text() == "mine"
    assert "hunter2" not in refusal(upstream="http://ann:hunter2@127.0.0.1:9")
    with proxied(out) as pair:
        pair.exchange()
        assert "is being recorded to" in refusal()
        assert "change --port" in refusal("--port", pair.proxy.port)
    assert "recorded without --keep-text" in refusal("--keep-text")


@pytest.mark.slow
def test_sessions_with_subagents_make_the_round_trip_on_the_simulator(tmp_path):
    sessions = [json.loads(line) for line in EXAMPLE.read_text().splitlines()[:4]]
    with simulator("--instant", "--dp-size", 1) as url:
        first, second = round_trip(sessions, url, tmp_path, ["--max-output", 20])
    assert (first.outputs, first.shapes) == (second.outputs, second.shapes)
    assert any(children for _, children in first.shapes)
    assert second.result["prefix_hit"]["rate"] == pytest.approx(
        first.result["prefix_hit"]["rate"], abs=0.02
    )
