"""Seeded predictions of a chosen shape and quality, and helpers to inspect their figures."""

from dataclasses import replace

import numpy as np

from rocflow.figures.version_figures import FIGURE_SPECS
from rocflow.records import Categorical, Part, PartId, ScoreLayout
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import Settings

SPECIAL_NAMES = (
    "_hidden",
    "$5 or $6",
    "</script><b>x",
    "=1+1",
    '"it\'s" & {{ 7*7 }}',
    "黑色素瘤",
    "a-very-long-name-" * 8 + "end",
)


def make_part(classes=2, row_count=300, separation=1.5, seed=0, is_multilabel=False, slices=None):
    """Return a `Part` of random probabilities. `classes` is a class count or a list of names.

    A larger `separation` gives a higher AUC. The labels do not depend on `separation` or `seed`.
    """
    if isinstance(classes, int):
        classes = [f"c{index}" for index in range(classes)]
    class_count = len(classes)
    label_rng = np.random.default_rng(0)
    if is_multilabel:
        labels = label_rng.random((row_count, class_count)) < np.linspace(0.1, 0.4, class_count)
        class_mask = labels
    else:
        row_indices = np.arange(row_count)
        labels = row_indices % 3 == 0 if class_count == 2 else row_indices % class_count
        labels = label_rng.permutation(labels).astype(int)
        class_mask = np.eye(class_count, dtype=bool)[labels]
    noise = np.random.default_rng(seed + 1).normal(size=(row_count, class_count))
    signal = class_mask * separation * np.linspace(0.7, 1.3, class_count)
    odds = np.exp(separation * (signal + noise))
    scores = odds / (odds + 5 if is_multilabel else odds.sum(axis=1, keepdims=True))
    positive_index = 1 if class_count == 2 and not is_multilabel else None
    thresholds = (0.5,) * class_count if is_multilabel else None
    layout = ScoreLayout(
        tuple(classes), tuple(range(class_count)), positive_index, "probabilities", thresholds
    )
    return Part(labels, scores, layout, slices=slices or {})


def compute_tables(predictions, settings=None):
    """Evaluate one part or a list of parts, and return the tables."""
    parts = [predictions] if isinstance(predictions, Part) else predictions
    return evaluate_parts(parts, settings or Settings()).tables


def draw_figure(ax, name, predictions, confidence=0.95):
    """Draw the figure `name` of one part or a list of parts on `ax`, and return their tables."""
    tables = compute_tables(predictions)
    layout = (predictions if isinstance(predictions, Part) else predictions[0]).layout
    FIGURE_SPECS[name].draw_on_user_axes(ax, tables, layout, confidence)
    return tables


def to_raw_scores(part, **layout_fields):
    """Return `part` with the same ranking, as one column of raw scores from 0 to about 400."""
    scores = (400 * part.scores[:, 1:]).round(1)
    if layout_fields.get("direction") == "lower":
        scores = (400 - scores).round(1)
    raw_layout = replace(part.layout, columns=(None, 0), output="scores", thresholds=None)
    return replace(part, scores=scores, layout=replace(raw_layout, **layout_fields))


def split_into_folds(part, fold_count=3):
    """Split the rows of `part` round-robin into `fold_count` parts."""
    parts = []
    for fold in range(fold_count):
        row_indices = np.arange(fold, len(part.labels), fold_count)
        slices = {
            name: Categorical(variable.codes[row_indices], variable.categories)
            for name, variable in part.slices.items()
        }
        fields = {
            "labels": part.labels[row_indices],
            "scores": part.scores[row_indices],
            "slices": slices,
        }
        parts.append(replace(part, **fields, rows=row_indices, id=PartId(fold=str(fold))))
    return parts


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def find_artist(ax, key):
    """Return the only artist on `ax` whose id is `key`, or whose label contains it."""
    artists = [*ax.lines, *ax.collections, *ax.patches]
    (artist,) = [
        candidate
        for candidate in artists
        if candidate.get_gid() == key or key in candidate.get_label()
    ]
    return artist
