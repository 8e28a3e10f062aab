"""Load the requests that a run's server answered, as columns for a fit."""

from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from treeplay.metrics.run import Run
from treeplay.metrics.table import Floats, Mask
from treeplay.store.folder import REQUESTS, RunFolder
from treeplay.store.record import NS_PER_S

_SAMPLES_PER_INTERVAL = 10


@dataclass(frozen=True)
class ServedRequests:
    """Requests are sorted by their first token. Times count from the start of the window."""

    sent_s: Floats
    first_s: Floats
    ended_s: Floats
    prompt: Floats
    cached: Floats
    from_host: Floats
    output: Floats

    @classmethod
    def of(cls, run: Run) -> Self | None:
        """Load the run's answered requests, or return None if it has no such records."""
        if not (run.path / REQUESTS).is_file():
            return None
        rows = [
            (
                record.sent_ns,
                record.first_output_ns or record.first_token_ns or record.ended_ns,
                record.ended_ns,
                record.prompt_tokens or record.asked_prompt_tokens,
                record.cached_tokens or 0,
                (record.cached_by_tier or {}).get("host", 0),
                record.output_tokens or 0,
            )
            for record in chain.from_iterable(RunFolder(run.path).records())
            if record.outcome == "ok" or record.chunks
        ]
        if not rows:
            return None
        columns = np.array(sorted(rows, key=lambda row: row[1]), float).T
        times_s = columns[:3] / NS_PER_S - run.result.warmup.seconds
        return cls(*times_s, *columns[3:])

    @property
    def new(self) -> Floats:
        return np.maximum(self.prompt - self.cached, 1)

    @property
    def is_unqueued(self) -> Mask:
        """Return which requests overlapped with no other prefill while they waited."""
        previous_first_s = np.append(-np.inf, self.first_s[:-1])
        next_sent_s = np.append(self.sent_s[1:], np.inf)
        return (previous_first_s < self.sent_s) & (next_sent_s > self.first_s)

    def contexts(self, ends_s: Floats) -> tuple[Floats, Floats]:
        """Return each interval's mean context of decoding requests, and its mean longest one."""
        mean, longest = np.zeros((2, len(ends_s)))
        tok_s = self.output / np.maximum(self.ended_s - self.first_s, 1e-9)
        for index in range(len(ends_s)):
            start_s = ends_s[index - 1] if index else ends_s[0] - 1
            at_s = np.linspace(start_s, ends_s[index], _SAMPLES_PER_INTERVAL)[:, None]
            overlaps = (self.first_s < ends_s[index]) & (self.ended_s > start_s)
            since_s = at_s - self.first_s[overlaps]
            is_decoding = (since_s > 0) & (at_s < self.ended_s[overlaps])
            if is_decoding.any():
                tokens = np.where(is_decoding, self.prompt[overlaps] + since_s * tok_s[overlaps], 0)
                mean[index] = tokens.sum() / is_decoding.sum()
                longest[index] = tokens.max(axis=1).sum() / is_decoding.any(axis=1).sum()
        return mean, longest
