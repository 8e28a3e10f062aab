"""This module writes JSON Lines to a new file, either completely or not at all."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import orjson

from treeplay.errors import InputError
from treeplay.traces.blocks import IdList, to_ids
from treeplay.traces.model import JsonObject
from treeplay.traces.read.compression import compressed


def save_jsonl(name: str, values: Iterable[JsonObject]) -> int:
    """Write the values and return their number.

    The name's suffix selects the compression. An existing file is never overwritten.
    """
    if name == "-":
        raise InputError("--out needs the name of a file; it cannot write to a pipe")
    if os.path.lexists(name):
        raise InputError(f"{name}: already exists; remove it, or give --out another name")
    path = Path(name)
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    lines = 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            try:
                with compressed(file, path.suffix.lower()) as stream:
                    for value in values:
                        stream.write(_encoded(value) + b"\n")
                        lines += 1
                file.flush()
                # Another process may have created the file since the check above.
                path.touch(exist_ok=False)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"{name}: cannot be written ({error.strerror}); give --out another place"
        ) from error
    return lines


def _encoded(value: JsonObject) -> bytes:
    try:
        return orjson.dumps(value, default=_expand_ids)
    except TypeError:  # orjson rejects integers wider than 64 bits and unpaired surrogates.
        return json.dumps(value, separators=(",", ":"), default=_expand_ids).encode()


def _expand_ids(ids: IdList) -> list[int]:
    return list(to_ids(ids.ranges))
