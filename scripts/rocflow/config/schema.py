"""The schema of config.yaml: every key with its type, default, description and validation.

The sections are standard dataclasses that `rocflow.config.load` fills in with pydantic, so a job
can unpickle its config without importing pydantic. The docstrings of the sections and their fields
are user documentation: `python -m rocflow.config.manual` copies them to docs/keys.md and the JSON
Schema. The loader prefixes each ValueError message with its key and appends a full stop.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from rocflow.config.field_types import (
    JSON_SCALAR_TYPES,
    LIST_TAG,
    MAPPING_TAG,
    SCALAR_TAG,
    SEED_LIMIT,
    Coercer,
    DirectoryField,
    NameField,
    NumberField,
    NumberOrListField,
    NumberOrNanField,
    PathField,
    PathOrListField,
    ShapeDiscriminator,
    TextField,
    TextListField,
    TextOrListField,
    coerce_list,
    coerce_path,
    coerce_percentage,
    coerce_seeds,
    coerce_text,
    is_integer,
    validate_entry_count,
    validate_resources,
)
from rocflow.records import OutputType
from rocflow.stats.settings import Average, OperatingPoint, Settings, UserMetric

MAX_EXAMPLES = 200
MAX_FOLDS = 1000  # over all repeats
MAX_BINS = 100
LEAK_SLICE_NAME = "leak"
# The validation rows that have neither a duplicate nor a group in the training data.
UNSEEN_SLICE = f"{LEAK_SLICE_NAME}=unseen"
ALLOWABLE_FINDINGS = ("group-leak", "label-leak", "unknown-labels", "missing-scores")
BLANK_LABEL = "blank"  # in `unknown`, stands for an empty cell or NaN
TABULAR_PREPROCESS = "tabular"
DURATION_PATTERN = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s|min|h|d|w)?")
SPLIT_EXAMPLES = (
    "`{validation: 0.1, seed: 666}`, `{folds: 5, seed: 1}`, `{by: COLUMN, is: test}`,"
    " `{rows: FILE}`, `{train: ...}` or `none`"
)


def list_non_default_keys(section: Any) -> list[str]:
    """Return the config keys of the dataclass `section` whose values differ from their defaults."""
    keys = []
    for section_field in fields(section):
        default_factory = section_field.default_factory
        default = default_factory() if callable(default_factory) else section_field.default
        if getattr(section, section_field.name) != default:
            keys.append(section_field.name.rstrip("_"))
    return keys


def _format_keys(keys: list[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys) or "none"


@dataclass(frozen=True, kw_only=True)
class FileFormatConfig:
    """The options for parsing an input file."""

    key: TextField | None = None
    """The name of the array in a `.npz` file, or of the sheet in an Excel workbook."""
    id: TextField | None = None
    """The column of unique row ids. Tables with an `id` are joined on it, so their row orders may
    differ."""
    encoding: str | None = None
    """The character encoding of a text table. By default UTF-8."""
    separator: str | None = None
    """The field separator of a text table: one character, `tab`, `space` or `none`. By default it
    is detected from the first lines."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a text table. By default it is detected from the first lines."""
    header: bool | None = None
    """Whether the table starts with a row of column names. By default this is detected. Without a
    header, the columns are numbered from 0."""
    skip: int | None = None
    """The number of lines to skip above the table. By default title lines are detected."""

    def __post_init__(self) -> None:
        if self.skip is not None and self.skip < 0:
            raise ValueError(
                f"`skip` is {self.skip}; expected 0 or more.\n"
                "Set `skip` to the number of lines above the table"
            )


@dataclass(frozen=True, kw_only=True)
class TableConfig(FileFormatConfig):
    """The `table` of a dataset: a path, or a mapping with these keys."""

    file: PathField
    """The path of a delimited text file, a Parquet file or an Excel workbook."""


