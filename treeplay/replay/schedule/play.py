"""A play is one pass through a session tree. It tracks which requests may be sent, and when.

Each edge of the tree becomes a timer when its source request is sent or ends. A request is due when
the last of its timers fires. An idle cap moves timers earlier but never removes one, so a parent
always waits for its subagents.
"""

import heapq

from treeplay.replay.schedule.clock import Timer, to_ns
from treeplay.traces.model import Edge, Tree


class Play:
    def __init__(self, number: int, epoch: int, lane: int, tree: Tree) -> None:
        self.number = number
        self.epoch = epoch  # how many times the whole trace set had been played before
        self.lane = lane
        self.tree = tree
        self.in_flight = 0
        self.idle_since_ns = 0
        self.lane_wait_ns = 0  # how long the play waited for its lane, until its first request
        self.alarm: Timer | None = None
        self.first_recorded_s = min(request.recorded_s for request in tree.requests)
        self.start_point_s = self.first_recorded_s
        self.is_sent_or_skipped = [False] * len(tree.requests)
        self.turns: list[int] = []  # each request's position within its agent
        self._successors: list[list[tuple[int, Edge]]] = [[] for _ in tree.requests]
        turn_counts = [0] * len(tree.agents)
        for index, request in enumerate(tree.requests):
            self.turns.append(turn_counts[request.agent])
            turn_counts[request.agent] += 1
            for edge in request.after:
                self._successors[edge.source].append((index, edge))
        self._timers: list[tuple[int, int]] = []  # a heap of (due time, request index)
        self._timers_left = [0] * len(tree.requests)
        self._time_scale = 1.0
        self._ended_agents: set[int] = set()

    @property
    def is_finished(self) -> bool:
        return not self.in_flight and not self._timers and all(self.is_sent_or_skipped)

    @property
    def next_timer_ns(self) -> int | None:
        return self._timers[0][0] if self._timers else None

    def skip_to(self, start_point_s: float) -> None:
        self.start_point_s = start_point_s
        self.is_sent_or_skipped = [
            request.recorded_s < start_point_s for request in self.tree.requests
        ]

    def next_requests(self) -> list[int]:
        """Return the next request of the root, and of each subagent that has been spawned."""
        return [
            index
            for index, request in enumerate(self.tree.requests)
            if not self.is_sent_or_skipped[index]
            and (not request.after or self.is_sent_or_skipped[request.after[0].source])
        ]

    def is_blocked(self, index: int) -> bool:
        """Return whether the request still waits for another one that has not been sent."""
        return any(
            not self.is_sent_or_skipped[edge.source] for edge in self.tree.requests[index].after
        )

    def arm(self, now_ns: int, time_scale: float, delays_s: dict[int, float]) -> None:
        """Reset the timers while nothing is in flight. `delays_s` covers the `next_requests`."""
        self._time_scale = time_scale
        self.idle_since_ns = now_ns
        self._timers = []
        for index, request in enumerate(self.tree.requests):
            self._timers_left[index] = sum(
                not self.is_sent_or_skipped[edge.source] for edge in request.after
            )
        for index, delay_s in delays_s.items():
            self._timers_left[index] += 1
            self._set_timer(index, now_ns, delay_s)

    def take_due(self, now_ns: int) -> tuple[int, int] | None:
        """Mark one due request as sent, and return its index and due time, or None if none is."""
        while self._timers and self._timers[0][0] <= now_ns:
            due_ns, index = heapq.heappop(self._timers)
            self._timers_left[index] -= 1
            if self._timers_left[index]:
                continue
            self.is_sent_or_skipped[index] = True
            if self.tree.requests[index].agent in self._ended_agents:
                self._skip_request(index, due_ns)
                continue
            self.in_flight += 1
            self._start_successor_timers(index, now_ns, from_send=True)
            return index, due_ns
        return None

    def on_ended(self, index: int, ended_ns: int, ends_agent: bool) -> None:
        self.in_flight -= 1
        self.idle_since_ns = max(self.idle_since_ns, ended_ns)
        if ends_agent:
            self._ended_agents.add(self.tree.requests[index].agent)
        self._start_successor_timers(index, ended_ns, from_send=False)

    def move_timers_earlier(self, by_ns: int) -> None:
        self._timers = [(due_ns - by_ns, index) for due_ns, index in self._timers]

    def _start_successor_timers(self, source: int, at_ns: int, from_send: bool) -> None:
        for index, edge in self._successors[source]:
            if edge.from_send == from_send and not self.is_sent_or_skipped[index]:
                self._set_timer(index, at_ns, edge.delay_s)

    def _skip_request(self, source: int, at_ns: int) -> None:
        """Skip a request of an agent that has ended, and end the agents that it would spawn."""
        for index, edge in self._successors[source]:
            request = self.tree.requests[index]
            if edge is request.after[0]:
                self._ended_agents.add(request.agent)
        self._start_successor_timers(source, at_ns, from_send=True)
        self._start_successor_timers(source, at_ns, from_send=False)

    def _set_timer(self, index: int, from_ns: int, delay_s: float) -> None:
        if self.tree.requests[index].agent in self._ended_agents:
            delay_s = 0.0
        heapq.heappush(self._timers, (from_ns + to_ns(delay_s * self._time_scale), index))
