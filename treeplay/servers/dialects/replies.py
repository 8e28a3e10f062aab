"""Values from a server's JSON, in which any field may be absent or odd."""

from typing import Any

_MAX_DEPTH = 8


def objects(data: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = data.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def text(data: dict[str, Any], key: str) -> str | None:
    value = data.get(key)
    return value if isinstance(value, str) and value else None


def whole_number(data: dict[str, Any], key: str) -> int | None:
    value = str(data.get(key))
    return int(value) or None if value.isdecimal() and len(value) < 16 else None


def flatten(data: dict[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    flat = {}
    for key, value in data.items():
        if isinstance(value, dict) and value and depth < _MAX_DEPTH:
            flat.update(flatten(value, f"{prefix}{key}.", depth + 1))
        else:
            flat[prefix + key] = _pruned(value, depth)
    return flat


def _pruned(value: Any, depth: int) -> Any:
    """Nesting without end would break whatever walks the flags later."""
    if not isinstance(value, dict | list):
        return value
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, list):
        return [_pruned(item, depth + 1) for item in value]
    return {key: _pruned(item, depth + 1) for key, item in value.items()}
