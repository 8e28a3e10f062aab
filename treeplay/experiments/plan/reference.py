"""Take a plan's server, load and speeds from the reference run of --like, and check the model.

Whatever the user does not give comes from the run. The planner also simulates the run itself, and
warns if the model misses its measured figures, or if the plan goes far beyond what was timed. The
speeds remain those of the run's GPUs and parallelism, whatever --dp-size says.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from treeplay.errors import InputError
from treeplay.experiments.plan.fit.costs import MIN_COST_MS, TimedRange
from treeplay.experiments.plan.fit.speeds import FittedSpeeds, fit_speeds
from treeplay.experiments.plan.inputs import GENERATED_WORKLOAD_OPTIONS, PlanInputs, ServerOptions
from treeplay.experiments.plan.planner import POOL_MARGIN_TOKENS
from treeplay.metrics.run import Run, load_runs
from treeplay.option import build, copy_fields, options_of
from treeplay.servers.dialects import dialect_of
from treeplay.servers.dialects.replies import positive_int
from treeplay.settings import Settings
from treeplay.sim.settings import WRITE_POLICIES, Speed
from treeplay.store.codes import Code, Notice
from treeplay.store.plan import (
    BYTES_PER_GB,
    PREFIX_HIT_FIGURE,
    CheckedFigure,
    Curve,
    CurvePoint,
    ReferenceSummary,
)
from treeplay.store.result import Result
from treeplay.traces.trace_set import is_on_disk
from treeplay.values import ByteSize

_WINDOW_OPTIONS = ("duration", "once", "requests")
_WARMUP_OPTIONS = ("warmup", "warmup_requests", "lane_warmup")
_HOST_TIER_OPTIONS = ("hicache_ratio", "host_tokens", "hicache_size")
_OPEN_LOOP_OPTIONS = ("rate", "arrival", "burstiness")
# These change what is sent, but nothing that the engine model sees.
_UNMODELLED_OPTIONS = ("corpus", "api", "extra_body", "live_replies", "dynamo_sessions")
_UNCHUNKED_TOKENS = 10**9

# The model reproduces a run if it is within these errors. The hit rate's error is absolute.
_MAX_HIT_ERROR = 0.03
_MAX_SPEED_ERROR = 0.1
_MAX_TTFT_ERROR = 0.3
_MAX_EXTRAPOLATION = 2  # the factor by which a plan may exceed the timed batch or context


@dataclass(frozen=True)
class ReferenceRun:
    """A reference run is the run that --like names, with the plan inputs that it implies."""

    path: Path  # as the user gave it
    run: Run
    inputs: PlanInputs
    load_names: list[str]  # the options of the load that the run sets, in the order shown
    speeds: FittedSpeeds | None
    pool_tokens: int | None  # the size of the device pool on one DP rank
    warnings: list[Notice]

    def fill_in(self, user: PlanInputs) -> PlanInputs:
        """Return the user's inputs, with the run's wherever they leave a gap."""
        inputs = user.filled_from(self.inputs, self._names_to_take(user))
        # Each DP rank keeps the run's speeds, so it keeps its share of the run's GPUs.
        run_gpus, run_ranks = self.run.result.per_gpu.gpus or 0, self.inputs.server.dp_size or 1
        gpus, remainder = divmod(run_gpus * (inputs.server.dp_size or 1), run_ranks)
        if gpus and not (remainder or user.settings.gpus):
            inputs = replace(inputs, settings=replace(inputs.settings, gpus=gpus))
        return inputs

    def _names_to_take(self, user: PlanInputs) -> frozenset[str]:
        """Return the run's options, except those that the user's flags replace or contradict."""
        replaced = set(user.given)
        for alternatives in (_WINDOW_OPTIONS, _HOST_TIER_OPTIONS):
            if user.given.intersection(alternatives):
                replaced.update(alternatives)
        if "once" in user.given:
            replaced.update(_WARMUP_OPTIONS)
        if "trace" in user.given:
            replaced.update(GENERATED_WORKLOAD_OPTIONS)
            if self.inputs.settings.isl:  # These two counts were defaults of its fixed lengths.
                replaced.update(("requests", "warmup_requests"))
        if (user.settings.max_context or 0) > (self.inputs.server.context_length or 0):
            replaced.add("context_length")
        if "prefill_tok_s" in user.given:  # The two were fitted together.
            replaced.add("prefill_halves_at")
        return self.inputs.given - replaced

    def summary(self, taken: frozenset[str], check: list[CheckedFigure]) -> ReferenceSummary:
        """Return the options that were taken from the run, in the form that plan.json stores."""
        server, settings = self.inputs.server, self.inputs.settings
        server_values = {name: _stored_value(getattr(server, name)) for name in server.given_names}
        load_values = {name: getattr(settings, name) for name in self.load_names}
        costs = self.speeds.costs if self.speeds else {}
        return ReferenceSummary(
            run=str(self.path),
            server={name: value for name, value in server_values.items() if name in taken},
            load={name: value for name, value in load_values.items() if name in taken},
            speeds={name: value for name, value in costs.items() if name in taken},
            check=check,
        )

    def plan_warnings(self, summary: ReferenceSummary, curves: list[Curve]) -> Iterator[Notice]:
        """Yield the reasons for which a plan that is based on this run may be wrong."""
        if summary.speeds.get("prefill_tok_s", 0) >= 1000 / MIN_COST_MS:
            yield Notice(
                Code.NOT_REPORTED,
                "The run does not show what a prompt token costs, so a cache miss is free in this "
                "plan, and the speeds are too high wherever the hit rate falls; give "
                "--prefill-tok-s, or --like a run with longer prompts.",
            )
        yield from self.warnings
        missed = [row.name.removesuffix(", ms") for row in summary.check if not row.is_close]
        if missed:
            yield Notice(
                Code.MODEL_DIFFERS,
                f"The model does not reproduce the run's own {', '.join(missed)}, "
                "so expect as large an error in the plan.",
            )
        if self.speeds:
            yield from _extrapolation_warnings(self.speeds.timed_range, curves)


def read_reference(path: Path) -> ReferenceRun:
    runs = load_runs(path)
    run = runs[0]
    if len(runs) > 1:
        raise InputError(f"{path} holds {len(runs)} runs; give --like one, such as {run.path}")
    result, facts = run.result, run.result.server
    if facts.is_split or any(source.role for source in facts.metrics_sources):
        raise InputError(
            f"{path}: its server uses prefill/decode (PD) disaggregation, which the planner does "
            "not model; for a rough hit rate, leave out --like and describe the prefill side by "
            "flags"
        )
    pool_tokens = facts.kv_pool_tokens // (facts.ranks or 1) if facts.kv_pool_tokens else None
    server = _with_host_tier(_server_options(result, pool_tokens), result)
    speeds = fit_speeds(run, has_dp_attention=bool(server.enable_dp_attention))
    costs = speeds.costs if speeds else {}
    load_names = _load_names(result.settings)
    conc = result.settings.conc or 1
    settings = replace(copy_fields(Settings(), result.settings, load_names), conc=conc)
    inputs = PlanInputs(
        server=server,
        settings=settings,
        concs=[conc],
        speed=build(Speed, costs),
        given=frozenset((*server.given_names, *load_names, *costs)),
    )
    warnings = list(_model_warnings(run, server, pool_tokens))
    return ReferenceRun(path, run, inputs, load_names, speeds, pool_tokens, warnings)


def _server_options(result: Result, pool_tokens: int | None) -> ServerOptions:
    """Return what the run shows of its server, except the host tier. What is off stays None."""
    facts, flags = result.server, result.server.flags
    dialect = dialect_of(facts.kind)
    ranks = facts.ranks or 1
    has_dp_attention = ranks > 1 and any(
        flags.get(flag) not in (off_value, None) for flag, off_value in dialect.dp_attention_flags
    )
    chunk_tokens = positive_int(flags, "chunked_prefill_size")
    if flags.get("chunked_prefill_size") == -1:
        chunk_tokens = _UNCHUNKED_TOKENS
    is_cache_off = flags.get(dialect.cache_off_flag or "") is True
    template_tokens = round(facts.template.tokens_a_message) if facts.template else None
    # SGLang's own load balancer reads no routing key. A router does, as does a choice of URL.
    has_own_balancer = flags.get("load_balance_method") and not facts.workers
    ignores_routing_keys = has_own_balancer and ranks > len(result.settings.url)
    return ServerOptions(
        dp_size=facts.ranks or None,
        enable_dp_attention=has_dp_attention or None,
        page_size=facts.page_size or None,
        max_running_requests=_max_running_requests(result, has_dp_attention),
        chunked_prefill_size=chunk_tokens or None,
        disable_radix_cache=is_cache_off or None,
        kv_bytes_per_token=facts.kv_bytes_per_token or None,
        template_tokens=template_tokens or None,
        affinity=False if ignores_routing_keys else None,
        context_length=_context_length(result, pool_tokens) or None,
    )


def _max_running_requests(result: Result, has_dp_attention: bool) -> int | None:
    """Return the largest batch of one DP rank."""
    flags, calibration = result.server.flags, result.calibration
    if limit := positive_int(flags, "max_running_requests"):
        # With DP attention, the ranks share SGLang's limit. The simulator's limit is per rank.
        sharing_ranks = positive_int(flags, "attn_dp_size") or 1
        if sharing_ranks == 1 and has_dp_attention and not result.server.simulated:
            sharing_ranks = positive_int(flags, "dp_size") or 1
        return max(limit // sharing_ranks, 1)
    if calibration and calibration.batch_limit:
        return math.ceil(calibration.batch_limit / calibration.ranks)
    return None


def _context_length(result: Result, pool_tokens: int | None) -> int | None:
    context = result.server.context_tokens
    if context and pool_tokens and context >= pool_tokens - POOL_MARGIN_TOKENS:
        # The KV pool set this limit. With a larger pool, only the server's flag would apply.
        return positive_int(result.server.flags, "context_length")
    return context


def _has_hicache(result: Result) -> bool:
    return result.server.flags.get("enable_hierarchical_cache") is True


def _with_host_tier(server: ServerOptions, result: Result) -> ServerOptions:
    if not _has_hicache(result):
        return replace(server, hicache_ratio=[0.0])
    flags = result.server.flags
    policy = flags.get("hicache_write_policy")
    if policy in WRITE_POLICIES:
        server = replace(server, hicache_write_policy=policy)
    ratio, size_gb = flags.get("hicache_ratio"), flags.get("hicache_size")
    gauges = result.server_metrics.series.known("host_total_tokens", -math.inf, math.inf)
    gauge_tokens = round(max((value for rank in gauges for value in rank), default=0))
    if not size_gb and isinstance(ratio, int | float) and ratio > 0:
        return replace(server, hicache_ratio=[float(ratio)])
    if gauge_tokens:
        return replace(server, host_tokens=[gauge_tokens])
    if isinstance(size_gb, int | float) and size_gb > 0:
        return replace(server, hicache_size=[ByteSize(size_gb * BYTES_PER_GB)])
    return server


def _load_names(settings: Settings) -> list[str]:
    """Return the names of the run's settings that describe its load and that a plan can use."""
    names = []
    if settings.trace and is_on_disk(settings.trace):
        names = ["trace"]
    elif settings.isl:
        names = ["isl", "osl", "range_ratio"]
    elif settings.workload:
        names = ["workload"]
    names += [name for name in ("slo", "gpu_price") if getattr(settings, name)]
    if settings.only_calibrates:
        return names
    excluded = {"trace", "conc", *GENERATED_WORKLOAD_OPTIONS}
    excluded.update(_OPEN_LOOP_OPTIONS, _UNMODELLED_OPTIONS)
    for name, option in options_of(Settings).items():
        value = getattr(settings, name)
        if name in excluded or value is None or not (option.is_workload or name == "grace"):
            continue
        # The duration is always taken, because a plan's default differs from a run's.
        if value != option.default or name == "duration":
            names.append(name)
    if not settings.arrival:
        names.append("conc")
    return names


