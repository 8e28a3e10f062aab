"""Choose which requests fail, and how."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

FAULT_KINDS = {
    "http503": "the reply has status 503",
    "http500": "the reply has status 500",
    "hangup": "the connection closes before any reply",
    "error": "half the output is sent, and then an error event inside the 200 reply",
    "cut": "half the output is sent, and then the body ends",
    "drop": "half the output is sent, and then the connection closes",
    "stall": "half the output is sent, and then the stream stays open and silent",
    "abort": "half the output is sent, with finish_reason abort",
    "clip": "half the output is sent, with finish_reason length",
    "no_usage": "the whole output is sent, with no usage",
    "malformed": "the whole output is sent, with one event that is not JSON",
    "restart": "requests in flight are dropped, and caches and counters are reset",
    "death": "the process exits at once",
}
MID_STREAM_FAULTS = ("error", "cut", "drop", "stall", "abort")


@dataclass(frozen=True, slots=True)
class Fault:
    """A fault hits a share of the requests in a span of time.

    Times count from the first chat or completion request.
    """

    kind: str
    share: float | None = None  # None means every request in the span
    start_s: float = 0.0
    end_s: float = math.inf

    @property
    def happens_once(self) -> bool:
        """Return whether the fault happens once at `start_s`, even if no request arrives then."""
        return self.share is None and self.kind in ("restart", "death")


class FaultPlan:
    """A plan draws one random number for each request.

    So a seed fixes which requests fail, by their order of arrival.
    """

    def __init__(self, faults: Sequence[Fault], seed: int) -> None:
        self.timed = [fault for fault in faults if fault.happens_once]
        self._drawn = [fault for fault in faults if not fault.happens_once]
        self._random = random.Random(f"{seed}/faults")

    def draw(self, elapsed_s: float) -> str | None:
        chance = self._random.random()
        for fault in self._drawn:
            if fault.start_s <= elapsed_s < fault.end_s:
                chance -= 1 if fault.share is None else fault.share
                if chance < 0:
                    return fault.kind
        return None
