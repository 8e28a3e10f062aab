"""This module reads Parquet files as rows. It needs the `parquet` extra."""

import re
from collections.abc import Iterator
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

from treeplay.errors import InputError
from treeplay.traces.read.files import File
from treeplay.traces.read.rows import Row

_BATCH_ROWS = 256


def parquet_rows(file: File) -> Iterator[Row]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ModuleNotFoundError:
        remedy = "in treeplay's folder: pip install '.[parquet]'"
        raise InputError(f"{file.name}: Parquet needs pyarrow; {remedy}") from None
    number = 0
    # Hive-style partitioning stores some columns in the path, as name=value folders.
    partitions = dict(re.findall(r"([^/=]+)=([^/]*)/", file.name))
    try:
        with file.open() as raw:
            source = raw if raw.seekable() else pyarrow.BufferReader(raw.read())
            for batch in parquet.ParquetFile(source).iter_batches(_BATCH_ROWS, use_threads=False):
                for value in _in_microseconds(batch, pyarrow).to_pylist():
                    number += 1
                    yield Row(partitions | _as_json(value), f"{file.name}:{number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{file.name}: cut off or damaged ({error}); copy or download it again"
        ) from error


def _in_microseconds(batch: Any, pyarrow: Any) -> Any:
    """Cast timestamps to microseconds, because Python's datetime cannot hold nanoseconds."""
    fields = [
        field.with_type(pyarrow.timestamp("us", field.type.tz))
        if pyarrow.types.is_timestamp(field.type)
        else field
        for field in batch.schema
    ]
    return batch.cast(pyarrow.schema(fields), safe=False)


def _as_json(value: Any) -> Any:
    """Convert a Parquet value to what JSON would hold.

    Null fields are dropped, because Parquet gives every row the fields of all rows.
    """
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        is_map = bool(value) and isinstance(value[0], tuple)
        return _as_json(dict(value)) if is_map else list(map(_as_json, value))
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    if isinstance(value, date | Decimal):
        return str(value)
    is_nan = value != value
    return None if isinstance(value, bytes) or is_nan else value
