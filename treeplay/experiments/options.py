"""From the options given to the settings of each run: a config file, presets, defaults that depend
on other options, and combinations that make no sense."""

import itertools
import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from treeplay.errors import InputError
from treeplay.experiments import serving
from treeplay.experiments.serving import Combination
from treeplay.option import Given, Option, build, flag_of, options_of, read_values
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.servers.secrets import Secrets
from treeplay.settings import (
    FIXED_LENGTHS,
    GROUPS,
    PRESETS,
    USUAL_CONC,
    Controls,
    Credentials,
    ExperimentOptions,
    Settings,
    VerdictOptions,
)
from treeplay.wire.apis import APIS

_CHOICES = {
    "workload": ["agentic", *FIXED_LENGTHS],
    "preset": list(PRESETS),
    "api": list(APIS),
    "arrival": list(filter(None, SHAPES)),
}
OPTIONS = {
    name: option.among(_CHOICES[name]) if name in _CHOICES else option
    for group in GROUPS
    for name, option in options_of(Settings, Credentials, Controls).items()
    if option.group == group
}
_MORE = options_of(ExperimentOptions, VerdictOptions)
_THRESHOLDS = [name for name in _MORE if "threshold" in name or "floor" in name]
_MORE["hunt"] = _MORE["hunt"].among(["slowdown", "failure"])
# What each experiment takes beside the flags of a run.
OWN_OPTIONS: dict[str, dict[str, Option]] = {
    experiment: {name: _MORE[name] for name in names}
    for experiment, names in {
        "ab": ["budget", *_THRESHOLDS, "strict"],
        "bisect": ["budget", "hunt", *_THRESHOLDS],
        "tune": ["budget"],
    }.items()
}
_OF_EXPERIMENTS = {name: each for own in OWN_OPTIONS.values() for name, each in own.items()}
_LOADS = ("trace", "workload", "isl")
_SHORTEST_CALIBRATION_S = 5.0
_USUAL_LADDER = [2**power for power in range(10)]
_EXCLUSIVE = (
    ("trace", "workload"),
    ("trace", "isl"),
    ("workload", "isl"),
    ("sim", "url"),
    ("sim", "serve"),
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
    ("vary", "serve"),
    ("serve_stop", "serve"),
    ("resume", "out"),
    ("search", "slo"),
    ("search", "conc"),
    ("calibrate_for", "calibrate"),
    ("gpu_ids", "gpu_metrics"),
)
_OF_THE_LOAD = (
    *("duration", "once", "requests", "warmup", "warmup_requests", "rate", "arrival", "burstiness"),
    *("search", "ramp", "slo", "expect_accept_length", "preset"),
)


class Load(NamedTuple):
    """How hard one run pushes."""

    conc: int | None
    rate: float | None = None

    @property
    def name(self) -> str:
        parts = [f"rate-{self.rate:g}"] if self.rate else []
        return "_".join([*parts, f"conc-{self.conc}"] if self.conc else parts) or "run"


class Options:
    def __init__(self, given: Given, only_calibrates: bool = False, experiment: str = "") -> None:
        """`experiment` is "ab", "bisect" or "tune", if it is one of those."""
        given = with_config(given) if "config" in given else given
        given = _for_experiment(given, experiment)
        is_bare = experiment in ("ab", "bisect") and not any(map(given.get, _LOADS))
        given = _for_calibration(given) if only_calibrates or is_bare else given
        self.experiment, self.varied = experiment, serving.varied_in(given)
        check_combination(given)
        self._given = given = serving.defaults_for(given) | given
        self.controls = build(Controls, given)
        self.bounds = build(ExperimentOptions, given)
        self.verdict = build(VerdictOptions, given | {"out": None})
        key = given["api_key"] if "api_key" in given else _key_from_environment()
        self.credentials = build(Credentials, given | {"api_key": key})
        pairs = itertools.product(given.get("conc", [None]), given.get("rate", [None]))
        self.loads = [Load(conc, rate) for conc, rate in pairs]
        self.points = list(itertools.product(serving.combinations_of(self.varied), self.loads))
        self.has_points = _has_points(given) or len(self.points) > 1
        if "serve" in given:
            serving.check_commands(given, self.varied, Secrets.of(self.first, self.credentials))

    @property
    def first(self) -> Settings:
        """Of the first point, for what all points share."""
        return self.settings(self.loads[0], has_recorded_times=True)

    def settings(
        self, load: Load, has_recorded_times: bool, varied: Combination | None = None
    ) -> Settings:
        """`has_recorded_times` says that the trace tells when its sessions began."""
        given, varied = self._given, varied or self.points[0][0]
        values = PRESETS.get(given.get("preset", ""), {}) | given | load._asdict()
        values |= {"vary": varied, "label": dict(given.get("label", ())) | varied}
        if load.rate:
            values.setdefault("arrival", "poisson")
        elif load.conc is None and has_recorded_times:
            values.setdefault("arrival", "recorded")
        shape = SHAPES[values.get("arrival")]
        if shape.needs_recorded_times and not has_recorded_times:
            raise InputError(
                f"--arrival {shape.name} needs a trace that says when its sessions began"
            )
        values["conc"] = conc = load.conc if shape.is_open else load.conc or 1
        if values.get("workload") in FIXED_LENGTHS:
            values["isl"], values["osl"] = FIXED_LENGTHS[values["workload"]]
        if values.get("isl") and conc and not values.get("once"):
            if "duration" not in given:
                values.setdefault("requests", 10 * conc)
            if "warmup" not in given:
                values.setdefault("warmup_requests", 2 * conc)
        if values.get("once") or (values.get("requests") and "duration" not in given):
            values["duration"] = None
        if values.get("once") or shape.is_open:
            values["lane_warmup"] = 0
        return replace(
            build(Settings, values),
            header_names=tuple(self.credentials.header),
            only_calibrates="only_calibrates" in given,
        )


