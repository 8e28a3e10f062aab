"""Turn the parsed options of a command into the settings of each run.

The options are converted to typed dataclasses at once. All later rules work on those, together with
the set of names that were given: what each command implies, which combinations are refused, and the
defaults that depend on other options. A value that was given wins over a preset.
"""

import itertools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from treeplay.errors import InputError
from treeplay.option import (
    Option,
    ParsedOptions,
    build,
    copy_fields,
    flag_of,
    options_of,
)
from treeplay.replay.schedule.shapes import SHAPES
from treeplay.servers.launch import command
from treeplay.servers.launch.ports import free_port
from treeplay.servers.redaction.secrets import Secrets
from treeplay.settings import (
    DEFAULT_CALIBRATION_CONC,
    DEFAULT_WAIT_READY_S,
    FIXED_LENGTHS,
    PRESETS,
    ROW_LABEL,
    RUN_GROUP_TITLES,
    Controls,
    Credentials,
    ExperimentOptions,
    Settings,
    VerdictOptions,
)
from treeplay.wire.apis import APIS

Varied = dict[str, list[str]]  # the values of each name of --vary
Combination = dict[str, str]  # one value for each name of --vary

_CHOICES = {
    "workload": ["agentic", *FIXED_LENGTHS],
    "preset": list(PRESETS),
    "api": list(APIS),
    "arrival": list(filter(None, SHAPES)),
    "hunt": ["slowdown", "failure"],
}


def _options_with_choices(*classes: type) -> dict[str, Option]:
    return {
        name: option.with_choices(_CHOICES[name]) if name in _CHOICES else option
        for name, option in options_of(*classes).items()
    }


# These are the options of a run, in the order of --help.
OPTIONS = {
    name: option
    for group in RUN_GROUP_TITLES
    for name, option in _options_with_choices(Settings, Credentials, Controls).items()
    if option.group == group
}
_EXTRA_OPTIONS = _options_with_choices(ExperimentOptions, VerdictOptions)
_THRESHOLDS = [name for name in _EXTRA_OPTIONS if "threshold" in name or "floor" in name]
# Each experiment takes these in addition to the options of a run.
EXPERIMENT_OPTIONS: dict[str, dict[str, Option]] = {
    "ab": {name: _EXTRA_OPTIONS[name] for name in ("budget", *_THRESHOLDS, "strict")},
    "bisect": {name: _EXTRA_OPTIONS[name] for name in ("budget", "hunt", *_THRESHOLDS)},
    "tune": {"budget": _EXTRA_OPTIONS["budget"]},
}
COMPARISON_OPTIONS = {name: _EXTRA_OPTIONS[name] for name in (*_THRESHOLDS, "waive", "strict")}
# A grid takes these in addition to the options of a run. Any other sweep takes --markdown.
GRID_OPTIONS = {
    "budget": replace(
        _EXTRA_OPTIONS["budget"], help="the longest that a grid may take, server launches included"
    ),
    "markdown": replace(
        _EXTRA_OPTIONS["markdown"],
        help="append a sweep's table, or a grid's comparison, to this file as Markdown",
    ),
    **COMPARISON_OPTIONS,
}

