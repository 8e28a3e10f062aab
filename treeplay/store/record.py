"""This module defines a line of `requests.jsonl`. Times count from the start of the run."""

from typing import Literal

import msgspec

NS_PER_S = 1_000_000_000
NS_PER_MS = 1_000_000

Phase = Literal["primer", "warmup", "measure"]
Outcome = Literal["ok", "failed", "cancelled"]


class Record(msgspec.Struct, kw_only=True, gc=False):
    """A record describes one request. A count that the server did not report is null, never 0."""

    play: int  # the number of the play, which is one pass through a session tree
    lane: int  # the concurrency slot that ran the play
    trace: str  # the trace's id
    # the request's index in its session tree; (`play`, `request`) names the same request in every
    # run
    request: int
    agent: int  # the agent's index in its session tree; 0 is the root agent
    agent_name: str = ""
    parent: int | None = None  # the agent that spawned this request's agent
    turn: int = 0  # the request's index in its agent
    routing_key: str = ""  # the key that was sent for session affinity
    request_id: str = ""  # the value sent in X-Request-ID
    # `primer` is a priming request; only `measure` requests were sent in the window
    phase: Phase = "measure"

    outcome: Outcome = "ok"  # `cancelled` means still in flight when the run ended
    cause: str | None = None  # the kind of failure, as a short fixed phrase to group by
    message: str | None = None  # the error message, from the server or from treeplay
    http_status: int | None = None
    finish_reason: str | None = None

    due_ns: int = 0  # when the schedule wanted the request sent
    # the part of `sent_ns` - `due_ns` spent waiting for a free lane in an open loop
    lane_wait_ns: int = 0
    sent_ns: int = 0  # when sending began
    # when the first text arrived; despite the name, the first token's time is `first_output_ns`
    first_token_ns: int | None = None
    last_token_ns: int | None = None  # when the last text arrived; see also `last_output_ns`
    ended_ns: int = 0  # when the request finished, failed or was cancelled
    # when the first token arrived, with or without text; null if the stream does not show it, and
    # in older runs
    first_output_ns: int | None = None
    # when the last token arrived, with or without text; null if there was no output, and in older
    # runs
    last_output_ns: int | None = None
    # the start of the span that TPOT measures, which ends at `last_output_ns`
    timed_from_ns: int | None = None
    # the tokens generated between `timed_from_ns` and `last_output_ns`
    timed_tokens: int | None = None

    asked_prompt_tokens: int = 0  # the intended prompt length
    asked_output_tokens: int = 0  # the output limit that was sent
    # true if the prompt is recorded text; `asked_prompt_tokens` is then an estimate
    real_text: bool = False
    output_forced: bool = True  # true if the reply was meant to run to its output limit
    output_raised: bool = False  # true if the trace recorded 0 output tokens, and 1 was requested

    prompt_tokens: int | None = None  # the server's count of prompt tokens
    output_tokens: int | None = None  # the server's count of output tokens
    # the server's count of prompt tokens that hit the prefix cache
    cached_tokens: int | None = None
    cached_by_tier: dict[str, int] | None = None  # `cached_tokens` by cache tier
    verify_steps: int | None = None  # the server's count of speculative verify steps
    # uncounted reasoning tokens: the part of `output_tokens` that `completion_tokens` left out
    tokens_apart: int = 0
    # the part of `output_tokens` that neither the stream's text nor its pauses account for
    unexplained_tokens: int = 0
    # tokens that only `total_tokens` includes; they are not counted as output
    surplus_tokens: int = 0

    chunks: int = 0  # the number of chunks with text
    text_chars: int = 0  # the characters of text received
    # chunk buckets: a (time in ns, weight) pair for each second in which chunks arrived, split at
    # the window's edges; the output tokens are divided among the pairs by weight
    arrivals: list[tuple[int, int]] = []

    ideal_tokens: int = 0  # leading prompt tokens shared with any earlier request
    # leading prompt tokens shared with an earlier request that already had its first token
    ready_tokens: int = 0
    own_tokens: int = 0  # leading prompt tokens shared with this agent's previous request
    recorded_hit_blocks: int = 0  # prompt blocks that are hits by AgentX's theoretical hit rate
    recorded_blocks: int = 0  # all prompt blocks, as the trace recorded them

    worker: int = 0  # the index of the client worker process that sent the request
    url: int = 0  # the index of the --url that the request was sent to


def request_id_prefix(run_id: str) -> str:
    return f"{run_id}-"
