"""Read the file of --server-env, and check a server against --require."""

import fnmatch
import io
import re
from pathlib import Path
from typing import Any

import orjson

from treeplay.errors import InputError
from treeplay.servers.redaction.secrets import REDACTED, Secrets, looks_secret, may_be_secret_name
from treeplay.servers.redaction.text import redact_text
from treeplay.servers.redaction.variables import redact_env, without_base64_lines
from treeplay.settings import Settings
from treeplay.store.manifest import ServerFacts
from treeplay.traces.read.encoding import encoding_of

Requirements = tuple[tuple[str, str], ...]  # the keys and patterns of --require

_NAME = re.compile(r"[A-Za-z_][\w.%-]*")
_ENV_OUTPUT_LINE = re.compile(rf"""({_NAME.pattern})=(["']?)(.*)\2""", re.DOTALL)
_PEM_BODY = re.compile(r"(?<=-----BEGIN).*?-----END[^\n]*", re.DOTALL)
_PROCESS_VARIABLE = re.compile(r"^(?:PATH|HOME|HOSTNAME|PWD|SHLVL|_)=", re.MULTILINE)
_HANDWRITTEN_LINE = re.compile(r"^(?:#|\w+ +=)", re.MULTILINE)


def read_server_env(path: str) -> dict[str, str]:
    """Read a .env file, the output of `env`, or /proc/PID/environ."""
    try:
        raw = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"--server-env {path}: {error.strerror}") from None
    text = raw.decode(encoding_of(raw) or "utf_8", "replace").removeprefix("\ufeff")
    if _is_env_output(text):
        return without_base64_lines(_from_env_output(text))
    return without_base64_lines(_from_dotenv(text, path))


def _is_env_output(text: str) -> bool:
    """Return whether the text lists a process's environment, in which a # starts no comment."""
    if "\0" in text:
        return True
    if "\nexport " in f"\n{text}":
        return False
    # A handwritten file may set one such variable too, usually PATH.
    min_variables = 2 if _HANDWRITTEN_LINE.search(text) else 1
    return len(_PROCESS_VARIABLE.findall(text)) >= min_variables


def _from_env_output(text: str) -> dict[str, str]:
    """Parse the output of `env`. Only the first line of a multi-line value is kept."""
    text = _PEM_BODY.sub("", text)  # the lines of a PEM key could pass for variables
    lines = text.split("\0") if "\0" in text else text.splitlines()
    return {match[1]: match[3] for match in map(_ENV_OUTPUT_LINE.fullmatch, lines) if match}


def _from_dotenv(text: str, path: str) -> dict[str, str]:
    from dotenv.parser import parse_stream

    variables = {}
    for entry in parse_stream(io.StringIO(_PEM_BODY.sub("", text))):
        if entry.error or (entry.key and not _NAME.fullmatch(entry.key)):
            source = entry.original.string
            leading_space = source[: len(source) - len(source.lstrip())]
            line = entry.original.line + leading_space.count("\n")
            raise InputError(
                f"{path}:{line}: this is not NAME=VALUE; give a .env file, "
                "or the whole output of `env`"
            )
        # A bare name has no value here, since Docker takes it from the host's environment.
        if entry.key and entry.value is not None:
            variables[entry.key] = entry.value
    return variables


def add_env_and_check_requirements(
    facts: ServerFacts, env: dict[str, str] | None, settings: Settings, secrets: Secrets
) -> None:
    """Add the environment to the facts, and refuse a server that `--require` rules out."""
    if env is not None:
        # The server may repeat a secret of its environment, in a flag or in an error.
        not_shown = {name: value for name, value in env.items() if name not in settings.show_env}
        secrets.redact(not_shown)
        for name, value in not_shown.items():
            if looks_secret(name, value):
                secrets.add(value)
        facts.flags = secrets.redact(facts.flags)
        facts.env = redact_env(env, settings.show_env, secrets)
    labels = secrets.redact({"label": settings.label})["label"]
    check_requirements(settings.require, facts, labels, {"env": env or {}, "label": settings.label})


def check_requirements(
    requirements: Requirements,
    server: ServerFacts,
    labels: dict[str, str],
    true_values: dict[str, dict[str, Any]] | None = None,
) -> None:
    """Raise an InputError unless the server meets every requirement.

    `true_values` holds unredacted values by group. They are matched, but never shown.
    """
    groups = {"flags": server.flags, "env": server.env or {}, "label": labels}
    shown, known = _by_key(server, groups), _by_key(server, groups | (true_values or {}))
    for (key, pattern), (_, shown_pattern) in zip(
        requirements, redact_requirements(requirements), strict=True
    ):
        name = key if key in known else key.lstrip("-").replace("-", "_")
        if name not in known:
            raise InputError(
                f"--require {key}={shown_pattern}: "
                "the server has no flag, label or variable of that name"
            )
        value = known[name]
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
        spellings = {text, str(value)}  # true and True, null and None
        patterns = [pattern, *pattern.split("|")]
        if not any(
            fnmatch.fnmatchcase(spelling, choice) for spelling in spellings for choice in patterns
        ):
            found = f"it is {redact_text(text)}" if shown[name] == value else "its value is hidden"
            raise InputError(f"--require {key}={shown_pattern} is not met: {found}")


def redact_requirements(requirements: Requirements) -> Requirements:
    """Redact the patterns for secret variables, since a pattern may spell out the secret."""

    def is_secret(key: str, pattern: str) -> bool:
        name = key.removeprefix("env.")
        return name.isupper() and may_be_secret_name(name) and bool(pattern.strip("*?"))

    return tuple(
        (key, REDACTED if is_secret(key, pattern) else pattern) for key, pattern in requirements
    )


def _by_key(server: ServerFacts, groups: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return every value that --require can match, by its bare name and as GROUP.NAME."""
    known: dict[str, Any] = {}
    for group, values in groups.items():
        known |= values | {f"{group}.{name}": value for name, value in values.items()}
    facts = {"version": server.version, "kind": server.kind, "model": server.model}
    return known | {name: value for name, value in facts.items() if value}
