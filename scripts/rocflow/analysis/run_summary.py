"""The summary of a run, from which the CSV files, the report and the terminal output are built."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rocflow.records import Difference
from rocflow.store.log_records import HistoryEntry, ModelKey, ModelResult, Note, Verdict

if TYPE_CHECKING:
    from rocflow.stats.comparison import SelectionResult
    from rocflow.stats.metrics import Metric


@dataclass(frozen=True)
class Comparison:
    """The paired difference in one headline metric between two models: `model` minus `against`."""

    dataset: str
    model: str
    against: str
    metric: str
    difference: Difference
    p_adjusted: float  # the p-value, Holm-adjusted over the dataset's pairs in this metric


@dataclass(frozen=True)
class RunSummary:
    """The results of a run: each model's version or error, comparisons, verdicts and history."""

    model_results: tuple[ModelResult, ...]  # in the config's order, then the logged models
    comparisons: tuple[Comparison, ...]
    verdicts: tuple[Verdict, ...]
    history: tuple[HistoryEntry, ...]  # oldest first
    confidence: float
    rank_by: str = "roc_auc"
    baseline: str | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    # The selection-adjusted result of each model that was ranked against others on the same rows.
    selection: Mapping[ModelKey, SelectionResult] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    log_entry_count: int = 0  # of the event log when this summary was built

    @property
    def has_passed(self) -> bool:
        """Whether every model was evaluated and no gate stopped the run."""
        has_failed_model = any(result.version is None for result in self.model_results)
        return not has_failed_model and not any(verdict.stops for verdict in self.verdicts)