@dataclass(frozen=True, kw_only=True)
class ArrayConfig(FileFormatConfig):
    """The source of an array.

    It is a path, the name of a column of `table`, a list of column names, or a mapping with these
    keys.
    """

    file: PathField | None = None
    """The file that contains the array. By default the dataset's `table`."""
    column: TextField | None = None
    """The single column to read from a table."""
    columns: TextOrListField | None = None
    """The columns to read from a table, in this order."""
    images: PathField | None = None
    """Only for `x`: a directory of image files with one subdirectory per class. With `column`, the
    base directory of the file paths in that column."""
    bins: int | None = None
    """Only for a slice: the number of quantile bins into which a numeric array is divided."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.column is not None and self.columns is not None:
            raise ValueError("`column` and `columns` are both set.\nKeep only one of them")
        if self.columns == ():
            raise ValueError("`columns` is empty.\nList at least one column")
        has_table_without_column = self.column is None and self.file not in (None, self.images)
        if self.images and (self.columns or has_table_without_column):
            raise ValueError(
                "`images` with `file` or `columns` requires exactly one column of file paths.\n"
                + (
                    "Replace `columns` with `column: NAME`"
                    if self.columns
                    else "Set `column` to the name of that column"
                )
            )
        if not (self.file or self.images or self.columns or self.column is not None):
            raise ValueError(
                "the array has no source, because none of `file`, `column`, `columns` and `images`"
                " is set.\nSet `file` to a path, or `column` to a column of the dataset's `table`"
            )
        if self.file is None:
            format_keys = {format_field.name for format_field in fields(FileFormatConfig)}
            misplaced_keys = format_keys.intersection(list_non_default_keys(self))
            if misplaced_keys:
                raise ValueError(
                    f"`{min(misplaced_keys)}` requires `file`, because it is an option for parsing"
                    " that file.\nSet `file`, or move the option under the dataset's `table`"
                )
        if self.bins is not None and not 2 <= self.bins <= MAX_BINS:
            raise ValueError(
                f"`bins` is {self.bins}; expected 2 to {MAX_BINS}.\n"
                "Use a bin count in that range, or remove `bins` for one slice per value"
            )

    @property
    def needs_table(self) -> bool:
        """Whether the array is read from the dataset's `table`, because it has no `file`.

        False for a directory of `images` without a `column`.
        """
        return self.file is None and (self.images is None or self.column is not None)


@dataclass(frozen=True, kw_only=True)
class ArraySource(ArrayConfig):
    """An array config whose `file` is resolved, as the readers in `rocflow.io` require."""

    file: Path


@dataclass(frozen=True, kw_only=True)
class ColumnOrFile(ArraySource):
    """An array written as one string: a column if the dataset's table has `name`, else a file."""

    name: str

    @property
    def is_file(self) -> bool:
        """Whether the configured string, read as a path, names an existing file."""
        return self.file.is_file()


def _coerce_array(value: Any) -> Any:
    """Expand the short forms in which the config may specify an array, such as `y: labels.npy`.

    A `Path` becomes an `ArraySource`, a string or a number becomes a `ColumnOrFile`, and a list
    becomes `{"columns": value}`. Any other `value` is returned unchanged.
    """
    if isinstance(value, Path):
        return ArraySource(file=value)
    name = coerce_text(value)
    if isinstance(name, str):
        return ColumnOrFile(file=coerce_path(name), name=name)
    return {"columns": value} if isinstance(value, list | tuple) else value


def _coerce_table(value: Any) -> Any:
    return {"file": value} if isinstance(value, str | Path) else value


def _coerce_folds(value: Any) -> Any:
    return value if is_integer(value) else _coerce_array(value)


def _coerce_train(value: Any) -> Any:
    return value if isinstance(value, TrainingDataConfig) else coerce_list(value)


def _coerce_split(value: Any) -> Any:
    """Prepare the config value `split` for validation as a `SplitConfig`.

    The string "none" or "None" becomes `{}`, which selects all rows. A non-empty mapping or a
    `SplitConfig` is returned unchanged. Raises ValueError for any other `value`.
    """
    if value in ("none", "None"):
        return {}
    if not value or not isinstance(value, Mapping | SplitConfig):
        raise ValueError(
            f"expected a non-empty mapping or `none`, not {value!r:.60}.\nUse {SPLIT_EXAMPLES}"
        )
    return value


ArrayField = Annotated[ArrayConfig, Coercer(_coerce_array, ("string", "integer", "array"))]


@dataclass(frozen=True, kw_only=True)
class TrainingDataConfig:
    """Training data that is stored separately from the validation data."""

    x: ArrayField | None = None
    """The training inputs. Estimators are fitted on them, and they are searched for duplicates of
    validation rows."""
    y: ArrayField | None = None
    """The training labels."""
    groups: ArrayField | None = None
    """The group of each training row, to detect overlap with the dataset's `groups`."""


# The key that selects each split method, and the other keys that this method accepts.
_OPTIONS_BY_SPLIT_KEY = {
    "validation": {"seed", "stratify", "by_group"},
    "folds": {"seed", "stratify", "by_group", "repeats"},
    "by": {"is", "from", "last", "train"},
    "rows": set(),
    "train": set(),
}
_FoldsField = Annotated[
    int | ArrayConfig,
    ShapeDiscriminator(SCALAR_TAG, MAPPING_TAG),
    Coercer(_coerce_folds, ("string",)),
]
_TrainField = Annotated[
    TrainingDataConfig | tuple[TextField, ...],
    ShapeDiscriminator(MAPPING_TAG, LIST_TAG),
    Coercer(_coerce_train, JSON_SCALAR_TYPES),
]


