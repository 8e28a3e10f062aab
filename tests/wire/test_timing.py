"""Test streams with known timing: the first token comes at 100 ms, and one more every 20 ms."""

import pytest

from tests.replay.wire import DONE, event
from tests.support import CAPTURES
from treeplay.wire.openai import OpenAiReply

MS = 10**6


def made_ms(token):
    return 80 + 20 * token


def chunk(text=None, count=None, finish=None, field="content", **usage):
    counts = None if count is None else {"prompt_tokens": 9, "completion_tokens": count, **usage}
    return event({"choices": [{"delta": {field: text}, "finish_reason": finish}], "usage": counts})


def stream(tokens, has_text=lambda token: True, bundle=1, running=False, opened_ms=None, **usage):
    """Return `(ms, bytes)` events. As in SGLang, a bundle of tokens with no text gets no chunk."""
    events = [] if opened_ms is None else [(opened_ms, chunk(""))]
    for last in range(bundle, tokens + 1, bundle):
        if text := " abc" * sum(map(has_text, range(last - bundle + 1, last + 1))):
            events.append((made_ms(last), chunk(text, last if running else None)))
    end = chunk(None, usage.pop("count", tokens), "length", **usage)
    return [*events, (made_ms(tokens), end + DONE)]


def read(events, known=False):
    reply = OpenAiReply(100, opens_at_first_output=known)
    for at_ms, data in events:
        reply.feed(data, round(at_ms * MS))
    reply.close(round(at_ms * MS))
    return reply


def timed(events, known=False):
    """Return the time of the first output, TPOT and the time of the last output, in ms."""
    reply = read(events, known)
    assert reply.failure is None
    times = reply.observed.token_times(0, reply.output_tokens)
    assert times.unexplained_tokens == 0
    first_ms = times.first_output_ns and times.first_output_ns / MS
    span_ns = times.timed_tokens and times.last_output_ns - times.timed_from_ns
    return first_ms, span_ns and span_ns / times.timed_tokens / MS, times.last_output_ns / MS


SILENT = {
    "none": lambda token: True,
    "the first half": lambda token: token > 50,
    "the middle": lambda token: not 10 < token <= 90,
    "the end": lambda token: token <= 10,
    "both ends": lambda token: 30 < token <= 60,
}


@pytest.mark.parametrize("has_text", SILENT.values(), ids=SILENT)
@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("known", [True, False])
def test_silent_tokens_are_timed_wherever_they_are(has_text, running, known):
    events = stream(100, has_text, running=running, opened_ms=100)
    assert timed(events, known) == (100, 20, 2080)


@pytest.mark.parametrize("bundle", [2, 5, 20])
@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("known", [True, False])
def test_a_first_chunk_of_several_tokens_is_not_taken_for_one(bundle, running, known):
    events = stream(100, bundle=bundle, running=running)
    assert timed(events, known) == (made_ms(bundle), 20, 2080)


