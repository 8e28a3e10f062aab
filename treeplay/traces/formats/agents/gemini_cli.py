"""Gemini CLI's chats: a header and then messages, a line each, or all in one object."""

from collections.abc import Iterator
from pathlib import PurePath

from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.log_chain import AgentChain, join_children, whole_output
from treeplay.traces.infer.logged import LoggedRequest, LogOpening, absent_log, damaged_line
from treeplay.traces.model import Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "gemini-cli"


def claims(row: Row) -> bool:
    return {"sessionId", "projectHash", "startTime"} <= row.value.keys()


def opening(rows: Iterator[Row], file_name: str) -> LogOpening | None:
    header = next(rows)
    keys = [header.required(header.label, "sessionId")]
    folder = PurePath(file_name).parent.name  # a subagent's is named after its parent
    if header.get("kind") == "subagent" and folder not in ("chats", ""):
        keys.append(folder)
    return LogOpening(header.time_s("startTime") or 0.0, keys)


def requests(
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
    log = []
    for chat in chats.values():
        parent = parents.get(chat.session, main) if chat.is_child else None
        chain = AgentChain(SentBy(None, chat.name, parent), NAME, options)
        for item in chat.requests(chain):
            if isinstance(item, Skipped):
                yield item
            else:
                log.append(item)
        present = {each.session for each in chats.values()}
        yield from (absent_log(at) for child, at in chat.children.items() if child not in present)
    join_children(log)
    yield from log


class _Chat:
    def __init__(self, header: Row) -> None:
        self.session = header.required(header.label, "sessionId")
        self.is_child = header.get("kind") == "subagent"
        # In the first layout, a subagent has the id of its parent.
        self.name = f"{self.session} {header.get('startTime')}" if self.is_child else self.session
        self.children: dict[str, str] = {}  # each with where it is named
        self._entries: dict[object, Row] = {}  # a message is written again whenever it changes

    def add(self, row: Row) -> None:
        update = row.inner("$set")
        if update and (history := update.objects("messages")):
            for message in history:  # it may hold the only copy of one, but never a newer one
                self._entries.setdefault(message.label("id"), message)
        if row.get("$rewindTo") or (update and update.get("messages")):
            self._entries[len(self._entries)] = update or row
        for message in (row.objects("messages") or []) if claims(row) else [row]:
            if name := message.label("id"):
                self._entries[name] = message
            for call in message.objects("toolCalls") or ():
                if child := call.label("agentId"):
                    self.children[child] = row.origin

    def requests(self, chain: AgentChain) -> Iterator[LoggedRequest | Skipped]:
        # A reply with no counts, among others with them, is one that the CLI made up.
        has_counts = any(entry.get("tokens") for entry in self._entries.values())
        before: dict[object, LoggedRequest | None] = {}  # the last request before each message
        names: dict[LoggedRequest | None, object] = {}  # the id of each request's reply
        for name, entry in self._entries.items():
            before[name] = chain.last
            try:
                if entry.get("type") == "user":
                    said = {"role": "user", "parts": _words(entry)}
                    chain.add(said if said["parts"] else {}, entry.time_s("timestamp"))
                elif entry.get("type") == "gemini" and (entry.get("tokens") or not has_counts):
                    names[logged := _request(entry, chain)] = name
                    yield logged
                elif target := entry.label("$rewindTo"):
                    chain.rewind(before.get(target, chain.last))
                elif chain.last and (history := entry.objects("messages")):
                    chain.is_compacted |= all(m.get("id") != names.get(chain.last) for m in history)
            except Malformed:
                yield damaged_line(entry.origin)


def _words(message: Row) -> list[object]:
    """Return the parts of a message, less the results of tools, which their calls also hold."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    return [p for p in parts if p and not (isinstance(p, dict) and "functionResponse" in p)]


def _request(message: Row, chain: AgentChain) -> LoggedRequest:
    calls, usage = message.objects("toolCalls") or [], TokenCounts()
    if (tokens := message.inner("tokens")) and (prompt := tokens.count("input")):
        rest = (tokens.count("total") or 0) - prompt
        output = whole_output(tokens.count("output"), tokens.count("thoughts"), rest)
        usage = TokenCounts(prompt, output, tokens.count("cached"))
    called = [{"functionCall": {k: call.get(k) for k in ("id", "name", "args")}} for call in calls]
    reply = {"role": "assistant", "parts": [*_words(message), *called]}
    end_s = message.time_s("timestamp")
    logged = chain.request(message.origin, usage, message.get("model"), reply, end_s)
    for call in (call for call in calls if call.get("result")):
        chain.add({"role": "user", "parts": call.get("result")}, call.time_s("timestamp"))
    return logged
