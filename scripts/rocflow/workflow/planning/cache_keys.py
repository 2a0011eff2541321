"""Computes every cache key, and the inputs that are hashed into a version id.

A task runs only if no output exists under its key, so a step runs again when one of these changes:

- reading a dataset: its config and files, rocflow's source, NumPy, pyarrow or scikit-learn.
- `duplicates`: x, the split, ids, groups, or rocflow's source.
- `fit`: the model identity, or the training x, rows, labels, groups and classes.
- `convert`: the model identity, x, or `batch_size`.
- `predict`: the model identity (for an estimator, its fit key), x, the validation rows, or the
  number of classes. Scores in a stored version count as an output.
- `evaluate`: any of the version inputs, which are data, split, model, settings, library and
  rocflow's source. The manifest records them, and `rocflow diff` shows those that differ.

The model identity is its files' digests, its settings, library versions and seed, and `REVISION`.
File paths and dates are in no task's key. A task also runs if `-F` or `-R` forces it, or while a
mismatch marker (see `specs.py`) records that recomputed values differed from the stored ones.

Manifests store these keys, so a change to any hashed string or to the order or nesting of the
hashed values makes users refit their models, and adds a version to their history.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rocflow.config.schema import (
    ArrayConfig,
    ColumnOrFile,
    DatasetConfig,
    EvaluationConfig,
    ModelConfig,
    list_non_default_keys,
)
from rocflow.data.loaded_dataset import Split
from rocflow.hashing import hash_arrays, hash_json, hash_package_source
from rocflow.io.rows import RowSource
from rocflow.models import registry
from rocflow.models.distributions import get_installed_versions
from rocflow.records import IntArray, PartId
from rocflow.store.manifest import VersionInputs
from rocflow.workflow.planning.dependencies import DEPENDS_ROLE_PREFIX, Dependencies
from rocflow.workflow.planning.fingerprints import list_directory_tree
from rocflow.workflow.planning.series import Variant
from rocflow.workflow.planning.specs import EvaluationSpec

if TYPE_CHECKING:
    from rocflow.workflow.planning.datasets import PlannedDataset

# The JSON values that identify a model's predictions, whatever rows it is applied to.
ModelIdentity = list[Any]


def hash_row_indices(row_indices: IntArray | None) -> str:
    """Hash `row_indices` independently of their integer dtype. Return "" for None."""
    if row_indices is None:
        return ""
    return hash_arrays(row_indices.astype(np.int64, copy=False))


def hash_training_targets(split: Split, train_indices_digest: str, config: DatasetConfig) -> str:
    """Hash the training row indices, groups and labels of `split`, for the cache key of a fit.

    `train_indices_digest` is the result of `hash_row_indices(split.train_indices)`. If `split` has
    training labels, the hash also covers the class names and the positive class, `config.positive`.
    The model inputs `x` are not covered.
    """
    components: list[Any] = [train_indices_digest, hash_row_indices(split.train_groups)]
    labels = split.train_labels
    if labels:
        masks = [] if labels.known_mask is None else [labels.known_mask]
        components += [
            hash_arrays(labels.codes, *masks),
            labels.classes,
            repr(labels.typed_values),
            split.labels.classes,
            config.positive,
        ]
    return hash_json(components)


def compute_dataset_key(
    name: str, config: DatasetConfig, file_digests: Sequence[str | None]
) -> str:
    """Return the cache key under which the parsed dataset `name` is stored.

    `file_digests` has the SHA-256 of each file that `config` names, or None for a missing file. The
    key covers `name`, `config`, those digests, the file names in each image directory that is
    scanned, rocflow's source code, and the installed releases of scikit-learn, NumPy and pyarrow.
    """
    image_listings = [
        list_directory_tree(array.images)
        for array in config.get_arrays().values()
        if array.images and not array.column
    ]
    library_versions = get_installed_versions(["scikit-learn", "numpy", "pyarrow"])
    return hash_json(
        [name, repr(config), file_digests, image_listings, library_versions, hash_package_source()]
    )


def compute_duplicates_key(
    dataset: PlannedDataset, model_x: RowSource | None, choice_dataset: PlannedDataset | None
) -> str:
    """Return the cache key of the search for duplicate rows in `dataset`.

    `model_x` is a model's own `x` if the search reads that array, and otherwise None. The key
    covers `dataset.split_digest`, the content of `model_x` and rocflow's source code.
    `choice_dataset` is the dataset that `evaluation.choose_on` names, or None if `dataset` is not
    compared with that dataset. For a comparison, the key also covers the arrays of both datasets.
    """
    components: list[Any] = [
        dataset.split_digest,
        dataset.hash_inputs(model_x),
        hash_package_source(),
    ]
    if choice_dataset:
        components += [
            choice_dataset.name,
            choice_dataset.split_digest,
            choice_dataset.data.digests,
            dataset.data.digests,
        ]
    return hash_json(components)


def describe_model(dependencies: Dependencies, file_digests: Mapping[Path, str]) -> dict[str, Any]:
    """Return one dict with a model's `dependencies.settings` and the digest of each of its files.

    The dict becomes part of the version inputs. `file_digests` supplies the SHA-256 of each path in
    `dependencies.files`. The digest of the entry "file" keeps the key "file". The digest of any
    other entry, such as "depends/0", gets a key such as "file of depends/0".
    """
    description = {}
    for role, path in dependencies.files.items():
        key = role if role == "file" else f"file of {role}"
        description[key] = file_digests[path]
    return description | dependencies.settings


def build_model_identity(
    description: Mapping[str, Any], dependencies: Dependencies, seed: int | None
) -> ModelIdentity:
    """Return a JSON-serialisable list that identifies a model in cache keys.

    The list has `description` (the result of `describe_model`), `dependencies.library_versions`,
    `seed` and `registry.REVISION`. `seed` is an estimator's configured random seed, or None. For a
    model with precomputed `scores`, use `build_scores_identity` instead.
    """
    return [description, dependencies.library_versions, seed, registry.REVISION]


def build_scores_identity(
    description: Mapping[str, Any], variant: Variant, dataset: PlannedDataset
) -> ModelIdentity:
    """Return a JSON-serialisable list identifying a model with precomputed `scores` in cache keys.

    `description` contains the digest of the scores. The list also has the non-default `order`,
    `classes` and `missing` settings of `variant.model`, the digests of the arrays of `dataset`,
    `variant.fold`, and a hash of rocflow's source code.
    """
    options = select_non_default(variant.model, "order", "classes", "missing")
    # The alignment of the file's rows and columns depends on the entire dataset.
    return [description, options, dataset.data.digests, variant.fold, hash_package_source()]


def compute_fit_key(
    identity: ModelIdentity, dataset: PlannedDataset, x: RowSource | None, fold_id: PartId | None
) -> str:
    """Return the cache key of fitting an estimator on the training rows of the fold `fold_id`.

    `identity` is the estimator's list from `build_model_identity`, and `x` has the training inputs.
    If `fold_id` is None, the fit uses all rows of `dataset`.
    """
    targets_digest = dataset.hash_fold(fold_id).train_targets_digest
    return hash_json([identity, dataset.hash_inputs(x), targets_digest])


def compute_conversion_key(
    identity: ModelIdentity, dataset: PlannedDataset, x: RowSource | None, batch_size: int | None
) -> str:
    """Return the cache key of converting a neural network to the OpenVINO format.

    `identity` is the network's list from `build_model_identity`. The key also covers the content of
    the model inputs `x`, which `dataset` hashes, and the model's `batch_size` (None if unset).
    """
    return hash_json([identity, dataset.hash_inputs(x), batch_size])


def compute_part_key(
    identity: ModelIdentity, dataset: PlannedDataset, x: RowSource | None, fold_id: PartId
) -> str:
    """Return the cache key of one trained model's scores for the validation rows of `fold_id`.

    `identity` is the list that identifies the trained model. `x` has the model inputs, or is None
    for precomputed scores. The key also covers the number of classes in `dataset`, and whether the
    labels are multilabel.
    """
    labels = dataset.data.labels
    indices_digest = dataset.hash_fold(fold_id).validation_indices_digest
    return hash_json(
        [identity, dataset.hash_inputs(x), indices_digest, len(labels.classes), labels.codes.ndim]
    )


def compute_shard_key(part_key: str, row_range: slice) -> str:
    """Return the cache key of the scores of one shard.

    `part_key` is the result of `compute_part_key`, and `row_range` is the shard's range of
    positions within the validation rows of that part.
    """
    return hash_json([part_key, row_range.start, row_range.stop])


def build_version_inputs(
    spec: EvaluationSpec,
    dataset: PlannedDataset,
    choice_dataset: PlannedDataset | None,
    evaluation: EvaluationConfig,
    metrics: Mapping[str, Dependencies],
) -> VersionInputs:
    """Return the JSON values that are hashed into the version id of `spec` on `dataset`.

    The result has the keys "data", "split", "model", "settings", "rocflow" and "library", as the
    manifest stores them. `choice_dataset` is the dataset that `evaluation.choose_on` names, or None
    if that setting is unset or names `dataset`. `metrics` maps the name of each user-defined metric
    to the metric's files and libraries.
    """
    model = spec.member.model
    data_inputs = _describe_data(dataset, spec.member.config_name, model)
    settings: dict[str, Any] = {"dataset": spec.dataset, "model": spec.name}
    settings |= select_non_default(
        dataset.config, "classes", "positive", "multilabel", "unknown", "aggregate"
    )
    settings |= select_non_default(model, "output", "threshold", "direction", "missing")
    settings |= evaluation.to_json()
    metric_libraries: dict[str, str] = {}
    for name, metric in metrics.items():
        settings[f"metric {name}"] = _hash_metric(metric, dataset.input_files.digests)
        metric_libraries |= metric.library_versions
    if spec.missing_choice_dataset:
        settings["not chosen on"] = spec.missing_choice_dataset
    if spec.choice and choice_dataset:
        settings["chosen"] = asdict(spec.choice)
        data_inputs["chosen on"] = hash_json(
            [choice_dataset.split_digest, choice_dataset.data.digests["y"]]
        )
    model_libraries = merge_part_records(
        {part.id: part.dependencies.library_versions for part in spec.parts}
    )
    inputs = {
        "data": data_inputs,
        "split": _describe_split(dataset),
        "model": _describe_parts(spec),
        "settings": settings,
        "rocflow": {"predicting": registry.REVISION, "code": hash_package_source()},
        "library": model_libraries | dict(sorted(metric_libraries.items())),
    }
    # The round trip gives the types that a stored manifest has, such as lists for tuples.
    normalized_inputs: VersionInputs = json.loads(json.dumps(inputs))
    return normalized_inputs


def _hash_metric(metric: Dependencies, file_digests: Mapping[Path, str]) -> str:
    """Hash a user-defined metric's function name, source files, and files listed under `depends`.

    `file_digests` supplies the SHA-256 of each path in `metric.files`.
    """
    code_digests = []
    depends_digests = []
    for role, path in metric.files.items():
        if role.startswith(DEPENDS_ROLE_PREFIX):
            depends_digests.append((role, file_digests[path]))
        else:
            code_digests.append(file_digests[path])
    return hash_json([metric.settings["function"], code_digests, *depends_digests])


def merge_part_records(records: Mapping[PartId, Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the per-part dicts in `records` into one dict.

    A key with the same value in every part keeps that value. Any other key maps to a dict of its
    values by part name, such as "fold=0 seed=1", with None for a part that lacks the key.
    """
    merged = {}
    for key in dict.fromkeys(key for record in records.values() for key in record):
        values_by_part = {
            " ".join(part_id.slice_names): record.get(key) for part_id, record in records.items()
        }
        first_value, *other_values = values_by_part.values()
        if all(value == first_value for value in other_values):
            merged[key] = first_value
        else:
            merged[key] = values_by_part
    return merged


