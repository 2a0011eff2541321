"""Builds the curve and threshold tables from the rankings that metric estimation computes.

Rankings arrive from several threads in any order, so results are keyed by class index. The key of
the micro average is None.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from rocflow.records import FloatArray, PartId, Table
from rocflow.stats.checks import compute_saturated_fraction
from rocflow.stats.curves import (
    Curve,
    Polyline,
    average_precision_recall_curves,
    average_roc_curves,
    build_decision_curve_table,
    build_distribution_table,
    build_precision_recall_table,
    build_roc_table,
)
from rocflow.stats.operating_points import build_operating_points_table, compute_roc_band
from rocflow.stats.ranking import OneVsRestRanking, Ranking, build_micro_ranking
from rocflow.stats.sample import Sample
from rocflow.stats.settings import Settings
from rocflow.stats.tables import build_table, concatenate_tables

Tables = dict[str, Table]  # by table name
CurveKey = tuple[str, str]  # the values of the columns `average` and `class`


class _CurveType(NamedTuple):
    """The axis columns of one type of curve, and the functions that average and tabulate it."""

    x_column: str
    y_column: str
    average_lines: Callable[[Sequence[Polyline]], Polyline]
    tabulate_line: Callable[[str, str, Polyline], Table]

    def build_mean_table(self, key: CurveKey, lines: Sequence[Polyline]) -> Table:
        """Average the curves in `lines`, and return a table with a row per point of the mean curve.

        Each of `lines` is a pair of arrays of x and y coordinates. `key` is the pair of values for
        the table's columns `average` and `class`.
        """
        return self.tabulate_line(*key, self.average_lines(lines))


_CURVE_TYPES = {  # by table name
    "roc": _CurveType("fpr", "tpr", average_roc_curves, build_roc_table),
    "precision_recall": _CurveType(
        "recall", "precision", average_precision_recall_curves, build_precision_recall_table
    ),
}


class CurveCollector:
    """Collects the ROC and precision-recall curves of one part's sample.

    If `confidence` is set and the sample is binary, the ROC curve gets a confidence band.
    """

    def __init__(self, sample: Sample, confidence: float | None) -> None:
        self.sample = sample
        self.confidence = confidence
        self._tables: dict[int | None, Tables] = {}
        self._lines: dict[int | None, dict[str, Polyline]] = {}  # before simplification

    def add_ranking(self, class_index: int | None, ranking: Ranking) -> None:
        """Compute and store the ROC and precision-recall curves of `ranking`.

        `class_index` is the ranked class, or None for the micro average. Nothing is stored if
        `ranking` has no positives, and only the precision-recall curve if it has no negatives.
        """
        if not ranking.positive_weight:
            return
        curve = Curve.from_ranking(self.sample, ranking)
        key = self._get_curve_key(class_index)
        tables = {"precision_recall": curve.to_precision_recall_table(*key)}
        if ranking.negative_weight:
            roc_table = curve.to_roc_table(*key)
            is_binary = self.sample.positive_index is not None
            if self.confidence and is_binary and isinstance(ranking, OneVsRestRanking):
                roc_table |= compute_roc_band(roc_table, self.sample, ranking, self.confidence)
            tables["roc"] = roc_table
            self._lines[class_index] = {
                "roc": curve.roc,
                "precision_recall": curve.precision_recall,
            }
        self._tables[class_index] = tables

    def _get_curve_key(self, class_index: int | None) -> CurveKey:
        return ("micro", "") if class_index is None else ("", self.sample.classes[class_index])

    def get_tables_by_curve(self) -> dict[CurveKey, Tables]:
        """Return the stored curve tables, keyed by (average, class name) and then by table name.

        The classes come first, then the micro average. For non-binary data, a macro average is
        computed from the classes that have both positives and negatives, and is added last.
        """
        class_indices = self.sample.ranked_class_indices
        tables_by_curve = {
            self._get_curve_key(class_index): self._tables[class_index]
            for class_index in [*class_indices, None]
            if class_index in self._tables
        }
        class_lines = [self._lines[index] for index in class_indices if index in self._lines]
        if class_lines and self.sample.positive_index is None:
            macro_key = ("macro", "")
            tables_by_curve[macro_key] = {
                name: curve_type.build_mean_table(macro_key, [lines[name] for lines in class_lines])
                for name, curve_type in _CURVE_TYPES.items()
            }
        return tables_by_curve

    def build_tables(self) -> Tables:
        """Return the `roc` and `precision_recall` tables of all classes and averages, by name.

        A table that would have no rows is omitted.
        """
        return _concatenate_by_name(self.get_tables_by_curve().values())


def average_part_curves(collectors: Mapping[PartId, CurveCollector]) -> Tables:
    """Average one model's curves over its parts, and return the resulting tables by name.

    `collectors` holds the curves of each part. The tables `roc` and `precision_recall` have a mean
    curve for each class, and for each class average, that has a curve in every part. The table
    `roc_parts` has the unaveraged ROC curves of each part. A table that would have no rows is
    omitted.
    """
    curves_by_part = {
        ", ".join(part_id.slice_names): collector.get_tables_by_curve()
        for part_id, collector in collectors.items()
    }
    first_part_curves = next(iter(curves_by_part.values()))
    results: list[Tables] = []
    for key in first_part_curves:
        for name, curve_type in _CURVE_TYPES.items():
            part_tables = [curves.get(key, {}).get(name) for curves in curves_by_part.values()]
            lines = [
                (table[curve_type.x_column], table[curve_type.y_column])
                for table in part_tables
                if table is not None
            ]
            if len(lines) == len(collectors):
                results.append({name: curve_type.build_mean_table(key, lines)})
    for part_name, curves in curves_by_part.items():
        for tables in curves.values():
            if "roc" in tables:
                columns = {"part": part_name, **tables["roc"]}
                del columns["tpr_low"], columns["tpr_high"]
                results.append({"roc_parts": build_table(columns)})
    return _concatenate_by_name(results)


class ThresholdTableCollector:
    """Collects the operating points, decision curve and score histograms of a pooled sample."""

    def __init__(
        self,
        sample: Sample,
        settings: Settings,
        frozen_thresholds: Mapping[tuple[str, str], float] | None,
    ) -> None:
        self.sample = sample
        self.settings = settings
        self.frozen_thresholds = frozen_thresholds
        self._tables: dict[int | None, Tables] = {}
        self._saturated_fractions: dict[int, float] = {}

    def add_ranking(self, class_index: int | None, ranking: Ranking) -> None:
        """Compute and store the tables for one class's `ranking`.

        `class_index` is the index of the ranked class, or None for the micro average.

        The `distribution` table (score histograms) is stored for a binary sample, and for the micro
        average. The `decision` table (decision curve) is stored for a binary sample with
        probabilities. For a class with both positive and negative rows, the `operating_points`
        table and the result of `compute_saturated_fraction` are stored.
        """
        sample = self.sample
        is_binary = sample.positive_index is not None
        tables = self._tables.setdefault(class_index, {})
        if class_index is None or is_binary:
            class_name = "" if class_index is None else sample.classes[class_index]
            tables["distribution"] = build_distribution_table(sample, ranking, class_name)
        if is_binary and sample.has_probabilities:
            tables["decision"] = build_decision_curve_table(sample, ranking)
        if class_index is None or not isinstance(ranking, OneVsRestRanking):
            return
        if ranking.has_both_classes:
            tables["operating_points"] = build_operating_points_table(
                sample, class_index, ranking, self.settings, self.frozen_thresholds
            )
            self._saturated_fractions[class_index] = compute_saturated_fraction(sample, ranking)

    def rank_sample(self) -> None:
        """Rank the scores of `self.sample`, and pass each ranking to `add_ranking`.

        A binary sample has one ranking, for the positive class. Any other sample has a ranking for
        each class and a ranking for the micro average. Call this method if the sample pools several
        parts, because `estimate_metrics` only ranks each part separately.
        """

        def rank_class(class_index: int, scores: FloatArray) -> None:
            ranking = OneVsRestRanking.from_sample(
                self.sample, class_index, scores, for_curves=True
            )
            self.add_ranking(class_index, ranking)

        list(self.sample.map_classes(rank_class))
        if self.sample.positive_index is None:
            self.add_ranking(None, build_micro_ranking(self.sample, for_curves=True))

    def build_tables(self) -> Tables:
        """Return the stored `distribution`, `decision` and `operating_points` tables, by name.

        Each table concatenates the rows of all classes. A table with no stored rows is omitted.
        """
        keys = [*self.sample.ranked_class_indices, None]
        return _concatenate_by_name(self._tables.get(key, {}) for key in keys)

    def list_saturated_fractions(self) -> list[float]:
        """Return the stored result of `compute_saturated_fraction` for each ranked class.

        Each value is the fraction of (positive row, negative row) pairs that are tied at
        probability 0 or 1. The list is in class order, and omits a class that has no positive rows
        or no negative rows.
        """
        return [fraction for _, fraction in sorted(self._saturated_fractions.items())]


def _concatenate_by_name(table_sets: Iterable[Tables]) -> Tables:
    """Merge `table_sets`, concatenating the rows of the tables that have the same name."""
    tables_by_name: dict[str, list[Table]] = {}
    for table_set in table_sets:
        for name, table in table_set.items():
            tables_by_name.setdefault(name, []).append(table)
    return {name: concatenate_tables(tables) for name, tables in tables_by_name.items()}
