"""Redact the keys and passwords that treeplay knows from everything that is saved or shown.

A secret is learned from the credentials, from URLs, or from a name such as `api_key`. It is then
redacted wherever it occurs, also when it is JSON-escaped, percent-encoded or base64-encoded. A very
short secret, or a placeholder such as EMPTY, is redacted under its name but is not searched for in
other text.

Text that others wrote may hold secrets that treeplay does not know, so it must also pass through
`redact_text` in text.py.
"""

import base64
import os
import re
from dataclasses import asdict
from typing import Any
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from treeplay.settings import Credentials, Settings
from treeplay.values import escape_surrogates, split_command

REDACTED = "<redacted>"

# Redacting very short values or placeholders everywhere would garble ordinary text, and would
# protect nothing.
_MIN_SECRET_CHARS = 4
_PLACEHOLDERS = {"empty", "none", "null", "true", "false", REDACTED}
# A shorter value may be part of an ordinary word, or an ordinary word itself.
_MIN_DISTINCTIVE_CHARS = 8
_PUBLIC_HEADERS = (
    *("accept", "accept-encoding", "anthropic-version"),
    *("content-type", "host", "user-agent"),
)
_SWITCH_VALUES = ("", "0", "1", "true", "false")
_NON_SECRET_VALUES = (*_SWITCH_VALUES, "null", "none")

_SECRET_WORD = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie|(api|access|private)_?key"
)
# These words also have everyday meanings, so they count only at the end of a name.
_SECRET_ENDING = re.compile(
    r"(^|_)(key|(auth|access)?token|auth|pass|pat|jwt|sig|signature)(_[a-z]|_?\d+)?$|._pwd?$"
)
_SECRET_HINT = re.compile(
    r"(^|_)(pass|pw|psk|pat|jwt|auth|creds?|salt|t?otp|mfa|2fa|cv[cv]|login|dsn|bearer)\d*(_|$)"
    r"|(?<!per_)(?<!max_)(token|key|pwd|psw)\d*(_|$)|(?<!by)(?<!com)pass$|webhook"
    r"|pin_?(code|num|number)?_?\d*$|(pass|access|security|door|unlock|recovery|verification)_?code"
)
_KEY_LIKE_VALUE = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[^/\s]\S{7,}")
_KNOWN_KEY_FORMAT = re.compile(
    r"(?i:\b(?:bearer|basic) +|(?:api[ _-]?key|password|secret|[_-]token): +)"
    r"((?=\S*\d)[\w.~+/=-]{8,})|\b((?:hf|ghp)_[A-Za-z0-9]{20,}|(?:sk|nvapi)-[\w-]{16,})"
    r"|\b(?:sshpass|login(?: \S+){0,5}?) -p +['\"]?([^\s'\"$]+)"
)
_PLAIN_LABEL = re.compile(r"[a-zA-Z]?\d{1,3}|[a-zA-Z][a-z]{0,7}")
_HARMLESS_NAME = re.compile(r"(^|_)((bos|eos|pad|unk|per|first)_token|(routing|cache)_key)$")
_HEADER_NAME = re.compile(r"(^|_)headers?$")
_URL = re.compile(r"(?<=\w)://[^\s\"'<>]+")
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d+)?")
_NAME_IN_TEXT = re.compile(r"""(?<![\w-])(?:(--[\w-]+)[ =]+|([\w-]+)(?:=|["']: *))""")
_VALUE_IN_TEXT = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|(?!--)[^\s"',&}]+""")


