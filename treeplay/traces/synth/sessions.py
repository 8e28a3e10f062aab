"""This module generates sessions of a given shape, in the Weka format.

Session k depends only on the seed and on k. The root agent's prompt grows until it is compacted,
and each of its requests may spawn one group of subagents. Every quantity is drawn independently, so
no session is slow or verbose throughout, as a real one can be.
"""

import itertools
import math
from collections.abc import Iterator
from random import Random

from treeplay.errors import InputError
from treeplay.traces.blocks import IdList, IdRanges, length, merge
from treeplay.traces.model import JsonObject
from treeplay.traces.synth.shape import MEDIAN, AgentShape, SessionShape, draw, mean_count

# The server adds its chat template to every message, and that must fit in the context too.
USABLE_CONTEXT = 0.9


def generate_sessions(
    shape: SessionShape, seed: int, max_context: int | None, block_size: int
) -> Iterator[JsonObject]:
    """Yield sessions endlessly. Each request's prompt and output together fit in `max_context`."""
    if max_context and max_context < 4 * block_size:
        raise InputError(
            f"a context of {max_context} tokens is too small for generated sessions; "
            f"they need {4 * block_size} or more"
        )
    spawn_probability = shape.subagents_per_request / mean_count(shape.parallel)
    usable_tokens = USABLE_CONTEXT * max_context if max_context else math.inf
    for number in itertools.count():
        session = _SessionMaker(shape, Random(f"{seed}:{number}"), usable_tokens, block_size)
        yield {
            "id": f"synth-{number}",
            "models": ["model"],
            "block_size": block_size,
            "hash_id_scope": "local",
            **session.root(spawn_probability),
        }


class _SessionMaker:
    def __init__(
        self, shape: SessionShape, rng: Random, usable_tokens: float, block_size: int
    ) -> None:
        self.shape, self.rng, self.block_size = shape, rng, block_size
        self.max_output_tokens = usable_tokens / 8
        self.max_input_tokens = usable_tokens * 7 / 8
        self.next_id = 1
        self.subagent_numbers = itertools.count(1)
        self.subagent_system = self.system_ids(shape.subagent)

    def fresh_ids(self, blocks: int) -> IdRanges:
        self.next_id += blocks
        return ((self.next_id - blocks, blocks),)

    def system_ids(self, agent: AgentShape) -> IdRanges:
        # The system prompt needs at least one block. Without an id in common, a compacted prompt
        # would be read back as another agent's.
        tokens = min(draw(agent.system_tokens, self.rng), self.max_input_tokens / 4)
        return self.fresh_ids(max(1, int(tokens) // self.block_size))

    def root(self, spawn_probability: float) -> JsonObject:
        system = self.system_ids(self.shape.root)
        entries: list[JsonObject] = []
        now_s = 0.0
        for request in self.requests(self.shape.root, system):
            entries.append({"t": now_s, **request})
            now_s = _after(now_s, request["api_time"])
            if self.rng.random() < spawn_probability:
                is_background = self.rng.random() < self.shape.background_share
                count = max(1, round(draw(self.shape.parallel, self.rng)))
                group = [self.subagent(now_s, is_background) for _ in range(count)]
                entries += group
                now_s = _after(now_s, max(entry["duration_ms"] or 0 for entry in group) / 1000)
            now_s = _after(now_s, draw(self.shape.root.think_s, self.rng))
        return {"system_tokens": length(system) * self.block_size, "requests": entries}

    def subagent(self, start_s: float, is_background: bool) -> JsonObject:
        requests = []
        now_s = end_s = start_s
        for request in self.requests(self.shape.subagent, self.subagent_system):
            requests.append({"t": now_s, **request})
            end_s = _after(now_s, request["api_time"])
            now_s = _after(end_s, draw(self.shape.subagent.think_s, self.rng))
        return {
            "t": start_s,
            "type": "subagent",
            "agent_id": f"agent-{next(self.subagent_numbers)}",
            "subagent_type": "task",
            "status": "async_launched" if is_background else "completed",
            "duration_ms": None if is_background else round(1000 * (end_s - start_s)),
            "models": ["model"],
            "system_tokens": length(self.subagent_system) * self.block_size,
            "requests": requests,
        }

    def requests(self, agent: AgentShape, system: IdRanges) -> Iterator[JsonObject]:
        """Yield one agent's requests without their start times."""
        rng = self.rng
        min_tokens = length(system) * self.block_size + 1
        tokens = max(
            min_tokens, round(min(draw(agent.first_tokens, rng), 0.75 * self.max_input_tokens))
        )
        # A session whose first prompt is near the usual compaction limit, or above it, is taken to
        # run on a model with a longer context.
        headroom = tokens if tokens > 0.8 * self.shape.compact_at_tokens[MEDIAN] else 0
        compact_at_tokens = self.draw_compaction_limit(headroom)
        ids = system
        for _ in range(max(1, round(draw(agent.requests, rng)))):
            ids = merge(ids + self.fresh_ids(tokens // self.block_size - length(ids)))
            yield {
                "type": "s",
                "model": "model",
                "in": tokens,
                "out": max(1, round(min(draw(agent.output_tokens, rng), self.max_output_tokens))),
                "api_time": max(0.01, round(draw(agent.api_time_s, rng), 2)),
                "hash_ids": IdList(ids),
            }
            next_tokens = tokens + max(1, round(draw(agent.growth_tokens, rng)))
            if tokens > compact_at_tokens or next_tokens > self.max_input_tokens:
                next_tokens = round(tokens * draw(self.shape.compact_to_share, rng) / 100)
                ids = system
                compact_at_tokens = self.draw_compaction_limit(headroom)
            elif rng.random() < self.shape.rewrite_share:
                ids = system
            tokens = max(min_tokens, next_tokens)

    def draw_compaction_limit(self, headroom: int) -> float:
        return headroom + draw(self.shape.compact_at_tokens, self.rng)


def _after(time_s: float, delay_s: float) -> float:
    return round(time_s + delay_s, 2)