@dataclass(frozen=True, kw_only=True)
class SplitConfig:
    """The selection of the validation rows. `split: none` selects all rows."""

    validation: Annotated[float, Coercer(coerce_percentage, ("string",))] | None = None
    """The size of a random validation set: a fraction, a percentage or a row count. The rows are
    those that scikit-learn's `train_test_split` selects."""
    folds: _FoldsField | None = None
    """The number of cross-validation folds, assigned as by `KFold(shuffle=True)`, or an array with
    the fold of each row."""
    repeats: int | None = None
    """The number of times to repeat the cross-validation, each time with new random folds."""
    seed: int | None = None
    """The `random_state` of the split. Required with `validation` or a number of `folds`."""
    stratify: bool = False
    """Whether to preserve the class proportions in the training and validation rows."""
    by_group: bool | None = None
    """Whether the rows of each group are either all training rows or all validation rows. Required
    for a random split of a dataset with `groups`."""
    by: ArrayField | None = None
    """The array whose values select the validation rows. Requires one of `is`, `from` and
    `last`."""
    is_: TextOrListField | None = None
    """The value, or values, that `by` has in the validation rows."""
    from_: TextField | None = None
    """Selects the rows whose `by` is at or after this date, or at least this number."""
    last: TextField | None = None
    """Selects the rows whose `by` is less than this duration before the latest date, such as `7d`.
    The units are `s`, `min`, `h`, `d` and `w`. Omit the unit if `by` is numeric."""
    rows: ArrayField | None = None
    """The zero-based indices of the validation rows, or a boolean mask."""
    train: _TrainField | None = None
    """Training data in separate files. With `by` and `is`: the value, or values, that `by` has in
    the training rows."""

    def __post_init__(self) -> None:
        keys = list_non_default_keys(self)
        self._check_key_combination(keys)
        if self.validation is not None:
            self._check_validation(self.validation)
        elif isinstance(self.folds, int):
            self._check_folds(self.folds)
        elif self.folds and len(keys) > 1:
            raise ValueError(
                f"`{keys[1]}` does not apply when `folds` is an array.\nRemove `{keys[1]}`"
            )
        elif self.by:
            self._check_by()
        elif isinstance(self.train, tuple):
            raise ValueError(
                "`train` lists values, which requires `by`, the array in which to look them up.\n"
                "Set `by` and `is`. For training data in separate files, write"
                " `train: {x: ..., y: ...}`"
            )
        if self.is_random and (self.seed is None or not 0 <= self.seed < SEED_LIMIT):
            actual = "missing" if self.seed is None else self.seed
            raise ValueError(
                f"a random split requires a seed from 0 to 2**32 - 1, but `seed` is {actual}.\n"
                "Set `seed` to the `random_state` of the split"
            )

    @staticmethod
    def _check_key_combination(keys: list[str]) -> None:
        """Raise ValueError unless the config keys `keys` all belong to one method of splitting.

        `keys` are the keys that are set under `split`. `_OPTIONS_BY_SPLIT_KEY` maps the key that
        selects each method, such as `folds`, to the options that the method accepts, such as
        `seed`. An option without a method is also rejected.
        """
        method_key = next((key for key in _OPTIONS_BY_SPLIT_KEY if key in keys), None)
        accepted_keys = {method_key, *_OPTIONS_BY_SPLIT_KEY[method_key]} if method_key else set()
        for key in keys:
            if key in accepted_keys:
                continue
            if key in _OPTIONS_BY_SPLIT_KEY:
                raise ValueError(
                    f"`{method_key}` and `{key}` are mutually exclusive.\nKeep only one of them"
                )
            required_keys = " or ".join(
                f"`{name}`" for name, options in _OPTIONS_BY_SPLIT_KEY.items() if key in options
            )
            hint = f"Add {required_keys}, or remove `{key}`"
            if method_key:
                hint = f"Remove `{key}`, which does not apply to a split with `{method_key}`"
            raise ValueError(f"`{key}` requires {required_keys}.\n{hint}")

    def _check_validation(self, size: float) -> None:
        is_fraction = 0 < size < 1
        is_row_count = size > 1 and size % 1 == 0
        if not (is_fraction or is_row_count):
            raise ValueError(
                f"`validation` is {size:g}; expected a fraction between 0 and 1, or a row count"
                " above 1.\nTo evaluate on every row, write `split: none`"
            )
        if self.stratify and self.by_group:
            raise ValueError(
                "a `validation` split with `by_group` cannot be stratified.\n"
                "Remove `stratify`, or replace `validation` with `folds`"
            )

    def _check_folds(self, fold_count: int) -> None:
        repeat_count = 1 if self.repeats is None else self.repeats
        if fold_count < 2:
            raise ValueError(
                f"`folds` is {fold_count:,}, which leaves no training rows.\nUse at least 2 folds"
            )
        if repeat_count < 1:
            raise ValueError(
                f"`repeats` is {repeat_count:,}; expected at least 1.\n"
                "Use a positive count, or remove `repeats` to cross-validate once"
            )
        if fold_count * repeat_count > MAX_FOLDS:
            raise ValueError(
                f"`folds` is {fold_count:,} and `repeats` is {repeat_count:,}, which gives"
                f" {fold_count * repeat_count:,} folds in total.\n"
                f"Use at most {MAX_FOLDS:,} folds over all repeats"
            )

    def _check_by(self) -> None:
        selectors = {"is": self.is_, "from": self.from_, "last": self.last}
        selector_keys = [key for key, value in selectors.items() if value is not None]
        if len(selector_keys) != 1:
            hint = "Keep only one of these keys" if selector_keys else "Add one of these keys"
            raise ValueError(
                "`by` requires exactly one of `is`, `from` and `last`, but has"
                f" {_format_keys(selector_keys)}.\n{hint}"
            )
        if self.separate_training_data:
            hint = f"Remove `train`, or remove `by` and `{selector_keys[0]}`"
            if self.is_ is not None:
                hint += ". Or set `train` to the values that `by` has in the training rows"
            raise ValueError(
                "`train` is a mapping, which specifies separate training files, and cannot be"
                f" combined with `by`.\n{hint}"
            )
        if self.train is not None and self.is_ is None:
            raise ValueError(
                f"with `by`, `train` requires `is`, but the split has `{selector_keys[0]}`.\n"
                f"Remove `train`, or replace `{selector_keys[0]}` with `is`"
            )
        if () in (self.is_, self.train):
            empty_key = "is" if self.is_ == () else "train"
            raise ValueError(f"`{empty_key}` is empty.\nList at least one value")
        if self.last is not None and not DURATION_PATTERN.fullmatch(self.last):
            raise ValueError(
                f"`last` is {self.last!r}; expected a duration such as 7d.\n"
                "Use the unit `s`, `min`, `h`, `d` or `w`, or no unit if `by` is numeric"
            )

    @property
    def is_random(self) -> bool:
        """Whether the validation rows are drawn at random, and so depend on `seed`."""
        return self.validation is not None or isinstance(self.folds, int)

    @property
    def separate_training_data(self) -> TrainingDataConfig | None:
        """The value of `train` if it specifies training data in separate files, else None."""
        return self.train if isinstance(self.train, TrainingDataConfig) else None


