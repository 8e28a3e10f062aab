"""These tests check how treeplay limits the load that it adds to a server's HTTP front end."""

import pytest

from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.tracking.throttle import OverheadThrottle
from treeplay.servers.dialects.sglang import SGLANG
from treeplay.settings import Settings
from treeplay.store.record import Record
from treeplay.store.state import Window

S = 10**9


def make_throttle(conc=256, costs=SGLANG.front_end_costs, **flags):
    clock = VirtualClock()
    return OverheadThrottle(clock, Settings(conc=conc, **flags), Window(0, 60 * S), costs), clock


def sent_at(seconds, **fields):
    place = {"play": 0, "lane": 0, "trace": "", "request": 0, "agent": 0}
    return Record(**place, sent_ns=seconds * S, asked_output_tokens=1000, **fields)


def test_running_usage_is_asked_of_a_busy_sglang_only_where_the_end_may_cut_a_reply():
    busy, _ = make_throttle()
    busy.on_ended(sent_at(0, timed_from_ns=S, last_output_ns=31 * S, timed_tokens=1000))
    assert [busy.wants_running_usage(sent_at(s), 256) for s in (0, 45, 59)] == [False, False, True]
    assert make_throttle(conc=4)[0].wants_running_usage(sent_at(0), 4)
    assert make_throttle(costs=None)[0].wants_running_usage(sent_at(0), 256)


@pytest.mark.parametrize(
    ("chunks", "page_bytes", "flags", "interval_s"),
    [
        (100, 92_000, {}, 1),
        (8000, 92_000, {}, 5),
        (100, 1_000_000, {}, 10),
        (8000, 1_000_000, {}, 30),
        (8000, 1_000_000, {"scrape_interval": 0.333}, 0.333),
    ],
)
def test_a_costly_metrics_page_is_scraped_less_often(chunks, page_bytes, flags, interval_s):
    throttle, clock = make_throttle(**flags)
    throttle.on_chunks(chunks)
    clock.run(clock.wait_until(lambda: False, S))
    assert throttle.scrape_interval_s(page_bytes) == interval_s
