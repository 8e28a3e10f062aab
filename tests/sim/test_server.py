import asyncio
import itertools
import json
import re
import resource
import subprocess

import pytest

from tests.sim.calls import CHAT, call, chat, events, get, outcomes, sent, usage, wait_until
from tests.sim.launch import simulator
from tests.support import CAPTURES, COMMAND, need, treeplay


@pytest.fixture(scope="module")
def url():
    with simulator("--step-ms", 1, "--context-length", 131072, "--page-size", 1) as url:
        yield url


@pytest.fixture(scope="module")
def small_url():
    flags = "--dp-size 1 --max-total-tokens 4096 --max-running-requests 1 --max-queued-requests 1"
    with simulator(*flags.split(), "--accept-length", 1, "--step-ms", 5) as url:
        yield url


def shape(value, key=None):
    """Return the keys and types, with the values that a client acts on. Repeats count once."""
    if isinstance(value, dict):
        return {name: shape(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [item for item, _ in itertools.groupby(map(shape, value))]
    meaningful = key in ("object", "finish_reason", "role", "type", "code") or value == "[DONE]"
    return value if meaningful else type(value).__name__


def captured(name):
    return (CAPTURES / f"{name}.body").read_text()


def assert_answers_as_captured(url, name):
    meta = json.loads((CAPTURES / f"{name}.meta.json").read_text())
    status, text = call(url, meta["path"], meta["request"])
    assert (status, shape(events(text))) == (meta["status"], shape(events(captured(name))))


@pytest.mark.parametrize(
    "name",
    [
        "chat_stream_continuous",
        "chat_stream_no_usage",
        "chat_stream_max0",
        "chat_nonstream",
        "completions_ids_stream_warm",
        "completions_ids_nonstream",
    ],
)
def test_replies_have_the_shape_of_sglangs(small_url, name):
    meta = json.loads((CAPTURES / "sglang" / f"{name}.meta.json").read_text())
    call(small_url, meta["path"], meta["request"])  # the captures are warm
    assert_answers_as_captured(small_url, f"sglang/{name}")


def test_speculation_details_have_the_shape_of_sglangs(url):
    call(
        url,
        CHAT,
        json.loads((CAPTURES / "sglang_ngram/chat_stream_64.meta.json").read_text())["request"],
    )
    assert_answers_as_captured(url, "sglang_ngram/chat_stream_64")


def test_context_overflow_is_a_real_400(url):
    assert_answers_as_captured(url, "sglang/overflow_by_max_tokens")


def test_a_prompt_larger_than_the_pool_is_an_error_inside_a_200(small_url):
    status, text = call(small_url, CHAT, chat("word" * 6000))
    real = captured("sglang_hicache/overflow_kv_pool_stream")
    assert (status, shape(events(text))) == (200, shape(events(real)))


def test_a_full_queue_answers_as_sglangs_and_closed_connections_empty_it(small_url):
    long = chat(tokens=4000)
    with sent(small_url, CHAT, long) as running, running.getresponse(), sent(small_url, CHAT, long):
        wait_until(lambda: get(small_url, "/sim/stats")["in_flight"] == 2)
        assert_answers_as_captured(small_url, "sglang_flags/queue2")
        assert_answers_as_captured(small_url, "sglang_flags/queue_full_nonstream")
        assert call(small_url, "/flush_cache", {})[0] == 400
    wait_until(lambda: outcomes(small_url).get("disconnected") == 2)
    assert call(small_url, "/flush_cache", {})[0] == 200


def test_models_and_tokenize_have_the_shape_of_sglangs(url):
    assert shape(get(url, "/v1/models")) == shape(json.loads(captured("sglang/v1_models")))
    tokenized = get(url, "/tokenize", {"prompt": "hello world"})
    assert shape(tokenized) == shape(json.loads(captured("sglang/tokenize")))


def series(text):
    lines = re.findall(r"^(sglang:\w+)\{(.*)\} ", text, re.MULTILINE)
    return {(name, frozenset(re.findall(r'(\w+)="', labels))) for name, labels in lines}


@pytest.mark.parametrize(
    ("flags", "captures"),
    [
        ("--dp-size 2 --accept-length 1", ["router_dp2/worker_metrics"]),
        (
            "--dp-size 1 --max-total-tokens 256 --enable-hierarchical-cache --hicache-ratio 8",
            ["sglang_hicache/metrics_after", "sglang_ngram/metrics_after"],
        ),
    ],
)
def test_every_metric_has_the_name_and_labels_of_a_real_one(flags, captures):
    with simulator("--instant", *flags.split()) as url:
        for letter in "aaba":
            usage(url, chat(letter * 800))
        ours = series(call(url, "/metrics")[1])
    real = series("".join(map(captured, captures)))
    assert len(ours) >= 20
    # SGLang sets this gauge only after 40 decode steps, which the two ranks did not reach.
    assert {name for name, _ in ours - real} <= {"sglang:decode_sum_seq_lens"}


def test_server_info_uses_sglangs_names_and_states_no_speed(url):
    real = json.loads(captured("sglang_flags/server_info"))
    assert get(url, "/server_info").keys() - real.keys() == {"simulated"}


def test_server_info_shows_the_version_and_flags_given():
    flags = ["--server-version", "9.9", "--server-flag", "moe=False", "--server-flag", "kv=fp8"]
    with simulator(*flags) as url:
        info = get(url, "/get_server_info")
    assert [info[key] for key in ("version", "moe", "kv")] == ["9.9", False, "fp8"]


def test_a_token_is_4_bytes_and_the_template_adds_one_a_message_and_one_more(url):
    assert get(url, "/v1/tokenize", {"prompt": ["abcd" * 5, "é" * 4, "x"]})["count"] == [5, 2, 1]
    body = chat("abcd" * 5)
    assert get(url, "/tokenize", body)["count"] == usage(url, body)["prompt_tokens"] == 7


def test_text_hits_up_to_its_first_difference_and_a_new_salt_is_cold(url):
    def cached(text, **fields):
        body = chat(tokens=1, prompt=text, **fields)
        return usage(url, body, "/v1/completions")["prompt_tokens_details"]["cached_tokens"]

    assert cached("same" * 1000) == 0
    assert cached("same" * 777 + "samX" + "same" * 500) == 777
    assert cached("same" * 1000, cache_salt="new") == 0


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        [],
        {},
        {"messages": ["hi"]},
        chat(text=5),
        chat(tokens=-1),
        chat(tokens="8"),
        chat(stream_options=True),
        chat(input_ids=[-1]),
        chat(input_ids=[]),
    ],
)
def test_a_bad_request_gets_400(url, body):
    assert call(url, CHAT, body)[0] == 400