@pytest.mark.parametrize("known", [True, False])
def test_bundles_whose_text_is_too_short_for_their_tokens_give_no_tpot(known):
    events = [(made_ms(last), chunk("12" * 20)) for last in (20, 40, 60)]
    assert timed([*events, (made_ms(60), chunk(None, 60, "length") + DONE)], known)[1] is None


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("known", [True, False])
def test_chunks_that_a_filter_releases_together_are_one_bundle(running, known):
    *text, end = stream(60, running=running)
    held = [(made_ms(n // 20 * 20 + 20) + n % 20 / 100, data) for n, (_, data) in enumerate(text)]
    assert timed([*held, (held[-1][0], end[1])], known)[1] == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize(("opened_ms", "tpot_ms"), [(100, 20), (1, None), (None, None)])
def test_a_few_silent_tokens_at_the_start_are_timed_only_by_an_opening_at_the_first(
    opened_ms, tpot_ms
):
    assert timed(stream(100, lambda token: token > 30, opened_ms=opened_ms))[1] == tpot_ms


@pytest.mark.parametrize(("prefill_ms", "tpot_ms"), [(200, 20), (1200, None)])
@pytest.mark.parametrize("opened_ms", [1, 25])
def test_a_long_prefill_is_not_taken_for_silent_tokens(opened_ms, prefill_ms, tpot_ms):
    pairs = [(prefill_ms + 40 * step, chunk(" ab ab")) for step in range(30)]
    end = pairs[-1][0], chunk(None, 60, "length") + DONE
    assert timed([(opened_ms, chunk("")), *pairs, end])[1] == tpot_ms


def test_content_may_be_a_list_of_parts():
    thought = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]
    parts = thought, [{"type": "text", "text": "yes"}]
    events = [(made_ms(n), chunk(content)) for n, content in enumerate(parts, 1)]
    reply = read([*events, (120, chunk(None, 2, "stop") + DONE)])
    assert (reply.failure, reply.chunks, reply.text_chars) == (None, 2, 5)


@pytest.mark.parametrize(("thoughts", "tokens", "surplus"), [(90, 100, 0), (5, 10, 90)])
def test_a_surplus_in_the_total_is_output_only_if_the_text_shows_it(thoughts, tokens, surplus):
    events = [(n, chunk(" abc", field="reasoning_content")) for n in range(thoughts)]
    reply = read(events + stream(5, count=10, total_tokens=109))
    assert (reply.output_tokens, reply.observed.surplus_tokens) == (tokens, surplus)


def test_a_reply_with_no_text_at_all_is_timed_where_the_opening_is_known_to_be_output():
    events = stream(100, lambda token: False, opened_ms=100)
    assert timed(events, known=True) == (100, 20, 2080)
    assert timed(events) == (None, None, 2080)


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("known", [True, False])
def test_an_opening_that_comes_before_prefill_is_no_output(running, known):
    assert timed(stream(100, running=running, opened_ms=1), known) == (100, 20, 2080)


@pytest.mark.parametrize("running", [True, False])
def test_a_gateway_that_passes_for_a_known_server_may_open_the_stream_itself(running):
    late = [(at_ms + 700, data) for at_ms, data in stream(99, bundle=3, running=running)]
    assert timed([(1, chunk("")), *late], known=True) == (made_ms(3) + 700, 20, 2760)


@pytest.mark.parametrize("running", [True, False])
def test_sglang_opens_at_a_swallowed_first_token_and_then_sends_fifty_a_chunk(running):
    text = [(made_ms(n), chunk(" abc" * 50, n if running else None)) for n in range(51, 202, 50)]
    end = made_ms(201), chunk(None, 201, "length") + DONE
    assert timed([(100, chunk("")), *text, end], known=True) == (100, 20, 4100)


def test_an_opening_that_came_with_a_silent_bundle_is_not_taken_for_one_token():
    events = stream(100, lambda token: token > 20, 20, running=True, opened_ms=made_ms(20))
    assert timed(events, known=True) == (made_ms(20), 20, 2080)


def test_a_prompt_of_no_tokens_is_no_count():
    assert read(stream(10, prompt_tokens=0)).prompt_tokens is None


def test_hidden_reasoning_is_left_out_of_the_time_for_the_answer():
    details = {"completion_tokens_details": {"reasoning_tokens": 90}}
    assert timed(stream(100, lambda token: token > 90, **details)) == (None, 20, 2080)


def test_hidden_tokens_that_nothing_reports_give_no_tpot():
    assert timed(stream(100, lambda token: token > 90)) == (None, None, 2080)


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        ({"total_tokens": 109, "completion_tokens_details": {"reasoning_tokens": 90}}, 100),
        ({"completion_tokens_details": {"reasoning_tokens": 90}}, 100),
        ({"total_tokens": 109}, 10),
        ({"total_tokens": 19, "completion_tokens_details": {"reasoning_tokens": 8}}, 10),
        ({"total_tokens": 24, "prompt_tokens_details": {"cached_tokens": 5}}, 10),
    ],
)
def test_reasoning_is_added_only_where_the_count_leaves_it_out(usage, tokens):
    assert read(stream(10, count=10, **usage)).output_tokens == tokens


def test_a_late_finish_is_no_part_of_a_reply_whose_tokens_all_came():
    *text, (_, end) = stream(100)
    assert timed([*text, (5000, end)]) == (100, 20, 2080)


def test_bundles_with_a_late_finish_give_no_tpot():
    *text, (at_ms, end) = stream(60, bundle=3)
    assert timed([*text, (at_ms + 500, end)])[1] is None


def test_a_count_that_the_stream_has_no_room_for_is_marked():
    events = [(1 + 10 * n, chunk("abcd")) for n in range(5)] + [(41, chunk(None, 30, "length"))]
    assert read(events).observed.token_times(0, 30).unexplained_tokens == 10


def test_a_character_of_several_tokens_is_not_taken_for_a_wrong_count():
    events = [(1 + 10 * n, chunk("龘")) for n in range(10)] + [(91, chunk(None, 30, "length"))]
    assert read(events).observed.token_times(0, 30).unexplained_tokens == 0


def test_dynamos_real_stream():
    events = (CAPTURES / "dynamo/chat_stream_cold.body").read_bytes().split(b"\n\n")
    assert timed([(made_ms(n), data + b"\n\n") for n, data in enumerate(events, 1)]) == (
        100,
        20,
        180,
    )