def select_non_default(section: Any, *keys: str) -> dict[str, Any]:
    """Return a dict of each field named in `keys` whose value in `section` is not the default.

    `section` is a dataclass of the config, such as a `ModelConfig`.
    """
    non_default_keys = list_non_default_keys(section)
    return {key: getattr(section, key) for key in keys if key in non_default_keys}


def describe_array(
    array: ArrayConfig | None, dataset: PlannedDataset, values_digest: str | None
) -> dict[str, Any]:
    """Return the dict that represents `array` in the version inputs, with a digest under "sha256".

    For a NumPy file, the digest is that of the whole file, and the dict also has any non-default
    `key` and `bins` settings. For any other array, or if `array` is None, the digest is
    `values_digest`. That argument is a hash of only the array's values, so that the unused columns
    of a table do not affect the version id.
    """
    if array and array.file and is_numpy_file(array) and not dataset.data.is_table_column(array):
        file_digest = dataset.input_files.digests[array.file]
        return {"sha256": file_digest, **select_non_default(array, "key", "bins")}
    return {"sha256": values_digest}


def is_numpy_file(array: ArrayConfig) -> bool:
    """Return whether `array` is read from a .npy or .npz file."""
    return array.file is not None and array.file.suffix.lower() in (".npy", ".npz")


