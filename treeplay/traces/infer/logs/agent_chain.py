"""This module builds the requests of an agent whose own log lists its messages in order."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container

from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.messages import estimate_visible_tokens
from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import ReadOptions


class AgentChain:
    """An agent chain collects one agent's history.

    A format's reader calls `add` for each message and `request` for each reply.
    """

    def __init__(self, sender: Sender, kind: str, options: ReadOptions) -> None:
        self.sender = sender
        self.last: LoggedRequest | None = None  # the request that the next one follows
        self.is_compacted = False  # The history was compacted since the last request.
        self.is_resumed = False  # The history holds replies to requests in another log.
        # A subagent is another kind, because it has a different system prompt.
        self._kind = f"{kind} {bool(sender.parent)}"
        self._keeps_text = options.sends_text
        self._added: list[JsonObject] = []
        self._last_message_s: float | None = None

    def add(self, message: JsonObject, at_s: float | None = None) -> None:
        """Add a message to the next prompt, which cannot have been sent before `at_s`."""
        if message:
            self._added.append(message)
        if at_s is not None:
            self._last_message_s = max(at_s, self._last_message_s or 0.0)

    def compact(self) -> None:
        self.is_compacted = True
        self._added = []

    def rewind(self, earlier: LoggedRequest | None) -> None:
        if earlier is not self.last:
            self.last = earlier
            self._added = []

    def request(
        self,
        origin: str,
        usage: TokenCounts,
        model: object,
        reply: JsonObject,
        end_s: float | None,
        start_s: float | None = None,
    ) -> LoggedRequest:
        """Return the request that produced a reply.

        Unless `start_s` is given, the request starts at the time of the last message before the
        reply.
        """
        logged = LoggedRequest(
            origin=origin, usage=usage, sender=self.sender, is_from_agent_log=True
        )
        logged.kind = f"{self._kind} {model}"
        logged.estimated_output_tokens = estimate_visible_tokens(reply)
        logged.follows = self.last
        logged.is_compacted = self.is_compacted
        logged.is_resumed = self.is_resumed and not self.last
        logged.added = self._added if self._keeps_text else []
        logged.added_tokens = estimate_visible_tokens(self._added) if self._added else None
        if end_s is not None:
            logged.is_timed = True
            logged.start_s = min(start_s or self._last_message_s or end_s, end_s)
            logged.api_time_s = end_s - logged.start_s
        self.last = logged
        self.is_compacted = False
        self._last_message_s = None
        self._added = [reply] if reply else []
        return logged


def join_children(log: list[LoggedRequest], forks: Container[str | None] = ()) -> None:
    """Make a parent's first request after a child's end wait for that child.

    Nothing waits for the agents in `forks`. If the log has no times, its order is used instead.
    """
    by_agent: dict[str | None, list[tuple[float, int]]] = defaultdict(list)
    for index, logged in enumerate(log):
        by_agent[logged.sender.agent].append((logged.start_s, index))
    for starts in by_agent.values():
        starts.sort()
    for starts in by_agent.values():
        _, index = starts[-1]
        last = log[index]
        if last.sender.agent in forks:
            continue
        parent_starts = by_agent.get(last.sender.parent, [])
        position = bisect_left(parent_starts, (last.end_s, index))
        if position < len(parent_starts):
            _, waiting = parent_starts[position]
            log[waiting].awaits.append(str(last.sender.agent))


def output_with_reasoning(
    output: int | None, reasoning: int | None, rest_of_total: int
) -> int | None:
    """Return the output tokens including reasoning, counted once.

    `rest_of_total` is the logged total minus the prompt. If `output` equals it, `output` already
    includes the reasoning.
    """
    if output is None or output == rest_of_total:
        return output
    return output + (reasoning or 0)
