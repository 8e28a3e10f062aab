"""What was run against what: the manifest of a run, and the `--require` check on it."""

import fnmatch
import hashlib
import platform
import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import orjson

import treeplay
from treeplay.errors import InputError
from treeplay.servers.facts import ServerFacts
from treeplay.servers.secrets import Secrets
from treeplay.settings import Settings
from treeplay.traces.text.pool import Pool

_VARIABLE = re.compile(r"(?:export |declare -x )?\s*([A-Za-z_][\w.%]*)=(.*)", re.DOTALL)
_PEM_BODY = re.compile(r"(?<=-----BEGIN).*?-----END[^\n]*", re.DOTALL)


def manifest(
    settings: Settings, facts: ServerFacts, secrets: Secrets, server_env: dict[str, str] | None
) -> dict[str, Any]:
    flags = asdict(settings)
    del flags["api_key"], flags["header"]
    flags = secrets.redact(flags)
    return {
        "treeplay": {"version": treeplay.__version__, "python": platform.python_version()},
        "command": _command(flags),
        "simulated": facts.simulated,
        "labels": secrets.redact(settings.label),
        "settings": flags | {"header_names": [name for name, _ in settings.header]},
        "server": msgspec.to_builtins(facts) | {"env": secrets.redact(server_env)},
    }


def _command(flags: dict[str, Any]) -> str:
    """What runs this point again, with the preset and any config file spelled out. Secrets must
    be given anew, and so is the salt, for a cold cache."""
    defaults = orjson.loads(orjson.dumps(Settings()))
    implied = {"preset", "cache_salt" if flags["cache_salt"] else "", "url" if flags["sim"] else ""}
    implied |= {"workload" if flags["isl"] else ""}
    # These have defaults that follow other flags.
    defaults |= {"conc": None} | ({"duration": None} if flags["isl"] or flags["requests"] else {})
    defaults |= {"warmup_requests": None} if flags["isl"] else {}
    words = ["treeplay"]
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if name in implied or value is None or value == defaults[name]:
            continue
        words += [flag] if value is True else [f"{flag}={text}" for text in _spelled(name, value)]
    return shlex.join(words)


def _spelled(name: str, value: Any) -> list[object]:
    if name == "extra_body":
        return [orjson.dumps(value).decode()]
    if name == "start_range":
        return [",".join(map(str, value))]
    if name == "slo":
        return [
            f"{key.removesuffix('_ms')}={limit}{'ms' * key.endswith('_ms')}"
            for key, limit in value.items()
        ]
    if name in ("label", "require"):
        return [f"{key}={text}" for key, text in (value.items() if name == "label" else value)]
    return value if isinstance(value, list) else [value]


def text_digest(pool: Pool | None) -> str | None:
    """Of the first words only: how much of a corpus is used depends on how it was sized."""
    words = [pool.vocabulary[place] for place in pool.order[:500]] if pool else []
    return hashlib.sha256(b"".join(words)).hexdigest()[:16] if pool else None


def read_server_env(path: str) -> dict[str, str]:
    """The output of `env` or `export -p`, a .env file, /proc/PID/environ, or a JSON object."""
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
        elif (
            line.strip()
            and not line.lstrip().startswith(("#", "declare ", "export "))
            and not variables
        ):
            raise InputError(f"{path}:{number}: write a NAME=VALUE on each line, as `env` does")
        # Any other line continues a value of several lines, and is not kept.
    return variables


def _unquoted(value: str) -> str:
    try:
        return " ".join(shlex.split(value)) if value.startswith(("'", '"')) else value
    except ValueError:
        return value


def check_requirements(wanted: tuple[tuple[str, str], ...], manifest: dict[str, Any]) -> None:
    server = manifest["server"]
    groups = {"flags": server["flags"], "env": server["env"] or {}, "label": manifest["labels"]}
    known: dict[str, Any] = {}
    for group, values in groups.items():
        known |= values | {f"{group}.{name}": value for name, value in values.items()}
    known |= {name: server[name] for name in ("version", "kind", "model") if server[name]}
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
