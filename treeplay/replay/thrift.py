"""Keeps treeplay's own questions from loading a server whose HTTP process can be its limit.

docs/measurements.md has what a running count and a reading of the counters cost SGLang.
"""

import math
from collections import deque

from treeplay.replay.schedule.clock import Clock, to_ns
from treeplay.servers.dialects.dialect import FrontEnd
from treeplay.settings import Settings
from treeplay.store.record import NS_PER_S, Record
from treeplay.store.state import Window

_FEW_STREAMS = 8  # these cannot keep the process busy
_ASSUMED_TOKEN_NS = 50_000_000
_MARGIN = 1.25
_RECENT_REPLIES = 64
_USUAL_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0
_BUSY_CPU = 0.5
_SPARE_CPU, _SPARE_CPU_WHEN_BUSY = 0.025, 0.005


class Thrift:
    def __init__(
        self, clock: Clock, settings: Settings, window: Window, costs: FrontEnd | None
    ) -> None:
        self._clock, self._settings, self._window, self._costs = clock, settings, window, costs
        self._paces_ns: deque[tuple[int, float]] = deque(maxlen=_RECENT_REPLIES)  # TTFT, TPOT
        self._cost_s = 0.0
        self._cost_since_ns = clock.now_ns()

    def wants_running_usage(self, record: Record, in_flight: int) -> bool:
        """A reply that ends is timed and counted without it, so it is for those that may not."""
        if self._costs is None or max(in_flight, self._settings.conc or 0) <= _FEW_STREAMS:
            return True
        if record.phase != "measure" or self._window.end_ns is None:
            return False
        paces_ns = self._paces_ns or [(0, _ASSUMED_TOKEN_NS)]
        first_ns, token_ns = (sum(each) / len(paces_ns) for each in zip(*paces_ns, strict=True))
        ends_ns = record.sent_ns + _MARGIN * (first_ns + record.asked_output_tokens * token_ns)
        return ends_ns > self._window.end_ns + to_ns(self._settings.grace)

    def note_sent(self, record: Record) -> None:
        if self._costs:
            self._cost_s += record.asked_prompt_tokens * self._costs.prompt_token_s

    def note_chunks(self, chunks: int) -> None:
        if self._costs:
            self._cost_s += chunks * self._costs.chunk_s

    def note_ended(self, record: Record) -> None:
        if record.timed_tokens and record.timed_from_ns and record.last_output_ns:
            token_ns = (record.last_output_ns - record.timed_from_ns) / record.timed_tokens
            self._paces_ns.append((record.timed_from_ns - record.sent_ns, token_ns))

    def scrape_pause_s(self, page_bytes: int) -> float:
        """From one reading of the counters to the next."""
        costs, now_ns = self._costs, self._clock.now_ns()
        if self._settings.scrape_interval or costs is None:
            return self._settings.scrape_interval or _USUAL_PAUSE_S
        cpu = self._cost_s * NS_PER_S / max(now_ns - self._cost_since_ns, 1)
        self._cost_s, self._cost_since_ns = 0.0, now_ns
        spare_cpu = _SPARE_CPU_WHEN_BUSY if cpu > _BUSY_CPU else _SPARE_CPU
        pause_s = page_bytes * costs.page_byte_s / spare_cpu
        if pause_s > costs.cpu_step_s / 2:  # in whole steps, its CPU time reads exactly
            pause_s = math.ceil(pause_s / costs.cpu_step_s) * costs.cpu_step_s
        return min(max(pause_s, _USUAL_PAUSE_S), _LONGEST_PAUSE_S)
