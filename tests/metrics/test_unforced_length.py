"""A result says when the output's length was not forced on Messages or Responses."""

import pytest

from tests.metrics.runs import request, write_run
from treeplay.store.manifest import ServerFacts

WHOLE = request(tokens=20, finish_reason="length")
FORCING_FLAGS = {"preferred_sampling_params.ignore_eos": True}


def half_as_long(finish_reason):
    return request(tokens=10, asked_output_tokens=20, finish_reason=finish_reason)


def warning_of(result):
    return dict(zip(result["warning_codes"], result["warnings"], strict=True)).get(
        "length_not_forced"
    )


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_replies_that_stop_by_themselves_are_a_warning_with_their_share(tmp_path, api):
    result = write_run(tmp_path, [WHOLE, half_as_long("stop")], api=api)
    assert (result["valid"], result["tokens"]["stopped_early"]) == (True, 1)
    assert "1 reply stopped early and 75.0% of the requested output" in warning_of(result)
    assert "SGLang" not in warning_of(result)


@pytest.mark.parametrize(("api", "finish_reason"), [("chat", "stop"), ("messages", "length")])
def test_other_short_replies_still_make_the_run_invalid(tmp_path, api, finish_reason):
    result = write_run(tmp_path, [WHOLE, half_as_long(finish_reason)], api=api)
    assert (result["invalid_reason_codes"], warning_of(result)) == (["short_replies"], None)


@pytest.mark.parametrize(
    ("kind", "flags", "api", "remedy"),
    [
        ("sglang", FORCING_FLAGS, "messages", "--api chat"),
        ("sglang", {"tp_size": 1}, "responses", "--preferred-sampling-params"),
        ("sglang", FORCING_FLAGS, "responses", None),
        ("sglang", {"tp_size": 1}, "chat", None),
        ("vllm", {}, "messages", None),
    ],
)
def test_a_server_that_cannot_force_it_is_named_even_if_no_reply_stopped(
    tmp_path, kind, flags, api, remedy
):
    facts = ServerFacts(kind=kind, flags=flags)
    warning = warning_of(write_run(tmp_path, [WHOLE], facts=facts, api=api))
    assert remedy in warning if remedy else warning is None
