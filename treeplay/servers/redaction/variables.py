"""Decide which values of a server's environment are saved as they are, and redact the rest.

Only switches, numbers that do not look like a PIN, and what --show-env names are kept. Any other
value is saved as `<redacted:3f>`, with one byte of its hash, so that `compare` can report that it
changed.

Two runs share no key, so anyone who has a run folder can test a guess against that hash. This is
why it has only one byte: one guess in 256 matches it, and one change in 256 goes unseen. The hash
has no salt, since a salt would give away another byte with each variable and each run.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from treeplay.servers.redaction.secrets import REDACTED, Secrets, may_be_secret_name

_REDACTED_WITH_HASH = re.compile(r"<redacted:([0-9a-f,]+)>")
_SWITCH = re.compile(r"|true|false|yes|no|on|off|none|null|auto|all|(en|dis)abled?", re.IGNORECASE)
_SHORT_NUMBER = re.compile(
    r"[-+]?(0|[1-9]\d{0,4})(\.\d{1,4}){0,2}(e-?\d\d?|[kmgt]i?b?|ms|s|%)?|\d{1,3}(,\d{1,3})+",
    re.IGNORECASE | re.ASCII,
)
_LONG_NUMBER = re.compile(r"[1-9][0-9]{5,12}")
_CREDENTIALS = re.compile(r"://.*@|\b(bearer|basic) ", re.IGNORECASE)
_END_OF_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9]+==?")


def redact_env(
    env: dict[str, str], show_patterns: Sequence[str], secrets: Secrets
) -> dict[str, str]:
    """Return the environment as it is saved. `show_patterns` are those of --show-env."""
    redacted = {}
    for name, value in env.items():
        is_safe = may_show(name, value, show_patterns) and secrets.scrub_known(value) == value
        redacted[name] = value if is_safe else redacted_with_hash([value])
    return redacted


def redact_stored_env(
    env: dict[str, str] | None, show_patterns: Sequence[str]
) -> dict[str, str] | None:
    """Redact the environment of a stored run, which an older release may have saved unredacted."""

    def redact(name: str, value: str) -> str:
        if _REDACTED_WITH_HASH.fullmatch(value) or may_show(name, value, show_patterns):
            return value
        return REDACTED if REDACTED in value else redacted_with_hash(_possible_values(value))

    if not env:
        return env
    return {name: redact(name, value) for name, value in without_base64_lines(env).items()}


def without_base64_lines(env: dict[str, str]) -> dict[str, str]:
    """Drop entries that are really the last line of a base64 key.

    Such a line ends in `=`, so it parses as a variable, and the key would be saved as its name.
    """
    return {
        name: value
        for name, value in env.items()
        if not _END_OF_BASE64.fullmatch(f"{name}={value}")
    }


def may_show(name: str, value: str, show_patterns: Sequence[str]) -> bool:
    """Return whether a variable's value may be saved and shown as it is."""
    if _REDACTED_WITH_HASH.fullmatch(value):
        return False
    if name in show_patterns or not value:
        return True
    if may_be_secret_name(name):
        return False
    # A wildcard may match more than the user meant, so credentials stay redacted.
    if any(fnmatchcase(name, pattern) for pattern in show_patterns):
        return not _CREDENTIALS.search(value) and Secrets().redact({name: value})[name] == value
    if _LONG_NUMBER.fullmatch(value):  # a size is a round number, and a PIN is not
        return int(value) % 1000 == 0 or int(value) % 1024 == 0
    return bool(_SWITCH.fullmatch(value) or _SHORT_NUMBER.fullmatch(value))


def is_known_to_differ(one: str, other: str) -> bool:
    """Return whether two stored values certainly differ.

    Each may be plain text, redacted with a hash, or redacted without one.
    """
    if (REDACTED in one) != (REDACTED in other):
        return False
    if _REDACTED_WITH_HASH.fullmatch(one) or _REDACTED_WITH_HASH.fullmatch(other):
        return _possible_hashes(one).isdisjoint(_possible_hashes(other))
    return one not in _possible_values(other) and other not in _possible_values(one)


def _possible_values(stored: str) -> set[str]:
    """Return what a stored value may stand for, since an older release kept a comment in it."""
    cuts = [stored[: match.start()].rstrip() for match in re.finditer(r"\s#", stored)]
    return {stored, *cuts, *(cut.strip("'\"") for cut in cuts)}


def _possible_hashes(stored: str) -> set[str]:
    match = _REDACTED_WITH_HASH.fullmatch(stored)
    return set(match[1].split(",") if match else map(_hash_byte, _possible_values(stored)))


def redacted_with_hash(values: Iterable[str]) -> str:
    return f"<redacted:{','.join(sorted(set(map(_hash_byte, values))))}>"


def _hash_byte(value: str) -> str:
    return hashlib.sha256(value.encode(errors="replace")).hexdigest()[:2]
