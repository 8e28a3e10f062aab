"""Rows out of the one object that an export wraps them in."""

from collections.abc import Iterator

from treeplay.traces.read.rows import Row

_LISTS = ("data", "rows", "items", "records", "results", "logs", "prompts")
_BATCHES = ("prompts", "prompt")


def rows_within(row: Row) -> list[Row] | None:
    """Of an API's page, a batch of prompts, or pandas' JSON by columns. None for any other row."""
    if _is_list_of(dict, row.get(_LISTS)):
        return row.objects(_LISTS)
    if _is_list_of(str, row.get(_BATCHES)):
        rest = {key: held for key, held in row.value.items() if key not in _BATCHES}
        return [Row(rest | {"prompt": each}, row.origin) for each in row.get(_BATCHES)]
    columns = row.value.values()
    if columns and all(isinstance(cells, dict) and "0" in cells for cells in columns):
        return list(_by_index(row))
    return None


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}


def _by_index(row: Row) -> Iterator[Row]:
    for index in next(iter(row.value.values())):
        yield Row({name: cells.get(index) for name, cells in row.value.items()}, row.origin)
