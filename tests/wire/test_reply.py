import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.wire import DONE, FINISH, ROLE, TEXT, delta, error, event, usage
from tests.support import CAPTURES
from tests.traces.test_gateways import OUTPUT_DELTAS
from treeplay.wire.events import MAX_EVENT_BYTES
from treeplay.wire.openai import OpenAiReply

PIECES = ["  leading", " 你好，世界", "\u2028 data: [DONE]", '"error"']  # noqa: RUF001
STREAM = b"".join([ROLE, *(delta(content=p) for p in PIECES), FINISH, usage(9, 7, 4), DONE])


def read(*reads, asked=7):
    """Read k arrives at time k."""
    reply = OpenAiReply(asked, keep_text=True)
    for arrived_ns, data in enumerate(reads):
        reply.feed(data, arrived_ns)
    reply.close(len(reads))
    return reply


def facts(reply):
    counts = reply.prompt_tokens, reply.output_tokens, reply.cached_tokens
    return reply.failure, "".join(reply.texts), reply.chunks, counts


def capture(name):
    return read((CAPTURES / f"{name}.body").read_bytes(), asked=4)


FRAMINGS = {
    "plain": STREAM,
    "crlf": STREAM.replace(b"\n", b"\r\n"),
    "cr": STREAM.replace(b"\n", b"\r"),
    "no space": STREAM.replace(b"\n\ndata: ", b"\n\ndata:"),
    "byte-order mark": b"\xef\xbb\xbf" + STREAM,
    "comments and fields": STREAM.replace(b"\n\n", b"\n\n: ping\n\nid: 1\nevent: message\n"),
    "data on two lines": STREAM.replace(b'{"choices":', b'{"choices":\ndata: '),
    "no last blank line": STREAM[:-2],
    "no DONE": STREAM.removesuffix(DONE),
}


@pytest.mark.parametrize("stream", FRAMINGS.values(), ids=FRAMINGS)
def test_a_valid_stream_reads_the_same_cut_at_every_byte(stream):
    expected = (None, "".join(PIECES), 4, (9, 7, 4))
    assert facts(read(*(bytes([byte]) for byte in stream))) == expected
    for cut in range(len(stream)):
        assert facts(read(stream[:cut], stream[cut:])) == expected


def test_a_stream_that_ends_anywhere_before_its_usage_is_a_failure():
    whole_at = STREAM.index(b"\n\ndata: [DONE]\n")
    assert all(read(STREAM[:cut]).failure for cut in range(whole_at))


@given(
    st.lists(st.tuples(st.integers(0, len(STREAM) - 1), st.binary(max_size=3)), max_size=4),
    st.integers(1, 90),
)
def test_damage_never_raises_and_never_depends_on_the_cuts(edits, size):
    stream = bytearray(STREAM)
    for place, new in edits:
        stream[place : place + 1] = new
    stream = bytes(stream)
    whole = read(stream)
    cut = read(*(stream[start : start + size] for start in range(0, len(stream), size)))
    assert facts(whole)[1:] == facts(cut)[1:]
    assert bool(whole.failure) == bool(cut.failure)


@pytest.mark.parametrize(
    "first",
    [*(delta(**each) for each in OUTPUT_DELTAS), event({"choices": [{"text": "a tide turns"}]})],
)
def test_the_first_token_is_the_first_text_of_any_kind(first):
    empty_call = delta(tool_calls=[{"index": 0, "function": {"arguments": ""}}])
    encrypted = delta(reasoning_details=[{"type": "reasoning.encrypted", "id": "r", "data": "AA"}])
    reply = read(ROLE, empty_call, encrypted, first, FINISH, usage(9, 7), DONE)
    assert (reply.failure, list(reply.times_ns), reply.text_chars) == (None, [3], 12)


@pytest.mark.parametrize("choices", [{"choices": []}, {"choices": None}, {}])
def test_usage_is_taken_whatever_its_choices(choices):
    last = event({**choices, "usage": {"prompt_tokens": 9, "completion_tokens": 30.0}})
    assert facts(read(*[TEXT] * 10, FINISH, last, DONE))[2:] == (10, (9, 30, None))


def test_no_usage_is_an_unknown_count_and_not_a_failure():
    reply = capture("sglang/chat_stream_no_usage")
    assert (reply.failure, reply.output_tokens) == (None, None)


def test_half_a_surrogate_pair_is_text():
    half = b'data: {"choices":[{"delta":{"content":"\\ud83d"}}]}\n\n'
    assert read(half, FINISH, usage(9, 7), DONE).chunks == 1


def test_one_token_that_decodes_to_nothing_is_a_success():
    assert read(ROLE, FINISH, usage(9, 1), DONE, asked=1).failure is None


