"""One pass through a session tree: which requests are free to go, and when.

Every edge becomes a timer when its source is sent or ends, and a request is due when the last of
its timers fires. Idle caps shift timers and never remove one, so no join is bypassed.
"""

import heapq

from treeplay.replay.schedule.clock import Timer, to_ns
from treeplay.traces.model import Edge, Tree


class Play:
    def __init__(self, number: int, lap: int, lane: int, tree: Tree) -> None:
        self.number = number
        self.lap = lap  # how often the corpus had wrapped
        self.lane = lane
        self.tree = tree
        self.in_flight = 0
        self.idle_since_ns = 0
        self.lane_wait_ns = 0
        self.alarm: Timer | None = None
        self.first_s = min(request.recorded_s for request in tree.requests)
        self.start_point_s = self.first_s
        self.done = [False] * len(tree.requests)  # sent, or skipped as history
        self.turns: list[int] = []
        self._followers: list[list[tuple[int, Edge]]] = [[] for _ in tree.requests]
        turns_of_agent = [0] * len(tree.agents)
        for index, request in enumerate(tree.requests):
            self.turns.append(turns_of_agent[request.agent])
            turns_of_agent[request.agent] += 1
            for edge in request.after:
                self._followers[edge.source].append((index, edge))
        self._timers: list[tuple[int, int]] = []
        self._unfired = [0] * len(tree.requests)
        self._time_scale = 1.0
        self._ended_agents: set[int] = set()

    @property
    def is_finished(self) -> bool:
        return not self.in_flight and not self._timers and all(self.done)

    @property
    def next_timer_ns(self) -> int | None:
        return self._timers[0][0] if self._timers else None

    def skip_to(self, start_point_s: float) -> None:
        self.start_point_s = start_point_s
        self.done = [request.recorded_s < start_point_s for request in self.tree.requests]

    def frontier(self) -> list[int]:
        """The next request of each live agent: the root, and those whose spawner is done."""
        return [
            index
            for index, request in enumerate(self.tree.requests)
            if not self.done[index] and (not request.after or self.done[request.after[0].source])
        ]

    def is_held(self, index: int) -> bool:
        return any(not self.done[edge.source] for edge in self.tree.requests[index].after)

    def arm(self, now_ns: int, time_scale: float, delays_s: dict[int, float]) -> None:
        """Start or restart, with nothing in flight. `delays_s` covers the frontier."""
        self._time_scale = time_scale
        self.idle_since_ns = now_ns
        self._timers = []
        for index, request in enumerate(self.tree.requests):
            self._unfired[index] = sum(not self.done[edge.source] for edge in request.after)
        for index, delay_s in delays_s.items():
            self._unfired[index] += 1
            self._set_timer(index, now_ns, delay_s)

    def take_due(self, now_ns: int) -> tuple[int, int] | None:
        """A request to send now, and when it was due."""
        while self._timers and self._timers[0][0] <= now_ns:
            due_ns, index = heapq.heappop(self._timers)
            self._unfired[index] -= 1
            if self._unfired[index]:
                continue
            self.done[index] = True
            if self.tree.requests[index].agent in self._ended_agents:
                self._drop(index, due_ns)
                continue
            self.in_flight += 1
            self._release(index, now_ns, from_send=True)
            return index, due_ns
        return None

    def note_ended(self, index: int, ended_ns: int, ends_agent: bool) -> None:
        self.in_flight -= 1
        self.idle_since_ns = max(self.idle_since_ns, ended_ns)
        if ends_agent:
            self._ended_agents.add(self.tree.requests[index].agent)
        self._release(index, ended_ns, from_send=False)

    def shift(self, earlier_ns: int) -> None:
        self._timers = [(due_ns - earlier_ns, index) for due_ns, index in self._timers]

    def _release(self, source: int, at_ns: int, from_send: bool) -> None:
        for index, edge in self._followers[source]:
            if edge.from_send == from_send and not self.done[index]:
                self._set_timer(index, at_ns, edge.delay_s)

    def _drop(self, source: int, at_ns: int) -> None:
        """Pass over a request of an ended agent, and the agents that it would have spawned."""
        for index, edge in self._followers[source]:
            request = self.tree.requests[index]
            if edge is request.after[0]:
                self._ended_agents.add(request.agent)
        self._release(source, at_ns, from_send=True)
        self._release(source, at_ns, from_send=False)

    def _set_timer(self, index: int, from_ns: int, delay_s: float) -> None:
        if self.tree.requests[index].agent in self._ended_agents:
            delay_s = 0.0
        heapq.heappush(self._timers, (from_ns + to_ns(delay_s * self._time_scale), index))