class Secrets:
    """This class collects the secrets of a run, and redacts them from text and data."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

    @classmethod
    def of(cls, settings: Settings, keys: Credentials) -> "Secrets":
        """Collect the secrets in a run's settings and credentials."""
        secrets = cls()
        secrets.add(keys.api_key)
        for name, value in keys.header.items():
            secrets.add_header(name, value)
        for url in settings.url + settings.metrics_url + settings.gpu_metrics:
            secrets.add_url(url)
        if settings.serve or settings.after:  # they inherit the environment, and may print it
            for command in filter(None, (settings.serve, settings.serve_stop, settings.after)):
                secrets.add_known_formats(command)
                secrets.redact(split_command(command))
            secrets._add_environment()
        secrets.redact(asdict(settings))
        return secrets

    def add(self, value: str | None) -> None:
        value = (value or "").strip()
        if len(value) < _MIN_SECRET_CHARS or value.lower() in _PLACEHOLDERS:
            return
        raw = value.encode(errors="replace")
        escaped = value.replace("\\", "\\\\").replace('"', '\\"')
        encoded = base64.b64encode(raw).decode()
        forms = {value, escaped, encoded, quote(raw, safe=""), quote(raw), quote_plus(raw)}
        if not forms <= self._known:
            self._known |= forms
            self._pattern = None

    def add_url(self, text: str) -> None:
        # The URL is split by hand, since it may be one that no parser accepts.
        credentials, _, query = _split_url(text.split("://", 1)[-1])
        if credentials:
            user, _, password = credentials.partition(":")
            for secret in (password or user, f"{user}:{password}"):
                self.add(secret)
                self.add(unquote(secret))
        for name, _, value in (pair.partition("=") for pair in query.split("&")):
            self._add_named(name, value)
            self._add_named(name, unquote_plus(value))

    def add_header(self, name: str, value: str) -> None:
        if name.lower() in _PUBLIC_HEADERS:
            return
        self._add_named(name, value)
        if _is_secret_name(name):
            # A server may quote the KEY in "Bearer KEY" or in "a=KEY; b=KEY" by itself.
            self.add(value.strip().partition(" ")[2])
            for part in re.findall(r"=([^;\s]+)", value):
                self._add_named("", part)

    def add_known_formats(self, text: str) -> None:
        """Add the keys that are recognisable by their format, such as `Bearer KEY` or `hf_...`."""
        for match in _KNOWN_KEY_FORMAT.finditer(text):
            self.add(match[match.lastindex or 0])

    def scrub(self, text: str) -> str:
        """Return the text without known secrets, URL credentials or URL query values."""
        return escape_surrogates(_URL.sub(_redact_url, self.scrub_known(text)))

    def scrub_known(self, text: str) -> str:
        if self._known:
            if self._pattern is None:
                longest_first = sorted(self._known, key=len, reverse=True)
                self._pattern = re.compile("|".join(map(_pattern_of, longest_first)))
            text = self._pattern.sub(REDACTED, text)
        return text

    def redact(self, data: Any) -> Any:
        """Return a copy of JSON-like data without its secrets, and remember those secrets."""
        # The first pass only collects, since a value may occur before the key that shows it to be
        # secret.
        self._redact(data, "")
        return self._redact(data, "")

    def _add_environment(self) -> None:
        for name, value in os.environ.items():
            is_long = len(value) >= _MIN_DISTINCTIVE_CHARS and not value.startswith("/")
            if (is_long and _is_secret_name(name)) or looks_secret(name, value):
                for line in value.splitlines():
                    self.add(line)
            for url in _URL.findall(value):
                self.add_url(url)

    def _add_named(self, name: str, value: str) -> None:
        if _is_secret_name(name) or len(value) >= _MIN_DISTINCTIVE_CHARS:
            self.add(value)

    def _redact(self, data: Any, name: str) -> Any:
        if isinstance(data, dict):
            if _HEADER_NAME.search(_snake_case(name)):
                for header, value in data.items():
                    self.add_header(str(header), str(value))
                return dict.fromkeys(data, REDACTED)
            if name in ("label", "vary"):
                return {key: self._redact_label(key, value) for key, value in data.items()}
            inherited = name if _is_secret_name(name) else ""
            return {key: self._redact(value, inherited or str(key)) for key, value in data.items()}
        if isinstance(data, list | tuple):
            # In a list of arguments, a flag names the item after it.
            items = []
            value_name = name
            for item in data:
                is_flag = _is_flag(item)
                items.append(self._redact(item, name if is_flag else value_name))
                value_name = item if is_flag else name
            return items
        if data is None or str(data).lower() in _SWITCH_VALUES:
            return data
        if _is_secret_name(name):
            self.add_header(name, str(data))
            return REDACTED
        return self._redact_string(data, name) if isinstance(data, str) else data

    def _redact_label(self, name: str, value: Any) -> Any:
        """Redact a label unless it is plainly harmless, such as `pass=2` or `auth=basic`."""
        is_plain = _PLAIN_LABEL.fullmatch(str(value)) and not _SECRET_WORD.search(_snake_case(name))
        return self._redact(value, "" if is_plain else name)

    def _redact_string(self, text: str, name: str) -> str:
        if _HEADER_NAME.search(_snake_case(name)) and ":" in text:
            header, _, value = text.partition(":")
            self.add_header(header.strip(), value.strip())
            return f"{header}: {REDACTED}"
        for url in _URL.findall(text):
            self.add_url(url)
        # The text may be a command line, NAME=VALUE pairs, or JSON inside a string.
        pieces, position = [], 0
        for match in _NAME_IN_TEXT.finditer(text):
            inner_name = match[1] or match[2]
            if match.start() < position or not _is_secret_name(inner_name):
                continue
            value_match = _VALUE_IN_TEXT.match(text, match.end())
            if not value_match:
                continue
            value = value_match[0].strip("\"'")
            if value.lower() not in _NON_SECRET_VALUES:
                self.add_header(inner_name, value)
                pieces += [
                    text[position : value_match.start()],
                    value_match[0].replace(value, REDACTED),
                ]
                position = value_match.end()
        return self.scrub("".join(pieces) + text[position:])


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()