def _stored_value(value: object) -> object:
    """Unwrap a list of sizes, which holds only the run's own size, and turn bytes into GB."""
    if isinstance(value, list):
        value = value[0]
    return value.bytes / BYTES_PER_GB if isinstance(value, ByteSize) else value


def _model_warnings(run: Run, server: ServerOptions, pool_tokens: int | None) -> Iterator[Notice]:
    """Yield a warning for each thing that the run does not show, or that the model lacks."""
    result, facts = run.result, run.result.server
    if not run.valid:
        text = f"The run is invalid, so its speeds may mislead: {run.reason}"
        yield Notice(Code.RUN_INVALID, text)
    sizes = {"DP size": facts.ranks, "page size": facts.page_size, "KV pool size": pool_tokens}
    if unknown := [name for name, value in sizes.items() if not value]:
        yield Notice(
            Code.NOT_REPORTED,
            f"The server did not report its {', '.join(unknown)}. The plan uses the planner's "
            "defaults instead, unless you give --dp-size, --page-size or --max-total-tokens.",
        )
    if facts.kind != "sglang":
        text = f"The server is {facts.kind}, but the model schedules as SGLang does."
        yield Notice(Code.MODEL_DIFFERS, text)
    if result.server_metrics.is_hybrid:
        text = "The server has a sliding-window or Mamba pool, so its hit rate will be lower."
        yield Notice(Code.MODEL_DIFFERS, text)
    if facts.simulated:
        text = "The run was on the simulator, so its speeds describe no real hardware."
        yield Notice(Code.MODEL_DIFFERS, text)
    if not (server.context_length or result.settings.max_context):
        yield Notice(
            Code.NOT_REPORTED,
            "The run does not show the model's context limit, so only the KV pool limits the "
            "length of a trace; give --max-context.",
        )
    if _has_hicache(result):
        yield from _host_tier_warnings(result, server)
    if result.settings.arrival and not result.settings.only_calibrates:
        text = "The run was an open loop, but the plan uses a closed loop at each --conc."
        yield Notice(Code.MODEL_DIFFERS, text)


