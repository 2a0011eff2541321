# Two models saved by Keras 2.2.4, with one-hot labels. Run from the repository root:
#   pip install --editable ".[keras]"
#   snakemake --cores 4 --configfile examples/keras/config.yaml
datasets:
  five-classes:
    x: examples/keras/x.npy
    y: examples/keras/y5.npy
    classes: [one, three, five, eight, nine]
    split: {validation: 0.1, seed: 666}
  two-classes:
    x: examples/keras/x.npy
    y: examples/keras/y2.npy
    split: {validation: 0.1, seed: 666}

models:
  se-inception:
    file: examples/keras/se_inception.h5
    preprocess: {divide: 255}
    datasets: [five-classes]
  sequential:
    file: examples/keras/sequential.h5
    preprocess: {divide: 255}
    datasets: [two-classes]
