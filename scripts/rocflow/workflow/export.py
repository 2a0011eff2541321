"""Implements `rocflow export`, which writes a fitted estimator to a standalone .joblib file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rocflow.analysis.gates.export_checks import (
    check_exported_model_passes,
    check_gates_passed,
    select_covering_gates,
)
from rocflow.analysis.gates.scope import find_baseline
from rocflow.analysis.views import VersionView, get_thresholds
from rocflow.bundle import CACHE_DIRECTORY
from rocflow.config.load import DEFAULT_CONFIG_PATH, load_config
from rocflow.config.schema import Config
from rocflow.console import print_line
from rocflow.data.duplicates import compute_column_digests
from rocflow.errors import InputError
from rocflow.formatting import join_list
from rocflow.hashing import hash_file
from rocflow.io.atomic import lock_directory, write_atomically
from rocflow.models import runner
from rocflow.models.base import ModelArtifact
from rocflow.models.distributions import PYTHON_VERSION, get_installed_versions
from rocflow.parallel import get_cpu_count, get_thread_count
from rocflow.store.event_log import EventLog
from rocflow.store.log_records import ModelResult
from rocflow.store.repository import ResultsRepository
from rocflow.store.training_records import TrainingRecord, save_training_record
from rocflow.store.version import Version
from rocflow.workflow.execution.task_cache import is_nonempty_file
from rocflow.workflow.planning.plan import Plan, find_stored_version
from rocflow.workflow.planning.planner import build_plan
from rocflow.workflow.planning.selection import make_choices
from rocflow.workflow.planning.specs import EvaluationSpec
from rocflow.workflow.run_options import MachineInfo, RunOptions, load_run_options
from rocflow.workflow.steps.common.artifacts import build_model_context, list_input_files
from rocflow.workflow.user_metrics import load_metrics

_MAX_LISTED_MODEL_COUNT = 20


def export_model(config_path: Path | None, reference: str, output_path: Path) -> None:
    """Write the fitted estimator that `reference` names to `output_path`, and print a summary line.

    `reference` has the form `[dataset/]model[@version]`, and `output_path` must end in .joblib. If
    `config_path` is None, the config is read from `DEFAULT_CONFIG_PATH`. For a binary dataset, the
    file may include the decision threshold of an operating point, which `_select_view` selects.

    Raise InputError unless the model has been evaluated with its current inputs and the installed
    library versions, and has passed every gate that applies to the model.
    """
    if output_path.suffix.lower() != ".joblib":
        raise InputError(
            f"the output file {output_path} does not have the extension .joblib.\n"
            "Use a file name that ends in .joblib."
        )
    config = load_config(config_path or DEFAULT_CONFIG_PATH)
    repository = ResultsRepository(config.results)
    repository.require_results()
    with lock_directory(CACHE_DIRECTORY):
        plan = build_plan(_build_run_options(config))
        spec = _find_spec(plan, reference)
        version = _require_latest_version(spec, repository, reference)
        plans = [plan]
        if config.evaluation.choose_on:
            plans.append(build_plan(plan.options, make_choices(plan)))
        view = _select_view(plans, spec, version, repository)
        _check_gates(plans, spec, view, repository)
        _check_library_versions(spec, version)
        thresholds = {}
        if view.operating_point:
            # Under `choose_on`, the thresholds were selected from the scores of all seeds.
            threshold_view = replace(view, seed=None) if config.evaluation.choose_on else view
            thresholds = get_thresholds(threshold_view.load_operating_points(version))
        description = _write_estimator(plan, spec, version, thresholds, output_path)
    print_line(f"Wrote {version.name} to {output_path}, {description}.")


def _build_run_options(config: Config) -> RunOptions:
    """Return the `RunOptions` with which an export calls `build_plan` for `config`.

    The `uses_conda` field is copied from the last run, because that field affects the version ids.
    The field is False if no run has saved its options.
    """
    try:
        uses_conda = load_run_options().uses_conda
    except FileNotFoundError, EOFError:
        uses_conda = False
    return RunOptions(
        config=config,
        machine=MachineInfo(get_cpu_count(), get_cpu_count(), has_gpu=False),
        invocation_id=os.urandom(6).hex(),
        uses_conda=uses_conda,
    )


def _find_spec(plan: Plan, reference: str) -> EvaluationSpec:
    """Return the `EvaluationSpec` of the estimator that `reference` names in `plan`.

    `reference` has the form `[dataset/]model[@version]`, and the version is not checked here. If
    `evaluation.choose_on` is set, the dataset is ignored, and the name of a series selects the best
    member of that series. Raise InputError if `reference` does not identify exactly one model, or
    if that model is invalid or is not an `estimator` model.
    """
    choose_on = plan.options.config.evaluation.choose_on
    if choose_on:  # every dataset uses the fit on that one, so a dataset prefix is irrelevant
        reference = reference.rpartition("/")[2]
    names = {reference, reference.rpartition("@")[0]}
    specs = [spec for spec in plan.specs if names & {spec.name, spec.label}]
    series_specs = [
        spec
        for spec in plan.specs
        if names & {spec.member.series, f"{spec.dataset}/{spec.member.series}"}
    ]
    if not specs and series_specs and choose_on:
        choice = make_choices(plan)[series_specs[0].member.config_name]
        if isinstance(choice, str):
            raise InputError(f"cannot export {reference}: {choice}")
        specs = [spec for spec in series_specs if spec.name == choice.member]
    if len(specs) != 1:
        raise _make_reference_error(plan, reference, specs or series_specs)
    spec = specs[0]
    if not spec.member.model.estimator:
        raise InputError(
            f"{spec.label} is not an `estimator` model, so rocflow has no fit to export.\n"
            "Copy the model's own file instead."
        )
    if spec.error:
        raise InputError(spec.error)
    return spec


def _make_reference_error(
    plan: Plan, reference: str, matching_specs: Sequence[EvaluationSpec]
) -> InputError:
    """Return the InputError for a model `reference` that does not identify exactly one model.

    `matching_specs` are the models that `reference` matches, and the message lists their labels. If
    `matching_specs` is empty, the message lists the estimators in `plan` instead.
    """
    if matching_specs:
        labels = join_list([spec.label for spec in matching_specs], _MAX_LISTED_MODEL_COUNT)
        dataset_count = len({spec.dataset for spec in matching_specs})
        cause = f'"{matching_specs[0].member.series}" is a series, not a single model'
        if dataset_count > 1:
            cause = f"that name matches models on {dataset_count} datasets"
        return InputError(f'cannot export "{reference}": {cause}.\nName one of: {labels}.')
    estimator_labels = [spec.label for spec in plan.specs if spec.member.model.estimator]
    hint = "Only an `estimator` model can be exported, so add one under `models`."
    if estimator_labels:
        hint = f"Name one of: {join_list(estimator_labels, _MAX_LISTED_MODEL_COUNT)}."
    return InputError(f'cannot export "{reference}": the config has no such model.\n{hint}')


def _require_latest_version(
    spec: EvaluationSpec, repository: ResultsRepository, reference: str
) -> Version:
    """Return the stored version whose inputs are the current config and data of `spec`.

    `reference` is the user's `[dataset/]model[@version]` argument. Raise InputError if the version
    is not in `repository`, is not the target of the model's `latest` link, or does not match an
    `@version` suffix of `reference`.
    """
    version = find_stored_version(spec, repository)
    latest_id = repository.get_latest_version_id(spec.dataset, spec.name)
    if version is None or latest_id != version.manifest.version:
        raise InputError(
            f"{spec.label} has not been evaluated successfully with its current config and"
            " inputs.\nRun `rocflow run` first, and fix any error that it reports for this model."
        )
    has_version_suffix = "@" in reference and not reference.endswith(spec.name)
    requested_id = reference.rpartition("@")[2]
    is_current = requested_id == "latest" or version.path.name.startswith(requested_id)
    if has_version_suffix and not is_current:
        raise InputError(
            f"cannot export {reference}: the current config and data give {version.name}, and no"
            f" other version can be fitted from them.\nExport {version.name}, or restore the config"
            " and data of the requested version and run `rocflow run` first."
        )
    return version


def _list_model_specs(plans: Sequence[Plan], spec: EvaluationSpec) -> list[EvaluationSpec]:
    """Return `spec`, then each `EvaluationSpec` in `plans[1:]` for the same key under `models`.

    `plans[0]` contains `spec`. There is a second plan only if `evaluation.choose_on` is set, and
    that plan covers every dataset except the `choose_on` dataset.
    """
    model_specs = [spec]
    for plan in plans[1:]:
        model_specs += [
            chosen_spec
            for chosen_spec in plan.specs
            if chosen_spec.member.config_name == spec.member.config_name
        ]
    return model_specs


def _build_model_result(spec: EvaluationSpec, repository: ResultsRepository) -> ModelResult:
    """Return a `ModelResult` with the version of `spec` that is stored in `repository`.

    The result's `version` is None if `spec.error` is set or that version is not stored.
    """
    version = None if spec.error else find_stored_version(spec, repository)
    return ModelResult(
        spec.dataset, spec.name, version, series=spec.member.series, is_grid=spec.member.is_grid
    )


def _select_view(
    plans: Sequence[Plan], spec: EvaluationSpec, version: Version, repository: ResultsRepository
) -> VersionView:
    """Return the `VersionView` that selects which results of `version` describe the exported model.

    The view's fields are set as follows, from the gates in `plans` that apply to the model of
    `spec`:

    - `seed` selects the model's first seed if the model has several seeds, and is otherwise None.
    - `includes_seen_groups` is True if a gate lists `group-leak` under `allow`. Validation rows
      then count even if their group also has training rows.
    - `operating_point` is the first `at` setting among the gates, or else the first entry of
      `evaluation.operating_points`. Those entries are ignored if the estimator has a built-in
      threshold and `choose_on` is unset. The field is None if no point remains, if the model
      configures a `threshold`, or if the dataset is not binary.
    """
    config = plans[0].options.config
    gates = []
    for model_spec in _list_model_specs(plans, spec):
        model_result = _build_model_result(model_spec, repository)
        gates += select_covering_gates(config.gates, config.evaluation, model_result)
    points = [gate.at for gate in gates if gate.at]
    # A threshold that is built into the estimator stays, unless `choose_on` has replaced it.
    if config.evaluation.choose_on or not version.manifest.scoring.get("has_own_threshold"):
        points += config.evaluation.operating_points
    if spec.member.model.threshold is not None or version.manifest.layout.positive is None:
        points = []
    return VersionView(
        includes_seen_groups=any("group-leak" in gate.allow for gate in gates),
        operating_point=points[0] if points else None,
        seed=(version.key, spec.seeds[0]) if len(spec.seeds) > 1 else None,
    )


def _check_gates(
    plans: Sequence[Plan], spec: EvaluationSpec, view: VersionView, repository: ResultsRepository
) -> None:
    """Raise InputError unless the model of `spec` passes every gate that applies to that model.

    Each gate is checked twice: by the verdict in the event log of `repository`, and by the metrics
    at the seed and threshold that `view` selects for the export. If `evaluation.choose_on` is set,
    the gates on the other datasets in `plans` are checked too. A series member that `choose_on` did
    not select fails those gates.
    """
    config = plans[0].options.config
    event_log = EventLog(repository)
    run_results = [
        _build_model_result(planned_spec, repository)
        for plan in plans
        for planned_spec in plan.specs
    ]
    metric_digests = plans[0].get_digests(plans[0].metric_paths)
    for model_spec in _list_model_specs(plans, spec):
        result = _build_model_result(model_spec, repository)
        gates = select_covering_gates(config.gates, config.evaluation, result)
        if model_spec.choice and model_spec.choice.member not in (None, spec.name):
            if gates:
                raise InputError(
                    f"{spec.name} was not chosen by evaluation.choose_on, so it has not passed the"
                    f' gates on dataset "{model_spec.dataset}".\nExport the chosen member,'
                    f" {model_spec.choice.member}, or list {spec.name} separately under `models`."
                )
            continue
        baseline = find_baseline(run_results, config.evaluation, result.dataset)
        check_gates_passed(gates, result, baseline, event_log)
        if gates:
            with load_metrics(config.evaluation, metric_digests) as settings:
                check_exported_model_passes(gates, result, view, run_results, settings, event_log)


def _check_library_versions(spec: EvaluationSpec, version: Version) -> None:
    """Check that each library of the model in `spec` is installed at the recorded release.

    Raise InputError if not.

    The manifest of `version` records the release of each library that the fit used. The installed
    release may differ if the fit ran in a conda environment (`--sdm conda`).
    """
    names = runner.list_libraries(spec.name, spec.parts[0].model)
    installed_versions = get_installed_versions(names)
    stored_versions = version.manifest.libraries
    differences = []
    requirements = []
    for name in names:
        stored = stored_versions.get(name)
        if stored is not None and stored != installed_versions.get(name):
            installed = installed_versions.get(name, "not installed")
            differences.append(f"{name} {stored} (here: {installed})")
            # `stored` may have a digest of the package's files after the version number.
            requirements.append(f"{name}=={stored.split()[0]}")
    if differences:
        raise InputError(
            f"{version.name} was fitted with {', '.join(differences)}, so an export from this"
            " environment may score differently.\n"
            f"Install the same versions: pip install {' '.join(requirements)}"
        )


def _write_estimator(
    plan: Plan,
    spec: EvaluationSpec,
    version: Version,
    thresholds: dict[str, float],
    output_path: Path,
) -> str:
    """Write the fitted estimator of `spec` to `output_path`, and return a description of the fit.

    The description is a phrase for the terminal, such as "fitted on all 500 rows". `thresholds`
    maps class names to the decision thresholds to build into the estimator, and may be empty.

    The model's first seed is used. A cross-validated estimator is refitted on all rows. Any other
    estimator is loaded from the cache, unless the cached fit is missing or `version` records a
    different Python version, in which case the estimator is refitted. The training rows are
    recorded in the results directory, so that a later evaluation of the file can detect leaks.
    """
    part = spec.parts[0]
    assert part.build
    fold_id = None if part.id.fold else part.fold_id
    context = build_model_context(
        plan,
        spec.name,
        part,
        dataset_name=spec.dataset,
        fold_id=fold_id,
        model_x=part.model_x,
        thread_count=get_thread_count(),
    )
    train_x = context.train_x
    train_indices = context.split.train_indices
    assert train_x and train_indices is not None
    input_paths = [*context.file_digests, *list_input_files(train_x, train_indices)]
    with write_atomically(output_path) as temporary_path, plan.verify_inputs(input_paths):
        is_same_python = version.manifest.libraries.get("python") == PYTHON_VERSION
        artifact: ModelArtifact | Path
        if is_same_python and fold_id is not None and is_nonempty_file(part.build.artifact_path):
            artifact = part.build.artifact_path
        else:
            artifact = runner.build_artifact(context, None)
        if thresholds:
            context = replace(context, model=replace(context.model, threshold=thresholds))
        runner.export_estimator(context, artifact, temporary_path)

        file_digests = plan.get_digests(train_x.files)
        columns = tuple(train_x.header or ())
        case_digests = compute_column_digests(train_x, columns, train_indices, file_digests)
        x_digest = train_x.compute_digest(file_digests)
        record = TrainingRecord(x_digest, train_indices, columns, case_digests)
        repository = ResultsRepository(plan.options.config.results)
        save_training_record(repository, hash_file(temporary_path), record)

    description = "fitted" if part.seed is None else f"fitted with seed {part.seed}"
    if fold_id:
        description += f" on its {len(train_indices):,} training rows"
    else:
        description += f" on all {len(train_indices):,} rows"
    for threshold in thresholds.values():
        description += f", with the threshold {threshold:.4g}"
    return description
