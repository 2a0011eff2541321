"""Generation of methods.md: one paragraph per dataset, from the manifests of its versions."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rocflow.analysis.leaderboard import LeaderboardEntry
from rocflow.analysis.part_counts import PartCounts
from rocflow.figures.thresholds import ARGMAX_RULE
from rocflow.formatting import join_list
from rocflow.report.datasets import DatasetReport, get_threshold_dataset
from rocflow.report.input_schema import describe_inputs
from rocflow.report.number_formats import format_count
from rocflow.stats.methods_text import StudyDesign, describe_study
from rocflow.store.manifest import Manifest
from rocflow.store.parameters import format_parameter_value
from rocflow.store.redaction import REDACTED

_MAX_LISTED_NAMES = 20  # per sentence
# An underscore inside a word is not Markdown syntax, so it is not escaped.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>$&~|#]|(?<![^\W_])_|_(?![^\W_])")
# By check id: the findings that bias the metrics, and that a paper must therefore disclose.
_LEAK_CLAUSES = {
    "duplicate-rows": "some validation rows were copies of training rows",
    "group-leak": "some groups had rows in both the training and the validation data",
    "choice-leak": "some rows or groups were also in the dataset that was used to fit the model or"
    " to choose its member or thresholds",
    "label-leak": "an input column revealed the label",
    "unknown-labels": "rows were left out because their label was not known",
}


def _escape_markdown(name: object) -> str:
    """Return `str(name)` with Markdown syntax escaped and each run of whitespace as one space."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(str(name).split()))


def _join_names(names: Sequence[object], escape: Callable[[object], str] = _escape_markdown) -> str:
    """Join `names` as "a, b and c", applying `escape` to each name.

    If there are more than `_MAX_LISTED_NAMES` names, the text ends with a count of the omitted
    names, such as "and 4 more".
    """
    return join_list(list(map(escape, names)), _MAX_LISTED_NAMES, last_separator=" and ")


def _describe_sample(report: DatasetReport) -> str:
    """Return the first sentence of the methods.md paragraph for the dataset of `report`.

    The sentence names the models, and gives the number of validation rows and of any groups. If
    scores were aggregated by group, only the groups are counted. The sentence also gives the number
    of positives, if known, or the number of classes if there is no positive class.
    """
    leaderboard = report.leaderboard
    manifest = report.manifest
    models = [entry.model for entry in leaderboard.entries]
    sample_text = format_count(manifest.rows, "group" if report.aggregation else "row")
    if report.group_count and not report.aggregation:
        sample_text += f" from {format_count(report.group_count, 'group')}"
    if leaderboard.positive is None:
        sample_text += f", with {report.class_count_text}"
    elif report.positive_count is not None:
        fraction = report.positive_count / manifest.rows
        class_name = _escape_markdown(leaderboard.positive)
        sample_text += f"; {report.positive_count:,} ({fraction:.1%}) were positive ({class_name})"
    model_count_text = format_count(len(models), "model")
    return f"We evaluated {model_count_text} ({_join_names(models)}) on {sample_text}."


def _join_alternatives(values: Sequence[object]) -> str:
    return " or ".join(map(_escape_markdown, values))


def _describe_random_sampling(split: Mapping[str, Any]) -> str:
    """Return a phrase that describes a random split, such as "stratified by class, with seed 0".

    `split` is the "split" entry of a manifest's version inputs, and must have a "seed" key.
    """
    phrases = []
    if split.get("stratify"):
        phrases.append("stratified by class")
    if split.get("by_group"):
        phrases.append("keeping each group together")
    phrases.append(f"with seed {split['seed']}")
    return ", ".join(phrases)


def _describe_cross_validation(split: Mapping[str, Any], part_counts: PartCounts) -> str:
    """Return two sentences that state the fold and repeat counts and how the folds were assigned.

    `split` is the "split" entry of a manifest's version inputs. The folds are described as random
    if `split` has a "seed" key, and otherwise as given with the data.
    """
    design = f"{part_counts.fold_count}-fold cross-validation"
    if part_counts.repeat_count > 1:
        design += f", repeated {part_counts.repeat_count} times"
    if "seed" in split:
        fold_source = f"drawn at random, {_describe_random_sampling(split)}"
    else:
        fold_source = "given with the data"
    return f"We used {design}. The folds were {fold_source}."


