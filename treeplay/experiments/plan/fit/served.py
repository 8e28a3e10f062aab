"""The requests that a run's server answered, as a fit needs them."""

from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from treeplay.metrics.run import Run
from treeplay.metrics.table import Floats, Mask
from treeplay.store.folder import REQUESTS, RunFolder
from treeplay.store.record import NS_PER_S

_LOOKS_AN_INTERVAL = 10


@dataclass(frozen=True)
class Served:
    """In the order of their first tokens. Times count from the start of the window."""

    sent_s: Floats
    first_s: Floats
    ended_s: Floats
    prompt: Floats
    cached: Floats
    from_host: Floats
    output: Floats

    @classmethod
    def of(cls, run: Run) -> Self | None:
        """None if only the result was kept."""
        if not (run.path / REQUESTS).is_file():
            return None
        rows = [
            (
                *(r.sent_ns, r.first_output_ns or r.first_token_ns or r.ended_ns, r.ended_ns),
                r.prompt_tokens or r.asked_prompt_tokens,
                r.cached_tokens or 0,
                (r.cached_by_tier or {}).get("host", 0),
                r.output_tokens or 0,
            )
            for r in chain.from_iterable(RunFolder(run.path).records())
            if r.outcome == "ok" or r.chunks
        ]
        if not rows:
            return None
        columns = np.array(sorted(rows, key=lambda row: row[1]), float).T
        return cls(*(columns[:3] / NS_PER_S - run.result.warmup.seconds), *columns[3:])

    @property
    def new(self) -> Floats:
        return np.maximum(self.prompt - self.cached, 1)

    @property
    def waited_for_none(self) -> Mask:
        """No other first token came during its wait, so no other prefill was ahead of it."""
        is_clear = np.append(-np.inf, self.first_s[:-1]) < self.sent_s
        return is_clear & (np.append(self.sent_s[1:], np.inf) > self.first_s)

    def contexts(self, ends_s: Floats) -> tuple[Floats, Floats]:
        """For each interval, the mean context of those that decode, and the mean longest one."""
        mean, longest = np.zeros((2, len(ends_s)))
        pace = self.output / np.maximum(self.ended_s - self.first_s, 1e-9)
        for place in range(len(ends_s)):
            start_s = ends_s[place - 1] if place else ends_s[0] - 1
            at_s = np.linspace(start_s, ends_s[place], _LOOKS_AN_INTERVAL)[:, None]
            near = (self.first_s < ends_s[place]) & (self.ended_s > start_s)
            since_s = at_s - self.first_s[near]
            is_decoding = (since_s > 0) & (at_s < self.ended_s[near])
            if is_decoding.any():
                tokens = is_decoding * (self.prompt[near] + since_s * pace[near])
                mean[place] = tokens.sum() / is_decoding.sum()
                longest[place] = tokens.max(axis=1).sum() / is_decoding.any(axis=1).sum()
        return mean, longest
