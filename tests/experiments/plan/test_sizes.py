import json
from argparse import ArgumentTypeError

import pytest

from tests.support import CAPTURES
from treeplay.experiments.plan.inputs import in_tokens
from treeplay.servers.dialects.sglang import add_server_info
from treeplay.servers.discovery.facts import combine_facts
from treeplay.store.manifest import ServerFacts
from treeplay.values import gigabytes, tokens_or_bytes


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("40G", 40 * 10**9),
        ("40GB", 10**7),
        ("1.5 tb", 375 * 10**6),
        ("4GiB", 1_073_741),
        ("0GB", 0),
    ],
)
def test_only_a_b_makes_a_size_bytes(text, tokens):
    assert in_tokens(tokens_or_bytes(text), 4000) == tokens


def test_hicache_size_is_in_decimal_gb():
    assert [in_tokens(gigabytes(text), 4000) for text in ("200", "200GB")] == [5 * 10**7] * 2


@pytest.mark.parametrize("text", ["GB", "-1GB", "1.2.3GB", "4iB", "4PB", "1e400GB"])
def test_a_bad_size_is_refused(text):
    with pytest.raises(ArgumentTypeError):
        tokens_or_bytes(text)


def facts_of(capture):
    facts = ServerFacts()
    add_server_info(facts, json.loads((CAPTURES / capture / "server_info.body").read_text()))
    return facts


def test_sglang_reports_the_size_of_a_token_unless_rounding_hides_it():
    # 0.125 GiB for 262,144 tokens, and "0.002" for 4,096 of the same model.
    exact, rounded = facts_of("sglang_flags"), facts_of("sglang_hicache")
    assert (exact.kv_bytes_per_token, rounded.kv_bytes_per_token) == (512, None)
    assert combine_facts([exact, exact], [None, None]).kv_bytes_per_token == 512
    assert combine_facts([exact, rounded], [None, None]).kv_bytes_per_token is None
