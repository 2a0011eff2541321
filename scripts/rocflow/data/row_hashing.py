"""Fingerprints, digests and information content of rows, for the duplicate search."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rocflow.io import row_digests
from rocflow.io.images import ImageRows
from rocflow.io.pixels import ImageAxes, compute_histogram, infer_image_axes, to_array
from rocflow.io.row_digests import CellEncoder, DigestArray, get_input_columns
from rocflow.io.rows import RowSource
from rocflow.io.tables.rows import InputColumn, TableRows
from rocflow.parallel import make_chunks
from rocflow.records import BoolArray, FloatArray, IntArray

BATCH_SIZE_BYTES = 2**22
ORIENTATION_COUNT = 8
PROBE_COUNT = 24
MAX_SAMPLE_ROW_COUNT = 2**9
MAX_SAMPLE_COLUMN_COUNT = 2**14
MAX_SAMPLE_VALUE_COUNT = 2**20
MAX_CATEGORY_COUNT = 24  # a column with no more distinct values than this is never free text
MAX_ID_LENGTH = 40  # of an id that contains spaces
_UNIQUENESS_SAMPLE_SIZE = 1000
_FREE_TEXT_SAMPLE_SIZE = 100
_WORD_SIZE_BYTES = 8


class RowHasher(Protocol):
    """The hashing of one type of input rows. `row_indices` are always in ascending order."""

    is_image: bool
    max_bits: float  # an upper bound on the information content of a row

    def compute_fingerprints(self, row_indices: IntArray) -> DigestArray:
        """Return a cheap hash of each row in `row_indices`, to preselect possible duplicates.

        Flipped and rotated copies of an image have the same hash. Different rows may also share a
        hash.
        """

    def compute_digests(self, row_indices: IntArray) -> tuple[DigestArray, FloatArray]:
        """Return hashes of each entire row in `row_indices`, and each row's information content.

        The hashes have the shape (rows, orientations). The first column is for the row as stored,
        and any other columns are for the flips and rotations of an image. The information content
        is an estimate in bits.
        """


def _list_orientations(batch: NDArray[Any], axes: ImageAxes | None) -> list[NDArray[Any]]:
    """Return a list of the image `batch` and its 7 other orientations (flips and rotations).

    `axes` locates the height and width axes within one image. If `axes` is None, the rows are not
    images, and the result is `[batch]`.
    """
    if axes is None:
        return [batch]
    plane = (axes.height + 1, axes.width + 1)
    flips = [batch, np.flip(batch, plane[0]), np.flip(batch, plane[1]), np.flip(batch, plane)]
    return flips + [flip.swapaxes(*plane) for flip in flips]


def _sample_indices(population_size: int, max_count: int) -> IntArray:
    """Return a sorted, reproducible sample of up to `max_count` indices below `population_size`."""
    sample_size = min(population_size, max_count)
    return np.sort(np.random.default_rng(0).choice(population_size, sample_size, replace=False))


def iter_index_batches(row_indices: IntArray, row_size_bytes: int) -> Iterator[IntArray]:
    """Split `row_indices` into batches of about `BATCH_SIZE_BYTES` bytes of row data each."""
    batch_size = BATCH_SIZE_BYTES // max(1, row_size_bytes)
    return (row_indices[chunk] for chunk in make_chunks(len(row_indices), batch_size))


class _InformationEstimator:
    """An estimator of a row's information content in bits, fitted on a sample of training rows.

    A value counts with the frequency of its column's mode if it equals that mode, and otherwise
    with that of the second most frequent value. The sum over columns is halved, because columns
    are seldom independent.
    """

    def __init__(self, train: MatrixHasher, train_indices: IntArray) -> None:
        self._column_indices = _sample_indices(math.prod(train.row_shape), MAX_SAMPLE_COLUMN_COUNT)
        max_row_count = min(
            MAX_SAMPLE_ROW_COUNT, MAX_SAMPLE_VALUE_COUNT // len(self._column_indices)
        )
        sampled_indices = train_indices[_sample_indices(len(train_indices), max_row_count)]
        batches = [self._select_columns(batch) for batch in train.iter_batches(sampled_indices)]
        sorted_values = np.sort(np.vstack(batches), axis=0)
        self._modes, mode_counts = _find_modes(sorted_values, np.ones(sorted_values.shape, bool))
        _, second_counts = _find_modes(sorted_values, sorted_values != self._modes)
        frequencies = np.maximum([mode_counts, second_counts], 1) / len(sorted_values)
        self._mode_bits, self._non_mode_bits = -np.log2(frequencies) / 2

    def _select_columns(self, batch: NDArray[Any]) -> NDArray[Any]:
        return batch.reshape(len(batch), -1).take(self._column_indices, axis=1)

    def estimate_bits(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Return the estimated information content, in bits, of each row of `batch`.

        At most `MAX_SAMPLE_COLUMN_COUNT` columns are used. A row that has the same value in all of
        those columns gets 0.
        """
        values = self._select_columns(batch)
        bits = np.where(values == self._modes, self._mode_bits, self._non_mode_bits).sum(axis=1)
        constant_mask = (values == values[:, :1]).all(axis=1)
        return np.where(constant_mask, 0, bits)


