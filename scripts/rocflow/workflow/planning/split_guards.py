"""Rejects a seeded split that would evaluate an already trained model on different rows.

A different seed changes those rows, and so can one more row, a corrected label or a sorted file.
"""

import json
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocflow.analysis.pairing import get_rows_key
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.errors import InputError
from rocflow.hashing import hash_arrays, hash_json
from rocflow.records import IntArray, Part
from rocflow.store.arrays import get_row_indices
from rocflow.store.event_log import EventLog
from rocflow.store.manifest import VersionInputs
from rocflow.store.redaction import redact_path, redact_value
from rocflow.store.version import Version
from rocflow.workflow.planning.cache_keys import hash_row_indices
from rocflow.workflow.planning.specs import EvaluationSpec, PartSpec

_MAX_MOVED_FRACTION = 0.1  # fewer validation cases may match a training row by chance


def hash_sampled_rows(data: LoadedDataset) -> dict[str, str]:
    """Return two digests of the validation row indices that the split of `data` sampled per fold.

    The digest under the key "rows" ignores the order of the indices within a fold. The digest under
    the key "order" depends on that order.
    """
    return _hash_fold_indices([data.get_split(fold_id).sampled_indices for fold_id in data.folds])


def _hash_fold_indices(fold_indices: Sequence[IntArray]) -> dict[str, str]:
    return {
        "rows": hash_json([hash_row_indices(np.sort(indices)) for indices in fold_indices]),
        "order": hash_json([hash_row_indices(indices) for indices in fold_indices]),
    }


def hash_cases(data: LoadedDataset, case_digests: IntArray) -> dict[str, str]:
    """Return two digests of `case_digests`, which has a hash that identifies each row of `data`.

    The digest under the key "all" covers every row. The digest under the key "validation" covers
    the sampled validation rows of each fold. Neither digest depends on the order of the rows.
    """
    validation_cases = [
        np.sort(case_digests[data.get_split(fold_id).sampled_indices]) for fold_id in data.folds
    ]
    return {"all": hash_arrays(np.sort(case_digests)), "validation": hash_arrays(*validation_cases)}


def find_constraining_versions(
    spec: EvaluationSpec, stored_versions: Sequence[Version], event_log: EventLog
) -> list[Version]:
    """Return the `stored_versions` whose validation rows `spec` must keep, oldest first.

    These versions evaluated the same trained model, which is recognised by its file digests. A
    version is omitted if `event_log` has a `rocflow accept` entry that permits its rows to change.
    The result is [] for an estimator, because an estimator is refitted on each split.
    """
    trained_parts = [part for part in spec.parts if not part.model.estimator]
    versions = [
        version
        for version in stored_versions
        if any(_has_same_model(part, version) for part in trained_parts)
    ]
    return _remove_accepted(versions, event_log)


def find_last_scores_version(
    spec: EvaluationSpec, stored_versions: Sequence[Version], event_log: EventLog
) -> Version | None:
    """Return the newest of `stored_versions` that has the model name of `spec` and a seeded split.

    A version is skipped if `event_log` has a `rocflow accept` entry that permits its validation
    rows to change. Return None if no version remains, or if `spec` is not a model with precomputed
    `scores`. Such a model is matched by name, because sorting the table of scores changes the
    model's digest.
    """
    if not spec.member.model.scores:
        return None
    versions = [
        version
        for version in stored_versions
        if version.manifest.model == spec.name and "picked" in version.manifest.scoring
    ]
    return next(reversed(_remove_accepted(versions, event_log)), None)


def _remove_accepted(versions: Sequence[Version], event_log: EventLog) -> list[Version]:
    """Return the `versions` whose validation rows must not change, oldest first.

    A `rocflow accept` entry in `event_log` permits a change of rows for one model or series. The
    versions of that model or series that were logged before the entry are omitted. So are later
    versions that have the same validation rows as the last version before the entry.
    """
    accepted_line_numbers: dict[str, int] = {}
    for version in versions:
        name = version.manifest.series or version.manifest.model
        line_number = event_log.accepted_line_numbers.get(version.key[:2], 0)
        accepted_line_numbers[name] = max(line_number, accepted_line_numbers.get(name, 0))

    def get_line_number(version: Version) -> int:
        return event_log.first_line_numbers.get(version.key, event_log.entry_count + 1)

    constraining_versions = []
    accepted_rows_keys = {}
    for version in sorted(versions, key=get_line_number):
        name = version.manifest.series or version.manifest.model
        if get_line_number(version) <= accepted_line_numbers[name]:
            accepted_rows_keys[name] = get_rows_key(version)
        elif get_rows_key(version) != accepted_rows_keys.get(name):
            constraining_versions.append(version)
    return constraining_versions


