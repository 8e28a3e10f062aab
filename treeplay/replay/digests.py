"""This module computes every digest by which two runs are known to have had the same input.

Runs store these values, and `compare` and `--resume` match them with those of older runs. So no
digest here may ever change its value for the same input. Traces are hashed as parsed trees, so a
file's name, compression and layout do not count.

The fingerprint is one hash of the workload's flags and of two short digests. Both cover only the
start of their input, and remain because every stored fingerprint contains them:

- `first_traces_digest` (`parts["trace"]`) covers the lengths, blocks and timing of the first
  traces, but not their text. It also covers generated workloads.
- `first_words_digest` (`parts["corpus"]`) covers the first words of `--corpus`.

Two fuller digests are stored beside the fingerprint, and catch the changes that it misses:

- `DigestingReader` (`workload.traces`) covers every trace that the run read, text included. It
  hashes as the run reads, so that no run waits for a whole trace set. Runs read different amounts,
  so the digest is kept at many counts, and two runs are compared as far as both read.
- `corpus_text_digest` (`workload.corpus_digest`) covers all the text that prompts are cut from.
"""

import contextlib
import functools
import hashlib
import json
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from treeplay.errors import InputError
from treeplay.option import options_of
from treeplay.settings import Settings
from treeplay.store.manifest import Workload
from treeplay.store.state import TraceDigests
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.text.pool import Pool
from treeplay.traces.text.source import source_text
from treeplay.traces.trace_set import TraceSet, is_on_disk

# The first release had these options, so they are always in a fingerprint. A later option counts
# only when it differs from its default, so that adding an option changes no fingerprint.
_ALWAYS_FINGERPRINTED = (
    *("trace", "workload", "isl", "osl", "range_ratio", "max_traces", "max_context", "max_output"),
    *("corpus", "seed", "conc", "duration", "once", "requests", "warmup", "warmup_requests"),
    *("time_scale", "rate", "arrival", "burstiness", "api", "extra_body", "block_size"),
    *("live_replies", "tree_idle_cap", "system_idle_cap", "start_range", "lane_warmup"),
    *("resume_at_start_point", "packed_forks", "overflow_ends_agent"),
)
_CALIBRATION_OPTIONS = ("conc", "seed", "api", "extra_body")
_FINGERPRINTED_WORDS = 500

# A digest is saved each time the count of traces grows by 3% to 6%. Two runs are compared at the
# last digest that they share, and any later traces are checked only by their token counts.
_CHECKPOINT_BITS = 5
_MAX_REHASHED_MESSAGES = 512
_LOOK_AHEAD_BYTES = 4_000_000
# These estimate how many bytes of a trace file a request, a block id and a token of text take.
_REQUEST_BYTES = 400
_BLOCK_BYTES = 8
_TEXT_TOKEN_BYTES = 4


def run_workload(settings: Settings, traces_digest: str, words_digest: str | None) -> Workload:
    """Return a run's fingerprint and its parts. The two digests replace the paths of the files."""
    parts = {}
    for name, option in options_of(Settings).items():
        value = getattr(settings, name)
        if option.is_workload and (name in _ALWAYS_FINGERPRINTED or value != option.default):
            parts[name] = value
    parts |= {"trace": traces_digest, "corpus": words_digest}
    return Workload(_fingerprint(parts), parts, corpus_digest=corpus_text_digest(settings))


def calibration_workload(settings: Settings, words_digest: str | None) -> Workload:
    """Return the fingerprint of a calibration that is not followed by a run.

    The trace is left out. It only chooses the microbenchmarks, which a comparison matches by size.
    """
    parts = {name: getattr(settings, name) for name in _CALIBRATION_OPTIONS}
    parts["corpus"] = words_digest
    return Workload(_fingerprint(parts), parts, "calibration")


def first_traces_digest(trees: list[Tree]) -> str:
    return _short_digest(map(msgspec.msgpack.encode, _first_release_values(trees)))


def _first_release_values(trees: list[Tree]) -> Iterator[object]:
    for tree in trees:
        yield tree.trace_id, tree.block_size, tree.global_ids, tree.arrival_s
        for request in tree.requests:
            tokens, blocks = request.sent_tokens_and_blocks
            yield request.agent, tokens, request.output_tokens, blocks, request.after


def first_words_digest(pool: Pool) -> str:
    """Hash only the first words, because the pool's length depends on how it was sized."""
    return _short_digest(pool.vocabulary[word_id] for word_id in pool.order[:_FINGERPRINTED_WORDS])


def corpus_text_digest(settings: Settings) -> str | None:
    """Hash the part of `--corpus` that prompts are cut from. Return None if it is not on disk."""
    if settings.corpus and is_on_disk(settings.corpus):
        with contextlib.suppress(InputError):  # A run that needs the text reports the error itself.
            return _short_digest([source_text(settings.seed, Path(settings.corpus)).encode()])
    return None


