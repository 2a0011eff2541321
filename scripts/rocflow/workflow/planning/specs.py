"""The records that specify each model on each dataset: its parts, shards, fits and cache paths."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rocflow.config.schema import ModelConfig
from rocflow.io.rows import RowSource
from rocflow.models.distributions import PYTHON_VERSION
from rocflow.records import PartId
from rocflow.store.manifest import VersionInputs, compute_version_id
from rocflow.workflow.execution.task_cache import ARTIFACT_FORMAT, get_cache_path
from rocflow.workflow.planning.dependencies import Dependencies
from rocflow.workflow.planning.series import Member

# Keep this name, because the markers that an earlier release wrote must still be honoured.
_MISMATCH_NAMESPACE = "disputes"


@dataclass(frozen=True, kw_only=True)
class PartSize:
    """The dimensions of a part, from which its shards and resources are estimated."""

    row_count: int
    class_count: int
    row_value_count: int = 0
    row_size_bytes: int = 0
    train_row_count: int = 0


@dataclass(frozen=True, kw_only=True)
class BuildSpec:
    """The fit of an estimator or the conversion of a network, which builds a model artifact."""

    step: Literal["fit", "convert"]
    key: str
    dataset: str  # with `choose_on`, a fit uses another dataset than the evaluation does
    fold_id: PartId | None  # None for a fit on all rows
    model_x: RowSource | None  # the model's own `x`
    python_version: str = PYTHON_VERSION  # a pickled lambda is bytecode of one Python version

    @property
    def artifact_path(self) -> Path:
        """The cache file of the fitted or converted model."""
        suffix = f".v{ARTIFACT_FORMAT}.py{self.python_version}.model"
        return get_cache_path(self.step, self.key, suffix)

    @property
    def metadata_path(self) -> Path:
        """The JSON cache file with the `PredictionMetadata` of the fit or conversion."""
        return get_cache_path(self.step, self.key, ".json")

    @property
    def output_paths(self) -> list[Path]:
        """The cache files of the fit or conversion: `artifact_path` and `metadata_path`."""
        return [self.artifact_path, self.metadata_path]


@dataclass(frozen=True)
class Shard:
    """A contiguous range of a part's validation rows, which one task scores."""

    key: str
    row_range: slice

    @property
    def scores_path(self) -> Path:
        """The .npy cache file with the shard's scores."""
        return get_cache_path("predict", self.key, ".npy")

    @property
    def metadata_path(self) -> Path:
        """The JSON cache file with the shard's `PredictionMetadata`."""
        return get_cache_path("predict", self.key, ".json")

    @property
    def output_paths(self) -> list[Path]:
        """The cache files that scoring the shard writes: `scores_path` and `metadata_path`."""
        return [self.scores_path, self.metadata_path]


@dataclass(frozen=True, kw_only=True)
class PartSpec:
    """The inputs and cache keys for scoring one fold's validation rows with one trained model."""

    id: PartId
    model: ModelConfig  # with {fold} and {seed} filled in
    seed: int | None  # an estimator's random_state
    model_fold: str | None  # the value of its {fold}, which `id` lacks if the dataset has no folds
    dependencies: Dependencies
    model_x: RowSource | None  # the model's own `x`
    description: dict[str, Any]  # the digests of its files or scores, by role, and its settings
    validation_indices_digest: str
    size: PartSize
    key: str  # covers everything that determines its scores
    build: BuildSpec | None
    shards: tuple[Shard, ...]

    @property
    def fold_id(self) -> PartId:
        """The id of the part's dataset fold, which is `id` with the seed set to None."""
        return self.id._replace(seed=None)

    @property
    def is_per_fold_file(self) -> bool:
        """Whether the dataset has folds, and the model's config uses the placeholder `{fold}`.

        Such a model typically has a separate model file or scores file for each fold.
        """
        return self.model_fold is not None and self.id.fold is not None

    @property
    def is_fold_fit(self) -> bool:
        """Whether this part's model is an estimator that is fitted for one cross-validation fold.

        The fitted estimator is not needed after that fold's validation rows have been scored.
        """
        if self.build is None or self.build.fold_id is None:
            return False
        return self.build.fold_id.fold is not None

    @property
    def shard_paths(self) -> list[Path]:
        """The cache files with the scores and metadata of all of the part's shards."""
        return [path for shard in self.shards for path in shard.output_paths]

    @property
    def score_mismatch_marker(self) -> Path:
        """The path of the marker file that records a mismatch between recomputed and stored scores.

        While the file exists, each run recomputes this part's scores and compares them again.
        """
        return get_cache_path(_MISMATCH_NAMESPACE, self.key, "")


