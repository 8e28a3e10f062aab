"""This module defines `run.json`, which is written before the first request is sent."""

from typing import Any, Literal

from msgspec import Struct

from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice, join_notices, split_notices
from treeplay.store.state import TraceDigests

SCHEMA_VERSION = 1

SizedBy = Literal[
    "tokenizer", "tokenize route", "probe requests", "estimate", "real text", "block ids"
]


class Versions(Struct):
    version: str  # treeplay's version
    python: str  # Python's version


class MetricsSource(Struct):
    url: str
    role: str | None  # "prefill" or "decode" under PD disaggregation


class ChatTemplate(Struct):
    """This is what treeplay found out about the server's chat template."""

    # true if the template rejects consecutive messages of one role, which treeplay then joins
    alternates: bool = False
    # false if the template has no system role; the system message is then joined to the user's
    has_system: bool = True
    tokens: int | None = None  # the tokens that the template adds to a prompt of one message
    tokens_a_message: float = 0.0  # the tokens that the template adds for each further message


class ServerFacts(Struct, kw_only=True):
    """This is what the server reported about itself."""

    kind: str = "unknown"  # the kind of server, such as "sglang" or "vllm"
    simulated: bool = False  # true if the server was treeplay's simulator
    version: str | None = None  # the server's version; behind a router, the workers' version
    model: str | None = None  # `--model` if the server lists it, or else the first that it lists
    models: list[str] = []  # all models that the server lists
    tokenizer: str | None = None
    # the most prompt plus output tokens per request that the context length and the KV pool allow
    context_tokens: int | None = None
    page_size: int | None = None  # tokens per KV cache page; cache hits are whole pages
    ranks: int | None = None  # DP ranks, summed over all workers
    gpus: int | None = None
    # the KV pool size summed over all ranks; under PD disaggregation, over the prefill ranks
    kv_pool_tokens: int | None = None
    speculative: bool | None = None  # true if the server uses speculative decoding
    # the server's flags under its own names, flattened, with secrets redacted
    flags: dict[str, Any] = {}
    workers: list[str] = []  # the workers behind a router
    metrics_sources: list[MetricsSource] = []  # the addresses from which counters were scraped
    notes: list[str] = []
    note_codes: list[Code] = []  # the code of each entry of `notes`
    env: dict[str, str] | None = None  # the variables from --server-env, with secrets redacted
    is_split: bool = False  # true under prefill/decode (PD) disaggregation
    prefill_ranks: int | None = None  # how many of `ranks` do prefill, under PD disaggregation
    unseen_nodes: int = 0  # nodes that hold ranks but whose counters were not scraped
    # request fields that the server rejected and that were therefore not sent, each with the
    # server's message
    left_out_fields: dict[str, str] = {}
    template: ChatTemplate | None = None
    # KV cache bytes per token on one GPU; under TP, each GPU holds only a part of a token
    kv_bytes_per_token: int | None = None
    # the KV pool size summed over the decode ranks, under PD disaggregation
    decode_pool_tokens: int | None = None
    # true if speculative drafts come from the output of earlier requests
    speculation_remembers: bool = False
    router: str | None = None  # "sglang-router", "smg" or "vllm-router"
    dropped_fields: list[str] = []  # request fields that the router is known not to forward

    def add_notes(self, *notes: Notice) -> None:
        self.note_codes, self.notes = split_notices(
            [*join_notices(self.note_codes, self.notes), *notes]
        )

    @property
    def speculation_was_warm(self) -> bool:
        return Code.SPECULATION_WARM in self.note_codes

    @property
    def kind_and_version(self) -> str:
        """Return the kind and the version for display.

        A router does not report its own version, so the version is labelled as the workers'.
        """
        name = self.router or self.kind
        version = self.version or ""
        if not self.workers:
            return f"{name} {version}".strip()
        worker_kind = "" if self.kind == name else self.kind
        workers = f"{worker_kind} {version}".strip()
        return f"{name} (workers: {workers})" if workers else name


# `traces` and `corpus_digest` are outside `parts`, so that fingerprints stay equal to those of
# earlier releases.
class Workload(Struct):
    """The workload identifies what a run sent, by content and settings and never by path."""

    # a digest of `parts`, equal for runs that send the same load; null if the run never started
    fingerprint: str | None = None
    # the options that affect the workload, with files replaced by digests
    parts: dict[str, Any] = {}
    format: str | None = None  # the format of the trace, or "generated"
    max_context: int | None = None  # the limit in tokens above which traces were left out
    # digests of everything that was read from --trace, including recorded text
    traces: TraceDigests | None = None
    corpus_digest: str | None = None  # a digest of everything that was read from --corpus


class PromptSizing(Struct):
    """This says how the prompts were sized to their token counts."""

    sized_by: SizedBy | None = None  # the method used
    tokenizer: str | None = None
    why_code: Code | None = None
    why: str | None = None  # why no more exact method was used


class Manifest(Struct, kw_only=True):
    schema_version: int  # the version of the file format
    treeplay: Versions
    command: str | None = None  # a command that repeats the run; secrets must be supplied again
    simulated: bool  # true if the server was treeplay's simulator
    labels: dict[str, str]  # the values of --label
    settings: Settings  # the value of every option
    server: ServerFacts
    origin_unix: float  # the Unix time from which all `_ns` times in the run folder count
    workload: Workload
    prompts: PromptSizing
