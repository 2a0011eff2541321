"""Tests whether a version is worse than the baseline, or than its own earlier versions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rocflow.analysis.comparisons import VersionComparator
from rocflow.analysis.gates.criteria import (
    IntervalVerdict,
    classify_interval,
    get_metric_id,
    get_stored_metric_id,
    negate_estimate,
)
from rocflow.analysis.gates.gradual_decline import estimate_decline, select_disjoint_windows
from rocflow.analysis.gates.reference_versions import find_last_passed
from rocflow.analysis.pairing import get_rows_key
from rocflow.analysis.ranking import apply_direction, sort_best_first
from rocflow.records import NO_ESTIMATE, Estimate
from rocflow.stats.comparison import compute_bonferroni_confidence, compute_unpaired_difference
from rocflow.stats.metrics import METRICS
from rocflow.stats.settings import MetricId
from rocflow.store.event_log import EventLog
from rocflow.store.log_records import Criterion
from rocflow.store.version import Version

# How many versions are tested from each of three lists: the best on the same rows, the best on
# other rows, and the newest on other rows.
SHORTLIST_LENGTH = 5
# The significance level of the follow-up test for unstable seeds is divided by this, so that the
# test adds few false positives.
SECOND_TEST_STRICTNESS = 10
# By default, an inconclusive paired test stops the run if it estimates a larger drop than this.
LARGE_DROP = 0.05
LARGE_RELATIVE_DROP = 0.1  # the same for an unbounded metric, as a fraction of the reference value
# The name in operating_points.csv of each metric that it contains.
_OPERATING_POINT_METRICS = {
    "recall": "sensitivity",
    "specificity": "specificity",
    "precision": "ppv",
    "npv": "npv",
}


@dataclass(frozen=True)
class RegressionTestResult:
    """The comparison of a gated version with one reference version, in the gate's metric."""

    reference_version: Version
    difference: Estimate = NO_ESTIMATE  # the gated version minus `reference_version`
    is_paired: bool = True
    is_partial: bool = False  # see `Pairing.is_partial`
    remark: str = ""  # a sentence on how they were compared; empty if paired on identical rows
    # Whether `reference_version` is the baseline, or the last version that passed.
    is_primary_reference: bool = False
    reference_name: str = ""  # describes the reference, if it is not `reference_version` alone


