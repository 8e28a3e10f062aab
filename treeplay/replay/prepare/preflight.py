"""The preflight finds out which request fields a server rejects, and what its chat template does.

A server that is known to accept any field is only asked to tokenize. Any other server gets a few
one-token requests. If it rejects the full request, the optional fields are tried one by one, and
the rejected ones are left out of the load. The user's `--extra-body` is never left out.

Every server gets such a request on Messages and Responses, since it may lack the route.

A 400 or 422 is a rejection at once. Another error counts only if it comes on every try, and a busy
server's status never counts. Whatever cannot be found out is left at its default, so that the load
then shows the server's own error.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Collection

from treeplay.errors import InputError
from treeplay.replay.prepare.probe import Prober
from treeplay.replay.send.body import BodyFields
from treeplay.replay.send.messages import Ending
from treeplay.servers.dialects.dynamo import SESSION_FIELD, SESSION_HEADER, session_control
from treeplay.servers.discovery.server import Server
from treeplay.settings import Settings
from treeplay.store.codes import Code, Notice
from treeplay.store.manifest import ChatTemplate
from treeplay.wire.apis import APIS
from treeplay.wire.reply import ERROR_EVENT, TIMEOUT

_TIMEOUT_S = 5.0  # A rejection comes at once, however busy the server is.
_REJECTED_STATUSES = (400, 422)
_NO_ROUTE_STATUSES = (404, 405, 501)
_BUSY_STATUSES = (429, 502, 503, 504)
_TRIES = 3
_RETRY_PAUSE_S = 0.3
_OUTPUT_LIMITS = (1, 16)  # Some gateways reject an output limit under 16.
_ONE_TOKEN_TEXT = "a"
_MAX_MESSAGE_CHARS = 200
# The first of these conversations that the server accepts shows how strict its template is. Each
# row has the roles, whether the roles must then alternate, and whether a system message is allowed.
_ROLE_PATTERNS = (
    ("system user assistant assistant user user assistant user", False, True),
    ("system user assistant user assistant user assistant user", True, True),
    ("user assistant user assistant user assistant user", True, False),
)

# This returns a prompt's tokens: None if the server rejects the prompt, and 0 if it gives no count.
_CountPrompt = Callable[[object], Awaitable[int | None]]


async def preflight(settings: Settings, server: Server, has_turns: bool) -> None:
    """Fill in `server.facts`. `has_turns` says whether a prompt may have several messages."""
    facts, dialect, api = server.facts, server.dialect, APIS[settings.api]
    if not any(key in settings.extra_body for key in api.limit_keys):
        facts.left_out_fields = {
            name: why for name, why in dialect.rejected_fields.items() if name in api.limit_keys
        }
    has_turns = has_turns and api.carries_messages
    is_template_known = False
    if dialect.accepts_any_field and facts.version:
        tokens = await server.count_prompt(api.wrap(_ONE_TOKEN_TEXT))
        if tokens:
            facts.template = await _probe_template(server.count_prompt, tokens, has_turns)
            is_template_known = True
            if not api.is_translated:
                return
    with contextlib.closing(Prober(settings, server, _TIMEOUT_S, "preflight")) as prober:
        field_probe = _FieldProbe(settings, server, prober)
        tokens = await field_probe.find_rejected_fields()
        if tokens is not None and not is_template_known:
            facts.template = await _probe_template(field_probe.count_prompt, tokens, has_turns)
    if SESSION_FIELD in facts.left_out_fields:
        facts.add_notes(
            Notice(
                Code.FIELD_REFUSED,
                f"the server rejects {SESSION_FIELD}.session_control, so treeplay sends the header "
                f"{SESSION_HEADER} instead; that binds agents to workers only if the router is "
                "set to use it",
            )
        )


async def _probe_template(count: _CountPrompt, base_tokens: int, has_turns: bool) -> ChatTemplate:
    """Describe the chat template. `base_tokens` is the server's count for a one-token message."""
    template = ChatTemplate(tokens=base_tokens - 1 if base_tokens else None)
    if not has_turns:
        return template
    for roles, alternates, has_system in _ROLE_PATTERNS:
        messages = [{"role": role, "content": _ONE_TOKEN_TEXT} for role in roles.split()]
        tokens = await count(messages)
        if tokens is not None:
            template.alternates = alternates
            template.has_system = has_system
            template.tokens_a_message = await _template_tokens_per_message(count, messages, tokens)
            break
    return template


