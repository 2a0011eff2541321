"""Construction of a dataset and a model's parts from in-memory arrays, for the Python API."""

from collections.abc import Mapping, Sequence

from rocflow.config.schema import LabelConfig, ScoreConfig
from rocflow.data.aggregation import aggregate_groups
from rocflow.data.alignment import RowIndex
from rocflow.data.column_values import convert_to_floats
from rocflow.data.dataset_builder import create_dataset, finalize_dataset
from rocflow.data.labels import LabelOptions
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.data.parts import build_parts
from rocflow.data.row_selection import take_rows
from rocflow.data.score_columns import RawScores, ScoreOptions, infer_column_metadata
from rocflow.data.splits import split_by_fold_arrays
from rocflow.io.array import InputArray
from rocflow.records import Finding, Part, PartId


def build_dataset_from_arrays(
    y: InputArray,
    keys: LabelConfig,
    *,
    groups: InputArray | None = None,
    weights: InputArray | None = None,
    slices: Mapping[str, InputArray] | None = None,
    folds: Sequence[InputArray] = (),
) -> LoadedDataset:
    """Validate the labels `y` and the arrays that are aligned with them, and return the dataset.

    `keys` holds the label settings, such as `classes` and `positive`. `slices` maps each slice
    variable's name to its value in each row. `folds` has one array for each repetition of a
    cross-validation, with each row's fold. If `folds` is empty, every row is a validation row.
    Raises InputError for an invalid array.
    """
    data = create_dataset(RowIndex.from_array(y), y, LabelOptions.from_config(None, keys), groups)
    if folds:
        data = split_by_fold_arrays(data, folds)
    unbinned_slices = {name: (array, None) for name, array in (slices or {}).items()}
    return finalize_dataset(data, weights, unbinned_slices)


def build_parts_from_arrays(
    data: LoadedDataset, subject: str, scores: Mapping[PartId, InputArray], keys: ScoreConfig
) -> tuple[list[Part], list[Finding]]:
    """Split one model's `scores` by the folds of `data`, and return the parts and the findings.

    Each key of `scores` is a `PartId` that has a cross-validation repeat and a seed but no fold,
    and each value has scores for all rows of `data`. `keys` holds the score settings, such as
    `output` and `threshold`. If the dataset's `aggregate` setting is used, the parts have one row
    per group. The findings are those of `data`, followed by those on excluded rows.

    Raises InputError for invalid scores. `subject` is the model's name in error messages.
    """
    options = ScoreOptions(subject, keys)
    raw_scores = []
    for part_id, array in scores.items():
        columns = infer_column_metadata(array, data.labels, options)
        values = convert_to_floats(array)
        for fold in data.folds:
            if fold.repeat == part_id.repeat:
                fold_scores = take_rows(values, data.get_validation_indices(fold))
                raw_scores.append(RawScores(fold._replace(seed=part_id.seed), fold_scores, columns))
    parts, findings = build_parts(data, raw_scores, options)
    return aggregate_groups(parts, data), [*data.findings, *findings]