def _find_modes(
    sorted_values: NDArray[Any], included_mask: BoolArray
) -> tuple[NDArray[Any], IntArray]:
    """Return the most frequent value of each column of `sorted_values`, and that value's count.

    Only the entries where `included_mask` is true are counted. Each column of `sorted_values` must
    be sorted.
    """
    run_lengths = included_mask.astype(np.int32)
    for row in range(1, len(sorted_values)):
        run_lengths[row] += run_lengths[row - 1] * (sorted_values[row] == sorted_values[row - 1])
    modes = sorted_values[run_lengths.argmax(axis=0), np.arange(sorted_values.shape[1])]
    return modes, run_lengths.max(axis=0)


@dataclass
class MatrixHasher:
    """A RowHasher for rows of a fixed shape, whose values are compared bit for bit."""

    read_rows: Callable[[IntArray], NDArray[Any]]
    row_shape: tuple[int, ...]
    item_size_bytes: int
    get_estimator: Callable[[], _InformationEstimator]  # lazy: only candidates need it
    text_bits: FloatArray | None = None  # for each row, the information in its free text

    def __post_init__(self) -> None:
        self._axes = infer_image_axes(self.row_shape)
        self.is_image = self._axes is not None
        self.max_bits = math.prod(self.row_shape) * math.log2(MAX_SAMPLE_ROW_COUNT) / 2
        if self.text_bits is not None:
            self.max_bits += float(self.text_bits.max())

    def iter_batches(self, row_indices: IntArray) -> Iterator[NDArray[Any]]:
        """Yield the rows `row_indices` in batches, with the values viewed as unsigned integers."""
        row_size_bytes = math.prod(self.row_shape) * self.item_size_bytes
        for batch_indices in iter_index_batches(row_indices, row_size_bytes):
            yield self.read_rows(batch_indices).view(f"u{self.item_size_bytes}")

    def _list_same_shape_orientations(self, batch: NDArray[Any]) -> list[NDArray[Any]]:
        orientations = _list_orientations(batch, self._axes)
        return [oriented for oriented in orientations if oriented.shape == batch.shape]

    def compute_fingerprints(self, row_indices: IntArray) -> DigestArray:
        """Return a cheap hash of each row in `row_indices`, from a fixed sample of its values.

        In an image, each sampled value is summed with the values at its flipped and rotated
        positions, so that the hash does not depend on the orientation.
        """
        positions = np.arange(math.prod(self.row_shape)).reshape(1, *self.row_shape)
        probe_count = PROBE_COUNT if self.is_image else PROBE_COUNT * ORIENTATION_COUNT
        sampled_positions = _sample_indices(positions.size, probe_count)
        orientations = self._list_same_shape_orientations(positions)
        probes = np.array([oriented.ravel()[sampled_positions] for oriented in orientations])
        fingerprints = []
        for batch in self.iter_batches(row_indices):
            probed_values = batch.reshape(len(batch), -1).take(probes, axis=1)
            sums = probed_values.sum(axis=1, dtype=np.uint64)
            fingerprints.append(row_digests.hash_word_rows(sums))
        return np.concatenate(fingerprints)

    def compute_digests(self, row_indices: IntArray) -> tuple[DigestArray, FloatArray]:
        """Return hashes of each entire row in `row_indices`, and each row's information content.

        For images, the hashes have one column for each flip or rotation that preserves the image's
        shape, and the first column is for the image as stored. Other rows have a single column. The
        information content is an estimate in bits.
        """
        digests = []
        bits = []
        for batch in self.iter_batches(row_indices):
            bits.append(self.get_estimator().estimate_bits(batch))
            orientations = self._list_same_shape_orientations(batch)
            digests.append(np.column_stack([_hash_batch(oriented) for oriented in orientations]))
        text_bits = 0 if self.text_bits is None else self.text_bits[row_indices]
        return np.vstack(digests), np.concatenate(bits) + text_bits


def _hash_batch(batch: NDArray[Any]) -> DigestArray:
    """Return a digest of each row of `batch`, which holds unsigned integers."""
    if batch[0].size > row_digests.MAX_SPLITMIX_WIDTH:
        return row_digests.hash_numeric_rows(batch)
    return row_digests.hash_word_rows(batch.reshape(len(batch), -1).astype(np.uint64))


@dataclass
class _ImageFileHasher:
    """A RowHasher for image files. It compares decoded pixels, so file formats may differ."""

    images: ImageRows
    is_image = True
    max_bits = math.inf

    def compute_fingerprints(self, row_indices: IntArray) -> DigestArray:
        """Return a hash of each image's colour histogram."""
        histograms = self.images.map_images(
            lambda image: compute_histogram(image).tobytes(), row_indices
        )
        return row_digests.hash_buffers(histograms)

    def compute_digests(self, row_indices: IntArray) -> tuple[DigestArray, FloatArray]:
        """Return hashes of the pixels of each image in `row_indices`, and its information content.

        The hashes have 8 columns: the image as stored, and then its flips and rotations. The
        information content is an estimate in bits.
        """
        digests, bits = zip(*self.images.map_images(_hash_image, row_indices), strict=True)
        return np.array(digests), np.array(bits)


