"""`DatasetReport`: the data on one dataset that report.html and `rocflow paper` display."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib.axes import Axes

from rocflow.analysis.leaderboard import Leaderboard, LeaderboardEntry, build_leaderboards
from rocflow.analysis.run_summary import RunSummary
from rocflow.figures.curves import ROC
from rocflow.figures.display_names import shorten_names
from rocflow.figures.learning_curve import draw_learning_curves
from rocflow.figures.model_comparison import (
    ComparisonPlot,
    assign_model_colours,
    build_comparison_plots,
)
from rocflow.figures.thresholds import format_decision_rule, merge_part_thresholds
from rocflow.records import Estimate, ScoreLayout
from rocflow.report.model_details import ModelDetails, load_model_details
from rocflow.report.number_formats import format_count
from rocflow.report.slices import SliceResult
from rocflow.stats.metrics import Metric
from rocflow.store.formats import count_groups
from rocflow.store.log_records import HistoryEntry
from rocflow.store.manifest import Manifest

MAX_DETAILED_MODELS = 100  # per dataset; for the other models only the manifest is read
_MAX_LISTED_HISTORY_ENTRIES = 200


@dataclass(frozen=True)
class DatasetReport:
    """One dataset's leaderboard, model details and history, with the values derived from them."""

    leaderboard: Leaderboard
    model_details: dict[str, ModelDetails]  # by model name, in rank order
    colours: dict[str, str]
    history: tuple[HistoryEntry, ...]  # oldest first
    other_metrics: tuple[Metric, ...]  # not on the leaderboard, but defined for some model

    @property
    def name(self) -> str:
        """The name of the dataset."""
        return self.leaderboard.dataset

    @property
    def detailed_entries(self) -> Sequence[LeaderboardEntry]:
        """The leaderboard entries of the models in `model_details`, best first."""
        return self.leaderboard.entries[: len(self.model_details)]

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest of the model with the most validation rows, used to describe the dataset."""
        manifests = (entry.manifest for entry in self.leaderboard.entries)
        return max(manifests, key=lambda manifest: manifest.rows)

    @cached_property
    def positive_count(self) -> int | None:
        """The number of validation rows that belong to the positive class.

        The count comes from the first model in `model_details` that was evaluated on
        `self.manifest.rows` rows. The value is None if there is no such model, or if the dataset
        has no positive class.
        """
        for details in self.model_details.values():
            curve = details.curves.by_type[ROC]
            if curve.row_count == self.manifest.rows:
                return curve.positive_count
        return None

    @cached_property
    def decision_rules(self) -> dict[str, str | None]:
        """Each model's rule for predicting a class, such as "probability ≥ 0.5", by model name.

        The value is None for a model whose scores cannot be converted to classes. Thresholds are
        rounded for display. Models with the same threshold get the same rounded text, and the
        rounding changes no prediction of any of those models.
        """
        layouts = {
            entry.model: get_display_layout(entry.manifest) for entry in self.leaderboard.entries
        }
        exact_rules = {model: format_decision_rule(layout) for model, layout in layouts.items()}
        # Models with the same rule get the same text, so it must hold for the scores of each.
        lower_bounds: dict[str | None, list[float]] = {}
        for model, rule in exact_rules.items():
            bound = (
                self.model_details[model].threshold_lower_bound
                if model in self.model_details
                else np.inf
            )
            lower_bounds.setdefault(rule, []).append(bound)
        return {
            model: format_decision_rule(layouts[model], max(lower_bounds[rule]))
            for model, rule in exact_rules.items()
        }

    @cached_property
    def common_decision_rule(self) -> str | None:
        """The rule that all models in `decision_rules` share, ignoring models that have no rule.

        The value is None if the models have different rules, or if no model has a rule.
        """
        rules = set(self.decision_rules.values()) - {None}
        return rules.pop() if len(rules) == 1 else None

    @cached_property
    def threshold_dataset(self) -> str | None:
        """The name of the dataset on which the operating points' thresholds were selected.

        That dataset is the one that the config key `choose_on` names. The name comes from the
        top-ranked model in `detailed_entries` that has such thresholds. The value is None if there
        is no such model.
        """
        datasets = (get_threshold_dataset(entry.manifest) for entry in self.detailed_entries)
        return next(filter(None, datasets), None)

    @cached_property
    def locally_tuned_models(self) -> list[str]:
        """The models whose operating points were selected here instead of on `threshold_dataset`.

        These models' thresholds were selected on this dataset's own validation rows. The list is
        empty if `threshold_dataset` is None.
        """
        if self.threshold_dataset is None:
            return []
        return [
            entry.model
            for entry in self.detailed_entries
            if self.model_details[entry.model].operating_points
            and not get_threshold_dataset(entry.manifest)
        ]

    @property
    def selection_dataset(self) -> str | None:
        """The name of another dataset on which a series member or a threshold was selected.

        That dataset is the one that the config key `choose_on` names. If the models name several
        other datasets, the top-ranked model's is used. The value is None if no model names another
        dataset.
        """
        datasets = (
            entry.manifest.chosen["on"]
            for entry in self.leaderboard.entries
            if entry.manifest.chosen
        )
        return next((dataset for dataset in datasets if dataset != self.name), None)

    @property
    def aggregation(self) -> str | None:
        """The name of the function that reduced each group's scores to one, such as "mean".

        "max" is spelled "maximum". The value is None if the dataset's config key `aggregate` is not
        set.
        """
        function_name: str | None = self.manifest.version_inputs.get("settings", {}).get(
            "aggregate"
        )
        return "maximum" if function_name == "max" else function_name

    @property
    def is_multilabel(self) -> bool:
        """Whether a row of the dataset can have several labels."""
        return bool(self.manifest.version_inputs.get("settings", {}).get("multilabel"))

    @property
    def class_count_text(self) -> str:
        """The number of classes with its noun, such as "3 classes" or "14 labels"."""
        class_count = len(self.manifest.layout.classes)
        if self.is_multilabel:
            return format_count(class_count, "label")
        return format_count(class_count, "class", "classes")

    @property
    def is_grouped(self) -> bool:
        """Whether the rows have groups, which are then the sampling units of the intervals."""
        return "groups.npy" in self.manifest.outputs

    @cached_property
    def group_count(self) -> int | None:
        """The number of distinct groups, or None if the rows have no groups."""
        largest_entry = max(self.leaderboard.entries, key=lambda entry: entry.manifest.rows)
        return count_groups(largest_entry.version)

    @cached_property
    def compared_metrics(self) -> list[Metric]:
        """The metrics to show for paired tests, starting with the metric that ranks the models.

        Any other metric is included only if its difference is not NaN for at least one model pair.
        """
        comparisons = (
            comparison for pair in self.leaderboard.pairs.values() for comparison in pair.values()
        )
        compared_names = {
            comparison.metric
            for comparison in comparisons
            if not math.isnan(comparison.difference.value)
        }
        other_metrics = (*self.leaderboard.columns[1:], *self.other_metrics)
        return [
            self.leaderboard.metric,
            *(metric for metric in other_metrics if metric.name in compared_names),
        ]

    @cached_property
    def listed_history(self) -> dict[int, HistoryEntry]:
        """The history entries that the report lists, newest first, by their index in `history`.

        The newest `_MAX_LISTED_HISTORY_ENTRIES` entries are listed. An older entry is also listed
        if a gate compared a model with that entry's version.
        """
        referenced_keys = {
            (self.name, *verdict.against)
            for verdict in self.leaderboard.verdicts
            if verdict.against
        }
        min_index = len(self.history) - _MAX_LISTED_HISTORY_ENTRIES
        return {
            index: entry
            for index, entry in reversed(list(enumerate(self.history)))
            if index >= min_index or entry.key in referenced_keys
        }

    @property
    def has_weak_spots(self) -> bool:
        """Whether the report's "Weak spots" section has content for this dataset.

        That section shows each model's slices and, if there is no positive class, the classes with
        the lowest AUC.
        """
        return any(
            details.worst_classes or details.slices for details in self.model_details.values()
        )

    @property
    def has_all_class_operating_points(self) -> bool:
        """Whether the operating points in `model_details` cover all relevant classes.

        The value is True if the dataset has a positive class, or if some model has operating points
        for every class. Otherwise each model has operating points for, at most, its classes with
        the lowest AUC.
        """
        if self.leaderboard.positive is not None:
            return True
        class_counts = [
            len({point.class_name for point in details.operating_points})
            for details in self.model_details.values()
        ]
        return max(class_counts) == len(self.manifest.layout.classes)

    @property
    def slice_names(self) -> list[str]:
        """The slice names, such as "site=north", of each model in `model_details`.

        A name is repeated for every model that has that slice.
        """
        return [result.name for details in self.model_details.values() for result in details.slices]

    @cached_property
    def comparison_plots(self) -> list[ComparisonPlot]:
        """The ROC and precision-recall plots that compare the models in `model_details`.

        The list is empty if `model_details` is empty.
        """
        curves = {model: details.curves for model, details in self.model_details.items()}
        if not curves:
            return []
        return build_comparison_plots(
            curves, self.colours, self.leaderboard.positive, self.leaderboard.confidence
        )

    @cached_property
    def learning_curves(self) -> dict[str, dict[float, Estimate]]:
        """The estimates of the metric that ranks the models, by series name and training step.

        A step is omitted if its value is not finite, or if a restart of the training superseded the
        step. A series with fewer than two remaining steps is omitted.
        """
        series: dict[str, dict[float, Estimate]] = {}
        for entry in self.leaderboard.entries:
            if entry.model_result.is_superseded:
                continue
            name = entry.manifest.series
            step = entry.manifest.step
            if name is not None and step is not None and math.isfinite(entry.estimate.value):
                series.setdefault(name, {})[step] = entry.estimate
        return {name: series[name] for name in sorted(series) if len(series[name]) > 1}

    def draw_learning_curves(self, ax: Axes) -> str:
        """Draw the dataset's learning curves on `ax`, and return the legend title."""
        return draw_learning_curves(
            ax, self.learning_curves, self.leaderboard.label, self.leaderboard.confidence
        )

    @cached_property
    def significant_slices(self) -> list[tuple[str, SliceResult]]:
        """The (model name, `SliceResult`) pairs of the slices that differ significantly.

        Each slice is tested against the other slices of the same variable, on the metric that ranks
        the models. A slice is included if its adjusted p-value is below 1 minus the confidence
        level. Slices that perform worse come before slices that perform better. Each of those two
        lists is sorted by ascending adjusted p-value.
        """
        is_lower_better = self.leaderboard.metric.better == "lower"
        significance_level = 1 - self.leaderboard.confidence
        keyed_slices = []
        for model, details in self.model_details.items():
            for result in details.slices:
                if result.test and result.test.p_adjusted < significance_level:
                    is_better = (result.test.difference.value > 0) != is_lower_better
                    keyed_slices.append(((is_better, result.test.p_adjusted), model, result))
        keyed_slices.sort(key=lambda item: item[0])
        return [(model, result) for _, model, result in keyed_slices]

    def build_model_labels(self, max_width: int) -> dict[str, str]:
        """Map the name of each model that the report mentions to a distinct, shortened label.

        `max_width` is the maximum width of a label, in multiples of the width of the character "0".
        """
        models = [entry.model for entry in self.leaderboard.entries]
        models += [result.model for result in self.leaderboard.failures]
        models += [verdict.model for verdict in self.leaderboard.verdicts]
        return shorten_names(
            [*models, *(history_entry.model for history_entry in self.history)], max_width
        )


