"""Tells whether a line of a server's log is a warning or an error, and finds its message."""

import re

import orjson

_SEARCHED_CHARS = 600
_TIME = r"(?:(?:\d{4}[-/])?\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_LEVEL = r"TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL"
_QUIET_LEVELS = ("T", "D", "I")  # by their first letters

_INVISIBLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\ufeff]")
# A bar leaves its line open, so the next message lands behind it.
_PROGRESS_BAR = re.compile(r".*\[[\d:]+<[\d:?]+, [^\]]*\] *")
# What launchers and loggers put before a message, in any order. A group captures a level. Each
# takes one space after it, so that a traceback's lines stay indented.
_PREFIX = re.compile(
    "(?:"
    + "|".join(
        (
            rf"\[{_TIME}[^\]]{{0,80}}\]",  # SGLang, with its ranks
            rf"{_TIME} +({_LEVEL}) (?:[\w-]+\{{.*?\}}:\S* )?[\w.:<>]+:(?= )",  # Dynamo
            rf"(?:[A-Z][a-z][a-z] [ \d]\d )?{_TIME} \S+ [\w.@-]+\[\d+\]:",  # journalctl and syslog
            rf"{_TIME}(?: std(?:out|err) [FP]| -(?= ))?",  # docker logs -t, and Kubernetes
            rf"\[?({_LEVEL})(?::[\w.]+:|\]|:| -(?= )|(?= )) *",
            rf"[\w.]+ - ({_LEVEL}) -",
            rf"\[?([IWEF])\d{{3,4}} {_TIME}(?: +\d+)? \S+:\d+\]",  # torch
            r"\[([IWE]) \S+:\d+\]",
            r"(?:\d+\.\d\d\.\d{3}\.\d{3} )?([DIWE])(?= [a-z])",  # llama.cpp
            r"\d+\.\d\d\.\d{3}\.\d{3} ([DIWE])(?= )",
            rf"\S+:\d+:\d+ \[\d+\] (?:\S+ )?NCCL ({_LEVEL})",
            r"\[[\w./-]+\.(?:py|rs):\d+\]|[\w./-]+\.py:\d+ --",  # vLLM and Ray
            r"\([^()]{0,80}pid=\d+[^()]{0,80}\)",
            r"\[(?:rank|default)\d+\]:|\[pod/[^\]]+\]",
            r" *\d+:(?= |$)",  # srun --label
            r"[\w.-]+-\d+ +\|",  # docker compose
        )
    )
    + ") ?"
)
_REPEATS = re.compile(r" \[repeated \d+x across cluster\].*")
_OF_PYTHON = re.compile(r"(?:\S.{0,300}?:\d+: )?(?:\w+\.)*(\w*(?:Warning|Error|Exception): .*)")
# These hold any word, a prompt's among them.
_NEVER = re.compile(
    r"server_args=|ServerArgs\(|(?:Receive|Finish)(?: OpenAI)?: obj=|Received request "
    r"|\"[A-Z]+ /\S* HTTP/|request: [A-Z]+ /|^(?:Prefill|Decode) batch"
)
_ASIDES = ("Traceback (most", "During handling of the", "The above exception was", "warnings.warn")
# SGLang prints no level, so its warnings are known by their words.
_WORDS = re.compile(
    r"(?<![\w/.=-])(?:warn(?:ing)?s?|deprecat\w+|f[ae]ll(?:s|ing)?[ -]?back|fail(?:s|ed|ure|ing)?"
    r"|errors?|exception|retract(?:ing|ion)?|un(?:supported|available|expected|able|known|recog\w+)"
    r"|not (?:\w+ )?(?:support\w*|available|found|compatible|installed|recommended|implemented"
    r"|set|exist)|can ?not|could ?not|\w+n't|no longer|no effect|will be removed|incompatible"
    r"|ignor\w+|invalid|mismatch\w*|missing|malformed|disabl(?:e|ed|ing)|overrid\w+"
    r"|skipp(?:ed|ing)|timed out|out of memory|abort(?:ed|ing)|exceed\w*|experimental|caution"
    r"|sub-?optimal|dropp(?:ed|ing)|retrying|crash\w*|fatal|panicked|too (?:long|large|small|many)"
    r"|may (?:cause|lead|be slow\w*)|only (?:support\w*|available)|please|raised|regression"
    r"|slow(?:er)?|degenerating|no (?:\S+ ){1,4}found)(?![\w=/-])"
)


def warning_in(line: str) -> str | None:
    """The message without its prefixes, or None if the line is no warning."""
    if not line.isprintable():
        line = _INVISIBLE.sub("", line)
    if "s]" in line or "it]" in line:
        bar = _PROGRESS_BAR.match(line[:_SEARCHED_CHARS])
        line = line[bar.end() :] if bar else line
    message, level = _without_prefixes(line)
    if message.startswith("{"):
        message, level = _from_json(message) or (message if level else "", level)
    # An indented line continues another: it is a traceback's frame, or a warning's source.
    if not message or message[0].isspace() or message.startswith(_ASIDES):
        return None
    head = message[:_SEARCHED_CHARS]
    if (level and level.upper().startswith(_QUIET_LEVELS)) or _NEVER.search(head):
        return None
    if of_python := _OF_PYTHON.match(head):
        message = message[of_python.start(1) :]
    elif not level and not _WORDS.search(head.lower()):
        return None
    return _REPEATS.sub("", message).rstrip()


def _without_prefixes(line: str) -> tuple[str, str | None]:
    position, level = 0, None
    while position < _SEARCHED_CHARS and (prefix := _PREFIX.match(line, position)):
        position = prefix.end()
        level = prefix[prefix.lastindex] if prefix.lastindex else level
    return line[position:], level


def _from_json(text: str) -> tuple[str, str | None] | None:
    try:
        entry = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None

    def first(*names: str) -> str:
        places = (entry, entry["fields"]) if isinstance(entry.get("fields"), dict) else (entry,)
        values = (place.get(name) for place in places for name in names)
        return next((value for value in values if isinstance(value, str)), "")

    line = first("message", "msg", "log").partition("\n")[0]
    message, level = _without_prefixes(_INVISIBLE.sub("", line))
    return message, level or first("level", "levelname", "severity") or None
