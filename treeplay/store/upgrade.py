"""Bring what an earlier release stored up to date, as it is loaded. No file is changed.

Those releases stored reasons and warnings as text with no code. This is the only module that reads
such text. Its patterns match what those releases wrote, so they must not follow today's wording.
"""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

from msgspec import Struct

from treeplay.store.codes import KILLED, Code, MicrobenchmarkId
from treeplay.store.diagnostics import Launch
from treeplay.store.result import Result

Stored = TypeVar("Stored")

# This maps the key of a text, or of a list of texts, to the key of its code.
_CODE_KEYS = {
    "reason": "reason_code",
    "lost_reason": "lost_reason_code",
    "by_tier_reason": "by_tier_reason_code",
    "problem": "problem_code",
    "why": "why_code",
    "invalid_reasons": "invalid_reason_codes",
    "warnings": "warning_codes",
    "problems": "problem_codes",
    "notes": "note_codes",
    "failed": "failed_cells",
}
# Each of these fields always has the same code, whatever its text.
_FIXED_CODES = {
    ("Calibration", "problem"): Code.CALIBRATION_FAILED,
    ("GpuFigures", "reason"): Code.GPU_METRICS_PARTIAL,
    ("ServerLog", "reason"): Code.SERVER_LOG_PARTIAL,
}
# A pattern is matched at the start of a text, and the first match wins. `#` stands for any number.
_OLD_TEXTS = {
    Code.KILLED: "the run was killed",
    Code.INTERRUPTED: "the run was interrupted",
    Code.NO_WINDOW: "the run ended before its window",
    Code.WARMUP_TIMEOUT: "[\\w -]+ did not end within",
    Code.TRACES_TOO_SLOW: "(the client limited the run: )?all lanes waited",
    Code.CLIENT_LIMITED: "the client limited the run",
    Code.CLIENT_FAILED: "(a )?client worker|a worker process|a bug: |--ray |--conc ",
    Code.CANNOT_WRITE: "cannot write",
    Code.KEY_REFUSED: "the server refuses the key",
    Code.TRACES_UNPLAYED: "not every trace was played",
    Code.SERVER_DID_NOT_START: "the server did not start",
    Code.SERVER_DIED: "the server died",
    Code.SERVER_RESTARTED: "the server restarted",
    Code.SERVER_STALLED: "the server (stalled|sent no token)",
    Code.REQUESTS_FAILED: "# of (the )?(first )?# requests|the last # requests|too many requests f",
    Code.REQUESTS_STALLED: "(#|too many) requests stalled",
    Code.WARMUP_FAILED: "# warm-up requests failed|a root request failed in warm-up",
    Code.NO_OUTPUT: "no output arrived",
    Code.SHORT_REPLIES: "# replies fell short",
    Code.LONG_REPLIES: "# replies were longer|the server counted # output tokens beyond",
    Code.WRONG_OUTPUT_COUNT: "the server('s count of| counted (only )?# output tokens for)",
    Code.OUTPUT_ESTIMATED: "# of the output|# replies had no usage|no reply ended with its usage",
    Code.HIDDEN_TOKENS: "total_tokens|# replies ha(ve no TPOT|d tokens)|in # replies|the first text"
    "|tokens (came before|may have had)",
    Code.STREAM_BUFFERED: "(#|the) replies came all at once",
    Code.PROMPTS_TRUNCATED: "the server counted (only|under) # of",
    Code.PROMPT_COUNT_DIFFERS: "the server counted # prompt tokens",
    Code.FIELD_REFUSED: "the server refuses",
    Code.UNEXPECTED_ACCEPT_LENGTH: "--expect-accept-length|the acceptance length is",
    Code.CLIENT_BUSY: "some requests left late|the client('s event| is near)|a worker of the",
    Code.FRONT_END_LIMITED: "the server's [\\w, ]+ was the limit",
    Code.LOAD_NOT_HELD: "the concurrency was not held|# arrivals never",
    Code.FEW_REQUESTS: "only # requests were sent",
    Code.NOT_STEADY: "the window was not steady",
    Code.NOT_DRAINED: "the server was still busy",
    Code.CACHE_NOT_FLUSHED: "(calibration: )?the server did not flush",
    Code.CACHE_WAS_WARM: "the prefix hit \\(",
    Code.OTHER_TRAFFIC: "the server counted # [a-z ]+ and ours",
    Code.PROMPTS_CUT: "# prompts were cut",
    Code.PROMPTS_ESTIMATED: "prompt lengths are only estimated",
    Code.NO_TOKENIZER: "the server names no tokenizer",
    Code.TOKENIZER_FAILED: "tokenizer ",
    Code.TRACES_LEFT_OUT: "# traces? ",
    Code.TRACES_ESTIMATED: "in the first traces",
    Code.THROUGH_PROXY: "\\S+ is reached through a proxy",
    Code.WORKER_UNHEALTHY: "the router called its worker",
    Code.WORKER_UNREAD: "the (router's )?worker \\S+ (has|did|is)",
    Code.WORKERS_DIFFER: "the workers differ",
    Code.COUNTERS_UNREAD: "no counters could be read|\\S+ cannot be read \\(|--metrics-url ",
    Code.COUNTERS_PARTIAL: "the (server's )?counters (of|show|missed)|# of the server's nodes",
    Code.COUNTER_FELL: "a server counter fell",
    Code.GPU_METRICS_PARTIAL: "--gpu-metrics:",
    Code.GPU_COUNT_DIFFERS: "--gpu-metrics read",
    Code.SERVER_LOG_PARTIAL: "--server-log:",
    Code.CALIBRATION_FAILED: "calibration failed|the calibration did not finish",
    Code.CELL_NOT_TIMED: "(calibration: )?a (batch|prefill) of [^:]+ was not timed",
    Code.CELL_LIMITED: "calibration: at a batch",
    Code.UNEVEN_RANKS: "(calibration: )?the server spread a batch",
    Code.NO_SAMPLES: "no request |no reply had |it needs successful|the speed of prefill",
    Code.NOT_REPORTED: "neither replies nor|no reply gave|.+ does not report verify steps",
    Code.NO_SPECULATION: "the server does not speculate",
    Code.NOTHING_CACHED: "nothing was cached|the server has its prefix cache turned off",
    Code.TRANSFERS_COUNTED: "the server counts new prompts as cached",
    Code.CAUSE_AMBIGUOUS: "the server (does not count evictions|may have both evicted)",
    Code.GPUS_UNKNOWN: "the number of GPUs is unknown",
    Code.ONLY_CALIBRATED: "a calibration sends no load",
}


