"""These tests read the streams of the Messages and Responses APIs."""

import pytest

from tests.replay.wire import event
from tests.support import CAPTURES
from treeplay.wire.apis import APIS

MS = 10**6


def read(api, *reads, asked=4):
    """Read k arrives after 100 k milliseconds."""
    reply = APIS[api].reply(asked, keep_text=True)
    for number, data in enumerate(reads):
        reply.feed(data, 100 * number * MS)
    reply.close(100 * len(reads) * MS)
    return reply


def counts(reply):
    return reply.prompt_tokens, reply.output_tokens, reply.cached_tokens


def captured(server, api, name="stream"):
    return (CAPTURES / server / f"{api}_{name}.body").read_bytes()


def events_of(stream):
    return [text + b"\n\n" for text in stream.split(b"\n\n") if text]


def typed(kind, **fields):
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


# On Messages, `input_tokens` leaves out the cache reads. On Responses, SGLang sends a 0 whether or
# not it reports hits, so a 0 is not known to be a miss.
STREAMS = {
    ("sglang", "messages"): ((8 + 24, 4, 24), " biofuels"),
    ("sglang", "responses"): ((32, 4, None), " bec myster taxingARS"),
    ("vllm", "messages"): ((11 + 320, 4, 320), " expenses"),
    ("vllm", "responses"): ((331, 4, 320), "ound bracket Jeffersonwar"),
}


@pytest.mark.parametrize(("server", "api"), STREAMS)
def test_a_real_stream_gives_its_counts_however_it_is_cut(server, api):
    stream, (expected, first_words) = captured(server, api), STREAMS[server, api]
    for reads in ([stream], events_of(stream), [bytes([byte]) for byte in stream]):
        reply = read(api, *reads)
        assert (reply.failure, reply.finish_reason, counts(reply)) == (None, "length", expected)
        assert "".join(reply.texts).startswith(first_words)


@pytest.mark.parametrize(("server", "api"), STREAMS)
def test_a_real_stream_that_ends_before_its_count_is_a_failure(server, api):
    events = events_of(captured(server, api))
    events_with_count = len(events) - (api == "messages")  # `message_stop` follows the count.
    for kept in range(events_with_count):
        assert read(api, *events[:kept]).failure


@pytest.mark.parametrize(
    ("api", "first_delta", "last_delta"), [("messages", 2, 5), ("responses", 4, 7)]
)
def test_only_the_deltas_are_timed(api, first_delta, last_delta):
    reply = read(api, *events_of(captured("sglang", api)))
    times = reply.observed.token_times(0, reply.output_tokens)
    assert (times.first_output_ns, times.last_output_ns, times.timed_tokens) == (
        100 * first_delta * MS,
        100 * last_delta * MS,
        3,
    )


def test_sglangs_abort_is_a_failure_on_responses_and_looks_like_a_stop_on_messages():
    reply = read("responses", captured("sglang", "responses", "aborted"), asked=100)
    assert reply.failure[0] == "error event"
    reply = read("messages", captured("sglang", "messages", "aborted"), asked=100)
    assert (reply.failure, reply.finish_reason, counts(reply)) == (None, "stop", (31, 12, 24))


START = typed("message_start", message={"usage": {"input_tokens": 5, "output_tokens": 1}})
TEXT_DELTA = typed("content_block_delta", delta={"type": "text_delta", "text": " word"})
OUTPUT_TEXT = typed("response.output_text.delta", delta=" word")
USAGE = {"input_tokens": 5, "output_tokens": 3}


def message_end(stop_reason):
    end = typed("message_delta", delta={"stop_reason": stop_reason}, usage={"output_tokens": 3})
    return end + typed("message_stop")


def response_end(status):
    return typed("response.completed", response={"status": status, "usage": USAGE})


REASONING_AND_A_CALL = {
    "messages": [
        START,
        typed("content_block_delta", delta={"type": "thinking_delta", "thinking": "hmm"}),
        typed("content_block_delta", delta={"type": "signature_delta", "signature": "AAAA"}),
        typed("content_block_start", content_block={"type": "tool_use", "name": "ls", "input": {}}),
        typed("content_block_delta", delta={"type": "input_json_delta", "partial_json": "{}"}),
        message_end("tool_use"),
    ],
    "responses": [
        typed("response.created", response={"status": "in_progress"}),
        typed("response.reasoning_text.delta", delta="hmm"),
        typed("response.reasoning_text.done", text="hmm"),
        typed("response.output_item.added", item={"type": "function_call", "name": "ls"}),
        typed("response.function_call_arguments.delta", delta="{}"),
        response_end("completed"),
    ],
}


@pytest.mark.parametrize("api", REASONING_AND_A_CALL)
def test_reasoning_and_tool_calls_are_output_but_not_the_answer(api):
    reply = read(api, *REASONING_AND_A_CALL[api])
    assert (reply.failure, reply.finish_reason, counts(reply)) == (None, "tool_calls", (5, 3, None))
    assert (reply.times_ns, reply.text_chars) == ([100 * MS, 300 * MS, 400 * MS], len("hmmls{}"))
    assert reply.texts == []


def test_the_placeholder_in_message_start_is_not_a_count():
    assert read("messages", START).output_tokens is None


@pytest.mark.parametrize(
    ("api", "reads", "cause"),
    [
        ("messages", [START, TEXT_DELTA, typed("error", error={"message": "no"})], "error event"),
        ("messages", [START, TEXT_DELTA, message_end(None)], "stream ended early"),
        ("messages", [START, TEXT_DELTA, b"data: {oops}\n\n"], "malformed stream"),
        ("responses", [OUTPUT_TEXT, typed("error", message="no")], "error event"),
        ("responses", [OUTPUT_TEXT, response_end("cancelled")], "aborted by the server"),
    ],
    ids=["error", "no stop reason", "bad JSON", "error on Responses", "cancelled"],
)
def test_a_failure_inside_a_200_is_a_failure(api, reads, cause):
    assert read(api, *reads).failure[0] == cause
