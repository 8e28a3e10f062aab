"""Link a log whose agents have no names: a request follows the one whose prompt it begins with."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import reduce
from heapq import heappop, heappush
from itertools import islice, takewhile

from treeplay.traces.blocks import Runs, length
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.infer.prompts import INSTRUCTIONS, TOOL, PromptPath, longer
from treeplay.traces.read.ids import SeenIds

_Waiting = dict[tuple[str | None, int], deque[LoggedRequest]]  # by a session, and a hash
_TURN_END_BLOCKS = 3  # hashes place the end of what two prompts share only roughly
_LEAST_TURN_TOKENS = 16  # that a reply and its answer add, even where reasoning is dropped
_MOST_TRIED = 8
_MOST_INSTRUCTIONS_CHANGE = 0.02  # of their size, where nothing else shows one conversation


class PrefixLinker:
    """Takes the requests in order of time."""

    def __init__(self) -> None:
        self._by_history: _Waiting = defaultdict(deque)
        self._if_reply_was_edited: _Waiting = defaultdict(deque)
        self._by_talk: _Waiting = defaultdict(deque)
        self._by_late_block: _Waiting = defaultdict(deque)
        self._seen = SeenIds()
        self._named: dict[str, _NamedSession] = {}

    def link(self, logged: LoggedRequest) -> None:
        session = logged.sender.session
        logged.source = self._longest_prefix(logged) or self._most_blocks(logged)
        if logged.source:
            logged.continues = not logged.source.continued
        elif session in self._named:
            self._named[session].place(logged)
        if logged.source:
            logged.source.continued |= logged.continues
        if session:
            if session not in self._named:
                self._named[session] = _NamedSession(logged)
            self._named[session].add(logged)
        self._remember(logged)

    def _remember(self, logged: LoggedRequest) -> None:
        session = logged.sender.session
        if prompt := logged.prompt:
            # The reply tells apart sessions that open with the same words.
            replied = reduce(longer, logged.reply, prompt)
            self._by_history[session, replied.history].append(logged)
            if logged.reply:
                self._if_reply_was_edited[session, prompt.history].append(logged)
            if prompt.talk:
                self._by_talk[session, prompt.talk].append(logged)
        if logged.blocks and not logged.turn:
            # A block that others had before it, as of a system prompt, tells of no follower.
            own = length(logged.blocks) - self._seen.add(logged.blocks)
            late = min(own, _TURN_END_BLOCKS if prompt else 1)
            for block in islice(_ids_backwards(logged.blocks), late):
                self._by_late_block[session, block].append(logged)

    def _longest_prefix(self, logged: LoggedRequest) -> LoggedRequest | None:
        """Of equal requests, the oldest that nothing has continued yet."""
        session, indexes = logged.sender.session, (self._by_history, self._if_reply_was_edited)
        for path in _earlier_paths(logged):
            key = session, path.history
            if found := [_oldest(index[key]) for index in indexes if key in index]:
                logged.extends = True
                return min(found, key=lambda earlier: earlier.continued)
            # The same conversation, under a changed system prompt or with its reasoning dropped.
            waiting = self._by_talk.get((session, path.talk))
            if waiting and not _oldest(waiting).continued and _goes_on(waiting[0], logged, path):
                return waiting[0]
        return None

    def _most_blocks(self, logged: LoggedRequest) -> LoggedRequest | None:
        """With no messages to go by: an ended request of which it repeats all but the very end."""
        if logged.turn or not logged.blocks:
            return None
        for block in _ids_backwards(logged.blocks):
            if waiting := self._by_late_block.get((logged.sender.session, block)):
                latest = islice(reversed(waiting), _MOST_TRIED)
                return next((each for each in latest if _may_precede(each, logged)), None)
        return None


def _may_precede(earlier: LoggedRequest, logged: LoggedRequest) -> bool:
    if earlier.continued or earlier.end_s > logged.start_s:
        return False
    if earlier.prompt and logged.prompt:
        return earlier.prompt.length < logged.prompt.length
    return earlier.tokens + max(earlier.output_tokens // 2, _LEAST_TURN_TOKENS) <= logged.tokens


def _ids_backwards(runs: Runs) -> Iterator[int]:
    for first, count in reversed(runs):
        yield from reversed(range(first, first + count))


def _goes_on(earlier: LoggedRequest, logged: LoggedRequest, shared: PromptPath) -> bool:
    """Many conversations open with the same words, so those alone are not enough."""
    later = [path.piece for path in takewhile(lambda p: p is not shared, _earlier_paths(logged))]
    if not any(piece.kind == "assistant" for piece in later):
        return False
    past = earlier.prompt.pieces() if earlier.prompt else []
    if any(piece.kind == "assistant" for piece in past) or set(earlier.reply) & set(later):
        return True
    was, now = (
        sum(piece.size for piece in pieces if piece.kind in INSTRUCTIONS)
        for pieces in (past, shared.pieces())
    )
    return abs(now - was) <= _MOST_INSTRUCTIONS_CHANGE * was


def _earlier_paths(logged: LoggedRequest) -> Iterator[PromptPath]:
    """The beginnings of its messages, the longest first."""
    before = logged.prompt and logged.prompt.before
    return (path for path in (before.back() if before else ()) if path.piece.kind != TOOL)


def _oldest(waiting: deque[LoggedRequest]) -> LoggedRequest:
    while len(waiting) > 1 and waiting[0].continued:
        waiting.popleft()
    return waiting[0]


class _NamedSession:
    """Where a request with a known session id belongs, if its messages follow no other's."""

    def __init__(self, root: LoggedRequest) -> None:
        self._last_of_root = root
        self._root_system = _system_prompt(root)
        # Heaps for each system prompt: by the end of a request, and then the latest first.
        self._running: dict[bytes, list[tuple[float, int, LoggedRequest]]] = defaultdict(list)
        self._ended: dict[bytes, list[tuple[int, LoggedRequest]]] = defaultdict(list)

    def add(self, logged: LoggedRequest) -> None:
        system = _system_prompt(logged)
        heappush(self._running[system], (logged.end_s, logged.rank, logged))
        goes_on = logged.continues and logged.source is self._last_of_root
        if system == self._root_system or goes_on:
            self._last_of_root = logged

    def place(self, logged: LoggedRequest) -> None:
        """New history under a known system prompt was compacted; anything else is a subagent."""
        system = _system_prompt(logged)
        running, ended = self._running[system], self._ended[system]
        while running and running[0][0] <= logged.start_s:
            _, number, earlier = heappop(running)
            heappush(ended, (-number, earlier))
        while ended and ended[0][1].continued:
            heappop(ended)
        logged.continues = bool(ended)
        logged.source = ended[0][1] if ended else self._last_of_root


def _system_prompt(logged: LoggedRequest) -> bytes:
    pieces = logged.prompt.pieces() if logged.prompt else []
    first = next((piece for piece in pieces if piece.kind != TOOL), None)
    return first.body if first and first.kind in ("system", "developer") else b""
