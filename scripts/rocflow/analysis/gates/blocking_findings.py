"""Identifies the findings that invalidate a version's metrics, and therefore stop its gates."""

import json
from collections.abc import Collection

import numpy as np

from rocflow.config.schema import LEAK_SLICE_NAME
from rocflow.records import Finding
from rocflow.store.arrays import concatenate_arrays, get_row_indices
from rocflow.store.version import Version

MAX_EXCLUDED_FRACTION = 0.1  # of the validation rows, excluded for a missing label or score
MIN_UNSEEN_GROUP_COUNT = 10
EXCLUSION_CHECKS = ("unknown-labels", "missing-scores")


def find_blocking_findings(version: Version, allowed: Collection[str]) -> list[Finding]:
    """Return the findings of `version` that invalidate its metrics, and so stop a gate.

    `_is_blocking` defines which findings do so. `allowed` is the gate's `allow` list, and a finding
    that matches an entry of that list is omitted. An entry is either a check id, such as
    `label-leak`, or a check id and a column name in the form `CHECK:COLUMN`.
    """
    return [
        finding
        for finding in version.manifest.findings
        if finding.check not in allowed
        and get_allow_entry(finding) not in allowed
        and _is_blocking(finding, version)
    ]


def get_allow_entry(finding: Finding) -> str:
    """Return the entry that makes a gate ignore `finding` if added to the gate's `allow` list.

    The entry is the finding's check id, followed by `:` and the column name if the finding is about
    a column.
    """
    return finding.check if finding.column is None else f"{finding.check}:{finding.column}"


def describe_blocking_findings(model: str, findings: Collection[Finding]) -> str:
    """Return a message that says that `findings` prevent a gate from testing `model`.

    The message quotes each finding, and ends with the `allow` setting that would make the gate
    ignore all of `findings`.
    """
    sentences = [
        f"{model} has the finding {finding.check}: {finding.message}" for finding in findings
    ]
    entries = json.dumps(list(map(get_allow_entry, findings)), ensure_ascii=False)
    sentences.append(f"If that does not bias the metric, add `allow: {entries}` to the gate.")
    return " ".join(sentences)


def _is_blocking(finding: Finding, version: Version) -> bool:
    """Return whether `finding` is severe enough to invalidate the metrics of `version`.

    The result is True in three cases:

    - The finding is a `label-leak`.
    - The finding's check is in `EXCLUSION_CHECKS`, and the fraction of the validation rows that
      were excluded is above `MAX_EXCLUDED_FRACTION`.
    - The finding is a `group-leak`, and `_has_too_few_unseen_groups` is true for `version`.
    """
    if finding.check in EXCLUSION_CHECKS:
        return (finding.share or 0) > MAX_EXCLUDED_FRACTION
    if finding.check == "group-leak":
        return _has_too_few_unseen_groups(version)
    return finding.check == "label-leak"


def _has_too_few_unseen_groups(version: Version) -> bool:
    """Return whether too few groups remain in `version` after excluding the leaking groups.

    A validation group remains if it has no training rows. The result is True if the number of
    remaining groups is below `MIN_UNSEEN_GROUP_COUNT` and also below half of the number of
    validation groups. The result is False if no group is excluded, as with a split by time.
    """
    if len(version.manifest.slices.get(LEAK_SLICE_NAME, ())) < 2:  # A time split excludes no group.
        return False
    parts = version.load_parts()
    groups = concatenate_arrays(
        [get_row_indices(part) if part.groups is None else part.groups for part in parts]
    )
    unseen_mask = concatenate_arrays([part.slices[LEAK_SLICE_NAME].codes for part in parts]) == 0
    unseen_count = len(np.unique(groups[unseen_mask]))
    return unseen_count < min(MIN_UNSEEN_GROUP_COUNT, len(np.unique(groups)) / 2)
