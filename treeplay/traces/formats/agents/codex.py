"""Codex's rollouts: a file for each thread, with its items and a count of tokens for each reply."""

import re
from collections import ChainMap
from collections.abc import Iterator

from msgspec import Struct

from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.logged import LoggedRequest, LogOpening, damaged_line
from treeplay.traces.infer.messages import tokens_shown
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "codex"

_LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_THREAD_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_IMPORTED_TURN = "external-import-turn-"  # of a session that another agent had
_AT_ONCE_S = 0.05  # lines this close were written together; no reply is that fast


class _Response(Struct):
    logged: LoggedRequest
    key: object  # a fork repeats its parent's replies with new times, but with this unchanged
    ordinal: int  # of its first line
    is_imported: bool
    is_counted: bool = False
    is_whole: bool = False  # it ends with an answer


def claims(row: Row) -> bool:
    if row.get("type") in _LINE_TYPES:
        return isinstance(row.get("payload"), dict)
    return _header_of(row) is not None


def opening(rows: Iterator[Row], file_name: str) -> LogOpening | None:
    for row in rows:
        try:
            thread = _Thread(_header_of(row) or Row({}, row.origin), ReadOptions())
            keys = [thread.id, thread.parent, thread.forked_from, thread.base]
            keys += _THREAD_ID.findall(file_name.rpartition("/")[2])
            return LogOpening(
                thread.at_s or row.time_s("timestamp") or 0.0, list(filter(None, keys))
            )
        except Malformed:
            continue
    return None


def requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    threads: list[_Thread] = []
    for rows in files:
        thread = None
        for row in rows:
            try:
                header = _header_of(row)
                if thread is None or (header and not thread.owns(header)):
                    threads.append(thread := _Thread(header or Row({}, row.origin), options))
                for line in row.objects("items") or [row]:
                    thread.add(line)
            except Malformed:
                yield damaged_line(row.origin)
    threads.sort(key=lambda each: (each.began_s, each.base_end))
    for place, thread in enumerate(threads):
        yield from thread.own_requests(threads[:place])


def _header_of(row: Row) -> Row | None:
    if row.get("type") == "session_meta":
        return row.inner("payload")
    header = row.inner("session") if "items" in row.value else row  # the first versions' layouts
    keys = header.value.keys() if header else set()
    is_header = {"id", "timestamp", "instructions"} <= keys and keys.isdisjoint(("model", "input"))
    return header if is_header else None


