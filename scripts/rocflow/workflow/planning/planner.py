"""Builds a `Plan` from a config: expands and validates its models, then schedules their tasks."""

from collections.abc import Mapping
from pathlib import Path

from rocflow.data.default_inputs import list_default_input_errors
from rocflow.errors import InputError
from rocflow.store.event_log import EventLog
from rocflow.store.repository import ResultsRepository
from rocflow.store.version import Version
from rocflow.workflow.execution.batching import group_tasks_into_jobs
from rocflow.workflow.execution.tasks import Schedule
from rocflow.workflow.planning import split_guards
from rocflow.workflow.planning.datasets import PlannedDataset
from rocflow.workflow.planning.dependencies import DependencyTracker
from rocflow.workflow.planning.fingerprints import InputFiles
from rocflow.workflow.planning.plan import Plan, find_stored_version
from rocflow.workflow.planning.series import Member, expand_members
from rocflow.workflow.planning.spec_builder import SpecBuilder
from rocflow.workflow.planning.specs import Choice, EvaluationSpec
from rocflow.workflow.planning.task_graph import TaskGraphBuilder
from rocflow.workflow.planning.validation import ErrorCollector, iter_config_errors, validate_spec
from rocflow.workflow.run_options import RunOptions

# By key under `models`: the member and thresholds selected on the `choose_on` dataset, or an error.
Choices = Mapping[str, Choice | str]


def build_plan(options: RunOptions, choices: Choices | None = None) -> Plan:
    """Validate `options.config` and its input files, and return the `Plan` of the tasks to run.

    If `evaluation.choose_on` is set, planning takes two calls. The first call passes no `choices`,
    and plans only the `choose_on` dataset. The second call passes the result of `make_choices`
    (each model's selected series member and thresholds) as `choices`, and plans all other datasets.
    Validation errors are combined into one InputError.
    """
    planner = _Planner(options)
    specs = planner.build_specs(choices)
    stage = "planned" if choices is None else "chosen"
    graph = TaskGraphBuilder(options, planner.repository, stage)
    pending_datasets = set()
    for spec in specs:
        if planner.needs_evaluation(spec):
            graph.add_evaluation(spec)
            pending_datasets.add(spec.dataset)
    notes: list[str] = []
    for name, dataset in planner.datasets.items():
        if name in pending_datasets:
            notes += dataset.data.notes
    return Plan(
        options=options,
        specs=specs,
        schedule=Schedule(
            options.invocation_id, group_tasks_into_jobs(graph.build_tasks(), options)
        ),
        dataset_paths={name: dataset.cache_path for name, dataset in planner.datasets.items()},
        fingerprints=planner.input_files.fingerprints,
        metric_paths=planner.tracker.metric_paths,
        notes=notes,
        split_references=planner.split_references,
        stored_scores=graph.stored_scores,
        recomputed_part_keys=graph.recomputed_part_keys,
        stale_paths=graph.stale_paths,
    )


