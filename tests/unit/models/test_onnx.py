"""Tests of the ONNX loader, on files from skl2onnx and from the onnx package."""

from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, IsolationForest, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC, NuSVC

from rocflow.config.schema import ModelConfig
from rocflow.errors import InputError
from rocflow.models.registry import find_dependencies

X, Y = make_classification(90, 5, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
CLASS_NAMES = np.array(["pig", "ant", "cow"])
WEIGHTS = np.random.default_rng(0).normal(size=(64, 100)).astype("float32")


def build_network(
    batch_size="n", row_shape=(8, 8, 1), output_names=("logits",), element_type=TensorProto.FLOAT
):
    """Return a linear ONNX model of 64 pixels, whose logits are the first 5 of 100 hidden units."""
    nodes = [
        helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "first"], ["logits"]),
    ]
    tensors = {"weights": WEIGHTS, "first": np.eye(100, 5, dtype="float32")}
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("image", element_type, [batch_size, *row_shape])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names],
        [numpy_helper.from_array(array, name) for name, array in tensors.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def build_dataset_config(labels):
    """Return the dataset keys that name a positive class, if `labels` has two classes."""
    return {"positive": str(labels[0])} if len(set(labels)) == 2 else {}


def compute_logits(x):
    return x.reshape(len(x), -1) @ WEIGHTS[:, :5].astype(float)


@pytest.mark.parametrize("batch_size", ["n", 1, 7, 512])
def test_scores_match_for_any_declared_batch_size(harness, images, batch_size):
    onnx.save(build_network(batch_size), "m.onnx")
    result = harness(*images, file="m.onnx", preprocess={"divide": 255}, threads=2)
    np.testing.assert_allclose(result.scores, compute_logits(images[0] / 255), atol=1e-4)
    assert not result.findings


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    "labels", [CLASS_NAMES[Y], Y * 10, (Y == 0) * 1], ids=["text", "tens", "two"]
)
@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        RandomForestClassifier(5, random_state=0),
        GradientBoostingClassifier(n_estimators=3),
        MLPClassifier(4, max_iter=5),
        KNeighborsClassifier(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_skl2onnx_probabilities_match(harness, model, labels, zipmap):
    model.fit(X, labels)
    onnx.save(to_onnx(model, X[:1].astype("float32"), options={"zipmap": zipmap}), "m.onnx")
    result = harness(X, labels, file="m.onnx")
    np.testing.assert_allclose(result.scores, model.predict_proba(X), atol=1e-5)
    assert not result.columns.decision_function
    assert result.columns.names == tuple(map(str, model.classes_))


@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        SVC(decision_function_shape="ovo"),
        make_pipeline(StandardScaler(), NuSVC()),
        LinearSVC(),
        RidgeClassifier(),
        SGDClassifier(alpha=1, random_state=0),
    ],
)
@pytest.mark.parametrize(
    "labels", [Y, (Y == 0) * 1, CLASS_NAMES[Y % 2]], ids=["three", "two", "text"]
)
def test_skl2onnx_decision_function_is_detected(harness, model, labels):
    onnx.save(to_onnx(model.fit(X, labels), X[:1].astype("float32")), "m.onnx")
    reference_model = SVC().fit(X, labels) if isinstance(model, SVC) else model
    expected = reference_model.decision_function(X).reshape(len(X), -1)
    result = harness(X, labels, file="m.onnx", dataset=build_dataset_config(labels))
    np.testing.assert_allclose(result.scores, expected, atol=1e-4)
    assert result.columns.decision_function
    assert result.columns.names == tuple(map(str, model.classes_))


def test_head_selects_output(harness, images):
    onnx.save(build_network(output_names=("hidden", "logits")), "m.onnx")
    with pytest.raises(
        InputError, match=r"models\.m\.head to the output to evaluate: hidden, logits"
    ):
        harness(*images, file="m.onnx")
    with pytest.raises(InputError, match='no output "logit"'):
        harness(*images, file="m.onnx", head="logit")
    result = harness(*images, file="m.onnx", head="logits")
    np.testing.assert_allclose(result.scores, compute_logits(images[0]), atol=1e-2)
    assert [finding.check for finding in result.findings] == ["unscaled-input"]


