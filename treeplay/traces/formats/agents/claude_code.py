"""Claude Code's session logs. A line holds one block of a message, and names the line before it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from msgspec import Struct

from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.logged import LoggedRequest, LogOpening, absent_log, damaged_line
from treeplay.traces.infer.messages import tokens_shown
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "claude-code"

_BARE_TYPES = ("summary", "file-history-snapshot")
_SESSION_FILE = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}(?=\.jsonl)")
_SUBAGENT_FILE = re.compile(r"/([0-9a-f-]{36})/subagents/(?:.*/)?agent-[^/]*\.jsonl[^/]*$")
_TASK_ID = re.compile(r"<task-id>([^<]+)</task-id>")
_SPAWNING_TOOLS = ("Agent", "Task")
# Output is counted as a stream begins, and some versions never write the final count.
_PLACEHOLDER_SHARE = 0.25  # of the estimate from the text
_UNFINISHED_SHARE = 0.75  # the same, where no line has a reason for the stop
_FORK_SHARE = 0.9  # of its parent's prompt, which a fork's first request reads from the cache
_NO_COUNTS = (
    "the log has lines like Claude Code's, but no counts of tokens; "
    "record the agent with treeplay record"
)


class _Call(Struct, eq=False):
    logged: LoggedRequest
    first: "_LogLine"
    session: str
    model: str
    is_copy: bool  # an earlier family of files has it
    said: list[JsonObject] = []
    said_tokens: int = 0
    is_final: bool = False
    end_s: float = 0.0
    results: list["_LogLine"] = []  # of its tool calls


class _LogLine(Struct, eq=False):
    parent: str | None
    at_s: float
    child: str | None  # the subagent that wrote it
    call: _Call | None = None
    is_asking: bool = False  # a request may start when it is written
    is_compaction: bool = False
    is_result: bool = False
    tokens: int = 0
    message: JsonObject | None = None
    reports: list[str] = []  # subagents whose end it tells of


def claims(row: Row) -> bool:
    """Other agents have taken over the ids of lines, but not the shape of their messages."""
    if row.get("type") in _BARE_TYPES:
        return row.get(("leafUuid", "messageId")) is not None
    if not {"type", "uuid", "parentUuid"} <= row.value.keys():
        return False
    message = row.inner("message")
    return "content" in message.value if message else "attachment" in row.value


def session_of_subagent(path: str) -> str | None:
    """Most files are subagents', and their folder spares a look inside."""
    found = _SUBAGENT_FILE.search(path) if "/subagents/" in path else None
    return found[1] if found else None


def opening(rows: Iterator[Row], file_name: str) -> LogOpening | None:
    for row in rows:
        try:
            if (line := row.label("uuid")) and (at_s := row.time_s("timestamp")) is not None:
                keys = [line, row.label("sessionId"), *_SESSION_FILE.findall(file_name)[-1:]]
                return LogOpening(at_s, list(filter(None, keys)))
        except Malformed:
            continue
    return None


def requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    family = _Transcripts(options, seen)
    for row in chain(*files, family.retold_lines()):
        try:
            family.add(row)
        except Malformed:
            yield damaged_line(row.origin)
    log = family.linked()
    if log and not family.names_version and not any(logged.usage.prompt for logged in log):
        yield Skipped(log[0].origin, "not_a_log", _NO_COUNTS)
        return
    yield from log
    yield from map(absent_log, family.absent_children())
    for origin in family.unfinished:
        problem = "a subagent's last request may be missing; only its own log is sure to have it"
        yield Skipped(origin, "no_log", problem)


