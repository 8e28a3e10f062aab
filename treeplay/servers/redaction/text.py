"""Redact text that others wrote: a command, a log, or a server's flags and error messages.

A secret cannot be recognised by its looks, so only what is plainly harmless is kept:

- A word is kept if all its parts are ordinary words, numbers, or short terms such as `fp8`.
- A URL keeps its scheme, host and port.
- The value of a variable, or of a name that hints at a secret, is kept only if variables.py would
  keep it.

A password that looks like words or a number, and has no name before it, is therefore kept too.
Redacting twice changes nothing, so the rule can also be applied to what older releases stored.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from treeplay.servers.redaction.secrets import REDACTED, is_clearly_secret_name, may_be_secret_name
from treeplay.servers.redaction.variables import may_show, redacted_with_hash
from treeplay.settings import Settings

_URL = re.compile(r"""://([^\s"']*)""")
_ADDRESS = re.compile(r"(?:[\w.{}$-]*|\[[\da-fA-F:]*\])(?::[\w{}$]*)?")
# This separates a name from its value in a command, a config file, JSON, or what Python prints.
_SEPARATOR = (
    r"""(?:\\?["'])?(?:=>?|[ \t]++=>?|[ \t]*+:)(?![=:]|//)"""
    r"""|\\?["'], (?=\\?b?["'][^-])| (?=["'])|\t"""
)
_NAME = re.compile(
    rf"(?<![\w-])(?:(?P<name>[\w-]++)(?:(?P<bare_sign>=)(?![=>])|(?:{_SEPARATOR})[ \t]*+)"
    r"|(?:-u|--user) +[\w.-]++:|(?P<flag>--[\w-]++) +(?!-)"
    r"|(?:sshpass|login(?: \S+){0,5}?) -p +"
    r"|(?i:(?:password|passphrase|bearer) (?:is )?)(?=\S*\d))"
)
_PASSWORD_BEFORE_A_HOST = re.compile(r"""(?<=[\w-]:)(?!//)[^\s:@"'<>]++(?=@(?!sha256:)\w)""")
_QUOTED = (
    r"""\\".*?\\"|\[[^\]\n]*+\]?"""
    r"""|(?:b|\w++\()?(?:"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?)"""  # also b'...' and SecretStr('...')
)
_VALUE_WRAPPER = re.compile(r"""^(?:b|\w+\()(?=["'])""")
_ONE_WORD = re.compile(rf"""{_QUOTED}|[^\s"']*""")
_CLAUSE = re.compile(rf"""{_QUOTED}|[^\n"',;}}]*""")
_UP_TO_A_FLAG = re.compile(rf"""{_QUOTED}|[^\s"']*+(?: +[^-\s"'|&;>][^\s"']*+)*""")
_EXCEPTION_SUFFIXES = ("Error", "Exception", "Warning")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+")
# These only stand for a value: a placeholder, a shell variable, or an earlier redaction.
_PLACEHOLDER = re.compile(
    r"\$?\{[\w.-]+\}|\$[A-Z_]+|<redacted(:[0-9a-f,]+)?>|none|null|true|false|"
)
_COUNT = re.compile(r"[\d.,]+")

_LONG_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./+~@!#$%^&*-]{4,}(?<![.!])")
_PART = re.compile(r"\d+\.\d+\b|[A-Za-z0-9]+|(?<=[A-Za-z0-9])[!#$%^&*]+[A-Za-z0-9]")
_WORD = re.compile(r"[a-z]{1,20}|[A-Z]{1,14}s?|(?:[a-z]{1,8}|[A-Z]{1,5})?(?:[A-Z][a-z]{2,15}){1,6}")
_MIXED_CASE_WORD = re.compile(r"(?:[A-Z][a-z]{1,12}){1,2}[A-Z]{0,5}|LoRA|SGLang|vLLM|ROCm|cuDNN")
_RANDOM_LETTERS = re.compile(r"(?=.{11}).*[b-df-hj-np-tv-xz]{6}|[a-f]{8,}$", re.IGNORECASE)
_TERM = re.compile(
    r"(?:(?:nv|mx)?fp|bf|u?int|b?float|sm|fa|v|ipv|utf)\d{1,3}|e\dm\d|w\da\d\d?|[a-z]2[a-z]",
    re.IGNORECASE,
)
_NAME_OR_NUMBER = re.compile(
    r"\d{1,13}(?:\.\d+)?|[A-Za-z]{1,7}"
    r"|(?:[A-Z][a-z]\d?)?(?:[A-Z][a-z]{2,15}(?:V?\d)?){2,6}[A-Z]{0,5}"  # Qwen3ForCausalLM
    r"|(?=.{,7}$)[A-Za-z]+\d{1,3}[A-Za-z]?|\d{1,10}[A-Za-z]{1,3}"  # Qwen3, sm90a, 70B, 12ms
    r"|\d{1,3}(?:[xTem]|rc)\d{1,3}[A-Z]?|e\dm\d[a-z]{,4}"  # 8x7B, 1rc2, e4m3fn
    r"|[A-Z][A-Za-z\d]{1,15}For(?:[A-Z][a-z]{2,15})+(?:LM)?"  # MiniMaxM2ForCausalLM
    r"|[a-z]{1,10}v\d\d?"  # deepseekv31
)
_NO_VOWEL = re.compile(r"[b-df-hj-np-tv-xz]{8}", re.IGNORECASE)
_PATH = re.compile(r"(?<=/)[a-z]{3,}/")
KEY_PREFIX = re.compile(r"(?:sk|pk|hf|gh[a-z]|glpat|xox[a-z]|nvapi|gsk)[-_]|A[KS]IA")


