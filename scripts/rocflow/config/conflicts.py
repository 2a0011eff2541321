"""Cross-field validation: config values that are valid individually but conflict in combination."""

import graphlib
import math
from collections import Counter
from collections.abc import Iterator

from rocflow.config.document import KeyPath, ValidationIssue
from rocflow.config.field_types import MAX_MODELS, MAX_SEEDS, SEED_LIMIT, validate_directory_name
from rocflow.config.grids import expand_grid
from rocflow.config.paths import is_pattern
from rocflow.config.references import format_unknown_name
from rocflow.config.schema import Config, GateConfig, ModelConfig
from rocflow.stats.metrics import METRICS
from rocflow.stats.settings import get_metric_definitions

_KeyIssue = tuple[str, str]  # a key of one model or gate, and the message about it


def find_conflicts(config: Config) -> list[ValidationIssue]:
    """Return a (key path, message) pair for each conflict between values in `config`.

    The checks cover each model's `seeds`, `grid` and `datasets`, as well as `evaluation.rank_by`
    and the gates. Ensembles and references to series members are also checked, but only if no model
    has a problem with its `seeds`, `grid` or `datasets`.
    """
    issues: list[ValidationIssue] = []
    for name, model in config.models.items():
        model_issues = [
            *_iter_seed_issues(model),
            *_iter_grid_issues(name, model),
            *_iter_dataset_issues(config, model),
        ]
        issues += [(("models", name, key), message) for key, message in model_issues]
    if not issues:  # these checks expand every grid, and an invalid one may be too large
        issues += _iter_member_issues(config)
        issues += _iter_ensemble_issues(config)
    ranking_message = _find_ranking_issue(config)
    if ranking_message:
        issues.append((("evaluation", "rank_by"), ranking_message))
    for gate_index, gate in enumerate(config.gates):
        for key, message in _iter_gate_issues(config, gate):
            issues.append((("gates", gate_index, key), message))
    return issues


def _get_model_path(model: ModelConfig) -> str:
    """Return the path or glob pattern in `model.file` or `model.scores.file`.

    Returns "" if neither is set.
    """
    if model.file:
        return str(model.file)
    if model.scores and model.scores.file:
        return str(model.scores.file)
    return ""


def _uses_placeholder(model: ModelConfig, placeholder: str) -> bool:
    """Return whether the text `placeholder`, such as "{fold}", occurs in the config of `model`.

    The values that are searched are `file`, `scores.file`, `scores.column`, `params` and `grid`.
    """
    score_column = model.scores.column if model.scores else None
    values = (_get_model_path(model), score_column, model.params, model.grid)
    return any(placeholder in str(value) for value in values)


def _has_parts(model: ModelConfig) -> bool:
    """Return whether `model` is configured to give separate predictions for each seed or fold.

    This holds if `model` sets `seeds`, or uses the placeholder "{fold}" or "{seed}".
    """
    if model.seeds:
        return True
    return _uses_placeholder(model, "{fold}") or _uses_placeholder(model, "{seed}")


def _iter_seed_issues(model: ModelConfig) -> Iterator[_KeyIssue]:
    """Yield a (config key, error message) pair for each problem with `model.seeds`.

    The seeds must be distinct and from 0 to 2**32 - 1, and there must be 1 to `MAX_SEEDS` of them.
    An `estimator` model must not also set a fixed `random_state`. Every other kind of model must
    use the "{seed}" placeholder. Yields nothing if `seeds` is not set.
    """
    if model.seeds is None:
        return
    distinct_count = len(set(model.seeds))
    invalid_seeds = [seed for seed in model.seeds if not 0 <= seed < SEED_LIMIT]
    if distinct_count != len(model.seeds) or not 0 < distinct_count <= MAX_SEEDS:
        message = (
            f"the list has {len(model.seeds):,} seeds, of which {distinct_count:,} are distinct.\n"
            f"List 1 to {MAX_SEEDS:,} seeds, each once"
        )
        yield "seeds", message
    elif invalid_seeds:
        yield "seeds", f"seed {invalid_seeds[0]} is out of range.\nUse seeds from 0 to 2**32 - 1"
    if model.estimator:
        random_state = (model.params | model.grid).get("random_state", "{seed}")
        if random_state != "{seed}":
            message = (
                "each seed is passed to the estimator as `random_state`, which `params` or `grid`"
                " also sets.\nRemove the `random_state` parameter"
            )
            yield "seeds", message
    elif not _uses_placeholder(model, "{seed}"):
        message = (
            'the seeds are unused, because the model has no "{seed}" placeholder.\n'
            'Write "{seed}" in `file`, `scores` or a value of `params`'
        )
        yield "seeds", message


