"""This module defines `calibration.json`, which holds the server's speed at fixed batch sizes.

A calibration is a set of microbenchmarks, each of which is timed in every pass. A figure is the
median of its repeats.
"""

from typing import Literal

from msgspec import Struct, field

from treeplay.store.codes import Code, MicrobenchmarkId, Notice, join_notices, split_notices
from treeplay.store.encoding import JsonOutput

Repeats = list[float | None]
StepsFrom = Literal["replies", "tokens", "chunks"]


class StepMicrobenchmark(Struct, kw_only=True):
    """This microbenchmark times the decode step at one batch size and context length.

    Each time is the median of its repeats.
    """

    batch: int  # concurrent requests, summed over all DP ranks
    context: int  # prompt tokens per request; the mean if `is_of_trace`
    is_of_trace: bool = False  # true if the prompts come from the trace
    output_tokens: int  # output tokens requested per request
    # the decode step time; null if the streams do not show how many steps the tokens took
    step_ms: float | None
    token_ms: float  # the time per output token of one request
    accept_length: float | None  # output tokens per decode step
    # how steps were counted: from the verify steps in the `replies`, as one per token, or as one
    # per chunk
    steps_from: StepsFrom | None
    spread: float  # the standard deviation of the repeats, as a fraction of their value
    server_step_ms: float | None  # the step time as the server measured it, if it reports one
    # what could not keep up with the decode steps, if anything; the times then do not measure the
    # GPUs
    limited_by: Literal["front end", "client"] | None
    token_repeats_ms: Repeats  # `token_ms` of each repeat; null if it was not timed
    step_repeats_ms: Repeats  # `step_ms` of each repeat; null if it was not timed

    @property
    def id(self) -> MicrobenchmarkId:
        return MicrobenchmarkId.of_step(self.batch, self.context, self.is_of_trace)


class PrefillMicrobenchmark(Struct, kw_only=True):
    """This microbenchmark times the prefill of one prompt.

    The prompt is sent twice, and is cached the second time. Each time is the median of its repeats.
    """

    cached: int  # prompt tokens that were in the prefix cache beforehand
    new: int  # prompt tokens that the server had to compute
    ttft_ms: float  # TTFT of the first sending
    resent_ms: float  # TTFT of the second sending, which includes everything but the prefill
    hit: float | None  # the prefix hit rate of the second sending
    # `ttft_ms` minus `resent_ms`; null if the second sending missed the cache
    prefill_ms: float | None
    # `new` tokens per second of `prefill_ms`; null unless that is most of the TTFT
    tok_s: float | None
    spread: float  # the standard deviation of the TTFTs, as a fraction of their value
    ttft_repeats_ms: Repeats  # `ttft_ms` of each repeat; null if it was not timed
    resent_repeats_ms: Repeats  # `resent_ms` of each repeat; null if it was not timed

    @property
    def id(self) -> MicrobenchmarkId:
        return MicrobenchmarkId.of_prefill(self.cached, self.new)


class Calibration(JsonOutput, kw_only=True):
    """A calibration measures the server's speed with microbenchmarks at fixed batch sizes."""

    schema_version: int  # the version of the file format
    seconds: float = 0.0  # how long the calibration took
    passes: int = 0  # how many times the set of microbenchmarks was run
    # DP ranks that decode; every batch size is a multiple of this, unless --conc is smaller
    ranks: int = 1
    is_pinned: bool = False  # true if each request named its DP rank, false if the server chose
    # the largest batch that the server ran at once, if smaller than the one requested
    batch_limit: int | None = None
    # the decode microbenchmark on the trace's own prompts
    trace_step: StepMicrobenchmark | None = None
    # the decode microbenchmarks of fixed sizes
    steps: list[StepMicrobenchmark] = field(default_factory=list)
    prefills: list[PrefillMicrobenchmark] = field(default_factory=list)
    # the titles of the microbenchmarks whose requests failed
    failed: list[str] = field(default_factory=list)
    # the identity of each entry of `failed`
    failed_cells: list[MicrobenchmarkId] = field(default_factory=list)
    problem_code: Code | None = None
    problem: str | None = None  # why the calibration cannot be used
    notes: list[str] = field(default_factory=list)
    note_codes: list[Code] = field(default_factory=list)  # the code of each entry of `notes`

    @property
    def all_steps(self) -> list[StepMicrobenchmark]:
        return [self.trace_step, *self.steps] if self.trace_step else self.steps

    def add_notes(self, *notes: Notice) -> None:
        self.note_codes, self.notes = split_notices(
            [*join_notices(self.note_codes, self.notes), *notes]
        )
