"""The value of a variable, from what follows its equals sign."""

import re
import shlex

_COMMENT = re.compile(r"\s#")
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*')\s*(?:#.*)?""", re.DOTALL)


def unquoted(text: str) -> str:
    try:
        return " ".join(shlex.split(text)) if text.startswith(("'", '"')) else text
    except ValueError:
        return text


def as_typed(text: str) -> str:
    """In a .env file, where a comment may follow."""
    quoted = _QUOTED.fullmatch(text.strip())
    return unquoted(quoted[1] if quoted else _COMMENT.split(text)[0].strip())


def readings(stored: str) -> set[str]:
    """What a stored value may stand for: an older release kept a comment as part of it."""
    cuts = (stored[: found.start()].rstrip() for found in _COMMENT.finditer(stored))
    return {stored, as_typed(stored), *cuts}
