"""Read Codex's rollouts. Each file holds one thread's items, and token counts for each reply.

- A request is a `token_usage_record`, or else a `token_count` whose total has changed. It starts at
  the last input before it, and ends at its last item. A reply with no counts, as in the first
  layouts, is estimated from its text.
- A thread that names a parent is a subagent. The parent joins it at the result of a wait, or at a
  notification.
- A resumed thread continues as the same agent. A fork is always a subagent that nothing waits for,
  and follows its copied lines or its `history_base`.
- History that a thread copies from its parent, or imports from another agent, is not a request.

An ordinal is the number of a line in its thread.
"""

import re
from collections import ChainMap
from collections.abc import Iterator

from msgspec import Struct

from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.logs.request import LoggedRequest, LogHeader, damaged_line
from treeplay.traces.infer.messages import estimate_visible_tokens
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "codex"

_LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_THREAD_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_IMPORTED_TURN_PREFIX = "external-import-turn-"  # marks history imported from another agent
_SAME_WRITE_S = 0.05  # lines this close were written together, as no reply is that fast


class _Reply(Struct):
    logged: LoggedRequest
    key: object  # stays the same when a fork copies the reply with a new time
    ordinal: int  # of its first line
    is_imported: bool
    has_counts: bool = False
    ends_with_answer: bool = False  # its last item is a final assistant message


def claims(row: Row) -> bool:
    if row.get("type") in _LINE_TYPES:
        return isinstance(row.get("payload"), dict)
    return _header_of(row) is not None


def read_opening(rows: Iterator[Row], file_name: str) -> LogHeader | None:
    for row in rows:
        try:
            thread = _Thread(_header_of(row) or Row({}, row.origin), ReadOptions())
            keys = [thread.id, thread.parent, thread.forked_from, thread.base]
            keys += _THREAD_ID.findall(file_name.rpartition("/")[2])
            return LogHeader(
                thread.at_s or row.time_s("timestamp") or 0.0, list(filter(None, keys))
            )
        except Malformed:
            continue
    return None


def read_requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    threads: list[_Thread] = []
    for rows in files:
        thread = None
        for row in rows:
            try:
                header = _header_of(row)
                if thread is None or (header and not thread.owns(header)):
                    thread = _Thread(header or Row({}, row.origin), options)
                    threads.append(thread)
                for line in row.objects("items") or [row]:
                    thread.add(line)
            except Malformed:
                yield damaged_line(row.origin)
    threads.sort(key=lambda thread: (thread.start_s, thread.base_end_ordinal))
    for index, thread in enumerate(threads):
        yield from thread.own_requests(threads[:index])


def _header_of(row: Row) -> Row | None:
    if row.get("type") == "session_meta":
        return row.inner("payload")
    # The first layouts have a bare header line, or one object with `session` and `items`.
    header = row.inner("session") if "items" in row.value else row
    keys = header.value.keys() if header else set()
    is_header = {"id", "timestamp", "instructions"} <= keys and keys.isdisjoint(("model", "input"))
    return header if is_header else None


