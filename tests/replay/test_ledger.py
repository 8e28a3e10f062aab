from array import array

from tests.replay.virtual import request, tree
from treeplay.replay.ledger import Ledger
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.scheduler import Dispatch
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.send.messages import Ending, Progress
from treeplay.store.histogram import Histogram
from treeplay.store.state import Window

MS = 10**6
FORKS = tree(*(request(t, 10, ids) for t, ids in enumerate([[1, 2, 3], [1, 2, 4], [1, 2, 5]])))


def progress(flight, sent_ms, *times_ms):
    times, weights = array("q", [at * MS for at in times_ms]), array("q", [1] * len(times_ms))
    return Progress(flight.id, sent_ms * MS, times.tobytes(), weights.tobytes())


def test_chunks_are_grouped_by_the_windows_seconds_and_cut_at_its_end():
    ledger = Ledger(VirtualClock(), 42, Window(300 * MS, 1800 * MS))
    flight = ledger.open(Dispatch(Play(0, 0, 0, FORKS), 0, "measure", 0, 9))
    ledger.advance(progress(flight, 0, 260, 300, 340), 0)
    ledger.advance(progress(flight, 0, 380, 1760, 1800, 1840), 0)
    in_ms = [(at_ns // MS, weight) for at_ns, weight in flight.record.arrivals]
    assert in_ms == [(300, 2), (380, 2), (1800, 2), (1840, 1)]
    assert round(Histogram([ledger.chunk_gaps()]).in_ms()["p50"]) == 40


def test_a_shared_prefix_is_ready_only_once_its_request_has_a_first_token():
    ledger, play = Ledger(VirtualClock(), 42, Window(0)), Play(0, 0, 0, FORKS)
    first, early, late = (ledger.open(Dispatch(play, i, "measure", 0, 1)) for i in range(3))
    ledger.advance(progress(first, 0, 100), 0)
    ledger.close(Ending(progress(early, 50, 200), 200 * MS, "ok"), 0)
    ledger.close(Ending(progress(late, 150, 300), 300 * MS, "ok"), 0)
    assert (early.record.ideal_tokens, early.record.ready_tokens) == (8, 0)
    assert (late.record.ideal_tokens, late.record.ready_tokens) == (8, 8)