class _Thread:
    def __init__(self, header: Row, options: ReadOptions) -> None:
        self.id = header.label("id") or header.origin.rpartition(":")[0]
        # A thread that is rewound goes on in a new file, whose name ends with an id of its own.
        self.rollout = [self.id, *_THREAD_ID.findall(header.origin.rpartition("/")[2])][-1]
        self.at_s = self.began_s = header.time_s("timestamp") or 0.0
        base = header.inner("history_base") or Row({}, header.origin)
        self.base = base.label("thread_id")  # the rollout whose first lines come before its own
        self.base_end = base.count("end_ordinal_exclusive") or 0
        self._ordinal = self.base_end - 1
        self._own_from = header.count("subagent_history_start_ordinal") or 0
        self._has_times = False
        self._history: list[tuple[int, LoggedRequest]] = []  # requests, by their ordinals
        self._by_key: dict[object, LoggedRequest] = {}  # its own and those that it repeats
        self.forked_from = header.label("forked_from_id")
        source = header.inner("source")
        child = source and source.inner("subagent")
        spawn = (child and child.inner("thread_spawn")) or header
        self.parent = spawn.label("parent_thread_id") or header.label("parent_thread_id")
        self._kind = f"{header.get('cli_version')} {spawn.get('agent_role')} {bool(child)}"
        self._model = self._turn = self._total = ""
        self._copied_from: set[str | None] = {self.id}
        self._keeps_text = options.sends_text
        self._replies: list[_Response] = []
        self._open: _Response | None = None  # it has begun, and its tokens are not yet counted
        self._records: set[str] = set()  # the ids of responses
        self._unmatched: TokenCounts | None = None  # one line gave it, and another may repeat it
        self._has_lines = self._is_compacted = False
        self._has_records = False  # in this turn
        self._asked_s, self._counted_s = self.at_s, -1.0
        self._said: list[Row] = []  # since the last request began

    def owns(self, header: Row) -> bool:
        """A fork opens with its parents' headers. Any other header begins another thread."""
        if not self._has_lines:
            self._copied_from.add(header.label("id"))
        return header.label("id") in self._copied_from

    def add(self, line: Row) -> None:
        kind, payload = line.get("type"), line.inner("payload") or line
        self.at_s = line.time_s("timestamp") or self.at_s
        self._has_times |= payload is not line
        self._ordinal = line.count("ordinal") or self._ordinal + 1
        self._has_lines |= kind != "session_meta" and _header_of(line) is None
        if kind == "response_item" or (payload is line and isinstance(kind, str)):
            self._add_item(payload)
        elif kind == "turn_context" or payload.get("type") == "task_started":
            self._turn = payload.label("turn_id") or self._turn
            self._has_records &= kind == "turn_context"
            self._model = payload.label("model") or self._model
            self._asked_s = self.at_s
        elif kind == "session_meta":
            self._asked_s = self.at_s
        elif kind == "compacted":
            self._is_compacted, self._open = True, None
            self._said = payload.objects("replacement_history") or []
        elif kind == "token_usage_record" and (usage := payload.inner("usage")):
            response = payload.label("response_id") or line.origin
            if response not in self._records:
                self._records.add(response)
                self._has_records = True
                self._count(line, usage_of(usage))
        elif payload.get("type") == "turn_aborted" and self._open:
            self._open.is_whole = False
        elif info := _token_info(payload):
            total, self._total = self._total, str(info.get("total_token_usage"))
            is_new = total != self._total and not self._has_records  # it repeats them, later
            if is_new and (usage := info.inner("last_token_usage")):
                self._count(line, usage_of(usage))

    def _add_item(self, item: Row) -> None:
        if _is_asking(item):
            self._asked_s = self.at_s
        elif not _is_replying(item):
            return
        elif not self._is_of_counted_reply():
            if self._open is None or self._was_asked:
                self._open = self._begin(item)
            self._open.logged.api_time_s = max(self.at_s - self._open.logged.start_s, 0.0)
            self._open.logged.guessed_output += tokens_shown(item.value)
            self._open.is_whole = (
                item.get("role") == "assistant" and item.get("phase") != "commentary"
            )
        self._said.append(item)

    @property
    def _was_asked(self) -> bool:
        return bool(self._said) and _is_asking(self._said[-1])

    def _is_of_counted_reply(self) -> bool:
        """Some versions write a reply's items just after its count."""
        return self.at_s - self._counted_s < _AT_ONCE_S and not self._was_asked

    def _begin(self, line: Row) -> _Response:
        logged = LoggedRequest(origin=line.origin, timed=True, start_s=self._asked_s)
        logged.is_of_own_log = True
        logged.kind, logged.is_compacted = f"{self._kind} {self._model}", self._is_compacted
        logged.added_tokens = sum(tokens_shown(item.value) for item in self._said)
        logged.added = [item.value for item in self._said] if self._keeps_text else []
        logged.awaits = [name for item in self._said for name in _reported(item.value)]
        self._said, self._is_compacted, self._unmatched = [], False, None
        is_imported = self._turn.startswith(_IMPORTED_TURN)
        self._replies.append(
            _Response(logged, (self.id, self._ordinal), self._ordinal, is_imported)
        )
        return self._replies[-1]

    def _count(self, line: Row, usage: TokenCounts) -> None:
        if usage == self._unmatched or not usage.prompt:  # no input: the size after a compaction
            self._unmatched = None
            return
        reply = self._open or self._begin(line)
        if not self._open:
            reply.logged.api_time_s = max(self.at_s - reply.logged.start_s, 0.0)
        reply.logged.usage, reply.key, reply.is_counted = usage, (self._turn, usage), True
        self._open, self._unmatched, self._counted_s = None, usage, self.at_s

    def own_requests(self, older: "list[_Thread]") -> Iterator[LoggedRequest]:
        """Yield its requests, less the history that it repeats or that another file has."""
        names = {self.parent, self.forked_from, *self._copied_from}
        copies = ChainMap(*(each._by_key for each in older if each.id in names))
        base = next((each for each in older if each.rollout == self.base), None)
        forked = next((each for each in reversed(older) if each.id == self.forked_from), None)
        earlier = base.last_before(self.base_end) if base else None
        parent = self.parent or self.forked_from
        if earlier:
            self._history.append((-1, earlier))
            parent = parent or (earlier.sender.agent if earlier.sender.agent != self.id else None)
        is_resumed, is_opening = bool(self.base), True
        held: list[LoggedRequest] = []  # replies that were no requests, but are in the next prompt
        has_counts = any(reply.is_counted for reply in self._replies)
        for reply in self._replies:
            logged = reply.logged
            if reply.key in copies:
                earlier, held = copies[reply.key], []
            elif reply.is_imported or self._is_repeated(reply, earlier, is_opening):
                is_resumed = True
                held.append(logged)
                continue
            elif has_counts and not (reply.is_counted or reply.is_whole):  # it was broken off
                held.append(logged)
                continue
            else:
                _take_over(logged, held)
                logged.sender, logged.follows = SentBy(None, self.id, parent), earlier
                if not earlier and forked and not self.base:
                    # Its copy of the history may lack the tools' calls, so it shares only a part.
                    logged.follows = forked.last_at(self.began_s)
                    logged.is_compacted = True
                logged.is_resumed = is_resumed and not logged.follows
                logged.spawner = None if self.parent else logged.follows
                earlier, held, is_opening = logged, [], False
                yield logged
            self._by_key[reply.key] = earlier
            self._history.append((reply.ordinal, earlier))

    def last_before(self, ordinal: int) -> LoggedRequest | None:
        return next((logged for at, logged in reversed(self._history) if at < ordinal), None)

    def last_at(self, at_s: float) -> LoggedRequest | None:
        return next((each for _, each in reversed(self._history) if each.start_s <= at_s), None)

    def _is_repeated(
        self, reply: _Response, earlier: LoggedRequest | None, is_opening: bool
    ) -> bool:
        """Return whether a reply is history that was written all at once, and never asked for."""
        logged = reply.logged
        took_no_time = self._has_times and logged.api_time_s < _AT_ONCE_S
        has_origin = self.parent or self.forked_from or self.base or len(self._copied_from) > 1
        if not (is_opening and has_origin):
            return took_no_time and not reply.is_counted
        return (
            took_no_time
            or reply.ordinal < self._own_from <= self._replies[-1].ordinal
            or (self._has_times and logged.end_s < self.began_s)
            or bool(earlier and reply.is_counted and logged.usage == earlier.usage)
        )


def _take_over(logged: LoggedRequest, held: list[LoggedRequest]) -> None:
    parts = [*held, logged]
    logged.added = [item for each in parts for item in each.added]
    logged.added_tokens = sum(each.added_tokens or 0 for each in parts)
    logged.awaits = [name for each in parts for name in each.awaits]
    logged.is_compacted = any(each.is_compacted for each in parts)


def _token_info(payload: Row) -> Row | None:
    return payload.inner("info") if payload.get("type") == "token_count" else None


def _is_replying(item: Row) -> bool:
    kind = str(item.get("type"))
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _is_asking(item: Row) -> bool:
    kind = str(item.get("type"))
    return kind.endswith("_output") or (kind == "message" and item.get("role") != "assistant")


def _reported(item: JsonObject) -> list[str]:
    """The threads whose end a tool's result, or a notification, tells of."""
    text = str(item.get("output") or (item.get("content") if item.get("role") == "user" else ""))
    is_report = "<subagent_notification>" in text or text.startswith('{"status":')
    return _THREAD_ID.findall(text) if is_report else []
