"""This module lists the figures of a result that sweeps and comparisons refer to by name."""

from collections.abc import Callable
from dataclasses import dataclass

from treeplay.store.result import Result


@dataclass(frozen=True)
class RunMetric:
    name: str
    title: str
    unit: str  # A "share" changes by absolute points, and any other unit by a ratio.
    of: Callable[[Result], float | None]  # reads the figure from a result
    column: str | None = None  # its name in sweep.json and sweep.csv
    heading: str | None = None  # its heading in a sweep's table on the terminal

    def __reduce__(self) -> tuple[Callable[[str], "RunMetric"], tuple[str]]:
        return _metric_named, (self.name,)  # Pickle by name, as the lambda cannot be pickled.


def _metric_named(name: str) -> RunMetric:
    return METRICS[name]


# fmt: off
METRICS = {metric.name: metric for metric in (
    RunMetric("output_tok_s", "Output tok/s", "tok/s", lambda r: r.output_tok_s,
              "output_tok_s", "output tok/s"),
    RunMetric("output_per_gpu", "Output tok/s per GPU", "tok/s", lambda r: r.per_gpu.output_tok_s,
              "output_tok_s_per_gpu", "per GPU"),
    RunMetric("total_per_gpu", "Total tok/s per GPU", "tok/s", lambda r: r.per_gpu.total_tok_s,
              "total_tok_s_per_gpu"),
    RunMetric("input_tok_s", "Input tok/s", "tok/s", lambda r: r.input_tok_s, "input_tok_s"),

    RunMetric("user_tok_s", "Tok/s per user p50", "tok/s", lambda r: r.interactivity_tok_s.p50,
              "interactivity_p50_tok_s"),
    RunMetric("user_tok_s_mean", "Tok/s per user mean", "tok/s",
              lambda r: r.interactivity_tok_s.mean),
    RunMetric("user_tok_s_p90", "Tok/s per user p90", "tok/s", lambda r: r.interactivity_tok_s.p90,
              "interactivity_p90_tok_s", "tok/s/user p90"),

    RunMetric("ttft_mean_ms", "TTFT mean", "ms", lambda r: r.ttft_ms.mean),
    RunMetric("ttft_p50_ms", "TTFT p50", "ms", lambda r: r.ttft_ms.p50,
              "ttft_p50_ms", "TTFT p50 ms"),
    RunMetric("ttft_p90_ms", "TTFT p90", "ms", lambda r: r.ttft_ms.p90,
              "ttft_p90_ms", "TTFT p90 ms"),
    RunMetric("ttft_p99_ms", "TTFT p99", "ms", lambda r: r.ttft_ms.p99, "ttft_p99_ms"),
    RunMetric("tpot_p50_ms", "TPOT p50", "ms", lambda r: r.tpot_ms.p50),
    RunMetric("tpot_p90_ms", "TPOT p90", "ms", lambda r: r.tpot_ms.p90),
    RunMetric("e2e_mean_ms", "E2E mean", "ms", lambda r: r.e2e_ms.mean),

    RunMetric("prefix_hit", "Prefix hit rate", "share", lambda r: r.prefix_hit.rate,
              "prefix_hit", "hit rate"),
    RunMetric("ideal_hit", "Ideal hit rate", "share", lambda r: r.prefix_hit.ideal, "ideal_hit"),
    RunMetric("accept_length", "Acceptance length", "tokens", lambda r: r.accept_length.mean,
              "accept_length", "accept len"),

    RunMetric("goodput_tok_s", "Goodput", "tok/s",
              lambda r: r.slo.goodput.output_tok_s if r.slo else None,
              "goodput_tok_s", "goodput tok/s"),
    RunMetric("goodput_req_s", "Goodput in requests", "requests/s",
              lambda r: r.slo.goodput.requests_s if r.slo else None, "goodput_req_s"),
    RunMetric("requests_ok", "Served", "requests", lambda r: r.requests.ok, "requests_ok"),
    RunMetric("requests_failed", "Failed", "requests", lambda r: r.requests.failed,
              "requests_failed"),

    RunMetric("sessions_per_gpu", "Sessions per GPU within the SLO", "sessions",
              lambda r: r.slo.sessions_per_gpu if r.slo else None, "sessions_per_gpu"),
    RunMetric("token_cost", "Cost per 1M output tokens", "cost",
              lambda r: r.cost.per_million_output_tokens if r.cost else None,
              "cost_per_million_output_tokens", "cost/1M out"),
    RunMetric("session_cost", "Cost per session-hour", "cost",
              lambda r: r.cost.per_session_hour if r.cost else None,
              "cost_per_session_hour", "per session-h"),
)}
# fmt: on
