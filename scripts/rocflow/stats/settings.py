"""Evaluation settings and metric identifiers, shared by the config and the Python API."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rocflow.stats.metrics import METRICS, Metric
from rocflow.stats.metrics.user_defined import build_user_metric

Average = Literal["macro", "micro", "weighted", "ovo"]

HEADLINE_METRICS = ("roc_auc", "average_precision", "accuracy", "precision", "recall", "f1")


class MetricId(NamedTuple):
    """The key of one row of the metrics table. A field that does not apply is ""."""

    metric: str
    average: str = ""
    class_: str = ""
    slice: str = ""


def get_headline_id(metric: str, positive_class: str | None, slice: str = "") -> MetricId:
    """Return the `MetricId` of the headline value of the metric named `metric`.

    For a metric that has a value for each class, the id denotes the class `positive_class`, or the
    macro average if `positive_class` is None. For any other metric, the id has no class and no
    average. `slice` is a slice name such as "site=north", or "" for all rows.
    """
    if metric not in METRICS or not METRICS[metric].is_per_class:
        return MetricId(metric, slice=slice)
    if positive_class is None:
        return MetricId(metric, average="macro", slice=slice)
    return MetricId(metric, class_=positive_class, slice=slice)


@dataclass(frozen=True)
class OperatingPoint:
    """A rule that selects the best threshold with a minimum sensitivity or specificity."""

    sensitivity: float | None = None
    """The minimum true positive rate."""
    specificity: float | None = None
    """The minimum true negative rate."""

    def __post_init__(self) -> None:
        rates = {name: rate for name, rate in asdict(self).items() if rate is not None}
        if len(rates) != 1:
            problem = "neither is set; set one, as in `sensitivity: 0.9`"
            if rates:
                problem = (
                    f"both are set ({self.sensitivity:g} and {self.specificity:g}); list them as"
                    " two separate entries of `operating_points`"
                )
            raise ValueError(
                f"expected exactly one of `sensitivity` and `specificity`, but {problem}"
            )
        ((name, rate),) = rates.items()
        if not 0 < rate <= 1:
            raise ValueError(
                f"`{name}` is {rate:g}; expected a rate above 0 and at most 1, such as 0.9"
            )


@dataclass(frozen=True)
class UserMetric:
    """The configuration of a user-defined metric."""

    function: Callable[..., Any] | str
    """`file.py:name` of a function `f(y, scores)` that returns a number."""
    better: Literal["higher", "lower"] = "higher"
    """Which direction is better. Use `lower` for a loss."""
    depends: tuple[Path, ...] = ()
    """Other files that the function imports or reads, as for a model."""


@dataclass(frozen=True)
class Settings:
    """The keys of the config's `evaluation` section that determine one model's results."""

    confidence: float = 0.95
    """The confidence level of every interval and test."""
    intervals: Literal["auto", "delong", "bootstrap"] = "auto"
    """`delong` gives the AUC the same interval as pROC; `bootstrap` resamples every metric."""
    resamples: int = 1000
    """The number of bootstrap resamples."""
    max_fpr: float | None = None
    """Adds `partial_auc`, the area up to this false positive rate."""
    operating_points: tuple[OperatingPoint, ...] = ()
    """Rules that each select a threshold. Without any, Youden's point is reported."""
    metrics: Mapping[str, UserMetric] = field(default_factory=dict, hash=False)
    """User-defined metrics, by name. Each gets a bootstrap interval, paired tests and gates."""

    def __post_init__(self) -> None:
        if not 0.5 <= self.confidence < 1:
            raise ValueError(
                f"`confidence` is {self.confidence:g}; expected at least 0.5 and below 1,"
                " such as 0.95"
            )
        if not 100 <= self.resamples <= 100_000:
            raise ValueError(
                f"`resamples` is {self.resamples}; expected from 100 to 100,000 bootstrap resamples"
            )
        if self.max_fpr is not None and not 0 < self.max_fpr <= 1:
            raise ValueError(
                f"`max_fpr` is {self.max_fpr:g}; expected a rate above 0 and at most 1, such as 0.1"
            )
        for name in self.metrics:
            if not name:
                raise ValueError("`metrics` has an empty key; give each user-defined metric a name")
            if name in METRICS:
                raise ValueError(
                    f'`metrics` has the key "{name}", which is the name of a built-in metric;'
                    " rename the user-defined metric"
                )

    def to_json(self) -> dict[str, Any]:
        """Return the settings as a JSON-serialisable dict, keyed by field name.

        Each entry of `metrics` keeps only `better`, which says whether "higher" or "lower" values
        are better. The `function` and `depends` fields of those entries are omitted.
        """
        values = {setting.name: getattr(self, setting.name) for setting in fields(Settings)}
        values["operating_points"] = [asdict(point) for point in self.operating_points]
        values["metrics"] = {
            name: {"better": metric.better} for name, metric in self.metrics.items()
        }
        return values


def get_metric_definitions(settings: Settings) -> Mapping[str, Metric]:
    """Return the built-in metrics, then the user-defined metrics in `settings`, by name."""
    user_metrics = {
        name: build_user_metric(name, metric.function, metric.better)
        for name, metric in settings.metrics.items()
    }
    return {**METRICS, **user_metrics}
