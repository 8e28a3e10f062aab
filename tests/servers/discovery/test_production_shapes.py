"""Test several nodes, PD disaggregation, hybrid pools, older releases and other engines."""

import json

import msgspec
import pytest

from tests.metrics.test_server_counters import sglang as totals
from tests.metrics.test_server_counters import summarize, vllm
from tests.servers.canned_server import canned, capture
from tests.servers.discovery.test_discovery import (
    discovered,
    facts_of,
    in_loop,
    real_vllm,
    router,
    sglang,
    short_waits,  # noqa: F401
)
from tests.support import as_json
from treeplay.metrics.server.counters import summarize_server
from treeplay.metrics.validity.front_end import front_end_warnings
from treeplay.servers.scraping.counters import read_sample
from treeplay.store.manifest import ServerFacts
from treeplay.store.result import ServerMetrics

S = 10**9


def rank(number, steps):
    labels = f'dp_rank="{number}",tp_rank="{number}",pp_rank="0"'
    return (
        f"sglang:max_total_num_tokens{{{labels}}} 1000\n"
        f"sglang:num_running_reqs{{{labels}}} 3\n"
        f'sglang:cuda_graph_passes_total{{{labels},mode="decode_cuda_graph"}} {steps}\n'
    )


def loads(*ranks, usage=0.1):
    each = {"num_running_reqs": 3, "num_waiting_reqs": 1, "token_usage": usage}
    return {"loads": [each | {"dp_rank": number} for number in ranks]}


async def measured(server, facts, *changes):
    """Return the summary of a load, during which each (server, route, page) changes."""
    samples = [await server.sample(0, "start")]
    for canned_server, route, page in changes:
        canned_server.routes[route] = page
    return as_json(summarize_server([*samples, await server.sample(1, "end")], 0, 1, facts))


@pytest.mark.parametrize("named", [(0, 1), (1, 0), (1,), ()])
@in_loop
async def test_the_nodes_of_one_server_are_merged_by_rank(named):
    def first_page(steps):
        return rank(0, steps) + totals(prompt_tokens=steps)

    first = sglang(nnodes=2, tp_size=2, attn_dp_size=2)
    first |= {"/metrics": first_page(0), "/v1/loads": loads(0, 1)}
    async with canned(first) as one, canned({"/metrics": rank(1, 0)}) as two:
        urls = [(one, two)[number].url for number in named]
        async with discovered(one.url, *urls) as (server, facts):
            changes = (one, "/metrics", first_page(10)), (two, "/metrics", rank(1, 7))
            summary = await measured(server, facts, *changes)
    assert (facts.ranks, summary["peak"]["running"], summary["peak"]["queued"]) == (2, 6, 2)
    assert summary["counters"]["prompt_tokens"] == 10
    assert summary["counters"]["decode_steps"] == (17 if named else None)
    assert any("name every node" in note for note in facts.notes) == (not named)


@pytest.mark.parametrize("lists_shards", [True, False])
@in_loop
async def test_an_older_releases_evictions_count_once_for_all_shards(lists_shards):
    def page(evicted):
        shards = [f'sglang:max_total_num_tokens{{tp_rank="{n}"}} 9\n' for n in range(4)]
        return "".join(shards[: 4 if lists_shards else 1]) + totals(evicted_tokens=evicted)

    flags = {"version": "0.5.16", "tp_size": 4, "device": "cpu" if lists_shards else "cuda"}
    async with canned(sglang(**flags) | {"/metrics": page(0)}) as one, discovered(one.url) as found:
        summary = await measured(*found, (one, "/metrics", page(4000)))
    assert summary["counters"]["evicted_tokens"] == 1000


def test_a_mamba_pool_counts_toward_the_use_of_memory():
    page = "sglang:token_usage 0.9\nsglang:mamba_usage 0.9\n"
    for text, usage in ((page, 0.9), (page.replace("mamba_usage 0.9", "mamba_usage 0"), 0.1)):
        sample = read_sample({"s": text}, {}, 0, loads={"s": json.dumps(loads(0))})
        assert sample.sources["s"].ranks["0"].kv_usage == usage
        assert summarize_server([sample], 0, 1).is_hybrid == (usage == 0.9)


