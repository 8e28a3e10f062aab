"""What `opencode export` writes: one session, whose messages are made of parts."""

from collections.abc import Iterator

from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.log_chain import AgentChain, join_children, whole_output
from treeplay.traces.infer.logged import LoggedRequest, LogOpening, absent_log, damaged_line
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "opencode"


def claims(row: Row) -> bool:
    messages = row.get("messages")
    if not (isinstance(messages, list) and str(_within(row, "info").get("id")).startswith("ses_")):
        return False
    return all(isinstance(each, dict) and "info" in each for each in messages[:1])


def opening(rows: Iterator[Row], file_name: str) -> LogOpening | None:
    info = _within(next(rows), "info")
    keys = filter(None, map(info.label, ("id", "parentID")))
    return LogOpening(_within(info, "time").time_s("created") or 0.0, list(keys))


def requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    # Of two exports of one session, the longer is the later.
    exports = sorted((row for rows in files for row in rows), key=_length)
    sessions = {str(_within(row, "info").get("id")): row for row in exports}
    log: list[LoggedRequest] = []
    for name, row in sessions.items():
        try:
            info = _within(row, "info")
            sender = SentBy(None, name, info.label("parentID"))
            chain = AgentChain(sender, f"{NAME} {info.get('version')}", options)
            for message in row.required(row.objects, "messages"):
                added = list(_requests(message, chain, seen))
                log += added
                if not added and _within(message, "info").get("error"):
                    yield Skipped(row.origin, "failed", "the request failed when it was logged")
                for part in message.objects("parts") or ():
                    child = _within(part, "state", "metadata").label("sessionId")
                    if part.get("tool") == "task" and child and child not in sessions:
                        yield absent_log(row.origin, "export its session into the same folder")
        except Malformed:
            yield damaged_line(row.origin)
    join_children(log)
    yield from log


def _requests(message: Row, chain: AgentChain, seen: set[int]) -> Iterator[LoggedRequest]:
    info, parts = _within(message, "info"), message.objects("parts") or []
    start_s = _within(info, "time").time_s("created")
    if info.get("role") != "assistant":
        chain.add({"role": "user", "content": _said(parts)})
        return
    if info.get("summary") is True:  # it asks for a summary, which then replaces the history
        chain.is_compacted = True
    for step in _steps(parts):
        usage = _usage(_within(step[-1] if _is_finish(step) else info, "tokens"))
        is_broken_off = info.get(("error", "tokens")) is not None and not _is_finish(step)
        if not usage.prompt and (is_broken_off or not _said(step)):
            continue
        # A fork repeats its parent's messages with new ids, but with their times and counts.
        identity = hash((NAME, start_s, usage))
        reply = {"role": "assistant", "content": _said(step)}
        if identity in seen and usage.prompt and not chain.last:
            chain.is_resumed = True
            chain.add(reply)
        else:
            seen.add(identity)
            kind = f"{info.get(('agent', 'mode'))} {info.get('modelID')}"
            end_s = _end_s(step) or _within(info, "time").time_s("completed") or start_s
            yield chain.request(message.origin, usage, kind, reply, end_s, start_s)
            start_s = end_s
        for call in (part for part in step if part.get("type") == "tool"):
            state = _within(call, "state")
            result = {"role": "tool", "content": state.get(("output", "error")) or ""}
            chain.add(result | {"tool_call_id": call.get("callID")})
            start_s = max(start_s or 0.0, _within(state, "time").time_s("end") or 0.0)
    if info.get("summary") is True:
        chain.compact()
        chain.add({"role": "assistant", "content": _said(parts)})


def _steps(parts: list[Row]) -> list[list[Row]]:
    """Split a reply into its requests. Early versions made several for one message."""
    steps: list[list[Row]] = [[]]
    for part in parts:
        if part.get("type") == "step-start" and _is_finish(steps[-1]):
            steps.append([])
        if not _is_finish(steps[-1]):
            steps[-1].append(part)
    return [step for step in steps if _is_finish(step)] or steps


def _is_finish(step: list[Row]) -> bool:
    return bool(step) and step[-1].get("type") == "step-finish"


def _end_s(step: list[Row]) -> float | None:
    """Return when the model had written the step. The message itself ends only with its tools."""
    ends_s = [_within(part, "time").time_s("end") for part in step]
    ends_s += [_within(part, "state", "time").time_s("start") for part in step]
    return max(filter(None, ends_s), default=None)


def _usage(tokens: Row) -> TokenCounts:
    cache = _within(tokens, "cache")
    prompt = sum(filter(None, (tokens.count("input"), cache.count("read"), cache.count("write"))))
    output, reasoning = tokens.count("output") or 0, tokens.count("reasoning") or 0
    # Versions that wrote no total left the reasoning in the output, if the provider had it there.
    total = tokens.count("total") or prompt + output + (reasoning if reasoning > output else 0)
    counts = prompt, whole_output(output, reasoning, total - prompt), cache.count("read")
    return TokenCounts(*counts) if prompt else TokenCounts()


def _said(parts: list[Row]) -> list[JsonObject]:
    said: list[JsonObject] = []
    for part in parts:
        if part.get("type") in ("text", "reasoning") and part.get("text"):
            said.append({"type": part.get("type"), "text": part.get("text")})
        elif part.get("type") == "tool":
            call = {"type": "tool_use", "id": part.get("callID"), "name": part.get("tool")}
            said.append(call | {"input": _within(part, "state").get("input")})
    return said


def _length(row: Row) -> int:
    return len(row.value["messages"]) if claims(row) else 0


def _within(row: Row, *names: str) -> Row:
    for name in names:
        row = row.inner(name) or Row({}, row.origin)
    return row