def redact_text(text: str, settings: Settings | None = None, keep_hash: bool = False) -> str:
    """Return the text with `<redacted>` in place of everything that is not plainly harmless.

    Labels, the values of --vary and the variables of --show-env in `settings` are meant to be seen,
    and are kept. With `keep_hash`, a redacted value keeps one byte of its hash, so that a change
    in it can be noticed.
    """
    show_patterns = settings.show_env if settings else ()
    labels = [*(settings.label | settings.vary).values()] if settings else []

    def redact(value: str) -> str:
        return redacted_with_hash([value]) if keep_hash else REDACTED

    def may_keep(name: str, value: str) -> bool:
        is_count = "token" in name and _COUNT.fullmatch(value)  # as in "#token: 4096"
        is_placeholder = _PLACEHOLDER.fullmatch(value.lower()) or _PLACEHOLDER.fullmatch(value)
        return bool(
            is_count or is_placeholder or value in labels or may_show(name, value, show_patterns)
        )

    def redact_word(match: re.Match[str]) -> str:
        if _is_harmless(match[0]) or any(
            _is_harmless_apart_from_label(label, match[0]) for label in labels
        ):
            return match[0]
        # A path is redacted part by part, so that a traceback keeps its file names.
        if _PATH.match(match.string, match.start()):
            return "/".join(
                part if _is_harmless(part) else redact(part) for part in match[0].split("/")
            )
        return redact(match[0])

    text = _URL.sub(lambda match: f"://{_redact_url(match[1], redact)}", text)
    if "@" in text:
        text = _PASSWORD_BEFORE_A_HOST.sub(lambda match: redact(match[0]), text)
    return _LONG_WORD.sub(redact_word, _redact_named_values(text, may_keep, redact))


def redact_flags(flags: Any) -> Any:
    """Redact every string among a server's flags, and keep hashes for `compare`."""
    if isinstance(flags, dict):
        return {name: redact_flags(value) for name, value in flags.items()}
    if isinstance(flags, list):
        return list(map(redact_flags, flags))
    return redact_text(flags, keep_hash=True) if isinstance(flags, str) else flags


def _redact_url(after_scheme: str, redact: Callable[[str], str]) -> str:
    """Redact all of a URL but its host and port."""
    url = after_scheme.rstrip(".,;:)")
    punctuation = after_scheme[len(url) :]
    # A password may hold any character, so it ends at the last @.
    credentials, _, location = url.rpartition("@")
    if location.isdigit():  # a router writes URL@RANK
        credentials, location = "", url
    host = _matched_text(_ADDRESS, location)
    separator = location[len(host) : len(host) + 1]
    path = location[len(host) + 1 :]
    credentials, path = (
        part if _PLACEHOLDER.fullmatch(part) or part in ("v1", "metrics") else redact(part)
        for part in (credentials, path)
    )
    prefix = f"{credentials}@" if credentials else ""
    return f"{prefix}{host}{separator}{path}{punctuation}"


def _matched_text(pattern: re.Pattern[str], text: str, position: int = 0) -> str:
    match = pattern.match(text, position)
    return match[0] if match else ""


def _redact_named_values(
    text: str, may_keep: Callable[[str, str], bool], redact: Callable[[str], str]
) -> str:
    pieces, position = [], 0
    for match in _NAME.finditer(text):
        name = match["name"] or match["flag"] or "password"
        is_variable = match["bare_sign"] and _VARIABLE.fullmatch(name)
        if match.start() < position or not (is_variable or _may_be_secret_name(name)):
            continue
        value_pattern = _ONE_WORD
        if is_clearly_secret_name(name) and not match["bare_sign"]:
            # A passphrase may have several words.
            if match["name"]:
                value_pattern = _CLAUSE
            elif match["flag"]:
                value_pattern = _UP_TO_A_FLAG
        raw_value = _matched_text(value_pattern, text, match.end())
        value = _VALUE_WRAPPER.sub("", raw_value).strip("\\\"'[] ").rstrip(".,;:)")
        if not may_keep(name, value):
            pieces += [text[position : match.end()], redact(value).join(raw_value.rsplit(value, 1))]
            position = match.end() + len(raw_value)
    return "".join(pieces) + text[position:]


@functools.lru_cache(maxsize=4096)
def _may_be_secret_name(name: str) -> bool:
    # KeyError, for example, is an exception and not the name of a key.
    return may_be_secret_name(name) and not name.endswith(_EXCEPTION_SUFFIXES)


@functools.lru_cache(maxsize=4096)
def _is_harmless(word: str) -> bool:
    parts = _PART.findall(word)
    is_key = KEY_PREFIX.match(word) and not word.startswith("hf_")  # many flags begin with hf_
    if is_key or _NO_VOWEL.search(word):
        return False
    return all(is_word(part) or _NAME_OR_NUMBER.fullmatch(part) for part in parts)


def is_word(part: str) -> bool:
    """Return whether this part of a name reads as a word or a technical term, and not as a key."""
    if part.endswith(_EXCEPTION_SUFFIXES) and part.isalpha() and part.isascii():
        return True
    has_word_shape = _WORD.fullmatch(part) or _MIXED_CASE_WORD.fullmatch(part)
    return bool(has_word_shape or _TERM.fullmatch(part)) and not _RANDOM_LETTERS.match(part)


def _is_harmless_apart_from_label(label: str, word: str) -> bool:
    return word in label or (len(label) > 4 and _is_harmless(word.replace(label, "-")))
