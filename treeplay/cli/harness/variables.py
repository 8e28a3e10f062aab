"""Read the harness's AIPERF_* variables. Those not named here tune only its own processes."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from typing import Any

from treeplay.errors import InputError
from treeplay.values import number, positive

# Each of these variables makes one more header carry the agent's routing key.
_ROUTING_HEADERS = {
    "AIPERF_HTTP_X_SESSION_ID_FROM_CORRELATION_ID": "X-Session-ID",
    "AIPERF_HTTP_X_SMG_ROUTING_KEY_FROM_CORRELATION_ID": "X-SMG-Routing-Key",
    "AIPERF_HTTP_X_DYNAMO_SESSION_ID_FROM_CORRELATION_ID": "X-Dynamo-Session-ID",
}
# These are the defaults of the harness. Any other value would change the load.
_FIXED_VALUES = {
    "AIPERF_DATASET_WEKA_LIVE_ASSISTANT_RESPONSES": False,
    "AIPERF_DATASET_WEKA_SPLIT_FLATTENED_AGENTS": True,
    "AIPERF_DATASET_WEKA_TOOL_SHAPED_MESSAGES": False,
    "AIPERF_DATASET_WEKA_SEAM_MAX_GAP_SECONDS": 3600,
    "AIPERF_DATASET_WEKA_SEAM_MIN_OVERLAP_RATIO": 0.5,
    "AIPERF_DAG_FAIL_FAST": False,
    "AIPERF_HTTP_FORCE_CLOSE": False,
}
_YES = ("1", "true", "t", "yes", "y", "on")
_NO = ("0", "false", "f", "no", "n", "off")


class HarnessVariables:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        for name, default in _FIXED_VALUES.items():
            value = self._read(name, _parse_bool if isinstance(default, bool) else number)
            if value not in (None, default):
                raise InputError(f"{name} would change the load, and is not supported; unset it")
        self.routing_headers = [
            header for name, header in _ROUTING_HEADERS.items() if self._read(name, _parse_bool)
        ]
        self.scrape_interval_s = self._read(
            "AIPERF_SERVER_METRICS_COLLECTION_INTERVAL", positive(number)
        )
        self.uses_proxy = bool(self._read("AIPERF_HTTP_TRUST_ENV", _parse_bool))

    def _read(self, name: str, parse: Callable[[str], Any]) -> Any:
        text = self._environment.get(name, "").strip()
        try:
            return parse(text) if text else None
        except ArgumentTypeError as error:
            raise InputError(f"the variable {name}: {error}") from None


def _parse_bool(text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise ArgumentTypeError("write true or false")
    return text.lower() in _YES
