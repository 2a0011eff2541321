# Image files in one directory per class. Run from the repository root:
#   rocflow run --configfile examples/images/config.yaml
datasets:
  digits:
    x: {images: examples/images/digits}  # each subdirectory's name is the label of its files
    split: {validation: 0.4, seed: 1, stratify: true}

models:
  logistic:
    estimator: sklearn.linear_model.LogisticRegression
    preprocess: {color: grey, divide: 255}
  coarse:
    estimator: sklearn.linear_model.LogisticRegression
    preprocess: {color: grey, resize: 3, divide: 255}  # the same model on 3 x 3 pixels

evaluation:
  baseline: logistic