def _has_same_model(part: PartSpec, version: Version) -> bool:
    """Return whether `version` evaluated the same trained model as `part`.

    The version's inputs must contain the digest of every model file and of any `scores` of `part`.
    For a `function` model, the function name and `params` must match too.
    """
    stored_model = version.manifest.version_inputs["model"]
    file_digests = [value for role, value in part.description.items() if role.startswith("file")]
    if part.model.scores:
        file_digests.append(part.description["scores"]["sha256"])
    stored_json = json.dumps(stored_model)
    if not all(digest in stored_json for digest in file_digests):
        return False
    if not part.model.function:
        return True
    if stored_model.get("function") != part.description["function"]:
        return False
    stored_params = stored_model.get("params") or {}  # may map each part to its parameters
    return redact_value(part.description["params"]) in (stored_params, *stored_params.values())


def check_validation_rows(spec: EvaluationSpec, data: LoadedDataset, reference: Version) -> None:
    """Raise InputError if the validation row indices of `data` differ from those of `reference`.

    `reference` is a stored version of the same trained model as `spec`. A subset of the stored rows
    is allowed if the settings under `split` have changed. If the model sets `order: split`, no
    subset is allowed, and the order of the rows must match too.
    """
    digests = hash_sampled_rows(data)
    stored_digests = reference.manifest.scoring.get("picked")
    if not stored_digests:
        stored_digests = _hash_fold_indices([reference.load_array("rows")])
    depends_on_order = spec.member.model.order == "split"
    has_same_rows = stored_digests["rows"] == digests["rows"]
    if has_same_rows and (not depends_on_order or stored_digests["order"] == digests["order"]):
        return
    stored_options = _get_split_options(reference.manifest.version_inputs)
    has_new_options = stored_options != _get_split_options(spec.version_inputs)
    if has_new_options and not depends_on_order and _is_row_subset(spec, data, reference):
        return
    raise _make_changed_rows_error(spec, reference, are_indices_valid=True)


def _get_split_options(version_inputs: VersionInputs) -> dict[str, Any]:
    """Return the settings under "split" in `version_inputs`.

    The digest of the selected rows (the key "picked") and any setting that is False are omitted.
    """
    split = version_inputs.get("split", {})
    return {key: value for key, value in split.items() if key != "picked" and value is not False}


def _is_row_subset(spec: EvaluationSpec, data: LoadedDataset, reference: Version) -> bool:
    """Return whether every validation row of `data` was also a validation row in `reference`.

    If the model of `spec` has a file for each fold, this must hold within each fold.
    """
    if not any(part.is_per_fold_file for part in spec.parts):
        row_indices = data.resolve_indices(data.get_evaluated_indices())
        return bool(np.isin(row_indices, reference.load_array("rows")).all())
    for stored_part in reference.load_parts():
        fold_id = stored_part.id._replace(seed=None)
        if fold_id.fold is None:
            validation_indices = data.get_evaluated_indices()
        elif fold_id in data.folds:
            validation_indices = data.get_validation_indices(fold_id)
        else:
            return False
        row_indices = data.resolve_indices(validation_indices)
        if not np.isin(row_indices, get_row_indices(stored_part)).all():
            return False
    return True


