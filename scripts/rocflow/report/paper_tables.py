"""A dataset's tables for a paper: rounded in LaTeX, and at full precision in CSV."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rocflow.analysis.part_counts import PartCounts
from rocflow.figures.curves import ROC
from rocflow.figures.thresholds import format_threshold
from rocflow.records import NO_ESTIMATE, Estimate
from rocflow.report import number_formats
from rocflow.report.datasets import DatasetReport
from rocflow.report.latex import format_latex_table
from rocflow.report.methods import describe_decision_rules, describe_operating_point_source
from rocflow.report.operating_points import RATE_LABELS
from rocflow.report.slices import get_estimate
from rocflow.stats.metrics import Metric
from rocflow.stats.settings import Settings, get_metric_definitions
from rocflow.store.csv_tables import serialize_rows

CellFormat = Literal["text", "count", "number", "p", "estimate", "difference"]
_CLASS_METRICS = ("roc_auc", "average_precision", "precision", "recall", "specificity", "f1")
_BUILT_IN_METRICS = get_metric_definitions(Settings())


@dataclass(frozen=True)
class Column:
    """One column of a `PaperTable`, with its unformatted cells."""

    name: str  # in CSV
    heading: str | None  # in LaTeX; None omits the column from LaTeX
    cell_format: CellFormat
    cells: Sequence[Any]

    def to_csv_columns(self) -> dict[str, Sequence[Any]]:
        """Return this column's unrounded cells as CSV columns, by CSV column name.

        If `cell_format` is "estimate" or "difference", there are three columns: the values under
        `self.name`, and the confidence bounds under that name plus "_low" and "_high". Otherwise
        there is one column, under `self.name`.
        """
        if self.cell_format not in ("estimate", "difference"):
            return {self.name: self.cells}
        return {
            self.name: [estimate.value for estimate in self.cells],
            f"{self.name}_low": [estimate.low for estimate in self.cells],
            f"{self.name}_high": [estimate.high for estimate in self.cells],
        }

    def format_cells(self) -> list[str]:
        """Return the cells as rounded text for the LaTeX table."""
        return [self._format_cell(cell) for cell in self.cells]

    def _format_cell(self, cell: Any) -> str:
        match self.cell_format:
            case "text":
                return "" if cell is None else str(cell)
            case "count":
                return number_formats.DASH if cell is None else f"{cell:,}"
            case "number":
                return number_formats.format_number(cell)
            case "p":
                return number_formats.format_p_value(cell)
            case "estimate" | "difference":
                is_signed = self.cell_format == "difference"
                value = number_formats.format_value(cell, is_signed)
                interval = number_formats.format_interval(cell, is_signed)
                return f"{value} {interval.replace(' ', '\N{NO-BREAK SPACE}')}".strip()

    @property
    def is_empty(self) -> bool:
        """Whether every formatted cell is blank or a dash, which stands for a missing value."""
        return all(text in ("", number_formats.DASH) for text in self.format_cells())


@dataclass(frozen=True)
class PaperTable:
    """A captioned table that is written as `name`.csv and `name`.tex."""

    name: str
    caption: str
    columns: Sequence[Column]

    def to_csv(self) -> bytes:
        """Return the table as a CSV file, with every column at full precision."""
        csv_columns = {
            name: cells
            for column in self.columns
            for name, cells in column.to_csv_columns().items()
        }
        return serialize_rows(csv_columns, zip(*csv_columns.values(), strict=True))

    def to_latex(self) -> bytes:
        """Return the contents of a LaTeX file for this table, with rounded numbers.

        A column is omitted if its `heading` is None or if all its cells are missing.
        """
        columns = [column for column in self.columns if column.heading and not column.is_empty]
        header = [str(column.heading) for column in columns]
        rows = list(zip(*(column.format_cells() for column in columns), strict=True))
        numeric_flags = [column.cell_format != "text" for column in columns]
        return format_latex_table(self.caption, header, rows, numeric_flags).encode(
            errors="replace"
        )


def _describe_intervals(report: DatasetReport) -> str:
    """Return the caption text that explains the confidence intervals in a table of `report`.

    The text states the confidence level. It adds "by group" if the rows have groups, and a further
    sentence if the values use sampling weights.
    """
    group_clause = ", by group" if report.is_grouped else ""
    weight_sentence = (
        "Values are weighted, and counts are not. " if report.manifest.is_weighted else ""
    )
    confidence_text = f"{100 * report.leaderboard.confidence:g}%"
    return f"{weight_sentence}In brackets are {confidence_text} confidence intervals{group_clause}."


def _build_model_table(report: DatasetReport) -> PaperTable:
    """Build the "models" table, with one row of headline metrics for each model in `report`."""
    leaderboard = report.leaderboard
    entries = leaderboard.entries

    def build_metric_column(metric: Metric, is_in_latex: bool = True) -> Column:
        cells = [entry.version.get_headline_estimate(metric.name) for entry in entries]
        return Column(metric.name, metric.label if is_in_latex else None, "estimate", cells)

    row_counts = [entry.manifest.rows for entry in entries]
    roc_curves = [details.curves.by_type[ROC] for details in report.model_details.values()]
    unseen_aucs = [entry.manifest.unseen or NO_ESTIMATE for entry in entries]
    # With a positive class, specificity is reported next to recall (sensitivity).
    extra_latex_metrics = [] if leaderboard.positive is None else ["specificity"]
    selections = [entry.selection for entry in entries]
    could_be_best = [selection.could_be_best if selection else None for selection in selections]
    selection_bounds = [selection.low if selection else math.nan for selection in selections]
    columns = [
        Column("model", "Model", "text", [entry.model for entry in entries]),
        Column("version", None, "text", [entry.manifest.version for entry in entries]),
        Column("rows", "n" if len(set(row_counts)) > 1 else None, "count", row_counts),
        Column("positives", None, "count", [curve.positive_count for curve in roc_curves]),
        build_metric_column(leaderboard.metric),
        Column("sd", "SD", "number", [entry.sd for entry in entries]),
        Column("roc_auc_unseen", "Unseen AUC", "estimate", unseen_aucs),
        *map(build_metric_column, leaderboard.columns[1:]),
        *(
            build_metric_column(metric, is_in_latex=metric.name in extra_latex_metrics)
            for metric in report.other_metrics
        ),
        Column("threshold", None, "text", list(report.decision_rules.values())),
        Column("could_be_best", None, "text", list(map(_format_yes_no, could_be_best))),
        Column("selection_low", None, "number", selection_bounds),
    ]
    return PaperTable("models", _format_model_caption(report), columns)


def _format_model_caption(report: DatasetReport) -> str:
    leaderboard = report.leaderboard
    manifests = [entry.manifest for entry in leaderboard.entries]
    sample_text = f"n = {report.manifest.rows:,}"
    if leaderboard.positive is None:
        sample_text += f"; macro averages of {report.class_count_text}"
    elif report.positive_count is not None:
        sample_text += f", of which {report.positive_count:,} positive: {leaderboard.positive}"
    sentences = [f"Performance on {report.name} ({sample_text}).", _describe_intervals(report)]
    if any(len(manifest.parts) > 1 for manifest in manifests):
        used_nouns = {
            noun
            for manifest in manifests
            for noun in PartCounts.from_manifest(manifest).get_counts_by_noun()
        }
        plurals = [f"{noun}s" for noun in ("fold", "fold model", "seed") if noun in used_nouns]
        sentences.append(
            f"SD is that of the {leaderboard.label} over a model's {' and '.join(plurals)}, and its"
            " values are means over them."
        )
    sentences.append(describe_decision_rules(report, str))
    return " ".join(sentences).strip()


def _format_yes_no(value: bool | None) -> str | None:
    if value is None:
        return None
    return "yes" if value else "no"


def _build_class_table(report: DatasetReport) -> PaperTable:
    """Build the "classes" table of one-vs-rest metrics, with a row for each model and class.

    The table has no rows if the dataset has a positive class, because `_build_model_table` then
    reports the metrics of that class.
    """
    entries = report.leaderboard.entries if report.leaderboard.positive is None else ()
    models = []
    class_names = []
    row_counts = []
    positive_counts = []
    estimates: dict[str, list[Estimate]] = {metric: [] for metric in _CLASS_METRICS}
    for entry in entries:
        metrics = entry.version.load_table("metrics")
        row_indices = {
            (metrics["metric"][index], metrics["class"][index]): index
            for index in np.flatnonzero(metrics["slice"] == "").tolist()
        }
        for class_name in entry.manifest.layout.classes:
            auc_row_index = row_indices["roc_auc", class_name]
            models.append(entry.model)
            class_names.append(class_name)
            row_counts.append(int(metrics["rows"][auc_row_index]))
            positive_counts.append(int(metrics["positives"][auc_row_index]))
            for metric, cells in estimates.items():
                cells.append(get_estimate(metrics, row_indices.get((metric, class_name))))
    noun = "label" if report.is_multilabel else "class"
    columns = [
        Column("model", "Model", "text", models),
        Column("class", noun.capitalize(), "text", class_names),
        Column("rows", "n", "count", row_counts),
        Column("positives", "Positives", "count", positive_counts),
    ]
    for metric, cells in estimates.items():
        columns.append(Column(metric, _BUILT_IN_METRICS[metric].label, "estimate", cells))
    caption = f"Performance for each {noun} of {report.name}. {_describe_intervals(report)}"
    return PaperTable("classes", caption, columns)


def _build_comparison_table(report: DatasetReport) -> PaperTable:
    """Build the table of metric differences and p-values, with a row for each compared model pair.

    The table's CSV output has all of `report.compared_metrics`. The LaTeX output has only the
    metric that ranks the models, or the AUC if no pair was compared on that metric.
    """
    pairs = report.leaderboard.pairs
    latex_metric = report.leaderboard.metric
    # Differences in a user-defined metric exist only in the cache, so fall back to the AUC.
    if not any(latex_metric.name in pair for pair in pairs.values()):
        latex_metric = next(
            metric for metric in report.leaderboard.columns if metric.name == "roc_auc"
        )
    columns = [
        Column("model", "Model", "text", [model for model, _ in pairs]),
        Column("against", "Against", "text", [against for _, against in pairs]),
    ]
    for metric in report.compared_metrics:
        comparisons = [pair.get(metric.name) for pair in pairs.values()]
        is_in_latex = metric is latex_metric
        p_values = [
            comparison.difference.p_value if comparison else math.nan for comparison in comparisons
        ]
        adjusted_p_values = [
            comparison.p_adjusted if comparison else math.nan for comparison in comparisons
        ]
        differences = [
            comparison.difference if comparison else NO_ESTIMATE for comparison in comparisons
        ]
        columns += [
            Column(
                f"{metric.name}_difference",
                "Difference" if is_in_latex else None,
                "difference",
                differences,
            ),
            Column(f"{metric.name}_p_value", "p" if is_in_latex else None, "p", p_values),
            Column(
                f"{metric.name}_p_adjusted",
                "Adjusted p" if is_in_latex else None,
                "p",
                adjusted_p_values,
            ),
        ]
    caption = (
        f"Paired differences in {latex_metric.label} on {report.name}: the first model minus the"
        f" second, on the same rows. {_describe_intervals(report)} The adjustment is Holm's."
    )
    return PaperTable("comparisons", caption, columns)


def _build_slice_table(report: DatasetReport) -> PaperTable:
    """Build the "slices" table of metrics, with a row for each model and slice in `report`.

    For the metric that ranks the models, each row also has the difference from the other slices of
    the same variable, and that difference's raw and adjusted p-values. The table's LaTeX output
    omits the other metrics and the raw p-value.
    """
    ranking_metric = report.leaderboard.metric
    models = [model for model, details in report.model_details.items() for _ in details.slices]
    slices = [result for details in report.model_details.values() for result in details.slices]
    columns = [
        Column("model", "Model", "text", models),
        Column("slice", "Slice", "text", [result.name for result in slices]),
        Column("rows", "n", "count", [result.row_count for result in slices]),
        Column("positives", "Positives", "count", [result.positive_count for result in slices]),
    ]
    for name in dict.fromkeys(name for result in slices for name in result.estimates):
        heading = ranking_metric.label if name == ranking_metric.name else None
        cells = [result.estimates.get(name, NO_ESTIMATE) for result in slices]
        columns.append(Column(name, heading, "estimate", cells))
    tests = [result.test for result in slices]
    differences = [test.difference if test else NO_ESTIMATE for test in tests]
    p_values = [test.difference.p_value if test else math.nan for test in tests]
    adjusted_p_values = [test.p_adjusted if test else math.nan for test in tests]
    columns += [
        Column("difference", "Minus the rest", "difference", differences),
        Column("p_value", None, "p", p_values),
        Column("p_adjusted", "Adjusted p", "p", adjusted_p_values),
        Column("note", "Note", "text", [result.missing_reason for result in slices]),
    ]
    caption = (
        f"{ranking_metric.label} in each slice of {report.name}, and its difference from the other"
        f" slices of the same variable. {_describe_intervals(report)} Holm's adjustment is over a"
        " model's slices."
    )
    return PaperTable("slices", caption, columns)


def _build_operating_point_table(report: DatasetReport) -> PaperTable:
    """Build the table with a row for each operating point of each model in `report`.

    A row has the threshold, sensitivity, specificity, and positive and negative predictive values.
    """
    models = []
    points = []
    conditions = []
    for model, details in report.model_details.items():
        units = details.units
        for point in details.operating_points:
            models.append(model)
            points.append(point)
            conditions.append(f"{units.name} {units.operator} {format_threshold(point.threshold)}")
    class_heading = "Class" if report.leaderboard.positive is None else None
    columns = [
        Column("model", "Model", "text", models),
        Column("class", class_heading, "text", [point.class_name for point in points]),
        Column("rule", "Rule", "text", [point.rule_text for point in points]),
        Column("positive_at", "Positive at", "text", conditions),
    ]
    for rate, label in RATE_LABELS.items():
        columns.append(Column(rate, label, "estimate", [point.rates[rate] for point in points]))
    source = describe_operating_point_source(report, str)
    scope = "" if report.has_all_class_operating_points else " of each model's weakest classes"
    caption = (
        f"Operating points{scope} on {report.name}, with thresholds chosen on {source}."
        f" {_describe_intervals(report)}"
    )
    return PaperTable("operating_points", caption, columns)


def iter_paper_tables(report: DatasetReport) -> Iterator[PaperTable]:
    """Yield the tables of `report` that `rocflow paper` writes, skipping tables with no rows.

    In order, the tables describe the models, classes, paired tests, slices and operating points.
    """
    for build_table in (
        _build_model_table,
        _build_class_table,
        _build_comparison_table,
        _build_slice_table,
        _build_operating_point_table,
    ):
        table = build_table(report)
        if table.columns[0].cells:
            yield table
