"""The normalised form of a part's labels and scores, which every statistic reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from rocflow.parallel import make_chunks, map_parallel
from rocflow.records import BoolArray, Categorical, FloatArray, IntArray, Part, ScoreLayout
from rocflow.stats.kernels.jit import MEDIUM_SCORE_COUNT, should_compile
from rocflow.stats.kernels.transpose import extract_columns
from rocflow.stats.logits import compute_logit, compute_sigmoid, compute_softmax_log_odds
from rocflow.stats.row_subsets import (
    concatenate_optional,
    get_row_arrays,
    get_row_indices,
    take_array_rows,
)
from rocflow.stats.sampling_units import SamplingUnits

# The scale of `Sample.ranking_scores`. "log-odds" and "negated" (-p, for the probability 1 - p)
# preserve the order of scores that a softmax, a sigmoid or 1 - p would round to one value.
# "reversed" holds the negated scores of a marker whose low values indicate the positive class.
ScoreScale = Literal["scores", "reversed", "probabilities", "log-odds", "negated"]
_ROW_FIELDS = ("labels", "ranking_scores", "raw_scores", "groups", "weights", "known_mask")
_ROW_CHUNK_SCORE_COUNT = 2**17  # scores that fit in the CPU cache
_CLASS_CHUNK_SCORE_COUNT = 2**21  # scores that one thread transposes at a time
_MAX_CHUNK_CLASS_COUNT = 32


@dataclass(frozen=True)
class Sample:
    """The labels and scores of one part, or of several pooled parts, prepared for statistics."""

    labels: IntArray | BoolArray  # class indices, or multi-label indicators (False if unknown)
    classes: tuple[str, ...]
    positive_index: int | None  # None unless the task is binary
    # Higher means more positive. There is a column per class, or only the positive class's.
    ranking_scores: FloatArray
    scale: ScoreScale
    raw_scores: FloatArray  # the model's columns, in class order
    thresholds: tuple[float, ...] | None
    groups: IntArray | None
    weights: FloatArray | None
    known_mask: BoolArray | None  # which multi-label indicators are known; None: all
    is_large: bool  # whether to use threads and compiled kernels
    # The remaining fields apply to pooled parts.
    has_folds: bool = False
    copy_count: int = 1  # how often each dataset row occurs: once per repeat and seed
    decisions: IntArray | BoolArray | None = None  # labels predicted with each part's thresholds

    @classmethod
    def from_part(cls, part: Part) -> Sample:
        """Return the labels and scores of `part` as a `Sample`.

        The score columns are put in class order. `ranking_scores` holds the scores converted so
        that a higher value indicates the class more strongly. Unknown labels of multi-label data
        are set to False, and `known_mask` records which labels are known.
        """
        layout = part.layout
        raw_scores = np.ascontiguousarray(part.scores)
        columns = [column for column in layout.columns if column is not None]
        if columns != list(range(raw_scores.shape[1])):
            raw_scores = raw_scores.take(columns, axis=1)
        ranking_scores, scale = _compute_ranking_scores(raw_scores, layout, part.is_multilabel)
        return cls(
            labels=part.labels if part.known is None else np.logical_and(part.labels, part.known),
            classes=layout.classes,
            positive_index=layout.positive,
            ranking_scores=ranking_scores,
            scale=scale,
            raw_scores=raw_scores,
            thresholds=layout.thresholds,
            groups=part.groups,
            weights=None if part.weights is None else np.ascontiguousarray(part.weights, float),
            known_mask=part.known,
            is_large=should_compile(ranking_scores.size),
        )

    @classmethod
    def from_pooled_parts(cls, parts: Sequence[Part], samples: Sequence[Sample]) -> Sample:
        """Return the concatenation of `samples`, which has one sample for each of `parts`.

        The predicted labels of each row are computed with the thresholds of the row's own part. If
        a row occurs in several repeats or seeds and the dataset has no groups, the copies of that
        row become one group. If there is only one sample, that sample is returned unchanged.
        """
        if len(samples) == 1:
            return samples[0]
        arrays = {
            name: concatenate_optional([getattr(sample, name) for sample in samples])
            for name in _ROW_FIELDS
        }
        if any(sample.known_mask is not None for sample in samples):
            known_masks = [
                np.ones_like(sample.labels, bool)
                if sample.known_mask is None
                else sample.known_mask
                for sample in samples
            ]
            arrays["known_mask"] = np.concatenate(known_masks)
        copy_count = count_row_copies(parts)
        if copy_count > 1 and arrays["groups"] is None:
            arrays["groups"] = np.concatenate(list(map(get_row_indices, parts))).astype(np.intp)
        return replace(
            samples[0],
            **arrays,
            decisions=concatenate_optional([sample.predicted_labels for sample in samples]),
            is_large=should_compile(arrays["ranking_scores"].size),
            has_folds=len({part.id.fold for part in parts}) > 1,
            copy_count=copy_count,
        )

    def take_rows(self, row_indices: IntArray) -> Sample:
        """Return a sample of the rows at `row_indices`, which may contain duplicates."""
        field_names = [*_ROW_FIELDS, "decisions"]
        if self.ranking_scores is self.raw_scores:  # copy the shared array only once
            field_names.remove("ranking_scores")
        arrays = take_array_rows(get_row_arrays(self, field_names), row_indices)
        ranking_scores = arrays.setdefault("ranking_scores", arrays["raw_scores"])
        is_large = self.is_large and ranking_scores.size >= MEDIUM_SCORE_COUNT
        return replace(self, **arrays, is_large=is_large)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_multilabel(self) -> bool:
        """Whether `labels` is an indicator matrix, so that a row may have several classes."""
        return self.labels.ndim == 2

    @property
    def is_multiclass(self) -> bool:
        """Whether each row has exactly one class, and no class is designated as positive."""
        return self.positive_index is None and not self.is_multilabel

    @property
    def ranked_class_indices(self) -> range:
        """The class index of each column of `ranking_scores`."""
        if self.positive_index is None:
            return range(len(self.classes))
        return range(self.positive_index, self.positive_index + 1)

    # Weights and counts.

    @cached_property
    def units(self) -> SamplingUnits:
        """The `SamplingUnits` of this sample: its groups if it has any, and otherwise its rows.

        A multi-label row whose labels are all unknown has weight 0 in the result.
        """
        weights = self.weights
        if self.known_mask is not None:
            labelled_mask = self.known_mask.any(axis=1)
            if not labelled_mask.all():
                weights = np.asarray(labelled_mask * (1.0 if weights is None else weights))
        return SamplingUnits.from_groups(self.groups, len(self), weights)

    @property
    def has_unequal_weights(self) -> bool:
        """Whether the nonzero row weights differ from each other."""
        return self.units.has_unequal_weights

    def get_row_weights(self, class_index: int) -> FloatArray | None:
        """Return each row's weight for evaluating the class at `class_index`.

        The weight is the row's own weight (1 by default), or 0 if the row's multi-label indicator
        for that class is unknown. Return None if both `weights` and `known_mask` are None.
        """
        if self.known_mask is None:
            return self.weights
        weights = 1.0 if self.weights is None else self.weights
        return np.asarray(self.known_mask[:, class_index] * weights)

    def get_score_weights(self, chunk: slice) -> FloatArray | None:
        """Return a weight for each score in the rows `chunk`, shaped like `ranking_scores[chunk]`.

        The weight is that of the score's row (1 by default), or 0 if the corresponding multi-label
        indicator is unknown. Return None if both `weights` and `known_mask` are None.
        """
        if self.weights is None:
            return None if self.known_mask is None else self.known_mask[chunk].astype(float)
        if self.known_mask is None:
            return self.weights[chunk, None].repeat(self.ranking_scores.shape[1], axis=1)
        return np.asarray(self.known_mask[chunk] * self.weights[chunk, None])

    def count_rows(self, class_index: int | None) -> int:
        """Count the rows of nonzero weight whose label for `class_index` is known.

        If `class_index` is None, count the rows of nonzero weight that have any known label.
        """
        included_mask = self.units.included_mask
        if class_index is not None and self.known_mask is not None:
            known_mask = self.known_mask[:, class_index]
            included_mask = known_mask if included_mask is None else known_mask & included_mask
        return len(self) if included_mask is None else int(np.count_nonzero(included_mask))

    @cached_property
    def support(self) -> IntArray:
        """The number of rows of each class, excluding rows of weight 0."""
        included_mask = self.units.included_mask
        labels = self.labels if included_mask is None else self.labels[included_mask]
        if self.is_multilabel:
            return np.asarray(np.count_nonzero(labels, axis=0))
        return np.bincount(labels, minlength=len(self.classes))

    @cached_property
    def class_weights(self) -> FloatArray:
        """The total weight of the rows of each class, or their count without weights."""
        if self.weights is None:
            return self.support.astype(float)
        if self.is_multilabel:
            return np.asarray(np.einsum("ij,i", self.labels, self.weights))
        return np.asarray(np.bincount(self.labels, self.weights, len(self.classes)), float)

    @property
    def label_count(self) -> float:
        """The effective number of known labels in the sample.

        It is Kish's effective number of rows times the mean number of known labels per row, which
        is 1 unless the data is multi-label.
        """
        row_count = self.units.total_size.row_count
        if self.known_mask is None:
            return row_count * (len(self.classes) if self.is_multilabel else 1)
        labelled_row_count = np.count_nonzero(self.known_mask.any(axis=1))
        return row_count * np.count_nonzero(self.known_mask) / labelled_row_count

    def to_counts(self, weight_sums: FloatArray) -> IntArray | FloatArray:
        """Convert `weight_sums`, sums of this sample's row weights, to counts for a table.

        The sums are divided by `copy_count`, the number of times that each dataset row occurs in a
        sample that pools repeats or seeds. The result has an integer dtype if the sample has no
        weights and `copy_count` is 1.
        """
        if self.weights is None and self.copy_count == 1:
            return weight_sums.astype(int)
        return weight_sums / self.copy_count

    # Conversions between score scales.

    @property
    def has_probabilities(self) -> bool:
        """Whether the model's scores are probabilities or logits, as opposed to plain scores."""
        return self.scale not in ("scores", "reversed")

    def to_user_scale(self, ranking_scores: FloatArray) -> FloatArray:
        """Convert `ranking_scores` to the scale on which users specify thresholds.

        The argument has values on the scale of `self.ranking_scores`. If the model outputs
        probabilities or logits, the results are probabilities. If the model outputs plain scores,
        the results are in the model's original units and sign. If no conversion is needed, the
        argument itself is returned.
        """
        if self.scale == "log-odds":
            return compute_sigmoid(ranking_scores)
        if self.scale == "reversed":
            return np.asarray(0 - ranking_scores)  # unary minus would turn 0 into -0.0
        if self.scale == "negated":
            return np.asarray(1 + ranking_scores.astype(float))
        return ranking_scores

    def to_ranking_scale(self, user_scores: FloatArray) -> FloatArray:
        """Convert `user_scores` to the scale and dtype of the sample's `ranking_scores`.

        `user_scores` are probabilities, or plain scores in their original units. This is the
        inverse of `to_user_scale`.
        """
        converted_scores = user_scores
        if self.scale == "log-odds":
            converted_scores = compute_logit(user_scores)
        elif self.scale == "reversed":
            converted_scores = -user_scores
        elif self.scale == "negated":
            converted_scores = user_scores - 1
        return converted_scores.astype(self.ranking_scores.dtype)

    def to_probabilities(self, ranking_scores: FloatArray) -> FloatArray:
        """Convert `ranking_scores` to a new array of float64 probabilities, clipped to [0, 1]."""
        return np.clip(self.to_user_scale(ranking_scores), 0, 1).astype(float, copy=False)

    def apply_threshold(
        self, ranking_scores: FloatArray, threshold: float | Sequence[float]
    ) -> BoolArray:
        """Return a boolean mask of the `ranking_scores` that are predicted positive at `threshold`.

        `threshold` is one number, or one number per column. Each number is a probability, or is in
        the original units of plain scores. The scores are first converted to that scale by
        `to_user_scale`. A converted score is positive if it is at least the threshold. If
        `self.scale` is "reversed", meaning that low scores indicate the positive class, a converted
        score is positive if it is at most the threshold.
        """
        user_scores = self.to_user_scale(ranking_scores)
        with np.errstate(over="ignore"):
            # Compare in the scores' dtype, so that a float32 0.7 reaches the threshold 0.7.
            cutoff = np.array(threshold, dtype=user_scores.dtype)
        return user_scores <= cutoff if self.scale == "reversed" else user_scores >= cutoff

    # Predicted and true labels.

    @cached_property
    def argmax_classes(self) -> IntArray:
        """The class index of each row's largest score. A tie goes to the first class."""
        dtype = np.min_scalar_type(len(self.classes))
        return np.concatenate(
            self.map_row_chunks(lambda chunk: self.raw_scores[chunk].argmax(axis=1).astype(dtype))
        )

    @cached_property
    def predicted_labels(self) -> IntArray | BoolArray | None:
        """The predicted labels, shaped like `labels`, or None if there is no decision rule.

        A sample that pools several parts returns `decisions`, the labels that each part predicted.
        Otherwise, if `thresholds` is set, the labels come from comparing the scores with
        `thresholds`. Without thresholds, the label is the class with the largest score, but the
        value is None for multi-label data or a single score column.
        """
        if self.decisions is not None:
            return self.decisions
        thresholds = self.thresholds
        if thresholds is None:
            if self.is_multilabel or self.raw_scores.shape[1] == 1:
                return None
            return self.argmax_classes
        chunk_masks = self.map_row_chunks(
            lambda chunk: self.apply_threshold(self.ranking_scores[chunk], thresholds)
        )
        predicted_mask = np.concatenate(chunk_masks)
        if self.positive_index is None:
            return predicted_mask
        return np.where(predicted_mask[:, 0], self.positive_index, 1 - self.positive_index)

    def get_class_mask(self, class_index: int) -> BoolArray:
        """Return a boolean mask of the rows that truly belong to the class at `class_index`.

        For multi-label data, the mask is False for a row whose label for that class is unknown.
        """
        if self.is_multilabel:
            return np.asarray(self._label_columns[class_index])
        return np.asarray(self._compact_labels == class_index)

    @cached_property
    def _compact_labels(self) -> IntArray:
        """The class index of each row, stored compactly for `get_class_mask`.

        Multiclass labels are converted to the smallest integer dtype that fits, because they are
        scanned once for each class. Binary labels keep their dtype.
        """
        if self.positive_index is not None:
            return np.asarray(self.labels)
        return np.asarray(self.labels, np.min_scalar_type(len(self.classes)))

    @cached_property
    def _label_columns(self) -> BoolArray:
        return np.ascontiguousarray(self.labels.T, dtype=bool)

    def get_true_class_mask(self, chunk: slice) -> BoolArray:
        """Return a mask shaped like `ranking_scores[chunk]` that marks each row's true classes.

        For binary data, its single column marks the rows of the positive class.
        """
        labels = self.labels[chunk]
        if self.is_multilabel:
            return np.ascontiguousarray(labels, dtype=bool)
        if self.positive_index is not None:
            return np.asarray(labels[:, None] == self.positive_index)
        one_hot = np.zeros((len(labels), len(self.classes)), dtype=bool)
        one_hot[np.arange(len(labels)), labels] = True
        return one_hot

    # Iteration.

    @property
    def thread_count(self) -> int | None:
        """The `thread_count` for `map_parallel`: 1, or None (all threads) for a large sample."""
        return None if self.is_large else 1

    def make_row_chunks(self) -> list[slice]:
        """Return `slice` objects that split the rows into consecutive chunks.

        Each chunk has about `_ROW_CHUNK_SCORE_COUNT` scores or fewer, to fit in the CPU cache. If
        the sample has no rows, the result is `[slice(0, 0)]`.
        """
        chunk_size = _ROW_CHUNK_SCORE_COUNT // self.ranking_scores.shape[1]
        return make_chunks(len(self), chunk_size) or [slice(0, 0)]

    def map_row_chunks[R](self, function: Callable[[slice], R]) -> list[R]:
        """Return the list of `function(chunk)` for each slice of rows from `make_row_chunks`.

        The calls run on several threads if `is_large`.
        """
        return list(map_parallel(function, self.make_row_chunks(), self.thread_count))

    def map_classes[R](self, function: Callable[[int, FloatArray], R]) -> Iterator[R]:
        """Yield `function(class_index, scores)` for each column of `ranking_scores`, in order.

        A binary sample has only the positive class's column. The calls run on several threads if
        `is_large`.
        """

        def map_chunk(chunk: slice) -> list[R]:
            columns = extract_columns(self.ranking_scores, chunk, self.is_large)
            return list(map(function, self.ranked_class_indices[chunk], columns, strict=True))

        chunk_size = min(_MAX_CHUNK_CLASS_COUNT, _CLASS_CHUNK_SCORE_COUNT // len(self))
        chunks = make_chunks(len(self.ranked_class_indices), chunk_size)
        for results in map_parallel(map_chunk, chunks, self.thread_count):
            yield from results


def _compute_ranking_scores(
    raw_scores: FloatArray, layout: ScoreLayout, is_multilabel: bool
) -> tuple[FloatArray, ScoreScale]:
    """Convert `raw_scores` so that a higher score always indicates the class more strongly.

    Return the converted scores, and the `ScoreScale` that names their scale. The scores are negated
    if `layout.direction` is "lower", or if the only column belongs to the negative class of binary
    data.

    Otherwise, if single-label data has several columns, they are converted to the log-odds of their
    softmax if they are logits or if `layout.difference` is true. For two columns, those log-odds
    are the difference between the columns. Of two binary columns, only that of the positive class
    is returned.
    """
    if layout.direction == "lower":
        return -raw_scores, "reversed"
    scale: ScoreScale = "log-odds" if layout.output == "logits" else layout.output
    if raw_scores.shape[1] > 1 and not is_multilabel:
        ranking_scores = raw_scores
        if scale == "log-odds" or layout.difference:
            ranking_scores = compute_softmax_log_odds(raw_scores)
        if layout.positive is not None:
            ranking_scores = ranking_scores[:, [layout.positive]]
        return ranking_scores, scale
    if layout.positive is not None and layout.columns[layout.positive] is None:
        # The only column belongs to the negative class.
        return -raw_scores, "negated" if scale == "probabilities" else scale
    return raw_scores, scale


def count_row_copies(parts: Sequence[Part]) -> int:
    """Return the number of distinct (cross-validation repeat, seed) pairs in `parts`.

    Each such pair scores a validation row once, so this is how often a row occurs in `parts`.
    """
    return len({(part.id.repeat, part.id.seed) for part in parts})


def iter_slice_rows(slices: Mapping[str, Categorical]) -> Iterator[tuple[str, IntArray]]:
    """Yield the name and the row indices of each slice that has at least one row.

    `slices` maps the name of each slice variable to its value in every row. The name of a slice is
    `variable=value`, such as "site=north".
    """
    for variable, column in slices.items():
        category_count = len(column.categories)
        # Use the narrowest dtype, because NumPy sorts 8- and 16-bit integers in linear time.
        codes = (column.codes.astype(np.intp) + 1).astype(np.min_scalar_type(category_count))
        order = np.argsort(codes, kind="stable")
        ends = np.bincount(codes, minlength=category_count + 1).cumsum()
        for value, start, end in zip(column.categories, ends[:-1], ends[1:], strict=True):
            if end > start:
                yield f"{variable}={value}", order[start:end]