def _describe_data(dataset: PlannedDataset, model_name: str, model: ModelConfig) -> dict[str, Any]:
    """Return the "data" entry of the version inputs, which has a `describe_array` dict per array.

    The arrays are those of `dataset`, such as `x`, `y` and the slice variables. If `model` sets its
    own `x`, that array is included as "own x". `model_name` is used in error messages.
    """
    data = dataset.data
    arrays = dataset.config.get_arrays()
    if model.x:
        arrays = arrays | {"own x": model.x}
    row_sources = {
        "x": data.x,
        "split.train.x": data.train_x,
        "own x": dataset.open_model_x(model_name, model),
    }
    digests = {key: dataset.hash_inputs(x) for key, x in row_sources.items() if x} | data.digests
    description = {
        _to_stored_role(key): describe_array(arrays.get(key), dataset, digests[key])
        for key in sorted(digests.keys() - {"split"})
    }
    if "train groups" in description:  # the names of those groups determine a finding
        messages = [finding.message for finding in data.findings]
        description["train groups"]["findings"] = hash_json(messages)
    return description


def _to_stored_role(config_key: str) -> str:
    """Convert an array's config key to its name in the manifest.

    For example, "slices.site" becomes "slice site", and "split.train.x" becomes "train x".
    """
    if config_key.startswith("slices."):
        return config_key.replace("slices.", "slice ", 1)
    return config_key.replace("split.train.", "train ")


