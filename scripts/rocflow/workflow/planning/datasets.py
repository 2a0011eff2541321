"""Reads each dataset once while planning, hashes its content, and caches it for the jobs."""

import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rocflow.cache import read_cache_file
from rocflow.config.schema import ArrayConfig, DatasetConfig, ModelConfig
from rocflow.data.dataset_reader import read_dataset
from rocflow.data.dataset_sources import list_dataset_files
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.data.model_scores import open_inputs
from rocflow.hashing import hash_json
from rocflow.io.files import check_input_file
from rocflow.io.rows import RowSource
from rocflow.records import PartId
from rocflow.workflow.execution.task_cache import get_cache_path, save_pickle
from rocflow.workflow.planning.cache_keys import (
    compute_dataset_key,
    hash_row_indices,
    hash_training_targets,
)
from rocflow.workflow.planning.fingerprints import InputFiles, verify_unchanged


@dataclass(frozen=True, kw_only=True)
class FoldDigests:
    """The digests and row counts of the validation rows and training rows of one fold."""

    validation_indices_digest: str
    validation_row_count: int
    train_indices_digest: str
    train_row_count: int
    train_targets_digest: str  # of everything that a fit reads, except x


class PlannedDataset:
    """A loaded dataset with the digests of its content, from which cache keys are computed."""

    def __init__(self, name: str, config: DatasetConfig, input_files: InputFiles) -> None:
        self.name = name
        self.config = config
        self.input_files = input_files
        configured_paths = list(list_dataset_files(config).values())
        # `read_dataset` reports the files that are missing.
        self.paths = [path for path in configured_paths if path.is_file()]
        for path in self.paths:
            check_input_file(path)
        input_files.add_paths(self.paths)
        file_digests = [input_files.digests.get(path) for path in configured_paths]
        key = compute_dataset_key(name, config, file_digests)
        self.cache_path = get_cache_path("data", key, ".pkl")
        self.data = self._load_or_read()
        self._fold_digests: dict[PartId | None, FoldDigests] = {}
        self._model_inputs: dict[ArrayConfig, RowSource] = {}
        self._x_digests: dict[int, str] = {}  # by the id() of a row source

    def _load_or_read(self) -> LoadedDataset:
        """Load the dataset from the cache, or else read it from its files and cache it."""
        cached_data: LoadedDataset | None = read_cache_file(self.cache_path, pickle.load)
        if cached_data is not None:
            return cached_data
        with verify_unchanged({path: self.input_files.fingerprints[path] for path in self.paths}):
            data = read_dataset(self.name, self.config)
        data.digests  # noqa: B018 (computes the cached property, so that the pickle contains it)
        save_pickle(self.cache_path, data)
        return data

    @property
    def fold_names(self) -> list[str]:
        """The distinct names of the dataset's cross-validation folds, or [] if it has no folds.

        With repeated cross-validation, each name is listed only once.
        """
        names = (fold_id.fold for fold_id in self.data.folds if fold_id.fold is not None)
        return list(dict.fromkeys(names))

    def hash_fold(self, fold_id: PartId | None) -> FoldDigests:
        """Return the digests and counts of the validation and training rows of the fold `fold_id`.

        If `fold_id` is None, describe a fit that trains on all rows. The result is memoised.
        """
        if fold_id not in self._fold_digests:
            split = self.data.get_split(fold_id) if fold_id else self.data.get_full_split()
            train_indices_digest = hash_row_indices(split.train_indices)
            self._fold_digests[fold_id] = FoldDigests(
                validation_indices_digest=hash_row_indices(split.validation_indices),
                validation_row_count=len(split.validation_indices),
                train_indices_digest=train_indices_digest,
                train_row_count=0 if split.train_indices is None else len(split.train_indices),
                train_targets_digest=hash_training_targets(
                    split, train_indices_digest, self.config
                ),
            )
        return self._fold_digests[fold_id]

    @cached_property
    def split_digest(self) -> str:
        """A hash of the dataset's `x`, any separate training `x`, the row ids and the groups.

        The hash also covers the indices of each fold's validation rows and training rows.
        """
        data = self.data
        folds = [self.hash_fold(fold_id) for fold_id in data.folds]
        return hash_json(
            [
                self.hash_inputs(data.x),
                self.hash_inputs(data.train_x),
                [(fold.validation_indices_digest, fold.train_indices_digest) for fold in folds],
                [data.digests.get(role) for role in ("id", "groups")],
            ]
        )

    def open_model_x(self, model_name: str, model: ModelConfig) -> RowSource | None:
        """Open and return the inputs that `model.x` configures, and memoise them.

        Returns None if `model.x` is unset; the caller must then use the dataset's `x`. `model_name`
        is used in error messages.
        """
        if model.x is None:
            return None
        if model.x not in self._model_inputs:
            self._model_inputs[model.x] = open_inputs(model, self.data, model_name)
        return self._model_inputs[model.x]

    def hash_inputs(self, x: RowSource | None) -> str | None:
        """Return a digest of the content of the model inputs `x`, or None if `x` is None.

        The first call for each `x` adds `x.files` to `input_files`, and memoises the digest.
        """
        if x is None:
            return None
        if id(x) not in self._x_digests:
            self.input_files.add_paths(x.files)
            self._x_digests[id(x)] = x.compute_digest(self.input_files.digests)
        return self._x_digests[id(x)]


def load_cached_dataset(path: Path) -> LoadedDataset:
    """Unpickle the dataset that the planner cached at `path`."""
    with path.open("rb") as file:
        data: LoadedDataset = pickle.load(file)
    return data
