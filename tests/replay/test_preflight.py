"""These tests check what the preflight finds out, and the request bodies that follow from it."""

import asyncio
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.scripted import Scripted
from tests.replay.wire import DONE, FINISH, TEXT, error, usage
from treeplay.errors import InputError
from treeplay.replay.prepare.preflight import preflight
from treeplay.replay.send.body import BodyFields
from treeplay.servers.dialects.dynamo import session_control
from treeplay.servers.discovery.server import Server
from treeplay.servers.endpoint import parse_endpoint
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.manifest import ChatTemplate, ServerFacts
from treeplay.traces.blocks import length
from treeplay.traces.model import Layout, Request
from treeplay.traces.text import fitting

SGLANG_FIELDS = {"return_cached_tokens_details", "return_spec_tokens_details"}


def run_preflight(rejects, status=400, owner="acme", **flags):
    """Return the facts and the bodies tried. The template adds 3 tokens, and 4 a message."""

    async def script(call):
        if isinstance(rejection := rejects(call.body), tuple):
            call.reply(*rejection)
        elif rejection and status == 200:
            await call.stream(error(rejection) + DONE)
        elif rejection:
            call.reply(status, json.dumps({"error": str(rejection)}).encode())
        else:
            tokens = 3 + 5 * len(call.body["messages"])
            await call.stream(TEXT + FINISH + usage(tokens, 1) + DONE)

    async def probe(url):
        async with Server([parse_endpoint(url)], [], Secrets()) as server:
            await server.discover()
            await preflight(Settings(**flags), server, has_turns=True)
            return server.facts

    pages = {"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}}
    with Scripted(script, pages, scripts_preflight=True) as server:
        return asyncio.run(probe(server.url)), [call.body for call in server.preflights]


def test_a_missing_route_is_refused_before_the_load():
    with pytest.raises(InputError, match=r"does not serve /v1/chat/completions.*HTTP 404"):
        run_preflight(lambda body: "no such route", status=404)


def body_for(facts, **flags):
    return json.loads(BodyFields(Settings(**flags), facts).encode(7) + b"[]}")


REJECTIONS = {
    "nothing": (lambda body: None, set()),
    "unknown fields": (lambda body: body.keys() & SGLANG_FIELDS, SGLANG_FIELDS),
    "without saying why": (lambda body: "ignore_eos" in body and "bad request", {"ignore_eos"}),
    "the old limit": (lambda body: "max_tokens" in body, {"max_tokens"}),
    "the new limit": (lambda body: "max_completion_tokens" in body, {"max_completion_tokens"}),
    "both limits at once": (
        lambda body: {"max_tokens", "max_completion_tokens"} <= body.keys(),
        {"max_completion_tokens"},
    ),
    "running usage": (
        lambda body: "continuous_usage_stats" in body.get("stream_options", ()),
        {"stream_options.continuous_usage_stats"},
    ),
    "any options": (lambda body: "stream_options" in body, {"stream_options"}),
}


@pytest.mark.parametrize(("rejects", "left_out"), REJECTIONS.values(), ids=REJECTIONS)
def test_only_rejected_fields_are_left_out(rejects, left_out):
    facts, _ = run_preflight(rejects, status=422)
    assert facts.left_out_fields.keys() == left_out
    assert not rejects(body_for(facts))
    assert facts.template == ChatTemplate(tokens=7, tokens_a_message=4)


@pytest.mark.parametrize("status", [200, 403, 500])
def test_another_error_is_a_rejection_only_if_it_always_comes_with_the_field(status):
    facts, _ = run_preflight(lambda body: "ignore_eos" in body and "odd", status)
    assert facts.left_out_fields == {"ignore_eos": "odd"}
    assert run_preflight(lambda body: "out of memory", status)[0].left_out_fields == {}
    by_chance = itertools.cycle(["out of memory", "out of memory", None])
    assert run_preflight(lambda body: next(by_chance), status)[0].left_out_fields == {}


@pytest.mark.parametrize("busy_at", [0, 3])
def test_a_busy_moment_does_not_hide_a_rejection(busy_at):
    asked = itertools.count()
    facts, _ = run_preflight(
        lambda body: (429, b"slow down") if next(asked) == busy_at else body.keys() & SGLANG_FIELDS
    )
    assert facts.left_out_fields.keys() == SGLANG_FIELDS


def test_a_gateway_that_takes_no_limit_under_sixteen_is_still_tried():
    facts, _ = run_preflight(lambda body: body.get("max_tokens", 0) < 16 or "ignore_eos" in body)
    assert facts.left_out_fields.keys() == {"ignore_eos"}


def test_nothing_is_left_out_for_a_server_that_rejects_every_request():
    facts, tried = run_preflight(lambda body: "no such model")
    assert (facts.left_out_fields, facts.template, len(tried)) == ({}, None, 5)


@pytest.mark.parametrize("owner", ["tensorrt_llm", "llamacpp"])
def test_a_known_server_never_sees_a_field_of_another(owner):
    facts, tried = run_preflight(lambda body: None, owner=owner)
    assert not any(body.keys() & SGLANG_FIELDS for body in [*tried, body_for(facts)])
    has_both_limits = ["max_completion_tokens" in body for body in [*tried, body_for(facts)]]
    assert set(has_both_limits) == {owner == "llamacpp"}


@pytest.mark.parametrize("has_system", [True, False])
@pytest.mark.parametrize("status", [400, 500])
def test_a_template_that_demands_alternating_roles_is_found(has_system, status):
    def rejects(body):
        roles = [message["role"] for message in body["messages"]]
        roles = roles[1:] if has_system and roles[0] == "system" else roles
        wanted = itertools.cycle(["user", "assistant"])
        return any(map(str.__ne__, roles, wanted)) and "no"

    assert run_preflight(rejects, status)[0].template == ChatTemplate(True, has_system, 7, 4)


def test_a_dynamo_that_rejects_session_control_gets_the_header():
    facts, tried = run_preflight(lambda body: "nvext" in body, dynamo_sessions=3600.0)
    assert tried[0]["nvext"]["session_control"] | {"session_id": ""} == {
        "session_id": "",
        "action": "bind",
        "timeout": 3600,
    }
    assert ("nvext" in facts.left_out_fields, "X-Dynamo-Session-ID" in facts.notes[0]) == (
        True,
        True,
    )


def test_the_users_fields_remove_and_join_ours():
    extra = {"stream_options": {"continuous_usage_stats": None}, "max_tokens": None, "model": None}
    fields = BodyFields(
        Settings(extra_body=extra | {"nvext": {"a": 1}}), ServerFacts(kind="dynamo")
    )
    assert json.loads(
        fields.encode(7, added_fields=session_control("k", 60, is_last=True)) + b"[]}"
    ) == {
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_completion_tokens": 7,
        "ignore_eos": True,
        "nvext": {"session_control": {"session_id": "k", "action": "close"}, "a": 1},
        "messages": [],
    }


def request_of(roles):
    blocks = 2 * len(roles)
    layout = Layout(range(0, blocks, 2), roles.encode())
    return Request(0, 0, 64 * blocks + 5, 1, blocks=((7, blocks),), layout=layout)


@given(st.from_regex("s?[ua]{0,6}u", fullmatch=True), st.booleans(), st.integers(1, 900))
def test_a_fitted_prompt_alternates_and_has_the_length_asked(roles, has_system, tokens):
    request = fitting.alternating(request_of(roles), has_system)
    tokens = min(tokens, request.input_tokens - 1)
    for fitted in (request, short := fitting.shortened(request, tokens, 64)):
        turns = fitted.layout.roles.decode().removeprefix("s" if has_system else "")
        assert turns == "ua" * (len(turns) // 2) + "u"
        assert list(fitted.layout.starts) == sorted({0, *fitted.layout.starts})
    assert 64 * length(short.blocks) < short.input_tokens == tokens


def test_real_messages_are_joined_except_for_tool_calls():
    call = {"role": "assistant", "content": None, "tool_calls": []}
    roles = ("system", "user", "user", "assistant")
    given = [*({"role": role, "content": str(n)} for n, role in enumerate(roles)), call]
    joined = fitting.alternating_messages([json.dumps(m).encode() for m in given], False)
    assert list(map(json.loads, joined)) == [{"role": "user", "content": "0\n\n1\n\n2"}, *given[3:]]