def _host_tier_warnings(result: Result, server: ServerOptions) -> Iterator[Notice]:
    flags = result.server.flags
    if not (server.hicache_ratio or server.host_tokens or server.hicache_size):
        text = "The run does not show the size of its host tier; give --host-tokens."
        yield Notice(Code.NOT_REPORTED, text)
    policy = flags.get("hicache_write_policy")
    if policy and not server.hicache_write_policy:
        text = f"The model has no write policy like the server's {policy}."
        yield Notice(Code.MODEL_DIFFERS, text)
    if flags.get("hicache_storage_backend"):
        text = "The server has a storage tier, whose hits the plan leaves out."
        yield Notice(Code.MODEL_DIFFERS, text)


def checked_figures(result: Result, point: CurvePoint) -> list[CheckedFigure]:
    """Compare a run's measured figures with `point`, the simulation of the same load and server."""
    figures = []
    if result.prefix_hit.rate is not None and point.rate is not None:
        is_close = abs(point.rate - result.prefix_hit.rate) <= _MAX_HIT_ERROR
        figures.append(
            CheckedFigure(PREFIX_HIT_FIGURE, result.prefix_hit.rate, point.rate, is_close)
        )
    if speed := point.speed:
        for name, measured, simulated, max_error in (
            ("output tok/s", result.output_tok_s, speed.output_tok_s, _MAX_SPEED_ERROR),
            ("TTFT mean, ms", result.ttft_ms.mean, speed.ttft_ms.mean, _MAX_TTFT_ERROR),
            ("TTFT p50, ms", result.ttft_ms.p50, speed.ttft_ms.p50, _MAX_TTFT_ERROR),
            ("TPOT mean, ms", result.tpot_ms.mean, speed.tpot_ms.mean, _MAX_SPEED_ERROR),
        ):
            if measured and simulated:
                is_close = abs(simulated / measured - 1) <= max_error
                figures.append(CheckedFigure(name, measured, simulated, is_close))
    return figures


def _extrapolation_warnings(timed: TimedRange, curves: list[Curve]) -> Iterator[Notice]:
    speeds = [point.speed for curve in curves for point in curve.points if point.speed]
    batch = max((speed.mean_batch or 0 for speed in speeds), default=0)
    context = max((speed.mean_prompt_tokens or 0 for speed in speeds), default=0)
    if 0 < _MAX_EXTRAPOLATION * timed.batch < batch:
        yield Notice(
            Code.EXTRAPOLATED,
            f"Batches reach a mean of {batch:,.0f} on a DP rank, and were timed only up to "
            f"{timed.batch:,.0f}, so those speeds are a guess; "
            "give --like a run at a higher --conc.",
        )
    if 0 < _MAX_EXTRAPOLATION * timed.context_tokens < context:
        yield Notice(
            Code.EXTRAPOLATED,
            f"Prompts have a mean of {context:,.0f} tokens, and were timed only up to "
            f"{timed.context_tokens:,.0f}, so the speeds are a guess; "
            "give --like a run of this trace.",
        )
