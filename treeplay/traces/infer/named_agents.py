"""Link the requests of a log that says which agent sent each, and who started that agent."""

from bisect import bisect_right
from collections import defaultdict, deque
from itertools import pairwise

from treeplay.traces import blocks
from treeplay.traces.infer.logged import LoggedRequest

_Turns = list[LoggedRequest]

_LATE_STAMP_S = 0.05  # a log may note the end of a reply after its agent has gone on
_MOST_DELAY_S = 1.0  # of a request on the side that began just before the main line
_MOST_OPEN_CHAINS = 256


def link_agents(log: list[LoggedRequest]) -> None:
    """The requests are in order of time."""
    by_agent: dict[str | None, _Turns] = defaultdict(list)
    for logged in log:
        by_agent[logged.sender.agent].append(logged)
    mains = {agent: _link_own(requests) for agent, requests in by_agent.items()}
    parents: dict[str | None, str] = {}
    for agent, requests in by_agent.items():
        parent = next(filter(None, (logged.sender.parent for logged in requests)), None)
        if parent and parent in mains and not _descends(parent, agent, parents):
            parents[agent] = parent
            _spawn(next(logged for logged in requests if not logged.source), mains[parent])


def _descends(agent: str | None, ancestor: str | None, parents: dict[str | None, str]) -> bool:
    while agent and agent != ancestor:
        agent = parents.get(agent)
    return agent == ancestor


def _link_own(requests: _Turns) -> _Turns:
    """An agent may ask on the side, as for a title. Returns its main line of requests."""
    chains = [requests] if requests[0].is_of_own_log else _chains(requests)
    main = _main_line(requests, chains)
    in_main = set(main)
    sides = [rest for chain in chains if (rest := [r for r in chain if r not in in_main])]
    for chain in (main, *sides):
        for previous, logged in pairwise(chain):
            logged.source, logged.continues, previous.continued = previous, True, True
            logged.extends = _begins_with(logged, previous)
    # Nothing can start before its spawner, so what began well before the main line spawns it.
    earliest = min(sides, key=lambda chain: chain[0].rank, default=main)
    top = earliest if earliest[0].start_s < main[0].start_s - _MOST_DELAY_S else main
    for chain in (main, *sides):
        if chain is not top:
            _spawn(chain[0], top)
    return main


def _main_line(requests: _Turns, chains: list[_Turns]) -> _Turns:
    """The heaviest chain, with what ended before it or began after it, as on a change of model."""
    main = deque(max(chains, key=lambda chain: sum(logged.tokens for logged in chain)))
    for logged in reversed(requests):
        if logged.rank < main[0].rank and _is_idle(logged, main[0]):
            main.appendleft(logged)
    for chain in chains:
        if chain[0].rank > main[-1].rank and _is_idle(main[-1], chain[0]):
            main += chain
    return list(main)


def _chains(requests: _Turns) -> list[_Turns]:
    """Each request goes on with the idle chain of its kind whose last prompt is nearest its own."""
    chains: list[_Turns] = []
    for logged in requests:
        recent = chains[:1] + chains[1:][-_MOST_OPEN_CHAINS:]
        idle = [c for c in recent if c[-1].kind == logged.kind and _is_idle(c[-1], logged)]
        chain = max(idle, key=lambda chain: _nearness(chain[-1], logged), default=None)
        if chain is None:
            chains.append(chain := [])
        else:
            logged.follows = _followed(chain, logged)
        chain.append(logged)
    return chains


def _is_idle(last: LoggedRequest, logged: LoggedRequest) -> bool:
    return last.end_s - min(_LATE_STAMP_S, last.api_time_s / 2) <= logged.start_s


def _nearness(last: LoggedRequest, logged: LoggedRequest) -> tuple[bool, int]:
    if last.blocks is not None and logged.blocks is not None:
        return _begins_with(logged, last), blocks.common_prefix(last.blocks, logged.blocks)
    return last.tokens <= logged.tokens, -abs(logged.tokens - last.tokens)


def _followed(chain: _Turns, logged: LoggedRequest) -> LoggedRequest:
    """A cache read longer than the previous prompt shows that an older one goes on."""
    cached, last = logged.usage.cached or 0, chain[-1]
    if logged.blocks is not None or cached <= last.tokens + last.output_tokens:
        return last
    older = [each for each in chain[-_MOST_OPEN_CHAINS:] if each.tokens <= logged.tokens]
    return max(older, key=lambda each: each.tokens, default=last)


def _begins_with(logged: LoggedRequest, earlier: LoggedRequest) -> bool:
    if not (logged.prompt and earlier.prompt):
        return False
    return any(path.history == earlier.prompt.history for path in logged.prompt.back())


def _spawn(first: LoggedRequest, parent: _Turns) -> None:
    begun = bisect_right(parent, first.rank, key=lambda logged: logged.rank)
    is_told = first.spawner and first.spawner.sender.agent == parent[0].sender.agent
    first.source = first.spawner if is_told else parent[max(begun - 1, 0)]
