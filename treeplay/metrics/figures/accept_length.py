"""This module computes the acceptance length of speculative decoding.

It is the sum of (output tokens - 1) divided by the sum of verify steps, over successful requests.
It comes from the replies, or else from the increase of the counters, and never from a gauge.

The first token is left out because it comes from prefill. SGLang's own per-request figure includes
it, and so reads high on short outputs. A request's limit cuts its last step short, so very short
outputs read slightly low here.
"""

from treeplay.metrics.server.counters import MISSED_REQUESTS, missed_many_requests, why_unusable
from treeplay.metrics.stats import NONE_FINISHED
from treeplay.metrics.table import Table
from treeplay.servers.dialects import dialect_of
from treeplay.store.codes import Code, Notice, join_notices
from treeplay.store.manifest import ServerFacts
from treeplay.store.result import AcceptLength, ServerMetrics


def accept_length(table: Table, metrics: ServerMetrics, server: ServerFacts) -> AcceptLength:
    # Drafts that remember an earlier run's output would inflate the figure.
    for note in join_notices(server.note_codes, server.notes):
        if note.code is Code.SPECULATION_WARM:
            return AcceptLength(None, None, *note)
    rows = table.measured_ok & (table["verify_steps"] > 0) & (table["output_tokens"] > 0)
    if rows.any():
        mean = (table["output_tokens"][rows] - 1).sum() / table["verify_steps"][rows].sum()
        return AcceptLength(float(mean), "details")
    if metrics.accept_length is None:
        return AcceptLength(None, None, *_why_unknown(table, metrics, server))
    if missed_many_requests(metrics, table.measured_ok.sum()):
        return AcceptLength(None, None, *MISSED_REQUESTS)
    return AcceptLength(metrics.accept_length, "counters")


def _why_unknown(table: Table, metrics: ServerMetrics, server: ServerFacts) -> Notice:
    dialect = dialect_of(server.kind)
    if dialect.speculation_hint is None:
        return Notice(Code.NOT_REPORTED, f"{dialect.title} does not report verify steps")
    if server.speculative is False:
        remedy = f"; start it with {dialect.speculation_flag}" if dialect.speculation_flag else ""
        return Notice(Code.NO_SPECULATION, f"the server does not speculate{remedy}")
    if not table.measured_ok.any():
        return NONE_FINISHED
    return why_unusable(metrics) or Notice(
        Code.NOT_REPORTED,
        f"neither replies nor counters give verify steps; {dialect.speculation_hint}",
    )
