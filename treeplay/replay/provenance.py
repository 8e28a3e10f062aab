"""This module builds a run's manifest, which says what was run on which server, without secrets."""

import platform
import shlex
import time
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
import orjson

from treeplay import __version__
from treeplay.option import Option, options_of
from treeplay.servers.environment import redact_requirements
from treeplay.servers.redaction.secrets import Secrets
from treeplay.servers.redaction.text import redact_flags, redact_text
from treeplay.servers.redaction.variables import redact_stored_env
from treeplay.settings import DEFAULT_WAIT_READY_S, Settings
from treeplay.store.manifest import (
    SCHEMA_VERSION,
    Manifest,
    PromptSizing,
    ServerFacts,
    Versions,
    Workload,
)
from treeplay.store.result import Result
from treeplay.values import escape_vary_value, large_share

Value = TypeVar("Value")


def manifest(
    settings: Settings,
    secrets: Secrets,
    server: ServerFacts | None = None,
    workload: Workload | None = None,
    prompts: PromptSizing | None = None,
    origin_unix: float | None = None,
) -> Manifest:
    """Return the redacted manifest. A run that could not begin has only settings and secrets."""

    def redacted(value: Value) -> Value:
        return msgspec.convert(secrets.redact(msgspec.to_builtins(value)), type(value))

    settings = replace(settings, require=redact_requirements(settings.require))
    settings = with_redacted_commands(redacted(settings))
    server = server or ServerFacts()
    server = msgspec.structs.replace(server, flags=redact_flags(server.flags))
    return Manifest(
        schema_version=SCHEMA_VERSION,
        treeplay=Versions(__version__, platform.python_version()),
        command=_repeat_command(settings),
        simulated=server.simulated,
        labels=settings.label,
        settings=settings,
        server=server,
        origin_unix=time.time() if origin_unix is None else origin_unix,
        workload=redacted(workload or Workload()),
        prompts=redacted(prompts or PromptSizing()),
    )


def with_redacted_commands(settings: Settings) -> Settings:
    """Return the settings with possible secrets redacted from the user's commands."""

    def redacted(command: str | None) -> str | None:
        return redact_text(command, settings, keep_hash=True) if command else command

    return replace(
        settings,
        serve=redacted(settings.serve),
        serve_stop=redacted(settings.serve_stop),
        after=redacted(settings.after),
    )


def redact_stored_result(result: Result) -> None:
    """Redact what an older release stored in plain text, so that no page or comparison shows it."""
    server = result.server
    settings = with_redacted_commands(result.settings)
    server.env = redact_stored_env(server.env, settings.show_env)
    server.flags = redact_flags(server.flags)
    if settings != result.settings:
        result.settings = settings
        result.command = _repeat_command(settings)
    if launch := result.launch:
        # The command begins with treeplay's own variables, whose values are labels.
        launch.command = redact_text(launch.command, settings)
        launch.last_words = [redact_text(line, settings) for line in launch.last_words]
        if problem := launch.problem:
            launch.problem = redact_text(problem, settings)
            replacement = launch.problem or problem
            for texts in (result.invalid_reasons, result.warnings):
                texts[:] = [replacement if text == problem else text for text in texts]


def _repeat_command(settings: Settings) -> str:
    """Return the command line that repeats this run, with any preset and config file spelled out.

    It has no secrets. It has no cache salt either, so that the repeat starts with a cold cache.
    """
    # Each of these flags is left out if its entry here is truthy.
    is_omitted = {
        "preset": True,
        "cache_salt": settings.cache_salt,
        "url": settings.sim,
        "workload": settings.isl,
        "wait_ready": settings.serve and settings.wait_ready == DEFAULT_WAIT_READY_S,
    }
    # The defaults of these flags depend on other flags, so they are given whatever their value.
    is_always_given = {
        "conc": True,
        "duration": settings.isl or settings.requests,
        "warmup_requests": settings.isl,
    }
    labels = {name: value for name, value in settings.label.items() if name not in settings.vary}
    varied = {name: escape_vary_value(value) for name, value in settings.vary.items()}
    settings = replace(settings, label=labels, vary=varied)
    words = ["treeplay", "calibrate"] if settings.only_calibrates else ["treeplay"]
    for name, option in options_of(Settings).items():
        value = getattr(settings, name)
        is_default = value == option.default and not is_always_given.get(name)
        if name == "calibrate" and settings.only_calibrates:
            continue
        if value is True:
            words.append(option.flag)
        elif not (value is None or is_default or is_omitted.get(name)):
            words += [f"{option.flag}={text}" for text in _flag_values(option, value)]
    return shlex.join(words)


def _flag_values(option: Option, value: Any) -> list[str]:
    """Return the value as the command line spells it, with one text for each use of the flag."""
    if option.name == "slo":
        return [
            f"{key.removesuffix('_ms')}={limit}ms" if key.endswith("_ms") else f"{key}={limit}"
            for key, limit in value.items()
        ]
    if option.parse is large_share and value == 1:
        return ["100%"]
    if option.pair_sign:
        pairs = value.items() if isinstance(value, dict) else value
        return [option.pair_sign.join(pair) for pair in pairs]
    if isinstance(value, dict):
        return [orjson.dumps(value).decode()]
    if isinstance(value, tuple):
        return list(value) if option.kind == "append" else [",".join(map(str, value))]
    return [str(value)]
