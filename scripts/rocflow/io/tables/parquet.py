"""Reader for Parquet files, which loads each column on first use."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rocflow.errors import InputError
from rocflow.formatting import quote_value
from rocflow.io.array import check_shape
from rocflow.io.files import (
    check_column_count,
    check_compression_ratio,
    compute_file_signature,
    translate_parse_errors,
)
from rocflow.io.tables.table import HEAD_ROW_COUNT, TABLE_CACHE_SIZE, ArrowTable, TableReadOptions

_DECODED_VALUE_BYTES = 8


def _check_decompressed_size(path: Path, metadata: Any, column_names: list[str]) -> None:
    """Raise InputError if the Parquet columns `column_names` could be a decompression bomb.

    `metadata` is the pyarrow `FileMetaData` of the file at `path`. The decoded size of the columns
    is estimated from `metadata`, and compared with the file size by `check_compression_ratio`.
    """
    requested_names = set(column_names)
    decompressed_bytes = 0
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(row_group.column, range(row_group.num_columns)):
            list_column_name = chunk.path_in_schema.partition(".list.")[0]
            if chunk.path_in_schema in requested_names or list_column_name in requested_names:
                decoded_bytes = _DECODED_VALUE_BYTES * chunk.num_values
                decompressed_bytes += max(chunk.total_uncompressed_size, decoded_bytes)
    check_compression_ratio(path, path.stat().st_size, decompressed_bytes, "the table as CSV")


def _build_range_column(index_range: range) -> pa.Array:
    """Return `index_range` as an Arrow int64 array, without importing pandas."""
    values = np.arange(index_range.start, index_range.stop, index_range.step, dtype=np.int64)
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(values)])


def _find_range_indexes(
    index_columns: list[Any], stored_names: list[str], row_count: int
) -> dict[str, range]:
    """Return each pandas `RangeIndex` of a Parquet file as a `range`, keyed by the index's name.

    `index_columns` is the list of that name in the file's pandas metadata, where pandas records an
    evenly spaced index instead of storing a column. `stored_names` are the names of the stored
    columns. The key is "" if the index has no name, or if its name is in `stored_names`. A range
    whose length is not `row_count` is omitted.
    """
    range_indexes = {}
    for index in index_columns:
        if not isinstance(index, dict):
            continue
        name = str(index["name"] or "")
        index_range = range(index["start"], index["stop"], index["step"])
        if len(index_range) == row_count:
            range_indexes["" if name in stored_names else name] = index_range
    return range_indexes


@lru_cache(TABLE_CACHE_SIZE)
def _open_parquet_file(path: Path, _signature: Hashable) -> ArrowTable:
    """Return the Parquet file at `path` as an `ArrowTable` that loads each column on first use.

    The pandas index columns come first. The result is cached, and `_signature` is an extra cache
    key that must change when the file changes. Raises InputError if the file is corrupt or empty,
    repeats a column name, or has more than `MAX_COLUMNS` columns.
    """
    with translate_parse_errors(path, "a Parquet file"):
        metadata = pq.read_metadata(path)
        schema = metadata.schema.to_arrow_schema()
        index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
        range_indexes = _find_range_indexes(index_columns, schema.names, metadata.num_rows)
    if len(set(schema.names)) < len(schema.names):
        [(repeated_name, _)] = Counter(schema.names).most_common(1)
        raise InputError(
            f"{path} has two columns with the same name, {quote_value(repeated_name)}.\nGive each"
            " column a unique name."
        )
    check_column_count(str(path), len(schema.names))
    check_shape(str(path), (metadata.num_rows, len(schema.names)))
    names = [*range_indexes, *sorted(schema.names, key=lambda name: name not in index_columns)]
    string_names = {
        field.name for field in schema if field.type in (pa.string(), pa.large_string())
    }
    column_cache: dict[str, pa.Array] = {}

    def load_stored_columns(stored_names: list[str]) -> None:
        with translate_parse_errors(path, "a Parquet file of flat columns"):
            _check_decompressed_size(path, metadata, stored_names)
            # With dictionary encoding, a repeated string is held in memory only once.
            with pq.ParquetFile(path, read_dictionary=list(string_names), pre_buffer=False) as file:
                table = file.read(stored_names, use_threads=False)
            for name in stored_names:
                column_cache[name] = table[name].combine_chunks()

    def read_columns(column_indices: Sequence[int]) -> list[pa.Array]:
        requested_names = [names[index] for index in column_indices]
        stored_names = []
        for name in dict.fromkeys(requested_names):
            if name in column_cache:
                continue
            if name in range_indexes:
                column_cache[name] = _build_range_column(range_indexes[name])
            else:
                stored_names.append(name)
        if stored_names:
            load_stored_columns(stored_names)
        return [column_cache[name] for name in requested_names]

    def read_head(column_index: int) -> list[Any]:
        name = names[column_index]
        if name in range_indexes:
            return list(range_indexes[name][:HEAD_ROW_COUNT])
        if name not in string_names and not pa.types.is_integer(schema.field(name).type):
            return []
        with (
            translate_parse_errors(path, "a Parquet file"),
            pq.ParquetFile(path, pre_buffer=False) as file,
        ):
            _check_decompressed_size(path, metadata, [name])
            batch = next(file.iter_batches(HEAD_ROW_COUNT, columns=[name], use_threads=False))
        return list(batch.column(0).to_pylist())

    def find_column_indices(selected_names: set[str]) -> frozenset[int]:
        return frozenset(index for index, name in enumerate(names) if name in selected_names)

    categorical_names = {field.name for field in schema if pa.types.is_dictionary(field.type)}
    ordered_names = {name for name in categorical_names if schema.field(name).type.ordered}
    return ArrowTable(
        name=str(path),
        header=tuple("" if name.startswith("__index_level_") else name.strip() for name in names),
        column_count=len(names),
        row_count=metadata.num_rows,
        read_columns=read_columns,
        read_head=read_head,
        index_column_count=len(range_indexes) + sum(name in index_columns for name in schema.names),
        categorical_columns=find_column_indices(categorical_names),
        ordered_columns=find_column_indices(ordered_names),
    )


def open_table(options: TableReadOptions) -> ArrowTable:
    """Return the Parquet file `options.source.file` as a table whose columns are read on demand.

    The table is cached until the file changes. Raises InputError for an invalid file.
    """
    path = options.source.file
    return _open_parquet_file(path, compute_file_signature(path))
