"""These helpers provide small samples of the real-text formats, and inspect the trees they give."""

import json

from treeplay.traces.model import Skipped, Tree
from treeplay.traces.trace_set import TraceSet

TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": '{"cmd":"ls"}'}}


def text(word, tokens):
    """Return text that is estimated at `tokens` tokens, at four bytes each."""
    return (f"{word} " * 4 * tokens)[: 4 * tokens]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def turn(content, **more):
    return {"messages": [user(content)], **more}


def write(folder, rows, name="trace.jsonl"):
    path = folder / name
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(folder, rows):
    items = list(TraceSet(str(write(folder, rows))).trees())
    return [i for i in items if isinstance(i, Tree)], [i for i in items if isinstance(i, Skipped)]


def trees_of(folder, rows):
    trees, skipped = read(folder, rows)
    assert skipped == []
    return trees


def sent(request):
    return [json.loads(message) for message in request.text.messages]


def edges(tree):
    return [[(e.source, round(e.delay_s, 4), e.from_send) for e in r.after] for r in tree.requests]


DAG = [
    {
        "session_id": "planner",
        "turns": [
            {
                "messages": [system(text("rules", 100)), user(text("plan", 100))],
                "max_tokens": 50,
                "tools": TOOLS,
                "extra": {"temperature": 0.5},
                "spawns": ["searcher", {"children": ["tester"], "join_at": 2}],
                "forks": [{"child": "critic", "background": True}],
            },
            turn(text("more", 70), delay=1500),
            turn(text("finish", 70), forks=["writer"]),
        ],
    },
    {"session_id": "titler", "turns": [turn(text("title", 70))]},
    {"session_id": "searcher", "turns": [turn(text("find", 70), spawns=["reader"]), turn("go")]},
    {"session_id": "reader", "turns": [turn(text("read", 70))]},
    {
        "session_id": "tester",
        "pre_session_spawns": ["titler"],
        "turns": [turn(text("test", 70), delay=250)],
    },
    {"session_id": "critic", "turns": [turn(text("judge", 70))]},
    {"session_id": "writer", "turns": [turn(text("write", 70))]},
]

MULTI_TURN = [
    {
        "session_id": "chat",
        "turns": [
            {"role": "system", "text": text("rules", 100)},
            {"text": "What is a cache?", "output_length": 30},
            {"texts": ["And", "a hit?"], "delay": 2000},
        ],
    }
]

MLPERF = [
    {"conversation_id": "bug-7", "turn": 1, "role": "user", "content": text("task", 100)}
    | {"system": "Be brief.", "tools": TOOLS},
    {"conversation_id": "bug-7", "turn": 2, "role": "assistant", "tool_calls": [CALL]}
    | {"reasoning_content": text("hmm", 16)},
    {"conversation_id": "bug-7", "turn": 3, "role": "tool", "delay_seconds": 0.25}
    | {"tool_results": [{"tool_call_id": "c1", "content": text("files", 80)}]},
    {"conversation_id": "bug-7", "turn": 4, "role": "assistant", "content": text("done", 5)},
]

SHAREGPT = [
    {
        "id": "chat-a",
        "conversations": [
            {"from": "human", "value": text("question", 100)},
            {"from": "gpt", "value": text("answer", 40)},
            {"from": "human", "value": text("again", 60)},
            {"from": "gpt", "value": text("reply", 7)},
        ],
    }
]


def logged(at_s, messages, reply, tokens=10, **more):
    response = {"choices": [{"message": assistant(reply)}], "usage": {"completion_tokens": tokens}}
    request = {"model": "private-model", "messages": messages}
    return {"timestamp": 1_700_000_000 + at_s, "request": request, "response": response, **more}


OPENING = [system(text("rules", 128)), user("hello")]
LOG = [
    logged(0, OPENING, "to Ann", latency_ms=1000),
    logged(2, OPENING, "to Bob", latency_ms=1000),
    logged(5, [*OPENING, assistant("to Bob"), user(text("bob", 90))], "bye", tokens=22),
    logged(9, [*OPENING, assistant("to Ann"), user(text("ann", 90))], "bye", tokens=11),
]

SAMPLES = {"dag": DAG, "multi": MULTI_TURN, "mlperf": MLPERF, "sharegpt": SHAREGPT, "log": LOG}
