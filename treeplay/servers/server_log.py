"""Count the kinds of warning in a server's log, for --server-log.

A warning's kind is its message with `*` for whatever varies or may be secret. So a kind is the same
in every run, and is safe to save. The log itself is not saved. There are three steps:

- `read_log` reads the file in blocks, and counts the lines by kind.
- `extract_warning` strips a line's prefixes, and decides whether it is a warning or an error. It
  goes by the log level, or by the class of a Python warning. SGLang prints no level, so its lines
  are judged by their words. These find about seven in ten of the warnings in its source.
- `warning_kind` masks the message. It keeps less than `redact_text` does, since numbers, paths,
  hosts and values vary between runs. Plain words stay, so an unknown secret that is a plain word
  stays too.

Kinds are compared with those of stored runs, so a change to the masking makes old warnings look
new, unless `_comparable` undoes it.
"""

import codecs
import functools
import io
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import orjson

from treeplay.errors import InputError
from treeplay.servers.redaction.secrets import REDACTED, Secrets, may_be_secret_name
from treeplay.servers.redaction.text import KEY_PREFIX, is_word
from treeplay.store.codes import Code
from treeplay.store.diagnostics import ServerLog, WarningKind

# Step 1: read the file.
MAX_KINDS = 500
_MAX_COUNTED_KINDS = 20_000
_CHUNK_BYTES = 1 << 18
_MAX_LINE_BYTES = 1 << 16
_MAX_CACHE_BYTES = 1 << 24
_CACHE_ENTRY_BYTES = 100
_DIGITS = b"0123456789"
_HEX_DIGITS = _DIGITS + b"abcdef"
_COMPRESSION_MAGIC = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")

# Step 2: find the warnings.
_SEARCHED_CHARS = 600
_TIME = r"(?:(?:\d{4}[-/])?\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_LEVEL = r"TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL"
_QUIET_LEVELS = ("T", "D", "I")  # the first letters of TRACE, DEBUG and INFO

_INVISIBLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\ufeff]")
# A progress bar does not end its line, so the next message follows it on the same line.
_PROGRESS_BAR = re.compile(r".*\[[\d:]+<[\d:?]+, [^\]]*\] *")
# Launchers and loggers put these before a message, in any order. A regex group captures the level.
# Each prefix takes only one space after it, so that a traceback's lines stay indented.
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
_RAY_REPEAT_SUFFIX = re.compile(r" \[repeated \d+x across cluster\].*")
_PYTHON_WARNING = re.compile(
    r"(?:\S.{0,300}?:\d+: )?(?:\w+\.)*(\w*(?:Warning|Error|Exception): .*)"
)
# Server arguments, request logs and access logs may hold any word, including those of a prompt.
_NEVER_A_WARNING = re.compile(
    r"server_args=|ServerArgs\(|(?:Receive|Finish)(?: OpenAI)?: obj=|Received request "
    r"|\"[A-Z]+ /\S* HTTP/|request: [A-Z]+ /|^(?:Prefill|Decode) batch"
)
_TRACEBACK_LINES = (
    "Traceback (most",
    "During handling of the",
    "The above exception was",
    "warnings.warn",
)
# SGLang prints no level, so its warnings are known by their words.
_WARNING_WORDS = re.compile(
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

# Step 3: mask each warning.
MASK = "*"
MAX_KIND_CHARS = 1000
_COMPARED_CHARS = 240  # Stored runs may have no more of a kind than this.
_MAX_MESSAGE_CHARS = 2000

_QUOTED = r"""(?<!\w)[bu]?(?:"(?:[^"\\]|\\.)*(?:"|$)|'(?:[^'\\]|\\.)*(?:'|$))"""
_URL = re.compile(r"(?<![\w+])[\w+]+://\S*[^\s.,;:)'\"]")
_VALUE = re.compile(rf"(?<!=)=+ ?(?:{_QUOTED}|\[[^\]]*\]?|\{{[^}}]*\}}?|\S*[^\s.,;)])")
_QUOTED_TEXT = re.compile(_QUOTED)
_QUOTED_FLAG = re.compile(r"""(['"])--[a-z][a-z0-9_-]* [^\s'"]+\1""")  # a flag with its value
# The punctuation around a piece is kept. A piece with punctuation inside it is not a word.
_PIECE = re.compile(r"""([(\[{<'"`#]*)(.*?)((?:\(\))?[)\]}>'"`.,;:!?]{0,6})""")
_SOURCE_FILE = re.compile(r"(?:.*/)?(\w+\.(?:py|rs|cc|cpp|cu|h|so))(?::\d+)*")
_NAME_SEPARATORS = re.compile(r"::|[-_.']")
_NUMBERED_PART = re.compile(r"[A-Za-z]{1,8}\d{1,2}[A-Za-z]?|\d{1,3}")
_FLAG = re.compile(r"--[a-z][a-z0-9_-]*")
_VARIABLE = re.compile(r"(?:SGL|SGLANG|VLLM|DYN|NCCL|CUDA|TORCH|PYTORCH|HF|LLAMA)_[A-Z0-9_]+")
_HOST = re.compile(
    r".*\.(?:com|net|org|edu|gov|io|ai|co|dev|cloud|corp|internal|local(?:domain)?|lan|svc|cn|de|uk)"
)
_SYMBOLS = frozenset(("", "-", "--", "->", "<=", ">=", "+", "&", "|", "/"))
_MORE_SECRET_WORDS = frozenset(("keys", "basic", "pwd"))
_SAFE_AFTER_SECRET_NAME = frozenset(
    re.findall(
        r"\w+",
        "a an and are be been by deprecated expired failed for found from has ignored in instead "
        "invalid is missing no not of on or please removed set supported the to use was will with",
    )
)
_REPEATED_MASKS = re.compile(r"\*(?:[ ,;:-]*\*)+")


def check_log(path: str) -> None:
    """Raise an InputError if the file of --server-log cannot be read."""
    try:
        _open(path).close()
    except OSError as error:
        remedy = "give the plain file that the server's output is written to"
        raise InputError(f"--server-log {path}: {error.strerror}; {remedy}") from None


def read_log(
    path: str,
    secrets: Secrets,
    hidden_values: Iterable[str] = (),
    has_lost_lines: Callable[[], bool] = lambda: False,
) -> ServerLog:
    """Count the kinds of warning in a log. If the counts are incomplete, the result says why."""
    counter = _KindCounter(secrets, hidden_values)
    lines = 0
    reason = None
    try:
        with _open(path) as file:
            for block in _whole_lines(_chunks(file)):
                lines += block.count(b"\n")
                counter.add(block)
    except OSError as error:
        reason = f"the log could not be read: {error.strerror}"
    kinds = _most_frequent_first(WarningKind(*item) for item in counter.counts.items())
    if len(kinds) > MAX_KINDS:
        reason = reason or f"only the {MAX_KINDS} most frequent kinds of warning are kept"
    if has_lost_lines():
        reason = reason or "the server wrote more than its log keeps, so the counts are too low"
    if not lines:
        reason = reason or "the log is empty"
    code = Code.SERVER_LOG_PARTIAL if reason else None
    return ServerLog(lines, counter.warnings, kinds[:MAX_KINDS], code, reason)


def new_warnings(base: Sequence[ServerLog], new: ServerLog) -> list[WarningKind]:
    """Return the kinds that no baseline has, or none if no baseline's log was read."""
    if not any(log.lines for log in base):
        return []
    known = {_comparable(kind.text) for log in base for kind in log.kinds}
    # A baseline that kept only its most frequent kinds may have had any rarer one.
    truncated = [
        log for log in base if log.kinds and sum(k.count for k in log.kinds) < log.warnings
    ]
    max_dropped_count = max((log.kinds[-1].count for log in truncated), default=0)
    return _most_frequent_first(
        k for k in new.kinds if k.count > max_dropped_count and _is_new(_comparable(k.text), known)
    )


def _comparable(kind: str) -> str:
    """Return the part of a kind that every stored run has, which masks all quoted sentences."""
    return _QUOTED_FLAG.sub(f"'{MASK}'", kind)[:_COMPARED_CHARS].rstrip()


def names_setting(kind: str) -> bool:
    """Return whether a warning names a flag, or a variable of a server or of its libraries."""
    return any(_FLAG.fullmatch(w) or _VARIABLE.fullmatch(w) for w in re.findall(r"[\w-]+", kind))


def _is_new(kind: str, known: set[str]) -> bool:
    """Return whether no known kind matches this one.

    A launched server's log is redacted before it is read, so a * may stand for a baseline's word.
    """
    pattern = re.compile(r"\S+".join(map(re.escape, kind.split(MASK))))
    return kind not in known and not any(map(pattern.fullmatch, known))


def _most_frequent_first(kinds: Iterable[WarningKind]) -> list[WarningKind]:
    return sorted(kinds, key=lambda kind: (-kind.count, kind.text))


class _KindCounter:
    """This class counts log lines by their kind of warning.

    Most lines differ from an earlier one only in numbers and ids. So kinds are cached by the line
    without its digits, and lines that are no warnings by the line without its hex digits.
    """

    def __init__(self, secrets: Secrets, hidden_values: Iterable[str]) -> None:
        self.counts: Counter[str] = Counter()
        self.warnings = 0
        self._secrets = secrets
        self._hidden_values = Secrets()
        for value in hidden_values:
            for line in value.splitlines():
                self._hidden_values.add(line)
        self._cache: dict[bytes | str, str] = {}  # an empty kind means that the line is no warning
        self._cache_bytes = 0

    def add(self, block: bytes) -> None:
        block = block.replace(b"\r", b"\n")  # a progress bar ends its lines with \r
        hexless_lines = block.translate(None, _HEX_DIGITS).split(b"\n")
        for line, hexless in zip(block.split(b"\n"), hexless_lines, strict=True):
            if self._cache.get(hexless) == "":
                continue
            digitless = line.translate(None, _DIGITS)
            if (kind := self._cache.get(digitless)) is None:
                kind = self._kind(line)
                if not any(map(str.isdigit, kind)):  # a kind's digits matter, as in FP4 and FP8
                    self._add_to_cache(digitless if kind else hexless, kind)
            if kind:
                self.warnings += 1
                if kind in self.counts or len(self.counts) < _MAX_COUNTED_KINDS:
                    self.counts[kind] += 1

    def _kind(self, line: bytes) -> str:
        """Return the line's kind of warning, or an empty string if it is no warning."""
        if not (message := extract_warning(line.decode(errors="ignore"))):
            return ""
        if (kind := self._cache.get(message)) is None:
            kind = warning_kind(self._secrets.scrub(self._hidden_values.scrub_known(message)))
            self._add_to_cache(message, kind)
        return kind

    def _add_to_cache(self, key: bytes | str, kind: str) -> None:
        if self._cache_bytes > _MAX_CACHE_BYTES:
            self._cache, self._cache_bytes = {}, 0
        self._cache[key] = kind
        self._cache_bytes += len(key) + len(kind) + _CACHE_ENTRY_BYTES


def _open(path: str) -> io.BufferedReader:
    try:
        file_path = Path(path).expanduser()
        # This is checked before opening, since opening a pipe waits for a writer.
        is_regular = stat.S_ISREG(file_path.stat().st_mode)
    except (RuntimeError, ValueError):  # an unknown ~user, or a NUL
        raise OSError(0, "No such file or directory") from None
    if not is_regular:
        raise OSError(0, "not a regular file")
    with file_path.open("rb") as file:
        if file.read(8).startswith(_COMPRESSION_MAGIC):
            raise OSError(0, "the file is compressed")
    return file_path.open("rb")


def _chunks(file: io.BufferedReader) -> Iterator[bytes]:
    """Return the file's chunks, converted to UTF-8 if the file is in UTF-16."""
    is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
    return map(str.encode, codecs.iterdecode(chunks, "utf-16", "ignore")) if is_utf16 else chunks


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield blocks of whole lines. A very long line is truncated."""
    rest = b""
    for chunk in chunks:
        if len(rest) >= _MAX_LINE_BYTES:
            ends = [end for end in (chunk.find(b"\n"), chunk.find(b"\r")) if end >= 0]
            chunk = chunk[min(ends, default=len(chunk)) :]
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if end:
            yield rest + chunk[:end]
            rest = b""
        rest = (rest + chunk[end:])[:_MAX_LINE_BYTES]
    if rest:
        yield rest + b"\n"


def extract_warning(line: str) -> str | None:
    """Return a line's message without its prefixes, or None if the line is no warning."""
    if not line.isprintable():
        line = _INVISIBLE.sub("", line)
    if "s]" in line or "it]" in line:
        bar = _PROGRESS_BAR.match(line[:_SEARCHED_CHARS])
        line = line[bar.end() :] if bar else line
    message, level = _without_prefixes(line)
    if message.startswith("{"):
        if entry := _from_json(message):
            message, level = entry
        elif not level:
            return None
    # An indented line continues another: it is a traceback's frame, or a warning's source.
    if not message or message[0].isspace() or message.startswith(_TRACEBACK_LINES):
        return None
    head = message[:_SEARCHED_CHARS]
    if (level and level.upper().startswith(_QUIET_LEVELS)) or _NEVER_A_WARNING.search(head):
        return None
    if python_warning := _PYTHON_WARNING.match(head):
        message = message[python_warning.start(1) :]
    elif not level and not _WARNING_WORDS.search(head.lower()):
        return None
    return _RAY_REPEAT_SUFFIX.sub("", message).rstrip()


def _without_prefixes(line: str) -> tuple[str, str | None]:
    """Return the line without its prefixes, and the last log level among them."""
    position, level = 0, None
    while position < _SEARCHED_CHARS and (prefix := _PREFIX.match(line, position)):
        position = prefix.end()
        level = prefix[prefix.lastindex] if prefix.lastindex else level
    return line[position:], level


def _from_json(text: str) -> tuple[str, str | None] | None:
    """Return the message and the level of a JSON log entry, or None if the text is not JSON."""
    try:
        entry = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None

    def first(*names: str) -> str:
        objects = (entry, entry["fields"]) if isinstance(entry.get("fields"), dict) else (entry,)
        values = (fields.get(name) for fields in objects for name in names)
        return next((value for value in values if isinstance(value, str)), "")

    line = first("message", "msg", "log").partition("\n")[0]
    message, level = _without_prefixes(_INVISIBLE.sub("", line))
    return message, level or first("level", "levelname", "severity") or None


def warning_kind(message: str) -> str:
    """Return the message with `*` for whatever varies between runs or may be secret."""
    if len(message) > _MAX_MESSAGE_CHARS:
        message = message[:_MAX_MESSAGE_CHARS].rpartition(" ")[0]
    message = _URL.sub(MASK, message.replace(REDACTED, MASK))
    message = _QUOTED_TEXT.sub(_mask_quoted_sentence, _VALUE.sub(f"={MASK} ", message))
    pieces = []
    follows_secret_name = follows_token = False
    for piece in re.sub(r"\* (?=[.,;)])", MASK, message).split():
        text, is_secret_name = _mask_piece(piece, follows_secret_name or follows_token)
        pieces.append(text)
        # "token" is an everyday word in these logs, so it masks only the rest of its clause.
        if piece.lower() == "token":
            follows_token = True
        else:
            follows_secret_name |= is_secret_name
            follows_token &= not piece.endswith((",", ";", "."))
    return _REPEATED_MASKS.sub(MASK, " ".join(pieces))[:MAX_KIND_CHARS].rstrip() or MASK


def _mask_quoted_sentence(quoted: re.Match[str]) -> str:
    """Keep a quoted name or flag, but mask a quoted sentence, which may be from a prompt."""
    is_sentence = " " in quoted[0] and not _QUOTED_FLAG.fullmatch(quoted[0])
    return f"'{MASK}'" if is_sentence else quoted[0]


@functools.lru_cache(maxsize=4096)
def _mask_piece(piece: str, follows_secret_name: bool) -> tuple[str, bool]:
    """Return the piece as it may be shown, and whether what follows it may be a secret."""
    parts = _PIECE.fullmatch(piece)
    assert parts
    opening, core, closing = parts.groups()
    name, value, _ = core.partition(f"={MASK}")
    is_secret_name = any(
        may_be_secret_name(word) or word.lower() in _MORE_SECRET_WORDS
        for word in re.findall(r"[A-Za-z][\w-]*", name.rpartition("/")[2])
    )
    if file := _SOURCE_FILE.fullmatch(name):
        name = file[1]
    is_setting = _FLAG.fullmatch(name) or _VARIABLE.fullmatch(name)
    is_allowed = not follows_secret_name or is_setting or name.lower() in _SAFE_AFTER_SECRET_NAME
    if is_allowed and (name in _SYMBOLS or _is_harmless(name)):
        return f"{opening[:3]}{name}{value}{closing}", is_secret_name
    if follows_secret_name:
        return MASK, is_secret_name
    return f"{opening[:3]}{MASK}{closing}", is_secret_name


def _is_harmless(name: str) -> bool:
    is_flag = bool(_FLAG.fullmatch(name))
    may_have_digits = is_flag or bool(_VARIABLE.fullmatch(name))
    parts = list(filter(None, _NAME_SEPARATORS.split(name)))
    if len(name) > 80 or not parts or KEY_PREFIX.match(name) or _HOST.fullmatch(name):
        return False
    if not is_flag and name.count("-") > 2:
        return False
    return all(
        is_word(part) or (may_have_digits and _NUMBERED_PART.fullmatch(part)) for part in parts
    )
