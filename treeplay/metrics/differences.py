"""This module lists how two runs differ: version, flags, labels, variables, scripts and client.

Settings that change at every server launch are ignored. A new server release adds dozens of flags,
so only the five added or removed flags that are most likely to affect speed are marked notable.
"""

import glob
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from treeplay.servers.dialects import dialect_of
from treeplay.servers.redaction.secrets import REDACTED
from treeplay.servers.redaction.variables import is_known_to_differ, may_show, without_base64_lines
from treeplay.store.comparison import Difference
from treeplay.store.result import Result

# These settings differ at every server launch, or from one machine or CI job to the next.
_NOISE = {
    "flag": re.compile(
        r"(.*[._])?(ports?|host|pid|random_seed|launch_command|dist_init_addr|instance_id|"
        r"engine_id|base_gpu_id|startup_time\..*)"
    ),
    "env": re.compile(
        r"_|HOSTNAME|HOST|(OLD)?PWD|SHLVL|TERM.*|TMPDIR|MASTER_ADDR|INVOCATION_ID|"
        r"(SLURM|SLURMD|SRUN|PMIX?|PBS|GITHUB|RUNNER|ACTIONS|CI|SSH|XDG|KUBERNETES|POD)_.*|"
        r"(.*_)?(PORT|PID|HOST_IP|RUN_ID|JOB_ID|SERVICE_HOST)|.*_PORT_\d+_(TCP|UDP).*"
    ),
}
# These sizes depend on the free memory at launch, so only a change of over 1% counts.
_POOL_FLAG = re.compile(
    r"(.*\.)?(max_total_num_tokens|max_req_(input_)?len|num_gpu_blocks|kv_cache_size_tokens|"
    r"kv_cache_max_concurrency)"
)
_POOL_NOISE = 0.01
_NUMBER = re.compile(r"\d+(\.\d+)?")
_MAX_NOTABLE_FLAGS = 5
_SETTING_NAME = re.compile(r"(?<![\w-])--[a-z][\w-]*|\b[A-Za-z][A-Za-z0-9]*(?:_[A-Za-z0-9]+)+")
_SWITCH_PREFIX = re.compile(r"(^|[._])(enable|disable|use|no)_", re.IGNORECASE)
# A flag that names a number format, a kernel or the like is likely to affect speed.
_SPEED_WORD = re.compile(
    r"w\d+a\d+|(fp|int|bf)\d+|quant|moe|expert|gemm|kernel|fus(e|ion)|graph|compile|attn|"
    r"attention|mla|flash|triton|overlap|reduce|a2a|spec(ulative)?$|draft|cache|chunk|backend"
)
_WORDS = re.compile(r"[a-z0-9]{3,}")


def differences(base: Result, new: Result) -> list[Difference]:
    """Return the differences between two runs.

    The server's version comes first, then what the user set, then the defaults that changed, and
    then the flags that were added or removed. Those that are not notable come last.
    """
    before, after = _settings_by_kind(base), _settings_by_kind(new)
    if _has_all_flags(base) != _has_all_flags(new) and base.server.kind == new.server.kind:
        # A flag that one side did not report was neither added nor removed.
        shared = base.server.flags.keys() & new.server.flags.keys()
        before["flag"] = {key: base.server.flags[key] for key in shared}
        after["flag"] = {key: new.server.flags[key] for key in shared}
    before["script"], after["script"] = _script_digests(base, new), _script_digests(new, base)
    changes: list[Difference] = []
    for kind in before:
        changes += _differences_of_kind(kind, before[kind], after[kind])

    shown_env = (*base.settings.show_env, *new.settings.show_env)
    for change in changes:
        if change.kind == "env":  # An older release saved most values without redacting them.
            change.base = _redact_env(change.key, change.base, shown_env)
            change.new = _redact_env(change.key, change.new, shown_env)

    typed = typed_names(base) | typed_names(new)
    untyped_flags = [c for c in changes if c.kind == "flag" and name_of(c.key) not in typed]
    guesses = [change for change in untyped_flags if change.how != "changed"]
    is_new_release = len(guesses) > _MAX_NOTABLE_FLAGS
    if is_new_release:  # A release also replaces many a default by null, to resolve it later.
        guesses = [change for change in untyped_flags if None in (change.base, change.new)]
    in_use = _text_in_use(before) + _text_in_use(after)
    relevance = partial(_speed_relevance, after["flag"] or {}, in_use)
    guesses.sort(key=relevance, reverse=True)
    for rank, change in enumerate(guesses if is_new_release else ()):
        change.notable = rank < _MAX_NOTABLE_FLAGS and relevance(change) > 0

    def order(change: Difference) -> tuple[bool, int, bool]:
        groups = [
            change.kind == "version",
            change.kind in ("flag", "env", "script") and change not in untyped_flags,
            change.kind == "flag" and change not in guesses,
            change.kind == "flag",
            True,
        ]
        return not change.notable, groups.index(True), is_derived(change.key, change.new)

    return sorted([change for change in changes if change not in guesses] + guesses, key=order)


