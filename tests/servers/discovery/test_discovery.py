import asyncio
import contextlib
import functools
import json
import shutil
import ssl
import subprocess

import msgspec
import pytest
from aiohttp import web

from tests.metrics.runs import any_result, changed
from tests.servers.canned_server import canned, capture
from tests.support import as_json, need
from treeplay.errors import InputError
from treeplay.metrics.differences import differences
from treeplay.metrics.server.counters import summarize_server
from treeplay.servers import fetch, flush
from treeplay.servers.discovery import duplicates
from treeplay.servers.discovery import server as discovery
from treeplay.servers.discovery.server import Server
from treeplay.servers.endpoint import parse_endpoint
from treeplay.servers.flush import FlushRefused
from treeplay.servers.redaction.secrets import Secrets
from treeplay.servers.scraping import scraper

KEY = {"Authorization": "Bearer sk-of-the-user"}


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(discovery, "_RETRY_S", 0.01)
    monkeypatch.setattr(flush, "_RETRY_S", 0.01)
    monkeypatch.setattr(duplicates, "_COUNTER_DELAY_S", 0)
    monkeypatch.setattr(scraper, "_IDLE_POLL_S", 0.01)


@contextlib.asynccontextmanager
async def discovered(url, *metrics_urls, wait_s=0, ca_file=None, model=None):
    endpoints = [parse_endpoint(url, KEY, ca_file)]
    metrics = [parse_endpoint(each, KEY) for each in metrics_urls]
    async with Server(endpoints, metrics, Secrets(), model=model) as server:
        yield server, await server.discover(wait_s)


async def refusal(url, *metrics_urls, **options):
    with pytest.raises(InputError) as caught:
        async with discovered(url, *metrics_urls, **options):
            pass
    return str(caught.value)


async def counters(server):
    samples = [await server.sample(0, "start"), await server.sample(1, "end")]
    return as_json(summarize_server(samples, 0, 1).counters)


def sglang(**flags):
    return {
        "/v1/models": capture("sglang/v1_models"),
        "/server_info": json.loads(capture("sglang_hicache/server_info")) | flags,
        "/metrics": capture("sglang_hicache/metrics_before"),
        "/tokenize": capture("sglang/tokenize"),
    }


def router(*urls, roles=("regular", "regular")):
    workers = [{"url": url, "worker_type": role} for url, role in zip(urls, roles, strict=False)]
    return {
        "/v1/models": capture("router/v1_models"),
        "/workers": {"workers": workers},
        "/get_model_info": capture("router/get_model_info"),
        "/v1/tokenize": capture("router/v1_tokenize"),
        "/engine_metrics": 500,
    }


def real_vllm(**sections):
    """Return the routes of vLLM 0.36 in development mode, with some settings changed."""
    config = json.loads(capture("vllm/server_info"))["vllm_config"]
    config |= {name: config[name] | changes for name, changes in sections.items()}

    async def server_info(request):
        is_json = request.query.get("config_format") == "json"
        return {"vllm_config": config if is_json else "model='tiny'"}

    return {
        "/v1/models": capture("vllm/v1_models"),
        "/version": {"version": "0.36.0"},
        "/server_info": server_info,
        "/metrics": capture("vllm/metrics_after"),
    }


async def facts_of(routes):
    async with canned(routes) as mock, discovered(mock.url) as (_, facts):
        return facts


def flag_changes(*servers):
    found = differences(*(changed(any_result(), server=facts) for facts in servers))
    return [(change.key, change.base, change.new) for change in found]


def prompt_counter(tokens):
    return f"sglang:prompt_tokens_total {tokens}\n"


async def closed_url():
    async with canned({}) as gone:
        return gone.url


