"""The entry points of `rocflow.io`: detect the type of a configured file, and call its reader.

pyarrow and Pillow are imported only for the files that need them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, cast

from rocflow.config.schema import ArrayConfig, ArraySource
from rocflow.errors import InputError
from rocflow.io.array import ArrayRole, InputArray, RowIds
from rocflow.io.files import check_input_file
from rocflow.io.names import match_names
from rocflow.io.npy import read_array_header
from rocflow.io.npy_rows import NpyRows
from rocflow.io.rows import RowSource

if TYPE_CHECKING:
    from rocflow.io.tables.selection import ColumnSelection

FileType = Literal["npy", "npz", "parquet", "xlsx", "text"]

_NUMPY_FILE_TYPES = ("npy", "npz")
_FILE_TYPE_BY_SUFFIX: dict[str, FileType] = {
    ".npy": "npy",
    ".npz": "npz",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGICS = (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")  # protocols 2 to 5
_COLUMN_KEYS = ("column", "columns", "id")
_LAYOUT_KEYS = ("decimal", "header", "skip")
_KEYS_BY_FILE_TYPE: dict[FileType, tuple[str, ...]] = {
    "npy": (),
    "npz": ("key",),
    "parquet": (*_COLUMN_KEYS, "encoding"),
    "xlsx": ("key", *_COLUMN_KEYS, *_LAYOUT_KEYS, "encoding"),
    "text": (*_COLUMN_KEYS, *_LAYOUT_KEYS, "encoding", "separator"),
}
_ALL_KEYS = ("key", *_KEYS_BY_FILE_TYPE["text"])


def detect_file_type(source: ArraySource) -> FileType:
    """Return the type of `source.file`: "npy", "npz", "parquet", "xlsx" or "text".

    The type is detected from the suffix and the first bytes of the file. Raises InputError if the
    file is unreadable or empty, if the file looks like a pickle and `source.encoding` is not set,
    or if `source` sets an option that the detected type does not accept, such as `separator` for a
    .npy file.
    """
    check_input_file(source.file)
    file_type = _FILE_TYPE_BY_SUFFIX.get(source.file.suffix.lower(), "text")
    with source.file.open("rb") as file:
        magic = file.read(len(_NPY_MAGIC))
    if magic == _NPY_MAGIC:
        file_type = "npy"
    elif magic.startswith(_ZIP_MAGIC) and file_type == "npy":
        file_type = "npz"
    elif magic.startswith(_PICKLE_MAGICS) and not source.encoding:
        raise InputError(
            f"{source.file} is a pickle, as written by ndarray.dump or pickle.dump, and loading it"
            " could run code.\nSave an array with numpy.save, or a DataFrame with to_parquet."
        )
    supported_keys = _KEYS_BY_FILE_TYPE[file_type]
    for key in _ALL_KEYS:
        if key not in supported_keys and getattr(source, key) is not None:
            accepted_keys = ", ".join(f"`{name}`" for name in supported_keys)
            raise InputError(
                f"{source.file} is of type {file_type}, to which the key `{key}` does not apply.\n"
                f"Remove `{key}`. This file type accepts"
                f" {accepted_keys or 'no key other than `file`'}."
            )
    return file_type


def read_array(
    source: ArraySource,
    role: ArrayRole,
    ids: RowIds | None = None,
    classes: Sequence[str] = (),
    allows_missing: bool = False,
) -> InputArray:
    """Read the entire array that `source` specifies: a NumPy array, or columns of a table.

    Raises InputError for an unreadable or invalid file. The other parameters apply only to tables:

    - `role` is "labels", "scores" or "inputs". Labels may be text, whereas the cells of a text
    table are parsed as numbers for the other two roles.
    - `ids` are the row ids of the dataset's labels, if known. A column with the same name as an id
    column of the labels is examined as a possible id column.
    - `classes` are the dataset's class names, which help to distinguish a header from data.
    - If `allows_missing` is true, an empty line between data rows is read as missing values instead
    of being skipped, unless `source` selects columns of a multi-column table by name.
    """
    file_type = detect_file_type(source)
    if file_type in _NUMPY_FILE_TYPES:
        stored_array = read_array_header(source, is_archive=file_type == "npz")
        return InputArray(stored_array.name, stored_array.load_values())
    return _select_columns(file_type, source, role, ids, classes, allows_missing).to_array()


def open_rows(spec: ArrayConfig, ids: RowIds | None = None) -> RowSource:
    """Open the model inputs that the config entry `spec` specifies, and return a `RowSource`.

    The inputs may be a NumPy array, columns of a table, or image files. `ids` are the row ids of
    the dataset's labels, if known; their column names help to detect the id columns of a table.
    Raises InputError for an unreadable or invalid file.
    """
    source = cast(ArraySource, spec)  # `file` is None only for a directory of class subdirectories
    if spec.images:
        from rocflow.io.images import open_listed_images, scan_image_directory

        if spec.column is None:
            return scan_image_directory(spec.images)
        selection = _select_columns(detect_file_type(source), source, "inputs", ids)
        return open_listed_images(spec.images, selection.to_string_array())
    file_type = detect_file_type(source)
    if file_type in _NUMPY_FILE_TYPES:
        return NpyRows(read_array_header(source, is_archive=file_type == "npz"))
    return _select_columns(file_type, source, "inputs", ids).to_rows()


def resolve_table_header(
    source: ArraySource, expected_column: str | None = None
) -> tuple[ArraySource, tuple[str, ...]]:
    """Detect the header of the table `source.file`, and return (updated source, column names).

    If a text table or a worksheet has a header line, the updated source has `header` and `skip`
    set, so that later reads use the same line. `expected_column` is a column name that the header
    should contain; if the detected header lacks that name, the detection is repeated to search for
    the name. Unnamed columns are omitted from the result. A table without a header has the names
    "0", "1", ...
    """
    file_type = detect_file_type(source)
    table = _select_columns(file_type, source, "inputs").table
    if expected_column and match_names([expected_column], table.column_names) == [None]:
        table = _select_columns(file_type, replace(source, column=expected_column), "inputs").table
    if table.header_line:
        source = replace(source, header=True, skip=table.header_line - 1)
    return source, tuple(name for name in table.column_names if name)


def list_selected_columns(source: ArraySource, role: ArrayRole = "inputs") -> tuple[str, ...]:
    """Return the names of the table columns that would be read for `source`.

    These are the columns in `source.column` or `source.columns`. If neither is set, they are all
    columns except index columns and the id column. `role` says whether the table holds "inputs",
    "scores" or "labels", which affects the detection of the header and of index columns.
    """
    selection = _select_columns(detect_file_type(source), source, role)
    return tuple(selection.table.column_names[index] for index in selection.column_indices)


def _select_columns(
    file_type: FileType,
    source: ArraySource,
    role: ArrayRole,
    label_ids: RowIds | None = None,
    classes: Sequence[str] = (),
    allows_missing: bool = False,
) -> ColumnSelection:
    """Open the table `source.file` with the reader for `file_type`, and return a `ColumnSelection`.

    `role`, `classes` and `allows_missing` have the same meaning as in `read_array`, and `label_ids`
    are the row ids of the dataset's labels. Raises InputError if the file is a NumPy file or an
    invalid table.
    """
    if file_type in _NUMPY_FILE_TYPES:
        raise InputError(
            f"{source.file} is a NumPy file, which has no named columns.\n"
            "Use a table: a delimited text file, a Parquet file or an Excel workbook."
        )
    if file_type == "parquet":
        from rocflow.io.tables.parquet import open_table
    elif file_type == "xlsx":
        from rocflow.io.tables.excel import open_table
    else:
        from rocflow.io.tables.delimited import open_table
    from rocflow.io.tables.selection import ColumnSelection
    from rocflow.io.tables.table import TableReadOptions

    options = TableReadOptions(source, role, classes, allows_missing)
    return ColumnSelection(open_table(options), options, label_ids)