@dataclass(frozen=True, kw_only=True)
class DuplicateSearchSpec:
    """The search of one dataset's inputs for duplicate rows, which its models share."""

    key: str
    model_x: RowSource | None  # a model's own `x`, if the dataset has none
    choice_dataset: str | None  # the dataset of `choose_on`, with which it should share no row
    row_count: int
    row_size_bytes: int

    @property
    def output_path(self) -> Path:
        """The cache file with the pickled `DuplicateSearchResult` of this search."""
        return get_cache_path("duplicates", self.key, ".pkl")


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The member and thresholds that were selected on the dataset that `choose_on` names.

    The field names are stored in the version inputs, so they must not change.
    """

    dataset: str
    member: str | None  # the best member's name; None if the model is not a series
    thresholds: tuple[tuple[str, str, float], ...] = ()  # rule, class and threshold of each point
    threshold: tuple[tuple[str, float], ...] = ()  # by class, for a model that configures none


@dataclass(frozen=True, kw_only=True)
class EvaluationSpec:
    """The specification ("spec") of evaluating one model on one dataset to give a version."""

    dataset: str
    member: Member
    parts: tuple[PartSpec, ...] = ()
    ensemble: tuple[EvaluationSpec, ...] = ()
    choice: Choice | None = None
    missing_choice_dataset: str | None = None  # the `choose_on` dataset, if it lacks this model
    duplicate_search: DuplicateSearchSpec | None = None
    version_inputs: VersionInputs = field(default_factory=dict)
    input_paths: tuple[Path, ...] = ()  # the files that the manifest lists
    metadata: Mapping[str, Any] = field(default_factory=dict)  # the model's `meta`
    error: str | None = None  # why it cannot be evaluated, if that does not stop other models

    @property
    def name(self) -> str:
        """The name of the evaluated model or series member."""
        return self.member.name

    @property
    def label(self) -> str:
        """The string "dataset/name", which is unique within a plan."""
        return f"{self.dataset}/{self.name}"

    @property
    def seeds(self) -> list[str]:
        """The distinct seeds in `parts`, in order of appearance, or [] if the model has none."""
        return list(dict.fromkeys(part.id.seed for part in self.parts if part.id.seed))

    @property
    def version_id(self) -> str:
        """The id of the resulting version, which is a hash of `version_inputs`."""
        return compute_version_id(self.version_inputs)

    @property
    def alias_path(self) -> Path:
        """The path of the cache file that holds the id of an equivalent stored version, if any.

        An equivalent version has the same inputs and results, but was stored by a different rocflow
        release. That version is used in place of `version_id`.
        """
        return get_cache_path("aliases", self.version_id, ".txt")

    @property
    def metric_mismatch_marker(self) -> Path:
        """The path of the marker file that records a mismatch in a user-defined metric.

        The file is created when a recomputed value of such a metric differs from the stored value.
        """
        return get_cache_path(_MISMATCH_NAMESPACE, self.version_id, ".metrics")

    @property
    def has_mismatch(self) -> bool:
        """Whether a marker file records that recomputed scores or metrics differed.

        The markers are `metric_mismatch_marker` and each part's `score_mismatch_marker`. Each
        records a difference from the stored values.
        """
        if self.metric_mismatch_marker.exists():
            return True
        return any(part.score_mismatch_marker.exists() for part in self.list_leaf_parts())

    def iter_leaf_specs(self) -> Iterator[EvaluationSpec]:
        """Yield this `EvaluationSpec` or, if it is an ensemble, those of the combined models.

        A nested ensemble is expanded recursively, so no yielded spec is an ensemble.
        """
        if not self.ensemble:
            yield self
        for member_spec in self.ensemble:
            yield from member_spec.iter_leaf_specs()

    def list_leaf_parts(self) -> list[PartSpec]:
        """Return `parts`, or for an ensemble the parts of every model in the ensemble."""
        return [part for spec in self.iter_leaf_specs() for part in spec.parts]