@in_loop
async def test_sglang_describes_itself_without_generating():
    async with canned(sglang() | {"/ready": 200}) as mock, discovered(mock.url) as (_, facts):
        assert (facts.kind, facts.version, facts.model) == ("sglang", "0.5.23", "tiny")
        assert (facts.tokenizer, facts.ranks, facts.kv_pool_tokens) == ("models/tiny", 1, 4096)
        assert facts.context_tokens == 4070 + 24  # where this server clipped a real request
        assert (facts.simulated, facts.speculative) == (False, False)
        assert facts.flags["enable_hierarchical_cache"] is True
        assert facts.flags["cuda_graph_config.decode.backend"] == "disabled"
        assert not [name for name in facts.flags if name.startswith(("internal_s", "startup_t"))]
        assert {(method, key) for method, _, key in mock.seen} == {("GET", KEY["Authorization"])}
        assert "/health" not in [path for _, path, _ in mock.seen]


@pytest.mark.parametrize(
    ("sizes", "ranks", "gpus"),
    [
        ({"tp_size": 4, "dp_size": 2}, 2, 8),
        ({"tp_size": 4, "pp_size": 2}, 1, 8),
        ({"tp_size": 8, "attn_dp_size": 8}, 8, 8),
        ({"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}, 8, 8),
    ],
)
@in_loop
async def test_attention_ranks_share_their_gpus(sizes, ranks, gpus):
    async with canned(sglang(device="cuda", **sizes)) as mock, discovered(mock.url) as (_, facts):
        assert (facts.ranks, facts.gpus, facts.kv_pool_tokens) == (ranks, gpus, 4096 * ranks)


@pytest.mark.parametrize(
    ("pool", "limit", "longest_prompt", "longest"),
    [
        (262144, 131072, 131066, 131072),  # as SGLang 1.0.1 gives them
        (4096, 4096, 4090, 4094),  # it clips where the pool has two pages left
        (262144, 131072, 131062, 131068),  # four tokens are reserved for drafts
    ],
)
@in_loop
async def test_sglang_gives_its_longest_request(pool, limit, longest_prompt, longest):
    routes = sglang(max_total_num_tokens=pool, max_req_len=limit, max_req_input_len=longest_prompt)
    assert (await facts_of(routes)).context_tokens == longest


@pytest.mark.parametrize("models", ["v1_models", "rust_v1_models"])
@in_loop
async def test_vllm_gives_its_flags_pool_and_gpus(models):
    routes = real_vllm(
        device_config={"device": "cuda"},
        parallel_config={"tensor_parallel_size": 4, "data_parallel_size": 2},
        model_config={"hf_token": "hf_madeup111"},
    )
    routes["/v1/models"] = capture(f"vllm/{models}")
    routes["/metrics"] += routes["/metrics"].replace('engine="0"', 'engine="1"')
    facts = await facts_of(routes)
    assert (facts.kind, facts.tokenizer, facts.speculative) == ("vllm", "models/tiny", True)
    assert (facts.ranks, facts.gpus, facts.kv_pool_tokens) == (2, 8, 2 * 262144)
    assert (facts.flags["max_num_seqs"], facts.flags["speculative_config.method"]) == (32, "ngram")
    assert b"hf_madeup111" not in msgspec.json.encode(facts)


@in_loop
async def test_two_launches_of_vllm_differ_only_in_the_flag_that_was_changed():
    other = real_vllm(
        scheduler_config={"max_num_seqs": 2},
        parallel_config={"data_parallel_master_ip": "10.0.0.2"},
        compilation_config={"cache_dir": "cache/3f2a"},
    )
    other["/metrics"] = other["/metrics"].replace('"262144"', '"262080"')
    servers = await facts_of(real_vllm()), await facts_of(other)
    assert flag_changes(*servers) == [("max_num_seqs", 32, 2)]


@pytest.mark.parametrize(("delay_s", "codes"), [(0.05, []), (30, ["flags_unread"])])
@in_loop
async def test_slow_flags_are_waited_for_or_noted_and_are_no_change(monkeypatch, delay_s, codes):
    async def slow(request):
        await asyncio.sleep(delay_s)
        return await real_vllm()["/server_info"](request)

    usual = await facts_of(real_vllm())
    monkeypatch.setattr(discovery, "TIMEOUT_S", 0.01)
    monkeypatch.setattr(discovery, "SLOW_TIMEOUT_S", 1 if codes else 30)
    facts = await facts_of(real_vllm() | {"/server_info": slow})
    assert (facts.note_codes, "max_num_seqs" in facts.flags) == (codes, not codes)
    assert flag_changes(usual, facts) == []


@in_loop
async def test_the_key_that_server_info_leaks_is_not_in_the_facts():
    routes = sglang() | {"/server_info": capture("sglang_flags/server_info")}
    async with canned(routes) as mock, discovered(mock.url) as (_, facts):
        assert b"dummy-test-key" not in msgspec.json.encode(facts)
        assert "--api-key <redacted> --allow-auto-truncate" in facts.flags["launch_command"]


@in_loop
async def test_llama_cpp_describes_itself():
    routes = {"/props": capture("llamacpp/props")}
    routes["/v1/models"] = capture("llamacpp/v1_models")
    routes["/metrics"] = capture("llamacpp/metrics_after")
    async with canned(routes) as mock, discovered(mock.url) as (server, facts):
        assert (facts.kind, facts.version) == ("llama.cpp", "b1-3c585b3")
        assert (facts.context_tokens, facts.tokenizer) == (16384, None)
        assert "media_marker" not in facts.flags  # random at every launch
        with pytest.raises(FlushRefused, match="has no route"):
            await server.flush_cache()


@pytest.mark.parametrize(
    ("asked_for", "listed_as", "context_tokens", "tokenizer"),
    [
        (None, "small", 4096, "org/small"),
        ("big", "big", 8192, "org/big"),
        ("adapter", "adapter", 8192, "org/big"),
        ("alias", "small", 4096, "org/small"),
    ],
)
@in_loop
async def test_of_several_models_the_one_that_requests_name_is_described_and_counts_tokens(
    asked_for, listed_as, context_tokens, tokenizer
):
    counted_by = set()

    async def tokenize(request):
        counted_by.add((await request.json())["model"])
        return {"count": 2}

    # vLLM lists a LoRA adapter with its own folder, its base model, and no context length.
    models = [
        {"id": "small", "root": "org/small", "parent": None, "max_model_len": 4096},
        {"id": "big", "root": "org/big", "parent": None, "max_model_len": 8192},
        {"id": "adapter", "root": "loras/sql", "parent": "big", "max_model_len": None},
    ]
    listing = {"data": [model | {"owned_by": "vllm"} for model in models]}
    routes = {"/v1/models": listing, "/tokenize": tokenize}
    async with canned(routes) as mock, discovered(mock.url, model=asked_for) as (server, facts):
        assert await server.token_counter() and await server.count_prompt([]) == 2
    assert (facts.context_tokens, facts.tokenizer) == (context_tokens, tokenizer)
    assert (facts.model, counted_by) == (listed_as, {asked_for or "small"})


@in_loop
async def test_vllm_describes_itself_and_a_refused_reset_is_retried():
    model = {"id": "big", "owned_by": "vllm", "root": "org/big", "max_model_len": 8192}
    routes = {
        "/v1/models": {"data": [model]},
        "/version": {"version": "0.19.0"},
        "/reset_prefix_cache": [{"success": False}, {"success": True}],
        "/metrics": 'vllm:cache_config_info{block_size="16",engine="0"} 1.0\n'
        'vllm:num_requests_running{engine="0"} 0.0\nvllm:num_requests_running{engine="1"} 0.0\n',
    }
    async with canned(routes) as mock, discovered(mock.url) as (server, facts):
        assert (facts.kind, facts.version, facts.tokenizer) == ("vllm", "0.19.0", "org/big")
        assert (facts.context_tokens, facts.page_size, facts.ranks) == (8192, 16, 2)
        await server.flush_cache()
    posted = [path for method, path, _ in mock.seen if method == "POST"]
    assert posted == ["/reset_prefix_cache?reset_external=true"] * 2


@pytest.mark.parametrize("chat", [405, [404, 400]])
@in_loop
async def test_a_server_with_only_the_chat_route_is_usable(chat):
    async with (
        canned({"/v1/chat/completions": chat}) as mock,
        discovered(mock.url) as (server, facts),
    ):
        assert (facts.kind, facts.model, facts.ranks) == ("unknown", None, None)
        assert await server.sample(0) is None
        assert await server.token_counter() is None
        assert await server.wait_until_idle(60)
        assert await server.is_listening()


@pytest.mark.parametrize(
    "odd", ["[]", "null", "{", {"data": 3, "version": [], "tp_size": "x", "workers": 1, "loads": 2}]
)
@in_loop
async def test_odd_replies_leave_facts_unknown(odd):
    async with canned({"*": odd}) as mock, discovered(mock.url) as (_, facts):
        assert (facts.model, facts.version, facts.gpus) == (None, None, None)


@pytest.mark.parametrize(
    ("routes", "remedy"),
    [
        ({"*": 401}, "--api-key"),
        ({"/v1/models": {"data": []}, "*": 401}, "--api-key"),
        ({}, "not an OpenAI-compatible server"),
        ({"*": "<html>a site</html>"}, "not an OpenAI-compatible server"),
        ({"*": 503}, "--wait-ready"),
        (router(), "no healthy worker"),
    ],
)
@in_loop
async def test_an_unusable_server_is_refused_with_the_remedy(routes, remedy):
    async with canned(routes) as mock:
        assert remedy in await refusal(mock.url)


@in_loop
async def test_an_absent_server_is_named_without_its_password():
    url = await closed_url()
    message = await refusal(url.replace("//", "//me:hunter2@") + "?key=abcd1234")
    assert f"no server at {url}: connection refused" in message
    assert "hunter2" not in message and "abcd1234" not in message


@in_loop
async def test_a_redirect_is_not_followed():
    async with canned(sglang()) as other:

        async def redirect(_):
            return web.Response(status=307, headers={"Location": f"{other.url}/v1/models"})

        async with canned({"*": redirect}) as mock:
            assert f"redirects to {other.url}" in await refusal(mock.url)
        assert other.seen == []


@in_loop
async def test_tls_is_verified_and_a_private_ca_is_accepted(tmp_path):
    need(shutil.which("openssl"), "openssl")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(f"{command} {options}".split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    async with canned(sglang(), tls=tls) as mock:
        assert "--ca-cert" in await refusal(mock.url)
        assert mock.seen == []
        async with discovered(mock.url, ca_file=str(tmp_path / "cert.pem")) as (_, facts):
            assert facts.kind == "sglang"


@pytest.mark.parametrize("route", ["/v1/models", "/ready", "/health"])
@in_loop
async def test_a_loading_server_is_waited_for(route):
    routes = sglang()
    routes[route] = replies = [503, 503, routes.get(route, 200)]
    async with canned(routes) as mock, discovered(mock.url, wait_s=30) as (_, facts):
        assert facts.model == "tiny" and len(replies) == 1


@in_loop
async def test_a_dp_aware_router_has_one_worker_with_two_ranks():
    routes = sglang(dp_size=2) | {"/metrics": capture("router_dp2/worker_metrics")}
    async with canned(routes | {"/flush_cache": 200}) as worker:
        listing = capture("router_dp2/workers").replace("http://127.0.0.1:31000", worker.url)
        front = router() | {"/workers": listing, "/flush_cache": 206}
        async with canned(front) as mock, discovered(mock.url) as (server, facts):
            assert (facts.kind, facts.workers, facts.ranks) == ("sglang-router", [worker.url], 2)
            assert (facts.version, facts.context_tokens) == ("0.5.23", 4094)
            reading = (await server.sample(0)).sources[worker.url]
            assert {n: rank.decode_steps for n, rank in reading.ranks.items()} == {"0": 23, "1": 15}
            assert await (await server.token_counter())("hello world") == 2
            await server.flush_cache()
    assert ("POST", "/flush_cache", KEY["Authorization"]) in worker.seen


@in_loop
async def test_a_worker_that_the_router_calls_unhealthy_is_still_counted():
    async with canned(sglang(port=1)) as healthy, canned(sglang(port=2)) as unhealthy:
        routes = router(healthy.url, unhealthy.url)
        routes["/workers"]["workers"][1]["is_healthy"] = False
        async with canned(routes) as mock, discovered(mock.url) as (_, facts):
            assert sorted(facts.workers) == sorted([healthy.url, unhealthy.url])
            assert "unhealthy" in facts.notes[0]


@in_loop
async def test_unreachable_workers_are_read_through_the_router():
    routes = router(await closed_url()) | {"/engine_metrics": capture("router/engine_metrics")}
    async with canned(routes) as mock, discovered(mock.url) as (server, facts):
        assert "is unreachable" in facts.notes[0]
        assert (facts.tokenizer, facts.ranks) == ("models/tiny", 2)
        sample = await server.sample(0)
        totals = [reading.totals["prompt_tokens"] for reading in sample.sources.values()]
        assert sorted(totals) == [4976 + 9001, 84562 + 6507]
        assert sample.failed == {}


@in_loop
async def test_counters_of_only_some_workers_are_not_passed_off_as_the_total():
    async with (
        canned(sglang()) as worker,
        canned(router(worker.url, await closed_url())) as mock,
        discovered(mock.url) as (server, facts),
    ):
        assert (await counters(server))["prompt_tokens"] is None
        assert facts.kv_pool_tokens is None


@in_loop
async def test_the_key_goes_to_a_worker_only_on_a_host_that_the_user_named():
    async with (
        canned(sglang()) as near,
        canned(sglang(), host="127.0.0.2") as far,
        canned(router(near.url, far.url)) as mock,
    ):
        async with discovered(mock.url + "?key=abcd1234"):
            assert {key for _, _, key in near.seen} == {KEY["Authorization"]}
            assert {key for _, _, key in far.seen} == {None}
            assert "abcd1234" not in str(far.seen)
        far.seen.clear()
        async with discovered(mock.url, far.url):
            assert {key for _, _, key in far.seen} == {KEY["Authorization"]}


@in_loop
async def test_workers_that_differ_are_noted():
    async with (
        canned(sglang(page_size=1, port=1)) as first,
        canned(sglang(page_size=16, port=2)) as second,
        canned(router(first.url, second.url)) as mock,
        discovered(mock.url) as (_, facts),
    ):
        assert facts.notes == ["the workers differ in page_size"]
        assert facts.flags["page_size"] == [1, 16]


@in_loop
async def test_prefill_and_decode_workers_keep_their_roles():
    async with (
        canned(sglang(page_size=1)) as prefill,
        canned(sglang(page_size=16, max_total_num_tokens=1000)) as decode,
        canned(router(prefill.url, decode.url, roles=("prefill", "decode"))) as mock,
        discovered(mock.url) as (_, facts),
    ):
        roles = {source.url: source.role for source in facts.metrics_sources}
        assert roles == {prefill.url: "prefill", decode.url: "decode"}
        assert (facts.flags["prefill.page_size"], facts.flags["page_size"]) == (1, 16)
        assert (facts.kv_pool_tokens, facts.decode_pool_tokens) == (4096, 1000)


@in_loop
async def test_metrics_urls_add_up_and_one_given_twice_counts_once():
    async with (
        canned({"/v1/models": {"data": []}}) as front,
        canned({"/metrics": prompt_counter(5)}) as first,
        canned({"/stats/llm": prompt_counter(7)}) as second,
    ):
        again = first.url.replace("127.0.0.1", "localhost") + "/metrics"
        async with discovered(front.url, first.url, again, f"{second.url}/stats/llm") as (
            server,
            _,
        ):
            first.routes["/metrics"] = [prompt_counter(5), prompt_counter(105)]
            second.routes["/stats/llm"] = [prompt_counter(7), prompt_counter(27)]
            assert (await counters(server))["prompt_tokens"] == 120


@in_loop
async def test_a_metrics_url_without_a_server_is_refused():
    async with canned(sglang()) as mock:
        assert "--metrics-url" in await refusal(mock.url, await closed_url())


@in_loop
async def test_a_failed_scrape_is_noted_and_a_marked_one_is_retried(monkeypatch):
    async def hang(_):
        await asyncio.sleep(30)

    async with canned(sglang()) as mock, discovered(mock.url) as (server, _):
        mock.routes["/metrics"] = [500, 500, prompt_counter(1), "x" * 2000, hang]
        assert (await server.sample(0)).failed == {mock.url: "HTTP 500"}
        assert (await server.sample(0, "end")).failed == {}
        monkeypatch.setattr(fetch, "MAX_PAGE_BYTES", 1000)
        assert "a reply of over" in (await server.sample(0)).failed[mock.url]
        monkeypatch.setattr(scraper, "_SCRAPE_TIMEOUT_S", 0.05)
        assert "no answer" in (await server.sample(0)).failed[mock.url]


@pytest.mark.parametrize(
    ("routes", "words"),
    [
        (sglang() | {"/flush_cache": 400}, "requests are still running"),
        (sglang() | {"/flush_cache": 401}, "HTTP 401.*--admin-api-key"),
        (real_vllm(), "HTTP 404.*VLLM_SERVER_DEV_MODE=1"),
    ],
)
@in_loop
async def test_a_refused_flush_names_its_cause(routes, words):
    async with canned(routes) as mock, discovered(mock.url) as (server, _):
        with pytest.raises(FlushRefused, match=words):
            await server.flush_cache()


@in_loop
async def test_a_flush_reaches_every_server_that_is_named_behind_a_gateway():
    async with (
        canned({"/v1/models": {"data": []}}) as gateway,
        canned(sglang(port=1) | {"/flush_cache": [400, 200]}) as busy_at_first,
        canned(sglang(port=2) | {"/flush_cache": 200}) as idle,
        discovered(gateway.url, busy_at_first.url, idle.url) as (server, _),
    ):
        await server.flush_cache()
    methods = [[method for method, _, _ in each.seen] for each in (gateway, busy_at_first, idle)]
    assert [each.count("POST") for each in methods] == [0, 2, 1]


def busy(running, steps):
    passes = f'sglang:cuda_graph_passes_total{{mode="decode_none"}} {steps}'
    return f"sglang:num_running_reqs {running}\n{passes}\n"


@in_loop
async def test_draining_waits_for_running_requests_up_to_the_limit():
    async with canned(sglang()) as mock, discovered(mock.url) as (server, _):
        mock.routes["/metrics"] = busy(2, 1)
        assert not await server.wait_until_idle(0.1)
        mock.routes["/metrics"] = pages = [busy(2, 1), busy(1, 2), busy(0, 3), busy(0, 4)]
        assert await server.wait_until_idle(30)
        assert len(pages) == 1


@in_loop
async def test_a_gauge_that_stays_up_while_no_step_runs_is_stale(monkeypatch):
    monkeypatch.setattr(scraper, "_STALE_AFTER_S", 0.05)
    async with (
        canned(sglang() | {"/metrics": busy(2, 9)}) as mock,
        discovered(mock.url) as (server, _),
    ):
        assert await server.wait_until_idle(30)


@in_loop
async def test_a_server_that_has_gone_is_not_listening():
    async with contextlib.AsyncExitStack() as running:
        mock = await running.enter_async_context(canned(sglang()))
        async with discovered(mock.url) as (server, _):
            assert await server.is_listening()
            await running.aclose()
            assert not await server.is_listening()