def _describe_split(report: DatasetReport) -> str | None:
    """Return the methods.md sentences that describe how the validation rows were selected.

    Returns None if the manifest of `report` records no recognised type of split.
    """
    manifest = report.manifest
    split: Mapping[str, Any] = manifest.version_inputs.get("split", {})
    part_counts = PartCounts.from_manifest(manifest)
    if part_counts.fold_count:
        return _describe_cross_validation(split, part_counts)
    opening = "The validation rows were"
    if "seed" in split:
        size = split["validation"]
        size_text = f"{100 * size:g}%" if size < 1 else f"{size:,.0f}"
        sampling_text = _describe_random_sampling(split)
        return f"{opening} held out at random ({size_text} of the rows), {sampling_text}."
    if split.get("by") == "a file":
        variable = "the splitting variable"
    else:
        variable = _escape_markdown(split.get("by"))
    if "is" in split:
        sentences = f"{opening} those in which {variable} was {_join_alternatives(split['is'])}."
        if split.get("train"):
            training_values = _join_alternatives(split["train"])
            sentences += f" The training rows were those in which it was {training_values}."
        return sentences
    if "from" in split:
        start = _escape_markdown(split["from"])
        return f"{opening} those in which {variable} was {start} or later."
    if "last" in split:
        return f"{opening} those in the last {_escape_markdown(split['last'])} of {variable}."
    if "rows" in split:
        return f"{opening} a fixed subset of {manifest.dataset_rows:,} rows."
    if split.keys() - {"where"} == {"picked"}:
        return "The dataset was not split."
    return None


def _describe_exclusions(report: DatasetReport) -> Iterator[str]:
    """Yield the methods.md sentences about rows and models that were left out of the evaluation.

    The sentences cover the row filters of the config key `where`, unknown labels, the aggregation
    of rows by group, models that were evaluated on fewer rows than the others, and failed models.
    """
    leaderboard = report.leaderboard
    manifest = report.manifest
    for column, values in manifest.version_inputs.get("split", {}).get("where", {}).items():
        column_name = _escape_markdown(column)
        if values == REDACTED:  # an earlier release treated the column name as a secret's key
            yield f"Only rows with certain values of {column_name} were used."
        else:
            yield f"Only rows in which {column_name} was {_join_alternatives(values)} were used."
    if manifest.version_inputs.get("settings", {}).get("unknown"):
        if report.is_multilabel:
            yield "Each label was evaluated on the rows in which it was known."
        elif not any(finding.check == "unknown-labels" for finding in leaderboard.findings):
            yield "Rows whose label was not known were left out."
    if report.aggregation:
        yield f"A group's score was the {report.aggregation} of its rows' scores."
    for entry in leaderboard.entries[:_MAX_LISTED_NAMES]:
        if entry.manifest.rows == manifest.rows:
            continue
        sample_text = format_count(entry.manifest.rows, "group" if report.aggregation else "row")
        if any(finding.check == "missing-scores" for finding in entry.manifest.findings):
            sample_text = f"the {sample_text} for which it had a score"
        yield f"The model {_escape_markdown(entry.model)} was evaluated on {sample_text}."
    if failed_models := [result.model for result in leaderboard.failures]:
        yield f"We could not evaluate {_join_names(failed_models)}."


def _describe_leaks(report: DatasetReport) -> Iterator[str]:
    """Yield a methods.md sentence for each check in `_LEAK_CLAUSES` that reported a finding.

    Each sentence warns that the metrics may be too optimistic. The affected models are named,
    unless every model is affected. Any input column that reveals the label is named too. If
    validation rows or groups were also used in training, a final sentence says that the AUC is also
    reported without those rows.
    """
    entries = report.leaderboard.entries
    for check, clause in _LEAK_CLAUSES.items():
        models = [
            entry.model
            for entry in entries
            if any(finding.check == check for finding in entry.manifest.findings)
        ]
        if not models:
            continue
        opening = clause if len(models) == len(entries) else f"For {_join_names(models)}, {clause}"
        findings = (finding for finding in report.leaderboard.findings if finding.check == check)
        if columns := list(dict.fromkeys(finding.column for finding in findings if finding.column)):
            opening += f" ({_join_names(columns)})"
        yield f"{opening[0].upper()}{opening[1:]}, so the metrics may be too optimistic."
    if report.leaderboard.has_leak:
        yield "The AUC is also given on the unseen rows alone."


