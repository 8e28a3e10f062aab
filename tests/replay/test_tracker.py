from array import array

import pytest

from tests.replay.virtual import request, tree
from treeplay.replay.schedule.play import Play
from treeplay.replay.schedule.scheduler import Dispatch
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.send.chunk_buckets import bucket_by_second
from treeplay.replay.send.messages import Ending, Progress
from treeplay.replay.tracking.tracker import RequestTracker
from treeplay.store.state import Window

MS = 10**6
FORKS = tree(*(request(t, 10, ids) for t, ids in enumerate([[1, 2, 3], [1, 2, 4], [1, 2, 5]])))


def progress(tracked, sent_ms, *times_ms, known_window=None):
    """Return the report of a worker that knows `known_window`, or knows of no window yet."""
    times, weights = array("q", [at * MS for at in times_ms]), array("q", [1] * len(times_ms))
    return Progress(
        tracked.id,
        sent_ms * MS,
        chunks=len(times),
        first_chunk_ns=times[0],
        chunk_buckets=bucket_by_second(known_window or Window(), times, weights),
        raw_chunks=None if known_window else (times.tobytes(), weights.tobytes()),
    )


def arrivals_ms(window, known_window, *reports_ms):
    tracker = RequestTracker(VirtualClock(), 42, window)
    tracked = tracker.open(Dispatch(Play(0, 0, 0, FORKS), 0, "measure", 0, 9))
    for times_ms in reports_ms:
        tracker.advance(progress(tracked, 0, *times_ms, known_window=known_window))
    return [(at_ns // MS, weight) for at_ns, weight in tracked.record.arrivals]


@pytest.mark.parametrize("knows_window", [True, False])
def test_chunks_are_grouped_by_the_windows_seconds_and_cut_at_its_end(knows_window):
    window = Window(300 * MS, 1800 * MS)
    reports_ms = [260, 300, 340], [380, 1760, 1800, 1840]
    arrivals = arrivals_ms(window, window if knows_window else None, *reports_ms)
    assert arrivals == [(300, 2), (380, 2), (1800, 2), (1840, 1)]


def test_an_interrupted_window_is_not_cut_at_the_end_that_was_planned():
    assert arrivals_ms(Window(0), Window(0, 500 * MS), [400, 600, 1100]) == [(600, 2), (1100, 1)]


def test_a_shared_prefix_is_ready_only_once_its_request_has_a_first_token():
    tracker, play = RequestTracker(VirtualClock(), 42, Window(0)), Play(0, 0, 0, FORKS)
    first, early, late = (tracker.open(Dispatch(play, i, "measure", 0, 1)) for i in range(3))
    tracker.advance(progress(first, 0, 100))
    tracker.close(Ending(progress(early, 50, 200), 200 * MS, "ok"))
    tracker.close(Ending(progress(late, 150, 300), 300 * MS, "ok"))
    assert (early.record.ideal_tokens, early.record.ready_tokens) == (8, 0)
    assert (late.record.ideal_tokens, late.record.ready_tokens) == (8, 8)