def upgraded(stored: Stored) -> Stored:
    """Fill in what an earlier release did not store, in place, and return the same object."""
    for part in _structs_in(stored):
        for key in _CODE_KEYS.keys() & part.__struct_fields__:
            if _CODE_KEYS[key] in part.__struct_fields__:
                _add_codes(part, key, _CODE_KEYS[key])
        if isinstance(part, Launch) and not part.error_class:
            match = re.search(r"\b\w+(?:Error|Exception)\b", part.problem or "")
            part.error_class = match[0] if match else None
    if isinstance(stored, Result):
        _invalidate_if_killed(stored)
    return stored


def _invalidate_if_killed(result: Result) -> None:
    """Mark a killed run invalid. Earlier releases stored it, and no other, as aborted but valid."""
    if result.status == "aborted" and result.valid:
        others = [warning for warning in result.other_warnings if warning.code != Code.KILLED]
        result.set_validity([KILLED], others)


def _structs_in(value: Any) -> Iterator[Struct]:
    """Yield the nested structs. Plain dicts are skipped, as a label may be named `reason` too."""
    if isinstance(value, Struct):
        yield value
        for key in value.__struct_fields__:
            yield from _structs_in(getattr(value, key))
    elif isinstance(value, dict):
        yield from (item for item in value.values() if isinstance(item, Struct))


def _add_codes(part: Struct, key: str, code_key: str) -> None:
    text, code = getattr(part, key), getattr(part, code_key)
    if isinstance(text, list) and len(text) != len(code):
        parse = _microbenchmark_of if key == "failed" else _code_of
        setattr(part, code_key, list(map(parse, text)))
    elif text and not code:
        setattr(part, code_key, _FIXED_CODES.get((type(part).__name__, key)) or _code_of(text))


def _code_of(text: str) -> Code:
    for code, pattern in _OLD_TEXTS.items():
        if re.match(pattern.replace("#", r"[-+]?[\d,.]+%?"), text):
            return code
    return Code.UNCLASSIFIED


def _microbenchmark_of(title: str) -> MicrobenchmarkId:
    numbers = [int(digits) for digits in re.findall(r"\d+", title.replace(",", ""))] + [0, 0]
    if title.startswith("Step"):
        return MicrobenchmarkId.of_step(batch=numbers[0], context=numbers[1])
    return MicrobenchmarkId.of_prefill(cached=numbers[1], new=numbers[0])
