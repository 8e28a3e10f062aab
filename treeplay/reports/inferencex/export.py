"""Build the aggregate and the harness's files, and decide whether InferenceX may use them.

A *problem* means that the numbers must not be used. Such a run is exported only on request, and
then without `request_count`, so that InferenceX's validator refuses it. A *departure* means that a
valid run is not comparable with InferenceX's published ones. Either sets `submission_valid` to
false, and is listed in the aggregate's `warnings`.

The aggregate differs from InferenceX's aggregate of the same files in these keys:

- `output_expected` is each request's own recorded length. InferenceX looks it up among the root
  agent's requests, which is wrong for subagents.
- `warnings` also gives the problems and departures, and not only the missing series.
- `num_gpus` is added. So are `pp`, `dcp_size` and `pcp_size` on several nodes, and `dataset` for
  other traces than AgentX's.

server.py and metadata.py list the differences in their own keys.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import orjson

from treeplay.metrics.stats import ratio
from treeplay.option import flag_of
from treeplay.reports.inferencex import formats, requests, server
from treeplay.reports.inferencex.datasets import loader_of
from treeplay.reports.inferencex.metadata import IN_PIPELINE, REQUIRED_PREFIX, deployment
from treeplay.reports.inferencex.requests import Json
from treeplay.reports.inferencex.series.scraped import ScrapedMetrics
from treeplay.store.encoding import to_json
from treeplay.store.folder import RunFolder
from treeplay.store.record import NS_PER_S, Record
from treeplay.store.result import Result
from treeplay.wire.reply import OVERFLOW

AGGREGATE = "aggregate.json"
ARTIFACTS = "aiperf_artifacts"
# With --profile-export-prefix, each of the harness's files is named by the prefix and this suffix.
FILE_SUFFIXES = {
    "profile_export.jsonl": ".jsonl",
    "profile_export_aiperf.json": ".json",
    "profile_export_aiperf.csv": ".csv",
    "server_metrics_export.json": "_server_metrics.json",
    "server_metrics_export.csv": "_server_metrics.csv",
}
SCENARIO = "inferencex-agentx-mvp"
MIN_DURATION_S = 900  # the shortest measurement window that AgentX's scenario allows

Files = dict[str, Iterable[bytes]]  # each file's content in parts, by its name

_MAX_OVERFLOW_RATE = 0.01
_MAX_ERROR_RATE = 0.1
_COVERED_SHARE = 0.95  # A request must succeed after this share of the window has passed.
# AgentX's scenario fixes these settings.
_SCENARIO_SETTINGS: Json = {
    "preset": "agentx",
    "api": "chat",
    "time_scale": 1,
    "system_idle_cap": 10,
    "max_output": None,
    "arrival": None,
}


@dataclass(frozen=True)
class ExportOptions:
    """These options of the harness's command line affect only the files, and not the run."""

    scenario: str | None = SCENARIO
    loader: str | None = None  # the name that the command line gave for the dataset
    max_error_rate: float = _MAX_ERROR_RATE
    slice_s: float | None = 1.0
    prefix: str | None = None
    has_server_metrics: bool = True
    departures: tuple[str, ...] = ()

    def file_name(self, default_name: str) -> str:
        return self.prefix + FILE_SUFFIXES[default_name] if self.prefix else default_name


