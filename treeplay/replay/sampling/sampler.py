"""The trace sampler gives the order in which traces are played.

It yields the trace set in file order, without the traces that are skipped, and then starts again.
Each pass is an epoch. Only the first traces are read before the load starts. They are checked
strictly, so that a wrong file is reported at once, and they go into the workload's fingerprint. The
rest are read shortly before they are needed, and a bad one among them is skipped and counted.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator

from treeplay.errors import InputError
from treeplay.replay.digests import DigestingReader, first_traces_digest, run_workload
from treeplay.replay.sampling.read_ahead import ReadAhead, TraceWaits
from treeplay.replay.schedule.shapes.shape import SampledTree
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import Workload
from treeplay.store.state import LeftOutTraces, State, TraceDigests
from treeplay.traces.inspection.accuracy import Estimates, LoggedHit
from treeplay.traces.model import NOTE, Skipped, Tree
from treeplay.traces.read.rows import ReadOptions
from treeplay.traces.synth import workloads
from treeplay.traces.trace_set import TraceSet
from treeplay.wire.apis import APIS

# These two decide which traces a fingerprint covers, so stored fingerprints depend on them.
_MIN_CHECKED_TRACES = 3
_FINGERPRINT_REQUESTS = 1000

_MAX_CACHED_REQUESTS = 20_000  # A trace set up to this size is kept in memory for later epochs.
_MIN_TREES_AHEAD = 8
_MAX_EXAMPLES = 5  # for each reason why traces were skipped

_Items = Iterable[Tree | Skipped]


def read_options(settings: Settings) -> ReadOptions:
    return ReadOptions(
        settings.packed_forks, settings.block_size, None, settings.column, settings.send_text
    )


def open_trace_set(settings: Settings) -> TraceSet | None:
    """Open `--trace`, or return None if the workload is generated."""
    return TraceSet(settings.trace, read_options(settings)) if settings.trace else None


def first_tree(trace_set: TraceSet | None) -> Tree | None:
    """Read the first tree, so that a wrong file is reported before any wait for the server."""
    if trace_set is None:
        return None
    for item in trace_set.trees():
        if isinstance(item, Tree):
            return item
        if item.reason == "malformed":
            raise InputError(f"{item.origin}: {item.message}")
    return None


class TraceSampler:
    def __init__(
        self, settings: Settings, trace_set: TraceSet | None, server_context_tokens: int | None
    ) -> None:
        """Read and check the first traces."""
        self.left_out: dict[str, LeftOutTraces] = {}  # the skipped traces, by reason
        self.notes: list[Notice] = []  # what was assumed or estimated about the trace set
        self._settings = settings
        self._trace_set = trace_set
        self._context_tokens = settings.max_context
        if self._context_tokens is None:
            self._context_tokens = server_context_tokens
        self._checked_traces = max(settings.conc or 1, _MIN_CHECKED_TRACES)
        self._has_read_first = False
        self._state = State()
        self._traces_read = 0
        self._reader = DigestingReader(trace_set) if trace_set else None
        self._remaining = self._all_epochs()
        self.initial_trees: list[SampledTree] = []  # the trees that were read before the load
        requests = 0
        for epoch, tree in self._remaining:
            self.initial_trees.append((epoch, tree))
            requests += len(tree.requests)
            covers_fingerprint = epoch > 0 or requests >= _FINGERPRINT_REQUESTS
            if covers_fingerprint and len(self.initial_trees) >= self._checked_traces:
                break
        self._has_read_first = True
        first_trees = [tree for epoch, tree in self.initial_trees if epoch == 0]
        self.notes += _estimate_notes(first_trees) + _contradiction_notes(first_trees)
        self._first_traces_digest = first_traces_digest(first_trees)
        # The read-ahead queue holds about as many requests as the fingerprint covers.
        trees_ahead = _FINGERPRINT_REQUESTS * len(self.initial_trees) // requests
        self._trees_ahead = max(trees_ahead, _MIN_TREES_AHEAD)
        if self._reader:
            self._reader.look_ahead(settings.max_traces or math.inf)

    def report_to(self, state: State) -> None:
        """Keep the run's state informed of skipped traces, digests and waits from here on."""
        self._state = state
        state.left_out = self.left_out
        state.add_notes(*self.notes)

    def sampled_trees(self) -> Iterator[SampledTree]:
        """Yield each tree to play with its epoch, reading in the caller's thread."""
        yield from self._take_first()
        yield from self._remaining

    def sample_with_read_ahead(self) -> Generator[SampledTree, None, None]:
        """Yield the trees from a reader thread, so that a large trace does not block the loop."""
        if self._settings.isl:  # Such a tree costs less to generate than to pass between threads.
            yield from self.sampled_trees()
            return
        waits = TraceWaits(self._settings, self._state, self._trace_set)
        with contextlib.closing(ReadAhead(self._remaining, self._trees_ahead, waits)) as ahead:
            for sampled in itertools.chain(self._take_first(), ahead):
                self._state.traces = self._trace_digests
                yield sampled
            self._state.traces = self._trace_digests

    def workload(self, words_digest: str | None) -> Workload:
        """Describe the workload. `words_digest` is the `first_words_digest` of `--corpus`."""
        workload = run_workload(self._settings, self._first_traces_digest, words_digest)
        workload.format = self._trace_set.format if self._trace_set else "generated"
        workload.max_context = self._context_tokens or None
        workload.traces = self._trace_digests
        return workload

    @property
    def _trace_digests(self) -> TraceDigests | None:
        return self._reader.digests if self._reader else None

    def _take_first(self) -> Iterator[SampledTree]:
        """Yield the first trees, and drop each reference so that a played tree can be freed."""
        stack = self.initial_trees[::-1]
        self.initial_trees = []
        while stack:
            yield stack.pop()

    def _all_epochs(self) -> Iterator[SampledTree]:
        cache: list[Tree] | None = []
        requests = 0
        items = self._count_traces(self._reader or self._read_source())
        for tree in self._select(items, self._note_skipped):
            requests += len(tree.requests)
            # A trace set that is read all at once has fitted in memory already, and reading it
            # again would block every lane.
            is_in_memory = self._trace_set and self._trace_set.is_read_at_once
            if requests > _MAX_CACHED_REQUESTS and not is_in_memory:
                cache = None
            if cache is not None:
                cache.append(tree)
            yield 0, tree
        if not requests:
            raise InputError(self._explain_no_traces())
        if self._settings.once:
            return
        for epoch in itertools.count(1):
            tree_count = 0
            for tree in cache or self._select(self._read_source(), on_skip=lambda _: None):
                tree_count += 1
                yield epoch, tree
            if not tree_count:
                raise InputError(f"{self._settings.trace} has changed, and no trace is left in it")

    def _count_traces(self, items: _Items) -> Iterator[Tree | Skipped]:
        for item in items:
            if isinstance(item, Tree) or item.reason != NOTE:
                self._traces_read += 1
            for skipped_traces in self.left_out.values():
                skipped_traces.of_read = self._traces_read
            yield item

    def _select(self, items: _Items, on_skip: Callable[[Skipped], None]) -> Iterator[Tree]:
        return itertools.islice(self._playable_trees(items, on_skip), self._settings.max_traces)

    def _playable_trees(self, items: _Items, on_skip: Callable[[Skipped], None]) -> Iterator[Tree]:
        context_tokens, api = self._context_tokens, APIS[self._settings.api]
        try:
            for item in items:
                if isinstance(item, Skipped):
                    on_skip(item)
                elif context_tokens and (needed := self._needed_tokens(item)) > context_tokens:
                    message = f"it needs {needed:,} tokens, and the context is {context_tokens:,}"
                    on_skip(Skipped(item.origin, "too_long", message))
                elif part := api.unsendable_part(item):
                    message = f"--api {self._settings.api} cannot carry {part}; use --api chat"
                    on_skip(Skipped(item.origin, "unsendable", message))
                else:
                    yield item
        except InputError as error:
            if not self._has_read_first:
                raise
            on_skip(Skipped("the rest of the trace set", "unreadable", str(error)))

    def _needed_tokens(self, tree: Tree) -> int:
        """Return the context length that the tree's longest request needs, with its output."""
        max_output = self._settings.max_output
        if max_output is None:
            return tree.peak_context
        return max(
            request.input_tokens + min(max(request.output_tokens, 1), max_output)
            for request in tree.requests
        )

    def _read_source(self) -> Iterator[Tree | Skipped]:
        """Read the trace set from its start, or generate the workload."""
        settings, context_tokens = self._settings, self._context_tokens
        if self._trace_set:
            return self._trace_set.trees()
        if not (settings.isl and settings.osl):
            return workloads.agentic_trees(settings.seed, context_tokens, read_options(settings))
        if context_tokens and settings.isl + settings.osl > context_tokens:
            raise InputError(
                f"--isl {settings.isl} and --osl {settings.osl} do not fit a context of "
                f"{context_tokens:,} tokens; lower them, or send them anyway with --max-context 0"
            )
        return workloads.fixed_trees(
            settings.seed, settings.isl, settings.osl, settings.range_ratio
        )

    def _note_skipped(self, skipped: Skipped) -> None:
        text = f"{skipped.origin}: {skipped.message}"
        if skipped.reason == NOTE:
            self.notes.append(Notice(Code.TRACE_NOTE, text))
            return
        is_checked_strictly = (
            not self._has_read_first and len(self.initial_trees) < self._checked_traces
        )
        if skipped.reason in ("malformed", "unsendable") and is_checked_strictly:
            raise InputError(text)
        same_reason = self.left_out.setdefault(
            skipped.reason, LeftOutTraces(of_read=self._traces_read)
        )
        same_reason.count += 1
        if len(same_reason.examples) < _MAX_EXAMPLES:
            same_reason.examples.append(text)

    def _explain_no_traces(self) -> str:
        if too_long := self.left_out.get("too_long"):
            limit = "--max-context" if self._settings.max_context else "the server's context"
            subject = "the trace is" if too_long.count == 1 else f"all {too_long.count} traces are"
            return (
                f"{subject} too long ({too_long.examples[0]}); "
                f"raise {limit}, or send them anyway with --max-context 0"
            )
        reasons = "".join(f"; {skipped.examples[0]}" for skipped in self.left_out.values())
        return f"{self._settings.trace} holds no request to send{reasons}"


def _estimate_notes(trees: list[Tree]) -> list[Notice]:
    """Return a note if generated prompts depend on estimates. Real text is sent as it is."""
    estimated = Estimates()
    generated = [tree for tree in trees if tree.sharing != "text"]
    for tree in generated:
        estimated.add(tree)
    phrases = estimated.phrases(sum(len(tree.requests) for tree in generated))
    if not phrases:
        return []
    return [Notice(Code.TRACES_ESTIMATED, f"in the first traces, {'; '.join(phrases)}")]


def _contradiction_notes(trees: list[Tree]) -> list[Notice]:
    """Return a note if the cache hits in the log contradict the prefixes that the traces share."""
    logged = LoggedHit()
    for tree in trees:
        logged.add(tree)
    text = logged.contradiction()
    return [Notice(Code.SHARING_CONTRADICTED, f"in the first traces, {text}")] if text else []
