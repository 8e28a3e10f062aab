import random
from array import array

import pytest

from treeplay.sim.cache import PrefixCache, TokenizedPrompt, block_prompt


def prompt(*runs, tail=0, block_size=10, namespace="a"):
    tokens = block_size * sum(count for _, count in runs) + tail
    return block_prompt(namespace, runs, block_size, tokens)


def serve(cache, request, output_tokens=1):
    lease = cache.admit(request, output_tokens)
    cache.store(lease, request.tokens)
    cache.release(lease, output_tokens)
    return lease.device_hit, lease.host_hit


@pytest.mark.parametrize(("page_size", "hit"), [(1, 713), (16, 704)])
def test_full_hit_is_what_sglang_gave_for_714_tokens(page_size, hit):
    cache, text = (
        PrefixCache(4096, page_size=page_size),
        TokenizedPrompt("", (array("I", range(714)),), 714),
    )
    assert [serve(cache, text), serve(cache, text)] == [(0, 0), (hit, 0)]


def test_tiers_are_what_sglang_gave_when_three_prompts_push_out_a_fourth():
    cache = PrefixCache(4096, host_tokens=32768)
    a, b, c, d = (prompt((first, 150)) for first in (0, 1000, 2000, 3000))
    hits = [serve(cache, request, 4) for request in (a, a, b, c, d, a)]
    assert hits == [(0, 0), (1499, 0), (0, 0), (0, 0), (0, 0), (0, 1499)]


@pytest.mark.parametrize(
    ("writes_back", "prompts", "hit"),
    [(False, 3, 100), (False, 4, 0), (True, 5, 100), (True, 6, 0)],
)
def test_the_tiers_add_up_only_under_write_back(writes_back, prompts, hit):
    """The device has room for two prompts, and the host for three."""
    cache = PrefixCache(210, 310, writes_back=writes_back)
    for number in range(prompts):
        serve(cache, prompt((100 * number, 10)))
    assert serve(cache, prompt((0, 10), tail=1)) == (0, hit)


def test_a_prompt_keeps_its_room_on_a_write_back_host_while_it_is_loaded():
    cache = PrefixCache(210, 310, writes_back=True)
    for number in range(5):
        serve(cache, prompt((100 * number, 10)))
    # The fourth makes way for the first, so the host has no room for the second.
    hits = [serve(cache, prompt((first, 10), tail=1)) for first in (0, 200, 100)]
    assert hits == [(0, 100), (0, 100), (0, 0)]


def test_an_id_matches_only_after_the_same_prefix_in_the_same_namespace():
    cache = PrefixCache(1000)
    serve(cache, prompt((1, 3), (9, 2)))
    assert serve(cache, prompt((1, 2), (9, 2))) == (20, 0)
    assert serve(cache, prompt((1, 3), (9, 2), namespace="b")) == (0, 0)


def test_the_end_of_the_least_recently_used_prompt_is_evicted_first():
    cache = PrefixCache(101)
    for request in (prompt((0, 3)), prompt((0, 5)), prompt((100, 3)), prompt((200, 4))):
        serve(cache, request)
    assert cache.evicted_tokens == 20
    assert serve(cache, prompt((0, 5))) == (30, 0)


def test_generated_tokens_take_room_and_are_never_hit():
    cache = PrefixCache(1000)
    serve(cache, prompt((0, 2), tail=5), output_tokens=31)
    assert cache.evictable_tokens == 55
    assert serve(cache, prompt((0, 6))) == (20, 0)


def test_running_requests_share_a_prefix_and_hold_room_for_their_output():
    cache = PrefixCache(100)
    cache.store(cache.admit(prompt((0, 6)), 20), 60)
    assert cache.admit(prompt((0, 7)), 11) is None
    assert cache.admit(prompt((0, 7)), 10).device_hit == 60


def test_a_prefix_is_hit_only_as_far_as_it_has_been_computed():
    cache = PrefixCache(1000)
    cache.store(cache.admit(prompt((0, 10)), 1), 30)
    assert cache.admit(prompt((0, 10)), 1).device_hit == 30


def test_a_disabled_or_flushed_cache_gives_no_hit():
    disabled, flushed = PrefixCache(100, enabled=False), PrefixCache(100)
    for cache in (disabled, flushed):
        serve(cache, prompt((0, 5)))
    flushed.flush()
    assert serve(disabled, prompt((0, 5))) == serve(flushed, prompt((0, 5))) == (0, 0)


def conversations(rng):
    """Yield prompts as block ids. Each extends a prefix of an earlier one."""
    seen, next_id = [[]], 0
    for _ in range(300):
        ids = rng.choice(seen[-6:])
        ids = ids[: rng.choice([len(ids), len(ids), rng.randrange(len(ids) + 1)])][:30]
        fresh = rng.randrange(1, 6)
        seen.append([*ids, *range(next_id, next_id + fresh)])
        next_id += fresh
        yield seen[-1]


def as_blocks(ids):
    return prompt(*((block_id, 1) for block_id in ids), tail=3)


def as_text(ids):
    tokens = array("I", (10 * block_id + place for block_id in ids for place in range(10)))
    return TokenizedPrompt("", (tokens,), len(tokens) + 3)


@pytest.mark.parametrize("kind", [as_blocks, as_text])
@pytest.mark.parametrize("page_size", [1, 16])
def test_with_a_large_host_tier_the_hit_is_the_longest_prefix_seen(kind, page_size):
    cache, seen = PrefixCache(416, host_tokens=10**6, page_size=page_size), set()
    for ids in conversations(random.Random(1)):
        prefixes = [tuple(ids[: end + 1]) for end in range(len(ids))]
        shared = 10 * sum(prefix in seen for prefix in prefixes)
        seen.update(prefixes)
        assert sum(serve(cache, kind(ids), 7)) == shared - shared % page_size
    assert cache.loaded_tokens > 0


@pytest.mark.parametrize("kind", [as_blocks, as_text])
@pytest.mark.parametrize(("page_size", "host_tokens"), [(1, 0), (16, 0), (1, 900), (16, 900)])
@pytest.mark.parametrize("writes_back", [False, True])
def test_no_tier_overflows_and_no_room_leaks(kind, page_size, host_tokens, writes_back):
    rng, leases = random.Random(2), []
    cache = PrefixCache(608, host_tokens, page_size, writes_back=writes_back)
    for ids in conversations(rng):
        if lease := cache.admit(kind(ids), 20):
            leases.append(lease)
        for lease in leases:
            cache.store(lease, rng.randrange(lease.prompt.tokens + 1))
        if leases and rng.random() < 0.7:
            cache.release(leases.pop(rng.randrange(len(leases))), rng.choice([0, 20]))
        assert 0 <= cache.used_tokens <= cache.used_tokens + cache.evictable_tokens <= 608
        assert cache.stored_tokens <= (608 + host_tokens if writes_back else max(608, host_tokens))
    for lease in leases:
        cache.release(lease, 0)
    assert cache.used_tokens == 0
    assert cache.admit(prompt((10**6, 60)), 8)
    assert cache.evictable_tokens == 0
