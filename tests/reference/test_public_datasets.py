"""Tests against values from pROC, scikit-learn and Obuchowski's formulas, on four public datasets.

Their licences exclude the data from this repository, so these tests are skipped if it is absent.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rocflow.records import Categorical, Part, ScoreLayout
from rocflow.stats.comparison import compute_differences
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import MetricId, OperatingPoint, Settings

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "reference"
if not DATA_DIRECTORY.exists():
    pytest.skip("the reference data is absent", allow_module_level=True)

# Alternative definitions of tested quantities, which rocflow does not report.
NOT_REPORTED = {
    "youden_threshold_midpoint",
    "sensitivity_at_specificity_0.9_interpolated",
    "log_loss_unclipped",
}
CASES = pd.read_csv(DATA_DIRECTORY / "expected.csv", dtype={"positive": str}, keep_default_na=False)
CASES = CASES[~CASES.quantity.isin(NOT_REPORTED)]
DELONG_SETTINGS = Settings(intervals="delong", max_fpr=0.1)


def load_part(case, columns):
    data = pd.read_csv(DATA_DIRECTORY / case.file)
    labels = data[case.label_column].astype(str)
    scores = data[columns].to_numpy(float)
    if not case.positive:
        layout = ScoreLayout(
            tuple(columns), tuple(range(len(columns))), None, "probabilities", None
        )
        return Part(labels.map(columns.index).to_numpy(), scores, layout)
    groups = pd.factorize(data.wsiName)[0] if "wsiName" in case.quantity else None
    slices = {}
    if case.subset != "all":
        codes, names = pd.factorize(data.gender)
        slices["gender"] = Categorical(codes, tuple(names))
    layout = ScoreLayout(("rest", case.positive), (None, 0), 1, "scores", None)
    return Part((labels == case.positive).to_numpy(int), scores, layout, groups, slices)


def compute_marker_values(case, column):
    part = load_part(case, [column])
    result = evaluate_parts([part], DELONG_SETTINGS)
    slice_name = "" if case.subset == "all" else case.subset
    auc = result.get_estimate(MetricId("roc_auc", "", case.positive, slice_name))
    partial_auc = result.get_estimate(MetricId("partial_auc", "", case.positive)).value
    youden = result.tables["operating_points"]
    fixed_specificity = evaluate_parts(
        [part], Settings(operating_points=(OperatingPoint(specificity=0.9),))
    )
    return {
        "auc": auc.value,
        "delong_se": auc.se,
        "delong_variance": auc.se**2,
        "delong_variance_ignoring_clusters": auc.se**2,
        "obuchowski_variance_by_wsiName": auc.se**2,
        "delong_ci95_lower": auc.low,
        "delong_ci95_upper": auc.high,
        "partial_auc_fpr_0_0.1_mcclish": partial_auc,
        "partial_auc_fpr_0_0.1": 0.005 + (2 * partial_auc - 1) * 0.095,
        "youden_threshold_observed": youden["threshold"][0],
        "youden_sensitivity": youden["value"][0],
        "youden_specificity": youden["value"][1],
        "youden_j": youden["value"][:2].sum() - 1,
        "sensitivity_at_specificity_at_least_0.9": fixed_specificity.tables["operating_points"][
            "value"
        ][0],
    }


def compute_pair_values(case, columns):
    difference = compute_differences(
        lambda column: [load_part(case, [column])], [columns], DELONG_SETTINGS
    )[columns]["roc_auc"]
    variance_sum = sum(compute_marker_values(case, column)["delong_variance"] for column in columns)
    return {
        "auc_difference": difference.value,
        "delong_covariance": (variance_sum - difference.se**2) / 2,
        "obuchowski_covariance_by_wsiName": (variance_sum - difference.se**2) / 2,
        "delong_paired_z": difference.value / difference.se,
        "delong_paired_p": difference.p_value,
    }


def compute_multiclass_values(case, columns):
    metrics = evaluate_parts([load_part(case, list(columns))], DELONG_SETTINGS).tables["metrics"]
    names = np.char.rstrip((metrics["metric"] + "_" + metrics["average"]).astype(str), "_")
    values = dict(zip(np.char.replace(names, "roc_auc", "auc_ovr"), metrics["value"], strict=True))
    return values | {"auc_hand_till": values["auc_ovr_ovo"]}


@pytest.mark.parametrize(
    "case",
    list(CASES.itertuples()),
    ids=lambda case: f"{case.score_columns}-{case.subset}-{case.quantity}",
)
def test_value_equals_reference(case):
    columns = tuple(case.score_columns.split(";"))
    if len(columns) == 1:
        values = compute_marker_values(case, *columns)
    elif case.positive:
        values = compute_pair_values(case, columns)
    else:
        values = compute_multiclass_values(case, columns)
    assert values[case.quantity] == pytest.approx(case.value, abs=1e-11)
