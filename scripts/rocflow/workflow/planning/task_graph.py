"""Builds the graph of the tasks whose outputs are in neither the cache nor a stored version."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rocflow.hashing import hash_json
from rocflow.models import registry
from rocflow.store.repository import ResultsRepository
from rocflow.workflow.execution.task_cache import are_cached
from rocflow.workflow.execution.tasks import Task, TaskStep
from rocflow.workflow.planning.plan import StoredScores
from rocflow.workflow.planning.resources import (
    with_duplicates_resources,
    with_evaluate_resources,
    with_model_resources,
)
from rocflow.workflow.planning.specs import EvaluationSpec, PartSpec
from rocflow.workflow.run_options import RunOptions


class TaskGraphBuilder:
    """Collects the tasks that evaluations need. `stage` makes task ids unique to a checkpoint."""

    def __init__(self, options: RunOptions, repository: ResultsRepository, stage: str) -> None:
        self.stored_scores: dict[str, StoredScores] = {}  # by part key
        self.recomputed_part_keys: set[str] = set()
        self.stale_paths: list[Path] = []
        self._options = options
        self._repository = repository
        self._id_prefix = f"{options.invocation_id}-{stage}"
        self._tasks: dict[str, Task] = {}  # by id
        self._indexed_datasets: set[str] = set()
        # The ids of the tasks that several evaluations can share.
        self._search_task_ids: dict[str, list[str]] = {}  # by search key
        self._build_task_ids: dict[str, str] = {}  # by build key
        self._predict_task_ids: dict[tuple[str, int], list[str]] = {}  # by spec label, part index
        # By id, each fit that only one task depends on, with that task's id and its part.
        self._fusible_fits: dict[str, tuple[str, PartSpec]] = {}

    def add_evaluation(self, spec: EvaluationSpec) -> None:
        """Add the `evaluate` task of `spec` to the graph, with the upstream tasks that it requires.

        An upstream task is omitted if its outputs already exist, unless the run forces that task or
        lists cached tasks too.
        """
        self._index_stored_scores(spec.dataset)
        dependency_ids = list(self._add_duplicates_task(spec))
        for leaf_spec in spec.iter_leaf_specs():
            for part_index in range(len(leaf_spec.parts)):
                key = (leaf_spec.label, part_index)
                if key not in self._predict_task_ids:
                    self._predict_task_ids[key] = self._add_predict_tasks(leaf_spec, part_index)
                dependency_ids += self._predict_task_ids[key]
        evaluation = self._options.config.evaluation
        uses_bootstrap = evaluation.intervals == "bootstrap" or bool(evaluation.metrics)
        resample_count = evaluation.resamples if uses_bootstrap else 0
        task = Task(
            id=self._get_next_id(),
            step="evaluate",
            label=spec.label,
            process_group="evaluate",
            dependency_ids=dependency_ids,
            spec_label=spec.label,
        )
        self._tasks[task.id] = with_evaluate_resources(task, spec.list_leaf_parts(), resample_count)

    def build_tasks(self) -> list[Task]:
        """Return all tasks, merging each `fit` task that has one `predict` task with that task.

        The merge saves a second import of the model's library, and applies only to a part with one
        shard. A fit that several models share is not merged, so that a failure of one model does
        not affect the other models.
        """
        tasks = dict(self._tasks)
        fit_ids_by_predict_id = {}
        for fit_id, (predict_id, part) in self._fusible_fits.items():
            predict_task = tasks.pop(predict_id)
            artifact_paths = [] if part.is_fold_fit else tasks[fit_id].output_paths
            tasks[fit_id] = replace(
                tasks[fit_id],
                shard_index=predict_task.shard_index,
                output_paths=[*artifact_paths, *predict_task.output_paths],
            )
            fit_ids_by_predict_id[predict_id] = fit_id
        for task in list(tasks.values()):
            if task.step == "evaluate":
                dependency_ids = [
                    fit_ids_by_predict_id.get(task_id, task_id) for task_id in task.dependency_ids
                ]
                tasks[task.id] = replace(task, dependency_ids=dependency_ids)
        return list(tasks.values())

    def _get_next_id(self) -> str:
        return f"{self._id_prefix}-{len(self._tasks)}"

    def _index_stored_scores(self, dataset_name: str) -> None:
        """Record in `stored_scores` where stored versions of `dataset_name` have reusable scores.

        Each entry is keyed by `PartSpec.key`. A second call for the same dataset does nothing.
        """
        if dataset_name in self._indexed_datasets:
            return
        self._indexed_datasets.add(dataset_name)
        for version in self._repository.list_versions(dataset_name):
            for part_key, record in version.manifest.scoring.get("parts", {}).items():
                self.stored_scores[part_key] = StoredScores(version.path, record["number"])

    def _require_outputs(self, output_paths: Sequence[Path], is_forced: bool) -> bool:
        """Return whether a task that writes `output_paths` must be scheduled.

        Return True if `is_forced` is True, if an output is missing or empty, or if the run lists
        cached tasks too, as `--dag` does. If `is_forced` is True, the paths are also added to
        `stale_paths`, whose files are deleted before the jobs start.
        """
        if is_forced:
            self.stale_paths += output_paths
            return True
        return self._options.includes_cached_tasks or not are_cached(output_paths)

    def _add_duplicates_task(self, spec: EvaluationSpec) -> list[str]:
        """Add the `duplicates` task that `spec` needs, and return a list with the task's id.

        If the same search was already added for a different model, return the id of that existing
        task. Return [] if `spec` needs no search, or if `_require_outputs` finds that the cached
        result can be used.
        """
        search = spec.duplicate_search
        if search is None:
            return []
        if search.key in self._search_task_ids:
            return self._search_task_ids[search.key]
        task_ids = []
        if self._require_outputs([search.output_path], "duplicates" in self._options.forced_steps):
            task = Task(
                id=self._get_next_id(),
                step="duplicates",
                label=spec.dataset,
                process_group="duplicates",
                output_paths=[str(search.output_path)],
                spec_label=spec.label,
            )
            self._tasks[task.id] = with_duplicates_resources(task, search)
            task_ids.append(task.id)
        self._search_task_ids[search.key] = task_ids
        return task_ids

    def _add_predict_tasks(self, spec: EvaluationSpec, part_index: int) -> list[str]:
        """Add the tasks that score `spec.parts[part_index]`, and return the `predict` task ids.

        Each shard that is not cached gets a `predict` task, after a `fit` or `convert` task if
        necessary. Return [] if the scores are precomputed, cached or in a stored version. If the
        run forces the part's fit, conversion or prediction, every shard is scored again, and the
        part's key is added to `recomputed_part_keys`. Models may share a fit but never a `predict`
        task, so that their errors stay separate.
        """
        part = spec.parts[part_index]
        if part.model.scores:
            return []
        is_forced = self._is_forced("predict", part)
        if part.build and part.build.step in self._options.forced_steps:
            is_forced = True
        if is_forced:
            self.recomputed_part_keys.add(part.key)
        elif part.key in self.stored_scores and not self._options.includes_cached_tasks:
            return []
        shard_indices = [
            index
            for index, shard in enumerate(part.shards)
            if self._require_outputs(shard.output_paths, is_forced)
        ]
        if not shard_indices:
            return []

        dependency_ids = []
        is_fusible = False
        if part.build and part.build.key in self._build_task_ids:
            shared_id = self._build_task_ids[part.build.key]
            self._fusible_fits.pop(shared_id, None)
            dependency_ids.append(shared_id)
        elif part.build:
            build = part.build
            if self._require_outputs(build.output_paths, self._is_forced(build.step, part)):
                build_id = self._add_model_task(build.step, spec, part_index, build.output_paths)
                dependency_ids.append(build_id)
                is_fusible = build.step == "fit" and len(part.shards) == 1
                if not (is_fusible and part.is_fold_fit):  # a fused fold fit is never cached
                    self._build_task_ids[build.key] = build_id

        task_ids = []
        for shard_index in shard_indices:
            output_paths = part.shards[shard_index].output_paths
            task_id = self._add_model_task(
                "predict", spec, part_index, output_paths, dependency_ids, shard_index
            )
            task_ids.append(task_id)
        if is_fusible:
            self._fusible_fits[dependency_ids[0]] = (task_ids[0], part)
        return task_ids

    def _is_forced(self, step: TaskStep, part: PartSpec) -> bool:
        """Return whether `step` must run for `part` even if the step's outputs exist.

        Return True if `--forceall` or `--forcerun` selects `step`, or if an earlier run recomputed
        scores for `part` that differed from the stored scores.
        """
        return step in self._options.forced_steps or part.score_mismatch_marker.exists()

    def _add_model_task(
        self,
        step: TaskStep,
        spec: EvaluationSpec,
        part_index: int,
        output_paths: Sequence[Path],
        dependency_ids: Sequence[str] = (),
        shard_index: int | None = None,
    ) -> str:
        """Add a task that runs `step` for `spec.parts[part_index]`, and return the task's id.

        `step` is "fit", "convert" or "predict". The task writes the cache files `output_paths`, and
        runs after the tasks in `dependency_ids`. For a `predict` task, `shard_index` is the index
        of the shard to score.
        """
        part = spec.parts[part_index]
        label = " ".join([spec.label, *part.id.slice_names])
        if shard_index is not None and len(part.shards) > 1:
            label += f" (shard {shard_index + 1} of {len(part.shards)})"
        task = Task(
            id=self._get_next_id(),
            step=step,
            label=label,
            process_group=_compute_process_group(spec, part),
            dependency_ids=list(dependency_ids),
            output_paths=[str(path) for path in output_paths],
            spec_label=spec.label,
            part_index=part_index,
            shard_index=shard_index,
        )
        self._tasks[task.id] = with_model_resources(task, part, self._options.machine.has_gpu)
        return task.id


def _compute_process_group(spec: EvaluationSpec, part: PartSpec) -> str:
    """Return the `Task.process_group` key for the tasks of `part`, which belongs to `spec`.

    Only tasks with equal keys may share a worker process. The key depends on the model's loader and
    on the code that the model references. A model that depends on a .py file gets its own key,
    because the user's code may modify global state.
    """
    loader = registry.get_loader(part.model)
    has_user_code = any(path.suffix == ".py" for path in part.dependencies.files.values())
    owner = spec.member.config_name if has_user_code else None
    return hash_json([loader.name, loader.get_code_references(part.model), owner])[:12]