def _iter_grid_issues(name: str, model: ModelConfig) -> Iterator[_KeyIssue]:
    """Yield a (config key, error message) pair for each problem with `model.grid`.

    `name` is the model's name in the config. The problems are a parameter that is also in `params`,
    a duplicate value, a number of combinations outside 1 to `MAX_MODELS`, and a combination whose
    generated name is not a valid directory name.
    """
    if not model.grid:
        return
    for key, values in model.grid.items():
        if key in model.params:
            yield (
                "grid",
                f"the parameter `{key}` is also in `params`.\n"
                f"Remove `{key}` from either `params` or `grid`",
            )
        value_counts = Counter(map(repr, values))
        if len(value_counts) < len(values):
            [(duplicate, _)] = value_counts.most_common(1)
            message = (
                f"the parameter `{key}` lists a value twice: {duplicate}.\nRemove the duplicate"
            )
            yield "grid", message
    combination_count = math.prod(map(len, model.grid.values()))
    if not 0 < combination_count <= MAX_MODELS:
        hint = "List fewer values" if combination_count else "List at least one value per parameter"
        message = (
            f"the grid has {combination_count:,} combinations; expected 1 to {MAX_MODELS:,}.\n"
            f"{hint}"
        )
        yield "grid", message
        return
    try:
        for member_name in expand_grid(name, model):
            validate_directory_name(member_name)
    except ValueError as error:
        yield "grid", f"the member name {error}"


def _iter_dataset_issues(config: Config, model: ModelConfig) -> Iterator[_KeyIssue]:
    """Yield a (config key, error message) pair for each dataset problem of `model`.

    `model.datasets` must not be an empty list. An already trained model, defined by `file` or
    `function`, may be evaluated on a cross-validated dataset only if the model uses the "{fold}"
    placeholder and the cross-validation is not repeated.
    """
    if model.datasets == ():
        yield "datasets", "the list is empty.\nList at least one dataset"
    if not (model.file or model.function):
        return
    key = "file" if model.file else "function"
    for dataset_name in config.get_dataset_names(model):
        split = config.datasets[dataset_name].split
        if split.folds is None:
            continue
        if not _uses_placeholder(model, "{fold}"):
            message = (
                f'dataset "{dataset_name}" has folds, and an already trained model may have been'
                ' trained on their validation rows.\nUse "{fold}" to specify one model per fold,'
                " or exclude that dataset with `datasets`"
            )
            yield key, message
        elif (split.repeats or 1) > 1:
            message = (
                f'dataset "{dataset_name}" repeats its folds, so "{{fold}}" does not identify a'
                " model's training rows.\nRemove `repeats`, or exclude that dataset with `datasets`"
            )
            yield key, message


def _find_series_name(config: Config, member_name: str) -> str | None:
    """Return the key in `config.models` that defines the model `member_name`, or None.

    An entry defines the model if the entry has that exact name, or has a `grid` that generates that
    name. An entry whose path is a glob pattern is assumed to define every name that starts with the
    entry's name and a hyphen, because the pattern is not expanded here.
    """
    if member_name in config.models:
        return member_name
    for name, model in config.models.items():
        if not member_name.startswith(f"{name}-"):
            continue
        if model.grid:
            if member_name in expand_grid(name, model):
                return name
        elif is_pattern(_get_model_path(model)):
            return name
    return None


def _iter_member_issues(config: Config) -> Iterator[ValidationIssue]:
    """Yield a (key path, message) pair for each reference in `config` to an undefined model.

    The references are `evaluation.baseline`, each gate's `model`, and the items of each `ensemble`.
    """
    references: list[tuple[KeyPath, str | None]] = [
        (("evaluation", "baseline"), config.evaluation.baseline)
    ]
    for gate_index, gate in enumerate(config.gates):
        references.append((("gates", gate_index, "model"), gate.model))
    for name, model in config.models.items():
        references += [(("models", name, "ensemble"), member) for member in model.ensemble or ()]
    for key_path, member_name in references:
        if member_name is not None and _find_series_name(config, member_name) is None:
            yield key_path, format_unknown_name("model", member_name, _list_model_names(config))


def _list_model_names(config: Config) -> list[str]:
    """Return the keys of `config.models`, then the model names that each `grid` generates."""
    names = list(config.models)
    for name, model in config.models.items():
        if model.grid:
            names += expand_grid(name, model)
    return names


def _iter_ensemble_issues(config: Config) -> Iterator[ValidationIssue]:
    """Yield a (key path, message) pair for each model that an ensemble lists but cannot average.

    Also yields one pair if any ensemble contains itself, directly or through other ensembles.
    """
    ensembles = {name: model.ensemble for name, model in config.models.items() if model.ensemble}
    for name, member_names in ensembles.items():
        for member_name in member_names:
            for message in _iter_ensemble_member_messages(config, config.models[name], member_name):
                yield ("models", name, "ensemble"), message
    try:
        graphlib.TopologicalSorter(ensembles).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        message = (
            f"the ensemble contains itself: {' in '.join(cycle)}.\n"
            "Remove one of these models from its ensemble"
        )
        yield ("models", cycle[0], "ensemble"), message


