"""Qwen Code's chats: linked lines that hold Gemini's messages, with telemetry between them."""

from collections import defaultdict
from collections.abc import Iterator

from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.log_chain import AgentChain, join_children, whole_output
from treeplay.traces.infer.logged import LoggedRequest, LogOpening, damaged_line
from treeplay.traces.model import Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "qwen-code"

# The prompt, the output, the reasoning, the total and the cache read, in a reply and in telemetry.
_IN_REPLY = (
    *("promptTokenCount", "candidatesTokenCount", "thoughtsTokenCount", "totalTokenCount"),
    "cachedContentTokenCount",
)
_IN_EVENT = (
    *("input_token_count", "output_token_count", "thoughts_token_count", "total_token_count"),
    "cached_content_token_count",
)


def claims(row: Row) -> bool:
    message = row.inner("message")
    has_parts = message is not None and "parts" in message.value
    return {"uuid", "sessionId"} <= row.value.keys() and (has_parts or "systemPayload" in row.value)


def opening(rows: Iterator[Row], file_name: str) -> LogOpening | None:
    row = next(rows)
    keys = [row.required(row.label, name) for name in ("sessionId", "uuid")]
    return LogOpening(row.time_s("timestamp") or 0.0, keys)


def requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    # A session that branches from another begins with copies of its lines.
    lines: dict[str, Row] = {}
    for row in (row for rows in files for row in rows):
        lines.setdefault(str(row.get("uuid")), row)
    chats = _Chats(options, {_agent_of(row) for row in lines.values() if row.get("usageMetadata")})
    for row in lines.values():
        try:
            chats.add(row)
        except Malformed:
            yield damaged_line(row.origin)
    join_children(chats.log, chats.forks)
    yield from chats.log


def _agent_of(row: Row) -> str:
    return str(row.get("agentId") or row.get("sessionId"))


class _Chats:
    def __init__(self, options: ReadOptions, counted: set[str]) -> None:
        self.log: list[LoggedRequest] = []
        self.forks: set[str] = set()
        self._options = options
        self._counted = counted  # the agents whose replies have counts
        self._chains: dict[str, AgentChain] = {}
        self._last_at: dict[str | None, LoggedRequest | None] = {}  # by the id of a line
        self._times: dict[object, list[tuple[float | None, float | None]]] = defaultdict(list)

    def add(self, row: Row) -> None:
        agent, at_s, message = _agent_of(row), row.time_s("timestamp"), row.inner("message")
        chain = self._chain(row, agent, row.label("agentName"))
        chain.rewind(self._last_at.get(row.label("parentUuid"), chain.last))
        if chain.last and chain.last.sender.agent != agent and not chain.sender.parent:
            chain.sender = SentBy(None, agent, chain.last.sender.agent)
            self.forks.add(agent)
        payload = row.inner("systemPayload")
        event = payload and payload.inner("uiEvent")
        if event and event.get("event.name") == "qwen-code.api_response":
            self._add_event(row, event, at_s)
        elif row.get("subtype") == "chat_compression":
            chain.compact()
        elif message and row.get("type") != "assistant":
            chain.add({"role": "user", "parts": message.get("parts")}, at_s)
        elif message:
            reply = {"role": "assistant", "parts": message.get("parts")}
            if row.get("usageMetadata") or (agent not in self._counted and not row.get("agentId")):
                usage = _usage(row.inner("usageMetadata") or row, _IN_REPLY)
                end_s, start_s = (self._times[agent, usage.prompt] or [(at_s, None)]).pop(0)
                model = row.get("model")
                self.log.append(chain.request(row.origin, usage, model, reply, end_s, start_s))
            else:  # a subagent writes each call of a tool on a line of its own
                chain.add(reply)
        self._last_at[row.label("uuid")] = chain.last

    def _add_event(self, row: Row, event: Row, end_s: float | None) -> None:
        """Note the times of a request. For a subagent with no log, this is all that is known."""
        usage = _usage(event, _IN_EVENT)
        start_s = end_s and end_s - event.duration("duration_ms") / 1000
        # A subagent's prompt id is SESSION#SUBAGENT#ROUND.
        child = "".join((event.label("prompt_id") or "").split("#")[1:2])
        if child and child not in self._counted:
            chain = self._chain(row, child, event.label("subagent_name"))
            model = event.get("model")
            self.log.append(chain.request(row.origin, usage, model, {}, end_s, start_s))
        else:
            self._times[child or _agent_of(row), usage.prompt].append((end_s, start_s))

    def _chain(self, row: Row, agent: str, agent_type: str | None) -> AgentChain:
        if agent not in self._chains:
            session = row.label("sessionId")
            sender = SentBy(None, agent, None if agent == session else session)
            kind = f"{NAME} {row.get('version')} {agent_type}"
            self._chains[agent] = AgentChain(sender, kind, self._options)
        return self._chains[agent]


def _usage(counts: Row, names: tuple[str, ...]) -> TokenCounts:
    prompt, output, reasoning, total, cached = map(counts.count, names)
    if not prompt:
        return TokenCounts()
    return TokenCounts(prompt, whole_output(output, reasoning, (total or 0) - prompt), cached)
