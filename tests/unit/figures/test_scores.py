"""Calibration, score distributions, the decision curve and the confusion matrix."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix

from rocflow.figures.thresholds import format_decision_rule, merge_part_thresholds
from rocflow.figures.version_figures import FIGURE_SPECS
from unit.figures.helpers import compute_tables, draw_figure, find_artist, make_part, to_raw_scores


def read_cell_counts(ax, shape):
    counts = np.zeros(shape, dtype=int)
    for text in ax.texts:
        column, row = text.get_position()
        counts[row, column] = int(text.get_text().replace(",", ""))
    return counts


def get_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


@pytest.mark.parametrize(
    ("shape", "expected_text"),
    [({}, "of c1"), ({"classes": 3}, "predicted class"), ({"is_multilabel": True}, "pooled")],
)
def test_calibration_shows_each_bin_and_labels_probability_axis(ax, shape, expected_text):
    part = make_part(**shape)
    bins = draw_figure(ax, "calibration", part)["calibration"]
    assert (ax.collections[0].get_offsets() == np.c_[bins["predicted"], bins["observed"]]).all()
    intervals = find_artist(ax, "95% interval").get_ydata().reshape(-1, 3)[:, :2]
    assert (intervals == np.c_[bins["low"], bins["high"]]).all()
    assert expected_text in ax.get_xlabel()


def test_each_outcome_histogram_is_normalised(ax):
    part = make_part()
    draw_figure(ax, "distribution", part)
    for label, outcome in enumerate(("negative", "positive")):
        vertices = find_artist(ax, outcome).get_xy()[1:81]
        fractions = vertices[::2, 1]
        edges = np.unique(vertices[:, 0])
        scores = part.scores[part.labels == label, 1]
        assert fractions == pytest.approx(np.histogram(scores, edges)[0] / len(scores))
        assert fractions.max() < ax.get_ylim()[1]


def test_decision_curve_includes_treat_all_and_treat_none(ax):
    part = make_part()
    draw_figure(ax, "decision", part)
    fp, tp = np.bincount(part.labels[part.scores[:, 1] >= 0.2])
    assert np.interp(0.2, *find_artist(ax, "model").get_data()) == pytest.approx(
        (tp - fp / 4) / 300
    )
    assert np.interp(0.2, *find_artist(ax, "all").get_data()) == pytest.approx(
        (100 - 200 / 4) / 300
    )
    assert not any(find_artist(ax, "none").get_ydata())


@pytest.mark.parametrize("classes", [("z", "a"), tuple("qwertyuiop")])
def test_confusion_matrix_has_actual_classes_as_rows(ax, classes):
    part = make_part(classes)
    draw_figure(ax, "confusion", part)
    expected = confusion_matrix(part.labels, part.scores.argmax(axis=1))
    assert (read_cell_counts(ax, expected.shape) == expected).all()
    assert (
        get_row_labels(ax) == list(classes) and ax.get_ylabel() == "Actual" and ax.yaxis_inverted()
    )


@pytest.mark.parametrize("class_count", [13, 40, 101])
def test_many_classes_list_top_misclassifications_with_counts(ax, class_count):
    part = make_part(class_count, row_count=50 * class_count)
    draw_figure(ax, "confusion", part)
    pairs = zip(part.labels, part.scores.argmax(axis=1), strict=True)
    error_counts = Counter(
        f"c{actual} → c{predicted}" for actual, predicted in pairs if actual != predicted
    )
    bars = [segment[1, 0] for segment in ax.collections[0].get_segments()]
    texts = [text.get_text() for text in ax.texts]
    assert bars == [count for _, count in error_counts.most_common(12)]
    assert texts[1::2] == [f"{error_counts[pair]} of 50" for pair in texts[::2]]


def test_weighted_counts_are_shown_as_fractions(ax):
    part = make_part()
    draw_figure(ax, "confusion", replace(part, weights=np.full(300, 1 / 300)))
    expected = confusion_matrix(part.labels, part.scores.argmax(axis=1), normalize="all")
    assert [float(text.get_text()) for text in ax.texts] == pytest.approx(
        expected.ravel(), abs=0.005
    )


def test_raw_scores_retain_units_and_direction(ax):
    part = to_raw_scores(make_part(), direction="lower", thresholds=(150,))
    second_ax = ax.figure.add_subplot()
    draw_figure(ax, "confusion", part)
    expected = confusion_matrix(part.labels, part.scores[:, 0] <= 150)
    assert (read_cell_counts(ax, (2, 2)) == expected).all()
    assert ax.get_title() == "Positive at score ≤ 150"
    draw_figure(second_ax, "distribution", part)
    x, y = find_artist(second_ax, "positive").get_xy().T
    assert np.average(x, weights=y) == pytest.approx(part.scores[part.labels == 1].mean(), abs=5)


@pytest.mark.parametrize("label_count", [4, 40])
def test_multilabel_confusion_shows_counts_of_worst_labels(ax, label_count):
    part = make_part(label_count, is_multilabel=True)
    draw_figure(ax, "confusion", part)
    tn, fp, fn, tp = multilabel_confusion_matrix(part.labels, part.scores >= 0.5).reshape(-1, 4).T
    label_indices = [int(name[1:]) for name in get_row_labels(ax)]
    assert (
        read_cell_counts(ax, (len(label_indices), 4)) == np.c_[tp, fn, fp, tn][label_indices]
    ).all()
    assert sorted((fp + fn)[label_indices]) == sorted(fp + fn)[-12:]


@pytest.mark.parametrize("name", ["roc", "precision_recall", "confusion"])
@pytest.mark.parametrize("weights", [None, np.linspace(1, 2, 300)], ids=["plain", "weighted"])
def test_figure_title_mentions_weights_only_if_weighted(ax, name, weights):
    part = replace(make_part(), weights=weights)
    title = FIGURE_SPECS[name].draw(ax, compute_tables(part), part.layout, 0.95)
    assert ("weight" in title) == (weights is not None)


def test_differing_part_thresholds_are_not_described_as_one():
    layout = replace(make_part().layout, thresholds=(0.4,))
    equal_layout, differing_layout = (
        merge_part_thresholds(layout, [(0.4,), (threshold,)]) for threshold in (0.4, 0.6)
    )
    assert format_decision_rule(equal_layout) == "probability ≥ 0.4"
    assert format_decision_rule(differing_layout) == "each fitted model's own threshold"