class _Planner:
    """Expands the models and reads the datasets of a config, and builds each `EvaluationSpec`."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._config = options.config
        self._errors = ErrorCollector()
        self._stored_versions: dict[str, list[Version]] = {}  # by dataset
        self.split_references: dict[str, Path] = {}
        self.input_files = InputFiles()
        self.tracker = DependencyTracker(options.config, options.uses_conda)
        self.repository = ResultsRepository(options.config.results)
        self.repository.check_ownership()
        # Reading the log rejects a newer format before anything is added to it.
        self._event_log = EventLog(self.repository)
        self._members = self._expand_models()
        self.datasets = self._read_datasets()

    def _expand_models(self) -> dict[str, list[Member]]:
        """Return a mapping from each key under `models` to the `Member` objects it expands to.

        Raise one InputError that lists the errors of `expand_members`, or else those of
        `iter_config_errors`, if there are any.
        """
        members_by_name = {}
        for name in self._config.models:
            with self._errors.capture_error():
                members_by_name[name] = expand_members(name, self._config)
        self._errors.raise_if_any()
        all_members = [member for members in members_by_name.values() for member in members]
        self._errors.messages += iter_config_errors(self._config, all_members)
        self._errors.raise_if_any()
        return members_by_name

    def _read_datasets(self) -> dict[str, PlannedDataset]:
        """Read each dataset on which a model is evaluated, and return the datasets by name.

        A dataset that cannot be read is omitted. Each InputError is added to `_errors` instead of
        being raised.
        """
        config = self._config
        datasets = {}
        for name, dataset_config in config.datasets.items():
            if not any(self._is_evaluated_on(model_name, name) for model_name in config.models):
                continue
            with self._errors.capture_error():
                datasets[name] = PlannedDataset(name, dataset_config, self.input_files)
                self._errors.messages += list_default_input_errors(
                    config, name, datasets[name].data
                )
        return datasets

    def _is_evaluated_on(self, model_name: str, dataset_name: str | None) -> bool:
        return dataset_name in (self._config.models[model_name].datasets or self._config.datasets)

    def needs_evaluation(self, spec: EvaluationSpec) -> bool:
        """Return whether an `evaluate` task must be scheduled for `spec`.

        Return False if `spec.error` is set. Otherwise return True in any of these cases:

        - The version of `spec` is not stored.
        - The run forces any step with `--forceall` or `--forcerun`.
        - The run lists cached tasks too, as `--dag` does.
        - An earlier run recomputed scores or metrics that differed from the stored values.
        """
        if spec.error:
            return False
        if find_stored_version(spec, self.repository) is None:
            return True
        options = self._options
        return options.includes_cached_tasks or bool(options.forced_steps) or spec.has_mismatch

    def build_specs(self, choices: Choices | None) -> list[EvaluationSpec]:
        """Return an `EvaluationSpec` for each model on each of its datasets, in the config's order.

        `choices` is the result of `make_choices`, and matters only if `evaluation.choose_on` is
        set. In that case, a `choices` of None gives the specs of the `choose_on` dataset, and any
        other value gives the specs of all other datasets. Validation errors are combined into one
        InputError.
        """
        choose_on = self._config.evaluation.choose_on
        specs = []
        for name in self.datasets:
            if choose_on is None:
                specs += self._build_dataset_specs(name, {})
            elif name == choose_on:
                if choices is None:
                    specs += self._build_dataset_specs(name, {})
            elif choices is None:
                self._build_dataset_specs(name, None)  # only to find errors before any job runs
            else:
                specs += self._build_dataset_specs(name, choices)
        self._errors.raise_if_any()
        return specs

    def _build_dataset_specs(
        self, dataset_name: str, choices: Choices | None
    ) -> list[EvaluationSpec]:
        """Return an `EvaluationSpec` for each model and series member on `dataset_name`.

        `choices` maps model names to the series members and thresholds that were selected on the
        `choose_on` dataset, and is empty if no selection applies. Pass None to validate the models
        before that selection has been made. An invalid model is omitted, and its error is added to
        `_errors`.
        """
        config = self._config
        choose_on = config.evaluation.choose_on
        choice_dataset = None
        if choose_on is not None and choose_on != dataset_name:
            choice_dataset = self.datasets.get(choose_on)
        builder = SpecBuilder(
            self.datasets[dataset_name], choice_dataset, config.evaluation, self.tracker
        )
        specs_by_model: dict[str, list[EvaluationSpec]] = {}

        def get_model_specs(model_name: str) -> list[EvaluationSpec]:
            if model_name not in specs_by_model:
                choice = None
                if choices is not None:
                    choice = choices.get(model_name)
                elif self._is_evaluated_on(model_name, choose_on):
                    choice = Choice(dataset=str(choose_on), member=None)  # a placeholder
                member_names = config.models[model_name].ensemble or ()
                ensemble = [find_ensemble_member(model_name, name) for name in member_names]
                specs = self._build_model_specs(builder, model_name, choice, ensemble)
                specs_by_model[model_name] = specs
            return specs_by_model[model_name]

        def find_ensemble_member(ensemble_name: str, member_name: str) -> EvaluationSpec:
            for model_name, members in self._members.items():
                names = [model_name, *(member.name for member in members)]
                if member_name in names and self._is_evaluated_on(model_name, dataset_name):
                    for spec in get_model_specs(model_name):
                        if spec.name == member_name or (spec.choice and choices is None):
                            return spec
            hint = "List only models or series members that are evaluated on that dataset."
            series_members = self._members.get(member_name)
            if series_members and not self._is_evaluated_on(member_name, dataset_name):
                hint = (
                    f'Add "{dataset_name}" to models.{member_name}.datasets, or remove'
                    f' "{member_name}" from the ensemble.'
                )
            elif series_members and series_members[0].series:
                hint = (
                    f'"{member_name}" is a series, so list its members by name, such as'
                    f' "{series_members[0].name}".'
                )
            raise InputError(
                f'models.{ensemble_name}.ensemble lists "{member_name}", which is not a single'
                f' model on dataset "{dataset_name}".\n{hint}'
            )

        dataset_specs = []
        for model_name in config.models:
            if self._is_evaluated_on(model_name, dataset_name):
                with self._errors.capture_error():
                    dataset_specs += get_model_specs(model_name)
        return dataset_specs

    def _build_model_specs(
        self,
        builder: SpecBuilder,
        model_name: str,
        choice: Choice | str | None,
        ensemble: list[EvaluationSpec],
    ) -> list[EvaluationSpec]:
        """Return a validated `EvaluationSpec` from `builder` for each member of `model_name`.

        `choice` is the selection that was made for the model on the `choose_on` dataset, an error
        message if that selection failed, or None. If `choice` names a series member, only that
        member is built, and is renamed to `model_name`. `ensemble` has the specs of the models that
        `model_name` combines, and is empty unless the model is an ensemble.

        If `choice` is an error message or a spec in `ensemble` has an error, return one spec with
        `error` set. An invalid member, such as a corrupt checkpoint, also gets a spec with `error`
        set. Raise InputError if every member is invalid.
        """
        dataset_name = builder.dataset.name
        if isinstance(choice, str):
            member = Member(model_name, self._config.models[model_name])
            return [EvaluationSpec(dataset=dataset_name, member=member, error=choice)]
        members = self._members[model_name]
        if choice and choice.member:
            members = [
                Member(model_name, member.model)
                for member in members
                if member.name == choice.member
            ]
        for member_spec in ensemble:
            if member_spec.error:
                message = f'the ensemble\'s member "{member_spec.name}" failed: {member_spec.error}'
                return [EvaluationSpec(dataset=dataset_name, member=members[0], error=message)]
        specs = []
        for member in members:
            try:
                spec = builder.build_spec(member, choice, ensemble)
                if self.needs_evaluation(spec):
                    validate_spec(spec, builder.dataset.data)
                    self._check_seeded_split(spec, builder.dataset)
            except InputError as error:
                spec = EvaluationSpec(dataset=dataset_name, member=member, error=str(error))
            specs.append(spec)
        if all(spec.error for spec in specs):
            raise InputError(str(specs[0].error))
        return specs

    def _check_seeded_split(self, spec: EvaluationSpec, dataset: PlannedDataset) -> None:
        """Raise InputError if a random split now gives a trained model different validation rows.

        The row indices of `dataset` are compared with those of the stored versions of the model in
        `spec`. One such version is also recorded in `split_references`, so that the `evaluate` step
        can repeat the check by row content. Do nothing if the split does not use a random seed, or
        if the version of `spec` is already stored.
        """
        if not dataset.data.is_seeded or find_stored_version(spec, self.repository) is not None:
            return
        if dataset.name not in self._stored_versions:
            self._stored_versions[dataset.name] = self.repository.list_versions(dataset.name)
        stored_versions = self._stored_versions[dataset.name]
        versions = split_guards.find_constraining_versions(spec, stored_versions, self._event_log)
        for version in versions:
            split_guards.check_validation_rows(spec, dataset.data, version)
        reference: Version | None
        if versions:
            reference = versions[0]
        else:
            reference = split_guards.find_last_scores_version(
                spec, stored_versions, self._event_log
            )
        if reference:
            self.split_references[spec.label] = reference.path
