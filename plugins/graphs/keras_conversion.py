"""Converts a Keras network to an ONNX graph."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf2onnx.handler import tf_op

from wastebench import WastebenchError

OPSET = 18  # tf2onnx's newest
# The other optimiser passes copy every weight several times, and the runtimes apply the same optimisations anyway.
PASSES = ("optimize_transpose", "fold_constants", "remove_identity", "remove_back_to_back")

logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)


@tf_op("Erfc")
class _Erfc:
    """Rewrites Erfc, which Keras's exact GELU uses and ONNX doesn't have, as 1 - Erf."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
        erf = graph.make_node("Erf", node.input)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


def from_keras(network: Any, outputs: Sequence[str] = ("features",)) -> onnx.ModelProto:
    """Returns `network` as an ONNX model whose input, `pixels`, is a batch of size 1."""
    signature = tf.TensorSpec((1, *network.input_shape[1:]), tf.float32, "pixels")
    traced = tf.function(lambda pixels: network(pixels, training=False), autograph=False)
    # Frozen here, because tf2onnx treats the constants that a layer has captured as extra inputs.
    frozen = convert_variables_to_constants_v2(traced.get_concrete_function(signature), lower_control_flow=False)
    tensor_names = [tensor.name for tensor in (frozen.inputs[0], *frozen.outputs)]
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen.graph.as_graph_def(add_shapes=True), name="")
    try:
        converted = tf2onnx.tfonnx.process_tf_graph(
            graph,
            opset=OPSET,
            input_names=[tensor_names[0]],
            output_names=tensor_names[1:],
            tensors_to_rename=dict(zip(tensor_names, ("pixels", *outputs), strict=True)),
        )
        passes = OrderedDict((name, tf2onnx.optimizer._get_optimizers()[name]) for name in PASSES)
        model = tf2onnx.optimizer.optimize_graph(converted, catch_errors=False, optimizers=passes).make_model("")
    except ValueError as error:
        raise WastebenchError(f"Can't convert {network.name} to ONNX: {error}") from error
    if unknown := {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type, node.domain)}:
        raise WastebenchError(f"Can't convert {network.name} to ONNX, which has no {' or '.join(sorted(unknown))}.")
    return model