def test_the_key_guards_all_but_health_and_metrics():
    with simulator("--api-key", "secret", "--instant") as url:
        assert_answers_as_captured(url, "sglang_flags/no_key")
        statuses = [call(url, route)[0] for route in ("/server_info", "/health", "/metrics")]
        assert statuses == [401, 200, 200]
        assert call(url, CHAT, chat(), {"Authorization": "Bearer secret"})[0] == 200


@pytest.mark.slow
def test_a_body_of_64_mb_is_served():
    with simulator("--instant", "--context-length", "20M", "--max-total-tokens", "20M") as url:
        assert usage(url, chat("word" * 2**24))["prompt_tokens"] == 2**24 + 2


@pytest.mark.slow
def test_4096_streams_are_open_at_once():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    need(limits[1] == resource.RLIM_INFINITY or limits[1] >= 5000, "a limit of 5,000 open files")
    body = json.dumps(chat(tokens=100))
    request = f"POST {CHAT} HTTP/1.1\r\nHost: sim\r\nContent-Length: {len(body)}\r\n\r\n{body}"

    async def open_stream(url):
        reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
        writer.write(request.encode())
        await reader.readuntil(b"data: ")
        return writer

    async def hold_streams(url):
        writers = []
        for _ in range(32):  # all at once, a busy machine would leave some idle for too long
            writers += await asyncio.gather(*(open_stream(url) for _ in range(128)))
        in_flight = get(url, "/sim/stats")["in_flight"]
        for writer in writers:
            writer.close()
        return in_flight

    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        with simulator("--ttft-ms", 0, "--step-ms", 100_000) as url:
            resource.setrlimit(resource.RLIMIT_NOFILE, (5000, limits[1]))
            assert asyncio.run(asyncio.wait_for(hold_streams(url), 60)) == 4096
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_it_prints_one_line_and_exits_when_stdin_closes():
    command = [*COMMAND, "sim", "--port", "0", "--exit-with-stdin"]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=60)
    assert re.fullmatch(r"listening on http://127\.0\.0\.1:\d+\n", done.stdout)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_busy_port_is_bad_input(url):
    done = treeplay("sim", "--port", url.rpartition(":")[2])
    assert (done.returncode, done.stdout) == (2, "")
    assert "--port" in done.stderr


@pytest.mark.parametrize("flag", ["--fault=fire", "--fault=cut@9s-3s", "--accept-length=0.5"])
def test_a_bad_flag_is_named(flag):
    done = treeplay("sim", "--port", 0, flag)
    assert done.returncode == 2
    assert flag.partition("=")[0] in done.stderr


def test_loads_have_the_names_and_types_of_real_ones(url):
    usage(url, chat(tokens=5))
    real = json.loads(captured("router_dp2/worker_loads"))["loads"][0]
    ours = max(get(url, "/v1/loads")["loads"], key=lambda load: bool(load["decode_moments"]))
    assert {key: type(ours[key]) for key in ours} == {key: type(real[key]) for key in ours}
    assert len(ours["decode_moments"]) == len(real["decode_moments"])


def test_a_write_back_host_tier_may_be_the_smaller_one_and_is_shown():
    flags = ["--enable-hierarchical-cache", "--hicache-ratio", "0.5"]
    assert "must be more than 1" in treeplay("sim", *flags).stderr
    with simulator(*flags, "--hicache-write-policy", "write_back") as url:
        assert get(url, "/server_info")["hicache_write_policy"] == "write_back"


@pytest.mark.parametrize(
    ("api", "prompt_key", "limit_key"),
    [("messages", "messages", "max_tokens"), ("responses", "input", "max_output_tokens")],
)
def test_the_other_apis_send_sglangs_events_in_its_order(url, api, prompt_key, limit_key):
    def kinds(stream):
        return list(dict.fromkeys(re.findall(r"^event: (.+)", stream, re.MULTILINE)))

    body = {prompt_key: [{"role": "user", "content": "hello"}], limit_key: 4, "stream": True}
    status, stream = call(url, f"/v1/{api}", body)
    ours, sglangs = kinds(stream), kinds(captured(f"sglang/{api}_stream"))
    assert (status, ours[0], ours[-1]) == (200, sglangs[0], sglangs[-1])
    assert ours == [kind for kind in sglangs if kind in ours]
    assert (stream.count('"delta":') > 0, '"output_tokens":4' in stream) == (True, True)
