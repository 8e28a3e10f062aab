"""Identify the agent that sent a request, from its headers or its body."""

import re
from collections.abc import Mapping

from msgspec import Struct

from treeplay.traces.read.rows import Row

PARENT_HEADER = "X-Treeplay-Parent"  # on a subagent's requests, beside X-Session-ID
_CLAUDE_CODE_HEADERS = (
    "x-claude-code-session-id",
    "x-claude-code-agent-id",
    "x-claude-code-parent-agent-id",
)
_AGENT_HEADERS = (
    *("thread-id", "thread_id", "x-dynamo-session-id", "x-session-id", "session-id"),
    *("session_id", "x-smg-routing-key"),
)
_PARENT_HEADERS = (
    *("x-codex-parent-thread-id", "x-dynamo-parent-session-id", "x-parent-session-id"),
    PARENT_HEADER.lower(),
)
SENDER_HEADERS = frozenset((*_CLAUDE_CODE_HEADERS, *_AGENT_HEADERS, *_PARENT_HEADERS))
_NUMBER_OR_UUID = re.compile(r"[0-9]{1,20}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SESSION_IN_USER_ID = re.compile(r'(?:_session_|"session_id": ?")([\w-]+)')


class Sender(Struct, frozen=True):
    """A sender names the session, the agent and the parent agent of a request, where known."""

    session: str | None = None  # if only this is known, prompts tell the agents apart
    agent: str | None = None
    parent: str | None = None
    # the logger may have invented `session` for this request alone
    is_session_unreliable: bool = False
    is_id_public: bool = False  # the id is the log's own session id, and so not private

    @property
    def name_to_save(self) -> str | None:
        """Return the id to store with a run, or None if it may be private.

        An id from a header may hold text such as an email address, so only a number or a UUID is
        kept.
        """
        name = self.session or self.agent or ""
        return name if self.is_id_public or _NUMBER_OR_UUID.fullmatch(name) else None


def sender_of(headers: Mapping[str, object], body: Row) -> Sender:
    values = {name.lower(): value for name, value in headers.items() if isinstance(value, str)}
    session, child, parent = map(values.get, _CLAUDE_CODE_HEADERS)
    if session and child:
        return Sender(None, f"{session}/{child}", f"{session}/{parent}" if parent else session)
    if client := body.inner("client_metadata"):
        in_body = {name: value for name, value in client.value.items() if isinstance(value, str)}
        values = in_body | values
    if agent := session or _first_value(values, _AGENT_HEADERS):
        return Sender(None, agent, _first_value(values, _PARENT_HEADERS))
    metadata = body.inner("metadata")
    found = _SESSION_IN_USER_ID.search(str(metadata.get("user_id"))) if metadata else None
    return Sender(found[1] if found else None)


def _first_value(values: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    return next(filter(None, map(values.get, names)), None)
