"""Make a plan from the options of `plan`, and write its files."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from treeplay.errors import InputError
from treeplay.experiments.plan.assumptions import speed_basis
from treeplay.experiments.plan.inputs import (
    GENERATED_WORKLOAD_OPTIONS,
    WINDOW_REQUESTS,
    WINDOW_S,
    PlanInputs,
)
from treeplay.experiments.plan.planner import CachedTraceSet, Planner
from treeplay.experiments.plan.reference import ReferenceRun, checked_figures, read_reference
from treeplay.option import ParsedOptions
from treeplay.replay.sampling.sampler import read_options
from treeplay.replay.schedule.phases import NO_WARMUP_TIMEOUT_S
from treeplay.reports.html.plan import plan_page
from treeplay.settings import Settings
from treeplay.sim.settings import check_engine
from treeplay.store.codes import split_notices
from treeplay.store.encoding import to_json
from treeplay.store.folder import replace_file
from treeplay.store.plan import BYTES_PER_GB, CheckedFigure, Plan
from treeplay.traces.trace_set import is_on_disk

_PLAN_JSON = "plan.json"
_PLAN_PAGE = "plan.html"


def make_plan(parsed: ParsedOptions, note: Callable[[str], None]) -> Plan:
    """Make a plan. `parsed` holds only what the user gave, so that --like can fill in the rest."""
    out: Path | None = parsed.get("out")
    if out and any((out / name).exists() for name in (_PLAN_JSON, _PLAN_PAGE)):
        raise InputError(f"{out} already holds a plan; choose another --out")
    reference = read_reference(parsed["like"]) if "like" in parsed else None
    user = PlanInputs.of(parsed)
    inputs = (
        user.filled_from(reference.inputs, reference.names_to_take(user)) if reference else user
    )
    _check_inputs(inputs, user, reference)

    server = inputs.server
    sizes = server.device_sizes()
    # If no sizes are given, the reference run's own size is added to the automatic ones.
    extra_sizes = []
    if not sizes and reference and reference.pool_tokens:
        extra_sizes = [reference.pool_tokens]
    planner = _planner(inputs, min(sizes or extra_sizes, default=None))
    plan = planner.plan(sorted(set(inputs.concs)), sizes, server.host_tiers(), note, extra_sizes)

    fitted_to = reference.speeds.source if reference and reference.speeds else None
    plan.speed_basis = speed_basis(inputs, user.given, fitted_to)
    if server.kv_bytes_per_token:
        _add_gigabytes(plan, server.kv_bytes_per_token)
    if reference:
        check = _simulate_reference(reference, user, planner)
        plan.like = reference.summary(inputs.given - user.given, check)
        if extra_sizes:
            plan.like.server["max_total_tokens"] = reference.pool_tokens
        codes, texts = split_notices(reference.plan_warnings(plan.like, plan.curves))
        plan.warning_codes = codes + plan.warning_codes
        plan.warnings = texts + plan.warnings
    return plan


def save_plan(plan: Plan, out: Path) -> Path:
    """Write the plan's JSON and its page, and return the path of the page."""
    contents = {_PLAN_JSON: to_json(plan), _PLAN_PAGE: plan_page(plan)}
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            replace_file(out / name, content)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}; change --out") from None
    return out / _PLAN_PAGE


def _check_inputs(inputs: PlanInputs, user: PlanInputs, reference: ReferenceRun | None) -> None:
    writes_back = inputs.server.hicache_write_policy == "write_back"
    if not writes_back and any(0 < ratio <= 1 for ratio in user.server.hicache_ratio or ()):
        raise InputError(
            "--hicache-ratio must be more than 1, or 0 for no host tier, "
            "unless --hicache-write-policy is write_back"
        )
    if not reference:
        return
    if not inputs.has_speeds:
        raise InputError(
            f"{reference.path}: its server did not time its steps (SGLang's /v1/loads does), and "
            "it has no usable calibration; run it with --calibrate, or give --step-ms and "
            "--prefill-tok-s"
        )
    if inputs.given.isdisjoint(("trace", *GENERATED_WORKLOAD_OPTIONS)):
        trace = reference.run.result.settings.trace
        problem = f"its trace is not at {trace}" if trace else "it played no trace"
        remedy = "name one, as in treeplay plan TRACE --like RUN"
        raise InputError(f"{reference.path}: {problem}; {remedy}")
    settings = inputs.settings
    if settings.once and not (settings.trace or settings.max_traces):
        raise InputError("a generated workload has no end; give --once a --max-traces")


def _planner(
    inputs: PlanInputs, smallest_device_tokens: int | None, trace_set: CachedTraceSet | None = None
) -> Planner:
    # If the engine is valid with the smallest pool, it is valid with every pool of the plan.
    engine = inputs.server.engine(smallest_device_tokens)
    check_engine(engine, inputs.speed)
    settings = _run_settings(inputs)
    if settings.trace and not trace_set:
        trace_set = CachedTraceSet(settings.trace, read_options(settings))
    template_tokens = inputs.server.template_tokens_per_message
    return Planner(settings, trace_set, engine, inputs.speed, template_tokens, inputs.has_speeds)


def _run_settings(inputs: PlanInputs) -> Settings:
    """Return the settings of the simulated runs. The planner sets each one's concurrency."""
    settings = replace(inputs.settings, conc=Settings.conc, warmup_timeout=NO_WARMUP_TIMEOUT_S)
    if inputs.server.affinity is False:
        settings = replace(settings, routing_header=())
    if "duration" in inputs.given:
        return settings
    if settings.once or settings.requests:
        return replace(settings, duration=None)
    return replace(settings, duration=WINDOW_S, requests=WINDOW_REQUESTS)


def _simulate_reference(
    reference: ReferenceRun, user: PlanInputs, planner: Planner
) -> list[CheckedFigure]:
    """Compare the reference run with its simulation. Return nothing if it cannot be replayed."""
    result, inputs, pool_tokens = reference.run.result, reference.inputs, reference.pool_tokens
    is_complete_closed_loop = result.status == "complete" and "conc" in inputs.given
    if not (is_complete_closed_loop and reference.speeds and pool_tokens):
        return []
    if result.settings.trace and user.settings.trace:  # The file may have moved since the run.
        inputs = inputs.filled_from(user, ["trace"])
    if not inputs.server.kv_bytes_per_token:
        inputs = inputs.filled_from(user, ["kv_bytes_per_token"])
    trace = inputs.settings.trace
    try:
        can_share_traces = read_options(inputs.settings) == read_options(planner.settings)
        if trace and not (can_share_traces or is_on_disk(trace)):
            return []
        trace_set = planner.trace_set if trace and can_share_traces else None
        reference_planner = _planner(inputs, pool_tokens, trace_set)
        host = inputs.server.host_tiers()[0]
        point = reference_planner.simulate_run(inputs.concs[0], pool_tokens, host, result.workload)
    except InputError:  # The trace that the user named does not suit the run's own options.
        return []
    return checked_figures(result, point) if point else []


def _add_gigabytes(plan: Plan, bytes_per_token: int) -> None:
    plan.kv_bytes_per_token = bytes_per_token
    for curve in plan.curves:
        for point in curve.all_points:
            point.device_gb = point.device_tokens * bytes_per_token / BYTES_PER_GB
            point.host_gb = point.host_tokens * bytes_per_token / BYTES_PER_GB
