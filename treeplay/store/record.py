"""One line of `requests.jsonl`. Times are nanoseconds from the start of the run."""

from typing import Literal

import msgspec

NS_PER_S = 1_000_000_000
NS_PER_MS = 1_000_000

Phase = Literal["primer", "warmup", "measure"]
Outcome = Literal["ok", "failed", "cancelled"]


class Record(msgspec.Struct, kw_only=True, gc=False):
    play: int
    lane: int
    trace: str
    request: int  # its place in the tree: (play, request) names the same request in every run
    agent: int  # 0 is the root
    agent_name: str = ""
    parent: int | None = None  # the agent that spawned this one
    turn: int = 0  # its place in the agent
    routing_key: str = ""
    request_id: str = ""  # as sent in X-Request-ID
    phase: Phase = "measure"

    outcome: Outcome = "ok"
    cause: str | None = None  # of a failure: a short fixed phrase to group by
    message: str | None = None  # the server's own words, or ours
    http_status: int | None = None
    finish_reason: str | None = None

    due_ns: int = 0
    lane_wait_ns: int = 0  # the part of sent - due spent waiting for a free lane (open loop)
    sent_ns: int = 0
    first_token_ns: int | None = None  # of the first chunk with text, and below, of the last
    last_token_ns: int | None = None
    ended_ns: int = 0
    # Of tokens, with text or without. None where the stream does not show it, and in older runs.
    first_output_ns: int | None = None
    last_output_ns: int | None = None
    timed_from_ns: int | None = None  # TPOT is from here to the last output, over `timed_tokens`
    timed_tokens: int | None = None

    asked_prompt_tokens: int = 0
    asked_output_tokens: int = 0
    real_text: bool = False  # `asked_prompt_tokens` is then an estimate
    output_forced: bool = True
    output_raised: bool = False  # recorded as 0, sent as 1

    # The server's own counts. None is unknown, never zero.
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    cached_by_tier: dict[str, int] | None = None
    verify_steps: int | None = None
    tokens_apart: int = 0  # of `output_tokens`: reasoning that `completion_tokens` left out
    unexplained_tokens: int = 0  # of `output_tokens`: those that the stream has no room for
    surplus_tokens: int = 0  # in `total_tokens` alone, and not counted

    chunks: int = 0
    text_chars: int = 0
    # (time, weight) for each second in which chunks came, cut at the window's edges. The output
    # tokens are shared among the entries by weight.
    arrivals: list[tuple[int, int]] = []

    # Leading prompt tokens shared with: any request sent before; one whose first token had come;
    # this agent's previous request.
    ideal_tokens: int = 0
    ready_tokens: int = 0
    own_tokens: int = 0
    recorded_hit_blocks: int = 0
    recorded_blocks: int = 0

    worker: int = 0
    url: int = 0  # index into the run's URLs
