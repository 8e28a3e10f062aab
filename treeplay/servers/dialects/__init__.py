"""List the kinds of server. To add one, write a module in this package and add it here."""

from treeplay.servers.dialects.dialect import Dialect
from treeplay.servers.dialects.dynamo import DYNAMO
from treeplay.servers.dialects.llamacpp import LLAMACPP
from treeplay.servers.dialects.routers import SGLANG_ROUTER, SMG
from treeplay.servers.dialects.sglang import SGLANG
from treeplay.servers.dialects.trtllm import TRTLLM
from treeplay.servers.dialects.unknown import UNKNOWN
from treeplay.servers.dialects.vllm import VLLM

# The first dialect that recognises a server describes it.
DIALECTS = [DYNAMO, VLLM, TRTLLM, SGLANG, LLAMACPP, SGLANG_ROUTER, SMG]
KINDS = frozenset(dialect.kind for dialect in DIALECTS)


def dialect_of(kind: str) -> Dialect:
    return next((dialect for dialect in DIALECTS if dialect.kind == kind), UNKNOWN)
