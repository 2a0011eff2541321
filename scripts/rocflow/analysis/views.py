"""Selects the rows, seed and thresholds of a stored version on which a gate is evaluated."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rocflow.analysis.pairing import take_rows
from rocflow.config.schema import LEAK_SLICE_NAME
from rocflow.records import Part, Table
from rocflow.stats.settings import OperatingPoint, Settings
from rocflow.store.log_records import VersionKey
from rocflow.store.version import Version

# The checks that report validation rows which were themselves used in training.
_ROW_LEAK_CHECKS = ("duplicate-rows", "choice-leak", "training-rows")


@dataclass(frozen=True)
class VersionView:
    """A selection of a version's rows, seed and thresholds. By default it excludes leaking rows."""

    includes_seen_groups: bool = False  # keep the rows whose group has training rows
    operating_point: OperatingPoint | None = None  # overrides the model's thresholds
    seed: tuple[VersionKey, str] | None = None  # a version, and its only seed to keep

    def has_excluded_rows(self, version: Version) -> bool:
        """Return whether some validation rows of `version` are excluded because they leak.

        With `includes_seen_groups`, sharing a group with training rows does not count as a leak.
        """
        if version.manifest.unseen is None:
            return False
        if not self.includes_seen_groups:
            return True
        return any(finding.check in _ROW_LEAK_CHECKS for finding in version.manifest.findings)

    def has_modified_parts(self, version: Version) -> bool:
        """Return whether `load_parts` changes the thresholds or the seeds of `version`.

        The result is True if `self.operating_point` is set, or if `self.seed` selects one seed of
        `version`. The metrics that are stored with `version` then do not apply.
        """
        return self.operating_point is not None or self._get_seed(version) is not None

    def load_parts(self, version: Version) -> list[Part]:
        """Return the parts of `version`, with `self.seed` and `self.operating_point` applied.

        If `self.seed` refers to `version`, only the parts of that seed are returned. If
        `self.operating_point` is set, the decision thresholds are replaced by the thresholds at
        that operating point.

        Leaking rows are not removed. They get the category code -1 in the slice column `leak`, so
        that `remove_leaking_rows` can remove them.
        """
        parts = self._select_seed(version)
        if self.operating_point:
            thresholds = get_thresholds(self.load_operating_points(version))
            parts = [apply_thresholds(part, thresholds) for part in parts]
        if LEAK_SLICE_NAME not in parts[0].slices:
            return parts
        return [self._mark_leaks(part) for part in parts]

    def load_operating_points(self, version: Version) -> Table:
        """Return the thresholds and metrics of `version` at `self.operating_point`, as a table.

        The table has the columns of operating_points.csv. Matching rows of the stored file are used
        if the thresholds were selected on the `choose_on` dataset, or if this view excludes no seed
        and no row. In every other case the table is computed from the scores of the non-leaking
        rows, and is empty if all the rows of some part leak.
        """
        from rocflow.stats.evaluation import evaluate_parts
        from rocflow.stats.operating_points import get_rule_name

        assert self.operating_point
        # Thresholds that were chosen on another dataset hold for every seed and row.
        uses_all_rows = self._get_seed(version) is None and not self.has_excluded_rows(version)
        can_use_stored_table = version.manifest.chosen or uses_all_rows
        if can_use_stored_table and "operating_points" in version.table_names:
            table = version.load_table("operating_points")
            rule_mask = table["rule"] == get_rule_name(self.operating_point)
            if rule_mask.any():
                return {name: column[rule_mask] for name, column in table.items()}
        confidence = version.get_settings().confidence
        settings = Settings(confidence=confidence, operating_points=(self.operating_point,))
        parts = remove_leaking_rows(replace(self, operating_point=None).load_parts(version))
        if not all(len(part.labels) for part in parts):
            return {}
        return evaluate_parts(parts, settings).tables.get("operating_points", {})

    def _get_seed(self, version: Version) -> str | None:
        """Return the name of the only seed of `version` to use, or None to use all of its seeds.

        The result is None if `self.seed` is unset or refers to another version.
        """
        return self.seed[1] if self.seed and self.seed[0] == version.key else None

    def _select_seed(self, version: Version) -> list[Part]:
        """Return the parts of `version`, filtered by seed if `self.seed` refers to `version`.

        After filtering, the seed is removed from the part ids.
        """
        seed = self._get_seed(version)
        if seed is None:
            return version.load_parts()
        parts = [part for part in version.load_parts() if part.id.seed == seed]
        return [replace(part, id=part.id._replace(seed=None)) for part in parts]

    def _mark_leaks(self, part: Part) -> Part:
        """Return a copy of `part` whose slice column `leak` marks the rows to exclude.

        A row gets the category code -1 if it is excluded, and otherwise 0. A row that was used in
        training is always excluded. A row that only shares a group with training rows is excluded
        unless `self.includes_seen_groups` is true.
        """
        leak_column = part.slices[LEAK_SLICE_NAME]
        included_mask = (
            leak_column.codes >= 0 if self.includes_seen_groups else leak_column.codes == 0
        )
        marked_column = replace(
            leak_column,
            codes=included_mask.astype(leak_column.codes.dtype) - 1,
            categories=leak_column.categories[:1],
        )
        return replace(part, slices={**part.slices, LEAK_SLICE_NAME: marked_column})


def remove_leaking_rows(parts: Sequence[Part]) -> list[Part]:
    """Return `parts`, as loaded by `VersionView.load_parts`, without the rows marked as leaking."""
    if LEAK_SLICE_NAME not in parts[0].slices:
        return list(parts)
    return [take_rows(part, part.slices[LEAK_SLICE_NAME].codes >= 0) for part in parts]


def get_thresholds(operating_points: Table) -> dict[str, float]:
    """Return the decision threshold of each class in the table `operating_points`, by class name.

    The table must have the rows of only one operating point. A class whose threshold is NaN is
    omitted, and an empty table gives an empty dictionary.
    """
    if not operating_points:
        return {}
    rows = zip(operating_points["class"], operating_points["threshold"].tolist(), strict=True)
    return {name: threshold for name, threshold in rows if not math.isnan(threshold)}


def apply_thresholds(part: Part, thresholds: Mapping[str, float]) -> Part:
    """Return `part` with its thresholds replaced by `thresholds`, which are keyed by class name.

    A class that is not in `thresholds` keeps its current threshold. If such a class has no current
    threshold, `part` is returned unchanged.
    """
    layout = part.layout
    class_names = [layout.positive_name] if layout.positive_name else layout.classes
    current_values = layout.thresholds or (None,) * len(class_names)
    values = [
        thresholds.get(name, value) for name, value in zip(class_names, current_values, strict=True)
    ]
    defined_values = tuple(value for value in values if value is not None)
    if len(defined_values) < len(values):
        return part
    return replace(part, layout=replace(layout, thresholds=defined_values))
