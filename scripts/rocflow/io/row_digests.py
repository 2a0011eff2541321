"""64-bit digests of input rows and ids. Versions store them, so their values must never change."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocflow.io.array import factorize_array
from rocflow.io.names import format_label
from rocflow.io.rows import RowSource
from rocflow.io.tables.rows import InputColumn, TableRows
from rocflow.records import FloatArray, IntArray

DigestArray = NDArray[np.uint64]

# Rows of up to this many values are hashed with vectorised SplitMix64, and wider ones with SHA-256.
MAX_SPLITMIX_WIDTH = 256
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # (shift, multiplier)
_SPLITMIX_FINAL_SHIFT = 31


def hash_buffers(buffers: Iterable[Any]) -> DigestArray:
    """Return the first 64 bits of the SHA-256 digest of each of `buffers`."""
    digest_bytes = b"".join([hashlib.sha256(buffer).digest()[:8] for buffer in buffers])
    return np.frombuffer(digest_bytes, "<u8").astype(np.uint64)


def hash_strings(items: Iterable[Any]) -> DigestArray:
    """Return a 64-bit digest of the string form of each of `items`: 7, 7.0 and "7" hash equally."""
    return hash_buffers(format_label(item).encode(errors="surrogatepass") for item in items)


def hash_ids(ids: NDArray[Any]) -> DigestArray:
    """Return a 64-bit digest of each of `ids`, by which rows are matched across versions."""
    return hash_strings(ids.tolist())


def to_canonical_bits(values: NDArray[Any]) -> DigestArray:
    """Convert `values` to float64, and return the bits of each element as a uint64.

    -0.0 gets the same bits as 0.0, and every NaN gets the same bits.
    """
    floats: FloatArray = np.add(values, 0.0, dtype=np.float64)  # -0.0 becomes 0.0
    floats[np.isnan(floats)] = np.nan
    return floats.view(np.uint64)


def hash_word_rows(words: DigestArray) -> DigestArray:
    """Return a 64-bit digest of each row of the uint64 matrix `words`.

    A constant that depends on the column is added to each element, so that the column order
    matters. The digest is the sum, modulo 2**64, of the SplitMix64 hashes of the resulting
    elements.
    """
    column_numbers = np.arange(1, words.shape[1] + 1, dtype=np.uint64)
    state: NDArray[Any] = words + column_numbers * np.uint64(_SPLITMIX_INCREMENT)
    for shift, multiplier in _SPLITMIX_ROUNDS:
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    state ^= state >> np.uint64(_SPLITMIX_FINAL_SHIFT)
    return np.asarray(state.sum(axis=1, dtype=np.uint64))


def hash_numeric_rows(batch: NDArray[Any]) -> DigestArray:
    """Return a 64-bit digest of each row of the numeric array `batch`."""
    if math.prod(batch.shape[1:]) <= MAX_SPLITMIX_WIDTH:
        return hash_word_rows(to_canonical_bits(batch.reshape(len(batch), -1)))
    return hash_buffers(row.data for row in np.ascontiguousarray(batch))


def get_input_columns(x: RowSource) -> Sequence[InputColumn]:
    """Return the model inputs `x` as one `InputColumn` per feature.

    A `TableRows` already has such columns. Any other `RowSource` is read entirely into memory, and
    each row is flattened to give the features.
    """
    if isinstance(x, TableRows):
        return x.columns
    matrix = x.take_rows(np.arange(len(x))).reshape(len(x), -1)
    columns = []
    for column_index, values in enumerate(matrix.T):
        if values.dtype.kind in "biuf":
            columns.append(InputColumn(str(column_index), "number", values))
        else:
            distinct_values, codes = factorize_array(values)
            categories = np.fromiter(distinct_values, object, len(distinct_values))
            columns.append(InputColumn(str(column_index), "text", codes, categories))
    return columns


class CellEncoder:
    """An encoder of text, date and numeric columns as one 64-bit word per cell, for hashing."""

    def __init__(self, columns: Sequence[InputColumn]) -> None:
        self._columns = columns
        self._category_digests = [
            None if column.categories is None else hash_strings(column.categories)
            for column in columns
        ]

    def encode_rows(self, row_indices: IntArray) -> DigestArray:
        """Return a uint64 matrix with one row for each of `row_indices` and one column per feature.

        Text is encoded as its 64-bit hash, a date as microseconds since 1970, and a number as its
        float64 bit pattern.
        """
        words = np.empty((len(self._columns), len(row_indices)), np.uint64)
        for column_index, column in enumerate(self._columns):
            values = column.values[row_indices]
            category_digests = self._category_digests[column_index]
            if category_digests is not None:
                words[column_index] = category_digests[values]
            elif column.kind == "date":
                words[column_index] = values.astype("datetime64[us]").view(np.uint64)
            else:
                words[column_index] = to_canonical_bits(values)
        return words.T
