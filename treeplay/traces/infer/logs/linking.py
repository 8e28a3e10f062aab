"""This module works out which request of a log follows which.

Linking sets each request's `source`, which is its agent's previous request or the request that
spawned its agent. A request without a source starts a session.

If the log names its agents, `link_agents` makes each agent a chain. Requests of one agent that
overlap in time, or that use another model, become its subagents.

Otherwise `PrefixLinker` applies these rules:

1. A request follows the earlier one whose messages are the longest prefix of its own. Logged
   replies tell apart sessions that open alike. Failing that, system prompts and reasoning are
   ignored, provided that the two requests have a reply in common or instructions of nearly the same
   size. With only hashes, a request may also follow an ended one of which it repeats all but the
   last blocks.
2. If two requests follow the same one, the second is a fork.
3. A request that follows none starts a session. If its session id is already known, it instead
   continues an idle agent with the same system prompt, or else becomes a subagent.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import reduce
from heapq import heappop, heappush
from itertools import islice, pairwise, takewhile

from treeplay.traces import blocks
from treeplay.traces.blocks import IdRanges, length
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.prompts import INSTRUCTION_KINDS, TOOL, Piece, PromptPath, extend_path
from treeplay.traces.model import NOTE, Skipped
from treeplay.traces.read.ids import SeenIds

_RequestIndex = dict[tuple[str | None, int], deque[LoggedRequest]]  # keyed by session and hash
_TURN_END_BLOCKS = 3  # Hashes locate the end of a shared prefix only to within a few blocks.
_MIN_TURN_TOKENS = 16  # A turn adds at least this much, even if reasoning is dropped.
_MAX_CANDIDATES = 8
# If nothing else shows that two requests belong to one conversation, their instructions may differ
# in size by at most this fraction.
_MAX_INSTRUCTIONS_CHANGE = 0.02

_Chain = list[LoggedRequest]

# A log may stamp the end of a reply slightly after the agent's next request has started.
_END_TIME_SLACK_S = 0.05
# A side request that began at most this long before the main chain is delayed until the main chain
# starts.
_MAX_SIDE_DELAY_S = 1.0
_MAX_OPEN_CHAINS = 256


class PrefixLinker:
    """A prefix linker links requests by their prompts. It must be given them in order of time."""

    def __init__(self) -> None:
        self._by_history: _RequestIndex = defaultdict(deque)
        self._by_history_without_reply: _RequestIndex = defaultdict(deque)
        self._by_dialogue: _RequestIndex = defaultdict(deque)
        self._by_final_block: _RequestIndex = defaultdict(deque)
        self._seen = SeenIds()
        self._named_sessions: dict[str, _NamedSession] = {}

    def link(self, logged: LoggedRequest) -> None:
        session = logged.sender.session
        logged.source = self._longest_prefix(logged) or self._longest_block_prefix(logged)
        if logged.source:
            logged.continues = not logged.source.has_successor
        elif session in self._named_sessions:
            self._named_sessions[session].place(logged)
        if logged.source:
            logged.source.has_successor |= logged.continues
        if session:
            if session not in self._named_sessions:
                self._named_sessions[session] = _NamedSession(logged)
            self._named_sessions[session].add(logged)
        self._remember(logged)

    def _remember(self, logged: LoggedRequest) -> None:
        session = logged.sender.session
        if prompt := logged.prompt:
            # The reply tells apart sessions that open with the same words.
            replied = reduce(extend_path, logged.reply, prompt)
            self._by_history[session, replied.history_hash].append(logged)
            if logged.reply:
                self._by_history_without_reply[session, prompt.history_hash].append(logged)
            if prompt.dialogue_hash:
                self._by_dialogue[session, prompt.dialogue_hash].append(logged)
        if logged.blocks and not logged.turn:
            # A block that earlier requests had too, as in a system prompt, cannot identify a
            # follower.
            new_blocks = length(logged.blocks) - self._seen.add(logged.blocks)
            final_blocks = min(new_blocks, _TURN_END_BLOCKS if prompt else 1)
            for block in islice(_ids_backwards(logged.blocks), final_blocks):
                self._by_final_block[session, block].append(logged)

    def _longest_prefix(self, logged: LoggedRequest) -> LoggedRequest | None:
        """Return the request whose messages are the longest prefix of this one's.

        Among equal requests, prefer the oldest that nothing has continued yet.
        """
        session = logged.sender.session
        indexes = self._by_history, self._by_history_without_reply
        for path in _earlier_paths(logged):
            key = session, path.history_hash
            if matches := [_oldest(index[key]) for index in indexes if key in index]:
                logged.extends = True
                return min(matches, key=lambda earlier: earlier.has_successor)
            # The conversation may go on under a changed system prompt, or with its reasoning
            # dropped.
            candidates = self._by_dialogue.get((session, path.dialogue_hash))
            if (
                candidates
                and not _oldest(candidates).has_successor
                and _is_same_conversation(candidates[0], logged, path)
            ):
                return candidates[0]
        return None

    def _longest_block_prefix(self, logged: LoggedRequest) -> LoggedRequest | None:
        """Return the earlier request that this one continues, going by block ids and not text."""
        if logged.turn or not logged.blocks:
            return None
        for block in _ids_backwards(logged.blocks):
            if candidates := self._by_final_block.get((logged.sender.session, block)):
                latest = islice(reversed(candidates), _MAX_CANDIDATES)
                return next((earlier for earlier in latest if _may_precede(earlier, logged)), None)
        return None


def _may_precede(earlier: LoggedRequest, logged: LoggedRequest) -> bool:
    if earlier.has_successor or earlier.end_s > logged.start_s:
        return False
    if earlier.prompt and logged.prompt:
        return earlier.prompt.length < logged.prompt.length
    return earlier.tokens + max(earlier.output_tokens // 2, _MIN_TURN_TOKENS) <= logged.tokens


def _ids_backwards(ranges: IdRanges) -> Iterator[int]:
    for first, count in reversed(ranges):
        yield from reversed(range(first, first + count))


def _is_same_conversation(
    earlier: LoggedRequest, logged: LoggedRequest, shared: PromptPath
) -> bool:
    """Return whether a request continues an earlier one whose dialogue ends at `shared`.

    Many conversations open with the same words, so a shared opening is not enough.
    """
    later_paths = takewhile(lambda path: path is not shared, _earlier_paths(logged))
    later = [path.piece for path in later_paths]
    if not any(piece.kind == "assistant" for piece in later):
        return False
    past = earlier.prompt.pieces() if earlier.prompt else []
    if any(piece.kind == "assistant" for piece in past) or set(earlier.reply) & set(later):
        return True
    old_bytes = _instruction_bytes(past)
    new_bytes = _instruction_bytes(shared.pieces())
    return abs(new_bytes - old_bytes) <= _MAX_INSTRUCTIONS_CHANGE * old_bytes


def _instruction_bytes(pieces: list[Piece]) -> int:
    return sum(piece.size for piece in pieces if piece.kind in INSTRUCTION_KINDS)


def _earlier_paths(logged: LoggedRequest) -> Iterator[PromptPath]:
    """Yield each proper prefix of the request's messages, longest first."""
    if logged.prompt and logged.prompt.before:
        for path in logged.prompt.before.prefixes():
            if path.piece.kind != TOOL:
                yield path


