"""The ROC and precision-recall plots, against scikit-learn."""

from dataclasses import replace

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.colors import to_hex
from sklearn.metrics import average_precision_score, roc_auc_score

from unit.figures.helpers import (
    draw_figure,
    find_artist,
    get_legend_labels,
    make_part,
    split_into_folds,
)


def compute_area(line):
    return np.trapezoid(line.get_ydata(), line.get_xdata())


def test_binary_roc_has_curve_band_and_chance_line(ax):
    part = make_part()
    part = replace(part, scores=part.scores.round(1))  # ties are diagonals
    tables = draw_figure(ax, "roc", part, 0.9)

    auc = roc_auc_score(part.labels, part.scores[:, 1])
    line = find_artist(ax, "c1")
    assert compute_area(line) == pytest.approx(auc) and line.get_drawstyle() == "default"
    (label,) = get_legend_labels(ax)
    low = tables["metrics"]["low"][tables["metrics"]["metric"] == "roc_auc"][0]
    assert label.startswith(f"{auc:.3f} ({low:.3f}") and label.endswith(
        "c1\nn = 300, of which 100 positive"
    )
    assert "90%" in ax.get_legend().get_title().get_text()
    assert find_artist(ax, "chance").get_xydata().tolist() == [[0, 0], [1, 1]]
    assert find_artist(ax, "band").get_path().contains_point(line.get_xydata()[4])
    assert ax.get_aspect() == 1 and ax.get_xlim() == ax.get_ylim()


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_roc_draws_ten_classes_and_their_averages(ax, is_multilabel):
    part = make_part(10, is_multilabel=is_multilabel)
    draw_figure(ax, "roc", part)

    class_mask = part.labels if is_multilabel else np.eye(10)[part.labels]
    for class_index, auc in enumerate(roc_auc_score(class_mask, part.scores, average=None)):
        assert compute_area(
            find_artist(ax, f"c{class_index}, {class_mask[:, class_index].sum():.0f} positive")
        ) == pytest.approx(auc)
    for average in ("macro", "micro"):
        auc = roc_auc_score(class_mask, part.scores, average=average)
        line = find_artist(ax, average)
        assert compute_area(line) == pytest.approx(auc, abs=1e-3)
        assert line.get_linewidth() > 1.5 * find_artist(ax, "c0").get_linewidth()
    assert len({to_hex(line.get_color()) for line in ax.lines}) == len(ax.lines) == 13
    assert ax.get_legend().get_title().get_text().endswith("n = 300")


@pytest.mark.parametrize("class_count", [11, 100, 101])
def test_roc_legend_lists_five_worst_of_many_classes(ax, class_count):
    part = make_part(class_count, row_count=20 * class_count)
    draw_figure(ax, "roc", part)

    aucs = roc_auc_score(np.eye(class_count)[part.labels], part.scores, average=None)
    legend_classes = [label.split()[2] for label in get_legend_labels(ax) if "20 positive" in label]
    assert legend_classes == [f"c{class_index}," for class_index in np.argsort(aucs)[:5]]
    if class_count <= 100:
        endpoint_mask = (find_artist(ax, "crowd").get_xydata() == 1).all(axis=1)
        assert endpoint_mask.sum() == class_count - 5
    else:
        band = find_artist(ax, "percentile of 101 classes").get_paths()[0]
        x, y = find_artist(ax, "macro").get_data()
        assert band.contains_point((0.2, np.interp(0.2, x, y)))


def test_absent_class_has_legend_entry_without_curve(ax):
    part = make_part(4)
    draw_figure(ax, "roc", replace(part, labels=part.labels % 3))
    line = find_artist(ax, "c3, 0 positive")
    assert "not defined" in line.get_label() and len(line.get_xdata()) == 0


@pytest.mark.parametrize("label", [0, 1])
def test_single_class_labels_give_message_and_no_curve(ax, label):
    part = make_part()
    draw_figure(ax, "roc", replace(part, labels=np.full(300, label)))
    assert len(find_artist(ax, "not defined").get_xdata()) == 0
    assert "positive and negative" in ax.texts[0].get_text()