async def _template_tokens_per_message(
    count: _CountPrompt, messages: list[dict[str, str]], tokens: int
) -> float:
    """Return what the template adds for each message, by counting again without the last two.

    Both prompts begin with the same roles, because a template may add its own system message.
    """
    shorter_tokens = await count(messages[:-2]) if tokens else None
    if not shorter_tokens:
        return 0.0
    return max((tokens - shorter_tokens) / 2 - 1, 0)


class _FieldProbe:
    """A field probe sends small requests with and without each optional field."""

    def __init__(self, settings: Settings, server: Server, prober: Prober) -> None:
        self._settings = settings
        self._server = server
        self._prober = prober
        self._api = APIS[settings.api]
        self._output_limit = _OUTPUT_LIMITS[0]
        timeout_s = settings.dynamo_sessions
        self._session_fields = session_control("preflight", timeout_s, False) if timeout_s else {}
        all_fields = (
            *self._api.limit_keys,
            self._api.forcing_key,
            *self._api.optional_stream_fields,
            *self._session_fields,
            *(() if self._api.is_translated else server.dialect.request_fields),
        )
        self._optional_fields = [
            name
            for name in all_fields
            if name not in settings.extra_body and name not in server.facts.left_out_fields
        ]

    async def find_rejected_fields(self) -> int | None:
        """Add the rejected fields to the server's facts, and return the test prompt's tokens.

        Return None if the server accepts no request at all.
        """
        full = await self._send()
        if full.cause == TIMEOUT:  # A gateway may be slow only on its first request.
            full = await self._send()
        if not _is_rejection(full):
            return None if full.http_status in _BUSY_STATUSES else _prompt_tokens(full)

        # Find a minimal request that is accepted. Its only optional field is one output limit.
        limit_keys: list[str | None] = [
            name for name in self._api.limit_keys if name in self._optional_fields
        ]
        for output_limit, limit_key in itertools.product(_OUTPUT_LIMITS, limit_keys or [None]):
            self._output_limit = output_limit
            untried = [name for name in self._optional_fields if name != limit_key]
            ending = await self._send(without=untried)
            if not _is_rejection(ending):
                break
        else:
            if ending.http_status in _NO_ROUTE_STATUSES:
                raise InputError(self._explain_missing_route(ending))
            return None

        # Add the other fields back one by one.
        last_accepted = ending
        rejected: dict[str, str] = {}  # the server's message, by field
        while untried:
            name = untried.pop(0)
            outer_field = name.partition(".")[0]
            if outer_field in rejected:
                continue
            ending = await self._send(without=[*untried, *rejected])
            if _is_rejection(ending):
                message = self._server.secrets.scrub(ending.message or "")
                rejected[name] = message[:_MAX_MESSAGE_CHARS]
            elif ending.outcome == "ok":
                last_accepted = ending
        self._server.facts.left_out_fields |= rejected
        return _prompt_tokens(last_accepted)

    async def count_prompt(self, prompt: object) -> int | None:
        ending = await self._send(prompt=prompt)
        return None if _is_rejection(ending) else _prompt_tokens(ending)

    def _explain_missing_route(self, ending: Ending) -> str:
        endpoint = self._server.endpoints[0]
        return (
            f"{endpoint.base} does not serve {endpoint.route_for(self._api.route)} for this model "
            f"({ending.cause}: {ending.message}); check --url, --model and --api"
        )

    async def _send(self, without: Collection[str] = (), prompt: object = None) -> Ending:
        """Send one request, and try again if the server is busy or the error may be transient."""
        body = BodyFields(self._settings, self._server.facts)
        fields = body.encode(self._output_limit, None, self._session_fields, without)
        prompt = prompt or self._api.wrap(_ONE_TOKEN_TEXT)
        for attempt in range(1, _TRIES + 1):
            ending = await self._prober.send(fields, prompt, self._output_limit)
            if ending.http_status in _BUSY_STATUSES:
                await asyncio.sleep(_RETRY_PAUSE_S if attempt < _TRIES else 0)
            elif ending.http_status in _REJECTED_STATUSES or not _is_rejection(ending):
                break
        return ending


def _is_rejection(ending: Ending) -> bool:
    return ending.cause == ERROR_EVENT or ending.http_status not in (None, 200, *_BUSY_STATUSES)


def _prompt_tokens(ending: Ending) -> int:
    return ending.progress.prompt_tokens or 0
