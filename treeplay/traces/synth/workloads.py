"""Load with no trace file: endless streams of session trees, fixed by a seed."""

import itertools
from collections.abc import Iterator
from random import Random

from treeplay.traces.formats import weka
from treeplay.traces.model import DEFAULT_BLOCK_SIZE, Agent, Request, Tree
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.synth import sessions as synth
from treeplay.traces.synth.adjust import Adjustments, adjusted
from treeplay.traces.synth.shape import CODING_AGENTS


def agentic_trees(seed: int, max_context: int | None, options: ReadOptions) -> Iterator[Tree]:
    """Coding-agent sessions with subagents; the same that `treeplay synth` writes."""
    block_size = options.block_size or DEFAULT_BLOCK_SIZE
    shape = adjusted(CODING_AGENTS, Adjustments(max_context=max_context))
    values = synth.sessions(shape, seed, max_context, block_size)
    return (weka.from_value(value, "--workload agentic", options) for value in values)


def fixed_trees(
    seed: int, input_tokens: int, output_tokens: int, range_ratio: float
) -> Iterator[Tree]:
    """Single requests that share nothing. As in InferenceX, a length is uniform from
    `range_ratio` times the given one up to the given one."""
    rng = Random(seed)
    agents = [Agent("root")]
    least_input = max(1, int(input_tokens * range_ratio))
    least_output = max(1, int(output_tokens * range_ratio))
    for number in itertools.count():
        tokens = rng.randint(least_input, input_tokens)
        blocks = tokens // DEFAULT_BLOCK_SIZE
        request = Request(
            agent=0,
            recorded_s=0.0,
            input_tokens=tokens,
            output_tokens=rng.randint(least_output, output_tokens),
            blocks=((0, blocks),) if blocks else (),  # ids are local, so each tree has its own text
            recorded_blocks=blocks,
        )
        yield Tree(f"fixed-{number}", "--workload", DEFAULT_BLOCK_SIZE, agents, [request])
