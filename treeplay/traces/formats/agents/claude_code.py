"""Read Claude Code's session logs.

Each line holds one content block of a message, and names its parent line.

- A request is the set of lines with one `message.id` and one prompt size. It starts at the last
  user line or attachment before it, and ends at its own last line.
- A subagent's lines are in `subagents/`, in a file beside the session, or inline (version 1). If
  they are missing, the subagent is rebuilt from its parent's `progress` lines.
- A parent joins a subagent at the tool result, or at the notification of a background agent.
- A resumed session continues as the same agent. If the original session continues too, the later
  one is a fork: a subagent that nothing waits for. Copied requests count once.
- An output count that is far below the estimate from the reply's text is replaced by the estimate.

The log lacks the system prompt and the tools, and requests for titles, web searches and compaction.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from msgspec import Struct

from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.logs.request import LoggedRequest, LogHeader, absent_log, damaged_line
from treeplay.traces.infer.messages import estimate_visible_tokens
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "claude-code"

_METADATA_LINE_TYPES = ("summary", "file-history-snapshot")
_SESSION_FILE = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}(?=\.jsonl)")
_SUBAGENT_FILE = re.compile(r"/([0-9a-f-]{36})/subagents/(?:.*/)?agent-[^/]*\.jsonl[^/]*$")
_TASK_ID = re.compile(r"<task-id>([^<]+)</task-id>")
_SPAWNING_TOOLS = ("Agent", "Task")
# The output count is first written as a stream begins, and some versions never write the final
# one. A count is trusted only if it reaches this share of the estimate from the reply's text.
_MIN_OUTPUT_SHARE = 0.25
_MIN_OUTPUT_SHARE_WITHOUT_STOP_REASON = 0.75
# A subagent is a fork if its first request reads this share of its parent's prompt from the cache.
_MIN_FORK_CACHE_SHARE = 0.9
_NO_COUNTS_MESSAGE = (
    "the log looks like Claude Code's, but has no token counts; "
    "record the agent with treeplay record"
)


class _Call(Struct, eq=False):
    """A call is one request to the model, collected from the lines of its reply."""

    logged: LoggedRequest
    first_line: "_LogLine"
    session: str
    model: str
    is_copy: bool  # an earlier group of files holds the same request
    reply_messages: list[JsonObject] = []  # kept only for --send-text
    estimated_output_tokens: int = 0
    is_final: bool = False  # one of its lines has a stop reason
    end_s: float = 0.0
    result_lines: list["_LogLine"] = []  # the results of its tool calls


class _LogLine(Struct, eq=False):
    parent: str | None
    at_s: float
    child: str | None  # the subagent that wrote the line
    call: _Call | None = None
    is_input: bool = False  # a user line or attachment, which a request may follow at once
    is_compaction: bool = False
    is_tool_result: bool = False
    tokens: int = 0
    message: JsonObject | None = None
    finished_tasks: list[str] = []  # ids of the subagents and tool calls that it reports done


def claims(row: Row) -> bool:
    """Return whether the row is a line of Claude Code's log.

    Other agents use the same line ids, so the shape of the message is checked too.
    """
    if row.get("type") in _METADATA_LINE_TYPES:
        return row.get(("leafUuid", "messageId")) is not None
    if not {"type", "uuid", "parentUuid"} <= row.value.keys():
        return False
    message = row.inner("message")
    return "content" in message.value if message else "attachment" in row.value


def session_of_subagent(path: str) -> str | None:
    """Return the session id if the path is in a session's `subagents/` folder.

    Most files are subagents' logs, and the path saves opening them.
    """
    found = _SUBAGENT_FILE.search(path) if "/subagents/" in path else None
    return found[1] if found else None


def read_opening(rows: Iterator[Row], file_name: str) -> LogHeader | None:
    for row in rows:
        try:
            if (line_id := row.identifier("uuid")) and (
                at_s := row.time_s("timestamp")
            ) is not None:
                keys = [
                    line_id,
                    row.identifier("sessionId"),
                    *_SESSION_FILE.findall(file_name)[-1:],
                ]
                return LogHeader(at_s, list(filter(None, keys)))
        except Malformed:
            continue
    return None


def read_requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    reader = _SessionReader(options, seen)
    for row in chain(*files, reader.lines_from_progress()):
        try:
            reader.add(row)
        except Malformed:
            yield damaged_line(row.origin)
    log = reader.link_requests()
    if log and not reader.has_cli_version and not any(logged.usage.prompt for logged in log):
        yield Skipped(log[0].origin, "not_a_log", _NO_COUNTS_MESSAGE)
        return
    yield from log
    yield from map(absent_log, reader.missing_subagent_origins())
    for origin in reader.unfinished_origins:
        problem = "a subagent's last request may be missing; add the subagent's own log"
        yield Skipped(origin, "no_log", problem)


class _SessionReader:
    """This class collects the lines of related log files, and links their requests."""

    def __init__(self, options: ReadOptions, seen: set[int]) -> None:
        # Claude Code writes its version on replies. Agents that imitate its format do not.
        self.has_cli_version = False
        self.unfinished_origins: list[str] = []  # the last lines of subagents that have no result
        self._keeps_text = options.sends_text
        self._seen = seen
        self._lines: dict[str | None, _LogLine] = {}  # by uuid
        self._calls: dict[int, _Call] = {}  # by the identity hash of each reply line
        self._latest_calls: dict[object, _Call] = {}  # by a reply's ids and its agent
        self._progress_rows: dict[str, list[Row]] = defaultdict(list)  # by the spawning tool id
        self._result_rows: dict[str, Row] = {}  # the result of each spawning tool call, by its id
        self._tool_uses: dict[str, tuple[_Call, str]] = {}  # a tool id's request and subagent type
        self._tool_ids_by_prompt: dict[int, list[str]] = {}  # by the hash of a subagent's prompt
        self._tool_id_by_child: dict[str, str] = {}
        self._prompt_hash_by_child: dict[str, int] = {}
        self._named_children: dict[str, str] = {}  # where its parent names each subagent

    def add(self, row: Row) -> None:
        uuid = row.identifier("uuid")
        if uuid is None or uuid in self._lines:  # a resumed session repeats its lines
            return
        parent = row.identifier("parentUuid") or row.identifier("logicalParentUuid")
        parent_line = self._lines.get(parent)
        child = None
        if row.get("isSidechain"):  # before version 2, a subagent has no id
            inherited = parent_line.child if parent_line else None
            child = row.identifier("agentId") or inherited or uuid
        at_s = row.time_s("timestamp") or (parent_line.at_s if parent_line else 0.0)
        line = self._lines[uuid] = _LogLine(parent, at_s, child)
        kind = row.get("type")
        message = row.inner("message")
        line.is_compaction = row.get("subtype") == "compact_boundary"
        if kind == "assistant" and message:
            self._add_reply(row, message, line)
        elif kind == "user" and message:
            self._add_user(row, message, line)
        elif kind == "attachment":
            line.is_input = True
            line.tokens = estimate_visible_tokens(row.get("attachment"))
            line.finished_tasks = _TASK_ID.findall(str(row.get("attachment")))
        elif (data := row.inner("data")) and data.get("type") == "agent_progress":
            self._progress_rows[str(row.get("parentToolUseID"))].append(row)

    def lines_from_progress(self) -> Iterator[Row]:
        """Yield the lines of subagents that have no log, from their parents' `progress` lines.

        Progress lines omit a subagent's last reply, so its counts come from the spawning call's
        result.
        """
        logged_children = {line.child for line in self._lines.values()}
        for tool_id, rows in list(self._progress_rows.items()):
            result = self._result_rows.get(tool_id)
            outcome = result.value["toolUseResult"] if result else {}
            data = rows[0].inner("data") or rows[0]
            child = str(outcome.get("agentId") or data.get("agentId") or tool_id)
            if child in logged_children:
                continue
            self._tool_id_by_child.setdefault(child, tool_id)
            lines = [(row, inner) for row in rows if (inner := _subagent_line_in(row))]
            if result and (last_reply := _last_reply(result, [line for _, line in lines])):
                lines.append((result, last_reply))
            if not result:
                self.unfinished_origins.append(rows[-1].origin)
            common = {"isSidechain": True, "agentId": child, "parentUuid": None}
            for row, line in lines:
                name = f"{tool_id} {line.get('uuid') or row.origin}"
                yield Row(row.value | line.value | common | {"uuid": name}, row.origin)
                common["parentUuid"] = name

    def _add_reply(self, row: Row, message: Row, line: _LogLine) -> None:
        model = message.identifier("model") or ""
        if row.get("isApiErrorMessage") or model == "<synthetic>":
            return
        self.has_cli_version |= row.get("version") is not None
        usage = usage_of(message)
        session = row.identifier("sessionId") or ""
        message_id = message.identifier("id") or row.identifier("uuid")
        request_id = row.identifier("requestId")
        # A gateway may give every reply the same id, so the id alone does not identify a copy.
        identity = hash(
            (message_id, request_id or line.at_s or row.identifier("uuid"), usage.prompt)
        )
        key = (message_id, request_id, session, line.child)
        call = self._calls.get(identity) or self._latest_calls.get(key)
        if call and usage.prompt and call.logged.usage.prompt not in (None, usage.prompt):
            # The same ids with another prompt size are a new request, unless this line goes on
            # with an unfinished reply.
            parent_line = self._lines.get(line.parent)
            may_continue = message.get("stop_reason") or (parent_line and parent_line.call is call)
            if call.is_final or not may_continue:
                call = None
        if call is None:
            logged = LoggedRequest(origin=row.origin, is_timed=True, is_from_agent_log=True)
            logged.kind = f"{row.get('version')} {model}"
            call = _Call(logged, line, session, model, is_copy=identity in self._seen)
        self._calls[identity] = self._latest_calls[key] = call
        self._seen.add(identity)
        line.call = call
        known = call.logged.usage
        if (usage.output or 0, usage.prompt or 0) >= (known.output or 0, known.prompt or 0):
            if not usage.prompt:
                usage = TokenCounts(known.prompt, usage.output, known.cached)
            call.logged.usage = usage
        call.end_s = max(call.end_s, line.at_s)
        call.is_final |= bool(message.get("stop_reason"))
        content = message.get("content")
        call.estimated_output_tokens += estimate_visible_tokens(content)
        if self._keeps_text:
            call.reply_messages.append({"type": "message", "role": "assistant", "content": content})
        for block in _content_blocks(message, "tool_use"):
            tool_id = str(block.get("id"))
            arguments = block.inner("input") or block
            self._tool_uses[tool_id] = call, str(arguments.get("subagent_type"))
            if block.get("name") in _SPAWNING_TOOLS:
                prompt_hash = hash(str(arguments.get("prompt")))
                self._tool_ids_by_prompt.setdefault(prompt_hash, []).append(tool_id)

    def _add_user(self, row: Row, message: Row, line: _LogLine) -> None:
        content = message.get("content")
        line.is_input = True
        line.tokens = estimate_visible_tokens(content)
        line.is_compaction |= bool(row.get("isCompactSummary"))
        if self._keeps_text:
            line.message = {"role": "user", "content": content or ""}
        if isinstance(content, str):
            texts = [content]
        else:
            texts = [block.get("text") for block in _content_blocks(message, "text")]
        line.finished_tasks = [task for text in texts for task in _TASK_ID.findall(str(text))]
        if line.child and line.parent is None and texts:
            self._prompt_hash_by_child[line.child] = hash(texts[0])
        outcome = row.inner("toolUseResult") if isinstance(row.get("toolUseResult"), dict) else None
        for result in _content_blocks(message, "tool_result"):
            tool_id = str(result.get("tool_use_id"))
            if tool_id in self._tool_uses and not line.is_tool_result:
                line.is_tool_result = True
                call, _ = self._tool_uses[tool_id]
                call.result_lines.append(line)
            if outcome is None:
                if tool_id:
                    line.finished_tasks.append(tool_id)
                continue
            if outcome.get("usage"):
                self._result_rows[tool_id] = row
            child = outcome.identifier("agentId")
            if child:
                self._tool_id_by_child.setdefault(child, tool_id)
                self._named_children.setdefault(child, row.origin)
            if outcome.get("status") == "async_launched":
                continue
            line.finished_tasks += filter(None, [tool_id, child])
            task = outcome.inner("task")
            if task and task.get("status") == "completed":
                line.finished_tasks.append(str(task.get("task_id")))

    def missing_subagent_origins(self) -> list[str]:
        """Return where a parent names each subagent whose lines are missing."""
        logged = {line.child for line in self._lines.values()}
        return [origin for child, origin in self._named_children.items() if child not in logged]

    def _match_children_to_tool_calls(self) -> dict[str, str]:
        """Return the subagent that each tool call spawned.

        A subagent that no tool result names is matched by its prompt.
        """
        child_by_tool_id = {tool_id: child for child, tool_id in self._tool_id_by_child.items()}
        for child, prompt_hash in self._prompt_hash_by_child.items():
            tool_ids = self._tool_ids_by_prompt.get(prompt_hash, [])
            while tool_ids and child not in self._tool_id_by_child:
                tool_id = tool_ids.pop(0)
                if tool_id not in child_by_tool_id:
                    self._tool_id_by_child[child] = tool_id
                    child_by_tool_id[tool_id] = child
        return child_by_tool_id

    def link_requests(self) -> list[LoggedRequest]:
        """Return the requests in order of time, each linked to its agent and its predecessor."""
        child_by_tool_id = self._match_children_to_tool_calls()
        calls = [call for call in dict.fromkeys(self._calls.values()) if not call.is_copy]
        calls.sort(key=lambda call: call.first_line.at_s)
        last_calls: dict[str | None, _Call] = {}  # keyed by agent, and by "session <id>"
        for call in calls:
            earlier = self._link_to_previous(call)
            logged = call.logged
            logged.awaits = [child_by_tool_id.get(name, name) for name in logged.awaits]
            if call.first_line.child:
                self._place_child(call, call.first_line.child, last_calls)
            else:
                self._place_main(call, earlier, last_calls)
            last_calls[logged.sender.agent] = call
            _discard_partial_output_count(call)
        return [call.logged for call in calls]

    def _link_to_previous(self, call: _Call) -> _Call | None:
        """Fill in a request from the lines since its agent's previous request.

        Return that previous request, or None if there is none in this group of files.
        """
        logged = call.logged
        first = call.first_line
        since = {first: None}  # an ordered set, newest line first
        line = self._lines.get(first.parent)
        while line and not line.call and line not in since and line.child == first.child:
            since[line] = None
            line = self._lines.get(line.parent)
        earlier = None
        if line and line.child == first.child and line.call is not call:
            earlier = line.call
        is_parent_line_missing = line is None and next(reversed(since)).parent is not None

        lines = list(reversed(since))
        logged.is_compacted = any(line.is_compaction for line in lines)
        reply_tokens = 0
        if earlier and not logged.is_compacted:
            # The results of parallel tool calls are siblings, so the walk back finds only one.
            results = earlier.result_lines
            lines = [*results, *(line for line in lines if line not in results)]
            logged.added = list(earlier.reply_messages)
            reply_tokens = earlier.estimated_output_tokens
        logged.added += [line.message for line in lines if line.message]
        logged.added_tokens = reply_tokens + sum(line.tokens for line in lines)
        logged.awaits = [name for line in lines for name in line.finished_tasks]
        input_times_s = [line.at_s for line in lines if line.is_input and line.at_s <= first.at_s]
        logged.start_s = max(input_times_s, default=first.at_s)
        logged.api_time_s = call.end_s - logged.start_s
        if earlier and not earlier.is_copy:
            logged.follows = earlier.logged
            return earlier
        logged.is_resumed = bool(earlier) or is_parent_line_missing
        return None

    def _place_child(self, call: _Call, child: str, last_calls: dict[str | None, _Call]) -> None:
        """Assign a subagent's request to its agent, and link a first request to its spawner."""
        logged = call.logged
        tool_id = self._tool_id_by_child.get(child, "")
        spawner, agent_type = self._tool_uses.get(tool_id, (None, ""))
        logged.kind += f" {agent_type}"
        parent = spawner.logged.sender.agent if spawner else None
        if not parent:
            main = last_calls.get(f"session {call.session}")
            parent = main.logged.sender.agent if main else call.session
        logged.sender = Sender(None, child, parent)
        if spawner and not spawner.is_copy and child not in last_calls:
            logged.spawner = spawner.logged
            min_cached_tokens = _MIN_FORK_CACHE_SHARE * (spawner.logged.usage.prompt or 0)
            is_fork = (logged.usage.cached or 0) >= min_cached_tokens > 0
            if is_fork and call.model == spawner.model:
                logged.follows = logged.follows or spawner.logged

    def _place_main(
        self, call: _Call, earlier: _Call | None, last_calls: dict[str | None, _Call]
    ) -> None:
        """Assign a main agent's request to its agent.

        A resumed session continues as the same agent, unless the original session continued too.
        """
        logged = call.logged
        session_key = f"session {call.session}"
        if earlier is None:
            previous = last_calls.get(session_key)
            logged.sender = previous.logged.sender if previous else Sender(None, call.session)
            if previous and logged.is_resumed:  # its parent line is missing
                logged.follows = previous.logged
                logged.is_resumed = False
        else:
            latest = last_calls.get(earlier.logged.sender.agent, earlier)
            logged.sender = earlier.logged.sender
            if latest is not earlier and latest.session != call.session:
                fork_name = f"{call.session} {logged.origin}"
                logged.sender = Sender(None, fork_name, logged.sender.agent)
                logged.spawner = earlier.logged
        last_calls[session_key] = call


