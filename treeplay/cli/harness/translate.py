"""Translate the harness's flags, with its defaults and scenario rules, to treeplay's options."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from treeplay.cli.harness.flags import NO_LIMIT_S, unsupported
from treeplay.cli.harness.variables import HarnessVariables
from treeplay.errors import InputError
from treeplay.option import ParsedOptions, flag_of
from treeplay.reports.inferencex.datasets import DATASETS, NEWEST_REPOSITORY, SCENARIO_DATASETS
from treeplay.reports.inferencex.export import MIN_DURATION_S, SCENARIO, ExportOptions

# The harness's flags are keyed by their first spelling. One that was not given is absent.
Flags = dict[str, Any]

_SYSTEM_IDLE_CAP_S = 10.0
_DEFAULTS: Flags = {
    "url": [["http://localhost:8000"]],
    "endpoint_type": "chat",
    "request_timeout_seconds": 6 * 3600.0,
    "dynamo_session_timeout_seconds": 300.0,
    "session_header": "X-Correlation-ID",
    "cache_bust": "none",
    "trajectory_start_min_ratio": 0.0,
    "trajectory_start_max_ratio": 0.0,
    "trace_idle_gap_cap_seconds": 0.0,
    "system_idle_gap_cap_seconds": 0.0,
    "warmup_requests_per_lane": 0,
    "warmup_request_count": 0,
    "warmup_grace_period": NO_LIMIT_S,
    "failed_request_threshold": 1.0,
    "max_context_length": 0,
}
_SCENARIO_DEFAULTS: Flags = {
    "streaming": True,
    "cache_bust": "first_turn_prefix",
    "benchmark_duration": 1800.0,
    "trajectory_start_max_ratio": 1.0,
    "system_idle_gap_cap_seconds": _SYSTEM_IDLE_CAP_S,
}
_SCENARIOS: dict[str | None, Flags] = {
    None: {},
    SCENARIO: _SCENARIO_DEFAULTS,
    "agentx": {
        **_SCENARIO_DEFAULTS,
        "benchmark_duration": 3600.0,
        "num_dataset_entries": 393,
        "slice_duration": 1.0,
        "trajectory_start_min_ratio": 0.25,
        "trajectory_start_max_ratio": 0.75,
        "warmup_requests_per_lane": 10,
        "warmup_grace_period": 1800.0,
        "trace_idle_gap_cap_seconds": 300.0,
        "failed_request_threshold": 0.1,
    },
}
# Each of these flags of the harness passes its value unchanged to an option of treeplay.
_SAME_OPTIONS = {
    "endpoint_type": "api",
    "model": "model",
    "tokenizer": "tokenizer",
    "request_timeout_seconds": "request_timeout",
    "wait_for_model_timeout": "wait_ready",
    "num_dataset_entries": "max_traces",
    "max_context_length": "max_context",
    "isl_block_size": "block_size",
    "random_seed": "seed",
    "benchmark_duration": "duration",
    "benchmark_grace_period": "grace",
    "request_count": "requests",
    "trace_idle_gap_cap_seconds": "tree_idle_cap",
    "system_idle_gap_cap_seconds": "system_idle_cap",
    "warmup_requests_per_lane": "lane_warmup",
    "warmup_request_count": "warmup_requests",
    "warmup_duration": "warmup",
    "failed_request_threshold": "max_failed",
}
# These flags need converting. They are listed so that an error can name them.
_SIMILAR_OPTIONS = {
    "concurrency": "conc",
    "input_file": "trace",
    "server_metrics": "metrics_url",
    "artifact_dir": "out",
    "extra_inputs": "extra_body",
    "warmup_grace_period": "warmup_timeout",
}
_SOURCES = ("public_dataset", "hf_weka_dataset", "input_file")
_ONLY_IN_A_SCENARIO = (
    *("trajectory_start_min_ratio", "trajectory_start_max_ratio", "warmup_requests_per_lane"),
    *("trace_idle_gap_cap_seconds", "system_idle_gap_cap_seconds"),
)
_NEVER_IN_A_SCENARIO = ("request_rate", "fixed_schedule", "warmup_request_count", "warmup_duration")
_ARRIVALS = {"poisson": "poisson", "constant": "constant", "gamma": "bursty"}
_ROUTES = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
_FORMATS = ("weka_trace", "mooncake_trace", "single_turn", "multi_turn", "dag_jsonl")


def translate(
    given_flags: Flags, variables: HarnessVariables
) -> tuple[ParsedOptions, ExportOptions]:
    """Return the options of the run, and those of its export."""
    scenario = given_flags.get("scenario")
    if scenario not in _SCENARIOS:
        raise InputError(f"--scenario {scenario} is not known; give {SCENARIO} or agentx")
    if scenario:
        _refuse_any(given_flags, _NEVER_IN_A_SCENARIO, "it works only without --scenario")
    else:
        _refuse_any(given_flags, _ONLY_IN_A_SCENARIO, "it works only with --scenario")
    flags = _DEFAULTS | _SCENARIOS[scenario] | given_flags
    given: ParsedOptions = {
        option: flags[flag] for flag, option in _SAME_OPTIONS.items() if flag in flags
    }
    given |= _server_options(flags, variables) | _request_options(flags)
    given |= _trace_options(flags) if flags.keys() & _SOURCES else _fixed_length_options(flags)
    given |= _load_options(flags, has_traces="trace" in given)
    broken_rules = list(_broken_rules(flags)) if scenario else []
    if broken_rules and not flags.get("unsafe_override"):
        raise InputError(
            f"--scenario {scenario} forbids {'; '.join(broken_rules)}; "
            "--unsafe-override runs it anyway, and marks it as not a valid submission"
        )
    return given, ExportOptions(
        scenario=scenario,
        loader="weka_hf" if "hf_weka_dataset" in flags else flags.get("public_dataset"),
        max_error_rate=flags["failed_request_threshold"],
        slice_s=flags.get("slice_duration"),
        prefix=flags.get("profile_export_prefix"),
        has_server_metrics=not flags.get("no_server_metrics"),
        departures=("--unsafe-override set a rule aside",) if broken_rules else (),
    )


def with_harness_flags(message: str) -> str:
    """Replace treeplay's flags in a message by the harness's, which are what this command takes."""
    renamed = {
        flag_of(option): flag_of(flag)
        for flag, option in (_SAME_OPTIONS | _SIMILAR_OPTIONS).items()
    }
    return re.sub(r"--[a-z-]+", lambda match: renamed.get(match[0], match[0]), message)


def _refusal(name: str, reason: str) -> InputError:
    return unsupported(flag_of(name), reason)


def _refuse_any(flags: Flags, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if flags.get(name):
            raise _refusal(name, reason)


def _all_values(flags: Flags, name: str) -> list[Any]:
    """Return all the values of a repeated flag, each of whose values may itself be a list."""
    return [item for item in chain.from_iterable(flags.get(name, ())) if item]


def _server_options(flags: Flags, variables: HarnessVariables) -> ParsedOptions:
    if not (urls := _all_values(flags, "url")):
        raise InputError("--url is empty; write it as http://HOST:PORT")
    metrics_urls = _all_values(flags, "server_metrics")
    if metrics_urls and flags.get("no_server_metrics"):
        raise InputError("--server-metrics and --no-server-metrics exclude each other; give one")
    routed = [_with_route(url, flags) for url in urls]
    # The harness always scrapes the server that it loads. With no list, treeplay finds that page
    # itself, and also those of the workers behind a router.
    scraped = urls + metrics_urls if metrics_urls or routed != urls else []
    scrape_interval = NO_LIMIT_S if flags.get("no_server_metrics") else variables.scrape_interval_s
    given: ParsedOptions = {
        "url": routed,
        "metrics_url": list(dict.fromkeys(map(_metrics_url, scraped))),
        "metrics_optional": True,
        "scrape_interval": scrape_interval,
        "api_key": flags.get("api_key"),  # The harness does not read OPENAI_API_KEY.
        "header": _all_values(flags, "header"),
        "routing_header": [flags["session_header"], *variables.routing_headers],
    }
    if flags.get("use_dynamo_conv_aware_routing"):
        given["dynamo_sessions"] = flags["dynamo_session_timeout_seconds"]
    return given


def _with_route(url: str, flags: Flags) -> str:
    default_route = _ROUTES[flags["endpoint_type"]]
    route: str = "/" + flags.get("endpoint", default_route).strip("/")
    if route == default_route:
        return url
    address, mark, query = url.partition("?")
    address = address.rstrip("/").removesuffix(route)
    if route.startswith("/v1/"):
        address = address.removesuffix("/v1")
    return address + route + mark + query


def _metrics_url(url: str) -> str:
    address, mark, query = (url if "://" in url else f"http://{url}").partition("?")
    server = re.sub(r"(/metrics|/v1(/chat)?/completions|/v1)?/*$", "", address, count=1)
    return f"{server}/metrics{mark}{query}"


def _request_options(flags: Flags) -> ParsedOptions:
    fields = dict(_all_values(flags, "extra_inputs"))
    if "," in flags.get("model", ""):
        raise _refusal("model", "name one model")
    if not flags.get("streaming"):
        raise InputError("treeplay always streams, which would change the load; add --streaming")
    forces_length = fields.get("ignore_eos", "scenario" in flags)
    if str(forces_length).lower() in ("false", "0", "no"):
        raise InputError(
            "treeplay forces each output's length, which would change the load; "
            "give --extra-inputs ignore_eos:true"
        )
    if "scenario" in flags:
        fields.pop("ignore_eos", None)  # It is sent anyway, and would count as a departure.
    if flags["cache_bust"] not in ("first_turn_prefix", "none"):
        raise _refusal("cache_bust", "give first_turn_prefix or none")
    salt = "" if flags["cache_bust"] == "none" else None
    return {"extra_body": fields, "cache_salt": salt, "slo": _all_values(flags, "goodput")}


def _trace_options(flags: Flags) -> ParsedOptions:
    for name in ("isl", "osl", "request_rate"):
        if name in flags:
            raise _refusal(name, "it works only with fixed lengths, without a dataset")
    if flags.get("custom_dataset_type", _FORMATS[0]).replace("-", "_") not in _FORMATS:
        raise _refusal("custom_dataset_type", f"treeplay reads {', '.join(_FORMATS)}")
    name = flags.get("public_dataset", "weka_hf")
    sources = [source for source in _SOURCES if source in flags]
    if len(sources) > 1 and ("input_file" in flags or name != "weka_hf"):
        raise InputError(f"{' and '.join(map(flag_of, sources))} exclude each other; give one")
    if "input_file" in flags:
        return {"trace": flags["input_file"]}
    if repository := flags.get("hf_weka_dataset") or DATASETS.get(name):
        return {"trace": f"hf:{repository}"}
    raise InputError(
        f"--public-dataset {name} is not one of AgentX's datasets; give one such as "
        "semianalysis_cc_traces_weka_062126, or --hf-weka-dataset, or --input-file"
    )


def _fixed_length_options(flags: Flags) -> ParsedOptions:
    if "scenario" in flags:
        raise InputError("--scenario needs traces; give --public-dataset or --input-file")
    if "osl" not in flags:
        raise InputError("nothing to send; give --public-dataset, --input-file, or --isl and --osl")
    if flags.get("apply_chat_template"):
        raise _refusal("apply_chat_template", "--isl does not count the template")
    lengths = {"isl": flags.get("isl", 550), "osl": flags["osl"], "range_ratio": 1.0}
    return lengths | {"max_traces": flags.get("num_dataset_entries", 100)}


def _load_options(flags: Flags, has_traces: bool) -> ParsedOptions:
    low = flags["trajectory_start_min_ratio"]
    high = flags["trajectory_start_max_ratio"]
    if low > high:
        raise InputError(
            "--trajectory-start-min-ratio is over --trajectory-start-max-ratio; lower it"
        )
    # The harness counts --warmup-grace-period from the last request of warm-up, and treeplay counts
    # its timeout from the first. So treeplay allows that long for each round of requests.
    rounds = max(flags["warmup_requests_per_lane"], 1)
    given: ParsedOptions = {
        "start_range": (low, high),
        "packed_forks": True,
        "warmup_timeout": min(flags["warmup_grace_period"] * rounds, NO_LIMIT_S),
        "time_scale": 0.0 if flags.get("ignore_trace_delays") else 1.0,
    }
    if "scenario" in flags:
        given["preset"] = "agentx"
    elif not flags.keys() & ("benchmark_duration", "request_count"):
        if has_traces:
            given["once"] = True
            for name in ("warmup_request_count", "warmup_duration"):
                if flags.get(name):
                    raise InputError(
                        f"{flag_of(name)} needs --request-count or --benchmark-duration"
                    )
        else:
            given["requests"] = 10
    if "request_rate" in flags:
        if not (arrival := _ARRIVALS.get(flags.get("arrival_pattern", "poisson"))):
            raise _refusal("arrival_pattern", f"give one of {', '.join(_ARRIVALS)}")
        given |= {"rate": [flags["request_rate"]], "arrival": arrival}
        if arrival == "bursty":
            given["burstiness"] = flags.get("arrival_smoothness", 1.0)
    if flags.get("fixed_schedule"):
        given["arrival"] = "recorded"
    if "concurrency" in flags:
        given["conc"] = [flags["concurrency"]]
    elif "arrival" not in given and ("scenario" in flags or flags.get("no_fixed_schedule")):
        given["conc"] = [1]
    return given


def _broken_rules(flags: Flags) -> Iterator[str]:
    """Yield each use of the flags that the scenario forbids."""
    if flags["benchmark_duration"] < MIN_DURATION_S:
        yield f"a --benchmark-duration under {MIN_DURATION_S}"
    if flags.get("ignore_trace_delays"):
        yield "--ignore-trace-delays"
    if flags["cache_bust"] == "none":
        yield "--cache-bust none"
    if flags["system_idle_gap_cap_seconds"] != _SYSTEM_IDLE_CAP_S:
        yield f"a --system-idle-gap-cap-seconds other than {_SYSTEM_IDLE_CAP_S:g}"
    is_pinned = flags.get("public_dataset") in SCENARIO_DATASETS
    if not (is_pinned or flags.get("hf_weka_dataset") == NEWEST_REPOSITORY):
        yield "traces other than its own --public-dataset datasets"
