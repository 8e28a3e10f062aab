"""The kinds of server. To add one, write a file beside these and list it here."""

from treeplay.servers.dialects.dialect import Dialect
from treeplay.servers.dialects.llamacpp import LLAMACPP
from treeplay.servers.dialects.sglang import SGLANG, UNKNOWN
from treeplay.servers.dialects.sglang_router import SGLANG_ROUTER
from treeplay.servers.dialects.vllm import VLLM

# The first that recognises a server describes it.
DIALECTS = [VLLM, SGLANG, LLAMACPP, SGLANG_ROUTER]


def dialect_of(kind: str) -> Dialect:
    return next((dialect for dialect in DIALECTS if dialect.kind == kind), UNKNOWN)
