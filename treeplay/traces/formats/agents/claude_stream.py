"""Read the output of `claude -p --verbose --output-format stream-json`.

The lines are converted to those of Claude Code's session log, and `claude_code.py` reads them. A
line with a `parent_tool_use_id` belongs to a subagent.

A reply is printed before its output count is final. Such lengths are estimated, and the main
agent's are scaled to the total in the `result` line. With `--include-partial-messages` the stream
has the final counts. Early versions print no times, and omit a subagent's last request.
"""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.formats.agents import claude_code
from treeplay.traces.infer.logs.request import LoggedRequest, LogHeader, damaged_line
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "claude-stream-json"


def claims(row: Row) -> bool:
    """Return whether the row is a reply in Claude Code's stream.

    Qwen Code prints similar lines, but it invents an id for each and counts tokens differently.
    """
    message = row.inner("message")
    if row.get("type") != "assistant" or not message or "parent_tool_use_id" not in row.value:
        return False
    return "usage" in message.value and message.get("id") not in (None, row.get("uuid"))


def read_opening(rows: Iterator[Row], file_name: str) -> LogHeader | None:
    row = next(rows)
    session = row.identifier("session_id")
    return LogHeader(row.time_s("timestamp") or 0.0, [session or file_name], session)


def read_requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    stream = _StreamConverter()
    for row in (row for rows in files for row in rows):
        try:
            stream.add(row)
        except Malformed:
            yield damaged_line(row.origin)
    main_requests: dict[str | None, list[LoggedRequest]] = defaultdict(list)
    items = list(claude_code.read_requests([stream.session_log_rows()], options, seen))
    for logged in items:
        if not isinstance(logged, LoggedRequest):
            continue
        logged.is_timed = stream.has_times
        if not stream.has_times:
            logged.start_s = logged.api_time_s = 0.0
        if not logged.sender.parent:
            main_requests[logged.sender.agent].append(logged)
    for session, log in main_requests.items():
        log[0].added_tokens = log[0].added_tokens or None  # the first prompt is not printed
        _scale_outputs_to_totals(list(stream.totals[session].values()), log)
    yield from items


class _StreamConverter:
    """This class turns the stream's lines into lines of a session log."""

    def __init__(self) -> None:
        self.has_times = True  # early versions print none, or only those of the user's lines
        self.totals: dict[str | None, dict[object, TokenCounts]] = defaultdict(dict)
        self._lines: list[Row] = []
        self._last_line_ids: dict[str | None, str] = {}  # by session
        self._latest_replies: dict[object, JsonObject] = {}  # by session and subagent
        self._version = None

    def add(self, row: Row) -> None:
        kind = row.get("type")
        session = row.identifier("session_id")
        tool_id = row.identifier("parent_tool_use_id")
        event = row.inner("event")
        agent_key = (session, tool_id)
        self._version = row.get("claude_code_version") or self._version
        line_id = row.identifier("uuid") or f"line {len(self._lines)}"
        line = row.value | {
            "sessionId": session,
            "version": self._version,
            "requestId": row.get("request_id"),
            "toolUseResult": row.get("tool_use_result"),
            "uuid": line_id,
        }
        if kind == "result":
            self.totals[session][line_id] = usage_of(row)
        elif kind == "assistant" and (message := row.inner("message")):
            self._latest_replies[agent_key] = message.value
            self.has_times &= row.time_s("timestamp") is not None
        elif event and event.get("type") == "message_delta" and agent_key in self._latest_replies:
            _apply_message_delta(self._latest_replies[agent_key], event)
        elif row.get("subtype") == "task_notification":
            notice = f"<task-id>{row.get(('tool_use_id', 'task_id'))}</task-id>"
            line |= {"type": "attachment", "attachment": notice}
        if line.get("type") in ("stream_event", "result"):
            return
        if tool_id:
            line = {
                "type": "progress",
                "uuid": f"{line_id} progress",
                "sessionId": session,
                "parentToolUseID": tool_id,
                "data": {"type": "agent_progress", "agentId": row.get("agent_id"), "message": line},
            }
        else:
            line["parentUuid"] = self._last_line_ids.get(session)
            self._last_line_ids[session] = line_id
        self._lines.append(Row(line, row.origin))

    def session_log_rows(self) -> Iterator[Row]:
        """Yield the converted lines. If they have no times, line numbers keep them in order."""
        for number, row in enumerate(self._lines, start=1):
            line = row.value["data"]["message"] if "parentToolUseID" in row.value else row.value
            if not self.has_times:
                line["timestamp"] = number
            yield row


def _apply_message_delta(reply: JsonObject, event: Row) -> None:
    """Update a reply in place with the final counts and the stop reason."""
    usage: JsonObject = {}
    for holder in (Row(reply, event.origin), event):
        if counts := holder.inner("usage"):
            usage |= {name: count for name, count in counts.value.items() if count}
    reply["usage"] = usage
    reply["stop_reason"] = (event.inner("delta") or event).get("stop_reason")


def _scale_outputs_to_totals(totals: list[TokenCounts], log: list[LoggedRequest]) -> None:
    """Scale the estimated reply lengths so that all add up to the `result` lines' total."""
    total_prompt_tokens = sum(total.prompt or 0 for total in totals)
    total_output_tokens = sum(total.output or 0 for total in totals)
    if total_prompt_tokens != sum(logged.usage.prompt or 0 for logged in log):
        return  # the totals cover other requests too
    estimated = [logged for logged in log if logged.usage.output is None]
    missing_tokens = total_output_tokens - sum(logged.output_tokens for logged in log)
    weight = sum(logged.output_tokens for logged in estimated or log)
    if not missing_tokens or missing_tokens + weight <= 0:
        return
    for logged in estimated or log:
        share = round(missing_tokens * logged.output_tokens / weight) if weight else missing_tokens
        missing_tokens -= share
        weight -= logged.output_tokens
        logged.estimated_output_tokens = logged.output_tokens + share
        logged.usage = replace(logged.usage, output=None)
