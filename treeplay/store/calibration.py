"""`calibration.json`: the server's speed while its batch is held still.

Every cell is timed in each pass. A figure is the median of its repeats, and a null among the
repeats is one that could not be timed.
"""

from typing import Literal

from msgspec import Struct, field

from treeplay.store.answer import Answer
from treeplay.store.codes import Cell, Code, Notice, apart, joined

Repeats = list[float | None]
StepsFrom = Literal["replies", "tokens", "chunks"]


class StepCell(Struct, kw_only=True):
    batch: int  # requests at once, over all ranks
    context: int  # prompt tokens of each; their mean, for the trace's own prompts
    is_of_trace: bool = False
    output_tokens: int  # asked of each
    step_ms: float | None  # null if the streams do not tell steps from tokens
    token_ms: float
    accept_length: float | None
    steps_from: StepsFrom | None  # the replies' count, one for each token, or one for each chunk
    spread: float  # the standard deviation of the repeats, as a share
    server_step_ms: float | None  # by the server's own timing, where it gives that
    limited_by: Literal["front end", "client"] | None  # the figures are then not those of the GPUs
    token_repeats_ms: Repeats
    step_repeats_ms: Repeats

    @property
    def code(self) -> Cell:
        return Cell.of_step(self.batch, self.context, self.is_of_trace)


class PrefillCell(Struct, kw_only=True):
    cached: int  # prompt tokens that were sent before
    new: int
    ttft_ms: float
    resent_ms: float  # TTFT of the same prompt, sent again: all but the prefill itself
    hit: float | None  # of the prompt that was sent again
    prefill_ms: float | None  # the difference; null if the server did not reuse the prompt
    tok_s: float | None  # new tokens over that time, if it is most of the TTFT
    spread: float  # the standard deviation of the TTFTs, as a share
    ttft_repeats_ms: Repeats
    resent_repeats_ms: Repeats

    @property
    def code(self) -> Cell:
        return Cell.of_prefill(self.cached, self.new)


class Calibration(Answer, kw_only=True):
    schema_version: int
    seconds: float = 0.0
    passes: int = 0
    ranks: int = 1  # that decode; every batch is a multiple, unless --conc is smaller
    is_pinned: bool = False  # each request named its rank; if not, the server spread them
    batch_limit: int | None = None  # the most requests that it ran at once, if fewer than asked
    trace_step: StepCell | None = None  # a batch of the trace's own prompts
    steps: list[StepCell] = field(default_factory=list)  # batches of fixed sizes
    prefills: list[PrefillCell] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # titles of cells whose requests failed
    failed_cells: list[Cell] = field(default_factory=list)  # one for each
    problem_code: Code | None = None
    problem: str | None = None  # why it cannot be used
    notes: list[str] = field(default_factory=list)
    note_codes: list[Code] = field(default_factory=list)  # one for each

    @property
    def all_steps(self) -> list[StepCell]:
        return [self.trace_step, *self.steps] if self.trace_step else self.steps

    def add_notes(self, *notes: Notice) -> None:
        self.note_codes, self.notes = apart([*joined(self.note_codes, self.notes), *notes])
