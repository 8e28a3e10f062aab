"""This module encodes the stored types as JSON."""

from typing import Any

import msgspec

from treeplay.values import escape_surrogates


class JsonOutput(msgspec.Struct):
    """This is the base of the types that the Python API returns and that commands print as JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Return the content of this object's JSON file, as plain dicts and lists."""
        return msgspec.json.decode(to_json(self), type=dict[str, Any])

    def __repr__(self) -> str:
        """Show only the scalar fields, because the series and tables would fill many screens."""
        fields = msgspec.structs.asdict(self).items()
        shown = [
            f"{name}={value!r}" for name, value in fields if isinstance(value, str | float | bool)
        ]
        return f"{type(self).__name__}({', '.join(shown)}, ...)"


def to_json(value: object) -> bytes:
    """Encode a value as indented, strict JSON. NaN and infinity become null."""
    try:
        compact = msgspec.json.encode(value, enc_hook=_from_numpy)
    except UnicodeEncodeError:  # A path may not be valid UTF-8.
        builtins = msgspec.to_builtins(value, enc_hook=_from_numpy)
        compact = msgspec.json.encode(_with_well_formed_strings(builtins))
    return msgspec.json.format(compact) + b"\n"


def _from_numpy(scalar: Any) -> object:
    return scalar.item()


def _with_well_formed_strings(value: object) -> object:
    if isinstance(value, dict):
        return {
            _with_well_formed_strings(key): _with_well_formed_strings(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(_with_well_formed_strings, value))
    return escape_surrogates(value) if isinstance(value, str) else value
