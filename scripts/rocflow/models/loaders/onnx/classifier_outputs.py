"""Interprets the outputs of a classifier that skl2onnx converted, as scikit-learn defines them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_PASS_THROUGH_OPERATORS = ("Cast", "Identity", "ZipMap")
_MARGIN_OPERATORS = ("LinearClassifier", "MatMul", "SVMClassifier")
_PROBABILITY_OPERATORS = (
    "Clip",
    "Exp",
    "Normalizer",
    "ReduceSum",
    "Sigmoid",
    "Softmax",
    "TopK",
    "TreeEnsemble",
    "TreeEnsembleClassifier",
)


def find_class_labels(graph: Any) -> tuple[Any, ...] | None:
    """Return the class labels in the ONNX classifier `graph`, in the order of its score columns.

    The first output of `graph` is the predicted label. The search follows that output backwards to
    the operator that stores the list of possible labels. Returns None if no such operator is found.
    """
    from onnx import helper, numpy_helper

    producers = {value_name: node for node in graph.node for value_name in node.output}
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    node = producers.get(graph.output[0].name)
    while node and node.input and node.op_type != "ArgMax":
        if node.op_type == "ArrayFeatureExtractor" and node.input[0] in initializers:
            return tuple(numpy_helper.to_array(initializers[node.input[0]]).ravel().tolist())
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (attribute.ints or attribute.strings):
                labels = helper.get_attribute_value(attribute)
                return tuple(item.decode() if isinstance(item, bytes) else item for item in labels)
        node = producers.get(node.input[0])
    return None


def has_margin_output(graph: Any) -> bool:
    """Return whether the ONNX classifier `graph` outputs margins instead of probabilities.

    Margins are unbounded scores, as from scikit-learn's `decision_function`. The last node whose
    type is in `_MARGIN_OPERATORS` or `_PROBABILITY_OPERATORS` determines the result. The result is
    True only if that node is a margin operator with neither Platt scaling nor a `post_transform`.
    """
    for node in reversed(graph.node):
        if node.op_type in _PROBABILITY_OPERATORS:
            return False
        if node.op_type in _MARGIN_OPERATORS:
            attributes = {attribute.name: attribute for attribute in node.attribute}
            if "prob_a" in attributes:  # an SVC's Platt scaling
                return False
            return "post_transform" not in attributes or attributes["post_transform"].s == b"NONE"
    return False


def has_pairwise_output(graph: Any) -> bool:
    """Return whether the ONNX `graph` outputs an SVM's one-vs-one scores, one per pair of classes.

    The result is True if the last node, ignoring Cast, Identity and ZipMap nodes, has support
    vectors. The caller must first check with `has_margin_output` that the scores are not
    probabilities.
    """
    last_node = next(
        node for node in reversed(graph.node) if node.op_type not in _PASS_THROUGH_OPERATORS
    )
    return any(attribute.name == "support_vectors" for attribute in last_node.attribute)


def compute_decision_function(
    predicted_labels: NDArray[Any],
    margins: NDArray[Any],
    class_labels: tuple[Any, ...],
    is_pairwise: bool,
) -> NDArray[Any]:
    """Return the values of scikit-learn's `decision_function` from an ONNX classifier's outputs.

    `predicted_labels` and `margins` are the classifier's predicted class and raw scores for each
    row. `class_labels` lists the classes in column order. `is_pairwise` is true if `margins` has a
    column for each pair of classes instead of for each class.

    With two classes, the result has shape (rows,), and a positive value predicts `class_labels[1]`.
    With more classes, the result has shape (rows, classes): pairwise margins are converted to
    one-vs-rest scores, and other margins are returned unchanged.
    """
    class_count = len(class_labels)
    if class_count == 2:
        # An SVC's two columns are in reverse class order, so the sign comes from the prediction.
        magnitudes = np.abs(margins.reshape(len(margins), -1)[:, -1])
        positive_mask = predicted_labels.ravel() == class_labels[1]
        return np.asarray(np.where(positive_mask, magnitudes, -magnitudes))
    if not is_pairwise:
        return margins
    # One-vs-one votes, with ties broken by the summed margins scaled into (-1/3, 1/3).
    first_indices, second_indices = np.triu_indices(class_count, 1)
    identity = np.eye(class_count, dtype=np.float32)
    first_one_hot = identity[first_indices]
    second_one_hot = identity[second_indices]
    votes = (margins >= 0) @ first_one_hot + (margins < 0) @ second_one_hot
    confidence = margins @ (first_one_hot - second_one_hot)
    return np.asarray(votes + confidence / (3 * (np.abs(confidence) + 1)))


def unpack_zipmap(output: Any, class_labels: tuple[Any, ...] | None) -> Any:
    """Convert `output` to a float32 (rows, classes) matrix if it is a list of dicts.

    The ONNX operator ZipMap, which skl2onnx adds by default, returns a dict from class label to
    score for each row. The columns follow `class_labels`, or the order of the dict keys if
    `class_labels` is None. An `output` of any other form is returned unchanged.
    """
    if isinstance(output, list) and isinstance(output[0], dict):
        rows = [[row[label] for label in class_labels or row] for row in output]
        return np.array(rows, np.float32)
    return output