def _subagent_line_in(progress: Row) -> Row | None:
    data = progress.inner("data")
    return data.inner("message") if data else None


def _last_reply(result: Row, lines: list[Row]) -> Row | None:
    """Build a line for a subagent's last reply from the result that its parent received.

    Return None if `lines` already hold that reply.
    """
    outcome = result.value["toolUseResult"]
    replies = (line.inner("message") for line in lines if line.get("type") == "assistant")
    previous = next(filter(None, reversed(list(replies))), None)
    message = {"id": result.get("uuid"), "role": "assistant", "stop_reason": "end_turn"}
    message |= {"usage": outcome["usage"], "content": outcome.get("content")}
    message["model"] = previous.get("model") if previous else outcome.get("resolvedModel")
    with suppress(Malformed):  # the line is reported when it is read
        if previous and usage_of(previous).prompt == usage_of(Row(message, result.origin)).prompt:
            return None
    # The reply ended before its parent continued, so it must sort before the result.
    at_s = max((result.time_s("timestamp") or 0.0) - 0.001, 0.0)
    return Row({"type": "assistant", "message": message, "timestamp": at_s}, result.origin)


def _discard_partial_output_count(call: _Call) -> None:
    logged = call.logged
    logged.estimated_output_tokens = call.estimated_output_tokens
    min_share = _MIN_OUTPUT_SHARE if call.is_final else _MIN_OUTPUT_SHARE_WITHOUT_STOP_REASON
    if (logged.usage.output or 0) < min_share * call.estimated_output_tokens:
        logged.usage = TokenCounts(logged.usage.prompt, None, logged.usage.cached)


def _content_blocks(message: Row, kind: str) -> list[Row]:
    content = message.get("content")
    blocks = content if isinstance(content, list) else []
    return [
        Row(block, message.origin)
        for block in blocks
        if isinstance(block, dict) and block.get("type") == kind
    ]
