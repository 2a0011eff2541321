"""Collects one model's leaks: validation rows or groups that were in training, and label leaks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rocflow.config.schema import LEAK_SLICE_NAME, UNSEEN_SLICE
from rocflow.data.duplicates import compute_column_digests
from rocflow.data.label_leaks import find_label_leaks
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.io.tables.rows import TableRows
from rocflow.records import Categorical, Finding, IntArray, Part, PartId
from rocflow.store.repository import ResultsRepository
from rocflow.store.training_records import load_training_record
from rocflow.workflow.planning.plan import Plan
from rocflow.workflow.planning.specs import EvaluationSpec, PartSpec
from rocflow.workflow.steps.common.dataset_overlap import are_mostly_unique
from rocflow.workflow.steps.duplicates import DuplicateSearchResult

# Codes of the slice `leak`, in which 0 is "unseen". A negative code is in no category.
_LEAKED_ROW_CODE = -1
_LEAKED_GROUP_CODE = 1


@dataclass(frozen=True)
class Leaks:
    """The leak findings of one model, and its leaking validation rows by fold."""

    findings: list[Finding]
    row_leak_indices: Mapping[PartId, IntArray]  # the rows that were in the training data
    group_leak_indices: Mapping[PartId, IntArray]  # the rows whose group was in training

    def add_leak_slice(self, part: Part, data: LoadedDataset) -> Part:
        """Return a copy of `part` with a slice variable `leak` that marks rows affected by a leak.

        `data` is the dataset of `part`. A validation row that was itself in the training data
        belongs to no slice of that variable. A row whose group was in the training data belongs to
        the slice "seen-group". Every other row belongs to the slice "unseen". Return `part`
        unchanged if no fold has such a leak.
        """
        has_row_leak = any(len(indices) for indices in self.row_leak_indices.values())
        if not has_row_leak and not self.group_leak_indices:
            return part
        fold_id = data.get_fold_id(part.id)
        codes = np.zeros(data.row_count, np.int8)
        if fold_id in self.group_leak_indices:
            codes[self.group_leak_indices[fold_id]] = _LEAKED_GROUP_CODE
        codes[self.row_leak_indices[fold_id]] = _LEAKED_ROW_CODE
        if part.rows is not None:
            codes = codes[part.rows]
        categories = ("unseen", "seen-group") if self.group_leak_indices else ("unseen",)
        leak_slice = Categorical(codes, categories)
        return replace(part, slices={LEAK_SLICE_NAME: leak_slice, **part.slices})


def find_leaks(
    plan: Plan,
    spec: EvaluationSpec,
    search_result: DuplicateSearchResult,
    input_columns: Collection[str] | None,
) -> Leaks:
    """Return the leak findings for the model of `spec`, and each fold's affected validation rows.

    The following count as leaks:

    - Validation rows that duplicate a training row, according to `search_result`.
    - Rows that also occur in the `choose_on` dataset, according to `search_result`.
    - Validation rows on which a model file from `rocflow export` was fitted.
    - Validation rows whose group also has training rows, unless the dataset is split by time.
    - Input columns that reveal the label. Only `input_columns`, the columns that the model reads,
      are reported. Pass None if the model reads all columns.
    """
    data = plan.load_dataset(spec.dataset)
    is_fitted = any(leaf_spec.member.model.estimator for leaf_spec in spec.iter_leaf_specs())
    overlap = search_result.overlap_if_fitted if is_fitted else search_result.overlap
    findings = [*overlap.findings, *_summarise_duplicates(search_result)]
    parts = [part for part in spec.list_leaf_parts() if not part.model.scores]

    fitted_indices = np.arange(0)
    for part in parts:
        fitted_indices = np.union1d(fitted_indices, _find_exported_training_rows(plan, data, part))
    if len(fitted_indices):
        findings.append(_describe_training_rows(data, len(fitted_indices)))
    if overlap.fitted_indices is not None:
        fitted_indices = np.union1d(fitted_indices, overlap.fitted_indices)
    row_leak_indices = dict.fromkeys(data.folds, fitted_indices)
    for fold_id, duplicates in search_result.duplicates_by_fold.items():
        duplicate_indices = data.get_split(fold_id).validation_indices[duplicates.duplicate_mask]
        row_leak_indices[fold_id] = np.union1d(fitted_indices, duplicate_indices)

    findings += _find_input_label_leaks(data, parts, input_columns)

    group_leak_indices = dict(data.group_leak_indices)
    if overlap.fitted_group_indices is not None and len(overlap.fitted_group_indices):
        findings.append(_describe_fitted_groups(spec, len(overlap.fitted_group_indices)))
        for fold_id in data.folds:
            indices = group_leak_indices.get(fold_id, np.arange(0))
            group_leak_indices[fold_id] = np.union1d(indices, overlap.fitted_group_indices)
    # In a split by time, a recurring group is no leak, because it also recurs in production.
    split_config = plan.options.config.datasets[spec.dataset].split
    if split_config.by is not None and split_config.is_ is None:
        group_leak_indices = {}
    return Leaks(findings, row_leak_indices, group_leak_indices)


def _find_input_label_leaks(
    data: LoadedDataset, parts: Sequence[PartSpec], input_columns: Collection[str] | None
) -> list[Finding]:
    """Return a finding for each input column whose values reveal the labels of `data`.

    The inputs of each of `parts` are checked, but only if they are a table. Only the columns named
    in `input_columns` are reported. If `input_columns` is None, every column may be reported.
    """
    findings = []
    labelled_indices = data.resolve_indices(data.filter_labelled(data.filtered_indices))
    for x in dict.fromkeys(part.model_x or data.x for part in parts):
        if isinstance(x, TableRows):
            for finding in find_label_leaks(x, data.labels, labelled_indices):
                if input_columns is None or finding.column in input_columns:
                    findings.append(finding)
    return findings


def _describe_fitted_groups(spec: EvaluationSpec, row_count: int) -> Finding:
    assert spec.duplicate_search
    message = (
        f"{row_count:,} validation rows belong to groups that the model was fitted on in dataset"
        f' "{spec.duplicate_search.choice_dataset}", so the metrics are likely optimistic. Keep'
        " each group in one dataset."
    )
    return Finding("group-leak", message)


def _summarise_duplicates(search_result: DuplicateSearchResult) -> list[Finding]:
    """Return the findings of the fold in `search_result` with the most duplicated validation rows.

    Return [] if no fold has a finding. With cross-validation, each message gets a prefix that names
    that fold and gives the number of folds with findings.
    """
    results_by_fold = search_result.duplicates_by_fold
    leaking_folds = [fold_id for fold_id, result in results_by_fold.items() if result.findings]
    if not leaking_folds:
        return []
    worst_fold = max(
        leaking_folds, key=lambda fold_id: results_by_fold[fold_id].duplicate_mask.sum()
    )
    prefix = ""
    if worst_fold.slice_names:
        prefix = (
            f"{len(leaking_folds)} of {len(results_by_fold)} folds leak."
            f" In {worst_fold.slice_names[0]}: "
        )
    findings = results_by_fold[worst_fold].findings
    return [replace(finding, message=prefix + finding.message) for finding in findings]


def _find_exported_training_rows(plan: Plan, data: LoadedDataset, part: PartSpec) -> IntArray:
    """Return the indices of the validation rows of `data` used to fit the model file of `part`.

    The training rows are known only for a file that `rocflow export` wrote, so the result is empty
    for any other model. If the model inputs `x` are unchanged since the export, rows are matched by
    index. Otherwise rows are matched by content, and the result is empty if `are_mostly_unique` is
    False for the recorded training rows.
    """
    x = part.model_x or data.x
    if x is None or "file" not in part.description:
        return np.arange(0)
    repository = ResultsRepository(plan.options.config.results)
    record = load_training_record(repository, part.description["file"])
    if record is None:
        return np.arange(0)
    row_indices = data.get_split(part.fold_id).validation_indices
    file_digests = plan.get_digests(x.files)
    if x.compute_digest(file_digests) == record.x_digest:
        return np.intersect1d(row_indices, record.rows)
    if not are_mostly_unique(record.cases):
        return np.arange(0)
    with plan.verify_inputs(x.files):
        case_digests = compute_column_digests(x, record.columns, row_indices, file_digests)
    return row_indices[np.isin(case_digests, record.cases)]


def _describe_training_rows(data: LoadedDataset, leaked_row_count: int) -> Finding:
    row_count = len(data.resolve_indices(data.get_evaluated_indices()))
    message = (
        f"{leaked_row_count:,} of {row_count:,} validation rows are among those that the model was"
        " fitted on before `rocflow export` wrote its file, so the metrics are optimistic. The"
        f" slice {UNSEEN_SLICE} excludes them. Evaluate the model on newer rows."
    )
    return Finding("training-rows", message)