def _describe_estimator(manifest: Manifest) -> str:
    """Return a noun phrase that describes the estimator in `manifest` and its training data.

    An example is "sklearn.svm.SVC(C=1), fitted on 800 training rows". If the training rows came
    from the dataset that the config key `choose_on` names, the phrase also names that dataset.
    Otherwise, with cross-validation, the phrase says that the estimator was fitted on each fold.
    """
    import_path = manifest.version_inputs["model"]["estimator"]
    params = ", ".join(
        f"{key}={format_parameter_value(value)}" for key, value in manifest.params.items()
    )
    call_text = _escape_markdown(f"{import_path}({params})")
    class_name = manifest.runtime_info.get("estimator")
    if class_name and import_path.rpartition(".")[2] != class_name:
        call_text = f"the {_escape_markdown(class_name)} that {call_text} returned"
    row_count = manifest.runtime_info.get("training_rows")
    rows_text = (
        f"{row_count:,} training rows" if isinstance(row_count, int) else "the training rows"
    )
    if manifest.chosen:
        dataset = _escape_markdown(manifest.chosen["on"])
        return f"{call_text}, fitted on {rows_text} of the dataset {dataset}"
    if PartCounts.from_manifest(manifest).fold_count:
        return f"{call_text}, fitted anew on each fold's training rows"
    return f"{call_text}, fitted on {rows_text}"


def _describe_models(report: DatasetReport) -> Iterator[str]:
    """Yield the methods.md sentences that describe how the models in `report` were built.

    Only the `_MAX_LISTED_NAMES` top-ranked models are described. The sentences cover estimators
    that rocflow fitted, ensembles, models whose lower scores are positive (`direction: lower`), and
    rocflow's preprocessing of tables (`preprocess: tabular`). Other models get no sentence.
    """
    tabular_models = []
    for entry in report.leaderboard.entries[:_MAX_LISTED_NAMES]:
        name = _escape_markdown(entry.model)
        model_inputs = entry.manifest.version_inputs.get("model", {})
        members = [key.removeprefix("member ") for key in model_inputs if key.startswith("member ")]
        if "estimator" in model_inputs:
            yield f"The model {name} was {_describe_estimator(entry.manifest)}."
        elif members:
            yield f"The model {name} was the mean of the probabilities of {_join_names(members)}."
        if entry.manifest.layout.direction == "lower":
            yield f"Lower values of {name} meant positive."
        if model_inputs.get("preprocess") == "tabular":
            tabular_models.append(entry.model)
    if tabular_models:
        yield (
            f"For {_join_names(tabular_models)}, missing numbers were replaced by the median and"
            " marked, numbers were standardised and text was one-hot encoded, all as learned from"
            " the training rows."
        )


def _describe_threshold_source(
    report: DatasetReport, entry: LeaderboardEntry, escape: Callable[[object], str]
) -> str:
    """Return a phrase that states the origin of the decision threshold of the model in `entry`.

    If the threshold is an operating point that was selected on another dataset (`choose_on`), the
    phrase is "chosen on the dataset NAME for RULE", with `escape` applied to NAME. Otherwise the
    phrase is "the default" for a threshold of 0.5, and "as given with the model" for any other
    threshold. Returns "" if the model has no threshold.
    """
    manifest = entry.manifest
    thresholds = manifest.layout.thresholds
    if thresholds is None:
        return ""
    dataset = get_threshold_dataset(manifest)
    settings = manifest.version_inputs.get("settings", {})
    points = report.model_details[entry.model].operating_points
    has_points = bool(settings.get("operating_points") and points)
    if dataset and has_points and points[0].stored_threshold in thresholds:
        return f"chosen on the dataset {escape(dataset)} for {points[0].rule_text}"
    if set(thresholds) == {0.5}:
        return "the default"
    return "as given with the model"


