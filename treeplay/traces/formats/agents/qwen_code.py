"""Read Qwen Code's chats: linked lines that hold Gemini messages, with telemetry between them.

Each reply with `usageMetadata` is a request, and telemetry gives its start and end. A subagent
comes from its own log, or else from its parent's telemetry. The parent joins a subagent at its
first request after that subagent ends. A session that branches from another is a fork, which
nothing waits for.
"""

from collections import defaultdict
from collections.abc import Iterator

from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.logs.agent_chain import AgentChain, join_children, output_with_reasoning
from treeplay.traces.infer.logs.request import LoggedRequest, LogHeader, damaged_line
from treeplay.traces.model import Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "qwen-code"

# Both tuples name the prompt, output, reasoning, total and cached tokens, in that order.
_REPLY_COUNT_NAMES = (
    *("promptTokenCount", "candidatesTokenCount", "thoughtsTokenCount", "totalTokenCount"),
    "cachedContentTokenCount",
)
_EVENT_COUNT_NAMES = (
    *("input_token_count", "output_token_count", "thoughts_token_count", "total_token_count"),
    "cached_content_token_count",
)


def claims(row: Row) -> bool:
    message = row.inner("message")
    has_parts = message is not None and "parts" in message.value
    return {"uuid", "sessionId"} <= row.value.keys() and (has_parts or "systemPayload" in row.value)


def read_opening(rows: Iterator[Row], file_name: str) -> LogHeader | None:
    row = next(rows)
    keys = [row.required(row.identifier, name) for name in ("sessionId", "uuid")]
    return LogHeader(row.time_s("timestamp") or 0.0, keys)


def read_requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    # A session that branches from another begins with copies of its lines.
    lines: dict[str, Row] = {}
    for row in (row for rows in files for row in rows):
        lines.setdefault(str(row.get("uuid")), row)
    agents_with_counts = {_agent_of(row) for row in lines.values() if row.get("usageMetadata")}
    chats = _ChatReader(options, agents_with_counts)
    for row in lines.values():
        try:
            chats.add(row)
        except Malformed:
            yield damaged_line(row.origin)
    join_children(chats.log, chats.forks)
    yield from chats.log


def _agent_of(row: Row) -> str:
    return str(row.get("agentId") or row.get("sessionId"))


class _ChatReader:
    def __init__(self, options: ReadOptions, agents_with_counts: set[str]) -> None:
        self.log: list[LoggedRequest] = []
        self.forks: set[str] = set()
        self._options = options
        self._agents_with_counts = agents_with_counts
        self._chains: dict[str, AgentChain] = {}
        self._last_request_at: dict[str | None, LoggedRequest | None] = {}  # by the id of a line
        # Telemetry gives the end and the start of each request, by its agent and prompt tokens.
        self._event_times: dict[object, list[tuple[float | None, float | None]]] = defaultdict(list)

    def add(self, row: Row) -> None:
        agent = _agent_of(row)
        at_s = row.time_s("timestamp")
        message = row.inner("message")
        chain = self._chain(row, agent, row.identifier("agentName"))
        chain.rewind(self._last_request_at.get(row.identifier("parentUuid"), chain.last))
        if chain.last and chain.last.sender.agent != agent and not chain.sender.parent:
            chain.sender = Sender(None, agent, chain.last.sender.agent)
            self.forks.add(agent)
        payload = row.inner("systemPayload")
        event = payload.inner("uiEvent") if payload else None
        if event and event.get("event.name") == "qwen-code.api_response":
            self._add_event(row, event, at_s)
        elif row.get("subtype") == "chat_compression":
            chain.compact()
        elif message and row.get("type") != "assistant":
            chain.add({"role": "user", "parts": message.get("parts")}, at_s)
        elif message:
            reply = {"role": "assistant", "parts": message.get("parts")}
            is_uncounted_main = agent not in self._agents_with_counts and not row.get("agentId")
            if row.get("usageMetadata") or is_uncounted_main:
                usage = _usage(row.inner("usageMetadata") or row, _REPLY_COUNT_NAMES)
                times = self._event_times[agent, usage.prompt]
                end_s, start_s = times.pop(0) if times else (at_s, None)
                model = row.get("model")
                self.log.append(chain.request(row.origin, usage, model, reply, end_s, start_s))
            else:  # a subagent writes each tool call on a line of its own
                chain.add(reply)
        self._last_request_at[row.identifier("uuid")] = chain.last

    def _add_event(self, row: Row, event: Row, end_s: float | None) -> None:
        """Store a request's times, or add the request itself if its subagent has no log."""
        usage = _usage(event, _EVENT_COUNT_NAMES)
        start_s = end_s - event.duration("duration_ms") / 1000 if end_s else end_s
        # A subagent's prompt id is SESSION#SUBAGENT#ROUND.
        id_fields = (event.identifier("prompt_id") or "").split("#")
        child = id_fields[1] if len(id_fields) > 1 else ""
        if child and child not in self._agents_with_counts:
            chain = self._chain(row, child, event.identifier("subagent_name"))
            model = event.get("model")
            self.log.append(chain.request(row.origin, usage, model, {}, end_s, start_s))
        else:
            self._event_times[child or _agent_of(row), usage.prompt].append((end_s, start_s))

    def _chain(self, row: Row, agent: str, agent_type: str | None) -> AgentChain:
        if agent not in self._chains:
            session = row.identifier("sessionId")
            sender = Sender(None, agent, None if agent == session else session)
            kind = f"{NAME} {row.get('version')} {agent_type}"
            self._chains[agent] = AgentChain(sender, kind, self._options)
        return self._chains[agent]


def _usage(counts: Row, names: tuple[str, ...]) -> TokenCounts:
    prompt, output, reasoning, total, cached = map(counts.count, names)
    if not prompt:
        return TokenCounts()
    return TokenCounts(
        prompt, output_with_reasoning(output, reasoning, (total or 0) - prompt), cached
    )
