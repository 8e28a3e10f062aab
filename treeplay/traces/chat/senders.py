"""Which agent sent a request, as its headers or its body say."""

import re
from collections.abc import Mapping

from msgspec import Struct

from treeplay.traces.read.rows import Row

PARENT_HEADER = "X-Treeplay-Parent"  # on a subagent's requests, beside X-Session-ID
_CLAUDE_CODE = (
    "x-claude-code-session-id",
    "x-claude-code-agent-id",
    "x-claude-code-parent-agent-id",
)
_AGENT = (
    *("thread-id", "thread_id", "x-dynamo-session-id", "x-session-id", "session-id"),
    *("session_id", "x-smg-routing-key"),
)
_PARENT = (
    *("x-codex-parent-thread-id", "x-dynamo-parent-session-id", "x-parent-session-id"),
    PARENT_HEADER.lower(),
)
SENDER_HEADERS = frozenset((*_CLAUDE_CODE, *_AGENT, *_PARENT))
_WORDLESS = re.compile(r"[0-9]{1,20}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SESSION_IN_USER_ID = re.compile(r'(?:_session_|"session_id": ?")([\w-]+)')


class SentBy(Struct, frozen=True):
    session: str | None = None  # where only that is known, its agents are told apart by prompts
    agent: str | None = None
    parent: str | None = None
    is_weak: bool = False  # `session` may be made up for each request
    is_named_openly: bool = False  # its id is the log's own name for it, and so no secret

    @property
    def name_to_save(self) -> str | None:
        """Any other id may hold words, such as an address, unless it is a number or a UUID."""
        name = self.session or self.agent or ""
        return name if self.is_named_openly or _WORDLESS.fullmatch(name) else None


def sent_by(headers: Mapping[str, object], body: Row) -> SentBy:
    named = {name.lower(): value for name, value in headers.items() if isinstance(value, str)}
    session, child, parent = map(named.get, _CLAUDE_CODE)
    if session and child:
        return SentBy(None, f"{session}/{child}", f"{session}/{parent}" if parent else session)
    if client := body.inner("client_metadata"):
        named = {key: held for key, held in client.value.items() if isinstance(held, str)} | named
    if agent := session or next(filter(None, map(named.get, _AGENT)), None):
        return SentBy(None, agent, next(filter(None, map(named.get, _PARENT)), None))
    metadata = body.inner("metadata")
    found = _SESSION_IN_USER_ID.search(str(metadata.get("user_id"))) if metadata else None
    return SentBy(found[1] if found else None)
