"""The registry of built-in metrics.

To add a metric, append it to `METRICS` in `areas`, `thresholded` or `calibration`.
"""

from collections.abc import Mapping

from rocflow.stats.metrics import areas, calibration, thresholded
from rocflow.stats.metrics.definitions import Metric

__all__ = ["METRICS", "Metric"]

METRICS: Mapping[str, Metric] = {
    metric.name: metric for module in (areas, thresholded, calibration) for metric in module.METRICS
}
