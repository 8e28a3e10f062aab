"""Get a text pool sized in the server's tokens, by the best means at hand."""

import asyncio
import hashlib
import pickle
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import orjson

from treeplay.child import start_module
from treeplay.errors import InputError
from treeplay.replay.send.client import Client, ClientSetup, Exchange
from treeplay.replay.send.jobs import BodyFields
from treeplay.replay.send.messages import Job
from treeplay.servers.discovery import Server
from treeplay.settings import Settings
from treeplay.store.manifest import Prompts
from treeplay.traces.text import sizing
from treeplay.traces.text.pool import Pool

_PROBE_TIMEOUT_S = 120.0
_USUAL_CONTEXT = 8192
_TEMPLATE_ROOM = 64
_PROBES_A_LINE = 20

ShowStep = Callable[[str], None]  # tells the user what is being done


@dataclass(frozen=True)
class SizedText:
    pool: Pool | None
    prompts: Prompts
    digest: str | None = None  # of --corpus


class KeyRefused(InputError):
    pass


async def size_text(settings: Settings, server: Server, step: ShowStep) -> SizedText:
    pool, prompts = await _size_pool(settings, server, step)
    # Of the first words only: how much of a corpus is used depends on how it was sized.
    words = b"".join(pool.vocabulary[place] for place in pool.order[:500])
    digest = hashlib.sha256(words).hexdigest()[:16] if settings.corpus else None
    return SizedText(pool, prompts, digest)


async def _size_pool(settings: Settings, server: Server, step: ShowStep) -> tuple[Pool, Prompts]:
    facts = server.facts
    corpus = Path(settings.corpus).expanduser() if settings.corpus else None
    why = "the server names no tokenizer"
    if name := settings.tokenizer or facts.tokenizer:
        answer = await _ask_sizer(settings.seed, corpus, name)
        if isinstance(answer, Pool):
            return answer, Prompts("tokenizer", name)
        if settings.tokenizer:
            raise answer
        why = str(answer)
    largest = (facts.context_tokens or _USUAL_CONTEXT) - _TEMPLATE_ROOM
    prober = _Prober(settings, server, step)
    try:
        route = await server.token_counter()
        count, is_cheap = route or prober.count, route is not None
        pool = await sizing.pool_from_counts(settings.seed, corpus, count, largest, is_cheap)
        return pool, Prompts("tokenize route" if route else "probe requests", None, why)
    except KeyRefused:
        raise
    except InputError as error:  # a fault of the corpus is raised again by the estimate
        pool = sizing.pool_from_estimate(settings.seed, corpus)
        return pool, Prompts("estimate", None, f"{why}, and {error}")
    finally:
        await prober.close()


async def _ask_sizer(seed: int, corpus: Path | None, tokenizer: str) -> Pool | InputError:
    child = start_module("treeplay.replay.sizer", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        output, _ = await asyncio.to_thread(
            child.communicate, pickle.dumps((seed, corpus, tokenizer))
        )
    finally:
        child.kill()
    if child.returncode:
        return InputError(f"tokenizer {tokenizer}: loading it ended with code {child.returncode}")
    answer: Pool | InputError = pickle.loads(output)
    return answer


class _Prober:
    """Counts text by asking for one token and reading the usage."""

    def __init__(self, settings: Settings, server: Server, step: ShowStep) -> None:
        timeout_s = min(settings.request_timeout, _PROBE_TIMEOUT_S)
        self._client = Client(ClientSetup(server.endpoints[:1], None, settings.api, timeout_s))
        self._fields = BodyFields(settings, server.facts).encode(1)
        has_short_queue = server.facts.flags.get(server.dialect.queue_limit_flag) is not None
        self._turn = asyncio.Semaphore(1 if has_short_queue else sizing.CALLS_AT_ONCE)
        self._step = step
        self._probes = 0
        self._failure: InputError | None = None

    async def count(self, text: str) -> int:
        prompt = orjson.dumps(self._client.api.wrap(text))
        async with self._turn:
            if self._failure:
                raise self._failure
            if self._probes % _PROBES_A_LINE == 0:
                self._step(
                    f"sizing text by probe {self._probes + 1} of about 60; --tokenizer is quicker"
                )
            self._probes += 1
            exchange = Exchange(
                self._client, Job(0, 0, {}, self._fields, prompt, 1), lambda _: None
            )
            # In a task of its own, since an exchange absorbs its cancellation.
            ending = await asyncio.shield(asyncio.create_task(exchange.run()))
            if ending.progress.prompt_tokens is not None:
                return ending.progress.prompt_tokens
            if ending.http_status in (401, 403):
                self._failure = KeyRefused(f"the server says: {ending.message}; check --api-key")
            else:
                outcome = f"{ending.cause}: {ending.message}" if ending.cause else "no usage"
                self._failure = InputError(f"a probe request gave no token count ({outcome})")
            raise self._failure

    async def close(self) -> None:
        self._client.close()