@pytest.mark.parametrize("is_single_file", [True, False])
@pytest.mark.parametrize("threshold", [0, 10_000])
def test_external_data_files_are_dependencies(harness, images, is_single_file, threshold):
    Path("saved").mkdir()
    model = build_network()
    helper.set_model_props(model, {"location": "Oslo"})
    options = {"all_tensors_to_one_file": is_single_file, "size_threshold": threshold}
    onnx.save(model, "saved/m.onnx", save_as_external_data=True, location="m.data", **options)
    files = find_dependencies("m", ModelConfig(file=Path("saved/m.onnx"))).files
    assert set(files.values()) == set(Path("saved").iterdir())
    result = harness(*images, file="saved/m.onnx")
    np.testing.assert_allclose(result.scores, compute_logits(images[0]), atol=1e-2)
    files["external_data/0"].unlink()
    with pytest.raises(InputError, match="does not exist"):
        find_dependencies("m", ModelConfig(file=Path("saved/m.onnx")))


def test_channels_first_input_requires_preprocess(harness, images):
    onnx.save(build_network(row_shape=(1, 8, 8)), "m.onnx")
    with pytest.raises(InputError, match="channels_first: true"):
        harness(*images, file="m.onnx")
    result = harness(*images, file="m.onnx", preprocess={"divide": 255, "channels_first": True})
    np.testing.assert_allclose(result.scores, compute_logits(images[0] / 255), atol=1e-4)


def test_floats_are_not_truncated_to_integer_input(harness, images):
    onnx.save(build_network(element_type=TensorProto.UINT8), "m.onnx")
    np.testing.assert_allclose(
        harness(*images, file="m.onnx").scores, compute_logits(images[0]), atol=1e-2
    )
    with pytest.raises(
        InputError, match=r"(?s)takes uint8.*Remove `divide`.* from models\.m\.preprocess"
    ):
        harness(*images, file="m.onnx", preprocess={"divide": 255})


def test_nan_input_is_rejected(harness, images):
    onnx.save(build_network(), "m.onnx")
    x = images[0] / 255
    x[123, 4, 4] = np.nan
    with pytest.raises(InputError, match="row 123 of x contains NaN"):
        harness(x, images[1], file="m.onnx")


@pytest.mark.parametrize(
    "content", [build_network().SerializeToString()[:9000], b"<html>404</html>"]
)
def test_damaged_file_is_rejected(content):
    Path("m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"m\.onnx is truncated"):
        find_dependencies("m", ModelConfig(file=Path("m.onnx")))


@pytest.mark.parametrize("file", ["svc_ovo.onnx", "svc_ovr.onnx"])
def test_svc_pairwise_margins_become_class_scores(harness, inputs_directory, file):
    case_directory = inputs_directory / "onnx-svc-pairs"
    y = np.load(case_directory / "y.npy")
    scores = harness(np.load(case_directory / "x.npy"), y, file=case_directory / file).scores
    aucs = [roc_auc_score(y == label, scores[:, index]) for index, label in enumerate(np.unique(y))]
    assert np.mean(aucs) == pytest.approx(0.897145, abs=1e-6)


def test_column_inputs_are_matched_by_name(harness, inputs_directory):
    case_directory = inputs_directory / "onnx-column-inputs"
    x = pd.read_csv(case_directory / "x.csv")
    y = np.load(case_directory / "y.npy")
    file = case_directory / "pipeline.onnx"
    for frame in (x, x.assign(other=1)[["site", "other", "weight", "dose"]]):
        scores = harness(frame, y, file=file).scores
        assert roc_auc_score(y, scores[:, 1]) == pytest.approx(0.863465, abs=1e-6)
    with pytest.raises(InputError, match="`x` lacks site"):
        harness(x.drop(columns="site"), y, file=file)
    with pytest.raises(InputError, match="expects float32 in the column dose"):
        harness(x.assign(dose=x.site), y, file=file)


def test_outlier_detector_scores_are_negated(harness):
    model = IsolationForest(n_estimators=3, random_state=0).fit(X)
    opsets = {"": 17, "ai.onnx.ml": 3}
    onnx.save(to_onnx(model, X[:1].astype("float32"), target_opset=opsets), "m.onnx")
    result = harness(X, Y == 0, file="m.onnx")
    np.testing.assert_allclose(result.scores[:, 0], -model.decision_function(X), atol=1e-5)
