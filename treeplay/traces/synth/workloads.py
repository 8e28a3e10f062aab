"""This module provides the built-in workloads: endless streams of trees that a seed determines."""

import itertools
from collections.abc import Iterator
from random import Random

from treeplay.traces.formats.benchmarks import weka
from treeplay.traces.model import DEFAULT_BLOCK_SIZE, Agent, Request, Tree
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.synth.adjust import Adjustments, adjust_shape
from treeplay.traces.synth.sessions import generate_sessions
from treeplay.traces.synth.shape import CODING_AGENTS


def agentic_trees(seed: int, max_context: int | None, options: ReadOptions) -> Iterator[Tree]:
    """Yield coding-agent sessions with subagents, the same ones that `treeplay synth` writes."""
    block_size = options.block_size or DEFAULT_BLOCK_SIZE
    shape = adjust_shape(CODING_AGENTS, Adjustments(max_context=max_context))
    values = generate_sessions(shape, seed, max_context, block_size)
    return (weka.from_value(value, "--workload agentic", options) for value in values)


def fixed_trees(
    seed: int, input_tokens: int, output_tokens: int, range_ratio: float
) -> Iterator[Tree]:
    """Yield single requests that share no prefix.

    As in InferenceX, each length is drawn uniformly between `range_ratio` times the given length
    and the given length.
    """
    rng = Random(seed)
    agents = [Agent("root")]
    min_input_tokens = max(1, int(input_tokens * range_ratio))
    min_output_tokens = max(1, int(output_tokens * range_ratio))
    for number in itertools.count():
        tokens = rng.randint(min_input_tokens, input_tokens)
        blocks = tokens // DEFAULT_BLOCK_SIZE
        request = Request(
            agent=0,
            recorded_s=0.0,
            input_tokens=tokens,
            output_tokens=rng.randint(min_output_tokens, output_tokens),
            # The ids are local to the tree, so each tree gets different text.
            blocks=((0, blocks),) if blocks else (),
            recorded_blocks=blocks,
        )
        yield Tree(f"fixed-{number}", "--workload", DEFAULT_BLOCK_SIZE, agents, [request])