def _is_secret_name(name: str) -> bool:
    name = _snake_case(name)
    is_named = _SECRET_WORD.search(name) or _SECRET_ENDING.search(name)
    return bool(is_named) and not _HARMLESS_NAME.search(name)


def is_clearly_secret_name(name: str) -> bool:
    """Return whether the name has a word such as `password`, which has no everyday meaning."""
    return bool(_SECRET_WORD.search(_snake_case(name)))


def may_be_secret_name(name: str) -> bool:
    """Return whether the name even hints at a secret, for where redacting too much costs little."""
    return _is_secret_name(name) or bool(_SECRET_HINT.search(_snake_case(name)))


def looks_secret(name: str, value: str) -> bool:
    """Return whether the name hints at a secret and the value looks like a key."""
    return may_be_secret_name(name) and bool(_KEY_LIKE_VALUE.fullmatch(value))


def _is_flag(item: object) -> bool:
    return isinstance(item, str) and item.startswith("--") and "=" not in item


def _pattern_of(secret: str) -> str:
    """Return a regex for the secret. A short secret matches only as a whole word."""
    if len(secret) >= _MIN_DISTINCTIVE_CHARS:
        return re.escape(secret)
    return rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"


def _split_url(after_scheme: str) -> tuple[str, str, str]:
    """Return the credentials, the address and the query.

    A router writes `host:port@3` for DP rank 3, so digits after an @ are not a host.
    """
    location, _, query = after_scheme.partition("?")
    authority = location.partition("/")[0]
    credentials, _, host = authority.rpartition("@")
    if not credentials and not _HOST_AND_PORT.fullmatch(authority):  # a password with a slash
        credentials, _, host = location.rpartition("@")
    if not credentials or host.isdigit():
        return "", location, query
    return credentials, location[len(credentials) + 1 :], query


def _redact_url(match: re.Match[str]) -> str:
    credentials, address, query = _split_url(match[0].removeprefix("://"))
    url = f"://{REDACTED}@{address}" if credentials else f"://{address}"
    if query:
        url += "?" + re.sub(r"=[^&]+", f"={REDACTED}", query)
    return url