def with_config(given: Given) -> Given:
    """What is given wins over the file: by flag, and for a table by name."""
    path = given["config"]
    try:
        table = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        if misplaced := table.keys() & {"config", "help", "version"}:
            raise InputError(f"{min(misplaced)}: this flag belongs on the command line")
        from_file = read_values(OPTIONS | _OF_EXPERIMENTS, table)
    except OSError as error:
        raise InputError(f"--config {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f'{path}: {error}; write TOML, such as duration = "10m"') from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    pairs = (*_EXCLUSIVE, *(pair[::-1] for pair in _EXCLUSIVE))
    lost = {other for one, other in pairs if one in given}
    lost |= {one for one, other in _NEEDS if other in lost}
    merged = {name: value for name, value in from_file.items() if name not in lost} | given
    for name in from_file.keys() & given.keys():
        if name in OPTIONS and OPTIONS[name].pair_sign:
            merged[name] = list(dict(from_file[name] + given[name]).items())
        elif isinstance(given[name], dict):
            merged[name] = from_file[name] | given[name]
    return merged


def check_combination(given: Given) -> None:
    for one, other in _EXCLUSIVE:
        if given.get(one) and given.get(other):
            raise InputError(f"{flag_of(one)} and {flag_of(other)} exclude each other; give one")
    for one, other in _NEEDS:
        if given.get(one) and not given.get(other):
            raise InputError(f"{flag_of(one)} needs {flag_of(other)}")
    if not any(map(given.get, (*_LOADS, "only_calibrates"))):
        raise InputError(
            "nothing to send; give --trace FILE or --workload agentic (see treeplay --help)"
        )
    if given.get("once") and not (given.get("trace") or given.get("max_traces")):
        raise InputError("a generated workload has no end; give --once a --max-traces")
    if "burstiness" in given and given.get("arrival") != "bursty":
        raise InputError("--burstiness needs --arrival bursty")
    if "arrival" in given and (shape := SHAPES[given["arrival"]]).needs_rate != ("rate" in given):
        verb = "needs a" if shape.needs_rate else "takes no"
        raise InputError(f"--arrival {shape.name} {verb} --rate")
    is_cold = given.get("flush_cache") or given.get("serve")
    if _has_points(given) and given.get("cache_salt") == "" and not is_cold:
        raise InputError("with no --cache-salt, each point would warm the next; add --flush-cache")


def _for_experiment(given: Given, experiment: str) -> Given:
    """One file of flags may serve every command, so those of the others are passed over."""
    others = _OF_EXPERIMENTS.keys() - OWN_OPTIONS.get(experiment, {})
    given = {name: value for name, value in given.items() if name not in others}
    is_varied = any(values[1:] for _, values in given.get("vary", ()))
    for name in ("search", "ramp"):
        if given.get(name) and (experiment or is_varied):
            remedy = "leave it out" if experiment else "treeplay tune searches over --vary"
            raise InputError(f"{flag_of(name)} is for one configuration; {remedy}")
    if not experiment:
        return given
    if "serve" not in given:
        raise InputError(f"{experiment} starts the server itself; give --serve COMMAND")
    if experiment == "tune":
        if not given.get("calibrate"):
            given.pop("calibrate_for", None)
        return given if "rate" in given else {"conc": _USUAL_LADDER} | given
    if _has_points(given):
        raise InputError(f"{experiment} judges one load; give one --conc, or one --rate")
    window_s = max(given.get("duration") or Settings.calibrate_for, _SHORTEST_CALIBRATION_S)
    return {"calibrate_for": min(window_s, Settings.calibrate_for)} | given | {"calibrate": True}


def _for_calibration(given: Given) -> Given:
    """The same file of flags may serve a run too, so those of its load are passed over."""
    if given.get("dry_run") and "serve" not in given:
        raise InputError("the cells follow from the server's speed, so there is no --dry-run")
    kept = {name: value for name, value in given.items() if name not in _OF_THE_LOAD}
    allowed_s = min(given.get("duration") or Settings.calibrate_for, Settings.calibrate_for)
    own = {
        "calibrate": True,
        "only_calibrates": True,
        "conc": [max(given.get("conc", [USUAL_CONC]))],
    }
    return {"calibrate_for": allowed_s} | kept | own


def _has_points(given: Given) -> bool:
    return any([given.get("search"), *(given.get(name, [])[1:] for name in ("conc", "rate"))])


def _key_from_environment() -> str | None:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not key.isprintable():
        raise InputError("OPENAI_API_KEY holds a control character, or is not UTF-8; set it anew")
    return key or None
