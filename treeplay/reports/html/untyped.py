"""Attribute access to results that are still dicts."""

from typing import Any


class _Dotted(dict[str, Any]):
    def __getattribute__(self, name: str) -> Any:
        if name in self or not hasattr(dict, name):
            return dict.get(self, name)
        return super().__getattribute__(name)


def dotted(value: Any) -> Any:
    if isinstance(value, dict):
        return _Dotted({key: dotted(each) for key, each in value.items()})
    return [dotted(each) for each in value] if isinstance(value, list) else value
