"""`--dry-run`: what a run would send, with no server."""

import itertools
from pathlib import Path
from typing import Any

import orjson

from treeplay.cli import screen
from treeplay.cli.options import Given, settings_for
from treeplay.experiments.dry_run import REPLY_TOK_S, Rehearsal, rehearse
from treeplay.replay.supply import Supply, read_options
from treeplay.servers.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.record import NS_PER_S, Record
from treeplay.traces.corpus import Corpus
from treeplay.traces.text import sizing
from treeplay.traces.text.prompt import Renderer
from treeplay.wire.apis import APIS

_SHOWN_REQUESTS = 12
_SHOWN_MESSAGES = 6
_SHOWN_CHARS = 70


def dry_run(given: Given) -> int:
    bare = settings_for(given, None, given.get("rate", [None])[0], has_arrivals=True)
    corpus = Corpus(bare.trace, read_options(bare)) if bare.trace else None
    has_arrivals = Supply(bare, corpus, None).first[0][1].arrival_s is not None
    points = []
    for conc, rate in itertools.product(given.get("conc", [None]), given.get("rate", [None])):
        settings = settings_for(given, conc, rate, has_arrivals)
        supply = Supply(settings, corpus, None)
        points.append(_describe(settings, supply, rehearse(settings, supply, _SHOWN_REQUESTS)))
    if given.get("json"):
        screen.show_json({"points": points})
    else:
        screen.show("\n\n".join(map(_text, points)))
    return 0


def _describe(settings: Settings, supply: Supply, rehearsal: Rehearsal) -> dict[str, Any]:
    return {
        "conc": settings.conc,
        "rate": settings.rate,
        "assumed_reply_tok_s": REPLY_TOK_S,
        "plays": rehearsal.plays,
        "totals": rehearsal.totals,
        "left_out": {why: left.examples for why, left in supply.left_out.items()},
        "left_out_count": sum(left.count for left in supply.left_out.values()),
        "first_requests": list(map(_request, rehearsal.first_records)),
        "first_body": Secrets().redact(_body(settings, rehearsal)),
    }


def _request(record: Record) -> dict[str, Any]:
    return {
        "at_s": round(record.sent_ns / NS_PER_S, 2),
        "phase": record.phase,
        "trace": record.trace,
        "agent": record.agent_name,
        "turn": record.turn,
        "in": record.asked_prompt_tokens,
        "shared": record.ideal_tokens,
        "out": record.asked_output_tokens,
    }


def _body(settings: Settings, rehearsal: Rehearsal) -> dict[str, Any]:
    job, api = rehearsal.first_job, APIS[settings.api]
    if isinstance(job.prompt, bytes):
        prompt = job.prompt
    else:
        corpus = Path(settings.corpus).expanduser() if settings.corpus else None
        renderer = Renderer(
            sizing.pool_from_tokenizer(settings.seed, corpus, settings.tokenizer)
            if settings.tokenizer
            else sizing.pool_from_estimate(settings.seed, corpus)
        )
        prompt = b"".join(api.render(renderer, job.prompt))
    body: dict[str, Any] = orjson.loads(job.fields + prompt + b"}")
    if api.carries_messages and (more := len(body[api.prompt_key]) - _SHOWN_MESSAGES) > 0:
        body[api.prompt_key][_SHOWN_MESSAGES:] = [f"and {more} more"]
    return {name: _shortened(value) for name, value in body.items()}


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shortened(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    if isinstance(value, str) and len(value) > _SHOWN_CHARS:
        return f"{value[:_SHOWN_CHARS]}... ({len(value):,} characters)"
    return value


def _text(point: dict[str, Any]) -> str:
    load = f"{point['rate']:g} trees/s" if point["rate"] else f"conc {point['conc'] or 'unlimited'}"
    totals = [
        [phase, *(f"{count:,}" for count in counts.values())]
        for phase, counts in point["totals"].items()
    ]
    firsts = point["first_requests"]
    lines = [
        f"Dry run at {load}: nothing is sent. Replies are assumed to come at {REPLY_TOK_S} tok/s.",
        f"{point['plays']:,} plays start. {point['left_out_count']} traces are left out.",
        *(f"  {example}" for examples in point["left_out"].values() for example in examples),
        "",
        screen.table(
            [["phase", "requests", "prompt tokens", "of which shared", "output"], *totals]
        ),
        "\nThe first requests:",
        screen.table([list(firsts[0]), *([str(v) for v in each.values()] for each in firsts)], 4),
        "\nThe body of the first:",
        orjson.dumps(point["first_body"], option=orjson.OPT_INDENT_2).decode(),
    ]
    return "\n".join(lines)