def _differences_of_kind(
    kind: str, base: dict[str, Any] | None, new: dict[str, Any] | None
) -> Iterator[Difference]:
    if base is None or new is None:
        return  # Without one side's flags or environment, every key would seem new.
    for key in sorted(base | new):
        if key not in base:
            change = Difference(kind, key, None, new[key], "added")
        elif key not in new:
            change = Difference(kind, key, base[key], None, "removed")
        elif base[key] != new[key]:
            change = Difference(kind, key, base[key], new[key], "changed")
        else:
            continue
        if not _is_noise(kind, key, change.base, change.new):
            yield change


def _redact_env(name: str, value: str | None, shown_env: tuple[str, ...]) -> str | None:
    return value if value is None or may_show(name, value, shown_env) else REDACTED


def name_of(key: str) -> str:
    """Return the one spelling of a flag or a variable, as `dp_size` for --dp-size."""
    return key.rpartition(".")[2].lstrip("-").replace("-", "_").lower()


def names_in(text: str) -> set[str]:
    """Return the flags and the variables that a command or a warning names."""
    return set(map(name_of, _SETTING_NAME.findall(text)))


def typed_names(result: Result) -> set[str]:
    """Return the flags and variables that the user's recipe sets, as far as the run shows them."""
    commands = [result.server.flags.get("launch_command"), result.launch and result.launch.command]
    variables = set(map(name_of, result.server.env or ()))
    return variables | names_in(" ".join(str(command) for command in commands if command))


def is_derived(key: str, value: Any) -> bool:
    """Return whether a flag looks computed by the server, as a pool's size or a nested list is."""
    return bool(_POOL_FLAG.fullmatch(key)) or isinstance(value, list | dict)


def _has_all_flags(result: Result) -> bool:
    """Return whether the server reported all its flags, and not only some of them."""
    marker_flag = dialect_of(result.server.kind).full_flags_marker
    return not marker_flag or marker_flag in result.server.flags


def _settings_by_kind(result: Result) -> dict[str, dict[str, Any] | None]:
    server = result.server
    return {
        "version": {"kind": server.kind, "version": server.version, "model": result.model_name},
        "flag": server.flags or None,
        "label": result.labels,
        "env": server.env and without_base64_lines(server.env),
        "client": {
            "treeplay.version": result.treeplay.version,
            "prompts.sized_by": result.prompts.sized_by,
            "settings.gpus": result.settings.gpus,
        },
    }


def _script_digests(result: Result, other: Result) -> dict[str, Any]:
    """Return the digest of each script that launched both runs' servers."""
    own, others = (each.launch.scripts if each.launch else {} for each in (result, other))
    return {name: own[name] for name in own.keys() & others.keys()}


def _is_noise(kind: str, key: str, old: Any, new: Any) -> bool:
    if kind == "env" and None not in (old, new) and not is_known_to_differ(old, new):
        return True
    if kind != "env" and (_may_be_redaction_of(old, new) or _may_be_redaction_of(new, old)):
        return True
    if _POOL_FLAG.fullmatch(key) and _NUMBER.fullmatch(str(old)) and _NUMBER.fullmatch(str(new)):
        return abs(float(new) - float(old)) <= _POOL_NOISE * float(old)
    if (kind, key, old, new) == ("version", "kind", "sglang-router", "smg"):
        return True  # Earlier releases called both routers "sglang-router".
    return kind in _NOISE and bool(_NOISE[kind].fullmatch(key))


def _may_be_redaction_of(redacted: Any, clear: Any) -> bool:
    """Return whether one value may be the other, redacted. Releases differ in what they redact."""
    if not (isinstance(redacted, str) and isinstance(clear, str) and REDACTED in redacted):
        return False
    return fnmatchcase(clear, "?*".join(map(glob.escape, redacted.split(REDACTED))))


def _text_in_use(settings: dict[str, dict[str, Any] | None]) -> str:
    """Join a run's string values and variable names into one text to search for words."""
    values = [value for group in settings.values() for value in (group or {}).values()]
    texts = [text for text in (*values, *(settings["env"] or ())) if isinstance(text, str)]
    return " ".join(texts).lower().replace("_", "")


def _speed_relevance(flags: dict[str, Any], in_use: str, change: Difference) -> float:
    """Score how likely an added or removed flag is to affect speed.

    Nothing says how the other release behaved without the flag, so this goes by its name. The score
    is highest for a switch that names a kernel or a number format, or that shares rare words with
    the values and variables in use.
    """
    value = change.base if change.how == "removed" else change.new
    if value is None or change.key.startswith("_"):
        return 0
    words = set(_WORDS.findall(_SWITCH_PREFIX.sub("_", change.key).lower()))
    speed_words = len([word for word in words if _SPEED_WORD.search(word)])
    shared = [word for word in words if word in in_use]
    related = sum(1 / max(sum(word in name for name in flags), 1) for word in shared)
    base_score = 2 if isinstance(value, bool) else 1
    return base_score + speed_words + related
