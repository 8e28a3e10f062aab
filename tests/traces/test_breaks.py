"""The cause of a prefix break is found both in a log with text and in a recording of hashes."""

import json

import pytest

from tests.record.offline import record_offline
from tests.traces.real_text import assistant, system, text, user, write
from treeplay.traces.inspection.survey import survey
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.trace_set import TraceSet

TOOLS = [
    {"type": "function", "function": {"name": name, "description": text(name, 600)}}
    for name in "ab"
]
SYSTEM_PROMPT = f"{text('rule', 640)}\nIt is 12:00.\n{text('more', 2000)}"
REPLY_WITH_REASONING = assistant(text("look", 300)) | {"reasoning_content": text("hmm", 300)}
DIALOGUE = [
    user(text("task", 1000)),
    REPLY_WITH_REASONING,
    user(text("file", 3000)),
    assistant("ok"),
    user(text("go", 900)),
]
MORE = [assistant("done"), user(text("next", 100))]
FIRST = {"tools": TOOLS, "messages": [system(SYSTEM_PROMPT), *DIALOGUE]}


def request_with(*messages, tools=TOOLS, rules=SYSTEM_PROMPT):
    return {"tools": tools, "messages": [system(rules), *messages]}


SECOND_REQUESTS = {
    None: request_with(*DIALOGUE, *MORE),
    "system_prompt_changed": request_with(
        *DIALOGUE, *MORE, rules=SYSTEM_PROMPT.replace("12:00", "12:01")
    ),
    "tools_reordered": request_with(*DIALOGUE, *MORE, tools=TOOLS[::-1]),
    "tools_changed": request_with(*DIALOGUE, *MORE, tools=TOOLS[:1]),
    "reasoning_dropped": request_with(
        DIALOGUE[0], assistant(REPLY_WITH_REASONING["content"]), *DIALOGUE[2:], *MORE
    ),
    "message_edited": request_with(*DIALOGUE[:2], user("[cleared]"), *DIALOGUE[3:], *MORE),
    "messages_dropped": request_with(DIALOGUE[0], *DIALOGUE[3:], *MORE),
    "compaction": request_with(user(text("summary", 800))),
    "rewind": request_with(*DIALOGUE[:2], user(text("other", 800))),
    "other_conversation": {"messages": [system("Name this."), user(text("title", 800))]},
}


def surveyed(folder, source, bodies, headers, counts=None, shows_text=False):
    counts = counts or [len(json.dumps(body)) // 4 for body in bodies]
    replies = [{"usage": {"prompt_tokens": count, "completion_tokens": 1}} for count in counts]
    if source == "recording":
        path = record_offline(
            folder, [(headers, *pair) for pair in zip(bodies, replies, strict=True)]
        )
    else:
        pairs = enumerate(zip(bodies, replies, strict=True))
        path = write(
            folder,
            [
                {"ts": 2e9 + n, "headers": headers, "request": b, "response": r}
                for n, (b, r) in pairs
            ],
        )
    return survey(TraceSet(str(path), ReadOptions(finds_breaks=True)), None, [], shows_text)


@pytest.mark.parametrize("source", ["log", "recording"])
@pytest.mark.parametrize("cause", SECOND_REQUESTS)
def test_each_cause_is_named(tmp_path, source, cause):
    result = surveyed(tmp_path, source, [FIRST, SECOND_REQUESTS[cause]], {"x-session-id": "s"})
    assert [cost.cause for cost in result.prefix_breaks] == ([cause] if cause else [])


@pytest.mark.parametrize("source", ["log", "recording"])
@pytest.mark.parametrize("cause", ["system_prompt_changed", "tools_reordered", "reasoning_dropped"])
def test_a_conversation_is_followed_across_a_break_with_no_id_to_go_by(tmp_path, source, cause):
    result = surveyed(tmp_path, source, [FIRST, SECOND_REQUESTS[cause]], {})
    assert (result.sessions, result.subagents, result.prefix_breaks[0].cause) == (1, 0, cause)


@pytest.mark.parametrize(
    ("source", "place"),
    [
        ("log", "message 1 (system), line 2"),
        ("recording", "message 1 (system), after about 640 tokens"),
    ],
)
def test_the_place_is_given_and_the_words_only_when_asked_for(tmp_path, source, place):
    bodies = [FIRST, SECOND_REQUESTS["system_prompt_changed"]]
    example = surveyed(tmp_path, source, bodies, {}).prefix_breaks[0].example
    assert (example.place, example.turn, example.was) == (place, 2, None)
    quoted = surveyed(tmp_path, source, bodies, {}, shows_text=True).prefix_breaks[0].example
    assert (quoted.was, quoted.now) == (
        ("It is 12:00.", "It is 12:01.") if source == "log" else (None, None)
    )


@pytest.mark.parametrize("source", ["log", "recording"])
def test_a_changing_first_line_costs_the_whole_prompt_in_place_of_what_a_turn_adds(
    tmp_path, source
):
    rules = SYSTEM_PROMPT * (300_000 // len(SYSTEM_PROMPT))  # as long as the counts say
    bodies = [{"messages": [system(f"cch={n}\n{rules}"), *DIALOGUE, *MORE * n]} for n in range(3)]
    [cost] = surveyed(tmp_path, source, bodies, {}, [81_715, 82_000, 82_285]).prefix_breaks
    assert (cost.requests, cost.prefill_tokens) == (2, 82_000 + 82_285)
    assert cost.prefill_tokens - cost.lost_tokens == 2 * 285
