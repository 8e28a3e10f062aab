"""This worker sends nothing, and reports a steady stream for each job. See coordinator.py."""

import os
import random
import time
from array import array

import uvloop

from treeplay.replay.send import worker
from treeplay.replay.send.chunk_buckets import bucket_by_second
from treeplay.replay.send.messages import CancelAll, Ending, Job, Ping, Progress

STEP_NS = 20_000_000
_SPREAD_GAPS = dict.fromkeys(range(1100, 1400), 1)  # from 5 to 56 ms


class _Stream:
    def __init__(self, owner: "Pretender", job: Job, is_first: bool) -> None:
        self.owner, self.job, self.chunks = owner, job, 0
        self.sent_ns = time.monotonic_ns() - job.origin_ns
        # The first requests all start together, and are cut short so that they end apart.
        self.length = random.randint(1, job.output_tokens) if is_first else job.output_tokens
        self.wait(owner._client.check_every_s * random.random())

    def wait(self, most_s: float) -> None:
        left_s = (self.length - self.chunks) * STEP_NS / 1e9
        self.alarm = self.owner._loop.call_later(min(most_s, left_s), self.report)

    def report(self, is_cancelled: bool = False) -> None:
        owner, window = self.owner, self.owner._client.window
        now_ns = time.monotonic_ns() - self.job.origin_ns
        chunks = min((now_ns - self.sent_ns) // STEP_NS, self.length)
        first_ns = self.sent_ns + (self.chunks + 1) * STEP_NS
        times_ns = range(first_ns, self.sent_ns + chunks * STEP_NS + 1, STEP_NS)
        weights, self.chunks = [1] * len(times_ns), chunks
        progress = Progress(self.job.id, self.sent_ns, 5 * chunks, 1024, chunks, 0, len(weights))
        progress.first_chunk_ns, progress.chunk_buckets = (
            first_ns,
            bucket_by_second(window, times_ns, weights),
        )
        if window.start_ns is None:
            progress.raw_chunks = array("q", times_ns).tobytes(), array("q", weights).tobytes()
        if chunks < self.length and not is_cancelled:
            owner.channel.queue(progress)
            return self.wait(owner._client.check_every_s)
        self.alarm.cancel()
        owner.streams.remove(self)
        owner.free_lanes += 1
        outcome = "cancelled" if is_cancelled else "ok"
        owner.channel.send(Ending(progress, now_ns, outcome, None, None, 200, "length"))


class Pretender(worker.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.streams: set[_Stream] = set()
        self.free_lanes = 0

    def _on_message(self, message) -> None:
        if isinstance(message, Job):
            is_first, self.free_lanes = not self.free_lanes, max(self.free_lanes - 1, 0)
            return self.streams.add(_Stream(self, message, is_first))
        if isinstance(message, CancelAll):
            for stream in list(self.streams):
                stream.report(is_cancelled=True)
        if isinstance(message, Ping):
            self._client.chunk_gaps.update(_SPREAD_GAPS)
        super()._on_message(message)


if __name__ == "__main__":
    os.nice(10)  # real ones would have cores of their own, and not take the coordinator's
    worker.Worker = Pretender
    uvloop.run(worker.serve())