def get_display_layout(manifest: Manifest) -> ScoreLayout:
    """Return the `ScoreLayout` of `manifest` for use in figures and descriptions.

    If the model is binary and its parts have different decision thresholds, the result is a copy of
    `manifest.layout` that lists all the distinct thresholds. Otherwise the result is
    `manifest.layout` itself.
    """
    return merge_part_thresholds(manifest.layout, (part.thresholds for part in manifest.parts))


def get_threshold_dataset(manifest: Manifest) -> str | None:
    """Return the name of the dataset on which the thresholds in `manifest` were selected.

    That dataset is the one that the config key `choose_on` names. Returns None if no thresholds
    were selected with `choose_on`.
    """
    chosen = manifest.chosen or {}
    return str(chosen["on"]) if chosen.get("thresholds") else None


def build_dataset_reports(
    summary: RunSummary, max_detailed_models: int = MAX_DETAILED_MODELS
) -> list[DatasetReport]:
    """Build a `DatasetReport` for each dataset in `summary`.

    `DatasetReport.model_details`, which requires reading a version's tables and scores, is loaded
    only for the `max_detailed_models` top-ranked models of each dataset.
    """
    leaderboards = build_leaderboards(summary)
    rankings = [[entry.model for entry in leaderboard.entries] for leaderboard in leaderboards]
    models_by_dataset = [
        [result.model for result in summary.model_results if result.dataset == leaderboard.dataset]
        for leaderboard in leaderboards
    ]
    colours = assign_model_colours(models_by_dataset, rankings)
    detailed_model_count = sum(len(ranking[:max_detailed_models]) for ranking in rankings)
    reports = []
    for leaderboard in leaderboards:
        model_details = {
            entry.model: load_model_details(entry.version, entry.metric, detailed_model_count)
            for entry in leaderboard.entries[:max_detailed_models]
        }
        leaderboard_metric_names = [metric.name for metric in leaderboard.columns]
        other_metrics = tuple(
            metric
            for name, metric in summary.metrics.items()
            if name not in leaderboard_metric_names and _is_metric_defined(leaderboard, name)
        )
        history = tuple(entry for entry in summary.history if entry.dataset == leaderboard.dataset)
        reports.append(DatasetReport(leaderboard, model_details, colours, history, other_metrics))
    return reports


def _is_metric_defined(leaderboard: Leaderboard, metric_name: str) -> bool:
    """Return whether any model on `leaderboard` has a non-NaN headline value of `metric_name`."""
    estimates = (entry.version.get_headline_estimate(metric_name) for entry in leaderboard.entries)
    return any(not math.isnan(estimate.value) for estimate in estimates)
