"""Reads and preprocesses rows of `x`, and converts them to a model's input shape and dtype."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image

from rocflow.config.schema import TABULAR_PREPROCESS
from rocflow.errors import InputError
from rocflow.io.images import ImageRows, apply_exif_orientation
from rocflow.io.pixels import infer_image_axes, to_array
from rocflow.io.rows import RowSource
from rocflow.io.tables.rows import TableRows
from rocflow.models import user_code
from rocflow.models.base import Batch, InputSpec, ModelContext, Shape
from rocflow.records import IntArray

# For paths, texts and image files, whose size in x does not indicate the cost of scoring them.
SMALL_BATCH_SIZE = 32


def compute_rows_per_batch(row_shape: Shape, max_value_count: int, max_row_count: int) -> int:
    """Return the largest power of two that is a permitted number of rows for one batch.

    A batch may have at most `max_row_count` rows and `max_value_count` array elements, but the
    result is at least 1. `row_shape` is the shape of one row, in which None counts as length 1. The
    result is a power of two so that batches align with shard boundaries.
    """
    values_per_row = math.prod(length or 1 for length in row_shape)
    row_count = max(1, min(max_row_count, max_value_count // values_per_row))
    return 1 << (row_count.bit_length() - 1)


def choose_batch_size(
    context: ModelContext, max_value_count: int, max_row_count: int = 1024
) -> int:
    """Return the number of rows to score in one batch: `context.model.batch_size` if that is set.

    Otherwise the result is the largest power of two that gives at most `max_row_count` rows and
    `max_value_count` array elements, and is at least 1. If the rows are decoded or transformed as
    images, the first validation row is read to measure the shape of a row, and the result is at
    most `SMALL_BATCH_SIZE`.
    """
    if context.model.batch_size:
        return context.model.batch_size
    loader = BatchLoader(context, InputSpec(), context.x)
    if loader.image_converter:
        row_shape = loader.read_rows(context.split.validation_indices[:1]).shape[1:]
        max_row_count = min(max_row_count, SMALL_BATCH_SIZE)
    else:
        row_shape = context.x.shape[1:]
    return compute_rows_per_batch(row_shape, max_value_count, max_row_count)


def has_scaling(context: ModelContext) -> bool:
    """Return whether the model's `preprocess` sets `divide`, `mean` or `std`."""
    steps = context.preprocess_steps
    return bool(steps.divide or steps.mean or steps.std)


