"""These tests check headers, connection reuse, TLS and proxies. Everything listens on loopback."""

import asyncio
import contextlib
import shutil
import socket
import ssl
import subprocess
from dataclasses import replace

import aiohttp
import pytest
import uvloop

from tests.replay.scripted import Scripted
from tests.replay.tls_front import copy
from tests.support import need
from treeplay.replay.send.client import Client, ClientSetup, Exchange
from treeplay.replay.send.messages import Job
from treeplay.servers.endpoint import parse_endpoint

JOB = Job(1, 0, {"X-Request-ID": "r-1"}, b'{"max_tokens":3,"prompt":', b'"hi"', 3)


async def send(endpoint, pauses_s=(0,), reuses=True, job=JOB):
    client, endings = Client(ClientSetup([endpoint], None, "completions", 5, 64, reuses)), []
    for pause_s in pauses_s:
        await asyncio.sleep(pause_s)
        endings.append(await asyncio.create_task(Exchange(client, job, lambda _: None).run()))
    client.close()
    return endings


def causes(endpoint, *args, **options):
    return [ending.cause for ending in uvloop.run(send(endpoint, *args, **options))]


@contextlib.asynccontextmanager
async def listening(serve, tls=None):
    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Return a server's TLS context, and the path of its self-signed certificate."""
    need(shutil.which("openssl"), "openssl")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(f"{command} {options}".split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return tls, str(folder / "cert.pem")


@pytest.mark.parametrize("reuses", [True, False])
@pytest.mark.parametrize("is_proxied", [True, False])
@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"user-agent": "mine", "X-Note": "café", "accept": "text/event-stream", "host": "other"},
        {"Connection": "close", "content-type": "text/plain", "x-request-id": "mine"},
    ],
)
def test_the_head_is_the_one_that_aiohttp_writes(headers, is_proxied, reuses):
    heads = []

    async def serve(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        await reader.readuntil(b"}")
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    async def send_with_both_clients():
        async with listening(serve) as address:
            endpoint = parse_endpoint(f"{address}/a%20b?key=1", headers)
            endpoint = replace(
                endpoint, proxy=f"http://me:p%40ss@{address}" if is_proxied else None
            )
            await send(endpoint, reuses=reuses)
            async with aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(force_close=not reuses),
                headers={"Accept-Encoding": "identity", "User-Agent": "treeplay"},
            ) as session:
                await session.post(
                    endpoint.url("/v1/completions"),
                    data=aiohttp.BytesPayload(
                        JOB.fields + JOB.prompt + b"}", content_type="application/json"
                    ),
                    headers=JOB.headers | headers,
                    proxy=endpoint.proxy,
                )

    uvloop.run(send_with_both_clients())
    assert heads[0] == heads[1]


@pytest.mark.parametrize(("reuses", "connections"), [(True, 2), (False, 3)])
def test_a_connection_is_used_again_only_soon_after(reuses, connections):
    with Scripted() as server:
        assert causes(parse_endpoint(server.url), [0, 0, 0.6], reuses) == [None] * 3
    assert len({call.writer for call in server.calls}) == connections


def test_an_idle_connection_that_the_server_closed_is_passed_over():
    with Scripted(idle_s=0.05) as server:
        assert causes(parse_endpoint(server.url), [0, 0.2]) == [None] * 2


def test_a_connection_with_an_unfinished_upload_is_not_used_again():
    writers = []

    async def reject_early(reader, writer):
        writers.append(writer)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")

    async def upload():
        job = Job(1, 0, {}, JOB.fields, b'"%s"' % (b"x" * 30_000_000), 3)
        async with listening(reject_early) as address:
            endings = await send(parse_endpoint(address), [0, 0], job=job)
            for writer in writers:
                writer.close()
        return [ending.cause for ending in endings]

    assert (uvloop.run(upload()), len(writers)) == (["HTTP 413"] * 2, 2)


def test_a_closed_port_cannot_be_connected_to():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        [ending] = uvloop.run(send(parse_endpoint(address)))
    assert (ending.cause, address in ending.message) == ("cannot connect", True)


def test_the_addresses_of_a_name_take_turns_and_a_dead_one_is_passed_over(monkeypatch):
    async def resolve(_, host, port, **__):
        ports = (first.port, dead.getsockname()[1], second.port) if host == "localhost" else [port]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port)) for port in ports]

    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", resolve)
    with Scripted() as first, Scripted() as second, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        assert (
            causes(parse_endpoint(f"localhost:{first.port}"), [0] * 3, reuses=False) == [None] * 3
        )
    assert (len(first.calls), len(second.calls)) == (1, 2)


def test_a_certificate_must_be_trusted_and_name_the_host(certificate):
    tls, ca_file = certificate
    with Scripted(tls=tls) as server:
        [refused] = uvloop.run(send(parse_endpoint(server.url)))
        misnamed = parse_endpoint(f"https://localhost:{server.port}", ca_file=ca_file)
        assert (causes(misnamed), server.calls) == (["TLS error"], [])
        assert causes(parse_endpoint(server.url, ca_file=ca_file), [0, 0]) == [None] * 2
    assert (refused.cause, "--ca-cert" in refused.message) == ("TLS error", True)
    assert len({call.writer for call in server.calls}) == 1


@pytest.mark.parametrize(
    ("scheme", "answer", "cause"),
    [
        ("http", b"HTTP/1.1 200 Connection established\r\n\r\n", None),
        ("https", b"HTTP/1.1 200 Connection established\r\n\r\n", None),
        ("http", b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n", "cannot connect"),
        ("http", b"", "cannot connect"),
    ],
)
def test_tls_goes_through_a_proxys_tunnel_and_each_keeps_its_secret(
    certificate, scheme, answer, cause
):
    (tls, ca_file), heads = certificate, []

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(answer)
        if cause:
            return writer.close()
        replies, onward = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy(reader, onward), copy(replies, writer))

    async def through_proxy():
        endpoint = parse_endpoint(server.url, {"Authorization": "Bearer key"}, ca_file)
        async with listening(tunnel, tls if scheme == "https" else None) as address:
            return await send(replace(endpoint, proxy=f"{scheme}://me:pw@{address}"))

    with Scripted(tls=tls) as server:
        assert uvloop.run(through_proxy())[0].cause == cause
    address = f"127.0.0.1:{server.port}"
    assert heads[0].decode().split("\r\n") == [
        *(f"CONNECT {address} HTTP/1.1", f"Host: {address}"),
        *("Proxy-Authorization: Basic bWU6cHc=", "", ""),
    ]
    seen = [(call.target, "proxy-authorization" in call.headers) for call in server.calls]
    assert seen == ([] if cause else [("/v1/completions", False)])