@dataclass(frozen=True, kw_only=True)
class LabelConfig:
    """The label options of a dataset, which are also keyword arguments of the Python calls."""

    multilabel: bool = False
    """Whether `y` is a 0/1 indicator matrix in which a row may have any number of labels."""
    classes: TextListField | None = None
    """The classes, in the order of the models' score columns. These are the label values, or names
    for one-hot columns or for the labels 0 to K-1. By default the sorted label values."""
    positive: TextField | None = None
    """The positive class of a binary problem. Required for string labels; otherwise by default the
    larger label."""
    unknown: TextOrListField = ()
    """The label values that mean "not known"; `blank` stands for an empty cell or NaN. Such rows
    are excluded after the split. In multi-label data, only the affected label is excluded."""
    aggregate: Literal["mean", "max"] | None = None
    """The function that reduces the scores of each group to one row. Requires `groups`."""


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(LabelConfig):
    """Labelled data, and the split that selects the rows on which models are evaluated."""

    table: Annotated[TableConfig, Coercer(_coerce_table, ("string",))] | None = None
    """A table whose columns the dataset's arrays and the models' `scores` can refer to by name."""
    where: dict[TextField, TextOrListField] = field(default_factory=dict)
    """A row filter that maps columns of `table` to a value or a list of values. The dataset
    consists of the rows that match in every such column."""
    exclude: TextOrListField = ()
    """The columns of `table` that are not model inputs. It applies only if `x` is not set."""
    include: TextOrListField = ()
    """The columns of `table` to keep as model inputs even if a model uses them as `scores`, or they
    resemble ids or numbers with a unit. It applies only if `x` is not set."""
    x: ArrayField | None = None
    """The model inputs, one per row. By default all columns of `table` that are not used by `y`,
    `groups`, `weights`, `split`, `where`, `id` or `exclude`. Optional if every model has
    `scores`."""
    y: ArrayField | None = None
    """The labels: numbers, strings, booleans or one-hot rows. Required unless `x` is a directory
    of images, in which case the subdirectory names are the labels."""
    split: Annotated[SplitConfig, Coercer(_coerce_split, ("string",))]
    """The selection of the validation rows."""
    groups: ArrayField | None = None
    """The group of each row, such as a patient id. Confidence intervals and tests treat each group
    as one independent sampling unit."""
    weights: ArrayField | None = None
    """Non-negative sampling weights. They apply to every metric and curve, but not to fitting."""
    slices: dict[TextField, ArrayField] = field(default_factory=dict)
    """Named arrays that define subsets of the rows. Every metric is also computed for each value of
    each array, as the slice `name=value`."""

    def __post_init__(self) -> None:
        has_class_directories = self.x and self.x.images and self.x.column is None
        if self.y is None and not has_class_directories:
            raise ValueError("`y` is missing.\nSet `y` to the file or column of the labels")
        for key in ("where", "exclude", "include"):
            if getattr(self, key) and self.table is None:
                raise ValueError(
                    f"`{key}` refers to columns of `table`, which is not set.\n"
                    f"Set `table`, or remove `{key}`"
                )
        for key in ("exclude", "include"):
            if getattr(self, key) and self.x:
                raise ValueError(
                    f"`{key}` adjusts which columns of `table` are the inputs when `x` is not set,"
                    f" but `x` is set.\nRemove `{key}`, or remove `x`"
                )
        for key, array in self.get_arrays().items():
            self._check_array(key, array)
        if LEAK_SLICE_NAME in self.slices:
            raise ValueError(
                f"`slices` has the name `{LEAK_SLICE_NAME}`, which is reserved for the built-in"
                " slice of validation rows that do not overlap the training data.\n"
                f"Rename `slices.{LEAK_SLICE_NAME}`"
            )
        self._check_groups()

    def _check_array(self, key: str, array: ArrayConfig) -> None:
        if array.needs_table and self.table is None:
            raise ValueError(
                f"`{key}` selects a column, but there is no table to read it from.\n"
                f"Set `{key}.file`, or the dataset's `table`"
            )
        if array.images and key not in ("x", "split.train.x"):
            raise ValueError(
                f"`{key}` has `images`, which applies only to `x`.\n"
                f"Remove `images`, and set `{key}` to a file or a column"
            )
        if array.bins and not key.startswith("slices."):
            raise ValueError(f"`{key}` has `bins`, which applies only to slices.\nRemove `bins`")

    def _check_groups(self) -> None:
        if self.groups is not None:
            if self.split.is_random and self.split.by_group is None:
                raise ValueError(
                    "a random split of a dataset with `groups` requires `split.by_group`.\nSet"
                    " `by_group: true` to keep the rows of each group together, or"
                    " `by_group: false` to reproduce an ungrouped split on which a model was"
                    " already trained"
                )
            return
        training_data = self.split.separate_training_data
        if self.aggregate:
            key = "aggregate"
        elif self.split.by_group:
            key = "split.by_group"
        elif training_data and training_data.groups:
            key = "split.train.groups"
        else:
            return
        raise ValueError(
            f"`{key}` requires the dataset's `groups`, which is not set.\n"
            f"Set `groups`, or remove `{key}`"
        )

    def get_arrays(self) -> dict[str, ArrayConfig]:
        """Return the config of every array that this dataset sets, such as the labels.

        The keys are the dotted config keys within the dataset, such as "y" and "split.by".
        """
        training_data = self.split.separate_training_data or TrainingDataConfig()
        values_by_key = {
            "x": self.x,
            "y": self.y,
            "groups": self.groups,
            "weights": self.weights,
            "split.by": self.split.by,
            "split.rows": self.split.rows,
            "split.folds": self.split.folds,
            "split.train.x": training_data.x,
            "split.train.y": training_data.y,
            "split.train.groups": training_data.groups,
        }
        for name, array in self.slices.items():
            values_by_key[f"slices.{name}"] = array
        return {
            key: value for key, value in values_by_key.items() if isinstance(value, ArrayConfig)
        }


