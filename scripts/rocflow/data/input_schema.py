"""The input schema that a manifest records: the columns or row shape of x, and the time ranges."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.io.images import ImageRows
from rocflow.io.rows import RowSource
from rocflow.io.tables.rows import InputColumn, TableRows

# Keys of a scorer's runtime info (stored as `ran`), each with a list of column names.
INPUT_COLUMNS = "input_columns"  # present if the model reads only some columns of x
TEXT_COLUMNS = "read_as_text"  # numbers or booleans in the file, but text for the model
MAX_RECORDED_COLUMNS = 2000  # every run reads every manifest


def build_input_schema(
    data: LoadedDataset, x: RowSource | None, runtime_infos: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Return the description of the model inputs `x` that a version's manifest stores.

    The result has a table's columns and types, an array's row shape and dtype, or only the kind
    "images". For a split by time, the result also has `data.time_ranges`. `x` is None if the model
    has no inputs. `runtime_infos` has a record for each part of the model, which may list the
    columns that the model read.
    """
    schema: dict[str, Any] = {}
    if isinstance(x, TableRows):
        schema = _describe_table(x, runtime_infos)
    elif isinstance(x, ImageRows):
        schema = {"kind": "images"}
    elif x is not None:
        schema = {"kind": "array", "row_shape": list(x.shape[1:]), "dtype": x.dtype.name}
    if data.time_ranges:
        schema["time_ranges"] = {name: list(bounds) for name, bounds in data.time_ranges.items()}
    return schema


def _describe_table(x: TableRows, runtime_infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the number and the types of the columns of `x` that a model read, as a JSON object.

    Types are listed for at most `MAX_RECORDED_COLUMNS` columns. `runtime_infos` has a record for
    each part of the model. A record's `INPUT_COLUMNS` key lists the columns that were read, and is
    absent if all were read. Its `TEXT_COLUMNS` key lists the columns that were converted to text.
    """
    length_by_name = Counter(
        column.name for column in x.columns
    )  # a Parquet list gives several columns
    used_names = {
        name for info in runtime_infos for name in info.get(INPUT_COLUMNS, length_by_name)
    }
    text_names = {name for info in runtime_infos for name in info.get(TEXT_COLUMNS, ())}
    column_types = {}
    for column in x.columns:
        if column.name in used_names:
            type_name = "text" if column.name in text_names else get_type_name(column)
            length = length_by_name[column.name]
            column_types[column.name] = type_name if length == 1 else f"{type_name}[{length}]"
    recorded_types = dict(list(column_types.items())[:MAX_RECORDED_COLUMNS])
    return {"kind": "table", "column_count": len(column_types), "columns": recorded_types}


def get_type_name(column: InputColumn) -> str:
    """Return the type of `column`: "text", "category", "ordered category" or a pandas dtype."""
    if column.is_categorical:
        return "ordered category" if column.is_ordered else "category"
    if column.kind == "text":
        return "text"
    if column.time_zone:
        return f"datetime64[{np.datetime_data(column.values.dtype)[0]}, {column.time_zone}]"
    return str(column.values.dtype.name)
