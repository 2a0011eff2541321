"""End-to-end runs on image files and on a CSV file exported from a spreadsheet."""

import shutil

import numpy as np
import pandas as pd
import pytest
from natsort import natsorted
from PIL import Image
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from project import ROOT


def test_image_example_matches_scikit_learn_and_detects_flipped_copy(project):
    example = shutil.copytree(ROOT / "examples/images", project / "examples/images")
    shutil.copy(example / "config.yaml", project.directory)
    files = natsorted((example / "digits").glob("*/*.png"))
    x = np.array([np.asarray(Image.open(file)).ravel() for file in files]) / 255
    y = np.array([file.parent.name for file in files])
    train_indices, validation_indices = train_test_split(
        np.arange(len(y)), test_size=0.4, random_state=1, stratify=y
    )
    scores = (
        LogisticRegression()
        .fit(x[train_indices], y[train_indices])
        .predict_proba(x[validation_indices])
    )

    assert "duplicate-rows" not in project.run_workflow().text
    actual = project.read_table("summary.csv").set_index("model")["roc_auc"]
    expected = roc_auc_score(y[validation_indices], scores, multi_class="ovr")
    assert actual["logistic"] == pytest.approx(expected, abs=1e-5)

    copy_path, original_path = (
        files[indices[y[indices] == "nine"][0]] for indices in (validation_indices, train_indices)
    )
    Image.open(original_path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(copy_path)
    assert f"nine/{copy_path.name} (of nine/{original_path.name})" in " ".join(
        project.run_workflow().text.split()
    )
    assert len(project.list_versions("digits/logistic")) == 2

    copy_path.write_bytes(copy_path.read_bytes()[:60])
    assert (
        f"nine/{copy_path.name} is truncated" in project.run_workflow(expect_success=False).stderr
    )


def test_link_cycle_is_rejected_in_cached_image_directory(project):
    for label in ("0", "1"):
        (project / "images" / label).mkdir(parents=True)
        for index in range(4):
            Image.new("L", (4, 4), index).save(project / f"images/{label}/{index}.png")
    project.set_config(
        datasets={"d": {"x": {"images": "images"}, "split": {"validation": 0.5, "seed": 0}}},
        models={"m": {"estimator": "sklearn.naive_bayes.GaussianNB"}},
    )
    project.run_workflow("--until", "plan")
    (project / "images/0/parent").symlink_to("..")
    assert "images/0/parent is a symbolic link" in project.run_workflow(expect_success=False).stderr


def test_spreadsheet_csv_is_parsed_and_duplicates_are_reported_per_fold(project):
    x, y = load_breast_cancer(return_X_y=True, as_frame=True)
    table = x.assign(site=np.resize(["north", "south", None], len(x)), benign=y)
    table = pd.concat([table, table[:40]], ignore_index=True).assign(fold=lambda t: t.index % 3)
    text = table.to_csv(sep=";", decimal=",", index=False)
    (project / "t.csv").write_text("\ufeffTumours, all sites\n\n" + text + "\n\n", newline="\r\n")
    project.set_config(
        datasets={"d": {"table": "t.csv", "y": "benign", "split": {"folds": "fold"}}},
        models={"m": {"scores": "mean radius", "direction": "lower"}},
    )
    result = project.run_workflow()
    fold_aucs = [
        roc_auc_score(fold_table["benign"], -fold_table["mean radius"])
        for _, fold_table in table.groupby("fold")
    ]
    assert project.read_table("summary.csv")["roc_auc"][0] == pytest.approx(np.mean(fold_aucs))
    assert "3 of 3 folds leak. In fold=0: 27 of 203" in " ".join(result.text.split())
