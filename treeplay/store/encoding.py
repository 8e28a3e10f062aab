"""What the Python API returns, and a command prints as JSON."""

from typing import Any

import msgspec

from treeplay.store.folder import to_json


class Answer(msgspec.Struct):
    def to_dict(self) -> dict[str, Any]:
        """The same as its JSON file holds."""
        return msgspec.json.decode(to_json(self), type=dict[str, Any])

    def __repr__(self) -> str:
        """Only its single values, since its series and tables would fill screens."""
        fields = msgspec.structs.asdict(self).items()
        shown = [
            f"{name}={value!r}" for name, value in fields if isinstance(value, str | float | bool)
        ]
        return f"{type(self).__name__}({', '.join(shown)}, ...)"