def _oldest(candidates: deque[LoggedRequest]) -> LoggedRequest:
    """Return the oldest request that nothing has continued, or else the newest."""
    while len(candidates) > 1 and candidates[0].has_successor:
        candidates.popleft()
    return candidates[0]


class _NamedSession:
    """This places a request that has a known session id but continues no other's messages."""

    def __init__(self, root: LoggedRequest) -> None:
        self._last_of_root = root
        self._root_system = _system_prompt(root)
        # Each system prompt has two heaps: running requests by end time, and ended ones latest
        # first.
        self._running: dict[bytes, list[tuple[float, int, LoggedRequest]]] = defaultdict(list)
        self._ended: dict[bytes, list[tuple[int, LoggedRequest]]] = defaultdict(list)

    def add(self, logged: LoggedRequest) -> None:
        system = _system_prompt(logged)
        heappush(self._running[system], (logged.end_s, logged.rank, logged))
        continues_root = logged.continues and logged.source is self._last_of_root
        if system == self._root_system or continues_root:
            self._last_of_root = logged

    def place(self, logged: LoggedRequest) -> None:
        """Treat the request as a compaction of an idle agent with the same system prompt.

        If there is no such agent, the request starts a subagent of the root.
        """
        system = _system_prompt(logged)
        running, ended = self._running[system], self._ended[system]
        while running and running[0][0] <= logged.start_s:
            _, rank, earlier = heappop(running)
            heappush(ended, (-rank, earlier))
        while ended and ended[0][1].has_successor:
            heappop(ended)
        logged.continues = bool(ended)
        logged.source = ended[0][1] if ended else self._last_of_root


