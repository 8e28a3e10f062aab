"""Read SGLang's own request log, as written with `--log-requests-format json`.

Each `request.finished` event is a request. At `--log-requests-level 3` the log has token ids, which
show exactly what prompts share; lower levels give only counts. The logged prompts have already
passed the chat template, so the replay generates its own text.
"""

from collections import defaultdict
from collections.abc import Iterator

from treeplay.traces import blocks
from treeplay.traces.chat.replies import is_failure
from treeplay.traces.chat.senders import Sender, sender_of
from treeplay.traces.chat.usage import usage_of
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.infer.logs.trees import LogTreeBuilder
from treeplay.traces.infer.prompts import Piece
from treeplay.traces.model import NOTE, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "sglang"

# A chat template may end a prompt with a few tokens that the next turn's prompt does not repeat.
_GENERATION_PROMPT_TOKENS = 8
_MAX_CANDIDATES = 64  # earlier prompts that are compared at each block boundary
_NO_PROMPTS_MESSAGE = (
    "the log lacks whole prompts, so prefix sharing is derived from token counts; "
    "start SGLang with --log-requests-level 3"
)


def claims(row: Row) -> bool:
    return str(row.get("event")).startswith("request.") and "obj" in row.value


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    trees = LogTreeBuilder(options)
    prompts = _TokenPrompts(trees.ids.block_size)
    log = []
    for row in rows:
        if row.get("event") != "request.finished" or _is_internal_request(row):
            continue
        try:
            item = _request(row, prompts, trees)
        except Malformed as error:
            item = error.skipped
        if isinstance(item, Skipped):
            yield item
        else:
            log.append(item)
    for logged in log:
        if logged.blocks is None and not logged.prompt:
            yield Skipped(logged.origin, NOTE, _NO_PROMPTS_MESSAGE)
            break
    yield from trees.build(log)


def _is_internal_request(row: Row) -> bool:
    """Return whether the row is the server's own warm-up request or health check."""
    request = row.inner("obj") or row
    is_warm_up = request.get("text") == "The capital city of France is"
    return is_warm_up or str(row.get("rid")).startswith("HEALTH_CHECK")


def _request(row: Row, prompts: "_TokenPrompts", trees: LogTreeBuilder) -> LoggedRequest | Skipped:
    request, out = (row.required(row.inner, name) for name in ("obj", "out"))
    info = out.required(out.inner, "meta_info")
    usage = usage_of(info)
    finish = info.inner("finish_reason")
    if usage.output is None:
        return Skipped(row.origin, "not_chat", "the request generated nothing")
    if finish and is_failure(finish.get("type")):
        return Skipped(row.origin, "failed", "the request was aborted when it was logged")
    info.required(info.count, "prompt_tokens")
    api_time_s = info.duration("e2e_latency")
    start_s = (
        info.time_s("request_received_ts") or row.required(row.time_s, "timestamp") - api_time_s
    )
    headers = row.inner("headers")
    logged = LoggedRequest(origin=row.origin, is_timed=True, start_s=start_s, api_time_s=api_time_s)
    logged.usage = usage
    logged.sender = sender_of(headers.value if headers else {}, request)
    if not logged.sender.agent and (
        agent := request.identifier(("conversation_id", "routing_key"))
    ):
        logged.sender = Sender(agent=agent)
    ids = request.get("input_ids")
    if isinstance(ids, list) and set(map(type, ids)) == {int}:
        prompts.add(logged, ids)
    elif isinstance(text := request.get("text"), str) and not _is_truncated(text):
        body = text.encode(errors="replace")  # the client sent text, and not messages
        logged.prompt = trees.prompts.path([Piece("user", body, len(body))])
    return logged


def _is_truncated(text: str) -> bool:
    """Return whether log level 2 has cut the text to 1,024 characters at each end."""
    return len(text) == 2051 and text[1024:1027] == "..."


class _TokenPrompts:
    """This class turns token ids into block ids, and chains prompts into conversations.

    The log is in order of completion, so a turn always comes after the turn that it continues.
    """

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._ids: dict[int, int] = {}
        # Each prompt that nothing has continued yet is listed under the hash of its whole blocks,
        # with its remaining tokens, its sender and its length.
        self._uncontinued: dict[int, list[tuple[list[int], Sender, int]]] = defaultdict(list)
        self._conversations = 0

    def add(self, logged: LoggedRequest, tokens: list[int]) -> None:
        size = self._block_size
        prefix_hashes = [0]  # at index n, the hash of the first n blocks
        for start in range(0, len(tokens) - size + 1, size):
            prefix_hashes.append(hash((prefix_hashes[-1], *tokens[start : start + size])))
        logged.blocks = blocks.to_ranges(
            [self._ids.setdefault(prefix, len(self._ids)) for prefix in prefix_hashes[1:]]
        )
        if not logged.sender.agent:
            logged.sender = (
                self._continued_sender(tokens, prefix_hashes) or self._new_conversation()
            )
            repeated_tokens = max(len(tokens) - _GENERATION_PROMPT_TOKENS, 1)
            whole_blocks = repeated_tokens // size
            tail = tokens[whole_blocks * size : repeated_tokens]
            self._uncontinued[prefix_hashes[whole_blocks]].append(
                (tail, logged.sender, len(tokens))
            )

    def _continued_sender(self, tokens: list[int], prefix_hashes: list[int]) -> Sender | None:
        """Return the sender of the longest uncontinued prompt that `tokens` extend, or None."""
        for whole_blocks in reversed(range(len(prefix_hashes))):
            candidates = self._uncontinued.get(prefix_hashes[whole_blocks], [])
            start = whole_blocks * self._block_size
            for index in reversed(range(len(candidates))[-_MAX_CANDIDATES:]):
                tail, sender, length = candidates[index]
                is_longer = len(tokens) > length + _GENERATION_PROMPT_TOKENS
                if is_longer and tokens[start : start + len(tail)] == tail:
                    del candidates[index]
                    return sender
        return None

    def _new_conversation(self) -> Sender:
        self._conversations += 1
        return Sender(agent=f"conversation {self._conversations}")
