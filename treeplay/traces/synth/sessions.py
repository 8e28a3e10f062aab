"""Generate sessions of a given shape, as Weka traces. Session k depends on the seed and k alone."""

import itertools
import math
from collections.abc import Iterator
from random import Random

from treeplay.errors import InputError
from treeplay.traces.blocks import IdList, Runs, length, merge
from treeplay.traces.model import JsonObject
from treeplay.traces.synth.shape import MEDIAN, AgentShape, SessionShape, draw, mean_count

# The server adds its chat template to every message, and that must fit in the context too.
USABLE_CONTEXT = 0.9


def sessions(
    shape: SessionShape, seed: int, max_context: int | None, block_size: int
) -> Iterator[JsonObject]:
    """Endless. No request has more than `max_context` tokens, in and out."""
    if max_context and max_context < 4 * block_size:
        raise InputError(
            f"a context of {max_context} tokens is too small for generated sessions; "
            f"they need {4 * block_size} or more"
        )
    spawn_share = shape.subagents_per_request / mean_count(shape.parallel)
    usable = USABLE_CONTEXT * max_context if max_context else math.inf
    for number in itertools.count():
        session = _SessionMaker(shape, Random(f"{seed}:{number}"), usable, block_size)
        yield {
            "id": f"synth-{number}",
            "models": ["model"],
            "block_size": block_size,
            "hash_id_scope": "local",
            **session.root(spawn_share),
        }


class _SessionMaker:
    def __init__(
        self, shape: SessionShape, rng: Random, usable_tokens: float, block_size: int
    ) -> None:
        self.shape, self.rng, self.block_size = shape, rng, block_size
        self.most_output = usable_tokens / 8
        self.most_input = usable_tokens * 7 / 8
        self.next_id = 1
        self.subagents = itertools.count(1)
        self.subagent_system = self.system_ids(shape.subagent)

    def fresh_ids(self, blocks: int) -> Runs:
        self.next_id += blocks
        return ((self.next_id - blocks, blocks),)

    def system_ids(self, agent: AgentShape) -> Runs:
        # At least a block: with no id in common, a compacted prompt would read as another agent.
        tokens = min(draw(agent.system_tokens, self.rng), self.most_input / 4)
        return self.fresh_ids(max(1, int(tokens) // self.block_size))

    def root(self, spawn_share: float) -> JsonObject:
        system = self.system_ids(self.shape.root)
        entries: list[JsonObject] = []
        now_s = 0.0
        for request in self.requests(self.shape.root, system):
            entries.append({"t": now_s, **request})
            now_s = _after(now_s, request["api_time"])
            if self.rng.random() < spawn_share:
                background = self.rng.random() < self.shape.background_share
                count = max(1, round(draw(self.shape.parallel, self.rng)))
                group = [self.subagent(now_s, background) for _ in range(count)]
                entries += group
                now_s = _after(now_s, max(entry["duration_ms"] or 0 for entry in group) / 1000)
            now_s = _after(now_s, draw(self.shape.root.think_s, self.rng))
        return {"system_tokens": length(system) * self.block_size, "requests": entries}

    def subagent(self, start_s: float, background: bool) -> JsonObject:
        requests = []
        now_s = end_s = start_s
        for request in self.requests(self.shape.subagent, self.subagent_system):
            requests.append({"t": now_s, **request})
            end_s = _after(now_s, request["api_time"])
            now_s = _after(end_s, draw(self.shape.subagent.think_s, self.rng))
        return {
            "t": start_s,
            "type": "subagent",
            "agent_id": f"agent-{next(self.subagents)}",
            "subagent_type": "task",
            "status": "async_launched" if background else "completed",
            "duration_ms": None if background else round(1000 * (end_s - start_s)),
            "models": ["model"],
            "system_tokens": length(self.subagent_system) * self.block_size,
            "requests": requests,
        }

    def requests(self, agent: AgentShape, system: Runs) -> Iterator[JsonObject]:
        """One agent's requests, less their times: the prompt grows until it is compacted."""
        rng, least = self.rng, length(system) * self.block_size + 1
        tokens = max(least, round(min(draw(agent.first_tokens, rng), 0.75 * self.most_input)))
        # A session that opens beyond the usual limit runs on a model with a longer context.
        headroom = tokens if tokens > 0.8 * self.shape.compact_at_tokens[MEDIAN] else 0
        limit = self.next_limit(headroom)
        ids = system
        for _ in range(max(1, round(draw(agent.requests, rng)))):
            ids = merge(ids + self.fresh_ids(tokens // self.block_size - length(ids)))
            yield {
                "type": "s",
                "model": "model",
                "in": tokens,
                "out": max(1, round(min(draw(agent.output_tokens, rng), self.most_output))),
                "api_time": max(0.01, round(draw(agent.api_time_s, rng), 2)),
                "hash_ids": IdList(ids),
            }
            grown = tokens + max(1, round(draw(agent.growth_tokens, rng)))
            if tokens > limit or grown > self.most_input:
                grown = round(tokens * draw(self.shape.compact_to_share, rng) / 100)
                ids, limit = system, self.next_limit(headroom)
            elif rng.random() < self.shape.rewrite_share:
                ids = system
            tokens = max(least, grown)

    def next_limit(self, headroom: int) -> float:
        return headroom + draw(self.shape.compact_at_tokens, self.rng)


def _after(time_s: float, delay_s: float) -> float:
    return round(time_s + delay_s, 2)
