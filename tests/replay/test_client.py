"""These tests send one request over a real socket."""

import asyncio
import socket
import time

import pytest
import uvloop

from tests.replay.scripted import Scripted
from tests.replay.wire import DONE, FINISH, ROLE, TEXT, delta, error, usage
from treeplay.replay.send.client import Client, ClientSetup, Exchange
from treeplay.replay.send.messages import Job
from treeplay.servers.endpoint import parse_endpoint

END = FINISH + usage(1, 3) + DONE
PROMPT = b'[{"role":"user","content":"hi"}]'


def send(url, timeout_s=20, prompt=PROMPT, cancel_after_s=None):
    async def exchange():
        client, reports = Client(ClientSetup([parse_endpoint(url)], None, "chat", timeout_s)), []
        job = Job(1, 0, {}, b'{"max_tokens":3,"messages":', prompt, 3)
        task = asyncio.create_task(Exchange(client, job, reports.append).run())
        if cancel_after_s:
            asyncio.get_running_loop().call_later(cancel_after_s, task.cancel)
        ending = await task
        await asyncio.sleep(0.05)
        client.close()
        raw_chunks = [
            report.raw_chunks[0] for report in [*reports, ending.progress] if report.chunks
        ]
        times = memoryview(b"".join(raw_chunks)).cast("q")
        return ending, [(at_ns - ending.progress.sent_ns) / 1e9 for at_ns in times]

    return uvloop.run(exchange())


def test_each_chunk_keeps_the_time_at_which_it_arrived():
    steps = [0.01, ROLE, 0.29, delta(reasoning="hm"), 0.6, TEXT, 0.3, TEXT, END]
    with Scripted(lambda call: call.stream(*steps)) as server:
        ending, times_s = send(server.url)
    assert ending.outcome == "ok"
    assert times_s == pytest.approx([0.3, 0.9, 1.2], abs=0.14)


async def drop(call):
    await call.stream(TEXT, TEXT, 0.05, end=False)
    call.writer.close()


async def hang_up(call):
    call.writer.close()


async def reply_with_another_protocol(call):
    call.writer.write(b"SSH-2.0-OpenSSH\r\n\r\n")


async def break_framing(call):
    await call.stream(TEXT, 0.05, end=False)
    call.writer.write(b"not a chunk\r\n")


async def only_ping(call):
    await call.stream(*[b": ping\n\n", 0.1] * 100)


async def stall(call):
    await call.stream(TEXT, end=False)
    await call.until_closed()


async def reject(call):
    call.reply(503, b'{"error": {"message": "The request queue is full."}}')


async def redirect(call):
    call.reply(307, headers="Location: /elsewhere\r\n")


@pytest.mark.parametrize(
    ("script", "cause", "message_part"),
    [
        (drop, "stream ended early", "after 2 chunks"),
        (hang_up, "connection lost", "disconnected"),
        (reply_with_another_protocol, "malformed stream", "not HTTP"),
        (lambda call: call.stream(TEXT, error("boom"), 30), "error event", "boom"),
        (lambda call: call.until_closed(), "timeout", "no first token in 1 s"),
        (only_ping, "timeout", "no first token"),
        (stall, "timeout", "no next token"),
        (reject, "HTTP 503", "queue is full"),
        (redirect, "HTTP 307", ""),
    ],
)
def test_a_fault_is_one_failure_and_is_never_retried(script, cause, message_part):
    with Scripted(script) as server:
        ending, _ = send(server.url, timeout_s=1)
    assert (ending.outcome, ending.cause, len(server.calls)) == ("failed", cause, 1)
    assert message_part in ending.message


def test_broken_chunk_framing_is_a_failure():
    with Scripted(break_framing) as server:
        assert send(server.url, timeout_s=2)[0].outcome == "failed"


def test_a_stalled_upload_times_out():
    with socket.create_server(("127.0.0.1", 0)) as never_read:
        url = f"127.0.0.1:{never_read.getsockname()[1]}"
        ending, _ = send(url, timeout_s=0.5, prompt=b'"' + b"x" * 50_000_000 + b'"')
    assert ending.cause == "timeout"


def test_the_timeout_is_on_silence_and_not_on_length():
    with Scripted(lambda call: call.stream(*[TEXT, 0.2] * 10, END)) as server:
        assert send(server.url, timeout_s=1)[0].message is None


def test_a_stream_held_open_after_done_is_a_success():
    with Scripted(lambda call: call.stream(TEXT, END, 30)) as server:
        assert send(server.url)[0].outcome == "ok"


def test_a_stream_may_end_with_its_connection():
    async def script(call):
        call.writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + TEXT + FINISH + usage(1, 3))
        call.writer.close()

    with Scripted(script) as server:
        ending, _ = send(server.url)
    assert (ending.outcome, ending.progress.output_tokens) == ("ok", 3)


def test_a_chunk_that_holds_what_looks_like_chunks_is_not_taken_apart():
    def framed(data):
        return b"%x\r\n%s\r\n" % (len(data), data)

    async def script(call):
        await call.stream(TEXT, 0.05, TEXT, 0.05, end=False)
        inner = framed(b"\n" + TEXT)
        for piece in (
            b"%x\r\n" % (2 * len(inner)),
            inner,
            inner,
            b"\r\n" + framed(END) + framed(b""),
        ):
            call.writer.write(piece)
            await asyncio.sleep(0.05)

    with Scripted(script) as server:
        ending, times_s = send(server.url)
    assert (ending.outcome, len(times_s)) == ("ok", 4)


def test_a_large_event_passes_whole():
    with Scripted(lambda call: call.stream(delta(content="x" * 15_000_000), END)) as server:
        ending, _ = send(server.url)
    assert (ending.outcome, ending.progress.text_chars) == ("ok", 15_000_000)


def test_cancelling_keeps_the_chunks_so_far_and_closes_the_connection():
    closed_at = []

    async def script(call):
        await stall(call)
        closed_at.append(time.monotonic_ns())

    with Scripted(script) as server:
        ending, times_s = send(server.url, cancel_after_s=0.3)
        assert (ending.outcome, len(times_s), len(closed_at)) == ("cancelled", 1, 1)


def test_an_exception_while_handling_a_reply_is_one_failure(monkeypatch):
    monkeypatch.setattr("treeplay.wire.reply.Reply.add_output", lambda *_: 1 / 0)
    with Scripted(lambda call: call.stream(ROLE, 0.05, TEXT, 0.6, END)) as server:
        ending, _ = send(server.url, timeout_s=3)
    assert (ending.outcome, ending.cause) == ("failed", "client error")
