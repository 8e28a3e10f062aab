"""This module clears what a server remembers of earlier runs, where a fresh cache salt cannot.

The salt keeps the prefix cache cold. But some methods of speculative decoding, such as SGLang's
NGRAM, draft from the output of earlier requests, whatever their prompts were. Their acceptance
length would rise each time a run is repeated.
"""

from treeplay.servers.discovery.server import Server
from treeplay.servers.flush import FlushRefused
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice


async def flush_if_asked(settings: Settings, server: Server) -> list[Notice]:
    """Flush the server's cache if `--flush-cache` is given, and return a notice if that fails."""
    try:
        if settings.flush_cache:
            await server.flush_cache()
    except FlushRefused as refusal:
        return [Notice(Code.CACHE_NOT_FLUSHED, server.secrets.scrub(f"--flush-cache: {refusal}"))]
    return []


async def clear_draft_history(
    settings: Settings, server: Server, is_server_fresh: bool
) -> list[Notice]:
    """Clear the history that speculative decoding drafts from, and return a notice if it stays.

    `is_server_fresh` says that the server was just launched, so that it has no history.
    """
    if not server.facts.speculation_remembers or is_server_fresh:
        return []
    obstacle = await _try_to_clear(settings, server)
    if obstacle is None or await server.has_never_speculated():
        return []
    text = (
        "the server's speculative decoding remembers earlier output, which may raise its "
        f"acceptance length and its speed; {obstacle}"
    )
    return [Notice(Code.SPECULATION_WARM, server.secrets.scrub(text))]


async def _try_to_clear(settings: Settings, server: Server) -> str | None:
    """Flush the history and return None, or return why it stays and what the user can do."""
    if not server.dialect.flush_clears_speculation:
        return "no flush clears that, so restart the server for each run, as --serve does"
    # A user who fixes the salt may want the prefix cache to stay warm.
    if settings.cache_salt is not None and not settings.flush_cache:
        return "with --cache-salt it is flushed only if --flush-cache is given"
    try:
        await server.flush_cache(with_storage=False)  # Other servers may share the storage tier.
    except FlushRefused as refusal:
        return str(refusal)
    return None
