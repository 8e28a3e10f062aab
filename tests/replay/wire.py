"""This module builds server-sent events in the OpenAI format, with no code of treeplay."""

import json

DONE = b"data: [DONE]\n\n"


def event(value):
    return b"data: " + json.dumps(value, ensure_ascii=False).encode() + b"\n\n"


def delta(finish=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def usage(prompt, output, cached=None, **fields):
    details = None if cached is None else {"cached_tokens": cached}
    counts = {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "prompt_tokens_details": details,
    }
    return event({"choices": [], "usage": counts, **fields})


def error(message):
    return event({"error": {"message": message, "code": 500}})


ROLE = delta(role="assistant", content="")
TEXT = delta(content=" word")
FINISH = delta("length")