def test_the_waits_for_the_other_side_count_as_queued():
    names = ("queue", "decode_prealloc_queue", "decode_transfer_queue")
    page = "".join(f"sglang:num_{name}_reqs 2\n" for name in names)
    assert summarize(page, page)["peak"]["queued"] == 6


@pytest.mark.parametrize("roles", [{"p": "prefill", "d": "decode"}, {"p": "prefill"}, {}])
def test_disaggregated_vllm_takes_its_hit_from_the_prefill_side(roles):
    def pages(n):
        both = {"prompt_tokens": 1000 * n, "prefix_cache_queries": 1000 * n, "request_success": n}
        return {
            "p": vllm(**both, generation_tokens=n, prefix_cache_hits=250 * n),
            "d": vllm(**both, generation_tokens=50 * n, external_prefix_cache_hits=1000 * n),
        }

    summary = summarize(pages(0), pages(4), roles=roles)
    assert (summary["hit_rate"], summary["prefill_sources"]) == (0.25, 1)
    assert (summary["counters"]["output_tokens"], summary["counters"]["requests"]) == (200, 4)


@pytest.mark.parametrize("missing", [range(3, 13), range(0, 5)], ids=["the end", "the start"])
def test_counters_that_cover_only_a_part_of_the_load_are_null(missing):
    pages = [
        None if s in missing else totals(prompt_tokens=9 * s, cached_tokens=s) for s in range(13)
    ]
    summary = summarize(*pages)
    assert (summary["hit_rate"], summary["counters"]["prompt_tokens"]) == (None, None)
    assert "could be read only from" in summary["reason"]


def test_a_gap_in_the_middle_costs_the_counters_nothing():
    pages = [
        None if 2 < s < 10 else totals(prompt_tokens=10 * s, cached_tokens=s) for s in range(13)
    ]
    assert summarize(*pages)["hit_rate"] == 0.1


