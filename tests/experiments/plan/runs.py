"""Run small traces of 100 tokens a block in virtual time, at speeds that are easy to work with."""

import json

from benchmarks.virtual_run import virtual_run
from tests.support import as_json
from treeplay.metrics.summary import summarize
from treeplay.metrics.table import Table
from treeplay.reports.terminal.run import summary_text
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed

# A prompt token takes 1 ms, and nothing else takes time to speak of.
SPEED = Speed(step_ms=0.000001, step_ms_per_request=0, prefill_tok_s=1000, accept_length=1)


def call(t, ids, tail=0, out=1):
    ids = list(ids)
    return {"t": t, "api_time": 0, "hash_ids": ids, "in": 100 * len(ids) + tail, "out": out}


def write(folder, *sessions, **fields):
    path = folder / "trace.jsonl"
    rows = [
        {"id": f"s{number}", "block_size": 100, "requests": requests, **fields}
        for number, requests in enumerate(sessions)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_once(trace, conc=1, speed=SPEED, flags=(), **engine):
    settings = Settings(trace=str(trace), conc=conc, once=True, duration=None, **dict(flags))
    engine = EngineSettings(**{"dp_size": 1, "page_size": 1} | engine)
    return virtual_run(settings, engine, speed, trace.parent / "run")


def result_of(folder):
    return as_json(summarize(folder, Table(folder)))


def text_of(folder):
    return summary_text(summarize(folder, Table(folder)))
