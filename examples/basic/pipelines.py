from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler


def scaled_logistic(max_iter: int) -> Pipeline:
    """Inside a pipeline, the scaler learns from the training rows only."""
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=max_iter))
