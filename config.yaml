# Example: three models on two real datasets. Paths are relative to the working directory.

datasets:
  digits:
    x: examples/basic/digits_x.npy
    y: examples/basic/digits_y.npy
    # The rows that scikit-learn's train_test_split(test_size=0.25, random_state=666) selects.
    split: {validation: 0.25, seed: 666}
  breast-cancer:
    x: examples/basic/breast_cancer_x.npy
    y: examples/basic/breast_cancer_y.npy
    classes: [malignant, benign]  # names for the labels 0 and 1
    positive: malignant  # the class whose metrics are the headline values
    split: {validation: 0.25, seed: 666}

# A model is an estimator to fit, a trained model file, a function, or precomputed scores.
models:
  logistic:
    estimator: examples/basic/pipelines.py:scaled_logistic
    params: {max_iter: 1000}
  forest:
    estimator: sklearn.ensemble.RandomForestClassifier
    params: {n_estimators: 100}
  neighbours:
    estimator: sklearn.neighbors.KNeighborsClassifier
    params: {n_neighbors: 15}

# The run fails if the lower confidence bound of an AUC is below 0.9, or if a model has regressed.
gates:
  - {metric: roc_auc, at_least: 0.9}
  - {metric: roc_auc, against: best, margin: 0.01}

# Show the most confident misclassifications as images. This embeds input rows in report.html.
report: {examples: 8}