@dataclass(frozen=True)
class BatchLoader:
    """Reads rows of `x`, applies `preprocess`, and converts them to match `input_spec`."""

    context: ModelContext
    input_spec: InputSpec
    x: RowSource

    @property
    def _source(self) -> RowSource:
        converted_table = self.input_spec.converted_table
        return self.x if converted_table is None else converted_table

    @property
    def _model_key(self) -> str:
        return f"models.{self.context.name}"

    def __call__(self, row_indices: IntArray) -> Batch:
        """Return the rows of `x` at `row_indices` as a preprocessed batch that the model accepts.

        If `x` is a table and `input_spec.accepts_dataframe` is True, the batch is a DataFrame, with
        any configured scaling applied. Otherwise the batch is a C-contiguous array that is scaled,
        reshaped and cast. Raises InputError if the array cannot be given the shape or dtype in
        `input_spec`, or contains NaN or infinity although `input_spec.requires_finite` is True.
        """
        source = self._source
        is_dataframe = self.input_spec.accepts_dataframe and not self.image_converter
        if is_dataframe and isinstance(source, TableRows):
            frame = source.take_dataframe(row_indices)
            if not has_scaling(self.context):
                return frame
            scaled_values = self._scale_batch(source.take_rows(row_indices))
            return type(frame)(scaled_values, columns=frame.columns)
        batch = self.reshape_batch(self._scale_batch(self.read_rows(row_indices)))
        if self.input_spec.dtype is not None:
            batch = self._cast_batch(batch, np.dtype(self.input_spec.dtype))
        if self.input_spec.requires_finite:
            self._require_finite(batch, row_indices)
        return np.ascontiguousarray(batch)

    def read_rows(self, row_indices: IntArray) -> NDArray[Any]:
        """Return the rows of `x` at `row_indices` as an array, without scaling or reshaping them.

        If `image_converter` is not None, that function is applied to each row. InputError is then
        raised if the resulting arrays are not numeric, or differ in shape or dtype.
        """
        if not self.image_converter:
            return self._source.take_rows(row_indices)
        arrays = self._convert_images(row_indices)
        for row_index, array in zip(row_indices, arrays, strict=True):
            self._check_image(row_index, array, row_indices[0], arrays[0].shape)
        return np.stack(arrays)

    def _convert_images(self, row_indices: IntArray) -> list[NDArray[Any]]:
        convert_image = self.image_converter
        assert convert_image
        if isinstance(self.x, ImageRows):
            return [np.asarray(array) for array in self.x.map_images(convert_image, row_indices)]
        rows = self.x.take_rows(row_indices)
        return [np.asarray(convert_image(self._as_image(row))) for row in rows]

    @cached_property
    def _reference_row(self) -> tuple[int, np.dtype[Any]]:
        """The row index of a reference image, and that image's dtype after `image_converter`.

        All other images must have the same dtype. The reference is the first training row if `x`
        holds training data that is separate from `context.x`, and otherwise the first validation
        row.
        """
        split = self.context.split
        if self.x is self.context.x or split.train_indices is None:
            row_indices = split.validation_indices
        else:
            row_indices = split.train_indices
        return int(row_indices[0]), self._convert_images(row_indices[:1])[0].dtype

    def _check_image(
        self, row_index: int, array: NDArray[Any], first_row_index: int, expected_shape: Shape
    ) -> None:
        """Raise InputError if the image `array` is not numeric, or has the wrong shape or dtype.

        The shape must be `expected_shape`, which is that of row `first_row_index`, and the dtype
        must be that in `_reference_row`. `row_index` identifies the image in the error.
        """
        config_key = f"{self._model_key}.preprocess"
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"{config_key} did not return a numeric array for {self._describe_row(row_index)}"
                f" (got dtype {array.dtype}).\nThe function must accept a Pillow image, and return"
                " a NumPy array or a tensor."
            )
        if array.shape != expected_shape:
            raise self.context.build_error(
                f"needs images of one shape, but {self._describe_row(first_row_index)} has shape"
                f" {_format_shape(expected_shape)} and {self._describe_row(row_index)} has shape"
                f" {_format_shape(array.shape)}",
                f"Set {config_key} to resize the images as in training, for example to"
                " `{resize: [224, 224]}` or `{resize: 256, crop: 224}`.",
            )
        reference_index, reference_dtype = self._reference_row
        if array.dtype != reference_dtype:
            raise self.context.build_error(
                "needs images of one bit depth to scale them, but"
                f" {self._describe_row(reference_index)} is {reference_dtype} and"
                f" {self._describe_row(row_index)} is {array.dtype}",
                f"Save all images with one bit depth, or set {config_key} to a function that"
                " scales each image.",
            )

    @cached_property
    def image_converter(self) -> Callable[[Image.Image], Any] | None:
        """The function that converts a Pillow image to an array, or None if no conversion applies.

        In order of precedence, it is `input_spec.image_converter`, the user's `preprocess`
        function, or the built-in steps. The built-in steps apply only if `x` is image files, or
        `preprocess` sets `color`, `resize` or `crop`.
        """
        if self.input_spec.image_converter:
            return self.input_spec.image_converter
        preprocess = self.context.model.preprocess
        if isinstance(preprocess, str) and preprocess != TABULAR_PREPROCESS:
            user_function: Callable[..., Any] = user_code.resolve_model_reference(
                self.context, "preprocess", preprocess
            )
            return user_function
        steps = self.context.preprocess_steps
        if not (isinstance(self.x, ImageRows) or steps.color or steps.resize or steps.crop):
            return None
        color_mode = self._choose_color_mode()

        def convert_image(image: Image.Image) -> NDArray[Any]:
            if steps.exif_orientation == "apply":
                image = apply_exif_orientation(image)
            return to_array(image, color_mode, steps.resize, steps.interpolation, steps.crop)

        return convert_image

    def _choose_color_mode(self) -> Any:
        """Return `preprocess.color` if set, "grey" for a one-channel array `x`, or else "rgb"."""
        if self.context.preprocess_steps.color:
            return self.context.preprocess_steps.color
        if isinstance(self.x, ImageRows):
            return "rgb"
        row_shape = self.x.shape[1:]
        axes = infer_image_axes(row_shape)
        is_grey = axes is not None and (axes.channels is None or row_shape[axes.channels] == 1)
        return "grey" if is_grey else "rgb"

    def _as_image(self, row: NDArray[Any]) -> Image.Image:
        """Convert `row`, one image of the array `x`, to a Pillow image with the same pixel values.

        `row` must be a one-channel uint16 image, or contain only integers from 0 to 255. Raises
        InputError otherwise, or if `x` is not a numeric array of images.
        """
        axes = infer_image_axes(self.x.shape[1:])
        if axes is None or isinstance(self.x, TableRows) or row.dtype.kind not in "biuf":
            raise self.context.build_error(
                f"expects images, but `x` has {self.x.dtype} rows of shape"
                f" {_format_shape(self.x.shape[1:])}",
                "Set `x` to an array of images, or to image files with `{images: DIRECTORY}`.",
            )
        if axes.channels is not None:
            row = np.moveaxis(row, axes.channels, -1)
            if row.shape[-1] == 1:
                row = row[..., 0]
        if row.dtype == np.uint16 and row.ndim == 2:
            return Image.fromarray(row)
        with np.errstate(invalid="ignore"):
            pixels = row.astype(np.uint8)
        if not np.array_equal(pixels, row):
            raise self.context.build_error(
                f"expects images, but `x` has {row.dtype} values that are not integers from 0 to"
                f" 255, such as {row[pixels != row][0]}",
                "Save the unscaled pixels as a uint8 array, and set `x` to that file.",
            )
        return Image.fromarray(pixels)

    def _describe_row(self, row_index: int) -> str:
        """Return the file path of row `row_index` if `x` is image files, or else "row N of x"."""
        if isinstance(self.x, ImageRows):
            return str(self.x.get_file_paths(np.array([row_index]))[0])
        return f"row {row_index} of x"

    def _scale_batch(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Return `(batch / divide - mean) / std`, using the model's `preprocess` options.

        An option that is not set is skipped, and `batch` itself is returned if none is set.
        Otherwise integers and float16 become float32, or float64 if `input_spec` requires that
        dtype. Raises InputError if a `batch` that must be scaled is not numeric.
        """
        if not has_scaling(self.context):
            return batch
        self._require_numeric(batch)
        dtype: DTypeLike = batch.dtype
        if batch.dtype.kind != "f" or batch.dtype == np.float16:
            uses_float64 = self.input_spec.uses_float64 or self.input_spec.dtype == np.float64
            dtype = np.float64 if uses_float64 else np.float32
        batch = batch.astype(dtype)  # a copy, because the steps below work in place
        steps = self.context.preprocess_steps
        if steps.divide:
            batch /= steps.divide
        if steps.mean:
            batch -= self.expand_channel_values("mean", steps.mean, batch.shape[1:], batch.dtype)
        if steps.std:
            batch /= self.expand_channel_values("std", steps.std, batch.shape[1:], batch.dtype)
        return batch

    def expand_channel_values(
        self, key: str, values: tuple[float, ...], row_shape: tuple[int, ...], dtype: DTypeLike
    ) -> NDArray[Any]:
        """Return the per-channel `values` as a `dtype` array that broadcasts against `row_shape`.

        `values` must have one item, or one item for each channel. The channel axis is the last axis
        of `row_shape`. It may also be the first of three or more axes, unless
        `preprocess.channels_first` is set. For any other length, raises an InputError that names
        `key`, the `preprocess` option ("mean" or "std") that `values` came from.
        """
        array = np.array(values, dtype)
        if len(values) == 1 or row_shape[-1:] == array.shape:
            # Repeat the values for a line of pixels: NumPy is slow on an inner axis of length 3.
            return np.broadcast_to(array, row_shape[-2:] or (1,)).copy()
        is_stored_channels_first = len(row_shape) > 2 and row_shape[0] == len(values)
        if is_stored_channels_first and not self.context.preprocess_steps.channels_first:
            return array.reshape(-1, *[1] * (len(row_shape) - 1))
        raise InputError(
            f"{self._model_key}.preprocess.{key} has {len(values)} values, but a row of `x` has"
            f" shape {_format_shape(row_shape)}.\n"
            "Specify one value, or one value for each channel."
        )

    def reshape_batch(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Return `batch` with its axes rearranged to match the model's input.

        If `preprocess.channels_first` is set, the last axis is moved to axis 1; a batch of images
        without a channel axis gets a new axis 1 instead. If `input_spec.is_flat` is True, each
        numeric row is flattened. A trailing axis of length 1 is added if the rows then match
        `input_spec.shape`. Raises InputError if the rows still do not match that shape.
        """
        stored_shape = batch.shape[1:]
        expected_shape = self.input_spec.shape
        if self.context.preprocess_steps.channels_first:
            lacks_channel_axis = batch.ndim == 3 and len(expected_shape or ()) != 2
            if lacks_channel_axis:
                batch = batch[:, None]
            else:
                batch = np.moveaxis(batch, -1, min(1, batch.ndim - 1))
        if self.input_spec.is_flat and batch.dtype.kind in "biuf":
            batch = batch.reshape(len(batch), -1)
        actual_shape = batch.shape[1:]
        if expected_shape is None or _matches_shape(actual_shape, expected_shape):
            return batch
        if expected_shape[-1:] == (1,) and _matches_shape(actual_shape, expected_shape[:-1]):
            return batch[..., None]
        raise self.context.build_error(
            f"takes rows of shape {_format_shape(expected_shape)}, but the rows of `x` have shape"
            f" {_format_shape(actual_shape)} after preprocessing",
            self._format_shape_hint(stored_shape, actual_shape, expected_shape),
        )

    def _format_shape_hint(
        self, stored_shape: Shape, actual_shape: Shape, expected_shape: Shape
    ) -> str:
        """Return an error hint with the change most likely to produce rows of `expected_shape`.

        `stored_shape` and `actual_shape` are a row's shape before and after `reshape_batch`.
        """
        key = self._model_key

        def matches_any(*shapes: Shape) -> bool:
            return any(_matches_shape(shape, expected_shape) for shape in shapes)

        if self.context.preprocess_steps.channels_first:
            if matches_any(stored_shape, (*stored_shape, 1)):
                return f"The model expects channels last: remove {key}.preprocess.channels_first."
        elif matches_any(actual_shape[-1:] + actual_shape[:-1], (1, *actual_shape)):
            return f"The model expects channels first: set {key}.preprocess.channels_first: true."
        if matches_any(actual_shape[1:] + actual_shape[:1]):
            return (
                "The model expects channels last: save the inputs with that axis order, and set"
                f" {key}.x to the new file."
            )
        if isinstance(self.x, ImageRows):
            return (
                f"Set `resize`, `crop` or `color` in {key}.preprocess to match the model's shape."
            )
        return (
            f"Set {key}.x to inputs with the model's shape, or list only the datasets that have"
            f" such inputs in {key}.datasets."
        )

    def _cast_batch(self, batch: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return `batch` cast to `dtype`.

        Raises InputError if `dtype` is numeric and `batch` is not, or if a cast to an integer or
        boolean `dtype` would change a value.
        """
        if dtype.kind not in "biuf":
            return batch.astype(dtype)
        self._require_numeric(batch)
        with np.errstate(invalid="ignore", over="ignore"):
            cast_batch = batch.astype(dtype, copy=False)
        if dtype.kind != "f" and not np.array_equal(cast_batch, batch):
            key = self._model_key
            if has_scaling(self.context):
                hint = f"Remove `divide`, `mean` and `std` from {key}.preprocess."
            else:
                hint = f"Set {key}.x to unscaled inputs whose values {dtype} can represent."
            raise self.context.build_error(
                f"takes {dtype}, but `x` has {batch.dtype} values that are not integers in the"
                f" range of {dtype}, such as {batch[cast_batch != batch][0]}",
                hint,
            )
        return cast_batch

    def _require_numeric(self, batch: NDArray[Any]) -> None:
        if batch.dtype.kind not in "biuf":
            raise self.context.build_error(
                f"takes numeric input, but `x` contains text (dtype {batch.dtype})",
                "Set `x` to numeric columns only, or define the model as a `function` that encodes"
                " the text.",
            )

    def _require_finite(self, batch: NDArray[Any], row_indices: IntArray) -> None:
        if self.x.dtype.kind in "biu" or batch.dtype.kind != "f" or np.isfinite(batch).all():
            return
        index = tuple(np.argwhere(~np.isfinite(batch))[0].tolist())
        row_description = self._describe_row(row_indices[index[0]])
        raise self.context.build_error(
            f"requires finite input, but {row_description} contains NaN or infinity: the model's"
            f" input is {batch[index]} at the index {list(index[1:])} of that row",
            "Impute those values in `x`, or define the model as a `function` that handles them.",
        )


def _matches_shape(actual_shape: Shape, expected_shape: Shape) -> bool:
    """Return whether the shapes are equal, where None in `expected_shape` matches any length."""
    if len(actual_shape) != len(expected_shape):
        return False
    lengths = zip(actual_shape, expected_shape, strict=True)
    return all(expected in (actual, None) for actual, expected in lengths)


def _format_shape(shape: Shape) -> str:
    return f"({', '.join('any' if length is None else str(length) for length in shape)})"
