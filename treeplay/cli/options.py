"""From the flags given to the settings of one run: presets, defaults that depend on other flags,
and combinations that make no sense."""

import os
from dataclasses import fields
from typing import Any

from treeplay.errors import InputError
from treeplay.settings import Settings

Given = dict[str, Any]

PRESETS: dict[str, Given] = {
    "agentx": {
        "duration": 3600.0,
        "lane_warmup": 10,
        "max_context": 0,
        "fail_fast": True,
        "packed_forks": True,
        "resume_at_start_point": True,
        "overflow_ends_agent": True,
    }
}

_FIXED_LENGTHS = {"1k1k": (1024, 1024), "8k1k": (8192, 1024), "1k8k": (1024, 8192)}
_EXCLUSIVE = (
    ("trace", "workload"),
    ("trace", "isl"),
    ("workload", "isl"),
    ("sim", "url"),
    ("once", "duration"),
    ("once", "warmup"),
    ("once", "warmup_requests"),
    ("once", "lane_warmup"),
    ("search", "ramp"),
    ("search", "rate"),
)
_NEEDS = (
    ("isl", "osl"),
    ("osl", "isl"),
    ("sim_args", "sim"),
    ("resume", "out"),
    ("search", "slo"),
    ("search", "conc"),
)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_combination(given: Given) -> None:
    for one, other in _EXCLUSIVE:
        if given.get(one) and given.get(other):
            raise InputError(f"{flag_of(one)} and {flag_of(other)} exclude each other; give one")
    for one, other in _NEEDS:
        if given.get(one) and not given.get(other):
            raise InputError(f"{flag_of(one)} needs {flag_of(other)}")
    if not (given.get("trace") or given.get("workload") or given.get("isl")):
        raise InputError(
            "nothing to send; give --trace FILE or --workload agentic (see treeplay --help)"
        )
    if given.get("once") and not (given.get("trace") or given.get("max_traces")):
        raise InputError("a generated workload has no end; give --once a --max-traces")
    if "burstiness" in given and given.get("arrival") != "bursty":
        raise InputError("--burstiness needs --arrival bursty")
    if (given.get("arrival") == "recorded") == ("rate" in given) and "arrival" in given:
        raise InputError("--arrival needs a --rate, except for recorded, which takes none")
    concs, rates = (len(set(given.get(name, ()))) for name in ("conc", "rate"))
    if given.get("ramp") and (concs > 1) == (rates > 1):
        raise InputError("--ramp needs steps of one load, as in --conc 8:256:x2 or --rate 1:10:1")
    if given.get("search") and concs > 2:
        raise InputError("--search takes --conc LOW,HIGH, or one upper bound")
    has_points = given.get("search") or any(given.get(name, [])[1:] for name in ("conc", "rate"))
    if has_points and given.get("cache_salt") == "" and not given.get("flush_cache"):
        raise InputError("with no --cache-salt, each point would warm the next; add --flush-cache")


def overridden(given: Given) -> set[str]:
    """The flags of a config file that give way to these of the command line."""
    pairs = (*_EXCLUSIVE, *(pair[::-1] for pair in _EXCLUSIVE))
    lost = {other for one, other in pairs if one in given}
    return lost | {one for one, other in _NEEDS if other in lost}


def settings_for(
    given: Given, conc: int | None, rate: float | None = None, has_arrivals: bool = False
) -> Settings:
    """One point. `has_arrivals` says that the trace records when its sessions began."""
    values: Given = {
        **PRESETS.get(given.get("preset", ""), {}),
        **given,
        "conc": conc,
        "rate": rate,
    }
    if values.get("arrival") == "recorded" and not has_arrivals:
        raise InputError("--arrival recorded needs a trace that says when its sessions began")
    if rate:
        values.setdefault("arrival", "poisson")
    elif conc is None and has_arrivals:
        values["arrival"] = "recorded"
    if not values.get("arrival"):
        values["conc"] = conc = conc or 1

    if values.get("workload") in _FIXED_LENGTHS:
        values["isl"], values["osl"] = _FIXED_LENGTHS[values["workload"]]
    if values.get("isl") and conc and not values.get("once"):
        if "duration" not in given:
            values.setdefault("requests", 10 * conc)
        if "warmup" not in given:
            values.setdefault("warmup_requests", 2 * conc)
    if values.get("once") or (values.get("requests") and "duration" not in given):
        values["duration"] = None
    if values.get("once") or values.get("arrival"):
        values["lane_warmup"] = 0

    values.setdefault("api_key", _key_from_environment())
    values["label"] = dict(values.get("label", ()))
    values["slo"] = dict(values.get("slo", ()))
    names = {field.name for field in fields(Settings)}
    return Settings(**{name: _frozen(value) for name, value in values.items() if name in names})


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _key_from_environment() -> str | None:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not key.isprintable():
        raise InputError("OPENAI_API_KEY holds a line break or a control character")
    return key or None
