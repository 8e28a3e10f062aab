"""SGLang's own request log, in its JSON format. Token ids tell exactly what prompts share."""

from collections import defaultdict
from collections.abc import Iterator

from treeplay.traces import blocks
from treeplay.traces.chat.replies import is_failure
from treeplay.traces.chat.senders import SentBy, sent_by
from treeplay.traces.chat.usage import usage_of
from treeplay.traces.infer.log_trees import LogTrees
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.infer.prompts import Piece
from treeplay.traces.model import NOTE, Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "sglang"

_REPLY_OPENING_TOKENS = 8  # a template may end a prompt with what it later leaves out
_MOST_TRIED = 64
_NO_IDS = (
    "the log lacks whole prompts, so their sharing is derived from counts; "
    "start SGLang with --log-requests-level 3"
)


def claims(row: Row) -> bool:
    return str(row.get("event")).startswith("request.") and "obj" in row.value


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    trees = LogTrees(options)
    prompts = _TokenPrompts(trees.ids.block_size)
    log = []
    for row in rows:
        if row.get("event") != "request.finished" or _is_the_servers_own(row):
            continue
        try:
            item = _request(row, prompts, trees)
        except Malformed as error:
            item = error.skipped
        if isinstance(item, Skipped):
            yield item
        else:
            log.append(item)
    if lacking := next((each for each in log if each.blocks is None and not each.prompt), None):
        yield Skipped(lacking.origin, NOTE, _NO_IDS)
    yield from trees.of(log)


def _is_the_servers_own(row: Row) -> bool:
    asked = row.inner("obj") or row
    is_warm_up = asked.get("text") == "The capital city of France is"
    return is_warm_up or str(row.get("rid")).startswith("HEALTH_CHECK")


def _request(row: Row, prompts: "_TokenPrompts", trees: LogTrees) -> LoggedRequest | Skipped:
    asked, out = (row.required(row.inner, name) for name in ("obj", "out"))
    info = out.required(out.inner, "meta_info")
    usage, finish = usage_of(info), info.inner("finish_reason")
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
    logged = LoggedRequest(origin=row.origin, timed=True, start_s=start_s, api_time_s=api_time_s)
    logged.usage, logged.sender = usage, sent_by(headers.value if headers else {}, asked)
    if not logged.sender.agent and (named := asked.label(("conversation_id", "routing_key"))):
        logged.sender = SentBy(agent=named)
    ids = asked.get("input_ids")
    if isinstance(ids, list) and set(map(type, ids)) == {int}:
        prompts.add(logged, ids)
    elif isinstance(text := asked.get("text"), str) and not _was_cut(text):
        body = text.encode(errors="replace")  # the client sent text, and not messages
        logged.prompt = trees.prompts.path([Piece("user", body, len(body))])
    return logged


def _was_cut(text: str) -> bool:
    """Level 2 keeps 1,024 characters of each end."""
    return len(text) == 2051 and text[1024:1027] == "..."


class _TokenPrompts:
    """The log is in the order of finishing, so a turn comes after the one that it answers."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._ids: dict[int, int] = {}
        # By its last whole block, what is left of each prompt that nothing has continued.
        self._open: dict[int, list[tuple[list[int], SentBy, int]]] = defaultdict(list)
        self._conversations = 0

    def add(self, logged: LoggedRequest, tokens: list[int]) -> None:
        size, states = self._block_size, [0]
        for start in range(0, len(tokens) - size + 1, size):
            states.append(hash((states[-1], *tokens[start : start + size])))
        logged.blocks = blocks.to_runs(
            [self._ids.setdefault(s, len(self._ids)) for s in states[1:]]
        )
        if not logged.sender.agent:
            logged.sender = self._continued(tokens, states) or self._new_conversation()
            whole, rest = divmod(max(len(tokens) - _REPLY_OPENING_TOKENS, 1), size)
            ending = tokens[whole * size : whole * size + rest]
            self._open[states[whole]].append((ending, logged.sender, len(tokens)))

    def _continued(self, tokens: list[int], states: list[int]) -> SentBy | None:
        for whole in reversed(range(len(states))):
            waiting, start = self._open.get(states[whole], []), whole * self._block_size
            for place in reversed(range(len(waiting))[-_MOST_TRIED:]):
                ending, sender, length = waiting[place]
                is_longer = len(tokens) > length + _REPLY_OPENING_TOKENS
                if is_longer and tokens[start : start + len(ending)] == ending:
                    del waiting[place]
                    return sender
        return None

    def _new_conversation(self) -> SentBy:
        self._conversations += 1
        return SentBy(agent=f"conversation {self._conversations}")
