"""Read values from a server's JSON, in which any field may be missing or of the wrong type."""

from typing import Any

_MAX_DEPTH = 8


def objects(data: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the JSON objects in the list at `key`."""
    items = data.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def text(data: dict[str, Any], key: str) -> str | None:
    """Return the value at `key` if it is a string that is not empty."""
    value = data.get(key)
    return value if isinstance(value, str) and value else None


def positive_int(data: dict[str, Any], key: str) -> int | None:
    """Return the value at `key` if it is a positive integer, or a string that holds one."""
    digits = str(data.get(key))
    if not digits.isdecimal() or len(digits) >= 16:
        return None
    return int(digits) or None


def listed_model(listing: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Return the entry of /v1/models that has this name, or else the first one.

    A LoRA adapter has the context length and the tokenizer of its base model.
    """
    entries = {entry["id"]: entry for entry in objects(listing, "data") if text(entry, "id")}
    entry = entries.get(name) or next(iter(entries.values()), {})
    return entries.get(text(entry, "parent"), entry) | {"id": entry.get("id")}


def flatten(data: dict[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Turn nested objects into one object whose keys are joined by dots."""
    flat = {}
    for key, value in data.items():
        if isinstance(value, dict) and value and depth < _MAX_DEPTH:
            flat.update(flatten(value, f"{prefix}{key}.", depth + 1))
        else:
            flat[prefix + key] = _pruned(value, depth)
    return flat


def _pruned(value: Any, depth: int) -> Any:
    """Cut off deep nesting, which would overflow the stack of code that walks the flags."""
    if not isinstance(value, dict | list):
        return value
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, list):
        return [_pruned(item, depth + 1) for item in value]
    return {key: _pruned(item, depth + 1) for key, item in value.items()}
