import gzip
import zlib

import pytest

from tests.replay.wire import DONE, FINISH, TEXT, usage
from treeplay.traces.read.compression import zstd
from treeplay.wire.http import HttpResponse
from treeplay.wire.openai import OpenAiReply

END = FINISH + usage(1, 2) + DONE
BODY = TEXT + TEXT + END
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def chunks(*pieces):
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)


def sized(body, headers=b""):
    return OK + headers + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def encoded(name, body):
    return sized(body, b"Content-Encoding: %s\r\n" % name)


def read(*reads):
    response = HttpResponse(OpenAiReply(2))
    for numbered in enumerate(reads):
        response.feed([numbered])
    return response


WHOLE = {
    "chunked": CHUNKED + chunks(TEXT, TEXT, END, b""),
    "a trailer": CHUNKED + chunks(BODY) + b"0\r\nX-Took: 1\r\n\r\n",
    "a length": sized(BODY),
    "after a 100": b"HTTP/1.1 100 Continue\r\n\r\n" + sized(BODY),
    "bare line feeds": b"HTTP/1.1 200 OK\nContent-Length: %d\n\n%s" % (len(BODY), BODY),
    "gzip": encoded(b"GZIP", gzip.compress(TEXT) + gzip.compress(TEXT + END)),
    "deflate": encoded(b"deflate", zlib.compress(BODY)),
    "deflate with no header": encoded(b"deflate", zlib.compress(BODY, wbits=-15)),
    "zstd": encoded(b"zstd", zstd.compress(TEXT) + zstd.compress(TEXT + END)),
    "identity": encoded(b"identity", BODY),
}


@pytest.mark.parametrize("whole", WHOLE.values(), ids=WHOLE)
def test_a_response_reads_the_same_cut_at_every_byte(whole):
    for cut in range(len(whole)):
        response = read(whole[:cut], whole[cut:])
        reply = response.reply
        assert (response.status, reply.failure, reply.chunks) == (200, None, 2)
        assert response.is_over and response.leaves_connection_open and reply.done_ns is not None


BROKEN = {
    "nothing": (b"", "connection lost"),
    "half a head": (OK, "connection lost"),
    "another protocol": (b"SSH-2.0-OpenSSH\r\n\r\n", "malformed stream"),
    "endless headers": (OK + b"X: " + b"x" * (2 << 20), "malformed stream"),
    "no last chunk": (CHUNKED + chunks(TEXT, FINISH, usage(1, 2)), "stream ended early"),
    "no chunk": (CHUNKED + chunks(TEXT) + b"not a chunk\r\n", "stream ended early"),
    "less than its length": (sized(BODY)[: -len(DONE)], "stream ended early"),
    "no gzip": (encoded(b"gzip", BODY), "stream ended early"),
    "a bomb": (encoded(b"zstd", zstd.compress(b"x" * (65 << 20))), "reply too large"),
}


@pytest.mark.parametrize(("data", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_response_fails_its_reply(data, cause):
    response = read(data)
    response.end(None)
    assert response.reply.failure[0] == cause


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (encoded(b"gzip", BODY), "incorrect header check"),
        (CHUNKED + chunks(TEXT) + b"not a chunk\r\n", "chunk size"),
        (encoded(b"br", b"\x1b\x03"), "Content-Encoding is br"),
    ],
)
def test_a_body_that_cannot_be_read_is_not_blamed_on_the_connection(data, words):
    assert words in read(data).reply.failure[1]


def test_a_switch_of_protocols_is_the_response():
    response = read(b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n")
    assert (response.status, response.is_over) == (101, True)


def test_what_breaks_after_the_last_event_is_no_failure():
    response = read(CHUNKED + chunks(BODY))
    response.end(ConnectionResetError())
    assert (response.reply.failure, response.leaves_connection_open) == (None, False)


@pytest.mark.parametrize(
    "data", [sized(BODY, b"Connection: close\r\n"), sized(BODY) + sized(BODY), sized(BODY) + b"?"]
)
def test_a_connection_is_not_used_again_when_told_so_or_in_doubt(data):
    response = read(data)
    assert (response.reply.failure, response.leaves_connection_open) == (None, False)