EXCLUSIVE_PAIRS = (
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
# The first option of each pair needs the second.
DEPENDENCIES = (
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
    ("profile_dir", "kernels"),
    ("keep_profiles", "kernels"),
)
# These options are given as lists, and each run takes one value.
_LIST_OPTIONS = ("conc", "rate", "vary")
# A calibration ignores these, so that one config file can serve both it and a run.
_LOAD_OPTIONS = (
    *("duration", "once", "requests", "warmup", "warmup_requests", "rate", "arrival", "burstiness"),
    *("search", "ramp", "slo", "expect_accept_length", "preset"),
)
_MIN_CALIBRATION_S = 5.0
_DEFAULT_TUNE_CONCS = [2**power for power in range(10)]
_MAX_COMBINATIONS = 5000


class Load(NamedTuple):
    """A load is the concurrency and the arrival rate of one run."""

    conc: int | None
    rate: float | None = None

    @property
    def name(self) -> str:
        parts = []
        if self.rate:
            parts.append(f"rate-{self.rate:g}")
        if self.conc:
            parts.append(f"conc-{self.conc}")
        return "_".join(parts) or "run"


@dataclass(frozen=True, kw_only=True)
class _Inputs:
    """The inputs are a command's options in typed form, before they are split into runs."""

    settings: Settings  # Its `conc`, `rate` and `vary` are unused; the lists below replace them.
    controls: Controls
    concs: Sequence[int]
    rates: Sequence[float]
    vary: Sequence[tuple[str, list[str]]]
    given: frozenset[str]  # the options that the user gave, or that the command implies

    @classmethod
    def of(cls, parsed: ParsedOptions) -> Self:
        single = {name: value for name, value in parsed.items() if name not in _LIST_OPTIONS}
        return cls(
            settings=build(Settings, single),
            controls=build(Controls, single),
            concs=parsed.get("conc", ()),
            rates=parsed.get("rate", ()),
            vary=parsed.get("vary", ()),
            given=frozenset(parsed),
        )

    @property
    def has_workload(self) -> bool:
        return bool(self.settings.trace or self.settings.workload or self.settings.isl)

    @property
    def has_several_loads(self) -> bool:
        return self.controls.search or len(self.concs) > 1 or len(self.rates) > 1

    @property
    def starts_cold(self) -> bool:
        """Return whether each run starts with an empty prefix cache, whatever its cache salt."""
        return bool(self.settings.flush_cache or self.settings.serve)

    @property
    def given_duration_s(self) -> float | None:
        return self.settings.duration if "duration" in self.given else None

    def is_active(self, name: str) -> bool:
        """Return whether the option was given a value other than zero, false or empty."""
        if name not in self.given:
            return False
        owner = self.controls if hasattr(self.controls, name) else self.settings
        return name in _LIST_OPTIONS or bool(getattr(owner, name))

    def without(self, names: Collection[str]) -> Self:
        """Return the inputs as if the named options had not been given."""
        return replace(
            self,
            settings=copy_fields(self.settings, Settings(), names),
            controls=copy_fields(self.controls, Controls(), names),
            concs=() if "conc" in names else self.concs,
            rates=() if "rate" in names else self.rates,
            vary=() if "vary" in names else self.vary,
            given=self.given.difference(names),
        )

    def with_calibration(self, max_s: float) -> Self:
        """Turn the calibration on. Unless its length was given, it takes at most `max_s`."""
        settings = replace(self.settings, calibrate=True)
        if "calibrate_for" not in self.given:
            settings = replace(settings, calibrate_for=min(max_s, Settings.calibrate_for))
        return replace(self, settings=settings, given=self.given | {"calibrate", "calibrate_for"})

    def with_calibration_beside_load(self) -> Self:
        """Turn the calibration on, and keep it from taking much longer than a short window."""
        return self.with_calibration(max(self.given_duration_s or math.inf, _MIN_CALIBRATION_S))


class Options:
    """This class checks the options of one command, and derives the settings of its runs."""

    def __init__(
        self,
        parsed: ParsedOptions,
        only_calibrates: bool = False,
        experiment: str = "",
        always_calibrates: bool = False,
        origin: str = "",
    ) -> None:
        """`experiment` is "ab", "bisect", "tune" or empty. Only a grid's row has an `origin`."""
        accepted = EXPERIMENT_OPTIONS.get(experiment, GRID_OPTIONS)
        extra = {name: value for name, value in parsed.items() if name in accepted}
        self.experiment = experiment
        self.origin = origin
        self.experiment_options = build(ExperimentOptions, extra if experiment else {})
        self.verdict = build(VerdictOptions, extra)

        inputs = _Inputs.of(parsed)
        if always_calibrates:
            inputs = inputs.with_calibration_beside_load()
        inputs = _for_command(inputs, only_calibrates, experiment)
        self.starts_cold = inputs.starts_cold
        self.varied = _check_vary(inputs)
        _check_combination(inputs)
        self.controls = inputs.controls
        self._given = inputs.given
        self._shared = _with_serve_defaults(_with_preset(inputs), inputs.given)
        self.credentials = build(Credentials, parsed)
        if "api_key" not in inputs.given:
            key = _key_from_environment(APIS[self._shared.api].key_variable)
            self.credentials = replace(self.credentials, api_key=key)

        concs: Sequence[int | None] = inputs.concs or [None]
        rates: Sequence[float | None] = inputs.rates or [None]
        self.loads = [Load(conc, rate) for conc in concs for rate in rates]
        self.points = list(itertools.product(combinations_of(self.varied), self.loads))
        self.is_sweep = inputs.has_several_loads or len(self.points) > 1
        if self._shared.serve:
            _check_serve_commands(self.first_settings, self.varied, self.credentials)
        if self._shared.after:
            names: Varied = {name: [] for name in command.AFTER_PLACEHOLDERS} | self.varied
            command.check_command("--after", self._shared.after, names)

    @property
    def rows(self) -> Sequence["Options"]:
        """Return the options of each row of a grid. Any other command is its own only row."""
        return [self]

    @property
    def row(self) -> str:
        """Return the name of the grid's row that these options are for, or else ""."""
        return self._shared.label[ROW_LABEL] if self.origin else ""

    @property
    def first_settings(self) -> Settings:
        """Return the first point's settings, from which to read what all points share."""
        return self.settings(self.loads[0], has_recorded_times=True)

    def settings(
        self, load: Load, has_recorded_times: bool, combination: Combination | None = None
    ) -> Settings:
        """Return the settings of one run.

        `has_recorded_times` is true if the trace records when its sessions began.
        """
        combination = combination or self.points[0][0]
        arrival = self._arrival(load, has_recorded_times)
        shape = SHAPES[arrival]
        if shape.needs_recorded_times and not has_recorded_times:
            raise InputError(
                f"--arrival {shape.name} needs a trace that says when its sessions began"
            )
        settings = replace(
            self._shared,
            conc=load.conc if shape.is_open else (load.conc or 1),
            rate=load.rate,
            arrival=arrival,
            vary=combination,
            label=self._shared.label | combination,
            header_names=tuple(self.credentials.header),
        )
        settings = self._with_fixed_length_defaults(settings)
        if settings.once or (settings.requests and "duration" not in self._given):
            settings = replace(settings, duration=None)
        if settings.once or shape.is_open:
            settings = replace(settings, lane_warmup=0)
        return settings

    def _arrival(self, load: Load, has_recorded_times: bool) -> str | None:
        """Return the name of the load shape, which is None for a closed loop."""
        if self._shared.arrival:
            return self._shared.arrival
        if load.rate:
            return "poisson"
        return "recorded" if load.conc is None and has_recorded_times else None

    def _with_fixed_length_defaults(self, settings: Settings) -> Settings:
        """Bound the window and the warm-up of a fixed-length workload by request counts."""
        if settings.workload in FIXED_LENGTHS:
            isl, osl = FIXED_LENGTHS[settings.workload]
            settings = replace(settings, isl=isl, osl=osl)
        conc = settings.conc
        if not (settings.isl and conc) or settings.once:
            return settings
        if self._given.isdisjoint(("duration", "requests")):
            settings = replace(settings, requests=10 * conc)
        if self._given.isdisjoint(("warmup", "warmup_requests")):
            settings = replace(settings, warmup_requests=2 * conc)
        return settings


def _for_command(inputs: _Inputs, only_calibrates: bool, experiment: str) -> _Inputs:
    """Apply what the command implies, and refuse the options that do not suit it."""
    is_varied = any(len(values) > 1 for _, values in inputs.vary)
    if inputs.settings.kernels:  # The calibration chooses the batch that is profiled.
        settings = replace(inputs.settings, calibrate=True)
        inputs = replace(inputs, settings=settings, given=inputs.given | {"calibrate"})
    for name in ("search", "ramp"):
        if inputs.is_active(name) and (experiment or is_varied):
            remedy = "leave it out" if experiment else "treeplay tune searches over --vary"
            raise InputError(f"{flag_of(name)} is for one configuration; {remedy}")
    if experiment and not inputs.settings.serve:
        raise InputError(f"{experiment} launches the server itself; give --serve COMMAND")
    if experiment == "tune":
        if not inputs.settings.calibrate:
            inputs = inputs.without(["calibrate_for"])
        if not (inputs.concs or inputs.rates):
            inputs = replace(inputs, concs=_DEFAULT_TUNE_CONCS)
    elif experiment:
        if inputs.has_several_loads:
            raise InputError(f"{experiment} judges one load; give one --conc, or one --rate")
        # ab and bisect calibrate every launch. With nothing to send, that is all they do.
        inputs = inputs.with_calibration_beside_load()
        only_calibrates = only_calibrates or not inputs.has_workload
    return _for_calibration(inputs) if only_calibrates else inputs


def _for_calibration(inputs: _Inputs) -> _Inputs:
    if inputs.controls.dry_run and not inputs.settings.serve:
        raise InputError(
            "a calibration has no --dry-run, because its microbenchmarks depend on the server's "
            "speed"
        )
    inputs = inputs.with_calibration(inputs.given_duration_s or math.inf).without(_LOAD_OPTIONS)
    return replace(
        inputs,
        settings=replace(inputs.settings, only_calibrates=True),
        concs=[max(inputs.concs, default=DEFAULT_CALIBRATION_CONC)],
    )


def _check_combination(inputs: _Inputs) -> None:
    for first, second in EXCLUSIVE_PAIRS:
        if inputs.is_active(first) and inputs.is_active(second):
            raise InputError(f"{flag_of(first)} and {flag_of(second)} exclude each other; give one")
    for name, needed in DEPENDENCIES:
        if inputs.is_active(name) and not inputs.is_active(needed):
            raise InputError(f"{flag_of(name)} needs {flag_of(needed)}")
    settings = inputs.settings
    if not (inputs.has_workload or settings.only_calibrates):
        raise InputError(
            "nothing to send; give --trace FILE or --workload agentic (see treeplay --help)"
        )
    if settings.once and not (settings.trace or settings.max_traces):
        raise InputError("a generated workload has no end; give --once a --max-traces")
    api = APIS[settings.api]
    for name, value in settings.extra_body.items():
        sets_limit = name in api.limit_keys and value is not None
        if sets_limit or name in (api.prompt_key, api.system_key):
            raise InputError(f"--extra-body: {name} is set by treeplay; see also --max-output")
    if "burstiness" in inputs.given and settings.arrival != "bursty":
        raise InputError("--burstiness needs --arrival bursty")
    if settings.arrival:
        shape = SHAPES[settings.arrival]
        if shape.needs_rate and not inputs.rates:
            raise InputError(f"--arrival {shape.name} needs a --rate")
        if inputs.rates and not shape.needs_rate:
            raise InputError(f"--arrival {shape.name} takes no --rate")
    if inputs.has_several_loads and settings.cache_salt == "" and not inputs.starts_cold:
        raise InputError(
            "with an empty --cache-salt, each point would warm the cache for the next; "
            "add --flush-cache"
        )


def _with_preset(inputs: _Inputs) -> Settings:
    preset = PRESETS.get(inputs.settings.preset or "", {})
    return copy_fields(inputs.settings, build(Settings, preset), preset.keys() - inputs.given)


def _key_from_environment(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not key.isprintable():
        raise InputError(f"{variable} holds a control character, or is not UTF-8; set it again")
    return key or None


def combinations_of(varied: Varied) -> list[Combination]:
    products = itertools.product(*varied.values())
    return [dict(zip(varied, values, strict=True)) for values in products]


def _check_vary(inputs: _Inputs) -> Varied:
    """Check the names and the size of the --vary grid, and return its values by name."""
    command.check_names([name for name, _ in inputs.vary])
    varied = dict(inputs.vary)
    if clashes := varied.keys() & inputs.settings.label:
        raise InputError(f"--vary {min(clashes)} makes a label; leave out the --label of that name")
    count = math.prod(map(len, varied.values()))
    if count > _MAX_COMBINATIONS:
        raise InputError(f"--vary makes {count:,} combinations; give {_MAX_COMBINATIONS:,} at most")
    return varied


def _with_serve_defaults(settings: Settings, given: frozenset[str]) -> Settings:
    """Fill in --wait-ready and --url for a server that treeplay launches."""
    serve = settings.serve
    if not serve:
        return settings
    if "wait_ready" not in given:
        settings = replace(settings, wait_ready=DEFAULT_WAIT_READY_S)
    if "url" not in given and (port := _port_of(serve)):
        settings = replace(settings, url=(f"http://127.0.0.1:{port}",))
    return settings


def _port_of(serve: str) -> int | None:
    """Return the port that the command names, or else a free one if it has a {port}.

    An unclear address is refused, because a wrong guess would only show after all of --wait-ready.
    """
    has_placeholder = "port" in command.placeholders(serve)
    program = command.remote_launcher(serve)
    if program in command.REMOTE_PROGRAMS or (program and not has_placeholder):
        reason = f"runs the server through {program}"
    elif len(command.literal_ports(serve)) > 1 and not has_placeholder:
        reason = "names several ports"
    else:
        return command.literal_port(serve) or (free_port() if has_placeholder else None)
    raise InputError(
        f"--serve {reason}, so the server's address is not known; "
        "give it with --url, as in --url 127.0.0.1:8000"
    )


def _check_serve_commands(settings: Settings, varied: Varied, credentials: Credentials) -> None:
    serve = settings.serve or ""
    secrets = Secrets.of(settings, credentials)
    for name, values in varied.items():
        secrets.add_known_formats(" ".join(values))
        # Redacting the filled commands teaches `secrets` any value that follows a secret flag.
        secrets.redact([command.fill_command(serve, {name: value}) for value in values])
        labels = [{"label": {name: value}} for value in values]
        if secrets.redact(labels) != labels:
            raise InputError(
                f"--vary {name} looks like a secret, and its values would be saved as labels; "
                "rename it, or pass the secret in the environment"
            )
    command.check_command("--serve", serve, varied)
    if settings.serve_stop:
        command.check_command("--serve-stop", settings.serve_stop, varied)


def placeholder_warnings(settings: Settings, varied: Varied) -> Iterator[str]:
    """Yield a warning for each {name} in the server's commands that nothing fills in."""
    known = [*command.BUILTIN_PLACEHOLDERS, *varied]
    for flag, text in (("--serve", settings.serve), ("--serve-stop", settings.serve_stop)):
        for name in dict.fromkeys(command.placeholders(text or "")):
            if name not in known:
                yield f"{{{name}}} in {flag} stays as it is; only {', '.join(known)} are filled in"
