"""Build synthetic logs in the formats of Claude Code and Codex."""

import itertools
import json
from datetime import UTC, datetime

from treeplay.traces.model import Tree
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.trace_set import TraceSet

ONE, TWO, THREE = (f"{digit * 8}-0000-4000-8000-000000000000" for digit in "abc")
_numbers = itertools.count()


def stamp(at_s):
    return datetime.fromtimestamp(1_790_000_000 + at_s, UTC).isoformat()


def save(folder, files):
    for name, lines in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def load(source, **options):
    items = list(TraceSet(str(source), ReadOptions(**options)).trees())
    return [i for i in items if isinstance(i, Tree)], [i for i in items if not isinstance(i, Tree)]


def outline(tree):
    """Return each request's agent, prompt tokens, output tokens and shared prefix tokens."""
    return [
        (r.agent, r.input_tokens, r.output_tokens, r.recorded_hit_blocks * tree.block_size)
        for r in tree.requests
    ]


class Claude(list):
    def __init__(self, session=ONE, lines=(), word="x", **common):
        super().__init__({**line, "sessionId": session} for line in lines)
        self.common = {"sessionId": session, "version": "2.1.0", "cwd": f"/home/{word}"} | common
        self.last, self.word = self[-1]["uuid"] if self else None, word

    def line(self, at_s, kind, **more):
        line = {"type": kind, "uuid": f"u{next(_numbers)}", "parentUuid": self.last}
        self.append(line | {"timestamp": stamp(at_s)} | self.common | more)
        self.last = line["uuid"]
        return self

    def user(self, at_s, content="go", **more):
        return self.line(at_s, "user", message={"role": "user", "content": content}, **more)

    def result(self, at_s, use, **outcome):
        content = [{"type": "tool_result", "tool_use_id": use, "content": self.word}]
        return self.user(at_s, content, toolUseResult=outcome)

    def reply(self, at_s, prompt, out, cached=0, blocks=None, model="opus"):
        """Add a line per block, a second apart, with the final count only on the last."""
        blocks, name = blocks or [{"type": "text", "text": self.word}], f"msg_{next(_numbers)}"
        for number, block in enumerate(blocks, start=1):
            usage = {"input_tokens": 4, "cache_creation_input_tokens": prompt - cached - 4}
            usage |= {"cache_read_input_tokens": cached}
            usage |= {"output_tokens": out if number == len(blocks) else 1}
            message = {"id": name, "model": model, "content": [block], "usage": usage}
            self.line(at_s + number - len(blocks), "assistant", message=message)
        return self


def task(use, prompt="look", kind="Explore", name="Agent"):
    arguments = {"prompt": prompt, "subagent_type": kind}
    return {"type": "tool_use", "id": use, "name": name, "input": arguments}


class Codex(list):
    def __init__(self, thread=ONE, at_s=0, word="x", **header):
        self.total, self.word = 0, word
        self.line(at_s, "session_meta", id=thread, timestamp=stamp(at_s), cwd=word, **header)

    def line(self, at_s, kind, **payload):
        self.append({"timestamp": stamp(at_s), "type": kind, "payload": payload})
        return self

    def say(self, at_s, role, text):
        content = [{"type": "output_text" if role == "assistant" else "input_text", "text": text}]
        return self.line(at_s, "response_item", type="message", role=role, content=content)

    def count(self, at_s, prompt, out, cached=0):
        self.total += prompt + out
        usage = {"input_tokens": prompt, "cached_input_tokens": cached, "output_tokens": out}
        info = {"last_token_usage": usage, "total_token_usage": {"total_tokens": self.total}}
        return self.line(at_s, "event_msg", type="token_count", info=info)

    def turn(self, at_s, prompt, out, cached=0):
        """Add a turn that takes two seconds."""
        self.line(at_s, "event_msg", type="task_started", turn_id=f"t{next(_numbers)}")
        self.say(at_s, "user", self.word).say(at_s + 2, "assistant", self.word)
        return self.count(at_s + 2, prompt, out, cached)

    def fork(self, thread, at_s):
        forked = Codex(thread, at_s, forked_from_id=self[0]["payload"]["id"])
        forked += [line | {"timestamp": stamp(at_s)} for line in self]
        forked.total = self.total
        return forked