def _describe_split(dataset: PlannedDataset) -> dict[str, Any]:
    """Return the "split" entry of the version inputs for `dataset`.

    The dict has the non-default settings under `split`, with each file path replaced by a column
    name or a fixed string. The dict also has the dataset's `where` filter, if set, and a digest of
    the rows that the split selected, under the key "picked".
    """
    split_config = dataset.config.split
    description = {}
    for key in list_non_default_keys(split_config):
        field_name = f"{key}_" if key in ("is", "from") else key
        value = getattr(split_config, field_name)
        if isinstance(value, ColumnOrFile) and dataset.data.is_table_column(value):
            value = value.name
        elif isinstance(value, ArrayConfig):  # "picked" covers its content, and its path is ignored
            value = value.column or "a file"
        description[key] = "files" if value is split_config.separate_training_data else value
    description |= select_non_default(dataset.config, "where")
    description["picked"] = dataset.data.digests["split"]
    return description


def _describe_parts(spec: EvaluationSpec) -> dict[str, Any]:
    """Return the "model" entry of the version inputs, merged over the parts of `spec`.

    The dict has the model's file digests, settings, seeds and `{fold}` values. For an estimator
    that was fitted on the `choose_on` dataset, the dict also has a hash of the fits' cache keys.
    For an ensemble, the dict has a hash of each model in the ensemble.
    """
    model = spec.member.model
    description = merge_part_records({part.id: part.description for part in spec.parts})
    description |= select_non_default(model, "order", "classes")
    if spec.seeds:
        description["seeds"] = spec.seeds
    model_folds = [part.model_fold for part in spec.parts if part.model_fold and not part.id.fold]
    if model_folds:
        description["fold models"] = list(dict.fromkeys(model_folds))
    if model.estimator and spec.choice:  # it was fitted on another dataset
        fit_keys = [part.build.key if part.build else None for part in spec.parts]
        description["fit"] = hash_json(fit_keys)
    for member_spec in spec.ensemble:
        inputs = {name: member_spec.version_inputs[name] for name in ("data", "model", "library")}
        options = select_non_default(member_spec.member.model, "output", "direction", "missing")
        description["kind"] = "ensemble"
        description[f"member {member_spec.name}"] = hash_json([inputs, options])
    return description