ImageSizeField = Annotated[int | tuple[int, int], ShapeDiscriminator(SCALAR_TAG, LIST_TAG)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig:
    """The preprocessing steps for a model's inputs, which are applied in this order."""

    exif_orientation: Literal["apply", "ignore"] | None = None
    """Whether to rotate and flip each image file according to its EXIF orientation. By default it
    is ignored, and a trained model gets a finding if any file has one."""
    color: Literal["rgb", "grey", "bgr"] | None = None
    """The colour channels to convert an image to. By default `rgb` for image files."""
    resize: ImageSizeField | None = None
    """The size to resize to, in pixels: the length of the shorter side, or `[height, width]`."""
    interpolation: Interpolation = "bilinear"
    """The resampling filter for `resize`."""
    crop: ImageSizeField | None = None
    """The size of a centre crop, in pixels: the side of a square, or `[height, width]`."""
    divide: NumberField | None = None
    """The number to divide the values by, such as 255."""
    mean: NumberOrListField | None = None
    """The mean to subtract: one value, or one per channel."""
    std: NumberOrListField | None = None
    """The standard deviation to divide by: one value, or one per channel."""
    channels_first: bool = False
    """Whether to move the channel axis before height and width, as PyTorch expects."""

    def __post_init__(self) -> None:
        divisors = () if self.divide is None else (self.divide,)
        for key, values in ("divide", divisors), ("mean", self.mean), ("std", self.std):
            for value in values or ():
                if not math.isfinite(value):
                    raise ValueError(
                        f"`{key}` has the non-finite value {value}.\nUse a finite number"
                    )
                if value == 0 and key != "mean":
                    raise ValueError(
                        f"`{key}` has the value 0, which would divide by zero.\n"
                        "Use a non-zero number"
                    )
        for key, size in ("resize", self.resize), ("crop", self.crop):
            if size is None:
                continue
            min_length = min(size) if isinstance(size, tuple) else size
            if min_length < 1:
                raise ValueError(
                    f"`{key}` has a side length of {min_length} pixels.\nUse at least 1 pixel"
                )


_ThresholdField = Annotated[
    NumberField | dict[TextField, NumberField], ShapeDiscriminator(SCALAR_TAG, MAPPING_TAG)
]


@dataclass(frozen=True, kw_only=True)
class ScoreConfig:
    """The score options of a model, which are also keyword arguments of the Python calls."""

    output: OutputType | None = None
    """The type of the model's outputs. `scores` are used only for ranking, and get no log loss,
    Brier score or calibration. By default `probabilities` if all values are between 0 and 1."""
    threshold: _ThresholdField | None = None
    """The decision threshold for binary or multi-label data: one value, or `{class: value}`. A
    score at or above it is predicted positive. For logits, it is given as a probability."""
    direction: Literal["higher", "lower"] = "higher"
    """Which values of a single score column indicate the positive class. With `lower`, a score at
    or below the threshold is predicted positive."""
    missing: Literal["drop"] | None = None
    """`drop` excludes the rows with a missing score, and reports their count. By default a missing
    score is an error."""


GridValuesField = Annotated[tuple[Any, ...], Coercer(coerce_list, JSON_SCALAR_TYPES)]
_PreprocessField = Annotated[PreprocessConfig | str, ShapeDiscriminator(MAPPING_TAG, SCALAR_TAG)]
_MetaField = Annotated[dict[str, Any] | PathField, ShapeDiscriminator(MAPPING_TAG, SCALAR_TAG)]

_INPUT_KEYS = {"x", "preprocess", "depends", "batch_size", "shard_rows", "environment"}
_OUTPUT_KEYS = {"seeds", "output", "direction"}
_LOADER_KEYS = {
    "custom_objects",
    "trust",
    "precision",
    "network",
    "checkpoint_key",
    "missing_value",
}
# For each model source, the keys that it accepts among those that not every source accepts.
KEYS_BY_MODEL_SOURCE = {
    "file": _INPUT_KEYS | _OUTPUT_KEYS | _LOADER_KEYS | {"classes", "params", "head"},
    "estimator": _INPUT_KEYS | _OUTPUT_KEYS | {"params", "grid"},
    "scores": _OUTPUT_KEYS | {"classes", "order"},
    "function": _INPUT_KEYS | _OUTPUT_KEYS | {"classes", "params", "grid", "head"},
    "ensemble": set(),
}
_SOURCE_SPECIFIC_KEYS = set[str]().union(*KEYS_BY_MODEL_SOURCE.values())


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ScoreConfig):
    """A model to evaluate.

    It has exactly one source: `file`, `estimator`, `scores`, `function` or `ensemble`.
    """

    file: PathField | None = None
    """The file or directory of a trained model. A glob pattern defines a series, and `{fold}` or
    `{seed}` selects the file of each part of one model."""
    estimator: str | None = None
    """The import path or `file.py:name` of a classifier to fit on the training rows."""
    scores: ArrayField | None = None
    """Precomputed predictions. A glob pattern, `{fold}` and `{seed}` work as in `file`."""
    function: str | None = None
    """The import path or `file.py:name` of custom code that computes the scores."""
    ensemble: TextListField | None = None
    """The models whose probabilities are averaged for each row. A single model is sufficient if it
    has several seeds, or one file per fold."""
    network: str | None = None
    """The import path or `file.py:name` of the network to load the weights in `file` into."""
    params: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `estimator`, `function` or `network`."""
    grid: dict[str, GridValuesField] = field(default_factory=dict)
    """A list of values for each parameter. It defines a series with one member per combination."""
    seeds: Annotated[tuple[int, ...], Coercer(coerce_seeds, ("integer",))] | None = None
    """A list of seeds, or a count N for the seeds 0 to N-1. An estimator is fitted with each seed
    as its `random_state`. For other models, each seed replaces `{seed}`."""
    order: Literal["split", "file"] | None = None
    """The row order of `scores` that cover only the validation rows of a random split: `split` for
    the order that scikit-learn returns, or `file` for ascending row indices."""
    depends: PathOrListField | None = None
    """The other files that the model reads. Required for a `function`; use `[]` for none."""
    datasets: TextOrListField | None = None
    """The datasets to evaluate the model on. By default all."""
    x: ArrayField | None = None
    """Inputs that replace the dataset's `x` for this model, such as images of another size. They
    must have the same rows."""
    classes: TextListField | None = None
    """The classes in the order of the model's score columns. By default the dataset's order."""
    preprocess: _PreprocessField = PreprocessConfig()
    """The preprocessing of the inputs: a mapping of steps; or `file.py:name` of a function that
    converts a Pillow image to an array; or `tabular`, which imputes, encodes and scales the columns
    for an estimator."""
    checkpoint_key: TextField | None = None
    """The key of the weights in a PyTorch checkpoint, such as `state_dict_ema` or
    `state_dict.model`. Required if several different sets of weights match `network`."""
    missing_value: NumberOrNanField | None = None
    """The value that denoted a missing input in training, for XGBoost's native files, which do not
    record it. With `.nan`, no number is treated as missing."""
    head: TextField | None = None
    """The output to evaluate, if the model has several."""
    custom_objects: dict[str, str] = field(default_factory=dict)
    """Custom Keras layers by name, each as an import path or `file.py:name`."""
    trust: bool = False
    """Whether to allow a file that executes code when it is loaded."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The floating-point type in which a network computes."""
    batch_size: int | None = None
    """The number of rows in each prediction batch."""
    shard_rows: int | None = None
    """The number of rows in each prediction job."""
    resources: Annotated[dict[str, Any], Coercer(validate_resources)] = field(default_factory=dict)
    """The Snakemake resources of the model's jobs, such as `mem_mb`, `threads` and `gpu`."""
    environment: str | None = None
    """The Python environment in which the model's jobs run."""
    meta: _MetaField = field(default_factory=dict)
    """Hyperparameters and notes, as a mapping or a YAML or JSON file. They are stored and
    displayed, but do not affect the version id."""

    def __post_init__(self) -> None:
        self._check_source_keys()
        if self.file and self.params and not self.network:
            raise ValueError(
                "`params` does not apply to a `file` without a `network`, because the parameters"
                " are passed to `network`.\nRemove `params`, or set `network`"
            )
        if self.function and self.depends is None:
            raise ValueError(
                "`function` requires `depends`, because an unlisted weights file would give stale"
                " results.\nSet `depends` to the files that the function reads or imports, or write"
                " `depends: []` if there are none"
            )
        for key, row_count in ("batch_size", self.batch_size), ("shard_rows", self.shard_rows):
            if row_count is not None and row_count < 1:
                raise ValueError(
                    f"`{key}` is {row_count}; expected at least 1.\n"
                    f"Use a positive row count, or remove `{key}` for the default"
                )
        self._check_preprocess()
        if self.scores and self.scores.images:
            raise ValueError(
                "`scores` has `images`, which applies only to `x`.\n"
                "Remove `images`, and set `scores` to a file or a column"
            )
        for key, array in ("scores", self.scores), ("x", self.x):
            if array and array.bins:
                raise ValueError(
                    f"`{key}` has `bins`, which applies only to slices.\nRemove `bins`"
                )
        if self.ensemble is not None and not 0 < len(set(self.ensemble)) == len(self.ensemble):
            if not self.ensemble:
                raise ValueError("`ensemble` is empty.\nList the models whose scores it averages")
            duplicate = max(self.ensemble, key=self.ensemble.count)
            raise ValueError(
                f'`ensemble` lists a model twice: "{duplicate}".\nRemove the duplicate'
            )

    def _check_source_keys(self) -> None:
        """Raise ValueError unless the model has one source key, and only options that it accepts.

        Exactly one of `file`, `estimator`, `scores`, `function` and `ensemble` must be set. A key
        that `KEYS_BY_MODEL_SOURCE` lists only for the other four is rejected, such as `grid` with
        `file`.
        """
        keys = list_non_default_keys(self)
        source_keys = [key for key in KEYS_BY_MODEL_SOURCE if key in keys]
        if len(source_keys) != 1:
            hint = "Keep only one of these keys" if source_keys else "Add one of these keys"
            raise ValueError(
                "a model requires exactly one of `file`, `estimator`, `scores`, `function` and"
                f" `ensemble`, but this one has {_format_keys(source_keys)}.\n{hint}"
            )
        [source_key] = source_keys
        for key in keys:
            if key in _SOURCE_SPECIFIC_KEYS and key not in KEYS_BY_MODEL_SOURCE[source_key]:
                raise ValueError(
                    f"`{key}` does not apply to a model defined by `{source_key}`.\nRemove `{key}`"
                )

    def _check_preprocess(self) -> None:
        if self.preprocess == TABULAR_PREPROCESS and not self.estimator:
            raise ValueError(
                "`preprocess: tabular` is fitted on the training rows, so it is only for an"
                " estimator.\nRemove `preprocess`"
            )
        if not isinstance(self.preprocess, str):
            return
        if not re.search(f"[.:]|^{TABULAR_PREPROCESS}$", self.preprocess):
            raise ValueError(
                f"`preprocess` is {self.preprocess!r}, which is neither `tabular` nor a reference"
                " to a function.\nUse a mapping of steps such as `{divide: 255}`, `tabular`, or"
                " `file.py:name`"
            )


