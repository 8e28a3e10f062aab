"""The harness's AIPERF_* variables. Those not named here tune only its own processes."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from typing import Any

from treeplay.errors import InputError
from treeplay.values import number, positive

_ROUTING = {
    "AIPERF_HTTP_X_SESSION_ID_FROM_CORRELATION_ID": "X-Session-ID",
    "AIPERF_HTTP_X_SMG_ROUTING_KEY_FROM_CORRELATION_ID": "X-SMG-Routing-Key",
    "AIPERF_HTTP_X_DYNAMO_SESSION_ID_FROM_CORRELATION_ID": "X-Dynamo-Session-ID",
}
# Each changes the load, unless it has this value.
_FIXED = {
    "AIPERF_DATASET_WEKA_LIVE_ASSISTANT_RESPONSES": False,
    "AIPERF_DATASET_WEKA_SPLIT_FLATTENED_AGENTS": True,
    "AIPERF_DATASET_WEKA_TOOL_SHAPED_MESSAGES": False,
    "AIPERF_DATASET_WEKA_SEAM_MAX_GAP_SECONDS": 3600,
    "AIPERF_DATASET_WEKA_SEAM_MIN_OVERLAP_RATIO": 0.5,
    "AIPERF_DAG_FAIL_FAST": False,
    "AIPERF_HTTP_FORCE_CLOSE": False,
}
_YES, _NO = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off")


class HarnessVariables:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        for name, usual in _FIXED.items():
            value = self._read(name, _switch if isinstance(usual, bool) else number)
            if value not in (None, usual):
                raise InputError(f"{name} would change the load, and cannot be honoured; unset it")
        self.routing_headers = [to for name, to in _ROUTING.items() if self._read(name, _switch)]
        self.scrape_s = self._read("AIPERF_SERVER_METRICS_COLLECTION_INTERVAL", positive(number))
        self.uses_proxy = bool(self._read("AIPERF_HTTP_TRUST_ENV", _switch))

    def _read(self, name: str, kind: Callable[[str], Any]) -> Any:
        text = self._environment.get(name, "").strip()
        try:
            return kind(text) if text else None
        except ArgumentTypeError as error:
            raise InputError(f"the variable {name}: {error}") from None


def _switch(text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise ArgumentTypeError("write true or false")
    return text.lower() in _YES
