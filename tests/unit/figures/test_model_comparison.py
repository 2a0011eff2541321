"""The plots that compare models, and the assignment of colours to models."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from sklearn.metrics import roc_auc_score

from rocflow.figures.axes import finalize_user_axes
from rocflow.figures.learning_curve import draw_learning_curves
from rocflow.figures.model_comparison import (
    assign_model_colours,
    build_comparison_plots,
    extract_model_curves,
)
from rocflow.figures.palette import COLOUR_BLIND_PALETTE
from rocflow.records import Estimate
from unit.figures.helpers import compute_tables, find_artist, get_legend_labels, make_part

# Linear RGB as seen without the long-wave or the middle-wave cones (Machado and others, 2009).
VISION_MATRICES = {
    "normal": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
}


def compute_model_curves(part):
    return extract_model_curves(compute_tables(part), part.layout.positive_name)


@pytest.mark.parametrize("vision", VISION_MATRICES)
def test_palette_is_distinguishable_with_colour_blindness(vision):
    linear = np.array([to_rgb(colour) for colour in COLOUR_BLIND_PALETTE]) ** 2.2
    perceived = np.clip(linear @ np.transpose(VISION_MATRICES[vision]), 0, 1) ** (1 / 2.2)
    assert min(np.linalg.norm(a - b) for a, b in combinations(perceived, 2)) > 0.12


def test_model_colour_is_independent_of_rank_and_failures():
    models = list("abcd")
    assert assign_model_colours([models], [models]) == assign_model_colours(
        [models], [list("dca"), list("c")]
    )


def test_every_legend_model_has_distinct_colour():
    models = [f"m{index}" for index in range(200)]
    colours = assign_model_colours(
        [models], [models[start:] + models[:start] for start in range(0, 200, 10)]
    )
    assert len(set(colours.values())) == len(colours) == 200


def test_models_on_different_datasets_reuse_palette_colours():
    datasets = [[f"m{index}" for index in range(14)], ["m1", "a", "b"], ["b", "c", "m0"]]
    colours = assign_model_colours(datasets, datasets)
    assert all(len({colours[model] for model in models}) == len(models) for models in datasets)
    assert {colours[model] for model in "abc"} <= set(COLOUR_BLIND_PALETTE)


def test_multiclass_models_are_compared_by_macro_curve(ax):
    parts = {"_a": make_part(3, separation=2), "b": make_part(3, separation=1)}
    models = {name: compute_model_curves(part) for name, part in parts.items()}
    finalize_user_axes(
        ax,
        build_comparison_plots(models, {"_a": "red", "b": "blue"}, None, 0.95)[0].draw_curves(ax),
    )
    auc = roc_auc_score(parts["_a"].labels, parts["_a"].scores, multi_class="ovr")
    x, y = find_artist(ax, "_a").get_data()
    assert np.trapezoid(y, x) == pytest.approx(auc) and find_artist(ax, "_a").get_color() == "red"
    assert get_legend_labels(ax)[0].startswith(f"{auc:.3f}")


@pytest.mark.parametrize("plot_index", [0, -1], ids=["roc", "precision_recall"])
def test_legend_lists_ten_of_two_hundred_models(ax, plot_index):
    names = [f"m{index}" for index in range(200)]
    models = dict.fromkeys(names, compute_model_curves(make_part()))
    finalize_user_axes(
        ax,
        build_comparison_plots(models, assign_model_colours([names], [names]), "c1", 0.95)[
            plot_index
        ].draw_curves(ax),
    )
    assert [label.split()[-1] for label in get_legend_labels(ax)[:10]] == names[:10]
    assert np.isnan(find_artist(ax, "190 more").get_xdata()).sum() == 191
    assert len({line.get_color() for line in ax.lines}) == len(ax.lines) == 12


@pytest.mark.parametrize(
    ("separation", "label_factor", "has_corner_plot"), [(3, 1, True), (1, 1, False), (3, 0, False)]
)
def test_corner_plot_is_added_only_for_high_aucs(separation, label_factor, has_corner_plot):
    part = make_part(separation=separation)
    names = list("abcdefghijkl")
    models = dict.fromkeys(
        names, compute_model_curves(replace(part, labels=part.labels * label_factor))
    )
    plots = build_comparison_plots(models, assign_model_colours([names], [names]), "c1", 0.95)
    assert ("roc_corner" in [plot.name for plot in plots]) == has_corner_plot


def test_fourteen_models_have_distinct_labels_and_colours(ax):
    names = [f"efficientnet_v2_large_lr1e-{index}_cosine_warmup_augmented" for index in range(14)]
    models = dict.fromkeys(names, compute_model_curves(make_part()))
    finalize_user_axes(
        ax,
        build_comparison_plots(models, assign_model_colours([names], [names]), "c1", 0.95)[
            0
        ].draw_curves(ax),
    )
    assert all(f"lr1e-{index}" in label for index, label in enumerate(get_legend_labels(ax)))
    assert len({line.get_color() for line in ax.get_legend().legend_handles}) == 14
    assert "n = 300, of which 100 positive" in ax.get_legend().get_title().get_text()


def test_learning_curve_is_sorted_by_step_with_confidence_band(ax):
    steps = {10: 0.9, 2: 0.7, 1: 0.6}
    estimates = {step: Estimate(auc, 0, auc - 0.05, auc + 0.05) for step, auc in steps.items()}
    draw_learning_curves(ax, {"_cnn": estimates}, "AUC", 0.95)
    assert find_artist(ax, "_cnn").get_xydata().tolist() == [[1, 0.6], [2, 0.7], [10, 0.9]]
    band = find_artist(ax, "band").get_paths()[0]
    assert band.contains_point((2, 0.74)) and not band.contains_point((2, 0.76))
    assert ax.get_ylim()[0] < 0.55 and ax.get_ylim()[1] > 0.95