def _iter_ensemble_member_messages(
    config: Config, ensemble: ModelConfig, member_name: str
) -> Iterator[str]:
    """Yield a message for each reason why `ensemble` cannot average the model `member_name`.

    The possible reasons are:

    - The model is the only one that `ensemble` lists, and has neither seeds nor folds to average.
    - `member_name` names a whole `grid` instead of one combination of parameters.
    - The model is not evaluated on every dataset of `ensemble`.

    Yields nothing if `config` does not define `member_name`.
    """
    series_name = _find_series_name(config, member_name)
    if series_name is None:
        return  # `_iter_member_issues` reports it
    model = config.models[series_name]
    if ensemble.ensemble == (member_name,) and not _has_parts(model):
        yield (
            f'the only member, "{member_name}", has one set of scores, so there is nothing to'
            " average.\nList at least two models, or one that has `seeds`, {seed} or {fold}"
        )
    if series_name == member_name and model.grid:
        example_name = next(iter(expand_grid(member_name, model)))
        yield (
            f'"{member_name}" is a series; expected a single model.\n'
            f"List one of its members, such as {example_name}"
        )
    missing_names = set(config.get_dataset_names(ensemble)) - set(config.get_dataset_names(model))
    if missing_names:
        yield (
            f'the member "{member_name}" is not evaluated on "{min(missing_names)}".\n'
            "Exclude that dataset from the ensemble with `datasets`"
        )


def _find_metric_issue(config: Config, name: str) -> str | None:
    """Return why the metric `name` cannot be used in a ranking or a gate, or None if it can.

    A metric cannot be used if its name is unknown or it has no confidence interval. `partial_auc`
    also cannot be used unless `evaluation.max_fpr` is set.
    """
    if name == "partial_auc" and config.evaluation.max_fpr is None:
        return "`partial_auc` requires a maximum false positive rate.\nSet `evaluation.max_fpr`"
    metric_names = [*METRICS, *config.evaluation.metrics]
    if name not in metric_names:
        return format_unknown_name("metric", name, metric_names)
    if not get_metric_definitions(config.evaluation)[name].has_interval:
        return (
            f"{name} has no confidence interval, which gates and rankings require.\n"
            "Use a metric that has an interval, such as `brier` or `log_loss`"
        )
    return None


def _find_ranking_issue(config: Config) -> str | None:
    """Return an error message if models cannot be ranked by the metric `evaluation.rank_by`.

    The metric must be accepted by `_find_metric_issue`, and must define whether higher or lower
    values are better. Returns None if both conditions hold.
    """
    name = config.evaluation.rank_by
    message = _find_metric_issue(config, name)
    if message:
        return message
    if get_metric_definitions(config.evaluation)[name].better is None:
        return (
            f"{name} cannot rank models, because neither higher nor lower values are better.\n"
            "Use a metric for which one direction is better, such as `roc_auc` or `log_loss`"
        )
    return None


def _iter_gate_issues(config: Config, gate: GateConfig) -> Iterator[_KeyIssue]:
    """Yield a (config key, error message) pair for each setting of `gate` that cannot be applied.

    The gate's `metric` must be usable, and must support the gate's `against`, `average`, `class`
    and `at`. `against: baseline` requires `evaluation.baseline`. If `evaluation.choose_on` is set,
    the operating point `at` must be listed in `evaluation.operating_points`.
    """
    evaluation = config.evaluation
    if gate.against == "baseline" and evaluation.baseline is None:
        yield "against", "no baseline model is configured.\nSet `evaluation.baseline`"
    message = _find_metric_issue(config, gate.metric)
    if message:
        yield "metric", message
        return
    metric = get_metric_definitions(evaluation)[gate.metric]
    if gate.against and metric.better is None:
        message = (
            f"models cannot be compared on {gate.metric}, because neither higher nor lower values"
            " are better.\nUse `at_least` or `at_most`"
        )
        yield "against", message
    if not metric.is_per_class and (gate.average or gate.class_):
        key = "average" if gate.average else "class"
        message = (
            f"{gate.metric} has one value for all classes, so the gate's `{key}` does not apply.\n"
            f"Remove `{key}`"
        )
        yield "metric", message
    if not gate.at:
        return
    if gate.metric in METRICS and not metric.is_thresholded:
        yield "at", f"{gate.metric} does not depend on a threshold.\nRemove `at`"
    elif evaluation.choose_on and gate.at not in evaluation.operating_points:
        message = (
            f"`choose_on` selects no threshold on dataset {evaluation.choose_on} for this operating"
            " point, because it is not in `evaluation.operating_points`.\n"
            "Add the value of `at` to that list"
        )
        yield "at", message