@dataclass(frozen=True)
class RegressionTester:
    """The statistical tests of one gate, which allows `criterion` to drop by up to `margin`."""

    criterion: Criterion
    margin: float
    comparator: VersionComparator

    def estimate_metric(self, version: Version) -> Estimate:
        """Return the estimate of the gate's metric for `version`.

        The estimate is for the rows, seed and thresholds that `self.comparator.view` selects. If
        `version` stores an estimate for exactly that selection, the stored estimate is returned.
        Otherwise the estimate is computed from the scores. Returns `NO_ESTIMATE` if the metric is
        undefined.
        """
        view = self.comparator.view
        metric_id = get_metric_id(self.criterion, version)
        if not view.has_excluded_rows(version):
            if estimate := self._estimate_at_operating_point(version, metric_id):
                return estimate
            if not view.has_modified_parts(version):
                return version.get_estimate(metric_id) or NO_ESTIMATE
        elif not (metric_id.slice or view.includes_seen_groups or view.has_modified_parts(version)):
            stored_id = get_stored_metric_id(self.criterion, version)
            return version.get_estimate(stored_id) or NO_ESTIMATE
        return self.comparator.compute_estimate(version, metric_id)

    def _estimate_at_operating_point(
        self, version: Version, metric_id: MetricId
    ) -> Estimate | None:
        """Return the estimate of `metric_id` for `version` at the gate's operating point.

        The value and the confidence interval come from the table of operating points, so the
        interval accounts for the selection of the threshold. Returns `NO_ESTIMATE` if that table
        has no row for `metric_id`.

        Returns None if the table does not apply. The table applies only if the gate has an
        operating point, the metric is recall, specificity, precision or negative predictive value,
        and `metric_id` has a class and no slice.
        """
        view = self.comparator.view
        rate_name = _OPERATING_POINT_METRICS.get(metric_id.metric)
        if view.operating_point is None or rate_name is None:
            return None
        if metric_id.slice or not metric_id.class_:
            return None
        table = view.load_operating_points(version)
        if not table:
            return NO_ESTIMATE
        match_mask = (table["metric"] == rate_name) & (table["class"] == metric_id.class_)
        if not match_mask.any():
            return NO_ESTIMATE
        row_index = match_mask.argmax()
        return Estimate(
            value=float(table["value"][row_index]),
            se=self.comparator.compute_estimate(version, metric_id).se,
            low=float(table["low"][row_index]),
            high=float(table["high"][row_index]),
        )

    def is_large_drop(self, result: RegressionTestResult) -> bool:
        """Return whether `result` estimates that the metric worsened by a large amount.

        The amount is large if it exceeds both `self.margin` and `LARGE_DROP`. For log loss and
        user-defined metrics, `LARGE_DROP` is replaced by `LARGE_RELATIVE_DROP` times the absolute
        value of the reference version's metric. Always returns False unless `result` is a paired
        test against the baseline or against the last version that passed its gates.
        """
        if not (result.is_paired and result.is_primary_reference):
            return False
        max_drop = LARGE_DROP
        if self.criterion.metric not in METRICS or self.criterion.metric == "log_loss":
            reference = result.reference_version
            reference_value = self._estimate_reference_metric(reference, reference).value
            max_drop = LARGE_RELATIVE_DROP * abs(reference_value)
        return -self.get_improvement(result).value > max(self.margin, max_drop)

    def get_improvement(self, result: RegressionTestResult) -> Estimate:
        """Return `result.difference`, negated if lower values of the metric are better.

        A positive value therefore means that the tested version is better than the reference
        version.
        """
        if self.criterion.better == "lower":
            return negate_estimate(result.difference)
        return result.difference

    def classify_result(self, result: RegressionTestResult) -> IntervalVerdict:
        """Return "pass", "fail" or "inconclusive" for the test `result`.

        The verdict depends on the confidence interval of the amount by which the metric worsened.
        The verdict is "pass" if the upper limit is at most `self.margin`, "fail" if the lower limit
        exceeds `self.margin`, and otherwise "inconclusive".
        """
        return classify_interval(self.get_improvement(result), -self.margin)

    def compare_with_baseline(self, version: Version, baseline: Version) -> RegressionTestResult:
        """Return the paired test of `version` against `baseline`, which is on the same dataset.

        Rows that leak in either version are excluded. The result's `difference` is NaN if no test
        is possible.
        """
        if self._has_excluded_rows(version, baseline):
            result = self._run_paired_test(version, baseline) or RegressionTestResult(baseline)
        else:
            metric_id = get_metric_id(self.criterion, version)
            (differences,) = self.comparator.compute_differences([(version, baseline)], metric_id)
            result = RegressionTestResult(baseline, differences[self.criterion.metric])
        return replace(result, is_primary_reference=True)

    def compare_with_best(
        self,
        version: Version,
        reference_versions: Sequence[Version],
        event_log: EventLog,
        is_grid_member: bool,
    ) -> RegressionTestResult:
        """Test `version` against earlier versions, and return the least favourable result.

        `reference_versions` must be sorted oldest first and must not be empty. `is_grid_member` is
        true if `version` belongs to a `grid` whose members are each gated. The steps are:

        1. Run paired tests against the versions that `_select_shortlist` and `_select_anchor`
           return. The latter is normally the last version that passed its gates. If it cannot be
           paired, or only partly, an unpaired test against it is run too.
        2. Repeat each failed test with a Bonferroni correction for the number of tests.
        3. If no test has failed, test for a gradual decline with `_test_decline`. That result is
           returned only if it is a failure.

        A failure is least favourable, then an inconclusive result for which `is_large_drop` is
        true, then the smallest improvement. The result's `difference` is NaN if no test is
        possible.
        """
        rows_key = get_rows_key(version)
        on_same_rows = [other for other in reference_versions if get_rows_key(other) == rows_key]
        on_other_rows = [other for other in reference_versions if get_rows_key(other) != rows_key]
        anchor = self._select_anchor(version, reference_versions, event_log, is_grid_member)
        has_anchor_passed = anchor.key in event_log.passed_line_numbers
        shortlist = [anchor, *self._select_shortlist(version, on_same_rows, on_other_rows)]
        distinct_references = {reference.key: reference for reference in shortlist}
        paired_results = {
            key: self._run_paired_test(version, reference)
            for key, reference in distinct_references.items()
        }
        results = [result for result in paired_results.values() if result]

        anchor_result = paired_results[anchor.key]
        if anchor_result is None or anchor_result.is_partial:
            unpaired_result = self._run_unpaired_test(
                version, anchor, has_anchor_passed, has_few_shared_cases=anchor_result is None
            )
            if anchor_result is None or self.classify_result(unpaired_result) == "fail":
                results.append(unpaired_result)

        # The shortlist was selected by value, so the multiplicity correction counts every version
        # that it was selected from.
        test_count = len(reference_versions)
        if None in paired_results.values():
            tested_versions = [result.reference_version for result in results]
            test_count = len({other.key for other in [*on_same_rows, *tested_versions]})
        confirmed_results = []
        for result in results:
            if math.isnan(result.difference.value):
                continue
            is_primary = has_anchor_passed and result.reference_version.key == anchor.key
            confirmed_result = self._confirm_result(version, result, test_count)
            confirmed_results.append(replace(confirmed_result, is_primary_reference=is_primary))

        if not any(self.classify_result(result) == "fail" for result in confirmed_results):
            passed_versions = [
                other for other in on_other_rows if other.key in event_log.passed_line_numbers
            ]
            decline_result = self._test_decline(version, passed_versions)
            if decline_result and self.classify_result(decline_result) == "fail":
                return decline_result
        return max(confirmed_results, key=self._get_severity, default=RegressionTestResult(anchor))

    def _select_anchor(
        self,
        version: Version,
        reference_versions: Sequence[Version],
        event_log: EventLog,
        is_grid_member: bool,
    ) -> Version:
        """Return the one version in `reference_versions` that `version` is always tested against.

        This is the version that passed its gates most recently. If `is_grid_member` is true, only
        versions of the same model as `version` are searched for a pass. If no such version passed,
        returns the version with the best metric, preferring the versions that no gate stopped.

        Without this test, a regressed `version` could pass because it shares cases only with
        another regressed version.
        """
        candidates = reference_versions
        if is_grid_member:
            # A grid's members pass in the same run, so no other member is the last to have passed.
            candidates = [other for other in candidates if other.model_key == version.model_key]
        if last_passed := find_last_passed(event_log, candidates):
            return last_passed
        unstopped_versions = [
            other for other in reference_versions if other.key not in event_log.stopping_verdicts
        ]
        return self._sort_best_first(unstopped_versions or reference_versions)[0]

    def _get_severity(self, result: RegressionTestResult) -> tuple[bool, bool, float]:
        """Return a sort key for `result` that is largest for the least favourable test result.

        The three items are whether the test failed, whether the test is inconclusive and
        `is_large_drop` is true, and the amount by which the metric worsened.
        """
        verdict = self.classify_result(result)
        is_unconfirmed_drop = verdict == "inconclusive" and self.is_large_drop(result)
        return verdict == "fail", is_unconfirmed_drop, -self.get_improvement(result).value

    def _test_decline(
        self, version: Version, passed_versions: Sequence[Version]
    ) -> RegressionTestResult | None:
        """Return an unpaired test of `version` against the mean metric of earlier versions.

        The earlier versions are those that `select_disjoint_windows` selects from
        `passed_versions`, so their validation rows are nearly disjoint. A version whose metric has
        no standard error is ignored. Returns None if fewer than two versions remain, because
        `compare_with_best` already tests against single versions.
        """
        windows = select_disjoint_windows(version, passed_versions)
        estimates = [self._estimate_reference_metric(version, window) for window in windows]
        estimates = [estimate for estimate in estimates if not math.isnan(estimate.se)]
        if len(estimates) < 2:
            return None
        case_sources = {other.manifest.cases_from for other in [version, *windows]}
        are_independent = len(case_sources) == 1 and None not in case_sources
        return RegressionTestResult(
            windows[0],
            estimate_decline(self.estimate_metric(version), estimates, are_independent),
            is_paired=False,
            remark="The test is unpaired, so the data may be the cause.",
            reference_name=f"the mean of {len(estimates)} earlier versions that passed",
        )

    def _select_shortlist(
        self, version: Version, on_same_rows: Sequence[Version], on_other_rows: Sequence[Version]
    ) -> list[Version]:
        """Return the reference versions to test `version` against, possibly with duplicates.

        `on_same_rows` are the candidates with the same validation rows as `version`, and
        `on_other_rows` are the remaining candidates, oldest first. The result has:

        - the best version in `on_same_rows`;
        - each of the `SHORTLIST_LENGTH` best versions in `on_same_rows` whose metric is better than
          that of `version` by more than `self.margin`;
        - the `SHORTLIST_LENGTH` best and the `SHORTLIST_LENGTH` newest versions in `on_other_rows`.
        """
        best_on_same_rows = self._sort_best_first(on_same_rows)[:SHORTLIST_LENGTH]
        # On the same rows, a reference that is not ahead by the margin cannot fail the gate.
        limit = self._get_signed_value(version) + self.margin
        ahead_by_margin = [
            other for other in best_on_same_rows[1:] if not self._get_signed_value(other) <= limit
        ]
        return [
            *best_on_same_rows[:1],
            *ahead_by_margin,
            *self._sort_best_first(on_other_rows)[:SHORTLIST_LENGTH],
            *on_other_rows[-SHORTLIST_LENGTH:],
        ]

    def _get_signed_value(self, version: Version) -> float:
        """Return the gate's metric for `version`, negated if lower is better."""
        return apply_direction(self.estimate_metric(version).value, self.criterion.better)

    def _sort_best_first(self, versions: Sequence[Version]) -> list[Version]:
        """Return `versions` sorted by the gate's metric, best first and undefined values last."""
        return sort_best_first(
            versions, lambda version: self.estimate_metric(version).value, self.criterion.better
        )

    def _has_excluded_rows(self, *versions: Version) -> bool:
        return any(map(self.comparator.view.has_excluded_rows, versions))

    def _confirm_result(
        self, version: Version, result: RegressionTestResult, test_count: int
    ) -> RegressionTestResult:
        """Apply follow-up tests to `result`, a test of `version`, and return the final result.

        If `result` is a failure and `test_count` is above 1, the test is repeated with a Bonferroni
        correction for `test_count` tests, and the new result replaces `result`.

        If the result is then inconclusive and both versions are evaluated on several seeds,
        `_repeat_with_reference_variance` runs a further test. The result of that test is returned
        only if it is a failure.
        """
        confidence = self.comparator.settings.confidence
        if self.classify_result(result) == "fail" and test_count > 1:
            adjusted_confidence = compute_bonferroni_confidence(confidence, test_count)
            result = self._repeat_at_confidence(version, result, adjusted_confidence)
        min_seed_count = min(_count_seeds(version), _count_seeds(result.reference_version))
        has_several_seeds = self.comparator.view.seed is None and min_seed_count > 1
        if self.classify_result(result) == "inconclusive" and has_several_seeds:
            strict_confidence = compute_bonferroni_confidence(
                confidence, SECOND_TEST_STRICTNESS * test_count
            )
            second_result = self._repeat_with_reference_variance(version, result, strict_confidence)
            if self.classify_result(second_result) == "fail":
                return second_result
        return result

    def _repeat_at_confidence(
        self, version: Version, result: RegressionTestResult, confidence: float
    ) -> RegressionTestResult:
        """Repeat the test of `version` that gave `result`, at another confidence level.

        `confidence` is the new level, such as 0.99. Returns the new result, or `result` unchanged
        if the test was paired and cannot be repeated.
        """
        if result.is_paired:
            tester = replace(self, comparator=self.comparator.with_confidence(confidence))
            return tester._run_paired_test(version, result.reference_version) or result
        difference = compute_unpaired_difference(
            self.estimate_metric(version),
            self._estimate_reference_metric(version, result.reference_version),
            confidence,
            self.comparator.settings.confidence,
        )
        return replace(result, difference=difference)

    def _repeat_with_reference_variance(
        self, version: Version, result: RegressionTestResult, confidence: float
    ) -> RegressionTestResult:
        """Test `version` again, assuming that it varies no more than the reference version does.

        A large variance between seeds can widen the confidence interval of `version` so much that
        no difference is significant. Under the null hypothesis, both versions come from the same
        training method. This test therefore uses the variance of `result.reference_version` for
        both, scaled up for `version` if `version` has fewer seeds or rows.

        The test is unpaired, at the confidence level `confidence`. Returns a copy of `result` with
        the new `difference`, and with a sentence about the assumption added to `remark`.
        """
        reference = result.reference_version
        reference_estimate = self._estimate_reference_metric(version, reference)
        variance_ratio = max(
            _count_seeds(reference) / _count_seeds(version),
            reference.manifest.rows / version.manifest.rows,
            1,
        )
        scale = math.sqrt(variance_ratio)
        half_width = scale * max(
            reference_estimate.value - reference_estimate.low,
            reference_estimate.high - reference_estimate.value,
        )
        value = reference_estimate.value + result.difference.value
        assumed_estimate = Estimate(
            value, reference_estimate.se * scale, value - half_width, value + half_width
        )
        difference = compute_unpaired_difference(
            assumed_estimate, reference_estimate, confidence, self.comparator.settings.confidence
        )
        remark = "Its seeds are assumed to vary no more than the other version's."
        return replace(result, difference=difference, remark=f"{result.remark} {remark}".strip())

    def _run_paired_test(self, version: Version, reference: Version) -> RegressionTestResult | None:
        """Return the paired test of `version` against `reference` in the gate's metric.

        The test uses the cases that both versions share, except for cases that leak in either
        version. Returns None if `align_versions` cannot pair the versions, or if the difference is
        undefined.
        """
        metric_id = get_metric_id(self.criterion, version)
        exclude_leaks = self._has_excluded_rows(version, reference)
        test = self.comparator.run_paired_test(version, reference, metric_id, exclude_leaks)
        if test is None:
            return None
        difference = test.differences[metric_id.metric]
        if math.isnan(difference.value):
            return None
        have_input_digests = version.manifest.cases_from == reference.manifest.cases_from == "x"
        remark = ""
        if test.matched_by == "number" and have_input_digests:
            remark = "The inputs of their rows differ, so the data may be the cause."
        elif test.shared_case_count < max(version.manifest.rows, reference.manifest.rows):
            remark = f"They were compared on the {test.shared_case_count:,} cases that they share."
        return RegressionTestResult(
            reference, difference, is_partial=test.is_partial, remark=remark
        )

    def _run_unpaired_test(
        self,
        version: Version,
        reference: Version,
        has_reference_passed: bool,
        has_few_shared_cases: bool,
    ) -> RegressionTestResult:
        """Return the unpaired test of `version` against `reference` in the gate's metric.

        Each version is evaluated on its own validation rows. The two flags affect only the
        explanation in the result's `remark`. `has_reference_passed` is true if `reference` is the
        last version that passed its gates, and false if it is the best earlier version.
        `has_few_shared_cases` is true if the versions could not be paired at all, and false if they
        could be paired only partly.
        """
        difference = compute_unpaired_difference(
            self.estimate_metric(version),
            self._estimate_reference_metric(version, reference),
            self.comparator.settings.confidence,
        )
        role = "the best earlier version"
        if has_reference_passed:
            role = "the last version that passed"
        cause = "They share few cases" if has_few_shared_cases else "Many of their cases differ"
        remark = f"That is {role}. {cause}, so the test is unpaired, and the data may be the cause."
        return RegressionTestResult(reference, difference, is_paired=False, remark=remark)

    def _estimate_reference_metric(self, version: Version, reference: Version) -> Estimate:
        """Return the estimate of the gate's metric for `reference`, to compare with `version`.

        The estimate normally comes from `estimate_metric`. It is instead recomputed from the
        scores, with the current settings, in three cases: the two versions were stored with
        different evaluation settings, the stored value is undefined, or the metric is user-defined
        and so its function may have changed.
        """
        has_same_settings = reference.get_settings() == version.get_settings()
        if has_same_settings and self.criterion.metric in METRICS:
            estimate = self.estimate_metric(reference)
            if not math.isnan(estimate.value):
                return estimate
        return self.comparator.compute_estimate(reference, get_metric_id(self.criterion, reference))


def _count_seeds(version: Version) -> int:
    return len({part.id.seed for part in version.manifest.parts})
