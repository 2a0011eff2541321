"""Evaluates a gate for each model, by comparing a confidence interval with the gate's limit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rocflow.analysis.comparisons import VersionComparator
from rocflow.analysis.gates import messages
from rocflow.analysis.gates.blocking_findings import (
    EXCLUSION_CHECKS,
    describe_blocking_findings,
    find_blocking_findings,
)
from rocflow.analysis.gates.criteria import (
    build_criterion,
    classify_interval,
    get_metric_id,
    negate_estimate,
)
from rocflow.analysis.gates.reference_versions import (
    list_related_versions,
    select_reference_versions,
)
from rocflow.analysis.gates.regression_tests import RegressionTester, RegressionTestResult
from rocflow.analysis.gates.scope import (
    compute_gate_key,
    find_baseline,
    find_chosen_members,
    is_exempt_by_scope,
    select_gated_results,
)
from rocflow.analysis.views import VersionView, get_thresholds
from rocflow.config.schema import EvaluationConfig, GateConfig
from rocflow.errors import InputError
from rocflow.records import NO_ESTIMATE, Estimate
from rocflow.stats.settings import get_metric_definitions
from rocflow.store.event_log import EventLog
from rocflow.store.log_records import ModelResult, Verdict, VersionKey, VersionReference
from rocflow.store.redaction import redact_value
from rocflow.store.version import Version


class GateEvaluator:
    """The evaluation of one gate on the models of one run."""

    def __init__(
        self,
        gate: GateConfig,
        evaluation: EvaluationConfig,
        model_results: Sequence[ModelResult],
        event_log: EventLog,
        comparator: VersionComparator,
        seed: tuple[VersionKey, str] | None = None,
    ) -> None:
        """Prepare to evaluate `gate` on `model_results`, the results of one run.

        `event_log` must already contain the versions in `model_results`. `comparator` runs and
        caches the paired tests. `seed` is None or a (version key, seed name) pair. If `seed` is
        set, the version with that key is evaluated only on the scores of the named seed.
        """
        metrics = get_metric_definitions(evaluation)
        datasets = {result.dataset for result in model_results}
        self.gate = gate
        self.model_results = model_results
        self.event_log = event_log
        self.metric_label = metrics[gate.metric].label
        self.is_thresholded = metrics[gate.metric].is_thresholded
        self.operating_points = evaluation.operating_points
        self.baseline_name = evaluation.baseline
        self.baselines_by_dataset = {
            dataset: find_baseline(model_results, evaluation, dataset) for dataset in datasets
        }
        self.chosen_members = find_chosen_members(model_results, evaluation)
        self.view = VersionView(
            includes_seen_groups="group-leak" in gate.allow, operating_point=gate.at, seed=seed
        )
        self.tester = RegressionTester(
            criterion=build_criterion(gate, metrics),
            margin=gate.margin or 0.0,
            comparator=replace(comparator, view=self.view),
        )

    def iter_verdicts(self) -> Iterator[Verdict]:
        """Yield the gate's verdict for each model that the gate applies to.

        If a model failed, or evaluating the gate raises InputError, the verdict is "inconclusive"
        and stops the run. If the gate applies to no model, a single verdict of that kind is
        yielded.

        A dataset is skipped if it lacks the class, the average or the slice column that the gate
        names. If every dataset would be skipped, the name is probably misspelt, so each model
        instead gets a verdict that stops the run.
        """
        gated_results = select_gated_results(
            self.gate, self.model_results, self.event_log, self.chosen_members
        )
        if self.gate.against == "baseline" and self.gate.model is None:
            gated_results = [
                result
                for result in gated_results
                if self.baseline_name not in (result.model, result.series)
            ]
        if not gated_results:
            placeholder = ModelResult(self.gate.dataset or "", self.gate.model or "", None)
            reason = (
                "The gate applies to no model of this run. Set the gate's `model` and `dataset` to"
                " a model and a dataset on which that model is evaluated."
            )
            yield self._make_blocking_verdict(placeholder, reason)
        # A dataset without the gate's class or slice is skipped. If every dataset lacks it, it is
        # probably misspelt, so none is skipped and each reports the missing row.
        applicable_datasets = {
            result.dataset
            for result in gated_results
            if result.version and not is_exempt_by_scope(self.gate, result.version)
        }
        for result in gated_results:
            if result.version is None:
                reason = f"{result.model} failed, so it could not be evaluated."
                yield self._make_blocking_verdict(result, reason)
            elif result.dataset in applicable_datasets or not applicable_datasets:
                try:
                    yield self._evaluate_version(result, result.version)
                except InputError as error:
                    reason = redact_value(str(error)).replace("\n", " ")
                    yield self._make_blocking_verdict(result, reason)

    def _has_metric_row(self, version: Version) -> bool:
        """Return whether the metrics.csv of `version` has the row that the gate tests.

        The row is identified by the gate's `metric`, `class`, `average` and `slice`. If the gate
        tests the headline value on all rows, returns True without reading the file.
        """
        metric_id = get_metric_id(self.tester.criterion, version)
        if not (self.gate.class_ or self.gate.average or metric_id.slice):
            return True
        return version.get_estimate(metric_id) is not None

    def _make_blocking_verdict(self, result: ModelResult, *sentences: str) -> Verdict:
        """Return an "inconclusive" verdict for `result` that stops the run.

        The verdict's reason is the non-empty `sentences`, joined by spaces. A gate that cannot be
        evaluated gets this verdict, regardless of the gate's `inconclusive` setting. Callers build
        every other verdict by replacing fields of this verdict.
        """
        return Verdict(
            dataset=result.dataset,
            model=result.model,
            metric=self.gate.metric,
            rule=messages.format_gate_rule(self.gate),
            estimate=NO_ESTIMATE,
            verdict="inconclusive",
            stops=True,
            reason=" ".join(filter(None, sentences)),
            version=result.version.manifest.version if result.version else None,
            gate_key=compute_gate_key(self.gate, self.baselines_by_dataset.get(result.dataset)),
        )

    def _evaluate_version(self, result: ModelResult, version: Version) -> Verdict:
        """Return the gate's verdict for `version`, which is the version of `result`.

        Depending on the gate, the metric is compared with a fixed limit, with the baseline or with
        earlier versions. No comparison is made, and an "inconclusive" verdict stops the run, if the
        metric is missing or undefined, if a finding invalidates the metric, or if
        `_check_threshold` returns an error.
        """
        if not self._has_metric_row(version):
            reason = messages.describe_missing_row(self.gate, version)
            return self._make_blocking_verdict(result, reason)
        if findings := find_blocking_findings(version, self.gate.allow):
            reason = describe_blocking_findings(result.model, findings)
            return self._make_blocking_verdict(result, reason)
        if threshold_error := self._check_threshold(version):
            return self._make_blocking_verdict(result, threshold_error)
        estimate = self.tester.estimate_metric(version)
        if math.isnan(estimate.value):
            scope = "its unseen rows" if self.view.has_excluded_rows(version) else "these rows"
            return self._make_blocking_verdict(
                result,
                f"{result.model}'s {self.metric_label} is not defined on {scope}.",
                messages.describe_excluded_rows(self.view, version),
            )
        if self.gate.against == "best":
            return self._evaluate_against_best(result, version)
        if self.gate.against == "baseline":
            return self._evaluate_against_baseline(result, version)
        return self._evaluate_limit(result, version, estimate)

    def _check_threshold(self, version: Version) -> str | None:
        """Return an error message if the gate has no usable decision threshold for `version`.

        The gate's `at` key names the operating point that sets the threshold. Returns None unless
        one of these errors applies:

        - `at` is set, but the dataset is multiclass and so has no threshold.
        - `at` is set, but a tested class has no threshold at that operating point.
        - The metric depends on a threshold and the config has `operating_points`, but neither `at`
          nor the model's `threshold` is set. This does not apply to a multiclass dataset.
        """
        if not (self.is_thresholded or self.gate.at):
            return None
        layout = version.manifest.layout
        is_multiclass = layout.positive is None and version.load_array("labels").ndim == 1
        if is_multiclass:
            if self.gate.at:
                return (
                    f"The gate has `at`, but dataset {version.manifest.dataset} has more than two"
                    " classes, so the class with the largest score is predicted and there is no"
                    " threshold to set. Remove `at`, or set the gate's `dataset` to a binary or"
                    " multi-label dataset."
                )
            return None
        if self.gate.at:
            return self._check_operating_point(version)
        if not self.operating_points or version.manifest.scoring.get("has_own_threshold"):
            return None
        return messages.describe_ambiguous_threshold(
            version, self.metric_label, self.operating_points[0]
        )

    def _check_operating_point(self, version: Version) -> str | None:
        """Return an error message if a class has no threshold at the gate's operating point.

        For a binary dataset, only the positive class of `version` is checked. Otherwise the class
        in the gate's `class` key is checked, or every class if that key is unset. Returns None if
        each checked class has a threshold.
        """
        layout = version.manifest.layout
        if layout.positive_name is not None:
            class_names = [layout.positive_name]
        elif self.gate.class_:
            class_names = [self.gate.class_]
        else:
            class_names = list(layout.classes)
        thresholds = get_thresholds(self.view.load_operating_points(version))
        for class_name in class_names:
            if class_name not in thresholds:
                return (
                    f"The class {class_name} has no threshold at the operating point in the gate's"
                    f" `at`, for {version.manifest.model} on dataset {version.manifest.dataset}."
                    " Check that the class has both positive and negative validation rows, or"
                    " change `at`."
                )
        return None

    def _evaluate_limit(self, result: ModelResult, version: Version, estimate: Estimate) -> Verdict:
        """Return the verdict of a gate that has the fixed limit `at_least` or `at_most`.

        `estimate` is the gate's metric for `version`, and its confidence interval is compared with
        the limit. A "fail" verdict stops the run. An "inconclusive" verdict also stops the run,
        unless the gate has `inconclusive: pass`.
        """
        if self.gate.at_least is not None:
            limit = self.gate.at_least
            relations = {"pass": "at least", "fail": "below"}
            verdict = classify_interval(estimate, limit)
        else:
            assert self.gate.at_most is not None
            limit = self.gate.at_most
            relations = {"pass": "at most", "fail": "above"}
            verdict = classify_interval(negate_estimate(estimate), -limit)
        reason = f"{result.model}'s {self.metric_label} is {messages.format_estimate(estimate)}"
        if verdict == "inconclusive":
            reason += f". These rows do not show on which side of {limit:g} it lies."
            stops_run = self.gate.inconclusive != "pass"
        else:
            reason += f", which is {relations[verdict]} {limit:g}."
            stops_run = verdict == "fail"
        exclusion_note = messages.describe_excluded_rows(self.view, version)
        base_verdict = self._make_blocking_verdict(result, reason, exclusion_note)
        return replace(base_verdict, estimate=estimate, verdict=verdict, stops=stops_run)

    def _evaluate_against_baseline(self, result: ModelResult, version: Version) -> Verdict:
        """Return the verdict from a paired test of `version` against the baseline model.

        No test is run, and an "inconclusive" verdict stops the run, in these cases:

        - The baseline is not evaluated on the dataset of `result`, or its evaluation failed.
        - `result` is the baseline's own result.
        - More than `MAX_EXCLUDED_FRACTION` of the baseline's rows were excluded for a missing label
          or score, and the gate's `allow` list does not have that finding.
        """
        baseline = self.baselines_by_dataset[result.dataset]
        if baseline is None:
            return self._make_blocking_verdict(
                result,
                f"The baseline {self.baseline_name} is not a model of dataset {result.dataset}. Add"
                f" {result.dataset} to the baseline's `datasets`, or set the gate's `dataset` to"
                " a dataset on which the baseline is evaluated.",
            )
        if baseline is result:
            return self._make_blocking_verdict(
                result,
                f"{baseline.model} is the baseline itself, so `against: baseline` cannot test it."
                " Set the gate's `model` to another model.",
            )
        if baseline.version is None:
            return self._make_blocking_verdict(
                result,
                f"The baseline {baseline.model} failed. Fix the baseline's error, so that"
                f" {result.model} can be compared with it.",
            )
        # Only excluded rows invalidate a baseline. A label leak in it makes the gate stricter.
        findings = [
            finding
            for finding in find_blocking_findings(baseline.version, self.gate.allow)
            if finding.check in EXCLUSION_CHECKS
        ]
        if findings:
            reason = describe_blocking_findings(baseline.model, findings)
            return self._make_blocking_verdict(result, reason)
        test_result = self.tester.compare_with_baseline(version, baseline.version)
        return self._make_regression_verdict(result, version, test_result)

    def _evaluate_against_best(self, result: ModelResult, version: Version) -> Verdict:
        """Return the verdict from testing `version` against earlier versions of its model.

        If the model is a member of a series, the versions of other members may be used too. A
        version is not used if a finding invalidates its metrics, or if it is older than the version
        that `rocflow accept` last accepted. If no earlier version remains, the verdict is "skipped"
        and does not stop the run.
        """
        is_chosen = (result.dataset, result.series) in self.chosen_members
        related_versions = list_related_versions(
            self.event_log, self.model_results, result, is_chosen
        )
        # The inflated value of an invalid version must not fail the version that corrects it.
        valid_versions = [
            related_version
            for related_version in related_versions
            if not find_blocking_findings(related_version, self.gate.allow)
        ]
        references = select_reference_versions(self.event_log, valid_versions, result, is_chosen)
        if references:
            test_result = self.tester.compare_with_best(
                version, references, self.event_log, is_grid_member=result.is_grid and not is_chosen
            )
            return self._make_regression_verdict(result, version, test_result)
        cause = "was just accepted" if len(valid_versions) > 1 else "has no earlier version"
        base_verdict = self._make_blocking_verdict(
            result,
            f"{result.model} {cause}, so there is nothing to compare it with.",
            messages.describe_removed_models(self.event_log, self.model_results),
        )
        return replace(base_verdict, verdict="skipped", stops=False)

    def _make_regression_verdict(
        self, result: ModelResult, version: Version, test_result: RegressionTestResult
    ) -> Verdict:
        """Convert `test_result`, a test of `version` against a reference version, to a `Verdict`.

        The verdict stops the run if the test failed or the difference is undefined. For any other
        inconclusive test, the gate's `inconclusive` setting (`stop` or `pass`) decides. If the gate
        has no such setting, an inconclusive test stops the run only if the difference has no
        confidence interval, or if `RegressionTester.is_large_drop` is true.
        """
        improvement = self.tester.get_improvement(test_result)
        verdict = self.tester.classify_result(test_result)
        has_interval = not math.isnan(improvement.low)
        is_large_drop = verdict == "inconclusive" and self.tester.is_large_drop(test_result)
        if verdict != "inconclusive":
            stops_run = verdict == "fail"
        elif math.isnan(improvement.value):
            stops_run = True
        elif self.gate.inconclusive:
            stops_run = self.gate.inconclusive == "stop"
        else:
            stops_run = is_large_drop or not has_interval

        reference = test_result.reference_version
        reference_name = test_result.reference_name
        if not reference_name:
            reference_name = messages.format_reference_name(version, reference)
        sentences = [
            messages.describe_comparison(
                result.model, reference_name, self.metric_label, improvement, verdict
            ),
            test_result.remark,
            messages.describe_excluded_rows(self.view, version, reference),
        ]
        if verdict == "inconclusive" and has_interval:
            detectable_drop = self.tester.margin + improvement.high - improvement.value
            sentences.append(
                f"These rows could show only a drop of about {detectable_drop:.2g} or more."
            )
        if is_large_drop and self.gate.inconclusive is None:
            sentences.append(
                "The measured drop is too large to pass unconfirmed. Evaluate on more rows or"
                " seeds, or give the gate `inconclusive: pass`."
            )
        if stops_run and self.gate.against == "best":
            sentences.append(messages.format_accept_hint(version))
        return replace(
            self._make_blocking_verdict(result, *sentences),
            estimate=test_result.difference,
            verdict=verdict,
            stops=stops_run,
            against=VersionReference(reference.manifest.model, reference.manifest.version),
        )