def check_validation_cases(
    spec: EvaluationSpec,
    data: LoadedDataset,
    case_digests: IntArray,
    reference: Version,
    parts: Sequence[Part],
) -> None:
    """Raise InputError if a seeded split now gives a trained model different validation cases.

    `reference` is an earlier stored version of the model in `spec`. `case_digests` has a hash that
    identifies each row of `data`. Rows are compared by that hash, because sorting a file puts
    different cases at the same indices. The check fails in either of these situations:

    - The dataset has the same cases in a new order, which changed the validation cases.
    - There are new validation cases, and more than the fraction `_MAX_MOVED_FRACTION` of the old
      validation cases are now training rows.

    The check is skipped if the model's files and its new scores in `parts` both differ from those
    of `reference`.
    """
    has_same_model = any(_has_same_model(part, reference) for part in spec.parts)
    if not has_same_model and not _has_same_scores(parts, reference):
        return
    if _is_reordered(data, case_digests, reference):
        raise _make_changed_rows_error(spec, reference, are_indices_valid=False)
    splits = {part.fold_id: data.get_split(part.fold_id) for part in spec.parts}
    for stored_part in reference.load_parts():
        split = splits.get(stored_part.id._replace(seed=None))
        if stored_part.cases is None or split is None or split.train_indices is None:
            continue
        validation_cases = case_digests[split.validation_indices]
        removed_cases = np.setdiff1d(stored_part.cases, validation_cases)
        moved_count = np.isin(removed_cases, case_digests[split.train_indices]).sum()
        has_moved_cases = moved_count > _MAX_MOVED_FRACTION * len(stored_part.cases)
        has_new_cases = not np.isin(validation_cases, stored_part.cases).all()
        if has_moved_cases and has_new_cases:
            raise _make_changed_rows_error(spec, reference, are_indices_valid=False)


def _is_reordered(data: LoadedDataset, case_digests: IntArray, reference: Version) -> bool:
    """Return whether reordering the rows of `data` changed which cases are validation cases.

    `case_digests` has a hash that identifies each row. Return True if the sampled row indices and
    the multiset of those hashes equal the ones that `reference` recorded, but the hashes of the
    validation rows differ. Return False if `reference` recorded no such hashes.
    """
    scoring = reference.manifest.scoring
    if "cases" not in scoring or scoring["picked"] != hash_sampled_rows(data):
        return False
    digests = hash_cases(data, case_digests)
    has_same_cases = digests["all"] == scoring["cases"]["all"]
    return bool(has_same_cases and digests["validation"] != scoring["cases"]["validation"])


def _has_same_scores(parts: Sequence[Part], reference: Version) -> bool:
    """Return whether every case common to `parts` and `reference` has the same scores in both.

    Only parts with the same id are compared. Return False if no case is shared.
    """
    stored_parts = {part.id: part for part in reference.load_parts()}
    shared_count = 0
    for part in parts:
        stored_part = stored_parts.get(part.id)
        if stored_part is None or stored_part.cases is None or part.cases is None:
            continue
        _, indices, stored_indices = np.intersect1d(
            part.cases, stored_part.cases, return_indices=True
        )
        if not np.array_equal(part.scores[indices], stored_part.scores[stored_indices]):
            return False
        shared_count += len(indices)
    return shared_count > 0


def _make_changed_rows_error(
    spec: EvaluationSpec, reference: Version, are_indices_valid: bool
) -> InputError:
    """Return the InputError for a seeded split that changed the validation rows of `spec`.

    `reference` is the stored version with the earlier rows. `are_indices_valid` says whether the
    row indices of `reference` may still identify the same cases. If so, and `reference` has one
    part, the message suggests setting `split.rows` to that version's rows.npy file.
    """
    manifest = reference.manifest
    if spec.member.model.order:
        consequence = "the model's scores would be paired with the wrong rows"
    else:
        consequence = "the model may be scored on rows that it was trained on"
    if are_indices_valid and len(manifest.parts) == 1:
        rows_path = redact_path(reference.path / "rows.npy")
        hint = (
            "If rows were only appended or corrected, keep the earlier validation rows with"
            f" `split: {{rows: {rows_path}}}`. Otherwise retrain the model, or select its"
            " validation rows with split.rows or split.by."
        )
    else:
        hint = "Retrain the model, or select its validation rows with split.rows or split.by."
    quoted_label = shlex.quote(f"{manifest.dataset}/{manifest.model}")
    return InputError(
        f'model "{spec.name}" is unchanged, but the seeded split of dataset "{spec.dataset}" now'
        f" picks other rows than it did for {reference.name}, so {consequence}.\n{hint} If the"
        f" model was not trained on the new validation rows, `rocflow accept {quoted_label}`"
        " permits one change of rows."
    )
