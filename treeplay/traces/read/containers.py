"""This module turns a file into rows, whichever container it uses.

The container may be JSON, a table, plain lines of prompts or SGLang's log, and it is recognized
mainly by the file's first bytes. `rows_within` unwraps exports that put all rows into one object.
"""

import re
from collections.abc import Iterator
from itertools import chain

from treeplay.errors import InputError
from treeplay.traces.read.encoding import lines_of
from treeplay.traces.read.files import File
from treeplay.traces.read.json_rows import decode_rows
from treeplay.traces.read.rows import Malformed, ReadOptions, Row
from treeplay.traces.read.table.csv_rows import csv_rows, has_header

_OPENING_BYTES = 2**17
_JSON = re.compile(rb"(?:\s|\xef\xbb\xbf)*+(\{|\[\s*+[\[\]{\"])")
_JSON_LINE = re.compile(rb"^\{", re.MULTILINE)
_SUFFIX = re.compile(r"\.(\w+?)(\.(gz|zst|zstd))?$", re.IGNORECASE)
# SGLang puts a timestamp before each line, and a container runtime's log may add more.
_SGLANG_EVENT = re.compile(r'\] (\{"timestamp": ?"[^"]*", ?"event": ?"request\.(\w+))')
_SGLANG_LOG = re.compile(rb'\d\] (\{"timestamp": ?"[^"]*", ?"event"|server_args=)')
_UNSUPPORTED = {
    re.compile(rb"\APK\x03\x04|\A\xd0\xcf\x11\xe0"): (
        "is a workbook or a zip archive; save it as CSV, or unpack it"
    ),
    re.compile(rb"\A\x80[\x02-\x05]"): (
        "is a pickle, which can run code as it loads; write its requests as JSON Lines"
    ),
    re.compile(rb"\d\] (Receive|Finish): obj="): (
        "is SGLang's request log as text; start SGLang with --log-requests-format json"
    ),
}

_ROW_LIST_KEYS = ("data", "rows", "items", "records", "results", "logs", "prompts")
_PROMPT_LIST_KEYS = ("prompts", "prompt")


def rows_of(file: File, options: ReadOptions) -> Iterator[Row | Malformed]:
    """Return the rows of a file. Raise InputError if its container is not supported."""
    chunks = file.chunks()
    opening = next(chunks, b"")
    while len(opening) < _OPENING_BYTES and not _JSON.match(opening):
        if not (more := next(chunks, b"")):
            break
        opening += more
    chunks = chain([opening], chunks)
    suffix_match = _SUFFIX.search(file.name)
    suffix = suffix_match[1].lower() if suffix_match else ""
    if _JSON.match(opening):
        return decode_rows(chunks, file.name)
    for pattern, problem in _UNSUPPORTED.items():
        if pattern.search(opening):
            raise InputError(f"{file.name}: {problem}")
    if opening.startswith(b"PAR1"):
        from treeplay.traces.read.table.parquet_rows import parquet_rows

        return parquet_rows(file)
    if _SGLANG_LOG.search(opening):
        return _sglang_rows(chunks, file.name)
    has_json = _JSON_LINE.search(opening)
    if suffix in ("csv", "tsv") or (
        not has_json and has_header(opening, options, may_be_prose=suffix == "txt")
    ):
        return csv_rows(chunks, file.name, options)
    if suffix == "txt" and not has_json:
        return _prompt_rows(chunks, file.name)
    return decode_rows(chunks, file.name)


def _prompt_rows(chunks: Iterator[bytes], name: str) -> Iterator[Row]:
    for number, line in enumerate(lines_of(chunks, name), start=1):
        if line.strip():
            yield Row({"prompt": line.strip()}, f"{name}:{number}", is_from_table=True)


def _sglang_rows(chunks: Iterator[bytes], name: str) -> Iterator[Row | Malformed]:
    has_requests = False
    for number, line in enumerate(lines_of(chunks, name), start=1):
        if (event := _SGLANG_EVENT.search(line)) and event[2] == "finished":
            has_requests = True
            text = line[event.start(1) :].encode(errors="replace")
            yield next(decode_rows(iter([text]), name, number))
    if not has_requests:
        flags = "--log-requests --log-requests-format json --log-requests-level 3"
        yield Malformed(f"{name}:1", "SGLang logged no finished request", f"start it with {flags}")


def rows_within(row: Row) -> list[Row] | None:
    """Return the rows inside a wrapper object, or None if the row is not a wrapper.

    A wrapper is one page of an API's results, a batch of prompts, or pandas' JSON by columns.
    """
    if _is_list_of(dict, row.get(_ROW_LIST_KEYS)):
        return row.objects(_ROW_LIST_KEYS)
    if _is_list_of(str, row.get(_PROMPT_LIST_KEYS)):
        rest = {key: value for key, value in row.value.items() if key not in _PROMPT_LIST_KEYS}
        return [Row(rest | {"prompt": prompt}, row.origin) for prompt in row.get(_PROMPT_LIST_KEYS)]
    columns = row.value.values()
    if columns and all(isinstance(cells, dict) and "0" in cells for cells in columns):
        return list(_rows_from_columns(row))
    return None


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}


def _rows_from_columns(row: Row) -> Iterator[Row]:
    for index in next(iter(row.value.values())):
        yield Row({name: cells.get(index) for name, cells in row.value.items()}, row.origin)
