"""Describes the statistical methods in prose, for the report and for a paper's methods section."""

from collections.abc import Collection
from dataclasses import dataclass

from rocflow.stats.comparison import MAX_ALL_PAIRS_MODEL_COUNT

_METHOD_DESCRIPTIONS = {
    "threshold-score": "A score interval for the rate at this threshold, whose lower limit allows"
    " for the threshold's being chosen on the same rows.",
    "delong-score": "rocflow's score interval, from DeLong's standard error.",
    "obuchowski-score": "rocflow's score interval, from Obuchowski's standard error for groups.",
    "score": "rocflow's score interval, from the metric's influence values.",
    "wilson": "Wilson's interval for a proportion.",
    "wald": "The value plus or minus t standard errors.",
    "delong": "The AUC plus or minus z times DeLong's standard error.",
    "obuchowski": "The AUC plus or minus z times Obuchowski's standard error for groups.",
    "bootstrap": "Percentiles of bootstrap resamples.",
}
_PREFIX_DESCRIPTIONS = {
    "grouped": "groups",
    "weighted": "sampling weights",
    "folds": "the training rows that folds share",
    "seeds": "the variation between seeds",
}


@dataclass(frozen=True)
class StudyDesign:
    """The facts about one dataset's evaluation that determine its methods text."""

    methods: Collection[str]  # the values of the `method` column in its models' metrics tables
    confidence: float = 0.95
    intervals: str = "auto"
    resamples: int = 1000
    is_grouped: bool = False
    is_dated: bool = False
    is_weighted: bool = False
    fold_count: int = 0  # 0 and 1 both mean none, as they do for repeats and seeds
    repeat_count: int = 0
    seed_count: int = 0  # the maximum over the models
    # The maximum number of fits, from another dataset's folds, that each scored every row.
    fold_model_count: int = 0
    model_count: int = 1
    has_baseline: bool = False
    has_user_metrics: bool = False
    has_slice_tests: bool = False
    has_operating_points: bool = False
    has_frozen_thresholds: bool = False  # the thresholds were selected on another dataset

    @property
    def has_parts(self) -> bool:
        """Whether any reported metric is a mean over several trained models.

        That is the case with several folds or several seeds, or if the models that were fitted in
        another dataset's folds each scored every row.
        """
        return self.fold_count > 1 or self.seed_count > 1 or self.fold_model_count > 1


def describe_method(method: str) -> str:
    """Return a prose explanation of `method`, the name of a confidence interval.

    `method` is a value of the `method` column of a result table, such as "grouped-folds-score". The
    first sentence explains the base name, and is omitted if that name is unknown. If `method` has
    any of the prefixes "grouped", "weighted", "folds" and "seeds", another sentence explains the
    prefixes. Return "" if there is neither sentence.
    """
    words = method.split("-")
    base_method = "-".join(word for word in words if word not in _PREFIX_DESCRIPTIONS)
    description = _METHOD_DESCRIPTIONS.get(base_method, "")
    design_effects = [_PREFIX_DESCRIPTIONS[word] for word in words if word in _PREFIX_DESCRIPTIONS]
    if design_effects:
        return f"{description} It allows for {' and for '.join(design_effects)}."
    return description


def describe_study(study: StudyDesign) -> list[str]:
    """Return the sentences that describe the intervals and tests of `study`, in reading order."""
    sentences = (
        _describe_standard_errors(study) + _describe_intervals(study) + _describe_parts(study)
    )
    if study.is_dated:
        sentences.append(
            "Where the metrics differed between days by more than chance, days were the independent"
            " units of intervals and tests, or blocks of consecutive days where their effects were"
            " autocorrelated. This needed at least five days, and no group that spanned days."
        )
    if study.has_operating_points and study.has_frozen_thresholds:
        sentences.append(
            "Operating points kept thresholds that were chosen on other rows, and their intervals"
            " are for the rates at those thresholds."
        )
    elif study.has_operating_points:
        sentences.append(
            "Operating points were chosen on the same rows. Their intervals are for the rates at"
            " the reported thresholds, and the lower limits allow for the optimism of that choice."
        )
    if study.model_count > 1:
        sentences += _describe_comparisons(study)
    if study.has_slice_tests:
        sentences.append(
            "Each slice was compared with the mean of its variable's other slices by a"
            " likelihood-ratio test on effective numbers of trials, with Holm's (1979) adjustment"
            " for the number of slices."
        )
    return sentences


