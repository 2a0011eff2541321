"""`sklearn.set_config` in a model's code applies wherever that model scores rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn

from rocflow.models import runner

PIPELINE_SOURCE = """
import sklearn
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

def build():
    sklearn.set_config(transform_output="pandas")
    select_by_name = make_column_transformer(("passthrough", ["a"]))
    return make_pipeline(StandardScaler(), select_by_name, LogisticRegression())
"""


@pytest.mark.parametrize("threads", [1, 2])
def test_set_config_reaches_the_predict_job_and_its_threads(harness, threads):
    Path("pipeline.py").write_text(PIPELINE_SOURCE)
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 2)), columns=["a", "b"])
    y = np.arange(80) % 2
    context = harness.build_context(
        x, y, estimator="pipeline.py:build", threads=threads, batch_size=4
    )
    train_indices = context.split.train_indices
    validation_indices = context.split.validation_indices
    # Each config context simulates a separate process.
    with sklearn.config_context():
        artifact = harness.build_artifact(context)
    with sklearn.config_context():
        scores = runner.predict_rows(
            context, artifact, validation_indices, lambda scored_count: None
        ).scores
    with sklearn.config_context():
        exec(PIPELINE_SOURCE, namespace := {})
        pipeline = namespace["build"]().fit(x.iloc[train_indices], y[train_indices])
        np.testing.assert_allclose(scores, pipeline.predict_proba(x.iloc[validation_indices]))