class _Thread:
    """A thread collects its lines into replies, and then yields those that were requests."""

    def __init__(self, header: Row, options: ReadOptions) -> None:
        # The header places the thread among the others.
        self.id = header.identifier("id") or header.origin.rpartition(":")[0]
        # A rewound thread continues in a new file, whose name ends with a new rollout id.
        self.rollout = [self.id, *_THREAD_ID.findall(header.origin.rpartition("/")[2])][-1]
        self.start_s = header.time_s("timestamp") or 0.0
        base = header.inner("history_base") or Row({}, header.origin)
        self.base = base.identifier("thread_id")  # the rollout whose first lines precede this one's
        self.base_end_ordinal = base.count("end_ordinal_exclusive") or 0
        self._first_own_ordinal = header.count("subagent_history_start_ordinal") or 0
        self.forked_from = header.identifier("forked_from_id")
        source = header.inner("source")
        subagent = source.inner("subagent") if source else None
        spawn = header
        if subagent:
            spawn = subagent.inner("thread_spawn") or header
        self.parent = spawn.identifier("parent_thread_id") or header.identifier("parent_thread_id")
        self._kind = f"{header.get('cli_version')} {spawn.get('agent_role')} {bool(subagent)}"
        self._keeps_text = options.sends_text

        # `add` updates these with each line.
        self.at_s = self.start_s  # of the latest line
        self._ordinal = self.base_end_ordinal - 1
        self._has_times = False
        self._model = self._turn = self._total_usage = ""
        self._header_ids: set[str | None] = {self.id}  # its own, and those of copied headers
        self._is_past_headers = False
        self._replies: list[_Reply] = []
        self._open_reply: _Reply | None = None  # a reply that has begun, but has no counts yet
        self._response_ids: set[str] = set()
        self._last_usage: TokenCounts | None = None  # a second line may repeat these counts
        self._turn_has_records = False
        self._is_compacted = False
        self._last_input_s = self.start_s
        self._last_count_s = -1.0
        self._new_items: list[Row] = []  # since the last request began

        # `own_requests` fills these, and later threads look up their copied history in them.
        self._history: list[tuple[int, LoggedRequest]] = []  # each request with its ordinal
        self._by_key: dict[object, LoggedRequest] = {}  # both its own requests and copied ones

    def owns(self, header: Row) -> bool:
        """Return whether a header belongs to this thread, and does not begin another.

        A fork's file opens with copies of its ancestors' headers.
        """
        if not self._is_past_headers:
            self._header_ids.add(header.identifier("id"))
        return header.identifier("id") in self._header_ids

    def add(self, line: Row) -> None:
        kind = line.get("type")
        payload = line.inner("payload") or line
        self.at_s = line.time_s("timestamp") or self.at_s
        self._has_times |= payload is not line
        self._ordinal = line.count("ordinal") or self._ordinal + 1
        self._is_past_headers |= kind != "session_meta" and _header_of(line) is None
        if kind == "response_item" or (payload is line and isinstance(kind, str)):
            self._add_item(payload)
        elif kind == "turn_context" or payload.get("type") == "task_started":
            self._turn = payload.identifier("turn_id") or self._turn
            if kind != "turn_context":
                self._turn_has_records = False
            self._model = payload.identifier("model") or self._model
            self._last_input_s = self.at_s
        elif kind == "session_meta":
            self._last_input_s = self.at_s
        elif kind == "compacted":
            self._is_compacted = True
            self._open_reply = None
            self._new_items = payload.objects("replacement_history") or []
        elif kind == "token_usage_record" and (usage := payload.inner("usage")):
            response_id = payload.identifier("response_id") or line.origin
            if response_id not in self._response_ids:
                self._response_ids.add(response_id)
                self._turn_has_records = True
                self._add_counts(line, usage_of(usage))
        elif payload.get("type") == "turn_aborted" and self._open_reply:
            self._open_reply.ends_with_answer = False
        elif info := _token_info(payload):
            previous_total = self._total_usage
            self._total_usage = str(info.get("total_token_usage"))
            # In a turn that has usage records, a later `token_count` only repeats them.
            is_new = previous_total != self._total_usage and not self._turn_has_records
            if is_new and (usage := info.inner("last_token_usage")):
                self._add_counts(line, usage_of(usage))

    def _add_item(self, item: Row) -> None:
        if _is_input_item(item):
            self._last_input_s = self.at_s
        elif not _is_reply_item(item):
            return
        elif not self._follows_count_at_once():
            if self._open_reply is None or self._last_item_is_input:
                self._open_reply = self._begin_reply(item)
            logged = self._open_reply.logged
            logged.api_time_s = max(self.at_s - logged.start_s, 0.0)
            logged.estimated_output_tokens += estimate_visible_tokens(item.value)
            self._open_reply.ends_with_answer = (
                item.get("role") == "assistant" and item.get("phase") != "commentary"
            )
        self._new_items.append(item)

    @property
    def _last_item_is_input(self) -> bool:
        return bool(self._new_items) and _is_input_item(self._new_items[-1])

    def _follows_count_at_once(self) -> bool:
        """Return whether the current item belongs to the reply that was just counted.

        Some versions write a reply's items right after its counts.
        """
        return self.at_s - self._last_count_s < _SAME_WRITE_S and not self._last_item_is_input

    def _begin_reply(self, line: Row) -> _Reply:
        logged = LoggedRequest(origin=line.origin, is_timed=True, start_s=self._last_input_s)
        logged.is_from_agent_log = True
        logged.kind = f"{self._kind} {self._model}"
        logged.is_compacted = self._is_compacted
        logged.added_tokens = sum(estimate_visible_tokens(item.value) for item in self._new_items)
        logged.added = [item.value for item in self._new_items] if self._keeps_text else []
        logged.awaits = [name for item in self._new_items for name in _finished_threads(item.value)]
        self._new_items = []
        self._is_compacted = False
        self._last_usage = None
        is_imported = self._turn.startswith(_IMPORTED_TURN_PREFIX)
        self._replies.append(_Reply(logged, (self.id, self._ordinal), self._ordinal, is_imported))
        return self._replies[-1]

    def _add_counts(self, line: Row, usage: TokenCounts) -> None:
        # Counts with no input only report the context size after a compaction.
        if usage == self._last_usage or not usage.prompt:
            self._last_usage = None
            return
        reply = self._open_reply or self._begin_reply(line)
        if not self._open_reply:
            reply.logged.api_time_s = max(self.at_s - reply.logged.start_s, 0.0)
        reply.logged.usage = usage
        reply.key = (self._turn, usage)
        reply.has_counts = True
        self._open_reply = None
        self._last_usage = usage
        self._last_count_s = self.at_s

    def own_requests(self, older: "list[_Thread]") -> Iterator[LoggedRequest]:
        """Yield this thread's requests, without the history that it copies from `older` threads."""
        ancestor_ids = {self.parent, self.forked_from, *self._header_ids}
        copies = ChainMap(*(thread._by_key for thread in older if thread.id in ancestor_ids))
        base = next((thread for thread in older if thread.rollout == self.base), None)
        forked = next((thread for thread in reversed(older) if thread.id == self.forked_from), None)
        earlier = base.last_before(self.base_end_ordinal) if base else None
        parent = self.parent or self.forked_from
        if earlier:
            self._history.append((-1, earlier))
            if not parent:
                parent = None if earlier.sender.agent == self.id else earlier.sender.agent
        is_resumed = bool(self.base)
        is_first = True
        skipped: list[LoggedRequest] = []  # replies that are not requests, but join the next prompt
        has_counts = any(reply.has_counts for reply in self._replies)
        for reply in self._replies:
            logged = reply.logged
            if reply.key in copies:
                earlier = copies[reply.key]
                skipped = []
            elif reply.is_imported or self._is_copied_history(reply, earlier, is_first):
                is_resumed = True
                skipped.append(logged)
                continue
            elif has_counts and not (reply.has_counts or reply.ends_with_answer):
                skipped.append(logged)  # the reply was interrupted
                continue
            else:
                _merge_skipped_replies(logged, skipped)
                logged.sender = Sender(None, self.id, parent)
                logged.follows = earlier
                if not earlier and forked and not self.base:
                    # A fork's copy of the history may lack the tool calls, so it shares only part.
                    logged.follows = forked.last_at(self.start_s)
                    logged.is_compacted = True
                logged.is_resumed = is_resumed and not logged.follows
                logged.spawner = None if self.parent else logged.follows
                earlier = logged
                skipped = []
                is_first = False
                yield logged
            self._by_key[reply.key] = earlier
            self._history.append((reply.ordinal, earlier))

    def last_before(self, ordinal: int) -> LoggedRequest | None:
        return next((logged for at, logged in reversed(self._history) if at < ordinal), None)

    def last_at(self, at_s: float) -> LoggedRequest | None:
        return next(
            (logged for _, logged in reversed(self._history) if logged.start_s <= at_s), None
        )

    def _is_copied_history(
        self, reply: _Reply, earlier: LoggedRequest | None, is_first: bool
    ) -> bool:
        """Return whether a reply is history that was copied in, and not a request of its own."""
        logged = reply.logged
        took_no_time = self._has_times and logged.api_time_s < _SAME_WRITE_S
        has_ancestor = self.parent or self.forked_from or self.base or len(self._header_ids) > 1
        if not (is_first and has_ancestor):
            return took_no_time and not reply.has_counts
        return (
            took_no_time
            or reply.ordinal < self._first_own_ordinal <= self._replies[-1].ordinal
            or (self._has_times and logged.end_s < self.start_s)
            or bool(earlier and reply.has_counts and logged.usage == earlier.usage)
        )


def _merge_skipped_replies(logged: LoggedRequest, skipped: list[LoggedRequest]) -> None:
    """Add to a request the messages of the skipped replies before it."""
    parts = [*skipped, logged]
    logged.added = [item for part in parts for item in part.added]
    logged.added_tokens = sum(part.added_tokens or 0 for part in parts)
    logged.awaits = [name for part in parts for name in part.awaits]
    logged.is_compacted = any(part.is_compacted for part in parts)


def _token_info(payload: Row) -> Row | None:
    return payload.inner("info") if payload.get("type") == "token_count" else None


def _is_reply_item(item: Row) -> bool:
    kind = str(item.get("type"))
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _is_input_item(item: Row) -> bool:
    kind = str(item.get("type"))
    return kind.endswith("_output") or (kind == "message" and item.get("role") != "assistant")


def _finished_threads(item: JsonObject) -> list[str]:
    """Return the threads that a tool result or a notification reports as finished."""
    content = item.get("content") if item.get("role") == "user" else ""
    text = str(item.get("output") or content)
    is_report = "<subagent_notification>" in text or text.startswith('{"status":')
    return _THREAD_ID.findall(text) if is_report else []
