"""This module encodes every field of a request's body except the prompt."""

from collections.abc import Collection, Mapping
from typing import Any

import orjson

from treeplay.servers.dialects import dialect_of
from treeplay.servers.dialects.dynamo import SESSION_FIELD
from treeplay.settings import Settings
from treeplay.store.manifest import ServerFacts
from treeplay.traces.model import RealText
from treeplay.wire.apis import APIS


class BodyFields:
    def __init__(self, settings: Settings, facts: ServerFacts) -> None:
        self._api = APIS[settings.api]
        self._fields = {"model": settings.model or facts.model, **self._api.stream_fields}
        if not self._api.is_translated:
            self._fields |= dialect_of(facts.kind).request_fields
        self._extra_body = settings.extra_body
        self._left_out = tuple(facts.left_out_fields)

    def encode(
        self,
        output_tokens: int,
        text: RealText | None = None,
        added_fields: Mapping[str, object] = {},
        without: Collection[str] = (),
    ) -> bytes:
        """Return the body's JSON up to the colon after the prompt's key.

        `without` names fields to leave out, with a nested field written as `outer.inner`.
        `--extra-body` is applied last, and a null in it removes a field.
        """
        fields: dict[str, Any] = self._api.convert_fields(text.fields) if text else {}
        fields |= self._fields
        fields |= dict.fromkeys(self._api.limit_keys, output_tokens)
        if text is None or text.forces_output:
            fields |= self._api.forcing_fields(output_tokens)
        fields |= added_fields
        for name in (*self._left_out, *without):
            outer, _, inner = name.partition(".")
            fields[outer] = _patched(fields.get(outer), {inner: None}) if inner else None
        for name, value in self._extra_body.items():
            # An object replaces ours, unless it removes a key or adds to Dynamo's session fields.
            is_patch = isinstance(value, dict) and (None in value.values() or name == SESSION_FIELD)
            if is_patch and fields.get(name):
                fields[name] = _patched(fields[name], value)
            else:
                fields[name] = value
        fields = {name: value for name, value in fields.items() if value is not None}
        return orjson.dumps(fields)[:-1] + b',"%s":' % self._api.prompt_key.encode()


def _patched(original: dict[str, Any] | None, changes: dict[str, Any]) -> dict[str, Any] | None:
    """Merge the changes into an object and drop its nulls. Return None if no key is left."""
    merged = (original or {}) | changes
    return {key: value for key, value in merged.items() if value is not None} or None
