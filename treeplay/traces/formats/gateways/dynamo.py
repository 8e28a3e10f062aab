"""Dynamo's request traces: lengths, hashes of blocks, and the agent that sent each request."""

from collections.abc import Iterator

from treeplay.traces import blocks
from treeplay.traces.chat.replies import is_failure
from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.log_trees import LogTrees
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "dynamo"


def claims(row: Row) -> bool:
    return str(_event(row).get("schema")).startswith("dynamo.")


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    hashes = _Hashes()
    log = []
    for event in map(_event, rows):
        try:
            if event.required(event.text, "event_type") != "request_end":
                continue
            if _has_failed(event):
                yield Skipped(event.origin, "failed", "the request failed when it was traced")
            else:
                log.append(_request(event, hashes))
        except Malformed as error:
            yield error.skipped
    yield from LogTrees(options, hashes.block_size).of(log)


def _event(row: Row) -> Row:
    return row.inner("event") or row


def _has_failed(event: Row) -> bool:
    finish = event.required(event.inner, "request").inner("finish_reason_metadata")
    return bool(finish and is_failure(finish.get(("backend_finish_reason", "finish_reason"))))


class _Hashes:
    def __init__(self) -> None:
        self.block_size: int | None = None
        self._ids: dict[object, int] = {}

    def runs(self, replay: Row, tokens: int) -> blocks.Runs:
        size = replay.required(replay.count, "trace_block_size")
        self.block_size = self.block_size or size
        if size != self.block_size or not size:
            raise replay.wrong("trace_block_size", "that of the first row; split the file by it")
        listed = replay.required(replay.get, "input_sequence_hashes")
        if not isinstance(listed, list) or not set(map(type, listed)) <= {int, str}:
            raise replay.misshapen("input_sequence_hashes", "a list of whole numbers")
        ids = [self._ids.setdefault(each, len(self._ids)) for each in listed[: tokens // size]]
        return blocks.to_runs(ids)


def _request(event: Row, hashes: _Hashes) -> LoggedRequest:
    request = event.required(event.inner, "request")
    replay, context = request.inner("replay"), event.inner("agent_context")
    tokens = replay.count("input_length") if replay else None
    tokens = tokens or request.required(request.count, "input_tokens")
    output = request.required(request.count, "output_tokens")
    api_time_s = request.duration("total_time_ms") / 1000
    if (start_ms := request.number("request_received_ms")) is None:
        start_ms = event.required(event.number, "event_time_unix_ms") - 1000 * api_time_s
    logged = LoggedRequest(origin=event.origin, timed=True, start_s=start_ms / 1000)
    logged.api_time_s, logged.kind = api_time_s, request.label("model") or ""
    logged.usage = TokenCounts(tokens, output, request.count("cached_tokens"))
    logged.blocks = hashes.runs(replay, tokens) if replay else None
    if context:
        agent = context.label(("trajectory_id", "session_id"))
        parent = context.label(("parent_trajectory_id", "parent_session_id"))
        logged.sender = SentBy(None, agent, parent)
    return logged