def _fingerprint(parts: dict[str, Any]) -> str:
    return _short_digest([msgspec.json.encode(parts, order="sorted")])


def _short_digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]


class DigestingReader:
    """The reader yields the items of a trace set once, and hashes each trace as it is read."""

    def __init__(self, trace_set: TraceSet, extra_checkpoints: Iterable[int] = ()) -> None:
        # Another thread saves this value, so it is always replaced and never changed in place.
        self.digests = TraceDigests([], False)
        self._trace_set = trace_set
        self._extra_checkpoints = set(extra_checkpoints)
        self._unread = trace_set.trees()
        self._buffered: deque[Tree | Skipped | InputError] = deque()
        self._has_ended = False
        self._hash = hashlib.sha256()
        self._checkpoints: list[tuple[int, str]] = []  # (trace count, digest)
        self._bytes_read = 0.0

    def __iter__(self) -> Iterator[Tree | Skipped]:
        while self._buffered or self._read_next():
            item = self._buffered.popleft()
            if isinstance(item, InputError):
                raise item
            yield item

    def look_ahead(self, max_traces: float) -> None:
        """Read the first few megabytes, so that even a short run hashes all of a small set."""
        while self._trace_set.is_on_disk and self._bytes_read < _LOOK_AHEAD_BYTES:
            if self.digests.count >= max_traces or not self._read_next():
                return

    def _read_next(self) -> bool:
        """Add one item to the buffer, and return whether there was one."""
        if self._has_ended:
            return False
        try:
            item = next(self._unread)
        except StopIteration:
            self._mark_end()
            return False
        except InputError as error:  # The error is raised only if the run plays this far.
            self._mark_end()
            self._buffered.append(error)
            return True
        self._buffered.append(item)
        if isinstance(item, Tree):
            self._bytes_read += _estimated_file_bytes(item)
            self._hash_tree(item)
        else:
            self._bytes_read += _REQUEST_BYTES
        return True

    def _mark_end(self) -> None:
        self.digests = TraceDigests(self.digests.first, True)
        self._has_ended = True

    def _hash_tree(self, tree: Tree) -> None:
        for value in _hashed_values(tree):
            self._hash.update(msgspec.msgpack.encode(value))
        count = self.digests.count + 1
        with_latest = [*self._checkpoints, (count, self._hash.hexdigest()[:12])]
        spacing = 1 << max(count.bit_length() - _CHECKPOINT_BITS, 0)
        if count % spacing == 0 or count in self._extra_checkpoints:
            self._checkpoints = with_latest
        self.digests = TraceDigests(with_latest, False)


def current_trace_digests(earlier: Iterable[TraceDigests], trace_set: TraceSet) -> TraceDigests:
    """Hash the trace set as it is today, reading as far as the earlier runs read it."""
    counts, counts_to_read = [], []
    for digests in earlier:
        counts.append(digests.count)
        # If a run read the whole trace set, one more trace would show that the trace set has grown.
        counts_to_read.append(digests.count + 1 if digests.is_whole else digests.count)
    count_to_read = max(counts_to_read)
    reader = DigestingReader(trace_set, extra_checkpoints=counts)
    with contextlib.suppress(InputError):
        for _ in reader:
            if reader.digests.count >= count_to_read:
                break
    return reader.digests


def _hashed_values(tree: Tree) -> Iterator[object]:
    """Yield the values of a tree that `DigestingReader` hashes.

    Stored digests depend on this exact sequence. Yield a new field only for trees that use it.
    """

    @functools.cache  # Each request repeats the messages of the one before it.
    def message_digest(message: bytes) -> bytes:
        return _json_digest(json.loads(message))

    parents = [agent.parent for agent in tree.agents]
    yield tree.trace_id, tree.block_size, tree.global_ids, tree.arrival_s, parents
    message_counts: dict[int, int] = {}  # by agent, in its latest prompt
    for request in tree.requests:
        edges = [(edge.source, float(edge.delay_s), edge.from_send) for edge in request.after]
        tokens, _ = request.sent_tokens_and_blocks
        yield request.agent, float(request.recorded_s), tokens, request.output_tokens, edges
        if text := request.text:
            count = len(text.transcript)
            previous_count = message_counts.get(request.agent, 0)
            message_counts[request.agent] = count
            # Only the new messages of a very long conversation are hashed, to keep the cost linear.
            first = previous_count if _MAX_REHASHED_MESSAGES < previous_count < count else 0
            yield b"".join(map(message_digest, text.transcript[first:])), _json_digest(text.fields)
            yield text.reply_at, text.needs_live_reply, text.forces_output
        else:
            yield request.blocks, list(request.layout.starts), request.layout.roles


def _json_digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:8]


def _estimated_file_bytes(tree: Tree) -> float:
    token_bytes = _TEXT_TOKEN_BYTES if tree.requests[0].text else _BLOCK_BYTES / tree.block_size
    return sum(_REQUEST_BYTES + request.input_tokens * token_bytes for request in tree.requests)