BROKEN = {
    "error after text": (
        [TEXT, TEXT, TEXT, error("out of memory"), DONE],
        "error event",
        "out of memory",
    ),
    "error as a string": ([TEXT, event({"error": "boom"}), DONE], "error event", "boom"),
    "flat error": ([event({"object": "error", "message": "boom"})], "error event", "boom"),
    "named error": ([TEXT, b"event: error\ndata: boom\n\n", DONE], "error event", "boom"),
    "error field": ([TEXT, b'error: {"message": "boom"}\n\n', DONE], "error event", "boom"),
    "bare error object": ([b'{"error": {"message": "boom"}}'], "error event", "boom"),
    "bare error after text": ([TEXT, b'{"error": "boom"}\n', DONE], "error event", "boom"),
    "cancelled": (
        [TEXT, event({"choices": [{"finish_reason": "cancelled"}]}), usage(9, 1), DONE],
        "aborted by the server",
        "cancelled",
    ),
    "empty body": ([], "empty reply", "no body"),
    "a web page": ([b"<html>Sign in</html>"], "not a stream", "Sign in"),
    "only DONE": ([DONE], "stream ended early", "0 chunks"),
    "DONE too soon": ([TEXT, DONE], "stream ended early", "no finish_reason"),
    "bad JSON": (
        [TEXT, b"data: {oops}\n\n", FINISH, usage(9, 7), DONE],
        "malformed stream",
        "oops",
    ),
    "line end inside JSON": (
        [TEXT, TEXT.replace(b": [", b":\r["), FINISH, usage(9, 7), DONE],
        "malformed stream",
        "choices",
    ),
    "bad UTF-8": ([TEXT.replace(b"word", b"\xff"), FINISH, DONE], "malformed stream", "utf-8"),
    "deep JSON": ([b"data: " + b"[" * 100_000 + b"\n\n"], "malformed stream", "[[["),
    "negative count": ([TEXT, FINISH, usage(9, -1), DONE], "malformed stream", "completion_tokens"),
    "too many cached": ([TEXT, FINISH, usage(9, 7, 10), DONE], "malformed stream", "cached"),
    "no text": ([ROLE, FINISH, usage(9, 7), DONE], "no output", "no content"),
    "endless": ([TEXT] * 11_000, "reply too large", "for 7 tokens"),
    "huge event": ([b"data: ", *[b"x" * (1 << 20)] * 17], "reply too large", "16 MB"),
}


@pytest.mark.parametrize(("reads", "cause", "words"), BROKEN.values(), ids=BROKEN)
def test_a_broken_stream_fails_with_a_cause_and_a_message(reads, cause, words):
    failure = read(*reads).failure
    assert failure[0] == cause
    assert words in failure[1]


def test_an_event_just_under_the_limit_is_read_from_small_pieces():
    big = delta(content="x" * (MAX_EVENT_BYTES - 100))
    reads = [big[start : start + 4096] for start in range(0, len(big), 4096)]
    reply = read(*reads, FINISH, usage(9, 7), DONE)
    assert (reply.failure, reply.text_chars) == (None, MAX_EVENT_BYTES - 100)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("sglang_flags/queue2", "error event"),
        ("sglang_hicache/overflow_kv_pool_stream", "context overflow"),
        ("sglang_ngram/abort_stream", "aborted by the server"),
        ("sglang_flags/auto_truncate", "no output"),
    ],
)
def test_real_failures_inside_a_200_are_failures(name, cause):
    assert capture(name).failure[0] == cause


@pytest.mark.parametrize(
    ("name", "status", "failure"),
    [
        ("sglang/overflow_stream", 400, ("context overflow", "The input (140030 tokens)")),
        ("llamacpp/overflow_stream", 400, ("context overflow", "request (140030 tokens)")),
        ("sglang_flags/no_key", 401, ("HTTP 401", "Unauthorized")),
    ],
)
def test_real_rejections_keep_the_servers_message(name, status, failure):
    reply = capture(name)
    reply.fail_with_status(status, "")
    assert reply.failure[0] == failure[0]
    assert reply.failure[1].startswith(failure[1])


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("sglang_ngram/chat_stream_64", (714, 64, 713)),
        ("sglang_hicache/a_host_hit", (1500, 4, 1499)),
        ("llamacpp/chat_stream_warm", (714, 4, 713)),
    ],
)
def test_real_streams_give_their_usage(name, counts):
    reply = capture(name)
    assert (reply.failure, facts(reply)[3]) == (None, counts)


@pytest.mark.parametrize(
    "name",
    [
        "sglang/chat_stream_cold",
        "sglang_flags/warm_interval8_reasoning",
        "llamacpp/completions_ids_stream",
        "router/chat_stream_warm",
    ],
)
def test_real_streams_of_every_shape_succeed_with_text(name):
    reply = capture(name)
    assert reply.failure is None
    assert 0 < reply.chunks <= reply.output_tokens


def test_real_details_give_tiers_verify_steps_and_tokens_by_chunk():
    reply = capture("sglang_ngram/chat_stream_64")
    assert (reply.cached_by_tier, reply.verify_steps) == ({"device": 713, "host": 0}, 37)
    assert (list(reply.weights[:2]), sum(reply.weights)) == ([1, 3], 64)