@pytest.mark.parametrize(("cores", "processes", "is_limit"), [(1, 1, 1), (0.6, 1, 0), (1, 4, 0)])
def test_a_saturated_http_process_is_named_as_the_limit(cores, processes, is_limit):
    pages = [
        totals('component="tokenizer"', process_cpu_seconds=100 + (s + 2) // 5 * 5 * cores)
        for s in range(15)
    ]
    used = msgspec.convert(summarize(*pages), ServerMetrics)
    facts = ServerFacts(kind="sglang", flags={"tokenizer_worker_num": processes})
    assert used.front_end_cpu == {"tokenizer": cores}
    assert [
        "--tokenizer-worker-num" in each.text for each in front_end_warnings(used, facts, None)
    ] == [True] * is_limit


def dynamo(mode):
    return {
        "/v1/models": capture("dynamo/v1_models"),
        "/health": capture(f"dynamo/{mode}_health"),
        "/metrics": capture(f"dynamo/{mode}_metrics"),
    }


@pytest.mark.parametrize(("mode", "ranks"), [("unified", (1, None)), ("split", (2, 1))])
@in_loop
async def test_dynamos_front_end_is_counted_from_its_first_request(mode, ranks):
    async with canned(dynamo(mode)) as front, discovered(front.url) as (server, facts):
        page = front.routes["/metrics"]
        front.routes["/metrics"] = "dynamo_frontend_disconnected_clients 0\n"
        summary = await measured(server, facts, (front, "/metrics", page))
    assert (facts.kind, facts.page_size, (facts.ranks, facts.prefill_ranks)) == (
        "dynamo",
        64,
        ranks,
    )
    assert summary["hit_rate"] == 1408 / 2162


@in_loop
async def test_dynamos_named_workers_are_counted_in_place_of_its_front_end():
    def worker(role, n):
        labels = f'dynamo_component="{role}"'
        return totals(
            labels, prompt_tokens=100 * n, cached_tokens=(30 if role == "prefill" else 99) * n
        )

    async with (
        canned(dynamo("split")) as front,
        canned({"/metrics": worker("prefill", 0)}) as prefill,
        canned({"/metrics": worker("backend", 0)}) as decode,
        discovered(front.url, front.url, prefill.url, decode.url) as (server, facts),
    ):
        server.on_metrics_page((kept := []).append)
        changes = (
            (prefill, "/metrics", worker("prefill", 1)),
            (decode, "/metrics", worker("backend", 1)),
        )
        summary = await measured(server, facts, *changes)
    assert (facts.kind, summary["hit_rate"]) == ("dynamo", 0.3)
    assert {page.source for page in kept} == {front.url, prefill.url, decode.url}


@in_loop
async def test_another_server_of_nvidias_is_not_dynamo():
    async with (
        canned({"/v1/models": capture("dynamo/v1_models")}) as one,
        discovered(one.url) as found,
    ):
        assert found[1].kind == "unknown"


@in_loop
async def test_tensorrt_llm_is_read_at_its_own_route():
    def page(n):
        return (
            'trtllm_parallel_config_info{gpu_count="8"} 1\n'
            f"trtllm_prompt_tokens_total {1000 * n}\ntrtllm_prompt_cached_tokens_total {600 * n}\n"
            + "".join(
                f'trtllm_spec_decode_{name}_tokens_total{{token_position="{place}"}} {count * n}\n'
                for name, counts in (("drafted", (10, 10)), ("accepted", (8, 7)))
                for place, count in enumerate(counts)
            )
        )

    routes = {"/v1/models": {"data": [{"id": "m", "owned_by": "tensorrt_llm"}]}}
    routes |= {"/version": {"version": "1.3.0"}, "/prometheus/metrics": page(0)}
    async with canned(routes) as one, discovered(one.url) as (server, facts):
        summary = await measured(server, facts, (one, "/prometheus/metrics", page(1)))
    assert (facts.kind_and_version, facts.gpus) == ("trtllm 1.3.0", 8)
    assert (summary["hit_rate"], summary["accept_length"]) == (0.6, 2.5)
    assert "/metrics" not in [path for _, path, _ in one.seen]


class TensorRtLlm:
    """This mock reports no launch time, and lists a counter only after its first increase."""

    def __init__(self, config='trtllm_parallel_config_info{gpu_count="8"} 1\n', served=0):
        self._config, self.served = config, served
        self.routes = {
            "/v1/models": {"data": [{"id": "m", "owned_by": "tensorrt_llm"}]},
            "/version": {"version": "1.3.0"},
            "/prometheus/metrics": self._page,
            "/v1/chat/completions": self.serve,
        }

    async def serve(self, request=None):
        if request and not (await request.json()).get("messages"):
            return 400
        self.served += 1
        return {}

    async def _page(self, _):
        totals = {"request_success": self.served, "generation_tokens": 4 * self.served}
        return self._config + "".join(f"trtllm_{k}_total {n}\n" for k, n in totals.items() if n)


async def requests_counted(server, engine):
    samples = [await server.sample(0, "start")]
    await engine.serve()
    return summarize_server([*samples, await server.sample(1, "end")], 0, 1).counters.requests


@in_loop
async def test_a_fresh_tensorrt_llm_is_counted_from_its_first_request():
    engine = TensorRtLlm()
    async with canned(engine.routes) as one, discovered(one.url) as (server, _):
        assert await requests_counted(server, engine) == 1


@in_loop
async def test_a_tensorrt_llm_whose_page_is_still_empty_is_read_later():
    engine = TensorRtLlm(config="")
    async with canned(engine.routes) as one, discovered(one.url) as (server, _):
        await engine.serve()
        assert await requests_counted(server, engine) == 1


@pytest.mark.parametrize("served", [0, 5])
@pytest.mark.parametrize("other", ["{one}/prometheus/metrics", "{two}", "{two}/prometheus/metrics"])
@in_loop
async def test_one_tensorrt_llm_under_two_addresses_counts_once(other, served):
    engine = TensorRtLlm(served=served)
    async with canned(engine.routes) as one, canned(engine.routes) as two:
        urls = one.url, other.format(one=one.url, two=two.url)
        async with discovered(one.url, *urls) as (server, facts):
            assert (facts.gpus, len(facts.metrics_sources), facts.version) == (8, 1, "1.3.0")
            assert await requests_counted(server, engine) == 1


class BusyTensorRtLlm(TensorRtLlm):
    """Another client's request ends between any two readings."""

    async def _page(self, request):
        self.served += 1
        return await super()._page(request)


@pytest.mark.parametrize(("engines", "gpus"), [(1, 8), (2, 16)])
@in_loop
async def test_a_busy_server_under_two_addresses_counts_once(engines, gpus):
    busy = [BusyTensorRtLlm(served=1000 * number) for number in range(engines)]
    async with (
        canned(busy[0].routes) as one,
        canned(busy[-1].routes) as two,
        discovered(one.url, one.url, two.url) as (_, facts),
    ):
        assert facts.gpus == gpus


@pytest.mark.parametrize("served", [0, 5])
@in_loop
async def test_two_servers_whose_pages_are_equal_count_twice(served):
    async with (
        canned(TensorRtLlm(served=served).routes) as one,
        canned(TensorRtLlm(served=served).routes) as two,
        discovered(one.url, one.url, two.url) as (_, facts),
    ):
        assert (facts.gpus, len(facts.metrics_sources)) == (16, 2)


@pytest.mark.parametrize(
    "routes",
    [
        sglang(device="cuda", tp_size=8),
        sglang(device="cuda", tp_size=8) | {"/metrics": 404},
        real_vllm(device_config={"device": "cuda"}, parallel_config={"tensor_parallel_size": 8}),
    ],
)
@in_loop
async def test_a_server_that_identifies_its_launch_counts_once_without_a_request(routes):
    alone = await facts_of(routes)
    async with (
        canned(routes) as one,
        canned(routes) as two,
        canned(router(one.url, two.url)) as front,
    ):
        for urls in ((one.url, one.url, two.url), (front.url,)):
            async with discovered(*urls) as (_, facts):
                assert (facts.gpus, facts.kv_pool_tokens) == (8, alone.kv_pool_tokens)
    assert "POST" not in [method for method, _, _ in front.seen + two.seen]


@pytest.mark.parametrize(
    ("listing", "worker", "kind", "title", "drops_usage"),
    [
        ("router/split_workers", sglang, "sglang-router", "sglang-router (workers: 0.5.23)", True),
        ("smg/workers", sglang, "smg", "smg (workers: 0.5.23)", False),
        ("vllm_router/workers", real_vllm, "vllm", "vllm-router (workers: vllm 0.36.0)", True),
    ],
)
@in_loop
async def test_a_router_is_named_apart_from_its_workers(listing, worker, kind, title, drops_usage):
    async with canned(worker()) as one:
        entry = json.loads(capture(listing))["workers"][0] | {"url": one.url}
        facts = await facts_of(router() | {"/workers": {"workers": [entry]}})
    assert (facts.kind, facts.kind_and_version) == (kind, title)
    assert facts.dropped_fields == ["stream_options.continuous_usage_stats"] * drops_usage


@in_loop
async def test_a_router_is_known_by_its_workers():
    routes = {
        "/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]},
        "/metrics": vllm(prompt_tokens=0),
    }
    async with (
        canned(routes) as prefill,
        canned(routes) as decode,
        canned(router(prefill.url, decode.url, roles=("prefill", "decode"))) as front,
        discovered(front.url) as (_, facts),
    ):
        assert (facts.kind, facts.is_split, len(facts.workers)) == ("vllm", True, 2)


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/api/v3", "/api/v3/chat/completions"),
        ("/v1beta/openai/chat/completions", "/v1beta/openai/chat/completions"),
        ("/invocations", "/invocations"),
        ("/team/v1", "/team/v1/chat/completions"),
    ],
)
@in_loop
async def test_a_url_leads_to_the_route_that_the_server_has(path, route):
    async with canned({route: 400}) as one, discovered(one.url + path) as (server, _):
        [endpoint] = server.endpoints
    assert endpoint.url(endpoint.route_for("/v1/chat/completions")).path == route


@in_loop
async def test_a_flush_also_clears_the_storage_tier():
    routes = sglang(hicache_storage_backend="file") | {"*": 200}
    async with canned(routes) as one, discovered(one.url) as (server, _):
        await server.flush_cache()
    posted = {path for method, path, _ in one.seen if method == "POST"}
    assert posted == {"/flush_cache", "/hicache/storage-backend/clear"}
