"""This module runs the scheduler in virtual time, with a given latency for each request."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

from treeplay.replay.driver import Driver
from treeplay.replay.schedule.clock import to_ns
from treeplay.replay.schedule.virtual_clock import VirtualClock
from treeplay.replay.send.messages import Ending, Progress
from treeplay.settings import Settings
from treeplay.store.state import State, Window
from treeplay.traces.formats.benchmarks import weka
from treeplay.wire.reply import OVERFLOW

ONCE = {"once": True, "duration": None}


@dataclass
class Sent:
    name: str
    play: int
    index: int
    phase: str
    output_tokens: int
    due_s: float
    sent_s: float
    ended_s: float
    live_trees: int


class Log(list):
    def __init__(self):
        self.window = Window()


def request(t, api_time, ids, out=1):
    return {"t": t, "api_time": api_time, "hash_ids": ids, "in": 4 * len(ids), "out": out}


def tree(*requests, name="trace", **fields):
    return weka.from_value({"id": name, "block_size": 4, "requests": list(requests), **fields}, "-")


def play(trees, takes_s=1, overflows=(), **flags):
    """Return the requests sent. Each is named by its trace's id and recorded time, as in "a@5"."""
    clock, settings, sent = VirtualClock(), Settings(**flags), Log()
    epochs = [0] if settings.once else itertools.count()

    def send(tracked):
        dispatch, play = tracked.dispatch, tracked.dispatch.play
        name = f"{play.tree.trace_id}@{play.tree.requests[dispatch.index].recorded_s:g}"
        name = name.removeprefix("trace@")
        now_ns = clock.now_ns()
        end_ns = now_ns + to_ns(takes_s(name) if callable(takes_s) else takes_s)
        times_s = (ns / 1e9 for ns in (dispatch.due_ns, now_ns, end_ns))
        identity = (name, play.number, dispatch.index, dispatch.phase, dispatch.output_tokens)
        sent.append(Sent(*identity, *times_s, len(driver.scheduler.plays)))
        ending = Ending(Progress(tracked.id, now_ns), end_ns, "ok")
        if name in overflows:
            ending.outcome, ending.cause = "failed", OVERFLOW
        clock.call_at(end_ns, lambda: driver.release(driver.tracker.close(ending)))

    async def ignore():
        pass

    sampled_trees = ((epoch, t) for epoch in epochs for t in trees)
    driver = Driver(clock, settings, sampled_trees, State(window=sent.window))
    sender = SimpleNamespace(send=send, open_window=ignore, close_window=ignore, cancel_rest=ignore)
    clock.run(driver.run(sender))
    sent.problems = driver.state.problems
    return sent


def times(sent):
    return {entry.name: entry.sent_s for entry in sent}
