"""Checks a model and its inputs for faults that would silently produce wrong scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from rocflow.data.model_scores import check_columns
from rocflow.io.images import ImageRows, has_exif_orientation
from rocflow.models.base import ModelContext, Scorer
from rocflow.models.inputs import BatchLoader, compute_rows_per_batch, has_scaling
from rocflow.models.outputs import compute_scores
from rocflow.records import Finding, FloatArray

SAMPLE_ROW_COUNT = 32
# A maximum of at least this value indicates raw pixels, not values in 0..1 or small counts.
MIN_UNSCALED_PIXEL_VALUE = 64
_MIN_IMAGE_VALUE_COUNT = 16
_INFERENCE_MODE_HINT = "Save or run the model in inference mode (model.eval(), or training=False)"


def validate_sample_batch(context: ModelContext, scorer: Scorer, loader: BatchLoader) -> None:
    """Score the first validation rows, and raise InputError if the scores are invalid.

    The score columns must match the dataset's classes and the configured thresholds. The scores
    must also be deterministic, and independent of the other rows in the batch. At most
    `SAMPLE_ROW_COUNT` rows are used. Nothing is checked if `scorer.batch_tolerance` is None.
    """
    tolerance = scorer.batch_tolerance
    if tolerance is None:
        return
    sample_size = min(SAMPLE_ROW_COUNT, scorer.batch_size)
    row_indices = context.split.validation_indices[:sample_size].copy()
    scores = compute_scores(context, scorer, loader(row_indices))
    check_columns(context.name, context.model, context.split, scores.shape[1], scorer.columns)

    repeated_scores = compute_scores(context, scorer, loader(row_indices))
    if not _are_scores_close(scores, repeated_scores, tolerance):
        raise context.build_error(
            f"is not deterministic: two calls on the first {len(row_indices)} validation rows gave"
            f" scores that differ by up to {_compute_max_difference(scores, repeated_scores):.2g},"
            " as happens when dropout is enabled",
            f"{_INFERENCE_MODE_HINT}, and remove any random augmentation from its preprocessing.",
        )

    half_count = len(row_indices) // 2
    if half_count == 0:
        return
    row_indices[half_count:] = row_indices[0]
    rebatched_scores = compute_scores(context, scorer, loader(row_indices))
    if not _are_scores_close(scores[:half_count], rebatched_scores[:half_count], tolerance):
        difference = _compute_max_difference(scores[:half_count], rebatched_scores[:half_count])
        raise context.build_error(
            "returns scores for a row that depend on the other rows in its batch (by up to"
            f" {difference:.2g}), as batch normalisation does in training mode",
            f"{_INFERENCE_MODE_HINT}, and scale each row independently. If the model is designed"
            f" for one row at a time, set models.{context.name}.batch_size: 1.",
        )


def _compute_max_difference(first: FloatArray, second: FloatArray) -> float:
    """Return the largest absolute difference of two arrays, or NaN if their shapes differ."""
    if first.shape != second.shape:
        return float("nan")
    with np.errstate(invalid="ignore"):  # inf - inf
        return float(np.fmax.reduce(np.abs(first - second), axis=None))


def _are_scores_close(expected: FloatArray, actual: FloatArray, tolerance: float) -> bool:
    """Return whether `expected` and `actual` have the same shape and nearly equal values.

    The relative tolerance is 1e-4, and the absolute tolerance is `tolerance` times the largest
    finite magnitude in `expected`. NaNs at the same position are equal.
    """
    if expected.shape != actual.shape:
        return False
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(expected, actual, rtol=1e-4, atol=tolerance * max_magnitude, equal_nan=True)


def detect_unscaled_input(
    context: ModelContext, scorer: Scorer, loader: BatchLoader
) -> tuple[Finding, ...]:
    """Return a tuple with an `unscaled-input` finding if a network seems to get raw pixels, or ().

    The check runs only if `scorer.lacks_input_scaling` is True, the model's `preprocess` has no
    scaling step, and the rows from `loader` look like images. The pixels count as raw if a sample
    of validation rows has no negative value, and has a maximum from `MIN_UNSCALED_PIXEL_VALUE` to
    255 (to 65535 for uint16).
    """
    if not scorer.lacks_input_scaling or has_scaling(context):
        return ()
    validation_indices = context.split.validation_indices
    first_row = loader.read_rows(validation_indices[:1])
    row_shape = first_row.shape[1:]
    is_numeric_grid = len(row_shape) > 1 and first_row.dtype.kind in "iuf"
    is_image = is_numeric_grid or first_row.dtype == np.uint8
    if not is_image or math.prod(row_shape) < _MIN_IMAGE_VALUE_COUNT:
        return ()
    sample_size = max(8, compute_rows_per_batch(row_shape, 2**20, SAMPLE_ROW_COUNT))
    pixels = loader.read_rows(validation_indices[:sample_size])
    max_pixel_value = 65535 if pixels.dtype == np.uint16 else 255
    if not (pixels.min() >= 0 and MIN_UNSCALED_PIXEL_VALUE <= pixels.max() <= max_pixel_value):
        return ()
    message = (
        f"Pixel values from {pixels.min():g} to {pixels.max():g} are passed to a network that has"
        " no scaling layer. Unless it was trained on raw pixels, set the model's `preprocess` to"
        f" the scaling used in training, such as `{{divide: {max_pixel_value}}}`."
    )
    return (Finding("unscaled-input", message),)


@dataclass
class OrientationMonitor:
    """Records whether an image with an EXIF orientation reached a model without being rotated."""

    has_unapplied_orientation: bool = False

    def wrap_loader(self, loader: BatchLoader) -> BatchLoader:
        """Return a copy of `loader` that detects rotated images.

        Reading such an image sets `self.has_unapplied_orientation`.

        An image counts as rotated if `has_exif_orientation` is True for it. `loader` itself is
        returned in these cases: `loader.x` is not a set of image files; the model sets
        `preprocess.exif_orientation`; `preprocess` is "tabular" or a function reference; the model
        is an `estimator`; or `loader.input_spec` has an `image_converter`.
        """
        context = loader.context
        is_orientation_handled = (
            context.preprocess_steps.exif_orientation
            or context.model.estimator  # it was fitted on images that were read in the same way
            or isinstance(context.model.preprocess, str)
            or loader.input_spec.image_converter
        )
        has_image_files = isinstance(loader.x, ImageRows)
        if is_orientation_handled or not has_image_files or loader.image_converter is None:
            return loader
        convert_image: Callable[[Image.Image], Any] = loader.image_converter

        def inspect_and_convert(image: Image.Image) -> Any:
            if has_exif_orientation(image):
                self.has_unapplied_orientation = True
            return convert_image(image)

        input_spec = replace(loader.input_spec, image_converter=inspect_and_convert)
        return replace(loader, input_spec=input_spec)

    def get_findings(self) -> tuple[Finding, ...]:
        """Return an `exif-orientation` finding in a tuple if `has_unapplied_orientation`.

        Otherwise, return ().
        """
        if not self.has_unapplied_orientation:
            return ()
        message = (
            "Some image files have an EXIF orientation. The model received their pixels unrotated,"
            " as from torchvision's ImageFolder or Keras's loaders. If it was trained on upright"
            " images, as from OpenCV's imread, set preprocess.exif_orientation to `apply`."
            " Otherwise set that key to `ignore`."
        )
        return (Finding("exif-orientation", message),)
