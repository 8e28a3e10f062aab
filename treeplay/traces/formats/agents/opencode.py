"""Read the files of `opencode export`. Each holds one session, whose messages consist of parts.

Each finished step is a request. A session with a `parentID` is a subagent. The parent joins a
subagent at its first request after that subagent ends.
"""

from collections.abc import Iterator

from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.logs.agent_chain import AgentChain, join_children, output_with_reasoning
from treeplay.traces.infer.logs.request import LoggedRequest, LogHeader, absent_log, damaged_line
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "opencode"


def claims(row: Row) -> bool:
    messages = row.get("messages")
    if not (isinstance(messages, list) and str(_nested(row, "info").get("id")).startswith("ses_")):
        return False
    return all(isinstance(message, dict) and "info" in message for message in messages[:1])


def read_opening(rows: Iterator[Row], file_name: str) -> LogHeader | None:
    info = _nested(next(rows), "info")
    keys = filter(None, map(info.identifier, ("id", "parentID")))
    return LogHeader(_nested(info, "time").time_s("created") or 0.0, list(keys))


def read_requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    # If a session was exported twice, the longer export is the later one, and wins.
    exports = sorted((row for rows in files for row in rows), key=_message_count)
    sessions = {str(_nested(row, "info").get("id")): row for row in exports}
    log: list[LoggedRequest] = []
    for name, row in sessions.items():
        try:
            info = _nested(row, "info")
            sender = Sender(None, name, info.identifier("parentID"))
            chain = AgentChain(sender, f"{NAME} {info.get('version')}", options)
            for message in row.required(row.objects, "messages"):
                added = list(_requests_of_message(message, chain, seen))
                log += added
                if not added and _nested(message, "info").get("error"):
                    yield Skipped(row.origin, "failed", "the request failed when it was logged")
                for part in message.objects("parts") or ():
                    child = _nested(part, "state", "metadata").identifier("sessionId")
                    if part.get("tool") == "task" and child and child not in sessions:
                        yield absent_log(row.origin, "export its session into the same folder")
        except Malformed:
            yield damaged_line(row.origin)
    join_children(log)
    yield from log


def _requests_of_message(
    message: Row, chain: AgentChain, seen: set[int]
) -> Iterator[LoggedRequest]:
    info = _nested(message, "info")
    parts = message.objects("parts") or []
    start_s = _nested(info, "time").time_s("created")
    if info.get("role") != "assistant":
        chain.add({"role": "user", "content": _content_of(parts)})
        return
    if info.get("summary") is True:  # the reply is a summary, which then replaces the history
        chain.is_compacted = True
    for step in _steps(parts):
        usage = _usage(_nested(step[-1] if _is_finished(step) else info, "tokens"))
        is_interrupted = info.get(("error", "tokens")) is not None and not _is_finished(step)
        if not usage.prompt and (is_interrupted or not _content_of(step)):
            continue
        # A fork repeats its parent's messages with new ids, but with their times and counts.
        identity = hash((NAME, start_s, usage))
        reply = {"role": "assistant", "content": _content_of(step)}
        if identity in seen and usage.prompt and not chain.last:
            chain.is_resumed = True
            chain.add(reply)
        else:
            seen.add(identity)
            kind = f"{info.get(('agent', 'mode'))} {info.get('modelID')}"
            end_s = _end_s(step) or _nested(info, "time").time_s("completed") or start_s
            yield chain.request(message.origin, usage, kind, reply, end_s, start_s)
            start_s = end_s
        for call in (part for part in step if part.get("type") == "tool"):
            state = _nested(call, "state")
            result = {"role": "tool", "content": state.get(("output", "error")) or ""}
            chain.add(result | {"tool_call_id": call.get("callID")})
            start_s = max(start_s or 0.0, _nested(state, "time").time_s("end") or 0.0)
    if info.get("summary") is True:
        chain.compact()
        chain.add({"role": "assistant", "content": _content_of(parts)})


def _steps(parts: list[Row]) -> list[list[Row]]:
    """Split a reply into steps, one per request. Early versions put several in one message."""
    steps: list[list[Row]] = [[]]
    for part in parts:
        if part.get("type") == "step-start" and _is_finished(steps[-1]):
            steps.append([])
        if not _is_finished(steps[-1]):
            steps[-1].append(part)
    return [step for step in steps if _is_finished(step)] or steps


def _is_finished(step: list[Row]) -> bool:
    return bool(step) and step[-1].get("type") == "step-finish"


def _end_s(step: list[Row]) -> float | None:
    """Return when the model finished the step. The message ends later, after its tools have run."""
    ends_s = [_nested(part, "time").time_s("end") for part in step]
    ends_s += [_nested(part, "state", "time").time_s("start") for part in step]
    return max(filter(None, ends_s), default=None)


def _usage(tokens: Row) -> TokenCounts:
    cache = _nested(tokens, "cache")
    prompt = sum(filter(None, (tokens.count("input"), cache.count("read"), cache.count("write"))))
    output, reasoning = tokens.count("output") or 0, tokens.count("reasoning") or 0
    total = tokens.count("total")
    if not total:
        # In versions with no total, the output includes the reasoning if the provider's count did.
        total = prompt + output
        if reasoning > output:
            total += reasoning
    if not prompt:
        return TokenCounts()
    return TokenCounts(
        prompt, output_with_reasoning(output, reasoning, total - prompt), cache.count("read")
    )


def _content_of(parts: list[Row]) -> list[JsonObject]:
    content: list[JsonObject] = []
    for part in parts:
        if part.get("type") in ("text", "reasoning") and part.get("text"):
            content.append({"type": part.get("type"), "text": part.get("text")})
        elif part.get("type") == "tool":
            call = {"type": "tool_use", "id": part.get("callID"), "name": part.get("tool")}
            content.append(call | {"input": _nested(part, "state").get("input")})
    return content


def _message_count(row: Row) -> int:
    return len(row.value["messages"]) if claims(row) else 0


def _nested(row: Row, *names: str) -> Row:
    """Return the object at a path of field names, or an empty row if it is missing."""
    for name in names:
        row = row.inner(name) or Row({}, row.origin)
    return row
