"""Converts a fitted scikit-learn head to an ONNX graph, with skl2onnx."""

import warnings

import numpy as np
from onnx import TensorProto, helper

from wastebench import WastebenchError

from ..graphs.builder import OPSET, Graph
from ..graphs.head import Head
from .estimator_head import EstimatorHead
from .estimator_parameters import get_classifier

# Without these operators, skl2onnx writes linear models as matrix multiplications, which LiteRT has too.
EXCLUDED_OPERATORS = {"LinearClassifier", "Normalizer", "Scaler"}
PROBABILITY_TOLERANCE = 0.01  # of the median image: float32 may send a few down another branch of a tree


def convert_estimator(head: EstimatorHead, features: np.ndarray) -> Head:
    """Returns `head` as a graph, which is checked against it on `features`."""
    try:
        converted = Head(_build_graph(head, features))
        error = np.median(np.abs(converted(features) - head(features)).max(axis=1))
        if not error <= PROBABILITY_TOLERANCE:
            raise ValueError(f"the converted probabilities differ by {error:.2f}")
    except Exception as error:  # skl2onnx and ONNX Runtime have no narrower base class
        cause = " ".join(str(error).split()).partition(". ")[0][:150]
        raise WastebenchError(
            f"skl2onnx can't convert this {type(head.estimator).__name__} ({cause}). "
            "`wastebench predict` can still use this run."
        ) from error
    return converted


def _build_graph(head: EstimatorHead, features: np.ndarray) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # about skl2onnx's own use of scikit-learn
        from skl2onnx import to_onnx

        options = (
            None if head.inverse_temperature is None else {id(get_classifier(head.estimator)): {"raw_scores": True}}
        )
        model = to_onnx(head.estimator, features[:1], options=options, target_opset=OPSET, black_op=EXCLUDED_OPERATORS)
    # ZipMap turns rows into dicts. Some converters reject the option that omits it.
    for node in [node for node in model.graph.node if node.op_type == "ZipMap"]:
        model.graph.output[1].CopyFrom(helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, None))
        model.graph.node.remove(node)
    graph = Graph()
    _, output = graph.inline(model, graph.input("features", ("images", features.shape[1])))
    if head.inverse_temperature is not None:
        output = graph.Softmax(output * head.inverse_temperature)
    if len(head.classes) < head.class_count:
        output = output @ np.eye(head.class_count)[head.classes]
    return graph.finish({"probabilities": (output, ("images", head.class_count))}).SerializeToString()
