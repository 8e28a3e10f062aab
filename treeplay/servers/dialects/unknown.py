"""Treat any other server or gateway as a plain OpenAI-compatible one."""

from treeplay.servers.dialects.dialect import Dialect
from treeplay.servers.dialects.sglang import SGLANG

_NAME_THE_BACKENDS = "if it is a gateway, name the servers behind it with --metrics-url"

# SGLang may run behind a gateway, so SGLang's request fields and routes are tried.
UNKNOWN = Dialect(
    kind="unknown",
    title="the server",
    request_fields=SGLANG.request_fields,
    flush_route=SGLANG.flush_route,
    flush_remedies={**SGLANG.flush_remedies, 404: _NAME_THE_BACKENDS},
    hit_hint=_NAME_THE_BACKENDS,
    tier_hint=_NAME_THE_BACKENDS,
    speculation_hint=_NAME_THE_BACKENDS,
)