def test_overlaid_results_differ_in_colour_and_leave_rcparams_unchanged(ax):
    initial_settings = mpl.rcParams.copy()
    for separation in (1, 1.5, 2):
        draw_figure(ax, "roc", make_part(separation=separation))
    assert len({handle.get_color() for handle in ax.get_legend().legend_handles}) == 3
    assert dict.items(mpl.rcParams) == dict.items(initial_settings)


@pytest.mark.parametrize("decimals", [1, 9])
def test_precision_recall_area_equals_average_precision(ax, decimals):
    part = make_part()
    part = replace(part, scores=part.scores.round(decimals))
    draw_figure(ax, "precision_recall", part)

    line = find_artist(ax, "c1")
    x, y = line.get_path().vertices.T
    assert ((np.diff(x) == 0) | (np.diff(y) == 0)).all()
    expected = average_precision_score(part.labels, part.scores[:, 1])
    assert np.trapezoid(y, x) == pytest.approx(expected)
    assert line.get_label().startswith(f"{expected:.3f}")
    assert find_artist(ax, "prevalence").get_ydata() == pytest.approx([1 / 3, 1 / 3])


@pytest.mark.parametrize("average", ["micro", "macro"])
@pytest.mark.parametrize("row_count", [200, 20_000])
def test_averaged_precision_recall_has_correct_area_and_baseline(ax, average, row_count):
    part = make_part(5, row_count=row_count, is_multilabel=True)
    draw_figure(ax, "precision_recall", part)
    x, y = find_artist(ax, average).get_path().vertices.T
    expected = average_precision_score(part.labels, part.scores, average=average)
    assert np.trapezoid(y, x) == pytest.approx(expected, abs=0.005)
    assert find_artist(ax, "prevalence").get_ydata()[0] == pytest.approx(part.labels.mean())


def test_precision_recall_baseline_is_weighted_prevalence(ax):
    part = make_part()
    weights = np.where(part.labels == 1, 0.1, 2.0)
    draw_figure(ax, "precision_recall", replace(part, weights=weights))
    expected = np.average(part.labels, weights=weights)
    assert find_artist(ax, "prevalence").get_ydata()[0] == pytest.approx(expected)
    assert "n = 300, of which 100 positive" in get_legend_labels(ax)[0]


def test_label_with_unknown_rows_shows_its_row_count(ax):
    part = make_part(3, is_multilabel=True)
    known_mask = np.ones_like(part.labels)
    known_mask[:100, 1] = False
    draw_figure(ax, "roc", replace(part, known=known_mask))
    assert (
        find_artist(ax, "c1").get_label().endswith(f"{part.labels[100:, 1].sum()} positive of 200")
    )


@pytest.mark.parametrize("class_count", [2, 3])
def test_mean_curve_is_drawn_over_fold_curves(ax, class_count):
    parts = split_into_folds(make_part(class_count), 4)
    draw_figure(ax, "roc", parts)
    aucs = [roc_auc_score(part.labels == 1, part.scores[:, 1]) for part in parts]
    assert compute_area(find_artist(ax, "c1")) == pytest.approx(np.mean(aucs), abs=1e-3)
    colour = to_hex(find_artist(ax, "c1").get_color())
    (fold_lines,) = [
        line
        for line in ax.lines
        if line.get_gid() == "parts" and to_hex(line.get_color()) == colour
    ]
    points = fold_lines.get_xydata()[1:]
    curves = [curve[:-1] for curve in np.split(points, np.flatnonzero(np.isnan(points[:, 0])) + 1)]
    assert [np.trapezoid(y, x) for x, y in map(np.transpose, curves[:-1])] == pytest.approx(
        aucs, abs=0.005
    )
    assert fold_lines.get_zorder() < find_artist(ax, "c1").get_zorder()
    assert "mean of 4" in ax.get_legend().get_title().get_text()


def test_class_has_same_colour_on_roc_and_precision_recall(ax):
    part = make_part(30, row_count=900)
    second_ax = ax.figure.add_subplot()
    draw_figure(ax, "roc", part)
    draw_figure(second_ax, "precision_recall", part)
    roc_colours, precision_recall_colours = (
        {
            line.get_label().split()[2]: line.get_color()
            for line in axes.lines
            if "positive" in line.get_label()
        }
        for axes in (ax, second_ax)
    )
    assert roc_colours == precision_recall_colours and len(set(roc_colours.values())) == 5