def _coerce_metric(value: Any) -> Any:
    """Prepare the config `value` of a custom metric for validation as a `UserMetric`.

    A callable, or a string such as `file.py:name`, becomes `{"function": value}`. A dictionary with
    the key `depends` is copied, with that key's value converted to a list of paths. Any other
    `value` is returned unchanged.
    """
    if isinstance(value, dict) and "depends" in value:
        return value | {"depends": list(map(coerce_path, coerce_list(value["depends"])))}
    return {"function": value} if isinstance(value, str) or callable(value) else value


UserMetricsField = dict[str, Annotated[UserMetric, Coercer(_coerce_metric, ("string",))]]


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(Settings):
    """The settings for metrics and confidence intervals, and for comparing and selecting models."""

    metrics: UserMetricsField = field(default_factory=dict, hash=False)
    """Custom metrics by name, each as `file.py:name` or as a mapping."""
    baseline: TextField | None = None
    """The model that every other model is compared with. By default all pairs are compared, or
    with more than ten models, each model with the best."""
    rank_by: str = "roc_auc"
    """The metric by which models are ranked and the best is selected. The report shows it first."""
    choose_on: TextField | None = None
    """The dataset on which thresholds and the best member of each series are selected. They are
    then applied to all other datasets."""


@dataclass(frozen=True, kw_only=True)
class KeywordConfig(LabelConfig, ScoreConfig, Settings):
    """The keyword arguments of the Python calls, other than arrays."""

    metrics: UserMetricsField = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class GateConfig:
    """A condition on one metric: `at_least`, `at_most`, or `against` with a `margin`.

    If it fails, the run exits with status 1.
    """

    metric: str
    """The name of a built-in metric, or of one in `evaluation.metrics`."""
    model: TextField | None = None
    """The model or series that the gate applies to. By default every model."""
    dataset: TextField | None = None
    """The dataset that the gate applies to. By default every dataset."""
    average: Average | None = None
    """The average over classes to test, instead of the headline value."""
    class_: TextField | None = None
    """The class to test, instead of the headline value."""
    slice: str | None = None
    """The slice to test, as `name=value`."""
    at_least: NumberField | None = None
    """The gate passes if the lower confidence bound is at least this value."""
    at_most: NumberField | None = None
    """The gate passes if the upper confidence bound is at most this value."""
    against: Literal["baseline", "best"] | None = None
    """The reference of a regression test: `evaluation.baseline`, or the model's best earlier
    version."""
    margin: NumberField | None = None
    """The amount by which the metric may be worse than the reference. Required with `against`."""
    inconclusive: Literal["pass", "stop"] | None = None
    """The action when the confidence interval contains the limit. By default an `at_least` or
    `at_most` gate stops the run, and an `against` gate passes with a warning unless the observed
    regression is large."""
    at: OperatingPoint | None = None
    """The operating point for a metric that depends on a threshold, such as
    `{specificity: 0.99}`."""
    allow: TextOrListField = ()
    """The findings that this gate ignores: `group-leak`, `label-leak`, `label-leak:COLUMN`,
    `unknown-labels` and `missing-scores`."""

    def __post_init__(self) -> None:
        criteria = {"at_least": self.at_least, "at_most": self.at_most, "against": self.against}
        criterion_keys = [key for key, value in criteria.items() if value is not None]
        if len(criterion_keys) != 1:
            hint = "Write one gate per condition" if criterion_keys else "Add one of these keys"
            raise ValueError(
                "a gate requires exactly one of `at_least`, `at_most` and `against`, but this one"
                f" has {_format_keys(criterion_keys)}.\n{hint}"
            )
        self._check_margin()
        if self.average and self.class_:
            raise ValueError("`average` and `class` are both set.\nKeep only one of them")
        for finding in self.allow:
            if finding not in ALLOWABLE_FINDINGS and not finding.startswith("label-leak:"):
                raise ValueError(
                    f"`allow` has {finding!r}, which is not a finding that a gate can ignore.\n"
                    f"Use {_format_keys(list(ALLOWABLE_FINDINGS))} or `label-leak:COLUMN`"
                )

    def _check_margin(self) -> None:
        if self.against is None:
            if self.margin is not None:
                raise ValueError(
                    "`margin` requires `against`, because a margin is the acceptable regression"
                    " from a reference.\nRemove `margin` from an `at_least` or `at_most` gate"
                )
        elif self.margin is None or not self.margin >= 0:
            actual = "missing" if self.margin is None else self.margin
            raise ValueError(
                f"`against` requires a margin of 0 or more, but `margin` is {actual}.\n"
                "Set `margin` to the acceptable regression, such as `margin: 0.01`"
            )


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """The options of the HTML report."""

    examples: int = 0
    """The number of each model's most confident misclassifications to show as images. It is 0 by
    default, because these images put input data into a file that is often shared."""

    def __post_init__(self) -> None:
        if not 0 <= self.examples <= MAX_EXAMPLES:
            raise ValueError(
                f"`examples` is {self.examples}; expected 0 to {MAX_EXAMPLES}.\n"
                "Set `examples` to the number of images to show for each model"
            )


