"""What `claude -p --output-format stream-json` prints, read as the session's own log would be."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.formats.agents import claude_code
from treeplay.traces.infer.logged import LoggedRequest, LogOpening, damaged_line
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "claude-stream-json"


def claims(row: Row) -> bool:
    """Qwen Code prints such lines too, but makes up an id for each and counts in another way."""
    message = row.inner("message")
    if row.get("type") != "assistant" or not message or "parent_tool_use_id" not in row.value:
        return False
    return "usage" in message.value and message.get("id") not in (None, row.get("uuid"))


def opening(rows: Iterator[Row], file_name: str) -> LogOpening | None:
    row = next(rows)
    session = row.label("session_id")
    return LogOpening(row.time_s("timestamp") or 0.0, [session or file_name], session)


def requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    stream = _PrintedLines()
    for row in (row for rows in files for row in rows):
        try:
            stream.add(row)
        except Malformed:
            yield damaged_line(row.origin)
    roots: dict[str | None, list[LoggedRequest]] = defaultdict(list)
    items = list(claude_code.requests([stream.as_logged()], options, seen))
    for logged in (item for item in items if isinstance(item, LoggedRequest)):
        logged.timed = stream.has_times
        if not stream.has_times:
            logged.start_s = logged.api_time_s = 0.0
        if not logged.sender.parent:
            roots[logged.sender.agent].append(logged)
    for session, log in roots.items():
        log[0].added_tokens = log[0].added_tokens or None  # the first prompt is not printed
        _share_out(list(stream.totals[session].values()), log)
    yield from items


class _PrintedLines:
    def __init__(self) -> None:
        self.has_times = True  # early versions print none, or only those of the user's lines
        self.totals: dict[str | None, dict[object, TokenCounts]] = defaultdict(dict)
        self._lines: list[Row] = []
        self._last: dict[str | None, str] = {}  # the id of each session's latest line
        self._replies: dict[object, JsonObject] = {}  # the latest of each agent
        self._version = None

    def add(self, row: Row) -> None:
        kind, session = row.get("type"), row.label("session_id")
        use, event = row.label("parent_tool_use_id"), row.inner("event")
        self._version = row.get("claude_code_version") or self._version
        line = row.value | {"sessionId": session, "version": self._version}
        line |= {"requestId": row.get("request_id"), "toolUseResult": row.get("tool_use_result")}
        line["uuid"] = name = row.label("uuid") or f"line {len(self._lines)}"
        if kind == "result":
            self.totals[session][name] = usage_of(row)
        elif kind == "assistant" and (message := row.inner("message")):
            self._replies[session, use] = message.value
            self.has_times &= row.time_s("timestamp") is not None
        elif event and event.get("type") == "message_delta" and (session, use) in self._replies:
            reply, ending = self._replies[session, use], event.inner("delta") or event
            counts = (each.inner("usage") for each in (Row(reply, row.origin), event))
            reply["usage"] = {k: v for c in counts if c for k, v in c.value.items() if v}
            reply["stop_reason"] = ending.get("stop_reason")
        elif row.get("subtype") == "task_notification":
            notice = f"<task-id>{row.get(('tool_use_id', 'task_id'))}</task-id>"
            line |= {"type": "attachment", "attachment": notice}
        if line.get("type") in ("stream_event", "result"):
            return
        if use:
            line = {"type": "progress", "uuid": f"{name} progress", "sessionId": session} | {
                "parentToolUseID": use,
                "data": {"type": "agent_progress", "agentId": row.get("agent_id"), "message": line},
            }
        else:
            line["parentUuid"], self._last[session] = self._last.get(session), name
        self._lines.append(Row(line, row.origin))

    def as_logged(self) -> Iterator[Row]:
        """Where replies have no times, each line's number stands in, to keep them in order."""
        for number, row in enumerate(self._lines, start=1):
            line = row.value["data"]["message"] if "parentToolUseID" in row.value else row.value
            if not self.has_times:
                line["timestamp"] = number
            yield row


def _share_out(totals: list[TokenCounts], log: list[LoggedRequest]) -> None:
    """Scale the estimated lengths of replies so that all add up to what the results say.

    A line is printed before its reply has ended, so its count of the output is seldom final.
    """
    if sum(t.prompt or 0 for t in totals) != sum(logged.usage.prompt or 0 for logged in log):
        return  # the results are not of these requests alone
    estimated = [logged for logged in log if logged.usage.output is None]
    missing = sum(t.output or 0 for t in totals) - sum(logged.output_tokens for logged in log)
    weight = sum(logged.output_tokens for logged in estimated or log)
    if not missing or missing + weight <= 0:
        return
    for logged in estimated or log:
        share = round(missing * logged.output_tokens / weight) if weight else missing
        missing, weight = missing - share, weight - logged.output_tokens
        logged.guessed_output = logged.output_tokens + share
        logged.usage = replace(logged.usage, output=None)
