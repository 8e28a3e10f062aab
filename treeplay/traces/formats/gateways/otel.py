"""Read OpenTelemetry's GenAI spans.

- Of nested spans for one model call, the innermost is the request.
- A session is a `gen_ai.conversation.id` or a `session.id`, or else a trace.
- An `invoke_agent` span inside another is a subagent. If the outermost agent makes no call, its
  first child acts as the root.
- A call is skipped if its status, its `error` tag or its finish reason says that it failed.

A parent span ends after its children and is written later, so all spans are read first.
"""

import re
from collections.abc import Iterator
from itertools import chain

from msgspec import Struct

from treeplay.traces.chat.bodies import chat_body, holds_request
from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.span_attributes import (
    body_in,
    ended_in_failure,
    has_messages,
    reply_in,
    usage_in,
)
from treeplay.traces.infer.logs.reader import RequestLogReader
from treeplay.traces.infer.logs.request import LoggedRequest
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.read.spans import Span, holds_spans, span_of, span_rows

NAME = "otel"

_OPERATION_KEYS = ("gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind")
_AGENT_OPERATIONS = ("invoke_agent", "agent")
# These spans may carry usage, but it is a sum over calls or belongs to a call that is not a chat.
_NON_CALL_OPERATIONS = (
    *(*_AGENT_OPERATIONS, "create_agent", "invoke_workflow", "workflow", "chain", "task", "tool"),
    *("execute_tool", "embeddings", "embedding", "retrieval", "retriever", "reranker"),
)
_CALL_OPERATIONS = ("chat", "text_completion", "generate_content", "call_llm", "llm")
_CONVERSATION_KEYS = ("gen_ai.conversation.id", "session.id")
_TRACE_ID = re.compile(r"(0x)?[0-9a-f]{16,40}")
_MODEL_KEYS = ("gen_ai.request.model", "llm.model_name", "gen_ai.response.model")


class _SpanIndex(Struct):
    by_id: dict[tuple[str, str | None], Span] = {}  # an exporter may send a span twice

    def ancestors(self, span: Span) -> list[Span]:
        """Return the spans that enclose a span, innermost first."""
        found: list[Span] = []
        parent = self.by_id.get((span.trace_id, span.parent_id))
        while parent and parent not in found:
            found.append(parent)
            parent = self.by_id.get((parent.trace_id, parent.parent_id))
        return found


def claims(row: Row) -> bool:
    return holds_spans(row) and not holds_request(row)


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    spans = _SpanIndex()
    origin = ""
    for row in chain.from_iterable(map(span_rows, rows)):
        origin = origin or row.origin
        try:
            span = span_of(row)
            spans.by_id[span.trace_id, span.id] = span
        except Malformed as error:
            yield error.skipped
    calls = _innermost_calls(spans)
    if spans.by_id and not calls:
        problem = "no span is a call to a model with token counts or messages"
        yield Skipped(origin, "malformed", f"{problem}; turn on a GenAI instrumentation")
    reader = RequestLogReader(options)
    senders = _senders(calls, spans)
    for span in calls:
        try:
            if span.has_failed or ended_in_failure(span.attributes):
                yield Skipped(
                    span.attributes.origin, "failed", "the request failed when it was traced"
                )
            else:
                reader.add(_request(span, senders[span], spans, reader))
        except Malformed as error:
            yield error.skipped
    yield from reader.finish()


def _operation(span: Span) -> str:
    operation = span.attributes.get(_OPERATION_KEYS) or span.attributes.get("llm.request.type")
    return str(operation).lower()


def _has_usage(span: Span) -> bool:
    try:
        return usage_in(span.attributes).prompt is not None
    except Malformed:
        return True


def _is_call(span: Span) -> bool:
    names = str(span.attributes.get(("ai.operationId", "operation.name", *_MODEL_KEYS)))
    if (
        _operation(span) in _NON_CALL_OPERATIONS
        or "embed" in names
        or "ai.usage.tokens" in span.attributes.value
    ):
        return False
    return _has_usage(span) or has_messages(span.attributes) or _operation(span) in _CALL_OPERATIONS


