# One table with cross-validation. Run from the repository root:
#   rocflow run --configfile examples/table/config.yaml
datasets:
  tumours:
    table: {file: examples/table/tumours.csv, id: case}
    y: diagnosis  # all other columns except the id are inputs
    positive: malignant
    include: [texture]  # keep it as an input, although a model below uses it as `scores`
    slices:
      radius: {column: radius, bins: 3}
    split: {folds: 5, seed: 1, stratify: true}

models:
  logistic:
    estimator: sklearn.linear_model.LogisticRegression
    preprocess: tabular  # imputes, encodes and scales the columns, within each fold
  tree:
    estimator: sklearn.tree.DecisionTreeClassifier
    preprocess: tabular
    params: {min_samples_leaf: 10}
    grid: {max_depth: [2, 4]}
  texture:
    scores: texture  # one column used directly as the score, with no fitting
    missing: drop

evaluation:
  baseline: logistic