def _system_prompt(logged: LoggedRequest) -> bytes:
    pieces = logged.prompt.pieces() if logged.prompt else []
    first = next((piece for piece in pieces if piece.kind != TOOL), None)
    return first.body if first and first.kind in ("system", "developer") else b""


def link_agents(log: list[LoggedRequest]) -> None:
    """Link requests that name their agent and its parent. They must be in order of time."""
    by_agent: dict[str | None, _Chain] = defaultdict(list)
    for logged in log:
        by_agent[logged.sender.agent].append(logged)
    main_chains = {agent: _link_one_agent(requests) for agent, requests in by_agent.items()}
    parents: dict[str | None, str] = {}
    for agent, requests in by_agent.items():
        parent = next(filter(None, (logged.sender.parent for logged in requests)), None)
        if parent and parent in main_chains and not _descends_from(parent, agent, parents):
            parents[agent] = parent
            _spawn(next(logged for logged in requests if not logged.source), main_chains[parent])


def _descends_from(agent: str | None, ancestor: str | None, parents: dict[str | None, str]) -> bool:
    while agent and agent != ancestor:
        agent = parents.get(agent)
    return agent == ancestor


def _link_one_agent(requests: _Chain) -> _Chain:
    """Link one agent's requests and return its main chain.

    Side requests, such as one for a title, form further chains, which become subagents.
    """
    chains = [requests] if requests[0].is_from_agent_log else _split_into_chains(requests)
    main = _main_chain(requests, chains)
    in_main = set(main)
    side_chains = []
    for chain in chains:
        if rest := [logged for logged in chain if logged not in in_main]:
            side_chains.append(rest)
    for chain in (main, *side_chains):
        for previous, logged in pairwise(chain):
            logged.source = previous
            logged.continues = True
            previous.has_successor = True
            logged.extends = _begins_with(logged, previous)
    # Nothing can start before its spawner, so a side chain that began well before the main chain
    # becomes the spawner.
    earliest = min(side_chains, key=lambda chain: chain[0].rank, default=main)
    root_chain = earliest if earliest[0].start_s < main[0].start_s - _MAX_SIDE_DELAY_S else main
    for chain in (main, *side_chains):
        if chain is not root_chain:
            _spawn(chain[0], root_chain)
    return main


def _main_chain(requests: _Chain, chains: list[_Chain]) -> _Chain:
    """Return the chain with the most tokens, extended by what ran before or after it.

    The extension keeps an agent in one piece when it changes its model.
    """
    main = deque(max(chains, key=lambda chain: sum(logged.tokens for logged in chain)))
    for logged in reversed(requests):
        if logged.rank < main[0].rank and _is_idle(logged, main[0]):
            main.appendleft(logged)
    for chain in chains:
        if chain[0].rank > main[-1].rank and _is_idle(main[-1], chain[0]):
            main += chain
    return list(main)


