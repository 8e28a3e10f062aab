"""Read Gemini CLI's chats: a header and then messages, either one per line or all in one object.

Each `gemini` message is one request, however often it is rewritten. A chat of the kind `subagent`
is a subagent. The parent joins a subagent at its first request after that subagent ends.
"""

from collections.abc import Iterator
from pathlib import PurePath

from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.logs.agent_chain import AgentChain, join_children, output_with_reasoning
from treeplay.traces.infer.logs.request import LoggedRequest, LogHeader, absent_log, damaged_line
from treeplay.traces.model import Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "gemini-cli"


def claims(row: Row) -> bool:
    return {"sessionId", "projectHash", "startTime"} <= row.value.keys()


def read_opening(rows: Iterator[Row], file_name: str) -> LogHeader | None:
    header = next(rows)
    keys = [header.required(header.identifier, "sessionId")]
    folder = PurePath(file_name).parent.name  # a subagent's folder is named after its parent
    if header.get("kind") == "subagent" and folder not in ("chats", ""):
        keys.append(folder)
    return LogHeader(header.time_s("startTime") or 0.0, keys)


def read_requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    chats: dict[str, _Chat] = {}
    for rows in files:
        chat = None
        for row in rows:
            try:
                if claims(row):
                    chat = _Chat(row)
                    chat = chats.setdefault(chat.name, chat)
                if chat:
                    chat.add(row)
            except Malformed:
                yield damaged_line(row.origin)
    main = next((chat.name for chat in chats.values() if not chat.is_child), None)
    parents = {child: chat.name for chat in chats.values() for child in chat.children}
    present = {chat.session for chat in chats.values()}
    log = []
    for chat in chats.values():
        parent = parents.get(chat.session, main) if chat.is_child else None
        chain = AgentChain(Sender(None, chat.name, parent), NAME, options)
        for item in chat.requests(chain):
            if isinstance(item, Skipped):
                yield item
            else:
                log.append(item)
        for child, origin in chat.children.items():
            if child not in present:
                yield absent_log(origin)
    join_children(log)
    yield from log


class _Chat:
    """A chat holds the latest version of each message of one agent, in order."""

    def __init__(self, header: Row) -> None:
        self.session = header.required(header.identifier, "sessionId")
        self.is_child = header.get("kind") == "subagent"
        # In the first layout, a subagent has the id of its parent.
        self.name = f"{self.session} {header.get('startTime')}" if self.is_child else self.session
        self.children: dict[str, str] = {}  # where this chat names each subagent
        self._entries: dict[object, Row] = {}  # a message is written again whenever it changes

    def add(self, row: Row) -> None:
        update = row.inner("$set")
        if update and (history := update.objects("messages")):
            # A `$set` may hold the only copy of a message, but never a newer copy.
            for message in history:
                self._entries.setdefault(message.identifier("id"), message)
        if row.get("$rewindTo") or (update and update.get("messages")):
            self._entries[len(self._entries)] = update or row
        messages = row.objects("messages") if claims(row) else [row]
        for message in messages or ():
            if name := message.identifier("id"):
                self._entries[name] = message
            for call in message.objects("toolCalls") or ():
                if child := call.identifier("agentId"):
                    self.children[child] = row.origin

    def requests(self, chain: AgentChain) -> Iterator[LoggedRequest | Skipped]:
        # If some replies have counts, one without them was written by the CLI and not the model.
        has_counts = any(entry.get("tokens") for entry in self._entries.values())
        request_before: dict[object, LoggedRequest | None] = {}  # by the id of a message
        reply_ids: dict[LoggedRequest | None, object] = {}
        for entry_id, entry in self._entries.items():
            request_before[entry_id] = chain.last
            try:
                if entry.get("type") == "user":
                    parts = _content_parts(entry)
                    message = {"role": "user", "parts": parts} if parts else {}
                    chain.add(message, entry.time_s("timestamp"))
                elif entry.get("type") == "gemini" and (entry.get("tokens") or not has_counts):
                    logged = _request(entry, chain)
                    reply_ids[logged] = entry_id
                    yield logged
                elif target := entry.identifier("$rewindTo"):
                    chain.rewind(request_before.get(target, chain.last))
                elif chain.last and (history := entry.objects("messages")):
                    # A new history that lacks the last reply is a compaction.
                    last_reply_id = reply_ids.get(chain.last)
                    if all(row.get("id") != last_reply_id for row in history):
                        chain.is_compacted = True
            except Malformed:
                yield damaged_line(entry.origin)


def _content_parts(message: Row) -> list[object]:
    """Return a message's parts without tool results, which the tool calls also hold."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    return [
        part
        for part in parts
        if part and not (isinstance(part, dict) and "functionResponse" in part)
    ]


def _request(message: Row, chain: AgentChain) -> LoggedRequest:
    calls = message.objects("toolCalls") or []
    usage = TokenCounts()
    tokens = message.inner("tokens")
    if tokens and (prompt := tokens.count("input")):
        total_less_prompt = (tokens.count("total") or 0) - prompt
        output = output_with_reasoning(
            tokens.count("output"), tokens.count("thoughts"), total_less_prompt
        )
        usage = TokenCounts(prompt, output, tokens.count("cached"))
    call_parts = [
        {"functionCall": {key: call.get(key) for key in ("id", "name", "args")}} for call in calls
    ]
    reply = {"role": "assistant", "parts": [*_content_parts(message), *call_parts]}
    end_s = message.time_s("timestamp")
    logged = chain.request(message.origin, usage, message.get("model"), reply, end_s)
    for call in calls:
        if result := call.get("result"):
            chain.add({"role": "user", "parts": result}, call.time_s("timestamp"))
    return logged