@dataclass(frozen=True, kw_only=True)
class TrackingConfig:
    """The experiment trackers to which versions are exported."""

    mlflow: str | None = None
    """The URI of an MLflow tracking store. Each stored version is logged to it once."""


@dataclass(frozen=True, kw_only=True)
class StoreConfig:
    """The keys that the commands on stored results need. They are valid without the input files."""

    results: DirectoryField = Path("results")
    """The directory in which results are stored."""
    gates: tuple[GateConfig, ...] = ()
    """Conditions on metrics. If one fails, the run exits with status 1."""


@dataclass(frozen=True, kw_only=True)
class Config(StoreConfig):
    """The top-level keys of `config.yaml`."""

    datasets: Annotated[dict[NameField, DatasetConfig], Coercer(validate_entry_count)]
    """The datasets, by name."""
    models: Annotated[dict[NameField, ModelConfig], Coercer(validate_entry_count)]
    """The models, by name."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """The settings for metrics, confidence intervals and model comparison."""
    report: ReportConfig = ReportConfig()
    """The options of the HTML report."""
    tracking: TrackingConfig = TrackingConfig()
    """The experiment trackers to which versions are exported."""

    def get_dataset_names(self, model: ModelConfig) -> tuple[str, ...]:
        """Return the names of the datasets on which `model` is evaluated."""
        return tuple(self.datasets) if model.datasets is None else model.datasets