def describe_decision_rules(
    report: DatasetReport, escape: Callable[[object], str] = _escape_markdown
) -> str:
    """Return a sentence that states how each model's scores were converted to predicted classes.

    The sentence gives each threshold and its origin, or says that the class with the largest score
    was predicted. Models with the same rule are listed together. Returns "" if no model in `report`
    predicts classes. `escape` is applied to model and dataset names.
    """
    rules_by_source: dict[str, dict[str, list[str]]] = {}
    for entry in report.leaderboard.entries:
        if rule := report.decision_rules[entry.model]:
            source = _describe_threshold_source(report, entry, escape)
            rules_by_source.setdefault(source, {}).setdefault(rule, []).append(entry.model)
    clauses = []
    for source, models_by_rule in rules_by_source.items():
        phrases = []
        for rule, models in list(models_by_rule.items())[:_MAX_LISTED_NAMES]:
            phrase = f"by predicting {rule}" if rule == ARGMAX_RULE else f"at {rule}"
            if len(models) != len(report.decision_rules):
                phrase += f" for {_join_names(models, escape)}"
            phrases.append(phrase)
        if len(models_by_rule) > _MAX_LISTED_NAMES:
            phrases.append("at their own thresholds for the others")
        quantifier = "each " if len(phrases) > 1 else ""
        joined_phrases = join_list(phrases, len(phrases), last_separator=" and ")
        clauses.append(f"{joined_phrases}, {quantifier}{source}" if source else joined_phrases)
    opening = "Accuracy, precision, recall and the other rates were found"
    return f"{opening} {'; '.join(clauses)}." if clauses else ""


def describe_operating_point_source(
    report: DatasetReport, escape: Callable[[object], str] = _escape_markdown
) -> str:
    """Return a noun phrase for the data on which the operating points' thresholds were chosen.

    The phrase is "these rows" if `report.threshold_dataset` is None. Otherwise it names that
    dataset, and any `report.locally_tuned_models` as exceptions. `escape` is applied to the names.
    """
    if report.threshold_dataset is None:
        return "these rows"
    source = f"the dataset {escape(report.threshold_dataset)}"
    if report.locally_tuned_models:
        return f"{source}, but for {_join_names(report.locally_tuned_models, escape)} on these rows"
    return source


def _describe_thresholds(report: DatasetReport) -> Iterator[str]:
    """Yield the methods.md sentences about the thresholds of the models in `report`.

    The first item is the result of `describe_decision_rules`, which may be "". If any model has
    operating points, a second sentence states their targets, such as "sensitivity ≥ 0.9", and the
    data on which their thresholds were selected.
    """
    yield describe_decision_rules(report)
    points = (
        point for details in report.model_details.values() for point in details.operating_points
    )
    if rules := list(dict.fromkeys(point.rule_text for point in points)):
        rules = [rule.replace("Youden", "the highest Youden's index") for rule in rules]
        source = describe_operating_point_source(report)
        rule_list = _join_names(rules, str)
        yield f"Operating points had the thresholds that gave {rule_list} on {source}."


def _describe_model_selection(report: DatasetReport) -> Iterator[str]:
    """Yield the methods.md sentences about results that involve several trained models.

    The sentences state the following, where they apply:

    - Which member of a series was selected on the dataset that `choose_on` names.
    - How many models, each trained on a different fold, scored all validation rows.
    - How many seeds a model had.
    """
    models_by_fold_model_count: dict[int, list[str]] = {}
    models_by_seed_count: dict[int, list[str]] = {}
    for entry in report.leaderboard.entries:
        chosen = entry.manifest.chosen or {}
        if chosen.get("member") and chosen["member"] != entry.model:
            member = _escape_markdown(chosen["member"])
            yield (
                f"The model {_escape_markdown(entry.model)} stands for {member}, the best member of"
                f" its series on the dataset {_escape_markdown(chosen['on'])}."
            )
        counts = PartCounts.from_manifest(entry.manifest)
        if counts.fold_model_count > 1:
            models_by_fold_model_count.setdefault(counts.fold_model_count, []).append(entry.model)
        if counts.seed_count > 1:
            models_by_seed_count.setdefault(counts.seed_count, []).append(entry.model)
    for fold_count, models in sorted(models_by_fold_model_count.items()):
        names = _join_names(models)
        yield f"For {names}, the models of {fold_count} training folds each scored every row."
    for seed_count, models in sorted(models_by_seed_count.items()):
        yield f"There were {seed_count} seeds of {_join_names(models)}."


