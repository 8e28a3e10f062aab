"""`--server-env`, and the `--require` check on what is known of a server."""

import fnmatch
import re
import shlex
from pathlib import Path
from typing import Any

import orjson

from treeplay.errors import InputError
from treeplay.servers.secrets import Secrets
from treeplay.settings import Settings
from treeplay.store.manifest import ServerFacts

_VARIABLE = re.compile(r"(?:export |declare -x )?\s*([A-Za-z_][\w.%]*)=(.*)", re.DOTALL)
_NOT_VARIABLES = ("#", "declare ", "export ")
_PEM_BODY = re.compile(r"(?<=-----BEGIN).*?-----END[^\n]*", re.DOTALL)


def read_server_env(path: str) -> dict[str, str]:
    """The output of `env` or `export -p`, a .env file, /proc/PID/environ, or a JSON object.

    A .env library would misread `env`, whose values are not quoted: it cuts one at a #, and lets
    one that opens a quote swallow the variables after it.
    """
    try:
        raw = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"--server-env {path}: {error.strerror}") from None
    is_utf16 = raw.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = raw.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    if text.lstrip().startswith("{"):
        try:
            return {name: str(value) for name, value in orjson.loads(text).items()}
        except orjson.JSONDecodeError as error:
            raise InputError(f"{path}:{error.lineno}: {error.msg}") from None
    text = _PEM_BODY.sub("", text)  # its lines could pass for variables
    variables: dict[str, str] = {}
    for number, line in enumerate(text.split("\0") if "\0" in text else text.splitlines(), 1):
        if found := _VARIABLE.fullmatch(line.strip()):
            variables[found[1]] = _unquoted(found[2])
        elif not variables and line.strip() and not line.lstrip().startswith(_NOT_VARIABLES):
            raise InputError(f"{path}:{number}: write a NAME=VALUE on each line, as `env` does")
        # Any other line continues a value of several lines, and is not kept.
    return variables


def _unquoted(value: str) -> str:
    try:
        return " ".join(shlex.split(value)) if value.startswith(("'", '"')) else value
    except ValueError:
        return value


def admit_server(
    facts: ServerFacts, env: dict[str, str] | None, settings: Settings, secrets: Secrets
) -> None:
    """Add the environment to the facts, and refuse a server that `--require` rules out."""
    facts.env = secrets.redact(env)
    check_requirements(settings.require, facts, secrets.redact(settings.label))


def check_requirements(
    wanted: tuple[tuple[str, str], ...], server: ServerFacts, labels: dict[str, str]
) -> None:
    groups = {"flags": server.flags, "env": server.env or {}, "label": labels}
    known: dict[str, Any] = {}
    for group, values in groups.items():
        known |= values | {f"{group}.{name}": value for name, value in values.items()}
    facts = {"version": server.version, "kind": server.kind, "model": server.model}
    known |= {name: value for name, value in facts.items() if value}
    for key, pattern in wanted:
        name = key if key in known else key.lstrip("-").replace("-", "_")
        if name not in known:
            raise InputError(
                f"--require {key}={pattern}: the server has no flag, label or variable of that name"
            )
        value = known[name]
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
        spellings = {text, str(value)}  # true and True, null and None
        patterns = [pattern, *pattern.split("|")]
        if not any(fnmatch.fnmatchcase(text, each) for text in spellings for each in patterns):
            raise InputError(f"--require {key}={pattern} is not met: it is {text}")
