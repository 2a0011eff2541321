"""Resolution of a dataset's config entries to columns of its `table` or to separate files."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from rocflow.config.paths import is_file_reference
from rocflow.config.references import format_suggestion
from rocflow.config.schema import ArrayConfig, ArraySource, ColumnOrFile, DatasetConfig, ModelConfig
from rocflow.data.row_selection import select_rows_by_value
from rocflow.errors import InputError
from rocflow.formatting import format_list, quote_value
from rocflow.io.names import make_index_names, match_names
from rocflow.io.sources import list_selected_columns, read_array, resolve_table_header
from rocflow.records import IntArray

_MAX_FULLY_LISTED_COLUMNS = 40
_LEADING_COLUMN_COUNT = 10  # of a longer list, which is abbreviated


def list_dataset_files(dataset: DatasetConfig, model: ModelConfig | None = None) -> dict[str, Path]:
    """Return the path of each file or image directory that `dataset` and `model` read.

    The result's keys are config keys, such as "table", "y" or "x.images". The model's files have
    the keys "scores" and "model.x". No file is parsed.
    """
    arrays: dict[str, ArrayConfig | None] = dict(dataset.get_arrays())
    if model:
        arrays |= {"scores": model.scores, "model.x": model.x}
    paths = {"table": dataset.table.file} if dataset.table else {}
    for key, array in arrays.items():
        if array is None:
            continue
        if dataset.table and isinstance(array, ColumnOrFile) and not array.is_file:
            continue
        if array.file:
            paths[key] = array.file
        if array.images:
            paths[f"{key}.images"] = array.images
    return paths


@dataclass(frozen=True)
class DatasetSources:
    """A resolver of a dataset's array entries in the config to the files and columns to read."""

    name: str
    dataset: DatasetConfig
    table_source: ArraySource | None = None
    columns: tuple[str, ...] = ()  # the table's column names

    @classmethod
    def from_config(cls, name: str, dataset: DatasetConfig) -> DatasetSources:
        """Create the `DatasetSources` for `dataset`, which is the config entry `datasets.<name>`.

        If the dataset sets `table`, the table's header is read. Raises InputError if the table's
        file does not exist or cannot be parsed.
        """
        if dataset.table is None:
            return cls(name, dataset)
        if not dataset.table.file.exists():
            raise _make_missing_file_error(f"datasets.{name}.table", dataset.table.file)
        label_column = None
        if isinstance(dataset.y, ColumnOrFile) and not is_file_reference(dataset.y):
            label_column = dataset.y.name
        source, columns = resolve_table_header(ArraySource(**asdict(dataset.table)), label_column)
        return cls(name, dataset, source, columns)

    @property
    def table(self) -> ArraySource:
        """The file and read options of the dataset's table. The dataset must have a table."""
        assert self.table_source is not None
        return self.table_source

    def is_table_column(self, array: ArrayConfig) -> bool:
        """Return whether `array` names columns of the dataset's table rather than a file."""
        if isinstance(array, ColumnOrFile):
            return match_names([array.name], self.columns) != [None]
        return array.needs_table

    def get_source(self, key: str) -> ArraySource:
        """Return the file and columns to read for the dataset's `key`, such as `y` or `split.by`.

        Raises InputError if the file or column does not exist.
        """
        return self.resolve_source(self.dataset.get_arrays()[key], f"datasets.{self.name}.{key}")

    def resolve_source(self, array: ArrayConfig, key: str) -> ArraySource:
        """Return the file and columns to read for the config entry `array`.

        `array` names either columns of the dataset's table or a separate file. `key` is the entry's
        config path, for error messages. Raises InputError if the file or column does not exist, or
        if a bare name matches both a file and a column.
        """
        if self.is_table_column(array):
            return self._resolve_table_source(array, key)
        if self.dataset.table and isinstance(array, ColumnOrFile) and not is_file_reference(array):
            raise self._make_missing_column_error(key, array.name, ", and there is no such file")
        for path in (array.file, array.images):
            if path and not path.exists():
                raise _make_missing_file_error(key, path)
        fields = {name: value for name, value in vars(array).items() if name != "name"}
        fields["file"] = array.file or array.images  # a directory of class directories has no file
        return ArraySource(**fields)

    def _resolve_table_source(self, array: ArrayConfig, key: str) -> ArraySource:
        """Return the source of the dataset's table, restricted to the columns that `array` names.

        `key` is the config path of `array`, for error messages. Raises InputError if the dataset
        has no table, if a column or the directory `array.images` does not exist, or if a bare name
        matches both a column and a file.
        """
        if self.dataset.table is None:
            column_names = format_list(array.columns or [array.column])
            raise InputError(
                f'{key} selects columns ({column_names}), but dataset "{self.name}" has no `table`.'
                f"\nSet {key}.file to the file that contains them. For a model that does not apply"
                f' to this dataset, omit "{self.name}" from the model\'s `datasets` list.'
            )
        if not isinstance(array, ColumnOrFile):
            self._resolve_column_names(key, array.columns or (array.column or "",))
            if array.images and not array.images.exists():
                raise _make_missing_file_error(key, array.images)
            return replace(
                self.table, column=array.column, columns=array.columns, images=array.images
            )
        if array.is_file:
            raise InputError(
                f"{key} is {quote_value(array.name)}, which is both a file and a column of"
                f" {self.table.file}.\nSet {key} to `{{column: {array.name}}}` to read the column,"
                f" or to `{{file: {array.name}}}` to read the file."
            )
        return replace(self.table, column=array.name)

    def _make_missing_column_error(self, key: str, name: str, detail: str = "") -> InputError:
        table_key = f"datasets.{self.name}.table"
        hint = f"Name one of the table's columns{format_suggestion(name, self.columns)}."
        if self.columns == make_index_names(len(self.columns)):
            hint += (
                " If the table's first line has the column names, set `header: true` under"
                f" {table_key}."
            )
        else:
            hint += (
                f" If the table was parsed incorrectly, set {table_key}.separator (the delimiter)"
                f" or {table_key}.skip (the number of leading lines to ignore)."
            )
        return InputError(
            f"{key} is {quote_value(name)}, but {self.table.file} has no such column{detail}.\n"
            f"{hint}"
        )

    def _resolve_column_names(self, key: str, names: tuple[str, ...]) -> list[str]:
        """Return the column `names` as the table's header spells them.

        Raises InputError, naming the config `key`, if the table lacks any of these columns.
        """
        column_indices = match_names(names, self.columns)
        if None in column_indices:
            raise self._make_missing_column_error(key, names[column_indices.index(None)])
        return [self.columns[index] for index in column_indices if index is not None]

    def apply_where_filter(self) -> IntArray | None:
        """Return the indices of the table rows that satisfy the dataset's `where` setting.

        `where` maps column names to accepted values, and a row must match in every listed column.
        Returns None if `where` is not set. Raises InputError if a listed column or value is not in
        the table, or if no row matches.
        """
        key = f"datasets.{self.name}.where"
        masks = []
        for column, values in self.dataset.where.items():
            self._resolve_column_names(key, (column,))
            array = read_array(replace(self.table, column=column), "labels")
            masks.append(select_rows_by_value(array, values, f"{key}.{column}"))
        if not masks:
            return None
        selected_mask = np.logical_and.reduce(masks)
        if not selected_mask.any():
            conditions = "; ".join(
                f"{column}: {format_list(values)}" for column, values in self.dataset.where.items()
            )
            raise InputError(
                f"no row of {self.table.file} satisfies all conditions in {key}"
                f" ({conditions}).\nRemove a condition, or list more values for its column."
            )
        return np.flatnonzero(selected_mask)

    def get_default_x_source(self) -> ArraySource | None:
        """Return the source of the table columns that are the model inputs if `x` is not set.

        These are all columns except id and index columns, and those that the dataset's `exclude`,
        `where`, `y`, `groups`, `weights` or `split` setting names. A column under `slices` remains
        an input. Returns None if no column remains. Raises InputError if the `include` setting
        lists one of the omitted columns.
        """
        dataset_key = f"datasets.{self.name}"
        key_by_column: dict[str, str] = {}  # the config key that uses each column
        for key, names in ("exclude", self.dataset.exclude), ("where", tuple(self.dataset.where)):
            columns_of_key = self._resolve_column_names(f"{dataset_key}.{key}", names)
            key_by_column |= dict.fromkeys(columns_of_key, key)
        for key in self.dataset.get_arrays():
            if not key.startswith("slices."):
                source = self.get_source(key)
                if source.file.samefile(self.table.file) and source.key == self.table.key:
                    key_by_column |= dict.fromkeys(list_selected_columns(source), key)
        all_columns = list_selected_columns(self.table)
        columns = tuple(name for name in all_columns if name not in key_by_column)
        for name in self.get_included_columns():
            if name not in columns:
                cause = "it is the table's id or index column"
                if name in key_by_column:
                    cause = f"{dataset_key}.{key_by_column[name]} also names it"
                raise InputError(
                    f"{dataset_key}.include lists {quote_value(name)}, but that column cannot be a"
                    f" default input, because {cause}.\nRemove the column from"
                    f" {dataset_key}.include, or list all the input columns under {dataset_key}.x."
                )
        return replace(self.table, columns=columns) if columns else None

    def get_included_columns(self) -> list[str]:
        """Return the column names in the dataset's `include` setting, as the table spells them.

        `include` lists the columns that the user confirms as model inputs. Raises InputError if the
        table lacks one of these columns.
        """
        return self._resolve_column_names(f"datasets.{self.name}.include", self.dataset.include)


def _make_missing_file_error(key: str, path: Path) -> InputError:
    return InputError(
        f"{key}: {path} does not exist.\nCorrect the path, which is relative to the working"
        " directory."
    )


def format_inputs_note(name: str, columns: tuple[str, ...]) -> str:
    """Return the message that lists `columns` as the inputs of the dataset `name`.

    A list of more than `_MAX_FULLY_LISTED_COLUMNS` columns is abbreviated.
    """
    if len(columns) <= _MAX_FULLY_LISTED_COLUMNS:
        column_list = ", ".join(columns)
    else:
        column_list = f"{format_list(columns[:_LEADING_COLUMN_COUNT])}, ..., {columns[-1]}"
    return f'Columns taken as the inputs of dataset "{name}" ({len(columns):,}): {column_list}.'
