"""The reliability curve: the observed frequency in each bin of predicted probability."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from rocflow.records import Table
from rocflow.stats.calibration_bins import (
    BIN_COUNT,
    BinnedForecasts,
    bin_forecasts,
    compute_bin_totals,
)
from rocflow.stats.influence import MetricEstimate, compute_dot
from rocflow.stats.intervals import compute_intervals
from rocflow.stats.sample import Sample
from rocflow.stats.sampling_units import EffectiveSampleSize
from rocflow.stats.tables import build_table


def build_reliability_table(sample: Sample, confidence: float) -> Table:
    """Return the `calibration` table of `sample`, with a row for each non-empty probability bin.

    `predicted` is the mean predicted probability in the bin. `observed` is the weighted fraction of
    those predictions that are for a true class of their row, and `low` and `high` are its
    confidence limits at the level `confidence`. `rows` is the number of predictions in the bin, and
    `positives` is the number that are for a true class. `class` is the positive class, or "" for
    non-binary data.
    """
    bin_weights, probability_sums, event_weights = compute_bin_totals(sample)
    bin_indices = np.flatnonzero(bin_weights)
    frequencies = np.minimum(event_weights[bin_indices] / bin_weights[bin_indices], 1)
    units = sample.units
    estimates = []
    if units.groups is None and sample.weights is None and not sample.is_multilabel:
        # The forecasts are independent, so each frequency is binomial.
        forecast_counts = bin_weights
        event_counts = event_weights
        for frequency, count in zip(frequencies, bin_weights[bin_indices], strict=True):
            size = units.get_proportion_size(EffectiveSampleSize.from_independent_rows(count))
            estimates.append(MetricEstimate(frequency, math.nan, 0, size))
    else:
        chunks = sample.map_row_chunks(partial(bin_forecasts, sample))
        forecasts = BinnedForecasts(*map(np.concatenate, zip(*chunks, strict=True)))
        included_mask = forecasts.weights > 0
        forecast_counts = np.bincount(forecasts.bin_indices[included_mask], minlength=BIN_COUNT)
        event_bins = forecasts.bin_indices[forecasts.event_mask & included_mask]
        event_counts = np.bincount(event_bins, minlength=BIN_COUNT)
        for bin_index, frequency in zip(bin_indices.tolist(), frequencies, strict=True):
            estimates.append(_estimate_bin_frequency(sample, forecasts, bin_index, frequency))
    _, _, low, high = compute_intervals(estimates, confidence)
    return build_table(
        {
            "class": "" if sample.positive_index is None else sample.classes[sample.positive_index],
            "predicted": probability_sums[bin_indices] / bin_weights[bin_indices],
            "observed": frequencies,
            "low": low,
            "high": high,
            "rows": np.rint(forecast_counts[bin_indices] / sample.copy_count).astype(int),
            "positives": np.rint(event_counts[bin_indices] / sample.copy_count).astype(int),
        }
    )


def _estimate_bin_frequency(
    sample: Sample, forecasts: BinnedForecasts, bin_index: int, frequency: float
) -> MetricEstimate:
    """Return a `MetricEstimate` that adds a variance to one calibration bin's observed `frequency`.

    `forecasts` has the binned predicted probabilities of `sample`, and `bin_index` selects the bin.
    `frequency` is the weighted fraction of the bin's predictions that are for a true class of their
    row. The variance allows for row weights, and for correlation between predictions of the same
    row or group. The result has no influence values.
    """
    units = sample.units
    bin_mask = (forecasts.bin_indices == bin_index) & (forecasts.weights > 0)
    forecasts_per_row = np.einsum("ij->i", bin_mask, dtype=float)
    events_per_row = np.einsum("ij->i", bin_mask & forecasts.event_mask, dtype=float)
    if sample.weights is None:
        row_weights = forecasts_per_row
        squared_weight_sum = row_weights.sum()
    else:
        row_weights = forecasts_per_row * sample.weights
        squared_weight_sum = compute_dot(row_weights, sample.weights)
    total_weight = row_weights.sum()
    nominal_size = replace(
        units.get_proportion_size(units.compute_size(row_weights)),
        trial_count=total_weight**2 / squared_weight_sum / sample.copy_count,
    )
    derivatives = (events_per_row - frequency * forecasts_per_row) / total_weight
    estimate = units.build_estimate(frequency, units.apply_weights(derivatives), nominal_size)
    return replace(estimate, get_influence=None)