class Export:
    def __init__(self, folder: RunFolder, result: Result, options: ExportOptions) -> None:
        self.folder = folder
        self.result = result
        self.options = options
        self._origin_ns = round(folder.manifest.origin_unix * NS_PER_S)
        self._start_ns = folder.state.window.start_ns or 0
        records = list(chain.from_iterable(folder.records()))
        self._end_ns = max([folder.state.window.end_ns or 0, *(r.ended_ns for r in records)])
        self._overflows = sum(r.cause == OVERFLOW and r.phase == "measure" for r in records)
        # As in the harness, a cancelled request and an overflow leave no row.
        exported = [r for r in records if r.outcome != "cancelled" and r.cause != OVERFLOW]
        self._rows = requests.harness_rows(exported, self._origin_ns)
        self._served: list[Record] = []  # the measured requests that succeeded
        self._errors: list[Json] = []  # the errors of the other measured requests
        for record, row in zip(exported, self._rows, strict=True):
            if record.phase != "measure":
                continue
            if "error" in row:
                self._errors.append(row["error"])
            else:
                self._served.append(record)
        self.problems = list(self._problems())
        self.departures = list(self._departures())

    def request_files(self) -> Files:
        profile = self._profile()
        lines = (orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in self._rows)
        return {
            "profile_export.jsonl": lines,
            "profile_export_aiperf.json": [to_json(profile)],
            "profile_export_aiperf.csv": [formats.profile_csv(profile)],
        }

    def server_files(self, scraped: ScrapedMetrics, variables: Mapping[str, str]) -> Files:
        metrics = scraped.metrics
        urls = sorted(
            {series["endpoint_url"] for family in metrics.values() for series in family["series"]}
        )
        summary = {
            "endpoints_configured": urls,
            "endpoints_successful": urls,
            **self._start_and_end(),
        }
        summary["endpoint_info"] = scraped.endpoints
        heading = {**self._heading("1.1"), "summary": summary, "metrics_phase": "profiling"}
        key = "metrics"
        if _would_fail_aggregation(metrics, variables, self.options.scenario):
            heading["metrics"] = {}
            key = "other_metrics"
        return {
            "server_metrics_export.csv": [formats.server_csv(metrics)],
            "server_metrics_export.json": formats.server_json(heading, key, metrics),
        }

    def _problems(self) -> Iterator[str]:
        """Yield why the numbers must not be used: first treeplay's reasons, then AgentX's."""
        result = self.result
        served = self._served
        errors = len(self._errors)
        yield from result.invalid_reasons
        if result.status != "complete":
            yield f"the run was {result.status}"
        if not served:
            yield "no measured request succeeded"
            return
        if errors > self.options.max_error_rate * (errors + len(served)):
            yield f"{errors} of {errors + len(served)} requests failed or had no content"
        if any(None in (record.prompt_tokens, record.output_tokens) for record in served):
            yield "some replies had no usage, so throughput would be too low"
        seconds = result.settings.duration or 0
        last_s = (max(record.last_token_ns or 0 for record in served) - self._start_ns) / NS_PER_S
        if seconds >= MIN_DURATION_S and last_s < _COVERED_SHARE * seconds:
            yield f"no request succeeded after {last_s:.0f} s of {seconds:g}"

    def _departures(self) -> Iterator[str]:
        """Yield why a valid run is not comparable with InferenceX's published ones."""
        settings = self.result.settings
        if self.result.simulated:
            yield "the server is simulated"
        for name, value in _SCENARIO_SETTINGS.items():
            if getattr(settings, name) != value:
                yield f"{flag_of(name)} is not AgentX's"
        if settings.cache_salt == "" or "ignore_eos" in settings.extra_body:
            yield "the cache marker or ignore_eos was changed"
        if (settings.duration or 0) < MIN_DURATION_S:
            yield f"the duration is under {MIN_DURATION_S} s"
        if not self._dataset():
            yield "the traces are not a public AgentX dataset"
        if self.result.prompts.sized_by == "estimate":
            yield "prompt lengths are only estimated"
        ended = len(self._served) + len(self._errors)
        if _MAX_ERROR_RATE * ended < len(self._errors) <= self.options.max_error_rate * ended:
            yield f"{len(self._errors)} of {ended} requests failed or had no content"
        yield from self.options.departures
        responses = self._overflows + ended
        if self._overflows > _MAX_OVERFLOW_RATE * responses:
            yield f"{self._overflows} of {responses} requests overflowed the context"

    def _dataset(self) -> Json | None:
        settings = self.result.settings
        name = (settings.trace or "").removeprefix("hf:").removesuffix("/traces.jsonl")
        if not (loader := loader_of(name)):
            return None
        return {
            "source_type": "public_dataset",
            "loader": self.options.loader or loader,
            "hf_dataset_name": name,
            "hf_split": "train",
            "num_dataset_entries": settings.max_traces,
        }

    def _heading(self, schema_version: str) -> Json:
        version = f"treeplay {self.result.treeplay.version}"
        run_id = f"{self._origin_ns // 1000:x}"
        return {"schema_version": schema_version, "aiperf_version": version, "benchmark_id": run_id}

    def _start_and_end(self) -> Json:
        return {
            name: datetime.fromtimestamp((self._origin_ns + at_ns) / NS_PER_S, UTC).isoformat()
            for name, at_ns in (("start_time", self._start_ns), ("end_time", self._end_ns))
        }

    def _ideal_blocks(self) -> tuple[int, int]:
        """Return the blocks that an unlimited cache would hit, and all blocks."""
        hits = sum(record.recorded_hit_blocks for record in self._served)
        return hits, sum(record.recorded_blocks for record in self._served)

    def _profile(self) -> Json:
        """Return the content of profile_export_aiperf.json."""
        rows = requests.successes(self._rows)
        profile = self._heading("1.4")
        units = {name: metric["unit"] for row in rows for name, metric in row["metrics"].items()}
        for name, unit in units.items():
            values = requests.values(rows, name)
            profile[name] = {"unit": unit, **requests.harness_stats(values)}
            profile[name] |= {"count": len(values), "sum": sum(values)}
        rates = requests.request_metrics(rows, None)["throughput"]
        figures = {
            # An invalid run has no count, so that InferenceX's validator refuses it.
            "request_count": (None if self.problems else len(rows), "requests"),
            "error_request_count": (len(self._errors), "requests"),
            "benchmark_duration": (rates["duration_seconds"], "sec"),
            "request_throughput": (ratio(len(rows), rates["duration_seconds"]), "requests/sec"),
        }
        for kind in ("input", "output", "total"):
            figures[f"{kind}_token_throughput"] = rates[kind]["tokens_per_second"], "tokens/sec"
        for name, (value, unit) in figures.items():
            if value is not None:
                profile[name] = {"unit": unit, "avg": value}
        hits, blocks = self._ideal_blocks()
        if blocks:
            ideal = {"unit": "%", "avg": 100 * hits / blocks, "count": blocks, "sum": hits}
            profile["theoretical_prefix_cache_hit"] = ideal
        reasons = self.problems + self.departures
        errors = Counter(tuple(error.items()) for error in self._errors)
        return profile | {
            "was_cancelled": self.result.status != "complete",
            "error_summary": [{"error_details": dict(e), "count": n} for e, n in errors.items()],
            **self._start_and_end(),
            "metadata": {
                "scenario": self.options.scenario,
                "submission_valid": not reasons,
                "submission_invalid_reasons": reasons,
                "dataset": self._dataset(),
            },
        }

    def aggregate(self, scraped: ScrapedMetrics, variables: Mapping[str, str]) -> bytes:
        """Return the content of aggregate.json."""
        result = self.result
        served = self._served
        metadata = deployment(result, variables)
        request_metrics = requests.request_metrics(self._rows, metadata["num_gpus"])
        expected = requests.stats(record.asked_output_tokens for record in served)
        request_metrics["tokens"]["output_expected"] = expected
        request_metrics["cache"] = {"theoretical_cache_hit_rate": ratio(*self._ideal_blocks())}
        request_totals = {
            "prompt_total": sum(record.prompt_tokens or 0 for record in served) or None,
            "generation_total": sum(record.output_tokens or 0 for record in served) or None,
            "requests_completed": len(served),
        }
        is_unreadable = _would_fail_aggregation(scraped.metrics, variables, self.options.scenario)
        metrics = {} if is_unreadable else scraped.metrics
        # The framework may select Dynamo's adapter, whose series are only in the saved pages.
        framework = (metadata["framework"] or "") if scraped.has_pages else ""
        pool_tokens = result.server.kv_pool_tokens
        if pool_tokens:  # InferenceX adds up the KV pools of the prefill and decode workers.
            pool_tokens += result.server.decode_pool_tokens or 0
        server_metrics = server.server_metrics(metrics, framework, pool_tokens, request_totals)
        warnings = [f"invalid run: {problem}" for problem in self.problems]
        warnings += [f"not an AgentX submission: {reason}" for reason in self.departures]
        warnings += scraped.warnings
        if not scraped.metrics:
            warnings.append("the server's counters could not be read")
        elif server_metrics["adapter"] == "none":
            warnings.append("InferenceX has no adapter for this server's series")
        aggregate = {
            **metadata,
            "conc": result.settings.conc,
            "scenario_type": "agentic-coding",
            "dataset": self._dataset(),
            "num_requests_total": len(self._rows),
            "num_requests_successful": len(served),
            "request_accounting": requests.accounting(self._rows),
            "request_metrics": request_metrics,
            "server_metrics": server_metrics,
            "kv_cache_pool_tokens": server_metrics["kv_cache"]["gpu_total_tokens"],
        }
        if warnings:
            aggregate["warnings"] = warnings
        return to_json(_rounded(aggregate))


def _would_fail_aggregation(
    metrics: Json, variables: Mapping[str, str], scenario: str | None
) -> bool:
    """Return whether InferenceX's aggregation would fail on these series, for want of an adapter.

    Such series are written under `other_metrics`, which it does not read. A recipe that requires
    certain series is taken to have an adapter for them.
    """
    if not metrics or not variables.get(IN_PIPELINE) or variables.get(REQUIRED_PREFIX):
        return False
    framework = variables.get("FRAMEWORK", "")
    adapter = server.adapter_of(metrics, framework)
    # A pipeline that asks for the scenario by its older name may predate TensorRT-LLM's adapter.
    if adapter == "trtllm" and scenario == SCENARIO:
        return not framework.lower().startswith("dynamo")
    return adapter is None


def _rounded(value: Any) -> Any:
    """Round every float to five decimals, and write whole numbers from 1 up as integers."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    if not isinstance(value, float):
        return value
    value = round(value, 5)
    return int(value) if 1 <= value < 2**53 and value.is_integer() else value
