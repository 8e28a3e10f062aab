"""All of a request's body but its prompt."""

from collections.abc import Collection, Mapping
from typing import Any

import orjson

from treeplay.servers.dialects import dialect_of
from treeplay.servers.dialects.dynamo import SESSION_FIELD
from treeplay.settings import Settings
from treeplay.store.manifest import ServerFacts
from treeplay.traces.model import RealText
from treeplay.wire.apis import APIS
from treeplay.wire.openai import FORCING_FIELD


class BodyFields:
    def __init__(self, settings: Settings, facts: ServerFacts) -> None:
        self._api = APIS[settings.api]
        self._fields = {"model": settings.model or facts.model, **self._api.stream_fields}
        self._fields |= dialect_of(facts.kind).request_fields
        self._extra = settings.extra_body
        self._left_out = tuple(facts.left_out_fields)

    def encode(
        self,
        output_tokens: int,
        text: RealText | None = None,
        more: Mapping[str, object] = {},
        without: Collection[str] = (),
    ) -> bytes:
        """`without` names fields to leave out; one inside another is `outer.inner`."""
        fields: dict[str, Any] = {**text.fields, **self._fields} if text else dict(self._fields)
        fields |= dict.fromkeys(self._api.limit_keys, output_tokens)
        if text is None or text.forces_output:
            fields[FORCING_FIELD] = True
        fields |= more
        for name in (*self._left_out, *without):
            outer, _, inner = name.partition(".")
            fields[outer] = _patched(fields.get(outer), {inner: None}) if inner else None
        for name, value in self._extra.items():
            is_patch = isinstance(value, dict) and (None in value.values() or name == SESSION_FIELD)
            fields[name] = _patched(fields[name], value) if is_patch and fields.get(name) else value
        fields = {name: value for name, value in fields.items() if value is not None}
        return orjson.dumps(fields)[:-1] + b',"%s":' % self._api.prompt_key.encode()


def _patched(table: dict[str, Any] | None, changes: dict[str, Any]) -> dict[str, Any] | None:
    return {k: value for k, value in ((table or {}) | changes).items() if value is not None} or None
