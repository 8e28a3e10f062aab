"""Test that a format claims a file only if the content identifies it, and the rest is refused."""

import json

import pytest

from tests.traces.agent_logs import load, outline, save
from treeplay.errors import InputError
from treeplay.traces.trace_set import TraceSet, valid_items

USAGE = {"input_tokens": 9000, "output_tokens": 150}
USER_MESSAGE = {"role": "user", "content": "Pour a cup."}
QWEN_REPLY = {"type": "assistant", "uuid": "a", "session_id": "s", "parent_tool_use_id": None}
UNKNOWN = {
    "Cline's messages": [
        {"ts": 1769000000000, "type": "say", "say": "task", "text": "Pour a cup."},
        {"ts": 1769000001000, "type": "say", "say": "api_req_started", "text": "{}"},
    ],
    "parts of messages": [{"type": "text", "text": "Pour a cup."}, {"type": "step-start"}],
    "a chat": [{"speaker": "Ann", "text": "Tea?"}, {"speaker": "bot", "text": "Yes."}],
    "a dialogue": [{"turns": [{"speaker": "USER", "text": "Tea?"}]}],
    "pi": [{"type": "session", "id": "s"}, {"type": "message", "message": USER_MESSAGE}],
    "Langfuse": [{"trace": {"id": "t"}, "observations": [{"type": "GENERATION"}]}],
    "OpenHands' events": [{"id": 0, "source": "user", "message": "Tea?", "action": "message"}],
    "a run and its prompt": [{"prompt": "Pour a cup.", "steps": [{"tool": "pour"}]}],
    "codex exec": [{"type": "thread.started"}, {"type": "turn.completed", "usage": USAGE}],
    "claude's result": [{"type": "result", "session_id": "s", "num_turns": 9, "usage": USAGE}],
    "Gemini's stream": [{"type": "init", "session_id": "s"}, {"type": "message", **USER_MESSAGE}],
    "Qwen Code's stream": [QWEN_REPLY | {"message": {"id": "a", "usage": USAGE}}],
    "counts whose cache is unclear": [
        USER_MESSAGE,
        {"role": "assistant", "content": "Done.", "usage": {"input": 9, "cacheRead": 3000}},
    ],
}


@pytest.mark.parametrize("log", UNKNOWN)
def test_an_unknown_log_is_refused_with_a_pointer_to_record(tmp_path, log):
    path = str(save(tmp_path, {"log.jsonl": UNKNOWN[log]}) / "log.jsonl")
    with pytest.raises(InputError, match=r"log\.jsonl:1: .*treeplay record"):
        next(valid_items(TraceSet(path).trees(), path, True, print))


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Tea?"},
        {"id": 1, "text": "Tea?", "type": "trivia"},
        {"text": "Tea?", "timestamp": "2026-01-31T12:00:00Z"},
        {"type": "single_turn", "text": "Tea?", "timestamp": "2026-01-31T12:00:00Z"},
        {"type": "chat", "prompt": "Tea?", "timestamp": "2026-01-31T12:00:00Z"},
        {"type": "Algebra", "problem": "Tea?"},
        {"type": "call", "model": "m", "usage": USAGE},
    ],
)
def test_a_row_that_is_plainly_a_request_is_still_one(tmp_path, row):
    [tree], _ = load(save(tmp_path, {"rows.jsonl": [row]}))
    assert len(tree.requests) == 1


def test_a_column_settles_that_a_text_is_a_prompt(tmp_path):
    trees, _ = load(save(tmp_path, {"rows.jsonl": UNKNOWN["a chat"]}), columns={"prompt": "text"})
    assert len(trees) == 2


@pytest.mark.parametrize(
    "counts",
    [
        lambda n: {"metrics": {"tokens": {"prompt": 10, "completion": 150, "cached": n - 10}}},
        lambda n: {"metrics": {"tokens": {"prompt": n, "completion": 150, "cached": 640}}},
        lambda n: {"metrics": {"inputTokens": n, "outputTokens": 150}},
        lambda n: {"metadata": {"usage": {"prompt_tokens": n, "completion_tokens": 150}}},
        lambda n: {
            "usage": {"inputTokens": 10, "outputTokens": 150, "cacheCreationInputTokens": n - 10}
        },
    ],
)
@pytest.mark.parametrize("wrap", [list, lambda messages: {"messages": messages}])
def test_a_trajectorys_counts_are_used_and_its_missing_text_is_generated(tmp_path, counts, wrap):
    first, second = ({"role": "assistant", "content": "Done."} | counts(n) for n in (9600, 10_240))
    (tmp_path / "run.json").write_text(
        json.dumps(wrap([USER_MESSAGE, first, USER_MESSAGE, second]))
    )
    [tree], [note] = load(tmp_path)
    assert outline(tree) == [(0, 9600, 150, 0), (0, 10_240, 150, 9600)]
    assert not any(request.text for request in tree.requests)
    assert "generated" in note.message
