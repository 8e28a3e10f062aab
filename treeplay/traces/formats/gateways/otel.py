"""OpenTelemetry's GenAI spans. A session is a conversation, or else a trace."""

import re
from collections.abc import Iterator
from itertools import chain

from msgspec import Struct

from treeplay.traces.chat.attributes import (
    body_in,
    ended_in_failure,
    has_messages,
    reply_in,
    usage_in,
)
from treeplay.traces.chat.bodies import chat_body, holds_request
from treeplay.traces.chat.senders import SentBy
from treeplay.traces.infer.log_reader import LogReader
from treeplay.traces.infer.logged import LoggedRequest
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.read.spans import Span, holds_spans, span_of, span_rows

NAME = "otel"

_OPERATION = ("gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind")
_AGENTS = ("invoke_agent", "agent")
# These may carry usage, but as a sum, or of a call that is no chat.
_NOT_CALLS = (
    *(*_AGENTS, "create_agent", "invoke_workflow", "workflow", "chain", "task", "tool"),
    *("execute_tool", "embeddings", "embedding", "retrieval", "retriever", "reranker"),
)
_CALLS = ("chat", "text_completion", "generate_content", "call_llm", "llm")
_CONVERSATION = ("gen_ai.conversation.id", "session.id")
_TRACE_ID = re.compile(r"(0x)?[0-9a-f]{16,40}")
_MODEL = ("gen_ai.request.model", "llm.model_name", "gen_ai.response.model")


class _Spans(Struct):
    by_id: dict[tuple[str, str | None], Span] = {}  # an exporter may send a span twice

    def ancestors(self, span: Span) -> list[Span]:
        found: list[Span] = []
        while (parent := self.by_id.get((span.trace_id, span.parent_id))) and parent not in found:
            found.append(span := parent)
        return found


def claims(row: Row) -> bool:
    return holds_spans(row) and not holds_request(row)


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    """A span's parent ends after it, and so is written later: all are read first."""
    spans, origin = _Spans(), ""
    for row in chain.from_iterable(map(span_rows, rows)):
        origin = origin or row.origin
        try:
            span = span_of(row)
            spans.by_id[span.trace_id, span.id] = span
        except Malformed as error:
            yield error.skipped
    calls = _innermost_calls(spans)
    if spans.by_id and not calls:
        problem = "no span is a call to a model, with token counts or messages"
        yield Skipped(origin, "malformed", f"{problem}; turn on a GenAI instrumentation")
    reader, senders = LogReader(options), _senders(calls, spans)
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
    return str(span.attributes.get(_OPERATION) or span.attributes.get("llm.request.type")).lower()


def _has_usage(span: Span) -> bool:
    try:
        return usage_in(span.attributes).prompt is not None
    except Malformed:
        return True


def _is_call(span: Span) -> bool:
    names = str(span.attributes.get(("ai.operationId", "operation.name", *_MODEL)))
    if (
        _operation(span) in _NOT_CALLS
        or "embed" in names
        or "ai.usage.tokens" in span.attributes.value
    ):
        return False
    return _has_usage(span) or has_messages(span.attributes) or _operation(span) in _CALLS


def _innermost_calls(spans: _Spans) -> list[Span]:
    """Each layer of instrumentation has a span for the same call, and repeats its usage."""
    inner: dict[Span, list[Span]] = {span: [] for span in spans.by_id.values() if _is_call(span)}
    for span in inner:
        for outer in spans.ancestors(span):
            # A span that makes a call, and then runs a subagent inside itself, is a call too.
            if outer in inner and _is_same_agent(span, outer, spans):
                inner[outer].append(span)
    replaced: set[Span] = set()
    for outer in sorted(inner, key=lambda span: len(inner[span])):
        innermost = [span for span in inner[outer] if not inner[span]]
        if innermost[1:] and _has_usage(outer) and not any(map(_has_usage, innermost)):
            *attempts, last = sorted(innermost, key=lambda span: span.start_s)
            replaced.update(attempts)
            innermost = [last]
        if len(innermost) == 1:
            # With counts of its own the call came back, and what failed was something after it.
            innermost[0].has_failed |= outer.has_failed and not _has_usage(innermost[0])
            innermost[0].attributes = _completed(innermost[0].attributes, outer.attributes)
    calls = [span for span in inner if not inner[span] and span not in replaced]
    return list({_identity(span): span for span in calls}.values())


def _identity(span: Span) -> object:
    """Two libraries may each give the same call a span, side by side."""
    response = span.attributes.get("gen_ai.response.id")
    return (span.trace_id, response, round(span.end_s)) if isinstance(response, str) else span


def _is_same_agent(inner: Span, outer: Span, spans: _Spans) -> bool:
    ancestors = spans.ancestors(inner)
    between = ancestors[: ancestors.index(outer)]
    return not any(_operation(span) in (*_AGENTS, "execute_tool", "tool") for span in between)


def _completed(inner: Row, outer: Row) -> Row:
    """With what only an outer span tells. Two spellings of the messages must not mix."""
    told = outer.value
    if has_messages(inner):
        told = {name: held for name, held in told.items() if "usage" in name or "token" in name}
    return Row(told | inner.value, inner.origin)


def _senders(calls: list[Span], spans: _Spans) -> dict[Span, SentBy]:
    """An agent that runs inside another is a subagent. All others are the session's root."""
    agents = {c: [a for a in spans.ancestors(c) if _operation(a) in _AGENTS] for c in calls}
    calling = {listed[0] for listed in agents.values() if listed}
    leads: dict[Span, Span] = {}  # of an outermost agent that calls nothing, its first child
    senders = {}
    for span in sorted(calls, key=lambda span: span.start_s):
        outermost_first = [span, *spans.ancestors(span)][::-1]
        named = (each.attributes.get(name) for each in outermost_first for name in _CONVERSATION)
        conversation = next(filter(None, named), None)
        session = str(conversation or span.trace_id)
        line = [agent for agent in agents[span] if agent in calling]
        if line and leads.setdefault(agents[span][-1], line[-1]) is line[-1]:
            line.pop()
        agent, parent, *_ = (*(f"{session}/{each.id}" for each in line), session, None)
        is_open = not conversation and bool(_TRACE_ID.fullmatch(session))
        senders[span] = SentBy(
            session, agent if agents[span] else None, parent, not conversation, is_open
        )
    return senders


def _request(span: Span, sender: SentBy, spans: _Spans, reader: LogReader) -> LoggedRequest:
    attributes = span.attributes
    body, reply = body_in(attributes), reply_in(attributes)
    if body is None and reply.usage.prompt is None:
        remedy = "have the instrumentation record gen_ai.usage.input_tokens"
        raise Malformed(attributes.origin, f"a call has no token counts and no text; {remedy}")
    logged = reader.request(attributes, chat_body(body) if body else None, reply, trusts_text=False)
    logged.timed, logged.start_s, logged.api_time_s = True, span.start_s, span.end_s - span.start_s
    agent = next((each for each in spans.ancestors(span) if _operation(each) in _AGENTS), span)
    logged.kind = f"{attributes.get(_MODEL)} {agent.attributes.get('gen_ai.agent.name')}"
    logged.sender = sender
    return logged
