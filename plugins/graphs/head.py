"""A fitted head: one ONNX graph from `features` to `probabilities`, which is what is saved, run and exported."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from wastebench import WastebenchError, cores

if TYPE_CHECKING:
    from .builder import Shape, Value

HEAD_FILE = "head.onnx"
FORMAT_1_FILE = "head.npz"  # holds the weights, not a graph
MAX_HEAD_BYTES = 2 * 10**9
MAX_BATCH_VALUES = 2**19  # input values per batch, which bounds the size of distance matrices

HeadWeights = dict[str, np.ndarray]
GraphBuilder = Callable[["Value", HeadWeights], "Value"]


class Session:
    """Runs a graph with one input and one output in batches. Rows must be independent of one another."""

    def __init__(self, graph: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # frees the cores between calls
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        name = self._session.get_inputs()[0].name
        batch_size = max(1, min(1024, MAX_BATCH_VALUES // rows[0].size))
        batches = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
        outputs = [self._session.run(None, {name: batch.astype(np.float32, copy=False)})[0] for batch in batches]
        return np.concatenate(outputs)


@dataclass
class Head:
    graph: bytes

    @classmethod
    def from_weights(cls, build_graph: GraphBuilder, weights: HeadWeights, shape: Shape = (None,)) -> Self:
        """Builds the head from its `weights`. `shape` is that of one image's features."""
        from .builder import Graph

        if sum(np.asarray(array).nbytes for array in weights.values()) > MAX_HEAD_BYTES:
            raise WastebenchError("This head would store over 2 GB of training features. Use `lr`, or fewer views.")
        graph = Graph()
        output = build_graph(graph.input("features", ("images", *shape)), weights)
        return cls(graph.finish({"probabilities": (output, ("images", None))}).SerializeToString())

    @cached_property
    def _session(self) -> Callable[[np.ndarray], np.ndarray]:
        return Session(self.graph)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self._session(features)

    def save(self, directory: Path) -> None:
        (directory / HEAD_FILE).write_bytes(self.graph)

    @classmethod
    def load(cls, directory: Path, build_graph: GraphBuilder, shape: Shape = (None,)) -> Self:
        """Loads the head in `directory`. `build_graph` and `shape` are needed only for format 1."""
        if (format_1_file := directory / FORMAT_1_FILE).exists():
            return cls.from_weights(build_graph, load_head_weights(format_1_file), shape)
        return cls((directory / HEAD_FILE).read_bytes())


def load_head_weights(file: Path) -> HeadWeights:
    with np.load(file) as archive:
        return dict(archive)
