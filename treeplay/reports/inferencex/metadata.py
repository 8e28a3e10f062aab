"""Describe the deployment for the aggregate: its hardware, image, parallelism and so on.

Each key comes from the run's label of that name, else from InferenceX's environment variable at
the time of the export, else from the server. Otherwise it is null, or InferenceX's default when
the export runs in InferenceX's pipeline. InferenceX itself uses only the variable and the default.

The number of GPUs is --gpus, else the given TP x PP x PCP (summed over the prefill and decode
workers on several nodes), else the server's own count.
"""

from collections.abc import Callable, Mapping
from typing import Any

import orjson

from treeplay.errors import InputError
from treeplay.reports.inferencex.requests import Json
from treeplay.store.manifest import ServerFacts
from treeplay.store.result import Result
from treeplay.store.sample import ROLES


def _parse_int(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise ValueError("give a whole number")
    return int(text)


def _parse_bool(text: str) -> bool:
    return text.lower() in ("1", "true", "yes", "on")


def _bool_as_text(text: str) -> str:
    return str(_parse_bool(text)).lower()


def _parse_component(text: str) -> Any:
    return orjson.loads(text) if text.startswith("{") else {"name": text}


# Each key of the aggregate, which is also the name of its label, has a variable and a parser.
_Keys = dict[str, tuple[str, Callable[[str], Any]]]
_KEYS: _Keys = {
    "hw": ("RUNNER_TYPE", str),
    "image": ("IMAGE", str),
    "recipe_fingerprint": ("RECIPE_FINGERPRINT", str),
    "model": ("MODEL", str),
    "infmax_model_prefix": ("MODEL_PREFIX", str),
    "framework": ("FRAMEWORK", str),
    "precision": ("PRECISION", str),
    "spec_decoding": ("SPEC_DECODING", str),
    "disagg": ("DISAGG", _parse_bool),
    "is_multinode": ("IS_MULTINODE", _parse_bool),
    "tp": ("TP", _parse_int),
    "pp": ("PP_SIZE", _parse_int),
    "ep": ("EP_SIZE", _parse_int),
    "dcp_size": ("DCP_SIZE", _parse_int),
    "pcp_size": ("PCP_SIZE", _parse_int),
    "dp_attention": ("DP_ATTENTION", _bool_as_text),
    "kv_offloading": ("KV_OFFLOADING", str),
    "kv_offload_backend": ("KV_OFFLOAD_BACKEND_METADATA", _parse_component),
    "allocated_cpu_dram_gb": ("TOTAL_CPU_DRAM_GB", _parse_int),
}
_ROLE_KEYS: _Keys = {
    **{key: _KEYS[key] for key in ("tp", "pp", "dcp_size", "pcp_size")},
    "num_workers": ("NUM_WORKERS", _parse_int),
    "ep": ("EP", _parse_int),
    "dp_attention": ("DP_ATTN", _bool_as_text),
    "hw": ("HARDWARE", str),
}
_OPTIONAL_KEYS: _Keys = {
    "router": ("ROUTER_METADATA", _parse_component),
    "kv_p2p_transfer": ("KV_P2P_TRANSFER", str),
    **{
        f"{role}_{key}": (f"{role.upper()}_{variable}", parse)
        for role in ROLES
        for key, (variable, parse) in _ROLE_KEYS.items()
    },
}
_FRAMEWORK_OF_ROUTER = {"sglang-router": "sglang", "smg": "sglang"}
IN_PIPELINE = "RESULT_FILENAME"  # InferenceX's launchers always set this variable.
REQUIRED_PREFIX = "AIPERF_REQUIRED_SERVER_METRIC_PREFIX"
VARIABLE_BY_LABEL = {key: variable for key, (variable, _) in (_KEYS | _OPTIONAL_KEYS).items()}
VARIABLES = [*VARIABLE_BY_LABEL.values(), IN_PIPELINE, REQUIRED_PREFIX]

# InferenceX uses these values for a variable that is not set.
_DEFAULTS: Json = {
    **{key: "" for key, (_, parse) in _KEYS.items() if parse is str},
    **dict.fromkeys(("tp", "pp", "ep", "dcp_size", "pcp_size"), 1),
    "spec_decoding": "none",
    "kv_offloading": "none",
    "dp_attention": "false",
    "disagg": False,
    "is_multinode": False,
    "allocated_cpu_dram_gb": 0,
}
_ROLE_DEFAULTS: Json = {"num_workers": 0, "tp": 0, "pp": 1, "dcp_size": 1, "pcp_size": 1, "ep": 1}


def deployment(result: Result, variables: Mapping[str, str]) -> Json:
    given = {}
    for key, (variable, parse) in (_KEYS | _OPTIONAL_KEYS).items():
        label = result.labels.get(key)
        text = label or variables.get(variable)
        # A workflow sets a JSON variable that has no value to "null".
        if text and not (parse is _parse_component and text == "null"):
            try:
                given[key] = parse(text)
            except ValueError as error:
                where = f"the label {key}" if label else f"the variable {variable}"
                raise InputError(f"{where} is {text!r}: {error}") from None
    metadata: Json = dict.fromkeys(_KEYS) | {"model": result.model_name}
    metadata |= _from_server(result.server) | given
    if variables.get(IN_PIPELINE):
        metadata |= {key: value for key, value in _DEFAULTS.items() if metadata[key] is None}
    if metadata["kv_offloading"] == "none":
        metadata["kv_offload_backend"] = None
    if metadata["is_multinode"]:
        metadata |= _multinode_metadata(given)
        gpus = metadata["num_prefill_gpu"] + metadata["num_decode_gpu"]
    else:
        gpus = given.get("tp", 0) * (metadata["pp"] or 1) * (metadata["pcp_size"] or 1)
    return metadata | {"num_gpus": result.settings.gpus or gpus or result.server.gpus}


def _from_server(server: ServerFacts) -> Json:
    flags = server.flags
    metadata: Json = {}
    if server.kind != "unknown":
        metadata["framework"] = _FRAMEWORK_OF_ROUTER.get(server.kind, server.kind)
    if server.speculative is False:
        metadata["spec_decoding"] = "none"
    metadata |= {key: flags.get(f"{key}_size") for key in ("tp", "pp", "ep")}
    metadata["dcp_size"] = flags.get("dcp_size")
    if "enable_dp_attention" in flags:
        metadata["dp_attention"] = _bool_as_text(str(flags["enable_dp_attention"]))
    if flags.get("nnodes") == 1 and not server.workers:
        metadata["is_multinode"] = False
    if server.metrics_sources:
        metadata["disagg"] = any(source.role for source in server.metrics_sources)
    if flags.get("enable_hierarchical_cache"):
        metadata |= {"kv_offloading": "dram", "kv_offload_backend": {"name": "hicache"}}
    elif "enable_hierarchical_cache" in flags and not flags.get("enable_lmcache"):
        metadata["kv_offloading"] = "none"
    return metadata


def _multinode_metadata(given: Json) -> Json:
    """Return the prefill and decode workers' parallelism, and InferenceX's totals over both."""
    metadata: Json = {}
    for role in ROLES:
        defaults = _ROLE_DEFAULTS | {"dp_attention": "false"}
        topology: Json = {key: given.get(f"{role}_{key}", value) for key, value in defaults.items()}
        gpus = topology["num_workers"] * topology["tp"] * topology["pp"] * topology["pcp_size"]
        if role == "decode" and not gpus:  # The prefill workers decode too.
            topology |= _ROLE_DEFAULTS | {"num_workers": topology["num_workers"], "ep": 0}
        metadata |= {f"{role}_{key}": value for key, value in topology.items()}
        metadata[f"num_{role}_gpu"] = gpus
    if tp := metadata["prefill_tp"] + metadata["decode_tp"]:
        metadata["tp"] = tp
        for key in ("ep", "dp_attention"):
            metadata[key] = max(metadata[f"{role}_{key}"] for role in ROLES)
    return metadata