class _Transcripts:
    def __init__(self, options: ReadOptions, seen: set[int]) -> None:
        self.names_version = False  # on a reply, as Claude Code does and its look-alikes do not
        self._keeps_text, self._seen = options.sends_text, seen
        self._lines: dict[str | None, _LogLine] = {}
        self._calls: dict[int, _Call] = {}  # by the identity of each line
        self._latest: dict[object, _Call] = {}  # by a reply's ids and its agent
        self._retold: dict[str, list[Row]] = defaultdict(list)  # by the call that spawned them
        self.unfinished: list[str] = []  # where those end whose last reply is unknown
        self._outcomes: dict[str, Row] = {}  # the line with the result of each such call
        self._uses: dict[str, tuple[_Call, str]] = {}  # each tool call's request, and agent type
        self._use_of_prompt: dict[int, list[str]] = {}
        self._use_of_child: dict[str, str] = {}
        self._prompt_of_child: dict[str, int] = {}
        self._named_children: dict[str, str] = {}  # each with where its parent names it

    def add(self, row: Row) -> None:
        uuid = row.label("uuid")
        if uuid is None or uuid in self._lines:  # a resumed session repeats its lines
            return
        parent = row.label("parentUuid") or row.label("logicalParentUuid")
        before, child = self._lines.get(parent), None
        if row.get("isSidechain"):  # before version 2, a subagent has no id
            child = row.label("agentId") or (before and before.child) or uuid
        at_s = row.time_s("timestamp") or (before.at_s if before else 0.0)
        line = self._lines[uuid] = _LogLine(parent, at_s, child)
        kind, message = row.get("type"), row.inner("message")
        line.is_compaction = row.get("subtype") == "compact_boundary"
        if kind == "assistant" and message:
            self._add_reply(row, message, line)
        elif kind == "user" and message:
            self._add_user(row, message, line)
        elif kind == "attachment":
            line.is_asking, line.tokens = True, tokens_shown(row.get("attachment"))
            line.reports = _TASK_ID.findall(str(row.get("attachment")))
        elif (told := row.inner("data")) and told.get("type") == "agent_progress":
            self._retold[str(row.get("parentToolUseID"))].append(row)

    def retold_lines(self) -> Iterator[Row]:
        """Yield the lines of subagents that have no log, from their parents' lines of progress.

        Those leave out the last reply, whose counts are in the result of the spawning call.
        """
        logged = {line.child for line in self._lines.values()}
        for use, rows in list(self._retold.items()):
            result = self._outcomes.get(use)
            outcome = result.value["toolUseResult"] if result else {}
            told = rows[0].inner("data") or rows[0]
            child = str(outcome.get("agentId") or told.get("agentId") or use)
            if child in logged:
                continue
            self._use_of_child.setdefault(child, use)
            lines = [(row, inner) for row in rows if (inner := _retold_line(row))]
            if result and (last := _last_reply(result, [line for _, line in lines])):
                lines.append((result, last))
            if not result:
                self.unfinished.append(rows[-1].origin)
            common = {"isSidechain": True, "agentId": child, "parentUuid": None}
            for row, line in lines:
                name = f"{use} {line.get('uuid') or row.origin}"
                yield Row(row.value | line.value | common | {"uuid": name}, row.origin)
                common["parentUuid"] = name

    def _add_reply(self, row: Row, message: Row, line: _LogLine) -> None:
        model = message.label("model") or ""
        if row.get("isApiErrorMessage") or model == "<synthetic>":
            return
        self.names_version |= row.get("version") is not None
        usage, session = usage_of(message), row.label("sessionId") or ""
        name, request = message.label("id") or row.label("uuid"), row.label("requestId")
        # A relay may give every reply the same id, so the id alone does not show a copy.
        identity = hash((name, request or line.at_s or row.label("uuid"), usage.prompt))
        key, before = (name, request, session, line.child), self._lines.get(line.parent)
        call = self._calls.get(identity) or self._latest.get(key)
        if call and usage.prompt and call.logged.usage.prompt not in (None, usage.prompt):
            may_go_on = message.get("stop_reason") or (before and before.call is call)
            call = call if may_go_on and not call.is_final else None
        if call is None:
            logged = LoggedRequest(origin=row.origin, timed=True, is_of_own_log=True)
            logged.kind = f"{row.get('version')} {model}"
            call = _Call(logged, line, session, model, identity in self._seen)
        self._calls[identity] = self._latest[key] = call
        self._seen.add(identity)
        line.call, known = call, call.logged.usage
        if (usage.output or 0, usage.prompt or 0) >= (known.output or 0, known.prompt or 0):
            call.logged.usage = (
                usage if usage.prompt else TokenCounts(known.prompt, usage.output, known.cached)
            )
        call.end_s = max(call.end_s, line.at_s)
        call.is_final |= bool(message.get("stop_reason"))
        call.said_tokens += tokens_shown(message.get("content"))
        if self._keeps_text:
            call.said.append(
                {"type": "message", "role": "assistant", "content": message.get("content")}
            )
        for use in _blocks(message, "tool_use"):
            given = use.inner("input") or use
            self._uses[str(use.get("id"))] = call, str(given.get("subagent_type"))
            if use.get("name") in _SPAWNING_TOOLS:
                self._use_of_prompt.setdefault(hash(str(given.get("prompt"))), []).append(
                    str(use.get("id"))
                )

    def _add_user(self, row: Row, message: Row, line: _LogLine) -> None:
        content = message.get("content")
        line.is_asking, line.tokens = True, tokens_shown(content)
        line.is_compaction |= bool(row.get("isCompactSummary"))
        line.message = {"role": "user", "content": content or ""} if self._keeps_text else None
        texts = (
            [content]
            if isinstance(content, str)
            else [b.get("text") for b in _blocks(message, "text")]
        )
        line.reports = [task for text in texts for task in _TASK_ID.findall(str(text))]
        if line.child and line.parent is None and texts:
            self._prompt_of_child[line.child] = hash(texts[0])
        outcome = row.inner("toolUseResult") if isinstance(row.get("toolUseResult"), dict) else None
        for result in _blocks(message, "tool_result"):
            use = str(result.get("tool_use_id"))
            if use in self._uses and not line.is_result:
                line.is_result = True
                self._uses[use][0].results.append(line)
            if outcome and outcome.get("usage"):
                self._outcomes[use] = row
            if outcome and (child := outcome.label("agentId")):
                self._use_of_child.setdefault(child, use)
                self._named_children.setdefault(child, row.origin)
            if outcome and outcome.get("status") == "async_launched":
                continue
            line.reports += filter(None, [use, outcome.label("agentId") if outcome else None])
            if (task := outcome and outcome.inner("task")) and task.get("status") == "completed":
                line.reports.append(str(task.get("task_id")))

    def absent_children(self) -> list[str]:
        logged = {line.child for line in self._lines.values()}
        return [origin for child, origin in self._named_children.items() if child not in logged]

    def _match_children_to_uses(self) -> dict[str, str]:
        """One that no result names is matched by its prompt. Returns the child of each use."""
        child_of_use = {use: child for child, use in self._use_of_child.items()}
        for child, prompt in self._prompt_of_child.items():
            uses = self._use_of_prompt.get(prompt, [])
            while uses and child not in self._use_of_child:
                if (use := uses.pop(0)) not in child_of_use:
                    self._use_of_child[child], child_of_use[use] = use, child
        return child_of_use

    def linked(self) -> list[LoggedRequest]:
        child_of_use = self._match_children_to_uses()
        calls = [call for call in dict.fromkeys(self._calls.values()) if not call.is_copy]
        calls.sort(key=lambda call: call.first.at_s)
        tails: dict[str | None, _Call] = {}  # the latest of each agent, and of each session
        for call in calls:
            earlier = self._read_back(call)
            logged = call.logged
            logged.awaits = [child_of_use.get(name, name) for name in logged.awaits]
            if call.first.child:
                self._place_child(call, call.first.child, tails)
            else:
                self._place_main(call, earlier, tails)
            tails[logged.sender.agent] = call
            _settle_output(call)
        return [call.logged for call in calls]

    def _read_back(self, call: _Call) -> _Call | None:
        """Goes through the lines since the request before, and returns that."""
        logged, since = call.logged, {call.first: None}
        line = self._lines.get(call.first.parent)
        while line and not line.call and line not in since and line.child == call.first.child:
            since[line] = None
            line = self._lines.get(line.parent)
        earlier = (
            line.call if line and line.child == call.first.child and line.call is not call else None
        )
        logged.is_compacted = any(line.is_compaction for line in since)
        lines = list(since)[::-1]
        if earlier and not logged.is_compacted:  # results of parallel calls hang side by side
            lines = [*earlier.results, *(line for line in lines if line not in earlier.results)]
            logged.added = list(earlier.said)
        logged.added += [line.message for line in lines if line.message]
        said = earlier.said_tokens if earlier and not logged.is_compacted else 0
        logged.added_tokens = said + sum(line.tokens for line in lines)
        logged.awaits = [name for line in lines for name in line.reports]
        asked_s = [line.at_s for line in lines if line.is_asking and line.at_s <= call.first.at_s]
        logged.start_s = max(asked_s, default=call.first.at_s)
        logged.api_time_s = call.end_s - logged.start_s
        logged.follows = earlier.logged if earlier and not earlier.is_copy else None
        is_cut_off = line is None and next(reversed(since)).parent is not None
        logged.is_resumed = not logged.follows and (bool(earlier) or is_cut_off)
        return None if earlier and earlier.is_copy else earlier

    def _place_child(self, call: _Call, child: str, tails: dict[str | None, _Call]) -> None:
        logged = call.logged
        spawner, agent_type = self._uses.get(self._use_of_child.get(child, ""), (None, ""))
        logged.kind += f" {agent_type}"
        parent = spawner and spawner.logged.sender.agent
        if not parent:
            main = tails.get(f"session {call.session}")
            parent = main.logged.sender.agent if main else call.session
        logged.sender = SentBy(None, child, parent)
        if spawner and not spawner.is_copy and child not in tails:
            logged.spawner, whole = spawner.logged, spawner.logged.usage.prompt or 0
            if (
                call.model == spawner.model
                and (logged.usage.cached or 0) >= _FORK_SHARE * whole > 0
            ):
                logged.follows = logged.follows or spawner.logged

    def _place_main(
        self, call: _Call, earlier: _Call | None, tails: dict[str | None, _Call]
    ) -> None:
        """A resumed session goes on as the same agent, unless the old one went on too."""
        logged, own = call.logged, tails.get(f"session {call.session}")
        if earlier is None:
            logged.sender = own.logged.sender if own else SentBy(None, call.session)
            if own and logged.is_resumed:  # the line that it names is lost
                logged.follows, logged.is_resumed = own.logged, False
        else:
            tail = tails.get(earlier.logged.sender.agent, earlier)
            logged.sender = earlier.logged.sender
            if tail is not earlier and tail.session != call.session:
                name = f"{call.session} {logged.origin}"
                logged.sender, logged.spawner = (
                    SentBy(None, name, logged.sender.agent),
                    earlier.logged,
                )
        tails[f"session {call.session}"] = call


