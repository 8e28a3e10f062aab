"""`--server-env`, and the `--require` check on what is known of a server."""

import fnmatch
import re
from pathlib import Path
from typing import Any

import orjson

from treeplay.errors import InputError
from treeplay.servers.concealment import concealed, real_variables
from treeplay.servers.env_values import as_typed, unquoted
from treeplay.servers.secrets import HIDDEN, Secrets, looks_secret, may_name_secret
from treeplay.settings import Settings
from treeplay.store.manifest import ServerFacts

Requirements = tuple[tuple[str, str], ...]  # of --require: keys and patterns

_VARIABLE = re.compile(r"(?:export\s|declare -x )?\s*([A-Za-z_][\w.%]*)([ \t]*)=(.*)", re.DOTALL)
_NOT_VARIABLES = ("#", "declare ", "export ")
_PEM_BODY = re.compile(r"(?<=-----BEGIN).*?-----END[^\n]*", re.DOTALL)
_OF_A_PROCESS = re.compile(r"^(?:PATH|HOME|HOSTNAME|PWD|SHLVL|_)=", re.MULTILINE)
_OF_A_SCRIPT = re.compile(r"^(?:#|export |\w+ +=)", re.MULTILINE)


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
    # In what a process lists, a # is no comment. A file that was typed may set PATH as well.
    is_listing = "\0" in text or len(_OF_A_PROCESS.findall(text)) > bool(_OF_A_SCRIPT.search(text))
    variables: dict[str, str] = {}
    for number, line in enumerate(text.split("\0") if "\0" in text else text.splitlines(), 1):
        found = _VARIABLE.fullmatch(line.strip())
        if found and not (is_listing and found[2] and not found[1].isupper()):
            is_typed = found[2] or not is_listing
            variables[found[1]] = as_typed(found[3]) if is_typed else unquoted(found[3])
        elif not variables and line.strip() and not line.lstrip().startswith(_NOT_VARIABLES):
            raise InputError(f"{path}:{number}: write a NAME=VALUE on each line, as `env` does")
        # Any other line continues a value of several lines, and is not kept.
    return real_variables(variables)


def admit_server(
    facts: ServerFacts, env: dict[str, str] | None, settings: Settings, secrets: Secrets
) -> None:
    """Add the environment to the facts, and refuse a server that `--require` rules out."""
    if env is not None:
        # The server may repeat a secret of its environment, in a flag or in an error.
        unnamed = {name: value for name, value in env.items() if name not in settings.show_env}
        secrets.redact(unnamed)
        for name, value in unnamed.items():
            if looks_secret(name, value):
                secrets.add(value)
        facts.flags = secrets.redact(facts.flags)
        facts.env = concealed(env, settings.show_env, secrets)
    labels = secrets.redact({"label": settings.label})["label"]
    check_requirements(settings.require, facts, labels, {"env": env or {}, "label": settings.label})


def check_requirements(
    wanted: Requirements,
    server: ServerFacts,
    labels: dict[str, str],
    true_values: dict[str, dict[str, Any]] | None = None,
) -> None:
    """`true_values` has, by group, what is matched in place of the values that may be shown."""
    groups = {"flags": server.flags, "env": server.env or {}, "label": labels}
    shown, known = _by_key(server, groups), _by_key(server, groups | (true_values or {}))
    for (key, pattern), (_, said) in zip(wanted, without_secrets(wanted), strict=True):
        name = key if key in known else key.lstrip("-").replace("-", "_")
        if name not in known:
            raise InputError(
                f"--require {key}={said}: the server has no flag, label or variable of that name"
            )
        value = known[name]
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
        spellings = {text, str(value)}  # true and True, null and None
        patterns = [pattern, *pattern.split("|")]
        if not any(fnmatch.fnmatchcase(text, each) for text in spellings for each in patterns):
            found = f"it is {text}" if shown[name] == value else "its value is hidden"
            raise InputError(f"--require {key}={said} is not met: {found}")


def without_secrets(wanted: Requirements) -> Requirements:
    """A pattern for a secret variable may spell it out."""

    def is_secret(key: str, pattern: str) -> bool:
        name = key.removeprefix("env.")
        return name.isupper() and may_name_secret(name) and bool(pattern.strip("*?"))

    return tuple((key, HIDDEN if is_secret(key, pattern) else pattern) for key, pattern in wanted)


def _by_key(server: ServerFacts, groups: dict[str, dict[str, Any]]) -> dict[str, Any]:
    known: dict[str, Any] = {}
    for group, values in groups.items():
        known |= values | {f"{group}.{name}": value for name, value in values.items()}
    facts = {"version": server.version, "kind": server.kind, "model": server.model}
    return known | {name: value for name, value in facts.items() if value}
