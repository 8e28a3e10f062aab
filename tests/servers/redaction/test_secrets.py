import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.servers.canned_server import capture
from treeplay.servers.redaction.secrets import REDACTED, Secrets


def test_only_the_key_changes_in_a_real_server_info():
    text = capture("sglang_flags/server_info")
    assert Secrets().redact(json.loads(text)) == json.loads(
        text.replace("dummy-test-key", REDACTED)
    )


@pytest.mark.parametrize(
    "name",
    [
        *("admin_api_key", "ssl_keyfile_password", "watermark_key_b", "HF_TOKEN", "PGPASSWORD"),
        *("AWS_ACCESS_KEY_ID", "apiKey", "X-Auth-Token", "GITHUB_TOKEN_2", "client.secret"),
    ],
)
def test_a_secret_name_hides_its_value_everywhere(name):
    redacted = Secrets().redact({"first": "was abcd1234", name: "abcd1234"})
    assert redacted == {"first": f"was {REDACTED}", name: REDACTED}


@pytest.mark.parametrize(
    "name",
    [
        *("max_total_tokens", "tokenizer_path", "bos_token", "ssl_keyfile", "routing_key"),
        *("speculative_token_map", "SGLANG_SIMULATE_ACC_TOKEN_MODE", "TOKENIZERS_PARALLELISM"),
    ],
)
def test_a_harmless_name_keeps_its_value(name):
    assert Secrets().redact({name: "abcd1234"}) == {name: "abcd1234"}


@pytest.mark.parametrize(
    "shape",
    [
        "serve --api-key @ --port 1",
        "serve --api-key=@",
        "serve --ssl-keyfile-password '@' --port 1",
        "HF_TOKEN=@ serve",
        '{"secret_key": "@", "size": 1}',
        "redis://@\x00db.test:1/0",
        "https://db.test/?sig=@",
        ["serve", "--api-key", "@", "--port", "1"],
        {"header": ["X-Team: @"]},
        {"headers": {"X-Team": "@"}},
    ],
)
def test_a_secret_inside_text_is_hidden_however_short(shape):
    def filled(value):
        return json.loads(json.dumps(shape).replace("@", value).replace("\\u0000", "@"))

    for secret in ("x", "abcd1234"):
        assert Secrets().redact(filled(secret)) == filled(REDACTED)


@pytest.mark.parametrize("key", ["x", "EMPTY", "", "pass"])
def test_a_trivial_key_does_not_shred_text(key):
    secrets = Secrets()
    secrets.add(key)
    assert secrets.scrub("max x EMPTY passes") == "max x EMPTY passes"


def test_a_password_in_a_url_is_hidden_in_each_encoding():
    secrets = Secrets()
    secrets.add_url("http://Aladdin:open%20sesame@h.test/?key=a%2Fb%2Fc")
    forms = ["open sesame", "open%20sesame", "open+sesame", "QWxhZGRpbjpvcGVuIHNlc2FtZQ==", "a/b/c"]
    assert [secrets.scrub(form) for form in forms] == [REDACTED] * 5


@pytest.mark.parametrize("url", ["me:hunter2@h.test", "http://me:hunter2@h:port/a@b"])
def test_a_password_is_found_in_a_url_that_does_not_parse(url):
    secrets = Secrets()
    secrets.add_url(url)
    assert "hunter2" not in secrets.scrub(f"bad: {url}")


def test_a_bearer_token_is_hidden_when_a_server_quotes_it():
    secrets = Secrets()
    secrets.add_header("Authorization", "Bearer sk-1234")
    secrets.add_header("Content-Type", "application/json")
    assert (
        secrets.scrub("bad key sk-1234, application/json")
        == f"bad key {REDACTED}, application/json"
    )


def test_a_rank_after_a_worker_url_is_not_a_password():
    assert Secrets().redact("http://10.0.0.1:31000@1") == "http://10.0.0.1:31000@1"


@given(st.text('abcXYZ019+/=%&"\\.*', min_size=8), st.text(), st.text())
def test_no_known_secret_survives_in_any_text(secret, before, after):
    secrets = Secrets()
    secrets.add(secret)
    assert secret not in secrets.scrub(before + secret + after)
