"""These helpers write run folders by hand. The window runs from 10 s to 20 s."""

import functools
import operator
import tempfile
from pathlib import Path

import msgspec

from tests.support import as_json
from treeplay.experiments.outputs import write_outputs
from treeplay.replay import provenance
from treeplay.replay.view import ProgressView
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.folder import FolderWriter, RunFolder
from treeplay.store.manifest import PromptSizing, ServerFacts, Workload
from treeplay.store.record import Record
from treeplay.store.result import Result
from treeplay.store.state import State, Window
from treeplay.store.upgrade import upgraded

S, MS = 10**9, 10**6


def request(ttft_ms=100, tpot_ms=10, tokens=11, late_ms=0, **fields):
    first_ns = 11 * S + ttft_ms * MS
    last_ns = first_ns + (tokens - 1) * tpot_ms * MS
    values = {
        "due_ns": 11 * S - late_ms * MS,
        "sent_ns": 11 * S,
        "first_token_ns": first_ns,
        "last_token_ns": last_ns,
        "ended_ns": last_ns,
        "arrivals": [(last_ns, 1)],
        "chunks": tokens,
        "text_chars": 4 * tokens,
        "output_tokens": tokens,
        "asked_output_tokens": tokens,
        "prompt_tokens": 100,
        "asked_prompt_tokens": 100,
    }
    return Record(play=0, lane=0, trace="t", request=0, agent=0, **values | fields)


def unanswered(outcome):
    nothing = dict.fromkeys(("first_token_ns", "last_token_ns", "output_tokens"))
    cause = "HTTP 503" if outcome == "failed" else None
    return request(outcome=outcome, cause=cause, arrivals=[], chunks=0, text_chars=0, **nothing)


def begin_run(path, facts=None, origin_unix=0, **flags):
    about = Workload("f", format="weka"), PromptSizing("tokenizer", "t"), origin_unix
    return FolderWriter(path, provenance.manifest(Settings(**flags), Secrets(), facts, *about))


def write_run(path, records, never_started=0, version="1", facts=None, **flags):
    """Write a complete run folder, and return the content of its result.json."""
    folder = begin_run(path, facts or ServerFacts(version=version), **flags)
    for record in records:
        folder.add_record(record)
    window = Window(10 * S, 20 * S, True, flags.get("conc") or 1, never_started)
    folder.close(State("complete", 21 * S, window))
    return as_json(write_outputs(RunFolder(path), ProgressView()).result)


def changed(result, **changes):
    """Return a typed copy of a result with these changes. `a__b` names the key `b` inside `a`."""
    result = as_json(result)
    for key, value in changes.items():
        *parents, name = key.split("__")
        place = functools.reduce(operator.getitem, parents, result)
        place[name] = value(place[name]) if callable(value) else value
    return upgraded(msgspec.convert(result, Result))


@functools.cache
def any_result():
    with tempfile.TemporaryDirectory() as folder:
        return write_run(Path(folder), [request()])