def _hash_image(image: Any) -> tuple[DigestArray, float]:
    """Return the hashes of a Pillow `image` in 8 flips and rotations, and its information content.

    The information content is an estimate in bits: the pixel count times the entropy of a channel's
    histogram, averaged over the channels and halved.
    """
    orientations = _list_orientations(to_array(image)[None], ImageAxes(0, 1, 2))
    digests = row_digests.hash_buffers(
        str(pixels.shape).encode() + pixels.tobytes() for pixels in orientations
    )
    histogram = compute_histogram(image)
    counts = histogram[histogram > 0]
    # The entropy of the pixels in an average channel, halved as for arrays.
    total_bits = -(counts @ np.log2(counts / (image.width * image.height)))
    return digests, total_bits / len(histogram) / 2


def _estimate_text_bits(columns: Sequence[InputColumn]) -> FloatArray:
    """Return, for each row, the estimated information content in bits of its free text.

    A text column in `columns` counts as free text if its number of distinct values exceeds both
    `MAX_CATEGORY_COUNT` and a third of the row count. Each character counts as one bit, which is
    about the entropy of English. Other columns contribute nothing.
    """
    row_count = len(columns[0].values)
    max_category_count = max(MAX_CATEGORY_COUNT, row_count // 3)
    bits = np.zeros(row_count)
    for column in columns:
        if column.categories is not None and len(column.categories) > max_category_count:
            text_lengths = np.fromiter(map(len, map(str, column.categories)), float)
            bits += text_lengths[column.values]
    return bits


def _is_id_column(columns: Sequence[InputColumn]) -> bool:
    """Return whether a table column looks like a row id, which must be left out of row hashes.

    `columns` has the same column from each table that is compared: the validation inputs, and any
    separate training inputs. An id column has integers or strings that are unique across all of
    `columns`. A column is free text, and not an id, if one of its first values contains a space and
    has more than `MAX_ID_LENGTH` characters.
    """
    for column in columns:
        if column.kind != "text" and column.values.dtype.kind not in "iu":
            return False
        sample = column.values[:_UNIQUENESS_SAMPLE_SIZE]
        if len(np.unique(sample)) < len(sample):
            return False
    values = []
    for column in columns:
        values += column.take_rows(np.arange(len(column.values))).tolist()
    sampled_texts = map(str, values[:_FREE_TEXT_SAMPLE_SIZE])
    is_free_text = any(" " in text and len(text) > MAX_ID_LENGTH for text in sampled_texts)
    return not is_free_text and len(set(values)) == len(values)


def _create_matrix_hashers(
    inputs: Sequence[RowSource], get_estimator: Callable[[], _InformationEstimator]
) -> list[MatrixHasher]:
    """Return a `MatrixHasher` for each of `inputs`, such that equal rows get equal hashes in all.

    Id columns of tables and of non-numeric arrays are not hashed, unless every column is an id.
    `get_estimator` returns the estimator of a row's information content, which the hashers share.
    """
    is_numeric = all(x.dtype.kind in "biuf" for x in inputs)
    if not is_numeric or all(isinstance(x, TableRows) for x in inputs):
        all_pairs = list(zip(*map(get_input_columns, inputs), strict=True))
        hashed_pairs = [pair for pair in all_pairs if not _is_id_column(pair)]
        if not hashed_pairs:
            hashed_pairs = all_pairs
        if not is_numeric or len(hashed_pairs) < len(all_pairs):
            return [
                MatrixHasher(
                    read_rows=CellEncoder(columns).encode_rows,
                    row_shape=(len(columns),),
                    item_size_bytes=_WORD_SIZE_BYTES,
                    get_estimator=get_estimator,
                    text_bits=_estimate_text_bits(columns),
                )
                for columns in zip(*hashed_pairs, strict=True)
            ]
    dtype = np.result_type(*(x.dtype for x in inputs))
    if dtype.itemsize > _WORD_SIZE_BYTES:
        dtype = np.dtype(float)

    def make_reader(x: RowSource) -> Callable[[IntArray], NDArray[Any]]:
        return lambda row_indices: x.take_rows(row_indices).astype(dtype, copy=False)

    return [
        MatrixHasher(make_reader(x), x.shape[1:], dtype.itemsize, get_estimator) for x in inputs
    ]


def create_hashers(inputs: Sequence[RowSource], train_indices: IntArray) -> Sequence[RowHasher]:
    """Return a `RowHasher` for each of `inputs`, for the search for duplicate rows.

    `inputs` has the validation inputs, followed by the training inputs if those are a separate
    array. For arrays and tables, the value frequencies that determine a row's information content
    are estimated from the rows `train_indices` of the last input.
    """
    image_hashers = [_ImageFileHasher(x) for x in inputs if isinstance(x, ImageRows)]
    if image_hashers:
        return image_hashers

    @cache
    def get_estimator() -> _InformationEstimator:
        return _InformationEstimator(matrix_hashers[-1], train_indices)

    matrix_hashers = _create_matrix_hashers(inputs, get_estimator)
    return matrix_hashers