def _innermost_calls(spans: _SpanIndex) -> list[Span]:
    """Return one span per model call.

    Each layer of instrumentation has its own span for the same call, and repeats its usage.
    """
    inner_calls: dict[Span, list[Span]] = {
        span: [] for span in spans.by_id.values() if _is_call(span)
    }
    for span in inner_calls:
        for outer in spans.ancestors(span):
            # A span that makes a call, and then runs a subagent inside itself, is a call too.
            if outer in inner_calls and _is_same_agent(span, outer, spans):
                inner_calls[outer].append(span)
    earlier_attempts: set[Span] = set()
    for outer in sorted(inner_calls, key=lambda span: len(inner_calls[span])):
        innermost = [span for span in inner_calls[outer] if not inner_calls[span]]
        if len(innermost) > 1 and _has_usage(outer) and not any(map(_has_usage, innermost)):
            # The inner spans are retries of one call, and the outer span's usage is the last one's.
            *attempts, last = sorted(innermost, key=lambda span: span.start_s)
            earlier_attempts.update(attempts)
            innermost = [last]
        if len(innermost) == 1:
            [call] = innermost
            # A call with its own counts succeeded, so the outer span failed for a later reason.
            if outer.has_failed and not _has_usage(call):
                call.has_failed = True
            call.attributes = _merge_attributes(call.attributes, outer.attributes)
    calls = [span for span in inner_calls if not inner_calls[span] and span not in earlier_attempts]
    return list({_identity(span): span for span in calls}.values())


def _identity(span: Span) -> object:
    """Return a key that is equal for sibling spans that two libraries made for the same call."""
    response = span.attributes.get("gen_ai.response.id")
    return (span.trace_id, response, round(span.end_s)) if isinstance(response, str) else span


def _is_same_agent(inner: Span, outer: Span, spans: _SpanIndex) -> bool:
    ancestors = spans.ancestors(inner)
    between = ancestors[: ancestors.index(outer)]
    return not any(
        _operation(span) in (*_AGENT_OPERATIONS, "execute_tool", "tool") for span in between
    )


def _merge_attributes(inner: Row, outer: Row) -> Row:
    """Return the inner span's attributes, completed with those that only the outer span has.

    If the inner span has messages, only counts are taken, so that two conventions for messages do
    not mix.
    """
    inherited = outer.value
    if has_messages(inner):
        inherited = {
            name: value for name, value in inherited.items() if "usage" in name or "token" in name
        }
    return Row(inherited | inner.value, inner.origin)


def _senders(calls: list[Span], spans: _SpanIndex) -> dict[Span, Sender]:
    """Return each call's sender. An agent inside another is a subagent; all others are the root."""
    agents_around = {span: _enclosing_agents(span, spans) for span in calls}
    calling_agents = {agents[0] for agents in agents_around.values() if agents}
    roots: dict[Span, Span] = {}  # for each outermost agent, the agent that acts as the root
    senders = {}
    for span in sorted(calls, key=lambda span: span.start_s):
        conversation = _conversation_id(span, spans)
        session = str(conversation or span.trace_id)
        agents = agents_around[span]
        subagents = [agent for agent in agents if agent in calling_agents]  # innermost first
        if subagents:
            root = roots.setdefault(agents[-1], subagents[-1])
            if root is subagents[-1]:
                subagents.pop()
        lineage = [f"{session}/{agent.id}" for agent in subagents] + [session]
        senders[span] = Sender(
            session,
            agent=lineage[0] if agents else None,
            parent=lineage[1] if subagents else None,
            is_session_unreliable=not conversation,
            is_id_public=not conversation and bool(_TRACE_ID.fullmatch(session)),
        )
    return senders


def _enclosing_agents(span: Span, spans: _SpanIndex) -> list[Span]:
    return [outer for outer in spans.ancestors(span) if _operation(outer) in _AGENT_OPERATIONS]


def _conversation_id(span: Span, spans: _SpanIndex) -> object:
    """Return the conversation id of the outermost span that has one, or None."""
    for outer in reversed([span, *spans.ancestors(span)]):
        for key in _CONVERSATION_KEYS:
            if conversation := outer.attributes.get(key):
                return conversation
    return None


def _request(
    span: Span, sender: Sender, spans: _SpanIndex, reader: RequestLogReader
) -> LoggedRequest:
    attributes = span.attributes
    body, reply = body_in(attributes), reply_in(attributes)
    if body is None and reply.usage.prompt is None:
        remedy = "have the instrumentation record gen_ai.usage.input_tokens"
        raise Malformed(attributes.origin, "a call has no token counts and no text", remedy)
    logged = reader.request(attributes, chat_body(body) if body else None, reply, trusts_text=False)
    logged.is_timed = True
    logged.start_s = span.start_s
    logged.api_time_s = span.end_s - span.start_s
    agents = _enclosing_agents(span, spans)
    agent = agents[0] if agents else span
    logged.kind = f"{attributes.get(_MODEL_KEYS)} {agent.attributes.get('gen_ai.agent.name')}"
    logged.sender = sender
    return logged
