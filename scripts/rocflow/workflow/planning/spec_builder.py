"""Builds the `EvaluationSpec` of each model on a dataset, with the cache key of every step."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocflow.config.schema import ArrayConfig, EvaluationConfig, ModelConfig
from rocflow.data.dataset_sources import list_dataset_files
from rocflow.data.model_scores import compute_scores_digest, open_inputs
from rocflow.errors import InputError
from rocflow.io.rows import RowSource
from rocflow.models import registry
from rocflow.records import SINGLE_PART, PartId
from rocflow.workflow.planning import cache_keys
from rocflow.workflow.planning.datasets import PlannedDataset
from rocflow.workflow.planning.dependencies import DependencyTracker
from rocflow.workflow.planning.model_metadata import load_model_metadata
from rocflow.workflow.planning.resources import estimate_row_size, split_into_shards
from rocflow.workflow.planning.series import Member, Variant, expand_variants
from rocflow.workflow.planning.specs import (
    BuildSpec,
    Choice,
    DuplicateSearchSpec,
    EvaluationSpec,
    PartSize,
    PartSpec,
    Shard,
)


class SpecBuilder:
    """Builds the `EvaluationSpec` of each model on one dataset.

    `choice_dataset` is the dataset that `choose_on` names, or None if that is unset or is
    `dataset`.
    """

    def __init__(
        self,
        dataset: PlannedDataset,
        choice_dataset: PlannedDataset | None,
        evaluation: EvaluationConfig,
        tracker: DependencyTracker,
    ) -> None:
        self.dataset = dataset
        self._choice_dataset = choice_dataset
        self._evaluation = evaluation
        self._tracker = tracker
        self._score_descriptions: dict[ArrayConfig, dict[str, Any]] = {}
        dataset.input_files.add_paths(tracker.metric_paths)

    def build_spec(
        self, member: Member, choice: Choice | None, ensemble: Sequence[EvaluationSpec] = ()
    ) -> EvaluationSpec:
        """Return the `EvaluationSpec` of `member`, with its parts, cache keys and version inputs.

        `choice` has the series member and thresholds that were selected on the `choose_on` dataset,
        or is None if no selection applies. If `member` is an ensemble, `ensemble` has the specs of
        the models to combine. The model's files are hashed and added to `self.dataset.input_files`.
        Raise InputError if a file or setting is invalid.
        """
        dataset = self.dataset
        model_x = dataset.open_model_x(member.config_name, member.model)
        parts = () if ensemble else self._build_parts(member, choice)
        input_paths = [*dataset.paths, *self._tracker.metric_paths]
        for part in parts:
            input_paths += self._track_array_files(part.model)
            input_paths += part.dependencies.files.values()
        for member_spec in ensemble:
            input_paths += member_spec.input_paths
        missing_choice_dataset = None
        if self._choice_dataset and not choice:
            missing_choice_dataset = self._choice_dataset.name
        spec = EvaluationSpec(
            dataset=dataset.name,
            member=member,
            parts=parts,
            ensemble=tuple(ensemble),
            choice=choice,
            missing_choice_dataset=missing_choice_dataset,
            duplicate_search=self._build_duplicate_search(model_x, choice),
            input_paths=tuple(dict.fromkeys(input_paths)),
            metadata=load_model_metadata(member.model),
        )
        version_inputs = cache_keys.build_version_inputs(
            spec, dataset, self._choice_dataset, self._evaluation, self._tracker.metrics
        )
        return replace(spec, version_inputs=version_inputs)

    def _track_array_files(self, model: ModelConfig) -> list[Path]:
        """Return the existing files that `model.scores` and `model.x` name.

        The files are also hashed and added to `self.dataset.input_files`.
        """
        paths_by_key = list_dataset_files(self.dataset.config, model)
        paths = [paths_by_key[key] for key in ("scores", "model.x") if key in paths_by_key]
        existing_paths = [path for path in paths if path.is_file()]  # reading reports the others
        self.dataset.input_files.add_paths(existing_paths)
        return existing_paths

    def _build_parts(self, member: Member, choice: Choice | None) -> tuple[PartSpec, ...]:
        """Return a `PartSpec` for each combination of a dataset fold and a seed of `member`.

        If the dataset has no folds, each model file that matches a `{fold}` placeholder is treated
        as a separate seed. If `choice` (the selection from the `choose_on` dataset) is set, an
        estimator is fitted on that dataset. Raise InputError if the model uses `{fold}` but neither
        the dataset nor a file name supplies a value.
        """
        variants = expand_variants(member, self.dataset.fold_names)
        if variants[0].unresolved_templates:
            raise InputError(
                f'model "{member.name}" uses {{fold}} in {variants[0].unresolved_templates[0]}, but'
                f' no file matches that path, and dataset "{self.dataset.name}" has no folds.\n'
                f"Correct the path, or set datasets.{self.dataset.name}.split.folds."
            )
        parts = []
        fold_ids = self.dataset.data.folds
        if fold_ids == (SINGLE_PART,):
            # A model's own folds are then repeated fits of one method, and are treated as seeds.
            for variant in variants:
                seed = ".".join(filter(None, (variant.fold, variant.seed)))
                parts.append(self._build_part(member, PartId(seed=seed or None), variant, choice))
            return tuple(parts)
        for fold_id in fold_ids:
            for variant in variants:
                if variant.fold in (None, fold_id.fold):
                    part_id = fold_id._replace(seed=variant.seed)
                    parts.append(self._build_part(member, part_id, variant, choice))
        return tuple(parts)

    def _build_part(
        self, member: Member, part_id: PartId, variant: Variant, choice: Choice | None
    ) -> PartSpec:
        dataset = self.dataset
        model = variant.model
        fold_id = part_id._replace(seed=None)
        fold_digests = dataset.hash_fold(fold_id)
        dependencies = self._tracker.track_model(member.name, model)
        dataset.input_files.add_paths(dependencies.files.values())
        description = cache_keys.describe_model(dependencies, dataset.input_files.digests)
        seed = int(variant.seed) if model.estimator and variant.seed else None

        model_x = dataset.open_model_x(member.config_name, model)
        x = None
        if not model.scores:
            x = model_x or open_inputs(model, dataset.data, member.name)
        row_value_count, row_size_bytes = estimate_row_size(x)
        size = PartSize(
            row_count=fold_digests.validation_row_count,
            class_count=len(dataset.data.labels.classes),
            row_value_count=row_value_count,
            row_size_bytes=row_size_bytes,
        )

        build = None
        if model.scores:
            description["scores"] = self._describe_scores(member, model)
            identity = cache_keys.build_scores_identity(description, variant, dataset)
            row_ranges = [slice(0, size.row_count)]
        else:
            identity = cache_keys.build_model_identity(description, dependencies, seed)
            row_ranges = split_into_shards(size, model.shard_rows)
            if model.estimator:
                build, train_row_count = self._build_fit(member, fold_id, identity, choice)
                size = replace(size, train_row_count=train_row_count)
                identity = [build.key]
            elif build_step := registry.get_loader(model).build_step:
                build = BuildSpec(
                    step=build_step,
                    key=cache_keys.compute_conversion_key(identity, dataset, x, model.batch_size),
                    dataset=dataset.name,
                    fold_id=fold_id,
                    model_x=model_x,
                )
        key = cache_keys.compute_part_key(identity, dataset, x, fold_id)
        shards = [
            Shard(cache_keys.compute_shard_key(key, row_range), row_range)
            for row_range in row_ranges
        ]
        return PartSpec(
            id=part_id,
            model=model,
            seed=seed,
            model_fold=variant.fold,
            dependencies=dependencies,
            model_x=model_x,
            description=description,
            validation_indices_digest=fold_digests.validation_indices_digest,
            size=size,
            key=key,
            build=build,
            shards=tuple(shards),
        )

    def _describe_scores(self, member: Member, model: ModelConfig) -> dict[str, Any]:
        """Return the dict for `model.scores` in the version inputs, including the scores' digest.

        The result is memoised. If `model.scores` names no existing file or column, raise an
        InputError that gives the config key of `member`.
        """
        data = self.dataset.data
        assert model.scores and data.sources
        if model.scores not in self._score_descriptions:
            # This raises an error that names the config key if the source is invalid.
            data.sources.resolve_source(model.scores, f"models.{member.config_name}.scores")
            self._track_array_files(model)
            digest = compute_scores_digest(model, data, self.dataset.input_files.digests)
            description = cache_keys.describe_array(model.scores, self.dataset, digest)
            self._score_descriptions[model.scores] = description
        return self._score_descriptions[model.scores]

    def _build_fit(
        self,
        member: Member,
        part_fold_id: PartId,
        identity: cache_keys.ModelIdentity,
        choice: Choice | None,
    ) -> tuple[BuildSpec, int]:
        """Return the `BuildSpec` and training row count for one fit of the estimator `member`.

        `identity` is the estimator's list from `build_model_identity`. The fit normally uses the
        training rows of the fold `part_fold_id`. If `choice` (the selection from the `choose_on`
        dataset) is set, the fit uses the training rows of that dataset instead, or all of its rows
        if that dataset has folds.
        """
        dataset = self.dataset
        fold_id: PartId | None = part_fold_id
        if choice and self._choice_dataset:
            # The fit is on the training rows of that dataset, or on all rows if it has folds.
            dataset = self._choice_dataset
            fold_id = None if dataset.fold_names else SINGLE_PART
        model_x = dataset.open_model_x(member.config_name, member.model)
        train_x = dataset.data.train_x or model_x or dataset.data.x
        key = cache_keys.compute_fit_key(identity, dataset, train_x, fold_id)
        fit = BuildSpec(step="fit", key=key, dataset=dataset.name, fold_id=fold_id, model_x=model_x)
        return fit, dataset.hash_fold(fold_id).train_row_count

    def _build_duplicate_search(
        self, model_x: RowSource | None, choice: Choice | None
    ) -> DuplicateSearchSpec | None:
        """Return the `DuplicateSearchSpec` that describes one model's search for duplicate rows.

        The search reads the dataset's `x`. If the dataset has no `x`, the search reads `model_x`,
        the model's own inputs. If `choice` (the selection from the `choose_on` dataset) is set, the
        search also looks for rows that the two datasets share. Return None if there are no inputs
        to read and no second dataset to compare.
        """
        data = self.dataset.data
        choice_dataset = self._choice_dataset if choice else None
        if data.x:
            model_x = None  # all models then share the search of the dataset's x
        x = data.x or model_x
        if x is None and choice_dataset is None:
            return None
        return DuplicateSearchSpec(
            key=cache_keys.compute_duplicates_key(self.dataset, model_x, choice_dataset),
            model_x=model_x,
            choice_dataset=choice_dataset.name if choice_dataset else None,
            row_count=len(x or ()) + len(data.train_x or ()),
            row_size_bytes=estimate_row_size(x)[1],
        )
