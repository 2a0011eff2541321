"""Tests for a gradual decline over rolling validation windows, which no single test detects."""

import math
from collections.abc import Sequence

import numpy as np

from rocflow.analysis.pairing import get_rows_key
from rocflow.records import Estimate
from rocflow.store.version import Version

# A one-sided significance level of 0.001, because the test is repeated in every run.
CRITICAL_Z_SCORE = 3.1
MAX_WINDOW_COUNT = 50
_MAX_OVERLAP_FRACTION = 0.05  # of a window's cases; without ids, some inputs match by chance


def select_disjoint_windows(version: Version, passed_versions: Sequence[Version]) -> list[Version]:
    """Return versions from `passed_versions` that were validated on nearly disjoint cases.

    The candidates are examined in order, until `MAX_WINDOW_COUNT` have been selected. A candidate
    is skipped in two cases:

    - The candidate has the same validation rows as `version` or as an earlier candidate.
    - More than `_MAX_OVERLAP_FRACTION` of the candidate's cases are in `version` or in the versions
      already selected. This is checked only if the candidate and `version` both identify cases by
      id, or both by a hash of the inputs.
    """
    used_keys = {get_rows_key(version)}
    used_cases = np.unique(version.load_array("cases")) if version.manifest.cases_from else None
    windows: list[Version] = []
    for candidate in passed_versions:
        if len(windows) == MAX_WINDOW_COUNT:
            break
        if get_rows_key(candidate) in used_keys:
            continue
        used_keys.add(get_rows_key(candidate))
        if used_cases is not None and candidate.manifest.cases_from == version.manifest.cases_from:
            cases = candidate.load_array("cases")
            if np.isin(cases, used_cases).mean() > _MAX_OVERLAP_FRACTION:
                continue
            used_cases = np.union1d(used_cases, cases)
        windows.append(candidate)
    return windows


def estimate_decline(
    current: Estimate, earlier: Sequence[Estimate], are_independent: bool
) -> Estimate:
    """Return the estimate of `current` minus the mean of the estimates in `earlier`.

    The confidence limits are `CRITICAL_Z_SCORE` standard errors above and below the difference. If
    `are_independent` is true, the variance of the mean is the average variance in `earlier` divided
    by `len(earlier)`. Otherwise the earlier estimates may share rows, so the average variance is
    used undivided.
    """
    earlier_variance = float(np.mean([estimate.se**2 for estimate in earlier]))
    if are_independent:
        earlier_variance /= len(earlier)
    difference = current.value - float(np.mean([estimate.value for estimate in earlier]))
    standard_error = math.sqrt(current.se**2 + earlier_variance)
    half_width = CRITICAL_Z_SCORE * standard_error
    return Estimate(difference, standard_error, difference - half_width, difference + half_width)
