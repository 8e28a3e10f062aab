"""This module limits the load that treeplay's own measuring adds to a server's HTTP front end.

SGLang's front end handles every chunk, and can saturate before the GPUs do. On one H100, a running
token count on every stream cost about 11% of output tok/s, and one scrape of a 92 KB metrics page
took 20 ms of CPU. So, for a server whose dialect states its front end's costs:

- Only requests that the end of the run may cut off ask for a running count. A reply that finishes
  is timed and counted without one.
- Scrapes are spaced so that they take a small share of a core, and a smaller one when it is busy.
"""

import math
from collections import deque

from treeplay.replay.schedule.clock import Clock, to_ns
from treeplay.servers.dialects.dialect import FrontEnd
from treeplay.settings import Settings
from treeplay.store.record import NS_PER_S, Record
from treeplay.store.state import Window

_MAX_UNTHROTTLED_STREAMS = 8  # too few to keep the front end busy
_ASSUMED_TPOT_NS = 50_000_000  # used until a reply has been timed
_LATENCY_MARGIN = 1.25
_RECENT_REPLIES = 64
_MIN_SCRAPE_INTERVAL_S = 1.0
_MAX_SCRAPE_INTERVAL_S = 30.0
# These are shares of one core of the front end.
_BUSY_CPU = 0.5
_SCRAPE_CPU = 0.025
_SCRAPE_CPU_WHEN_BUSY = 0.005


class OverheadThrottle:
    def __init__(
        self, clock: Clock, settings: Settings, window: Window, costs: FrontEnd | None
    ) -> None:
        self._clock = clock
        self._settings = settings
        self._window = window
        self._costs = costs
        self._latencies_ns: deque[tuple[int, float]] = deque(maxlen=_RECENT_REPLIES)  # TTFT, TPOT
        self._cpu_s = 0.0  # the front end's estimated CPU time since the last scrape
        self._cpu_since_ns = clock.now_ns()

    def wants_running_usage(self, record: Record, in_flight: int) -> bool:
        """Return whether this request should ask for a token count in every chunk."""
        streams = max(in_flight, self._settings.conc or 0)
        if self._costs is None or streams <= _MAX_UNTHROTTLED_STREAMS:
            return True
        if record.phase != "measure" or self._window.end_ns is None:
            return False
        recent_ns = self._latencies_ns or [(0, _ASSUMED_TPOT_NS)]
        ttfts_ns, tpots_ns = zip(*recent_ns, strict=True)
        mean_ttft_ns: float = sum(ttfts_ns) / len(recent_ns)
        mean_tpot_ns: float = sum(tpots_ns) / len(recent_ns)
        latency_ns = mean_ttft_ns + record.asked_output_tokens * mean_tpot_ns
        expected_end_ns = record.sent_ns + _LATENCY_MARGIN * latency_ns
        return expected_end_ns > self._window.end_ns + to_ns(self._settings.grace)

    def on_sent(self, record: Record) -> None:
        if self._costs:
            self._cpu_s += record.asked_prompt_tokens * self._costs.prompt_token_s

    def on_chunks(self, chunks: int) -> None:
        if self._costs:
            self._cpu_s += chunks * self._costs.chunk_s

    def on_ended(self, record: Record) -> None:
        if record.timed_tokens and record.timed_from_ns and record.last_output_ns:
            tpot_ns = (record.last_output_ns - record.timed_from_ns) / record.timed_tokens
            self._latencies_ns.append((record.timed_from_ns - record.sent_ns, tpot_ns))

    def scrape_interval_s(self, page_bytes: int) -> float:
        """Return the time from this scrape to the next, for a metrics page of this size."""
        costs, now_ns = self._costs, self._clock.now_ns()
        if self._settings.scrape_interval:
            return self._settings.scrape_interval
        if costs is None:
            return _MIN_SCRAPE_INTERVAL_S
        cpu_share = self._cpu_s * NS_PER_S / max(now_ns - self._cpu_since_ns, 1)
        self._cpu_s = 0.0
        self._cpu_since_ns = now_ns
        scrape_cpu = _SCRAPE_CPU_WHEN_BUSY if cpu_share > _BUSY_CPU else _SCRAPE_CPU
        interval_s = page_bytes * costs.page_byte_s / scrape_cpu
        if interval_s > costs.cpu_step_s / 2:
            # The front end publishes its CPU time periodically. Scraping at a multiple of that
            # period gives exact readings.
            interval_s = math.ceil(interval_s / costs.cpu_step_s) * costs.cpu_step_s
        return min(max(interval_s, _MIN_SCRAPE_INTERVAL_S), _MAX_SCRAPE_INTERVAL_S)
