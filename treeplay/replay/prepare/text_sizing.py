"""This module builds the pool of prompt text, with each word counted in the server's tokens.

Nothing is tokenized during a run, so the words are counted beforehand. The first method that works
is used: a local tokenizer, the server's tokenize route, one-token probe requests, or an estimate.
"""

import asyncio
import pickle
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from treeplay.child import start_module
from treeplay.errors import InputError
from treeplay.replay.digests import first_words_digest
from treeplay.replay.prepare.probe import Prober
from treeplay.replay.send.body import BodyFields
from treeplay.servers.discovery.server import Server
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import PromptSizing
from treeplay.traces.text import sizing
from treeplay.traces.text.pool import Pool
from treeplay.wire.apis import APIS

_TOKENIZER_MODULE = "treeplay.replay.prepare.tokenizer_process"
_PROBE_TIMEOUT_S = 120.0
_DEFAULT_CONTEXT_TOKENS = 8192
_TEMPLATE_RESERVE_TOKENS = 64
_PROBES_PER_PROGRESS_LINE = 20
# These are the largest relative errors in one prompt's length, by sizing method.
_SIZING_ERRORS = {"tokenize route": 0.01, "probe requests": 0.02}

ShowStep = Callable[[str], None]  # tells the user what is being done


@dataclass(frozen=True)
class SizedPool:
    pool: Pool | None  # None if every prompt is real text
    sizing: PromptSizing
    words_digest: str | None = None  # None without --corpus

    @property
    def sizing_error(self) -> float:
        return _SIZING_ERRORS.get(self.sizing.sized_by or "", 0.0)


class KeyRejected(InputError):
    """The server rejected the API key, so falling back to an estimate would not help."""


async def size_text(settings: Settings, server: Server, show_step: ShowStep) -> SizedPool:
    pool, prompt_sizing = await _size_pool(settings, server, show_step)
    return SizedPool(pool, prompt_sizing, first_words_digest(pool) if settings.corpus else None)


async def _size_pool(
    settings: Settings, server: Server, show_step: ShowStep
) -> tuple[Pool, PromptSizing]:
    facts = server.facts
    corpus = Path(settings.corpus).expanduser() if settings.corpus else None
    reason = Notice(Code.NO_TOKENIZER, "the server names no tokenizer")
    if tokenizer := settings.tokenizer or facts.tokenizer:
        pool_or_error = await _size_in_child_process(settings.seed, corpus, tokenizer)
        if isinstance(pool_or_error, Pool):
            return pool_or_error, PromptSizing("tokenizer", tokenizer)
        if settings.tokenizer:
            raise pool_or_error
        reason = Notice(Code.TOKENIZER_FAILED, str(pool_or_error))
    max_tokens = (facts.context_tokens or _DEFAULT_CONTEXT_TOKENS) - _TEMPLATE_RESERVE_TOKENS
    probe_counter = _ProbeCounter(settings, server, show_step)
    try:
        count_by_route = await server.token_counter()
        count = count_by_route or probe_counter.count
        is_cheap = count_by_route is not None
        pool = await sizing.pool_from_counts(settings.seed, corpus, count, max_tokens, is_cheap)
        if count_by_route:
            return pool, PromptSizing("tokenize route", None, reason.code, reason.text)
        return pool, PromptSizing("probe requests", None, reason.code, reason.text)
    except KeyRejected:
        raise
    except InputError as error:  # If --corpus is at fault, the estimate raises the error again.
        pool = sizing.pool_from_estimate(settings.seed, corpus)
        return pool, PromptSizing("estimate", None, reason.code, f"{reason.text}, and {error}")
    finally:
        probe_counter.close()


async def _size_in_child_process(
    seed: int, corpus: Path | None, tokenizer: str
) -> Pool | InputError:
    child = start_module(_TOKENIZER_MODULE, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        output, _ = await asyncio.to_thread(
            child.communicate, pickle.dumps((seed, corpus, tokenizer))
        )
    finally:
        child.kill()
    if child.returncode:
        return InputError(
            f"tokenizer {tokenizer}: the process that loads it exited with code {child.returncode}"
        )
    pool_or_error: Pool | InputError = pickle.loads(output)
    return pool_or_error


class _ProbeCounter:
    """A probe counter sends text in a one-token request, and reads its length from the usage."""

    def __init__(self, settings: Settings, server: Server, show_step: ShowStep) -> None:
        self._prober = Prober(settings, server, _PROBE_TIMEOUT_S, "sizing")
        self._wrap = APIS[settings.api].wrap
        self._fields = BodyFields(settings, server.facts).encode(1)
        # A server with a queue limit might reject probes that arrive together.
        has_queue_limit = server.facts.flags.get(server.dialect.queue_limit_flag) is not None
        self._semaphore = asyncio.Semaphore(1 if has_queue_limit else sizing.CALLS_AT_ONCE)
        self._show_step = show_step
        self._failure: InputError | None = None

    async def count(self, text: str) -> int:
        async with self._semaphore:
            if self._failure:
                raise self._failure
            sent = self._prober.sent
            if sent % _PROBES_PER_PROGRESS_LINE == 0:
                self._show_step(
                    f"sizing prompt text with probe request {sent + 1} of about 60; "
                    "--tokenizer is quicker"
                )
            ending = await self._prober.send(self._fields, self._wrap(text))
            if ending.progress.prompt_tokens is not None:
                return ending.progress.prompt_tokens
            if ending.http_status in (401, 403):
                self._failure = KeyRejected(f"the server says: {ending.message}; check --api-key")
            else:
                outcome = f"{ending.cause}: {ending.message}" if ending.cause else "no usage"
                self._failure = InputError(f"a probe request gave no token count ({outcome})")
            raise self._failure

    def close(self) -> None:
        self._prober.close()