def _describe_standard_errors(study: StudyDesign) -> list[str]:
    """Return the methods-section sentences on how the standard errors of `study` are computed.

    The list is empty if `study.intervals` is "bootstrap", which `_describe_intervals` covers.
    """
    if study.intervals == "bootstrap":
        return []
    sentences = [
        "Standard errors came from influence values, which for an AUC is the method of DeLong,"
        " DeLong and Clarke-Pearson (1988)."
    ]
    if study.is_grouped:
        sentences.append(
            "Influence values were added up within each group (Obuchowski 1997), so that groups"
            " were the independent units."
        )
    return sentences


def _describe_intervals(study: StudyDesign) -> list[str]:
    """Return the sentences of a methods section that describe the intervals of `study`.

    A sentence is added for each of these that applies: Wilson's interval for proportions, the
    bootstrap for user-defined metrics, and row weights.
    """
    level = f"{study.confidence * 100:g}%"
    resamples = f"{study.resamples:,} bootstrap resamples of the {_get_unit_noun(study)}"
    score_method = (
        "rocflow's own score intervals: Wilson's (1927) interval for the number of trials that"
        " would vary as much as the metric does, with small-sample constants that were chosen by"
        " simulation and checked on further simulated designs"
    )
    if study.intervals == "bootstrap" and not study.has_parts:
        sentences = [f"{level} intervals were percentiles of {resamples}."]
    elif study.intervals == "bootstrap":
        sentences = [
            f"Standard errors came from {resamples}.",
            f"{level} intervals of means over folds or seeds were {score_method}.",
        ]
    elif study.intervals == "delong" and not study.has_parts:
        sentences = [
            f"{level} intervals of AUCs were normal intervals on those standard errors.",
            f"The other intervals were {score_method}.",
        ]
    else:
        sentences = [f"{level} intervals were {score_method}."]
    if "wilson" in study.methods and not study.has_parts:
        sentences.append("Plain proportions had Wilson's interval itself.")
    if study.has_user_metrics and study.intervals != "bootstrap":
        sentences.append(f"For the user-defined metrics, {resamples} were used.")
    if study.is_weighted:
        sentences.append("All metrics were weighted, and effective sample sizes were Kish's.")
    return sentences


def _describe_parts(study: StudyDesign) -> list[str]:
    """Return the methods-section sentences on how `study` averages over folds and seeds.

    The list is empty unless `study.has_parts`.
    """
    sentences = []
    if study.fold_count > 1:
        factor = "2.4"
        if study.repeat_count > 1:
            factor = "between 1 and about 2, according to how far the repeats' scores agreed"
        sentences.append(
            "Values are means over the folds, and their intervals are for the mean performance of"
            " the fitted models. Because folds share training rows, the variance was multiplied by"
            f" an empirical factor of {factor}."
        )
    if study.fold_model_count > 1:
        sentences.append(
            "Where the models of several folds scored the same rows, values are means over those"
            " models, and the variance includes that between them as well as that of the"
            f" {_get_unit_noun(study)}, after Obuchowski and Rockette (1995) and Hillis (2007)."
        )
    if study.seed_count > 1:
        sentences.append(
            "For a model with several seeds, values are means over the seeds, and the variance"
            f" includes that between seeds as well as that of the {_get_unit_noun(study)}, after"
            " Obuchowski and Rockette (1995) and Hillis (2007)."
        )
    return sentences


def _describe_comparisons(study: StudyDesign) -> list[str]:
    """Return the methods-section sentences on the paired tests and their Holm adjustment."""
    if study.intervals == "bootstrap":
        test = "paired t tests on the standard errors of the bootstrap differences"
    elif study.intervals == "delong" and not study.has_parts:
        test = "DeLong's paired test for the AUC, and paired t tests for the other metrics"
    else:
        test = (
            "paired t tests on the differences of their influence values (for an AUC, DeLong's"
            " test with a small-sample floor on the variance)"
        )
    sentences = [f"Models were compared on the rows that they shared, by {test}."]
    if study.fold_count > 1:
        factor = "at most about 3" if study.repeat_count > 1 else "3.6"
        sentences.append(
            f"For these tests the factor was {factor}, since they are about the learning methods."
        )
    sentences.append("P-values were adjusted by Holm's (1979) method within each metric.")
    if study.model_count > MAX_ALL_PAIRS_MODEL_COUNT and not study.has_baseline:
        sentences.append("That adjustment counted all pairs of models.")
    return sentences


def _get_unit_noun(study: StudyDesign) -> str:
    return "groups" if study.is_grouped else "rows"