def _retold_line(progress: Row) -> Row | None:
    told = progress.inner("data")
    return told and told.inner("message")


def _last_reply(result: Row, lines: list[Row]) -> Row | None:
    """Return a line for a subagent's last reply, made from the result that its parent got."""
    outcome = result.value["toolUseResult"]
    replies = (line.inner("message") for line in lines if line.get("type") == "assistant")
    before = next(filter(None, reversed(list(replies))), None)
    message = {"id": result.get("uuid"), "role": "assistant", "stop_reason": "end_turn"}
    message |= {"usage": outcome["usage"], "content": outcome.get("content")}
    message["model"] = before.get("model") if before else outcome.get("resolvedModel")
    with suppress(Malformed):  # the line is reported when it is read
        if before and usage_of(before).prompt == usage_of(Row(message, result.origin)).prompt:
            return None
    # It ended before its parent went on, though the two have one time.
    at_s = max((result.time_s("timestamp") or 0.0) - 0.001, 0.0)
    return Row({"type": "assistant", "message": message, "timestamp": at_s}, result.origin)


def _settle_output(call: _Call) -> None:
    logged = call.logged
    logged.guessed_output = call.said_tokens
    least_share = _PLACEHOLDER_SHARE if call.is_final else _UNFINISHED_SHARE
    if (logged.usage.output or 0) < least_share * call.said_tokens:
        logged.usage = TokenCounts(logged.usage.prompt, None, logged.usage.cached)


def _blocks(message: Row, kind: str) -> list[Row]:
    content = message.get("content")
    blocks = content if isinstance(content, list) else []
    return [Row(b, message.origin) for b in blocks if isinstance(b, dict) and b.get("type") == kind]
