"""The manifest of a run: what was run against what, without secrets."""

import platform
import shlex
import time
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
import orjson

from treeplay import __version__
from treeplay.option import Option, options_of
from treeplay.servers.environment import without_secrets
from treeplay.servers.secrets import Secrets
from treeplay.settings import START_S, Settings
from treeplay.store.manifest import (
    SCHEMA_VERSION,
    Manifest,
    Prompts,
    ServerFacts,
    Versions,
    Workload,
)
from treeplay.values import as_one_value

Saved = TypeVar("Saved")


def manifest(
    settings: Settings,
    secrets: Secrets,
    server: ServerFacts | None = None,
    workload: Workload | None = None,
    prompts: Prompts | None = None,
    origin_unix: float | None = None,
) -> Manifest:
    """With only the first two, that of a run that could not begin."""

    def redacted(value: Saved) -> Saved:
        return msgspec.convert(secrets.redact(msgspec.to_builtins(value)), type(value))

    settings = replace(settings, require=without_secrets(settings.require))
    settings, server = redacted(settings), server or ServerFacts()
    return Manifest(
        schema_version=SCHEMA_VERSION,
        treeplay=Versions(__version__, platform.python_version()),
        command=_command(settings),
        simulated=server.simulated,
        labels=settings.label,
        settings=settings,
        server=server,
        origin_unix=time.time() if origin_unix is None else origin_unix,
        workload=redacted(workload or Workload()),
        prompts=redacted(prompts or Prompts()),
    )


def _command(settings: Settings) -> str:
    """What runs this point again, with the preset and any config file spelled out. Secrets must
    be given anew, and so is the salt, for a cold cache."""
    is_implied = {
        "preset": True,
        "cache_salt": settings.cache_salt,
        "url": settings.sim,
        "workload": settings.isl,
        "wait_ready": settings.serve and settings.wait_ready == START_S,
    }
    # These have defaults that follow other flags, so they are spelled out whatever their value.
    follows_others = {
        "conc": True,
        "duration": settings.isl or settings.requests,
        "warmup_requests": settings.isl,
    }
    labels = {name: value for name, value in settings.label.items() if name not in settings.vary}
    varied = {name: as_one_value(value) for name, value in settings.vary.items()}
    settings = replace(settings, label=labels, vary=varied)
    words = ["treeplay", "calibrate"] if settings.only_calibrates else ["treeplay"]
    for name, option in options_of(Settings).items():
        value = getattr(settings, name)
        is_default = value == option.default and not follows_others.get(name)
        if name == "calibrate" and settings.only_calibrates:
            continue
        if value is True:
            words.append(option.flag)
        elif not (value is None or is_default or is_implied.get(name)):
            words += [f"{option.flag}={text}" for text in _flag_texts(option, value)]
    return shlex.join(words)


def _flag_texts(option: Option, value: Any) -> list[str]:
    if option.name == "slo":
        return [
            f"{key.removesuffix('_ms')}={limit}ms" if key.endswith("_ms") else f"{key}={limit}"
            for key, limit in value.items()
        ]
    if option.pair_sign:
        return list(map(option.pair_sign.join, value.items() if isinstance(value, dict) else value))
    if isinstance(value, dict):
        return [orjson.dumps(value).decode()]
    if isinstance(value, tuple):
        return list(value) if option.kind == "append" else [",".join(map(str, value))]
    return [str(value)]
