"""Regression tests of the reference scores for each REVISION.

Stored versions are reused while REVISION is unchanged. If a change to rocflow alters one of these
numbers, increment REVISION and record the new numbers under it. The Keras fixtures cover the
networks. A change caused by a library upgrade needs no new REVISION, because library versions are
version inputs.
"""

from pathlib import Path

import numpy as np
import pytest

from rocflow.models.registry import REVISION

MODELS_SOURCE = """
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import GridSearchCV, KFold

def build_search():
    return GridSearchCV(ExtraTreesClassifier(5), {"max_depth": [2, 3]}, cv=KFold(2, shuffle=True))

def build_pixel_scorer():
    return lambda x: x[:, 0, 3, 1:6]
"""
PREPROCESS_STEPS = {"divide": 255, "mean": (0.25,), "std": (0.5,), "channels_first": True}
MODEL_CONFIGS = {
    "forest": {
        "estimator": "sklearn.ensemble.RandomForestClassifier",
        "params": {"n_estimators": 5, "max_depth": 3, "class_weight": {1: 3}},
    },
    "search": {"estimator": "models.py:build_search"},
    "linear": {
        "estimator": "sklearn.linear_model.RidgeClassifier",
        "preprocess": PREPROCESS_STEPS,
    },
    "xgboost": {"estimator": "xgboost.XGBClassifier", "params": {"n_estimators": 2}},
    "lightgbm": {"estimator": "lightgbm.LGBMClassifier", "params": {"n_estimators": 2}},
    "function": {"function": "models.py:build_pixel_scorer", "preprocess": PREPROCESS_STEPS},
}
GOLDEN_SCORES = {
    3: {
        "forest": [0.182643, 0.300234, 0.148749, 0.186944, 0.181431],
        "search": [0.175111, 0.214684, 0.189807, 0.203319, 0.217079],
        "linear": [-0.648975, -0.535464, -0.456473, -0.740769, -0.618319],
        "xgboost": [0.198368, 0.211739, 0.192489, 0.197046, 0.200358],
        "lightgbm": [0.193297, 0.211459, 0.189208, 0.206725, 0.199311],
        "function": [-0.25573, 0.563027, 1.002996, 1.102625, 0.379898],
    }
}


@pytest.mark.parametrize("name", MODEL_CONFIGS)
def test_scores_match_golden_values_of_revision(harness, images, name):
    Path("models.py").write_text(MODELS_SOURCE)
    scores = harness(*images, **MODEL_CONFIGS[name]).scores
    weights = np.linspace(0, 2, len(scores))  # makes the mean depend on the row order
    np.testing.assert_allclose(
        weights @ scores / len(scores), GOLDEN_SCORES[REVISION][name], atol=2e-6
    )
