"""Read Dynamo's request traces.

Each `request_end` event is a request, with its lengths, its block hashes, and the agent that sent
it under `agent_context`. All other events are ignored.
"""

from collections.abc import Iterator

from treeplay.traces import blocks
from treeplay.traces.chat.replies import is_failure
from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.logs.trees import LogTreeBuilder
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "dynamo"


def claims(row: Row) -> bool:
    return str(_event(row).get("schema")).startswith("dynamo.")


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    block_ids = _BlockIds()
    log = []
    for event in map(_event, rows):
        try:
            if event.required(event.text, "event_type") != "request_end":
                continue
            if _has_failed(event):
                yield Skipped(event.origin, "failed", "the request failed when it was traced")
            else:
                log.append(_request(event, block_ids))
        except Malformed as error:
            yield error.skipped
    yield from LogTreeBuilder(options, block_ids.block_size).build(log)


def _event(row: Row) -> Row:
    return row.inner("event") or row


def _has_failed(event: Row) -> bool:
    finish = event.required(event.inner, "request").inner("finish_reason_metadata")
    return bool(finish and is_failure(finish.get(("backend_finish_reason", "finish_reason"))))


class _BlockIds:
    """This class numbers the trace's block hashes in order of first appearance."""

    def __init__(self) -> None:
        self.block_size: int | None = None
        self._ids: dict[object, int] = {}

    def ranges(self, replay: Row, tokens: int) -> blocks.IdRanges:
        size = replay.required(replay.count, "trace_block_size")
        self.block_size = self.block_size or size
        if size != self.block_size or not size:
            raise replay.value_error(
                "trace_block_size", "that of the first row; split the file by it"
            )
        hashes = replay.required(replay.get, "input_sequence_hashes")
        if not isinstance(hashes, list) or not set(map(type, hashes)) <= {int, str}:
            raise replay.type_error("input_sequence_hashes", "a list of whole numbers")
        ids = [
            self._ids.setdefault(block_hash, len(self._ids))
            for block_hash in hashes[: tokens // size]
        ]
        return blocks.to_ranges(ids)


def _request(event: Row, block_ids: _BlockIds) -> LoggedRequest:
    request = event.required(event.inner, "request")
    replay = request.inner("replay")
    context = event.inner("agent_context")
    input_tokens = replay.count("input_length") if replay else None
    input_tokens = input_tokens or request.required(request.count, "input_tokens")
    output_tokens = request.required(request.count, "output_tokens")
    api_time_s = request.duration("total_time_ms") / 1000
    if (start_ms := request.number("request_received_ms")) is None:
        start_ms = event.required(event.number, "event_time_unix_ms") - 1000 * api_time_s
    logged = LoggedRequest(origin=event.origin, is_timed=True, start_s=start_ms / 1000)
    logged.api_time_s = api_time_s
    logged.kind = request.identifier("model") or ""
    logged.usage = TokenCounts(input_tokens, output_tokens, request.count("cached_tokens"))
    logged.blocks = block_ids.ranges(replay, input_tokens) if replay else None
    if context:
        agent = context.identifier(("trajectory_id", "session_id"))
        parent = context.identifier(("parent_trajectory_id", "parent_session_id"))
        logged.sender = Sender(None, agent, parent)
    return logged