def _describe_statistics(report: DatasetReport) -> Iterator[str]:
    """Yield the methods.md sentences about averaging, ranking, confidence intervals and tests."""
    leaderboard = report.leaderboard
    manifest = report.manifest
    all_details = report.model_details.values()
    if report.is_multilabel:
        yield "Accuracy is the share of rows whose labels were all right."
        yield "The AUC, average precision and other rates are macro averages over the labels."
    elif leaderboard.positive is None:
        yield (
            "The AUC, average precision, precision, recall and F1 are macro averages of each class"
            " against the rest."
        )
    if len(leaderboard.entries) > 1:
        yield f"Models were ranked by {_escape_markdown(leaderboard.label)}."
    if leaderboard.baseline and leaderboard.pairs:
        yield f"Each was compared with the baseline, {_escape_markdown(leaderboard.baseline)}."
    settings = leaderboard.entries[0].version.get_settings()
    part_counts = PartCounts.from_manifest(manifest)
    all_part_counts = [PartCounts.from_manifest(entry.manifest) for entry in leaderboard.entries]
    has_operating_points = any(details.operating_points for details in all_details)
    study = StudyDesign(
        methods={method for details in all_details for method in details.interval_methods},
        confidence=settings.confidence,
        resamples=settings.resamples,
        intervals=settings.intervals,
        is_grouped=report.is_grouped,
        is_dated="days.npy" in manifest.outputs,
        is_weighted=manifest.is_weighted,
        fold_count=part_counts.fold_count,
        repeat_count=part_counts.repeat_count,
        seed_count=max(counts.seed_count for counts in all_part_counts),
        fold_model_count=max(counts.fold_model_count for counts in all_part_counts),
        model_count=len(leaderboard.entries) if leaderboard.pairs else 1,
        has_baseline=leaderboard.baseline is not None,
        has_slice_tests=any(result.test for details in all_details for result in details.slices),
        has_operating_points=has_operating_points and not report.locally_tuned_models,
        has_frozen_thresholds=report.threshold_dataset is not None,
        has_user_metrics=bool(manifest.version_inputs.get("settings", {}).get("metrics")),
    )
    yield from describe_study(study)


def _list_used_libraries(manifest: Manifest) -> dict[str, str]:
    """Return the release number of each library that `manifest` records, by library name.

    OpenVINO is omitted unless it computed the scores, because a manifest can list OpenVINO even if
    another inference engine was used.
    """
    engine = manifest.runtime_info.get("engine")  # by part, if the parts differ
    engines = engine.values() if isinstance(engine, dict) else [engine]
    return {
        "Python" if name == "python" else name: version
        for name, version in manifest.libraries.items()
        if name != "openvino" or name in engines
    }


def _describe_software(report: DatasetReport) -> Iterator[str]:
    """Yield the methods.md sentences that identify the software and the stored results.

    The first sentence lists the libraries with their release numbers. The second sentence lists
    each model in `report` as MODEL@VERSION, and is omitted if there are more than
    `_MAX_LISTED_NAMES` models.
    """
    manifests = [entry.manifest for entry in report.leaderboard.entries]
    libraries = {
        f"{name} {version}": name
        for manifest in manifests
        for name, version in _list_used_libraries(manifest).items()
    }
    sort_priorities = {"rocflow": 0, "Python": 1}
    sorted_libraries = sorted(
        libraries, key=lambda library: sort_priorities.get(libraries[library], 2)
    )
    yield f"The analysis used {_join_names(sorted_libraries)}."
    if len(manifests) <= _MAX_LISTED_NAMES:
        versions = [f"{manifest.model}@{manifest.version}" for manifest in manifests]
        yield f"The stored results are {_join_names(versions)}."


_SENTENCE_GENERATORS = (
    _describe_exclusions,
    _describe_leaks,
    _describe_model_selection,
    _describe_models,
    _describe_thresholds,
    _describe_statistics,
    _describe_software,
)


def format_methods_markdown(reports: Sequence[DatasetReport]) -> str:
    """Return the text of methods.md, with a heading and a paragraph for each of `reports`."""
    sections = ["# Methods"]
    for report in reports:
        sentences = [
            _describe_sample(report),
            _describe_split(report),
            *describe_inputs(report, _escape_markdown),
        ]
        for generate_sentences in _SENTENCE_GENERATORS:
            sentences += generate_sentences(report)
        sections += [f"## {_escape_markdown(report.name)}", " ".join(filter(None, sentences))]
    return "\n\n".join(sections) + "\n"