def _split_into_chains(requests: _Chain) -> list[_Chain]:
    """Split one agent's requests into chains that do not overlap in time.

    Each request continues the idle chain of its kind whose last prompt is most like its own.
    """
    chains: list[_Chain] = []
    for logged in requests:
        recent = chains[:1] + chains[1:][-_MAX_OPEN_CHAINS:]
        idle = [
            candidate
            for candidate in recent
            if candidate[-1].kind == logged.kind and _is_idle(candidate[-1], logged)
        ]
        chain = max(idle, key=lambda chain: _similarity(chain[-1], logged), default=None)
        if chain is None:
            chain = []
            chains.append(chain)
        else:
            logged.follows = _followed(chain, logged)
        chain.append(logged)
    return chains


def _is_idle(last: LoggedRequest, logged: LoggedRequest) -> bool:
    """Return whether `last` had ended when `logged` began."""
    return last.end_s - min(_END_TIME_SLACK_S, last.api_time_s / 2) <= logged.start_s


def _similarity(last: LoggedRequest, logged: LoggedRequest) -> tuple[bool, int]:
    if last.blocks is not None and logged.blocks is not None:
        return _begins_with(logged, last), blocks.common_prefix(last.blocks, logged.blocks)
    return last.tokens <= logged.tokens, -abs(logged.tokens - last.tokens)


def _followed(chain: _Chain, logged: LoggedRequest) -> LoggedRequest:
    """Return the request of the chain whose history this one continues.

    That is the last one, unless a cache read longer than its prompt and reply points to an older
    one.
    """
    cached, last = logged.usage.cached or 0, chain[-1]
    if logged.blocks is not None or cached <= last.tokens + last.output_tokens:
        return last
    older = [earlier for earlier in chain[-_MAX_OPEN_CHAINS:] if earlier.tokens <= logged.tokens]
    return max(older, key=lambda earlier: earlier.tokens, default=last)


def _begins_with(logged: LoggedRequest, earlier: LoggedRequest) -> bool:
    if not (logged.prompt and earlier.prompt):
        return False
    return any(
        path.history_hash == earlier.prompt.history_hash for path in logged.prompt.prefixes()
    )


def _spawn(first: LoggedRequest, parent: _Chain) -> None:
    """Set the spawner of `first` to the one that the log names, or else the parent's latest."""
    begun = bisect_right(parent, first.rank, key=lambda logged: logged.rank)
    has_logged_spawner = first.spawner and first.spawner.sender.agent == parent[0].sender.agent
    first.source = first.spawner if has_logged_spawner else parent[max(begun - 1, 0)]


def order_tied_requests(log: list[LoggedRequest]) -> Iterator[Skipped]:
    """Reverse the log in place if an agent's rows with equal times are listed newest first.

    The times alone cannot show this. A query that sorts newest first may reverse tied rows too, but
    a spreadsheet leaves them as they were. Prompts grow, so their lengths show the order. A note is
    yielded if the lengths disagree.
    """
    if log and log[0].start_s < log[-1].start_s and _is_oldest_first(log):
        return
    tied: dict[tuple[str, float], list[LoggedRequest]] = defaultdict(list)
    for logged in log:
        if sender := logged.sender.agent or logged.sender.session:
            tied[sender, logged.start_s].append(logged)
    pairs = [pair for rows in tied.values() for pair in pairwise(rows)]
    growing = [below for above, below in pairs if _prompt_tokens(below) > _prompt_tokens(above)]
    shrinking = [below for above, below in pairs if _prompt_tokens(below) < _prompt_tokens(above)]
    if len(shrinking) > len(growing):
        log.reverse()
    if growing and shrinking:
        problem = "rows of one session have the same time, and their order is not certain"
        origin = min(growing, shrinking, key=len)[0].origin
        yield Skipped(origin, NOTE, f"{problem}; export finer times, or the oldest row first")


def _is_oldest_first(log: list[LoggedRequest]) -> bool:
    return all(above.start_s <= below.start_s for above, below in pairwise(log))


def _prompt_tokens(logged: LoggedRequest) -> int:
    messages = logged.turn.messages if logged.turn else ()
    return logged.usage.prompt or sum(message.tokens for message in messages)
