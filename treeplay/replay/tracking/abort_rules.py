"""This module watches requests as they end, and decides when a run must be aborted.

A run is aborted when the server goes silent, when it rejects the API key, when every request has
failed for a while, or when `--fail-fast` applies. A context overflow never counts toward the
failure limits: the prompt caused it, and the reply shows that the server is alive.
"""

from collections import Counter

from treeplay.replay.schedule.clock import Clock, to_ns
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.record import NS_PER_S, Record
from treeplay.wire.reply import OVERFLOW

# A server counts as dead once this many requests in a row have failed, over at least this long.
_MIN_FAILURES = 10
_DEAD_AFTER_NS = 15 * NS_PER_S


class AbortRules:
    def __init__(self, clock: Clock, settings: Settings) -> None:
        self.last_failure: Record | None = None
        self.failures_in_a_row = 0
        self.silence_ns = 0  # how long requests have been in flight with no token on any of them
        self.longest_silence_ns = 0
        self._clock = clock
        self._settings = settings
        self._measured_outcomes: Counter[str] = Counter()
        self._http_statuses: set[int | None] = set()
        self._failing_since_ns = 0
        self._silent_since_ns = 0
        self._warmup_failure: Record | None = None

    @property
    def is_key_rejected(self) -> bool:
        return bool(self._http_statuses) and self._http_statuses <= {401, 403}

    def on_first_in_flight(self) -> None:
        """Restart the server's silence, because time with no request in flight does not count."""
        self._silent_since_ns = self._clock.now_ns()

    def on_output(self, record: Record) -> None:
        output_ns = record.last_output_ns or record.last_token_ns or 0
        self._silent_since_ns = max(self._silent_since_ns, output_ns)
        self.failures_in_a_row = 0

    def on_ended(self, record: Record) -> None:
        if record.outcome == "cancelled":
            return
        self._http_statuses.add(record.http_status)
        if record.phase == "measure" and record.cause != OVERFLOW:
            self._measured_outcomes[record.outcome] += 1
        if record.outcome == "ok":
            self.failures_in_a_row = 0
            self._silent_since_ns = max(self._silent_since_ns, record.ended_ns)
            return
        self.last_failure = record
        if record.cause == OVERFLOW:
            return
        if not self.failures_in_a_row:
            self._failing_since_ns = record.ended_ns
        self.failures_in_a_row += 1
        if record.phase != "measure" and record.agent == 0:
            self._warmup_failure = record

    def reason_to_abort(self, oldest_sent_ns: int | None) -> Notice | None:
        """Update the length of the silence, and return why the run must end now, if it must.

        `oldest_sent_ns` is when the oldest request in flight was sent, or None if there is none.
        """
        settings, now_ns = self._settings, self._clock.now_ns()
        self.silence_ns = 0 if oldest_sent_ns is None else now_ns - self._silent_since_ns
        self.longest_silence_ns = max(self.longest_silence_ns, self.silence_ns)
        if settings.stall_timeout and self.silence_ns > to_ns(settings.stall_timeout):
            return Notice(
                Code.SERVER_STALLED,
                f"the server went silent: no token on any request for {settings.stall_timeout:g} s "
                "(--stall-timeout)",
            )
        failure = self.last_failure
        if failure is None:
            return None
        detail = f"{failure.cause}: {failure.message}"
        if self.is_key_rejected:
            return Notice(
                Code.KEY_REFUSED, f"the server rejects the API key ({detail}); check --api-key"
            )
        # A server that rejects new requests while it still works on an older one, such as a long
        # prefill, is overloaded rather than dead. That is worth measuring.
        is_still_working = oldest_sent_ns is not None and oldest_sent_ns < self._failing_since_ns
        has_failed_long = now_ns - self._failing_since_ns > _DEAD_AFTER_NS
        if self.failures_in_a_row >= _MIN_FAILURES and has_failed_long and not is_still_working:
            return Notice(
                Code.REQUESTS_FAILED,
                f"the last {self.failures_in_a_row} requests all failed ({detail})",
            )
        return self._reason_to_fail_fast() if settings.fail_fast else None

    def _reason_to_fail_fast(self) -> Notice | None:
        if failure := self._warmup_failure:
            return Notice(
                Code.WARMUP_FAILED,
                f"a root request failed in warm-up ({failure.cause}: {failure.message})",
            )
        failed = self._measured_outcomes["failed"]
        ended = self._measured_outcomes.total()
        have_enough_ended = ended >= max(self._settings.conc or 0, _MIN_FAILURES)
        if have_enough_ended and failed > self._settings.max_failed * ended:
            return Notice(
                Code.REQUESTS_FAILED, f"{failed} of the first {ended} requests failed (--fail-fast)"
            )
        return None
